//! State that a group's handles share, and that only the holder of the worker's engine may access.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    panic::{RefUnwindSafe, UnwindSafe},
};

use crate::protocol::Engine;

/// A value that is guarded by the exclusive borrow of one worker's engine, as if by a lock but at no cost.
pub struct EngineCell<T> {
    worker: u64,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the exclusive borrow of one engine, so by one thread at a time.
unsafe impl<T: Send> Sync for EngineCell<T> {}

// No user code runs while the value is borrowed, so a user's panic cannot leave it inconsistent.
impl<T: UnwindSafe> RefUnwindSafe for EngineCell<T> {}

impl<T> EngineCell<T> {
    pub fn new(worker: u64, value: T) -> Self {
        Self { worker, value: UnsafeCell::new(value) }
    }

    /// # Panics
    /// If the engine is another worker's.
    #[inline(always)]
    pub fn get<'a>(&'a self, engine: &'a mut Engine) -> &'a mut T {
        assert!(engine.core.reactor.address().worker == self.worker);
        // SAFETY: a worker has one engine, which stays borrowed for as long as the value is.
        unsafe { &mut *self.value.get() }
    }
}
