//! The gate: a lock that is biased to its owner, who enters without a locked instruction.
//!
//! The owner sets `inside` and then reads the signals. A visitor (another thread) raises a signal and then
//! reads `inside`. With a light barrier on the owner's side and a heavy one (`membarrier`) on the visitor's,
//! at least one of them sees the other's write.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::Arc,
};

use crate::os::{
    barrier, exit,
    sync::{AtomicU32, AtomicUsize, Mutex, MutexGuard, Ordering, lock},
};

/// A visitor is inside, or is checking whether it may enter.
const TAKEN: u32 = 1;
/// The system has no heavy barrier, so the owner must execute a full fence on entry. Never cleared.
const FENCED: u32 = 2;
/// This is a forked child's copy. Never cleared.
pub const FORKED: u32 = 4;
/// The service thread has seen pending work. Unless the owner enters and clears this, the service thread does
/// the work itself.
pub const DUE: u32 = 8;
/// Another thread has posted mail for the owner.
pub const MAIL: u32 = 16;
/// The process is exiting. The owner leaves the gate, so that the exiting thread can deliver completed sends.
pub const HALT: u32 = 32;

/// A value behind a biased lock. `inside` is at offset 0, so that storing to it needs no address arithmetic.
#[repr(C)]
pub struct Gate<T> {
    /// The owner's stack pointer while it is inside, and otherwise 0.
    inside: AtomicUsize,
    signals: AtomicU32,
    /// Held for the whole of a visit, so that an owner can sleep until it ends.
    visit: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the gate lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Gate<T> {}

/// The owner's handle, with which it enters the gate. Each gate has exactly one.
pub struct Key<T> {
    gate: Arc<Gate<T>>,
    /// The same gate. An `Arc` points at its counts, and adding their size would cost each entry an
    /// instruction.
    direct: NonNull<Gate<T>>,
}

// SAFETY: the pointer refers to the same gate as the `Arc`, and adds no other access.
unsafe impl<T: Send> Send for Key<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Key<T> {}

impl<T> Key<T> {
    pub fn new(value: T, has_heavy_barrier: bool) -> Self {
        let gate = Arc::new(Gate {
            inside: AtomicUsize::new(0),
            signals: AtomicU32::new(if has_heavy_barrier { 0 } else { FENCED }),
            visit: Mutex::new(()),
            value: UnsafeCell::new(value),
        });
        Self { direct: NonNull::from(&*gate), gate }
    }

    pub fn gate(&self) -> &Arc<Gate<T>> {
        &self.gate
    }

    /// Enters the gate, and returns and clears the signals `DUE` and `MAIL`. Returns `None` in a forked
    /// child.
    #[inline(always)]
    pub fn enter(&mut self) -> Option<(Inside<'_, T>, u32)> {
        // SAFETY: the `Arc` keeps the gate alive.
        let gate = unsafe { self.direct.as_ref() };
        exit::store_stack_pointer(&gate.inside);
        barrier::light();
        // Pairs with the Release that ends a visit.
        let signals = if gate.signals.load(Ordering::Acquire) == 0 { 0 } else { gate.enter_with_signals()? };
        Some((Inside(gate, PhantomData), signals))
    }

    /// Enters the gate only if no signal at all is raised.
    #[inline(always)]
    pub fn try_enter(&mut self) -> Option<Inside<'_, T>> {
        // SAFETY: the `Arc` keeps the gate alive.
        let gate = unsafe { self.direct.as_ref() };
        exit::store_stack_pointer(&gate.inside);
        barrier::light();
        // If there is a signal, dropping this leaves the gate again.
        let inside = Inside(gate, PhantomData);
        // Pairs with the Release that ends a visit.
        (gate.signals.load(Ordering::Acquire) == 0).then_some(inside)
    }
}

impl<T> Gate<T> {
    #[cold]
    #[inline(never)]
    fn enter_with_signals(&self) -> Option<u32> {
        barrier::full();
        let signals = self.signals.load(Ordering::Acquire);
        if signals & FORKED != 0 {
            return None;
        }
        if signals & TAKEN != 0 {
            // Wait for the visit to end. The next visitor to take the lock sees that the owner is inside.
            drop(lock(&self.visit));
        }
        Some(self.take_signals())
    }

    fn take_signals(&self) -> u32 {
        match self.signals.load(Ordering::Relaxed) & (DUE | MAIL | HALT) {
            0 => return 0,
            signals if signals & HALT != 0 => self.step_out(),
            _ => {}
        }
        self.signals.fetch_and(!(DUE | MAIL), Ordering::Acquire) & (DUE | MAIL)
    }

    /// Leaves the gate to the exiting thread, and enters again once that thread allows it, if the process
    /// still exists.
    #[cold]
    #[inline(never)]
    fn step_out(&self) {
        loop {
            let stack = self.inside.swap(0, Ordering::Release);
            if exit::wait_while_held() {
                self.signals.fetch_and(!HALT, Ordering::Relaxed);
            }
            self.inside.store(stack, Ordering::Relaxed);
            barrier::full();
            drop(lock(&self.visit));
            if !exit::is_hold_firm() {
                // The value may have changed.
                self.signal(DUE);
                return;
            }
        }
    }

    /// Raises a signal, and returns whether it was already raised.
    pub fn signal(&self, signal: u32) -> bool {
        self.signals.fetch_or(signal, Ordering::Release) & signal != 0
    }

    pub fn is_signalled(&self, signal: u32) -> bool {
        self.signals.load(Ordering::Relaxed) & signal != 0
    }

    /// Whether the owner is inside, or waits for a visit to end.
    pub fn is_wanted(&self) -> bool {
        self.inside.load(Ordering::Relaxed) != 0
    }

    pub fn is_entered_by_this_thread(&self) -> bool {
        let stack = self.inside.load(Ordering::Relaxed);
        stack != 0 && exit::is_on_this_stack(stack)
    }

    /// Runs `work` on the value, unless the owner is inside.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.is_wanted() {
            return None;
        }
        self.visit_locked(lock(&self.visit), work)
    }

    /// As [`visit`](Self::visit), but it does not wait for another visitor.
    pub fn try_visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.visit_locked(self.visit.try_lock().ok()?, work)
    }

    /// Runs `work` on the value in place of the owner, which is inside.
    ///
    /// # Safety
    /// The owner must be this thread, in a call that has left the value consistent and will never resume.
    pub unsafe fn take_over<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: no visitor comes in while the owner is inside, and the owner's references are never used
        // again.
        work(unsafe { &mut *self.value.get() })
    }

    fn visit_locked<R>(&self, _visit: MutexGuard<'_, ()>, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let is_fenced = self.signals.fetch_or(TAKEN, Ordering::Relaxed) & FENCED != 0;
        barrier::full();
        // The Acquire pairs with the Release with which the owner left.
        let is_free = (is_fenced || barrier::heavy_in_process()) && self.inside.load(Ordering::Acquire) == 0;
        // SAFETY: the owner is outside, and will see `TAKEN` and wait for the lock before it comes in.
        let result = is_free.then(|| work(unsafe { &mut *self.value.get() }));
        self.signals.fetch_and(!TAKEN, Ordering::Release);
        result
    }
}

/// The owner's guard on the value. Dropping it leaves the gate.
pub struct Inside<'a, T>(&'a Gate<T>, PhantomData<&'a mut T>);

impl<T> Inside<'_, T> {
    /// Returns and clears the signals that were raised since the owner entered. If the process is exiting,
    /// the owner yields the gate to the exiting thread here.
    #[inline]
    pub fn take_signals(&mut self) -> u32 {
        self.0.take_signals()
    }
}

impl<T> Deref for Inside<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no visitor comes in while the owner is inside, and the one key is borrowed.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Inside<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Inside<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inside.store(0, Ordering::Release);
    }
}
