//! Ends an operation early: as it times out, is cancelled, or loses its handle.

use super::{Engine, conditions, tasks};
use crate::{
    error::{Error, ErrorKind},
    protocol::{
        active::{report_cancellation, report_withdrawal},
        core::HELD_BY_DEVICE,
        ops::{BufferOwner, OnComplete, Op, OpId, Phase},
        tagged::before_timeout,
    },
};

impl Engine {
    pub(super) fn expire(&mut self, index: usize) {
        let op = &mut self.core.ops[index];
        let Some(timeout) = op.timeout() else { return };
        let (phase, peer, fits) =
            (op.phase, op.status.source, op.allocates || op.status.len <= op.sink.len());
        if phase == Phase::Unmapping {
            return self.core.complete(index);
        } else if let Some(condition) = op.extra().condition {
            return conditions::expire(self, index, condition, timeout);
        } else if phase == Phase::Running && tasks::expire(self, index, timeout) {
            return;
        }
        before_timeout(&mut self.core, &mut self.inbound, index);
        let what = match phase {
            Phase::Sending => "the send did not complete",
            Phase::Posted => "no matching message came",
            Phase::Receiving if fits => "the message matched, but its payload did not all come",
            Phase::Receiving => {
                "a message that does not fit the buffer was dropped, as its start did not come"
            }
            Phase::Claimed => "the message matched, but was not received",
            Phase::Fetching | Phase::Copying => "the access did not complete",
            Phase::Watching => "the counter did not reach its value",
            Phase::Running => "the collective did not complete",
            _ => "no reply came",
        };
        let is_sent = matches!(phase, Phase::Sending | Phase::Fetching | Phase::Calling);
        let is_held = phase == Phase::Claimed
            || (is_sent && self.core.peer(peer).is_some() && self.outbound[peer.slot()].is_held_by_device());
        self.withdraw(index);
        let what = format!("{what} within {timeout:?}");
        let error = match is_held {
            true => Error::new(ErrorKind::TimedOut, format!("{what}; {HELD_BY_DEVICE}")).with_peer(peer),
            false => self.core.timed_out(peer, &what),
        };
        self.core.fail(index, error);
    }

    /// Makes the engine let go of an operation's buffer at once. No message that it matched is lost.
    fn withdraw(&mut self, index: usize) {
        let Self { core, outbound, inbound, .. } = self;
        let op = &mut core.ops[index];
        let (phase, peer, transfer) = (op.phase, op.status.source, op.transfer);
        if let Some(condition) = op.take_condition() {
            return conditions::withdraw(self, index, condition);
        }
        let slot = peer.slot();
        match phase {
            Phase::Posted | Phase::Receiving | Phase::Claimed | Phase::Done => {
                self.tagged.withdraw(core, inbound, index)
            }
            Phase::Running => tasks::withdraw(self, index),
            Phase::Watching => self.watches.withdraw(core, index),
            _ if core.peer(peer).is_none() => {}
            Phase::Sending | Phase::Answered => outbound[slot].withdraw(core, transfer),
            Phase::Calling => {
                report_withdrawal(core, &mut outbound[slot], index);
                outbound[slot].withdraw(core, transfer);
            }
            Phase::Fetching => self.initiator(slot).withdraw_fetch(index),
            Phase::Copying => self.copies.withdraw(core, &mut outbound[slot], index),
            Phase::Waiting | Phase::Unmapping | Phase::Free => {}
        }
    }

    /// Withdraws and fails the operations that `is_chosen` picks.
    pub(super) fn fail_all(&mut self, error: &Error, is_chosen: impl Fn(&Op) -> bool) {
        for index in self.core.ops.indexes() {
            if is_chosen(&self.core.ops[index]) {
                self.guarded(|engine| engine.withdraw(index));
                self.core.fail(index, error.clone());
            }
        }
    }

    /// Ends an operation whose result nobody wants, at once.
    pub fn abandon(&mut self, op: OpId) {
        if self.core.ops.phase(op) != Phase::Free {
            self.guarded(|engine| engine.withdraw(op.index()));
            self.core.ops[op.index()].disown();
            self.core.complete(op.index());
        }
    }

    /// As [`abandon`](Self::abandon), for a raw call. False if a peer has its memory mapped, so that it ends later.
    pub fn abandon_unless_mapped(&mut self, id: OpId) -> bool {
        let is_mapped = self.core.ops[id.index()].end_export();
        if !is_mapped {
            self.abandon(id);
        } else if self.core.ops.phase(id) != Phase::Unmapping {
            self.guarded(|engine| engine.withdraw(id.index()));
            self.core.fail(id.index(), Error::new(ErrorKind::Cancelled, "the operation was abandoned"));
        }
        !is_mapped
    }

    /// Takes over an operation whose handle was dropped. A receive or a wait does not go on; all else does.
    pub fn detach(&mut self, id: OpId, buffer_owner: Option<BufferOwner>) {
        let Some(op) = self.core.ops.get(id) else { return self.core.drop_later(buffer_owner) };
        op.detach(buffer_owner);
        match op.phase {
            Phase::Calling => report_cancellation(&mut self.core, id.index()),
            Phase::Sending | Phase::Fetching | Phase::Copying | Phase::Running => {}
            _ => self.abandon(id),
        }
    }

    /// Asks for an operation to end without effect. It ends either so, or as it would have.
    pub fn cancel(&mut self, id: OpId) {
        let Some(op) = self.core.ops.get(id) else { return };
        let text = match op.phase {
            Phase::Posted => "the receive was cancelled",
            Phase::Watching | Phase::Waiting => "the wait was cancelled",
            Phase::Running => "the plan or collective was cancelled; the steps that it had taken stand",
            Phase::Sending | Phase::Calling if !matches!(op.on_complete(), Some(OnComplete::Noticed)) => {
                let (slot, transfer) = (op.status.source.slot(), op.transfer);
                if !self.outbound[slot].is_queued(transfer) {
                    report_cancellation(&mut self.core, id.index());
                }
                return self.guarded(|engine| engine.outbound[slot].cancel(&mut engine.core, transfer));
            }
            _ => return,
        };
        self.guarded(|engine| engine.withdraw(id.index()));
        self.core.fail(id.index(), Error::new(ErrorKind::Cancelled, text));
    }
}
