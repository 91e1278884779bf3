//! What links need from the protocol above them.

use slab::Slab;

use super::{Incoming, LaneChange, Link, Loss, MappingEvents, Reactor};
use crate::{
    memory::{ReceiveBuffer, View},
    message::Endpoint,
    wire::{Malformed, frame::Frame},
};

/// Takes frames from links. `H` stands for the user's handlers, which links only pass on.
pub trait Sink<H> {
    /// Gives a whole message to the receive or the handler that waits for it. False if the frame is anything else, and
    /// must go to [`on_frame`](Self::on_frame).
    fn consume(&mut self, source: Endpoint, frame: Frame<'_>, handlers: &mut H) -> bool;

    /// Takes any frame. With `may_wait`, a message that nothing waits for may be left in the link.
    fn on_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        handlers: &mut H,
        consumed: &mut Consumed,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed>;
}

/// The protocol, as links see it. A `slot` is a peer's index in the table of peers.
pub trait Protocol: Sink<NoHandlers> {
    type Peer: AsMut<Link>;

    fn parts(&mut self) -> (&mut Reactor, &mut Slab<Self::Peer>);

    #[inline(always)]
    fn reactor(&mut self) -> &mut Reactor {
        self.parts().0
    }

    #[inline(always)]
    fn link(&mut self, slot: usize) -> &mut Link {
        self.parts().1[slot].as_mut()
    }

    /// `None` if the slot is vacant, as it may be for a late timer or event.
    #[inline(always)]
    fn find(&mut self, slot: usize) -> Option<(&mut Link, &mut Reactor)> {
        let (reactor, peers) = self.parts();
        Some((peers.get_mut(slot)?.as_mut(), reactor))
    }

    /// Accounts for messages that were consumed as they arrived.
    fn book(&mut self, slot: usize, consumed: Consumed);

    /// Takes bytes of a chunk whose frame arrives in pieces.
    fn on_chunk(&mut self, slot: usize, transfer: u64, offset: u64, bytes: View<'_>)
    -> Result<(), Malformed>;

    /// Lets `read` receive up to `len` bytes of a chunk straight into their buffer. It gets that buffer, if it may be
    /// written in place, and the length of the whole transfer.
    fn receive_in_place<R>(
        &mut self,
        slot: usize,
        chunk: (u64, u64, usize),
        read: impl FnOnce(Option<&mut ReceiveBuffer>, usize) -> R,
    ) -> Result<R, Malformed>;

    /// Tells the peer that all before `position` has been read.
    fn acknowledge(&mut self, slot: usize, position: u64);

    /// Whether some of a peer's active messages are ready for their handlers. Its ring is then left unread.
    fn is_inbox_ready(&self, slot: usize) -> bool;

    /// Whether many of a peer's active messages wait for their handlers. Its connection is then read to the end.
    fn is_inbox_long(&self, slot: usize) -> bool;

    /// Whether any peer's active messages are ready for their handlers.
    fn has_handlers_due(&self) -> bool;

    /// Some of the peer's RDMA operations may have ended.
    fn on_rdma_progress(&mut self, slot: usize);

    /// The peer has sent something about mapped regions.
    fn on_mapping_events(&mut self, slot: usize, events: MappingEvents);

    /// A session's link has opened, and the peer grants `credit`.
    fn on_open(&mut self, slot: usize, credit: u64);

    /// A peer has dialled and proved the secret, and must be admitted or refused.
    fn on_incoming(&mut self, incoming: Incoming);

    fn on_lane_change(&mut self, change: LaneChange);

    /// The session has closed in good order.
    fn on_goodbye(&mut self, slot: usize);

    fn on_loss(&mut self, slot: usize, loss: Loss);

    /// Runs the timers that are due.
    fn run_timers(&mut self);

    /// The descriptors have been polled, which happens only now and then.
    fn after_poll(&mut self);
}

/// Stands for the user's handlers where they may not run.
pub struct NoHandlers;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameOutcome {
    Taken,
    /// Taken, and the sender waits for an acknowledgement.
    Confirmed,
    /// Left in the link.
    Left,
    /// Taken, and nothing may follow it.
    Last,
}

/// Messages that were consumed as they arrived. They never took memory, so they are accounted for together.
#[derive(Default)]
pub struct Consumed {
    pub messages: usize,
    pub bytes: usize,
}

impl Consumed {
    #[inline(always)]
    pub fn add(&mut self, len: usize) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + len);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.messages == 0
    }
}
