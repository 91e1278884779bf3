//! Message buffers that the library allocates.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
};

use super::{Element, Source, Span};
use crate::redaction::impl_format;

const ALIGNMENT: usize = 64;

/// The bytes of a message, owned and aligned to 64 bytes.
pub struct Payload(Unfilled);

impl Payload {
    /// The bytes as elements, or `None` if their number is no multiple of the element's size.
    pub fn as_slice_of<T: Element>(&self) -> Option<&[T]> {
        // SAFETY: any initialised bytes are valid elements.
        let (before, elements, after) = unsafe { self.align_to() };
        (before.is_empty() && after.is_empty()).then_some(elements)
    }

    /// `None` if the memory cannot be had.
    pub(crate) fn copy_of(bytes: Source<'_>) -> Option<Self> {
        let buffer = Unfilled::new(bytes.len())?;
        // SAFETY: the buffer has exactly this length, so the copy fills it.
        unsafe { bytes.copy_to(buffer.start.as_ptr()) };
        Some(Self(buffer))
    }

    /// The first `len` bytes of a span in any kind of memory. `None` also if its device fails.
    pub(crate) fn copy_of_span(span: &Span, len: usize) -> Option<Self> {
        let buffer = Unfilled::new(len.min(span.len()))?;
        // SAFETY: the span is not kept, and a copy that succeeds has filled it.
        span.copy_start_into(len, &unsafe { buffer.span() }).ok().map(|()| Self(buffer))
    }
}

impl From<&[u8]> for Payload {
    fn from(bytes: &[u8]) -> Self {
        Self::copy_of(Source::of(bytes))
            .unwrap_or_else(|| alloc::handle_alloc_error(Layout::for_value(bytes)))
    }
}

impl Clone for Payload {
    fn clone(&self) -> Self {
        Self::from(&**self)
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Payload {}

impl Default for Payload {
    fn default() -> Self {
        Self(Unfilled::EMPTY)
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: a payload owns its bytes, and is made only from a buffer that was filled.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Payload {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Payload {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl_format!(Debug for Payload, |self| "Payload({} bytes)", self.len());

/// An allocation whose bytes are still arriving.
pub struct Unfilled {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its allocation, as a `Box<[u8]>` does.
unsafe impl Send for Unfilled {}
// SAFETY: as above.
unsafe impl Sync for Unfilled {}

impl Unfilled {
    const EMPTY: Self = Self { start: NonNull::new(ptr::without_provenance_mut(ALIGNMENT)).unwrap(), len: 0 };

    /// `None` if the memory cannot be had.
    pub fn new(len: usize) -> Option<Self> {
        if len == 0 {
            return Some(Self::EMPTY);
        }
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(Layout::from_size_align(len, ALIGNMENT).ok()?) };
        Some(Self { start: NonNull::new(start)?, len })
    }

    /// # Safety
    /// The span must not be used once this buffer is dropped or has become a payload that is in use.
    pub unsafe fn span(&self) -> Span {
        // SAFETY: the caller keeps the allocation alive.
        unsafe { Span::new(self.start.as_ptr(), self.len) }
    }

    /// # Safety
    /// Every byte must have been written.
    pub unsafe fn filled(self) -> Payload {
        Payload(self)
    }
}

impl Drop for Unfilled {
    fn drop(&mut self) {
        if self.len != 0 {
            // SAFETY: `new` allocated it with this layout.
            unsafe {
                alloc::dealloc(self.start.as_ptr(), Layout::from_size_align_unchecked(self.len, ALIGNMENT))
            };
        }
    }
}
