//! Takes unspent credit back, so that idle senders do not use up the budget.
//!
//! While over half of the budget is granted or in use, a sweep asks each idle sender to return what it has above its
//! share. A request for credit that the pool cannot meet recalls from all senders at once, and waits a moment for that.

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant},
};

use super::{
    Engine,
    credit::{FIRST_WINDOW, cost},
    peer::Peer,
};
use crate::{link::Timer, os, wire::frame::Quota};

const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// How long a request waits for recalled credit. A sender that is stopped returns none.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// The state of credit recall for one sender.
#[derive(Default)]
pub struct Recall {
    /// What it was last told to keep, if it has been given no credit since.
    kept: Option<usize>,
    /// Until when its answer is waited for.
    awaited_until: Option<Instant>,
    /// One more than its count of messages at the last sweep, or 0 before the first.
    swept_at: u64,
    /// The credit that it has asked for, while that request waits.
    needed: Option<usize>,
}

impl Recall {
    pub fn note_grant(&mut self) {
        self.kept = None;
    }
}

/// The state of credit recall for the whole worker.
#[derive(Default)]
pub struct Recalls {
    is_sweep_due: bool,
    /// The slots whose requests wait.
    waiting: Vec<usize>,
    /// The slots that were asked for credit, the earliest first. Some may have answered.
    asked: VecDeque<usize>,
}

impl Engine {
    fn is_short_of_credit(&self) -> bool {
        self.pool < self.local.config.unmatched_budget.0 / 2
    }

    /// Schedules a sweep if one is needed.
    #[inline]
    pub(super) fn watch_credit(&mut self) {
        if self.is_short_of_credit() {
            self.schedule_sweep();
        }
    }

    fn schedule_sweep(&mut self) {
        if !mem::replace(&mut self.recalls.is_sweep_due, true) {
            self.reactor.timers.add(os::now() + SWEEP_INTERVAL, Timer::Credit);
        }
    }

    /// What a sender may keep. All of them together keep at most a quarter of the budget.
    fn share_of_credit(&self) -> usize {
        FIRST_WINDOW.min(self.local.config.unmatched_budget.0 / 4 / self.peers.len().max(1))
    }

    /// The senders that hold more than their share, and have not been asked for it. Shares shrink as peers come.
    fn holders(&self) -> Vec<usize> {
        let share = self.share_of_credit();
        let holding = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.grant.left > share && peer.link.session.is_established());
        holding
            .filter(|(_, peer)| peer.grant.recall.kept.is_none_or(|kept| kept > share + share / 2))
            .map(|(slot, _)| slot)
            .collect()
    }

    fn recall(&mut self, slot: usize) {
        let share = self.share_of_credit();
        let recall = &mut self.peers[slot].grant.recall;
        recall.kept = Some(share);
        if recall.awaited_until.replace(os::now() + LONGEST_WAIT).is_none() {
            self.recalls.asked.push_back(slot);
        }
        self.send_quota(slot, Quota::RecallCredit, share);
    }

    pub(super) fn sweep_credit(&mut self) {
        self.recalls.is_sweep_due = false;
        self.answer_waiting();
        for slot in if self.is_short_of_credit() { self.holders() } else { Vec::new() } {
            let peer = &mut self.peers[slot];
            let mark = peer.counters.messages_received() + 1;
            if mem::replace(&mut peer.grant.recall.swept_at, mark) == mark {
                self.recall(slot);
            } else {
                self.schedule_sweep();
            }
        }
        if !self.recalls.waiting.is_empty() {
            self.schedule_sweep();
        }
    }

    /// Whether any sender may still return credit in time.
    fn expects_credit(&mut self) -> bool {
        let now = os::now();
        while let Some(&slot) = self.recalls.asked.front() {
            if let Some(peer) = self.peers.get_mut(slot) {
                if peer.grant.recall.awaited_until > Some(now) {
                    return true;
                }
                peer.grant.recall.awaited_until = None;
            }
            self.recalls.asked.pop_front();
        }
        false
    }

    /// Recalls credit for a request that cannot be met now. True if the request is to wait for it.
    pub(super) fn recall_for(&mut self, slot: usize, needed: usize) -> bool {
        self.holders().into_iter().filter(|&other| other != slot).for_each(|other| self.recall(other));
        if !self.expects_credit() {
            return false;
        }
        if self.peers[slot].grant.recall.needed.replace(needed).is_none() {
            self.recalls.waiting.push(slot);
        }
        self.schedule_sweep();
        true
    }

    /// Answers the requests that can be met, and all of them once no more credit is expected.
    fn answer_waiting(&mut self) {
        let expects_credit = self.expects_credit();
        for slot in mem::take(&mut self.recalls.waiting) {
            let Some(needed) = self.peers.get(slot).and_then(|peer| peer.grant.recall.needed) else {
                continue;
            };
            if !expects_credit || self.can_grant(slot, needed) {
                self.peers[slot].grant.recall.needed = None;
                self.answer_credit_request(slot, needed);
            } else {
                self.recalls.waiting.push(slot);
            }
        }
    }

    pub(super) fn on_recall(&mut self, slot: usize, kept: usize) {
        let Peer { credits, outbound, link, .. } = &mut self.peers[slot];
        // Two senders would otherwise take the same credit from each other for ever, each before it is spent.
        let next = outbound
            .queue
            .front()
            .map(|message| message.source.len())
            .filter(|&len| len <= link.eager_limit());
        let kept = kept.max(next.map_or(0, cost));
        let amount = credits.credit.saturating_sub(kept);
        credits.credit -= amount;
        self.send_quota(slot, Quota::ReturnCredit, amount);
    }

    pub(super) fn on_returned_credit(&mut self, slot: usize, amount: usize) {
        let grant = &mut self.peers[slot].grant;
        self.pool += grant.take_back(amount);
        grant.recall.awaited_until = None;
        self.answer_waiting();
    }
}
