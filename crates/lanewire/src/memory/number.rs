//! The numbers that atomics and reductions work on, and what can be done to them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::{
    Reducible,
    narrow::{AtomicU8, AtomicU16, AtomicU32},
};
use crate::error::{Error, Result};

/// How an atomic or a reduction combines a value with an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product. Integers wrap.
    Product,
    /// The lesser. It is a NaN if either is, and -0 is less than 0.
    Min,
    /// The greater. It is a NaN if either is, and 0 is greater than -0.
    Max,
    /// Bitwise and, of integers.
    And,
    /// Bitwise or, of integers.
    Or,
    /// Bitwise exclusive or, of integers.
    Xor,
    /// 1 if neither is 0, else 0.
    LogicalAnd,
    /// 0 if both are 0, else 1.
    LogicalOr,
    /// 1 if exactly one is 0, else 0.
    LogicalXor,
    /// The operand. A fetching atomic with it is a swap.
    Replace,
    /// The value. A fetching atomic with it is an atomic read.
    Keep,
    /// The sum of all members' values, divided by their number. It is for reductions of floats and complex numbers, and
    /// does not overflow where the sum would.
    Average,
}

impl Operation {
    /// In the order of their codes on the wire.
    pub(crate) const ALL: [Self; 13] = {
        use Operation::*;
        [Sum, Product, Min, Max, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor, Replace, Keep, Average]
    };

    /// Whether the operation exists as an atomic of this type. The bitwise ones do not for floats, and `Average` never does.
    #[inline]
    pub fn applies_to(self, number: NumberType) -> bool {
        self != Self::Average && !(self.is_bitwise() && matches!(number, NumberType::F32 | NumberType::F64))
    }

    #[inline]
    pub(crate) fn is_bitwise(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Xor)
    }

    #[inline]
    pub(crate) fn check(self, number: NumberType) -> Result<()> {
        if self.applies_to(number) { Ok(()) } else { Err(self.misapplied(number)) }
    }

    #[cold]
    fn misapplied(self, number: NumberType) -> Error {
        Error::invalid(match self {
            Self::Average => "Average is for reductions, and is no atomic".into(),
            _ => format!("{self:?} is bitwise, and does not apply to {number:?}"),
        })
    }
}

/// Names a [`Number`] at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its type")]
pub enum NumberType {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

/// Runs `$body` with `$T` standing for the type that `$number` names.
macro_rules! with_number {
    ($number:expr, $T:ident => $body:expr) => {
        $crate::memory::with_number!(@ $number, $T, $body,
            I8 i8 U8 u8 I16 i16 U16 u16 I32 i32 U32 u32 I64 i64 U64 u64 F32 f32 F64 f64)
    };
    (@ $number:expr, $T:ident, $body:expr, $($name:ident $type:ident)*) => {
        match $number {
            $($crate::memory::NumberType::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_number;

impl NumberType {
    /// In the order of their codes on the wire.
    pub(crate) const ALL: [Self; 10] = {
        use NumberType::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64]
    };

    /// The size of one number, in bytes.
    #[inline]
    pub fn size(self) -> usize {
        with_number!(self, T => size_of::<T>())
    }
}

/// An integer of up to 64 bits, or a float.
pub trait Number: Reducible + Default + PartialEq + Arithmetic {
    /// Its name at run time.
    const TYPE: NumberType;
}

/// Seals [`Number`], as it cannot be named outside.
pub trait Arithmetic: Copy {
    /// An operation that does not apply to the type keeps the value.
    #[doc(hidden)]
    fn combined(self, operation: Operation, operand: Self) -> Self;

    /// Gives the value that was there.
    ///
    /// # Safety
    /// `at` must be aligned and writable, and be reached only by atomics and racy copies.
    #[doc(hidden)]
    unsafe fn update(at: *mut Self, operation: Operation, operand: Self) -> Self;

    /// Compares bits, and gives the value that was there.
    ///
    /// # Safety
    /// As for `update`.
    #[doc(hidden)]
    unsafe fn compare_swap(at: *mut Self, expected: Self, new: Self) -> Self;
}

macro_rules! number {
    ($type:ident, $name:ident, $atomic:ident, $bits:ident, $is_integer:literal,
     |$a:ident, $b:ident| { $($own:pat => $result:expr,)* }) => {
        impl Number for $type {
            const TYPE: NumberType = NumberType::$name;
        }

        impl Arithmetic for $type {
            #[inline(always)]
            fn combined(self, operation: Operation, operand: Self) -> Self {
                let ($a, $b, zero) = (self, operand, Self::default());
                match operation {
                    $($own => $result,)*
                    Operation::LogicalAnd => u8::from($a != zero && $b != zero) as Self,
                    Operation::LogicalOr => u8::from($a != zero || $b != zero) as Self,
                    Operation::LogicalXor => u8::from(($a != zero) != ($b != zero)) as Self,
                    Operation::Replace => $b,
                    _ => $a,
                }
            }

            #[inline(always)]
            unsafe fn update(at: *mut Self, operation: Operation, operand: Self) -> Self {
                let to_bits = |value: Self| $bits::from_ne_bytes(value.to_ne_bytes());
                let from_bits = |bits: $bits| Self::from_ne_bytes(bits.to_ne_bytes());
                // SAFETY: the caller vouches for the place.
                let atomic = unsafe { $atomic::from_ptr(at.cast()) };
                from_bits(match operation {
                    Operation::Sum if $is_integer => atomic.fetch_add(to_bits(operand), SeqCst),
                    Operation::Replace => atomic.swap(to_bits(operand), SeqCst),
                    Operation::Keep => atomic.load(SeqCst),
                    _ => {
                        let next = |old| Some(to_bits(from_bits(old).combined(operation, operand)));
                        atomic.fetch_update(SeqCst, SeqCst, next).unwrap_or_else(|old| old)
                    }
                })
            }

            #[inline(always)]
            unsafe fn compare_swap(at: *mut Self, expected: Self, new: Self) -> Self {
                let [expected, new] = [expected, new].map(|value| $bits::from_ne_bytes(value.to_ne_bytes()));
                // SAFETY: the caller vouches for the place.
                let atomic = unsafe { $atomic::from_ptr(at.cast()) };
                let old = atomic.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old);
                Self::from_ne_bytes(old.to_ne_bytes())
            }
        }
    };
}

macro_rules! integers {
    ($($type:ident $name:ident $atomic:ident $bits:ident,)*) => {$(
        number!($type, $name, $atomic, $bits, true, |a, b| {
            Operation::Sum => a.wrapping_add(b),
            Operation::Product => a.wrapping_mul(b),
            Operation::Min => a.min(b),
            Operation::Max => a.max(b),
            Operation::And => a & b,
            Operation::Or => a | b,
            Operation::Xor => a ^ b,
        });
    )*};
}

macro_rules! floats {
    ($($type:ident $name:ident $atomic:ident $bits:ident,)*) => {$(
        // IEEE 754's minimum and maximum. Equal operands differ at most in the sign of a zero.
        number!($type, $name, $atomic, $bits, false, |a, b| {
            Operation::Sum => a + b,
            Operation::Product => a * b,
            Operation::Min => {
                let least = if a < b || a.is_nan() { a } else { b };
                $type::from_bits(least.to_bits() | if a == b { a.to_bits() } else { 0 })
            },
            Operation::Max => {
                let greatest = if a > b || a.is_nan() { a } else { b };
                $type::from_bits(greatest.to_bits() & if a == b { a.to_bits() } else { !0 })
            },
        });
    )*};
}

integers! {
    i8 I8 AtomicU8 u8, u8 U8 AtomicU8 u8, i16 I16 AtomicU16 u16, u16 U16 AtomicU16 u16,
    i32 I32 AtomicU32 u32, u32 U32 AtomicU32 u32, i64 I64 AtomicU64 u64, u64 U64 AtomicU64 u64,
    isize I64 AtomicU64 u64, usize U64 AtomicU64 u64,
}
floats! { f32 F32 AtomicU32 u32, f64 F64 AtomicU64 u64, }
