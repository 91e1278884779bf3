//! The payload of one outgoing frame.
#![allow(unsafe_code)]

use super::{Span, View};

/// Bytes to be copied into a frame: a slice, or part of a transfer.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    View(View<'a>),
    Part { span: &'a Span, from: usize, len: usize },
}

impl<'a> Source<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Self {
        Self::View(bytes.into())
    }

    #[inline(always)]
    pub fn whole(span: &'a Span) -> Self {
        Self::Part { span, from: 0, len: span.len() }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::View(view) => view.len(),
            Self::Part { len, .. } => len,
        }
    }

    #[inline(always)]
    pub fn is_on_device(self) -> bool {
        matches!(self, Self::Part { span, .. } if span.is_on_device())
    }

    /// Where the bytes start, if they are one run.
    #[inline(always)]
    pub fn run(self) -> Option<*const u8> {
        match self {
            Self::View(view) => Some(view.start()),
            Self::Part { span, from, len } => span.private_run(from, len),
        }
    }

    /// # Safety
    /// `to` must be writable for the source's length, and not overlap it.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: *mut u8) {
        // SAFETY: the caller vouches for `to`.
        unsafe {
            match self {
                Self::View(view) => view.copy_to(to),
                Self::Part { span, from, len } => span.read(from, len, to),
            }
        }
    }

    #[inline(always)]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len());
        // SAFETY: the vector has room for the copy, which initialises that many bytes.
        unsafe {
            self.copy_to(bytes.as_mut_ptr().add(bytes.len()));
            bytes.set_len(bytes.len() + self.len());
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}
