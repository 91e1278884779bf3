//! Runs a collective that consists of one script.

use super::{
    combine::Fold,
    executor::{Executor, Workspace},
    group::Members,
    supervised::CollectiveBody,
};
use crate::{
    error::Result,
    memory::Element,
    protocol::{Engine, OpId},
};

pub struct Runner<C, T> {
    executor: Executor<C, T>,
    pub workspace: Box<Workspace>,
    /// How many times a receive may poll before it becomes an operation. Only the first `advance` spins.
    spins: Option<u32>,
}

impl<C: Fold<T>, T: Element> Runner<C, T> {
    /// The workspace must hold the script, and have [room](Workspace::reserve) for it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(executor: Executor<C, T>, mut workspace: Box<Workspace>, spins: Option<u32>) -> Self {
        workspace.rewind(executor.id.tag);
        Self { executor, workspace, spins }
    }
}

impl<C: Fold<T>, T: Element> CollectiveBody for Runner<C, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>> {
        let has_ended =
            self.executor.run(&mut self.workspace, members, engine, is_owner, self.spins.take())?;
        Ok(has_ended.then(|| self.executor.finish(members, engine)))
    }

    fn step(&self) -> usize {
        self.workspace.step()
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.workspace.awaited(visit);
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.workspace.abandon(engine);
    }
}
