//! The receiver's side of single copies: reading an offered buffer, and letting the sender write part of its own.
#![allow(unsafe_code)]

use std::{
    cell::OnceCell,
    io,
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
    time::Duration,
};

use super::{
    PIECE, SingleCopyMode, Way,
    chooser::Chooser,
    control::{Claims, Control, SHARES},
};
use crate::{
    memory::{Replaceable, copy_piece},
    os::{
        self,
        cross_memory::{GuardPage, Observer, Process, is_denial},
    },
};

/// How long a close waits for a piece that is being written through a mapping. Writing one takes a tenth of that.
const PATIENCE: Duration = Duration::from_millis(2);

pub struct Receiver {
    control: Control,
    mode: SingleCopyMode,
    /// `None` unless this process may read the sender's memory, as far as it knows.
    sender: Option<Process>,
    /// Set if the sender may write this process's memory by system calls. It is looked for at the first share.
    observer: OnceCell<Option<Observer>>,
    guard: Option<GuardPage>,
    /// How many `Recall` frames have been read.
    recalls: u64,
    shares: [Option<Share>; SHARES],
    next_ticket: u64,
    /// What was last stored in `ReceiverWords::wanted`.
    wanted: u64,
    pub chooser: Chooser,
}

/// Where an offered payload is read.
#[derive(Clone, Copy)]
pub enum Source {
    /// In a message buffer that is mapped here.
    Mapped(*mut u8),
    /// At this address in the sender.
    Remote(u64),
}

/// Where a payload goes.
pub struct Target {
    pub start: *mut u8,
    /// The message buffer that it lies in, with its key and the offset there, if the sender has mapped that.
    pub buffer: Option<(Arc<dyn Replaceable>, u64, usize)>,
}

struct Share {
    target: Target,
    bytes: Range<usize>,
}

// SAFETY: the pointer is to a receive's buffer, which belongs to no thread.
unsafe impl Send for Share {}

pub enum ShareState {
    /// The sender has pieces yet to write.
    Pending,
    /// The sender is writing the last piece.
    Busy,
    /// The receiver has claimed the bytes up to here.
    Claimed(usize),
    /// All that the receiver has not claimed is written, up to here. The share is closed.
    Written(usize),
    /// The sender cannot write. The share is closed.
    Refused,
}

impl Receiver {
    pub fn new(control: Control, mode: SingleCopyMode) -> Self {
        let sender = control.socket().filter(|_| mode != SingleCopyMode::Off).and_then(Process::behind);
        let (shares, chooser) = Default::default();
        let observer = if mode == SingleCopyMode::Receiver { OnceCell::from(None) } else { OnceCell::new() };
        Self {
            control,
            mode,
            sender,
            observer,
            guard: None,
            recalls: 0,
            shares,
            next_ticket: 0,
            wanted: 0,
            chooser,
        }
    }

    pub fn can_read_sender(&self) -> bool {
        self.sender.is_some()
    }

    /// Whether the way of messages in ordinary memory is left to the chooser.
    pub fn is_choosing(&self) -> bool {
        self.mode == SingleCopyMode::Auto && self.can_read_sender()
    }

    /// The way for a message of this length between two buffers of ordinary memory.
    pub fn way(&self, len: usize) -> Way {
        match self.sender {
            None => Way::Ring,
            Some(_) if self.mode == SingleCopyMode::Auto => self.chooser.way(len),
            Some(_) => Way::SingleCopy,
        }
    }

    /// Tells the sender whether to offer eager messages of about this length.
    pub fn want_offers(&mut self, len: usize, is_wanted: bool) {
        let wanted = self.wanted & !(1 << len.ilog2()) | u64::from(is_wanted) << len.ilog2();
        if std::mem::replace(&mut self.wanted, wanted) != wanted {
            self.control.words().receiver.wanted.store(wanted, Ordering::Relaxed);
        }
    }

    /// Counts a `Recall` frame, which says which offer is void.
    pub fn on_recall(&mut self) {
        self.recalls += 1;
    }

    fn has_unexplained_recall(&self) -> bool {
        self.control.words().sender.recalls.load(Ordering::Relaxed) != self.recalls
    }

    /// Copies some bytes of a payload of `len` bytes to their place in `target`. False if the offer may have been
    /// recalled, which a frame will then tell.
    ///
    /// # Safety
    /// `target` must be writable, and a mapped source readable, for those bytes.
    pub unsafe fn copy(
        &mut self,
        source: Source,
        target: *mut u8,
        bytes: Range<usize>,
        len: usize,
    ) -> io::Result<bool> {
        if self.has_unexplained_recall() {
            return Ok(false);
        }
        let (to, count) = (target.wrapping_add(bytes.start), bytes.len());
        // SAFETY: the caller vouches for the bytes.
        let result = unsafe {
            match source {
                Source::Mapped(start) => {
                    copy_piece(start.wrapping_add(bytes.start), to, count, len);
                    Ok(())
                }
                Source::Remote(address) => {
                    self.read_by_kernel(address.wrapping_add(bytes.start as u64), to, count)
                }
            }
        };
        // Pairs with the Release in `Sender::recall`.
        fence(Ordering::Acquire);
        let result = if self.has_unexplained_recall() { Ok(false) } else { result.map(|()| true) };
        if !matches!(result, Ok(true)) {
            // SAFETY: as above. The bytes may be some that the sender never meant to send.
            unsafe { to.write_bytes(0, count) };
        }
        result
    }

    /// # Safety
    /// `to` must be writable for `len` bytes.
    unsafe fn read_by_kernel(&mut self, address: u64, to: *mut u8, len: usize) -> io::Result<()> {
        let (sender, words) =
            (self.sender.ok_or(io::ErrorKind::PermissionDenied)?, &self.control.words().sender);
        let (mut token, token_address) = (0u64, words.token_address.load(Ordering::Relaxed));
        // SAFETY: the caller vouches for `to`.
        let result =
            unsafe { sender.read([((&raw mut token).cast(), token_address, 8), (to, address, len)]) };
        // One call reads one address space, so the token shows that the process has not been replaced by another.
        let is_sender = token != 0 && token == words.token.load(Ordering::Relaxed);
        let result =
            result.and_then(|()| if is_sender { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) });
        self.sender.take_if(|_| result.as_ref().is_err_and(is_denial));
        result
    }

    /// Whether a share is free.
    pub fn can_share(&self) -> bool {
        self.shares.iter().any(Option::is_none)
    }

    /// The address of the guard page, if the sender may write by system calls.
    fn guard_address(&mut self) -> Option<u64> {
        let sender = self.sender?;
        if self.guard.is_none() && self.observer.get_or_init(|| Observer::of(sender)).is_some() {
            self.guard = GuardPage::new().ok();
            let words = self.control.words();
            words.receiver.guard_address.store(self.guard.as_ref()?.address(), Ordering::Relaxed);
            words
                .receiver
                .shares_address
                .store(ptr::from_ref(&words.shares).addr() as u64, Ordering::Relaxed);
        }
        self.guard.as_ref().map(GuardPage::address)
    }

    /// Lets the sender write some bytes of a payload, and returns the ticket to send it.
    ///
    /// # Safety
    /// Those bytes of the target must stay writable, and unused, until the share is closed. In a message buffer, the
    /// same holds for the whole of the pages that they lie in.
    pub unsafe fn share(&mut self, target: Target, bytes: Range<usize>) -> Option<u64> {
        let pieces = Some(bytes.len().div_ceil(PIECE) as u64)
            .filter(|pieces| (1..=Claims::MAX_PIECES).contains(pieces))?;
        let (key, at) = match target.buffer {
            Some((_, key, offset)) => (key, offset),
            None => self.guard_address().map(|_| (0, target.start.expose_provenance()))?,
        };
        // A share that was closed under a stopped sender stays busy until that goes on.
        let is_free = |&ticket: &u64| {
            self.shares[ticket as usize % SHARES].is_none()
                && !Claims(self.control.share(ticket).claims.load(Ordering::Relaxed)).has(Claims::BUSY)
        };
        let ticket = (self.next_ticket..).take(SHARES).find(is_free)? % Claims::TICKETS;
        let words = self.control.share(ticket);
        let values = [(&words.key, key), (&words.target, at as u64), (&words.written, 0)];
        for (word, value) in
            values.into_iter().chain([(&words.start, bytes.start as u64), (&words.end, bytes.end as u64)])
        {
            word.store(value, Ordering::Relaxed);
        }
        words.claims.store(Claims::new(ticket, pieces).0, Ordering::Release);
        (self.shares[ticket as usize % SHARES], self.next_ticket) =
            (Some(Share { target, bytes }), ticket + 1);
        Some(ticket)
    }

    /// The state of a share, of which the receiver has copied all that it has claimed: the bytes before `copied`. With
    /// `may_claim`, it claims the next piece if the sender has not.
    pub fn poll(&mut self, ticket: u64, copied: usize, may_claim: bool) -> ShareState {
        let Some(Share { bytes, .. }) = &self.shares[ticket as usize % SHARES] else {
            return ShareState::Refused;
        };
        let (word, end) = (&self.control.share(ticket).claims, bytes.end);
        let claims = Claims(word.load(Ordering::Acquire));
        if claims.has_unclaimed() {
            let claim = || {
                word.compare_exchange(
                    claims.0,
                    claims.with_front_claimed().0,
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                )
            };
            return match may_claim && copied < end && claim().is_ok() {
                true => ShareState::Claimed(end.min(copied + PIECE)),
                false => ShareState::Pending,
            };
        } else if claims.has(Claims::BUSY) {
            return ShareState::Busy;
        }
        self.shares[ticket as usize % SHARES] = None;
        if claims.has(Claims::CLOSED) { ShareState::Refused } else { ShareState::Written(end) }
    }

    /// Closes a share. The sender never writes its target after this, even if it is stopped in the middle of a piece.
    ///
    /// - A piece in ordinary memory is written by one system call, in which a thread cannot be stopped. Unmapping the
    ///   guard page fails that call if it has not begun. Otherwise this waits for its end.
    /// - A piece in a message buffer is written through a mapping. If that does not end soon, its pages are replaced by
    ///   copies, and the sender keeps the old ones.
    pub fn close(&mut self, ticket: u64) {
        let Some(Share { target, bytes }) = self.shares[ticket as usize % SHARES].take() else { return };
        let words = self.control.share(ticket);
        let claims = Claims(words.claims.fetch_or(Claims::CLOSED, Ordering::AcqRel));
        let is_busy = || Claims(words.claims.load(Ordering::Acquire)).has(Claims::BUSY);
        if !claims.has(Claims::BUSY) {
            return;
        }
        let start = os::now();
        if target.buffer.is_none() {
            self.guard = None;
        }
        while is_busy() {
            let is_safe = match &target.buffer {
                Some((buffer, ..)) if os::now() - start > PATIENCE => {
                    let from = bytes.end.min(bytes.start + claims.back() as usize * PIECE);
                    // SAFETY: the piece lies within the shared bytes, and so in that buffer.
                    self.control.socket().is_none_or(|socket| socket.has_hung_up())
                        || unsafe {
                            buffer.replace_pages(target.start.wrapping_add(from), PIECE.min(bytes.end - from))
                        }
                        .is_ok()
                }
                Some(_) => false,
                None => {
                    words.written.load(Ordering::Acquire) == claims.mark()
                        || !self
                            .observer
                            .get()
                            .into_iter()
                            .flatten()
                            .any(|it| it.may_be_writing(words.thread.load(Ordering::Relaxed)))
                }
            };
            if is_safe {
                return;
            }
            if os::now() - start > PATIENCE { std::thread::sleep(PATIENCE) } else { os::thread::yield_now() }
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if !self.control.is_inherited() {
            (0..SHARES as u64).for_each(|index| self.close(index));
        }
    }
}
