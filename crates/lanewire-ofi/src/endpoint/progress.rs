//! Driving an endpoint's worker. The caller has the domain's `Access`.

use super::{Endpoint, State};
use crate::boundary::{Outcome, into_code};

/// An endpoint that awaits nothing is dormant after so many idle polls, and is then polled only now and then.
/// Open MPI polls its one-sided endpoint in every wait, and a worker without busy lanes polls by system call.
const DORMANT_AFTER: u32 = 1 << 12;
const DORMANT_STRIDE: u32 = 32;

impl Endpoint {
    /// True if anything happened.
    #[inline(always)]
    pub fn progress(&self) -> Outcome<bool> {
        self.state.borrow_mut().poll()
    }

    /// Prepares for sleep, unless there is news. True if there is.
    pub fn arm_or_progress(&self) -> Outcome<bool> {
        let state = &mut *self.state.borrow_mut();
        // Whatever ends the sleep must be seen by the very next poll.
        state.idle_polls = 0;
        if !state.progress()? && state.worker.arm().map_err(into_code)? {
            return Ok(false);
        }
        state.progress().map(|_| true)
    }
}

impl State {
    /// One turn of a program's polling loop.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Outcome<bool> {
        let idle_polls = self.idle_polls.wrapping_add(1);
        self.idle_polls = idle_polls;
        if idle_polls > DORMANT_AFTER
            && self.pending.len() == self.buffered
            && !idle_polls.is_multiple_of(DORMANT_STRIDE)
        {
            return Ok(false);
        }
        let has_moved = self.progress()?;
        if !has_moved {
            self.patience.rest(&mut self.worker, idle_polls);
        }
        Ok(has_moved)
    }

    #[inline(always)]
    pub(super) fn progress(&mut self) -> Outcome<bool> {
        let Self { worker, pending, outlets, .. } = self;
        let drained = worker.raw().drain(
            #[inline(always)]
            |completion| outlets.finish(pending.remove(completion.token), completion.result),
        );
        let has_moved = drained.map_err(into_code)? | (!self.buffers.is_empty() && self.empty_buffers()?);
        if has_moved {
            self.idle_polls = 0;
        }
        Ok(has_moved)
    }
}
