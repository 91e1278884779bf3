//! A hash table of posted receives, threaded through the receives themselves.
//!
//! Receives with the same key form a chain, the oldest first. A bucket lists only the first of each chain, so a
//! long chain never slows the search for another key.

use super::{Class, Key, Nearby};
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
    pub fn find(&self, links: &[ChainEntry], key: Key) -> ChainPosition {
        let bucket = self.hasher.bucket(key, self.buckets.len());
        let mut place = ChainPosition { first: self.buckets[bucket], bucket, elder: NONE };
        while let Some(link) = links.get(place.first as usize)
            && self.class.key_of(&link.pattern) != key
        {
            (place.elder, place.first) = (place.first, link.sibling);
        }
        place
    }

    /// Adds a receive whose entry is [new](ChainEntry::new).
    #[inline(always)]
    pub fn insert(&mut self, links: &mut [ChainEntry], receive: u32) {
        let place = self.find(links, self.class.key_of(&links[receive as usize].pattern));
        if place.first != NONE {
            return self.join(links, place, receive);
        }
        links[receive as usize].before = receive;
        self.point(links, place, receive);
        self.len += 1;
        if 2 * self.len > self.buckets.len() {
            self.grow(links);
        }
    }

    fn join(&mut self, links: &mut [ChainEntry], place: ChainPosition, receive: u32) {
        let (order, first) = (links[receive as usize].order, links[place.first as usize]);
        let (mut before, mut after) = (first.before, NONE);
        if order < first.order {
            (after, links[receive as usize].sibling) = (place.first, first.sibling);
            self.point(links, place, receive);
        } else {
            while links[before as usize].order > order {
                (after, before) = (before, links[before as usize].before);
            }
            links[before as usize].after = receive;
        }
        links[if after == NONE { place.first } else { after } as usize].before = receive;
        (links[receive as usize].before, links[receive as usize].after) = (before, after);
    }

    /// Takes a receive out of the chain at `place`.
    #[inline(always)]
    pub fn remove(&mut self, links: &mut [ChainEntry], place: ChainPosition, receive: u32) {
        let ChainEntry { before, after, sibling, .. } = links[receive as usize];
        if receive != place.first {
            links[before as usize].after = after;
            links[if after == NONE { place.first } else { after } as usize].before = before;
        } else if let Some(next) = links.get_mut(after as usize) {
            (next.before, next.sibling) = (before, sibling);
            self.point(links, place, after);
        } else {
            self.point(links, place, sibling);
            self.len -= 1;
        }
    }

    /// Makes what led to the chain at `place` lead to `first`.
    #[inline(always)]
    fn point(&mut self, links: &mut [ChainEntry], place: ChainPosition, first: u32) {
        match links.get_mut(place.elder as usize) {
            Some(elder) => elder.sibling = first,
            None => self.buckets[place.bucket] = first,
        }
    }

    #[cold]
    fn grow(&mut self, links: &mut [ChainEntry]) {
        let buckets = vec![NONE; 2 * self.buckets.len()];
        for mut first in std::mem::replace(&mut self.buckets, buckets) {
            while let Some(link) = links.get_mut(first as usize) {
                let bucket = self.hasher.bucket(self.class.key_of(&link.pattern), self.buckets.len());
                (self.buckets[bucket], link.sibling, first) = (first, self.buckets[bucket], link.sibling);
            }
        }
    }

    pub fn receives<'a>(&'a self, links: &'a [ChainEntry]) -> impl Iterator<Item = u32> + 'a {
        let follow = move |start: u32, next: fn(&ChainEntry) -> u32| {
            std::iter::successors(Some(start), move |&at| links.get(at as usize).map(next))
                .take_while(|&at| at != NONE)
        };
        let firsts = self.buckets.iter().flat_map(move |&first| follow(first, |link| link.sibling));
        firsts.flat_map(move |first| follow(first, |link| link.after))
    }
}
