//! How an access that went as frames ends at its initiator.

use super::OnComplete;
use crate::{
    error::Error,
    memory::ReceiveBuffer,
    protocol::{Engine, Notice, OpId, incoming::Owner, ops::Phase},
    wire::{
        Malformed,
        frame::{FramePayload, Mode, Reason},
    },
};

impl Engine {
    pub(in crate::protocol) fn defer_failure(&mut self, slot: usize, error: Error) {
        self.peers[slot].rma_initiator.failure.get_or_insert(error.clone());
        self.notify(Notice::Failed(error));
    }

    /// Counts one open access fewer, which may let a later one start.
    pub(in crate::protocol) fn close_access(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        peer.outbound.open = peer.outbound.open.saturating_sub(1);
        if peer.clear_below == 0 && !peer.has_ended() {
            self.reactor.schedule_write(slot);
        }
    }

    pub(in crate::protocol) fn on_answer(
        &mut self,
        slot: usize,
        id: OpId,
        refusal: Option<Reason>,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let (source, len) = (self.peers[slot].endpoint, payload.len());
        // A get that timed out or was abandoned is still answered.
        let op = self
            .ops
            .get(id)
            .filter(|op| op.phase == Phase::Fetching && op.status.source == source && op.arrival == 0);
        if op.as_ref().is_some_and(|op| len != if refusal.is_some() { 0 } else { op.sink.len() }) {
            return Err(Malformed("an answer has the wrong length"));
        }
        match (payload, op) {
            (FramePayload::Transfer { id: transfer, .. }, op) => {
                let sink = op.as_ref().map(|op| op.sink.clone());
                self.expect(
                    slot,
                    transfer,
                    len,
                    Mode::Pushed,
                    Owner::Fetch(sink.is_some().then_some(id)),
                    false,
                )?;
                if let (Some(sink), Some(incoming)) = (sink, self.peers[slot].incoming.get_mut(&transfer)) {
                    incoming.buffer = ReceiveBuffer::in_span(sink);
                    let op = &mut self.ops[id.index()];
                    let request = std::mem::replace(&mut op.transfer, transfer);
                    op.arrival = 1;
                    self.retire(slot, request);
                }
            }
            (FramePayload::Whole(bytes), Some(op)) => {
                op.sink.write(0, bytes);
                let request = op.transfer;
                self.retire(slot, request);
                self.peers[slot].counters.count_received(len);
                let error = refusal.map(|reason| self.refusal(slot, reason, 0));
                self.settle_fetch(slot, Some(id), error);
            }
            (FramePayload::Whole(_), None) => self.close_access(slot),
        }
        Ok(())
    }

    pub(in crate::protocol) fn settle_fetch(&mut self, slot: usize, id: Option<OpId>, error: Option<Error>) {
        self.close_access(slot);
        let Some(id) = id else { return };
        self.ops[id.index()].arrival = 0;
        match error {
            Some(error) => self.fail(id.index(), error),
            None => self.finish_fetch(id.index()),
        }
    }

    pub(super) fn finish_fetch(&mut self, index: usize) {
        let op = &mut self.ops[index];
        let (rma_initiator, len) = (&mut self.peers[op.status.source.slot()].rma_initiator, op.status.len);
        match op.on_complete() {
            Some(OnComplete::Count(local_counter)) => local_counter.add(len as u64),
            Some(&OnComplete::Flush { issued, reports }) => {
                rma_initiator.flushed = rma_initiator.flushed.max(issued);
                if let Some(error) = rma_initiator.failure.take_if(|_| reports) {
                    return self.fail(index, error);
                }
            }
            _ => {}
        }
        self.complete(index);
    }

    pub(in crate::protocol) fn withdraw_fetch(&mut self, index: usize) {
        let op = &mut self.ops[index];
        if std::mem::take(&mut op.arrival) == 0 {
            return self.withdraw_send(index);
        }
        if let Some(incoming) = self.peers[op.status.source.slot()].incoming.get_mut(&op.transfer) {
            incoming.buffer.discard();
            incoming.owner = Owner::Fetch(None);
        }
    }
}
