//! Puts, gets and atomics. `direct` does them in a peer's mapped memory; otherwise `initiate` sends them as
//! frames, which the target's engine executes in `serve`, and `answers` ends them.

mod answers;
mod direct;
mod initiate;
mod serve;

use std::sync::Arc;

pub use direct::LongCopy;
use foldhash::{HashMap, HashSet};
pub use initiate::{OnComplete, shape_message};
use serve::IncomingPut;
pub use serve::Lease;

use super::outgoing::Outbound;
use crate::{
    error::Error,
    memory::Span,
    region::{Key, Mappings},
    wire::{access::TargetLayout, frame::Kind},
};

/// The most gets and chunked puts that may be under way to one peer. Later ones wait in order.
pub const MAX_OPEN: usize = 256;
/// A bulky shape waits until fewer than this many are.
pub const MAX_OPEN_BULKY: usize = 4;

/// One peer, as the target of this worker.
#[derive(Default)]
pub struct RmaInitiator {
    mappings: Mappings,
    /// Whether the peer is this worker.
    pub is_own: bool,
    /// Counts the accesses that did not end within their call.
    issued: u64,
    /// How many of them are known to have taken effect.
    pub flushed: u64,
    /// How many came before the last fence. Nothing goes directly until they have taken effect.
    pub fenced: u64,
    /// What `issued` was when the last put left that gets no answer if it lands.
    unanswered: u64,
    /// Whether such a put may lie unread in a ring, whose reader has not been rung since.
    pub needs_wakeup: bool,
    /// The first refusal that no operation was left to report.
    failure: Option<Error>,
}

impl RmaInitiator {
    /// Notes that a put has left that gets no answer if it lands.
    #[inline]
    pub fn expect_no_answer(&mut self) {
        (self.unanswered, self.needs_wakeup) = (self.issued, true);
    }

    /// What is not known to have landed may be lost, which the next flush must tell.
    pub fn end(&mut self, cause: &Error, left: &Outbound) {
        let is_in_doubt = self.unanswered > self.flushed
            || left.open != 0
            || left
                .queue
                .iter()
                .chain(left.transfers.values())
                .any(|message| message.header.kind == Kind::Put);
        let failure = self.failure.take().or_else(|| is_in_doubt.then(|| cause.clone()));
        *self = Self { failure, ..Self::default() };
    }
}

/// One peer, as an initiator that this worker serves.
#[derive(Default)]
pub struct RmaTarget {
    /// The keys whose regions it has been given to map.
    offered: HashSet<Key>,
    /// For its next shaped access.
    shape: Option<Arc<TargetLayout>>,
    /// The transfer of its last long shape.
    shape_transfer: u64,
    /// Plans send the same few shapes again and again.
    known_shapes: Vec<Arc<TargetLayout>>,
    /// The addresses of the last few shapes with several keys. A key leads to one place for as long as it stands.
    joined: Vec<(Arc<TargetLayout>, Span)>,
    incoming_puts: HashMap<u64, IncomingPut>,
    /// Each lease holds a clone of one, so they count the ordinary leases and the bulky ones.
    tokens: [Option<Arc<()>>; 2],
}
