//! How an access begins at its initiator.
#![allow(unsafe_code)]

use std::{
    sync::{Arc, atomic},
    time::Duration,
};

use super::direct::{CopyProgress, LongCopy, RmaOp, SLICE};
use crate::{
    error::{Error, Result},
    link::rdma::RdmaDirection,
    memory::{Source, Span},
    message::{Endpoint, Envelope, Flow, Level, Status},
    protocol::{
        Engine, OpId,
        ops::Phase,
        outgoing::{Outgoing, SourceGuard},
        tasks::TaskBody,
    },
    region::{LocalCounter, MAX_FETCH, Remote},
    wire::{
        access::{Action, TargetLayout},
        frame::{Header, Kind},
    },
};

/// The action to take when an access succeeds.
pub enum OnComplete {
    Notice(Envelope),
    /// The notice is on its way, so the put can no longer be cancelled.
    Noticed,
    Count(LocalCounter),
    Flush {
        issued: u64,
        reports: bool,
    },
}

fn check(remote: &Remote, action: Action, is_put: bool, len: usize) -> Result<()> {
    if let Action::Combine(operation, number) = action {
        operation.check(number)?;
    }
    let why = match action.number() {
        Some(number) if !len.is_multiple_of(number.size()) => {
            format!("{len} bytes are no whole number of {number:?}")
        }
        Some(_) if !is_put && len > MAX_FETCH => {
            format!("a fetching atomic takes at most {MAX_FETCH} bytes, not {len}")
        }
        _ if !is_put && (remote.counter.is_some() || remote.notice.is_some()) => {
            "only a put or an accumulate can have a notice, or a counter at its target".into()
        }
        _ if is_put && remote.local_counter.is_some() => "only a get can have a local counter".into(),
        _ => {
            return remote
                .local_counter
                .as_ref()
                .map_or(Ok(()), |local_counter| local_counter.backing.check_process());
        }
    };
    Err(Error::invalid(why))
}

/// A direct put may still lie in this processor's store buffer, where a later direct get would pass it.
fn order_direct_accesses() {
    atomic::fence(atomic::Ordering::SeqCst);
}

/// The header of a put. The transfer id in its first word is filled in when it is sent.
#[inline]
fn put_header(remote: &Remote, action: Action) -> Header {
    let (counter, at) = remote.counter.unwrap_or_default();
    let words = [remote.key.to_bits(), remote.offset as u64, counter.to_bits(), at as u64];
    let count = if remote.counter.is_some() { 4 } else { 2 };
    Header::new(Kind::Put, action.aux(remote.spread.is_some()), Some(0), &words[..count])
}

/// The message that carries an access's target layout (its shape), just before the access.
pub fn shape_message(spread: Arc<TargetLayout>) -> Outgoing {
    // SAFETY: the message holds the target layout, which never changes.
    let encoded = unsafe { Span::new(spread.encoded.as_ptr(), spread.encoded.len()) };
    let mut shape = Outgoing::new(Header::new(Kind::Shape, 0, None, &[]), encoded, Level::Local, None);
    shape.hold = Some(SourceGuard::Shape(spread));
    shape
}

impl Engine {
    /// Writes a put that nothing waits for into its link, if nothing stands in the way.
    #[inline]
    fn put_now(&mut self, remote: &Remote, action: Action, source: &Span) -> bool {
        let header = put_header(remote, action);
        let is_sent = remote.spread.is_none()
            && remote.notice.is_none()
            && self.send_now(remote.peer, Kind::Put, header.aux, header.words(), Source::whole(source));
        if is_sent {
            let peer = &mut self.peers[remote.peer.slot()];
            peer.rma_initiator.issued += 1;
            peer.rma_initiator.expect_no_answer();
            if peer.link.is_unbuffered() {
                self.schedule_wakeup(remote.peer.slot());
            }
        }
        is_sent
    }

    /// Checks an access, and gives its peer's slot and its local bytes.
    #[inline]
    fn admit(
        &mut self,
        remote: &Remote,
        action: Action,
        is_put: bool,
        buffer: Span,
    ) -> Result<(usize, Span)> {
        let local = remote.select(buffer)?;
        check(remote, action, is_put, local.len())?;
        Ok((self.open_slot(remote.peer)?, local))
    }

    /// Starts a put or an accumulate that reads `buffer` until the operation is done. With `may_linger`, a long
    /// copy is left to later turns.
    pub fn start_put(&mut self, remote: &Remote, action: Action, buffer: Span, may_linger: bool) -> OpId {
        self.guarded(|engine| engine.begin_put(remote, action, buffer, may_linger))
    }

    fn begin_put(&mut self, remote: &Remote, action: Action, buffer: Span, may_linger: bool) -> OpId {
        let (slot, local) = match self.admit(remote, action, true, buffer) {
            Ok(admitted) => admitted,
            Err(error) => return self.failed_op(error),
        };
        let (id, op) = self.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
        if let Some(notice) = remote.notice {
            op.extra().on_complete = Some(OnComplete::Notice(notice));
        }
        let rma_op = RmaOp { action, is_put: true, local: &local, operands: &Span::EMPTY };
        if self.start_directly(slot, id, remote, rma_op, may_linger) {
        } else if remote.level == Level::Local && self.put_now(remote, action, &local) {
            self.complete(id.index());
        } else {
            let level = if remote.notice.is_some() { Level::Delivered } else { remote.level };
            let hold = self.prepare(slot, remote, action, RdmaDirection::Write, local.len());
            self.enqueue_holding(id, put_header(remote, action), local, level, hold);
        }
        self.set_timeout(id, remote.timeout);
        id
    }

    /// Does, sends or copies a put, and never waits.
    pub fn put_or_copy(&mut self, remote: &Remote, action: Action, buffer: Span) -> Result<Flow> {
        let (slot, local) = self.admit(remote, action, true, buffer)?;
        self.check_copy(local.len())?;
        let has_room = self.peers[slot].outbound.has_room(local.len(), self.local.config.send_queue.0);
        if remote.notice.is_some() && !has_room {
            return Ok(Flow::Full);
        }
        let rma_op = RmaOp { action, is_put: true, local: &local, operands: &Span::EMPTY };
        if self.may_go_directly(slot)
            && self.go_directly(remote, rma_op, &mut CopyProgress::default(), usize::MAX)
        {
            let notify = |notice: Envelope| self.send_or_copy(remote.peer, notice.header(), Source::of(&[]));
            return remote.notice.map_or(Ok(Flow::Accepted), notify);
        }
        if self.put_now(remote, action, &local) {
            return Ok(Flow::Accepted);
        }
        if !has_room {
            return Ok(Flow::Full);
        }
        let mut message = Outgoing::copied(put_header(remote, action), Source::whole(&local))?;
        if let Some(notice) = remote.notice {
            let (id, op) = self.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
            op.extra().on_complete = Some(OnComplete::Notice(notice));
            op.disown();
            (message.op, message.level) = (Some(id.index()), Level::Delivered);
        }
        self.prepare_frames(slot, remote);
        let outbound = &mut self.peers[slot].outbound;
        outbound.count_copy(local.len());
        let (op, id) = (message.op, outbound.enqueue(message));
        op.inspect(|&op| self.ops[op].transfer = id);
        self.pump_new(slot);
        Ok(Flow::Accepted)
    }

    /// Starts a get or a fetching atomic that reads `operands` and writes `buffer` until the operation is done.
    pub fn start_get(
        &mut self,
        remote: &Remote,
        action: Action,
        operands: Span,
        buffer: Span,
        may_linger: bool,
    ) -> OpId {
        self.guarded(|engine| engine.begin_get(remote, action, operands, buffer, may_linger))
    }

    fn begin_get(
        &mut self,
        remote: &Remote,
        action: Action,
        operands: Span,
        buffer: Span,
        may_linger: bool,
    ) -> OpId {
        let (slot, local) = match self.admit(remote, action, false, buffer) {
            Ok((_, local)) if operands.len() != action.operand_len(local.len()) => {
                return self.failed_op(Error::invalid("the operands and the results differ in number"));
            }
            Ok(admitted) => admitted,
            Err(error) => return self.failed_op(error),
        };
        let (id, _) = self.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
        let rma_op = RmaOp { action, is_put: false, local: &local, operands: &operands };
        if !self.start_directly(slot, id, remote, rma_op, may_linger) {
            if let Some(local_counter) = &remote.local_counter {
                self.ops[id.index()].extra().on_complete = Some(OnComplete::Count(local_counter.clone()));
            }
            let hold = self.prepare(slot, remote, action, RdmaDirection::Read, local.len());
            let words = [remote.key.to_bits(), remote.offset as u64, local.len() as u64];
            self.ask(id, action.aux(remote.spread.is_some()), &words, (operands, local), hold);
        }
        self.set_timeout(id, remote.timeout);
        id
    }

    fn ask(
        &mut self,
        id: OpId,
        aux: u32,
        words: &[u64],
        (operands, sink): (Span, Span),
        hold: Option<SourceGuard>,
    ) {
        let op = &mut self.ops[id.index()];
        (op.phase, op.sink) = (Phase::Fetching, sink);
        self.enqueue_holding(
            id,
            Header::new(Kind::Get, aux, Some(id.0), words),
            operands,
            Level::Local,
            hold,
        );
    }

    fn start_directly(
        &mut self,
        slot: usize,
        id: OpId,
        remote: &Remote,
        rma_op: RmaOp<'_>,
        may_linger: bool,
    ) -> bool {
        let lingers = may_linger && rma_op.action == Action::Copy && rma_op.local.len() > SLICE;
        let mut progress = CopyProgress::default();
        if !self.may_go_directly(slot)
            || !self.go_directly(remote, rma_op, &mut progress, if lingers { SLICE } else { usize::MAX })
        {
            return false;
        }
        if lingers {
            let peer = &mut self.peers[slot];
            (peer.rma_initiator.issued, peer.outbound.open) =
                (peer.rma_initiator.issued + 1, peer.outbound.open + 1);
            self.ops[id.index()].phase = Phase::Copying;
            let copy = LongCopy {
                remote: remote.clone(),
                local: rma_op.local.clone(),
                is_put: rma_op.is_put,
                progress,
            };
            self.add_task(id, TaskBody::Copy(copy));
        } else {
            self.complete_send(Some(id.index()));
        }
        true
    }

    /// Counts an access that is about to be queued. Returns its RDMA state if it may use RDMA.
    fn prepare(
        &mut self,
        slot: usize,
        remote: &Remote,
        action: Action,
        direction: RdmaDirection,
        len: usize,
    ) -> Option<SourceGuard> {
        let direct = self.plan_rdma(slot, remote, action, direction, len);
        match direct {
            Some(_) => self.peers[slot].rma_initiator.issued += 1,
            None => self.prepare_frames(slot, remote),
        }
        direct.map(SourceGuard::Direct)
    }

    /// Counts an access that goes as frames, and queues its shape (the encoded target layout).
    fn prepare_frames(&mut self, slot: usize, remote: &Remote) {
        let peer = &mut self.peers[slot];
        peer.rma_initiator.issued += 1;
        if let Some(spread) = &remote.spread {
            peer.outbound.enqueue(shape_message(spread.clone()));
        }
    }

    /// Sends the notice of a completed put, under the same operation. False if it has none.
    pub(in crate::protocol) fn start_notice(&mut self, index: usize) -> bool {
        let op = &mut self.ops[index];
        let Some(&OnComplete::Notice(notice)) = op.on_complete() else { return false };
        let slot = op.status.source.slot();
        op.extra().on_complete = Some(OnComplete::Noticed);
        op.transfer = self.peers[slot].outbound.enqueue(Outgoing::new(
            notice.header(),
            Span::EMPTY,
            notice.level,
            Some(index),
        ));
        self.pump_new(slot);
        true
    }

    /// Starts an operation that is done once every earlier access to a peer has taken effect.
    pub fn start_flush(&mut self, to: Endpoint, timeout: Option<Duration>) -> OpId {
        order_direct_accesses();
        let id = self.start_round_trip(to, true);
        self.set_timeout(id, timeout);
        id
    }

    /// Makes whatever is started to a peer from now on take effect after its earlier accesses. A fence is a flush that
    /// nobody waits for.
    pub fn fence(&mut self, to: Endpoint) -> Result<()> {
        order_direct_accesses();
        let slot = self.open_slot(to)?;
        let rma_initiator = &mut self.peers[slot].rma_initiator;
        if rma_initiator.issued > rma_initiator.flushed.max(rma_initiator.fenced) {
            rma_initiator.fenced = rma_initiator.issued;
            let id = self.start_round_trip(to, false);
            self.adopt(id, None);
        }
        Ok(())
    }

    fn start_round_trip(&mut self, to: Endpoint, reports: bool) -> OpId {
        let slot = match self.open_slot(to) {
            Ok(slot) => slot,
            Err(error) => {
                let failure =
                    self.slot_of(to).ok().and_then(|slot| self.peers[slot].rma_initiator.failure.take());
                return self.failed_op(failure.unwrap_or(error));
            }
        };
        let ((id, op), rma_initiator) =
            (self.ops.open(Phase::Fetching, Status::of(to, 0)), &self.peers[slot].rma_initiator);
        op.extra().on_complete = Some(OnComplete::Flush { issued: rma_initiator.issued, reports });
        if rma_initiator.issued == rma_initiator.flushed {
            self.finish_fetch(id.index());
        } else {
            self.ask(id, Action::Flush.aux(false), &[0; 3], (Span::EMPTY, Span::EMPTY), None);
        }
        id
    }

    /// The peers that a flush would have to wait for, or report on.
    pub fn unflushed_peers(&self) -> Vec<Endpoint> {
        let peers = self.peers.iter().map(|(_, peer)| peer);
        peers
            .filter(|peer| {
                peer.rma_initiator.issued != peer.rma_initiator.flushed
                    || peer.rma_initiator.failure.is_some()
            })
            .map(|peer| peer.endpoint)
            .collect()
    }
}
