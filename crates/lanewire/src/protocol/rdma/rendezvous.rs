//! Long payloads by RDMA read. The sender offers its buffer in place of chunks, and the receiver reads it, so no peer
//! ever writes private memory.
#![allow(unsafe_code)]

use crate::{
    link::rdma::{Purpose, Window, pin_for_reading},
    memory::{Source, View},
    protocol::{
        Engine,
        incoming::Owner,
        outgoing::{SourceGuard, Stage},
    },
    wire::{
        Malformed,
        frame::{Kind, Mode},
    },
};

impl Engine {
    /// Offers the next transfer's payload for an RDMA read, if registering it costs less than copying it.
    pub(in crate::protocol) fn offer_read(&mut self, slot: usize, id: u64) -> bool {
        let peer = &mut self.peers[slot];
        let eager_limit = peer.link.eager_limit();
        let Some(mut rdma) = peer.link.rdma(&mut self.reactor).filter(|rdma| rdma.is_up()) else {
            return false;
        };
        let Some(message) = peer.outbound.transfers.get_mut(&id) else { return false };
        let is_message = message.header.kind.needs_credit() || message.header.kind == Kind::Reply;
        // A send within the eager limit may be copied and completed at any time.
        let is_long = message.wanted >= self.local.config.register_from.0 && message.wanted > eager_limit;
        let start = message.source.as_run().filter(|_| is_message && is_long && message.may_go_directly);
        let Some(start) = start else { return false };
        message.may_go_directly = false;
        // SAFETY: the message holds the pin, and drops it before its buffer goes back.
        let pin = unsafe { pin_for_reading(start, message.wanted) };
        let window = rdma.open_window(&pin, 0, true);
        if window.remote_keys.is_empty()
            || !peer.write(Kind::ReadOffer, Mode::Whole, 0, &[id], Source::of(&window.encode()))
        {
            return false;
        }
        if let Some(message) = peer.outbound.transfers.get_mut(&id) {
            (message.stage, message.hold) = (Stage::OfferedForRead, Some(SourceGuard::Pin(Box::new(pin))));
        }
        peer.outbound.streaming.pop_front();
        true
    }

    /// The receiver could not read the offered buffer, so the payload goes in chunks.
    pub(in crate::protocol) fn on_resend(&mut self, slot: usize, id: u64) {
        let outbound = &mut self.peers[slot].outbound;
        if let Some(message) =
            outbound.transfers.get_mut(&id).filter(|message| message.stage == Stage::OfferedForRead)
        {
            (message.stage, message.hold) = (Stage::Flowing, None);
            outbound.streaming.push_back(id);
            self.reactor.schedule_write(slot);
        }
    }

    pub(in crate::protocol) fn on_read_offer(
        &mut self,
        slot: usize,
        id: u64,
        window: View<'_>,
    ) -> Result<(), Malformed> {
        const MISPLACED: Malformed = Malformed("an offer to read is out of place");
        let (peer, window) = (&mut self.peers[slot], Window::decode(&Source::View(window).to_vec())?);
        let rdma = peer.link.rdma(&mut self.reactor);
        let mut rdma = rdma.filter(|rdma| !rdma.is_running(Purpose::ReadOffer(id))).ok_or(MISPLACED)?;
        let is_private = |owner| !matches!(owner, Owner::Put | Owner::Shape | Owner::Fetch(_));
        let incoming =
            peer.incoming.get_mut(&id).filter(|incoming| is_private(incoming.owner)).ok_or(MISPLACED)?;
        let len = incoming.wanted;
        incoming.prepare(0, len)?;
        if !rdma.is_up() || incoming.buffer.span().len() < len || window.len != len as u64 {
            self.send_control(slot, Kind::Resend, [id, 0]);
            return Ok(());
        }
        incoming.is_read_by_rdma = true;
        let local = incoming.buffer.span().clone().prefix(len);
        rdma.start_read(Purpose::ReadOffer(id), local, window, &self.regions);
        self.reactor.schedule_write(slot);
        Ok(())
    }

    pub(super) fn on_rendezvous_read(&mut self, slot: usize, id: u64, has_landed: bool) {
        let Some(incoming) =
            self.peers[slot].incoming.get_mut(&id).filter(|incoming| incoming.is_read_by_rdma)
        else {
            return;
        };
        incoming.is_read_by_rdma = false;
        if !has_landed {
            return self.send_control(slot, Kind::Resend, [id, 0]);
        }
        // SAFETY: the local RDMA completion has reported every byte as written.
        unsafe { incoming.buffer.advance(incoming.wanted) };
        self.send_control(slot, Kind::Done, [id, 0]);
        self.on_payload_complete(slot, id);
    }

    /// Must be called before a transfer's receive buffer is replaced or released. The payload then comes in chunks.
    #[inline]
    pub(in crate::protocol) fn stop_rdma_read(&mut self, slot: usize, id: u64) {
        if self.peers[slot].link.has_rdma()
            && self.peers[slot]
                .incoming
                .get_mut(&id)
                .is_some_and(|incoming| std::mem::take(&mut incoming.is_read_by_rdma))
        {
            self.abandon_rdma(slot, Purpose::ReadOffer(id));
            self.send_control(slot, Kind::Resend, [id, 0]);
        }
    }
}
