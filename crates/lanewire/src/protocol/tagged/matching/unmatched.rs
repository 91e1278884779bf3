//! Messages that wait for a receive.
//!
//! They lie in one vector in the order of arrival, and a message that is taken leaves a hole. So an index is
//! only ever appended to: it learns of new messages when it is asked, and of holes when it meets them.
//!
//! Masks usually agree on the bits that tell messages apart, so one index on their common bits serves them all. A class
//! gets its own only after a lookup has walked a long chain.

use std::mem;

use super::{Class, MatchKey, Nearby, SCAN};
use crate::{
    message::{Endpoint, Pattern, Status},
    protocol::receive::Body,
};

const NONE: u32 = u32::MAX;
/// Past this many classes, each new one displaces the index that was used longest ago.
const MAX_INDEXES: usize = 16;
/// A vector this short is not worth compacting or shrinking.
const MODEST: usize = 1 << 16;

/// A tagged message that has arrived, with or without its payload.
pub struct Arrival {
    /// Grows with each message that a worker gets.
    pub order: u64,
    pub status: Status,
    pub body: Body,
    /// Whether the sender spent credit on it, which returns to the budget when it is taken.
    pub is_charged: bool,
}

impl Arrival {
    #[inline]
    fn is_hole(&self) -> bool {
        matches!(self.body, Body::Gone)
    }
}

#[derive(Default)]
pub struct Unmatched {
    entries: Vec<Arrival>,
    /// Messages that were put back after compaction had removed their holes. They join the entries together, before the
    /// next search.
    returned: Vec<Arrival>,
    /// There are only holes before this position.
    first: usize,
    len: usize,
    /// A bit for each position that is known to be a hole. Looking at the entry itself would be a cache miss.
    holes: Vec<u64>,
    common: Option<Index>,
    indexes: Vec<Index>,
    searches: u64,
    hasher: Nearby,
}

/// A hash table of positions. Each chain is in the order of arrival, so its first match is the oldest.
struct Index {
    class: Class,
    /// The first and the last position of each chain. Empty until the index is built.
    buckets: Vec<[u32; 2]>,
    /// By position: the next in its chain. Entries past its end are not indexed yet.
    next: Vec<u32>,
    last_used: u64,
}

impl Unmatched {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn push(&mut self, arrival: Arrival) {
        self.entries.push(arrival);
        self.len += 1;
    }

    /// Puts a message back in its old place.
    pub fn restore(&mut self, arrival: Arrival) {
        self.len += 1;
        let Ok(at) = self.entries.binary_search_by_key(&arrival.order, |entry| entry.order) else {
            return self.returned.push(arrival);
        };
        for index in self.common.iter_mut().chain(&mut self.indexes) {
            index.relink(at, &arrival.status, &self.hasher);
        }
        if let Some(bits) = self.holes.get_mut(at / 64) {
            *bits &= !(1 << (at % 64));
        }
        (self.entries[at], self.first) = (arrival, self.first.min(at));
    }

    #[inline(always)]
    fn settle(&mut self) {
        if !self.returned.is_empty() {
            self.merge_returned();
        }
    }

    #[cold]
    fn merge_returned(&mut self) {
        self.entries.extend(mem::take(&mut self.returned));
        self.compact();
        self.entries.sort_by_key(|entry| entry.order);
    }

    /// The position of the oldest message that matches.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        self.settle();
        let waiting = &self.entries[self.first..];
        match waiting.first() {
            Some(oldest) if pattern.matches(&oldest.status) => Some(self.first),
            Some(_) if waiting.len() > SCAN => self.search(pattern),
            _ => waiting
                .iter()
                .position(|entry| !entry.is_hole() && pattern.matches(&entry.status))
                .map(|at| self.first + at),
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<usize> {
        let class = Class::of(pattern);
        let waiting =
            Waiting { entries: &self.entries, holes: &self.holes, first: self.first, hasher: &self.hasher };
        let at = match self.indexes.iter().position(|index| index.class == class) {
            Some(at) => at,
            None => {
                let common = self.common.get_or_insert_with(|| Index::new(class));
                if !common.class.serves(class) {
                    *common = Index::new(common.class.joined(class));
                }
                if let Ok(found) =
                    common.find(waiting, pattern, if common.class == class { usize::MAX } else { 2 * SCAN })
                {
                    return found;
                }
                self.add_index(class);
                return self.search(pattern);
            }
        };
        self.searches += 1;
        self.indexes[at].last_used = self.searches;
        self.indexes[at].find(waiting, pattern, usize::MAX).ok()?
    }

    fn add_index(&mut self, class: Class) {
        if self.indexes.len() == MAX_INDEXES {
            self.indexes.sort_unstable_by_key(|index| u64::MAX - index.last_used);
            self.indexes.pop();
        }
        self.indexes.push(Index::new(class));
    }

    pub fn position_of(&mut self, order: u64) -> Option<usize> {
        self.settle();
        self.entries
            .binary_search_by_key(&order, |entry| entry.order)
            .ok()
            .filter(|&at| !self.entries[at].is_hole())
    }

    #[inline]
    pub fn at(&mut self, position: usize) -> &mut Arrival {
        &mut self.entries[position]
    }

    /// Takes a message out. Other positions are invalid after this.
    #[inline]
    pub fn take(&mut self, position: usize) -> Arrival {
        let entry = &mut self.entries[position];
        let arrival = Arrival { body: mem::replace(&mut entry.body, Body::Gone), ..*entry };
        self.len -= 1;
        if self.len > SCAN {
            if self.holes.len() <= position / 64 {
                self.holes.resize(position / 64 + 1, 0);
            }
            self.holes[position / 64] |= 1 << (position % 64);
        }
        while self.entries.get(self.first).is_some_and(Arrival::is_hole) {
            self.first += 1;
        }
        // Compacting invalidates the indexes, so it waits until holes cost real memory or time.
        let tolerated = if self.entries.len() < MODEST { 16 * self.len + 256 } else { 2 * self.len };
        if self.len == 0 || self.entries.len() > tolerated {
            self.compact();
        }
        arrival
    }

    fn compact(&mut self) {
        self.entries.retain(|entry| !entry.is_hole());
        self.first = 0;
        if self.entries.capacity() > MODEST {
            self.entries.shrink_to(2 * self.len);
            (self.common, self.indexes, self.holes) = Default::default();
        }
        self.forget_positions();
    }

    #[inline]
    fn forget_positions(&mut self) {
        self.holes.clear();
        self.common.iter_mut().chain(&mut self.indexes).for_each(Index::forget);
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &Arrival> {
        self.entries[self.first..].iter().filter(|entry| !entry.is_hole()).chain(&self.returned)
    }

    pub fn sent_by(&self, source: Endpoint) -> impl Iterator<Item = &Arrival> {
        self.iter().filter(move |entry| entry.status.source == source)
    }
}

/// What an index needs to see of the messages.
#[derive(Clone, Copy)]
struct Waiting<'a> {
    entries: &'a [Arrival],
    holes: &'a [u64],
    first: usize,
    hasher: &'a Nearby,
}

struct SearchTooLong;

impl Index {
    fn new(class: Class) -> Self {
        Self { class, buckets: Vec::new(), next: Vec::new(), last_used: 0 }
    }

    /// It gives up after `misses_left` messages that do not match.
    #[inline]
    fn find(
        &mut self,
        waiting: Waiting<'_>,
        pattern: &Pattern,
        mut misses_left: usize,
    ) -> Result<Option<usize>, SearchTooLong> {
        if self.next.len() != waiting.entries.len() {
            self.index_new_entries(waiting);
        }
        let bucket = self.bucket(self.class.key_of(pattern), waiting.hasher);
        let (mut before, mut position) = (NONE, self.buckets[bucket][0] as usize);
        while let Some(entry) = waiting.entries.get(position) {
            let after = self.next[position];
            if waiting.holes.get(position / 64).is_some_and(|bits| bits >> (position % 64) & 1 != 0)
                || entry.is_hole()
            {
                *self.next.get_mut(before as usize).unwrap_or(&mut self.buckets[bucket][0]) = after;
                if after == NONE {
                    self.buckets[bucket][1] = before;
                }
            } else if pattern.matches(&entry.status) {
                return Ok(Some(position));
            } else {
                (before, misses_left) = (position as u32, misses_left.checked_sub(1).ok_or(SearchTooLong)?);
            }
            position = after as usize;
        }
        Ok(None)
    }

    /// Links a refilled hole into its chain. If it lies far down the chain, rebuilding the index is no slower.
    fn relink(&mut self, position: usize, status: &Status, hasher: &Nearby) {
        if position >= self.next.len() {
            return;
        }
        let (bucket, position) = (self.bucket(self.class.key(status), hasher), position as u32);
        let (mut before, mut after) = (NONE, self.buckets[bucket][0]);
        for _ in 0..8 * SCAN {
            if after == position {
                return;
            } else if after > position {
                *self.next.get_mut(before as usize).unwrap_or(&mut self.buckets[bucket][0]) = position;
                self.next[position as usize] = after;
                if after == NONE {
                    self.buckets[bucket][1] = position;
                }
                return;
            }
            (before, after) = (after, self.next[after as usize]);
        }
        self.forget();
    }

    fn forget(&mut self) {
        self.buckets.clear();
        self.next.clear();
    }

    #[inline]
    fn bucket(&self, key: MatchKey, hasher: &Nearby) -> usize {
        hasher.bucket(key, self.buckets.len())
    }

    fn index_new_entries(&mut self, Waiting { entries, first, hasher, .. }: Waiting<'_>) {
        if entries.len() - first > 2 * self.buckets.len() {
            self.forget();
            self.buckets.resize((entries.len() - first).next_power_of_two(), [NONE; 2]);
        }
        let known = self.next.len().max(first);
        self.next.resize(entries.len(), NONE);
        for (position, entry) in entries.iter().enumerate().skip(known).filter(|(_, entry)| !entry.is_hole())
        {
            let bucket = self.bucket(self.class.key(&entry.status), hasher);
            let [head, last] = &mut self.buckets[bucket];
            *self.next.get_mut(*last as usize).unwrap_or(head) = position as u32;
            *last = position as u32;
        }
    }
}
