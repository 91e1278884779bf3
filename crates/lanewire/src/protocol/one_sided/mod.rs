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
/// An access with a bulky target layout waits until fewer than this many are under way.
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
    /// The value of `issued` at the last put that the target answers only if it refuses it.
    unanswered: u64,
    /// Whether such a put may lie unread in an unbuffered link, whose peer has not been woken since.
    pub needs_wakeup: bool,
    /// The first refusal that no operation was left to report.
    failure: Option<Error>,
}

impl RmaInitiator {
    /// Notes that a put was sent that the target answers only if it refuses it.
    #[inline]
    pub fn expect_no_answer(&mut self) {
        (self.unanswered, self.needs_wakeup) = (self.issued, true);
    }

    /// Resets the state as the session ends. If an access may have been lost, the next flush reports `cause`.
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
    /// The target layout (shape) of its next access that has one.
    shape: Option<Arc<TargetLayout>>,
    /// The transfer of its last long shape.
    shape_transfer: u64,
    /// Plans send the same few shapes again and again.
    known_shapes: Vec<Arc<TargetLayout>>,
    /// The addresses of the last few shapes with several keys. A key leads to one place until it is revoked.
    joined: Vec<(Arc<TargetLayout>, Span)>,
    incoming_puts: HashMap<u64, IncomingPut>,
    /// Each lease holds a clone of one, so they count the ordinary leases and the bulky ones.
    tokens: [Option<Arc<()>>; 2],
}
