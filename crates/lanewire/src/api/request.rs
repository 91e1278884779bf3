//! Handles for pending operations, and waiting for them.

use std::{io, mem, time::Duration};

use super::{
    Worker,
    guard::{EngineGuard, WaitPhase},
    shared::{Mail, Shared, post},
    stable_box::{StableBox, StableBoxPool},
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
pub struct Request<B: Send + 'static>(RequestState<B>);

/// Its tag is explicit, as one that hides in the buffer takes several instructions to read.
#[repr(u64)]
enum RequestState<B: Send + 'static> {
    Done(Status, B),
    Failed(Error, B),
    Pending(PendingOp<B>),
}

/// Moves an operation's output, such as a reply, into the request's buffer just before the result is
/// collected.
pub(super) type Finish<B> = fn(&mut B, &mut Engine, OpId);

struct PendingOp<B: Send + 'static> {
    worker: u64,
    op: OpId,
    record: OpRef,
    stable_box: Option<StableBox<B>>,
    finish: Option<Finish<B>>,
}

impl<B: Send + 'static> PendingOp<B> {
    /// The engine must have let go of the buffer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_buffer(&mut self, pool: &mut StableBoxPool) -> B {
        self.take_box().take(pool)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_box(&mut self) -> StableBox<B> {
        self.stable_box.take().expect("a pending request has its buffer")
    }
}

impl<B: Send + 'static> Drop for PendingOp<B> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if let Some(stable_box) = self.stable_box.take() {
            post(self.worker, Mail::Request(self.op, Box::new(stable_box)));
        }
    }
}

impl<B: Send + 'static> Request<B> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn ready(result: Result<Status>, buffer: B) -> Self {
        Self(match result {
            Ok(status) => RequestState::Done(status, buffer),
            Err(error) => RequestState::Failed(error, buffer),
        })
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
            Err(error) => return Self::ready(Err(error), buffer),
        };
        // Should `start` panic, the buffer is leaked: the engine may already point into it.
        let mut stable_box = mem::ManuallyDrop::new(StableBox::new(buffer, &mut guard.owner_state.box_pool));
        let op = start(&mut guard, stable_box.get());
        let op = (op, guard.engine.core.ops.locate(op));
        Self::pending(guard.owner_state.id, op, mem::ManuallyDrop::into_inner(stable_box), finish)
    }

    /// For an operation that this worker has started on the box's buffer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn pending(
        worker: u64,
        (op, record): (OpId, OpRef),
        stable_box: StableBox<B>,
        finish: Option<Finish<B>>,
    ) -> Self {
        Self(RequestState::Pending(PendingOp { worker, op, record, stable_box: Some(stable_box), finish }))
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
        let RequestState::Pending(pending) = &self.0 else { return None };
        assert!(pending.worker == worker, "{OTHER_WORKER}");
        Some(pending.op)
    }

    /// As [`op`](Self::op), for the address of the operation's record.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub(super) fn record(&self, worker: u64) -> Option<OpRef> {
        let RequestState::Pending(pending) = &self.0 else { return None };
        self.op(worker).map(|_| pending.record)
    }

    /// As dropping the request, but the engine learns of it at once instead of by mail. Returns the buffer
    /// for the caller to drop, unless the engine still needs it.
    pub(crate) fn give_up(mut self, guard: &mut EngineGuard<'_>) -> Option<BufferOwner> {
        let (Some(op), RequestState::Pending(pending)) = (self.op(guard.owner_state.id), &mut self.0) else {
            return Some(Box::new(self));
        };
        let notices = guard.engine.core.notices.len();
        guard.engine.detach(op, Some(Box::new(pending.stable_box.take())));
        let has_ended = guard.engine.core.notices.len() > notices;
        has_ended.then(|| Box::new(guard.engine.core.notices.pop_back()) as BufferOwner)
    }

    /// Ends a request in a forked child, where no engine touches its buffer.
    pub(crate) fn end_in_child(self) -> Result<(Status, B), Failed<B>> {
        match self.0 {
            RequestState::Done(status, buffer) => Ok((status, buffer)),
            RequestState::Failed(error, buffer) => Err(Failed { error, buffer }),
            RequestState::Pending(mut pending) => {
                assert!(
                    fork::find::<Shared>(pending.worker).is_none(),
                    "this request's worker is still open"
                );
                with_buffer(Err(Error::forked()), pending.take_buffer(&mut StableBoxPool::default()))
            }
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn with_buffer<B>(result: Result<Status>, buffer: B) -> Result<(Status, B), Failed<B>> {
    match result {
        Ok(status) => Ok((status, buffer)),
        Err(error) => Err(Failed { error, buffer }),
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
        let mut pending = match request.0 {
            RequestState::Done(status, buffer) => return Ok((status, buffer)),
            RequestState::Failed(error, buffer) => return Err(Failed { error, buffer }),
            // The fast path does not unwind. Having nothing to drop lets it keep the request in registers.
            RequestState::Pending(pending) => mem::ManuallyDrop::new(pending),
        };
        let PendingOp { worker, op, record, finish, .. } = *pending;
        let prompt = if worker == self.owner_state.id && finish.is_none() {
            self.take_promptly(
                true,
                #[inline(always)]
                |ops| ops.collect_plain(record),
                #[inline(always)]
                |ops| ops.is_done_at(record),
            )
        } else {
            Err(false)
        };
        match prompt {
            Ok(status) => Ok((status, pending.take_buffer(&mut self.owner_state.box_pool))),
            Err(has_turned) => {
                let pending = PendingOp { worker, op, record, stable_box: pending.stable_box.take(), finish };
                let (error, stable_box) = self.wait_slowly(pending, has_turned);
                let buffer = stable_box.take(&mut self.owner_state.box_pool);
                with_buffer(error.map_or(Ok(self.owner_state.status), Err), buffer)
            }
        }
    }

    /// It leaves the status in the owner's state, so that all that it returns fits registers.
    #[inline(never)]
    #[track_caller]
    fn wait_slowly<B: Send + 'static>(
        &mut self,
        mut pending: PendingOp<B>,
        has_turned: bool,
    ) -> (Option<Error>, StableBox<B>) {
        assert!(pending.worker == self.owner_state.id, "{OTHER_WORKER}");
        let error =
            self.wait_pending(&mut pending, has_turned).map(|status| self.owner_state.status = status).err();
        (error, pending.take_box())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn wait_pending<B: Send + 'static>(
        &mut self,
        pending: &mut PendingOp<B>,
        has_turned: bool,
    ) -> Result<Status> {
        let (op, mut guard) = (pending.op, self.enter()?);
        if has_turned {
            guard.run_callbacks();
        }
        guard.take_due_turn();
        if !guard.engine.is_done(op) {
            guard.wait_in_turns(op);
        }
        if let (Some(finish), Some(stable_box)) = (pending.finish, &mut pending.stable_box) {
            finish(stable_box.get(), &mut guard.engine, op);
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
        match request.0 {
            RequestState::Done(_, buffer) | RequestState::Failed(_, buffer) => buffer,
            RequestState::Pending(mut pending) => pending.take_buffer(&mut self.owner_state.box_pool),
        }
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
