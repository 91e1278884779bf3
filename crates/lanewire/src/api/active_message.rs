//! An active message at its receiver: what a handler or a placement function is given, and how it answers.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    mem, slice,
    time::Instant,
};

use super::{
    Active,
    active::check_args,
    guard::EngineGuard,
    nonblocking::target_of,
    shared::{Mail, post},
    stable_box::StableBox,
};
use crate::{
    error::{Error, Result, ensure},
    memory::{Element, Held, Payload, Source, Span, bytes_of},
    message::{Endpoint, Envelope, Flow},
    os,
    protocol::{BufferOwner, Engine, Epoch, Permit},
    redaction::{Redacted, impl_debug},
    wire::frame::{Header, Invocation, Kind, Reason},
};

/// A user's buffer, at a fixed address.
pub(super) struct UserBuffer {
    stable_box: BufferOwner,
    pub span: Span,
}

pub(super) enum PayloadRef<'a> {
    Lent(&'a [u8]),
    Owned(&'a mut OwnedPayload),
}

pub(super) enum OwnedPayload {
    Held(Held),
    Placed(Box<UserBuffer>, usize),
}

impl OwnedPayload {
    #[inline(never)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Held(bytes) => bytes,
            Self::Placed(buffer, len) => {
                let mut bytes: &[u8] = &[];
                buffer.span.for_each_run(0, *len, |start, len| {
                    // SAFETY: the span is one initialised slice of the buffer, to which nothing writes any
                    // more.
                    bytes = unsafe { slice::from_raw_parts(start, len) };
                });
                bytes
            }
        }
    }
}

/// An active message, as its handler sees it. None of its methods blocks.
pub struct ActiveMessage<'a> {
    pub(super) engine: RefCell<&'a mut Engine>,
    pub(super) worker: u64,
    pub(super) source: Endpoint,
    pub(super) invocation: &'a Invocation,
    /// The id of the call, until it is answered or deferred.
    pub(super) call: &'a Cell<Option<u64>>,
    pub(super) payload: PayloadRef<'a>,
}

impl ActiveMessage<'_> {
    /// The sender.
    #[inline]
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The arguments.
    #[inline]
    pub fn args(&self) -> &[u64] {
        self.invocation.args.as_slice()
    }

    /// The payload, at any alignment. To read it as elements other than bytes and still reply afterwards,
    /// copy it with `Payload::from` and use [`Payload::as_slice_of`].
    #[inline]
    pub fn payload(&self) -> &[u8] {
        match &self.payload {
            PayloadRef::Lent(bytes) => bytes,
            PayloadRef::Owned(owned) => owned.bytes(),
        }
    }

    /// The payload as an owned, aligned buffer. A large payload is moved, not copied.
    pub fn into_payload(self) -> Payload {
        match self.payload {
            PayloadRef::Owned(OwnedPayload::Held(bytes)) => mem::take(bytes).into_payload(),
            _ => self.payload().into(),
        }
    }

    /// As [`into_payload`](Self::into_payload), but a tiny payload needs no allocation.
    pub(crate) fn into_held(self) -> Held {
        match self.payload {
            PayloadRef::Owned(OwnedPayload::Held(bytes)) => mem::take(bytes),
            _ => Held::copy_of(self.payload().into()).unwrap_or_else(|| Held::Heap(self.payload().into())),
        }
    }

    /// Whether the payload lies in a buffer that was chosen with [`Placement::buffer`].
    pub fn is_placed(&self) -> bool {
        matches!(self.payload, PayloadRef::Owned(OwnedPayload::Placed(..)))
    }

    /// The buffer that was chosen with [`Placement::buffer`], if there is one of this type.
    pub fn into_buffer<B: Send + 'static>(self) -> Option<B> {
        let PayloadRef::Owned(owned) = self.payload else { return None };
        let OwnedPayload::Placed(buffer, _) = mem::replace(owned, OwnedPayload::Held(Held::EMPTY)) else {
            return None;
        };
        Some(buffer.stable_box.downcast::<StableBox<B>>().ok()?.into_inner())
    }

    /// Whether this is a call that has been neither answered nor deferred. If the handler returns in that
    /// state, the call fails with `Rejected`.
    #[inline]
    pub fn expects_reply(&self) -> bool {
        self.call.get().is_some()
    }

    /// When the caller stops waiting, on this host's clock, if this is a call with a timeout.
    ///
    /// Hosts' clocks differ, so a call carries the time that it has left. That counts from when this worker read the call,
    /// so the deadline is never earlier than the caller's own.
    pub fn deadline(&self) -> Option<Instant> {
        self.engine.borrow().call_deadline()
    }

    /// Whether this is an unanswered call that its caller has [given up](super::Worker::is_cancelled). Nothing arrives
    /// while a handler runs, so only the deadline can change the answer. [Defer](Self::defer) a call that takes long.
    pub fn is_cancelled(&self) -> bool {
        self.call.get().is_some_and(|call| self.call_id(call).is_cancelled(&self.engine.borrow()))
    }

    #[inline]
    fn call_id(&self, call: u64) -> CallId {
        let epoch = self.engine.borrow().call_epoch();
        CallId { worker: self.worker, caller: self.source, call, epoch, deadline: self.deadline() }
    }

    fn take_call(&self) -> Result<u64> {
        self.call
            .take()
            .ok_or_else(|| Error::invalid("this message is one-way, or has been answered already"))
    }

    /// Answers the call. A reply that cannot be sent at once is copied and queued.
    #[inline]
    pub fn reply<T: Element>(&self, args: &[u64], payload: &[T]) -> Result<()> {
        check_args(args)?;
        let header = Header::new(Kind::Reply, 0, Some(self.take_call()?), args);
        self.engine.borrow_mut().send_or_copy(self.source, header, Source::of(bytes_of(payload))).map(drop)
    }

    /// Defers the reply. Pass the token to [`Worker::reply`](super::Worker::reply) later.
    pub fn defer(&self) -> Result<ReplyToken> {
        Ok(ReplyToken(self.call_id(self.take_call()?)))
    }

    /// Returns a permit that counts this message against its sender, for back-pressure, until it is dropped.
    /// Use it when the handler passes the message on to a task or a [`MessageQueue`](super::MessageQueue).
    /// `overhead` is the number of bytes that this takes in addition to the payload.
    pub fn permit(&self, overhead: usize) -> Permit {
        let bytes = self.payload().len().saturating_add(overhead.min(u32::MAX as usize));
        self.engine.borrow_mut().permit(self.source, bytes, self.invocation.call.is_some())
    }

    /// As [`Worker::try_send`](super::Worker::try_send).
    pub fn try_send<T: Element>(
        &self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: &[T],
    ) -> Result<Flow> {
        envelope.into().try_send(&mut self.engine.borrow_mut(), to, bytes_of(data))
    }

    /// As [`Worker::try_send_active`](super::Worker::try_send_active).
    #[inline]
    pub fn try_send_active<'b, T: Element>(
        &self,
        to: Endpoint,
        active: impl Into<Active<'b>>,
        payload: &[T],
    ) -> Result<Flow> {
        active.into().try_send(&mut self.engine.borrow_mut(), to, bytes_of(payload))
    }
}

impl_debug!(ActiveMessage<'_>, |self| { source, args: Redacted(self.args()), len: self.payload().len() });

/// The right to answer one call. If it is dropped, the call fails with `Rejected`.
#[derive(Debug)]
#[must_use = "dropping the token fails the call"]
pub struct ReplyToken(CallId);

/// Names a deferred call, in order to ask whether it is [cancelled](super::Worker::is_cancelled).
#[derive(Clone, Copy, Debug)]
pub struct CallId {
    pub(super) worker: u64,
    pub(super) caller: Endpoint,
    pub(super) call: u64,
    pub(super) epoch: Epoch,
    pub(super) deadline: Option<Instant>,
}

impl CallId {
    pub(super) fn is_cancelled(&self, engine: &Engine) -> bool {
        engine.is_call_cancelled(self.caller, self.call, self.epoch)
            || self.deadline.is_some_and(|it| it <= os::now())
    }

    pub(super) fn check_worker(&self, worker: u64) -> Result<()> {
        ensure!(self.worker == worker, "this call came to another worker");
        Ok(())
    }
}

impl ReplyToken {
    /// The peer that waits for the reply.
    pub fn caller(&self) -> Endpoint {
        self.0.caller
    }

    /// As [`ActiveMessage::deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        self.0.deadline
    }

    /// The call's name, which can be copied and kept apart from the token.
    pub fn id(&self) -> CallId {
        self.0
    }

    /// Checks a reply with `len` bytes of payload, and returns its destination and its header.
    pub(crate) fn into_header(
        self,
        guard: &mut EngineGuard<'_>,
        args: &[u64],
        len: usize,
    ) -> Result<(Endpoint, Header)> {
        check_args(args)?;
        self.0.check_worker(guard.owner_state.id)?;
        let CallId { caller, call, .. } = mem::ManuallyDrop::new(self).0;
        guard.engine.admit_late_reply(caller, call, len)?;
        Ok((caller, Header::new(Kind::Reply, 0, Some(call), args)))
    }
}

impl Drop for ReplyToken {
    fn drop(&mut self) {
        let CallId { worker, caller, call, .. } = self.0;
        post(
            worker,
            Mail::DeferredCall(Box::new(move |engine| engine.refuse_call(caller, call, Reason::Unanswered))),
        );
    }
}

/// An active message whose payload has not been sent yet.
pub struct LargeMessage<'a> {
    pub(super) source: Endpoint,
    pub(super) invocation: &'a Invocation,
    pub(super) len: usize,
}

// Only a payload that is sent by rendezvous can be placed.
const _: () = assert!(crate::protocol::LARGE <= LargeMessage::THRESHOLD);

impl LargeMessage<'_> {
    /// A payload is large if it has more bytes than this.
    pub const THRESHOLD: usize = 64 << 10;

    /// The sender.
    pub fn source(&self) -> Endpoint {
        self.source
    }

    /// The arguments.
    pub fn args(&self) -> &[u64] {
        self.invocation.args.as_slice()
    }

    /// The payload's length in bytes.
    pub fn payload_len(&self) -> usize {
        self.len
    }
}

impl_debug!(LargeMessage<'_>, |self| { source, len });

/// Where a large payload goes.
#[must_use]
pub struct Placement(pub(super) Choice);

pub(super) enum Choice {
    Allocate,
    Refuse,
    Buffer(Box<UserBuffer>),
}

impl Placement {
    /// Into a buffer that the library allocates.
    pub fn allocate() -> Self {
        Self(Choice::Allocate)
    }

    /// Refuses the message: the payload is never sent, the handler does not run, and the sender gets
    /// `Rejected`.
    pub fn refuse() -> Self {
        Self(Choice::Refuse)
    }

    /// Into the start of this buffer, which [`ActiveMessage::into_buffer`] gives back. If the buffer is too
    /// short, the message is refused.
    pub fn buffer<T: Element, B: AsMut<[T]> + Send + 'static>(buffer: B) -> Self {
        let mut stable_box = StableBox::new(buffer);
        // SAFETY: the box keeps the buffer in place, and is not accessed until the payload has arrived.
        let span = unsafe { target_of(stable_box.get()) };
        Self(Choice::Buffer(Box::new(UserBuffer { stable_box: Box::new(stable_box), span })))
    }
}

impl_debug!(Placement, |self| { .. });
