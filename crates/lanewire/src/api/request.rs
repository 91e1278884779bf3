//! Handles for pending operations, and waiting for them.

use std::{
    io,
    mem::{self, ManuallyDrop},
    time::Duration,
};

use super::{
    Worker,
    guard::{EngineGuard, WaitPhase},
    shared::{Mail, Shared, post},
    stable_box::{StableBox, StableBoxPool},
    worker::OwnerState,
};
use crate::{
    error::{Error, Result},
    message::Status,
    os::fork,
    protocol::{BufferOwner, Condition, Destination, Engine, OpId, OpRef},
    redaction::{impl_debug, impl_format},
};

const OTHER_WORKER: &str = "this request was started on another worker";

/// An operation that owns its buffer, and hands it back at [`Worker::wait`].
///
/// It may be dropped or leaked on any thread, and a send then continues. A dropped receive is withdrawn. If
/// it had matched a message, that message returns to its place in the queue, for another receive.
#[must_use = "a receive that is dropped is withdrawn, and a send's error would go unseen"]
pub struct Request<B: Send + 'static>(Option<RequestBox<B>>);

/// A request is only this pointer. A longer value would be built on the stack and copied to the caller's queue, and that
/// copy stalls on the stores just made.
pub(super) type RequestBox<B> = StableBox<B, State<B>>;

#[repr(u64)]
pub(super) enum State<B> {
    Starting,
    /// With the id of the worker whose pool the box is from.
    Done(u64, Status),
    Failed(Error),
    Pending(PendingOp<B>),
}

/// Moves an operation's output, such as a reply, into the request's buffer just before the result is
/// collected.
pub(super) type Finish<B> = fn(&mut B, &mut Engine, OpId);

pub(super) struct PendingOp<B> {
    worker: u64,
    op: OpId,
    record: OpRef,
    finish: Option<Finish<B>>,
}

impl<B: Send + 'static> Drop for Request<B> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if let Some(request_box) = self.0.take() {
            release(request_box);
        }
    }
}

/// Passes the buffer of a pending operation to its engine, and drops any other.
#[inline(never)]
fn release<B: Send + 'static>(request_box: RequestBox<B>) {
    if let &State::Pending(PendingOp { worker, op, .. }) = request_box.head() {
        post(worker, Mail::Request(op, Box::new(request_box)));
    }
}

/// Takes the buffer of a request that has no error. The engine must have let go of it.
#[cfg_attr(not(debug_assertions), inline(always))]
fn take_buffer<B>(request_box: RequestBox<B>, pool: &mut StableBoxPool) -> B {
    let (state, buffer) = request_box.take(pool);
    mem::forget(state);
    buffer
}

impl<B: Send + 'static> Request<B> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn done(status: Status, buffer: B, owner_state: &mut OwnerState) -> Self {
        Self(Some(StableBox::with_head(
            State::Done(owner_state.id, status),
            buffer,
            &mut owner_state.box_pool,
        )))
    }

    #[cold]
    pub(crate) fn failed(error: Error, buffer: B) -> Self {
        Self(Some(StableBox::with_head(State::Failed(error), buffer, &mut StableBoxPool::default())))
    }

    /// Puts the buffer at a fixed address, and calls `start` to begin an operation on it. The buffer is not
    /// touched again until the operation is done.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn start(
        guard: Result<EngineGuard<'_>>,
        buffer: B,
        finish: Option<Finish<B>>,
        start: impl FnOnce(&mut EngineGuard<'_>, &mut B) -> OpId,
    ) -> Self {
        let mut guard = match guard {
            Ok(guard) => guard,
            Err(error) => return Self::failed(error, buffer),
        };
        let mut request_box = Self::starting(buffer, &mut guard.owner_state.box_pool);
        let op = start(&mut guard, request_box.get());
        Self::pending(guard.owner_state.id, (op, guard.engine.core.ops.locate(op)), request_box, finish)
    }

    /// The box for an operation that is about to start. A panic leaks it, as the engine may already point into it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn starting(buffer: B, pool: &mut StableBoxPool) -> ManuallyDrop<RequestBox<B>> {
        ManuallyDrop::new(StableBox::with_head(State::Starting, buffer, pool))
    }

    /// For an operation that this worker has started on the box's buffer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pending(
        worker: u64,
        (op, record): (OpId, OpRef),
        mut request_box: ManuallyDrop<RequestBox<B>>,
        finish: Option<Finish<B>>,
    ) -> Self {
        // The state was `Starting`, which has nothing to drop.
        mem::forget(mem::replace(
            request_box.head_mut(),
            State::Pending(PendingOp { worker, op, record, finish }),
        ));
        Self(Some(ManuallyDrop::into_inner(request_box)))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn pending_op(&self) -> Option<&PendingOp<B>> {
        if let State::Pending(pending) = self.0.as_ref()?.head() { Some(pending) } else { None }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn into_box(self) -> RequestBox<B> {
        ManuallyDrop::new(self).0.take().expect("only dropping a request takes its box")
    }

    /// The outcome of a request that ended as it was started.
    fn outcome(&self) -> Option<Result<Status>> {
        match self.0.as_ref()?.head() {
            State::Done(_, status) => Some(Ok(*status)),
            State::Failed(error) => Some(Err(error.clone())),
            State::Starting | State::Pending(_) => None,
        }
    }

    /// As [`start`](Self::start), where the operation may fail before it begins.
    #[inline]
    pub(crate) fn try_start(
        guard: Result<EngineGuard<'_>>,
        buffer: B,
        start: impl FnOnce(&mut EngineGuard<'_>, &mut B) -> Result<OpId>,
    ) -> Self {
        Self::start(guard, buffer, None, |guard, buffer| {
            start(guard, buffer).unwrap_or_else(|error| guard.engine.core.failed_op(error))
        })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(crate) fn op(&self, worker: u64) -> Option<OpId> {
        let pending = self.pending_op()?;
        assert!(pending.worker == worker, "{OTHER_WORKER}");
        Some(pending.op)
    }

    /// As [`op`](Self::op), for the address of the operation's record.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(super) fn record(&self, worker: u64) -> Option<OpRef> {
        self.op(worker).and(self.pending_op()).map(|pending| pending.record)
    }

    /// As dropping the request, but the engine learns of it at once instead of by mail. Returns the buffer
    /// for the caller to drop, unless the engine still needs it.
    pub(crate) fn give_up(self, guard: &mut EngineGuard<'_>) -> Option<BufferOwner> {
        let Some(op) = self.op(guard.owner_state.id) else { return Some(Box::new(self)) };
        let notices = guard.engine.core.notices.len();
        guard.engine.detach(op, Some(Box::new(self.into_box())));
        let has_ended = guard.engine.core.notices.len() > notices;
        has_ended.then(|| Box::new(guard.engine.core.notices.pop_back()) as BufferOwner)
    }

    /// Ends a request in a forked child, where no engine touches its buffer.
    pub(crate) fn end_in_child(self) -> Result<(Status, B), Failed<B>> {
        let is_open = self.pending_op().is_some_and(|pending| fork::find::<Shared>(pending.worker).is_some());
        assert!(!is_open, "this request's worker is still open");
        let (outcome, buffer) = (self.outcome(), self.into_box().into_inner());
        match outcome.unwrap_or_else(|| Err(Error::forked())) {
            Ok(status) => Ok((status, buffer)),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl Request<()> {
    /// Starts a wait for the condition that `prepare` returns.
    pub(super) fn start_condition(
        worker: &mut Worker,
        timeout: Option<Duration>,
        prepare: impl FnOnce(&mut Engine) -> Result<Condition>,
    ) -> Self {
        let finish: Finish<()> = |(), engine, op| _ = engine.keep_outcome(op);
        Self::start(worker.enter(), (), Some(finish), |guard, ()| match prepare(&mut guard.engine) {
            Ok(condition) => guard.engine.start_condition(condition, timeout),
            Err(error) => guard.engine.core.failed_op(error),
        })
    }
}

impl_debug!([B: Send + 'static] Request<B>, |self| { .. });

/// A request's error, with its buffer. `?` turns it into the [`Error`] alone, or into an [`io::Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the operation failed.
    pub error: Error,
    /// The buffer that the request was started with.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

impl_format!([B] Debug for Failed<B>, |self| "{:?}", self.error);

impl_format!([B] Display for Failed<B>, |self| "{}", self.error);

impl<B> std::error::Error for Failed<B> {}

/// A message that [`Worker::claim`] has removed from matching. If the claim is dropped, the message returns
/// to its place in the queue.
#[derive(Debug)]
#[must_use = "a claim that is dropped gives its message back"]
pub struct Claim {
    worker: u64,
    op: OpId,
    status: Status,
}

impl Claim {
    pub(super) fn new(worker: u64, op: OpId, status: Status) -> Self {
        Self { worker, op, status }
    }

    /// The message's source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    pub(super) fn receive(self, guard: &mut EngineGuard<'_>, sink: Destination) -> OpId {
        if self.worker != guard.owner_state.id || !guard.engine.receive_claimed(self.op, sink) {
            return guard.engine.core.failed_op(Error::invalid("this message was claimed on another worker"));
        }
        mem::ManuallyDrop::new(self).op
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        post(self.worker, Mail::Request(self.op, Box::new(())));
    }
}

impl Worker {
    /// Waits for a request to complete, and returns its buffer, also on failure.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub fn wait<B: Send + 'static>(&mut self, request: Request<B>) -> Result<(Status, B), Failed<B>> {
        // The fast path does not unwind. Having nothing to drop lets it keep the request in a register.
        let request_box = ManuallyDrop::new(request.into_box());
        let prompt = match *request_box.head() {
            State::Done(worker, status) if worker == self.owner_state.id => Ok(status),
            State::Pending(PendingOp { worker, record, finish: None, .. })
                if worker == self.owner_state.id =>
            {
                self.take_promptly(
                    true,
                    #[inline(always)]
                    |ops| ops.collect_plain(record),
                    #[inline(always)]
                    |ops| ops.is_done_at(record),
                )
            }
            _ => Err(false),
        };
        let request_box = ManuallyDrop::into_inner(request_box);
        match prompt {
            Ok(status) => Ok((status, take_buffer(request_box, &mut self.owner_state.box_pool))),
            Err(has_turned) => match self.wait_slowly(Request(Some(request_box)), has_turned) {
                (None, request_box) => {
                    Ok((self.owner_state.status, take_buffer(request_box, &mut self.owner_state.box_pool)))
                }
                (Some(error), request_box) => Err(Failed { error, buffer: request_box.into_inner() }),
            },
        }
    }

    /// It leaves the status in the owner's state, so that all that it returns fits registers.
    #[inline(never)]
    #[track_caller]
    fn wait_slowly<B: Send + 'static>(
        &mut self,
        mut request: Request<B>,
        has_turned: bool,
    ) -> (Option<Error>, RequestBox<B>) {
        let result = match (request.op(self.owner_state.id), request.0.as_mut()) {
            (Some(op), Some(request_box)) => self.wait_pending(op, request_box, has_turned),
            _ => request.outcome().filter(Result::is_err).expect(OTHER_WORKER),
        };
        (result.map(|status| self.owner_state.status = status).err(), request.into_box())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn wait_pending<B: Send + 'static>(
        &mut self,
        op: OpId,
        request_box: &mut RequestBox<B>,
        has_turned: bool,
    ) -> Result<Status> {
        let mut guard = self.enter()?;
        if has_turned {
            guard.run_callbacks();
        }
        guard.take_due_turn();
        if !guard.engine.is_done(op) {
            guard.wait_in_turns(op);
        }
        if let &State::Pending(PendingOp { finish: Some(finish), .. }) = request_box.head() {
            finish(request_box.get(), &mut guard.engine, op);
        }
        guard.engine.collect(op)
    }

    /// Returns whether a request has completed. If it has not yet, this first makes progress once. After
    /// true, [`wait`](Self::wait) returns at once.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[inline]
    #[track_caller]
    pub fn test<B: Send + 'static>(&mut self, request: &Request<B>) -> bool {
        let Some(op) = request.op(self.owner_state.id) else { return true };
        self.enter().map_or(true, |mut guard| {
            guard.engine.is_done(op) || {
                guard.poll();
                guard.engine.is_done(op)
            }
        })
    }

    /// As [`test`](Self::test), but makes progress for long enough to see a prompt reply: 50 µs, or
    /// `LANEWIRE_SPIN` if that is less. It is for a caller that should not block, as it holds a lock.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[inline]
    #[track_caller]
    pub fn test_briefly<B: Send + 'static>(&mut self, request: &Request<B>) -> bool {
        let Some(op) = request.op(self.owner_state.id) else { return true };
        self.enter().map_or(true, |mut guard| {
            guard.take_due_turn();
            guard.engine.is_done(op) || guard.spin_briefly(op)
        })
    }

    /// Waits until one of the requests has completed, and returns the lowest such index. Returns `None` if
    /// `requests` is empty or on timeout, which leaves the requests pending.
    ///
    /// # Panics
    /// If a request was started on another worker.
    #[track_caller]
    pub fn wait_any<B: Send + 'static>(
        &mut self,
        requests: &[Request<B>],
        timeout: Option<Duration>,
    ) -> Option<usize> {
        let id = self.owner_state.id;
        requests.first()?;
        let Ok(mut guard) = self.enter() else { return Some(0) };
        guard.wait_until(timeout, |engine, phase| {
            if phase == WaitPhase::BeforeSleep {
                requests.iter().filter_map(|request| request.op(id)).for_each(|op| engine.copy_if_short(op));
            }
            requests.iter().position(|request| request.op(id).is_none_or(|op| engine.is_done(op)))
        })
    }

    /// Tries to cancel a request. That succeeds for a receive that has not matched, and for a send that no
    /// receive has matched. [`wait`](Self::wait) then returns either `Cancelled` or the operation's normal
    /// result.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[track_caller]
    pub fn cancel<B: Send + 'static>(&mut self, request: &Request<B>) {
        if let (Some(op), Ok(mut guard)) = (request.op(self.owner_state.id), self.enter()) {
            guard.engine.cancel(op);
        }
    }

    /// Ends a request at once, as a timeout would, and returns its buffer. The result is discarded.
    ///
    /// A send or a put may still have taken effect, but never with data that is written to the buffer after
    /// this call. A put or a get may have transferred only part of its bytes. A message that a receive had
    /// matched returns to its place in the queue, for another receive.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[track_caller]
    pub fn abandon<B: Send + 'static>(&mut self, request: Request<B>) -> B {
        if let (Some(op), Ok(mut guard)) = (request.op(self.owner_state.id), self.enter()) {
            guard.engine.abandon(op);
        }
        request.into_box().into_inner()
    }
}

impl EngineGuard<'_> {
    #[inline(never)]
    fn spin_briefly(&mut self, op: OpId) -> bool {
        self.try_short_turn(true);
        self.engine.is_done(op) || self.wait_for(op, Some(self.owner_state.wait_policy.brief_spin()))
    }

    #[inline(never)]
    fn wait_in_turns(&mut self, op: OpId) {
        self.wait_for(op, None);
    }
}
