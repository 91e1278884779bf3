//! What the protocol does for its links. Frames take their own way, in `dispatch`.

use slab::Slab;

use super::{Engine, Notice, credit::LONG_INBOX, peer::Peer};
use crate::{
    link::{Backlog, Consumed, Incoming, LaneChange, Loss, MappingEvents, Protocol, Reactor},
    memory::{ReceiveBuffer, View},
    os,
    wire::{Malformed, frame::Kind},
};

impl Protocol for Engine {
    type Peer = Peer;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Reactor, &mut Slab<Peer>) {
        (&mut self.reactor, &mut self.peers)
    }

    #[inline(always)]
    fn book(&mut self, slot: usize, consumed: Consumed) {
        self.book_consumed(slot, consumed);
    }

    #[inline]
    fn on_chunk(
        &mut self,
        slot: usize,
        transfer: u64,
        offset: u64,
        bytes: View<'_>,
    ) -> Result<(), Malformed> {
        self.take_chunk(slot, transfer, offset, bytes)
    }

    #[inline(always)]
    fn receive_in_place<R>(
        &mut self,
        slot: usize,
        chunk: (u64, u64, usize),
        read: impl FnOnce(Option<&mut ReceiveBuffer>, usize) -> R,
    ) -> Result<R, Malformed> {
        self.take_chunk_in_place(slot, chunk, read)
    }

    fn acknowledge(&mut self, slot: usize, position: u64) {
        self.send_control(slot, Kind::Ack, [position, 0]);
        // The acknowledgement goes first, as it releases the buffers that earlier queued frames refer to.
        let control = &mut self.peers[slot].outbound.control;
        control.rotate_right(control.len().min(1));
    }

    #[inline(always)]
    fn backlog(&self, slot: usize) -> Backlog {
        let peer = &self.peers[slot];
        Backlog { is_due: peer.listed.inbox, is_long: peer.inbox.len() > LONG_INBOX }
    }

    #[inline(always)]
    fn has_handlers_due(&self) -> bool {
        !self.schedule.inboxes.is_empty()
    }

    fn on_rdma_progress(&mut self, slot: usize) {
        self.complete_rdma(slot);
    }

    fn on_mapping_events(&mut self, slot: usize, events: MappingEvents) {
        self.take_mapping_events(slot, events);
    }

    fn on_open(&mut self, slot: usize, credit: u64) {
        self.begin_session(slot, credit);
    }

    fn on_incoming(&mut self, incoming: Incoming) {
        self.admit_connection(incoming);
    }

    fn on_lane_change(&mut self, change: LaneChange) {
        os::log!(info, peer = self.peers[change.peer.slot()].label(), "{change}");
        self.notify(Notice::Lane(Box::new(change)));
    }

    fn on_goodbye(&mut self, slot: usize) {
        self.end_in_order(slot);
    }

    fn on_loss(&mut self, slot: usize, loss: Loss) {
        self.end_in_loss(slot, loss);
    }

    fn run_timers(&mut self) {
        self.run_due_timers();
    }

    #[inline]
    fn after_poll(&mut self) {
        self.wake_peers_if_due();
    }
}
