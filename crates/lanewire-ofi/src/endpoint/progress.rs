//! Driving an endpoint's worker. The caller holds the `DomainGuard`.

use super::{Endpoint, State};
use crate::boundary::{Outcome, into_code};

impl Endpoint {
    /// True if anything happened.
    #[inline(always)]
    pub fn progress(&self) -> Outcome<bool> {
        self.state.borrow_mut().poll()
    }

    /// Arms the worker for sleep. If there are events, it handles them instead and returns true.
    pub fn arm_or_progress(&self) -> Outcome<bool> {
        let state = &mut *self.state.borrow_mut();
        // Whatever ends the sleep must be seen by the very next poll.
        state.idle_polls.reset();
        if !state.progress()? && state.worker.arm().map_err(into_code)? {
            return Ok(false);
        }
        state.progress().map(|_| true)
    }
}

impl State {
    /// One iteration of a program's polling loop: makes progress, and backs off if there was none.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Outcome<bool> {
        if !self.idle_polls.is_due(|| self.pending.len() == self.multi_receive_count) {
            return Ok(false);
        }
        let has_progressed = self.progress()?;
        if !has_progressed {
            self.idle_polls.back_off(&mut self.worker);
        }
        Ok(has_progressed)
    }

    #[inline(always)]
    pub(super) fn progress(&mut self) -> Outcome<bool> {
        let Self { worker, pending, bindings, .. } = self;
        let drained = worker.raw().drain(
            #[inline(always)]
            |completion| bindings.finish(pending.remove(completion.token), completion.result),
        );
        let has_progressed =
            drained.map_err(into_code)? | (!self.multi_receive.is_empty() && self.poll_multi_receive()?);
        if has_progressed {
            self.idle_polls.reset();
        }
        Ok(has_progressed)
    }
}
