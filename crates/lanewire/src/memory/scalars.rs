//! The types that reductions work on besides Rust's own numbers.
#![allow(unsafe_code)]

use super::Element;
use crate::redaction::impl_format;

/// IEEE 754's float of 16 bits. Equality compares bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Float16(pub u16);

/// The upper 16 bits of an `f32`. Equality compares bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct BFloat16(pub u16);

/// A complex number of two `f32` or two `f64`, laid out as in C and NumPy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

/// A truth value in a byte, of which any but 0 is true. A `bool` is no [`Element`], as a peer could send any byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Bool(pub u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

const INFINITY: u32 = f32::INFINITY.to_bits();
/// What the exponent of a [`Float16`] lacks to be that of an `f32`.
const BIAS: u32 = (127 - 15) << 23;

// The conversions choose among values and do not branch, so that loops over them become vector code.
impl Float16 {
    /// The nearest value, with ties to even.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let bits = value.abs().to_bits();
        let normal = bits.wrapping_sub(BIAS).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13;
        // Floats from 0.5 on are as far apart as the subnormal values, so this addition rounds to one of those.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let finite = if bits < BIAS + (1 << 23) { subnormal } else { normal.min(0x7c00) };
        Self((if bits > INFINITY { 0x7e00 } else { finite } | value.to_bits() >> 16 & 0x8000) as u16)
    }

    /// The same value.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let (sign, rest) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let subnormal = (rest as f32 / (1 << 24) as f32).to_bits();
        let finite = if rest < 0x400 { subnormal } else { (rest << 13) + BIAS };
        f32::from_bits(sign | if rest >= 0x7c00 { rest << 13 | INFINITY } else { finite })
    }
}

impl BFloat16 {
    /// The nearest value, with ties to even.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let bits = value.to_bits();
        Self(if value.is_nan() {
            0x7fc0
        } else {
            (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
        })
    }

    /// The same value.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

impl_format!(Debug for Float16, |self| "{:?}", self.to_f32());
impl_format!(Debug for BFloat16, |self| "{:?}", self.to_f32());

macro_rules! elements {
    ($($type:ty: $name:literal,)*) => {$(
        // SAFETY: it consists of primitive numbers, with no gaps.
        unsafe impl Element for $type {
            const NUMBER: Option<&'static str> = Some($name);
        }
    )*};
}
elements! {
    Float16: "float16", BFloat16: "bfloat16", Complex<f32>: "complex64", Complex<f64>: "complex128", Bool: "bool",
}
