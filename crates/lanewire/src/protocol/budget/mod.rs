//! Credit keeps the data that a receiver has not asked for within its budget.
//!
//! A receiver grants parts of its budget to senders as credit, and renews a grant as it is spent. A sender that runs
//! short requests more and waits. It gets either more, with a larger window from then on, or nothing; it then announces
//! its messages and keeps their payloads until credit comes again. So a receive for a later tag still completes while
//! the budget is used up.
//!
//! Large windows come only out of the first three quarters of the budget, so that senders which are stopped cannot
//! starve a new one. `recall` takes credit back from those that are idle.

mod announcements;
mod recall;

use std::{collections::VecDeque, mem, time::Instant};

pub use announcements::AnnouncementPool;
use slab::Slab;

use super::peer::{FIRST_WINDOW, Peer, PerPeer, cost, cost_of_all, set_slot};
use crate::{
    link::{Consumed, Reactor},
    wire::{Malformed, frame::Kind},
};

/// A window grows to this by use alone, as each renewal costs the network a packet.
const STEADY_WINDOW: usize = 1 << 20;
const MAX_WINDOW: usize = 8 << 20;
/// The largest window that the last quarter of the budget is used for.
const SMALL_WINDOW: usize = 128 << 10;
/// A sender with more active messages than this waiting for their handlers gets no credit from the last quarter of the
/// budget.
pub const LONG_INBOX: usize = 64;

pub const OVERDRAWN: Malformed = Malformed("it sent more than it had credit for");

/// The memory for unmatched messages, and who may fill it.
pub struct Budget {
    limit: usize,
    /// The part that is neither granted to a sender nor in use.
    pool: usize,
    senders: PerPeer<CreditState>,
    /// The slots whose requests wait for recalled credit.
    waiting: Vec<usize>,
    /// The slots that were asked to return credit, the earliest first. Some may have answered.
    recalled: VecDeque<usize>,
    pub announcements: AnnouncementPool,
}

/// What one sender has asked for, and has been asked for.
#[derive(Default)]
struct CreditState {
    /// The amount of its denied request, or 0.
    denied: usize,
    /// The amount of its request, while that waits for recalled credit.
    needed: Option<usize>,
    /// What it was last told to keep, if it has been given no credit since.
    kept: Option<usize>,
    /// Until when its answer to that is waited for.
    awaited_until: Option<Instant>,
    /// One more than its count of messages at the last sweep, or 0 before the first.
    swept_at: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (senders, waiting, recalled) = Default::default();
        Self { limit, pool: limit, senders, waiting, recalled, announcements: AnnouncementPool::new(limit) }
    }

    pub fn add_peer(&mut self, slot: usize) {
        set_slot(&mut self.senders, slot, CreditState::default());
    }

    /// The bytes that waiting messages take.
    pub fn in_use(&self, peers: &Slab<Peer>) -> usize {
        self.limit.saturating_sub(self.pool + peers.iter().map(|(_, peer)| peer.grant.left()).sum::<usize>())
    }

    /// Sets aside the credit that a session starts with. It is small, as most peers of a large job stay quiet.
    pub fn make_first_grant(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        self.sweep_if_short(reactor);
        peer.link.grant_once(|| {
            peer.grant.set_window(FIRST_WINDOW.min(self.pool / 64));
            self.pool -= peer.grant.top_up(self.pool);
            peer.grant.left()
        });
    }

    /// Takes back all that a peer holds, as its session ends.
    pub fn end_grant(&mut self, peer: &mut Peer) {
        self.pool += mem::take(&mut peer.grant).left();
        self.add_peer(peer.endpoint.slot());
    }

    /// Accounts for messages that never took memory.
    #[inline(always)]
    pub fn book(&mut self, peer: &mut Peer, reactor: &mut Reactor, consumed: Consumed) {
        self.count(peer, reactor, consumed);
        self.renew_if_low(peer, reactor);
    }

    /// As [`book`](Self::book), for a caller that renews the grant itself.
    #[inline(always)]
    pub fn count(&mut self, peer: &mut Peer, reactor: &mut Reactor, Consumed { messages, bytes }: Consumed) {
        peer.counters.count_received(messages, bytes);
        // A sender that overdrew has cost no memory, and gains nothing by it.
        self.pool += peer.grant.take(cost_of_all(messages, bytes));
        reactor.add_activity(messages as u64);
    }

    #[inline(always)]
    pub fn charge(&mut self, peer: &mut Peer, reactor: &mut Reactor, len: usize) -> Result<(), Malformed> {
        peer.counters.count_received(1, len);
        if !peer.grant.spend(len) {
            // It will be refunded like any other.
            self.pool = self.pool.saturating_sub(cost(len));
            return Err(OVERDRAWN);
        }
        self.renew_if_low(peer, reactor);
        Ok(())
    }

    /// Charges a message that is given back to the pool itself. False if that has no room.
    pub fn try_charge_pool(&mut self, len: usize) -> bool {
        self.pool.checked_sub(cost(len)).map(|left| self.pool = left).is_some()
    }

    /// Returns a message's cost to the pool.
    #[inline(always)]
    pub fn refund(&mut self, len: usize, is_charged: bool) {
        if is_charged {
            self.pool += cost(len);
        }
    }

    #[inline(always)]
    pub fn renew_if_low(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        if peer.grant.is_low() {
            self.renew(peer, reactor);
        }
    }

    #[inline(never)]
    fn renew(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        if let Some(amount) = self.renewal(peer, reactor) {
            peer.send_control(reactor, Kind::Credit, [amount, 0]);
        }
    }

    fn reserve(&self) -> usize {
        self.limit / 4
    }

    /// The part of the pool that this sender may be granted.
    fn pool_for(&self, peer: &Peer) -> usize {
        self.pool.saturating_sub(if peer.queued_messages > LONG_INBOX { self.reserve() } else { 0 })
    }

    /// Grants more credit. The caller must send the amount to the peer.
    pub fn renewal(&mut self, peer: &mut Peer, reactor: &mut Reactor) -> Option<u64> {
        let (pool, window) = (self.pool_for(peer), peer.grant.window());
        // Half of the budget is left for those who run short.
        if self.pool > 2 * self.reserve() {
            peer.grant.set_window(window.max(STEADY_WINDOW.min(2 * window).min(pool / 64)));
        } else if self.pool < self.reserve() {
            peer.grant.set_window(window.min(SMALL_WINDOW));
        }
        // Tiny amounts would cost a frame for every few messages.
        if pool >= peer.grant.window() / 4 { self.top_up(peer, reactor) } else { None }
    }

    fn top_up(&mut self, peer: &mut Peer, reactor: &mut Reactor) -> Option<u64> {
        let amount = peer.grant.top_up(self.pool_for(peer));
        (amount != 0).then_some(())?;
        let sender = &mut self.senders[peer.endpoint.slot()];
        (sender.denied, sender.kept, self.pool) = (0, None, self.pool - amount);
        self.sweep_if_short(reactor);
        Some(amount as u64)
    }

    /// For a sender that announces a message. One that was denied does not ask again by itself.
    pub fn review(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        match self.senders[peer.endpoint.slot()].denied {
            denied if denied != 0 && self.pool_for(peer) >= denied => self.answer(peer, reactor, denied),
            _ => self.renew_if_low(peer, reactor),
        }
    }

    pub fn on_request(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor, slot: usize, needed: u64) {
        let needed = needed.min(isize::MAX as u64) as usize;
        if self.can_grant(&peers[slot], needed) || !self.recall_for(peers, reactor, slot, needed) {
            self.answer(&mut peers[slot], reactor, needed);
        }
    }

    fn can_grant(&self, peer: &Peer, needed: usize) -> bool {
        peer.grant.left() + self.pool_for(peer) >= needed
    }

    fn answer(&mut self, peer: &mut Peer, reactor: &mut Reactor, needed: usize) {
        peer.wake_after_control(reactor);
        let (window, free) = (peer.grant.window(), peer.grant.left() + self.pool);
        if !self.can_grant(peer, needed) {
            self.senders[peer.endpoint.slot()].denied = needed;
            peer.grant.set_window(window.max(FIRST_WINDOW.min(self.limit / 8)));
            return peer.send_control(reactor, Kind::Credit, [0, 0]);
        }
        // No one sender may hold much of what is left.
        let ceiling = (free.saturating_sub(self.reserve()) / 8).clamp(SMALL_WINDOW.min(free / 8), MAX_WINDOW);
        peer.grant.set_window(window.max(needed).saturating_mul(4).min(ceiling).max(needed));
        if let Some(amount) = self.top_up(peer, reactor) {
            peer.send_control(reactor, Kind::Credit, [amount, 0]);
        }
    }
}
