//! Read access to bytes that may be writable by a peer, and the copy routine for small messages.
#![allow(unsafe_code)]

use std::{hint, marker::PhantomData, ptr};

use super::lines::{LINE, copy_and_take, copy_by_lines};

/// Bytes that can be copied out but never lent as a slice, because a peer may be able to write them. Only one that
/// breaks the protocol does, and then tears a payload, on which nothing is decided until it has been copied.
#[derive(Clone, Copy)]
pub struct View<'a> {
    start: *const u8,
    /// The length, and [`FLAGS`]. A third word would keep every small message's view out of registers.
    extent: usize,
    borrow: PhantomData<&'a [u8]>,
}

const UNCACHED: usize = 1 << (usize::BITS - 1);
const TAKEN: usize = UNCACHED >> 1;
/// The flag bits that select a copy routine other than the plain one.
const FLAGS: usize = UNCACHED | TAKEN;

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned(u64);

impl<'a> View<'a> {
    /// # Safety
    /// The bytes must be initialised, and stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start, extent: len, borrow: PhantomData }
    }

    /// The same bytes, marked as being in no cache, which selects another copy routine.
    #[inline(always)]
    pub fn uncached(self) -> Self {
        Self { extent: self.extent | UNCACHED, ..self }
    }

    /// The same bytes, whose lines are to leave other cores' caches as they are copied.
    ///
    /// # Safety
    /// The bytes must also be writable, and no other thread of this process may use them.
    #[inline(always)]
    pub unsafe fn taken(self) -> Self {
        Self { extent: self.extent | TAKEN, ..self }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.extent & !FLAGS
    }

    #[inline(always)]
    pub fn start(self) -> *const u8 {
        self.start
    }

    /// The first `count` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split(self, count: usize) -> (Self, Self) {
        let count = count.min(self.len());
        (
            Self { extent: self.extent & FLAGS | count, ..self },
            Self { start: self.start.wrapping_add(count), extent: self.extent - count, ..self },
        )
    }

    /// The little-endian word at this index, or 0 past the end.
    #[inline(always)]
    pub fn word(self, index: usize) -> u64 {
        if index >= self.len() / 8 {
            return 0;
        }
        // SAFETY: the word lies inside the view. The read is volatile, so that the value that was checked is the one used.
        u64::from_le(unsafe { self.start.add(index * 8).cast::<Unaligned>().read_volatile() }.0)
    }

    /// Does for a [`taken`](Self::taken) view what [`copy_to`](Self::copy_to) would, once it was read in another way.
    #[inline(always)]
    pub fn take_lines(self) {
        if self.extent & TAKEN != 0 {
            for at in (0..self.len()).step_by(LINE).map(|at| self.start.wrapping_add(at).cast_mut()) {
                // SAFETY: the byte lies in the view, which is writable, and it keeps its value.
                unsafe { at.write_volatile(at.read_volatile()) };
            }
        }
    }

    /// Copies as many bytes as fit.
    #[inline(always)]
    pub fn copy_into(self, to: &mut [u8]) {
        // SAFETY: the view is cut to the slice's length, and an exclusive slice cannot overlap it.
        unsafe { self.split(to.len()).0.copy_to(to.as_mut_ptr()) }
    }

    /// # Safety
    /// `to` must be writable for the view's length, and not overlap it.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: *mut u8) {
        // SAFETY: the view is readable, and writable if it is to be taken. The caller vouches for the rest.
        unsafe {
            match self.extent & FLAGS {
                0 => copy(self.start, to, self.len()),
                TAKEN => copy_and_take(self.start.cast_mut(), to, self.len()),
                _ => copy_by_lines(self.start, to, self.len()),
            }
        }
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: no address space holds so long a slice. Saying so lets the compiler drop the test of the flag bits.
        unsafe { hint::assert_unchecked(bytes.len() < TAKEN) };
        Self { start: bytes.as_ptr(), extent: bytes.len(), borrow: PhantomData }
    }
}

/// `memcpy`, without the call for the lengths at which the call would cost more than the copy.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `N` bytes, which may overlap.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: both blocks lie within the `len` bytes.
        unsafe {
            ptr::copy_nonoverlapping(from, to, N);
            ptr::copy_nonoverlapping(from.add(len - N), to.add(len - N), N);
        }
    }
    // SAFETY: each arm touches only the `len` bytes for which the caller vouches.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            both_ends::<8>(from, to, len);
        } else if len.wrapping_sub(16) <= 16 {
            both_ends::<16>(from, to, len);
        } else if len > 64 {
            ptr::copy_nonoverlapping(from, to, len);
        } else if len >= 32 {
            both_ends::<32>(from, to, len);
        } else if len >= 4 {
            both_ends::<4>(from, to, len);
        } else if len != 0 {
            both_ends::<1>(from, to, len);
            both_ends::<1>(from, to, len / 2 + 1);
        }
    }
}
