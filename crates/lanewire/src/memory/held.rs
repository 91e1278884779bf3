//! A payload that the library keeps until somebody asks for it.

use std::ops::Deref;

use super::{Payload, Source, View};

const INLINE: usize = 22;

/// A copy of a payload. A tiny one needs no allocation.
pub enum Held {
    Inline { len: u8, bytes: [u8; INLINE] },
    Heap(Payload),
}

impl Held {
    pub const EMPTY: Self = Self::Inline { len: 0, bytes: [0; INLINE] };

    /// `None` if the memory cannot be had.
    #[inline]
    pub fn copy_of(view: View<'_>) -> Option<Self> {
        if view.len() > INLINE {
            return Payload::copy_of(Source::View(view)).map(Self::Heap);
        }
        let mut bytes = [0; INLINE];
        view.copy_into(&mut bytes);
        Some(Self::Inline { len: view.len() as u8, bytes })
    }

    pub fn into_payload(self) -> Payload {
        match self {
            Self::Heap(payload) => payload,
            inline => Payload::from(&*inline),
        }
    }
}

impl Default for Held {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Deref for Held {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline { len, bytes } => &bytes[..usize::from(*len)],
            Self::Heap(payload) => payload,
        }
    }
}
