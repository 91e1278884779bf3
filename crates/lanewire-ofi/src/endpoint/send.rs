//! Sending messages, and what all outbound operations share.

use std::{ffi::c_void, slice};

use lanewire::{
    Endpoint, Envelope, Flow, Level,
    raw::{detects_device_memory, is_device_memory},
};

use super::{State, TAGGED, UNTAGGED, report::Operation};
use crate::{
    abi::*,
    boundary::{Outcome, print_error, require},
    info::{INJECT_SIZE, MAX_PIECES},
};

/// Flags that need a capability which the provider lacks. Other flags that do not apply to a call are
/// ignored.
const REFUSED: u64 = FI_FENCE | FI_TRIGGER | FI_COMMIT_COMPLETE | FI_MULTICAST;

/// The most injected operations that may be in flight, each with a copy of its payload.
const MAX_COPIES: usize = 1024;

/// The destination, tag and remote CQ data of a send.
#[derive(Clone, Copy)]
pub struct Message {
    pub to: u64,
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

pub fn check_flags(flags: u64) -> Outcome {
    require(flags & REFUSED == 0, FI_EBADFLAGS)
}

/// The remote CQ data of a call that takes flags.
pub fn data_if_flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

impl iovec {
    #[inline(always)]
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { iov_base: start.cast_mut(), iov_len: len }
    }
}

/// An iovec list in the form that the library takes. It has room for two of the program's lists, which a
/// compare-and-swap joins.
pub struct Pieces<P>([(P, usize); 2 * MAX_PIECES], usize);

impl<P: Copy + Default> Pieces<P> {
    #[inline]
    pub fn new(list: &[iovec], start: impl Fn(*mut u8) -> P) -> Self {
        let mut pieces = [(P::default(), 0); 2 * MAX_PIECES];
        pieces.iter_mut().zip(list).for_each(|(piece, iov)| *piece = (start(iov.iov_base), iov.iov_len));
        Self(pieces, list.len())
    }

    pub fn as_slice(&self) -> &[(P, usize)] {
        &self.0[..self.1]
    }
}

#[inline(always)]
pub fn total_len(list: &[iovec]) -> usize {
    list.iter().fold(0, |len: usize, iov| len.saturating_add(iov.iov_len))
}

/// # Safety
/// The buffer must be readable while the slice is in use.
#[inline(always)]
unsafe fn bytes_of<'a>(iov: &iovec) -> &'a [u8] {
    // SAFETY: the caller guarantees that the bytes are valid. Only an empty buffer may have no address.
    if iov.iov_len == 0 { &[] } else { unsafe { slice::from_raw_parts(iov.iov_base, iov.iov_len) } }
}

/// # Safety
/// The buffers must be readable, by the processor or by their device.
unsafe fn copy_of(list: &[iovec]) -> Outcome<Vec<u8>> {
    let mut copy = Vec::with_capacity(total_len(list));
    // SAFETY: the caller guarantees that the buffers are valid.
    let append = |iov: &iovec| unsafe { lanewire_ffi::memory::append(&mut copy, iov.iov_base, iov.iov_len) };
    list.iter().try_for_each(append).map_err(print_error).map(|()| copy)
}

impl Message {
    #[inline(always)]
    fn kind(&self) -> u64 {
        FI_SEND | if self.tag.is_some() { FI_TAGGED } else { FI_MSG }
    }

    #[inline(always)]
    fn envelope(&self) -> Envelope {
        let envelope =
            Envelope::tag(self.tag.unwrap_or(0)).channel(if self.tag.is_some() { TAGGED } else { UNTAGGED });
        self.data.map_or(envelope, |data| envelope.data(data))
    }
}

#[inline(always)]
fn level_of(flags: u64) -> Level {
    if flags & (FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE) == 0 {
        Level::Local
    } else if flags & FI_MATCH_COMPLETE == 0 {
        Level::Delivered
    } else {
        Level::Matched
    }
}

impl State {
    /// The pieces to send. With `FI_INJECT` they point into a copy, which is returned too. `len` is what
    /// counts against `INJECT_SIZE`.
    ///
    /// # Safety
    /// The buffers must be readable.
    pub(super) unsafe fn outgoing(
        &mut self,
        list: &[iovec],
        flags: u64,
        len: usize,
    ) -> Outcome<(Pieces<*const u8>, Option<Vec<u8>>)> {
        if flags & FI_INJECT == 0 {
            return Ok((Pieces::new(list, <*mut u8>::cast_const), None));
        }
        require(len <= INJECT_SIZE, FI_EMSGSIZE)?;
        if self.pending.copies() >= MAX_COPIES {
            self.progress_and_retry()?;
        }
        // SAFETY: the caller guarantees that the buffers are valid.
        let copy = unsafe { copy_of(list) }?;
        Ok((Pieces::new(&[iovec::new(copy.as_ptr(), copy.len())], <*mut u8>::cast_const), Some(copy)))
    }

    /// # Safety
    /// The buffers must stay readable until the send completes, or, with `FI_INJECT`, until this returns.
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        message: Message,
        (list, region): (&[iovec], u32),
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let operation = self.bindings.outbound(message.kind(), flags, context);
        let ([iov], 0, 0, false) = (list, region, flags & FI_INJECT, detects_device_memory()) else {
            // SAFETY: the caller guarantees that the buffers are valid.
            return unsafe { self.send_list(message, (list, region), flags, operation) };
        };
        let (peer, token) = (self.peers.get(message.to, &mut self.worker)?, self.pending.token());
        let envelope = message.envelope().level(level_of(flags));
        // SAFETY: the caller guarantees that the buffer is valid.
        let started = unsafe { self.worker.raw().send(peer, envelope, iov.iov_base, iov.iov_len, token) };
        self.track(operation, started, None)
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_list(
        &mut self,
        message: Message,
        (list, region): (&[iovec], u32),
        flags: u64,
        operation: Operation,
    ) -> Outcome {
        // SAFETY: the caller guarantees that the buffers are valid, and a copy is kept until the send
        // completes.
        unsafe {
            if let ([iov], Level::Local, FI_INJECT) = (list, level_of(flags), flags & FI_INJECT) {
                return self.send_or_copy(message, iov, operation);
            }
            let (pieces, copy) = self.outgoing(list, flags, total_len(list))?;
            let (peer, token) = (self.peers.get(message.to, &mut self.worker)?, self.pending.token());
            let envelope = message.envelope().level(level_of(flags));
            let region = if copy.is_none() { region } else { 0 };
            let started =
                self.worker.raw().within(region).send_pieces(peer, envelope, pieces.as_slice(), token);
            self.track(operation, started, copy)
        }
    }

    /// `fi_inject`. Only a failure gets an entry. A counter counts the message as soon as it is copied.
    ///
    /// # Safety
    /// The buffer must be readable.
    #[inline(always)]
    pub(super) unsafe fn inject(&mut self, message: Message, iov: &iovec) -> Outcome {
        // SAFETY: the caller promises the same.
        unsafe { self.send_or_copy(message, iov, Operation::unreported(message.kind())) }
    }

    /// # Safety
    /// The buffer must be readable.
    #[inline(always)]
    unsafe fn send_or_copy(&mut self, message: Message, iov: &iovec, operation: Operation) -> Outcome {
        require(iov.iov_len <= INJECT_SIZE, FI_EMSGSIZE)?;
        // SAFETY: the caller guarantees that the buffer is valid.
        unsafe {
            match is_device_memory(iov.iov_base) {
                true => self.send_from_device(message, *iov, operation),
                false => self.send_bytes(message, bytes_of(iov), operation),
            }
        }
    }

    /// # Safety
    /// The buffer must be readable by its device.
    #[cold]
    #[inline(never)]
    unsafe fn send_from_device(&mut self, message: Message, iov: iovec, operation: Operation) -> Outcome {
        // SAFETY: the caller promises the same.
        self.send_bytes(message, &unsafe { copy_of(&[iov]) }?, operation)
    }

    #[inline(always)]
    fn send_bytes(&mut self, message: Message, bytes: &[u8], operation: Operation) -> Outcome {
        let peer = self.peers.get(message.to, &mut self.worker)?;
        if self.worker.raw().send_now(peer, message.envelope(), bytes) {
            self.bindings.sent(&operation);
            return Ok(());
        }
        self.copy(peer, message, bytes, operation)
    }

    #[cold]
    #[inline(never)]
    fn copy(&mut self, peer: Endpoint, message: Message, bytes: &[u8], operation: Operation) -> Outcome {
        // An accepted inject counts as complete, and no send may complete before its peer has been reached.
        if matches!(self.worker.is_connected(peer), Ok(false)) {
            return self.poll().and(Err(FI_EAGAIN));
        }
        match self.worker.try_send(peer, message.envelope(), bytes) {
            Ok(Flow::Accepted) => self.bindings.sent(&operation),
            Ok(Flow::Full) => return self.progress_and_retry(),
            Err(error) => return self.report_failure(operation, error),
        }
        Ok(())
    }

    /// Makes progress and returns `FI_EAGAIN`. Some programs retry without reading a queue, so nothing else
    /// would make progress.
    #[cold]
    #[inline(never)]
    fn progress_and_retry(&mut self) -> Outcome {
        self.progress().and(Err(FI_EAGAIN))
    }
}
