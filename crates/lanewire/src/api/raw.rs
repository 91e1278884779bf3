//! The raw interface, for other runtimes to build on: pointers, caller-chosen tokens and a completion queue.
//!
//! ```
//! use lanewire::raw::Started;
//! # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
//! # let peer = worker.connect(&worker.address())?;
//! let (from, mut to) = ([7u8; 16], [0u8; 16]);
//! let mut raw = worker.raw();
//! // SAFETY: both arrays outlive their operations.
//! let mut pending = unsafe { [raw.recv(1, to.as_mut_ptr(), 16, 100)?, raw.send(peer, 1, from.as_ptr(), 16, 200)?] }
//!     .iter()
//!     .filter(|started| matches!(started, Started::Pending(_)))
//!     .count();
//! while pending > 0 {
//!     if let Some(completion) = raw.poll()? {
//!         completion.result?;
//!         pending -= 1;
//!     }
//! }
//! assert_eq!(to, from);
//! # Ok::<(), lanewire::Error>(())
//! ```
#![allow(unsafe_code)]

mod multi_receive;
mod within;

pub use multi_receive::{MultiReceive, Packed};
pub use within::Within;

use super::{Active, Claim, Worker, guard::EngineGuard};
use crate::{
    error::Result,
    memory::{MemoryKind, NumberType, Operation, Source, Span},
    message::{Endpoint, Envelope, Filter, Status},
    os::cuda,
    protocol::{Destination, OpId},
    region::Remote,
    wire::access::Action,
};

/// A worker's raw calls. They mix freely with its other calls.
///
/// An operation has ended when its call returns an error or [`Started::Done`], when [`poll`](Self::poll) has
/// returned its token, or when its worker has closed.
#[derive(Debug)]
pub struct Raw<'w>(&'w mut Worker);

/// Whether an operation completed at once or is pending. No variant will be added, so a `match` needs no
/// wildcard.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub enum Started {
    /// It has ended already, and no completion follows.
    Done(Status),
    /// Exactly one completion follows.
    Pending(Ticket),
}

/// Names a pending operation of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    worker: u64,
    op: OpId,
}

/// An entry of the completion queue.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The token that it was started with.
    pub token: u64,
    /// Its result.
    pub result: Result<Status>,
}

impl Worker {
    /// The raw interface to this worker.
    #[inline]
    pub fn raw(&mut self) -> Raw<'_> {
        Raw(self)
    }
}

impl EngineGuard<'_> {
    #[inline(always)]
    fn started(&mut self, op: OpId, token: u64) -> Result<Started> {
        if !self.engine.core.ops[op.index()].complete_to_token(token) {
            return self.engine.collect(op).map(Started::Done);
        }
        Ok(Started::Pending(Ticket { worker: self.owner_state.id, op }))
    }
}

/// From now on, [`Raw::send_active`] and the calls that take lists of pieces ask the driver whether each pointer leads to a GPU.
/// The work on such memory must have ended when a call is made. The other calls still take host memory only.
///
/// It loads the driver, but does not start CUDA. It returns false if this host has no driver.
///
/// A peer on this host may map the source of a long send or put. That operation then ends only once the peer has unmapped it or died,
/// even if it has failed or timed out, and closing the worker waits for that too, unless the process is exiting.
pub fn detect_device_memory() -> bool {
    cuda::detect_pointers()
}

/// Whether a pointer may lead to a GPU, which is so once [`detect_device_memory`] has returned true.
#[inline(always)]
pub fn detects_device_memory() -> bool {
    cuda::is_detecting()
}

/// Whether a pointer leads to a GPU. It is false unless [`detect_device_memory`] has returned true.
#[inline(always)]
pub fn is_device_memory(pointer: *const u8) -> bool {
    cuda::is_detecting() && cuda::device_of_foreign(pointer.addr()).is_some()
}

/// # Safety
/// As for [`Raw::send`], for each piece.
#[inline]
unsafe fn source_of(pieces: impl ExactSizeIterator<Item = (*const u8, usize)> + Clone) -> Result<Span> {
    // SAFETY: the caller vouches for the bytes.
    let span = unsafe { Span::of_pieces(pieces.clone()) }?;
    if !cuda::is_detecting() {
        return Ok(span);
    }
    let kinds = pieces.filter(|&(_, len)| len != 0).map(|(start, _)| MemoryKind::of_pointer(start));
    // SAFETY: the driver has named the kind.
    MemoryKind::of_all(kinds, MemoryKind::Private).map(|kind| unsafe { span.of_kind(kind) })
}

/// # Safety
/// As for [`Raw::recv`], for each piece.
#[inline]
unsafe fn target_of(pieces: &[(*mut u8, usize)]) -> Result<Span> {
    // SAFETY: the caller vouches for the bytes.
    unsafe { source_of(pieces.iter().map(|&(start, len)| (start.cast_const(), len))) }
}

impl Raw<'_> {
    #[inline(always)]
    fn send_span(&mut self, to: Endpoint, envelope: &Envelope, source: Span, token: u64) -> Result<Started> {
        let mut guard = self.0.enter()?;
        if envelope.send_now(&mut guard.engine, to, Source::whole(&source)) {
            return Ok(Started::Done(Status::sent(to, envelope, source.len())));
        }
        let op = envelope.start_send(&mut guard.engine, to, source);
        guard.started(op, token)
    }

    #[inline(never)]
    fn recv_span(&mut self, filter: &Filter, target: Span, token: u64) -> Result<Started> {
        let mut guard = self.0.enter()?;
        let op = guard.engine.start_receive(filter, Destination::Span(target));
        guard.started(op, token)
    }

    /// Starts a tagged send. The envelope's [`Level`](crate::Level) says when it completes.
    ///
    /// # Safety
    /// The bytes must stay readable and unchanged, from any thread, until the operation has ended.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        data: *const u8,
        len: usize,
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        self.send_span(to, &envelope.into(), unsafe { Span::new(data, len) }, token)
    }

    /// Sends a message only if it can be written to its lane at once, and returns whether it was. On false,
    /// nothing has happened: use another send call, which queues the message or reports the error.
    #[inline(always)]
    #[must_use = "false means that nothing was sent"]
    pub fn send_now(&mut self, to: Endpoint, envelope: impl Into<Envelope>, data: &[u8]) -> bool {
        let Ok(mut guard) = self.0.enter() else { return false };
        envelope.into().send_now(&mut guard.engine, to, Source::of(data))
    }

    /// Starts to send `(start, length)` pieces as one message. The list itself may be reused on return.
    ///
    /// # Safety
    /// As for [`send`](Self::send), for each piece.
    pub unsafe fn send_pieces(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        pieces: &[(*const u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        self.send_span(to, &envelope.into(), unsafe { source_of(pieces.iter().copied())? }, token)
    }

    /// Starts to send a one-way active message.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub unsafe fn send_active<'a>(
        &mut self,
        to: Endpoint,
        active: impl Into<Active<'a>>,
        data: *const u8,
        len: usize,
        token: u64,
    ) -> Result<Started> {
        let (active, mut guard) = (active.into(), self.0.enter()?);
        // SAFETY: the caller vouches for the bytes.
        let op = active.start_send(&mut guard.engine, to, unsafe { source_of([(data, len)].into_iter()) }?);
        guard.started(op, token)
    }

    /// As [`send_now`](Self::send_now), for a one-way active message.
    #[inline(always)]
    #[must_use = "false means that nothing was sent"]
    pub fn send_active_now<'a>(&mut self, to: Endpoint, active: impl Into<Active<'a>>, data: &[u8]) -> bool {
        let Ok(mut guard) = self.0.enter() else { return false };
        active.into().send_now(&mut guard.engine, to, data)
    }

    /// Starts a tagged receive.
    ///
    /// # Safety
    /// The bytes must stay writable from any thread, and otherwise unused, until the operation has ended.
    /// Only other receives of this worker may share them, which leaves their contents unspecified.
    #[inline(always)]
    pub unsafe fn recv(
        &mut self,
        filter: impl Into<Filter>,
        buffer: *mut u8,
        len: usize,
        token: u64,
    ) -> Result<Started> {
        let filter = filter.into();
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match self.post_now(filter, buffer, len, token) {
                Some(ticket) => Ok(Started::Pending(ticket)),
                None => self.recv_span(&{ filter }, Span::new(buffer, len), token),
            }
        }
    }

    /// As [`recv`](Self::recv), but only if posting the receive is all that there is to do. It then calls no function, and
    /// cannot panic. On `None`, nothing has happened.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    #[inline(always)]
    #[must_use = "`None` means that nothing was posted"]
    pub unsafe fn post_now(
        &mut self,
        filter: impl Into<Filter>,
        buffer: *mut u8,
        len: usize,
        token: u64,
    ) -> Option<Ticket> {
        // SAFETY: the caller vouches for the bytes.
        let (op, _) =
            unsafe { self.0.post_now(&filter.into(), buffer, len, |op| _ = op.complete_to_token(token)) }?;
        Some(Ticket { worker: self.0.owner_state.id, op })
    }

    /// Receives a very short message straight from shared memory, if it is the next there and no other receive is posted.
    /// That costs much less than posting. With `may_spin`, it waits up to 2 µs for one. On `None`, nothing was received:
    /// use another receive call.
    #[inline(always)]
    #[must_use = "`None` means that nothing was received"]
    pub fn recv_now(
        &mut self,
        filter: impl Into<Filter>,
        buffer: &mut [u8],
        may_spin: bool,
    ) -> Option<Status> {
        let (filter, mut guard) = (filter.into(), self.0.enter().ok()?);
        let EngineGuard { engine, owner_state } = &mut guard;
        owner_state.wait_policy.spin_in_poll(
            may_spin,
            #[inline(always)]
            |spins| engine.receive_now::<true>(&filter.pattern, buffer, spins),
        )
    }

    /// Starts to receive one message into `(start, length)` pieces. The list itself may be reused on return.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv), for each piece.
    pub unsafe fn recv_pieces(
        &mut self,
        filter: impl Into<Filter>,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        self.recv_span(&filter.into(), unsafe { target_of(pieces)? }, token)
    }

    /// Starts to receive a message that was claimed, into `(start, length)` pieces.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv), for each piece.
    pub unsafe fn recv_claimed_pieces(
        &mut self,
        claim: Claim,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        let (target, mut guard) = (unsafe { target_of(pieces)? }, self.0.enter()?);
        let op = claim.receive(&mut guard, Destination::Span(target));
        guard.started(op, token)
    }

    /// Starts to receive a message that was claimed.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    pub unsafe fn recv_claimed(
        &mut self,
        claim: Claim,
        buffer: *mut u8,
        len: usize,
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.recv_claimed_pieces(claim, &[(buffer, len)], token) }
    }

    /// As [`Worker::cancel`]. A completion follows whether or not the cancellation succeeds. The ticket of an
    /// operation that has ended is ignored.
    pub fn cancel(&mut self, ticket: Ticket) {
        if let Some(mut guard) = self.0.enter().ok().filter(|guard| guard.owner_state.id == ticket.worker) {
            guard.engine.cancel(ticket.op);
        }
    }

    /// Cancels all raw receives on a channel that have not matched a message.
    pub fn cancel_receives(&mut self, channel: u16) {
        let Ok(mut guard) = self.0.enter() else { return };
        for index in guard.engine.core.ops.indexes() {
            let ops = &guard.engine.core.ops;
            let (op, id) = (&ops[index], ops.id(index));
            if ops.is_posted(id) && op.is_raw() && op.pattern.channel == u32::from(channel) {
                guard.engine.cancel(id);
            }
        }
    }

    /// As [`Worker::abandon`]: ends a pending operation at once, and no completion follows. Returns false, and does
    /// nothing, if the operation has ended. It also returns false if a peer has the operation's device memory mapped: that
    /// operation is given up, and its completion follows once the memory is unmapped.
    pub fn abandon(&mut self, ticket: Ticket) -> bool {
        let Ok(mut guard) = self.0.enter() else { return false };
        let is_pending = guard.owner_state.id == ticket.worker && guard.engine.core.ops.is_pending(ticket.op);
        is_pending && guard.engine.abandon_unless_mapped(ticket.op)
    }

    /// Takes the oldest completion. If there is none, it first makes progress once.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let mut guard = self.0.enter()?;
        if !guard.engine.core.ops.has_finished() {
            guard.progress();
        } else {
            guard.take_due_turn();
        }
        Ok(guard.engine.core.ops.take_finished().map(|(token, result)| Completion { token, result }))
    }

    /// Makes progress once, and passes every completion to `each`, oldest first. Returns true if there has
    /// been any activity since the last call of this or of [`Worker::progress`].
    ///
    /// The first call after a receive was posted may wait up to 2 µs for a message. It seldom does while none come so soon.
    #[inline(always)]
    pub fn drain(&mut self, mut each: impl FnMut(Completion)) -> Result<bool> {
        let mut guard = self.0.enter()?;
        guard.engine.set_armed(false);
        guard.progress_for_poll();
        while let Some((token, result)) = guard.engine.core.ops.take_finished() {
            each(Completion { token, result });
        }
        Ok(guard.take_activity())
    }

    /// Backs off in a polling loop that cannot sleep. Call it after each idle poll, with the number of idle
    /// polls in a row. It yields the core when other threads want it, and otherwise costs almost nothing.
    #[inline(always)]
    pub fn relax(&mut self, idle_polls: u32) {
        // It does not pause, as the loop may compute between its polls.
        if self.0.owner_state.wait_policy.is_yield_due(idle_polls) {
            self.yield_core();
        }
    }

    #[cold]
    fn yield_core(&mut self) {
        if let Ok(mut guard) = self.0.enter() {
            guard.yield_core();
        }
    }
}

impl Raw<'_> {
    fn put_span(&mut self, remote: &Remote, action: Action, source: Span, token: u64) -> Result<Started> {
        let mut guard = self.0.enter()?;
        let op = guard.engine.start_put(remote, action, source, true);
        guard.started(op, token)
    }

    fn get_span(
        &mut self,
        remote: &Remote,
        action: Action,
        spans: (Span, Span),
        token: u64,
    ) -> Result<Started> {
        let ((operands, sink), mut guard) = (spans, self.0.enter()?);
        let op = guard.engine.start_get(remote, action, operands, sink, true);
        guard.started(op, token)
    }
}

/// Buffers are lists of `(start, length)` pieces. The lists themselves may be reused on return.
impl Raw<'_> {
    /// Starts a put.
    ///
    /// # Safety
    /// As for [`send`](Self::send), for each piece.
    pub unsafe fn put(
        &mut self,
        remote: &Remote,
        pieces: &[(*const u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the pieces.
        self.put_span(remote, Action::Copy, unsafe { source_of(pieces.iter().copied()) }?, token)
    }

    /// Starts a get.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv), for each piece.
    pub unsafe fn get(
        &mut self,
        remote: &Remote,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the pieces.
        self.get_span(remote, Action::Copy, (Span::EMPTY, unsafe { target_of(pieces) }?), token)
    }

    /// Starts an accumulate.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    pub unsafe fn accumulate(
        &mut self,
        remote: &Remote,
        (operation, number): (Operation, NumberType),
        operands: &[(*const u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the pieces.
        self.put_span(
            remote,
            Action::Combine(operation, number),
            unsafe { source_of(operands.iter().copied()) }?,
            token,
        )
    }

    /// Starts a fetching atomic on up to 8 KiB of numbers. `Keep` also needs operands, for which the result
    /// buffer will do.
    ///
    /// # Safety
    /// As for [`put`](Self::put) for the operands, and [`get`](Self::get) for the results. They may overlap.
    pub unsafe fn fetch(
        &mut self,
        remote: &Remote,
        (operation, number): (Operation, NumberType),
        operands: &[(*const u8, usize)],
        results: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the pieces.
        let spans = unsafe { (source_of(operands.iter().copied())?, target_of(results)?) };
        self.get_span(remote, Action::Combine(operation, number), spans, token)
    }

    /// Starts a compare-and-swap on up to 8 KiB of numbers. The operands are all the expected values, and
    /// then all the new ones.
    ///
    /// # Safety
    /// As for [`fetch`](Self::fetch).
    pub unsafe fn compare_swap(
        &mut self,
        remote: &Remote,
        number: NumberType,
        operands: &[(*const u8, usize)],
        results: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the pieces.
        let spans = unsafe { (source_of(operands.iter().copied())?, target_of(results)?) };
        self.get_span(remote, Action::CompareSwap(number), spans, token)
    }

    /// Starts a [flush](crate::Worker::flush).
    pub fn flush(&mut self, peer: Endpoint, token: u64) -> Result<Started> {
        let mut guard = self.0.enter()?;
        let op = guard.engine.start_flush(peer, None);
        guard.started(op, token)
    }
}
