//! The sender's side of single copies: offering a buffer, recalling it, and writing the pieces that are shared.
#![allow(unsafe_code)]

use std::{
    mem::offset_of,
    ops::Range,
    ptr,
    sync::atomic::{Ordering, fence},
};

use super::{
    PIECE, SingleCopyMode,
    control::{Claims, Control, SHARES, ShareWords},
};
use crate::{
    memory::copy_piece,
    os::{
        self,
        cross_memory::{Process, is_denial, thread_id},
    },
};

pub struct Sender {
    control: Control,
    mode: SingleCopyMode,
    /// `None` unless the receiver may be asked to read this process's memory.
    receiver: Option<Process>,
    is_write_denied: bool,
}

/// What came of one attempt to help with a share.
pub enum Help {
    /// A piece was written, and more are unclaimed.
    More,
    /// The last piece was written, or could not be. The receiver may be waiting for that.
    Last,
    NothingLeft,
}

/// A piece that the sender has claimed.
pub(super) struct Piece {
    claims: Claims,
    bytes: Range<usize>,
    key: u64,
    target: u64,
    guard_address: u64,
}

impl Sender {
    pub fn new(control: Control, mode: SingleCopyMode) -> Self {
        let (words, token) = (&control.words().sender, os::random_id().ok());
        let receiver = control
            .socket()
            .filter(|_| mode != SingleCopyMode::Off && token.is_some())
            .and_then(Process::behind);
        if let (Some(_), Some(token)) = (receiver, token) {
            // The frame of the first offer publishes these.
            words.token.store(token, Ordering::Relaxed);
            words.token_address.store(ptr::from_ref(&words.token).addr() as u64, Ordering::Relaxed);
        }
        Self { control, mode, receiver, is_write_denied: false }
    }

    /// Whether the receiver may be told addresses in this process.
    pub fn shows_addresses(&self) -> bool {
        self.receiver.is_some()
    }

    /// Whether an eager message of this length, in ordinary memory, is to be offered.
    #[inline]
    pub fn is_offer_wanted(&self, len: usize) -> bool {
        matches!(self.mode, SingleCopyMode::Receiver | SingleCopyMode::Both)
            || self.control.words().receiver.wanted.load(Ordering::Relaxed) >> len.ilog2() & 1 != 0
    }

    /// Makes the receiver discard what it reads from now on, until a frame has told it which offer is void.
    pub fn recall(&self) {
        self.control.words().sender.recalls.fetch_add(1, Ordering::Relaxed);
        // Pairs with the Acquire in `Receiver::copy`: a receiver that reads a later write to the buffer sees the count.
        fence(Ordering::Release);
    }

    /// The key of the message buffer that a share's payload goes to, or 0.
    pub fn target_key(&self, ticket: u64) -> u64 {
        self.control.share(ticket).key.load(Ordering::Relaxed)
    }

    /// Writes one piece of a share. `locate` finds bytes of the receiver's message buffers, by key, offset and length.
    ///
    /// # Safety
    /// The payload must be readable for `len` bytes, and what `locate` returns must be writable.
    pub unsafe fn help(
        &mut self,
        ticket: u64,
        (payload, len): (*mut u8, usize),
        locate: impl FnOnce(u64, usize, usize) -> Option<*mut u8>,
    ) -> Help {
        // SAFETY: the caller promises the same.
        self.claim(ticket)
            .map_or(Help::NothingLeft, |piece| unsafe { self.write(piece, (payload, len), locate) })
    }

    pub(super) fn claim(&self, ticket: u64) -> Option<Piece> {
        let share = self.control.share(ticket);
        // The receiver contends only by claiming the few pieces ahead of this one, unless it is faulty.
        (0..64).find_map(|_| {
            // Pairs with the Release in `Receiver::share`.
            let claims = Claims(share.claims.load(Ordering::Acquire));
            if claims.ticket() != ticket || !claims.has_unclaimed() {
                return Some(None);
            }
            // The receiver changes these only between two uses of the share, and the exchange below then fails.
            let [key, target, start, end] = [&share.key, &share.target, &share.start, &share.end]
                .map(|word| word.load(Ordering::Relaxed));
            let guard_address = self.control.words().receiver.guard_address.load(Ordering::Relaxed);
            if key == 0 {
                share.thread.store(thread_id(), Ordering::Relaxed);
            }
            let claimed = claims.with_back_claimed();
            share.claims.compare_exchange(claims.0, claimed.0, Ordering::AcqRel, Ordering::Relaxed).ok()?;
            let from = (start as usize).saturating_add(claimed.back() as usize * PIECE);
            let bytes = from..from.saturating_add(PIECE).min(end as usize);
            Some(Some(Piece { claims: claimed, bytes, key, target, guard_address }))
        })?
    }

    /// # Safety
    /// As for [`help`](Self::help).
    pub(super) unsafe fn write(
        &mut self,
        piece: Piece,
        (payload, len): (*mut u8, usize),
        locate: impl FnOnce(u64, usize, usize) -> Option<*mut u8>,
    ) -> Help {
        let Piece { claims, ref bytes, key, target, .. } = piece;
        let (from, to) = (payload.wrapping_add(bytes.start), target.wrapping_add(bytes.start as u64));
        // SAFETY: the piece is checked to lie within the payload, and the caller vouches for both sides.
        let is_written = bytes.start < bytes.end
            && bytes.end <= len
            && unsafe {
                match key {
                    0 => self.write_by_kernel(&piece, from, to),
                    _ => locate(key, to as usize, bytes.len())
                        .map(|to| copy_piece(from, to, bytes.len(), len))
                        .is_some(),
                }
            };
        let share = self.control.share(claims.ticket());
        if !is_written {
            share.claims.fetch_or(Claims::CLOSED, Ordering::Relaxed);
        }
        // Pairs with the Acquire in `Receiver::poll` and `Receiver::close`.
        let claims = Claims(share.claims.fetch_and(!Claims::BUSY, Ordering::Release));
        if claims.has_unclaimed() { Help::More } else { Help::Last }
    }

    /// # Safety
    /// `from` must be readable for the piece's length.
    unsafe fn write_by_kernel(&mut self, piece: &Piece, from: *mut u8, to: u64) -> bool {
        let Some(receiver) = self.receiver.filter(|_| !self.is_write_denied) else { return false };
        let mut mark = piece.claims.mark();
        let mark_at = piece.claims.ticket() as usize % SHARES * size_of::<ShareWords>()
            + offset_of!(ShareWords, written);
        let shares = self.control.words().receiver.shares_address.load(Ordering::Relaxed);
        let (mark, mark_address) = ((&raw mut mark).cast(), shares.wrapping_add(mark_at as u64));
        // SAFETY: the caller vouches for the piece, and the receiver has named all three targets.
        let result = unsafe {
            receiver.write([
                (mark, piece.guard_address, 8),
                (from, to, piece.bytes.len()),
                (mark, mark_address, 8),
            ])
        };
        self.is_write_denied = result.as_ref().is_err_and(is_denial);
        result.is_ok()
    }
}

impl Drop for Sender {
    /// No frame follows this recall, so it voids every offer for good.
    fn drop(&mut self) {
        if !self.control.is_inherited() {
            self.recall();
        }
    }
}
