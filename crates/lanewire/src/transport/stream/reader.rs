//! The reading half of a stream.

use super::{Assembly, Parser, WORTH_COPYING_BACK, WORTH_TRIMMING, unparsed::Unparsed};
use crate::{transport::tcp, wire::Malformed};

/// The reader acknowledges after this many bytes, so that the sender can free its copies of them.
const ACKNOWLEDGE_AFTER: u64 = 256 << 10;
/// Zero-copy bytes take none of the sender's memory, so only one in this many counts towards
/// [`ACKNOWLEDGE_AFTER`].
const LENT_DISCOUNT: u64 = 32;

/// Why a stream cannot be read any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed(Malformed),
    /// Bytes could not be buffered. Their lane has taken them, so the peer does not send them again.
    NoMemory,
}

impl From<Malformed> for Refusal {
    fn from(violation: Malformed) -> Self {
        Self::Malformed(violation)
    }
}

#[derive(Default)]
pub struct Reader {
    /// The TCP receiver of each rail. UDP lanes have none, as one socket is read for all peers.
    pub receivers: Vec<Option<tcp::Receiver>>,
    pub intake: Intake,
}

impl Reader {
    /// Frees spare room. Gives the position to acknowledge, if that lets the sender free some too.
    pub fn trim(&mut self) -> Option<u64> {
        self.receivers.iter_mut().flatten().for_each(tcp::Receiver::trim);
        self.intake.parser.trim();
        self.intake.assembly.trim();
        self.intake.acknowledge_after(WORTH_TRIMMING as u64)
    }
}

/// The receive state that all lanes of a stream share: reordering, parsing and acknowledgement.
#[derive(Default)]
pub struct Intake {
    pub assembly: Assembly,
    pub parser: Parser,
    pub unparsed: Unparsed,
    /// Set by a goodbye, and by a [`Refusal`]. Nothing after either is read.
    pub is_over: bool,
    /// Whether the sender waits for an acknowledgement.
    pub is_ack_requested: bool,
    /// The position last acknowledged, plus the zero-copy bytes since then that do not count.
    acknowledged: u64,
}

impl Intake {
    /// Accounts for bytes of a chunk that were read straight into their destination. They count as zero-copy
    /// only if the transfer is too long for the sender to have copied it.
    pub fn skip(&mut self, count: usize, transfer_len: usize) {
        self.parser.advance_chunk(count);
        self.assembly.position += count as u64;
        if transfer_len > WORTH_COPYING_BACK {
            self.acknowledged += count as u64 - count as u64 / LENT_DISCOUNT;
        }
    }

    /// The position to acknowledge, if an acknowledgement is due.
    #[inline]
    pub fn acknowledgement(&mut self) -> Option<u64> {
        self.acknowledge_after(if self.is_ack_requested { 0 } else { ACKNOWLEDGE_AFTER })
    }

    /// The position to acknowledge, if an acknowledgement will soon be due and can be piggybacked on a write.
    pub fn early_acknowledgement(&mut self) -> Option<u64> {
        self.acknowledge_after(ACKNOWLEDGE_AFTER / 4)
    }

    #[inline]
    fn acknowledge_after(&mut self, bytes: u64) -> Option<u64> {
        let position = self.assembly.position;
        (position - self.acknowledged >= bytes).then(|| {
            (self.acknowledged, self.is_ack_requested) = (position, false);
            position
        })
    }
}
