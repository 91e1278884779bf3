//! A buffer that a transfer fills from its start, in order.
#![allow(unsafe_code)]

use super::{Payload, Span, View, payload::Unfilled};

pub struct ReceiveBuffer {
    span: Span,
    /// What the span points into, if the library allocated it.
    buffer: Option<Unfilled>,
    /// The bytes that have come. Those past the span's end were dropped.
    filled: usize,
}

impl ReceiveBuffer {
    pub fn in_span(span: Span) -> Self {
        Self { span, buffer: None, filled: 0 }
    }

    /// `None` if the memory cannot be had.
    pub fn allocate(len: usize) -> Option<Self> {
        let buffer = Unfilled::new(len)?;
        // SAFETY: the span and the buffer stay together, and a clone of the span is given up before this value is
        // dropped.
        Some(Self { span: unsafe { buffer.span() }, buffer: Some(buffer), filled: 0 })
    }

    pub fn span(&self) -> &Span {
        &self.span
    }

    pub fn filled(&self) -> usize {
        self.filled
    }

    pub fn is_allocated(&self) -> bool {
        self.buffer.is_some()
    }

    /// Adds a chunk of a transfer of `whole` bytes.
    #[inline]
    pub fn append(&mut self, bytes: View<'_>, whole: usize) {
        self.span.write_chunk(self.filled, bytes, whole);
        self.filled += bytes.len();
    }

    /// # Safety
    /// The span's next `count` bytes must have been written.
    pub unsafe fn advance(&mut self, count: usize) {
        self.filled += count;
    }

    /// Starts again at the first byte.
    pub fn rewind(&mut self) {
        self.filled = 0;
    }

    /// Switches to another buffer, and copies the bytes received so far into it. If bytes that it has room for were
    /// dropped here, it gets nothing more and never becomes a payload.
    pub fn move_to(&mut self, other: Self) {
        let old = std::mem::replace(self, other);
        if old.span.len() < old.filled.min(self.span.len()) {
            *self = Self::in_span(Span::EMPTY);
        }
        old.span.copy_into(0, old.filled, &self.span, 0);
        self.filled = old.filled;
    }

    /// Lets go of the buffer. What comes from now on is only counted.
    pub fn discard(&mut self) {
        (self.span, self.buffer) = (Span::EMPTY, None);
    }

    /// The allocated buffer, if every byte of it has come.
    pub fn into_payload(self) -> Option<Payload> {
        let buffer = self.buffer.filter(|_| self.filled >= self.span.len())?;
        // SAFETY: the buffer was filled in order, up to its end.
        Some(unsafe { buffer.filled() })
    }
}
