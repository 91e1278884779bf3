//! Moves what waits for a peer into its link: control frames first, then messages, then bulk.

use super::{
    Engine, LARGE,
    credit::{CreditRequest, cost},
    one_sided::{MAX_OPEN, MAX_OPEN_BULKY},
    outgoing::{MAX_TRANSFERS, Outgoing, SourceGuard, Stage},
    peer::Peer,
    rdma::RdmaOutcome,
};
use crate::{
    link::{CloseState, WORTH_COPYING_BACK},
    memory::Source,
    message::Level,
    wire::{
        Malformed,
        access::Action,
        frame::{Head, Kind, Mode, Quota},
        trace,
    },
};

/// The most chunks that one turn writes, so that one transfer cannot keep the worker from reading.
const CHUNKS_PER_TURN: usize = 32;
/// A transfer gives way to the next after this many bytes.
const QUANTUM: usize = 4 << 20;

/// The result of one attempt to write a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PumpStep {
    Wrote,
    LinkIsFull,
    /// Nothing can go until the peer or the user does something.
    Idle,
}

impl Outgoing {
    /// The message starts only while fewer accesses than this are open. So a flush waits at the head of the queue until
    /// all earlier gets and chunked puts have ended.
    fn open_limit(&self, mode: Mode) -> usize {
        match (self.header.kind, &self.hold) {
            (Kind::Get, _) if self.header.aux == Action::Flush.aux(false) => 1,
            (Kind::Get, _) => MAX_OPEN,
            (Kind::Put, _) if mode == Mode::Pushed => MAX_OPEN,
            (_, Some(SourceGuard::Shape(spread))) if spread.is_bulky() => MAX_OPEN_BULKY,
            _ => usize::MAX,
        }
    }
}

impl Engine {
    pub(super) fn send_control(&mut self, slot: usize, kind: Kind, words: [u64; 2]) {
        let peer = &mut self.peers[slot];
        if peer.link.session.close_state == CloseState::GoodbyeSent || peer.has_ended() {
            return;
        }
        peer.outbound.control.push_back((kind, words));
        if peer.outbound.control.len() == 4 * MAX_TRANSFERS {
            self.reactor.report(slot, Malformed("it asks for answers and never reads them"));
        }
        self.reactor.schedule_write(slot);
    }

    /// Has the peer woken once its control frames have been written, as its program may be computing.
    pub(super) fn wake_with_control(&mut self, slot: usize) {
        self.peers[slot].outbound.must_wake = true;
        self.reactor.schedule_write(slot);
    }

    pub(super) fn send_quota(&mut self, slot: usize, change: Quota, amount: usize) {
        if !self.peers[slot].has_ended() {
            self.send_control(slot, Kind::Quota, [change as u64, amount as u64]);
            self.wake_with_control(slot);
        }
    }

    /// Starts a message that was just queued, if it can go.
    pub(super) fn pump_new(&mut self, slot: usize) {
        self.peers[slot].clear_below = 0;
        if self.guarded(|engine| engine.pump(slot)) {
            self.reactor.schedule_write(slot);
        }
    }

    #[inline(never)]
    pub fn pump_all(&mut self) {
        let mut at = 0;
        while let Some(&slot) = self.reactor.writers().get(at) {
            if self.guarded(|engine| engine.pump(slot)) {
                at += 1;
            } else {
                self.reactor.finish_write(at);
            }
        }
    }

    /// True if more waits for room in the link.
    fn pump(&mut self, slot: usize) -> bool {
        if !self.peers[slot].link.is_open() {
            return false;
        }
        let mut chunks_left = CHUNKS_PER_TURN;
        let last = loop {
            match self.step(slot, &mut chunks_left) {
                PumpStep::Wrote if chunks_left != 0 => self.reactor.activity += 1,
                last => break last,
            }
        };
        self.reactor.activity += u64::from(last == PumpStep::Wrote);
        self.review_replies(slot);
        let peer = &mut self.peers[slot];
        peer.outbound.is_blocked = last == PumpStep::LinkIsFull;
        peer.update_fast_path();
        if peer.outbound.control.is_empty() && std::mem::take(&mut peer.outbound.must_wake) {
            peer.link.wake_peer();
        }
        let has_more = peer.link.push(peer.outbound.is_blocked, last != PumpStep::Idle, &mut self.reactor);
        if peer.link.is_unbuffered() {
            self.schedule_wakeup(slot);
        }
        has_more
    }

    fn step(&mut self, slot: usize, chunks_left: &mut usize) -> PumpStep {
        let peer = &mut self.peers[slot];
        if let Some(&(kind, words)) = peer.outbound.control.front() {
            let start = peer.outbound.end_of_messages(peer.link.write_position());
            if !peer.write(kind, Mode::Whole, 0, &words, Source::of(&[])) {
                return PumpStep::LinkIsFull;
            }
            peer.outbound.control_run = (start, peer.link.write_position());
            peer.outbound.control.pop_front();
            return PumpStep::Wrote;
        }
        let id = match peer.outbound.pushing {
            Some(id) => id,
            None => match (self.start_message(slot), self.peers[slot].outbound.streaming.front().copied()) {
                (PumpStep::Idle, Some(id)) if self.offer_read(slot, id) => return PumpStep::Wrote,
                (PumpStep::Idle, Some(id)) => id,
                (PumpStep::Idle, None) if self.return_unused_announcements(slot) => return PumpStep::Wrote,
                (PumpStep::Idle, None) => return self.say_goodbye(slot),
                (step, _) => return step,
            },
        };
        *chunks_left -= 1;
        self.write_chunk(slot, id)
    }

    fn start_message(&mut self, slot: usize) -> PumpStep {
        let peer = &mut self.peers[slot];
        peer.outbound.requeue_returned();
        let outbound = &mut peer.outbound;
        let queue = if outbound.answers.is_empty() { &mut outbound.queue } else { &mut outbound.answers };
        let Some(message) = queue.front_mut() else { return PumpStep::Idle };
        if let Some(SourceGuard::Direct(_)) = message.hold {
            return if let RdmaOutcome::Blocked = self.start_access(slot) {
                PumpStep::Idle
            } else {
                PumpStep::Wrote
            };
        }
        let (kind, len) = (message.header.kind, message.source.len());
        let eager_limit =
            if kind == Kind::Tagged { peer.link.eager_limit() } else { peer.link.eager_limit().min(LARGE) };
        let is_short = len <= eager_limit && message.level != Level::Matched;
        // An answer that reads a region goes in chunks, as only `write_chunk` checks that its key is still valid.
        let reads_region = kind == Kind::Answer && !message.is_copied();
        // Operands never travel in chunks, and are few enough for any link.
        let eager = if (len <= peer.link.frame_limit() && !reads_region) || kind == Kind::Get {
            Mode::Whole
        } else {
            Mode::Pushed
        };
        let (mode, cost) = match peer.credits.credit_request {
            _ if !kind.needs_credit() => (eager, 0),
            _ if is_short && peer.credits.credit >= cost(len) => (eager, cost(len)),
            CreditRequest::None if is_short => {
                peer.credits.credit_request = CreditRequest::Sent;
                outbound.control.push_back((Kind::CreditRequest, [cost(len) as u64, 0]));
                return PumpStep::Wrote;
            }
            CreditRequest::Sent if is_short => return PumpStep::Idle,
            _ => (Mode::Announced, 0),
        };
        if mode == Mode::Announced && outbound.announced.is_full() {
            return self.await_announcements(slot);
        }
        let is_over = mode == Mode::Whole && message.level == Level::Local;
        let is_crowded = !is_over && kind != Kind::Answer && outbound.transfers.len() >= MAX_TRANSFERS;
        if is_crowded || outbound.open >= message.open_limit(mode) {
            return PumpStep::Idle;
        }
        if kind == Kind::Put && !is_over {
            message.header.set_first(message.id);
            message.level = Level::Delivered;
        }
        let head = Head::new(kind, mode, message.header.aux);
        let (words, payload) = match mode {
            Mode::Whole => (message.header.words(), Source::whole(&message.source)),
            _ => (message.header.words_of_transfer(message.id, len), Source::of(&[])),
        };
        if !peer.link.write(head, words, payload) {
            return PumpStep::LinkIsFull;
        }
        trace::sent(peer.endpoint, head, words, payload);
        peer.credits.credit -= cost;
        peer.counters.count_sent(len);
        let Some(mut message) = queue.pop_front() else { return PumpStep::Wrote };
        let (id, op) = (message.id, message.op);
        outbound.is_stalled = false;
        message.is_open = kind == Kind::Put && mode == Mode::Pushed;
        outbound.open += usize::from(message.is_open || kind == Kind::Get);
        if is_over {
            peer.link.mark_completed(kind);
            if kind == Kind::Put {
                peer.rma_initiator.expect_no_answer();
            }
            outbound.discount(&message);
            self.complete_send(op);
            return PumpStep::Wrote;
        }
        match mode {
            Mode::Whole => {
                message.ends_at = peer.link.write_position();
                outbound.control.push_back((Kind::Confirm, [id, 0]));
            }
            Mode::Pushed if kind.needs_credit() || kind == Kind::Shape => outbound.pushing = Some(id),
            Mode::Pushed => outbound.streaming.push_back(id),
            Mode::Announced => {
                peer.counters.rendezvous += 1;
                outbound.announced.open();
            }
        }
        message.stage = [Stage::Unconfirmed, Stage::Flowing, Stage::Announced][mode as usize];
        message.number = peer.counters.messages_sent();
        outbound.transfers.insert(id, message);
        if let Some(op) = op.filter(|_| mode == Mode::Announced && is_short) {
            self.copy_if_short(self.ops.id(op));
        }
        PumpStep::Wrote
    }

    #[cold]
    fn await_announcements(&mut self, slot: usize) -> PumpStep {
        let Peer { outbound, rma_initiator, .. } = &mut self.peers[slot];
        if let Some(request) = outbound.announced.request() {
            outbound.control.push_back(request);
            return PumpStep::Wrote;
        }
        let is_fenced = rma_initiator.fenced > rma_initiator.flushed;
        if outbound.announced.is_refused() && !is_fenced && outbound.let_replies_pass() {
            PumpStep::Wrote
        } else {
            PumpStep::Idle
        }
    }

    fn write_chunk(&mut self, slot: usize, id: u64) -> PumpStep {
        let peer = &mut self.peers[slot];
        let (outbound, link) = (&mut peer.outbound, &mut peer.link);
        let Some(message) = outbound.transfers.get_mut(&id) else {
            outbound.streaming.pop_front();
            return PumpStep::Wrote;
        };
        let (head, from) = (Head::new(Kind::Chunk, Mode::Whole, 0), message.sent);
        let len = (message.wanted - from).min(link.chunk_len());
        if len != 0 {
            let (words, payload) = ([id, from as u64], Source::Part { span: &message.source, from, len });
            let table = matches!(message.hold, Some(SourceGuard::Lease(_))).then(|| self.regions.read());
            if let (Some(SourceGuard::Lease(lease)), Some(table)) = (&mut message.hold, &table)
                && !lease.is_valid(table)
            {
                outbound.transfers.remove(&id);
                outbound.control.push_back((Kind::Abort, [id, 0]));
                return PumpStep::Wrote;
            }
            // A region is never lent: the link could read it at any time, even after its key was revoked.
            let lends = table.is_none() && link.borrows(&message.source);
            let is_written = if lends {
                link.lend(head, &words, &message.source, from..from + len, id)
            } else {
                link.write(head, &words, payload)
            };
            if !is_written {
                return PumpStep::LinkIsFull;
            }
            trace::sent(peer.endpoint, head, &words, payload);
            (message.sent, message.is_lent) = (from + len, message.is_lent || lends);
            message.may_go_directly = false;
        }
        let is_streaming = outbound.pushing != Some(id);
        if message.sent < message.wanted {
            if is_streaming && message.sent.is_multiple_of(QUANTUM) {
                outbound.streaming.rotate_left(1);
            }
            return PumpStep::Wrote;
        }
        if is_streaming {
            outbound.streaming.pop_front();
        }
        outbound.pushing = None;
        let (kind, is_local, is_lent) = (message.header.kind, message.level == Level::Local, message.is_lent);
        let may_be_copied = !is_streaming && is_lent && is_local && from + len <= WORTH_COPYING_BACK;
        if may_be_copied && self.is_answering(slot, len) {
            self.flush_answer(slot, kind, id);
        } else if is_local && !is_lent {
            self.peers[slot].link.mark_completed(kind);
        } else {
            self.ask_to_confirm(slot, id);
            return PumpStep::Wrote;
        }
        let outbound = &mut self.peers[slot].outbound;
        if let Some(message) = outbound.transfers.remove(&id) {
            outbound.discount(&message);
            self.complete_send(message.op);
        }
        PumpStep::Wrote
    }

    fn ask_to_confirm(&mut self, slot: usize, id: u64) {
        let Peer { outbound, link, .. } = &mut self.peers[slot];
        if let Some(message) = outbound.transfers.get_mut(&id) {
            (message.stage, message.ends_at) = (Stage::Unconfirmed, link.write_position());
            outbound.control.push_back((Kind::Confirm, [id, 0]));
        }
    }

    fn say_goodbye(&mut self, slot: usize) -> PumpStep {
        let peer = &mut self.peers[slot];
        if peer.link.session.close_state != CloseState::Delivering || peer.outbound.has_messages() {
            return PumpStep::Idle;
        }
        let taken = peer.link.read_position().unwrap_or(0);
        if !peer.write(Kind::Goodbye, Mode::Whole, 0, &[taken], Source::of(&[])) {
            return PumpStep::LinkIsFull;
        }
        peer.link.on_goodbye_sent(&mut self.reactor);
        PumpStep::Wrote
    }
}
