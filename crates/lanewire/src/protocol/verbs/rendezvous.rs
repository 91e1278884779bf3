//! Long payloads by RDMA read. The sender lends its buffer in place of chunks, and the receiver's adapter fetches it, so
//! no peer ever writes private memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::rdma_ops::open_window;
use crate::{
    memory::{Source, View},
    os::verbs::Access,
    protocol::{
        Engine,
        incoming::Owner,
        outgoing::{SourceGuard, Stage},
    },
    transport::verbs::{Pin, Purpose, RdmaDirection, RdmaOp},
    wire::{
        Malformed,
        frame::{Kind, Mode},
        verbs::Window,
    },
};

impl Engine {
    /// Lends the payload of the transfer whose turn it is, if registering it costs less than copying it.
    pub(in crate::protocol) fn offer_read(&mut self, slot: usize, id: u64) -> bool {
        let peer = &mut self.peers[slot];
        let Some(verbs) = peer.session.verbs.as_deref_mut().filter(|verbs| verbs.is_up()) else {
            return false;
        };
        let Some(message) = peer.outbound.transfers.get_mut(&id) else { return false };
        let is_message = message.header.kind.needs_credit() || message.header.kind == Kind::Reply;
        // A send within the eager limit may be copied and completed at any time.
        let is_long =
            message.wanted >= self.local.config.register_from.0 && message.wanted > peer.eager_limit;
        let start = message.source.as_run().filter(|_| is_message && is_long && message.may_go_directly);
        let Some(start) = start else { return false };
        message.may_go_directly = false;
        // SAFETY: the message holds the pin, and drops it before its buffer goes back.
        let pin = unsafe { Pin::new(start, message.wanted, Access::SOURCE.read_by_peers(true)) };
        let window = open_window(&mut verbs.lanes, &self.local.ports.usable, &pin, 0);
        if window.remote_keys.is_empty()
            || !peer.write(Kind::ReadOffer, Mode::Whole, 0, &[id], Source::of(&window.encode()))
        {
            return false;
        }
        if let Some(message) = peer.outbound.transfers.get_mut(&id) {
            (message.stage, message.hold) = (Stage::Lent, Some(SourceGuard::Pin(Box::new(pin))));
        }
        peer.outbound.streaming.pop_front();
        true
    }

    /// The receiver could not read what was lent.
    pub(in crate::protocol) fn on_resend(&mut self, slot: usize, id: u64) {
        let outbound = &mut self.peers[slot].outbound;
        if let Some(message) = outbound.transfers.get_mut(&id).filter(|message| message.stage == Stage::Lent)
        {
            (message.stage, message.hold) = (Stage::Flowing, None);
            outbound.streaming.push_back(id);
            self.schedule_pump(slot);
        }
    }

    pub(in crate::protocol) fn on_read_offer(
        &mut self,
        slot: usize,
        id: u64,
        window: View<'_>,
    ) -> Result<(), Malformed> {
        const MISPLACED: Malformed = Malformed("a loan is out of place");
        let (peer, window) = (&mut self.peers[slot], Window::decode(&Source::View(window).to_vec())?);
        let verbs = peer.session.verbs.as_deref_mut();
        let verbs =
            verbs.filter(|verbs| !verbs.rdma_ops.contains_key(&Purpose::ReadOffer(id))).ok_or(MISPLACED)?;
        let is_private = |owner| !matches!(owner, Owner::Put | Owner::Shape | Owner::Fetch(_));
        let incoming =
            peer.incoming.get_mut(&id).filter(|incoming| is_private(incoming.owner)).ok_or(MISPLACED)?;
        let len = incoming.wanted;
        incoming.prepare(0, len)?;
        if !verbs.is_up() || incoming.receive_buffer.span().len() < len || window.len != len as u64 {
            self.send_control(slot, Kind::Resend, [id, 0]);
            return Ok(());
        }
        incoming.is_borrowed = true;
        let (local, from) =
            (incoming.receive_buffer.span().clone().prefix(len), self.local.config.register_from.0);
        let regions = |address| self.regions.pin_at(address);
        let mut moving =
            RdmaOp::new(RdmaDirection::Read, local, from, &regions, verbs.spares.pop().unwrap_or_default());
        moving.place(&Arc::new(window), 0, len, &regions);
        verbs.start(Purpose::ReadOffer(id), moving);
        self.schedule_pump(slot);
        Ok(())
    }

    pub(super) fn on_rendezvous_read(&mut self, slot: usize, id: u64, has_landed: bool) {
        let Some(incoming) = self.peers[slot].incoming.get_mut(&id).filter(|incoming| incoming.is_borrowed)
        else {
            return;
        };
        incoming.is_borrowed = false;
        if !has_landed {
            return self.send_control(slot, Kind::Resend, [id, 0]);
        }
        // SAFETY: this side's own adapter has reported every byte as written.
        unsafe { incoming.receive_buffer.advance(incoming.wanted) };
        self.send_control(slot, Kind::Done, [id, 0]);
        self.on_landed(slot, id);
    }

    /// Must come before a transfer's landing changes or goes. The payload then comes in chunks.
    #[inline]
    pub(in crate::protocol) fn stop_reading(&mut self, slot: usize, id: u64) {
        if self.peers[slot].session.verbs.is_some()
            && self.peers[slot]
                .incoming
                .get_mut(&id)
                .is_some_and(|incoming| std::mem::take(&mut incoming.is_borrowed))
        {
            self.abandon_rdma(slot, Purpose::ReadOffer(id));
            self.send_control(slot, Kind::Resend, [id, 0]);
        }
    }
}
