//! A hash table of posted receives, threaded through the receives themselves.
//!
//! Receives with the same key form a chain, the oldest first. A bucket lists only the first of each chain, so a
//! long chain never slows the search for another key. In the [`Links`] of a chain's first receive, `before` is the last
//! one, and `sibling` is the first of the bucket's next chain.

use std::{iter, mem};

use super::{Class, MatchKey, Nearby};
use crate::protocol::ops::{Links, OpRef, Table};

const MIN_BUCKETS: usize = 64;

/// The hash table for one class of receives.
pub struct Chains {
    pub class: Class,
    buckets: Vec<Option<OpRef>>,
    len: usize,
    hasher: Nearby,
}

/// Where the chain of a key is, or would go. Any change to the table invalidates it.
#[derive(Clone, Copy)]
pub struct ChainPosition {
    pub first: Option<OpRef>,
    bucket: usize,
    /// The first of the chain before it in the bucket.
    elder: Option<OpRef>,
}

impl Chains {
    pub fn new(class: Class) -> Self {
        Self { class, buckets: vec![None; MIN_BUCKETS], len: 0, hasher: Nearby::default() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn find(&self, ops: &Table, key: MatchKey) -> ChainPosition {
        let bucket = self.hasher.bucket(key, self.buckets.len());
        let mut place = ChainPosition { first: self.buckets[bucket], bucket, elder: None };
        while let Some(first) = place.first
            && self.class.key_of(&ops[first].pattern) != key
        {
            (place.elder, place.first) = (place.first, ops[first].links.sibling);
        }
        place
    }

    #[inline(always)]
    pub fn insert(&mut self, ops: &mut Table, receive: OpRef) {
        ops[receive].links = Links { before: Some(receive), after: None, sibling: None };
        let place = self.find(ops, self.class.key_of(&ops[receive].pattern));
        if let Some(first) = place.first {
            return self.join(ops, place, first, receive);
        }
        self.point(ops, place, Some(receive));
        self.len += 1;
        if 2 * self.len > self.buckets.len() {
            self.grow(ops);
        }
    }

    fn join(&mut self, ops: &mut Table, place: ChainPosition, first: OpRef, receive: OpRef) {
        let (order, mut before, mut after) = (ops[receive].order, ops[first].links.before, None);
        if order < ops[first].order {
            (after, ops[receive].links.sibling) = (Some(first), ops[first].links.sibling);
            self.point(ops, place, Some(receive));
        } else {
            while let Some(newer) = before.filter(|&other| ops[other].order > order) {
                (after, before) = (before, ops[newer].links.before);
            }
            before.inspect(|&before| ops[before].links.after = Some(receive));
        }
        ops[after.unwrap_or(first)].links.before = Some(receive);
        (ops[receive].links.before, ops[receive].links.after) = (before, after);
    }

    /// Takes a receive out of the chain at `place`.
    #[inline(always)]
    pub fn remove(&mut self, ops: &mut Table, place: ChainPosition, receive: OpRef) {
        let Links { before, after, sibling } = ops[receive].links;
        if let Some(first) = place.first.filter(|&first| first != receive) {
            before.inspect(|&before| ops[before].links.after = after);
            ops[after.unwrap_or(first)].links.before = before;
        } else if let Some(next) = after {
            (ops[next].links.before, ops[next].links.sibling) = (before, sibling);
            self.point(ops, place, after);
        } else {
            self.point(ops, place, sibling);
            self.len -= 1;
        }
    }

    /// Makes what led to the chain at `place` lead to `first`.
    #[inline(always)]
    fn point(&mut self, ops: &mut Table, place: ChainPosition, first: Option<OpRef>) {
        match place.elder {
            Some(elder) => ops[elder].links.sibling = first,
            None => self.buckets[place.bucket] = first,
        }
    }

    #[cold]
    fn grow(&mut self, ops: &mut Table) {
        let buckets = vec![None; 2 * self.buckets.len()];
        for mut next in mem::replace(&mut self.buckets, buckets) {
            while let Some(first) = next {
                let bucket = self.hasher.bucket(self.class.key_of(&ops[first].pattern), self.buckets.len());
                next = mem::replace(&mut ops[first].links.sibling, self.buckets[bucket].replace(first));
            }
        }
    }

    pub fn receives<'a>(&'a self, ops: &'a Table) -> impl Iterator<Item = OpRef> + 'a {
        let firsts =
            self.buckets.iter().flat_map(|&first| iter::successors(first, |&at| ops[at].links.sibling));
        firsts.flat_map(|first| iter::successors(Some(first), |&at| ops[at].links.after))
    }
}
