//! The types whose values are just their bytes.
#![allow(unsafe_code)]

use std::slice;

/// A type that can be sent and received as its bytes: the integers, the floats, and arrays of them.
///
/// Bytes travel unchanged, so both sides must have the same byte order.
///
/// # Safety
/// The type must have no padding, no pointers and no interior mutability, and every bit pattern must be a
/// value of it. A `#[repr(C)]` struct of elements without gaps qualifies.
pub unsafe trait Element: Copy + Send + Sync + 'static {}

macro_rules! elements {
    ($($number:ty)*) => {$(
        // SAFETY: a primitive number has no padding and no invalid bit pattern.
        unsafe impl Element for $number {}
    )*};
}
elements!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Element, const N: usize> Element for [T; N] {}

#[inline(always)]
pub fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: every byte of an `Element` is initialised, and the borrow carries over.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

#[inline(always)]
pub fn bytes_of_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: as above, and whatever bytes are written make valid elements.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}
