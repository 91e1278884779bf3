//! Receives that wait for a message.
//!
//! Masks usually agree on the bits that tell receives apart, so one table on their common bits holds them all. Each
//! class gets its own table only after a lookup has walked a long chain. Sequence numbers then keep the order between
//! the tables.

use std::mem;

use super::{
    Class, SCAN,
    chains::{ChainPosition, Chains},
};
use crate::{
    message::Status,
    protocol::ops::{List, Op, OpRef, Table},
};

/// A receive's own record has its pattern and its links. It is ranked by its `order`, which grows with each one posted.
#[derive(Default)]
pub struct Posted {
    /// Not indexed yet, and all newer than those that are.
    recent: List,
    tables: Vec<Chains>,
    /// Whether each class has its own table. It lasts until the tables are empty.
    is_split: bool,
    /// Emptied tables, kept for their memory.
    spare_tables: Vec<Chains>,
    len: usize,
}

/// An indexed receive, and where it is.
#[derive(Clone, Copy)]
struct Found {
    table: usize,
    place: ChainPosition,
    receive: OpRef,
}

/// A lookup passed many receives that the message does not match.
struct LongChain;

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push(&mut self, ops: &mut Table, receive: OpRef) {
        self.recent.push(ops, receive);
        self.len += 1;
    }

    /// Puts back a receive that is older than others.
    pub fn restore(&mut self, ops: &mut Table, receive: OpRef) {
        self.index_recent(ops);
        self.index(ops, receive);
        self.len += 1;
    }

    /// The oldest receive of all, unless any is [indexed](Self::is_indexed).
    #[inline(always)]
    pub fn oldest(&self) -> Option<OpRef> {
        debug_assert!(!self.is_indexed());
        self.recent.first()
    }

    /// Takes the receive that [`oldest`](Self::oldest) gave.
    #[inline(always)]
    pub fn take_oldest(&mut self, ops: &Table, receive: OpRef) {
        self.recent.remove_first(ops, receive);
        self.len -= 1;
    }

    /// Takes the oldest receive that the message matches.
    #[inline(always)]
    pub fn take(&mut self, ops: &mut Table, status: &Status) -> Option<OpRef> {
        if self.len == 0 {
            return None;
        }
        let receive = self.search(ops, status)?;
        self.len -= 1;
        Some(receive)
    }

    #[inline(always)]
    pub fn is_indexed(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Takes the oldest receive that the message matches, if that is indexed and `accepts` agrees.
    #[inline(always)]
    pub fn take_indexed_if(
        &mut self,
        ops: &mut Table,
        status: &Status,
        accepts: impl FnOnce(&Op) -> bool,
    ) -> Option<OpRef> {
        let found = self.find(ops, status).ok()?.filter(|found| accepts(&ops[found.receive]))?;
        self.unlink(ops, found);
        self.len -= 1;
        Some(found.receive)
    }

    #[inline(never)]
    fn search(&mut self, ops: &mut Table, status: &Status) -> Option<OpRef> {
        if self.is_indexed()
            && let Some(receive) = self.take_indexed(ops, status)
        {
            return Some(receive);
        }
        let ends_scan =
            |&(passed, receive): &(usize, OpRef)| passed == SCAN || ops[receive].pattern.matches(status);
        let (passed, receive) = self.recent.iter(ops).enumerate().find(ends_scan)?;
        if passed == SCAN {
            self.index_recent(ops);
            return self.take_indexed(ops, status);
        }
        self.recent.remove(ops, receive);
        Some(receive)
    }

    fn take_indexed(&mut self, ops: &mut Table, status: &Status) -> Option<OpRef> {
        let Ok(found) = self.find(ops, status) else {
            // In a table of one class, the first of a chain always matches.
            self.index_anew(ops, None);
            return self.take_indexed(ops, status);
        };
        found.inspect(|&found| self.unlink(ops, found)).map(|found| found.receive)
    }

    #[inline(always)]
    fn find(&self, ops: &Table, status: &Status) -> Result<Option<Found>, LongChain> {
        match &self.tables[..] {
            [_] => self.find_in(ops, 0, status),
            _ => self.find_in_all(ops, &{ *status }),
        }
    }

    fn find_in_all(&self, ops: &Table, status: &Status) -> Result<Option<Found>, LongChain> {
        (0..self.tables.len()).try_fold(None, |oldest: Option<Found>, table| {
            let both = oldest.into_iter().chain(self.find_in(ops, table, status)?);
            Ok(both.min_by_key(|found| ops[found.receive].order))
        })
    }

    #[inline(always)]
    fn find_in(&self, ops: &Table, table: usize, status: &Status) -> Result<Option<Found>, LongChain> {
        let chains = &self.tables[table];
        let place = chains.find(ops, chains.class.key(status));
        let (mut next, mut misses_left) = (place.first, 2 * SCAN);
        while let Some(receive) = next {
            if ops[receive].pattern.matches(status) {
                return Ok(Some(Found { table, place, receive }));
            }
            (next, misses_left) = (ops[receive].links.after, misses_left.checked_sub(1).ok_or(LongChain)?);
        }
        Ok(None)
    }

    /// Moves the indexed receives to one table of a common class, or else to one for each class.
    #[cold]
    fn index_anew(&mut self, ops: &mut Table, common: Option<Class>) {
        let tables = mem::take(&mut self.tables);
        let mut all: Vec<_> = tables.iter().flat_map(|table| table.receives(ops)).collect();
        all.sort_unstable_by_key(|&receive| ops[receive].order);
        self.is_split = common.is_none();
        self.tables.extend(common.map(Chains::new));
        all.into_iter().for_each(|receive| self.index(ops, receive));
    }

    /// The table that holds receives of this class.
    #[inline(always)]
    fn table_for(&self, class: Class) -> Option<usize> {
        if self.is_split {
            self.tables.iter().position(|table| table.class == class)
        } else {
            self.tables.first()?.class.serves(class).then_some(0)
        }
    }

    #[cold]
    fn make_table_for(&mut self, ops: &mut Table, class: Class) -> usize {
        match &self.tables[..] {
            [common] if !self.is_split => self.index_anew(ops, Some(common.class.joined(class))),
            _ => {
                let mut table = self.spare_tables.pop().unwrap_or_else(|| Chains::new(class));
                table.class = class;
                self.tables.push(table);
            }
        }
        self.tables.len() - 1
    }

    /// Takes out a receive that is posted.
    pub fn remove(&mut self, ops: &mut Table, receive: OpRef) {
        self.len -= 1;
        let Op { order, pattern, .. } = ops[receive];
        if self.recent.first().is_some_and(|first| ops[first].order <= order) {
            self.recent.remove(ops, receive);
        } else if let Some(table) = self.table_for(Class::of(&pattern)) {
            let chains = &self.tables[table];
            let place = chains.find(ops, chains.class.key_of(&pattern));
            self.unlink(ops, Found { table, place, receive });
        }
    }

    fn index_recent(&mut self, ops: &mut Table) {
        while let Some(receive) = self.recent.pop(ops) {
            self.index(ops, receive);
        }
    }

    #[inline(always)]
    fn index(&mut self, ops: &mut Table, receive: OpRef) {
        let class = Class::of(&ops[receive].pattern);
        let table = self.table_for(class).unwrap_or_else(|| self.make_table_for(ops, class));
        self.tables[table].insert(ops, receive);
    }

    #[inline(always)]
    fn unlink(&mut self, ops: &mut Table, Found { table, place, receive }: Found) {
        let chains = &mut self.tables[table];
        chains.remove(ops, place, receive);
        if chains.is_empty() {
            self.retire(table);
        }
    }

    #[cold]
    fn retire(&mut self, table: usize) {
        let emptied = self.tables.swap_remove(table);
        self.is_split &= !self.tables.is_empty();
        if self.spare_tables.len() < 2 * SCAN {
            self.spare_tables.push(emptied);
        }
    }
}
