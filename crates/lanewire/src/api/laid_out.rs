//! Tagged messages whose bytes lie where a layout says.
#![allow(unsafe_code)]

use super::{
    Request, Worker,
    nonblocking::{source_of, target_of},
};
use crate::{
    error::Result,
    memory::{Element, Layout},
    message::{Endpoint, Envelope, Filter, Status},
    protocol::Sink,
};

impl Worker {
    /// As [`send`](Self::send), for the bytes of `data` that a layout picks. The receiver's layout may differ.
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
        let mut turn = self.enter()?;
        let op = turn.engine.start_tagged(to, &envelope, source);
        turn.finish_borrowed(op).map(drop)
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
        let mut turn = self.enter()?;
        let op = turn.engine.start_receive(&filter.pattern, Sink::Span(sink), filter.timeout);
        turn.finish_borrowed(op)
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
        Request::try_start(self.enter(), buffer, |turn, buffer| {
            // SAFETY: the request keeps the buffer in place.
            Ok(turn.engine.start_tagged(to, &envelope, unsafe { source_of(buffer) }.select(layout)?))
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
        Request::try_start(self.enter(), buffer, |turn, buffer| {
            // SAFETY: the request keeps the buffer in place.
            let sink = Sink::Span(unsafe { target_of(buffer) }.select(layout)?);
            Ok(turn.engine.start_receive(&filter.pattern, sink, filter.timeout))
        })
    }
}
