//! Sends by RDMA, on links that offer it. Each goes back to frames where that fails.
//!
//! A put becomes an RDMA write and a get an RDMA read, in which the target's processor takes no part. The initiator asks
//! once for each key's window. An access that fails the initiator's checks is sent as frames too, so that the target
//! decides whether to refuse it.
//!
//! The sender of a long message offers its buffer in place of chunks, and the receiver reads it, so no peer ever writes
//! private memory.
#![allow(unsafe_code)]

use std::{mem, sync::Arc};

use super::{
    MAX_OPEN, Outbound,
    outgoing::{Outgoing, SourceGuard, Stage},
    pump::PumpStep,
};
use crate::{
    link::rdma::{LONG_RUN, MAX_RUNS, Purpose, RdmaDirection, WHOLE_LIMIT, Windows, pin_for_reading},
    memory::{Layout, Source, Span},
    protocol::{core::Core, ops::OpId},
    region::{Key, LocalCounter, Remote, Rights},
    wire::{
        access::{SHAPED, TargetLayout},
        frame::{Header, Kind, Mode},
    },
};

/// Accesses that fall back to frames stay open, and must leave room for the access at the head of the queue.
const MAX_RDMA_OPS: usize = MAX_OPEN / 2;

/// The state of a queued access that may use RDMA.
pub struct RdmaAccess {
    shape: Option<Arc<TargetLayout>>,
    /// It may start once so many accesses are known to have taken effect.
    fence: u64,
    has_asked: bool,
}

impl RdmaAccess {
    /// `None` if RDMA is not worthwhile for this copy. For a short put it is not, as frames are batched.
    #[inline]
    pub fn plan(core: &Core, remote: &Remote, is_put: bool, len: usize) -> Option<Self> {
        let peer = &core.peers[remote.peer.slot()];
        let is_worthwhile = peer.link.may_get_rdma(&core.reactor)
            && len > if is_put { WHOLE_LIMIT } else { 0 }
            && remote.shape.as_ref().is_none_or(|shape| shape.runs() <= MAX_RUNS.min(len / LONG_RUN));
        is_worthwhile.then(|| Self {
            shape: remote.shape.clone(),
            fence: peer.accesses.fenced(),
            has_asked: false,
        })
    }
}

/// The remote side of an access, as its header and its target layout give it.
struct RemoteSide<'a> {
    plain: [(u64, Layout); 1],
    shape: Option<&'a TargetLayout>,
    counter: Option<(u64, usize)>,
}

impl<'a> RemoteSide<'a> {
    fn new(header: &Header, access: &'a RdmaAccess, len: usize) -> Self {
        let words = header.words();
        let counter = (header.kind == Kind::Put && words.len() > 3).then(|| (words[3], words[4] as usize));
        Self {
            plain: [(words[1], Layout::contiguous(words[2] as usize, len))],
            shape: access.shape.as_deref(),
            counter,
        }
    }

    fn parts(&self) -> &[(u64, Layout)] {
        self.shape.map_or(&self.plain, |shape| &shape.parts)
    }

    /// Whether the target would allow an access, and has opened all of it.
    fn is_open(&self, windows: &Windows, right: Rights) -> bool {
        let may_count = |(key, offset): (u64, usize)| {
            let window = windows.get(key, Rights::ATOMIC, offset.saturating_add(LocalCounter::LEN));
            window.is_some_and(|window| offset.wrapping_add(window.address_low_byte.into()).is_multiple_of(8))
        };
        let has_remote_keys = |(key, layout): &(u64, Layout)| {
            windows.get(*key, right, layout.extent()).is_some_and(|window| !window.remote_keys.is_empty())
        };
        self.counter.is_none_or(may_count) && self.parts().iter().all(has_remote_keys)
    }
}

impl Outbound {
    /// Puts an access into the queue as frames, in its old place. The id before its own was kept for its shape.
    fn requeue(&mut self, mut message: Outgoing) {
        if let Some(SourceGuard::Rdma(RdmaAccess { shape: Some(shape), .. })) = message.guard.take() {
            let mut frame = Outgoing::shape(shape);
            frame.id = message.id - 1;
            self.queue.insert(frame);
        }
        message.stage = Stage::Queued;
        self.queue.insert(message);
    }

    /// Queues the accesses that fell back to frames, before any flush that waits for them. Nothing may come between a
    /// shape and its access.
    #[inline]
    pub(super) fn requeue_returned(&mut self) {
        let follows_shape = |Outgoing { header, guard, .. }: &Outgoing| {
            matches!(header.kind, Kind::Put | Kind::Get) && header.aux & SHAPED != 0 && guard.is_none()
        };
        if self.returned.is_empty() || self.queue.front().is_some_and(follows_shape) {
            return;
        }
        while let Some(id) = self.returned.pop() {
            if let Some(mut message) = self.transfers.remove(&id) {
                (message.is_open, self.open) = (false, self.open.saturating_sub(1));
                self.requeue(message);
            }
        }
    }

    /// Decides on the access at the head of the queue, which has an [`RdmaAccess`].
    pub(super) fn start_access(&mut self, core: &mut Core) -> PumpStep {
        self.try_rdma(core).unwrap_or_else(|| {
            self.queue.pop_front().into_iter().for_each(|message| self.requeue(message));
            PumpStep::Wrote
        })
    }

    /// `None` if the access is to go as frames.
    fn try_rdma(&mut self, core: &mut Core) -> Option<PumpStep> {
        let (peer, message) = (&mut core.peers[self.slot], self.queue.front_mut()?);
        let mut rdma = peer.link.rdma(&mut core.reactor)?;
        let Some(SourceGuard::Rdma(access)) = &mut message.guard else { return None };
        let (direction, right, local) = match message.header.kind {
            Kind::Put => (RdmaDirection::Write, Rights::WRITE, message.source.clone()),
            _ => (RdmaDirection::Read, Rights::READ, core.ops[message.op?].sink.clone()),
        };
        // A short get loses less by going as a frame than by waiting.
        let (is_long, is_fenced) = (local.len() > WHOLE_LIMIT, !peer.accesses.has_flushed(access.fence));
        let is_asking = access.has_asked && rdma.windows().awaits_answers();
        if rdma.is_connecting() || is_fenced || is_asking || self.open >= MAX_RDMA_OPS {
            return is_long.then_some(PumpStep::Idle);
        } else if !rdma.is_up() {
            return None;
        }
        let target = RemoteSide::new(&message.header, access, local.len());
        if !target.is_open(rdma.windows(), right) {
            let keys =
                target.parts().iter().map(|part| part.0).chain(target.counter.map(|counter| counter.0));
            let (keys, mut asked) = (keys.map(Key::from_bits).collect(), Vec::new());
            message.has_begun |= is_long;
            let waits = !mem::replace(&mut access.has_asked, true)
                && rdma.windows().request(keys, is_long, |key| asked.push(key));
            asked.into_iter().for_each(|key| peer.queue_control(Kind::Open, [key.to_bits(), 0]));
            return (waits && is_long).then_some(PumpStep::Wrote);
        }
        rdma.start_access(Purpose::Access(message.id), (direction, local), target.parts(), &core.regions);
        let mut message = self.queue.pop_front()?;
        (message.stage, message.has_begun, self.is_stalled) = (Stage::InRdma, true, false);
        self.transfers.insert(message.id, message);
        self.open += 1;
        Some(PumpStep::Wrote)
    }

    /// Ends an access whose RDMA operation has ended, or lets it go on as frames. Gives a get that has landed.
    pub fn on_rdma_access_end(&mut self, core: &mut Core, id: u64, succeeded: bool) -> Option<OpId> {
        let Some(message) = self.transfers.get_mut(&id) else {
            self.close_access(core);
            return None;
        };
        let Some(SourceGuard::Rdma(access)) = &message.guard else { return None };
        let (peer, op, len) = (&mut core.peers[self.slot], message.op, message.source.len());
        let target = RemoteSide::new(&message.header, access, len);
        if let (true, Some((counter, at))) = (succeeded, target.counter) {
            // The target's processor updates the counter, now that the bytes are in its memory.
            let header =
                Header::new(Kind::Put, 0, Some(0), &[target.parts()[0].0, 0, counter, at as u64, len as u64]);
            self.copied -= if message.is_copied() { Outgoing::weight(len) } else { 0 };
            *message = Outgoing::new(header, Span::EMPTY, message.level, op);
            (message.id, message.has_begun) = (id, true);
            peer.counters.count_sent(0, len);
        } else if succeeded {
            let get = op.filter(|_| message.header.kind != Kind::Put);
            message.stage = Stage::Unconfirmed;
            peer.counters.count_sent(1, len);
            get.inspect(|&get| peer.counters.count_received(1, core.ops[get].sink.len()));
            self.retire(core, id);
            self.close_access(core);
            self.complete_send(core, op);
            return get.map(|get| core.ops.id(get));
        }
        (message.stage, message.is_open) = (Stage::Queued, true);
        self.returned.push(id);
        peer.set_clear(false);
        None
    }

    /// For an access that is withdrawn. It stays open until its posted RDMA operations have completed.
    pub(super) fn abandon_rdma(&self, core: &mut Core, id: u64) {
        core.rdma(self.slot).into_iter().for_each(|mut rdma| rdma.abandon(Purpose::Access(id)));
    }

    /// Offers the next transfer's payload for an RDMA read, if registering it costs less than copying it.
    pub(super) fn offer_read(&mut self, core: &mut Core, id: u64) -> bool {
        let (register_from, peer) = (core.config().register_from.0, &mut core.peers[self.slot]);
        let eager_limit = peer.link.eager_limit();
        let rdma = peer.link.rdma(&mut core.reactor).filter(|rdma| rdma.is_up());
        let (Some(mut rdma), Some(message)) = (rdma, self.transfers.get_mut(&id)) else { return false };
        let is_message = message.header.kind.needs_credit() || message.header.kind == Kind::Reply;
        // A send within the eager limit may be copied and completed at any time.
        let is_long = message.wanted >= register_from && message.wanted > eager_limit;
        let start = message.source.as_run().filter(|_| is_message && is_long && message.may_offer_read);
        let Some(start) = start else { return false };
        message.may_offer_read = false;
        // SAFETY: the message holds the pin, and drops it before its buffer goes back.
        let pin = unsafe { pin_for_reading(start, message.wanted) };
        let window = rdma.open_window(&pin, 0, true);
        let is_offered = !window.remote_keys.is_empty()
            && peer.write(Kind::ReadOffer, Mode::Whole, 0, &[id], Source::of(&window.encode()));
        if is_offered {
            (message.stage, message.guard) = (Stage::OfferedForRead, Some(SourceGuard::Pin(Box::new(pin))));
            self.streaming.pop_front();
        }
        is_offered
    }

    /// The receiver could not read the offered buffer, so the payload goes in chunks.
    pub fn on_resend(&mut self, core: &mut Core, id: u64) {
        self.on_offer_answered(id, false);
        if let Some(message) =
            self.transfers.get_mut(&id).filter(|it| it.stage == Stage::OfferedForRead && it.device.is_none())
        {
            (message.stage, message.guard) = (Stage::Flowing, None);
            self.streaming.push_back(id);
            core.reactor.schedule_write(self.slot);
        }
    }
}
