//! Offers a long payload for a single copy, on links that have that capability.
//!
//! An offer travels with its message's first frame. The receiver answers with a done once it has the payload, or asks
//! for chunks. An eager message must not wait for its receive, so its offer is recalled if it is not taken up soon.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem};

use super::{
    Outbound,
    outgoing::{OfferState, Outgoing, Stage},
};
use crate::{
    link::{
        Reactor,
        single_copy::{Help, PIECE, SHARES},
    },
    protocol::{core::Core, peer::Peer},
    region::Registry,
    wire::frame::{Kind, Location, Mode},
};

/// After an offer was recalled or refused, some eager messages go unoffered. Their number doubles each time, up to this.
const MAX_BACKOFF: u16 = 4096;

#[derive(Default)]
pub struct Offers {
    /// The ids of the eager messages that were offered, the oldest first. Some may have ended.
    eager: VecDeque<u64>,
    /// The oldest of them at the last review.
    reviewed: u64,
    /// How many eager messages are yet to go unoffered, and the length of that backoff.
    unoffered: u16,
    backoff: u16,
    /// The copies that the receiver has shared: each transfer's id, and its ticket.
    shares: VecDeque<(u64, u64)>,
    /// Whether a share has been finished, and the receiver has yet to be told.
    has_finished: bool,
    /// The bytes of chunks that may go before the next piece of a share, so that neither kind starves the other.
    chunks_due: usize,
}

impl Offers {
    /// Where a message's payload lies, if it is to be offered.
    #[inline]
    pub(super) fn locate(
        offers: &mut Option<Box<Self>>,
        message: &Outgoing,
        mode: Mode,
        peer: &mut Peer,
        (reactor, regions): (&Reactor, &Registry),
    ) -> Option<Location> {
        let (kind, len) = (message.header.kind, message.source.len());
        let is_worthwhile = match mode {
            Mode::Whole => false,
            Mode::Pushed => kind == Kind::Tagged && !message.is_copied(),
            // A message within the eager limit is announced for lack of credit, and then moves to the send queue's memory.
            Mode::Announced => len > peer.link.eager_limit().max(peer.link.frame_limit()),
        };
        let start = message.source.as_run().filter(|_| is_worthwhile)?;
        let sender = &peer.link.start_single_copy(reactor)?.sender;
        let offers = offers.get_or_insert_default();
        if mode == Mode::Pushed && offers.unoffered != 0 {
            offers.unoffered -= 1;
            return None;
        }
        let address = if sender.shows_addresses() { start.expose_provenance() as u64 } else { 0 };
        let is_wanted = mode == Mode::Announced || sender.is_offer_wanted(len);
        match regions.buffer_at(start, len).filter(|(buffer, _)| peer.link.pass_buffer(buffer)) {
            Some((buffer, offset)) => Some(Location { address, key: buffer.key(), offset: offset as u64 }),
            None => is_wanted.then_some(Location { address, key: 0, offset: 0 }),
        }
    }

    fn back_off(&mut self) {
        if self.unoffered == 0 {
            self.backoff = MAX_BACKOFF.min(2 * self.backoff + 8);
            self.unoffered = self.backoff;
        }
    }
}

impl Outgoing {
    /// Voids its offer, if it has one. With `has_chunks`, the payload then follows in chunks without being asked for.
    pub(super) fn recall(&mut self, peer: &mut Peer, reactor: &mut Reactor, has_chunks: bool) {
        if self.offer == OfferState::Open {
            self.offer = OfferState::Recalled;
            peer.link.single_copy().inspect(|it| it.sender.recall());
            peer.send_control(
                reactor,
                Kind::Recall,
                [self.id, if has_chunks { self.wanted as u64 } else { 0 }],
            );
        }
    }
}

impl Outbound {
    fn offers(&mut self) -> &mut Offers {
        self.offers.get_or_insert_default()
    }

    /// For an eager message whose offer has been written.
    pub(super) fn note_eager_offer(&mut self, id: u64) {
        self.oldest_eager_offer();
        self.offers().eager.push_back(id);
    }

    fn oldest_eager_offer(&mut self) -> Option<u64> {
        let eager = &mut self.offers.as_mut()?.eager;
        while let Some(id) = eager.front() {
            if self.transfers.get(id).is_some_and(|message| message.offer == OfferState::Open) {
                return Some(*id);
            }
            eager.pop_front();
        }
        None
    }

    /// The receiver has answered a message's offer, if it has one, and will not read its buffer again.
    pub(super) fn on_offer_answered(&mut self, id: u64, is_taken: bool) {
        let Some(message) = self.transfers.get_mut(&id) else { return };
        match (mem::take(&mut message.offer), message.stage) {
            (OfferState::Open, Stage::OfferedForRead) if !is_taken => self.offers().back_off(),
            (OfferState::Open, _) if is_taken => {
                self.offers().backoff = self.offers().backoff.saturating_sub(1)
            }
            _ => {}
        }
    }

    /// Recalls the eager offers if the oldest is the same as at the last review, or if the worker is about to sleep.
    pub fn review_offers(&mut self, core: &mut Core, is_last: bool) {
        let Some(oldest) = self.oldest_eager_offer() else { return };
        if mem::replace(&mut self.offers().reviewed, oldest) == oldest || is_last {
            self.recall_eager_offers(core);
        }
    }

    /// Sends the eager messages that are offered in chunks instead. True if there were any.
    pub(super) fn recall_eager_offers(&mut self, core: &mut Core) -> bool {
        if self.oldest_eager_offer().is_none() {
            return false;
        }
        self.offers().back_off();
        for id in mem::take(&mut self.offers().eager) {
            if let Some(message) = self.transfers.get_mut(&id).filter(|it| it.offer == OfferState::Open) {
                message.recall(&mut core.peers[self.slot], &mut core.reactor, true);
                message.stage = Stage::Flowing;
                self.streaming.push_back(id);
            }
        }
        true
    }

    /// For an exit, after which the buffers of raw calls must not be read.
    pub fn recall_offers(&mut self, core: &mut Core) {
        self.recall_eager_offers(core);
        self.transfers
            .values_mut()
            .for_each(|it| it.recall(&mut core.peers[self.slot], &mut core.reactor, false));
    }

    /// The receiver lets this side write part of a payload.
    pub fn on_share(&mut self, core: &mut Core, id: u64, ticket: u64) {
        // A share whose words are used again has ended. That also bounds the queue.
        self.offers().shares.retain(|&(_, other)| other % SHARES as u64 != ticket % SHARES as u64);
        self.offers().shares.push_back((id, ticket));
        core.reactor.schedule_write(self.slot);
    }

    /// Writes a piece of a shared copy, or tells the receiver of those that are finished. Gives about how many bytes that
    /// took, or `None` if there is nothing to do or it is the turn of chunks.
    #[inline]
    pub(super) fn help(&mut self, core: &mut Core) -> Option<usize> {
        let (peer, offers) = (&mut core.peers[self.slot], self.offers.as_mut()?);
        if offers.has_finished {
            // One frame stands for a run of short shares.
            let next = offers.shares.front().and_then(|(id, _)| self.transfers.get(id));
            if next.is_none_or(|next| next.wanted > PIECE) || !self.streaming.is_empty() {
                // The receiver may be asleep. No transfer has the id 0, so this frame only wakes it.
                peer.queue_control(Kind::Done, [0, 0]);
                offers.has_finished = false;
                return Some(0);
            }
        }
        if offers.shares.is_empty() {
            return None;
        } else if offers.chunks_due != 0 && !self.streaming.is_empty() && !self.is_blocked {
            offers.chunks_due = offers.chunks_due.saturating_sub(peer.link.frame_limit());
            return None;
        }
        // The last share may have turned out to be empty, with a report still due.
        let len =
            self.write_piece(peer).map(|len| len.min(PIECE)).or(self.offers().has_finished.then_some(0))?;
        self.offers().chunks_due = len;
        Some(len)
    }

    /// Gives the length of the payload that the piece belongs to.
    fn write_piece(&mut self, peer: &mut Peer) -> Option<usize> {
        let offers = self.offers.as_mut()?;
        while let Some(&(id, ticket)) = offers.shares.front() {
            let message = self.transfers.get(&id).filter(|message| message.offer == OfferState::Open);
            let payload = message.and_then(|message| Some((message.source.as_run()?, message.wanted)));
            let (Some(payload), Some(single_copy)) = (payload, peer.link.single_copy()) else {
                offers.shares.pop_front();
                continue;
            };
            let locate = |key, offset, len| peer.accesses.mappings.locate_buffer(key, offset, len);
            // SAFETY: the message keeps its payload, and the mappings keep what they locate.
            match unsafe { single_copy.sender.help(ticket, payload, locate) } {
                Help::NothingLeft => drop(offers.shares.pop_front()),
                Help::Last => {
                    offers.shares.pop_front();
                    offers.has_finished = true;
                    return Some(payload.1);
                }
                Help::More => {
                    // Shorter messages take turns with a long one.
                    let next = offers.shares.get(1).and_then(|(id, _)| self.transfers.get(id));
                    if next.is_some_and(|next| next.wanted < payload.1 / 2) {
                        offers.shares.swap(0, 1);
                    }
                    return Some(payload.1);
                }
            }
        }
        None
    }
}
