//! Bounds the memory that the library allocates for the long active messages of all senders together.

use foldhash::HashMap;

/// A payload up to this length never waits, so that a stopped sender of a huge one does not hold up the others.
const SHORT: usize = 1 << 20;

/// Each peer has at most one such payload, at the head of its inbox.
#[derive(Default)]
pub struct Allocations {
    by_slot: HashMap<usize, usize>,
    total: usize,
    /// In the order in which they are admitted.
    waiters: Vec<usize>,
}

impl Allocations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.total == 0 && self.waiters.is_empty()
    }

    /// Whether a peer's payload may be accepted now. If not, the peer is among the [waiters](Self::waiters).
    pub fn admit(&mut self, slot: usize, len: usize, limit: usize) -> bool {
        let is_first = self.waiters.first().is_none_or(|&first| first == slot);
        // One past the limit is refused, or goes to the user's buffer.
        let fits = len <= SHORT || len > limit || (is_first && self.total <= limit - len);
        if fits {
            self.stop_waiting(slot);
        } else if !self.waiters.contains(&slot) {
            self.waiters.push(slot);
        }
        fits
    }

    pub fn waiters(&self) -> &[usize] {
        &self.waiters
    }

    /// True if the peer was waiting.
    pub fn stop_waiting(&mut self, slot: usize) -> bool {
        self.waiters.iter().position(|&waiter| waiter == slot).map(|at| self.waiters.remove(at)).is_some()
    }

    pub fn add(&mut self, slot: usize, len: usize) {
        if len > SHORT {
            self.by_slot.insert(slot, len);
            self.total += len;
        }
    }

    /// For a message that leaves the head of a peer's inbox. True if that may let a waiter in.
    pub fn remove(&mut self, slot: usize) -> bool {
        self.by_slot.remove(&slot).map(|len| self.total -= len).is_some() | self.stop_waiting(slot)
    }
}
