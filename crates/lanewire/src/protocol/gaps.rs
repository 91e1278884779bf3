//! A lost peer may leave one message unfinished and later ones complete. A receive must not get a later one in place of
//! the unfinished one.

use foldhash::HashMap;

use super::{Engine, active::QueuedMessage, incoming::Owner, matching::Body};

impl Engine {
    /// Drops the messages that could only have been taken after one whose payload will never come.
    pub(super) fn drop_messages_behind_gaps(&mut self, slot: usize) {
        let is_unfinished =
            |queued: &QueuedMessage| matches!(queued, QueuedMessage::Active { body: Body::Transfer(_), .. });
        for queued in self.peers[slot].inbox.iter_mut().skip_while(|queued| !is_unfinished(queued)) {
            if let QueuedMessage::Active { body: body @ Body::Held(_), .. } = queued {
                *body = Body::Gone;
            }
        }

        let (source, gaps) = (self.peers[slot].endpoint, self.first_gaps(slot));
        if gaps.is_empty() {
            return;
        }
        let behind = self.unmatched.sent_by(source).filter(|arrival| {
            let gap = gaps.get(&(arrival.status.channel, arrival.status.tag));
            matches!(arrival.body, Body::Held(_)) && gap.is_some_and(|&gap| gap < arrival.order)
        });
        for order in behind.map(|arrival| arrival.order).collect::<Vec<_>>() {
            self.discard_unmatched(order);
        }
    }

    /// The order of a peer's first unfinished message, for each channel and tag.
    fn first_gaps(&mut self, slot: usize) -> HashMap<(u32, u64), u64> {
        let mut gaps = HashMap::default();
        for incoming in self.peers[slot].incoming.values() {
            let unfinished = match incoming.owner {
                Owner::Unmatched(order) => self
                    .unmatched
                    .position_of(order)
                    .map(|position| (self.unmatched.at(position).status, order)),
                Owner::Claim(index) => {
                    self.ops[index].extra().claim.as_ref().map(|claim| (claim.status, claim.order))
                }
                Owner::Receive(index) => Some((self.ops[index].status, self.ops[index].arrival)),
                _ => None,
            };
            if let Some((status, order)) = unfinished {
                let first = gaps.entry((status.channel, status.tag)).or_insert(order);
                *first = order.min(*first);
            }
        }
        gaps
    }
}
