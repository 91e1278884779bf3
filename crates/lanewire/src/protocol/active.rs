//! Active messages and replies. They are handled in the order sent: at once where that is possible, and
//! otherwise from the peer's inbox.

use std::time::Duration;

use super::{
    BufferOwner, Engine, Notice, OpId, incoming::Owner, matching::Body, ops::Phase, receive::OUT_OF_MEMORY,
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::NoHandlers,
    memory::{Held, ReceiveBuffer, Source, Span, View},
    message::{Endpoint, Level, Status},
    wire::{
        Malformed,
        frame::{Args, FramePayload, Header, Invocation, Kind, Mode, Reason},
    },
};

/// A longer payload is announced, so that its handler can choose a buffer or refuse it.
pub const LARGE: usize = 64 << 10;
/// The capacity that an empty inbox keeps.
const KEPT_QUEUE_CAPACITY: usize = 1024;

/// The user's handlers.
pub trait Host {
    /// False for a caller that may not run them.
    const RUNS: bool = true;

    /// Whether something else is due, such as a deadline, so that the turn should run no more of them.
    fn is_interrupted(&self) -> bool;

    /// False if there is no such handler.
    fn run(&mut self, engine: &mut Engine, delivery: Delivery<'_>) -> bool;

    /// The user's buffer for an announced payload, or `None` for one of the library's.
    fn place(
        &mut self,
        source: Endpoint,
        invocation: &Invocation,
        len: usize,
    ) -> Result<Option<(Span, BufferOwner)>, Reason>;
}

impl Host for NoHandlers {
    const RUNS: bool = false;

    fn is_interrupted(&self) -> bool {
        true
    }

    fn run(&mut self, _: &mut Engine, _: Delivery<'_>) -> bool {
        false
    }

    fn place(
        &mut self,
        _: Endpoint,
        _: &Invocation,
        _: usize,
    ) -> Result<Option<(Span, BufferOwner)>, Reason> {
        Err(Reason::NoHandler)
    }
}

/// An active message, as it is passed to its handler.
pub struct Delivery<'a> {
    pub source: Endpoint,
    pub invocation: &'a Invocation,
    pub payload: ActivePayload<'a>,
}

/// Where an active message's payload is while its handler runs. `InLink` is still in the link.
pub enum ActivePayload<'a> {
    InLink(View<'a>),
    Held(Held),
    /// In the user's buffer, with its length.
    Placed(BufferOwner, usize),
}

/// An entry of a peer's inbox: an active message, or a reply that must not overtake earlier ones.
pub enum QueuedMessage {
    Active {
        invocation: Invocation,
        len: usize,
        body: Body,
        is_charged: bool,
        buffer_owner: Option<BufferOwner>,
    },
    Reply(OpId),
}

impl Engine {
    /// Runs a message's handler now, unless others must run first or handlers may not run.
    #[inline(always)]
    pub(super) fn run_in_place<H: Host>(
        &mut self,
        source: Endpoint,
        invocation: &Invocation,
        payload: View<'_>,
        host: &mut H,
    ) -> bool {
        let peer = &self.peers[source.slot()];
        let ahead = peer.inbox.len() | peer.outbound.replies | self.schedule.inboxes.len();
        let is_next = H::RUNS && ahead == 0 && !peer.listed.paused && !host.is_interrupted();
        if is_next {
            self.run(source, invocation, ActivePayload::InLink(payload), host);
        }
        is_next
    }

    pub(super) fn on_whole_active(
        &mut self,
        source: Endpoint,
        invocation: &Invocation,
        payload: View<'_>,
        host: &mut impl Host,
    ) -> Result<(), Malformed> {
        let (slot, len) = (source.slot(), payload.len());
        if self.run_in_place(source, invocation, payload, host) {
            self.refund(len, true);
        } else {
            let body = Body::Held(Held::copy_of(payload).ok_or(OUT_OF_MEMORY)?);
            self.queue_message(
                slot,
                QueuedMessage::Active {
                    invocation: *invocation,
                    len,
                    body,
                    is_charged: true,
                    buffer_owner: None,
                },
            );
        }
        self.charge(slot, len)
    }

    pub(super) fn on_active_transfer(
        &mut self,
        slot: usize,
        invocation: Invocation,
        mode: Mode,
        id: u64,
        len: usize,
    ) -> Result<(), Malformed> {
        let owner = Owner::Inbox(self.peers[slot].queued_taken + self.peers[slot].inbox.len());
        if self.expect(slot, id, len, mode, owner, true)? {
            let (body, is_charged) = (Body::Transfer(id), mode == Mode::Pushed);
            self.queue_message(
                slot,
                QueuedMessage::Active { invocation, len, body, is_charged, buffer_owner: None },
            );
        }
        Ok(())
    }

    fn queue_message(&mut self, slot: usize, queued: QueuedMessage) {
        self.peers[slot].inbox.push_back(queued);
        if !self.peers[slot].listed.paused {
            self.schedule_inbox(slot);
        }
    }

    #[inline(always)]
    fn run(
        &mut self,
        source: Endpoint,
        invocation: &Invocation,
        payload: ActivePayload<'_>,
        host: &mut impl Host,
    ) {
        if !host.run(self, Delivery { source, invocation, payload }) {
            self.lack_handler(source.slot(), invocation);
        }
        self.limit_turn();
    }

    #[cold]
    fn lack_handler(&mut self, slot: usize, invocation: &Invocation) {
        let peer = &self.peers[slot];
        match invocation.call {
            Some(call) => self.refuse_call(peer.endpoint, call, Reason::NoHandler),
            None => {
                let what = format!(
                    "sent a message for handler {}, which is not set here; it was dropped",
                    invocation.handler
                );
                self.notify(Notice::Failed(peer.error(ErrorKind::Rejected, &what)));
            }
        }
    }

    /// For a reply that is sent after its handler has returned. Past the limit on unread replies, the call fails instead.
    pub fn admit_late_reply(&mut self, caller: Endpoint, call: u64, len: usize) -> Result<()> {
        let (peer, budget) = (&self.peers[self.slot_of(caller)?], self.local.config.unmatched_budget.0);
        if !peer.outbound.refuses_reply(len, budget) {
            return Ok(());
        }
        let what = "has left too many replies unread (LANEWIRE_UNMATCHED_BUDGET), so its call has failed";
        let error = peer.error(ErrorKind::Limit, what);
        self.refuse_call(caller, call, Reason::UnreadReplies);
        Err(error)
    }

    pub fn refuse_call(&mut self, caller: Endpoint, call: u64, reason: Reason) {
        // A caller that has gone needs no answer.
        let _ = self.send_or_copy(
            caller,
            Header::new(Kind::Reply, reason as u32, Some(call), &[]),
            Source::of(&[]),
        );
    }

    /// Gives a queued message its payload, or `Body::Gone` if that will never arrive.
    pub(super) fn complete_queued(&mut self, slot: usize, number: usize, outcome: Body) {
        let peer = &mut self.peers[slot];
        if let Some(QueuedMessage::Active { body, .. }) =
            peer.inbox.get_mut(number.wrapping_sub(peer.queued_taken))
        {
            *body = outcome;
        }
        self.schedule_inbox(slot);
    }

    /// Runs handlers round robin, one message per peer, until the inboxes are empty or the host interrupts.
    #[inline(never)]
    pub(super) fn run_inboxes(&mut self, host: &mut impl Host) {
        self.review_permits();
        while let Some(slot) = self.schedule.inboxes.pop_front() {
            if !self.run_next(slot, host) {
                self.peers[slot].listed.inbox = false;
                continue;
            }
            self.schedule.inboxes.push_back(slot);
            if host.is_interrupted() {
                break;
            }
        }
    }

    /// False if nothing could be done. Whatever changes that schedules the inbox again.
    fn run_next(&mut self, slot: usize, host: &mut impl Host) -> bool {
        let peer = &self.peers[slot];
        let source = peer.endpoint;
        match peer.inbox.front() {
            None => return false,
            Some(QueuedMessage::Active { .. }) if peer.listed.paused || !self.may_run_handlers(slot) => {
                self.pause_handlers(slot);
                return false;
            }
            Some(&QueuedMessage::Active { body: Body::Transfer(id), invocation, len, .. }) => {
                let needs_place = peer.incoming.get(&id).is_some_and(|incoming| !incoming.is_flowing);
                if needs_place {
                    self.place(slot, id, &invocation, len, host);
                }
                return needs_place;
            }
            Some(&QueuedMessage::Reply(call))
                if self.ops.get(call).is_some_and(|op| op.phase == Phase::Calling) =>
            {
                return false;
            }
            Some(_) => {}
        }
        self.reactor.activity += 1;
        let peer = &mut self.peers[slot];
        peer.queued_taken += 1;
        let queued = peer.inbox.pop_front();
        if peer.inbox.is_empty() {
            peer.inbox.shrink_to(KEPT_QUEUE_CAPACITY);
        }
        match queued {
            Some(QueuedMessage::Active { invocation, len, body, is_charged, buffer_owner }) => {
                self.refund(len, is_charged);
                match (body, buffer_owner) {
                    (Body::Held(_), Some(buffer_owner)) => {
                        self.run(source, &invocation, ActivePayload::Placed(buffer_owner, len), host)
                    }
                    (Body::Held(bytes), None) => {
                        self.run(source, &invocation, ActivePayload::Held(bytes), host)
                    }
                    (_, buffer_owner) => buffer_owner
                        .into_iter()
                        .for_each(|buffer_owner| self.notify(Notice::DeferredDrop(buffer_owner))),
                }
            }
            Some(QueuedMessage::Reply(call))
                if self.ops.get(call).is_some_and(|op| op.phase == Phase::Answered) =>
            {
                self.complete(call.index());
            }
            _ => {}
        }
        true
    }

    /// Makes a call end only after the handlers of the peer's earlier messages, unless those are paused.
    fn queue_reply(&mut self, slot: usize, call: OpId) {
        let peer = &mut self.peers[slot];
        if !peer.listed.paused {
            peer.inbox.push_back(QueuedMessage::Reply(call));
            peer.queued_replies += 1;
            self.ops[call.index()].order = 1;
        }
    }

    fn place(&mut self, slot: usize, id: u64, invocation: &Invocation, len: usize, host: &mut impl Host) {
        self.reactor.activity += 1;
        self.stop_rdma_read(slot, id);
        // If the user's function calls `exit`, the exit hook uses the engine. So the compiler must not delay any store
        // to the engine past that call.
        std::hint::black_box(&raw mut *self);
        let (peer, limit) = (&mut self.peers[slot], self.local.config.max_allocation.0);
        let receive_buffer = match host.place(peer.endpoint, invocation, len) {
            Ok(Some((span, buffer))) => {
                if let Some(QueuedMessage::Active { buffer_owner, .. }) = peer.inbox.front_mut() {
                    *buffer_owner = Some(buffer);
                }
                Some(ReceiveBuffer::in_span(span))
                    .filter(|receive_buffer| receive_buffer.span().len() >= len)
                    .ok_or(Reason::TooLong)
            }
            Ok(None) => {
                Some(len).filter(|&len| len <= limit).and_then(ReceiveBuffer::allocate).ok_or(Reason::TooLong)
            }
            Err(reason) => Err(reason),
        };
        match (receive_buffer, peer.incoming.get_mut(&id)) {
            (Ok(receive_buffer), Some(incoming)) => {
                incoming.buffer = receive_buffer;
                self.accept(slot, id);
            }
            (receive_buffer, _) => self.decline(slot, id, receive_buffer.err().unwrap_or(Reason::Refused)),
        }
    }

    /// Starts a call, which reads `source` until the operation is done.
    #[inline]
    pub fn start_call(
        &mut self,
        to: Endpoint,
        handler: u32,
        args: &[u64],
        source: Span,
        timeout: Option<Duration>,
    ) -> OpId {
        let (op, _) =
            self.ops.open(Phase::Calling, Status { channel: handler, ..Status::of(to, source.len()) });
        let header = Header::new(Kind::Call, handler, Some(op.0), args);
        if !self.send_now(to, Kind::Call, handler, header.words(), Source::whole(&source)) {
            self.guarded(|engine| engine.enqueue(op, header, source, Level::Local));
        }
        self.set_timeout(op, timeout);
        op
    }

    pub(super) fn on_reply(
        &mut self,
        slot: usize,
        call: OpId,
        outcome: Result<Args, Reason>,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let (source, len) = (self.peers[slot].endpoint, payload.len());
        // A call that timed out or was abandoned may still be answered.
        let op = self
            .ops
            .get(call)
            .filter(|op| op.phase == Phase::Calling && op.status.source == source && op.arrival == 0);
        let (is_awaited, handler, transfer) = op.map_or((false, 0, 0), |op| {
            (op.extra().args, op.status.len, op.arrival) = (outcome.unwrap_or_default(), len, 1);
            op.order = 0;
            (true, op.status.channel, std::mem::take(&mut op.transfer))
        });
        if transfer != 0 {
            self.retire(slot, transfer);
        }
        let limit = self.local.config.max_allocation.0;
        let too_long = || {
            Error::new(
                ErrorKind::Limit,
                format!("cannot allocate {len} bytes for a reply (LANEWIRE_MAX_ALLOCATION is {limit})"),
            )
        };
        let result = match (payload, outcome) {
            (FramePayload::Transfer { mode: Mode::Pushed, id, .. }, _) => {
                let receive_buffer =
                    Some(len).filter(|&len| is_awaited && len <= limit).and_then(ReceiveBuffer::allocate);
                self.expect(slot, id, len, Mode::Pushed, Owner::Nobody, false)?;
                if let (Some(receive_buffer), Some(incoming)) =
                    (receive_buffer, self.peers[slot].incoming.get_mut(&id))
                {
                    (incoming.buffer, incoming.owner) = (receive_buffer, Owner::Reply(call));
                    self.queue_reply(slot, call);
                    return Ok(());
                }
                Err(too_long().with_peer(source))
            }
            (FramePayload::Transfer { .. }, _) => return Err(Malformed("a reply was announced")),
            (FramePayload::Whole(_), Err(reason)) => Err(self.refusal(slot, reason, handler)),
            (FramePayload::Whole(bytes), Ok(_)) => {
                self.peers[slot].counters.count_received(len);
                Held::copy_of(bytes).ok_or_else(too_long)
            }
        };
        if is_awaited {
            if !self.peers[slot].inbox.is_empty() {
                self.queue_reply(slot, call);
            }
            self.settle_reply(slot, call, result);
        }
        Ok(())
    }

    pub(super) fn settle_reply(&mut self, slot: usize, call: OpId, result: Result<Held>) {
        if !self.peers[slot].inbox.is_empty() {
            self.schedule_inbox(slot);
        }
        let Some(op) = self.ops.get(call).filter(|op| op.phase == Phase::Calling) else { return };
        (op.phase, op.arrival) = (Phase::Answered, 0);
        match result {
            Ok(bytes) => op.extra().payload = bytes,
            Err(error) => op.extra().error = Some(error),
        }
        if op.order == 0 || self.peers[slot].listed.paused {
            self.complete(call.index());
        }
    }
}
