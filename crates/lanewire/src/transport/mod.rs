//! Transports move frames, in order and without loss, and state their limits and costs. They know nothing
//! of tags.
//!
//! The way to a peer is a ring in shared memory, or a stream on one or more network lanes. It has two halves, an
//! [`Outlet`] and an [`Inlet`], so that a frame can be answered while it is read.

pub mod cipher;
mod resource;
pub mod shm;
pub mod stream;
pub mod tcp;
pub mod udp;
pub mod verbs;

pub use resource::{Resource, Transport};

use crate::{
    memory::{Source, Span},
    os::socket::Socket,
    wire::frame::{Head, Kind},
};

/// The writing half.
pub enum Outlet {
    /// Wireup has not ended, or the session has.
    Absent,
    Ring(shm::Writer),
    Stream(Box<stream::Writer>),
}

/// The reading half.
pub enum Inlet {
    Ring(shm::Reader),
    Stream(stream::Reader),
}

impl Inlet {
    /// How much has been taken from the lane, as [`Outlet::position`] counts it.
    pub fn position(&self) -> u64 {
        match self {
            Self::Ring(ring) => ring.frames(),
            Self::Stream(stream) => stream.intake.assembly.position,
        }
    }
}

impl Outlet {
    /// How much has been written: a ring's frames, or a stream's bytes.
    pub fn position(&self) -> u64 {
        match self {
            Self::Ring(ring) => ring.frames(),
            Self::Stream(stream) => stream.outbox.end(),
            Self::Absent => 0,
        }
    }

    /// Copies a frame into the lane. False if the lane has no room for it now.
    #[inline(always)]
    pub fn write(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        match self {
            Self::Ring(ring) => ring.write(head, words, payload),
            Self::Stream(stream) => stream.write(head, words, payload),
            Self::Absent => false,
        }
    }

    /// Whether chunks of this span are sent from where they lie, which then needs an acknowledgement.
    pub fn borrows(&self, span: &Span) -> bool {
        matches!(self, Self::Stream(_)) && span.len() >= stream::WORTH_LENDING && span.has_long_runs()
    }

    /// Makes the lane let go of a transfer's buffer, copying what it may still need.
    pub fn give_back(&mut self, transfer: u64) {
        if let Self::Stream(stream) = self {
            stream.outbox.give_back(transfer);
        }
    }

    /// Notes that the frame just written ends a message that needs no confirmation.
    #[inline(always)]
    pub fn mark_completed(&mut self, kind: Kind) {
        if let (Self::Stream(stream), true) = (self, kind.completes_locally()) {
            stream.outbox.mark_completed();
        }
    }

    /// The socket beside a ring that leads to another worker.
    pub fn ring_socket(&self) -> Option<&Socket> {
        if let Self::Ring(ring) = self { ring.socket() } else { None }
    }

    pub fn chunk_len(&self) -> usize {
        match self {
            Self::Stream(_) => stream::CHUNK,
            _ => shm::MAX_PAYLOAD,
        }
    }
}
