//! The bytes that a stream's parser has been given and has not cut yet.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

/// It lies in the reader and not on the stack, so that reading can go on after a handler has called `exit`.
pub struct Unparsed(MaybeUninit<&'static [u8]>);

impl Default for Unparsed {
    fn default() -> Self {
        Self(MaybeUninit::new(&[]))
    }
}

impl Unparsed {
    /// Gives the slice that the parser shortens.
    #[inline(always)]
    pub fn start<'a, 'b>(&'a mut self, bytes: &'b [u8]) -> &'a mut &'b [u8] {
        // SAFETY: only the lifetime changes, and no safe code reads the field once that has ended.
        unsafe { &mut *ptr::from_mut(&mut self.0).cast::<MaybeUninit<&[u8]>>() }.write(bytes)
    }

    /// # Safety
    /// The bytes that were last given to [`start`](Self::start) must still be borrowed.
    pub unsafe fn to_vec(&self) -> Vec<u8> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.0.assume_init() }.to_vec()
    }
}
