//! Counters. Each is two words of a region: its value, and a flag that says that somebody sleeps on it.
//!
//! The sleeper sets the flag and reads the value. The mover changes the value and reads the flag. All four are
//! sequentially consistent, so one of them sees the other.
#![allow(unsafe_code)]

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use super::Backing;
use crate::error::Result;

/// Moves a counter. True if its sleepers must now be woken.
///
/// # Safety
/// `at` must be aligned, and lead to [`Tally::LEN`] bytes of a region.
#[inline]
pub unsafe fn add_to_counter(at: *mut u8, amount: u64) -> bool {
    // SAFETY: the caller vouches for the words.
    let [value, has_sleeper] = unsafe { &*at.cast::<[AtomicU64; 2]>() };
    value.fetch_add(amount, SeqCst);
    has_sleeper.load(SeqCst) != 0 && has_sleeper.swap(0, SeqCst) != 0
}

/// A counter in this process. It must not be used in a forked child.
#[derive(Clone)]
pub struct Tally {
    pub backing: Arc<Backing>,
    offset: usize,
}

impl Tally {
    pub const LEN: usize = 16;

    pub fn new(backing: Arc<Backing>, offset: usize) -> Result<Self> {
        assert!(backing.locate(offset, Self::LEN)?.addr().is_multiple_of(8));
        Ok(Self { backing, offset })
    }

    #[inline]
    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: `new` checked the place, and the backing keeps it alive.
        unsafe { &*self.backing.base().add(self.offset).cast() }
    }

    #[inline]
    pub fn value(&self) -> u64 {
        self.words()[0].load(SeqCst)
    }

    pub fn add(&self, amount: u64) {
        // SAFETY: `new` checked the place.
        if unsafe { add_to_counter(self.backing.base().add(self.offset), amount) } {
            self.backing.registry.wake_sleepers();
        }
    }

    /// The value must be read once more after this.
    pub fn ask_to_wake(&self, bell: &Arc<crate::os::poller::Bell>) {
        self.backing.registry.add_sleeper(bell);
        self.words()[1].store(1, SeqCst);
    }
}
