//! How an access begins and ends at its initiator.

use std::{mem, sync::atomic};

use super::direct::{self, LongCopies, RmaOp};
use crate::{
    error::{Error, Result},
    link::rdma::WHOLE_LIMIT,
    memory::{ReceiveBuffer, Source, Span},
    message::{Envelope, Flow, Level, Status},
    protocol::{
        core::Core,
        ops::{OnComplete, OpId, Phase},
        receive::{Ended, Inbound, Owner},
        send::{self, Outbound, Outgoing, RdmaAccess, SourceGuard, Whole},
    },
    region::{MAX_FETCH, Remote},
    wire::{
        Malformed,
        access::Action,
        frame::{FramePayload, Header, Kind, Mode, Reason},
    },
};

const ON_DEVICE: &str = "the operands and the results of an atomic must lie in host memory";

/// Checks an access, and gives its local bytes.
#[cfg_attr(not(debug_assertions), inline(always))]
fn select(remote: &Remote, action: Action, is_put: bool, buffer: Span) -> Result<Span> {
    let local = remote.select(buffer)?;
    let len = local.len();
    if let Action::Combine(operation, number) = action {
        operation.check(number)?;
    }
    let why = match action.number() {
        Some(_) if local.is_on_device() => ON_DEVICE.into(),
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
            return remote.local_counter.iter().try_for_each(|it| it.backing.check_process()).map(|()| local);
        }
    };
    Err(Error::invalid(why))
}

/// A direct put may still lie in this processor's store buffer, where a later direct get would pass it.
pub fn order_direct_accesses() {
    atomic::fence(atomic::Ordering::SeqCst);
}

/// The header of a put. The transfer id in its first word is filled in when it is sent.
#[inline]
fn put_header(remote: &Remote, action: Action) -> Header {
    let (counter, at) = remote.counter.unwrap_or_default();
    let words = [remote.key.to_bits(), remote.offset as u64, counter.to_bits(), at as u64];
    let count = if remote.counter.is_some() { 4 } else { 2 };
    Header::new(Kind::Put, action.aux(remote.shape.is_some()), Some(0), &words[..count])
}

/// The accesses to one peer, and what they work on.
pub struct Initiator<'a> {
    pub core: &'a mut Core,
    pub outbound: &'a mut Outbound,
    pub inbound: &'a mut Inbound,
    pub slot: usize,
    /// Where the rest of a long copy is left, if it need not end within its call.
    pub copies: Option<&'a mut LongCopies>,
}

impl Initiator<'_> {
    #[inline]
    pub fn lingering_if(self, may_linger: bool) -> Self {
        Self { copies: self.copies.filter(|_| may_linger), ..self }
    }

    /// Writes a put that nothing waits for into its link, if nothing stands in the way.
    #[inline]
    fn put_now(&mut self, remote: &Remote, action: Action, source: &Span) -> bool {
        let (core, header) = (&mut *self.core, put_header(remote, action));
        let put =
            Whole { kind: Kind::Put, aux: header.aux, words: header.words(), payload: Source::whole(source) };
        let is_sent = remote.shape.is_none()
            && remote.notice.is_none()
            && send::send_unbuffered(core, remote.peer, put).unwrap_or_else(|| {
                RdmaAccess::plan(core, remote, action, source).is_none()
                    && send::send_buffered(core, self.slot, put)
            });
        if is_sent {
            let peer = &mut core.peers[self.slot];
            peer.accesses.issue();
            peer.accesses.expect_no_answer();
            if peer.link.is_unbuffered() {
                core.wakeups.add(peer, &mut core.reactor);
            }
        }
        is_sent
    }

    /// Starts a put or an accumulate that reads `buffer` until the operation is done.
    pub fn put(&mut self, remote: &Remote, action: Action, buffer: Span) -> Result<OpId> {
        let local = select(remote, action, true, buffer)?;
        let (id, op) = self.core.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
        if let Some(notice) = remote.notice {
            op.extra().on_complete = Some(OnComplete::Notice(notice));
        }
        let rma_op = RmaOp { remote, action, is_put: true, local: &local, operands: &Span::EMPTY };
        if direct::start(self.core, self.outbound, id, rma_op, self.copies.take()) {
        } else if remote.level == Level::Local && self.put_now(remote, action, &local) {
            self.core.complete(id.index());
        } else {
            let level = if remote.notice.is_some() { Level::Delivered } else { remote.level };
            let guard = self.issue(rma_op, true);
            let message = Outgoing::new(put_header(remote, action), local, level, Some(id.index()));
            self.outbound.start(self.core, message.guarded_by(guard));
        }
        Ok(id)
    }

    /// Does, sends or copies a put, and never waits.
    pub fn put_or_copy(&mut self, remote: &Remote, action: Action, buffer: Span) -> Result<Flow> {
        let local = select(remote, action, true, buffer)?;
        Outbound::check_copy(self.core, local.len())?;
        let has_room = self.outbound.has_room(self.core, local.len());
        if remote.notice.is_some() && !has_room {
            return Ok(Flow::Full);
        }
        let rma_op = RmaOp { remote, action, is_put: true, local: &local, operands: &Span::EMPTY };
        if direct::run_whole(self.core, rma_op) {
            let notify =
                |notice: Envelope| self.outbound.start_copy(self.core, notice.header(), Source::of(&[]));
            return remote.notice.map_or(Ok(Flow::Accepted), notify);
        } else if self.put_now(remote, action, &local) {
            return Ok(Flow::Accepted);
        } else if !has_room {
            return Ok(Flow::Full);
        }
        let mut message = Outgoing::copied(put_header(remote, action), Source::whole(&local))?;
        if let Some(notice) = remote.notice {
            let (id, op) = self.core.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
            op.extra().on_complete = Some(OnComplete::Notice(notice));
            op.disown();
            message = message.confirming(id.index());
        }
        let guard = self.issue(rma_op, local.len() <= WHOLE_LIMIT);
        self.outbound.start(self.core, message.guarded_by(guard));
        Ok(Flow::Accepted)
    }

    /// Starts a get or a fetching atomic that reads `operands` and writes `buffer` until the operation is done.
    pub fn get(&mut self, remote: &Remote, action: Action, operands: Span, buffer: Span) -> Result<OpId> {
        let local = select(remote, action, false, buffer)?;
        if operands.len() != action.operand_len(local.len()) {
            return Err(Error::invalid("the operands and the results differ in number"));
        } else if operands.is_on_device() {
            return Err(Error::invalid(ON_DEVICE));
        }
        let (id, _) = self.core.ops.open(Phase::Sending, Status::of(remote.peer, local.len()));
        let rma_op = RmaOp { remote, action, is_put: false, local: &local, operands: &operands };
        if !direct::start(self.core, self.outbound, id, rma_op, self.copies.take()) {
            if let Some(local_counter) = &remote.local_counter {
                self.core.ops[id.index()].extra().on_complete =
                    Some(OnComplete::Count(local_counter.clone()));
            }
            let guard = self.issue(rma_op, true);
            let words = [remote.key.to_bits(), remote.offset as u64, local.len() as u64];
            self.request(id, action.aux(remote.shape.is_some()), &words, (operands, local), guard);
        }
        Ok(id)
    }

    fn request(
        &mut self,
        id: OpId,
        aux: u32,
        words: &[u64],
        (operands, sink): (Span, Span),
        guard: Option<SourceGuard>,
    ) {
        let op = &mut self.core.ops[id.index()];
        let header = Header::new(Kind::Get, aux, Some(id.0), words);
        let message = Outgoing::new(header, operands, Level::Local, Some(id.index())).filling(&sink);
        (op.phase, op.sink) = (Phase::Fetching, sink);
        self.outbound.start(self.core, message.guarded_by(guard));
    }

    /// Counts an access that is about to be queued. Gives its RDMA state if it is to use RDMA, and otherwise queues its
    /// shape (the encoded target layout).
    fn issue(&mut self, rma_op: RmaOp<'_>, may_use_rdma: bool) -> Option<SourceGuard> {
        let RmaOp { remote, action, local, .. } = rma_op;
        self.core.peers[self.slot].accesses.issue();
        let rdma = may_use_rdma.then(|| RdmaAccess::plan(self.core, remote, action, local)).flatten();
        if let (None, Some(shape)) = (&rdma, &remote.shape) {
            self.outbound.enqueue(self.core, Outgoing::shape(shape.clone()));
        }
        rdma.map(SourceGuard::Rdma)
    }

    /// Starts an operation that is done once every earlier access has taken effect. Only one that `reports` takes a
    /// refusal that has been kept.
    pub fn flush(&mut self, reports: bool) -> OpId {
        let peer = &self.core.peers[self.slot];
        let ((id, op), issued) =
            (self.core.ops.open(Phase::Fetching, Status::of(peer.endpoint, 0)), peer.accesses.issued());
        op.extra().on_complete = Some(OnComplete::Flush { issued, reports });
        if peer.accesses.has_flushed(issued) {
            self.core.finish_fetch(self.slot, id);
        } else {
            self.request(id, Action::Flush.aux(false), &[0; 3], (Span::EMPTY, Span::EMPTY), None);
        }
        id
    }

    pub fn on_answer(
        &mut self,
        id: OpId,
        refusal: Option<Reason>,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let (core, len) = (&mut *self.core, payload.len());
        let source = core.peers[self.slot].endpoint;
        // A get that timed out or was abandoned is still answered.
        let op = core
            .ops
            .get(id)
            .filter(|op| op.phase == Phase::Fetching && op.status.source == source && op.arrival == 0);
        if op.as_ref().is_some_and(|op| len != if refusal.is_some() { 0 } else { op.sink.len() }) {
            return Err(Malformed("an answer has the wrong length"));
        }
        match (payload, op) {
            (FramePayload::Transfer { id: answer, .. }, op) => {
                let get = op.map(|_| id);
                if let (Some(transfer), Some(_)) =
                    (self.inbound.expect(core, answer, len, Mode::Pushed, Owner::Fetch(get))?, get)
                {
                    let op = &mut core.ops[id.index()];
                    (transfer.buffer, op.arrival) = (ReceiveBuffer::in_span(op.sink.clone()), 1);
                    let request = mem::replace(&mut op.transfer, answer);
                    self.outbound.retire(core, request);
                }
            }
            (FramePayload::Whole(bytes), Some(op)) => {
                let (written, request) = (op.sink.fill(bytes), op.transfer);
                self.outbound.retire(core, request);
                self.outbound.close_access(core);
                core.peers[self.slot].counters.count_received(1, len);
                match (refusal, written) {
                    (Some(reason), _) => core.fail(id.index(), core.refusal(self.slot, reason, 0)),
                    (None, Err(cause)) => core.fail(id.index(), Error::device(&cause)),
                    (None, Ok(())) => self.core.finish_fetch(self.slot, id),
                }
            }
            (FramePayload::Whole(_), None) => self.outbound.close_access(core),
        }
        Ok(())
    }

    /// For an answer that came in chunks.
    pub fn on_transfer_end(&mut self, Ended { owner, payload, failure, .. }: Ended) {
        self.outbound.close_access(self.core);
        let Owner::Fetch(Some(id)) = owner else { return };
        self.core.ops[id.index()].arrival = 0;
        match payload {
            Some(_) => self.core.finish_fetch(self.slot, id),
            None => self
                .core
                .fail(id.index(), failure.unwrap_or_else(|| direct::revoked_midway(self.core, self.slot))),
        }
    }

    pub fn withdraw_fetch(&mut self, index: usize) {
        let op = &mut self.core.ops[index];
        match (mem::take(&mut op.arrival), op.transfer) {
            (0, request) => self.outbound.withdraw(self.core, request),
            (_, answer) => self
                .inbound
                .redirect(self.core, answer)
                .into_iter()
                .for_each(|it| it.discard(Owner::Fetch(None))),
        }
    }
}
