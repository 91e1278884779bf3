//! A sender that is lost, or exits, may leave one message unfinished and later ones complete. A receive must not get a
//! later one with the same channel and tag in place of the unfinished one.

use foldhash::HashMap;

use super::{Tagged, Topic};
use crate::{
    message::Endpoint,
    protocol::{
        core::Core,
        receive::{Body, Inbound, Owner},
    },
};

impl<L: ?Sized> Tagged<L> {
    /// The topic and the order of the tagged message that a transfer belongs to.
    pub fn message_of(&mut self, core: &Core, owner: Owner) -> Option<(Topic, u64)> {
        let (status, order) = match owner {
            Owner::Unmatched(order) => {
                (self.unmatched.position_of(order).map(|at| self.unmatched.at(at))?.status, order)
            }
            Owner::Claim(index) => self.claims.get(&index).map(|claim| (claim.status, claim.order))?,
            Owner::Receive(index) => (core.ops[index].status, core.ops[index].arrival),
            _ => return None,
        };
        Some(((status.channel, status.tag), order))
    }

    pub fn has_messages_from(&self, source: Endpoint) -> bool {
        self.unmatched.sent_by(source).next().is_some()
    }

    /// The topics and the orders of a sender's complete messages that wait.
    pub fn complete_messages(&self, source: Endpoint) -> impl Iterator<Item = (Topic, u64)> {
        let complete = self.unmatched.sent_by(source).filter(|arrival| matches!(arrival.body, Body::Held(_)));
        complete.map(|arrival| ((arrival.status.channel, arrival.status.tag), arrival.order))
    }

    /// Drops the messages that could only have been taken after one whose payload will never come.
    pub fn drop_behind_gaps(&mut self, core: &mut Core, inbound: &Inbound, source: Endpoint) {
        let mut first_gaps = HashMap::default();
        for id in inbound.ids() {
            if let Some((topic, order)) =
                inbound.get(id).and_then(|transfer| self.message_of(core, transfer.owner))
            {
                let first = first_gaps.entry(topic).or_insert(order);
                *first = order.min(*first);
            }
        }
        if first_gaps.is_empty() {
            return;
        }
        let is_behind = |(topic, order): &(Topic, u64)| first_gaps.get(topic).is_some_and(|gap| gap < order);
        for (_, order) in self.complete_messages(source).filter(is_behind).collect::<Vec<_>>() {
            self.discard(core, order);
        }
    }
}
