//! Non-contiguous transfers, whose local bytes are selected by a [`Layout`].
#![allow(unsafe_code)]

use super::{
    Request, Worker,
    nonblocking::{source_of, target_of},
};
use crate::{
    error::Result,
    memory::{Element, Layout, Span},
    message::{Endpoint, Envelope, Filter, Status},
    protocol::Destination,
    region::Remote,
    wire::access::Action,
};

impl Worker {
    /// As [`send`](Self::send), for the bytes of `data` that a layout picks. The receiver's layout may
    /// differ.
    ///
    /// ```
    /// # use lanewire::Layout;
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// let matrix = [[1u32, 2], [3, 4], [5, 6]];
    /// worker.send_laid_out(peer, 7, &matrix, &Layout::strided(4, 4, &[(3, 8)])?)?;
    ///
    /// let mut column = [0u32; 3];
    /// worker.recv(7, &mut column)?;
    /// assert_eq!(column, [2, 4, 6]);
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn send_laid_out<T: Element>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: &[T],
        layout: &Layout,
    ) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let (envelope, source) = (envelope.into(), unsafe { source_of(&data) }.select(layout)?);
        let mut guard = self.enter()?;
        let op = guard.engine.start_tagged(to, &envelope, source);
        guard.finish_borrowed(op).map(drop)
    }

    /// As [`recv`](Self::recv), into the bytes of `buffer` that a layout picks.
    pub fn recv_laid_out<T: Element>(
        &mut self,
        filter: impl Into<Filter>,
        mut buffer: &mut [T],
        layout: &Layout,
    ) -> Result<Status> {
        // SAFETY: the operation ends before the borrow does.
        let (filter, sink) = (filter.into(), unsafe { target_of(&mut buffer) }.select(layout)?);
        let mut guard = self.enter()?;
        let op = guard.engine.start_receive(&filter, Destination::Span(sink));
        guard.finish_borrowed(op)
    }

    /// As [`start_send`](Self::start_send), for the bytes that a layout picks.
    pub fn start_send_laid_out<T: Element, B>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffer: B,
        layout: &Layout,
    ) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let envelope = envelope.into();
        Request::try_start(self.enter(), buffer, |guard, buffer| {
            // SAFETY: the request keeps the buffer in place.
            Ok(guard.engine.start_tagged(to, &envelope, unsafe { source_of(buffer) }.select(layout)?))
        })
    }

    /// As [`start_recv`](Self::start_recv), into the bytes that a layout picks.
    pub fn start_recv_laid_out<T: Element, B>(
        &mut self,
        filter: impl Into<Filter>,
        buffer: B,
        layout: &Layout,
    ) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let filter = filter.into();
        Request::try_start(self.enter(), buffer, |guard, buffer| {
            // SAFETY: the request keeps the buffer in place.
            let sink = Destination::Span(unsafe { target_of(buffer) }.select(layout)?);
            Ok(guard.engine.start_receive(&filter, sink))
        })
    }
}

/// For memory that cannot be borrowed as a slice, because other code uses the gaps in the layout. Two
/// interleaved views of one array are an example.
impl Worker {
    /// As [`start_send_laid_out`](Self::start_send_laid_out), with the layout's offsets relative to `base`.
    /// The request does nothing with `owner` but keep it alive.
    ///
    /// # Safety
    /// The layout's bytes must be initialised and stay allocated for as long as `owner` lives, wherever that
    /// is moved. Nothing may write them until the request has given `owner` back or dropped it.
    pub unsafe fn start_send_from_raw<B: Send + 'static>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        base: *const u8,
        layout: &Layout,
        owner: B,
    ) -> Request<B> {
        // SAFETY: the request keeps the owner, and the caller vouches for the rest.
        let (envelope, source) = (envelope.into(), unsafe { Span::laid_out(base, layout) });
        Request::start(self.enter(), owner, None, |guard, _| guard.engine.start_tagged(to, &envelope, source))
    }

    /// As [`start_recv_laid_out`](Self::start_recv_laid_out), with the layout's offsets relative to `base`.
    /// The request does nothing with `owner` but keep it alive.
    ///
    /// # Safety
    /// The layout's bytes must be writable and stay allocated for as long as `owner` lives, wherever that is
    /// moved. Nothing may use them until the request has given `owner` back or dropped it.
    pub unsafe fn start_recv_into_raw<B: Send + 'static>(
        &mut self,
        filter: impl Into<Filter>,
        base: *mut u8,
        layout: &Layout,
        owner: B,
    ) -> Request<B> {
        // SAFETY: the request keeps the owner, and the caller vouches for the rest.
        let (filter, sink) = (filter.into(), Destination::Span(unsafe { Span::laid_out(base, layout) }));
        Request::start(self.enter(), owner, None, |guard, _| guard.engine.start_receive(&filter, sink))
    }

    /// As [`start_put`](Self::start_put), from a layout whose offsets are relative to `base`. `remote` must
    /// have no local layout.
    ///
    /// # Safety
    /// As for [`start_send_from_raw`](Self::start_send_from_raw).
    pub unsafe fn start_put_from_raw<B: Send + 'static>(
        &mut self,
        remote: &Remote,
        base: *const u8,
        layout: &Layout,
        owner: B,
    ) -> Request<B> {
        // SAFETY: the request keeps the owner, and the caller vouches for the rest.
        let source = unsafe { Span::laid_out(base, layout) };
        Request::start(self.enter(), owner, None, |guard, _| {
            guard.engine.start_put(remote, Action::Copy, source, true)
        })
    }

    /// As [`start_get`](Self::start_get), into a layout whose offsets are relative to `base`. `remote` must
    /// have no local layout.
    ///
    /// # Safety
    /// As for [`start_recv_into_raw`](Self::start_recv_into_raw).
    pub unsafe fn start_get_into_raw<B: Send + 'static>(
        &mut self,
        remote: &Remote,
        base: *mut u8,
        layout: &Layout,
        owner: B,
    ) -> Request<B> {
        // SAFETY: the request keeps the owner, and the caller vouches for the rest.
        let sink = unsafe { Span::laid_out(base, layout) };
        Request::start(self.enter(), owner, None, |guard, _| {
            guard.engine.start_get(remote, Action::Copy, Span::EMPTY, sink, true)
        })
    }
}
