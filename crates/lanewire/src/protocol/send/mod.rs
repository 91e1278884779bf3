//! The sending side of messages and accesses.
//!
//! [`Outbound`] holds what one peer has yet to take. This file says how a send begins and how it ends, and `pump` does
//! what lies between.

mod close;
mod device;
mod direct;
mod lease;
mod offer;
mod outgoing;
mod pump;
mod queue;
mod rdma;
mod read_offer;

use std::{collections::VecDeque, mem};

pub use direct::{Whole, send_buffered, send_unbuffered};
use foldhash::HashMap;
pub use lease::Lease;
use offer::Offers;
use outgoing::{OfferState, Stage};
pub use outgoing::{Outgoing, SourceGuard};
use queue::SendQueue;
pub use rdma::RdmaAccess;
use read_offer::ReadOffer;

use super::{
    core::Core,
    ops::{Notice, OnComplete, Phase},
    peer::{Peer, cost},
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Source, Span},
    message::{Flow, Level},
    os,
    wire::frame::{Header, Kind, Quota, Reason},
};

/// An active message with a longer payload is announced, so that its handler can choose a buffer or refuse it.
pub const LARGE: usize = 64 << 10;
/// The most gets and chunked puts that may be under way to one peer. Later ones wait in order.
pub const MAX_OPEN: usize = 256;
/// An access with a bulky target layout waits until fewer than this many are under way.
pub const MAX_OPEN_BULKY: usize = 4;

/// The send queues and the unfinished transfers for one peer.
#[derive(Default)]
pub struct Outbound {
    slot: usize,
    queue: SendQueue,
    /// Answers to gets. They bypass `queue`, whose head may be a flush that waits for the peer's answers. Otherwise two
    /// peers that flush each other would deadlock.
    answers: SendQueue,
    /// Gets without their answer, and puts that are under way in chunks or slices.
    open: usize,
    /// Messages that have started, by id.
    transfers: HashMap<u64, Outgoing>,
    /// The eager message whose chunks must go before the next message starts.
    pushing: Option<u64>,
    /// Transfers that take turns to send chunks. One that has ended is skipped.
    streaming: VecDeque<u64>,
    /// Accesses whose RDMA operation has ended, and that go on as frames at the head of the queue.
    returned: Vec<u64>,
    /// Made at the first offer, as most peers never get one.
    offers: Option<Box<Offers>>,
    lent_chunks: device::LentChunks,
    last_id: u64,
    /// The id up to which the queue has been searched for replies that may pass it.
    searched_id: u64,
    /// The memory that copies take.
    copied: usize,
    /// Whether the link was full when it was last tried.
    is_blocked: bool,
    /// Whether the next message waits for work on a device.
    awaits_device: bool,
    /// Whether a send gave up waiting and was copied, and none has started since.
    is_stalled: bool,
    /// Whether the peer may have closed without taking a send that had completed.
    has_dropped_sends: bool,
    /// Whether it certainly has, and lives on. A peer that closes its worker wants nothing more.
    has_missed_sends: bool,
}

impl Outbound {
    /// Frees the room that earlier messages took.
    pub fn trim(&mut self) {
        self.queue.trim();
        self.transfers.shrink_to_fit();
        self.streaming.shrink_to_fit();
    }

    pub fn new(slot: usize) -> Self {
        Self { slot, ..Self::default() }
    }

    pub fn has_messages(&self) -> bool {
        !self.queue.is_empty() || !self.transfers.is_empty() || !self.answers.is_empty() || self.open != 0
    }

    /// Whether a new message would overtake nothing.
    pub fn is_in_step(&self) -> bool {
        self.queue.is_empty() && self.pushing.is_none()
    }

    #[cfg(any(test, feature = "fake-link"))]
    pub fn copied(&self) -> usize {
        self.copied
    }

    /// The id that the next message will get.
    #[cfg(feature = "tokio")]
    pub fn next_id(&self) -> u64 {
        self.last_id + 1
    }

    /// Whether the message with this id, or an earlier one, has yet to start.
    #[cfg(feature = "tokio")]
    pub fn is_queued_up_to(&self, id: u64) -> bool {
        self.queue.front().is_some_and(|message| message.id <= id)
    }

    pub fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Whether a payload of this length may be copied. An empty queue takes a copy of any length.
    pub fn has_room(&self, core: &Core, len: usize) -> bool {
        self.copied == 0 || self.copied + Outgoing::weight(len) <= core.config().send_queue.0
    }

    /// For a send or a put that never waits, and so may have to be copied whole.
    pub fn check_copy(core: &Core, len: usize) -> Result<()> {
        let limit = core.config().max_allocation.0;
        if len <= limit.max(core.config().send_queue.0) {
            return Ok(());
        }
        let text = format!(
            "cannot copy {len} bytes (LANEWIRE_MAX_ALLOCATION is {limit}); use a call that waits, or a request"
        );
        Err(Error::new(ErrorKind::Limit, text))
    }

    /// Gives a message its id and its place in a queue, and sends nothing yet.
    pub fn enqueue(&mut self, core: &mut Core, mut message: Outgoing) {
        let weight = Outgoing::weight(message.source.len());
        self.copied += if message.is_copied() { weight } else { 0 };
        // An access that may use RDMA reserves an id for its shape, in case it falls back to frames.
        self.last_id += 1 + u64::from(matches!(message.guard, Some(SourceGuard::Rdma(_))));
        message.id = self.last_id;
        message.op.inspect(|&op| core.ops[op].transfer = message.id);
        match message.header.kind {
            Kind::Answer => return self.answers.push_back(message),
            Kind::Reply => core.peers[self.slot].replies.add(weight),
            _ => {}
        }
        self.queue.push_back(message);
    }

    /// Queues a message, and sends what can go.
    #[inline]
    pub fn start(&mut self, core: &mut Core, message: Outgoing) {
        let op = message.op.filter(|_| !message.is_copied()).map(|op| core.ops.id(op));
        let may_use_rdma = matches!(message.guard, Some(SourceGuard::Rdma(_)));
        self.enqueue(core, message);
        self.pump_new(core);
        if may_use_rdma && !self.queue.is_empty() {
            self.pass_messages(core);
        }
        // Waiting for room is cheaper than a copy, unless the wait is known to be long.
        if let Some(op) = op.filter(|&op| self.is_stalled && core.ops.phase(op) == Phase::Sending) {
            self.copy_if_short(core, op.index());
        }
    }

    fn pump_new(&mut self, core: &mut Core) {
        core.peers[self.slot].set_clear(false);
        if self.pump(core) {
            core.reactor.schedule_write(self.slot);
        }
    }

    /// Starts a copy of a message. Only a reply is taken when the queue is full: handlers are held back instead.
    pub fn start_copy(&mut self, core: &mut Core, header: Header, payload: Source<'_>) -> Result<Flow> {
        if header.kind != Kind::Reply {
            Self::check_copy(core, payload.len())?;
            if !self.has_room(core, payload.len()) {
                return Ok(Flow::Full);
            }
        }
        self.start(core, Outgoing::copied(header, payload)?);
        Ok(Flow::Accepted)
    }

    /// Completes a short send that cannot leave yet, by copying it, if the queue of copies has room.
    pub fn copy_if_short(&mut self, core: &mut Core, op: usize) {
        let (id, slot) = (core.ops[op].transfer, self.slot);
        // An offered message goes in chunks instead. If the link has room for them all, it needs no copy.
        if self.find(id).is_some_and(|it| it.stage == Stage::OfferedForRead) && self.recall_eager_offers(core)
        {
            self.pump_new(core);
        }
        let Some(len) = self.find(id).map(|message| message.source.len()) else { return };
        let (has_room, link) = (self.has_room(core, len), &mut core.peers[slot].link);
        // A send to a peer that has never been reached must be there to report it if the peer cannot be.
        let may_copy = has_room && link.is_open() && len <= link.eager_limit();
        let is_local = |message: &&mut Outgoing| {
            let is_read = !matches!(message.read_offer, ReadOffer::None | ReadOffer::Expired);
            message.level == Level::Local && message.stage != Stage::InRdma && !is_read
        };
        let Some(message) = self.find(id).filter(is_local).filter(|_| may_copy) else { return };
        if mem::take(&mut message.is_lent) && !link.stop_borrowing(id, &mut core.reactor) {
            return;
        }
        if message.copy() {
            message.op = None;
            self.is_stalled |= message.stage == Stage::Queued;
            self.copied += Outgoing::weight(len);
            core.complete(op);
        }
    }

    /// Whether the peer knows nothing of a message yet.
    pub fn is_queued(&mut self, id: u64) -> bool {
        self.queue.find(id).is_some()
    }

    pub fn header_of(&mut self, id: u64) -> Option<&Header> {
        self.find(id).map(|message| &message.header)
    }

    fn find(&mut self, id: u64) -> Option<&mut Outgoing> {
        self.queue.find(id).or_else(|| self.transfers.get_mut(&id)).or_else(|| self.answers.find_reply(id))
    }

    /// Takes a message that has left the queues out of their counts.
    fn discount(&mut self, peer: &mut Peer, message: &Outgoing) {
        let weight = Outgoing::weight(message.source.len());
        self.copied -= if message.is_copied() { weight } else { 0 };
        if message.header.kind == Kind::Reply {
            peer.replies.remove(weight);
        }
    }

    /// Removes a message from the send queues and their counts. Nothing reads its buffer after this.
    pub fn retire(&mut self, core: &mut Core, id: u64) -> Option<Outgoing> {
        self.pushing.take_if(|pushing| *pushing == id);
        let mut message = (self.transfers.remove(&id).or_else(|| self.queue.remove(id)))
            .or_else(|| self.answers.find_reply(id).is_some().then(|| self.answers.remove(id))?)?;
        message.revoke_read(core, self.slot, true);
        let peer = &mut core.peers[self.slot];
        self.discount(peer, &message);
        message.recall(peer, &mut core.reactor, false);
        // A peer that answers what was never asked has lowered the count already.
        self.open = self.open.saturating_sub(usize::from(message.is_open));
        if message.is_lent {
            peer.link.stop_borrowing(id, &mut core.reactor);
            self.lent_chunks.release(&peer.link, self.transfers.is_empty());
        }
        // This may have unblocked other messages, or the goodbye.
        if !self.queue.is_empty() || !peer.is_clear_for(0) {
            core.reactor.schedule_write(self.slot);
        }
        match message.stage {
            Stage::InRdma => self.abandon_rdma(core, id),
            Stage::Announced => self.close_announcement(core),
            _ => {}
        }
        core.check_replies(self.slot);
        Some(message)
    }

    /// The send of a call or a get is only its first half. A put's notice follows it, under the same operation.
    pub fn complete_send(&mut self, core: &mut Core, op: Option<usize>) {
        let Some(op) = op.filter(|&op| core.ops[op].phase == Phase::Sending) else { return };
        let Some(&OnComplete::Notice(notice)) = core.ops[op].on_complete() else { return core.complete(op) };
        core.ops[op].extra().on_complete = Some(OnComplete::Noticed);
        self.enqueue(core, Outgoing::new(notice.header(), Span::EMPTY, notice.level, Some(op)));
        self.pump_new(core);
    }

    pub fn withdraw(&mut self, core: &mut Core, id: u64) {
        let Some(Outgoing { stage, header, .. }) = self.retire(core, id) else { return };
        let peer = &mut core.peers[self.slot];
        // The put may yet land, which the next flush cannot learn from the adapter.
        if header.kind == Kind::Put
            && matches!(stage, Stage::Flowing | Stage::Unconfirmed)
            && peer.link.has_rdma()
        {
            peer.accesses.expect_no_answer();
        }
        if matches!(stage, Stage::Announced | Stage::Flowing | Stage::OfferedForRead) {
            core.send_control(self.slot, Kind::Abort, [id, 0]);
        }
    }

    pub fn cancel(&mut self, core: &mut Core, id: u64) {
        let Some(message) = self.find(id) else { return };
        match message.stage {
            Stage::Queued if !message.has_begun => self.on_decline(core, id, Reason::Cancelled),
            // Only the receiver knows whether it has matched, so it decides. A copy must not complete it first.
            Stage::Announced => {
                message.level = message.level.max(Level::Delivered);
                core.send_control(self.slot, Kind::Cancel, [id, 0]);
            }
            _ => {}
        }
    }

    pub fn on_accept(&mut self, core: &mut Core, id: u64, len: u64) {
        if self.on_read_answered(core, id, len as usize) {
            return;
        }
        self.on_offer_answered(id, false);
        let Some(message) = self.transfers.get_mut(&id).filter(|it| it.stage == Stage::Announced) else {
            return;
        };
        message.wanted = message.wanted.min(len as usize);
        // A receiver that wants no bytes has finished, and may close before it would see a request to confirm that.
        if message.wanted == 0 {
            return self.finish(core, id);
        }
        message.stage = Stage::Flowing;
        self.streaming.push_back(id);
        self.close_announcement(core);
        core.reactor.schedule_write(self.slot);
    }

    fn finish(&mut self, core: &mut Core, id: u64) {
        let op = self.retire(core, id).and_then(|message| message.op);
        self.complete_send(core, op);
    }

    pub fn on_done(&mut self, core: &mut Core, id: u64) {
        if self.on_read_answered(core, id, 0) {
            return;
        }
        let Some(&Outgoing { stage, offer, .. }) = self.transfers.get(&id) else { return };
        if offer != OfferState::None || matches!(stage, Stage::Unconfirmed | Stage::OfferedForRead) {
            self.on_offer_answered(id, true);
            if let Some(device) = self.transfers.get_mut(&id).and_then(|it| it.device.as_mut()) {
                device.on_done(&mut core.peers[self.slot].link);
            }
            if stage == Stage::Flowing {
                // The payload was copied before its recall, which has promised chunks.
                core.send_control(self.slot, Kind::Abort, [id, 0]);
            }
            self.finish(core, id);
        }
    }

    /// The receiver has not taken up an offer, so the payload goes in chunks.
    pub fn on_resend(&mut self, core: &mut Core, id: u64) {
        if self.on_read_answered(core, id, usize::MAX) {
            return;
        }
        self.on_offer_answered(id, false);
        if let Some(message) =
            self.transfers.get_mut(&id).filter(|it| it.stage == Stage::OfferedForRead && it.device.is_none())
        {
            message.stage = Stage::Flowing;
            self.streaming.push_back(id);
            core.reactor.schedule_write(self.slot);
        }
    }

    pub fn on_decline(&mut self, core: &mut Core, id: u64, reason: Reason) {
        // A put that had completed names no transfer.
        if id == 0 {
            return self.defer_failure(core, core.refusal(self.slot, reason, 0));
        }
        self.transfers.get_mut(&id).into_iter().for_each(|it| it.revoke_read(core, self.slot, false));
        let Some(mut message) = self.retire(core, id) else { return };
        // The peer's access to the buffer must end before the operation completes.
        (message.guard, message.device) = (None, None);
        let (error, is_put) =
            (core.refusal(self.slot, reason, message.header.aux), message.header.kind == Kind::Put);
        if matches!(message.stage, Stage::Flowing | Stage::OfferedForRead) {
            core.send_control(self.slot, Kind::Abort, [id, 0]);
        }
        if is_put || message.op.is_some() {
            self.fail_send(core, message.op, is_put, error);
        } else {
            os::log!(warn, "a message was not delivered: {error}");
            match reason {
                Reason::Closing => self.has_dropped_sends = true,
                Reason::Disconnecting => (self.has_dropped_sends, self.has_missed_sends) = (true, true),
                _ => core.notify(Notice::Failed(error)),
            }
        }
    }

    fn fail_send(&self, core: &mut Core, op: Option<usize>, is_put: bool, error: Error) {
        if is_put && op.is_none_or(|op| core.ops[op].is_disowned()) {
            self.defer_failure(core, error.clone());
        }
        op.into_iter().for_each(|op| core.fail(op, error.clone()));
    }

    /// Reports the refusal of a put that no operation waits for, now and again by the next flush.
    fn defer_failure(&self, core: &mut Core, error: Error) {
        core.peers[self.slot].accesses.keep_failure(error.clone());
        core.notify(Notice::Failed(error));
    }

    /// Counts an access that is made outside these queues, so that a flush waits for it.
    pub fn open_access(&mut self) {
        self.open += 1;
    }

    /// Counts one open access fewer, which may let a later one start.
    pub fn close_access(&mut self, core: &mut Core) {
        self.open = self.open.saturating_sub(1);
        let peer = &core.peers[self.slot];
        if !peer.is_clear_for(0) && !peer.link.has_ended() {
            core.reactor.schedule_write(self.slot);
        }
    }

    pub fn on_credit_recall(&mut self, core: &mut Core, kept: usize) {
        let Peer { credits, link, .. } = &mut core.peers[self.slot];
        // Two senders would otherwise take the same credit from each other for ever, each before it is spent.
        let next =
            self.queue.front().map(|message| message.source.len()).filter(|&len| len <= link.eager_limit());
        let amount = credits.release_above(kept.max(next.map_or(0, cost)));
        core.peers[self.slot].send_quota(&mut core.reactor, Quota::ReturnCredit, amount);
    }

    pub fn on_granted_announcements(&mut self, core: &mut Core, amount: usize) {
        core.peers[self.slot].announced_to.grant(amount);
        self.return_unused_announcements(core);
        core.reactor.schedule_write(self.slot);
    }

    fn close_announcement(&mut self, core: &mut Core) {
        core.peers[self.slot].announced_to.close();
        self.return_unused_announcements(core);
    }

    /// True if there were any to return.
    #[inline]
    fn return_unused_announcements(&self, core: &mut Core) -> bool {
        let unused =
            self.queue.is_empty().then(|| core.peers[self.slot].announced_to.take_unused()).flatten();
        unused
            .map(|amount| {
                core.peers[self.slot].send_quota(&mut core.reactor, Quota::ReturnAnnouncements, amount)
            })
            .is_some()
    }
}
