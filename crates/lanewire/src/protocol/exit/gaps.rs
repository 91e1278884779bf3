//! Unfinished messages at an exit.
//!
//! A receiver drops what could be mistaken for a message that its lost sender left unfinished: later messages with that
//! channel and tag, or later active messages. Only the receiver knows whether there are any. So an exiting sender asks,
//! the receiver declines the unfinished messages that hold nothing back, and the sender goes on with the others.

use foldhash::HashMap;

use crate::{
    protocol::{Engine, active::QueuedMessage, incoming::Owner, matching::Body, outgoing::Outgoing},
    wire::frame::{Kind, Reason},
};

/// A `Cancel` frame for transfer 0 asks the receiver which unfinished messages it can decline.
const QUESTION: [u64; 2] = [0, 0];

impl Outgoing {
    /// Whether the peer knows of this message, and may lack some of its payload. Chunks can lie behind later messages.
    fn is_unfinished(&self) -> bool {
        let went_whole = self.sent == 0 && self.ends_at != u64::MAX;
        self.header.kind.needs_credit() && !went_whole
    }
}

impl Engine {
    /// Whether a send has completed behind an unfinished message.
    pub(super) fn may_leave_gap(&self, slot: usize) -> bool {
        let peer = &self.peers[slot];
        let transfers = peer.outbound.transfers.values();
        let first =
            transfers.clone().filter(|message| message.is_unfinished()).map(|message| message.number).min();
        first.is_some_and(|first| {
            let under_way = transfers.filter(|message| message.number > first).count();
            peer.counters.messages_sent() - first > under_way as u64
        })
    }

    /// The question follows all completed sends, so the peer has them when it answers.
    pub(super) fn ask_about_gaps(&mut self, slot: usize) {
        let outbound = &self.peers[slot].outbound;
        if outbound.control.is_empty() && !outbound.holds_completed_sends() && self.may_leave_gap(slot) {
            self.send_control(slot, Kind::Cancel, QUESTION);
        }
    }

    /// Answers an exiting sender: declines its unfinished messages that hold no complete one back.
    #[cold]
    pub(in crate::protocol) fn on_sender_exiting(&mut self, slot: usize) {
        let (source, mut last_whole) = (self.peers[slot].endpoint, HashMap::default());
        for arrival in self.unmatched.sent_by(source).filter(|arrival| matches!(arrival.body, Body::Held(_)))
        {
            let last = last_whole.entry((arrival.status.channel, arrival.status.tag)).or_insert(0);
            *last = arrival.order.max(*last);
        }
        let peer = &self.peers[slot];
        let is_whole =
            |queued: &QueuedMessage| matches!(queued, QueuedMessage::Active { body: Body::Held(_), .. });
        let last_queued = peer.inbox.iter().rposition(is_whole).map(|at| peer.queued_taken + at);
        let mut transfers: Vec<_> =
            peer.incoming.iter().map(|(&id, incoming)| (id, incoming.owner, incoming.is_flowing)).collect();
        transfers.sort_unstable_by_key(|&(id, ..)| id);
        for (id, owner, is_flowing) in transfers {
            let tagged = match owner {
                Owner::Unmatched(order) => self
                    .unmatched
                    .position_of(order)
                    .map(|position| (self.unmatched.at(position).status, order)),
                Owner::Claim(index) => {
                    self.ops[index].extra().claim.as_ref().map(|claim| (claim.status, claim.order))
                }
                Owner::Receive(index) => Some((self.ops[index].status, self.ops[index].arrival)),
                Owner::Inbox(number) if last_queued > Some(number) => continue,
                Owner::Inbox(_) | Owner::Nobody => None,
                _ => continue,
            };
            if tagged
                .is_some_and(|(status, order)| last_whole.get(&(status.channel, status.tag)) > Some(&order))
            {
                continue;
            }
            // Chunks of an accepted transfer may be in flight. It ends by the sender's abort, or with the session.
            if !is_flowing {
                self.give_up(slot, id);
            }
            self.send_control(slot, Kind::Decline, [id, Reason::Cancelled as u64]);
        }
    }
}
