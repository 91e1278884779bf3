//! Active messages and replies. They are handled in the order sent: at once where that is possible, and
//! otherwise from the peer's inbox.

use std::time::Duration;

use super::{
    Engine, Keeper, Notice, OpId, incoming::Owner, matching::Body, ops::Phase, receive::OUT_OF_MEMORY,
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Held, Landing, Source, Span, View},
    message::{Endpoint, Level, Status},
    wire::{
        Malformed,
        frame::{Args, Carriage, Header, Invocation, Kind, Mode, Reason},
    },
};

/// A longer payload is announced, so that its handler can choose a buffer or refuse it.
pub const LARGE: usize = 64 << 10;
/// The room that an empty inbox keeps.
const KEPT_LETTERS: usize = 1024;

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
    ) -> Result<Option<(Span, Keeper)>, Reason>;
}

/// Stands for the handlers where they may not run.
pub struct Absent;

impl Host for Absent {
    const RUNS: bool = false;

    fn is_interrupted(&self) -> bool {
        true
    }

    fn run(&mut self, _: &mut Engine, _: Delivery<'_>) -> bool {
        false
    }

    fn place(&mut self, _: Endpoint, _: &Invocation, _: usize) -> Result<Option<(Span, Keeper)>, Reason> {
        Err(Reason::NoHandler)
    }
}

pub struct Delivery<'a> {
    pub source: Endpoint,
    pub invocation: &'a Invocation,
    pub parcel: Parcel<'a>,
}

pub enum Parcel<'a> {
    InLane(View<'a>),
    Held(Held),
    /// In the user's buffer, with its length.
    Placed(Keeper, usize),
}

pub enum Letter {
    Active { invocation: Invocation, len: usize, body: Body, is_charged: bool, keeper: Option<Keeper> },
    Reply(OpId),
}

impl Engine {
    /// Runs a message's handler now, unless others must run first or handlers may not run.
    #[inline(always)]
    pub(super) fn run_in_lane<H: Host>(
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
            self.run(source, invocation, Parcel::InLane(payload), host);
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
        if self.run_in_lane(source, invocation, payload, host) {
            self.refund(len, true);
        } else {
            let body = Body::Held(Held::copy_of(payload).ok_or(OUT_OF_MEMORY)?);
            self.post_letter(
                slot,
                Letter::Active { invocation: *invocation, len, body, is_charged: true, keeper: None },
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
        let owner = Owner::Inbox(self.peers[slot].letters_taken + self.peers[slot].inbox.len());
        if self.expect(slot, id, len, mode, owner, true)? {
            let (body, is_charged) = (Body::Transfer(id), mode == Mode::Pushed);
            self.post_letter(slot, Letter::Active { invocation, len, body, is_charged, keeper: None });
        }
        Ok(())
    }

    fn post_letter(&mut self, slot: usize, letter: Letter) {
        self.peers[slot].inbox.push_back(letter);
        if !self.peers[slot].listed.paused {
            self.schedule_inbox(slot);
        }
    }

    #[inline(always)]
    fn run(&mut self, source: Endpoint, invocation: &Invocation, parcel: Parcel<'_>, host: &mut impl Host) {
        if !host.run(self, Delivery { source, invocation, parcel }) {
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

    pub fn refuse_call(&mut self, caller: Endpoint, call: u64, reason: Reason) {
        // A caller that has gone needs no answer.
        let _ = self.send_or_copy(
            caller,
            Header::new(Kind::Reply, reason as u32, Some(call), &[]),
            Source::of(&[]),
        );
    }

    /// Gives a letter the payload that it waited for, or takes that hope away.
    pub(super) fn settle_letter(&mut self, slot: usize, number: usize, outcome: Body) {
        let peer = &mut self.peers[slot];
        if let Some(Letter::Active { body, .. }) = peer.inbox.get_mut(number.wrapping_sub(peer.letters_taken))
        {
            *body = outcome;
        }
        self.schedule_inbox(slot);
    }

    /// Peers take turns, with one message each, until none has any or something else is due.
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
            Some(Letter::Active { .. }) if peer.listed.paused || !self.may_run_handlers(slot) => {
                self.pause_handlers(slot);
                return false;
            }
            Some(&Letter::Active { body: Body::Transfer(id), invocation, len, .. }) => {
                let needs_place = peer.incoming.get(&id).is_some_and(|incoming| !incoming.is_flowing);
                if needs_place {
                    self.place(slot, id, &invocation, len, host);
                }
                return needs_place;
            }
            Some(&Letter::Reply(call)) if self.ops.get(call).is_some_and(|op| op.phase == Phase::Calling) => {
                return false;
            }
            Some(_) => {}
        }
        self.activity += 1;
        let peer = &mut self.peers[slot];
        peer.letters_taken += 1;
        let letter = peer.inbox.pop_front();
        if peer.inbox.is_empty() {
            peer.inbox.shrink_to(KEPT_LETTERS);
        }
        match letter {
            Some(Letter::Active { invocation, len, body, is_charged, keeper }) => {
                self.refund(len, is_charged);
                match (body, keeper) {
                    (Body::Held(_), Some(keeper)) => {
                        self.run(source, &invocation, Parcel::Placed(keeper, len), host)
                    }
                    (Body::Held(bytes), None) => self.run(source, &invocation, Parcel::Held(bytes), host),
                    (_, keeper) => keeper.into_iter().for_each(|keeper| self.notify(Notice::Litter(keeper))),
                }
            }
            Some(Letter::Reply(call)) if self.ops.get(call).is_some_and(|op| op.phase == Phase::Answered) => {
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
            peer.inbox.push_back(Letter::Reply(call));
            peer.queued_replies += 1;
            self.ops[call.index()].order = 1;
        }
    }

    fn place(&mut self, slot: usize, id: u64, invocation: &Invocation, len: usize, host: &mut impl Host) {
        self.activity += 1;
        self.stop_borrowing(slot, id);
        // An exit from the user's function goes on with the engine, so no store to it may be left until afterwards.
        std::hint::black_box(&raw mut *self);
        let (peer, limit) = (&mut self.peers[slot], self.site.config.max_allocation.0);
        let landing = match host.place(peer.endpoint, invocation, len) {
            Ok(Some((span, buffer))) => {
                if let Some(Letter::Active { keeper, .. }) = peer.inbox.front_mut() {
                    *keeper = Some(buffer);
                }
                Some(Landing::in_span(span))
                    .filter(|landing| landing.span().len() >= len)
                    .ok_or(Reason::TooLong)
            }
            Ok(None) => {
                Some(len).filter(|&len| len <= limit).and_then(Landing::allocate).ok_or(Reason::TooLong)
            }
            Err(reason) => Err(reason),
        };
        match (landing, peer.incoming.get_mut(&id)) {
            (Ok(landing), Some(incoming)) => {
                incoming.landing = landing;
                self.accept(slot, id);
            }
            (landing, _) => self.decline(slot, id, landing.err().unwrap_or(Reason::Refused)),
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
        carriage: Carriage<'_>,
    ) -> Result<(), Malformed> {
        let (source, len) = (self.peers[slot].endpoint, carriage.len());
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
        let limit = self.site.config.max_allocation.0;
        let too_long = || {
            Error::new(
                ErrorKind::Limit,
                format!("cannot allocate {len} bytes for a reply (LANEWIRE_MAX_ALLOCATION is {limit})"),
            )
        };
        let result = match (carriage, outcome) {
            (Carriage::Transfer { mode: Mode::Pushed, id, .. }, _) => {
                let landing = Some(len).filter(|&len| is_awaited && len <= limit).and_then(Landing::allocate);
                self.expect(slot, id, len, Mode::Pushed, Owner::Nobody, false)?;
                if let (Some(landing), Some(incoming)) = (landing, self.peers[slot].incoming.get_mut(&id)) {
                    (incoming.landing, incoming.owner) = (landing, Owner::Reply(call));
                    self.queue_reply(slot, call);
                    return Ok(());
                }
                Err(too_long().with_peer(source))
            }
            (Carriage::Transfer { .. }, _) => return Err(Malformed("a reply was announced")),
            (Carriage::Whole(_), Err(reason)) => Err(self.refusal(slot, reason, handler)),
            (Carriage::Whole(bytes), Ok(_)) => {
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
