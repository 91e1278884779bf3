//! Where the records of operations lie. Each has a fixed address for as long as its table lives, so that lists and
//! requests reach it without a look-up.
#![allow(unsafe_code)]

use std::{
    ops::{Index, IndexMut},
    panic::{RefUnwindSafe, UnwindSafe},
    ptr::NonNull,
};

use super::Op;

/// The address of a record. It stays the same when the record is used for another operation.
///
/// It must be used only with the table that made it. An engine has one table for good, so only code that keeps an
/// address outside the engine can get that wrong. That is a request, which checks its worker first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpRef(NonNull<Op>);

// SAFETY: an address gives no access to its record. Only a borrow of the table does.
unsafe impl Send for OpRef {}
// SAFETY: as above.
unsafe impl Sync for OpRef {}
impl UnwindSafe for OpRef {}
impl RefUnwindSafe for OpRef {}

/// Owns the records, by their index. It never gives one up.
#[derive(Default)]
pub struct Table(Vec<NonNull<Op>>);

// SAFETY: the table owns its records, and they may move to another thread.
unsafe impl Send for Table where Op: Send {}

impl Table {
    /// The record's id must have the table's length as its index.
    pub(super) fn push(&mut self, op: Op) -> OpRef {
        self.0.push(NonNull::from(Box::leak(Box::new(op))));
        self.at(self.len() - 1)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn at(&self, index: usize) -> OpRef {
        OpRef(self.0[index])
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<OpRef> {
        self.0.get(index).copied().map(OpRef)
    }
}

impl Index<OpRef> for Table {
    type Output = Op;

    #[inline(always)]
    fn index(&self, at: OpRef) -> &Op {
        // SAFETY: the record is this table's, and every reference to a record borrows the table.
        let op = unsafe { at.0.as_ref() };
        debug_assert_eq!(self.get(op.id.index()), Some(at));
        op
    }
}

impl IndexMut<OpRef> for Table {
    #[inline(always)]
    fn index_mut(&mut self, mut at: OpRef) -> &mut Op {
        debug_assert_eq!(self.get(self[at].id.index()), Some(at));
        // SAFETY: as above.
        unsafe { at.0.as_mut() }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: `push` made each pointer from a box.
        drop(self.0.iter().map(|op| unsafe { Box::from_raw(op.as_ptr()) }).collect::<Vec<_>>());
    }
}
