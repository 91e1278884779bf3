//! The completion queue for requests.

use std::time::Duration;

use super::{
    Request, Worker,
    guard::{EngineGuard, WaitPhase, enter},
    worker::OwnerState,
};
use crate::{
    error::{Error, Result},
    protocol::{OpRef, Ops},
};

/// A worker's completion queue, which says which requests have ended. Each completion costs the same, however
/// many requests are pending.
///
/// The queue holds only tokens, which the caller chooses. The caller keeps the requests, whose buffer types
/// may differ, and gets each result from [`Worker::wait`], which then returns at once.
///
/// ```
/// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// let mut receives = std::collections::HashMap::new();
/// for tag in 0..100 {
///     let receive = worker.start_recv(tag, [0u8; 5]);
///     assert!(worker.completions().add(&receive, tag));
///     receives.insert(tag, receive);
/// }
/// worker.send(peer, 42, b"hello")?;
///
/// let token = worker.completions().wait(None)?.unwrap();
/// let (status, buffer) = worker.wait(receives.remove(&token).unwrap())?;
/// assert_eq!((status.tag(), &buffer), (42, b"hello"));
/// # Ok::<(), lanewire::Error>(())
/// ```
///
/// A token comes out once, and only while its request still exists. So a token may be reused as soon as its
/// request has been waited for, abandoned or dropped. The tokens of [raw](super::raw) operations do not
/// appear here.
///
/// A worker that has been [shared](Worker::share) uses the queue for its futures. Taking a token from it
/// fails with `InvalidInput`.
#[derive(Debug)]
pub struct CompletionQueue<'w>(&'w mut Worker);

impl Worker {
    /// The completion queue for this worker's requests.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn completions(&mut self) -> CompletionQueue<'_> {
        CompletionQueue(self)
    }

    #[cold]
    #[inline(never)]
    fn add_slowly(&mut self, record: OpRef, token: u64) -> bool {
        self.enter().is_ok_and(|mut guard| guard.engine.core.ops[record].listen_for_end(token))
    }

    #[inline(never)]
    fn wait_for_token(&mut self, timeout: Option<Duration>, has_turned: bool) -> Result<Option<u64>> {
        let (mut guard, waker) = (enter(&mut self.key, &mut self.owner_state)?, &self.waker);
        if has_turned {
            guard.run_callbacks();
        }
        let found = guard.wait_until(timeout, |engine, phase| {
            if phase == WaitPhase::BeforeSleep {
                engine.copy_listened_sends();
            }
            engine.core.ops.take_ended().map(Some).or_else(|| waker.take().then_some(None))
        });
        Ok(found.flatten())
    }
}

impl CompletionQueue<'_> {
    /// Has `token` queued when the request ends, whether or not it succeeds. Returns false if the request has
    /// ended already, and then no token is queued. Adding a pending request again replaces its token.
    ///
    /// # Panics
    /// If the request was started on another worker.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    #[must_use = "false means that the request has ended, and that its token will not come"]
    pub fn add<B: Send + 'static>(&mut self, request: &Request<B>, token: u64) -> bool {
        let Some(record) = request.record(self.0.owner_state.id) else { return false };
        if let Some(mut engine) = self.0.key.try_enter() {
            return engine.core.ops[record].listen_for_end(token);
        }
        self.0.add_slowly(record, token)
    }

    /// Takes the token of the request that ended first. It makes no progress.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn pop(&mut self) -> Result<Option<u64>> {
        Ok(self.enter()?.engine.core.ops.take_ended())
    }

    /// As [`pop`](Self::pop), but if the queue is empty, it first makes progress once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> Result<Option<u64>> {
        let mut guard = self.enter()?;
        guard.take_due_turn();
        Ok(guard.engine.core.ops.take_ended().or_else(|| {
            guard.poll();
            guard.engine.core.ops.take_ended()
        }))
    }

    /// Waits for a token. Returns `None` on timeout, or when the worker's [`Waker`](super::Waker) is used.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<u64>> {
        check_not_shared(&self.0.owner_state)?;
        match self.0.take_promptly(timeout.is_none(), Ops::take_ended, |_| false) {
            Ok(token) => Ok(Some(token)),
            Err(has_turned) => self.0.wait_for_token(timeout, has_turned),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn enter(&mut self) -> Result<EngineGuard<'_>> {
        check_not_shared(&self.0.owner_state)?;
        self.0.enter()
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn check_not_shared(owner_state: &OwnerState) -> Result<()> {
    if owner_state.is_shared() {
        return Err(Error::invalid("a shared worker's completion queue belongs to its futures"));
    }
    Ok(())
}
