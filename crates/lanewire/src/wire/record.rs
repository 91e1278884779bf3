//! The records of a TCP connection. Each says where its bytes lie in the session's stream.

use super::{Malformed, verbs::MAX_NOTE};

pub const HEAD_LEN: usize = 16;
/// The longest encrypted record. It must be buffered whole before it can be decrypted.
pub const MAX_SEALED: usize = 128 << 10;
/// An encrypted head has room for this much data, so that a small message takes one pass of the cipher and not two.
pub const INLINE: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// `len` bytes of the stream follow. With `asks`, the receiver sends a report once it has them all.
    Data { position: u64, len: u32, asks: bool },
    /// Acknowledges the stream up to `position`. `asks` is the total of the records received that requested a
    /// report.
    Report { position: u64, asks: u32 },
    /// Acknowledges the other side's goodbye. The session is over.
    End,
    /// A note of `len` bytes about a verbs lane or about devices follows.
    Note { len: u32 },
}

impl Record {
    #[inline]
    pub fn encode(self) -> [u8; HEAD_LEN] {
        let (kind, count, position) = match self {
            Self::Data { position, len, asks } => (u32::from(asks), len, position),
            Self::Report { position, asks } => (2, asks, position),
            Self::End => (3, 0, 0),
            Self::Note { len } => (4, len, 0),
        };
        (u128::from(kind) | u128::from(count) << 32 | u128::from(position) << 64).to_le_bytes()
    }

    #[inline]
    pub fn decode(head: [u8; HEAD_LEN]) -> Result<Self, Malformed> {
        let bits = u128::from_le_bytes(head);
        let (kind, count, position) = (bits as u32, (bits >> 32) as u32, (bits >> 64) as u64);
        match kind {
            _ if position > i64::MAX as u64 => Err(Malformed("a record lies past the end of any stream")),
            0 | 1 => Ok(Self::Data { position, len: count, asks: kind == 1 }),
            2 => Ok(Self::Report { position, asks: count }),
            3 => Ok(Self::End),
            4 if count as usize <= MAX_NOTE => Ok(Self::Note { len: count }),
            _ => Err(Malformed("a record is of an unknown kind")),
        }
    }
}
