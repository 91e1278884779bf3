//! Operations that need the engine's turns, not a peer's frames: plans and collectives.
//!
//! While there are few, each turn advances them all. Further tasks are suspended until an operation of theirs ends.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, ptr::NonNull, time::Duration};

use foldhash::HashMap;

use super::Engine;
use crate::{
    error::Result,
    link::Review,
    message::{Endpoint, Status},
    protocol::{
        core::Core,
        ops::{OpId, Phase},
    },
    wire::status::Wait,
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

    /// What it is, for `lanewire status`.
    fn describe(&self) -> Wait {
        Wait { operation: "collective".into(), ..Wait::default() }
    }
}

/// A task as the engine stores it.
pub enum TaskBody {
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

    fn task(&mut self) -> &mut dyn Task {
        match self {
            // SAFETY: a `TaskBody` is dropped before its operation is done.
            Self::Lent(task) => unsafe { task.0.as_mut() },
            Self::Owned(task) => &mut **task,
        }
    }

    fn release(self, core: &mut Core) {
        core.remove_task();
        if let Self::Owned(task) = self {
            core.drop_later(Some(Box::new(task)));
        }
    }
}

#[derive(Default)]
pub struct Tasks {
    /// The tasks that each turn advances, with the indexes of their operations.
    awake: VecDeque<(usize, TaskBody)>,
    suspended: HashMap<usize, TaskBody>,
    is_resumed: bool,
    reviews: u64,
}

impl Tasks {
    /// Keeps a task that cannot go on now.
    #[inline]
    fn keep(&mut self, core: &mut Core, index: usize, mut work: TaskBody) {
        let (mut waits, mut can_go_on) = (false, false);
        if self.awake.len() >= ALWAYS_AWAKE {
            work.task().awaited(&mut |op| {
                (waits, can_go_on) = (true, can_go_on || core.ops.is_done(op));
                core.ops[op.index()].wake_at_end(index);
            });
        }
        if waits && !can_go_on {
            self.suspended.insert(index, work);
        } else {
            self.awake.push_back((index, work));
        }
    }

    fn wake(&mut self, core: &mut Core) {
        self.awake.extend(core.ops.take_woken().filter_map(|index| self.suspended.remove_entry(&index)));
        if mem::take(&mut self.is_resumed) {
            let mut all: Vec<_> = self.suspended.drain().collect();
            // The simulator's runs must not depend on a hash.
            all.sort_unstable_by_key(|&(index, _)| index);
            self.awake.extend(all);
        }
    }

    fn take(&mut self, index: usize) -> Option<TaskBody> {
        let among_awake = || self.awake.remove(self.awake.iter().position(|(other, _)| *other == index)?);
        self.suspended.remove_entry(&index).or_else(among_awake).map(|(_, work)| work)
    }

    /// Each task, with the index of its operation.
    pub fn iter(&mut self) -> impl Iterator<Item = (usize, &mut dyn Task)> {
        let awake = self.awake.iter_mut().map(|(index, work)| (*index, work.task()));
        awake.chain(self.suspended.iter_mut().map(|(index, work)| (*index, work.task())))
    }

    pub fn review(&mut self, core: &mut Core) {
        self.reviews += 1;
        self.resume(core);
    }

    fn resume(&mut self, core: &mut Core) {
        if !self.suspended.is_empty() {
            self.is_resumed = true;
            core.reactor.note_activity();
        }
    }
}

impl Engine {
    /// Starts a task as an operation. It advances in the engine's next turn.
    pub fn start_task(&mut self, work: TaskBody, timeout: Option<Duration>) -> OpId {
        let (op, _) = self.core.ops.open(Phase::Running, Status::of(Endpoint::ANY, 0));
        self.tasks.keep(&mut self.core, op.index(), work);
        self.core.add_task();
        self.core.with_timeout(op, timeout)
    }

    /// Makes the next turn advance every task, as something has happened that may concern any of them.
    pub fn resume_tasks(&mut self) {
        self.tasks.resume(&mut self.core);
    }

    /// How many reviews there have been. Tasks tell by this that they have waited long, with no look at the clock.
    #[inline]
    pub fn reviews(&self) -> u64 {
        self.tasks.reviews
    }

    /// Makes the engine count a review soon, and then advance every task.
    #[inline]
    pub fn request_review(&mut self) {
        let delay = || REVIEW_DELAY + REVIEW_DELAY_PER_TASK * self.tasks.suspended.len() as u32;
        self.core.reactor.timers.review_after(Review::Tasks, delay);
    }
}

pub fn advance_all(engine: &mut Engine, is_owner: bool) {
    engine.tasks.wake(&mut engine.core);
    for _ in 0..engine.tasks.awake.len() {
        let Some((index, mut work)) = engine.tasks.awake.pop_front() else { return };
        let Some(result) = work.task().advance(engine, is_owner) else {
            engine.tasks.keep(&mut engine.core, index, work);
            continue;
        };
        work.release(&mut engine.core);
        match result.map(|len| engine.core.ops[index].status.len = len) {
            Ok(()) => engine.core.complete(index),
            Err(error) => engine.core.fail(index, error),
        }
    }
}

/// Tells a task that its time has run out. True if it ends by itself.
pub fn expire(engine: &mut Engine, index: usize, timeout: Duration) -> bool {
    let Some(mut work) = engine.tasks.take(index) else { return false };
    let ends_itself = work.task().expire(engine, timeout);
    engine.tasks.awake.push_front((index, work));
    engine.core.reactor.note_activity();
    ends_itself
}

pub fn withdraw(engine: &mut Engine, index: usize) {
    if let Some(mut work) = engine.tasks.take(index) {
        work.task().withdraw(engine);
        work.release(&mut engine.core);
    }
}
