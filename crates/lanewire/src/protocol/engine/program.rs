//! A plan's steps, and how the engine walks through them.

use std::time::Duration;

use super::{Engine, Task};
use crate::{
    error::Result,
    memory::Span,
    message::{Endpoint, Envelope, Filter},
    protocol::{ops::OpId, tagged::Sink},
    region::{CounterView, Remote},
    wire::access::Action,
};

pub enum PlanStep {
    Put {
        remote: Remote,
        action: Action,
        source: Span,
    },
    Get {
        remote: Remote,
        action: Action,
        operands: Span,
        sink: Span,
    },
    Send {
        to: Endpoint,
        envelope: Envelope,
        source: Span,
    },
    Receive {
        filter: Filter,
        sink: Span,
    },
    /// With `grows`, the n-th run waits for n times the value.
    Wait {
        view: CounterView,
        value: u64,
        grows: bool,
        from: Endpoint,
        timeout: Option<Duration>,
    },
}

/// Steps that run one after another.
#[derive(Default)]
pub struct Sequence {
    pub steps: Vec<PlanStep>,
    next: usize,
    pending: Option<OpId>,
}

/// A plan as the engine runs it: sequences that advance independently.
#[derive(Default)]
pub struct Program {
    pub queues: Vec<Sequence>,
    runs: u64,
    moved: usize,
}

impl Program {
    pub fn rewind(&mut self) {
        (self.runs, self.moved) = (self.runs + 1, 0);
        self.queues.iter_mut().for_each(|queue| (queue.next, queue.pending) = (0, None));
    }
}

impl PlanStep {
    fn start(&self, engine: &mut Engine, run: u64) -> OpId {
        match self {
            Self::Put { remote, action, source } => engine.start_put(remote, *action, source.clone(), true),
            Self::Get { remote, action, operands, sink } => {
                engine.start_get(remote, *action, operands.clone(), sink.clone(), true)
            }
            Self::Send { to, envelope, source } => engine.start_tagged(*to, envelope, source.clone()),
            Self::Receive { filter, sink } => {
                engine.start_receive(&filter.pattern, Sink::Span(sink.clone()), filter.timeout)
            }
            &Self::Wait { ref view, value, grows, from, timeout } => {
                engine.start_watch(view, if grows { value.saturating_mul(run) } else { value }, from, timeout)
            }
        }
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
            (self.next, self.pending) = (self.next + 1, Some(step.start(engine, run)));
        }
    }
}

impl Task for Program {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        match self.queues.iter_mut().map(|queue| queue.advance(engine, self.runs)).sum::<Result<usize>>() {
            Ok(moved) => self.moved += moved,
            Err(error) => {
                self.withdraw(engine);
                return Some(Err(error));
            }
        }
        self.queues.iter().all(|queue| queue.pending.is_none()).then_some(Ok(self.moved))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.queues.iter().filter_map(|queue| queue.pending).for_each(visit);
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.queues.iter_mut().filter_map(|queue| queue.pending.take()).for_each(|op| engine.abandon(op));
    }
}
