//! Active message handlers, the other user callbacks, and the types that are passed to them.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::{Cell, RefCell},
    fmt, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    slice,
    sync::Arc,
};

use super::{
    Active, Worker,
    active::check_args,
    guard::EngineGuard,
    nonblocking::target_of,
    shared::{Mail, post},
    stable_box::{StableBox, StableBoxPool},
};
use crate::{
    error::{Error, Result},
    handover::{DUE, Gate},
    link::LaneChange,
    memory::{Element, Held, Payload, Source, Span, bytes_of},
    message::{Endpoint, Envelope, Flow},
    protocol::{ActivePayload, BufferOwner, Delivery, Engine, Host, Notice, Permit},
    wire::frame::{Header, Invocation, Kind, Reason},
};

type HandlerFn = Box<dyn FnMut(ActiveMessage<'_>) + Send>;
type PlacementFn = Box<dyn FnMut(&LargeMessage<'_>) -> Placement + Send>;
type Callback<T> = Option<Box<T>>;

/// A worker's handlers and callbacks. The engine calls them through [`Host`].
#[derive(Default)]
pub struct Handlers {
    worker: u64,
    is_closing: bool,
    /// The worker's gate, to check its signals between handlers. It is set with the first handler.
    gate: Option<Arc<Gate<Engine>>>,
    /// The handler and the placement function, indexed by handler id.
    table: Vec<(Option<HandlerFn>, Option<PlacementFn>)>,
    /// A payload that is still in a lane is copied here, as a handler must never borrow memory that a peer
    /// can write.
    scratch: Vec<u8>,
    pub on_error: Callback<dyn FnMut(&Error) + Send>,
    pub on_close: Callback<dyn FnMut(Endpoint) + Send>,
    pub on_lane_change: Callback<dyn FnMut(&LaneChange) + Send>,
    /// A handler's panic. It is resumed once the engine is in a consistent state.
    pub panic: Option<Box<dyn Any + Send>>,
    /// Collects the buffers of abandoned requests, if the owner cannot drop them at once. With `None`, they
    /// are dropped at once.
    pub deferred_drops: Option<Vec<Notice>>,
}

impl Handlers {
    pub fn new(worker: u64) -> Self {
        Self { worker, ..Self::default() }
    }

    /// Refuses all messages from now on, and returns the old handlers and callbacks.
    pub fn retire(&mut self) -> Self {
        let deferred_drops = self.deferred_drops.take();
        mem::replace(self, Self { worker: self.worker, is_closing: true, deferred_drops, ..Self::default() })
    }

    pub fn remove(&mut self, id: u16) {
        self.entry(id).0 = None;
    }

    fn entry(&mut self, id: u16) -> &mut (Option<HandlerFn>, Option<PlacementFn>) {
        if self.table.len() <= id.into() {
            self.table.resize_with(usize::from(id) + 1, Default::default);
        }
        &mut self.table[usize::from(id)]
    }

    #[cold]
    pub fn deliver_notices(&mut self, engine: &mut Engine) {
        while let Some(notice) = engine.notices.pop_front() {
            match (notice, &mut self.on_error, &mut self.on_close, &mut self.on_lane_change) {
                (Notice::Failed(error), Some(callback), ..) => callback(&error),
                (Notice::Closed(endpoint), _, Some(callback), _) => callback(endpoint),
                (Notice::Lane(change), .., Some(callback)) => callback(&change),
                (notice @ Notice::DeferredDrop(_), ..) => self.discard(notice),
                _ => {}
            }
        }
    }

    /// Drops the buffers of abandoned requests, and runs no callback.
    pub fn run_deferred_drops(&mut self, engine: &mut Engine) {
        for _ in 0..engine.notices.len() {
            match engine.notices.pop_front() {
                Some(notice @ Notice::DeferredDrop(_)) => self.discard(notice),
                other => engine.notices.extend(other),
            }
        }
    }

    /// Drops a notice's buffer, or keeps it for later if the owner collects deferred drops.
    fn discard(&mut self, notice: Notice) {
        if let Some(kept) = &mut self.deferred_drops {
            kept.push(notice);
        }
    }
}

impl Host for Handlers {
    #[inline(always)]
    fn is_interrupted(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.is_signalled(DUE))
    }

    #[inline(always)]
    fn run(&mut self, engine: &mut Engine, Delivery { source, invocation, payload }: Delivery<'_>) -> bool {
        let Some((Some(handler), _)) = self.table.get_mut(invocation.handler as usize) else {
            return self.is_closing;
        };
        // The message only borrows the payload, so that it needs no drop code.
        let mut owned;
        let payload = match payload {
            ActivePayload::InLink(bytes) => {
                self.scratch.clear();
                Source::View(bytes).append_to(&mut self.scratch);
                PayloadRef::Lent(&self.scratch)
            }
            ActivePayload::Held(bytes) => {
                owned = OwnedPayload::Held(bytes);
                PayloadRef::Owned(&mut owned)
            }
            ActivePayload::Placed(buffer_owner, len) => {
                owned = buffer_owner
                    .downcast()
                    .map_or(OwnedPayload::Held(Held::EMPTY), |buffer| OwnedPayload::Placed(buffer, len));
                PayloadRef::Owned(&mut owned)
            }
        };
        let call = Cell::new(invocation.call);
        let message = ActiveMessage {
            engine: RefCell::new(&mut *engine),
            worker: self.worker,
            source,
            invocation,
            call: &call,
            payload,
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| handler(message))) {
            self.panic.get_or_insert(panic);
        }
        if let Some(call) = call.get() {
            engine.refuse_call(source, call, Reason::Unanswered);
        }
        true
    }

    fn place(
        &mut self,
        source: Endpoint,
        invocation: &Invocation,
        len: usize,
    ) -> Result<Option<(Span, BufferOwner)>, Reason> {
        match self.table.get_mut(invocation.handler as usize) {
            Some((Some(_), Some(choose))) if len > LargeMessage::THRESHOLD => {
                let choice =
                    catch_unwind(AssertUnwindSafe(|| choose(&LargeMessage { source, invocation, len })));
                match choice.map_err(|panic| self.panic = self.panic.take().or(Some(panic))) {
                    Ok(Placement(Choice::Allocate)) => Ok(None),
                    Ok(Placement(Choice::Buffer(buffer))) => Ok(Some((buffer.span.clone(), buffer))),
                    Ok(Placement(Choice::Refuse)) | Err(()) => Err(Reason::Refused),
                }
            }
            Some((Some(_), _)) => Ok(None),
            _ if self.is_closing => Err(Reason::Closing),
            _ => Err(Reason::NoHandler),
        }
    }
}

/// A user's buffer, at a fixed address.
struct UserBuffer {
    stable_box: BufferOwner,
    span: Span,
}

enum PayloadRef<'a> {
    Lent(&'a [u8]),
    Owned(&'a mut OwnedPayload),
}

enum OwnedPayload {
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
    engine: RefCell<&'a mut Engine>,
    worker: u64,
    source: Endpoint,
    invocation: &'a Invocation,
    /// The id of the call, until it is answered or deferred.
    call: &'a Cell<Option<u64>>,
    payload: PayloadRef<'a>,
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
        Some(buffer.stable_box.downcast::<StableBox<B>>().ok()?.take(&mut StableBoxPool::default()))
    }

    /// Whether this is a call that has been neither answered nor deferred. If the handler returns in that
    /// state, the call fails with `Rejected`.
    #[inline]
    pub fn expects_reply(&self) -> bool {
        self.call.get().is_some()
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

    /// Defers the reply. Pass the token to [`Worker::reply`] later.
    pub fn defer(&self) -> Result<ReplyToken> {
        Ok(ReplyToken { worker: self.worker, caller: self.source, call: self.take_call()? })
    }

    /// Returns a permit that counts this message against its sender, for back-pressure, until it is dropped.
    /// Use it when the handler passes the message on to a task or a [`MessageQueue`](super::MessageQueue).
    /// `overhead` is the number of bytes that this takes in addition to the payload.
    pub fn permit(&self, overhead: usize) -> Permit {
        let bytes = self.payload().len().saturating_add(overhead.min(u32::MAX as usize));
        self.engine.borrow_mut().permit(self.source, bytes, self.invocation.call.is_some())
    }

    /// As [`Worker::try_send`].
    pub fn try_send<T: Element>(
        &self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: &[T],
    ) -> Result<Flow> {
        envelope.into().try_send(&mut self.engine.borrow_mut(), to, bytes_of(data))
    }

    /// As [`Worker::try_send_active`].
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

impl fmt::Debug for ActiveMessage<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = out.debug_struct("ActiveMessage");
        fields
            .field("source", &self.source)
            .field("args", &crate::redaction::Redacted(self.args()))
            .field("len", &self.payload().len())
            .finish()
    }
}

/// The right to answer one call. If it is dropped, the call fails with `Rejected`.
#[derive(Debug)]
#[must_use = "dropping the token fails the call"]
pub struct ReplyToken {
    worker: u64,
    caller: Endpoint,
    call: u64,
}

impl ReplyToken {
    /// The peer that waits for the reply.
    pub fn caller(&self) -> Endpoint {
        self.caller
    }

    /// As [`ActiveMessage::reply`].
    pub(crate) fn answer(self, guard: &mut EngineGuard<'_>, args: &[u64], payload: &[u8]) -> Result<()> {
        check_args(args)?;
        let (caller, call) = self.into_call(guard.owner_state.id)?;
        guard.engine.admit_late_reply(caller, call, payload.len())?;
        let header = Header::new(Kind::Reply, 0, Some(call), args);
        guard.engine.send_or_copy(caller, header, Source::of(payload)).map(drop)
    }

    pub(super) fn into_call(self, worker: u64) -> Result<(Endpoint, u64)> {
        if self.worker != worker {
            return Err(Error::invalid("this call came to another worker"));
        }
        let token = mem::ManuallyDrop::new(self);
        Ok((token.caller, token.call))
    }
}

impl Drop for ReplyToken {
    fn drop(&mut self) {
        post(self.worker, Mail::ReplyToken { caller: self.caller, call: self.call });
    }
}

/// An active message whose payload has not been sent yet.
pub struct LargeMessage<'a> {
    source: Endpoint,
    invocation: &'a Invocation,
    len: usize,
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

impl fmt::Debug for LargeMessage<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("LargeMessage").field("source", &self.source).field("len", &self.len).finish()
    }
}

/// Where a large payload goes.
#[must_use]
pub struct Placement(Choice);

enum Choice {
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
        let mut stable_box = StableBox::new(buffer, &mut StableBoxPool::default());
        // SAFETY: the box keeps the buffer in place, and is not accessed until the payload has arrived.
        let span = unsafe { target_of(stable_box.get()) };
        Self(Choice::Buffer(Box::new(UserBuffer { stable_box: Box::new(stable_box), span })))
    }
}

impl fmt::Debug for Placement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Placement").finish_non_exhaustive()
    }
}

impl Worker {
    /// Sets the handler for active messages with this id. Messages from one peer are handled in the order
    /// sent.
    ///
    /// Set handlers before the first call that waits or makes progress, as a message without a handler is
    /// refused. If a handler panics, the panic propagates from the call that ran it, and the worker stays
    /// usable.
    pub fn on_message(&mut self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + Send + 'static) {
        self.owner_state.handlers.entry(id).0 = Some(Box::new(handler));
        if self.owner_state.handlers.gate.replace(self.key.gate().clone()).is_none() {
            self.enter().into_iter().for_each(|mut guard| guard.engine.expect_handlers());
        }
    }

    /// Sets the function that chooses where a large payload goes. It sees the payload's length before the
    /// payload is sent. By default, the library allocates a buffer.
    ///
    /// ```
    /// # use lanewire::Placement;
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// worker.on_large_message(1, |message| match message.payload_len() {
    ///     len @ ..=1_000_000 => Placement::buffer(vec![0u8; len]),
    ///     _ => Placement::refuse(),
    /// });
    /// worker.on_message(1, |message| assert!(message.into_buffer::<Vec<u8>>().is_some()));
    ///
    /// assert!(worker.send_active(peer, 1, &vec![0u8; 500_000]).is_ok());
    /// assert!(worker.send_active(peer, 1, &vec![0u8; 5_000_000]).is_err());
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn on_large_message(
        &mut self,
        id: u16,
        choose: impl FnMut(&LargeMessage<'_>) -> Placement + Send + 'static,
    ) {
        self.owner_state.handlers.entry(id).1 = Some(Box::new(choose));
    }
}
