//! Received bytes that the program may keep, and gives back by their address alone.

use std::{
    alloc::{self, Layout},
    mem::ManuallyDrop,
    ptr::NonNull,
    slice,
};

/// A copy of some bytes, with a value of type `T` just before them.
pub struct Bytes<T>(NonNull<Prefix<T>>);

struct Prefix<T> {
    value: T,
    len: usize,
    /// That of the whole allocation, in which the bytes come last.
    layout: Layout,
}

// SAFETY: it owns its allocation.
unsafe impl<T: Send> Send for Bytes<T> {}

impl Bytes<()> {
    /// `fill` gets that many zeros.
    pub fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        // SAFETY: the bytes are initialised first, and have no other user.
        unsafe {
            let bytes = Self::uninit((), len, 1);
            bytes.start().write_bytes(0, len);
            fill(slice::from_raw_parts_mut(bytes.start(), len));
            bytes
        }
    }
}

impl<T> Bytes<T> {
    /// `alignment` must be a power of two.
    pub fn new(value: T, bytes: &[u8], alignment: usize) -> Self {
        // SAFETY: the copy initialises all of the new allocation's bytes.
        unsafe {
            let copy = Self::uninit(value, bytes.len(), alignment);
            copy.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            copy
        }
    }

    /// # Safety
    /// The caller must initialise the bytes.
    unsafe fn uninit(value: T, len: usize, alignment: usize) -> Self {
        let alignment = alignment.max(align_of::<Prefix<T>>()).max(16);
        let offset = size_of::<Prefix<T>>().next_multiple_of(alignment);
        let layout =
            Layout::from_size_align(offset + len, alignment).expect("the bytes are in memory already");
        // SAFETY: the layout is not empty, and has room for an aligned prefix before the bytes.
        unsafe {
            let start = NonNull::new(alloc::alloc(layout))
                .unwrap_or_else(|| alloc::handle_alloc_error(layout))
                .add(offset);
            let prefix = start.cast::<Prefix<T>>().sub(1);
            prefix.write(Prefix { value, len, layout });
            Self(prefix)
        }
    }

    pub fn value(&self) -> &T {
        // SAFETY: it owns the prefix.
        unsafe { &self.0.as_ref().value }
    }

    pub fn value_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut self.0.as_mut().value }
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: it owns that many bytes.
        unsafe { slice::from_raw_parts(self.start(), self.0.as_ref().len) }
    }

    /// Passes the bytes to the program.
    pub fn into_raw(self) -> *mut u8 {
        ManuallyDrop::new(self).start()
    }

    /// # Safety
    /// `start` must be that of bytes of this type. Only one owner may drop them.
    pub unsafe fn from_raw(start: *mut u8) -> Self {
        // SAFETY: their prefix lies just before them.
        Self(unsafe { NonNull::new_unchecked(start.cast::<Prefix<T>>().sub(1)) })
    }
}

impl<T> Drop for Bytes<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the prefix, and the allocation ends with the bytes.
        unsafe {
            let Prefix { len, layout, .. } = self.0.read();
            alloc::dealloc(self.start().add(len).sub(layout.size()), layout);
        }
    }
}
