//! Takes unspent credit back, so that idle senders do not use up the budget.
//!
//! While over half of the budget is granted or in use, a sweep asks each idle sender to return what it has above its
//! share. A request for credit that the pool cannot meet recalls from all senders at once, and waits a moment for that.

use std::{mem, time::Duration};

use slab::Slab;

use super::Budget;
use crate::{
    link::{Reactor, Review},
    os,
    protocol::peer::{FIRST_WINDOW, Peer},
    wire::frame::Quota,
};

const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// How long a request waits for recalled credit. A sender that is stopped returns none.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

fn schedule_sweep(reactor: &mut Reactor) {
    reactor.timers.review_after(Review::Credit, || SWEEP_INTERVAL);
}

impl Budget {
    fn is_short(&self) -> bool {
        self.pool < self.limit / 2
    }

    #[inline]
    pub(super) fn sweep_if_short(&self, reactor: &mut Reactor) {
        if self.is_short() {
            schedule_sweep(reactor);
        }
    }

    /// What a sender may keep. All of them together keep at most a quarter of the budget.
    fn share(&self, peers: &Slab<Peer>) -> usize {
        FIRST_WINDOW.min(self.limit / 4 / peers.len().max(1))
    }

    /// Whether a sender holds more than its share, and has not been asked for it. Shares shrink as peers come.
    fn holds_excess(&self, peer: &Peer, share: usize) -> bool {
        let kept = self.senders[peer.endpoint.slot()].kept;
        peer.grant.left() > share
            && peer.link.is_established()
            && kept.is_none_or(|kept| kept > share + share / 2)
    }

    fn recall(&mut self, peer: &mut Peer, reactor: &mut Reactor, share: usize) {
        let sender = &mut self.senders[peer.endpoint.slot()];
        sender.kept = Some(share);
        if sender.awaited_until.replace(os::now() + LONGEST_WAIT).is_none() {
            self.recalled.push_back(peer.endpoint.slot());
        }
        peer.send_quota(reactor, Quota::RecallCredit, share);
    }

    pub fn sweep(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor) {
        self.answer_waiting(peers, reactor);
        let share = self.share(peers);
        for (slot, peer) in peers.iter_mut().take(if self.is_short() { usize::MAX } else { 0 }) {
            let mark = peer.counters.messages_received() + 1;
            if !self.holds_excess(peer, share) {
            } else if mem::replace(&mut self.senders[slot].swept_at, mark) == mark {
                self.recall(peer, reactor, share);
            } else {
                schedule_sweep(reactor);
            }
        }
        if !self.waiting.is_empty() {
            schedule_sweep(reactor);
        }
    }

    /// Whether any sender may still return credit in time.
    fn expects_credit(&mut self) -> bool {
        let now = os::now();
        while let Some(&slot) = self.recalled.front() {
            if self.senders[slot].awaited_until > Some(now) {
                return true;
            }
            self.senders[slot].awaited_until = None;
            self.recalled.pop_front();
        }
        false
    }

    /// Recalls credit for a request that cannot be met now. True if the request is to wait for it.
    pub(super) fn recall_for(
        &mut self,
        peers: &mut Slab<Peer>,
        reactor: &mut Reactor,
        slot: usize,
        needed: usize,
    ) -> bool {
        let share = self.share(peers);
        for (other, peer) in peers {
            if other != slot && self.holds_excess(peer, share) {
                self.recall(peer, reactor, share);
            }
        }
        if !self.expects_credit() {
            return false;
        }
        if self.senders[slot].needed.replace(needed).is_none() {
            self.waiting.push(slot);
        }
        schedule_sweep(reactor);
        true
    }

    /// Answers the requests that can be met, and all of them once no more credit is expected.
    fn answer_waiting(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor) {
        let expects_credit = self.expects_credit();
        for slot in mem::take(&mut self.waiting) {
            let Some(needed) = self.senders[slot].needed else { continue };
            if !expects_credit || self.can_grant(&peers[slot], needed) {
                self.senders[slot].needed = None;
                self.answer(&mut peers[slot], reactor, needed);
            } else {
                self.waiting.push(slot);
            }
        }
    }

    pub fn on_returned(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor, slot: usize, amount: usize) {
        let grant = &mut peers[slot].grant;
        self.pool += grant.take(amount);
        grant.set_window(grant.window().min(grant.left()));
        self.senders[slot].awaited_until = None;
        self.answer_waiting(peers, reactor);
    }
}
