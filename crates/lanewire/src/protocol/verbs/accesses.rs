//! Puts by RDMA write and gets by RDMA read, in which the target's processor takes no part.
//!
//! The initiator asks once for each key's window. An access that it finds fault with, or whose move fails, goes as
//! frames, and so gets the target's own verdict.

use std::sync::Arc;

use foldhash::HashSet;

use super::{Verbs, WindowState, rdma_ops::open_window};
use crate::{
    memory::{Layout, Source, Span, View},
    protocol::{
        Engine,
        one_sided::{MAX_OPEN, shape_message},
        outgoing::{Outgoing, SourceGuard, Stage},
        peer::CloseState,
    },
    region::{Key, LocalCounter, Remote, Rights},
    transport::{
        Outlet,
        verbs::{LONG_RUN, MAX_RUNS, Purpose, RdmaDirection, RdmaOp, WHOLE_LIMIT},
    },
    wire::{
        Malformed,
        access::{Action, Spread},
        frame::{Header, Kind, Mode},
        verbs::Window,
    },
};

/// Those that come back as frames stay open, and must leave room for the access at the head of the queue.
const MAX_MOVING: usize = MAX_OPEN / 2;
/// Each key costs its target a registration.
const MAX_KEYS: usize = 64;
const MAX_WINDOWS: usize = 4096;

/// Marks an access that may become a move.
pub struct Direct {
    spread: Option<Arc<Spread>>,
    /// It may start once so many accesses are known to have taken effect.
    fence: u64,
    has_asked: bool,
}

/// What became of the access at the head of the queue.
pub enum RdmaOutcome {
    Went,
    Waits,
    Frames,
}

/// The far side of an access, as its header and its spread give it.
struct Target<'a> {
    plain: [(u64, Layout); 1],
    spread: Option<&'a Spread>,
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
}

impl Verbs {
    /// Questions that are on their way stay.
    pub(super) fn forget_windows(&mut self) {
        self.windows.retain(|_, known| matches!(known, WindowState::Asked));
    }

    /// A key's window, if it gives a right for all bytes up to `extent`.
    fn window(&self, key: u64, right: Rights, extent: usize) -> Option<&Arc<Window>> {
        let WindowState::Known(window) = self.windows.get(&Key::from_bits(key))? else { return None };
        (Rights::from_bits(window.rights).contains(right) && extent as u64 <= window.len).then_some(window)
    }

    /// Whether the target would allow an access, and has opened all of it.
    fn is_open(&self, target: &Target<'_>, right: Rights) -> bool {
        let may_count = |(key, offset): (u64, usize)| {
            let window = self.window(key, Rights::ATOMIC, offset.saturating_add(LocalCounter::LEN));
            window.is_some_and(|window| offset.wrapping_add(window.address_low_byte.into()).is_multiple_of(8))
        };
        let has_remote_keys = |(key, layout): &(u64, Layout)| {
            self.window(*key, right, layout.extent()).is_some_and(|window| !window.remote_keys.is_empty())
        };
        target.counter.is_none_or(may_count) && target.parts().iter().all(has_remote_keys)
    }
}

impl Engine {
    /// What an access needs to become a move, if it is worth one. A short put is not: as a frame, it is batched.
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
        let may_have_verbs = peer.session.verbs.is_some()
            || (matches!(peer.outlet, Outlet::Absent) && !self.local.ports.usable.is_empty());
        let is_worth_it = || {
            len > if direction == RdmaDirection::Write { WHOLE_LIMIT } else { 0 }
                && remote.spread.as_ref().is_none_or(|spread| spread.runs() <= MAX_RUNS.min(len / LONG_RUN))
        };
        (may_have_verbs && action == Action::Copy && is_worth_it()).then(|| Direct {
            spread: remote.spread.clone(),
            fence: peer.rma_initiator.fenced,
            has_asked: false,
        })
    }

    /// Decides on the access at the head of the queue, which has a [`Direct`].
    pub(in crate::protocol) fn start_access(&mut self, slot: usize) -> RdmaOutcome {
        let course = self.try_rdma(slot).unwrap_or(RdmaOutcome::Frames);
        if let RdmaOutcome::Frames = course
            && let Some(message) = self.peers[slot].outbound.queue.pop_front()
        {
            self.requeue(slot, message);
        }
        course
    }

    fn try_rdma(&mut self, slot: usize) -> Option<RdmaOutcome> {
        let peer = &mut self.peers[slot];
        let (verbs, outbound) = (peer.session.verbs.as_deref_mut()?, &mut peer.outbound);
        let message = outbound.queue.front_mut()?;
        let Some(SourceGuard::Direct(direct)) = &mut message.hold else { return None };
        let (direction, local) = match message.header.kind {
            Kind::Put => (RdmaDirection::Write, message.source.clone()),
            _ => (RdmaDirection::Read, self.ops[message.op?].sink.clone()),
        };
        // A short get loses less by going as a frame than by waiting.
        let (is_long, is_fenced) = (local.len() > WHOLE_LIMIT, peer.rma_initiator.flushed < direct.fence);
        let is_asking = direct.has_asked && verbs.unanswered != 0;
        if verbs.is_awaited || is_fenced || is_asking || outbound.open >= MAX_MOVING {
            return is_long.then_some(RdmaOutcome::Waits);
        } else if !verbs.is_up() {
            return None;
        }
        let (target, right) = (
            Target::new(&message.header, direct, local.len()),
            if direction == RdmaDirection::Write { Rights::WRITE } else { Rights::READ },
        );
        if !verbs.is_open(&target, right) {
            let keys =
                target.parts().iter().map(|part| part.0).chain(target.counter.map(|counter| counter.0));
            let (keys, may_ask) =
                (keys.map(Key::from_bits).collect(), !std::mem::replace(&mut direct.has_asked, true));
            message.has_begun |= is_long;
            return (may_ask && self.ask_for_windows(slot, keys, is_long) && is_long)
                .then_some(RdmaOutcome::Went);
        }
        let (regions, spare) =
            (|address| self.regions.pin_at(address), verbs.spares.pop().unwrap_or_default());
        let mut moving = RdmaOp::new(direction, local, self.local.config.register_from.0, &regions, spare);
        for (key, layout) in target.parts() {
            let window = verbs.window(*key, right, 0)?;
            layout.for_each_run(|offset, len| moving.place(window, offset, len, &regions));
        }
        let mut message = outbound.queue.pop_front()?;
        (message.stage, message.has_begun, outbound.is_stalled) = (Stage::Moving, true, false);
        verbs.start(Purpose::Access(message.id), moving);
        outbound.transfers.insert(message.id, message);
        outbound.open += 1;
        Some(RdmaOutcome::Went)
    }

    /// True if an answer is to come.
    fn ask_for_windows(&mut self, slot: usize, keys: HashSet<Key>, is_urgent: bool) -> bool {
        let peer = &mut self.peers[slot];
        let Some(verbs) = peer.session.verbs.as_deref_mut().filter(|_| keys.len() <= MAX_KEYS) else {
            return false;
        };
        if verbs.windows.len() >= MAX_WINDOWS {
            verbs.forget_windows();
        }
        for key in keys {
            match verbs.windows.get(&key) {
                None if !is_urgent => drop(verbs.windows.insert(key, WindowState::Seen)),
                None | Some(WindowState::Seen) => {
                    verbs.windows.insert(key, WindowState::Asked);
                    verbs.unanswered += 1;
                    peer.outbound.control.push_back((Kind::Open, [key.to_bits(), 0]));
                }
                Some(WindowState::Asked | WindowState::Known(_)) => {}
            }
        }
        verbs.unanswered != 0
    }

    /// Puts an access into the queue as frames, in its old place. The id before its own was kept for its shape.
    fn requeue(&mut self, slot: usize, mut message: Outgoing) {
        let queue = &mut self.peers[slot].outbound.queue;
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

    /// Queues the accesses that have come back, before any flush that waits for them. Nothing may come between a shape
    /// and its access.
    #[inline]
    pub(in crate::protocol) fn requeue_returned(&mut self, slot: usize) {
        let peer = &self.peers[slot];
        let has_any = peer.session.verbs.as_ref().is_some_and(|verbs| !verbs.returned.is_empty());
        if !has_any || peer.outbound.queue.front().is_some_and(Outgoing::follows_shape) {
            return;
        }
        while let Some(id) = self.verbs(slot).and_then(|verbs| verbs.returned.pop()) {
            let outbound = &mut self.peers[slot].outbound;
            if let Some(mut message) = outbound.transfers.remove(&id) {
                (message.is_open, outbound.open) = (false, outbound.open.saturating_sub(1));
                self.requeue(slot, message);
            }
        }
    }

    pub(super) fn on_access_rdma_done(&mut self, slot: usize, id: u64, has_landed: bool) {
        let peer = &mut self.peers[slot];
        let (Some(message), Some(verbs)) =
            (peer.outbound.transfers.get_mut(&id), peer.session.verbs.as_deref_mut())
        else {
            return self.close_access(slot);
        };
        let Some(SourceGuard::Direct(direct)) = &message.hold else { return };
        let (op, level, len) = (message.op, message.level, message.source.len());
        let target = Target::new(&message.header, direct, len);
        if let (true, Some((counter, at))) = (has_landed, target.counter) {
            // The target's processor moves the counter, now that the bytes are in its memory.
            let words = [target.parts()[0].0, 0, counter, at as u64, len as u64];
            let mut count = Outgoing::new(Header::new(Kind::Put, 0, Some(0), &words), Span::EMPTY, level, op);
            (count.id, count.has_begun) = (id, true);
            let moved = std::mem::replace(message, count);
            peer.outbound.discount(&moved);
            peer.counters.count_moved(len);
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
        verbs.returned.push(id);
        peer.clear_below = 0;
    }

    /// For an access that is withdrawn. It stays open until the pieces that have left are accounted for.
    pub(in crate::protocol) fn abandon_access(&mut self, slot: usize, id: u64) {
        self.abandon_rdma(slot, Purpose::Access(id));
    }

    /// The peer asks for a key's window. The adapter then checks its range and its rights, until it is revoked.
    pub(in crate::protocol) fn on_open(&mut self, slot: usize, key: u64) -> Result<(), Malformed> {
        let (peer, table) = (&mut self.peers[slot], self.regions.read());
        let verbs = peer
            .session
            .verbs
            .as_deref_mut()
            .ok_or(Malformed("it asked for a window without a verbs lane"))?;
        let window = table.pin(Key::from_bits(key)).map(|(pin, rights)| {
            let is_reachable = rights.contains(Rights::READ) || rights.contains(Rights::WRITE);
            let lanes = if is_reachable { &mut verbs.lanes[..] } else { &mut [] };
            open_window(lanes, &self.local.ports.usable, pin, rights.to_bits()).encode()
        });
        drop(table);
        let may_write = peer.session.close_state != CloseState::Sent;
        if !window.is_some_and(|window| {
            may_write && peer.write(Kind::Window, Mode::Whole, 0, &[key], Source::of(&window))
        }) {
            self.send_control(slot, Kind::Window, [key, 0]);
        }
        self.schedule_pump(slot);
        Ok(())
    }

    pub(in crate::protocol) fn on_window(
        &mut self,
        slot: usize,
        key: u64,
        window: View<'_>,
    ) -> Result<(), Malformed> {
        let window = Window::decode(&Source::View(window).to_vec())?;
        if let Some(verbs) = self.verbs(slot)
            && let Some(known @ WindowState::Asked) = verbs.windows.get_mut(&Key::from_bits(key))
        {
            (*known, verbs.unanswered) = (WindowState::Known(Arc::new(window)), verbs.unanswered - 1);
            self.schedule_pump(slot);
        }
        Ok(())
    }
}
