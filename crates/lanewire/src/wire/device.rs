//! The frames by which a receiver gets a mapping of its sender's device memory.

use super::codec::codes;
use crate::memory::View;

/// Offers a transfer's payload, in place of its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceOffer {
    pub id: u64,
    /// The export that holds the payload, or 0 to ask whether the receiver wants one.
    pub export: u64,
    pub offset: u64,
    /// Whether the mapping stays for later payloads.
    pub is_lasting: bool,
}

impl DeviceOffer {
    pub fn words(self) -> [u64; 4] {
        [self.id, self.export, self.offset, self.is_lasting.into()]
    }

    pub(super) fn decode(words: View<'_>) -> Self {
        Self {
            id: words.word(0),
            export: words.word(1),
            offset: words.word(2),
            is_lasting: words.word(3) != 0,
        }
    }
}

codes! {
    /// The answer to an offer that is not copied. All but `Wanted` ask for chunks.
    pub enum MapAnswer {
        Wanted = 1,
        NotStarted = 2,
        Unsuited = 3,
        Failed = 4,
    }
}

impl MapAnswer {
    pub(super) fn decode(code: u64) -> Self {
        Self::from_code(code).unwrap_or(Self::Failed)
    }

    /// Why the payload goes in chunks, as its sender says it.
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotStarted => "the peer receives into host memory, and has not started CUDA",
            Self::Unsuited => {
                "the peer's buffer has short runs or is a region in host memory, or its LANEWIRE_SINGLE_COPY is off"
            }
            Self::Wanted | Self::Failed => "the peer could not map it, and its own `explain` says why",
        }
    }
}
