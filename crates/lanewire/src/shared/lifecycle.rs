//! Who owns a shared worker, and how it closes.

use std::{
    any::Any,
    mem,
    time::{Duration, Instant},
};

use super::state::LockedState;
use crate::{
    api::{ClosedResults, EngineGuard, Failed, Request, Worker},
    error::{Error, ErrorKind, Result},
    message::{Endpoint, Status},
    os,
    protocol::{BufferOwner, Notice},
};

/// A worker and, if it belongs to a job, the rank's membership of that job. The membership must be dropped
/// last.
pub struct OwnedWorker {
    pub worker: Worker,
    pub membership: Option<BufferOwner>,
}

/// Whether a shared worker is open, closing or closed.
pub struct Lifecycle {
    /// `None` once the worker has closed.
    owner: Option<OwnedWorker>,
    /// The error that operations fail with, once closing has begun.
    cause: Option<Error>,
    /// The endpoints that are being closed.
    closing_endpoints: Vec<Endpoint>,
    /// When closing gives up on them.
    deadline: Option<Instant>,
    close_timeout: Duration,
    closed_results: ClosedResults,
    outcome: Result<()>,
}

#[cold]
pub fn closed(why: &str) -> Error {
    Error::new(ErrorKind::Closed, format!("the worker is closed: {why}"))
}

impl Lifecycle {
    pub fn new(owner: OwnedWorker, close_timeout: Duration) -> Self {
        Self {
            owner: Some(owner),
            cause: None,
            closing_endpoints: Vec::new(),
            deadline: None,
            close_timeout,
            closed_results: ClosedResults::default(),
            outcome: Ok(()),
        }
    }

    /// The worker, until it has closed.
    #[inline]
    pub fn worker(&mut self) -> Option<&mut Worker> {
        self.owner.as_mut().map(|owner| &mut owner.worker)
    }

    #[inline]
    pub fn enter(&mut self) -> Option<EngineGuard<'_>> {
        self.worker()?.enter().ok()
    }

    /// The worker, if it still accepts new operations.
    #[inline]
    pub fn open_worker(&mut self) -> Result<&mut Worker> {
        match (&self.cause, &mut self.owner) {
            (None, Some(owner)) => Ok(&mut owner.worker),
            (cause, _) => Err(cause.clone().expect("closing begins with its cause")),
        }
    }

    pub fn is_open(&self) -> bool {
        self.cause.is_none()
    }

    /// The result of closing, once it has finished.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.owner.is_none().then(|| self.outcome.clone())
    }

    /// How much longer closing may take.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(os::now()))
    }

    pub fn deferred_drops(&mut self) -> Option<&mut Vec<Notice>> {
        self.worker()?.deferred_drops()
    }

    /// Takes the result and the buffer of a request that has ended.
    #[inline]
    pub fn collect<B: Send + 'static>(&mut self, request: Request<B>) -> Result<(Status, B), Failed<B>> {
        match &mut self.owner {
            Some(owner) => owner.worker.wait(request),
            None => request.recover_buffer(&self.closed_results, || {
                self.cause.clone().expect("closing begins with its cause")
            }),
        }
    }
}

impl LockedState {
    /// Refuses new operations from now on. The driver delivers what was already sent.
    pub fn begin_close(&mut self, cause: Error) {
        if !self.lifecycle.is_open() {
            return;
        }
        self.lifecycle.cause = Some(cause);
        self.lifecycle.deadline = os::now().checked_add(self.lifecycle.close_timeout);
        if let Some(Ok(mut guard)) = self.lifecycle.owner.as_mut().map(|owner| owner.worker.enter()) {
            self.to_drop.push(Box::new(guard.owner_state.handlers.retire()));
            let endpoints = guard.engine.endpoints_to_close();
            endpoints.iter().for_each(|&endpoint| guard.engine.begin_close(endpoint));
            self.lifecycle.closing_endpoints = endpoints;
        }
        self.to_drop.push(self.inboxes.clear());
        self.wakes.extend(self.wait_queues.take_all());
        self.wake_driver();
    }

    /// Finishes closing, if everything has been delivered or the deadline has passed.
    pub fn close_if_due(&mut self) {
        if !self.lifecycle.is_open()
            && (self.lifecycle.time_left() == Some(Duration::ZERO)
                || self.lifecycle.enter().is_some_and(|guard| guard.engine.is_all_closed()))
        {
            self.finish_close();
        }
    }

    /// Closes on this thread, without the driver. It blocks until closing has finished.
    pub fn close_now(&mut self, cause: Error) {
        self.begin_close(cause);
        let time_left = self.lifecycle.time_left();
        if let Some(mut guard) = self.lifecycle.enter() {
            guard.wait_until(time_left, |engine, _| engine.is_all_closed().then_some(()));
        }
        // There may be no caller left to return the error to.
        if let Some(error) = self.finish_close() {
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
        self.close_for(closed(&format!(
            "a handler or a callback panicked: {}",
            text.unwrap_or("no message")
        )));
    }

    /// Shuts the worker down. Returns the error if any sends were not delivered.
    fn finish_close(&mut self) -> Option<Error> {
        let OwnedWorker { mut worker, membership } = self.lifecycle.owner.take()?;
        let mut results = Vec::new();
        if let Ok(mut guard) = worker.enter() {
            results.extend(
                self.lifecycle
                    .closing_endpoints
                    .drain(..)
                    .map(|endpoint| guard.engine.finish_close(endpoint)),
            );
        }
        let (result, closed_results) = worker.shut_keeping_results();
        if let Ok(mut guard) = worker.enter() {
            guard.owner_state.handlers.run_deferred_drops(&mut guard.engine);
            self.to_drop.push(Box::new(guard.owner_state.handlers.deferred_drops.take()));
        }
        results.extend([result, worker.close()]);
        drop(membership);
        let delivered: Result<()> = results.into_iter().collect();
        (self.lifecycle.closed_results, self.lifecycle.outcome) =
            (closed_results, self.lifecycle.outcome.clone().and(delivered.clone()));
        self.wakes.extend(mem::take(&mut self.waiters).into_iter().flatten());
        self.wakes.extend(self.wait_queues.take_all());
        self.wake_driver();
        delivered.err()
    }
}
