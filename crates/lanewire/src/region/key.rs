//! Remote keys, and the access rights that they grant.
#![allow(unsafe_code)]

use std::{fmt, io, ops::BitOr};

use crate::{memory::Element, os, redaction::impl_format};

/// The format version in the top four bits of every key. Only the process that made a key interprets it, so
/// any release can pass on any key.
const FORMAT: u64 = 1;
/// Tells initiators that a key has [`Rights::ADAPTER_ATOMIC`]. It is only a hint, as the target checks the rights.
const FOR_ADAPTER: u64 = 1 << 59;

/// Grants its holder access to part of a [`Region`](crate::Region), until it is revoked.
///
/// A key is 64 unguessable bits, and is a credential. It is an [`Element`], so it can be sent in any message.
/// The default key grants nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Key(u64);

// SAFETY: it is a `u64`, and every value is a valid key, which at worst grants nothing.
unsafe impl Element for Key {}

impl Key {
    pub(crate) fn fresh() -> io::Result<Self> {
        Ok(Self(FORMAT << 60 | os::random_id()? >> 5))
    }

    pub(crate) fn for_adapter_if(self, is_so: bool) -> Self {
        Self(self.0 | if is_so { FOR_ADAPTER } else { 0 })
    }

    #[inline]
    pub(crate) fn is_for_adapter(self) -> bool {
        self.0 & FOR_ADAPTER != 0
    }

    /// The key as a number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl_format!(Debug for Key, |self| "Key(..)");

/// The accesses that a key allows. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(u8);

impl Rights {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// Gets.
    pub const READ: Self = Self(1);
    /// Puts.
    pub const WRITE: Self = Self(2);
    /// Atomics and accumulates, which can both read and change the memory.
    pub const ATOMIC: Self = Self(4);
    /// Gets, puts and atomics.
    pub const ALL: Self = Self(7);
    /// In place of [`ATOMIC`](Self::ATOMIC): sums and compare-and-swaps of one 64-bit integer, which the target's RDMA
    /// adapter executes without its processor. They work on every transport. They are atomic with each other, but not with
    /// any other access, [`Region::words`](crate::Region::words) included.
    pub const ADAPTER_ATOMIC: Self = Self(8);

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self(bits & (Self::ALL.0 | Self::ADAPTER_ATOMIC.0))
    }

    pub(crate) fn to_bits(self) -> u8 {
        self.0
    }

    /// Whether these include all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            (Self::READ, "read"),
            (Self::WRITE, "write"),
            (Self::ATOMIC, "atomic"),
            (Self::ADAPTER_ATOMIC, "adapter atomic"),
        ];
        out.debug_set()
            .entries(names.iter().filter(|(right, _)| self.contains(*right)).map(|pair| pair.1))
            .finish()
    }
}
