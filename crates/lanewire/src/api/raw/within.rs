//! Raw calls whose local bytes lie in a region that the caller names.

use super::{Raw, Started, source_of, target_of};
use crate::{
    error::Result,
    memory::{MemoryKind, Span},
    message::{Endpoint, Envelope, Filter},
    region::Remote,
    wire::access::Action,
};

/// The calls of [`Raw`], for bytes in a region of [`Context::register_by_id`](crate::Context::register_by_id). On verbs
/// they use that region's registration, and so neither copy nor register a long payload.
#[derive(Debug)]
pub struct Within<'w>(Raw<'w>, u32);

impl<'w> Raw<'w> {
    /// Names a region by its [`id`](crate::Region::id). With 0, with the id of a region that has gone, or for bytes outside
    /// the region, the calls work as usual.
    #[inline]
    pub fn within(self, region: u32) -> Within<'w> {
        Within(self, region)
    }
}

impl Within<'_> {
    /// Without an adapter the bytes stay private, as those are copied more freely.
    #[inline]
    fn mark(&self, span: Span) -> Span {
        if self.1 == 0 || span.is_on_device() || self.0.0.context().local.ports.usable.is_empty() {
            return span;
        }
        // SAFETY: any host memory may be treated as a region's.
        unsafe { span.of_kind(MemoryKind::Region(self.1)) }
    }

    /// As [`Raw::send_pieces`].
    ///
    /// # Safety
    /// The same, and the bytes must not have been freed since the region was made.
    #[inline]
    pub unsafe fn send_pieces(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        pieces: &[(*const u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        let source = self.mark(unsafe { source_of(pieces.iter().copied()) }?);
        self.0.send_span(to, &envelope.into(), source, token)
    }

    /// As [`Raw::recv_pieces`].
    ///
    /// # Safety
    /// The same, and the bytes must not have been freed since the region was made.
    #[inline]
    pub unsafe fn recv_pieces(
        &mut self,
        filter: impl Into<Filter>,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        let target = self.mark(unsafe { target_of(pieces) }?);
        self.0.recv_span(&filter.into(), target, token)
    }

    /// As [`Raw::put`].
    ///
    /// # Safety
    /// As for [`send_pieces`](Self::send_pieces).
    #[inline]
    pub unsafe fn put(
        &mut self,
        remote: &Remote,
        pieces: &[(*const u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        let source = self.mark(unsafe { source_of(pieces.iter().copied()) }?);
        self.0.put_span(remote, Action::Copy, source, token)
    }

    /// As [`Raw::get`].
    ///
    /// # Safety
    /// As for [`recv_pieces`](Self::recv_pieces).
    #[inline]
    pub unsafe fn get(
        &mut self,
        remote: &Remote,
        pieces: &[(*mut u8, usize)],
        token: u64,
    ) -> Result<Started> {
        // SAFETY: the caller vouches for the bytes.
        let target = self.mark(unsafe { target_of(pieces) }?);
        self.0.get_span(remote, Action::Copy, (Span::EMPTY, target), token)
    }
}
