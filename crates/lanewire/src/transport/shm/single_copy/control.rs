//! The shared words through which the two sides of one direction agree on single copies.
#![allow(unsafe_code)]

use std::sync::{Arc, atomic::AtomicU64};

use crate::{
    os::{fork::Generation, socket::Socket},
    transport::shm::{RingPair, half::Half},
};

/// How many copies may be shared at a time.
pub const SHARES: usize = 32;
/// Where the words lie in a half's control page.
const WORDS_AT: usize = 1024;

/// The peer may change any word at any time. Each group has its own pair of cache lines, as processors prefetch in pairs.
#[repr(C)]
pub struct Words {
    pub sender: SenderWords,
    pub receiver: ReceiverWords,
    pub shares: [ShareWords; SHARES],
}

const _: () = assert!(WORDS_AT + size_of::<Words>() <= 4096);

#[repr(C, align(128))]
pub struct SenderWords {
    /// How many offers the sender has recalled.
    pub recalls: AtomicU64,
    /// A random number, and this word's address in the sender. Reading it there shows that a process is the sender.
    pub token: AtomicU64,
    pub token_address: AtomicU64,
}

#[repr(C, align(128))]
pub struct ReceiverWords {
    /// Bit `n` asks for offers of eager messages with lengths from 2^n up to 2^(n+1).
    pub wanted: AtomicU64,
    /// The addresses in the receiver of its guard page, and of `shares`.
    pub guard_address: AtomicU64,
    pub shares_address: AtomicU64,
}

#[repr(C, align(64))]
pub struct ShareWords {
    pub claims: AtomicU64,
    /// Where the payload goes: an offset in the message buffer with this key, or an address if the key is 0.
    pub key: AtomicU64,
    pub target: AtomicU64,
    /// The bytes of the payload that the sender may write.
    pub start: AtomicU64,
    pub end: AtomicU64,
    /// The sender's thread that has claimed a piece.
    pub thread: AtomicU64,
    /// The [mark](Claims::mark) of the last piece that a system call has written. That call sets it, as its last step.
    pub written: AtomicU64,
}

/// The state of a share. Its pieces from `front` up to `back` are unclaimed. The receiver claims from the front, and
/// the sender from the back, one at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Claims(pub u64);

impl Claims {
    pub const MAX_PIECES: u64 = (1 << 18) - 1;
    /// The sender is writing the piece at `back`.
    pub const BUSY: u64 = 1 << 36;
    /// No more may be claimed, and what the sender has written does not count.
    pub const CLOSED: u64 = 1 << 37;
    const TICKET_AT: u32 = 38;
    /// A ticket names one use of a share. Its remainder by [`SHARES`] is the share's index.
    pub const TICKETS: u64 = 1 << (64 - Self::TICKET_AT);

    pub fn new(ticket: u64, pieces: u64) -> Self {
        Self(ticket << Self::TICKET_AT | pieces)
    }

    pub fn ticket(self) -> u64 {
        self.0 >> Self::TICKET_AT
    }

    pub fn front(self) -> u64 {
        self.0 >> 18 & Self::MAX_PIECES
    }

    pub fn back(self) -> u64 {
        self.0 & Self::MAX_PIECES
    }

    pub fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    pub fn has_unclaimed(self) -> bool {
        self.front() < self.back() && !self.has(Self::CLOSED)
    }

    pub fn with_front_claimed(self) -> Self {
        Self(self.0 + (1 << 18))
    }

    pub fn with_back_claimed(self) -> Self {
        Self((self.0 - 1) | Self::BUSY)
    }

    /// Names the piece that the sender claimed last. It is never 0.
    pub fn mark(self) -> u64 {
        Self::new(self.ticket(), self.back()).0 | Self::BUSY
    }
}

/// The words of one direction, and what keeps them mapped.
pub struct Control {
    half: Half,
    pair: Arc<RingPair>,
    generation: Generation,
}

impl Control {
    pub(in super::super) fn new(half: Half, pair: Arc<RingPair>) -> Self {
        Self { half, pair, generation: Generation::current() }
    }

    #[inline]
    pub(super) fn words(&self) -> &Words {
        // SAFETY: the words are aligned, lie in the mapping that `pair` keeps, and are only ever accessed atomically.
        unsafe { self.half.0.add(WORDS_AT).cast().as_ref() }
    }

    pub(super) fn share(&self, ticket: u64) -> &ShareWords {
        &self.words().shares[ticket as usize % SHARES]
    }

    pub(super) fn socket(&self) -> Option<&Socket> {
        self.pair.socket.as_ref()
    }

    /// A forked child does not have the mapping.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }
}
