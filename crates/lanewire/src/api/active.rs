//! Sending active messages: one-way messages, calls, and deferred replies.
#![allow(unsafe_code)]

use std::time::Duration;

use super::{
    CallId, ReplyToken, Request, Worker, blocking::require_local, guard::EngineGuard, nonblocking::source_of,
};
use crate::{
    error::{Error, Result},
    memory::{Element, Held, Payload, Source, Span, bytes_of},
    message::{Endpoint, Flow, Level, Status},
    os,
    protocol::{Condition, Engine, OpId},
    redaction::{Redacted, impl_debug},
    wire::frame::{Args, Header, Kind, MAX_ARGS},
};

/// Which handler an active message runs, and with what arguments. A plain `u16` converts into one without
/// arguments.
#[derive(Clone, Copy)]
#[must_use]
pub struct Active<'a> {
    handler: u32,
    args: &'a [u64],
    level: Level,
    timeout: Option<Duration>,
}

impl_debug!(Active<'_>, |self| { handler, args: Redacted(self.args), level, timeout });

impl<'a> Active<'a> {
    /// The most arguments that a message or a reply can have.
    pub const MAX_ARGS: usize = MAX_ARGS;

    /// A message for the handler of byte streams.
    #[cfg(feature = "tokio")]
    pub(crate) const STREAMS: Self = Self { handler: crate::wire::byte_stream::HANDLER, ..Self::handler(0) };

    /// A message for the handler with this id.
    #[inline]
    pub const fn handler(id: u16) -> Self {
        Self { handler: id as u32, args: &[], level: Level::Local, timeout: None }
    }

    /// Adds up to eight arguments.
    #[inline]
    pub const fn args(self, args: &'a [u64]) -> Self {
        Self { args, ..self }
    }

    /// Sets the completion level of a one-way message. At `Matched`, it completes when its handler is about
    /// to run.
    #[inline]
    pub const fn level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Fails the send, or the whole call, with `TimedOut` if it has not completed in this time. A call's handler sees
    /// this as its [deadline](super::ActiveMessage::deadline).
    #[inline]
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Splits off a copy of the borrowed arguments, so that the rest of the message is `'static`.
    #[inline]
    pub(crate) fn detach(self) -> Result<(Active<'static>, Args)> {
        let Self { handler, args, level, timeout } = self;
        check_args(args).map(|()| (Active { handler, args: &[], level, timeout }, Args::copy_of(args)))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn send_now(&self, engine: &mut Engine, to: Endpoint, bytes: &[u8]) -> bool {
        self.level == Level::Local
            && self.args.len() <= MAX_ARGS
            && engine.send_now(to, Kind::Active, self.handler, self.args, Source::of(bytes))
    }

    #[inline(never)]
    pub(super) fn start_send(&self, engine: &mut Engine, to: Endpoint, source: Span) -> OpId {
        if let Err(error) = check_args(self.args) {
            return engine.core.failed_op(error);
        }
        let header = Header::new(Kind::Active, self.handler, None, self.args);
        engine.start_send(Status::of(to, source.len()), header, source, self.level, self.timeout)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn try_send(&self, engine: &mut Engine, to: Endpoint, bytes: &[u8]) -> Result<Flow> {
        if self.send_now(engine, to, bytes) {
            return Ok(Flow::Accepted);
        }
        check_args(self.args).and(require_local(self.level))?;
        engine.send_or_copy(to, Header::new(Kind::Active, self.handler, None, self.args), Source::of(bytes))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start_call(&self, engine: &mut Engine, to: Endpoint, source: Span) -> OpId {
        match check_args(self.args) {
            Ok(()) => engine.start_call(to, self.handler, self.args, source, self.timeout),
            Err(error) => engine.core.failed_op(error),
        }
    }
}

impl From<u16> for Active<'_> {
    #[inline]
    fn from(id: u16) -> Self {
        Self::handler(id)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn check_args(args: &[u64]) -> Result<()> {
    if args.len() > MAX_ARGS {
        return Err(Error::invalid(format!(
            "an active message takes at most {MAX_ARGS} arguments, not {}",
            args.len()
        )));
    }
    Ok(())
}

/// The reply to a call: its arguments and its payload.
#[derive(Default)]
pub struct Reply {
    args: Args,
    payload: Held,
}

impl Reply {
    #[inline]
    fn take(engine: &mut Engine, op: OpId) -> Self {
        let (args, payload) = engine.core.ops.take_output(op);
        Self { args, payload }
    }

    /// The reply's arguments.
    #[inline]
    pub fn args(&self) -> &[u64] {
        self.args.as_slice()
    }

    /// The reply's payload, at any alignment. To read it as elements other than bytes, use
    /// [`into_payload`](Self::into_payload).
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The payload as an owned, aligned buffer.
    pub fn into_payload(self) -> Payload {
        self.payload.into_payload()
    }
}

impl_debug!(Reply, |self| { args: Redacted(self.args()), len: self.payload.len() });

/// The result of [`Worker::start_call`]: the buffer that was sent, and the reply.
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<B> {
    /// The buffer that the call was started with.
    pub buffer: B,
    /// The reply. It is empty if the call failed.
    pub reply: Reply,
}

impl EngineGuard<'_> {
    #[inline(never)]
    fn send_active_slowly(&mut self, to: Endpoint, active: &Active<'_>, bytes: &[u8]) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let op = active.start_send(&mut self.engine, to, unsafe { source_of(&bytes) });
        self.finish_borrowed(op).map(drop)
    }
}

impl Worker {
    /// Sends a one-way active message, and returns when `payload` may be changed again. A payload over 64 KiB
    /// waits until the receiver has chosen a buffer for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send_active<'a, T: Element>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: &[T],
    ) -> Result<()> {
        let (active, bytes) = (active.into(), bytes_of(payload));
        let mut guard = self.enter()?;
        if active.send_now(&mut guard.engine, to, bytes) {
            return Ok(());
        }
        guard.send_active_slowly(to, &{ active }, bytes)
    }

    /// Sends a one-way active message without blocking. If it cannot be sent at once, it is copied and
    /// queued.
    #[inline]
    pub fn try_send_active<'a, T: Element>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: &[T],
    ) -> Result<Flow> {
        active.into().try_send(&mut self.enter()?.engine, to, bytes_of(payload))
    }

    /// Starts to send a one-way active message.
    #[inline]
    pub fn start_send_active<'a, T: Element, B>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: B,
    ) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let (active, bytes) = (active.into(), bytes_of(payload.as_ref()));
        let mut guard = self.enter();
        if let Ok(guard) = &mut guard
            && active.send_now(&mut guard.engine, to, bytes)
        {
            return Request::done(Status::of(to, bytes.len()), payload, guard.owner_state);
        }
        Request::start(guard, payload, None, |guard, payload| {
            // SAFETY: the request keeps the buffer in place.
            active.start_send(&mut guard.engine, to, unsafe { source_of(payload) })
        })
    }

    /// Runs a handler at the peer, and waits for its reply.
    ///
    /// # Errors
    /// `Rejected` if the peer has no such handler, or if the handler neither replies nor defers its reply.
    ///
    /// # Examples
    ///
    /// ```
    /// # use lanewire::Active;
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// const ADD: u16 = 1;
    /// worker.on_message(ADD, |message| {
    ///     let sum = message.args().iter().sum();
    ///     let _ = message.reply(&[sum], message.payload());
    /// });
    ///
    /// let reply = worker.call(peer, Active::handler(ADD).args(&[2, 3]), b"echo")?;
    /// assert_eq!((reply.args(), reply.payload()), (&[5][..], &b"echo"[..]));
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    #[inline]
    pub fn call<'a, T: Element>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: &[T],
    ) -> Result<Reply> {
        let (active, mut guard) = (active.into(), self.enter()?);
        // SAFETY: the operation ends before the borrow does.
        let op = active.start_call(&mut guard.engine, to, unsafe { source_of(&payload) });
        guard.wait_borrowed(op);
        let reply = Reply::take(&mut guard.engine, op);
        guard.engine.collect(op).map(|_| reply)
    }

    /// Starts a call. The request completes when the reply has arrived.
    pub fn start_call<'a, T: Element, B>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        payload: B,
    ) -> Request<Call<B>>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let (active, call) = (active.into(), Call { buffer: payload, reply: Reply::default() });
        let finish = |call: &mut Call<B>, engine: &mut Engine, op| call.reply = Reply::take(engine, op);
        Request::start(self.enter(), call, Some(finish), |guard, call| {
            // SAFETY: the request keeps the buffer in place.
            active.start_call(&mut guard.engine, to, unsafe { source_of(&call.buffer) })
        })
    }

    /// Answers a call that its handler [deferred](super::ActiveMessage::defer), and returns when `payload`
    /// may be changed again.
    pub fn reply<T: Element>(&mut self, token: ReplyToken, args: &[u64], payload: &[T]) -> Result<()> {
        let mut guard = self.enter()?;
        // SAFETY: the operation ends before the borrow does.
        let op = start_reply(&mut guard, token, args, unsafe { source_of(&payload) });
        guard.finish_borrowed(op).map(drop)
    }

    /// Starts to answer a call that its handler deferred.
    pub fn start_reply<T: Element, B>(&mut self, token: ReplyToken, args: &[u64], payload: B) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        Request::start(self.enter(), payload, None, |guard, payload| {
            // SAFETY: the request keeps the buffer in place.
            start_reply(guard, token, args, unsafe { source_of(payload) })
        })
    }

    /// Makes progress, and says whether the caller has given up a deferred call that is still unanswered. That is so once
    /// its deadline has passed, once the caller has cancelled, abandoned or dropped it, and once the caller has gone.
    ///
    /// Such a call may still be answered. A caller that has only asked to [cancel](Self::cancel) it gets that reply.
    pub fn is_cancelled(&mut self, call: CallId) -> Result<bool> {
        call.check_worker(self.owner_state.id)?;
        let mut guard = self.enter()?;
        guard.progress();
        Ok(call.is_cancelled(&guard.engine))
    }

    /// Starts to wait until a deferred call is [cancelled](Self::is_cancelled). A reply does not end the wait, so drop the
    /// request then.
    pub fn start_wait_cancelled(&mut self, call: CallId) -> Request<()> {
        let time_left = call.deadline.map(|deadline| deadline.saturating_duration_since(os::now()));
        let is_own = call.check_worker(self.owner_state.id);
        Request::start_condition(self, time_left, |_| {
            is_own.map(|()| Condition::Cancelled(call.caller, call.call, call.epoch))
        })
    }
}

fn start_reply(guard: &mut EngineGuard<'_>, token: ReplyToken, args: &[u64], source: Span) -> OpId {
    match token.into_header(guard, args, source.len()) {
        Ok((caller, header)) => {
            guard.engine.start_send(Status::of(caller, source.len()), header, source, Level::Local, None)
        }
        Err(error) => guard.engine.core.failed_op(error),
    }
}
