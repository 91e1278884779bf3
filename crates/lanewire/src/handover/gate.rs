//! A lock that costs its usual holder no locked instruction.
//!
//! The owner says that it is inside and looks at the signals. A visitor signals and looks whether the owner is
//! inside. A light barrier on one side and a heavy one on the other make at least one of them see the other.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use crate::os::{
    barrier,
    sync::{AtomicBool, AtomicU32, Mutex, Ordering, lock},
};

/// A visitor is inside, or about to find out whether it may be.
const TAKEN: u32 = 1;
/// There is no heavy barrier, so the owner must pass a full one. Never cleared.
const FENCED: u32 = 2;
/// This is a forked child's copy. Never cleared.
pub const FORKED: u32 = 4;
/// The service thread has seen work. If the owner does not come in and clear this, it does the work itself.
pub const DUE: u32 = 8;
/// Another thread has left something for the owner.
pub const MAIL: u32 = 16;

pub struct Gate<T> {
    inside: AtomicBool,
    signals: AtomicU32,
    /// Held for the whole of a visit, so that an owner can sleep until it ends.
    visit: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the gate lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Gate<T> {}

/// The owner's way in. There is one for each gate.
pub struct Key<T>(Arc<Gate<T>>);

impl<T> Key<T> {
    pub fn new(value: T, has_heavy_barrier: bool) -> Self {
        Self(Arc::new(Gate {
            inside: AtomicBool::new(false),
            signals: AtomicU32::new(if has_heavy_barrier { 0 } else { FENCED }),
            visit: Mutex::new(()),
            value: UnsafeCell::new(value),
        }))
    }

    pub fn gate(&self) -> &Arc<Gate<T>> {
        &self.0
    }

    /// Goes in, and takes the signals `DUE` and `MAIL`. `None` in a forked child.
    #[inline(always)]
    pub fn enter(&mut self) -> Option<(Inside<'_, T>, u32)> {
        let gate = &*self.0;
        gate.inside.store(true, Ordering::Relaxed);
        barrier::light();
        // Pairs with the Release that ends a visit.
        let signals = if gate.signals.load(Ordering::Acquire) == 0 { 0 } else { gate.enter_with_signals()? };
        Some((Inside(gate, PhantomData), signals))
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
            // Whoever takes the lock next sees that the owner is inside.
            drop(lock(&self.visit));
        }
        Some(self.take_signals())
    }

    fn take_signals(&self) -> u32 {
        match self.signals.load(Ordering::Relaxed) & (DUE | MAIL) {
            0 => 0,
            _ => self.signals.fetch_and(!(DUE | MAIL), Ordering::Acquire) & (DUE | MAIL),
        }
    }

    /// Raises a signal, and says whether it was up already.
    pub fn signal(&self, signal: u32) -> bool {
        self.signals.fetch_or(signal, Ordering::Release) & signal != 0
    }

    pub fn is_signalled(&self, signal: u32) -> bool {
        self.signals.load(Ordering::Relaxed) & signal != 0
    }

    /// Whether the owner is inside, or waits for a visit to end.
    pub fn is_wanted(&self) -> bool {
        self.inside.load(Ordering::Relaxed)
    }

    /// Runs `work` on the value, unless the owner is inside.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.is_wanted() {
            return None;
        }
        let _visit = lock(&self.visit);
        let is_fenced = self.signals.fetch_or(TAKEN, Ordering::Relaxed) & FENCED != 0;
        barrier::full();
        // The Acquire pairs with the Release with which the owner left.
        let is_free = (is_fenced || barrier::heavy_in_process()) && !self.inside.load(Ordering::Acquire);
        // SAFETY: the owner is outside, and will see `TAKEN` and wait for the lock before it comes in.
        let result = is_free.then(|| work(unsafe { &mut *self.value.get() }));
        self.signals.fetch_and(!TAKEN, Ordering::Release);
        result
    }
}

/// The owner's access to the value.
pub struct Inside<'a, T>(&'a Gate<T>, PhantomData<&'a mut T>);

impl<T> Inside<'_, T> {
    /// Takes the signals that were raised since the owner came in.
    #[inline]
    pub fn take_signals(&self) -> u32 {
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
        self.0.inside.store(false, Ordering::Release);
    }
}
