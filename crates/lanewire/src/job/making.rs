//! The collectives that make something: a group, a torus or a halo. Each member gives a card, and makes its
//! part from all the cards.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use super::{
    Group,
    combine::Nothing,
    group::Members,
    runner::{Buffers, Runner, Workspace},
};
use crate::{
    api::{Failed, Request, Worker},
    error::Result,
    message::Status,
    protocol::{Engine, OpId, Task},
};

/// Takes every member's card in the order of their ranks, or the failure to get them. It runs once, on any thread.
pub type Make<M> = Box<dyn FnOnce(&mut Engine, Result<Vec<&[u64]>>) -> Result<M> + Send>;

/// Where a request puts the group, torus or halo that it makes.
///
/// ```
/// let mut job = lanewire::Job::from_env()?;
/// let request = job.world()?.start_split(&mut job, 0, 0);
/// let group = job.wait(request)?.1.into_inner();
/// assert_eq!(group.size(), job.size());
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Debug)]
pub struct Made<T>(Option<T>);

impl<T> Made<T> {
    pub(crate) fn empty() -> Self {
        Self(None)
    }

    /// What was made.
    ///
    /// # Panics
    /// If this is the buffer of a [`Failed`].
    #[track_caller]
    pub fn into_inner(self) -> T {
        self.0.expect("a request that failed has made nothing")
    }
}

struct Making<M> {
    runner: Runner<Arc<Members>, Nothing, u64>,
    /// The runner points into both.
    own: Vec<u64>,
    all: Vec<u64>,
    make: Option<Make<M>>,
    /// In the request, which keeps it in place until the task has ended.
    made: *mut Made<M>,
}

// SAFETY: what the pointer leads to may be sent.
unsafe impl<M: Send> Send for Making<M> {}

impl<M: Send> Task for Making<M> {
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        let gathered = self.runner.advance(engine, is_owner)?;
        let made = self.make.take()?(engine, gathered.map(|_| self.all.chunks(self.own.len()).collect()));
        // SAFETY: nobody else uses the request's buffer until the task has ended.
        Some(made.map(|made| unsafe { *self.made = Made(Some(made)) }).map(|()| 0))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.runner.awaited(visit);
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.runner.withdraw(engine);
        drop(self.make.take().map(|make| make(engine, Err(Members::withdrawn()))));
    }
}

impl Group {
    /// `begin` gives this member's card, which is not empty, and what to make of all.
    pub(super) fn start_making<M: Send + 'static>(
        &self,
        worker: &mut Worker,
        begin: impl FnOnce(&mut Engine) -> Result<(Vec<u64>, Make<M>)>,
    ) -> Request<Made<M>> {
        Request::try_start(worker.enter(), Made::empty(), |turn, made| {
            self.members.check_worker(turn.side.id)?;
            let (own, make) = begin(&mut turn.engine)?;
            let (mut all, mut workspace) = (vec![0; own.len() * self.size()], Box::<Workspace>::default());
            workspace.script.reset(self.rank(), self.size());
            workspace.script.allgather(|rank| rank * size_of_val(&*own));
            let buffers = Buffers { input: &own, output: ptr::from_mut(&mut *all) };
            // SAFETY: the task keeps both vectors, and reads them only once the runner has ended.
            let runner = unsafe { Runner::new(self.members.clone(), Nothing, workspace, buffers, None) }?;
            let mut task = Box::new(Making { runner, own, all, make: Some(make), made });
            Ok(match task.advance(&mut turn.engine, true) {
                Some(result) => turn.engine.task_ended(result),
                None => turn.start_owned(task, self.timeout),
            })
        })
    }
}

/// What a request has made.
pub fn made<M>(outcome: Result<(Status, Made<M>), Failed<Made<M>>>) -> Result<M> {
    Ok(outcome?.1.into_inner())
}

pub fn wait_until_made<M: Send + 'static>(
    worker: &mut Worker,
    start: impl FnOnce(&mut Worker) -> Request<Made<M>>,
) -> Result<M> {
    let request = start(worker);
    made(worker.wait(request))
}
