//! A hash table of posted receives, threaded through the receives themselves.
//!
//! Receives with the same key form a chain, the oldest first. A bucket lists only the first of each chain, so a
//! long chain never slows the search for another key.

use super::{Class, MatchKey, Nearby};
use crate::message::Pattern;

const NONE: u32 = u32::MAX;
const MIN_BUCKETS: usize = 64;

/// An indexed receive. All tables share one list of these, by the receive's number.
#[derive(Clone, Copy)]
pub struct ChainEntry {
    pub pattern: Pattern,
    pub order: u64,
    pub after: u32,
    /// For the first of a chain, this is the last.
    before: u32,
    /// For the first of a chain: the first of the bucket's next chain.
    sibling: u32,
}

/// The hash table for one class of receives.
pub struct Chains {
    pub class: Class,
    buckets: Vec<u32>,
    len: usize,
    hasher: Nearby,
}

/// Where the chain of a key is, or would go. Any change to the table invalidates it.
#[derive(Clone, Copy)]
pub struct ChainPosition {
    pub first: u32,
    bucket: usize,
    /// The first of the chain before it in the bucket.
    elder: u32,
}

impl ChainEntry {
    #[inline(always)]
    pub fn new(pattern: Pattern, order: u64) -> Self {
        Self { pattern, order, after: NONE, before: NONE, sibling: NONE }
    }
}

impl Chains {
    pub fn new(class: Class) -> Self {
        Self { class, buckets: vec![NONE; MIN_BUCKETS], len: 0, hasher: Nearby::default() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn find(&self, entries: &[ChainEntry], key: MatchKey) -> ChainPosition {
        let bucket = self.hasher.bucket(key, self.buckets.len());
        let mut place = ChainPosition { first: self.buckets[bucket], bucket, elder: NONE };
        while let Some(entry) = entries.get(place.first as usize)
            && self.class.key_of(&entry.pattern) != key
        {
            (place.elder, place.first) = (place.first, entry.sibling);
        }
        place
    }

    /// Adds a receive whose entry is [new](ChainEntry::new).
    #[inline(always)]
    pub fn insert(&mut self, entries: &mut [ChainEntry], receive: u32) {
        let place = self.find(entries, self.class.key_of(&entries[receive as usize].pattern));
        if place.first != NONE {
            return self.join(entries, place, receive);
        }
        entries[receive as usize].before = receive;
        self.point(entries, place, receive);
        self.len += 1;
        if 2 * self.len > self.buckets.len() {
            self.grow(entries);
        }
    }

    fn join(&mut self, entries: &mut [ChainEntry], place: ChainPosition, receive: u32) {
        let (order, first) = (entries[receive as usize].order, entries[place.first as usize]);
        let (mut before, mut after) = (first.before, NONE);
        if order < first.order {
            (after, entries[receive as usize].sibling) = (place.first, first.sibling);
            self.point(entries, place, receive);
        } else {
            while entries[before as usize].order > order {
                (after, before) = (before, entries[before as usize].before);
            }
            entries[before as usize].after = receive;
        }
        entries[if after == NONE { place.first } else { after } as usize].before = receive;
        (entries[receive as usize].before, entries[receive as usize].after) = (before, after);
    }

    /// Takes a receive out of the chain at `place`.
    #[inline(always)]
    pub fn remove(&mut self, entries: &mut [ChainEntry], place: ChainPosition, receive: u32) {
        let ChainEntry { before, after, sibling, .. } = entries[receive as usize];
        if receive != place.first {
            entries[before as usize].after = after;
            entries[if after == NONE { place.first } else { after } as usize].before = before;
        } else if let Some(next) = entries.get_mut(after as usize) {
            (next.before, next.sibling) = (before, sibling);
            self.point(entries, place, after);
        } else {
            self.point(entries, place, sibling);
            self.len -= 1;
        }
    }

    /// Makes what led to the chain at `place` lead to `first`.
    #[inline(always)]
    fn point(&mut self, entries: &mut [ChainEntry], place: ChainPosition, first: u32) {
        match entries.get_mut(place.elder as usize) {
            Some(elder) => elder.sibling = first,
            None => self.buckets[place.bucket] = first,
        }
    }

    #[cold]
    fn grow(&mut self, entries: &mut [ChainEntry]) {
        let buckets = vec![NONE; 2 * self.buckets.len()];
        for mut first in std::mem::replace(&mut self.buckets, buckets) {
            while let Some(entry) = entries.get_mut(first as usize) {
                let bucket = self.hasher.bucket(self.class.key_of(&entry.pattern), self.buckets.len());
                (self.buckets[bucket], entry.sibling, first) = (first, self.buckets[bucket], entry.sibling);
            }
        }
    }

    pub fn receives<'a>(&'a self, entries: &'a [ChainEntry]) -> impl Iterator<Item = u32> + 'a {
        let follow = move |start: u32, next: fn(&ChainEntry) -> u32| {
            std::iter::successors(Some(start), move |&at| entries.get(at as usize).map(next))
                .take_while(|&at| at != NONE)
        };
        let firsts = self.buckets.iter().flat_map(move |&first| follow(first, |entry| entry.sibling));
        firsts.flat_map(move |first| follow(first, |entry| entry.after))
    }
}
