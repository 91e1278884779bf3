//! Moves what waits for a peer into its link: control frames first, then messages, then bulk.

use std::mem;

use super::{
    LARGE, MAX_OPEN, MAX_OPEN_BULKY, Outbound,
    direct::{flush_answer, is_answering},
    offer::Offers,
    outgoing::{OfferState, Outgoing, SourceGuard, Stage},
};
use crate::{
    link::WORTH_COPYING_BACK,
    memory::Source,
    message::Level,
    protocol::{
        core::Core,
        ops::Phase,
        peer::{CreditRequest, MAX_TRANSFERS, Peer, cost},
    },
    wire::{
        access::Action,
        frame::{HAS_DEADLINE, Head, Kind, Location, Mode, Quota, TimedWords},
        trace,
    },
};

/// The most chunks that one turn writes, so that one transfer cannot keep the worker from reading.
const CHUNKS_PER_TURN: usize = 32;
/// So many bytes of a shared copy count as one chunk. That ends a turn after 256 KiB, so that the sender soon reads which
/// of its sends are done.
const SHARED_PER_CHUNK: usize = 8 << 10;
/// A transfer gives way to the next after this many bytes.
pub(super) const QUANTUM: usize = 4 << 20;

/// The result of one attempt to write a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PumpStep {
    Wrote,
    LinkIsFull,
    /// Nothing can go until the peer or the user does something.
    Idle,
}

impl Outgoing {
    pub(super) fn is_flush(&self) -> bool {
        self.header.kind == Kind::Get && self.header.aux == Action::Flush.aux(false)
    }

    /// The message starts only while fewer accesses than this are open. So a flush waits at the head of the queue until
    /// all earlier gets and chunked puts have ended.
    fn open_limit(&self, mode: Mode) -> usize {
        match (self.header.kind, &self.guard) {
            _ if self.is_flush() => 1,
            (Kind::Get, _) => MAX_OPEN,
            (Kind::Put, _) if mode == Mode::Pushed => MAX_OPEN,
            (_, Some(SourceGuard::Shape(shape))) if shape.is_bulky() => MAX_OPEN_BULKY,
            _ => usize::MAX,
        }
    }
}

impl Outbound {
    /// True if more waits for room in the link, or for a device.
    pub fn pump(&mut self, core: &mut Core) -> bool {
        if !core.peers[self.slot].link.is_open() {
            return false;
        }
        let mut chunks_left = CHUNKS_PER_TURN;
        let last = loop {
            let step = self.step(core, &mut chunks_left);
            if step == PumpStep::Wrote {
                core.reactor.note_activity();
            }
            if step != PumpStep::Wrote || chunks_left == 0 {
                break step;
            }
        };
        core.check_replies(self.slot);
        let peer = &mut core.peers[self.slot];
        self.lent_chunks.release(&peer.link, self.transfers.is_empty());
        self.is_blocked = last == PumpStep::LinkIsFull;
        peer.set_clear(self.is_in_step());
        peer.wake_if_control_is_written();
        if peer.link.is_unbuffered() && self.awaits(peer) {
            core.wakeups.add(peer, &mut core.reactor);
        }
        peer.link.push(self.is_blocked, last != PumpStep::Idle, &mut core.reactor)
            | mem::take(&mut self.awaits_device)
    }

    /// Whether something here cannot go on until the peer's engine has run.
    pub fn awaits(&self, peer: &Peer) -> bool {
        self.is_blocked
            || peer.credits.request() == CreditRequest::Sent
            || self.open != 0
            || peer.accesses.needs_wakeup()
            || !self.transfers.is_empty()
            || peer.has_incoming
    }

    fn step(&mut self, core: &mut Core, chunks_left: &mut usize) -> PumpStep {
        if let Some(is_written) = core.peers[self.slot].write_control() {
            return if is_written { PumpStep::Wrote } else { PumpStep::LinkIsFull };
        }
        let id = match self.pushing {
            Some(id) => id,
            None => match (self.start_message(core), self.streaming.front().copied()) {
                (PumpStep::Idle, _) if self.spend_on_shares(core, chunks_left) => return PumpStep::Wrote,
                (PumpStep::Idle, Some(id)) => {
                    match self.offer_read(core, id).or_else(|| self.offer_mapping(core, id)) {
                        Some(step) => return step,
                        None => id,
                    }
                }
                (PumpStep::Idle, None) if self.return_unused_announcements(core) => return PumpStep::Wrote,
                (PumpStep::Idle, None) => return self.say_goodbye(core),
                (step, _) => return step,
            },
        };
        *chunks_left -= 1;
        self.write_chunk(core, id)
    }

    /// Writes a piece of a shared copy, which counts as the chunks that it stands for. False if there is none.
    #[inline]
    fn spend_on_shares(&mut self, core: &mut Core, chunks_left: &mut usize) -> bool {
        let Some(len) = self.help(core) else { return false };
        *chunks_left = chunks_left.saturating_sub(len / SHARED_PER_CHUNK);
        true
    }

    fn start_message(&mut self, core: &mut Core) -> PumpStep {
        self.requeue_returned();
        if let Some(step) = core.peers[self.slot].link.has_rdma().then(|| self.flush_by_rdma(core)).flatten()
        {
            return step;
        }
        let peer = &mut core.peers[self.slot];
        let queue = if self.answers.is_empty() { &mut self.queue } else { &mut self.answers };
        let Some(message) = queue.front_mut() else { return PumpStep::Idle };
        let id = message.id;
        match message.is_device_ready(&mut core.reactor) {
            Ok(true) => {}
            Ok(false) => {
                self.awaits_device = true;
                return PumpStep::Idle;
            }
            Err(cause) => return self.fail_on_device(core, id, &cause),
        }
        if let Some(SourceGuard::Rdma(_)) = message.guard {
            return self.start_access(core);
        }
        let (kind, len) = (message.header.kind, message.source.len());
        let eager_limit =
            if kind == Kind::Tagged { peer.link.eager_limit() } else { peer.link.eager_limit().min(LARGE) };
        let is_short = len <= eager_limit && message.level != Level::Matched;
        // An answer that reads a region goes in chunks, as only `write_chunk` checks that its key is still valid.
        let reads_region = kind == Kind::Answer && !message.is_copied();
        let needs_chunks = reads_region || message.device.as_ref().is_some_and(|it| it.has_failed());
        // Operands never travel in chunks, and are few enough for any link.
        let eager = if (len <= peer.link.frame_limit() && !needs_chunks) || kind == Kind::Get {
            Mode::Whole
        } else {
            Mode::Pushed
        };
        let (mode, cost) = match peer.credits.request() {
            _ if !kind.needs_credit() => (eager, 0),
            _ if is_short && peer.credits.covers(cost(len)) => (eager, cost(len)),
            CreditRequest::None if is_short => {
                peer.credits.note_request();
                peer.queue_control(Kind::CreditRequest, [cost(len) as u64, 0]);
                return PumpStep::Wrote;
            }
            CreditRequest::Sent if is_short => return PumpStep::Idle,
            _ => (Mode::Announced, 0),
        };
        if mode == Mode::Announced && peer.announced_to.is_full() {
            return self.await_announcements(peer);
        }
        let is_over = mode == Mode::Whole && message.level == Level::Local;
        let is_crowded = !is_over && kind != Kind::Answer && self.transfers.len() >= MAX_TRANSFERS;
        if is_crowded || self.open >= message.open_limit(mode) {
            return PumpStep::Idle;
        }
        if kind == Kind::Put && !is_over {
            message.header.set_first(message.id);
            message.level = Level::Delivered;
        }
        let is_read = (mode != Mode::Whole && peer.link.has_rdma())
            .then(|| message.offer_read_early(mode, is_short, peer, (&mut core.reactor, &core.regions)));
        let is_read = match is_read.transpose() {
            Ok(is_read) => is_read == Some(true),
            Err(step) => return step,
        };
        let (aux, call) = (message.header.aux, message.op.filter(|_| kind == Kind::Call));
        let offer = Offers::locate(&mut self.offers, message, mode, peer, (&core.reactor, &core.regions))
            .map(Location::encode);
        let device = message.device.as_mut().filter(|_| mode == Mode::Whole && len != 0);
        let staged = match device.map(|it| it.chunk_at(&message.source, 0, len)).transpose() {
            Ok(staged) => staged,
            Err(cause) => {
                message.device.as_mut().expect("it has been read").fail_later(cause);
                return PumpStep::Wrote;
            }
        };
        let (words, payload) = match mode {
            Mode::Whole => {
                (message.header.words(), Source::whole(staged.as_ref().map_or(&message.source, |it| &it.0)))
            }
            _ => (
                message.header.words_of_transfer(message.id, len),
                Source::of(offer.as_ref().map_or(&[], |it| it.as_flattened())),
            ),
        };
        let timed = call.and_then(|call| TimedWords::new(words, core.ops[call].time_left()?));
        let (aux, words) = timed.as_ref().map_or((aux, words), |it| (aux | HAS_DEADLINE, it.as_slice()));
        let head = Head::new(kind, mode, aux);
        if !peer.link.write(head, words, payload) {
            return PumpStep::LinkIsFull;
        }
        trace::sent(peer.endpoint, head, words, payload);
        peer.credits.spend(cost);
        peer.counters.count_sent(1, len);
        let Some(mut message) = queue.pop_front() else { return PumpStep::Wrote };
        let op = message.op;
        message.device.take_if(|_| mode == Mode::Whole);
        self.is_stalled = false;
        message.is_open = kind == Kind::Put && mode == Mode::Pushed;
        self.open += usize::from(message.is_open || kind == Kind::Get);
        if is_over {
            peer.link.mark_completed(kind);
            if kind == Kind::Put {
                peer.accesses.expect_no_answer();
            }
            self.discount(peer, &message);
            self.complete_send(core, op);
            return PumpStep::Wrote;
        }
        match mode {
            Mode::Whole => {
                message.ends_at = peer.link.write_position();
                peer.queue_control(Kind::Confirm, [id, 0]);
            }
            Mode::Pushed if is_read => {}
            Mode::Pushed if offer.is_some() => self.note_eager_offer(id),
            Mode::Pushed if kind.needs_credit() || kind == Kind::Shape => self.pushing = Some(id),
            Mode::Pushed => self.streaming.push_back(id),
            Mode::Announced => {
                peer.counters.count_rendezvous();
                peer.announced_to.open();
            }
        }
        message.stage = [Stage::Unconfirmed, Stage::Flowing, Stage::Announced][mode as usize];
        if offer.is_some() || is_read {
            message.offer = if is_read { OfferState::None } else { OfferState::Open };
            message.stage = if mode == Mode::Pushed { Stage::OfferedForRead } else { Stage::Announced };
        }
        message.number = peer.counters.messages_sent();
        self.transfers.insert(id, message);
        if let Some(op) =
            op.filter(|&op| mode == Mode::Announced && is_short && core.ops[op].phase == Phase::Sending)
        {
            self.copy_if_short(core, op);
        }
        PumpStep::Wrote
    }

    /// Asks for a larger quota of announcements. If that is refused, the replies pass the queue: it waits for the peer's
    /// receives, which may in turn wait for those replies.
    #[cold]
    fn await_announcements(&mut self, peer: &mut Peer) -> PumpStep {
        if peer.announced_to.note_request() {
            peer.queue_control(Kind::Quota, [Quota::RequestAnnouncements as u64, 0]);
            return PumpStep::Wrote;
        } else if !peer.announced_to.is_blocked() || peer.accesses.is_fenced() {
            return PumpStep::Idle;
        }
        let newer = self.queue.newer_than(mem::replace(&mut self.searched_id, self.last_id));
        let ids: Vec<_> = newer.filter(|it| it.header.kind == Kind::Reply).map(|reply| reply.id).collect();
        for reply in ids.iter().rev().filter_map(|&id| self.queue.remove(id)) {
            self.answers.insert(reply);
        }
        if ids.is_empty() { PumpStep::Idle } else { PumpStep::Wrote }
    }

    fn write_chunk(&mut self, core: &mut Core, id: u64) -> PumpStep {
        let peer = &mut core.peers[self.slot];
        let Some(message) = self.transfers.get_mut(&id) else {
            self.streaming.pop_front();
            return PumpStep::Wrote;
        };
        let (head, from) = (Head::new(Kind::Chunk, Mode::Whole, 0), message.sent);
        let mut len = (message.wanted - from).min(peer.link.chunk_len(&message.source, from));
        if len != 0 {
            let table = matches!(message.guard, Some(SourceGuard::Lease(_))).then(|| core.regions.read());
            if table.as_ref().is_some_and(|table| !message.is_leased(table)) {
                drop(table);
                self.retire(core, id);
                core.peers[self.slot].queue_control(Kind::Abort, [id, 0]);
                return PumpStep::Wrote;
            }
            let staged = message.device.as_mut().map(|it| it.chunk_at(&message.source, from, message.wanted));
            let (span, at, may_lend) = match &staged {
                // A region is never lent: the link could read it at any time, even after its key was revoked.
                None => (&message.source, from, table.is_none()),
                Some(Ok((chunk, at, may_lend))) => (chunk, *at, *may_lend),
                Some(Err(cause)) => {
                    drop(table);
                    return self.fail_on_device(core, id, cause);
                }
            };
            len = len.min(span.len() - at);
            let (words, payload) = ([id, from as u64], Source::Part { span, from: at, len });
            let lent = may_lend.then(|| peer.link.lend(head, &words, span, at..at + len, id)).flatten();
            if !lent.unwrap_or_else(|| peer.link.write(head, &words, payload)) {
                return PumpStep::LinkIsFull;
            }
            trace::sent(peer.endpoint, head, &words, payload);
            (message.sent, message.is_lent) = (from + len, message.is_lent || lent.is_some());
            message
                .device
                .iter_mut()
                .for_each(|it| it.advance(from + len, message.is_lent, &peer.link, &mut self.lent_chunks));
            message.may_offer_read = false;
        }
        let is_streaming = self.pushing != Some(id);
        if message.sent < message.wanted {
            if is_streaming && message.sent / QUANTUM != from / QUANTUM {
                self.streaming.rotate_left(1);
            }
            return PumpStep::Wrote;
        }
        if is_streaming {
            self.streaming.pop_front();
        }
        self.pushing = None;
        let (kind, is_local, is_lent) = (message.header.kind, message.level == Level::Local, message.is_lent);
        let may_be_copied = !is_streaming && is_lent && is_local && from + len <= WORTH_COPYING_BACK;
        if may_be_copied && is_answering(peer, &core.reactor, len) {
            flush_answer(core, self.slot, kind, id);
        } else if is_local && !is_lent {
            peer.link.mark_completed(kind);
        } else {
            (message.stage, message.ends_at) = (Stage::Unconfirmed, peer.link.write_position());
            peer.queue_control(Kind::Confirm, [id, 0]);
            return PumpStep::Wrote;
        }
        if let Some(message) = self.transfers.remove(&id) {
            self.discount(&mut core.peers[self.slot], &message);
            self.complete_send(core, message.op);
        }
        PumpStep::Wrote
    }

    fn say_goodbye(&self, core: &mut Core) -> PumpStep {
        let peer = &mut core.peers[self.slot];
        if !peer.link.is_closing() || peer.link.has_said_goodbye() || self.has_messages() {
            return PumpStep::Idle;
        }
        let taken = [peer.link.read_position().unwrap_or(0), peer.counters.messages_received()];
        if !peer.write(Kind::Goodbye, Mode::Whole, u32::from(!core.is_closing), &taken, Source::of(&[])) {
            return PumpStep::LinkIsFull;
        }
        peer.link.on_goodbye_sent(&mut core.reactor);
        PumpStep::Wrote
    }
}
