//! The two queues of tag matching. Both are plain lists while matches are found near the front, and build
//! hash indexes only when they are not.

mod chains;
mod posted;
#[cfg(all(test, not(loom)))]
mod tests;
mod unmatched;

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
pub use posted::Posted;
pub use unmatched::{Arrival, Unmatched};

use crate::message::{Endpoint, Pattern, Status};

/// How many entries are compared one by one before an index is worth its cost.
const SCAN: usize = 8;

/// The wildcards of a receive: its tag mask, and whether it takes any source. One hash table serves one class.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    mask: u64,
    /// All ones if the receives take any source.
    any_source: u64,
}

/// What a message and a receive of one class have in common exactly when they match.
#[derive(Clone, Copy, PartialEq, Eq)]
struct MatchKey {
    tag: u64,
    source: u64,
    channel: u32,
}

impl Class {
    #[inline]
    fn of(pattern: &Pattern) -> Self {
        Self { mask: pattern.mask, any_source: if pattern.source == Endpoint::ANY { u64::MAX } else { 0 } }
    }

    /// Whether all messages that match one receive of `other` have the same key in this class.
    #[inline]
    fn serves(self, other: Self) -> bool {
        self.joined(other) == self
    }

    /// The narrowest class that serves both.
    #[inline]
    fn joined(self, other: Self) -> Self {
        Self { mask: self.mask & other.mask, any_source: self.any_source | other.any_source }
    }

    #[inline]
    fn key_of(self, pattern: &Pattern) -> MatchKey {
        MatchKey {
            tag: pattern.tag & self.mask,
            source: pattern.source.to_bits() | self.any_source,
            channel: pattern.channel,
        }
    }

    #[inline]
    fn key(self, status: &Status) -> MatchKey {
        MatchKey {
            tag: status.tag & self.mask,
            source: status.source.to_bits() | self.any_source,
            channel: status.channel,
        }
    }
}

/// Programs number their tags in runs, so this many in a row get neighbouring buckets and share cache lines.
const NEIGHBOURS: u64 = 8;

/// Hashes a [`MatchKey`], so that consecutive tags get neighbouring buckets.
#[derive(Default)]
struct Nearby(RandomState);

impl Nearby {
    /// The key's bucket. `buckets` must be a power of two.
    #[inline(always)]
    fn bucket(&self, key: MatchKey, buckets: usize) -> usize {
        // One 128-bit word hashes in a single multiplication.
        let word =
            u128::from(key.tag / NEIGHBOURS) << 64 | u128::from(key.source ^ u64::from(key.channel) << 12);
        (self.0.hash_one(word) ^ (key.tag % NEIGHBOURS)) as usize & (buckets - 1)
    }
}
