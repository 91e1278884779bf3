//! The table of a worker's handlers and callbacks, and how the engine runs them.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{
    ActiveMessage, LargeMessage, Placement, Worker,
    active_message::{Choice, OwnedPayload, PayloadRef},
};
use crate::{
    error::{Error, ErrorKind},
    handover::{DUE, Gate},
    link::LaneChange,
    memory::{Held, Source, View},
    message::Endpoint,
    os,
    protocol::{ActivePayload, BufferChoice, BufferOwner, Delivery, Engine, Host, Notice},
    wire::{
        byte_stream,
        frame::{Invocation, Reason},
    },
};

type HandlerFn = Box<dyn FnMut(ActiveMessage<'_>) + Send>;
type PlacementFn = Box<dyn FnMut(&LargeMessage<'_>) -> Placement + Send>;
/// It gets the payload where that lies, or the value that the engine has queued in its place. It returns false for a message
/// that it does not know.
type StreamsFn =
    Box<dyn FnMut(&mut Engine, Endpoint, &Invocation, View<'_>, Option<BufferOwner>) -> bool + Send>;
type Callback<T> = Option<Box<T>>;

/// A peer must not be able to fill the log.
const MAX_PRINTED_REFUSALS: usize = 8;

/// A worker's handlers and callbacks. The engine calls them through [`Host`].
#[derive(Default)]
pub struct Handlers {
    worker: u64,
    is_closing: bool,
    contains_panics: bool,
    printed_refusals: usize,
    /// The worker's gate, to check its signals between handlers. It is set with the first handler.
    gate: Option<Arc<Gate<Engine>>>,
    /// The handler and the placement function, indexed by handler id.
    table: Vec<(Option<HandlerFn>, Option<PlacementFn>)>,
    streams: Option<StreamsFn>,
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
        let Self { worker, printed_refusals, .. } = *self;
        mem::replace(
            self,
            Self { worker, printed_refusals, is_closing: true, deferred_drops, ..Self::default() },
        )
    }

    pub fn remove(&mut self, id: u16) {
        self.entry(id).0 = None;
    }

    /// The panic hook has reported the panic already.
    #[cold]
    fn on_panic(&mut self, panic: Box<dyn Any + Send>) {
        if !self.contains_panics {
            self.panic.get_or_insert(panic);
        }
    }

    fn entry(&mut self, id: u16) -> &mut (Option<HandlerFn>, Option<PlacementFn>) {
        if self.table.len() <= id.into() {
            self.table.resize_with(usize::from(id) + 1, Default::default);
        }
        &mut self.table[usize::from(id)]
    }

    /// For an id that has no user's handler. It returns as [`Host::run`] does.
    ///
    /// It takes the message in parts, so that the caller's fast path need not store it in memory.
    #[cold]
    #[inline(never)]
    fn run_other(
        &mut self,
        engine: &mut Engine,
        source: Endpoint,
        invocation: &Invocation,
        bytes: View<'_>,
        value: Option<BufferOwner>,
    ) -> bool {
        match &mut self.streams {
            _ if self.is_closing || invocation.handler != byte_stream::HANDLER => self.is_closing,
            Some(handler) => handler(engine, source, invocation, bytes, value),
            // A stream that was refused is closed like any other.
            None => invocation.call.is_none(),
        }
    }

    #[cold]
    pub fn deliver_notices(&mut self, engine: &mut Engine) {
        while let Some(notice) = engine.core.notices.pop_front() {
            match (notice, &mut self.on_error, &mut self.on_close, &mut self.on_lane_change) {
                (Notice::Failed(error), Some(callback), ..) => callback(&error),
                (Notice::Failed(error), ..) if error.kind() == ErrorKind::Rejected => {
                    self.print_refusal(&error)
                }
                (Notice::Closed(endpoint), _, Some(callback), _) => callback(endpoint),
                (Notice::Lane(change), .., Some(callback)) => callback(&change),
                (notice @ Notice::DeferredDrop(_), ..) => self.discard(notice),
                _ => {}
            }
        }
    }

    /// For a one-way message that was dropped, where no operation and no callback would tell.
    fn print_refusal(&mut self, error: &Error) {
        self.printed_refusals += 1;
        match self.printed_refusals {
            ..MAX_PRINTED_REFUSALS => os::exit::print_line(error),
            MAX_PRINTED_REFUSALS => {
                os::exit::print_line(format_args!("{error}; further ones are not printed"))
            }
            _ => {}
        }
    }

    /// Drops the buffers of abandoned requests, and runs no callback.
    pub fn run_deferred_drops(&mut self, engine: &mut Engine) {
        for _ in 0..engine.core.notices.len() {
            match engine.core.notices.pop_front() {
                Some(notice @ Notice::DeferredDrop(_)) => self.discard(notice),
                other => engine.core.notices.extend(other),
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
            let held;
            let (bytes, value) = match payload {
                ActivePayload::InLink(bytes) => (bytes, None),
                ActivePayload::Copied(bytes) => (bytes.into(), None),
                ActivePayload::Held(bytes) => {
                    held = bytes;
                    ((*held).into(), None)
                }
                ActivePayload::Placed(value, _) => (View::from(&[][..]), Some(value)),
            };
            return self.run_other(engine, source, invocation, bytes, value);
        };
        // The message only borrows the payload, so that it needs no drop code.
        let mut owned;
        let payload = match payload {
            ActivePayload::InLink(bytes) => {
                self.scratch.clear();
                Source::View(bytes).append_to(&mut self.scratch);
                PayloadRef::Lent(&self.scratch)
            }
            ActivePayload::Copied(bytes) => PayloadRef::Lent(bytes),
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
            self.on_panic(panic);
        }
        if let Some(call) = call.get() {
            engine.refuse_call(source, call, Reason::Unanswered);
        }
        true
    }

    fn place(&mut self, source: Endpoint, invocation: &Invocation, len: usize) -> BufferChoice {
        match self.table.get_mut(invocation.handler as usize) {
            Some((Some(_), Some(choose))) if len > LargeMessage::THRESHOLD => {
                let choice =
                    catch_unwind(AssertUnwindSafe(|| choose(&LargeMessage { source, invocation, len })));
                match choice.map_err(|panic| self.on_panic(panic)) {
                    Ok(Placement(Choice::Allocate)) => Ok(None),
                    Ok(Placement(Choice::Buffer(buffer))) => Ok(Some((buffer.span.clone(), buffer))),
                    Ok(Placement(Choice::Refuse)) | Err(()) => Err(Reason::Refused),
                }
            }
            Some((Some(_), _)) => Ok(None),
            _ if self.is_closing => Err(Reason::Closing),
            _ if invocation.handler == byte_stream::HANDLER && len <= LargeMessage::THRESHOLD => Ok(None),
            _ => Err(Reason::NoHandler),
        }
    }
}

impl Worker {
    /// Sets the handler for active messages with this id. Messages from one peer are handled in the order
    /// sent.
    ///
    /// Set handlers before the first call that waits or makes progress, as a message without a handler is
    /// dropped, which [`on_error`](Self::on_error) reports.
    ///
    /// If a handler panics, its call fails with `Rejected`, and the worker stays usable. The panic propagates from the
    /// call that ran the handler, unless the worker is shared or [contains panics](Self::contain_panics).
    pub fn on_message(&mut self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + Send + 'static) {
        self.owner_state.handlers.entry(id).0 = Some(Box::new(handler));
        self.expect_handlers();
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn on_stream_message(&mut self, handler: StreamsFn) {
        self.owner_state.handlers.streams = Some(handler);
        self.expect_handlers();
    }

    fn expect_handlers(&mut self) {
        if self.owner_state.handlers.gate.replace(self.key.gate().clone()).is_none() {
            self.enter().into_iter().for_each(|mut guard| guard.engine.expect_handlers());
        }
    }

    /// Makes a panic of a handler, or of a placement function, fail its own call and nothing else. The panic hook still
    /// reports it. A shared worker always does this.
    pub fn contain_panics(&mut self) {
        self.owner_state.handlers.contains_panics = true;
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
