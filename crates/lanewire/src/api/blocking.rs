//! Blocking sends, receives and probes of tagged messages, on borrowed slices.
#![allow(unsafe_code)]

use std::time::Duration;

use super::{Claim, Worker, guard::EngineGuard};
use crate::{
    error::{Error, Result},
    memory::{Element, Payload, Source, Span, bytes_of, bytes_of_mut},
    message::{Endpoint, Envelope, Filter, Flow, Level, Pattern, Status},
    os,
    protocol::{Destination, Engine, OpId},
};

impl EngineGuard<'_> {
    #[inline(never)]
    fn send_slowly(&mut self, to: Endpoint, envelope: &Envelope, bytes: &[u8]) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let op = envelope.start_send(&mut self.engine, to, unsafe { Span::new(bytes.as_ptr(), bytes.len()) });
        self.finish_borrowed(op).map(drop)
    }

    #[inline(never)]
    fn recv_slowly(&mut self, filter: &Filter, bytes: &mut [u8]) -> Result<()> {
        self.take_due_turn();
        if let Some(status) = self.engine.receive_now::<false>(&filter.pattern, bytes, 0) {
            self.owner_state.status = status;
            return Ok(());
        }
        // SAFETY: the operation ends before the borrow does.
        let sink = Destination::Span(unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) });
        let op = self.engine.start_receive(filter, sink);
        self.finish_borrowed(op).map(|status| self.owner_state.status = status)
    }

    fn finish_payload(&mut self, op: OpId) -> Result<(Status, Payload)> {
        self.wait_borrowed(op);
        let (_, bytes) = self.engine.core.ops.take_output(op);
        Ok((self.engine.collect(op)?, bytes.into_payload()))
    }

    fn wait_for_message<T>(
        &mut self,
        filter: &Filter,
        probe: impl Fn(&mut Engine, &Pattern) -> Result<Option<T>>,
    ) -> Result<T> {
        let found = self.wait_until(filter.timeout, |engine, _| probe(engine, &filter.pattern).transpose());
        found.unwrap_or_else(|| {
            let what =
                format!("no matching message came within {:?}", filter.timeout.unwrap_or(Duration::MAX));
            Err(self.engine.core.timed_out(filter.pattern.source, &what))
        })
    }

    /// Probes without blocking. A turn reads only one unexpected message, so this takes turns for as long as
    /// they make progress, within a limit.
    fn poll_for_message<T>(
        &mut self,
        filter: &Filter,
        probe: impl Fn(&mut Engine, &Pattern) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        /// A limit on turns is not enough: when handlers are busy, each turn takes a whole time slice.
        const MAX_PROBE_TIME: Duration = Duration::from_millis(5);
        self.take_due_turn();
        let mut start = None;
        for turns in 0..1024 {
            match probe(&mut self.engine, &filter.pattern)? {
                None if turns != 0 && os::now() > *start.get_or_insert_with(os::now) + MAX_PROBE_TIME => {
                    break;
                }
                None if self.progress() => {}
                found => return Ok(found),
            }
        }
        Ok(None)
    }
}

impl Worker {
    /// Sends a tagged message, and returns when `data` may be changed again.
    ///
    /// A message up to the eager limit does not wait for a matching receive, as long as the send queue has
    /// room for a copy (`LANEWIRE_SEND_QUEUE`). A longer message does wait. The first send to a peer waits
    /// until the connection is made, and fails if the peer is unreachable.
    ///
    /// ```
    /// # use lanewire::{Envelope, Filter};
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// worker.send(peer, Envelope::tag(7).data(99), &[1u32, 2, 3])?;
    ///
    /// let mut numbers = [0u32; 8];
    /// let status = worker.recv(Filter::any().source(peer), &mut numbers)?;
    /// assert_eq!((status.tag(), status.data(), status.len()), (7, Some(99), 12));
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send<T: Element>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: &[T],
    ) -> Result<()> {
        let (envelope, bytes) = (envelope.into(), bytes_of(data));
        let mut guard = self.enter()?;
        if envelope.send_now(&mut guard.engine, to, Source::of(bytes)) {
            return Ok(());
        }
        // Passing a copy lets the fast path above keep the envelope in registers.
        guard.send_slowly(to, &{ envelope }, bytes)
    }

    /// Sends a message of any length without blocking. If it cannot be sent at once, it is copied and queued.
    /// The envelope's level must be `Local`.
    #[inline]
    pub fn try_send<T: Element>(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: &[T],
    ) -> Result<Flow> {
        envelope.into().try_send(&mut self.enter()?.engine, to, bytes_of(data))
    }

    /// Waits for a message, and puts it at the start of `buffer`.
    ///
    /// # Errors
    /// `Truncated`, with the message's full length, if it is longer than the buffer. The buffer is filled and
    /// the message is consumed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn recv<T: Element>(&mut self, filter: impl Into<Filter>, buffer: &mut [T]) -> Result<Status> {
        let (filter, bytes) = (filter.into(), bytes_of_mut(buffer));
        let mut guard = self.enter()?;
        let spins = guard.spins();
        match guard.engine.receive_now::<true>(&filter.pattern, bytes, spins) {
            Some(status) => Ok(status),
            None => guard.recv_slowly(&{ filter }, bytes).map(|()| guard.owner_state.status),
        }
    }

    /// Waits for a message of any length, and returns it in a buffer that the library allocates.
    pub fn recv_payload(&mut self, filter: impl Into<Filter>) -> Result<(Status, Payload)> {
        let (filter, mut guard) = (filter.into(), self.enter()?);
        let op = guard.engine.start_receive(&filter, Destination::Allocate);
        guard.finish_payload(op)
    }

    /// Waits until a matching message has arrived, and returns its status without receiving it.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Status> {
        let filter = filter.into();
        self.enter()?.wait_for_message(&filter, Engine::probe)
    }

    /// As [`probe`](Self::probe), but returns `None` instead of waiting.
    pub fn try_probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Status>> {
        let filter = filter.into();
        self.enter()?.poll_for_message(&filter, Engine::probe)
    }

    /// A matched probe: waits for a message and removes it from matching, so that no other receive can take
    /// it.
    ///
    /// ```
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let peer = worker.connect(&worker.address())?;
    /// # worker.send(peer, 7, &[1.0f64; 100])?;
    /// let claim = worker.claim(7)?;
    /// let mut values = vec![0.0f64; claim.status().len() / 8];
    /// worker.recv_claimed(claim, &mut values)?;
    /// # assert_eq!(values, [1.0; 100]);
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Claim> {
        let (filter, id) = (filter.into(), self.owner_state.id);
        self.enter()?.wait_for_message(&filter, Engine::claim).map(|(op, status)| Claim::new(id, op, status))
    }

    /// As [`claim`](Self::claim), but returns `None` instead of waiting.
    pub fn try_claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claim>> {
        let (filter, id) = (filter.into(), self.owner_state.id);
        Ok(self
            .enter()?
            .poll_for_message(&filter, Engine::claim)?
            .map(|(op, status)| Claim::new(id, op, status)))
    }

    /// Receives a message that was claimed.
    pub fn recv_claimed<T: Element>(&mut self, claim: Claim, buffer: &mut [T]) -> Result<Status> {
        let (bytes, mut guard) = (bytes_of_mut(buffer), self.enter()?);
        // SAFETY: the operation ends before the borrow does.
        let op = claim
            .receive(&mut guard, Destination::Span(unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }));
        guard.finish_borrowed(op)
    }

    /// Receives a message that was claimed, in a buffer that the library allocates.
    pub fn recv_claimed_payload(&mut self, claim: Claim) -> Result<(Status, Payload)> {
        let mut guard = self.enter()?;
        let op = claim.receive(&mut guard, Destination::Allocate);
        guard.finish_payload(op)
    }
}

impl Envelope {
    #[inline]
    pub(super) fn try_send(&self, engine: &mut Engine, to: Endpoint, bytes: &[u8]) -> Result<Flow> {
        if self.send_now(engine, to, Source::of(bytes)) {
            return Ok(Flow::Accepted);
        }
        require_local(self.level)?;
        engine.send_or_copy(to, self.header(), Source::of(bytes))
    }
}

pub(super) fn require_local(level: Level) -> Result<()> {
    let text = "a send that never waits cannot confirm delivery; use a request for that level";
    if level == Level::Local { Ok(()) } else { Err(Error::invalid(text)) }
}
