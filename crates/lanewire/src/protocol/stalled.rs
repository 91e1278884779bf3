//! Keeps a sender that stops in the middle of a long message from blocking the receives that take any source.
//!
//! Such a receive gives the message back and takes another sender's. Later ones pass the stalled sender over while
//! others have a message for them. Each sender's own messages still match in order.

use std::{mem, time::Duration};

use super::{Engine, FIRST_RESERVED, matching::Body, ops::Phase, peer::Peer};
use crate::{
    link::Timer,
    memory::ReceiveBuffer,
    message::{Endpoint, Pattern},
    os,
    wire::frame::Kind,
};

/// A sender from which nothing comes between two checks counts as stalled.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

impl Peer {
    /// Whether a receive has given up waiting for one of its messages, which is still unfinished.
    fn has_stalled(&self) -> bool {
        self.incoming.contains_key(&self.stalled_on)
    }

    fn may_have_stalled(&self) -> bool {
        self.has_stalled() || self.owes_sign_of_life()
    }

    fn owes_sign_of_life(&self) -> bool {
        self.pinged_at.is_some() && self.pinged_at == self.link.read_position() && !self.incoming.is_empty()
    }
}

impl Engine {
    /// Senders often stop together, as when their host does. All with an unfinished message count as stalled until they
    /// answer, or a receive would wait for each in turn.
    fn ping_unfinished_senders(&mut self) {
        let is_due = |peer: &Peer| !peer.incoming.is_empty() && !peer.owes_sign_of_life();
        let slots: Vec<_> =
            self.peers.iter().filter(|(_, peer)| is_due(peer)).map(|(slot, _)| slot).collect();
        for slot in slots {
            self.peers[slot].pinged_at = self.peers[slot].link.read_position();
            // No transfer has the id 0, so the answer completes nothing.
            self.send_control(slot, Kind::Confirm, [0, 0]);
            self.wake_with_control(slot);
        }
    }

    /// A receive that times out in the middle of a message counts as a stall of its sender.
    pub(super) fn before_timeout(&mut self, index: usize) {
        let op = &self.ops[index];
        if self.may_change_sender(index) && self.peers[op.status.source.slot()].stalled_on != op.transfer {
            self.ping_unfinished_senders();
        }
    }

    fn is_sender(&self, source: Endpoint, test: fn(&Peer) -> bool) -> bool {
        self.peers.get(source.slot()).is_some_and(|peer| peer.endpoint == source && test(peer))
    }

    /// The position of the message to take, given that of the oldest that matches.
    #[inline]
    pub(super) fn pass_over_stalled(&mut self, pattern: &Pattern, oldest: usize) -> usize {
        let arrival = self.unmatched.at(oldest);
        let (source, is_unfinished) = (arrival.status.source, matches!(arrival.body, Body::Transfer(_)));
        if is_unfinished && pattern.source == Endpoint::ANY && self.is_sender(source, Peer::may_have_stalled)
        {
            // The answer of a sender that was pinged may just not have been read yet.
            let answered = self.find_except(pattern, Peer::may_have_stalled);
            return answered.or_else(|| self.find_except(pattern, Peer::has_stalled)).unwrap_or(oldest);
        }
        oldest
    }

    #[cold]
    fn find_except(&mut self, pattern: &Pattern, is_passed_over: fn(&Peer) -> bool) -> Option<usize> {
        // This search also puts the messages that were given back in order.
        self.unmatched.find(pattern)?;
        let is_ready = |it: &&super::matching::Arrival| {
            pattern.matches(&it.status) && !self.is_sender(it.status.source, is_passed_over)
        };
        let order = self.unmatched.iter().find(is_ready)?.order;
        self.unmatched.position_of(order)
    }

    /// Raw receives keep their match, as MPI's rules have no way to undo one.
    fn may_change_sender(&self, index: usize) -> bool {
        let op = &self.ops[index];
        let is_claim = op.order == 0;
        op.phase == Phase::Receiving
            && op.pattern.source == Endpoint::ANY
            && op.pattern.channel < FIRST_RESERVED
            && !is_claim
            && !op.is_raw()
    }

    /// For a receive whose payload has been asked for.
    #[inline]
    pub(super) fn watch_transfer(&mut self, index: usize) {
        if self.may_change_sender(index) && !mem::replace(&mut self.schedule.is_watching_transfers, true) {
            self.reactor.timers.add(os::now() + CHECK_INTERVAL, Timer::StalledTransfers);
        }
    }

    pub(super) fn check_stalled_transfers(&mut self) {
        self.schedule.is_watching_transfers = false;
        let mut has_pinged = false;
        for index in self.ops.indexes() {
            if self.may_change_sender(index)
                && let Some(is_new_stall) = self.note_stall(index)
            {
                // Senders that have answered since the last check must stay eligible, so they are asked once for each
                // stall.
                if is_new_stall && !mem::replace(&mut has_pinged, true) {
                    self.ping_unfinished_senders();
                }
                self.change_sender(index);
            }
            self.watch_transfer(index);
        }
    }

    /// If the receive's sender has stalled, says whether the stall is new.
    fn note_stall(&mut self, index: usize) -> Option<bool> {
        let (op, peers) = (&self.ops[index], &mut self.peers);
        let peer = &mut peers[op.status.source.slot()];
        let position = peer.link.read_position();
        let is_stalled = peer.incoming.get_mut(&op.transfer).is_some_and(|incoming| {
            mem::replace(&mut incoming.checked_at, position) == position && !incoming.is_read_by_rdma
        });
        is_stalled.then(|| mem::replace(&mut peer.stalled_on, op.transfer) != op.transfer)
    }

    fn change_sender(&mut self, index: usize) {
        let op = &self.ops[index];
        let (pattern, status, id) = (op.pattern, op.status, op.transfer);
        let room = if op.allocates { usize::MAX } else { op.sink.len() };
        let Some(other) = self.find_except(&pattern, Peer::may_have_stalled) else { return };
        if status.len.max(self.unmatched.at(other).status.len) > room || !self.keeps_order(index) {
            return;
        }
        let Some(incoming) = self.peers[status.source.slot()].incoming.get_mut(&id) else { return };
        if !incoming.buffer.is_allocated() {
            let Some(buffer) = ReceiveBuffer::allocate(status.len) else { return };
            incoming.buffer.move_to(buffer);
        }
        self.withdraw_receive(index);
        self.repost(index);
    }

    /// Whether no other receive can have taken a later message of the sender, which would then have overtaken this one.
    fn keeps_order(&self, index: usize) -> bool {
        let op = &self.ops[index];
        let peer = &self.peers[op.status.source.slot()];
        let has_all_later = |number: u64| {
            let waiting = self.unmatched.sent_by(peer.endpoint).filter(|arrival| arrival.order > op.arrival);
            peer.counters.messages_received() - number == waiting.count() as u64
        };
        op.order == self.last_receive
            || peer.incoming.get(&op.transfer).is_some_and(|it| has_all_later(it.number))
    }
}
