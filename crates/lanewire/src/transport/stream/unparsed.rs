//! The input that a stream's parser has not consumed yet.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

/// The rest of the parser's input. It is stored in the reader and not on the stack, so that the exit hook can
/// resume parsing after a handler has called `exit`.
pub struct Unparsed(MaybeUninit<&'static [u8]>);

impl Default for Unparsed {
    fn default() -> Self {
        Self(MaybeUninit::new(&[]))
    }
}

impl Unparsed {
    /// Stores new input, and returns the slice that the parser advances.
    #[inline(always)]
    pub fn start<'a, 'b>(&'a mut self, bytes: &'b [u8]) -> &'a mut &'b [u8] {
        // SAFETY: only the lifetime changes, and no safe code reads the field once that has ended.
        unsafe { &mut *ptr::from_mut(&mut self.0).cast::<MaybeUninit<&[u8]>>() }.write(bytes)
    }

    /// # Safety
    /// The bytes that were last given to [`start`](Self::start) must still be borrowed.
    pub unsafe fn to_vec(&self) -> Vec<u8> {
        // SAFETY: the caller guarantees that the bytes are still borrowed.
        unsafe { self.0.assume_init() }.to_vec()
    }
}
