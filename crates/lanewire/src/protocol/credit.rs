//! Credits keep the data that a receiver has not asked for within its budget.
//!
//! A receiver grants parts of its budget to senders as credit, and renews a grant as it is spent. A sender that runs
//! short requests more and waits. It gets either more, with a larger window from then on, or nothing; it then announces
//! its messages and keeps their payloads until credit comes again. So a receive for a later tag still completes while
//! the budget is used up.
//!
//! Large windows come only out of the first three quarters of the budget, so that senders which are stopped cannot
//! starve a new one. `recall` takes credit back from those that are idle.

use super::{Engine, recall::Recall};
use crate::{
    link::Consumed,
    wire::{Malformed, frame::Kind},
};

/// What a waiting message costs beside its payload.
const OVERHEAD: usize = 160;
pub const FIRST_WINDOW: usize = 32 << 10;
/// A window grows to this by use alone, as each renewal costs the network a packet.
const STEADY_WINDOW: usize = 1 << 20;
const MAX_WINDOW: usize = 8 << 20;
/// The largest window that the last quarter of the budget is used for.
const SMALL_WINDOW: usize = 128 << 10;
/// A sender with more active messages than this waiting for their handlers gets no credit from the last quarter of the
/// budget.
pub const LONG_INBOX: usize = 64;

#[inline(always)]
pub fn cost(len: usize) -> usize {
    len.wrapping_add(OVERHEAD)
}

/// The credit that this worker may spend on one peer.
#[derive(Default)]
pub struct SendCredits {
    pub credit: usize,
    pub credit_request: CreditRequest,
}

/// The state of the sender's request for more credit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CreditRequest {
    #[default]
    None,
    Sent,
    Denied,
}

/// The credit that this worker has granted to one peer.
#[derive(Default)]
pub struct Grant {
    /// Granted and not yet seen to be spent.
    pub left: usize,
    window: usize,
    /// The amount of the sender's denied request, or 0.
    denied: usize,
    pub recall: Recall,
}

impl Grant {
    /// Takes back credit that the sender has returned, and gives how much that was.
    pub fn take_back(&mut self, amount: usize) -> usize {
        let amount = amount.min(self.left);
        self.left -= amount;
        self.window = self.window.min(self.left);
        amount
    }

    /// False if the sender has spent more than it had.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) -> bool {
        self.left.checked_sub(cost(len)).map(|left| self.left = left).is_some()
    }

    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.left < self.window / 2
    }

    pub fn is_soon_low(&self) -> bool {
        self.left < self.window - self.window / 4
    }
}

pub const OVERDRAWN: Malformed = Malformed("it sent more than it had credit for");

impl Engine {
    /// Sets aside the credit that a session starts with. It is small, as most peers of a large job stay quiet.
    pub(super) fn make_first_grant(&mut self, slot: usize) {
        self.watch_credit();
        let peer = &mut self.peers[slot];
        if peer.link.session.first_grant.is_none() {
            let left = FIRST_WINDOW.min(self.pool / 64);
            self.pool -= left;
            peer.grant = Grant { left, window: left, ..Grant::default() };
            peer.link.session.first_grant = Some(left);
        }
    }

    #[inline(always)]
    pub(super) fn book_consumed(&mut self, slot: usize, Consumed { messages, bytes }: Consumed) {
        let (peer, cost) = (&mut self.peers[slot], messages * OVERHEAD + bytes);
        peer.counters.count_all_received(messages, bytes);
        // A sender that overdrew has cost no memory, and gains nothing by it.
        let spent = cost.min(peer.grant.left);
        (peer.grant.left, self.pool) = (peer.grant.left - spent, self.pool + spent);
        self.reactor.activity += messages as u64;
        if peer.grant.is_low() {
            self.renew_grant(slot);
        }
    }

    /// Returns a message's cost to the budget.
    #[inline(always)]
    pub(super) fn refund(&mut self, len: usize, is_charged: bool) {
        if is_charged {
            self.pool += cost(len);
        }
    }

    #[inline(never)]
    pub(super) fn renew_grant(&mut self, slot: usize) {
        if let Some(amount) = self.renewal(slot) {
            self.send_control(slot, Kind::Credit, [amount, 0]);
        }
    }

    /// The part of the pool that this sender may be granted.
    pub(super) fn pool_for(&self, slot: usize) -> usize {
        let is_ahead = self.peers[slot].inbox.len() > LONG_INBOX;
        self.pool.saturating_sub(if is_ahead { self.reserve() } else { 0 })
    }

    fn reserve(&self) -> usize {
        self.local.config.unmatched_budget.0 / 4
    }

    /// Grants more credit. The caller must send the amount to the peer.
    pub(super) fn renewal(&mut self, slot: usize) -> Option<u64> {
        let (pool, reserve) = (self.pool_for(slot), self.reserve());
        let grant = &mut self.peers[slot].grant;
        // Half of the budget is left for those who run short.
        if self.pool > 2 * reserve {
            grant.window = grant.window.max(STEADY_WINDOW.min(2 * grant.window).min(pool / 64));
        } else if self.pool < reserve {
            grant.window = grant.window.min(SMALL_WINDOW);
        }
        // Tiny amounts would cost a frame for every few messages.
        if pool >= grant.window / 4 { self.top_up(slot) } else { None }
    }

    fn top_up(&mut self, slot: usize) -> Option<u64> {
        let pool = self.pool_for(slot);
        let grant = &mut self.peers[slot].grant;
        let amount = grant.window.saturating_sub(grant.left).min(pool);
        (amount != 0).then_some(())?;
        (grant.left, grant.denied, self.pool) = (grant.left + amount, 0, self.pool - amount);
        grant.recall.note_grant();
        self.watch_credit();
        Some(amount as u64)
    }

    /// For a sender that announces a message. One that was denied does not ask again by itself.
    pub(super) fn review_grant(&mut self, slot: usize) {
        let grant = &self.peers[slot].grant;
        if grant.denied != 0 && self.pool_for(slot) >= grant.denied {
            self.answer_credit_request(slot, grant.denied);
        } else if grant.is_low() {
            self.renew_grant(slot);
        }
    }

    pub(super) fn on_credit_request(&mut self, slot: usize, needed: u64) {
        let needed = needed.min(isize::MAX as u64) as usize;
        if self.can_grant(slot, needed) || !self.recall_for(slot, needed) {
            self.answer_credit_request(slot, needed);
        }
    }

    pub(super) fn can_grant(&self, slot: usize, needed: usize) -> bool {
        self.peers[slot].grant.left + self.pool_for(slot) >= needed
    }

    pub(super) fn answer_credit_request(&mut self, slot: usize, needed: usize) {
        self.wake_with_control(slot);
        let (can_grant, reserve) = (self.can_grant(slot, needed), self.reserve());
        let grant = &mut self.peers[slot].grant;
        if !can_grant {
            grant.denied = needed;
            grant.window = grant.window.max(FIRST_WINDOW.min(self.local.config.unmatched_budget.0 / 8));
            return self.send_control(slot, Kind::Credit, [0, 0]);
        }
        // No one sender may hold much of what is left.
        let free = grant.left + self.pool;
        let ceiling = (free.saturating_sub(reserve) / 8).clamp(SMALL_WINDOW.min(free / 8), MAX_WINDOW);
        grant.window = grant.window.max(needed).saturating_mul(4).min(ceiling).max(needed);
        if let Some(amount) = self.top_up(slot) {
            self.send_control(slot, Kind::Credit, [amount, 0]);
        }
    }

    pub(super) fn on_credit(&mut self, slot: usize, amount: u64) {
        let credits = &mut self.peers[slot].credits;
        credits.credit = credits.credit.saturating_add(amount as usize);
        credits.credit_request = if amount == 0 { CreditRequest::Denied } else { CreditRequest::None };
        self.reactor.schedule_write(slot);
    }
}
