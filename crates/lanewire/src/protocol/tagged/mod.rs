//! Tagged receives and probes: posting, matching, and giving a message back.

mod deferred;
mod gaps;
mod groups;
mod matching;
mod stalled;

use std::mem;

use foldhash::HashMap;
use groups::Groups;
pub use groups::{FIRST_DERIVED, FIRST_RESERVED, MEETING_CHANNEL, STATUS_CHANNEL, Topic};
use matching::{Arrival, Posted, Unmatched};
pub use stalled::before_timeout;

use super::{
    core::Core,
    ops::{Effects, Op, OpId, OpRef, Ops, Phase},
    peer::{Peer, PerPeer},
    receive::{Body, Ended, Inbound, OUT_OF_MEMORY, Owner},
};
use crate::{
    error::{Error, ErrorKind},
    memory::{Held, OnDevice, Payload, ReceiveBuffer, Span, View},
    message::{Pattern, Status},
    os,
    wire::{
        Malformed,
        frame::{FramePayload, Mode, Reason},
    },
};

type Inbounds = PerPeer<Inbound>;

/// Where a receive puts its message.
pub enum Destination {
    Span(Span),
    Allocate,
}

/// The receives and the messages that wait for each other. `L` is what listens for a group's control messages.
pub struct Tagged<L: ?Sized> {
    posted: Posted,
    unmatched: Unmatched,
    /// A logical clock that orders receives and messages.
    clock: u64,
    /// The order of the receive that began last, or 0 if that had none.
    last_receive: u64,
    /// The messages that probes have taken out of matching, by the index of their operation.
    claims: HashMap<usize, Arrival>,
    /// The receives that hold their message as a claim, until their device is ready.
    deferred: Vec<OpId>,
    groups: Groups<L>,
}

impl<L: ?Sized> Tagged<L> {
    pub fn new() -> Self {
        let (posted, unmatched, claims, deferred) = Default::default();
        Self { posted, unmatched, clock: 0, last_receive: 0, claims, deferred, groups: Groups::new() }
    }

    pub fn clear(&mut self) {
        (self.posted, self.unmatched, self.claims, self.deferred) = Default::default();
        self.groups.unread.clear();
    }

    #[inline(always)]
    pub fn posted(&self) -> &Posted {
        &self.posted
    }

    #[inline(always)]
    pub fn unmatched(&self) -> &Unmatched {
        &self.unmatched
    }

    #[inline(always)]
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A number that changes with each receive that is opened.
    #[inline(always)]
    pub fn last_receive(&self) -> u64 {
        self.last_receive
    }

    /// For a receive that takes its message without an operation.
    #[inline(always)]
    pub fn note_direct_receive(&mut self) {
        self.last_receive = 0;
    }

    /// The position of the oldest message that matches.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        // A call that is not inlined gets a copy, so that the pattern can stay in registers.
        if self.unmatched.is_empty() { None } else { self.unmatched.find(&{ *pattern }) }
    }

    /// Opens a receive. Unless it is posted, [`deliver_waiting`](Self::deliver_waiting) must follow.
    #[inline(always)]
    pub fn open(&mut self, core: &mut Core, pattern: &Pattern, sink: Destination, posts: bool) -> OpId {
        let at = core.ops.reserve();
        let op = self.open_at(&mut core.ops, at, pattern);
        set_sink(op, sink);
        if posts {
            self.posted.push(&mut core.ops.table, at);
        }
        core.ops[at].id()
    }

    /// The record in which [`post`](Self::post) can open a receive, if no message waits and the record needs no work.
    #[inline(always)]
    pub fn ready_record(&self, ops: &Ops) -> Option<OpRef> {
        ops.next_free().filter(|&at| self.unmatched.is_empty() && ops[at].sink.is_contiguous())
    }

    /// Posts a receive in the [ready record](Self::ready_record). It calls no function, and cannot panic.
    #[inline(always)]
    pub fn post(&mut self, ops: &mut Ops, at: OpRef, pattern: &Pattern, sink: Span) {
        let op = self.open_at(ops, at, pattern);
        op.allocates = false;
        // The old span is contiguous, so it has nothing to drop.
        mem::forget(mem::replace(&mut op.sink, sink));
        self.posted.push(&mut ops.table, at);
    }

    #[inline(always)]
    fn open_at<'a>(&mut self, ops: &'a mut Ops, at: OpRef, pattern: &Pattern) -> &'a mut Op {
        let (order, op) = (self.tick(), ops.open_at(at, Phase::Posted));
        (op.status.source, op.pattern, op.order, self.last_receive) =
            (pattern.source, *pattern, order, order);
        op
    }

    pub fn deliver_waiting(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize, oldest: usize) {
        let position = self.choose(core, inbound, &core.ops[index].pattern, oldest);
        let arrival = self.unmatched.take(position);
        self.deliver(core, inbound, index, arrival);
    }

    /// Copies out the oldest message that matches, if all of it is here and it fits.
    #[inline]
    pub fn receive_held(&mut self, core: &mut Core, pattern: &Pattern, buffer: &mut [u8]) -> Option<Status> {
        let position = self.unmatched.find(pattern)?;
        let Body::Held(bytes) = &self.unmatched.at(position).body else { return None };
        buffer.get_mut(..bytes.len())?.copy_from_slice(bytes);
        let arrival = self.unmatched.take(position);
        core.budget.refund(arrival.status.len, arrival.is_charged);
        self.last_receive = 0;
        Some(arrival.status)
    }

    pub fn probe(&mut self, core: &Core, inbound: &Inbounds, pattern: &Pattern) -> Option<Status> {
        let oldest = self.find(pattern)?;
        let position = self.choose(core, inbound, pattern, oldest);
        Some(self.unmatched.at(position).status)
    }

    /// Takes a message out of matching, for [`receive_claimed`](Self::receive_claimed).
    pub fn claim(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        pattern: &Pattern,
    ) -> Option<(OpId, Status)> {
        let oldest = self.find(pattern)?;
        let position = self.choose(core, inbound, pattern, oldest);
        let arrival = self.unmatched.take(position);
        let status = arrival.status;
        self.last_receive = 0;
        let (id, _) = core.ops.open(Phase::Claimed, status);
        self.add_claim(inbound, id.index(), arrival);
        Some((id, status))
    }

    fn add_claim(&mut self, inbound: &mut Inbounds, index: usize, arrival: Arrival) {
        if let Body::Transfer(transfer) = arrival.body
            && let Some(transfer) = inbound[arrival.status.source.slot()].get_mut(transfer)
        {
            transfer.owner = Owner::Claim(index);
        }
        self.claims.insert(index, arrival);
    }

    /// False if the operation is no claim.
    pub fn receive_claimed(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        id: OpId,
        sink: Destination,
    ) -> bool {
        let Some(op) = core.ops.get(id).filter(|op| op.phase == Phase::Claimed) else { return false };
        // It has no pattern to go back to, should its sender give up.
        op.order = 0;
        set_sink(op, sink);
        self.claims
            .remove(&id.index())
            .map(|arrival| self.deliver(core, inbound, id.index(), arrival))
            .is_some()
    }

    /// Completes the oldest receive that the message matches, if that is quick to find and the message fits. The caller
    /// must account for the message, and for the activity.
    #[inline(always)]
    pub fn fill(&mut self, ops: &mut Ops, effects: Effects<'_>, status: Status, payload: View<'_>) -> bool {
        let receive = if self.posted.is_indexed() {
            self.posted.take_indexed_if(&mut ops.table, &status, |op| has_room(op, &status))
        } else {
            self.take_oldest_if(ops, &status, |op| has_room(op, &status))
        };
        let Some(at) = receive else { return false };
        self.write(&mut ops[at], status, payload);
        ops.complete(at, effects);
        true
    }

    /// As [`fill`](Self::fill), for the commonest case: the receive is the oldest of all, its buffer is contiguous, and it
    /// is not special. No receive may be indexed.
    #[inline(always)]
    pub fn fill_oldest(&mut self, ops: &mut Ops, status: Status, payload: View<'_>) -> bool {
        let is_plain = |op: &Op| !op.is_special() && op.sink.private_run(0, payload.len()).is_some();
        let Some(at) =
            self.posted.oldest().filter(|&at| ops[at].pattern.matches(&status) && is_plain(&ops[at]))
        else {
            return false;
        };
        self.write(&mut ops[at], status, payload);
        self.posted.take_oldest(&ops.table, at);
        ops.complete_plain(at);
        true
    }

    #[inline(always)]
    fn take_oldest_if(
        &mut self,
        ops: &Ops,
        status: &Status,
        accepts: impl FnOnce(&Op) -> bool,
    ) -> Option<OpRef> {
        let at = self.posted.oldest().filter(|&at| ops[at].pattern.matches(status) && accepts(&ops[at]))?;
        self.posted.take_oldest(&ops.table, at);
        Some(at)
    }

    /// Takes the oldest receive that the message matches, and gives its index.
    #[inline(always)]
    fn take_posted(&mut self, ops: &mut Ops, status: &Status) -> Option<usize> {
        self.posted.take(&mut ops.table, status).map(|at| ops[at].id().index())
    }

    fn restore_posted(&mut self, ops: &mut Ops, index: usize) {
        let at = ops.table.at(index);
        self.posted.restore(&mut ops.table, at);
    }

    #[inline(always)]
    fn write(&mut self, op: &mut Op, status: Status, payload: View<'_>) {
        op.sink.write(0, payload);
        (op.status, op.arrival) = (status, self.tick());
    }

    /// False if the message is to stay in its link for now, which it may only with `may_wait`.
    #[inline(always)]
    pub fn on_message(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        status: Status,
        payload: FramePayload<'_>,
        may_wait: bool,
    ) -> Result<bool, Malformed> {
        match (self.take_posted(&mut core.ops, &status), payload) {
            (None, _) if may_wait => return Ok(false),
            (Some(index), FramePayload::Whole(bytes)) if has_room(&core.ops[index], &status) => {
                self.write(&mut core.ops[index], status, bytes);
                core.complete(index);
                core.budget.refund(status.len, true);
            }
            (receive, _) => self.keep(core, inbound, receive, status, payload)?,
        }
        if let FramePayload::Whole(_) = payload {
            core.charge(status.source.slot(), status.len)?;
        }
        Ok(true)
    }

    /// Takes a message that cannot go straight into a receive's buffer.
    #[inline(never)]
    fn keep(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        receive: Option<usize>,
        status: Status,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let order = self.tick();
        let kept = match payload {
            FramePayload::Whole(bytes) => {
                Held::copy_of(bytes).map(|it| Some((Body::Held(it), true))).ok_or(OUT_OF_MEMORY)
            }
            FramePayload::Transfer { mode, id, len } => inbound[status.source.slot()]
                .expect(core, id, len, mode, Owner::Unmatched(order))
                .map(|taken| taken.map(|_| (Body::Transfer(id), mode == Mode::Pushed))),
        };
        let Ok(Some((body, is_charged))) = kept else {
            receive.inspect(|&index| self.restore_posted(&mut core.ops, index));
            return kept.map(drop);
        };
        let arrival = Arrival { order, status, body, is_charged };
        if let Some(index) = receive {
            self.deliver(core, inbound, index, arrival);
        } else if self.admits(core, inbound, &arrival) {
            self.unmatched.push(arrival);
        }
        Ok(())
    }

    fn deliver(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize, arrival: Arrival) {
        let (op, status) = (&mut core.ops[index], arrival.status);
        (op.status, op.arrival) = (status, arrival.order);
        match op.sink.on_device().map(OnDevice::awaited_since) {
            None | Some(Ok(None)) => {}
            Some(Ok(Some(_))) => return self.defer(core, inbound, index, arrival),
            Some(Err(cause)) => return self.fail_on_device(core, inbound, index, arrival, &cause),
        }
        match arrival.body {
            Body::Held(bytes) if op.allocates => op.extra().payload = bytes,
            Body::Held(ref bytes) => {
                if let Err(cause) = op.sink.fill((&**bytes).into()) {
                    return self.fail_on_device(core, inbound, index, arrival, &cause);
                }
            }
            Body::Transfer(_) => return self.start_transfer(core, inbound, index, arrival),
            Body::Gone => return fail(core, index, core.loss_of_message(status.source)),
            Body::Failed => {
                core.budget.refund(status.len, arrival.is_charged);
                return fail(core, index, core.loss_on_device(status.source));
            }
        }
        core.budget.refund(status.len, arrival.is_charged);
        complete(core, index);
    }

    fn start_transfer(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize, arrival: Arrival) {
        let Body::Transfer(id) = arrival.body else { return };
        let (status @ Status { source, len, .. }, limit) = (arrival.status, core.config().max_allocation.0);
        let Some(transfer) = inbound[source.slot()].redirect(core, id) else { return };
        let op = &mut core.ops[index];
        if !op.allocates {
            transfer.buffer.move_to(ReceiveBuffer::in_span(op.sink.clone()));
        } else if !(transfer.buffer.is_allocated() || len <= limit && transfer.allocate()) {
            let text = format!(
                "cannot allocate {len} bytes for a message (LANEWIRE_MAX_ALLOCATION is {limit}); it still waits, for a receive with a buffer"
            );
            fail(core, index, Error::new(ErrorKind::Limit, text).with_peer(source).with_status(status));
            return self.readmit(core, inbound, arrival);
        }
        (op.phase, op.transfer, transfer.owner) = (Phase::Receiving, id, Owner::Receive(index));
        core.budget.refund(len, arrival.is_charged);
        match inbound[source.slot()].accept(core, id) {
            Some(ended) => self.on_transfer_end(core, inbound, ended),
            None => stalled::watch(core, index),
        }
    }

    pub fn on_transfer_end(&mut self, core: &mut Core, inbound: &mut Inbounds, ended: Ended) {
        match (ended.owner, ended.payload) {
            (Owner::Unmatched(order), None) if ended.failure.is_none() => self.discard(core, order),
            (Owner::Unmatched(order), payload) => {
                if let Some(position) = self.unmatched.position_of(order) {
                    self.unmatched.at(position).body = payload.map_or(Body::Failed, Body::Held);
                }
            }
            (Owner::Claim(index), payload) => {
                if let Some(arrival) = self.claims.get_mut(&index) {
                    let lost = if ended.failure.is_some() { Body::Failed } else { Body::Gone };
                    arrival.body = payload.map_or(lost, Body::Held);
                    let is_gone = matches!(arrival.body, Body::Gone);
                    core.budget.refund(arrival.status.len, arrival.is_charged && is_gone);
                }
            }
            (Owner::Receive(index), Some(bytes)) => {
                if core.ops[index].allocates {
                    core.ops[index].extra().payload = bytes;
                }
                core.reactor.stop_reading();
                complete(core, index);
            }
            (Owner::Receive(index), None) => match ended.failure {
                Some(error) => fail(core, index, error),
                None => self.repost(core, inbound, index),
            },
            _ => {}
        }
    }

    fn discard(&mut self, core: &mut Core, order: u64) {
        if let Some(arrival) = self.unmatched.position_of(order).map(|position| self.unmatched.take(position))
        {
            core.budget.refund(arrival.status.len, arrival.is_charged);
        }
    }

    /// Lets a receive whose sender gave up midway wait for another message. If that sender is lost, it fails
    /// unless it takes any source.
    fn repost(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize) {
        let op = &core.ops[index];
        let (pattern, order, source) = (op.pattern, op.order, op.status.source);
        // Only a loss drops the sender's later messages, which could otherwise pass for this one.
        let must_fail = |cause: &Error| cause.kind() == ErrorKind::Closed || !stalled::takes_any_sender(op);
        let has_ended = |peer: &Peer| peer.link.cause_of_end().is_some_and(must_fail);
        // A receive that has waited for its device may outlast the record of its sender.
        if order == 0 || core.peer(source).map_or(!stalled::takes_any_sender(op), has_ended) {
            return fail(core, index, core.loss_of_message(source));
        }
        let op = &mut core.ops[index];
        (op.phase, op.arrival, op.status.source) = (Phase::Posted, 0, pattern.source);
        match self.unmatched.find(&pattern) {
            Some(position) => self.deliver_waiting(core, inbound, index, position),
            None => self.restore_posted(&mut core.ops, index),
        }
    }

    /// Lets go of a receive's buffer. A message that it had matched can be matched again.
    pub fn withdraw(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize) {
        let op = &mut core.ops[index];
        let (status, order) = (op.status, mem::take(&mut op.arrival));
        let body = match op.phase {
            Phase::Posted => {
                let at = core.ops.table.at(index);
                return self.posted.remove(&mut core.ops.table, at);
            }
            Phase::Claimed => {
                let claim = self.claims.remove(&index).filter(|arrival| !matches!(arrival.body, Body::Gone));
                return claim.into_iter().for_each(|arrival| self.readmit(core, inbound, arrival));
            }
            Phase::Receiving => {
                // A receive that truncates has used its message up.
                let (id, fits) = (op.transfer, op.allocates || status.len <= op.sink.len());
                inbound[status.source.slot()].note_stall(id);
                let Some(transfer) = inbound[status.source.slot()].redirect(core, id) else { return };
                let is_kept = fits && transfer.allocate();
                if !is_kept {
                    transfer.discard(Owner::Nobody);
                }
                is_kept.then_some(Body::Transfer(id))
            }
            _ if order == 0 || op.has_failed() => return,
            _ if op.allocates => Some(Body::Held(mem::take(&mut op.extra().payload))),
            _ => Payload::copy_of_span(&op.sink, status.len).map(|it| Body::Held(Held::Heap(it))),
        };
        let Some(body) = body else {
            return os::log!(warn, ?status, "a withdrawn receive could not give its message back");
        };
        // The message is charged to the budget if there is room, but it is kept either way.
        let is_charged = core.budget.try_charge_pool(status.len);
        self.readmit(core, inbound, Arrival { order, status, body, is_charged });
    }

    /// Lets a message that had matched be matched again, in its old place.
    fn readmit(&mut self, core: &mut Core, inbound: &mut Inbounds, arrival: Arrival) {
        core.reactor.note_activity();
        if let Some(index) = self.take_posted(&mut core.ops, &arrival.status) {
            return self.deliver(core, inbound, index, arrival);
        }
        if !self.admits(core, inbound, &arrival) {
            return;
        }
        let (order, slot) = (arrival.order, arrival.status.source.slot());
        let id = if let Body::Transfer(id) = arrival.body { Some(id) } else { None };
        self.unmatched.restore(arrival);
        let Some((id, transfer)) = id.and_then(|id| Some((id, inbound[slot].get_mut(id)?))) else { return };
        transfer.owner = Owner::Unmatched(order);
        if transfer.is_cancel_requested() && inbound[slot].decline(core, id, Reason::Cancelled).is_some() {
            self.discard(core, order);
        }
    }
}

/// Whether the processor can copy the message into the receive's buffer. One that allocates has room only for an empty message, which needs no allocation.
#[inline(always)]
fn has_room(op: &Op, status: &Status) -> bool {
    status.len <= op.sink.len() && !op.sink.is_on_device()
}

#[inline(always)]
fn set_sink(op: &mut Op, sink: Destination) {
    op.allocates = matches!(sink, Destination::Allocate);
    op.sink = if let Destination::Span(span) = sink { span } else { Span::EMPTY };
}

/// Fails a receive that holds no message.
#[cold]
fn fail(core: &mut Core, index: usize, error: Error) {
    core.ops[index].arrival = 0;
    core.fail(index, error);
}

fn complete(core: &mut Core, index: usize) {
    let op = &core.ops[index];
    let (status @ Status { source, len, tag, .. }, room) = (op.status, op.sink.len());
    if op.allocates || len <= room {
        return core.complete(index);
    }
    let from = core.peer(source).map_or(String::new(), |peer| format!(" from {}", peer.link.label()));
    let text = format!("a message of {len} bytes with tag {tag}{from} did not fit a buffer of {room} bytes");
    core.fail(index, Error::new(ErrorKind::Truncated, text).with_peer(source).with_status(status));
}
