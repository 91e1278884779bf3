//! Tagged receives and probes: posting, matching, and giving a message back.

use std::{mem, time::Duration};

use super::{
    Engine, OpId,
    credit::{OVERDRAWN, cost},
    incoming::Owner,
    matching::{Arrival, Body},
    ops::{Op, Phase},
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::{Held, Payload, ReceiveBuffer, Source, Span, View},
    message::{Endpoint, Pattern, Status},
    os,
    wire::{
        Malformed,
        frame::{Mode, Reason},
    },
};

/// Where a receive puts its message.
pub enum Sink {
    Span(Span),
    Allocate,
}

pub const OUT_OF_MEMORY: Malformed = Malformed("its message could not be kept, as memory has run out here");

impl Engine {
    /// Starts a receive that may write to `sink` until the operation is done.
    #[inline(always)]
    pub fn start_receive(&mut self, pattern: &Pattern, sink: Sink, timeout: Option<Duration>) -> OpId {
        // Nothing here unwinds, and `ManuallyDrop` lets the sink stay in registers. For the same reason, calls that are
        // not inlined get copies of their arguments.
        let sink = mem::ManuallyDrop::new(sink);
        let waiting = if self.unmatched.is_empty() { None } else { self.unmatched.find(&{ *pattern }) };
        // Connecting may fail at once, which ends the peer's operations. This one must not exist by then.
        if waiting.is_none()
            && let Err(error) = self.check_source(pattern.source)
        {
            drop(mem::ManuallyDrop::into_inner(sink));
            return self.failed_op(error);
        }
        let order = self.tick();
        let (id, op) = self.ops.open(Phase::Posted, Status::of(pattern.source, 0));
        (op.pattern, op.order, self.last_receive) = (*pattern, order, order);
        op.set_sink(mem::ManuallyDrop::into_inner(sink));
        match waiting {
            Some(position) => self.deliver_waiting(id.index(), position),
            None => self.posted.push(*pattern, id.index(), order),
        }
        self.set_timeout(id, timeout);
        id
    }

    #[inline(never)]
    fn deliver_waiting(&mut self, index: usize, position: usize) {
        self.guarded(|engine| {
            let position = engine.pass_over_stalled(&{ engine.ops[index].pattern }, position);
            let arrival = engine.unmatched.take(position);
            engine.deliver(index, arrival);
        });
    }

    /// Waiting for one peer connects to it, or its death could never be noticed.
    #[inline(always)]
    pub(super) fn check_source(&mut self, source: Endpoint) -> Result<()> {
        let is_clear = self
            .peers
            .get(source.slot())
            .is_some_and(|peer| peer.endpoint == source && peer.clear_below != 0);
        if is_clear || source == Endpoint::ANY { Ok(()) } else { self.open_slot(source).map(drop) }
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Result<Option<Status>> {
        match self.unmatched.find(pattern) {
            Some(oldest) => {
                let position = self.pass_over_stalled(pattern, oldest);
                Ok(Some(self.unmatched.at(position).status))
            }
            None => self.check_source(pattern.source).map(|()| None),
        }
    }

    /// Takes a message out of matching, for [`receive_claimed`](Self::receive_claimed).
    pub fn claim(&mut self, pattern: &Pattern) -> Result<Option<(OpId, Status)>> {
        let Some(position) = self.unmatched.find(pattern) else {
            return self.check_source(pattern.source).map(|()| None);
        };
        let position = self.pass_over_stalled(pattern, position);
        let arrival = self.unmatched.take(position);
        let status = arrival.status;
        self.last_receive = 0;
        let (id, op) = self.ops.open(Phase::Claimed, status);
        if let Body::Transfer(transfer) = arrival.body
            && let Some(incoming) = self.peers[status.source.slot()].incoming.get_mut(&transfer)
        {
            incoming.owner = Owner::Claim(id.index());
        }
        op.extra().claim = Some(arrival);
        Ok(Some((id, status)))
    }

    /// False if the operation is no claim.
    pub fn receive_claimed(&mut self, id: OpId, sink: Sink) -> bool {
        let Some(op) = self.ops.get(id).filter(|op| op.phase == Phase::Claimed) else { return false };
        // It has no pattern to go back to, should its sender give up.
        op.order = 0;
        op.set_sink(sink);
        let claim = op.extra().claim.take();
        claim.map(|arrival| self.guarded(|engine| engine.deliver(id.index(), arrival))).is_some()
    }

    /// Completes the oldest receive that the message matches, if that is quick to find and the message fits.
    #[inline(always)]
    pub(super) fn fill_oldest_receive(&mut self, status: Status, payload: View<'_>) -> bool {
        let Some(index) = self.posted.oldest_if_it_matches(&status) else {
            return self.posted.is_indexed() && self.fill_indexed_receive(&{ status }, payload);
        };
        if !self.ops[index].has_room_for(&status) {
            return false;
        }
        self.posted.take_oldest();
        self.fill_receive(index, status, payload);
        true
    }

    #[inline(never)]
    fn fill_indexed_receive(&mut self, status: &Status, payload: View<'_>) -> bool {
        let receive = self.posted.take_indexed_if(status, |index| self.ops[index].has_room_for(status));
        receive.map(|index| self.fill_receive(index, *status, payload)).is_some()
    }

    #[inline(always)]
    fn fill_receive(&mut self, index: usize, status: Status, payload: View<'_>) {
        self.ops[index].sink.write(0, payload);
        self.finish_receive(index, status);
    }

    #[inline(always)]
    pub(super) fn finish_receive(&mut self, index: usize, status: Status) {
        let (order, op) = (self.tick(), &mut self.ops[index]);
        (op.status, op.arrival) = (status, order);
        self.complete(index);
    }

    /// False if the message is to stay in its link for now.
    #[inline(always)]
    pub(super) fn on_whole_tagged(
        &mut self,
        slot: usize,
        status: Status,
        payload: View<'_>,
        may_wait: bool,
    ) -> Result<bool, Malformed> {
        let receive = self.posted.take(&status);
        if receive.is_none() && may_wait {
            return Ok(false);
        }
        match receive {
            Some(index) if self.ops[index].has_room_for(&status) => {
                self.fill_receive(index, status, payload);
                self.refund(status.len, true);
            }
            _ => self.hold(receive, status, payload)?,
        }
        self.charge(slot, status.len).map(|()| true)
    }

    #[inline(never)]
    fn hold(&mut self, receive: Option<usize>, status: Status, payload: View<'_>) -> Result<(), Malformed> {
        let Some(bytes) = Held::copy_of(payload) else {
            receive
                .inspect(|&index| self.posted.restore(self.ops[index].pattern, index, self.ops[index].order));
            return Err(OUT_OF_MEMORY);
        };
        let arrival = Arrival { order: self.tick(), status, body: Body::Held(bytes), is_charged: true };
        match receive {
            Some(index) => self.deliver(index, arrival),
            None => self.keep_unmatched(arrival),
        }
        Ok(())
    }

    /// Charges an eager message to its sender's credit.
    #[inline(always)]
    pub(super) fn charge(&mut self, slot: usize, len: usize) -> Result<(), Malformed> {
        let peer = &mut self.peers[slot];
        peer.counters.count_received(len);
        if !peer.grant.spend(len) {
            // It will be refunded like any other.
            self.pool = self.pool.saturating_sub(cost(len));
            return Err(OVERDRAWN);
        }
        if peer.grant.is_low() {
            self.renew_grant(slot);
        }
        Ok(())
    }

    pub(super) fn on_tagged_transfer(
        &mut self,
        slot: usize,
        status: Status,
        mode: Mode,
        id: u64,
        may_wait: bool,
    ) -> Result<bool, Malformed> {
        let receive = self.posted.take(&status);
        if receive.is_none() && may_wait {
            return Ok(false);
        }
        let order = self.tick();
        match self.expect(slot, id, status.len, mode, Owner::Unmatched(order), true) {
            Ok(true) => {
                let arrival =
                    Arrival { order, status, body: Body::Transfer(id), is_charged: mode == Mode::Pushed };
                match receive {
                    Some(index) => self.deliver(index, arrival),
                    None => self.keep_unmatched(arrival),
                }
                Ok(true)
            }
            not_taken => {
                receive.inspect(|&index| {
                    self.posted.restore(self.ops[index].pattern, index, self.ops[index].order)
                });
                not_taken.map(|_| true)
            }
        }
    }

    fn deliver(&mut self, index: usize, arrival: Arrival) {
        let (op, status) = (&mut self.ops[index], arrival.status);
        (op.status, op.arrival) = (status, arrival.order);
        match arrival.body {
            Body::Held(bytes) if op.allocates => op.extra().payload = bytes,
            Body::Held(bytes) => op.sink.write(0, (&*bytes).into()),
            Body::Transfer(id) => return self.start_transfer(index, id, arrival),
            Body::Gone => {
                op.arrival = 0;
                return self.fail(index, self.loss_of_claim(status.source));
            }
        }
        self.refund(status.len, arrival.is_charged);
        self.complete_receive(index);
    }

    fn start_transfer(&mut self, index: usize, id: u64, arrival: Arrival) {
        self.stop_rdma_read(arrival.status.source.slot(), id);
        let (op, Status { source, len, .. }) = (&mut self.ops[index], arrival.status);
        let limit = self.local.config.max_allocation.0;
        let Some(incoming) = self.peers[source.slot()].incoming.get_mut(&id) else { return };
        if !op.allocates {
            incoming.buffer.move_to(ReceiveBuffer::in_span(op.sink.clone()));
        } else if !incoming.buffer.is_allocated() {
            let Some(buffer) = Some(len).filter(|&len| len <= limit).and_then(ReceiveBuffer::allocate) else {
                op.arrival = 0;
                let text = format!(
                    "cannot allocate {len} bytes for a message (LANEWIRE_MAX_ALLOCATION is {limit}); it still waits, for a receive with a buffer"
                );
                self.fail(
                    index,
                    Error::new(ErrorKind::Limit, text).with_peer(source).with_status(arrival.status),
                );
                return self.readmit(arrival);
            };
            incoming.buffer.move_to(buffer);
        }
        (op.phase, op.transfer, incoming.owner) = (Phase::Receiving, id, Owner::Receive(index));
        self.refund(len, arrival.is_charged);
        self.accept(source.slot(), id);
        self.watch_transfer(index);
    }

    pub(super) fn complete_receive(&mut self, index: usize) {
        let op = &self.ops[index];
        let (status, room) = (op.status, op.sink.len());
        if op.allocates || status.len <= room {
            return self.complete(index);
        }
        let from = self
            .slot_of(status.source)
            .map_or(String::new(), |slot| format!(" from {}", self.peers[slot].label()));
        let text = format!(
            "a message of {} bytes with tag {}{from} did not fit a buffer of {room} bytes",
            status.len, status.tag
        );
        self.fail(index, Error::new(ErrorKind::Truncated, text).with_peer(status.source).with_status(status));
    }

    pub(super) fn loss_of_claim(&self, source: Endpoint) -> Error {
        match self.slot_of(source).map(|slot| &self.peers[slot]) {
            Ok(peer) => match &peer.link.session.state {
                crate::link::State::Ended(error) => error.clone(),
                _ => peer.error(ErrorKind::Rejected, "gave the message up before it was received"),
            },
            Err(error) => error,
        }
    }

    /// Lets a receive whose sender gave up midway wait for another message.
    pub(super) fn repost(&mut self, index: usize) {
        let op = &mut self.ops[index];
        let (pattern, order, source) = (op.pattern, op.order, op.status.source);
        (op.phase, op.arrival, op.status.source) = (Phase::Posted, 0, pattern.source);
        if order == 0 {
            self.fail(index, self.loss_of_claim(source));
        } else if let Some(position) = self.unmatched.find(&pattern) {
            self.deliver_waiting(index, position);
        } else {
            self.posted.restore(pattern, index, order);
        }
    }

    pub(super) fn withdraw_receive(&mut self, index: usize) {
        if let Op { phase: Phase::Receiving, status, transfer, .. } = self.ops[index] {
            self.stop_rdma_read(status.source.slot(), transfer);
            self.peers[status.source.slot()].stalled_on = transfer;
        }
        let op = &mut self.ops[index];
        let (status, order) = (op.status, mem::take(&mut op.arrival));
        let body = match op.phase {
            Phase::Posted => return self.posted.remove(&op.pattern, index),
            Phase::Claimed => {
                let claim = op.extra().claim.take().filter(|arrival| !matches!(arrival.body, Body::Gone));
                return claim.into_iter().for_each(|arrival| self.readmit(arrival));
            }
            Phase::Receiving => {
                let Some(incoming) = self.peers[status.source.slot()].incoming.get_mut(&op.transfer) else {
                    return;
                };
                // A receive that truncates has used its message up.
                let fits = op.allocates || status.len <= op.sink.len();
                incoming.leave_buffer(fits).then_some(Body::Transfer(op.transfer))
            }
            _ if order == 0 || op.has_failed() => return,
            _ if op.allocates => Some(Body::Held(mem::take(&mut op.extra().payload))),
            _ => Payload::copy_of(Source::whole(&op.sink).prefix(status.len))
                .map(|copy| Body::Held(Held::Heap(copy))),
        };
        match body {
            Some(body) => {
                // The message is charged to the budget if there is room, but it is kept either way.
                let is_charged =
                    self.pool.checked_sub(cost(status.len)).map(|left| self.pool = left).is_some();
                self.readmit(Arrival { order, status, body, is_charged });
            }
            None => os::log!(warn, ?status, "a withdrawn receive could not give its message back"),
        }
    }

    /// Lets a message that had matched be matched again, in its old place.
    fn readmit(&mut self, arrival: Arrival) {
        self.reactor.activity += 1;
        if let Some(index) = self.posted.take(&arrival.status) {
            return self.deliver(index, arrival);
        }
        let Some(arrival) = self.screen(arrival) else { return };
        let (slot, mut cancel_requested) = (arrival.status.source.slot(), None);
        if let Body::Transfer(id) = arrival.body
            && let Some(incoming) = self.peers[slot].incoming.get_mut(&id)
        {
            (incoming.owner, cancel_requested) =
                (Owner::Unmatched(arrival.order), incoming.is_cancel_requested.then_some(id));
        }
        self.unmatched.restore(arrival);
        cancel_requested.inspect(|&id| self.decline(slot, id, Reason::Cancelled));
    }
}

impl Op {
    #[inline(always)]
    fn has_room_for(&self, status: &Status) -> bool {
        status.len <= self.sink.len() && !self.allocates
    }

    #[inline(always)]
    fn set_sink(&mut self, sink: Sink) {
        self.allocates = matches!(sink, Sink::Allocate);
        drop(mem::replace(&mut self.sink, if let Sink::Span(span) = sink { span } else { Span::EMPTY }));
    }
}
