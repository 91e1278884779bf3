//! Tagged receives and probes: posting, matching, and giving a message back.

mod gaps;
mod groups;
mod matching;
mod stalled;

use std::mem;

use foldhash::HashMap;
use groups::Groups;
pub use groups::{FIRST_RESERVED, Topic};
use matching::{Arrival, Posted, Unmatched};
pub use stalled::before_timeout;

use super::{
    core::Core,
    ops::{Op, OpId, Phase},
    peer::PerPeer,
    receive::{Body, Ended, Inbound, OUT_OF_MEMORY, Owner},
};
use crate::{
    error::{Error, ErrorKind},
    memory::{Held, Payload, ReceiveBuffer, Source, Span, View},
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
    groups: Groups<L>,
}

impl<L: ?Sized> Tagged<L> {
    pub fn new() -> Self {
        let (posted, unmatched, claims) = Default::default();
        Self { posted, unmatched, clock: 0, last_receive: 0, claims, groups: Groups::new() }
    }

    pub fn clear(&mut self) {
        (self.posted, self.unmatched, self.claims) = Default::default();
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
        // Nothing here unwinds, and `ManuallyDrop` lets the sink stay in registers.
        let (sink, order) = (mem::ManuallyDrop::new(sink), self.tick());
        let (id, op) = core.ops.open(Phase::Posted, Status::of(pattern.source, 0));
        (op.pattern, op.order, self.last_receive) = (*pattern, order, order);
        set_sink(op, mem::ManuallyDrop::into_inner(sink));
        if posts {
            self.posted.push(*pattern, id.index(), order);
        }
        id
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
        if let Body::Transfer(transfer) = arrival.body
            && let Some(transfer) = inbound[status.source.slot()].get_mut(transfer)
        {
            transfer.owner = Owner::Claim(id.index());
        }
        self.claims.insert(id.index(), arrival);
        Some((id, status))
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

    /// Completes the oldest receive that the message matches, if that is quick to find and the message fits.
    #[inline(always)]
    pub fn fill_oldest(&mut self, core: &mut Core, status: Status, payload: View<'_>) -> bool {
        let Some(index) = self.posted.oldest_if_it_matches(&status) else {
            return self.posted.is_indexed() && self.fill_indexed(core, &{ status }, payload);
        };
        if !has_room(&core.ops[index], &status) {
            return false;
        }
        self.posted.take_oldest();
        self.fill(core, index, status, payload);
        true
    }

    #[inline(never)]
    fn fill_indexed(&mut self, core: &mut Core, status: &Status, payload: View<'_>) -> bool {
        let receive = self.posted.take_indexed_if(status, |index| has_room(&core.ops[index], status));
        receive.map(|index| self.fill(core, index, *status, payload)).is_some()
    }

    #[inline(always)]
    fn fill(&mut self, core: &mut Core, index: usize, status: Status, payload: View<'_>) {
        core.ops[index].sink.write(0, payload);
        self.finish(core, index, status);
    }

    /// Completes the only posted receive, whose buffer the caller has filled.
    #[inline(always)]
    pub fn finish_sole(&mut self, core: &mut Core, index: usize, status: Status) {
        self.posted.take_oldest();
        self.finish(core, index, status);
    }

    #[inline(always)]
    fn finish(&mut self, core: &mut Core, index: usize, status: Status) {
        let op = &mut core.ops[index];
        (op.status, op.arrival) = (status, self.tick());
        core.complete(index);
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
        match (self.posted.take(&status), payload) {
            (None, _) if may_wait => return Ok(false),
            (Some(index), FramePayload::Whole(bytes)) if has_room(&core.ops[index], &status) => {
                self.fill(core, index, status, bytes);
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
            receive
                .inspect(|&index| self.posted.restore(core.ops[index].pattern, index, core.ops[index].order));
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
        match arrival.body {
            Body::Held(bytes) if op.allocates => op.extra().payload = bytes,
            Body::Held(bytes) => op.sink.write(0, (&*bytes).into()),
            Body::Transfer(_) => return self.start_transfer(core, inbound, index, arrival),
            Body::Gone => return fail(core, index, core.loss_of_message(status.source)),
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
            (Owner::Unmatched(order), None) => self.discard(core, order),
            (Owner::Unmatched(order), Some(bytes)) => {
                if let Some(position) = self.unmatched.position_of(order) {
                    self.unmatched.at(position).body = Body::Held(bytes);
                }
            }
            (Owner::Claim(index), payload) => {
                if let Some(arrival) = self.claims.get_mut(&index) {
                    core.budget.refund(arrival.status.len, arrival.is_charged && payload.is_none());
                    arrival.body = payload.map_or(Body::Gone, Body::Held);
                }
            }
            (Owner::Receive(index), Some(bytes)) => {
                if core.ops[index].allocates {
                    core.ops[index].extra().payload = bytes;
                }
                core.reactor.stop_reading();
                complete(core, index);
            }
            (Owner::Receive(index), None) => self.repost(core, inbound, index),
            _ => {}
        }
    }

    fn discard(&mut self, core: &mut Core, order: u64) {
        if let Some(arrival) = self.unmatched.position_of(order).map(|position| self.unmatched.take(position))
        {
            core.budget.refund(arrival.status.len, arrival.is_charged);
        }
    }

    /// Lets a receive whose sender gave up midway wait for another message. It fails if that sender is lost.
    fn repost(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize) {
        let op = &mut core.ops[index];
        let (pattern, order, source) = (op.pattern, op.order, op.status.source);
        if order == 0 || core.peers[source.slot()].link.has_ended() {
            return fail(core, index, core.loss_of_message(source));
        }
        (op.phase, op.arrival, op.status.source) = (Phase::Posted, 0, pattern.source);
        match self.unmatched.find(&pattern) {
            Some(position) => self.deliver_waiting(core, inbound, index, position),
            None => self.posted.restore(pattern, index, order),
        }
    }

    /// Lets go of a receive's buffer. A message that it had matched can be matched again.
    pub fn withdraw(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize) {
        let op = &mut core.ops[index];
        let (status, order) = (op.status, mem::take(&mut op.arrival));
        let body = match op.phase {
            Phase::Posted => return self.posted.remove(&op.pattern, index),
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
            _ => Payload::copy_of(Source::whole(&op.sink).prefix(status.len))
                .map(|it| Body::Held(Held::Heap(it))),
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
        if let Some(index) = self.posted.take(&arrival.status) {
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

#[inline(always)]
fn has_room(op: &Op, status: &Status) -> bool {
    status.len <= op.sink.len() && !op.allocates
}

#[inline(always)]
fn set_sink(op: &mut Op, sink: Destination) {
    op.allocates = matches!(sink, Destination::Allocate);
    drop(mem::replace(&mut op.sink, if let Destination::Span(span) = sink { span } else { Span::EMPTY }));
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
