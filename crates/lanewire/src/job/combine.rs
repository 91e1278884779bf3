//! How a reduction combines two arrays.
#![allow(unsafe_code)]

use crate::{
    error::Result,
    memory::{Element, Number, Operation},
};

/// What a reduction combines with: an [`Operation`], or a function `Fn(T, T) -> T` of the user's.
///
/// A function must be associative. It need not be commutative: its left operand comes from the lower ranks.
pub trait Combine<T: Element>: Fold<T> {}

impl<T: Element, C: Fold<T>> Combine<T> for C {}

/// Seals [`Combine`], as it cannot be named outside.
pub trait Fold<T>: Send {
    #[doc(hidden)]
    const IS_USERS: bool;

    #[doc(hidden)]
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// # Safety
    /// The three arrays must hold `count` elements, at any alignment. `into` is one of the other two.
    #[doc(hidden)]
    unsafe fn fold(&self, left: *const T, right: *const T, into: *mut T, count: usize);
}

/// # Safety
/// As for [`Fold::fold`].
#[inline(always)]
unsafe fn zip<T>(left: *const T, right: *const T, into: *mut T, count: usize, combine: impl Fn(T, T) -> T) {
    // With the place that is written named as an operand too, the compiler can use vectors.
    // SAFETY: every index is below `count`.
    unsafe {
        if left == into.cast_const() {
            (0..count).for_each(|at| {
                into.add(at)
                    .write_unaligned(combine(into.add(at).read_unaligned(), right.add(at).read_unaligned()))
            });
        } else {
            (0..count).for_each(|at| {
                into.add(at)
                    .write_unaligned(combine(left.add(at).read_unaligned(), into.add(at).read_unaligned()))
            });
        }
    }
}

impl<T: Number> Fold<T> for Operation {
    const IS_USERS: bool = false;

    #[inline]
    fn check(&self) -> Result<()> {
        Operation::check(*self, T::TYPE)
    }

    #[inline]
    unsafe fn fold(&self, left: *const T, right: *const T, into: *mut T, count: usize) {
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            match *self {
                Self::Sum => zip(left, right, into, count, |a, b| a.combined(Self::Sum, b)),
                Self::Min => zip(left, right, into, count, |a, b| a.combined(Self::Min, b)),
                Self::Max => zip(left, right, into, count, |a, b| a.combined(Self::Max, b)),
                other => zip(left, right, into, count, |a, b| a.combined(other, b)),
            }
        }
    }
}

impl<T: Element, F: Fn(T, T) -> T + Send> Fold<T> for F {
    const IS_USERS: bool = true;

    unsafe fn fold(&self, left: *const T, right: *const T, into: *mut T, count: usize) {
        // SAFETY: the caller vouches for the arrays.
        unsafe { zip(left, right, into, count, self) }
    }
}

/// For the collectives that only move data.
pub struct Nothing;

impl<T> Fold<T> for Nothing {
    const IS_USERS: bool = false;

    unsafe fn fold(&self, _: *const T, _: *const T, _: *mut T, _: usize) {}
}
