//! One message or access, from when it is queued until its buffer is released.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Lease, RdmaAccess, device::DeviceSend, read_offer::ReadOffer};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Payload, Source, Span},
    message::{Envelope, Level},
    region::KeyTable,
    wire::{
        access::TargetLayout,
        frame::{Header, Kind},
    },
};

pub struct Outgoing {
    pub(super) id: u64,
    /// Its sequence number among the messages sent to the peer.
    pub(super) number: u64,
    pub(super) header: Header,
    pub(super) source: Span,
    pub(super) guard: Option<SourceGuard>,
    /// What `source` points into, once the user's buffer has been let go.
    copy: Option<Payload>,
    pub(super) op: Option<usize>,
    pub(super) level: Level,
    pub(super) stage: Stage,
    pub(super) sent: usize,
    /// How much of it the peer wants.
    pub(super) wanted: usize,
    /// The link's position after its last byte, once it waits to be confirmed.
    pub(super) ends_at: u64,
    /// Whether the link may still read `source`.
    pub(super) is_lent: bool,
    /// Whether it counts as an open access.
    pub(super) is_open: bool,
    /// Whether its payload may yet be offered to the peer for an RDMA read.
    pub(super) may_offer_read: bool,
    pub(super) read_offer: ReadOffer,
    /// Whether it is on its way by RDMA, and so can no longer be cancelled.
    pub(super) has_begun: bool,
    pub(super) offer: OfferState,
    pub(super) device: Option<Box<DeviceSend>>,
}

/// Whether a message's payload is offered for a single copy.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OfferState {
    #[default]
    None,
    Open,
    /// The receiver may have finished its copy before it saw the recall.
    Recalled,
}

/// What a message's source depends on.
pub enum SourceGuard {
    Shape(Arc<TargetLayout>),
    Lease(Lease),
    Rdma(RdmaAccess),
}

/// How far an outgoing message has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Queued,
    Announced,
    Flowing,
    Unconfirmed,
    /// The peer may be reading it by RDMA, or copying it as an eager message that is offered.
    OfferedForRead,
    /// The access is in progress as an RDMA operation.
    InRdma,
    /// A tombstone for a message that was removed from a send queue.
    Gap,
}

impl Outgoing {
    pub fn new(header: Header, source: Span, level: Level, op: Option<usize>) -> Self {
        let wanted = source.len();
        Self {
            id: 0,
            number: 0,
            header,
            device: DeviceSend::of(&source),
            source,
            copy: None,
            op,
            level,
            stage: Stage::Queued,
            sent: 0,
            wanted,
            ends_at: u64::MAX,
            is_lent: false,
            is_open: false,
            may_offer_read: true,
            read_offer: ReadOffer::None,
            has_begun: false,
            offer: OfferState::None,
            guard: None,
        }
    }

    pub fn copied(header: Header, payload: Source<'_>) -> Result<Self> {
        let no_memory = || {
            Error::new(ErrorKind::Limit, format!("cannot allocate {} bytes to copy a message", payload.len()))
        };
        let mut message =
            Self { wanted: payload.len(), ..Self::new(header, Span::EMPTY, Level::Local, None) };
        message.keep(Payload::copy_of(payload).ok_or_else(no_memory)?);
        Ok(message)
    }

    /// Goes on from a copy of the payload. False if the memory cannot be had, or a device is not ready.
    pub(super) fn copy(&mut self) -> bool {
        let is_ready = self.source.on_device().is_none_or(|it| matches!(it.awaited_since(), Ok(None)));
        let copy = is_ready.then(|| Payload::copy_of_span(&self.source, usize::MAX)).flatten();
        copy.map(|copy| self.keep(copy)).is_some()
    }

    fn keep(&mut self, copy: Payload) {
        // SAFETY: the copy lives as long as this message, and a link gives the span back before that ends.
        self.source = unsafe { Span::new(copy.as_ptr(), copy.len()) };
        (self.copy, self.device) = (Some(copy), None);
    }

    /// The message that carries an access's target layout (its shape), just before the access.
    pub fn shape(shape: Arc<TargetLayout>) -> Self {
        // SAFETY: the message holds the target layout, which never changes.
        let encoded = unsafe { Span::new(shape.encoded.as_ptr(), shape.encoded.len()) };
        let message = Self::new(Header::new(Kind::Shape, 0, None, &[]), encoded, Level::Local, None);
        message.guarded_by(Some(SourceGuard::Shape(shape)))
    }

    #[inline]
    pub fn guarded_by(self, guard: Option<SourceGuard>) -> Self {
        Self { guard, ..self }
    }

    /// Has a copied message complete an operation, once it is delivered.
    pub fn confirming(self, op: usize) -> Self {
        Self { op: Some(op), level: Level::Delivered, ..self }
    }

    /// Whether its source may be read, for as long as the table stays locked.
    pub(super) fn is_leased(&mut self, table: &KeyTable) -> bool {
        if let Some(SourceGuard::Lease(lease)) = &mut self.guard { lease.is_valid(table) } else { true }
    }

    pub(super) fn is_copied(&self) -> bool {
        self.copy.is_some()
    }

    /// The memory that a copied message of this length takes.
    pub(super) fn weight(len: usize) -> usize {
        len + size_of::<Self>()
    }
}

impl Envelope {
    pub(crate) fn header(&self) -> Header {
        Header::new(Kind::Tagged, self.channel, Some(self.tag), self.data.as_slice())
    }
}
