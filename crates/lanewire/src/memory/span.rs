//! The engine's handle on a buffer that somebody else keeps alive.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use super::{Layout, View, copy, layout::Shape};

/// The bytes of one transfer, in order. Making a span is the unsafe step; every access is then kept within it.
#[derive(Clone)]
pub struct Span {
    base: *mut u8,
    len: usize,
    shape: Option<Arc<Shape>>,
}

// SAFETY: whoever makes a span vouches for its memory on any thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { base: ptr::dangling_mut(), len: 0, shape: None };

    /// # Safety
    /// While the span or a clone is in use, on whichever thread, the bytes must stay allocated. If it is used
    /// as a source they must be initialised and unchanged; if as a target, writable and used by nothing else.
    #[inline(always)]
    pub unsafe fn new(base: *const u8, len: usize) -> Self {
        Self { base: base.cast_mut(), len, shape: None }
    }

    /// # Safety
    /// As for [`Span::new`], for each byte of the layout, counted from `base`.
    #[inline]
    pub unsafe fn laid_out(base: *const u8, layout: &Layout) -> Self {
        Self {
            base: base.cast_mut().wrapping_add(layout.offset),
            len: layout.len(),
            shape: layout.shape.clone(),
        }
    }

    /// # Safety
    /// As for [`Span::new`], for each piece.
    pub unsafe fn of_pieces(pieces: impl IntoIterator<Item = (*const u8, usize)>) -> crate::Result<Self> {
        let layout = Layout::blocks(pieces.into_iter().map(|(start, len)| (start.expose_provenance(), len)))?;
        // SAFETY: the offsets are the pieces' addresses.
        Ok(unsafe { Self::laid_out(ptr::null(), &layout) })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its runs are long enough to hand to the kernel one by one.
    pub fn has_long_runs(&self) -> bool {
        self.shape.as_ref().is_none_or(|shape| shape.typical_run(self.len) >= 2048)
    }

    /// Calls `visit(start, len)` for each run of the bytes `from..from + len` that lies within the span.
    #[inline(always)]
    pub fn for_each_run(&self, from: usize, len: usize, mut visit: impl FnMut(*mut u8, usize)) {
        let len = len.min(self.len.saturating_sub(from));
        // A list of pieces has no common allocation, so addresses are formed anew.
        let at = |offset| ptr::with_exposed_provenance_mut(self.base.expose_provenance() + offset);
        match &self.shape {
            _ if len == 0 => {}
            None => visit(at(from), len),
            Some(shape) => shape.for_each_run(from, len, |offset, len| visit(at(offset), len)),
        }
    }

    /// Writes `bytes` from position `at` on. What does not fit is left out.
    #[inline(always)]
    pub fn write(&self, at: usize, bytes: View<'_>) {
        if self.shape.is_none() && at == 0 && bytes.len() <= self.len {
            // SAFETY: the bytes fit, and the span's maker vouched that nothing else uses them.
            unsafe { bytes.copy_to(self.base) }
        } else {
            self.scatter(at, bytes);
        }
    }

    fn scatter(&self, at: usize, mut bytes: View<'_>) {
        self.for_each_run(at, bytes.len(), |start, len| {
            let (run, rest) = bytes.split(len);
            // SAFETY: the run lies within the span.
            unsafe { run.copy_to(start) };
            bytes = rest;
        });
    }

    /// Copies the bytes `from..from + len`, which must lie within the span, to `to`.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes, and not overlap the span.
    #[inline]
    pub unsafe fn read(&self, from: usize, len: usize, mut to: *mut u8) {
        assert!(from <= self.len && len <= self.len - from);
        self.for_each_run(from, len, |start, len| {
            // SAFETY: the runs lie within the span, and add up to the length for which the caller vouches.
            unsafe {
                copy(start, to, len);
                to = to.add(len);
            }
        });
    }

    /// Copies this span's first `len` bytes, which must have been written, to the start of `target`.
    pub fn copy_prefix(&self, len: usize, target: &Self) {
        let mut at = 0;
        self.for_each_run(0, len, |start, len| {
            // SAFETY: the run lies within the span, among the bytes that were written.
            target.write(at, unsafe { View::new(start, len) });
            at += len;
        });
    }
}
