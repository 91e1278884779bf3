//! Accesses by RDMA, on links that offer it. Each goes back to frames where that fails.
//!
//! A put becomes an RDMA write and a get an RDMA read, in which the target's processor takes no part. The initiator asks
//! once for each key's window. An access that fails the initiator's checks is sent as frames too, so that the target
//! decides whether to refuse it.
//!
//! A short put at the local level is one write. It is kept as a copy until the target's adapter has it, and a flush then
//! shows by a read that it is in memory.

use std::{mem, sync::Arc};

use super::{
    MAX_OPEN, Outbound,
    outgoing::{Outgoing, SourceGuard, Stage},
    pump::PumpStep,
};
use crate::{
    error::ErrorKind,
    link::rdma::{Ending, Flush, LONG_RUN, MAX_RUNS, Purpose, RdmaDirection, WHOLE_LIMIT, Windows},
    memory::{Layout, Source, Span},
    message::Level,
    protocol::{core::Core, ops::OpId},
    region::{Key, LocalCounter, Remote, Rights, adapter_atomic},
    wire::{
        access::{Action, SHAPED, TargetLayout},
        frame::{Header, Kind},
    },
};

/// Accesses that fall back to frames stay open, and must leave room for the access at the head of the queue.
const MAX_RDMA_OPS: usize = MAX_OPEN / 2;

/// The state of a queued access that may use RDMA.
pub struct RdmaAccess {
    action: Action,
    shape: Option<Arc<TargetLayout>>,
    /// It may start once so many accesses are known to have taken effect.
    fence: u64,
    has_asked: bool,
}

impl RdmaAccess {
    /// `None` if this access cannot use RDMA, or gains nothing by it.
    #[inline]
    pub fn plan(core: &mut Core, remote: &Remote, action: Action, local: &Span) -> Option<Self> {
        let (peer, len) = (&mut core.peers[remote.peer.slot()], local.len());
        (peer.link.may_get_rdma(&core.reactor) && len != 0 && !local.is_on_device()).then_some(())?;
        // The target's processor moves a counter, so a short put with one is better off as a single frame.
        let is_worthwhile = (action == Action::Copy || (remote.key.is_for_adapter() && len == 8))
            && remote.shape.as_ref().is_none_or(|shape| shape.runs() <= MAX_RUNS.min(len / LONG_RUN))
            && (len > WHOLE_LIMIT
                || (remote.counter.is_none()
                    && !peer.link.rdma(&mut core.reactor)?.windows().is_closed(remote.key)));
        is_worthwhile.then(|| Self {
            action,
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
        self.queue.front().map(|head| head.id).and_then(|id| self.try_rdma(core, id)).unwrap_or_else(|| {
            self.queue.pop_front().into_iter().for_each(|message| self.requeue(message));
            PumpStep::Wrote
        })
    }

    /// Starts the newest access, if it can use RDMA and is queued behind a message that waits for the peer.
    #[cold]
    pub(super) fn pass_messages(&mut self, core: &mut Core) {
        let is_message = |it: &Outgoing| it.header.kind.needs_credit() || it.header.kind == Kind::Reply;
        if (self.pushing.is_some() || self.queue.front().is_some_and(is_message))
            && self.try_rdma(core, self.last_id).is_some()
        {
            self.pump_new(core);
        }
    }

    /// Holds back a flush at the head of the queue until the writes before it are in the target's memory. It then ends here,
    /// unless puts have gone as frames too. `None` if the head is to be sent.
    pub(super) fn flush_by_rdma(&mut self, core: &mut Core) -> Option<PumpStep> {
        let flush = self.queue.front().filter(|it| it.is_flush() && self.answers.is_empty())?;
        let (id, op, peer) = (flush.id, flush.op?, &mut core.peers[self.slot]);
        let mut rdma = peer.link.rdma(&mut core.reactor)?;
        match rdma.flush_writes() {
            Flush::Pending => return Some(PumpStep::Idle),
            _ if self.open != 0 => return Some(PumpStep::Idle),
            Flush::Unknown => {
                rdma.note_flush_sent();
                peer.accesses.expect_no_answer();
                return None;
            }
            Flush::Done => {}
        }
        if peer.accesses.has_unanswered() || self.transfers.values().any(|it| it.header.kind == Kind::Put) {
            return None;
        }
        self.retire(core, id);
        core.finish_fetch(self.slot, core.ops.id(op));
        Some(PumpStep::Wrote)
    }

    /// `None` if the access is to go as frames.
    fn try_rdma(&mut self, core: &mut Core, id: u64) -> Option<PumpStep> {
        let (peer, message) = (&mut core.peers[self.slot], self.queue.find(id)?);
        let mut rdma = peer.link.rdma(&mut core.reactor)?;
        let Some(SourceGuard::Rdma(access)) = &mut message.guard else { return None };
        let is_put = message.header.kind == Kind::Put;
        let sink = if is_put { Span::EMPTY } else { core.ops[message.op?].sink.clone() };
        let len = if is_put { message.source.len() } else { sink.len() };
        // A short access loses less by going as a frame than by waiting.
        let (is_long, is_fenced) = (len > WHOLE_LIMIT, !peer.accesses.has_flushed(access.fence));
        let (direction, right) = match access.action {
            Action::Copy if !is_put => (RdmaDirection::Read, Rights::READ),
            Action::Copy if is_long || message.level != Level::Local => (RdmaDirection::Write, Rights::WRITE),
            Action::Copy => (RdmaDirection::UnflushedWrite, Rights::WRITE),
            action => {
                let atomic = adapter_atomic(action, len, Source::whole(&message.source))?;
                (RdmaDirection::Atomic(atomic), Rights::ADAPTER_ATOMIC)
            }
        };
        let is_asking = access.has_asked && rdma.windows().awaits_answers();
        if rdma.is_connecting() || is_fenced || is_asking || self.open >= MAX_RDMA_OPS {
            return is_long.then_some(PumpStep::Idle);
        } else if !rdma.is_up() {
            return None;
        }
        let target = RemoteSide::new(&message.header, access, len);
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
        if let (RdmaDirection::Atomic(_), [(key, layout)]) = (direction, target.parts()) {
            let window = rdma.windows().get(*key, right, 0)?.clone();
            let is_aligned = (layout.extent() + usize::from(window.address_low_byte)).is_multiple_of(8);
            (is_aligned && rdma.reaches_atomics(&window)).then_some(())?;
        }
        if let Some(op) = message.op.filter(|_| direction == RdmaDirection::UnflushedWrite) {
            self.copy_if_short(core, op);
        }
        let (mut message, mut rdma) =
            (self.queue.remove(id)?, core.peers[self.slot].link.rdma(&mut core.reactor)?);
        if let Some(SourceGuard::Rdma(access)) = &message.guard {
            let local = if right == Rights::WRITE { message.source.clone() } else { sink };
            let target = RemoteSide::new(&message.header, access, len);
            rdma.start_access(Purpose::Access(message.id), (direction, local), target.parts(), &core.regions);
        }
        (message.stage, message.has_begun, self.is_stalled) = (Stage::InRdma, true, false);
        self.transfers.insert(message.id, message);
        self.open += 1;
        Some(PumpStep::Wrote)
    }

    /// Ends an access whose RDMA operation has ended, or lets it go on as frames. Gives a get that has landed.
    pub fn on_rdma_access_end(&mut self, core: &mut Core, id: u64, ending: Ending) -> Option<OpId> {
        let Some(message) = self.transfers.get_mut(&id) else {
            self.close_access(core);
            return None;
        };
        let Some(SourceGuard::Rdma(access)) = &message.guard else { return None };
        let (peer, op, len) = (&mut core.peers[self.slot], message.op, message.source.len());
        let target = RemoteSide::new(&message.header, access, len);
        let succeeded = ending == Ending::Succeeded;
        if ending == Ending::InDoubt {
            let what = "may or may not have executed an atomic, as its verbs lane failed meanwhile";
            let error = peer.link.error(ErrorKind::TimedOut, what);
            message.stage = Stage::Unconfirmed;
            let is_put = self.retire(core, id).is_some_and(|it| it.header.kind == Kind::Put);
            self.close_access(core);
            self.fail_send(core, op, is_put, error);
            return None;
        } else if let (true, Some((counter, at))) = (succeeded, target.counter) {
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
}
