//! Credits keep the data that a receiver has not asked for within its budget.
//!
//! A receiver promises parts of its budget to senders, and renews a promise as it is spent. A sender that runs
//! short says so and waits. It gets either more, with a larger window from then on, or nothing; it then
//! announces its messages and keeps their payloads until credit comes again.

use super::Engine;
use crate::wire::{Malformed, frame::Kind};

/// What a waiting message costs beside its payload.
const OVERHEAD: usize = 160;
const FIRST_WINDOW: usize = 32 << 10;
/// A window grows to this by use alone, as each renewal costs the network a packet.
const STEADY_WINDOW: usize = 1 << 20;
const MAX_WINDOW: usize = 8 << 20;

#[inline(always)]
pub fn cost(len: usize) -> usize {
    len.wrapping_add(OVERHEAD)
}

/// The sender's side.
#[derive(Default)]
pub struct Wallet {
    pub credit: usize,
    pub hunger: Hunger,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Hunger {
    #[default]
    None,
    Said,
    Denied,
}

/// The receiver's side.
#[derive(Default)]
pub struct Grant {
    /// Promised and not yet seen to be spent.
    pub left: usize,
    window: usize,
    /// What the sender asked for in vain, or 0.
    denied: usize,
    /// Whether the sender waits for an answer to its hunger, and must be woken for it.
    pub is_awaited: bool,
}

impl Grant {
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

/// Messages that were used up as they came. They never took memory, so they are booked together.
#[derive(Default)]
pub struct Tab {
    messages: usize,
    bytes: usize,
}

impl Tab {
    #[inline(always)]
    pub fn add(&mut self, len: usize) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + len);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.messages == 0
    }
}

pub const OVERDRAWN: Malformed = Malformed("it sent more than it had credit for");

impl Engine {
    /// The credit that a session starts with. It is small, as most peers of a large job stay quiet.
    pub(super) fn first_grant(&mut self, slot: usize) -> u64 {
        let peer = &mut self.peers[slot];
        *peer.session.first_grant.get_or_insert_with(|| {
            let left = FIRST_WINDOW.min(self.pool / 64);
            self.pool -= left;
            peer.grant = Grant { left, window: left, ..Grant::default() };
            left
        }) as u64
    }

    #[inline(always)]
    pub(super) fn settle_tab(&mut self, slot: usize, Tab { messages, bytes }: Tab) {
        let (peer, cost) = (&mut self.peers[slot], messages * OVERHEAD + bytes);
        peer.counters.count_all_received(messages, bytes);
        // A sender that overdrew has cost no memory, and gains nothing by it.
        let spent = cost.min(peer.grant.left);
        (peer.grant.left, self.pool) = (peer.grant.left - spent, self.pool + spent);
        self.activity += messages as u64;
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

    /// Books more credit, of which the sender must then be told.
    pub(super) fn renewal(&mut self, slot: usize) -> Option<u64> {
        let grant = &mut self.peers[slot].grant;
        // Promises are never taken back, so half of the budget is left for those who run short.
        if self.pool > self.site.config.unmatched_budget.0 / 2 {
            grant.window = grant.window.max(STEADY_WINDOW.min(2 * grant.window).min(self.pool / 64));
        }
        // Crumbs would cost a frame for every few messages.
        if self.pool >= grant.window / 4 { self.top_up(slot) } else { None }
    }

    fn top_up(&mut self, slot: usize) -> Option<u64> {
        let grant = &mut self.peers[slot].grant;
        let amount = grant.window.saturating_sub(grant.left).min(self.pool);
        (amount != 0).then(|| {
            (grant.left, grant.denied, self.pool) = (grant.left + amount, 0, self.pool - amount);
            amount as u64
        })
    }

    /// For a sender that announces a message. One that was denied does not ask again by itself.
    pub(super) fn review_grant(&mut self, slot: usize) {
        let grant = &self.peers[slot].grant;
        if grant.denied != 0 && self.pool >= grant.denied {
            self.on_hunger(slot, grant.denied as u64);
        } else if grant.is_low() {
            self.renew_grant(slot);
        }
    }

    pub(super) fn on_hunger(&mut self, slot: usize, needed: u64) {
        self.schedule_pump(slot);
        let (grant, needed) = (&mut self.peers[slot].grant, needed.min(isize::MAX as u64) as usize);
        grant.is_awaited = true;
        if grant.left + self.pool < needed {
            grant.denied = needed;
            grant.window = grant.window.max(FIRST_WINDOW.min(self.site.config.unmatched_budget.0 / 8));
            return self.send_control(slot, Kind::Credit, [0, 0]);
        }
        // No one sender may hold much of what is left.
        let ceiling = MAX_WINDOW.min((grant.left + self.pool) / 8);
        grant.window = grant.window.max(needed).saturating_mul(4).min(ceiling).max(needed);
        if let Some(amount) = self.top_up(slot) {
            self.send_control(slot, Kind::Credit, [amount, 0]);
        }
    }

    pub(super) fn on_credit(&mut self, slot: usize, amount: u64) {
        let wallet = &mut self.peers[slot].wallet;
        wallet.credit = wallet.credit.saturating_add(amount as usize);
        wallet.hunger = if amount == 0 { Hunger::Denied } else { Hunger::None };
        self.schedule_pump(slot);
    }
}
