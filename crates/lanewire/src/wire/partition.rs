//! Partitions: a 15-bit key, with full or limited membership in the top bit, as on InfiniBand.

use crate::redaction::impl_format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition(pub u16);

impl Partition {
    pub const FULL: u16 = 0x8000;

    pub fn key(self) -> u16 {
        self.0 & !Self::FULL
    }

    fn is_full(self) -> bool {
        self.0 & Self::FULL != 0
    }

    /// Why a member of this partition may not talk to a member of the other, if it may not.
    pub fn why_not(self, theirs: Self) -> Option<String> {
        let why = match self.key() == theirs.key() {
            false => "the keys differ",
            true if !self.is_full() && !theirs.is_full() => "two limited members cannot talk",
            true => return None,
        };
        Some(format!("this side has LANEWIRE_PARTITION={self} and the peer has {theirs}; {why}"))
    }
}

impl_format!(
    Display for Partition, |self| "{:#06x}:{}", self.key(), if self.is_full() { "full" } else { "limited" }
);
