//! A buffer that a transfer fills from its start, in order.
#![allow(unsafe_code)]

use std::io;

use super::{Payload, Span, View, payload::Unfilled, staging::Writer};

pub struct ReceiveBuffer {
    /// What is on its way to a span on a device.
    writer: Option<Box<Writer>>,
    /// Why bytes that have come are not in the span.
    failure: Option<io::Error>,
    span: Span,
    /// What the span points into, if the library allocated it.
    buffer: Option<Unfilled>,
    /// The bytes that have come. Those past the span's end were dropped.
    filled: usize,
}

impl ReceiveBuffer {
    pub fn in_span(span: Span) -> Self {
        Self { writer: None, failure: None, span, buffer: None, filled: 0 }
    }

    /// `None` if the memory cannot be had.
    pub fn allocate(len: usize) -> Option<Self> {
        let buffer = Unfilled::new(len)?;
        // SAFETY: the span and the buffer stay together, and a clone of the span is given up before this value is
        // dropped.
        let span = unsafe { buffer.span() };
        Some(Self { buffer: Some(buffer), ..Self::in_span(span) })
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
        let at = self.filled;
        match self.writer() {
            Some(writer) => writer.write(at, bytes, whole),
            None => self.span.write_chunk(at, bytes, whole),
        }
        self.filled += bytes.len();
    }

    #[inline]
    fn writer(&mut self) -> Option<&mut Writer> {
        let new = || Box::new(Writer::new(self.span.clone()));
        self.span.is_on_device().then(|| &mut **self.writer.get_or_insert_with(new))
    }

    /// Lets `read` write up to `len` further bytes of `whole` straight into host memory, if they can go there.
    #[inline(always)]
    pub fn fill_in_place<R>(
        &mut self,
        len: usize,
        whole: usize,
        read: impl FnOnce(Option<&mut Self>) -> R,
    ) -> R {
        let (at, fits) = (self.filled, self.filled + len <= self.span.len());
        let Some(writer) = self.writer() else {
            return read((fits && self.span.has_long_runs()).then_some(self));
        };
        let mut room = fits.then(|| writer.room(at, len, whole)).flatten().map(Self::in_span);
        let (result, count) = (read(room.as_mut()), room.map_or(0, |room| room.filled));
        // SAFETY: a buffer counts only the bytes that were written.
        unsafe { writer.advance(count) };
        self.filled += count;
        result
    }

    /// Waits until all that has come is in the span.
    pub fn settle(&mut self) -> io::Result<()> {
        let written = self.writer.take().map_or(Ok(()), |writer| writer.finish());
        self.failure.take().map_or(written, Err)
    }

    /// # Safety
    /// The span's next `count` bytes must have been written.
    pub unsafe fn advance(&mut self, count: usize) {
        self.filled += count;
    }

    /// Starts again at the first byte.
    pub fn rewind(&mut self) {
        (self.writer, self.failure, self.filled) = (None, None, 0);
    }

    /// Switches to another buffer, and copies the bytes received so far into it. If bytes that it has room for were
    /// dropped here, it gets nothing more and never becomes a payload.
    pub fn move_to(&mut self, other: Self) {
        let mut old = std::mem::replace(self, other);
        if old.span.len() < old.filled.min(self.span.len()) {
            *self = Self::in_span(Span::EMPTY);
        }
        self.failure = old.settle().and_then(|()| old.span.copy_start_into(old.filled, &self.span)).err();
        self.filled = old.filled;
    }

    /// Lets go of the buffer. What comes from now on is only counted.
    pub fn discard(&mut self) {
        *self = Self { filled: self.filled, ..Self::in_span(Span::EMPTY) };
    }

    /// The allocated buffer, if every byte of it has come.
    pub fn into_payload(self) -> Option<Payload> {
        let buffer = self.buffer.filter(|_| self.filled >= self.span.len() && self.failure.is_none())?;
        // SAFETY: the buffer was filled in order, up to its end.
        Some(unsafe { buffer.filled() })
    }
}
