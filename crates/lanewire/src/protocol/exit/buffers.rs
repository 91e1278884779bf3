//! The buffers of raw calls at an exit.
//!
//! They may have lain on the stack of `main`, or have been freed by a destructor, so they are neither read nor written.
//! All other buffers are owned by their requests, or borrowed by a call that has not returned.

use super::Exit;
use crate::{
    error::{Error, ErrorKind},
    memory::Span,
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
        self.regions.revoke_raw();
        self.slots().into_iter().for_each(|slot| self.let_go_of_raw_sends(slot, exit));
        for index in self.ops.indexes() {
            let op = &self.ops[index];
            let (slot, transfer) = (op.status.source.slot(), op.transfer);
            match op.phase {
                _ if !op.has_token() => continue,
                Phase::Free | Phase::Done => continue,
                // Withdrawing it would copy what has landed.
                Phase::Landing => {
                    self.stop_borrowing(slot, transfer);
                    if let Some(incoming) = self.peers[slot].incoming.get_mut(&transfer) {
                        incoming.landing.discard();
                        incoming.owner = Owner::Nobody;
                    }
                }
                _ => self.withdraw(index),
            }
            self.fail(index, exiting());
        }
    }

    fn let_go_of_raw_sends(&mut self, slot: usize, exit: &mut Exit) {
        let (ops, outbound) = (&self.ops, &self.peers[slot].outbound);
        let is_raw = |message: &&Outgoing| message.op.is_some_and(|op| ops[op].has_token());
        let has_loan = outbound.transfers.values().filter(is_raw).any(|message| message.is_lent);
        let is_message = |message: &&Outgoing| message.series().is_some();
        let begun: Vec<_> =
            outbound.transfers.values().filter(is_raw).filter(is_message).map(|message| message.id).collect();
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
        if !behind.is_empty() || (has_loan && self.owes_peer(slot)) {
            let what = "cannot get what was sent behind an unfinished send, whose buffer may be gone";
            exit.losses.push(self.peers[slot].error(ErrorKind::Closed, what));
        }
        // The stream refers to the buffer, and no other bytes may take its place.
        if has_loan {
            return self.end(slot, exiting());
        }
        behind.into_iter().for_each(|id| drop(self.retire(slot, id)));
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
        self.schedule_pump(slot);
        op.into_iter().for_each(|op| self.fail(op, exiting()));
    }
}

fn exiting() -> Error {
    Error::new(ErrorKind::Closed, "the process exits")
}
