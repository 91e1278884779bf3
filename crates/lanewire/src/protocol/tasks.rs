//! Operations that need the engine's turns, not a peer's frames: waits for a counter, long copies, plans and
//! collectives.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc, time::Duration};

use super::{Engine, Notice, OpId, one_sided::LongCopy, ops::Phase};
use crate::{
    error::{Error, Result},
    message::{Endpoint, Status},
    region::Tally,
};

/// An operation that is made of others.
pub trait Task: Send {
    /// Goes as far as it can, and gives the number of bytes that it moved once it has ended. It then holds
    /// no operation. Only the worker's owner may run a user's code.
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>>;

    /// Abandons the operations that it has under way.
    fn withdraw(&mut self, engine: &mut Engine);
}

#[expect(clippy::large_enum_variant, reason = "a box would make each run of a plan allocate")]
pub enum Work {
    Watch { tally: Tally, value: u64, from: Endpoint },
    Copy(LongCopy),
    Lent(LentTask),
    Owned(Box<dyn Task>),
}

pub struct LentTask(NonNull<dyn Task>);

// SAFETY: a task is `Send`, and its lender leaves it alone.
unsafe impl Send for LentTask {}

impl Work {
    /// # Safety
    /// The task must stay in place, and otherwise unused, until its operation is done.
    pub unsafe fn lent(task: &mut (dyn Task + '_)) -> Self {
        // SAFETY: the caller vouches for the lifetime, which is all that changes.
        Self::Lent(LentTask(unsafe {
            std::mem::transmute::<NonNull<dyn Task + '_>, NonNull<dyn Task>>(task.into())
        }))
    }

    fn task(&mut self) -> Option<&mut dyn Task> {
        match self {
            // SAFETY: work is dropped before its operation is done.
            Self::Lent(task) => Some(unsafe { task.0.as_mut() }),
            Self::Owned(task) => Some(&mut **task),
            _ => None,
        }
    }
}

impl Engine {
    pub(super) fn add_work(&mut self, op: OpId, work: Work) {
        self.works.push_back((op.index(), work));
        self.schedule.owe();
    }

    /// Makes work an operation, which goes on with the engine's next turn.
    pub fn start_work(&mut self, work: Work, timeout: Option<Duration>) -> OpId {
        let (op, _) = self.ops.open(Phase::Running, Status::of(Endpoint::ANY, 0));
        self.add_work(op, work);
        self.set_timeout(op, timeout);
        op
    }

    /// An operation that has ended before it began.
    pub fn concluded(&mut self, result: Result<Status>) -> OpId {
        match result {
            Ok(status) => {
                let (op, _) = self.ops.open(Phase::Running, status);
                self.complete(op.index());
                op
            }
            Err(error) => self.stillborn(error),
        }
    }

    /// The operation of a task that ended in its first advance.
    pub fn task_ended(&mut self, result: Result<usize>) -> OpId {
        self.concluded(result.map(|len| Status::of(Endpoint::ANY, len)))
    }

    /// Starts an operation that is done when a counter has reached a value, and fails if `from` is lost first.
    pub fn start_watch(
        &mut self,
        tally: &Tally,
        value: u64,
        from: Endpoint,
        timeout: Option<Duration>,
    ) -> OpId {
        if !Arc::ptr_eq(&tally.backing.registry, &self.regions) {
            return self.stillborn(Error::invalid("this counter belongs to another context"));
        }
        if let Some(result) = self.look_at(tally, value, from) {
            return self.concluded(result.map(|len| Status::of(from, len)));
        }
        let (op, _) = self.ops.open(Phase::Watching, Status::of(from, 0));
        self.add_work(op, Work::Watch { tally: tally.clone(), value, from });
        self.set_timeout(op, timeout);
        op
    }

    fn look_at(&mut self, tally: &Tally, value: u64, from: Endpoint) -> Option<Result<usize>> {
        // The peer is looked at first, as it may have moved the counter and then left.
        let is_there = self.check_source(from);
        if tally.value() >= value { Some(Ok(0)) } else { is_there.err().map(Err) }
    }

    #[inline(never)]
    pub(super) fn run_works(&mut self, is_owner: bool) {
        for _ in 0..self.works.len() {
            let Some((index, mut work)) = self.works.pop_front() else { return };
            let outcome = match &mut work {
                Work::Watch { tally, value, from } => self.look_at(tally, *value, *from),
                Work::Copy(copy) => {
                    self.continue_copy(copy).map(|is_over| is_over.then_some(copy.local.len())).transpose()
                }
                task => task.task().and_then(|task| task.advance(self, is_owner)),
            };
            let Some(result) = outcome else {
                self.works.push_back((index, work));
                continue;
            };
            self.dismiss(work);
            match result {
                Ok(len) => {
                    (self.ops[index].phase, self.ops[index].status.len) = (Phase::Sending, len);
                    self.complete_send(Some(index));
                }
                Err(error) => self.fail(index, error),
            }
        }
    }

    fn dismiss(&mut self, work: Work) {
        match work {
            Work::Copy(copy) => self.close_access(copy.remote.peer.slot()),
            Work::Owned(task) => self.notify(Notice::Litter(Box::new(task))),
            Work::Watch { .. } | Work::Lent(_) => {}
        }
    }

    pub(super) fn withdraw_work(&mut self, index: usize) {
        let at = self.works.iter().position(|(other, _)| *other == index);
        if let Some((_, mut work)) = at.and_then(|at| self.works.remove(at)) {
            if let Some(task) = work.task() {
                task.withdraw(self);
            }
            self.dismiss(work);
        }
    }

    /// Arranges for the worker's descriptor to become readable when an awaited counter moves. The works must
    /// be run once more after this.
    pub(super) fn wake_on_counters(&mut self) {
        for (_, work) in &self.works {
            if let Work::Watch { tally, .. } = work {
                tally.ask_to_wake(self.timers.bell());
            }
        }
    }
}
