//! Stops a worker for good when a panic passes through its engine.
//!
//! The engine's tables may then disagree with each other, and still point into buffers whose borrows the panic ends.
//! Every call that keeps such a pointer, or follows one, therefore runs [guarded](Engine::guarded).

use std::mem;

use super::{Engine, ops::Phase, progress::Schedule};
use crate::error::{Error, ErrorKind};

struct Guard<'a>(&'a mut Engine);

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.poison();
    }
}

impl Engine {
    /// Runs `work`, and poisons the engine if it panics. That costs nothing otherwise.
    #[inline(always)]
    pub fn guarded<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let guard = Guard(self);
        let result = work(guard.0);
        mem::forget(guard);
        result
    }

    /// What every call fails with, once the engine is poisoned.
    pub fn poison_error(&self) -> Option<Error> {
        let text =
            "the worker has stopped after a panic inside Lanewire, and what it had not yet sent is lost";
        self.is_poisoned.then(|| Error::new(ErrorKind::Closed, text))
    }

    /// Drops all that can reach a buffer. It runs during the panic, so it trusts no table and runs no user's code.
    #[cold]
    #[inline(never)]
    fn poison(&mut self) {
        self.is_poisoned = true;
        self.reactor.abort();
        for mut peer in self.peers.drain() {
            mem::forget(mem::take(&mut peer.inbox));
        }
        mem::forget(mem::take(&mut self.tasks));
        (self.posted, self.unmatched) = Default::default();
        (self.by_worker, self.by_session) = Default::default();
        self.schedule = Schedule::new();
        for index in self.ops.indexes() {
            self.ops[index].arrival = 0;
            if !matches!(self.ops[index].phase, Phase::Free | Phase::Done) {
                self.poison_error().into_iter().for_each(|error| self.fail(index, error));
            }
        }
    }
}
