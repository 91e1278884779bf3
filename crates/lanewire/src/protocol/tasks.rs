//! Operations that need the engine's turns, not a peer's frames: long copies, plans and collectives.
//!
//! While there are few, each turn advances them all. Further tasks rest until an operation of theirs ends.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, ptr::NonNull, time::Duration};

use foldhash::HashMap;

use super::{Engine, Notice, OpId, one_sided::LongCopy, ops::Phase, timers::Timer, watches::Watches};
use crate::{
    error::Result,
    message::{Endpoint, Status},
    os,
};

/// So few are cheaper to advance in each turn than to put to rest.
const ALWAYS_AWAKE: usize = 16;
/// The time until a review. A review advances every task, so each that rests adds to it.
const REVIEW_DELAY: Duration = Duration::from_millis(25);
const REVIEW_DELAY_PER_TASK: Duration = Duration::from_micros(5);

/// An operation that is made of others.
pub trait Task: Send {
    /// Goes as far as it can, and gives the number of bytes that it moved once it has ended. It then holds
    /// no operation. Only the worker's owner may run a user's code.
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>>;

    /// Abandons the operations that it has under way.
    fn withdraw(&mut self, engine: &mut Engine);

    /// Hears that its time has run out. If it says true, it ends by itself soon, with an error of its own. Otherwise
    /// it is withdrawn.
    fn expire(&mut self, _engine: &mut Engine, _timeout: Duration) -> bool {
        false
    }

    /// Names the operations that it has under way, if it cannot go on before one of them ends or the tasks are
    /// [roused](Engine::rouse_tasks).
    fn awaited(&self, _visit: &mut dyn FnMut(OpId)) {}
}

#[expect(clippy::large_enum_variant, reason = "a box would make each run of a plan allocate")]
pub enum Work {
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
            Self::Copy(_) => None,
        }
    }
}

#[derive(Default)]
pub struct Works {
    /// Of all kinds, the waits included.
    pub(super) len: usize,
    /// Each with its operation.
    awake: VecDeque<(usize, Work)>,
    resting: HashMap<usize, Work>,
    is_roused: bool,
    reviews: u64,
    is_review_due: bool,
    pub(super) watches: Watches,
}

impl Works {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Engine {
    pub(super) fn add_work(&mut self, op: OpId, work: Work) {
        self.shelve(op.index(), work);
        self.count_work();
    }

    pub(super) fn count_work(&mut self) {
        self.works.len += 1;
        self.schedule.owe();
    }

    #[inline]
    fn shelve(&mut self, index: usize, mut work: Work) {
        if self.works.awake.len() >= ALWAYS_AWAKE
            && work.task().is_some_and(|task| self.may_rest(index, task))
        {
            self.works.resting.insert(index, work);
        } else {
            self.works.awake.push_back((index, work));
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
    pub fn rouse_tasks(&mut self) {
        if !self.works.resting.is_empty() {
            self.works.is_roused = true;
            self.activity += 1;
        }
    }

    /// How many reviews there have been. Tasks tell by this that they have waited long, with no look at the clock.
    #[inline]
    pub fn reviews(&self) -> u64 {
        self.works.reviews
    }

    /// Makes the engine count a review soon, and then advance every task.
    #[inline]
    pub fn request_review(&mut self) {
        if !mem::replace(&mut self.works.is_review_due, true) {
            let delay = REVIEW_DELAY + REVIEW_DELAY_PER_TASK * self.works.resting.len() as u32;
            self.timers.add(os::now() + delay, Timer::Review);
        }
    }

    pub(super) fn review_tasks(&mut self) {
        (self.works.reviews, self.works.is_review_due) = (self.works.reviews + 1, false);
        self.rouse_tasks();
    }

    /// The peer that an operation still waits for.
    pub fn awaited_peer(&self, op: OpId) -> Option<Endpoint> {
        Some(self.ops[op.index()].status.source).filter(|&peer| peer != Endpoint::ANY && !self.is_done(op))
    }

    fn wake_tasks(&mut self) {
        let Works { awake, resting, is_roused, .. } = &mut self.works;
        awake.extend(self.ops.take_woken().filter_map(|index| resting.remove_entry(&index)));
        if mem::take(is_roused) {
            let mut all: Vec<_> = resting.drain().collect();
            // The simulator's runs must not depend on a hash.
            all.sort_unstable_by_key(|&(index, _)| index);
            awake.extend(all);
        }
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

    #[inline(never)]
    pub(super) fn run_works(&mut self, is_owner: bool) {
        self.read_alarms();
        self.run_watches();
        self.wake_tasks();
        for _ in 0..self.works.awake.len() {
            let Some((index, mut work)) = self.works.awake.pop_front() else { return };
            let outcome = match &mut work {
                Work::Copy(copy) => {
                    self.continue_copy(copy).map(|is_over| is_over.then_some(copy.local.len())).transpose()
                }
                task => task.task().and_then(|task| task.advance(self, is_owner)),
            };
            let Some(result) = outcome else {
                self.shelve(index, work);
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
        self.works.len -= 1;
        match work {
            Work::Copy(copy) => self.close_access(copy.remote.peer.slot()),
            Work::Owned(task) => self.notify(Notice::Litter(Box::new(task))),
            Work::Lent(_) => {}
        }
    }

    fn take_work(&mut self, index: usize) -> Option<Work> {
        let Works { awake, resting, .. } = &mut self.works;
        let among_awake = || awake.remove(awake.iter().position(|(other, _)| *other == index)?);
        resting.remove_entry(&index).or_else(among_awake).map(|(_, work)| work)
    }

    /// Tells a task that its time has run out. True if it ends by itself.
    pub(super) fn expire_work(&mut self, index: usize, timeout: Duration) -> bool {
        let Some(mut work) = self.take_work(index) else { return false };
        let ends_itself = work.task().is_some_and(|task| task.expire(self, timeout));
        self.works.awake.push_front((index, work));
        self.activity += 1;
        ends_itself
    }

    pub(super) fn withdraw_work(&mut self, index: usize) {
        if let Some(mut work) = self.take_work(index) {
            if let Some(task) = work.task() {
                task.withdraw(self);
            }
            self.dismiss(work);
        }
    }
}
