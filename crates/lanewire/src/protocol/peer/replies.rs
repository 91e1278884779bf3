//! The replies to one peer that have not left. They need no credit, so they are bounded by holding its calls back.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

/// This many replies may wait for one peer, whatever their length. It is twice the first window of calls.
const UNREAD_REPLIES: usize = 256;
/// Refusing a reply up to this length would save little memory.
const SHORT_REPLY: usize = 1 << 10;

#[derive(Default)]
pub struct Replies {
    count: usize,
    bytes: usize,
    /// Whether they were over the limit when that was last checked, here and for other threads.
    was_over: bool,
    shared_flag: Option<Arc<AtomicBool>>,
}

impl Replies {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn add(&mut self, bytes: usize) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
    }

    pub fn remove(&mut self, bytes: usize) {
        (self.count, self.bytes) = (self.count - 1, self.bytes - bytes);
    }

    pub fn clear(&mut self) {
        (self.count, self.bytes) = (0, 0);
    }

    /// A single reply may have any length, so that the next can be prepared while it travels.
    #[inline]
    pub fn are_over(&self, limit: usize) -> bool {
        self.count > 1 && self.bytes > limit
    }

    /// Whether a further reply of `len` bytes must be refused. Calls that were deferred or handed to tasks can be
    /// answered long after the peer has stopped reading, so pausing its handlers does not bound their replies.
    pub fn refuses(&self, len: usize, budget: usize) -> bool {
        len > SHORT_REPLY && self.count >= UNREAD_REPLIES && self.bytes > budget
    }

    /// A flag that tells any thread whether they are over the limit.
    pub fn shared_flag(&mut self) -> Arc<AtomicBool> {
        self.shared_flag.get_or_insert_with(|| Arc::new(self.was_over.into())).clone()
    }

    /// Brings that flag up to date. True if it has changed.
    #[inline]
    pub fn check(&mut self, limit: usize) -> bool {
        let is_over = self.are_over(limit);
        let has_changed = mem::replace(&mut self.was_over, is_over) != is_over;
        self.shared_flag.iter().filter(|_| has_changed).for_each(|flag| flag.store(is_over, SeqCst));
        has_changed
    }
}
