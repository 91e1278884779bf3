//! The raw interface to puts, gets and atomics.
#![allow(unsafe_code)]

use super::{Raw, Started, source_of, target_of};
use crate::{
    api::{Context, Region},
    error::Result,
    memory::{NumberType, Operation, Span},
    message::Endpoint,
    region::{Backing, Remote},
    wire::access::Action,
};

impl Context {
    /// Makes a region of memory that the caller keeps alive.
    ///
    /// # Safety
    /// The bytes must stay allocated until the region and its parts have been dropped, and writable if a key
    /// lets peers write. While a peer may reach them, they must not be used through references.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize) -> Result<Region> {
        // SAFETY: the caller vouches for the bytes.
        Region::new(unsafe { Backing::register(self.regions.clone(), start, len, None) })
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
        self.put_span(remote, Action::Copy, unsafe { source_of(pieces) }?, token)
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
        self.put_span(remote, Action::Combine(operation, number), unsafe { source_of(operands) }?, token)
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
        let spans = unsafe { (source_of(operands)?, target_of(results)?) };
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
        let spans = unsafe { (source_of(operands)?, target_of(results)?) };
        self.get_span(remote, Action::CompareSwap(number), spans, token)
    }

    /// Starts a [flush](crate::Worker::flush).
    pub fn flush(&mut self, peer: Endpoint, token: u64) -> Result<Started> {
        let mut guard = self.0.enter()?;
        let op = guard.engine.start_flush(peer, None);
        guard.started(op, token)
    }
}
