//! Lists that are threaded through the records of operations, so that joining one copies nothing and never allocates.

use std::iter;

use super::{OpRef, Table};

/// An operation's neighbours. It is in one list at a time, to which these fields then belong.
#[derive(Clone, Copy, Default)]
pub struct Links {
    pub before: Option<OpRef>,
    pub after: Option<OpRef>,
    /// For a list that is one of several in a hash bucket.
    pub sibling: Option<OpRef>,
}

/// A queue of operations. Taking the first one does not touch the next, so the first one's `before` means nothing.
#[derive(Default)]
pub struct List {
    first: Option<OpRef>,
    last: Option<OpRef>,
}

impl List {
    #[inline(always)]
    pub fn first(&self) -> Option<OpRef> {
        self.first
    }

    #[inline(always)]
    pub fn push(&mut self, table: &mut Table, op: OpRef) {
        let (last, links) = (self.last.replace(op), &mut table[op].links);
        (links.before, links.after) = (last, None);
        match last {
            Some(last) => table[last].links.after = Some(op),
            None => self.first = Some(op),
        }
    }

    #[inline(always)]
    pub fn pop(&mut self, table: &Table) -> Option<OpRef> {
        self.first.inspect(|&first| self.remove_first(table, first))
    }

    /// The operation must be the first.
    #[inline(always)]
    pub fn remove_first(&mut self, table: &Table, op: OpRef) {
        self.first = table[op].links.after;
        if self.first.is_none() {
            self.last = None;
        }
    }

    /// The operation must be in this list.
    pub fn remove(&mut self, table: &mut Table, op: OpRef) {
        let Links { before, after, .. } = table[op].links;
        let Some(before) = before.filter(|_| self.first != Some(op)) else {
            return self.remove_first(table, op);
        };
        table[before].links.after = after;
        match after {
            Some(after) => table[after].links.before = Some(before),
            None => self.last = Some(before),
        }
    }

    pub fn iter<'a>(&self, table: &'a Table) -> impl Iterator<Item = OpRef> + use<'a> {
        iter::successors(self.first, |&op| table[op].links.after)
    }
}
