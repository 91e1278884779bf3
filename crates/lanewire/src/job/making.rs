//! The operations that create a group, a torus or a halo. Most are an allgather of every member's contribution, from which each
//! member builds its own object.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc, time::Duration};

use super::{
    ElementType, Group,
    combine::Nothing,
    executor::{Buffers, Executor, Workspace},
    group::Members,
    runner::Runner,
    supervised::Supervised,
};
use crate::{
    api::{EngineGuard, Failed, Request, Worker},
    error::Result,
    message::Status,
    protocol::{Engine, OpId, Task},
    wire::collective::CollectiveKind,
};

/// A gather of this many bytes grows the links' buffers noticeably. Programs seldom repeat it, so those are then freed.
const LONG_GATHER: usize = 4 << 10;

/// Builds the object from every member's contribution, in rank order. It may run on any thread.
pub type Make<M> = Box<dyn FnOnce(&mut Engine, &[&[u64]]) -> Result<M> + Send>;

/// The buffer of a request that creates a group, a torus or a halo. It holds that object once the request has
/// succeeded.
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

    /// The object that was created.
    ///
    /// # Panics
    /// If this is the buffer of a [`Failed`].
    #[track_caller]
    pub fn into_inner(self) -> T {
        self.0.expect("a request that failed has made nothing")
    }
}

/// As a [`Task`], but it ends with an object.
pub trait Maker<M>: Send {
    fn advance(&mut self, engine: &mut Engine) -> Option<Result<M>>;

    fn awaited(&self, visit: &mut dyn FnMut(OpId));

    fn expire(&mut self, _engine: &mut Engine, _timeout: Duration) -> bool {
        false
    }

    fn withdraw(&mut self, engine: &mut Engine);
}

/// The task that runs a maker, and puts its object into the request.
struct Making<M> {
    maker: Box<dyn Maker<M>>,
    /// Points into the request, which keeps it in place until the task has ended.
    made: *mut Made<M>,
}

// SAFETY: the value behind the pointer is `Send`.
unsafe impl<M: Send> Send for Making<M> {}

impl<M: Send> Task for Making<M> {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        // SAFETY: nobody else uses the request's buffer until the task has ended.
        Some(self.maker.advance(engine)?.map(|made| unsafe { *self.made = Made(Some(made)) }).map(|()| 0))
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.maker.awaited(visit);
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        self.maker.expire(engine, timeout)
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.maker.withdraw(engine);
    }
}

pub fn start_maker<M: Send + 'static>(
    worker: &mut Worker,
    timeout: Option<Duration>,
    begin: impl FnOnce(&mut EngineGuard<'_>) -> Result<Box<dyn Maker<M>>>,
) -> Request<Made<M>> {
    Request::try_start(worker.enter(), Made::empty(), |guard, made| {
        let maker = begin(guard)?;
        Ok(guard.launch(Making { maker, made }, timeout))
    })
}

/// A maker whose object is another maker, which then takes its place.
pub enum Then<M> {
    First(Box<dyn Maker<Box<dyn Maker<M>>>>),
    Second(Box<dyn Maker<M>>),
}

impl<M> Maker<M> for Then<M> {
    fn advance(&mut self, engine: &mut Engine) -> Option<Result<M>> {
        match self {
            Self::First(first) => match first.advance(engine)? {
                Ok(second) => *self = Self::Second(second),
                Err(error) => return Some(Err(error)),
            },
            Self::Second(second) => return second.advance(engine),
        }
        self.advance(engine)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        match self {
            Self::First(first) => first.awaited(visit),
            Self::Second(second) => second.awaited(visit),
        }
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        match self {
            Self::First(first) => first.expire(engine, timeout),
            Self::Second(second) => second.expire(engine, timeout),
        }
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        match self {
            Self::First(first) => first.withdraw(engine),
            Self::Second(second) => second.withdraw(engine),
        }
    }
}

/// Gathers the contributions, and then builds the object.
struct Gathering<M> {
    gather: Supervised<Arc<Members>, Runner<Nothing, u64>>,
    /// The collective's number, if it is a split. Other members may complete a split that fails here, and
    /// must then be told.
    split: Option<u64>,
    /// The runner points into both.
    own: Vec<u64>,
    all: Vec<u64>,
    make: Option<Make<M>>,
}

impl<M> Gathering<M> {
    fn end(&mut self, engine: &mut Engine, has_failed: bool) {
        if let Some(number) = self.split {
            if has_failed {
                self.gather.members.report_failed_split(engine, number);
            }
            engine.end_split();
        }
    }
}

impl<M> Maker<M> for Gathering<M> {
    fn advance(&mut self, engine: &mut Engine) -> Option<Result<M>> {
        let (gathered, make) = (self.gather.advance(engine, false)?, self.make.take()?);
        let has_failed = gathered.is_err();
        let made = gathered.and_then(|_| make(engine, &self.all.chunks(self.own.len()).collect::<Vec<_>>()));
        if size_of_val(&*self.all) >= LONG_GATHER {
            self.gather.members.trim_links(engine);
        }
        self.end(engine, has_failed);
        Some(made)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.gather.awaited(visit);
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        self.gather.expire(engine, timeout)
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.gather.withdraw(engine);
        self.make = None;
        self.end(engine, true);
    }
}

impl Group {
    /// Begins a collective that creates an object. `begin` gets the collective's number, and returns this member's
    /// contribution, which must not be empty, and the function that builds the object. If `begin` fails, the collective is refused.
    pub(super) fn begin_making<M: 'static>(
        &self,
        engine: &mut Engine,
        kind: CollectiveKind,
        element: ElementType,
        begin: impl FnOnce(&mut Engine, u64) -> Result<(Vec<u64>, Make<M>)>,
    ) -> Result<Box<dyn Maker<M>>> {
        let number = self.members.ledger.get(engine).started;
        let (own, make) =
            begin(engine, number).inspect_err(|error| self.members.refuse(engine, &error.to_string()))?;
        let (mut all, mut workspace) = (vec![0; own.len() * self.size()], Box::<Workspace>::default());
        workspace.script.rewrite(self.rank(), self.size()).allgather(|rank| rank * size_of_val(&*own));
        let id = self.members.begin(engine, kind, kind.call(element.code(), 0), false);
        let is_split = !matches!(kind, CollectiveKind::Halo | CollectiveKind::Admit);
        let split = (is_split && !self.members.has_failed(engine, number)).then_some(number);
        if split.is_some() {
            engine.begin_split();
        }
        let buffers = Buffers { input: &own[..], output: ptr::from_mut(&mut *all) };
        // SAFETY: the maker keeps both vectors, and reads them only once the runner has ended.
        let runner = Runner::new(unsafe { Executor::new(id, element, Nothing, buffers) }, workspace, None);
        let gather = Supervised::new(self.members.clone(), kind, number, runner);
        Ok(Box::new(Gathering { gather, split, own, all, make: Some(make) }))
    }

    /// Starts the maker that `begin` gives, as a collective of this group.
    pub(super) fn start_making<M: Send + 'static>(
        &self,
        worker: &mut Worker,
        begin: impl FnOnce(&mut Engine) -> Result<Box<dyn Maker<M>>>,
    ) -> Request<Made<M>> {
        start_maker(worker, self.timeout, |guard| {
            self.members.check_worker(guard.owner_state.id)?;
            begin(&mut guard.engine)
        })
    }
}

/// Takes the created object out of a request's outcome.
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
