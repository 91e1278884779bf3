//! Operations that need the engine's turns, not a peer's frames: long copies, plans and collectives.
//!
//! While there are few, each turn advances them all. Further tasks are suspended until an operation of theirs ends.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, ptr::NonNull, time::Duration};

use foldhash::HashMap;

use super::{
    Engine, Notice, OpId, conditions::Conditions, one_sided::LongCopy, ops::Phase, watches::Watches,
};
use crate::{
    error::Result,
    link::Timer,
    message::{Endpoint, Status},
    os,
};

/// Up to this many tasks, advancing each in every turn is cheaper than suspending it.
const ALWAYS_AWAKE: usize = 16;
/// The time until a review, a timer tick that advances every task. Each suspended task lengthens it.
const REVIEW_DELAY: Duration = Duration::from_millis(25);
const REVIEW_DELAY_PER_TASK: Duration = Duration::from_micros(5);

/// An operation that is made of others.
pub trait Task: Send {
    /// Goes as far as it can, and gives the number of bytes that it moved once it has ended. It then holds
    /// no operation. Only the worker's owner may run a user's code.
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>>;

    /// Abandons the operations that it has under way.
    fn withdraw(&mut self, engine: &mut Engine);

    /// Called when its timeout expires. If this returns true, it ends by itself soon, with an error of its own.
    /// Otherwise it is withdrawn.
    fn expire(&mut self, _engine: &mut Engine, _timeout: Duration) -> bool {
        false
    }

    /// Names the operations that it has under way, if it cannot go on before one of them ends or the tasks are
    /// [resumed](Engine::resume_tasks).
    fn awaited(&self, _visit: &mut dyn FnMut(OpId)) {}
}

/// A task as the engine stores it.
#[expect(clippy::large_enum_variant, reason = "a box would make each run of a plan allocate")]
pub enum TaskBody {
    Copy(LongCopy),
    Lent(LentTask),
    Owned(Box<dyn Task>),
}

/// A task that its caller owns and keeps in place.
pub struct LentTask(NonNull<dyn Task>);

// SAFETY: a task is `Send`, and its lender leaves it alone.
unsafe impl Send for LentTask {}

impl TaskBody {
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
            // SAFETY: a `TaskBody` is dropped before its operation is done.
            Self::Lent(task) => Some(unsafe { task.0.as_mut() }),
            Self::Owned(task) => Some(&mut **task),
            Self::Copy(_) => None,
        }
    }
}

#[derive(Default)]
pub struct Tasks {
    /// The number of tasks of all kinds, counter waits included.
    pub(super) len: usize,
    /// The tasks that each turn advances, with the indexes of their operations.
    awake: VecDeque<(usize, TaskBody)>,
    resting: HashMap<usize, TaskBody>,
    is_resumed: bool,
    reviews: u64,
    is_review_due: bool,
    pub(super) watches: Watches,
    pub(super) conditions: Conditions,
}

impl Tasks {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Engine {
    pub(super) fn add_task(&mut self, op: OpId, work: TaskBody) {
        self.suspend(op.index(), work);
        self.count_task();
    }

    pub(super) fn count_task(&mut self) {
        self.tasks.len += 1;
        self.reactor.service.note_work();
    }

    #[inline]
    fn suspend(&mut self, index: usize, mut work: TaskBody) {
        if self.tasks.awake.len() >= ALWAYS_AWAKE
            && work.task().is_some_and(|task| self.may_rest(index, task))
        {
            self.tasks.resting.insert(index, work);
        } else {
            self.tasks.awake.push_back((index, work));
        }
    }

    fn may_rest(&mut self, index: usize, task: &dyn Task) -> bool {
        let (mut waits, mut can_go_on) = (false, false);
        task.awaited(&mut |op| {
            (waits, can_go_on) = (true, can_go_on || self.is_done(op));
            self.ops[op.index()].wake_at_end(index);
        });
        waits && !can_go_on
    }

    /// Makes the next turn advance every task, as something has happened that may concern any of them.
    pub fn resume_tasks(&mut self) {
        if !self.tasks.resting.is_empty() {
            self.tasks.is_resumed = true;
            self.reactor.activity += 1;
        }
    }

    /// How many reviews there have been. Tasks tell by this that they have waited long, with no look at the clock.
    #[inline]
    pub fn reviews(&self) -> u64 {
        self.tasks.reviews
    }

    /// Makes the engine count a review soon, and then advance every task.
    #[inline]
    pub fn request_review(&mut self) {
        if !mem::replace(&mut self.tasks.is_review_due, true) {
            let delay = REVIEW_DELAY + REVIEW_DELAY_PER_TASK * self.tasks.resting.len() as u32;
            self.reactor.timers.add(os::now() + delay, Timer::Review);
        }
    }

    pub(super) fn review_tasks(&mut self) {
        (self.tasks.reviews, self.tasks.is_review_due) = (self.tasks.reviews + 1, false);
        self.resume_tasks();
    }

    /// The peer that an operation still waits for.
    pub fn awaited_peer(&self, op: OpId) -> Option<Endpoint> {
        Some(self.ops[op.index()].status.source).filter(|&peer| peer != Endpoint::ANY && !self.is_done(op))
    }

    fn wake_tasks(&mut self) {
        let Tasks { awake, resting, is_resumed, .. } = &mut self.tasks;
        awake.extend(self.ops.take_woken().filter_map(|index| resting.remove_entry(&index)));
        if mem::take(is_resumed) {
            let mut all: Vec<_> = resting.drain().collect();
            // The simulator's runs must not depend on a hash.
            all.sort_unstable_by_key(|&(index, _)| index);
            awake.extend(all);
        }
    }

    /// Starts a task as an operation. It advances in the engine's next turn.
    pub fn start_task(&mut self, work: TaskBody, timeout: Option<Duration>) -> OpId {
        let (op, _) = self.ops.open(Phase::Running, Status::of(Endpoint::ANY, 0));
        self.add_task(op, work);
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
            Err(error) => self.failed_op(error),
        }
    }

    /// The operation of a task that ended in its first advance.
    pub fn task_ended(&mut self, result: Result<usize>) -> OpId {
        self.concluded(result.map(|len| Status::of(Endpoint::ANY, len)))
    }

    #[inline(never)]
    pub(super) fn run_tasks(&mut self, is_owner: bool) {
        self.read_group_control();
        self.run_watches();
        self.check_conditions();
        self.wake_tasks();
        for _ in 0..self.tasks.awake.len() {
            let Some((index, mut work)) = self.tasks.awake.pop_front() else { return };
            let outcome = match &mut work {
                TaskBody::Copy(copy) => {
                    self.continue_copy(copy).map(|is_over| is_over.then_some(copy.local.len())).transpose()
                }
                task => task.task().and_then(|task| task.advance(self, is_owner)),
            };
            let Some(result) = outcome else {
                self.suspend(index, work);
                continue;
            };
            self.remove_task(work);
            match result {
                Ok(len) => {
                    (self.ops[index].phase, self.ops[index].status.len) = (Phase::Sending, len);
                    self.complete_send(Some(index));
                }
                Err(error) => self.fail(index, error),
            }
        }
    }

    fn remove_task(&mut self, work: TaskBody) {
        self.tasks.len -= 1;
        match work {
            TaskBody::Copy(copy) => self.close_access(copy.remote.peer.slot()),
            TaskBody::Owned(task) => self.notify(Notice::DeferredDrop(Box::new(task))),
            TaskBody::Lent(_) => {}
        }
    }

    fn take_task(&mut self, index: usize) -> Option<TaskBody> {
        let Tasks { awake, resting, .. } = &mut self.tasks;
        let among_awake = || awake.remove(awake.iter().position(|(other, _)| *other == index)?);
        resting.remove_entry(&index).or_else(among_awake).map(|(_, work)| work)
    }

    /// Tells a task that its time has run out. True if it ends by itself.
    pub(super) fn expire_task(&mut self, index: usize, timeout: Duration) -> bool {
        let Some(mut work) = self.take_task(index) else { return false };
        let ends_itself = work.task().is_some_and(|task| task.expire(self, timeout));
        self.tasks.awake.push_front((index, work));
        self.reactor.activity += 1;
        ends_itself
    }

    pub(super) fn withdraw_task(&mut self, index: usize) {
        if let Some(mut work) = self.take_task(index) {
            if let Some(task) = work.task() {
                task.withdraw(self);
            }
            self.remove_task(work);
        }
    }
}
