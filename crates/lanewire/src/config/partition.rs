//! Partitions: a 15-bit key, with full or limited membership in the top bit, as on InfiniBand.

use std::fmt;

use super::values::Value;

const FULL: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition(pub u16);

impl Partition {
    fn key(self) -> u16 {
        self.0 & !FULL
    }

    fn is_full(self) -> bool {
        self.0 & FULL != 0
    }

    /// Why a member of this partition may not talk to a member of the other, if it may not.
    pub fn objection(self, theirs: Self) -> Option<String> {
        let why = match self.key() == theirs.key() {
            false => "the keys differ",
            true if !self.is_full() && !theirs.is_full() => "two limited members cannot talk",
            true => return None,
        };
        Some(format!("this side has LANEWIRE_PARTITION={self} and the peer has {theirs}; {why}"))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#06x}:{}", self.key(), if self.is_full() { "full" } else { "limited" })
    }
}

impl Value for Partition {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let (number, membership) = text.split_once([':', '=']).unwrap_or((&text, "full"));
        let membership = match membership.trim() {
            "full" => FULL,
            "limited" => 0,
            other => return Err(format!("the membership is `full` or `limited`, not {other:?}")),
        };
        let number = number.trim();
        let number =
            number.strip_prefix("0x").map_or_else(|| number.parse(), |hex| u16::from_str_radix(hex, 16));
        match Self(number.map_err(|_| "write a 16-bit key, such as 0x8010 or 0x10:limited")?).key() {
            0 => Err("0 is no key; the default partition is 0x7fff".into()),
            key => Ok(Self(key | membership)),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}
