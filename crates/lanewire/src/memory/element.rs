//! The types whose values are just their bytes.
#![allow(unsafe_code)]

use std::{any, slice};

/// A type that can be sent and received as its bytes: the integers, the floats, and arrays of them.
///
/// Bytes travel unchanged, so both sides must have the same byte order.
///
/// # Safety
/// The type must have no padding, no pointers and no interior mutability, and every bit pattern must be a
/// value of it. A `#[repr(C)]` struct of elements without gaps qualifies.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// For a primitive number or an array of such, NumPy's name for the number.
    #[doc(hidden)]
    const NUMBER: Option<&'static str> = None;

    /// The name by which collectives compare the type. An array has that of its elements.
    #[doc(hidden)]
    #[inline(always)]
    fn type_name() -> &'static str {
        Self::NUMBER.unwrap_or(any::type_name::<Self>())
    }
}

macro_rules! elements {
    ($($number:ty: $name:literal,)*) => {$(
        // SAFETY: a primitive number has no padding and no invalid bit pattern.
        unsafe impl Element for $number {
            const NUMBER: Option<&'static str> = Some($name);
        }
    )*};
}
elements! {
    u8: "uint8", u16: "uint16", u32: "uint32", u64: "uint64", u128: "uint128", usize: "uint64",
    i8: "int8", i16: "int16", i32: "int32", i64: "int64", i128: "int128", isize: "int64",
    f32: "float32", f64: "float64",
}

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Element, const N: usize> Element for [T; N] {
    const NUMBER: Option<&'static str> = T::NUMBER;

    #[inline(always)]
    fn type_name() -> &'static str {
        T::type_name()
    }
}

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
