//! Who owns a shared worker, and how it closes.

use std::{any::Any, mem, time::Duration};

use super::{pending::Outcome, state::LockedState};
use crate::{
    api::{EngineGuard, Failed, Request, Worker},
    error::{Error, ErrorKind, Result},
    os,
    protocol::BufferOwner,
};

/// A shared worker, and whether it is open, closing or closed.
pub struct Lifecycle {
    /// It is kept after it has closed, as it holds the results that futures have not taken yet.
    pub worker: Worker,
    /// If the worker belongs to a job, the rank's membership. It is dropped once the worker has closed.
    membership: Option<BufferOwner>,
    /// The error that operations fail with, once closing has begun.
    cause: Option<Error>,
    outcome: Result<()>,
}

#[cold]
pub fn closed(why: &str) -> Error {
    Error::new(ErrorKind::Closed, format!("the worker is closed: {why}"))
}

impl Lifecycle {
    pub fn new(worker: Worker, membership: Option<BufferOwner>) -> Self {
        Self { worker, membership, cause: None, outcome: Ok(()) }
    }

    /// The engine, until the worker has closed.
    #[inline]
    pub fn enter(&mut self) -> Option<EngineGuard<'_>> {
        if self.worker.is_closed() { None } else { self.worker.enter().ok() }
    }

    /// The worker, if it still accepts new operations.
    #[inline]
    pub fn open_worker(&mut self) -> Result<&mut Worker> {
        self.cause.clone().map_or(Ok(&mut self.worker), Err)
    }

    pub fn is_open(&self) -> bool {
        self.cause.is_none()
    }

    /// The result of closing, once it has finished.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.worker.is_closed().then(|| self.outcome.clone())
    }
}

impl LockedState {
    /// Takes the result and the buffer of a request that has ended, or whose worker has closed.
    #[inline]
    pub fn collect<B: Send + 'static>(&mut self, request: Request<B>) -> Outcome<B> {
        let Lifecycle { worker, cause, .. } = &mut self.lifecycle;
        if worker.is_closed()
            && let (Some(op), Some(cause)) = (request.op(self.id), cause)
            && worker.enter().is_ok_and(|guard| !guard.engine.is_done(op))
        {
            return Err(Failed { error: cause.clone(), buffer: worker.abandon(request) });
        }
        worker.wait(request)
    }

    /// Refuses new operations from now on. The driver delivers what was already sent.
    pub fn begin_close(&mut self, cause: Error) {
        if !self.lifecycle.is_open() {
            return;
        }
        self.lifecycle.cause = Some(cause);
        if let Some(guard) = self.lifecycle.enter() {
            self.to_drop.push(Box::new(guard.owner_state.handlers.retire()));
        }
        // If this fails, it fails again when closing finishes, which reports the error.
        let _ = self.lifecycle.worker.begin_close();
        self.to_drop.push(self.inboxes.clear());
        self.wakes.extend(self.wait_queues.take_all());
        self.wake_driver();
    }

    /// Finishes closing, if everything has been delivered or the deadline has passed.
    pub fn close_if_due(&mut self) {
        if let Some(time_left) = self.lifecycle.worker.close_time_left()
            && (time_left == Duration::ZERO
                || self.lifecycle.enter().is_some_and(|guard| guard.engine.is_all_closed()))
        {
            let _ = self.finish_close();
        }
    }

    /// Closes on this thread, without the driver. It blocks until closing has finished.
    pub fn close_now(&mut self, cause: Error) {
        self.begin_close(cause);
        // There may be no caller left to return the error to.
        if let Err(error) = self.finish_close() {
            os::exit::print_loss("as a shared worker closed", error);
        }
    }

    /// Closes because of an error, which `close` and the driver then return.
    pub fn close_for(&mut self, cause: Error) {
        if self.lifecycle.outcome().is_none() {
            self.lifecycle.outcome = Err(cause.clone());
            self.close_now(cause);
        }
    }

    #[cold]
    pub fn close_for_panic(&mut self, panic: &(dyn Any + Send)) {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        self.close_for(closed(&format!("a callback panicked: {}", text.unwrap_or("no message"))));
    }

    /// Shuts the worker down, unless that has happened. It fails if any sends were not delivered.
    fn finish_close(&mut self) -> Result<()> {
        let Lifecycle { worker, membership, outcome, .. } = &mut self.lifecycle;
        let delivered = worker.shut();
        if let Ok(mut guard) = worker.enter() {
            guard.owner_state.handlers.run_deferred_drops(&mut guard.engine);
        }
        self.to_drop.extend(worker.take_deferred_drops());
        (*membership, *outcome) = (None, outcome.clone().and(delivered.clone()));
        self.wakes.extend(mem::take(&mut self.waiters).into_iter().flatten());
        self.wakes.extend(self.wait_queues.take_all());
        self.wake_driver();
        delivered
    }
}
