//! The reading half of a stream.

use super::{Assembly, Parser, WORTH_COPYING_BACK, unparsed::Unparsed};
use crate::transport::tcp;

/// The sender keeps its copies until it hears of them, which it does after this many bytes.
const ACKNOWLEDGE_AFTER: u64 = 256 << 10;
/// Lent bytes cost the sender nothing to keep, so they count for less.
const LENT_DISCOUNT: u64 = 32;

#[derive(Default)]
pub struct Reader {
    /// By rail. UDP lanes have none, as their port is read for all peers at once.
    pub receivers: Vec<Option<tcp::Receiver>>,
    pub intake: Intake,
}

/// Where all lanes deliver.
#[derive(Default)]
pub struct Intake {
    pub assembly: Assembly,
    pub parser: Parser,
    pub unparsed: Unparsed,
    /// Set by a goodbye, and by a frame that breaks the rules. Nothing is read behind either.
    pub is_over: bool,
    /// Whether the sender waits for an acknowledgement.
    pub is_confirmed: bool,
    /// The position last acknowledged, moved on by the discounts since.
    acknowledged: u64,
}

impl Intake {
    /// Books bytes of a chunk that went straight to their place. A short transfer may be a copy.
    pub fn skip(&mut self, count: usize, transfer_len: usize) {
        self.parser.advance_chunk(count);
        self.assembly.position += count as u64;
        if transfer_len > WORTH_COPYING_BACK {
            self.acknowledged += count as u64 - count as u64 / LENT_DISCOUNT;
        }
    }

    /// The position to acknowledge, if the sender should hear of it now.
    #[inline]
    pub fn acknowledgement(&mut self) -> Option<u64> {
        self.acknowledge_after(if self.is_confirmed { 0 } else { ACKNOWLEDGE_AFTER })
    }

    /// The same if it should soon, for a write that goes anyway.
    pub fn early_acknowledgement(&mut self) -> Option<u64> {
        self.acknowledge_after(ACKNOWLEDGE_AFTER / 4)
    }

    #[inline]
    fn acknowledge_after(&mut self, bytes: u64) -> Option<u64> {
        let position = self.assembly.position;
        (position - self.acknowledged >= bytes).then(|| {
            (self.acknowledged, self.is_confirmed) = (position, false);
            position
        })
    }
}
