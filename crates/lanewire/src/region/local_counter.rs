//! Counters. Each is two words of a region: its value, and a flag that is set while a waiter sleeps on it.
//!
//! The waiter sets the flag and then reads the value. The writer changes the value and then reads the flag.
//! All four accesses are sequentially consistent, so at least one of the two sees the other's write.
#![allow(unsafe_code)]

use std::{
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst, fence},
    },
};

use super::{Backing, Registry};
use crate::error::Result;

/// Adds to a counter. Returns true if its waiters must now be woken.
///
/// # Safety
/// `at` must be aligned, and point to [`LocalCounter::LEN`] bytes of a region.
#[inline]
pub unsafe fn add_to_counter(at: *mut u8, amount: u64) -> bool {
    // SAFETY: the caller vouches for the words.
    let [value, has_sleeper] = unsafe { &*at.cast::<[AtomicU64; 2]>() };
    value.fetch_add(amount, SeqCst);
    has_sleeper.load(SeqCst) != 0 && has_sleeper.swap(0, SeqCst) != 0
}

/// A counter in this process. It must not be used in a forked child.
#[derive(Clone)]
pub struct LocalCounter {
    view: CounterView,
    _writer_guard: Arc<WriterGuard>,
}

/// A read-only handle on a counter, which a wait holds.
#[derive(Clone)]
pub struct CounterView {
    pub backing: Arc<Backing>,
    offset: usize,
    writer_guard: Weak<WriterGuard>,
}

/// Lives for as long as anything can change a counter. Dropping it wakes the waiters, as the value is then
/// final.
struct WriterGuard(Arc<Registry>);

impl Drop for WriterGuard {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.wake_sleepers();
        }
    }
}

impl LocalCounter {
    pub const LEN: usize = 16;

    pub fn new(backing: Arc<Backing>, offset: usize) -> Result<Self> {
        assert!(backing.locate(offset, Self::LEN)?.addr().is_multiple_of(8));
        let writer_guard = Arc::new(WriterGuard(backing.registry.clone()));
        Ok(Self {
            view: CounterView { backing, offset, writer_guard: Arc::downgrade(&writer_guard) },
            _writer_guard: writer_guard,
        })
    }

    pub fn view(&self) -> CounterView {
        self.view.clone()
    }

    pub fn add(&self, amount: u64) {
        // SAFETY: `new` checked the offset and the alignment.
        if unsafe { add_to_counter(self.backing.base().add(self.offset), amount) } {
            self.backing.registry.wake_sleepers();
        }
    }
}

impl Deref for LocalCounter {
    type Target = CounterView;

    #[inline]
    fn deref(&self) -> &CounterView {
        &self.view
    }
}

impl CounterView {
    #[inline]
    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: `LocalCounter::new` checked the offset and the alignment, and the backing keeps the words
        // alive.
        unsafe { &*self.backing.base().add(self.offset).cast() }
    }

    #[inline]
    pub fn value(&self) -> u64 {
        self.words()[0].load(SeqCst)
    }

    /// The counter's address, which identifies it for as long as this view lives.
    pub fn address(&self) -> u64 {
        (self.backing.base().addr() + self.offset) as u64
    }

    /// Whether anything can still change the counter. After `false`, the value is final.
    pub fn may_change(&self) -> bool {
        self.writer_guard.strong_count() != 0 || {
            fence(SeqCst);
            false
        }
    }

    /// Has `wake_fd` notified at the next change. The caller must read the value again before it sleeps.
    pub fn ask_to_wake(&self, wake_fd: &Arc<crate::os::poller::EventFd>) {
        self.backing.registry.add_sleeper(wake_fd);
        self.words()[1].store(1, SeqCst);
    }
}
