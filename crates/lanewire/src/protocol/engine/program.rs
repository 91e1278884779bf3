//! A plan's steps, and how the engine walks through them.

use super::{Engine, Task};
use crate::{
    error::{Result, ensure},
    protocol::ops::OpId,
    wire::status::Wait,
};

/// Starts a step's operation. It gets the number of the run, which counts from 1.
type PlanStep = Box<dyn Fn(&mut Engine, u64) -> OpId + Send>;

/// Steps that run one after another.
#[derive(Default)]
struct Sequence {
    steps: Vec<PlanStep>,
    next: usize,
    pending: Option<OpId>,
}

/// A plan as the engine runs it: sequences that advance independently.
#[derive(Default)]
pub struct Program {
    queues: Vec<Sequence>,
    runs: u64,
    moved: usize,
    /// Whether a step depends on the number of the run, and whether the last run has not succeeded.
    counts_runs: bool,
    is_unfinished: bool,
}

impl Program {
    pub fn add_queue(&mut self) {
        self.queues.push(Sequence::default());
    }

    /// Appends a step to the last queue.
    pub fn add_step(&mut self, step: impl Fn(&mut Engine, u64) -> OpId + Send + 'static) {
        self.queues.last_mut().expect("a queue is added before its steps").steps.push(Box::new(step));
    }

    /// Declares that a step depends on the number of the run.
    pub fn count_runs(&mut self) {
        self.counts_runs = true;
    }

    pub fn rewind(&mut self) -> Result<()> {
        ensure!(
            !(self.counts_runs && self.is_unfinished),
            "this plan's last run failed, so `wait_counter_each` is out of step; make a new plan with a new counter"
        );
        (self.runs, self.moved, self.is_unfinished) = (self.runs + 1, 0, true);
        self.queues.iter_mut().for_each(|queue| (queue.next, queue.pending) = (0, None));
        Ok(())
    }
}

impl Sequence {
    /// Gives the bytes of the steps that have ended.
    fn advance(&mut self, engine: &mut Engine, run: u64) -> Result<usize> {
        let mut moved = 0;
        loop {
            if let Some(op) = self.pending.take_if(|op| engine.is_done(*op)) {
                moved += engine.collect(op)?.len;
            }
            let Some(step) = self.steps.get(self.next).filter(|_| self.pending.is_none()) else {
                return Ok(moved);
            };
            (self.next, self.pending) = (self.next + 1, Some(step(engine, run)));
        }
    }
}

impl Task for Program {
    fn describe(&self) -> Wait {
        Wait { operation: "plan".into(), ..Wait::default() }
    }

    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        match self.queues.iter_mut().map(|queue| queue.advance(engine, self.runs)).sum::<Result<usize>>() {
            Ok(moved) => self.moved += moved,
            Err(error) => {
                self.withdraw(engine);
                return Some(Err(error));
            }
        }
        self.is_unfinished = self.queues.iter().any(|queue| queue.pending.is_some());
        (!self.is_unfinished).then_some(Ok(self.moved))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.queues.iter().filter_map(|queue| queue.pending).for_each(visit);
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.queues.iter_mut().filter_map(|queue| queue.pending.take()).for_each(|op| engine.abandon(op));
    }
}
