//! Transfers from and into memory that cannot be borrowed as a slice.
#![allow(unsafe_code)]

use super::{Active, Claim, DeviceBuffer, MessageBuffer, Part, Request, Worker};
use crate::{
    error::Result,
    memory::Span,
    message::{Endpoint, Envelope, Filter, Status},
    protocol::{Destination, Engine, OpId},
    region::Remote,
    wire::access::Action,
};

/// A [`MessageBuffer`], a [`Part`] of regions or a [`DeviceBuffer`], as the local side of a transfer. The trait is sealed.
pub trait Memory: HasSpan + Send + 'static {}

/// The implementation of [`Memory`]. It cannot be named outside the crate.
pub trait HasSpan {
    /// # Safety
    /// The value must outlive the span's use.
    #[doc(hidden)]
    unsafe fn to_span(&self) -> Result<Span>;
}

macro_rules! memory {
    ($($name:ty),*) => {$(
        impl Memory for $name {}

        impl HasSpan for $name {
            #[inline]
            unsafe fn to_span(&self) -> Result<Span> {
                // SAFETY: the caller promises the same.
                unsafe { self.span() }
            }
        }
    )*};
}

memory!(MessageBuffer, Part, DeviceBuffer);

impl Worker {
    /// As [`send`](Self::send), from [`Memory`].
    pub fn send_from(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffer: &impl Memory,
    ) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let (envelope, source, mut guard) = (envelope.into(), unsafe { buffer.to_span() }?, self.enter()?);
        let op = guard.engine.start_tagged(to, &envelope, source);
        guard.finish_borrowed(op).map(drop)
    }

    /// As [`recv`](Self::recv), into [`Memory`].
    pub fn recv_into(&mut self, filter: impl Into<Filter>, buffer: &impl Memory) -> Result<Status> {
        // SAFETY: the operation ends before the borrow does.
        let (filter, sink, mut guard) = (filter.into(), unsafe { buffer.to_span() }?, self.enter()?);
        let op = guard.engine.start_receive(&filter, Destination::Span(sink));
        guard.finish_borrowed(op)
    }

    /// As [`start_send`](Self::start_send), from [`Memory`].
    pub fn start_send_from<M: Memory>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffer: M,
    ) -> Request<M> {
        let envelope = envelope.into();
        self.start_on(buffer, |engine, source| engine.start_tagged(to, &envelope, source))
    }

    /// As [`start_recv`](Self::start_recv), into [`Memory`].
    pub fn start_recv_into<M: Memory>(&mut self, filter: impl Into<Filter>, buffer: M) -> Request<M> {
        let filter = filter.into();
        self.start_on(buffer, |engine, sink| engine.start_receive(&filter, Destination::Span(sink)))
    }

    /// As [`start_recv_claimed`](Self::start_recv_claimed), into [`Memory`].
    pub fn start_recv_claimed_into<M: Memory>(&mut self, claim: Claim, buffer: M) -> Request<M> {
        Request::try_start(self.enter(), buffer, |guard, buffer| {
            // SAFETY: the request keeps the buffer.
            Ok(claim.receive(guard, Destination::Span(unsafe { buffer.to_span() }?)))
        })
    }

    /// As [`start_send_active`](Self::start_send_active), from [`Memory`]. The handler gets the payload in host memory.
    pub fn start_send_active_from<'a, M: Memory>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        buffer: M,
    ) -> Request<M> {
        let active = active.into();
        self.start_on(buffer, |engine, source| active.start_send(engine, to, source))
    }

    /// As [`start_put`](Self::start_put), from [`Memory`].
    pub fn start_put_from<M: Memory>(&mut self, remote: &Remote, buffer: M) -> Request<M> {
        self.start_on(buffer, |engine, source| engine.start_put(remote, Action::Copy, source, true))
    }

    /// As [`start_get`](Self::start_get), into [`Memory`].
    pub fn start_get_into<M: Memory>(&mut self, remote: &Remote, buffer: M) -> Request<M> {
        self.start_on(buffer, |engine, sink| engine.start_get(remote, Action::Copy, Span::EMPTY, sink, true))
    }

    #[inline(always)]
    fn start_on<M: Memory>(
        &mut self,
        buffer: M,
        start: impl FnOnce(&mut Engine, Span) -> OpId,
    ) -> Request<M> {
        Request::try_start(self.enter(), buffer, |guard, buffer| {
            // SAFETY: the request keeps the buffer.
            let span = unsafe { buffer.to_span() }?;
            Ok(start(&mut guard.engine, span))
        })
    }
}
