//! Puts by RDMA write and gets by RDMA read, in which the target's processor takes no part.
//!
//! The initiator asks once for each key's window. An access that fails the initiator's checks, or whose RDMA operation
//! fails, is sent as frames, so that the target decides whether to refuse it.

use std::sync::Arc;

use crate::{
    link::{
        CloseState,
        rdma::{LONG_RUN, MAX_RUNS, Purpose, RdmaDirection, WHOLE_LIMIT, Window, Windows},
    },
    memory::{Layout, Source, Span, View},
    protocol::{
        Engine,
        one_sided::{MAX_OPEN, shape_message},
        outgoing::{Outbound, Outgoing, SourceGuard, Stage},
    },
    region::{Key, LocalCounter, Remote, Rights},
    wire::{
        Malformed,
        access::{Action, TargetLayout},
        frame::{Header, Kind, Mode},
    },
};

/// Accesses that fall back to frames stay open, and must leave room for the access at the head of the queue.
const MAX_RDMA_OPS: usize = MAX_OPEN / 2;

/// The state of a queued access that may use RDMA.
pub struct Direct {
    spread: Option<Arc<TargetLayout>>,
    /// It may start once so many accesses are known to have taken effect.
    fence: u64,
    has_asked: bool,
}

/// What became of the access at the head of the queue.
pub enum RdmaOutcome {
    Started,
    Blocked,
    Frames,
}

/// The remote side of an access, as its header and its target layout give it.
struct Target<'a> {
    plain: [(u64, Layout); 1],
    spread: Option<&'a TargetLayout>,
    counter: Option<(u64, usize)>,
}

impl<'a> Target<'a> {
    fn new(header: &Header, direct: &'a Direct, len: usize) -> Self {
        let words = header.words();
        let counter = (header.kind == Kind::Put && words.len() > 3).then(|| (words[3], words[4] as usize));
        Self {
            plain: [(words[1], Layout::contiguous(words[2] as usize, len))],
            spread: direct.spread.as_deref(),
            counter,
        }
    }

    fn parts(&self) -> &[(u64, Layout)] {
        self.spread.map_or(&self.plain, |spread| &spread.parts)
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
        let queue = &mut self.queue;
        let id = message.id;
        let spread =
            if let Some(SourceGuard::Direct(direct)) = message.hold.take() { direct.spread } else { None };
        message.stage = Stage::Queued;
        queue.insert(message);
        if let Some(spread) = spread {
            let mut shape = shape_message(spread);
            shape.id = id - 1;
            queue.insert(shape);
        }
    }

    /// Queues the accesses that fell back to frames, before any flush that waits for them. Nothing may come between a
    /// shape and its access.
    #[inline]
    pub(in crate::protocol) fn requeue_returned(&mut self) {
        if self.returned.is_empty() || self.queue.front().is_some_and(Outgoing::follows_shape) {
            return;
        }
        while let Some(id) = self.returned.pop() {
            if let Some(mut message) = self.transfers.remove(&id) {
                (message.is_open, self.open) = (false, self.open.saturating_sub(1));
                self.requeue(message);
            }
        }
    }
}

impl Engine {
    /// The RDMA state for an access, if RDMA is worthwhile. For a short put it is not, as frames are batched.
    #[inline]
    pub(in crate::protocol) fn plan_rdma(
        &self,
        slot: usize,
        remote: &Remote,
        action: Action,
        direction: RdmaDirection,
        len: usize,
    ) -> Option<Direct> {
        let peer = &self.peers[slot];
        let is_worth_it = || {
            len > if direction == RdmaDirection::Write { WHOLE_LIMIT } else { 0 }
                && remote.spread.as_ref().is_none_or(|spread| spread.runs() <= MAX_RUNS.min(len / LONG_RUN))
        };
        (peer.link.may_get_rdma(&self.reactor) && action == Action::Copy && is_worth_it()).then(|| Direct {
            spread: remote.spread.clone(),
            fence: peer.rma_initiator.fenced,
            has_asked: false,
        })
    }

    /// Decides on the access at the head of the queue, which has a [`Direct`].
    pub(in crate::protocol) fn start_access(&mut self, slot: usize) -> RdmaOutcome {
        let outcome = self.try_rdma(slot).unwrap_or(RdmaOutcome::Frames);
        if let RdmaOutcome::Frames = outcome
            && let Some(message) = self.peers[slot].outbound.queue.pop_front()
        {
            self.peers[slot].outbound.requeue(message);
        }
        outcome
    }

    fn try_rdma(&mut self, slot: usize) -> Option<RdmaOutcome> {
        let peer = &mut self.peers[slot];
        let (mut rdma, outbound) = (peer.link.rdma(&mut self.reactor)?, &mut peer.outbound);
        let message = outbound.queue.front_mut()?;
        let Some(SourceGuard::Direct(direct)) = &mut message.hold else { return None };
        let (direction, local) = match message.header.kind {
            Kind::Put => (RdmaDirection::Write, message.source.clone()),
            _ => (RdmaDirection::Read, self.ops[message.op?].sink.clone()),
        };
        // A short get loses less by going as a frame than by waiting.
        let (is_long, is_fenced) = (local.len() > WHOLE_LIMIT, peer.rma_initiator.flushed < direct.fence);
        let is_asking = direct.has_asked && rdma.windows().awaits_answers();
        if rdma.is_connecting() || is_fenced || is_asking || outbound.open >= MAX_RDMA_OPS {
            return is_long.then_some(RdmaOutcome::Blocked);
        } else if !rdma.is_up() {
            return None;
        }
        let (target, right) = (
            Target::new(&message.header, direct, local.len()),
            if direction == RdmaDirection::Write { Rights::WRITE } else { Rights::READ },
        );
        if !target.is_open(rdma.windows(), right) {
            let keys =
                target.parts().iter().map(|part| part.0).chain(target.counter.map(|counter| counter.0));
            let (keys, may_ask) =
                (keys.map(Key::from_bits).collect(), !std::mem::replace(&mut direct.has_asked, true));
            message.has_begun |= is_long;
            let ask = |key: Key| outbound.control.push_back((Kind::Open, [key.to_bits(), 0]));
            return (may_ask && rdma.windows().request(keys, is_long, ask) && is_long)
                .then_some(RdmaOutcome::Started);
        }
        rdma.start_access(Purpose::Access(message.id), (direction, local), target.parts(), &self.regions);
        let mut message = outbound.queue.pop_front()?;
        (message.stage, message.has_begun, outbound.is_stalled) = (Stage::InRdma, true, false);
        outbound.transfers.insert(message.id, message);
        outbound.open += 1;
        Some(RdmaOutcome::Started)
    }

    pub(super) fn on_access_rdma_done(&mut self, slot: usize, id: u64, has_landed: bool) {
        let peer = &mut self.peers[slot];
        let Some(message) = peer.outbound.transfers.get_mut(&id) else {
            return self.close_access(slot);
        };
        let Some(SourceGuard::Direct(direct)) = &message.hold else { return };
        let (op, level, len) = (message.op, message.level, message.source.len());
        let target = Target::new(&message.header, direct, len);
        if let (true, Some((counter, at))) = (has_landed, target.counter) {
            // The target's processor updates the counter, now that the bytes are in its memory.
            let words = [target.parts()[0].0, 0, counter, at as u64, len as u64];
            let mut count = Outgoing::new(Header::new(Kind::Put, 0, Some(0), &words), Span::EMPTY, level, op);
            (count.id, count.has_begun) = (id, true);
            let moved = std::mem::replace(message, count);
            peer.outbound.discount(&moved);
            peer.counters.count_rdma_bytes(len);
        } else if has_landed {
            let is_put = message.header.kind == Kind::Put;
            message.stage = Stage::Unconfirmed;
            peer.counters.count_sent(len);
            self.retire(slot, id);
            if is_put {
                self.close_access(slot);
                return self.complete_send(op);
            }
            let get = op.map(|op| self.ops.id(op));
            op.inspect(|&op| self.peers[slot].counters.count_received(self.ops[op].sink.len()));
            return self.settle_fetch(slot, get, None);
        }
        if let Some(message) = peer.outbound.transfers.get_mut(&id) {
            (message.stage, message.is_open) = (Stage::Queued, true);
        }
        peer.outbound.returned.push(id);
        peer.clear_below = 0;
    }

    /// For an access that is withdrawn. It stays open until its posted RDMA operations have completed.
    pub(in crate::protocol) fn abandon_access(&mut self, slot: usize, id: u64) {
        self.abandon_rdma(slot, Purpose::Access(id));
    }

    /// The peer asks for a key's window. The RDMA hardware then checks its range and its rights, until it is revoked.
    pub(in crate::protocol) fn on_window_request(&mut self, slot: usize, key: u64) -> Result<(), Malformed> {
        let (peer, table) = (&mut self.peers[slot], self.regions.read());
        let mut rdma =
            peer.link.rdma(&mut self.reactor).ok_or(Malformed("it asked for a window without RDMA"))?;
        let window = table.pin(Key::from_bits(key)).map(|(pin, rights)| {
            let is_reachable = rights.contains(Rights::READ) || rights.contains(Rights::WRITE);
            rdma.open_window(pin, rights.to_bits(), is_reachable).encode()
        });
        drop(table);
        let may_write = peer.link.session.close_state != CloseState::GoodbyeSent;
        if !window.is_some_and(|window| {
            may_write && peer.write(Kind::Window, Mode::Whole, 0, &[key], Source::of(&window))
        }) {
            self.send_control(slot, Kind::Window, [key, 0]);
        }
        self.reactor.schedule_write(slot);
        Ok(())
    }

    pub(in crate::protocol) fn on_window(
        &mut self,
        slot: usize,
        key: u64,
        window: View<'_>,
    ) -> Result<(), Malformed> {
        let window = Window::decode(&Source::View(window).to_vec())?;
        if self.rdma(slot).is_some_and(|mut rdma| rdma.windows().on_answer(Key::from_bits(key), window)) {
            self.reactor.schedule_write(slot);
        }
        Ok(())
    }
}
