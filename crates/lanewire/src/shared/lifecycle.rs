//! Who owns a shared worker, and how it closes.

use std::{
    any::Any,
    mem,
    time::{Duration, Instant},
};

use super::state::State;
use crate::{
    api::{ClosedResults, EngineGuard, Failed, Request, Worker},
    error::{Error, ErrorKind, Result},
    message::{Endpoint, Status},
    os,
    protocol::{BufferOwner, Notice},
};

/// A worker, and for a job's, what keeps its rank in the job. That must go last.
pub struct Owner {
    pub worker: Worker,
    pub membership: Option<BufferOwner>,
}

pub struct Lifecycle {
    /// Until it has closed.
    owner: Option<Owner>,
    /// What operations fail with, once it has begun to close.
    cause: Option<Error>,
    /// The endpoints that are being closed, and until when.
    close_results: Vec<Endpoint>,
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
    pub fn new(owner: Owner, close_timeout: Duration) -> Self {
        Self {
            owner: Some(owner),
            cause: None,
            close_results: Vec::new(),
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

    /// The worker, if it takes new operations.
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

    /// How closing went, once it is over.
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

    /// The outcome of a request that is over.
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

impl State {
    /// From now on nothing new is taken. The driver delivers what was.
    pub fn begin_close(&mut self, cause: Error) {
        if !self.lifecycle.is_open() {
            return;
        }
        self.lifecycle.cause = Some(cause);
        self.lifecycle.deadline = os::now().checked_add(self.lifecycle.close_timeout);
        if let Some(Ok(mut turn)) = self.lifecycle.owner.as_mut().map(|owner| owner.worker.enter()) {
            self.to_drop.push(Box::new(turn.owner_state.handlers.retire()));
            let endpoints = turn.engine.endpoints_to_close();
            endpoints.iter().for_each(|&endpoint| turn.engine.begin_close(endpoint));
            self.lifecycle.close_results = endpoints;
        }
        self.to_drop.push(self.inboxes.clear());
        self.wakes.extend(self.lines.take_all());
        self.wake_driver();
    }

    /// Ends closing, if all has been delivered or the time is up.
    pub fn close_if_due(&mut self) {
        if !self.lifecycle.is_open()
            && (self.lifecycle.time_left() == Some(Duration::ZERO)
                || self.lifecycle.enter().is_some_and(|turn| turn.engine.is_all_closed()))
        {
            self.finish_close();
        }
    }

    /// Closes without the driver.
    pub fn close_now(&mut self, cause: Error) {
        self.begin_close(cause);
        let time_left = self.lifecycle.time_left();
        if let Some(mut turn) = self.lifecycle.enter() {
            turn.wait_until(time_left, |engine, _| engine.is_all_closed().then_some(()));
        }
        // Nobody else may hear of it.
        if let Some(error) = self.finish_close() {
            os::exit::print_loss("as a shared worker closed", error);
        }
    }

    /// Closes, and has `close` and the driver tell why.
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

    /// Gives the reason why sends were not delivered, if there is one.
    fn finish_close(&mut self) -> Option<Error> {
        let Owner { mut worker, membership } = self.lifecycle.owner.take()?;
        let mut results = Vec::new();
        if let Ok(mut turn) = worker.enter() {
            results.extend(
                self.lifecycle.close_results.drain(..).map(|endpoint| turn.engine.finish_close(endpoint)),
            );
        }
        let (result, closed_results) = worker.shut_keeping_results();
        if let Ok(mut turn) = worker.enter() {
            turn.owner_state.handlers.run_deferred_drops(&mut turn.engine);
            self.to_drop.push(Box::new(turn.owner_state.handlers.deferred_drops.take()));
        }
        results.extend([result, worker.close()]);
        drop(membership);
        let delivered: Result<()> = results.into_iter().collect();
        (self.lifecycle.closed_results, self.lifecycle.outcome) =
            (closed_results, self.lifecycle.outcome.clone().and(delivered.clone()));
        self.wakes.extend(mem::take(&mut self.waiters).into_iter().flatten());
        self.wakes.extend(self.lines.take_all());
        self.wake_driver();
        delivered.err()
    }
}
