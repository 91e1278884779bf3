//! How a reduction combines two arrays.
#![allow(unsafe_code)]

use super::ledger::mix;
use crate::{
    error::{Error, Result},
    memory::{Element, Operands, Operation, Reducible, zip},
};

/// The operator of a reduction: an [`Operation`], a user-defined function `Fn(T, T) -> T`, or a [`NamedFunction`].
///
/// A function must be associative, and the same at every rank. It need not be commutative: its left operand
/// comes from the lower ranks. Every member computes the whole reduction with its own function. If the results differ,
/// the reduction fails at every member.
pub trait Combine<T: Element>: Fold<T> {}

impl<T: Element, C: Fold<T>> Combine<T> for C {}

/// The implementation of [`Combine`]. It cannot be named outside the crate, which seals that trait.
pub trait Fold<T>: Send {
    #[doc(hidden)]
    const IS_USER_DEFINED: bool = false;

    /// Whether ranks can tell only from their results that they use the same operator.
    #[doc(hidden)]
    const IS_ANONYMOUS: bool = false;

    #[doc(hidden)]
    fn digest_of_name(&self) -> u32 {
        0
    }

    #[doc(hidden)]
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// A code that ranks compare, to check that they use the same operator.
    #[doc(hidden)]
    fn code(&self) -> u8;

    /// Whether operands may be combined in any order.
    #[doc(hidden)]
    fn is_commutative(&self) -> bool {
        false
    }

    /// A user's function is never inlined: two copies of the code could order the operands of a float instruction
    /// differently, and ranks would then disagree on the sign of a zero or the bits of a NaN.
    ///
    /// # Safety
    /// Each array must hold `count` elements, at any alignment. Two arrays must be the same or apart.
    #[doc(hidden)]
    unsafe fn fold(&self, operands: &Operands);
}

impl<T: Reducible> Fold<T> for Operation {
    #[inline]
    fn check(&self) -> Result<()> {
        if T::has_operation(*self) { Ok(()) } else { Err(misapplied(*self, T::type_name())) }
    }

    #[inline]
    fn code(&self) -> u8 {
        *self as u8
    }

    #[inline]
    fn is_commutative(&self) -> bool {
        !matches!(self, Self::Replace | Self::Keep)
    }

    #[inline]
    unsafe fn fold(&self, operands: &Operands) {
        // SAFETY: the caller vouches for the arrays.
        unsafe { T::reduce(*self, operands) }
    }
}

#[cold]
fn misapplied(operation: Operation, element: &str) -> Error {
    let why = match operation {
        Operation::Average => "is for floats and complex numbers",
        _ if operation.is_bitwise() => "is bitwise",
        _ => "is for real numbers",
    };
    Error::invalid(format!("{operation:?} {why}, and does not apply to {element}"))
}

impl<T: Element, F: Fn(T, T) -> T + Send> Fold<T> for F {
    const IS_USER_DEFINED: bool = true;
    const IS_ANONYMOUS: bool = true;

    fn code(&self) -> u8 {
        ANONYMOUS_FUNCTION
    }

    #[inline(never)]
    unsafe fn fold(&self, operands: &Operands) {
        // SAFETY: the caller vouches for the arrays.
        unsafe { zip(operands, self) }
    }
}

/// The codes of users' functions follow those of the operations.
const ANONYMOUS_FUNCTION: u8 = Operation::ALL.len() as u8;
pub const NAMED_FUNCTION: u8 = ANONYMOUS_FUNCTION + 1;

/// A reduction's function that members compare by its name, as they compare an [`Operation`].
///
/// They then share the work, so it is as fast as an `Operation` for long arrays and large groups. Give the same name only
/// to the same function.
///
/// ```
/// # let mut job = lanewire::Job::from_env()?;
/// # let world = job.world()?;
/// let complex_sum = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
/// let mut values = vec![[1.0, 2.0]; 1 << 20];
/// world.allreduce(&mut job, &mut values, lanewire::NamedFunction::new("complex sum", complex_sum))?;
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct NamedFunction<F> {
    digest: u32,
    function: F,
}

impl<F> NamedFunction<F> {
    /// Names a function `Fn(T, T) -> T`.
    pub fn new(name: &str, function: F) -> Self {
        Self { digest: name.bytes().fold(1, |digest, byte| mix(digest, byte.into())) as u32, function }
    }
}

impl<T: Element, F: Fn(T, T) -> T + Send> Fold<T> for NamedFunction<F> {
    const IS_USER_DEFINED: bool = true;

    fn digest_of_name(&self) -> u32 {
        self.digest
    }

    fn code(&self) -> u8 {
        NAMED_FUNCTION
    }

    unsafe fn fold(&self, operands: &Operands) {
        // SAFETY: the caller vouches for the arrays.
        unsafe { self.function.fold(operands) }
    }
}

/// Whether two ranks' functions have given the same elements. Floats may differ in what a compiler or a maths library
/// is free to choose: the bits of a NaN, the sign of a zero and the rounding.
pub fn are_same_results<T: Element>(ours: &[u8], theirs: &[u8]) -> bool {
    fn are_close<const N: usize>([ours, theirs]: [&[u8]; 2], read: fn([u8; N]) -> f64, epsilon: f64) -> bool {
        let mut pairs =
            ours.as_chunks().0.iter().zip(theirs.as_chunks().0).map(|(a, b)| (read(*a), read(*b)));
        pairs.all(|(a, b)| a == b || a.is_nan() && b.is_nan() || (a / b - 1.0).abs() <= 16.0 * epsilon)
    }
    match T::NUMBER {
        Some("float32" | "complex64") => {
            are_close([ours, theirs], |bytes| f32::from_ne_bytes(bytes).into(), f32::EPSILON.into())
        }
        Some("float64" | "complex128") => are_close([ours, theirs], f64::from_ne_bytes, f64::EPSILON),
        _ => ours == theirs,
    }
}

/// For the collectives that only move data.
pub struct Nothing;

impl<T> Fold<T> for Nothing {
    fn code(&self) -> u8 {
        0
    }

    fn is_commutative(&self) -> bool {
        true
    }

    unsafe fn fold(&self, _: &Operands) {}
}
