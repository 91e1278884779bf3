//! One step of a halo, as a task of the engine: all puts and waits side by side, and then the copies.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Group, group::Members};
use crate::{
    api::{Region, Request, Worker, target_of},
    error::Result,
    memory::{Element, Layout, Span},
    protocol::{Engine, OpId, Program, Sequence, Step, Task},
    region::{Remote, Tally},
    wire::access::Action,
};

/// One face's part in a step.
pub struct Leg {
    pub number: usize,
    pub remote: Remote,
    /// The neighbour's face has landed once this counter is `due`.
    pub landed: Tally,
    pub due: u64,
    pub slot: usize,
    pub len: usize,
}

pub struct Exchange {
    group: Group,
    /// Letting go of it frees the halo for the next step.
    region: Option<Arc<Region>>,
    /// They keep their counters alive, should the halo be dropped.
    legs: Vec<Leg>,
    program: Program,
    /// Each slot, and where it is copied to.
    copies: Vec<(Span, Span)>,
}

impl Exchange {
    pub fn new(group: Group, region: Arc<Region>, legs: Vec<Leg>) -> Self {
        Self { group, region: Some(region), legs, program: Program::default(), copies: Vec::new() }
    }

    /// Starts on an array, whose `ghosts` go by face.
    pub fn start_on_array<T: Element, B>(self, worker: &mut Worker, array: B, ghosts: &[Layout]) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, array, |array| {
            // SAFETY: the request keeps the array in place.
            let all = unsafe { target_of(array) };
            ghosts.iter().map(|ghost| Ok((all.clone(), all.clone().select(ghost)?))).collect()
        })
    }

    /// Starts on the outgoing and the incoming slices of an owner, each by face.
    pub fn start_on_slices<T: Element, B: Send + 'static>(
        self,
        worker: &mut Worker,
        owner: B,
        slices: fn(&mut B) -> [&mut Vec<Vec<T>>; 2],
    ) -> Request<B> {
        self.start(worker, owner, |owner| {
            let [outgoing, incoming] = slices(owner);
            // SAFETY: the request keeps their owner in place.
            Ok(outgoing
                .iter_mut()
                .zip(incoming)
                .map(|(from, to)| unsafe { (target_of(from), target_of(to)) })
                .collect())
        })
    }

    /// `spans` gives each face's source and sink, which lie in the buffer.
    fn start<B: Send + 'static>(
        mut self,
        worker: &mut Worker,
        buffer: B,
        spans: impl FnOnce(&mut B) -> Result<Vec<(Span, Span)>>,
    ) -> Request<B> {
        Request::try_start(worker.enter(), buffer, |turn, buffer| {
            let (engine, timeout) = (&mut *turn.engine, self.group.timeout);
            self.group.members.check(engine)?;
            // The step has been counted, so the neighbours must not wait for it.
            let described = spans(buffer).and_then(|spans| self.describe(&spans));
            described.map_err(|error| self.group.members.fail(engine, error))?;
            let first = self.advance(engine, true);
            engine.pump_all();
            Ok(match first {
                Some(result) => engine.task_ended(result),
                None => turn.start_owned(Box::new(self), timeout),
            })
        })
    }

    fn describe(&mut self, spans: &[(Span, Span)]) -> Result<()> {
        let region = self.region.as_ref().expect("it is let go once the task has ended");
        for &Leg { number, ref remote, ref landed, due, slot, len } in &self.legs {
            let (source, sink) = spans[number].clone();
            // SAFETY: the bytes were located in the region, which the task keeps.
            self.copies.push((unsafe { Span::new(region.backing.locate(slot, len)?, len) }.shared(), sink));
            let wait = Step::Wait {
                gauge: landed.gauge(),
                value: due,
                grows: false,
                from: remote.peer,
                timeout: None,
            };
            for step in [Step::Put { remote: remote.clone(), action: Action::Copy, source }, wait] {
                let mut queue = Sequence::default();
                queue.steps.push(step);
                self.program.queues.push(queue);
            }
        }
        self.program.rewind();
        Ok(())
    }
}

impl Task for Exchange {
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        let result = match self.program.advance(engine, is_owner) {
            Some(Ok(_)) => {
                self.copies.iter().for_each(|(slot, sink)| slot.copy_into(0, slot.len(), sink, 0));
                Ok(self.copies.iter().map(|(slot, _)| slot.len()).sum())
            }
            Some(Err(error)) => Err(self.group.members.fail(engine, error)),
            None => {
                let error = self.group.members.check(engine).err()?;
                self.program.withdraw(engine);
                Err(error)
            }
        };
        self.region = None;
        Some(result)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.program.awaited(visit);
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.program.withdraw(engine);
        self.group.members.fail(engine, Members::withdrawn());
        self.region = None;
    }
}
