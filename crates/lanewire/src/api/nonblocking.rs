//! Non-blocking sends and receives of tagged messages, whose requests own their buffers.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::{Claim, Request, Worker, request::RequestBox};
use crate::{
    error::Result,
    memory::{Element, Payload, Source, Span, bytes_of, bytes_of_mut},
    message::{Endpoint, Envelope, Filter, Status},
    protocol::{Condition, Destination, Engine, Op, OpId, OpRef},
};

/// # Safety
/// The buffer must stay where it is, untouched, while the span is in use.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn source_of<T: Element>(buffer: &impl AsRef<[T]>) -> Span {
    let bytes = bytes_of(buffer.as_ref());
    // SAFETY: the slice stays valid for as long as the buffer could stay borrowed.
    unsafe { Span::new(bytes.as_ptr(), bytes.len()) }
}

/// # Safety
/// As for [`source_of`].
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) unsafe fn target_of<T: Element>(buffer: &mut impl AsMut<[T]>) -> Span {
    let bytes = bytes_of_mut(buffer.as_mut());
    // SAFETY: as above.
    unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }
}

fn finish_payload(payload: &mut Payload, engine: &mut Engine, op: OpId) {
    *payload = engine.core.ops.take_output(op).1.into_payload();
}

impl Worker {
    /// Starts to send any owner of a slice, such as a `Vec<f64>`, an `Arc<[u8]>` or a `bytes::Bytes`.
    ///
    /// ```
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// let receive = worker.start_recv(7, vec![0.0f64; 1 << 20]);
    /// let send = worker.start_send(peer, 7, vec![1.0f64; 1 << 20]);
    ///
    /// let (_, received) = worker.wait(receive)?;
    /// let (_, sent) = worker.wait(send)?;
    /// assert_eq!(received, sent);
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start_send<T: Element, B>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffer: B,
    ) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let (envelope, bytes) = (envelope.into(), bytes_of(buffer.as_ref()));
        if let Ok(mut guard) = self.enter()
            && envelope.send_now(&mut guard.engine, to, Source::of(bytes))
        {
            return Request::done(Status::sent(to, &envelope, bytes.len()), buffer, guard.owner_state);
        }
        // A call that is not inlined gets a copy, so that the envelope can stay in registers.
        let request_box = Request::starting(buffer, &mut self.owner_state.box_pool);
        self.start_send_slowly(to, &{ envelope }, request_box)
    }

    #[inline(never)]
    fn start_send_slowly<T: Element, B>(
        &mut self,
        to: Endpoint,
        envelope: &Envelope,
        mut request_box: ManuallyDrop<RequestBox<B>>,
    ) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let mut guard = match self.enter() {
            Ok(guard) => guard,
            Err(error) => return Request::failed(error, ManuallyDrop::into_inner(request_box).into_inner()),
        };
        // SAFETY: the request keeps the buffer in place.
        let op = envelope.start_send(&mut guard.engine, to, unsafe { source_of(request_box.get()) });
        Request::pending(guard.owner_state.id, (op, guard.engine.core.ops.locate(op)), request_box, None)
    }

    /// Starts to send several buffers as one message.
    pub fn start_send_list<T: Element, B>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        buffers: Vec<B>,
    ) -> Request<Vec<B>>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let envelope = envelope.into();
        Request::try_start(self.enter(), buffers, |guard, buffers| {
            let pieces = buffers
                .iter()
                .map(|buffer| bytes_of(buffer.as_ref()))
                .map(|bytes| (bytes.as_ptr(), bytes.len()));
            // SAFETY: the request keeps the buffers in place.
            Ok(envelope.start_send(&mut guard.engine, to, unsafe { Span::of_pieces(pieces) }?))
        })
    }

    /// Starts to receive into the start of any owner of a mutable slice.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start_recv<T: Element, B>(&mut self, filter: impl Into<Filter>, buffer: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let filter = filter.into();
        let mut request_box = Request::starting(buffer, &mut self.owner_state.box_pool);
        let bytes = bytes_of_mut(request_box.get().as_mut());
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the request keeps the buffer in place.
        let started = unsafe {
            match self.post_now(&filter, start, len, |_| {}) {
                Some(op) => Ok(op),
                None => self.start_recv_slowly(&{ filter }, start, len),
            }
        };
        match started {
            Ok(op) => Request::pending(self.owner_state.id, op, request_box, None),
            Err(error) => Request::failed(error, ManuallyDrop::into_inner(request_box).into_inner()),
        }
    }

    /// Posts a receive if nothing at all stands in the way, and then lets `prepare` change it.
    ///
    /// # Safety
    /// As for [`Span::new`], until the operation is done.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn post_now(
        &mut self,
        filter: &Filter,
        start: *mut u8,
        len: usize,
        prepare: impl FnOnce(&mut Op),
    ) -> Option<(OpId, OpRef)> {
        let mut engine = self.key.try_enter()?;
        // SAFETY: the caller vouches for the bytes.
        let record = engine.post_now(filter, || unsafe { Span::new(start, len) })?;
        let op = &mut engine.core.ops[record];
        prepare(op);
        Some((op.id(), record))
    }

    /// # Safety
    /// As for [`post_now`](Self::post_now).
    #[inline(never)]
    unsafe fn start_recv_slowly(
        &mut self,
        filter: &Filter,
        start: *mut u8,
        len: usize,
    ) -> Result<(OpId, OpRef)> {
        let mut guard = self.enter()?;
        // SAFETY: the caller vouches for the bytes.
        let op = guard.engine.start_receive(filter, Destination::Span(unsafe { Span::new(start, len) }));
        Ok((op, guard.engine.core.ops.locate(op)))
    }

    /// Starts to receive into a vector's spare capacity, which need not be initialised. On success, the
    /// vector grows by the number of whole elements received.
    pub fn start_recv_append<T: Element>(
        &mut self,
        filter: impl Into<Filter>,
        buffer: Vec<T>,
    ) -> Request<Vec<T>> {
        fn grow<T>(buffer: &mut Vec<T>, engine: &mut Engine, op: OpId) {
            let count = engine.core.ops.received_len(op).checked_div(size_of::<T>()).unwrap_or(0);
            // SAFETY: a receive that succeeded has written that many bytes at the start of the spare
            // capacity.
            unsafe { buffer.set_len(buffer.len() + count) };
        }
        let filter = filter.into();
        Request::start(self.enter(), buffer, Some(grow), |guard, buffer| {
            let spare = buffer.spare_capacity_mut();
            // SAFETY: the request keeps the buffer in place, and a target need not be initialised.
            let sink = Destination::Span(unsafe { Span::new(spare.as_mut_ptr().cast(), size_of_val(spare)) });
            guard.engine.start_receive(&filter, sink)
        })
    }

    /// Starts to receive a message of any length, into a buffer that the library allocates.
    pub fn start_recv_payload(&mut self, filter: impl Into<Filter>) -> Request<Payload> {
        let filter = filter.into();
        Request::start(self.enter(), Payload::default(), Some(finish_payload), |guard, _| {
            guard.engine.start_receive(&filter, Destination::Allocate)
        })
    }

    /// Starts a [probe](Self::probe). The request's status describes the message, which stays unreceived.
    ///
    /// Posted receives come first, whenever they were started: a probe sees only the messages that they leave.
    pub fn start_probe(&mut self, filter: impl Into<Filter>) -> Request<()> {
        let filter = filter.into();
        Request::start_condition(self, filter.timeout, |_| Ok(Condition::Message(filter.pattern)))
    }

    /// Starts a [matched probe](Self::claim). If it succeeds, the request's buffer holds the claim. Pending
    /// claims take messages in the order in which they were started.
    ///
    /// If the request is dropped or abandoned, a message that it had claimed returns to its place in the queue.
    pub fn start_claim(&mut self, filter: impl Into<Filter>) -> Request<Option<Claim>> {
        fn take_claim(claim: &mut Option<Claim>, engine: &mut Engine, op: OpId) {
            let worker = engine.core.reactor.address().worker;
            *claim = engine.keep_outcome(op).map(|(op, status)| Claim::new(worker, op, status));
        }
        let filter = filter.into();
        Request::start(self.enter(), None, Some(take_claim), |guard, _| {
            guard.engine.start_condition(Condition::Claim(filter.pattern), filter.timeout)
        })
    }

    /// Starts to receive a message that was claimed.
    pub fn start_recv_claimed<T: Element, B>(&mut self, claim: Claim, buffer: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        Request::start(self.enter(), buffer, None, |guard, buffer| {
            // SAFETY: the request keeps the buffer in place.
            claim.receive(guard, Destination::Span(unsafe { target_of(buffer) }))
        })
    }
}
