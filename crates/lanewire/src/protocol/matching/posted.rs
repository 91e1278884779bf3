//! Receives that wait for a message.
//!
//! Masks usually agree on the bits that tell receives apart, so one table on their common bits holds them all.
//! Only once that has led a message along a long chain does each class get its own.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use super::{Class, Key, Nearby, SCAN};
use crate::message::{Pattern, Status};

const NONE: u32 = u32::MAX;

/// A receive is named by a small number, and ranked by `order`, which grows with each one posted.
#[derive(Default)]
pub struct Posted {
    /// Not indexed yet, and all newer than those that are.
    recent: VecDeque<(Pattern, u32, u64)>,
    tables: Vec<(Class, HashMap<Key, Chain, Nearby>)>,
    /// Whether each class has its own table. It lasts until the tables are empty.
    is_split: bool,
    /// Emptied tables, kept for their memory.
    spare_tables: Vec<HashMap<Key, Chain, Nearby>>,
    /// By receive: its neighbours among the indexed receives with the same key.
    links: Vec<Link>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Chain {
    first: u32,
    last: u32,
}

#[derive(Clone, Copy)]
struct Link {
    before: u32,
    after: u32,
    order: u64,
    pattern: Pattern,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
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

    /// The oldest receive of all, if it is at hand and the message matches it.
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

    #[inline(never)]
    fn search(&mut self, status: &Status) -> Option<u32> {
        if let Some(receive) = self.take_indexed(status) {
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

    #[inline]
    fn take_indexed(&mut self, status: &Status) -> Option<u32> {
        let mut oldest: Option<(usize, u32)> = None;
        for (at, (class, table)) in self.tables.iter().enumerate() {
            let mut receive = table.get(&class.key(status)).map_or(NONE, |chain| chain.first);
            let mut passed = 0;
            while let Some(link) =
                self.links.get(receive as usize).filter(|link| !link.pattern.matches(status))
            {
                (receive, passed) = (link.after, passed + 1);
                if passed > 2 * SCAN {
                    return self.split_and_take(status);
                }
            }
            if receive != NONE
                && oldest.is_none_or(|(_, other)| {
                    self.links[receive as usize].order < self.links[other as usize].order
                })
            {
                oldest = Some((at, receive));
            }
        }
        let (table, receive) = oldest?;
        self.unlink(table, self.tables[table].0.key(status), receive);
        Some(receive)
    }

    #[cold]
    #[inline(never)]
    fn split_and_take(&mut self, status: &Status) -> Option<u32> {
        self.index_anew(None);
        self.take_indexed(status)
    }

    /// Moves the indexed receives to one table of a common class, or else to one for each class.
    #[cold]
    fn index_anew(&mut self, common: Option<Class>) {
        let mut all = Vec::new();
        for chain in std::mem::take(&mut self.tables).into_iter().flat_map(|(_, table)| table.into_values()) {
            let mut receive = chain.first;
            while let Some(link) = self.links.get(receive as usize) {
                all.push((link.order, receive, link.pattern));
                receive = link.after;
            }
        }
        all.sort_unstable_by_key(|&(order, ..)| order);
        self.is_split = common.is_none();
        self.tables.extend(common.map(|class| (class, HashMap::default())));
        all.into_iter().for_each(|(order, receive, pattern)| self.index(&pattern, receive, order));
    }

    /// The table that holds receives of this class.
    #[inline]
    fn table_for(&self, class: Class) -> Option<usize> {
        self.tables
            .iter()
            .position(|(known, _)| if self.is_split { *known == class } else { known.serves(class) })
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
            self.unlink(table, self.tables[table].0.key_of(pattern), receive as u32);
        }
    }

    fn index_recent(&mut self) {
        while let Some((pattern, receive, order)) = self.recent.pop_front() {
            self.index(&pattern, receive, order);
        }
    }

    #[inline]
    fn index(&mut self, pattern: &Pattern, receive: u32, order: u64) {
        let class = Class::of(pattern);
        let table = self.table_for(class).unwrap_or_else(|| {
            match self.tables[..] {
                [(common, _)] if !self.is_split => self.index_anew(Some(common.joined(class))),
                _ => self.tables.push((class, self.spare_tables.pop().unwrap_or_default())),
            }
            self.tables.len() - 1
        });
        let (key, mut link) = (
            self.tables[table].0.key_of(pattern),
            Link { before: NONE, after: NONE, order, pattern: *pattern },
        );
        if self.links.len() <= receive as usize {
            self.links.resize(receive as usize + 1, link);
        }
        match self.tables[table].1.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert(Chain { first: receive, last: receive })),
            Entry::Occupied(entry) => {
                let chain = entry.into_mut();
                link.before = chain.last;
                while link.before != NONE && self.links[link.before as usize].order > order {
                    (link.after, link.before) = (link.before, self.links[link.before as usize].before);
                }
                *if link.before == NONE {
                    &mut chain.first
                } else {
                    &mut self.links[link.before as usize].after
                } = receive;
                *if link.after == NONE {
                    &mut chain.last
                } else {
                    &mut self.links[link.after as usize].before
                } = receive;
            }
        }
        self.links[receive as usize] = link;
    }

    #[inline]
    fn unlink(&mut self, at: usize, key: Key, receive: u32) {
        let (Link { before, after, .. }, table) = (self.links[receive as usize], &mut self.tables[at].1);
        if before == NONE && after == NONE {
            table.remove(&key);
            if table.is_empty() {
                let (_, mut emptied) = self.tables.swap_remove(at);
                self.is_split &= !self.tables.is_empty();
                if self.spare_tables.len() < 2 * SCAN {
                    emptied.clear();
                    self.spare_tables.push(emptied);
                }
            }
        } else if let Some(chain) = table.get_mut(&key) {
            *if before == NONE { &mut chain.first } else { &mut self.links[before as usize].after } = after;
            *if after == NONE { &mut chain.last } else { &mut self.links[after as usize].before } = before;
        }
    }
}
