//! Runs a long collective, several segments at a time.
//!
//! Each *stage* runs the script of one segment after another, with a tag and slots of its own. So one segment can cross the
//! network while the next is reduced. The slots belong to the group, whose long collectives therefore take turns.

use std::{mem, sync::Arc};

use super::{
    arguments::Arguments,
    cell::EngineCell,
    combine::Fold,
    executor::{Executor, Workspace},
    group::Members,
    placement::{Discovery, Placement, SLOT},
    script::Segments,
    supervised::CollectiveBody,
};
use crate::{
    error::Result,
    memory::Element,
    protocol::{Engine, OpId},
    wire::collective::{MAX_STAGES, in_stage},
};

/// What a group's long collectives share. It belongs to the program's handles of the group, so its memory goes with the last.
#[derive(Default)]
pub struct Pipelines {
    /// How many have been started, and how many have ended.
    started: u64,
    ended: u64,
    /// The collective whose turn it is has taken it.
    placement: Option<Placement>,
}

pub struct Pipeline<C, T> {
    shared: Arc<EngineCell<Pipelines>>,
    turn: u64,
    executor: Executor<C, T>,
    arguments: Arguments,
    state: State,
}

enum State {
    Queued,
    /// The group's first long collective finds out where the members are.
    Discovering(Box<Discovery>),
    Running(Running),
}

struct Running {
    placement: Placement,
    segments: Segments,
    /// The segment of each stage that is used, which is past the last once that stage has ended.
    current: [usize; MAX_STAGES],
    stages: usize,
}

impl<C: Fold<T>, T: Element> Pipeline<C, T> {
    pub fn new(
        engine: &mut Engine,
        shared: Arc<EngineCell<Pipelines>>,
        executor: Executor<C, T>,
        arguments: Arguments,
    ) -> Self {
        let started = &mut shared.get(engine).started;
        let turn = mem::replace(started, *started + 1);
        Self { shared, turn, executor, arguments, state: State::Queued }
    }

    /// The placement, once it is known and the earlier collectives have ended.
    fn take_turn(&mut self, members: &Members, engine: &mut Engine) -> Result<Option<Placement>> {
        if self.turn == 0 && matches!(self.state, State::Queued) {
            let discovery =
                Discovery::new(members, engine, self.executor.id, self.executor.element_type.clone());
            self.state = State::Discovering(Box::new(discovery));
        }
        if let State::Discovering(discovery) = &mut self.state {
            return discovery.advance(members, engine);
        }
        let shared = self.shared.get(engine);
        Ok(shared.placement.take_if(|_| shared.ended == self.turn))
    }
}

impl Running {
    fn new(placement: Placement, arguments: &Arguments, members: &Members, tag: u64) -> Result<Self> {
        let segments = Segments::new(arguments, &placement.hosts, members.size, SLOT);
        // Within a host, more stages would only take more of the caches.
        let stages = segments.count.min(if placement.hosts.len() == 1 { 2 } else { MAX_STAGES });
        let mut running = Self { placement, segments, current: std::array::from_fn(|stage| stage), stages };
        (0..stages).try_for_each(|stage| running.write(stage, arguments, members, tag)).map(|()| running)
    }

    fn write(&mut self, stage: usize, arguments: &Arguments, members: &Members, tag: u64) -> Result<()> {
        let Placement { hosts, workspaces } = &mut self.placement;
        let workspace = &mut workspaces[stage];
        self.segments.write(
            workspace.script.rewrite(members.rank, members.size),
            arguments,
            hosts,
            self.current[stage],
        );
        workspace.rewind(in_stage(tag, stage));
        workspace.reserve()
    }

    fn workspaces(&self) -> &[Workspace] {
        &self.placement.workspaces[..self.stages]
    }
}

impl<C: Fold<T>, T: Element> CollectiveBody for Pipeline<C, T> {
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        let tag = self.executor.id.tag;
        if !matches!(self.state, State::Running(_)) {
            let Some(placement) = self.take_turn(members, engine)? else { return Ok(None) };
            self.state = State::Running(Running::new(placement, &self.arguments, members, tag)?);
        }
        let State::Running(running) = &mut self.state else { return Ok(None) };
        let count = running.segments.count;
        for stage in 0..running.stages {
            while running.current[stage] < count
                && self.executor.run(
                    &mut running.placement.workspaces[stage],
                    members,
                    engine,
                    is_owner,
                    None,
                )?
            {
                running.current[stage] += running.stages;
                if running.current[stage] < count {
                    running.write(stage, &self.arguments, members, tag)?;
                }
            }
        }
        if running.current[..running.stages].iter().any(|&segment| segment < count) {
            return Ok(None);
        }
        if let State::Running(running) = mem::replace(&mut self.state, State::Queued) {
            let shared = self.shared.get(engine);
            (shared.ended, shared.placement) = (shared.ended + 1, Some(running.placement));
        }
        Ok(Some(self.executor.finish(members, engine)))
    }

    fn step(&self) -> usize {
        match &self.state {
            State::Queued => 0,
            State::Discovering(discovery) => discovery.step(),
            State::Running(running) => {
                let steps: usize = running.workspaces().iter().map(Workspace::step).sum();
                (running.current.iter().sum::<usize>() << 32) + steps
            }
        }
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        match &self.state {
            State::Queued => {}
            State::Discovering(discovery) => discovery.workspace.awaited(visit),
            State::Running(running) => {
                running.workspaces().iter().for_each(|workspace| workspace.awaited(visit))
            }
        }
    }

    fn abandon(&mut self, engine: &mut Engine) {
        match &mut self.state {
            State::Queued => {}
            State::Discovering(discovery) => discovery.workspace.abandon(engine),
            State::Running(running) => {
                running.placement.workspaces.iter_mut().for_each(|it| it.abandon(engine))
            }
        }
    }
}
