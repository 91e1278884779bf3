//! The future of an operation.

use std::{
    mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use super::{
    SharedWorker,
    lock::{Guard, lock},
    state::LockedState,
    waiting::spend_budget,
};
use crate::{
    api::{Failed, Request, Worker},
    error::{Error, Result},
    message::Status,
    protocol::OpId,
    redaction::impl_debug,
};

pub type Outcome<B> = Result<(Status, B), Failed<B>>;

/// A pending operation of a [`SharedWorker`], which owns the buffer `B`. It is a future with output `T`.
/// Unless the call says otherwise, that is the status and the buffer, which is returned on failure too.
///
/// It may be dropped or leaked on any thread, with the same effect as for a [`Request`]. A receive or a wait
/// is withdrawn, and a message that it had matched returns to its place in the queue. Other operations
/// continue.
#[must_use = "a receive that is dropped is withdrawn, and a send's error would go unseen"]
pub struct Pending<B: Send + 'static, T = Result<(Status, B), Failed<B>>> {
    stage: Stage<B>,
    into_output: fn(Outcome<B>) -> T,
    was_polled: bool,
}

enum Stage<B: Send + 'static> {
    Ended(Outcome<B>),
    Started(SharedWorker, Request<B>),
    /// It was created under a shared worker's lock. The next holder of this worker's lock starts it.
    Deferred(SharedWorker, Arc<Mutex<Deferral<B>>>),
    Taken,
}

/// A deferred operation, shared between its future and the deferred call that starts it.
enum Deferral<B: Send + 'static> {
    Waiting(B),
    Started(Request<B>),
    Taken,
}

// The engine's pointers point into the request's `StableBox`, never into this future.
impl<B: Send + 'static, T> Unpin for Pending<B, T> {}

impl LockedState {
    fn start<B: Send + 'static>(
        &mut self,
        buffer: B,
        start: impl FnOnce(&mut Worker, B) -> Request<B>,
    ) -> Request<B> {
        let request = match self.lifecycle.open_worker() {
            Ok(worker) => start(worker, buffer),
            Err(error) => Request::failed(error, buffer),
        };
        request.op(self.id).inspect(|&op| self.listen_for(op));
        request
    }
}

impl Guard<'_> {
    fn poll_op(self, op: OpId, task: &Context<'_>, may_spin: bool) -> Poll<Self> {
        let (mut state, found) = self.find_or_spin(may_spin, &mut |state| state.is_over(op).then_some(()));
        if found.is_none() {
            // As a blocking send does before it sleeps, copy a short message so that it need not wait for its
            // receiver.
            state.lifecycle.enter().into_iter().for_each(|mut guard| guard.engine.copy_if_short(op));
            if !state.is_over(op) {
                state.waiters[op.index()] = Some(task.waker().clone());
                return Poll::Pending;
            }
            state.dispatch_events();
        }
        state.waiters.get_mut(op.index()).map(Option::take);
        state.note_result_taken();
        Poll::Ready(state)
    }
}

impl<B: Send + 'static, T> Pending<B, T> {
    pub(super) fn start(
        shared: &SharedWorker,
        buffer: B,
        start: impl FnOnce(&mut Worker, B) -> Request<B> + Send + 'static,
        into_output: fn(Outcome<B>) -> T,
    ) -> Self {
        let core = shared.core();
        let stage = if core.must_defer() {
            Self::defer(shared, buffer, Box::new(start))
        } else {
            match core.lock() {
                Ok(mut state) => {
                    let request = state.start(buffer, start);
                    match request.op(state.id) {
                        Some(_) => Stage::Started(shared.clone(), request),
                        None => Stage::Ended(state.collect(request)),
                    }
                }
                Err(error) => Stage::Ended(Err(Failed { error, buffer })),
            }
        };
        Self { stage, into_output, was_polled: false }
    }

    pub(super) fn failed(error: Error, buffer: B, into_output: fn(Outcome<B>) -> T) -> Self {
        Self { stage: Stage::Ended(Err(Failed { error, buffer })), into_output, was_polled: false }
    }

    #[cold]
    fn defer(shared: &SharedWorker, buffer: B, start: Start<B>) -> Stage<B> {
        let deferral = Arc::new(Mutex::new(Deferral::Waiting(buffer)));
        let stage = Stage::Deferred(shared.clone(), deferral.clone());
        shared.core().defer(Box::new(move |state| {
            let Deferral::Waiting(buffer) = mem::replace(&mut *lock(&deferral), Deferral::Taken) else {
                return;
            };
            let request = state.start(buffer, start);
            *lock(&deferral) = Deferral::Started(request);
        }));
        stage
    }

    /// Tries to cancel the operation, as [`Worker::cancel`] does. The future then returns either `Cancelled`
    /// or the operation's normal result.
    pub fn cancel(&self) {
        let cancel = |state: &mut LockedState, op: Option<OpId>| {
            op.zip(state.lifecycle.enter()).into_iter().for_each(|(op, mut guard)| guard.engine.cancel(op));
            state.dispatch_events();
        };
        match &self.stage {
            Stage::Started(shared, request) => {
                let op = request.op(shared.core().address.worker);
                shared.core().run_or_defer(move |state| cancel(state, op));
            }
            Stage::Deferred(shared, deferral) => {
                let deferral = deferral.clone();
                shared.core().run_or_defer(move |state| {
                    if let Deferral::Started(request) = &*lock(&deferral) {
                        cancel(state, request.op(state.id));
                    }
                });
            }
            Stage::Ended(_) | Stage::Taken => {}
        }
    }

    /// Resolves a deferred stage. Taking the lock starts the operation, if no other thread has yet.
    #[cold]
    fn start_deferred(&mut self) {
        let Stage::Deferred(shared, deferral) = &self.stage else { return };
        let refusal = shared.core().lock_to_poll().err();
        let deferral = mem::replace(&mut *lock(deferral), Deferral::Taken);
        self.stage = match (deferral, refusal) {
            (Deferral::Started(request), _) => Stage::Started(shared.clone(), request),
            (Deferral::Waiting(buffer), Some(error)) => Stage::Ended(Err(Failed { error, buffer })),
            _ => panic!("this operation panicked as it started"),
        };
    }

    fn poll_outcome(&mut self, task: &Context<'_>) -> Poll<Outcome<B>> {
        ready!(spend_budget(task));
        if matches!(self.stage, Stage::Deferred(..)) {
            self.start_deferred();
        }
        let (shared, request) = match mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Ended(outcome) => return Poll::Ready(outcome),
            Stage::Started(shared, request) => (shared, request),
            _ => panic!("this future has given its result already"),
        };
        let may_spin = !mem::replace(&mut self.was_polled, true);
        let Ok(state) = shared.core().lock_to_poll() else { return Poll::Ready(request.end_in_child()) };
        let polled = match request.op(state.id) {
            Some(op) => state.poll_op(op, task, may_spin),
            None => Poll::Ready(state),
        };
        if let Poll::Ready(mut state) = polled {
            return Poll::Ready(state.collect(request));
        }
        drop(polled);
        self.stage = Stage::Started(shared, request);
        Poll::Pending
    }
}

type Start<B> = Box<dyn FnOnce(&mut Worker, B) -> Request<B> + Send>;

impl<B: Send + 'static, T> Future for Pending<B, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<T> {
        self.poll_outcome(task).map(self.into_output)
    }
}

impl<B: Send + 'static, T> Drop for Pending<B, T> {
    fn drop(&mut self) {
        if let Stage::Started(shared, request) = mem::replace(&mut self.stage, Stage::Taken) {
            shared.core().run_or_defer(|state| state.abandon(request));
        }
    }
}

impl_debug!([B: Send + 'static, T] Pending<B, T>, |self| { .. });

/// The output conversion for an operation that returns no value.
pub fn without_result<B>(outcome: Outcome<B>) -> Result<()> {
    outcome.map(drop).map_err(Error::from)
}
