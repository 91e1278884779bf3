//! Memory that two processes copy a long message into, piece by piece.
#![allow(unsafe_code)]

use std::io;

use super::{copy_to_memory, racy_copy, span::BEYOND_CACHES};

/// Memory that a peer has mapped, and whose pages can be taken away from that peer.
pub trait Replaceable: Send + Sync {
    /// Replaces the pages that these bytes lie in by private copies, at the same address. What this process writes to
    /// them meanwhile may be lost.
    ///
    /// # Safety
    /// The bytes must lie in this memory.
    unsafe fn replace_pages(&self, start: *mut u8, len: usize) -> io::Result<()>;
}

/// Copies `len` bytes of a payload of `whole` bytes. They are visible to whoever sees this thread's next release.
///
/// # Safety
/// As for [`racy_copy`].
#[inline]
pub unsafe fn copy_piece(from: *const u8, to: *mut u8, len: usize, whole: usize) {
    // SAFETY: the caller promises the same.
    unsafe { if whole >= BEYOND_CACHES { copy_to_memory(from, to, len) } else { racy_copy(from, to, len) } }
}
