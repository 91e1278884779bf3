//! Bounds the memory that the library allocates for the long active messages of all senders together.

use std::mem;

use foldhash::HashMap;

/// A payload up to this length never waits, so that a stopped sender of a huge one does not hold up the others.
const SHORT: usize = 1 << 20;

/// Each peer has at most one such payload, at the head of its inbox.
#[derive(Default)]
pub struct Allocations {
    by_slot: HashMap<usize, usize>,
    total: usize,
    waiters: Vec<usize>,
}

impl Allocations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.total == 0
    }

    /// Whether a peer's payload may be accepted now. If not, a [`release`](Self::release) gives its slot.
    pub fn admit(&mut self, slot: usize, len: usize, limit: usize) -> bool {
        // One past the limit is refused, or goes to the user's buffer.
        let fits = len <= SHORT || len > limit || self.total <= limit - len;
        if !fits && !self.waiters.contains(&slot) {
            self.waiters.push(slot);
        }
        fits
    }

    pub fn add(&mut self, slot: usize, len: usize) {
        if len > SHORT {
            self.by_slot.insert(slot, len);
            self.total += len;
        }
    }

    /// For a message that leaves the head of a peer's inbox. Gives the slots that may now be admitted.
    pub fn release(&mut self, slot: usize) -> Vec<usize> {
        self.waiters.retain(|&waiter| waiter != slot);
        let Some(len) = self.by_slot.remove(&slot) else { return Vec::new() };
        self.total -= len;
        mem::take(&mut self.waiters)
    }
}
