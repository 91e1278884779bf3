//! The values that a host's ports and a subnet's ports share.

use std::{fmt, str::FromStr};

use crate::{Error, text::quoted};

/// Stores a type in JSON as the string that it is displayed as.
macro_rules! stored_as_text {
    ($type:ty) => {
        #[cfg(feature = "subnet")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        #[cfg(feature = "subnet")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                input.deserialize_str($crate::values::FromStrVisitor(std::marker::PhantomData))
            }
        }
    };
}

/// Defines an ordered enum whose variants are each displayed, parsed and stored as a fixed string.
macro_rules! string_enum {
    ($(#[$doc:meta])* $type:ident, $what:literal { $($variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = concat!("`", $word, "`")] $variant),+
        }

        impl $type {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),+];

            fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(self.word())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|value| value.word().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    $crate::Error::Question(format!("{} is not {}", $crate::text::quoted(text), $what))
                })
            }
        }

        $crate::values::stored_as_text!($type);
    };
}

pub(crate) use {stored_as_text, string_enum};

/// A serde visitor that parses a string with `FromStr`.
#[cfg(feature = "subnet")]
pub(crate) struct FromStrVisitor<T>(pub std::marker::PhantomData<T>);

#[cfg(feature = "subnet")]
impl<T: FromStr<Err = Error>> serde::de::Visitor<'_> for FromStrVisitor<T> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a string")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

string_enum! {
    /// A port's logical state. Only an active port carries data.
    PortState, "a port state" { Down = "down", Init = "init", Armed = "armed", Active = "active" }
}

impl PortState {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        // Code 5 (ActiveDefer) is an active port that is recovering from a link error.
        Self::ALL.get(usize::from(if code == 5 { 4 } else { code }).checked_sub(1)?).copied()
    }
}

/// The globally unique identifier of a node or a port, which its manufacturer assigns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#018x}", self.0)
    }
}

impl FromStr for Guid {
    type Err = Error;

    /// Takes hexadecimal digits, with or without `0x` and colons.
    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = without_0x(text).unwrap_or(text);
        let value =
            u64::from_str_radix(digits, 16).or_else(|_| u64::from_str_radix(&digits.replace(':', ""), 16));
        value.map(Self).map_err(|_| Error::Question(format!("{} is not a GUID", quoted(text))))
    }
}

stored_as_text!(Guid);

/// A partition key. Its low 15 bits name the partition, and its top bit marks a full member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pkey(pub u16);

impl Pkey {
    /// The key without its top bit.
    pub fn partition(self) -> Self {
        Self(self.0 & 0x7fff)
    }

    /// Whether its holder is a full member. Two limited members cannot talk to each other.
    pub fn is_full(self) -> bool {
        self.0 & 0x8000 != 0
    }

    /// Whether it stands for an unused slot of a table.
    pub fn is_empty(self) -> bool {
        self.partition().0 == 0
    }

    /// The key's partition, or an error if the key names none.
    #[cfg(feature = "subnet")]
    pub(crate) fn checked(self) -> Result<Self, Error> {
        match self.is_empty() {
            true => Err(Error::Question(format!("{self} names no partition: its low 15 bits are 0"))),
            false => Ok(self.partition()),
        }
    }

    pub(crate) fn membership(self) -> &'static str {
        if self.is_full() { "full" } else { "limited" }
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#06x}", self.0)
    }
}

impl FromStr for Pkey {
    type Err = Error;

    /// Takes `0x8010` or `32784`.
    fn from_str(text: &str) -> Result<Self, Error> {
        number(text).map(Self).ok_or_else(|| {
            Error::Question(format!(
                "{} is not a partition key, which is 16 bits such as 0x8010",
                quoted(text)
            ))
        })
    }
}

stored_as_text!(Pkey);

/// Drops the unused slots at the end of a table. Those in between stay, so that each key keeps its index.
pub(crate) fn trim_table(table: &mut Vec<Pkey>) {
    table.truncate(table.iter().rposition(|key| !key.is_empty()).map_or(0, |last| last + 1));
    table.shrink_to_fit();
}

pub(crate) fn without_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// A decimal number, or a hexadecimal one after `0x`.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let value = without_0x(text).map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    value.ok()?.try_into().ok()
}
