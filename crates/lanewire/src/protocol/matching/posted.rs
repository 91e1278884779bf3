//! Receives that wait for a message.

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
            if let Some(chain) = table.get(&class.key(status))
                && oldest.is_none_or(|(_, other)| {
                    self.links[chain.first as usize].order < self.links[other as usize].order
                })
            {
                oldest = Some((at, chain.first));
            }
        }
        let (table, receive) = oldest?;
        self.unlink(table, self.tables[table].0.key(status), receive);
        Some(receive)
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
        if let Some(table) = self.tables.iter().position(|(class, _)| *class == Class::of(pattern)) {
            self.unlink(table, Key::of(pattern), receive as u32);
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
        let table = self.tables.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
            self.tables.push((class, self.spare_tables.pop().unwrap_or_default()));
            self.tables.len() - 1
        });
        let mut link = Link { before: NONE, after: NONE, order };
        if self.links.len() <= receive as usize {
            self.links.resize(receive as usize + 1, link);
        }
        match self.tables[table].1.entry(Key::of(pattern)) {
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
