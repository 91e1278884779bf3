//! Applies atomics to arrays, which need not be contiguous in their region.
#![allow(unsafe_code)]

use super::Rights;
use crate::{
    memory::{Arithmetic, NumberType, Operation, Source, Span, with_number},
    os::verbs::Atomic,
    wire::access::Action,
};

/// The most bytes that one fetching atomic works on.
pub const MAX_FETCH: usize = 8 << 10;

/// Calls `visit(element, position)` for each element of the bytes `from..from + len`.
#[inline(always)]
fn for_each_element<T>(target: &Span, from: usize, len: usize, mut visit: impl FnMut(*mut T, usize)) {
    let mut position = 0;
    target.for_each_run(from, len, |start, len| {
        for offset in (0..len).step_by(size_of::<T>()) {
            visit(start.wrapping_add(offset).cast(), position + offset);
        }
        position += len;
    });
}

#[inline(always)]
fn number_at<T: Arithmetic + crate::memory::Element>(bytes: &[u8], position: usize) -> T {
    // SAFETY: the slice has the number's size, and every bit pattern is a valid number.
    unsafe { bytes[position..][..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
}

/// Combines whole operands into the target's elements from position `at` on.
///
/// # Safety
/// The target must be shared memory that is aligned for the type, and `at` a multiple of its size.
pub unsafe fn combine(target: &Span, at: usize, operation: Operation, number: NumberType, operands: &[u8]) {
    with_number!(number, T => for_each_element::<T>(target, at, operands.len(), |element, position| {
        // SAFETY: the element lies in the target.
        unsafe { T::update(element, operation, number_at(operands, position)) };
    }));
}

/// Runs a fetching atomic on all of the target, and leaves the old values in `values`. Its operands must be
/// as long as [`Action::operand_len`] says.
///
/// # Safety
/// The target must be shared memory that is aligned for the action's type.
pub unsafe fn fetch(target: &Span, action: Action, operands: Source<'_>, values: &mut Vec<u8>) {
    let len = target.len();
    values.clear();
    operands.append_to(values);
    let Some(number) = action.number() else { return };
    with_number!(number, T => for_each_element::<T>(target, 0, len, |element, position| {
        let operand = number_at(values, position);
        // SAFETY: the element lies in the target.
        let old = unsafe {
            match action {
                Action::Combine(operation, _) => T::update(element, operation, operand),
                _ => T::compare_swap(element, operand, number_at(values, len + position)),
            }
        };
        values[position..][..size_of::<T>()].copy_from_slice(&old.to_ne_bytes());
    }));
    values.truncate(len);
}

/// The adapter's form of an atomic on `len` bytes, if it has one.
pub fn adapter_atomic(action: Action, len: usize, operands: Source<'_>) -> Option<Atomic> {
    let is_one_word = matches!(action.number()?, NumberType::I64 | NumberType::U64) && len == 8;
    let mut words = [0u64; 2];
    (is_one_word && operands.len() == action.operand_len(len)).then_some(())?;
    // SAFETY: one atomic on a word has at most two words of operands.
    unsafe { operands.copy_to(words.as_mut_ptr().cast()) };
    match action {
        Action::Combine(Operation::Sum, _) => Some(Atomic::Add(words[0])),
        Action::CompareSwap(_) => Some(Atomic::CompareSwap { expected: words[0], new: words[1] }),
        _ => None,
    }
}

impl Action {
    /// The right that a key must grant for this action.
    #[inline]
    pub fn right(self, is_put: bool) -> Rights {
        match self.number() {
            Some(_) => Rights::ATOMIC,
            None if is_put => Rights::WRITE,
            None => Rights::READ,
        }
    }
}
