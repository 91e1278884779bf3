//! How a send begins and how it ends. `pump` does what lies between.

use std::time::Duration;

use super::{
    Engine, Notice, OpId,
    credit::cost,
    ops::Phase,
    outgoing::{Outgoing, SourceGuard, Stage},
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{CloseState, LONG_FRAME, State},
    memory::{Source, Span},
    message::{Endpoint, Envelope, Flow, Level, Status},
    os,
    wire::frame::{HEAD_LEN, Header, Kind, Mode, Reason},
};

impl Envelope {
    pub(crate) fn header(&self) -> Header {
        Header::new(Kind::Tagged, self.channel, Some(self.tag), self.data.as_slice())
    }

    /// True if the message is in its link, and the send is complete.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn send_now(&self, engine: &mut Engine, to: Endpoint, payload: Source<'_>) -> bool {
        self.level == Level::Local
            && match self.data {
                None => engine.send_now(to, Kind::Tagged, self.channel, &[self.tag], payload),
                Some(data) => engine.send_now(to, Kind::Tagged, self.channel, &[self.tag, data], payload),
            }
    }

    #[inline(never)]
    pub(crate) fn start_send(&self, engine: &mut Engine, to: Endpoint, source: Span) -> OpId {
        engine.start_send(
            Status::sent(to, self, source.len()),
            self.header(),
            source,
            self.level,
            self.timeout,
        )
    }
}

impl Engine {
    /// Starts a tagged send, which may be done at once.
    pub fn start_tagged(&mut self, to: Endpoint, envelope: &Envelope, source: Span) -> OpId {
        if envelope.send_now(self, to, Source::whole(&source)) {
            return self.concluded(Ok(Status::sent(to, envelope, source.len())));
        }
        envelope.start_send(self, to, source)
    }

    /// Writes a whole message into its link, if nothing at all stands in the way.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send_now(
        &mut self,
        to: Endpoint,
        kind: Kind,
        aux: u32,
        words: &[u64],
        payload: Source<'_>,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(to.slot()) else { return false };
        let (len, cost) = (payload.len(), if kind.needs_credit() { cost(payload.len()) } else { 0 });
        if peer.endpoint != to || len >= peer.clear_below || peer.credits.credit < cost {
            return false;
        }
        if !peer.link.is_unbuffered() {
            return self.send_buffered(to.slot(), kind, aux, words, payload);
        }
        if !peer.write(kind, Mode::Whole, aux, words, payload) {
            return false;
        }
        peer.credits.credit -= cost;
        peer.counters.count_sent(len);
        true
    }

    #[inline(never)]
    fn send_buffered(
        &mut self,
        slot: usize,
        kind: Kind,
        aux: u32,
        words: &[u64],
        payload: Source<'_>,
    ) -> bool {
        let len = payload.len();
        let is_answer =
            len >= LONG_FRAME && self.guarded(|engine| engine.answer_whole(slot, kind, aux, words, payload));
        let peer = &mut self.peers[slot];
        if !is_answer && !peer.write(kind, Mode::Whole, aux, words, payload) {
            return false;
        }
        peer.credits.credit -= if kind.needs_credit() { cost(len) } else { 0 };
        peer.counters.count_sent(len);
        if !is_answer {
            peer.link.mark_completed(kind);
            peer.link.flush_if_urgent(HEAD_LEN + 8 * words.len() + len, &mut self.reactor);
        }
        true
    }

    /// The slot of a peer that takes new operations. This is what starts a lazy connection.
    pub(super) fn open_slot(&mut self, endpoint: Endpoint) -> Result<usize> {
        let slot = self.slot_of(endpoint)?;
        if matches!(self.peers[slot].link.session.state, State::Idle) {
            self.start_session(slot);
        }
        let peer = &self.peers[slot];
        match &peer.link.session.state {
            State::Ended(error) => Err(error.clone()),
            _ if peer.link.session.close_state != CloseState::Open => {
                Err(peer.error(ErrorKind::Closed, "is being closed"))
            }
            _ => Ok(slot),
        }
    }

    /// Starts a send that reads `source` until the operation is done.
    pub fn start_send(
        &mut self,
        status: Status,
        header: Header,
        source: Span,
        level: Level,
        timeout: Option<Duration>,
    ) -> OpId {
        let (op, _) = self.ops.open(Phase::Sending, status);
        self.guarded(|engine| engine.enqueue(op, header, source, level));
        self.set_timeout(op, timeout);
        op
    }

    pub(super) fn enqueue(&mut self, op: OpId, header: Header, source: Span, level: Level) {
        self.enqueue_holding(op, header, source, level, None);
    }

    #[inline]
    pub(super) fn enqueue_holding(
        &mut self,
        op: OpId,
        header: Header,
        source: Span,
        level: Level,
        hold: Option<SourceGuard>,
    ) {
        let slot = match self.open_slot(self.ops[op.index()].status.source) {
            Ok(slot) => slot,
            Err(error) => return self.fail(op.index(), error),
        };
        let peer = &mut self.peers[slot];
        let mut message = Outgoing::new(header, source, level, Some(op.index()));
        message.hold = hold;
        self.ops[op.index()].transfer = peer.outbound.enqueue(message);
        self.pump_new(slot);
        // Waiting for room is cheaper than a copy, unless the wait is known to be long.
        if self.peers[slot].outbound.is_stalled {
            self.copy_if_short(op);
        }
    }

    /// Sends or copies a message, and never waits. Only a reply is taken when the queue is full: handlers
    /// are held back instead.
    pub fn send_or_copy(&mut self, to: Endpoint, header: Header, payload: Source<'_>) -> Result<Flow> {
        if self.send_now(to, header.kind, header.aux, header.words(), payload) {
            return Ok(Flow::Accepted);
        }
        if header.kind != Kind::Reply {
            self.check_copy(payload.len())?;
        }
        let slot = self.open_slot(to)?;
        let (outbound, len) = (&mut self.peers[slot].outbound, payload.len());
        if header.kind != Kind::Reply && !outbound.has_room(len, self.local.config.send_queue.0) {
            return Ok(Flow::Full);
        }
        outbound.enqueue(Outgoing::copied(header, payload)?);
        outbound.count_copy(len);
        self.pump_new(slot);
        Ok(Flow::Accepted)
    }

    /// Completes a short send that cannot leave yet, by copying it, if the queue of copies has room.
    pub fn copy_if_short(&mut self, id: OpId) {
        self.guarded(|engine| engine.complete_by_copy(id));
    }

    fn complete_by_copy(&mut self, id: OpId) {
        let Some(op) = self.ops.get(id).filter(|op| op.phase == Phase::Sending) else { return };
        let (peer, limit) = (&mut self.peers[op.status.source.slot()], self.local.config.send_queue.0);
        let outbound = &mut peer.outbound;
        let Some(len) = outbound.find(op.transfer).map(|message| message.source.len()) else { return };
        // A send to a peer that has never been reached must be there to report it if the peer cannot be.
        if !peer.link.is_open() || len > peer.link.eager_limit() || !outbound.has_room(len, limit) {
            return;
        }
        let Some(message) = outbound
            .find(op.transfer)
            .filter(|message| message.level == Level::Local && message.stage != Stage::InRdma)
        else {
            return;
        };
        let was_lent = std::mem::take(&mut message.is_lent);
        if was_lent {
            peer.link.give_back(op.transfer);
        }
        if message.copy() {
            message.op = None;
            outbound.is_stalled |= message.stage == Stage::Queued;
            outbound.count_copy(len);
            self.complete(id.index());
        }
    }

    /// Removes a message from the send queues and their counts. Nothing reads its buffer after this.
    pub(super) fn retire(&mut self, slot: usize, id: u64) -> Option<Outgoing> {
        let peer = &mut self.peers[slot];
        let message = peer.outbound.remove(id)?;
        peer.outbound.discount(&message);
        // A peer that answers what was never asked has lowered the count already.
        peer.outbound.open = peer.outbound.open.saturating_sub(usize::from(message.is_open));
        if message.is_lent {
            peer.link.give_back(id);
        }
        if message.stage == Stage::InRdma {
            self.abandon_access(slot, id);
        }
        if message.stage == Stage::Announced {
            self.close_announcement(slot);
        }
        self.review_replies(slot);
        // This may have unblocked other messages, or the goodbye.
        let peer = &self.peers[slot];
        if !peer.outbound.queue.is_empty() || peer.clear_below == 0 {
            self.reactor.schedule_write(slot);
        }
        Some(message)
    }

    /// The send of a call or a get is only its first half, as is a put with a notice.
    pub(super) fn complete_send(&mut self, op: Option<usize>) {
        if let Some(op) = op.filter(|&op| self.ops[op].phase == Phase::Sending)
            && !self.start_notice(op)
        {
            self.complete(op);
        }
    }

    pub(super) fn withdraw_send(&mut self, index: usize) {
        let (peer, id) = (self.ops[index].status.source, self.ops[index].transfer);
        let Ok(slot) = self.slot_of(peer) else { return };
        if self.retire(slot, id).is_some_and(|message| {
            matches!(message.stage, Stage::Announced | Stage::Flowing | Stage::OfferedForRead)
        }) {
            self.send_control(slot, Kind::Abort, [id, 0]);
        }
    }

    pub(super) fn cancel_send(&mut self, index: usize) {
        let (slot, id) = (self.ops[index].status.source.slot(), self.ops[index].transfer);
        let Some(message) = self.peers[slot].outbound.find(id) else { return };
        match message.stage {
            Stage::Queued if !message.has_begun => self.on_decline(slot, id, Reason::Cancelled),
            // Only the receiver knows whether it has matched, so it decides. A copy must not complete it first.
            Stage::Announced => {
                message.level = message.level.max(Level::Delivered);
                self.send_control(slot, Kind::Cancel, [id, 0]);
            }
            _ => {}
        }
    }

    pub(super) fn on_accept(&mut self, slot: usize, id: u64, len: u64) {
        let outbound = &mut self.peers[slot].outbound;
        if let Some(message) =
            outbound.transfers.get_mut(&id).filter(|message| message.stage == Stage::Announced)
        {
            (message.stage, message.wanted) = (Stage::Flowing, message.wanted.min(len as usize));
            outbound.streaming.push_back(id);
            self.close_announcement(slot);
            self.reactor.schedule_write(slot);
        }
    }

    pub(super) fn on_done(&mut self, slot: usize, id: u64) {
        if self.peers[slot]
            .outbound
            .transfers
            .get(&id)
            .is_some_and(|message| matches!(message.stage, Stage::Unconfirmed | Stage::OfferedForRead))
        {
            let op = self.retire(slot, id).and_then(|message| message.op);
            self.complete_send(op);
        }
    }

    /// A peer may take a message and close before it has seen the request to confirm that.
    pub(super) fn confirm_taken(&mut self, slot: usize, taken: u64) {
        let transfers = self.peers[slot].outbound.transfers.values();
        let mut ids: Vec<_> =
            transfers.filter(|message| message.ends_at <= taken).map(|message| message.id).collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.on_done(slot, id));
    }

    pub(super) fn on_decline(&mut self, slot: usize, id: u64, reason: Reason) {
        // A put that had completed names no transfer.
        if id == 0 {
            return self.defer_failure(slot, self.refusal(slot, reason, 0));
        }
        let Some(mut message) = self.retire(slot, id) else { return };
        // The peer's RDMA access to the buffer must end before the operation completes.
        message.hold = None;
        let error = self.refusal(slot, reason, message.header.aux);
        if matches!(message.stage, Stage::Flowing | Stage::OfferedForRead) {
            self.send_control(slot, Kind::Abort, [id, 0]);
        }
        if message.header.kind == Kind::Put && message.op.is_none_or(|op| self.ops[op].is_disowned()) {
            self.defer_failure(slot, error.clone());
        }
        match message.op {
            Some(op) => self.fail(op, error),
            None if message.header.kind == Kind::Put => {}
            None => {
                os::log!(warn, "a message was not delivered: {error}");
                if reason == Reason::Closing {
                    self.peers[slot].has_dropped_sends = true;
                } else {
                    self.notify(Notice::Failed(error));
                }
            }
        }
    }

    pub(super) fn refusal(&self, slot: usize, reason: Reason, handler: u32) -> Error {
        let denied = |why: &str| (ErrorKind::Denied, format!("refused the access: {why}"));
        let (kind, what) = match reason {
            Reason::Cancelled => {
                (ErrorKind::Cancelled, "did not get the message, as the send was cancelled".into())
            }
            Reason::Closing => {
                (ErrorKind::Closed, "closed the endpoint without receiving the message".into())
            }
            Reason::Exiting => {
                (ErrorKind::PeerLost, "is lost: its process exits without receiving the message".into())
            }
            Reason::Refused => (ErrorKind::Rejected, "refused the message".into()),
            Reason::StaleKey => denied("the key is not one of its own, or has been revoked"),
            Reason::NoRight => denied("the key lacks the right for it"),
            Reason::OutOfRange => denied("it reaches past the end of the key's range"),
            Reason::Misaligned => denied("an atomic or a counter is not aligned to its size"),
            Reason::NoHandler => (ErrorKind::Rejected, format!("has no handler {handler}")),
            Reason::TooLong => (ErrorKind::Rejected, "has no room for a payload of that length".into()),
            Reason::UnreadReplies => (
                ErrorKind::Limit,
                "dropped the reply, as too many earlier ones waited to be read here (its LANEWIRE_UNMATCHED_BUDGET)".into(),
            ),
            Reason::Unanswered => {
                (ErrorKind::Rejected, format!("ran handler {handler}, which gave no reply"))
            }
        };
        self.peers[slot].error(kind, &what)
    }
}
