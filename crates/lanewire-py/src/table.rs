//! A worker's outstanding operations, by the tokens that its completion queue reports them with.

use std::collections::HashMap;

use lanewire::{ErrorKind, Request, Worker};
use pyo3::prelude::*;

use crate::{
    error::CallError,
    outcome::{Ended, Finish},
    request::CallResult,
    worker,
};

/// It is never reused, so an id that is not in the table names an operation that has ended.
pub type OperationId = u64;

#[derive(Default)]
pub struct OperationTable {
    last_id: OperationId,
    entries: HashMap<OperationId, Entry>,
    /// Operations that the event loop awaits, and that have ended or been removed. Their tasks must be woken.
    pub to_wake: Vec<OperationId>,
}

/// An operation stays uncollected until its result is taken, so that withdrawing a receive can still return its
/// message to the unexpected queue.
struct Entry {
    operation: Box<dyn Operation>,
    has_ended: bool,
    is_awaited: bool,
}

impl OperationTable {
    fn insert(&mut self, operation: Box<dyn Operation>, has_ended: bool) -> OperationId {
        self.last_id += 1;
        self.entries.insert(self.last_id, Entry { operation, has_ended, is_awaited: false });
        self.last_id
    }

    pub fn add<B: Send + 'static>(
        &mut self,
        worker: &mut Worker,
        request: Request<B>,
        finish: impl Finish<B>,
    ) -> OperationId {
        let is_pending = worker.completions().add(&request, self.last_id + 1);
        self.insert(Box::new(Started { request: Some(request), ended: None, finish }), !is_pending)
    }

    pub fn add_serving(&mut self) -> OperationId {
        self.insert(Box::new(Serving { is_cancelled: false }), false)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the operation is known to have ended. This makes no progress.
    pub fn has_ended(&self, id: OperationId) -> bool {
        self.entries.get(&id).is_none_or(|entry| entry.has_ended)
    }

    fn pending(&mut self, id: OperationId) -> Option<&mut Entry> {
        self.entries.get_mut(&id).filter(|entry| !entry.has_ended)
    }

    /// Has the operation added to `to_wake` when it ends. Returns false if it has ended already.
    pub fn watch(&mut self, id: OperationId) -> bool {
        self.pending(id).map(|entry| entry.is_awaited = true).is_some()
    }

    fn mark_ended(&mut self, id: OperationId) {
        let Some(entry) = self.pending(id) else { return };
        entry.has_ended = true;
        if entry.is_awaited {
            self.to_wake.push(id);
        }
    }

    /// Makes progress on one operation, as [`test`] does.
    pub fn test(&mut self, worker: &mut Worker, id: OperationId, spins: bool) {
        if self.pending(id).is_some_and(|entry| entry.operation.test(worker, spins)) {
            self.mark_ended(id);
        }
    }

    /// Makes progress once, and marks the operations that have ended.
    pub fn take_completions(&mut self, worker: &mut Worker) -> lanewire::Result<()> {
        let mut next = worker.completions().poll()?;
        while let Some(id) = next {
            self.mark_ended(id);
            next = worker.completions().pop()?;
        }
        Ok(())
    }

    /// Asks to cancel an operation. It then ends either as cancelled, or with its normal result.
    pub fn cancel(&mut self, worker: &mut Worker, id: OperationId) {
        if self.pending(id).is_some_and(|entry| entry.operation.cancel(worker)) {
            self.mark_ended(id);
        }
    }

    /// Removes an operation. If the caller drops it uncollected, a message or a client that it had taken goes to the
    /// next receive or accept, once the worker has made progress.
    pub fn remove(&mut self, id: OperationId) -> Option<Box<dyn Operation>> {
        let entry = self.entries.remove(&id)?;
        if entry.is_awaited && !entry.has_ended {
            self.to_wake.push(id);
        }
        Some(entry.operation)
    }

    /// Ends every operation. Those that had ended keep their results.
    pub fn close(&mut self, worker: &mut Worker) {
        let _ = self.take_completions(worker);
        for (&id, entry) in &mut self.entries {
            if entry.has_ended {
                entry.operation.collect(worker);
                continue;
            }
            // The request's caller may see the error, and reuse the buffer, while the worker is still closing.
            entry.operation.abandon(worker);
            entry.has_ended = true;
            self.to_wake.extend(entry.is_awaited.then_some(id));
        }
    }
}

/// Returns whether a request has ended. It makes progress once, or with `spins` for a few tens of microseconds.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn test<B: Send + 'static>(worker: &mut Worker, request: &Request<B>, spins: bool) -> bool {
    if spins { worker.test_briefly(request) } else { worker.test(request) }
}

/// Something to wait for, with the type of its buffer erased.
pub trait Operation: Send {
    fn test(&self, _: &mut Worker, _spins: bool) -> bool {
        false
    }

    /// Returns true if this ends an operation that the completion queue does not report.
    fn cancel(&mut self, worker: &mut Worker) -> bool;

    /// Ends it now, and makes the library release its buffer.
    fn abandon(&mut self, _: &mut Worker) {}

    /// Takes its result from the worker. It must have ended.
    fn collect(&mut self, _: &mut Worker) {}

    /// Converts the collected result. It may run any Python code, so the worker must not be locked.
    fn finish(self: Box<Self>, worker: &Bound<'_, worker::Worker>) -> CallResult;
}

struct Started<B: Send + 'static, F> {
    request: Option<Request<B>>,
    /// Stays `None` if the worker closes first.
    ended: Option<Ended<B>>,
    finish: F,
}

impl<B: Send + 'static, F: Finish<B>> Operation for Started<B, F> {
    fn test(&self, worker: &mut Worker, spins: bool) -> bool {
        self.request.as_ref().is_none_or(|request| test(worker, request, spins))
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        self.request.iter().for_each(|request| worker.cancel(request));
        false
    }

    fn abandon(&mut self, worker: &mut Worker) {
        drop(self.request.take().map(|request| worker.abandon(request)));
    }

    fn collect(&mut self, worker: &mut Worker) {
        self.ended = self.request.take().map(|request| worker.wait(request));
    }

    fn finish(self: Box<Self>, worker: &Bound<'_, worker::Worker>) -> CallResult {
        (self.finish)(worker, self.ended.ok_or(CallError::Closed)?)
    }
}

/// The operation of `serve`, which lasts until the worker closes.
struct Serving {
    is_cancelled: bool,
}

impl Operation for Serving {
    fn cancel(&mut self, _: &mut Worker) -> bool {
        self.is_cancelled = true;
        true
    }

    fn finish(self: Box<Self>, worker: &Bound<'_, worker::Worker>) -> CallResult {
        if self.is_cancelled {
            return Err(CallError::new(ErrorKind::Cancelled, "the wait was cancelled".into()));
        }
        Ok(worker.py().None())
    }
}
