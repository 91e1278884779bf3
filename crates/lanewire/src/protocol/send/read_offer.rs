//! Offers a message's payload for RDMA reads in place of chunks, so that no peer ever writes private memory.
//!
//! The offer travels just before the message's first frame, or else follows the receiver's accept. The receiver answers
//! with a done, or asks for chunks. Either takes effect only once the offer has closed.
#![allow(unsafe_code)]

use super::{
    Outbound,
    outgoing::{Outgoing, Stage},
    pump::PumpStep,
};
use crate::{
    link::{
        Reactor,
        rdma::{Ending, OfferTiming},
    },
    memory::Source,
    protocol::{core::Core, peer::Peer},
    region::Registry,
    wire::frame::{Kind, Mode},
};

/// How far a message's offer has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadOffer {
    None,
    /// The peer has not been told yet.
    Unsent,
    Open,
    /// It has been revoked, and the peer's answer is still to come.
    Expired,
    /// The peer has answered.
    Closing,
}

impl Outgoing {
    /// Opens and writes the offer. True once the peer has it, and false if there is to be none.
    fn write_offer(
        &mut self,
        timing: Option<OfferTiming>,
        peer: &mut Peer,
        (reactor, regions): (&mut Reactor, &Registry),
    ) -> Result<bool, PumpStep> {
        let Some(mut rdma) = peer.link.rdma(reactor) else { return Ok(false) };
        if let Some(timing) = timing.filter(|_| self.read_offer == ReadOffer::None && self.may_offer_read) {
            // SAFETY: the message ends its offer before it lets go of its buffer, or is copied.
            let is_open = unsafe { rdma.open_offer(self.id, (&self.source, self.wanted), timing, regions) };
            self.may_offer_read = timing == OfferTiming::Early && is_open.is_some();
            if is_open == Some(true) {
                self.read_offer = ReadOffer::Unsent;
            }
        }
        if self.read_offer == ReadOffer::Unsent {
            let (window, is_early) =
                (rdma.offered_window(self.id).ok_or(PumpStep::Idle)?, self.stage == Stage::Queued);
            if !peer.write(Kind::ReadOffer, Mode::Whole, is_early.into(), &[self.id], Source::of(&window)) {
                return Err(PumpStep::LinkIsFull);
            }
            self.read_offer = ReadOffer::Open;
        }
        Ok(self.read_offer != ReadOffer::None)
    }

    /// For a message whose first frame is about to be written. One that `is_short` may be copied while it waits.
    pub(super) fn offer_read_early(
        &mut self,
        mode: Mode,
        is_short: bool,
        peer: &mut Peer,
        local: (&mut Reactor, &Registry),
    ) -> Result<bool, PumpStep> {
        let timing = match mode {
            Mode::Pushed if self.header.kind == Kind::Tagged && !self.is_copied() => Some(OfferTiming::Eager),
            Mode::Announced if !is_short => Some(OfferTiming::Early),
            _ => None,
        };
        self.write_offer(timing, peer, local)
    }

    /// Ends its offer at once, if it has one. `may_be_read` is as for [`Rdma::revoke_offer`](crate::link::rdma::Rdma).
    pub(super) fn revoke_read(&mut self, core: &mut Core, slot: usize, may_be_read: bool) {
        let was = std::mem::replace(&mut self.read_offer, ReadOffer::None);
        if let Some(mut rdma) = (was != ReadOffer::None).then(|| core.rdma(slot)).flatten() {
            rdma.revoke_offer(self.id, may_be_read && was != ReadOffer::Closing);
        }
    }
}

impl Outbound {
    /// Offers the payload of the transfer whose turn it is. `None` if it is to go in chunks.
    pub(super) fn offer_read(&mut self, core: &mut Core, id: u64) -> Option<PumpStep> {
        let peer = &mut core.peers[self.slot];
        let message = peer.link.has_rdma().then(|| self.transfers.get_mut(&id))??;
        let is_message = message.header.kind.needs_credit() || message.header.kind == Kind::Reply;
        // A send within the eager limit may be copied and completed at any time.
        let timing = (is_message && message.wanted > peer.link.eager_limit()).then_some(OfferTiming::Late);
        match message.write_offer(timing, peer, (&mut core.reactor, &core.regions)) {
            Ok(false) => return None,
            Ok(true) => message.stage = Stage::OfferedForRead,
            Err(step) => return Some(step),
        }
        self.streaming.pop_front();
        Some(PumpStep::Wrote)
    }

    /// The receiver wants no more than so many bytes in chunks, which is 0 if it has read them. False if the message has no
    /// offer that this could answer.
    pub(super) fn on_read_answered(&mut self, core: &mut Core, id: u64, wanted: usize) -> bool {
        let Some(message) = self.transfers.get_mut(&id) else { return false };
        match message.read_offer {
            ReadOffer::None | ReadOffer::Unsent => return false,
            // A goodbye has followed the answer.
            ReadOffer::Closing if wanted == 0 && message.wanted == 0 => self.finish(core, id),
            ReadOffer::Closing => {}
            ReadOffer::Open | ReadOffer::Expired => {
                (message.read_offer, message.wanted) = (ReadOffer::Closing, message.wanted.min(wanted));
                if message.wanted == 0 {
                    message.ends_at = 0;
                }
                if std::mem::replace(&mut message.stage, Stage::OfferedForRead) == Stage::Announced {
                    self.close_announcement(core);
                    core.reactor.schedule_write(self.slot);
                }
                if core.rdma(self.slot).is_none_or(|mut rdma| rdma.close_offer(id)) {
                    self.on_read_offer_end(core, id, Ending::Succeeded);
                }
            }
        }
        true
    }

    /// An offer has closed, or an eager one has waited too long for its receiver.
    pub fn on_read_offer_end(&mut self, core: &mut Core, id: u64, ending: Ending) {
        let slot = self.slot;
        let Some(message) = self.find(id) else { return };
        match (message.read_offer, ending) {
            (ReadOffer::Closing, Ending::Succeeded) if message.wanted == 0 => self.finish(core, id),
            (ReadOffer::Closing, Ending::Succeeded) => {
                (message.read_offer, message.stage) = (ReadOffer::None, Stage::Flowing);
                self.streaming.push_back(id);
                core.reactor.schedule_write(slot);
            }
            (was @ (ReadOffer::Unsent | ReadOffer::Open), Ending::Failed) => {
                message.revoke_read(core, slot, true);
                message.read_offer =
                    if was == ReadOffer::Open { ReadOffer::Expired } else { ReadOffer::None };
                message.op.into_iter().for_each(|op| self.copy_if_short(core, op));
            }
            _ => {}
        }
    }
}
