//! Sending messages, and what all outbound operations share.

use std::{ffi::c_void, slice};

use lanewire::{Endpoint, Envelope, Flow, Level};

use super::{State, TAGGED, UNTAGGED, report::Operation};
use crate::{
    abi::*,
    boundary::{Outcome, require},
    info::{INJECT_SIZE, MAX_PIECES},
};

/// What needs a capability that is not on offer. Flags that mean nothing to a call are ignored.
const REFUSED: u64 = FI_FENCE | FI_TRIGGER | FI_COMMIT_COMPLETE | FI_MULTICAST;

/// The most injected operations that wait for their peers.
const MAX_COPIES: usize = 1024;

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

/// A list as the library takes it. A compare-and-swap joins two of the program's.
pub struct Pieces<P>([(P, usize); 2 * MAX_PIECES], usize);

impl<P: Copy + Default> Pieces<P> {
    #[inline]
    pub fn new(list: &[iovec], start: impl Fn(*mut u8) -> P) -> Self {
        let mut pieces = [(P::default(), 0); 2 * MAX_PIECES];
        pieces.iter_mut().zip(list).for_each(|(piece, run)| *piece = (start(run.iov_base), run.iov_len));
        Self(pieces, list.len())
    }

    pub fn as_slice(&self) -> &[(P, usize)] {
        &self.0[..self.1]
    }
}

#[inline(always)]
pub fn total_len(list: &[iovec]) -> usize {
    list.iter().fold(0, |len: usize, run| len.saturating_add(run.iov_len))
}

/// # Safety
/// The run must be readable while the slice is in use.
#[inline(always)]
pub unsafe fn bytes_of<'a>(run: &iovec) -> &'a [u8] {
    // SAFETY: the caller vouches for the bytes. Only an empty run may have no address.
    if run.iov_len == 0 { &[] } else { unsafe { slice::from_raw_parts(run.iov_base, run.iov_len) } }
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
    /// The bytes to send, and, if the caller injects them, the copy that they then lie in. `len` is what
    /// counts against the limit.
    ///
    /// # Safety
    /// The runs must be readable.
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
            self.make_room()?;
        }
        let mut copy = Vec::with_capacity(total_len(list));
        // SAFETY: the caller vouches for the runs.
        list.iter().for_each(|run| copy.extend_from_slice(unsafe { bytes_of(run) }));
        Ok((Pieces::new(&[iovec::new(copy.as_ptr(), copy.len())], <*mut u8>::cast_const), Some(copy)))
    }

    /// # Safety
    /// The runs must stay readable until the send completes, or, with `FI_INJECT`, until this returns.
    #[inline(always)]
    pub(super) unsafe fn send(
        &mut self,
        message: Message,
        list: &[iovec],
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let operation = self.outlets.outbound(message.kind(), flags, context);
        let ([run], 0) = (list, flags & FI_INJECT) else {
            // SAFETY: the caller vouches for the runs.
            return unsafe { self.send_list(message, list, flags, operation) };
        };
        let (peer, token) = (self.peers.get(message.to, &mut self.worker)?, self.pending.token());
        let envelope = message.envelope().level(level_of(flags));
        // SAFETY: the caller vouches for the run.
        let started = unsafe { self.worker.raw().send(peer, envelope, run.iov_base, run.iov_len, token) };
        self.book(operation, started, None)
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_list(
        &mut self,
        message: Message,
        list: &[iovec],
        flags: u64,
        operation: Operation,
    ) -> Outcome {
        // SAFETY: the caller vouches for the runs, and a copy is kept until the send completes.
        unsafe {
            if let ([run], Level::Local, FI_INJECT) = (list, level_of(flags), flags & FI_INJECT) {
                return self.send_or_copy(message, bytes_of(run), operation);
            }
            let (pieces, copy) = self.outgoing(list, flags, total_len(list))?;
            let (peer, token) = (self.peers.get(message.to, &mut self.worker)?, self.pending.token());
            let envelope = message.envelope().level(level_of(flags));
            let started = self.worker.raw().send_pieces(peer, envelope, pieces.as_slice(), token);
            self.book(operation, started, copy)
        }
    }

    /// Only a failure gets an entry. A counter counts the message as soon as it is copied.
    #[inline(always)]
    pub(super) fn inject(&mut self, message: Message, bytes: &[u8]) -> Outcome {
        self.send_or_copy(message, bytes, Operation::unreported(message.kind()))
    }

    #[inline(always)]
    fn send_or_copy(&mut self, message: Message, bytes: &[u8], operation: Operation) -> Outcome {
        require(bytes.len() <= INJECT_SIZE, FI_EMSGSIZE)?;
        let peer = self.peers.get(message.to, &mut self.worker)?;
        if self.worker.raw().send_now(peer, message.envelope(), bytes) {
            self.outlets.sent(&operation);
            return Ok(());
        }
        self.copy(peer, message, bytes, operation)
    }

    #[cold]
    #[inline(never)]
    fn copy(&mut self, peer: Endpoint, message: Message, bytes: &[u8], operation: Operation) -> Outcome {
        // An inject counts as complete, which no send may before its peer has been reached.
        if matches!(self.worker.is_connected(peer), Ok(false)) {
            return self.poll().and(Err(FI_EAGAIN));
        }
        match self.worker.try_send(peer, message.envelope(), bytes) {
            Ok(Flow::Accepted) => self.outlets.sent(&operation),
            Ok(Flow::Full) => return self.make_room(),
            Err(error) => return self.book_failure(operation, error),
        }
        Ok(())
    }

    /// Some programs try again without reading a queue.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) -> Outcome {
        self.progress().and(Err(FI_EAGAIN))
    }
}
