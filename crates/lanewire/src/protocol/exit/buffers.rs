//! The buffers of raw calls at an exit.
//!
//! They may have lain on the stack of `main`, or have been freed by a destructor, so they are neither read nor written.
//! The same holds for raw regions. A span does not say which region it lies in, so with any raw one all count as raw.
//! All other buffers are owned by their requests, or borrowed by a call that has not returned.

use super::Exit;
use crate::{
    error::{Error, ErrorKind},
    memory::{MemoryKind, Span},
    message::Level,
    protocol::{
        Engine,
        incoming::Owner,
        ops::Phase,
        outgoing::{Outgoing, Stage},
    },
    wire::frame::Kind,
};

impl Outgoing {
    /// Messages of one series are taken in the order sent, so none may arrive in place of an earlier one.
    fn series(&self) -> Option<(u32, Option<u64>)> {
        match self.header.kind {
            Kind::Tagged => Some((self.header.aux, self.header.words().first().copied())),
            Kind::Active | Kind::Call => Some((0, None)),
            _ => None,
        }
    }
}

impl Engine {
    pub(super) fn let_go_of_raw_buffers(&mut self, exit: &mut Exit) {
        let has_raw_regions = self.regions.revoke_raw();
        self.slots().into_iter().for_each(|slot| self.let_go_of_raw_sends(slot, exit, has_raw_regions));
        for index in self.ops.indexes() {
            let op = &mut self.ops[index];
            let (slot, transfer) = (op.status.source.slot(), op.transfer);
            let has_sink =
                matches!(op.phase, Phase::Posted | Phase::Receiving | Phase::Fetching | Phase::Done);
            match op.phase {
                _ if !(op.is_raw()
                    || has_raw_regions && has_sink && op.sink.kind() == MemoryKind::Region) =>
                {
                    continue;
                }
                Phase::Free => continue,
                // Giving its message back would copy that.
                Phase::Done => {
                    op.arrival = 0;
                    continue;
                }
                // Withdrawing it would copy what has landed.
                Phase::Receiving => {
                    self.stop_rdma_read(slot, transfer);
                    if let Some(incoming) = self.peers[slot].incoming.get_mut(&transfer) {
                        incoming.buffer.discard();
                        incoming.owner = Owner::Nobody;
                    }
                }
                _ => self.withdraw(index),
            }
            self.fail(index, exiting());
        }
        for index in if has_raw_regions { self.ops.indexes() } else { 0..0 } {
            if matches!(self.ops[index].phase, Phase::Running | Phase::Copying) {
                self.withdraw(index);
                self.fail(index, exiting());
            }
        }
    }

    fn let_go_of_raw_sends(&mut self, slot: usize, exit: &mut Exit, has_raw_regions: bool) {
        let (ops, outbound) = (&self.ops, &self.peers[slot].outbound);
        let is_raw = |message: &&Outgoing| {
            message.op.is_some_and(|op| {
                ops[op].is_raw() || has_raw_regions && message.source.kind() == MemoryKind::Region
            })
        };
        let is_lent = outbound.transfers.values().filter(is_raw).any(|message| message.is_lent);
        let is_message = |message: &&Outgoing| message.series().is_some();
        let begun: Vec<_> =
            outbound.transfers.values().filter(is_raw).filter(is_message).map(|message| message.id).collect();
        let unfinished: Vec<_> = outbound
            .queue
            .iter()
            .chain(outbound.transfers.values())
            .filter(is_raw)
            .filter_map(|it| it.op)
            .collect();
        let (mut broken_series, mut behind) = (foldhash::HashSet::default(), Vec::new());
        for (message, series) in
            outbound.queue.iter().filter_map(|message| Some((message, message.series()?)))
        {
            if is_raw(&message) {
                broken_series.insert(series);
            } else if message.is_copied() && broken_series.contains(&series) {
                behind.push(message.id);
            }
        }
        if !behind.is_empty() || (is_lent && self.has_undelivered(slot)) {
            let what = "cannot get what was sent behind an unfinished send, whose buffer may be gone";
            exit.losses.push(self.peers[slot].error(ErrorKind::Closed, what));
        }
        // The link refers to the buffer, and no other bytes may take its place.
        if is_lent {
            return self.end(slot, exiting());
        }
        behind.into_iter().for_each(|id| drop(self.retire(slot, id)));
        for op in unfinished {
            if self.ops[op].phase == Phase::Sending && !begun.contains(&self.ops[op].transfer) {
                self.withdraw(op);
                self.fail(op, exiting());
            }
        }
        begun.into_iter().for_each(|id| self.freeze(slot, id));
    }

    /// Sends no more of a message, and keeps it on the books. An abort would let a later one pass for it.
    fn freeze(&mut self, slot: usize, id: u64) {
        let outbound = &mut self.peers[slot].outbound;
        let Some(message) = outbound.transfers.get_mut(&id) else { return };
        (message.stage, message.level, message.hold) = (Stage::Unconfirmed, Level::Matched, None);
        message.source = Span::EMPTY;
        let op = message.op.take();
        outbound.pushing.take_if(|pushing| *pushing == id);
        outbound.streaming.retain(|&other| other != id);
        self.reactor.schedule_write(slot);
        op.into_iter().for_each(|op| self.fail(op, exiting()));
    }
}

fn exiting() -> Error {
    Error::new(ErrorKind::Closed, "the process exits")
}
