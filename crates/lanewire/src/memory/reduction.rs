//! The loops that combine arrays in a reduction. Each is compiled twice on x86-64, and the processor decides which runs.
#![allow(unsafe_code)]

#[cfg(all(test, not(loom)))]
mod tests;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};
use std::ops::{Add, Div, Mul};

use super::{Arithmetic, BFloat16, Bool, Complex, Element, Float16, Operation};

/// The elements that a loop takes at a time. It reads them all before it writes any, so it need not check for overlap.
const BLOCK: usize = 16;

/// The arrays of one step of a reduction.
#[derive(Clone, Copy)]
pub struct Operands {
    pub left: *const u8,
    pub right: *const u8,
    /// It may be `left` or `right`.
    pub into: *mut u8,
    /// Null, or a second place for the result. It may be `left` or `right` too.
    pub echo: *mut u8,
    /// The number of elements.
    pub count: usize,
    /// How many members' values are combined in each operand already.
    pub weights: [u32; 2],
    /// How many members there are.
    pub members: u32,
}

/// A type that an [`Operation`] can reduce: a [`Number`](crate::Number), [`Float16`], [`BFloat16`], [`Complex`] or [`Bool`].
pub trait Reducible: Element + Kernels {}

impl<T: Element + Kernels> Reducible for T {}

/// Seals [`Reducible`], as it cannot be named outside.
pub trait Kernels {
    #[doc(hidden)]
    fn has_operation(operation: Operation) -> bool;

    /// Gives the same bits on every processor.
    ///
    /// # Safety
    /// Each array must hold `count` elements, at any alignment. Two arrays must be the same or apart.
    #[doc(hidden)]
    unsafe fn reduce(operation: Operation, operands: &Operands);
}

/// Combines the arrays element by element.
///
/// # Safety
/// As for [`Kernels::reduce`].
#[inline(always)]
pub unsafe fn zip<T: Copy>(operands: &Operands, combine: impl Fn(T, T) -> T) {
    let on_block = |mut left: [T; BLOCK], right: [T; BLOCK]| {
        for at in 0..BLOCK {
            left[at] = combine(left[at], right[at]);
        }
        left
    };
    // A block of large elements could overflow the stack.
    let blocks = if size_of::<T>() <= 16 { operands.count / BLOCK } else { 0 };
    // SAFETY: the caller vouches for the arrays, and the ranges cover them once.
    unsafe {
        if blocks != 0 {
            zip_range(operands, 0..blocks, on_block);
        }
        zip_range(operands, blocks * BLOCK..operands.count, &combine);
    }
}

/// # Safety
/// The arrays must hold the `T`s with these indexes.
#[inline(always)]
unsafe fn zip_range<T: Copy>(
    operands: &Operands,
    range: std::ops::Range<usize>,
    combine: impl Fn(T, T) -> T,
) {
    let Operands { left, right, into, echo, .. } = *operands;
    let (left, right, into, echo) = (left.cast::<T>(), right.cast::<T>(), into.cast::<T>(), echo.cast::<T>());
    for at in range {
        // SAFETY: the caller vouches for the index.
        unsafe {
            let result = combine(left.add(at).read_unaligned(), right.add(at).read_unaligned());
            into.add(at).write_unaligned(result);
            if !echo.is_null() {
                echo.add(at).write_unaligned(result);
            }
        }
    }
}

/// Whether it pays to use AVX2 and F16C, and the processor has them.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn has_vectors(operands: &Operands) -> bool {
    operands.count >= BLOCK && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// As [`zip`], with the processor's vector instructions.
///
/// # Safety
/// As for [`Kernels::reduce`].
#[inline(always)]
unsafe fn zip_vectors<T: Copy>(operands: &Operands, combine: impl Fn(T, T) -> T) {
    #[cfg(target_arch = "x86_64")]
    if has_vectors(operands) {
        #[target_feature(enable = "avx2")]
        unsafe fn with_avx2<T: Copy>(operands: &Operands, combine: impl Fn(T, T) -> T) {
            // SAFETY: the caller vouches for the arrays.
            unsafe { zip(operands, combine) }
        }
        // SAFETY: as above, and the processor has the feature.
        return unsafe { with_avx2(operands, combine) };
    }
    // SAFETY: the caller vouches for the arrays.
    unsafe { zip(operands, combine) }
}

/// Each listed operation gets a vector loop of its own, and the others share a slower one.
macro_rules! integers {
    ($($type:ty: $($listed:ident)*;)*) => {$(
        impl Kernels for $type {
            #[inline]
            fn has_operation(operation: Operation) -> bool {
                operation != Operation::Average
            }

            unsafe fn reduce(operation: Operation, operands: &Operands) {
                let apply = <$type>::combined;
                // SAFETY: the caller vouches for the arrays.
                unsafe {
                    match operation {
                        $(Operation::$listed => zip_vectors(operands, |a, b| apply(a, Operation::$listed, b)),)*
                        other => zip(operands, |a, b| apply(a, other, b)),
                    }
                }
            }
        }
    )*};
}
integers! {
    u8: Sum Min Max And Or Xor LogicalAnd LogicalOr;
    i8: Sum Min Max;
    u16: Sum Min Max;
    i16: Sum Min Max;
    u32: Sum Product Min Max And Or Xor;
    i32: Sum Product Min Max And Or Xor;
    u64: Sum Product Min Max And Or Xor;
    i64: Sum Product Min Max And Or Xor;
    usize: Sum;
    isize: Sum;
}

trait Float: Arithmetic + From<f32> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// Which NaN an instruction gives depends on the processor, and on the order in which the compiler has put its operands.
    /// So all NaNs become one.
    fn canonical(self) -> Self;

    fn ratio(numerator: u32, denominator: u32) -> Self;
}

#[inline(always)]
fn apply<F: Float>(left: F, operation: Operation, right: F) -> F {
    match operation {
        Operation::Sum | Operation::Product => left.combined(operation, right).canonical(),
        _ => left.combined(operation, right),
    }
}

/// A partial average is the sum of its values, divided by the next power of two from their number. So it rounds as the sum
/// would, and never overflows.
#[inline(always)]
fn average<F: Float>(&Operands { weights, members, .. }: &Operands) -> impl Fn(F, F) -> F {
    let total = weights[0] + weights[1];
    let [left, right] = weights.map(|weight| F::ratio(weight.next_power_of_two(), total.next_power_of_two()));
    let divisor = if total == members { F::ratio(total, total.next_power_of_two()) } else { 1.0.into() };
    #[inline(always)]
    move |a, b| ((a * left + b * right) / divisor).canonical()
}

/// # Safety
/// As for [`Kernels::reduce`].
#[inline(always)]
unsafe fn zip_bfloat16(operands: &Operands, combine: impl Fn(f32, f32) -> f32) {
    // SAFETY: the caller vouches for the arrays.
    unsafe {
        zip_vectors(
            operands,
            #[inline(always)]
            |a: BFloat16, b: BFloat16| BFloat16::from_f32(combine(a.to_f32(), b.to_f32())),
        )
    }
}

/// # Safety
/// As for [`Kernels::reduce`].
#[inline(always)]
unsafe fn zip_float16(operands: &Operands, combine: impl Fn(f32, f32) -> f32) {
    let (combine, mut done) = (|a, b| combine(a, b).canonical(), 0);
    #[cfg(target_arch = "x86_64")]
    if has_vectors(operands) {
        #[target_feature(enable = "avx2,f16c")]
        unsafe fn with_f16c(operands: &Operands, combine: impl Fn(f32, f32) -> f32) {
            use std::mem::transmute;
            // SAFETY: the caller vouches for the arrays, and a vector is just its floats.
            unsafe {
                zip_range(operands, 0..operands.count / 8, |left: __m128i, right| {
                    let mut left = transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(left));
                    let right = transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(right));
                    for at in 0..8 {
                        left[at] = combine(left[at], right[at]);
                    }
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute::<[f32; 8], __m256>(left))
                })
            }
        }
        // SAFETY: as above, and the processor has the features.
        unsafe { with_f16c(operands, combine) };
        done += operands.count / 8 * 8;
    }
    let on_one = |a: Float16, b: Float16| Float16::from_f32(combine(a.to_f32(), b.to_f32()));
    // SAFETY: the caller vouches for the arrays.
    unsafe { zip_range(operands, done..operands.count, on_one) }
}

macro_rules! floats {
    ($($type:ty: $zip:ident as $wide:ty,)*) => {$(
        impl Kernels for $type {
            #[inline]
            fn has_operation(operation: Operation) -> bool {
                !operation.is_bitwise()
            }

            unsafe fn reduce(operation: Operation, operands: &Operands) {
                let apply = apply::<$wide>;
                // SAFETY: the caller vouches for the arrays.
                unsafe {
                    match operation {
                        Operation::Sum => $zip(operands, |a, b| apply(a, Operation::Sum, b)),
                        Operation::Product => $zip(operands, |a, b| apply(a, Operation::Product, b)),
                        Operation::Min => $zip(operands, |a, b| apply(a, Operation::Min, b)),
                        Operation::Max => $zip(operands, |a, b| apply(a, Operation::Max, b)),
                        Operation::Average => $zip(operands, average::<$wide>(operands)),
                        other => $zip(operands, |a, b| apply(a, other, b)),
                    }
                }
            }
        }
    )*};
}
floats! {
    f32: zip_vectors as f32, f64: zip_vectors as f64, Float16: zip_float16 as f32, BFloat16: zip_bfloat16 as f32,
}

macro_rules! wide_floats {
    ($($type:ident)*) => {$(
        impl Float for $type {
            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }

            fn ratio(numerator: u32, denominator: u32) -> Self {
                numerator as Self / denominator as Self
            }
        }

        impl Kernels for Complex<$type> {
            #[inline]
            fn has_operation(operation: Operation) -> bool {
                use Operation::*;
                matches!(operation, Sum | Product | Average | Replace | Keep)
            }

            unsafe fn reduce(operation: Operation, operands: &Operands) {
                let product = |a: Self, b: Self| Self {
                    re: (a.re * b.re - a.im * b.im).canonical(),
                    im: (a.re * b.im + a.im * b.re).canonical(),
                };
                // SAFETY: the caller vouches for the arrays, whose elements are two floats each.
                unsafe {
                    match operation {
                        Operation::Product => zip_vectors(operands, product),
                        _ => $type::reduce(operation, &Operands { count: 2 * operands.count, ..*operands }),
                    }
                }
            }
        }
    )*};
}
wide_floats!(f32 f64);

impl Kernels for Bool {
    #[inline]
    fn has_operation(operation: Operation) -> bool {
        operation != Operation::Average
    }

    unsafe fn reduce(operation: Operation, operands: &Operands) {
        use Operation::*;
        let logical = match operation {
            Sum | Max | Or => LogicalOr,
            Product | Min | And => LogicalAnd,
            Xor => LogicalXor,
            other => other,
        };
        // SAFETY: the caller vouches for the arrays.
        unsafe { u8::reduce(logical, operands) }
    }
}
