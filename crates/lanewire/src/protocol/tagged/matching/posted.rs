//! Receives that wait for a message.
//!
//! Masks usually agree on the bits that tell receives apart, so one table on their common bits holds them all. Each
//! class gets its own table only after a lookup has walked a long chain. Sequence numbers then keep the order between
//! the tables.

use std::collections::VecDeque;

use super::{
    Class, SCAN,
    chains::{ChainEntry, ChainPosition, Chains},
};
use crate::message::{Pattern, Status};

/// A receive is named by a small number, and ranked by `order`, which grows with each one posted.
#[derive(Default)]
pub struct Posted {
    /// Not indexed yet, and all newer than those that are.
    recent: VecDeque<(Pattern, u32, u64)>,
    tables: Vec<Chains>,
    /// Whether each class has its own table. It lasts until the tables are empty.
    is_split: bool,
    /// Emptied tables, kept for their memory.
    spare_tables: Vec<Chains>,
    /// The chain entries, indexed by receive.
    entries: Vec<ChainEntry>,
    len: usize,
}

/// An indexed receive, and where it is.
#[derive(Clone, Copy)]
struct Found {
    table: usize,
    place: ChainPosition,
    receive: u32,
}

/// A lookup passed many receives that the message does not match.
struct LongChain;

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether there is exactly one receive, and it is not indexed.
    #[inline(always)]
    pub fn is_sole(&self) -> bool {
        self.len == 1 && self.recent.len() == 1
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: usize, order: u64) {
        self.recent.push_back((pattern, receive as u32, order));
        self.len += 1;
    }

    /// Puts back a receive that is older than others.
    pub fn restore(&mut self, pattern: Pattern, receive: usize, order: u64) {
        self.index_recent();
        self.index(&pattern, receive as u32, order);
        self.len += 1;
    }

    /// The oldest receive of all, if none is indexed and the message matches it.
    #[inline(always)]
    pub fn oldest_if_it_matches(&self, status: &Status) -> Option<usize> {
        let (pattern, receive, _) = self.recent.front()?;
        (self.tables.is_empty() && pattern.matches(status)).then_some(*receive as usize)
    }

    /// Takes the receive that [`oldest_if_it_matches`](Self::oldest_if_it_matches) gave.
    #[inline(always)]
    pub fn take_oldest(&mut self) {
        self.recent.pop_front();
        self.len -= 1;
    }

    /// Takes the oldest receive that the message matches.
    #[inline(always)]
    pub fn take(&mut self, status: &Status) -> Option<usize> {
        if self.len == 0 {
            return None;
        }
        let receive = self.search(status)?;
        self.len -= 1;
        Some(receive as usize)
    }

    #[inline(always)]
    pub fn is_indexed(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Takes the oldest receive that the message matches, if that is indexed and `accepts` agrees.
    #[inline(always)]
    pub fn take_indexed_if(&mut self, status: &Status, accepts: impl FnOnce(usize) -> bool) -> Option<usize> {
        let found = self.find(status).ok()?.filter(|found| accepts(found.receive as usize))?;
        self.unlink(found);
        self.len -= 1;
        Some(found.receive as usize)
    }

    #[inline(never)]
    fn search(&mut self, status: &Status) -> Option<u32> {
        if self.is_indexed()
            && let Some(receive) = self.take_indexed(status)
        {
            return Some(receive);
        }
        match self.recent.iter().take(SCAN).position(|(pattern, ..)| pattern.matches(status)) {
            Some(at) => self.recent.remove(at).map(|(_, receive, _)| receive),
            None if self.recent.len() <= SCAN => None,
            None => {
                self.index_recent();
                self.take_indexed(status)
            }
        }
    }

    fn take_indexed(&mut self, status: &Status) -> Option<u32> {
        let Ok(found) = self.find(status) else {
            // In a table of one class, the first of a chain always matches.
            self.index_anew(None);
            return self.take_indexed(status);
        };
        found.inspect(|&found| self.unlink(found)).map(|found| found.receive)
    }

    #[inline(always)]
    fn find(&self, status: &Status) -> Result<Option<Found>, LongChain> {
        match &self.tables[..] {
            [_] => self.find_in(0, status),
            _ => self.find_in_all(status),
        }
    }

    fn find_in_all(&self, status: &Status) -> Result<Option<Found>, LongChain> {
        (0..self.tables.len()).try_fold(None, |oldest: Option<Found>, table| {
            let both = oldest.into_iter().chain(self.find_in(table, status)?);
            Ok(both.min_by_key(|found| self.entries[found.receive as usize].order))
        })
    }

    #[inline(always)]
    fn find_in(&self, table: usize, status: &Status) -> Result<Option<Found>, LongChain> {
        let chains = &self.tables[table];
        let place = chains.find(&self.entries, chains.class.key(status));
        let (mut receive, mut misses_left) = (place.first, 2 * SCAN);
        while let Some(entry) = self.entries.get(receive as usize) {
            if entry.pattern.matches(status) {
                return Ok(Some(Found { table, place, receive }));
            }
            (receive, misses_left) = (entry.after, misses_left.checked_sub(1).ok_or(LongChain)?);
        }
        Ok(None)
    }

    /// Moves the indexed receives to one table of a common class, or else to one for each class.
    #[cold]
    fn index_anew(&mut self, common: Option<Class>) {
        let tables = std::mem::take(&mut self.tables);
        let receives = tables.iter().flat_map(|table| table.receives(&self.entries));
        let mut all: Vec<_> = receives.map(|receive| (receive, self.entries[receive as usize])).collect();
        all.sort_unstable_by_key(|(_, entry)| entry.order);
        self.is_split = common.is_none();
        self.tables.extend(common.map(Chains::new));
        all.into_iter().for_each(|(receive, entry)| self.index(&entry.pattern, receive, entry.order));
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
    fn make_table_for(&mut self, class: Class) -> usize {
        match &self.tables[..] {
            [common] if !self.is_split => self.index_anew(Some(common.class.joined(class))),
            _ => {
                let mut table = self.spare_tables.pop().unwrap_or_else(|| Chains::new(class));
                table.class = class;
                self.tables.push(table);
            }
        }
        self.tables.len() - 1
    }

    /// Takes out a receive that is posted with this pattern.
    pub fn remove(&mut self, pattern: &Pattern, receive: usize) {
        self.len -= 1;
        let newest = self.recent.iter().rev().take(SCAN).position(|&(_, other, _)| other as usize == receive);
        if let Some(from_end) = newest {
            self.recent.remove(self.recent.len() - 1 - from_end);
            return;
        }
        self.index_recent();
        if let Some(table) = self.table_for(Class::of(pattern)) {
            let chains = &self.tables[table];
            let place = chains.find(&self.entries, chains.class.key_of(pattern));
            self.unlink(Found { table, place, receive: receive as u32 });
        }
    }

    fn index_recent(&mut self) {
        let mut recent = std::mem::take(&mut self.recent);
        for (pattern, receive, order) in &recent {
            self.index(pattern, *receive, *order);
        }
        recent.clear();
        self.recent = recent;
    }

    #[inline(always)]
    fn index(&mut self, pattern: &Pattern, receive: u32, order: u64) {
        let (class, entry) = (Class::of(pattern), ChainEntry::new(*pattern, order));
        let table = self.table_for(class).unwrap_or_else(|| self.make_table_for(class));
        match self.entries.get_mut(receive as usize) {
            Some(known) => *known = entry,
            None => self.entries.resize(receive as usize + 1, entry),
        }
        self.tables[table].insert(&mut self.entries, receive);
    }

    #[inline(always)]
    fn unlink(&mut self, Found { table, place, receive }: Found) {
        let chains = &mut self.tables[table];
        chains.remove(&mut self.entries, place, receive);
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
