//! Ordered subsets of a job.

use std::{
    fmt,
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use super::{ElementType, cell::EngineCell, ledger::Ledger};
use crate::{
    api::Worker,
    error::{Error, Result},
    memory::Element,
    message::{Endpoint, Pattern},
    protocol::{Engine, FIRST_RESERVED, Topic},
    redaction::impl_debug,
};

/// The world group uses the first of the reserved channels.
pub const WORLD_CHANNEL: u32 = FIRST_RESERVED;
/// The most ranks that an error names.
const MAX_NAMED_RANKS: usize = 32;
pub const WRONG_WORKER: &str = "this group belongs to another worker";

/// Ranks that take part in collectives together. Clones are the same group.
///
/// Every member must start the same collectives in the same order, with the same operation, root, [element
/// type](ElementType) and length. Otherwise every member gets an error that names the difference, at the
/// latest in the next collective.
///
/// If a collective fails at any member, or is refused there because of its arguments, it fails at all
/// members, and so does every later collective. Thus no member waits for a rank that has given up. Other
/// groups and point-to-point messages are not affected.
///
/// ```
/// # use lanewire::Operation;
/// let mut job = lanewire::Job::from_env()?;
/// let world = job.world()?;
///
/// let mut sum = [job.rank() + 1];
/// world.allreduce(&mut job, &mut sum, Operation::Sum)?;
/// assert_eq!(sum, [job.size() * (job.size() + 1) / 2]);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    pub(super) members: Arc<Members>,
    pub(super) timeout: Option<Duration>,
    element: Option<ElementType>,
}

/// A group's membership and its state at this rank. All clones of the [`Group`] share it.
pub struct Members {
    pub worker: u64,
    pub endpoints: Arc<[Endpoint]>,
    pub rank: usize,
    pub channel: u32,
    pub job: Arc<JobMembers>,
    pub ledger: EngineCell<Ledger>,
    /// The endpoints with their ranks, sorted for look-up. It is built lazily, as only control messages and
    /// errors need it.
    ranks: OnceLock<Vec<(Endpoint, usize)>>,
}

/// What all groups of a job share at one rank.
pub struct JobMembers {
    pub endpoints: Arc<[Endpoint]>,
    pub rank: usize,
    /// The next unused channel in this rank's share of the job's channels.
    pub next_channel: AtomicU64,
}

impl JobMembers {
    pub fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.endpoints.iter().position(|&other| other == endpoint)
    }
}

impl Group {
    pub(super) fn world(engine: &mut Engine, endpoints: Arc<[Endpoint]>, rank: usize) -> Self {
        let next_channel = AtomicU64::new(u64::from(WORLD_CHANNEL) + 1 + rank as u64);
        let job = Arc::new(JobMembers { endpoints: endpoints.clone(), rank, next_channel });
        Self::new(engine, job, endpoints, rank, WORLD_CHANNEL, None)
    }

    /// The subgroup of these ranks, which must include this one. A failure of its split is reported on `topic`.
    pub(super) fn child(&self, engine: &mut Engine, ranks: &[usize], channel: u32, topic: Topic) -> Self {
        let rank = ranks.iter().position(|&rank| rank == self.rank()).unwrap_or_default();
        let endpoints = ranks.iter().map(|&rank| self.peers()[rank]).collect();
        let child = Self::new(engine, self.members.job.clone(), endpoints, rank, channel, Some(topic));
        Self { timeout: self.timeout, ..child }
    }

    fn new(
        engine: &mut Engine,
        job: Arc<JobMembers>,
        endpoints: Arc<[Endpoint]>,
        rank: usize,
        channel: u32,
        split_topic: Option<Topic>,
    ) -> Self {
        let worker = engine.core.reactor.address().worker;
        let (ledger, ranks) = (EngineCell::new(worker, Ledger::new()), OnceLock::new());
        let members = Arc::new(Members { worker, endpoints, rank, channel, job, ledger, ranks });
        engine.add_group(channel, split_topic, members.clone());
        Self { members, timeout: None, element: None }
    }

    /// This process's rank in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.endpoints.len()
    }

    /// The members' endpoints, in order.
    pub fn peers(&self) -> &[Endpoint] {
        &self.members.endpoints
    }

    /// The same group, whose collectives fail with `TimedOut` if they take longer than this. The error names
    /// the ranks that did not join the collective. If one of them is stopped, finding that out takes another
    /// 250 ms to 1 s.
    #[must_use = "the timeout applies only to the group that this gives"]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// The same group, whose collectives treat their slices as elements of this type when members compare
    /// their calls. It is for typed data that is passed as bytes. Reductions always use the type that they
    /// compute with.
    #[must_use = "the type applies only to the group that this gives"]
    pub fn with_element_type(&self, element: ElementType) -> Self {
        Self { members: self.members.clone(), timeout: self.timeout, element: Some(element) }
    }

    /// Refuses this member's next collective. That one and all later ones fail at every member with
    /// `Rejected`, and the error has this rank and the reason. Collectives that this member has already
    /// started continue.
    ///
    /// Use it when the program cannot make a call that the other members wait for. It never blocks, and any
    /// thread may call it.
    pub fn refuse(&self, reason: impl fmt::Display) {
        self.members.post_refusal(reason.to_string());
    }

    /// Refuses the next collective because of this error, and returns the error.
    #[cold]
    pub(super) fn refused(&self, worker: &mut Worker, error: Error) -> Error {
        self.refuse(&error);
        // Entering the engine sends the report now, in case the program exits next.
        drop(worker.enter());
        error
    }

    #[inline(always)]
    pub(super) fn element_type<T: Element>(&self) -> ElementType {
        self.element.clone().unwrap_or_else(ElementType::of::<T>)
    }
}

impl_debug!(Group, |self| { rank: self.rank(), size: self.size(), .. });

impl Members {
    /// Refuses a collective that is called with a worker other than the group's.
    #[inline]
    pub fn check_worker(self: &Arc<Self>, worker: u64) -> Result<()> {
        if worker == self.worker {
            return Ok(());
        }
        self.post_refusal(WRONG_WORKER.into());
        Err(Error::invalid(WRONG_WORKER))
    }

    #[inline]
    pub fn pattern(&self, rank: usize, tag: u64) -> Pattern {
        Pattern { tag, mask: u64::MAX, source: self.endpoints[rank], channel: self.channel }
    }

    pub fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        let ranks = self.ranks.get_or_init(|| {
            let mut ranks: Vec<_> = self.endpoints.iter().copied().zip(0..).collect();
            ranks.sort_unstable();
            ranks
        });
        ranks.binary_search_by_key(&endpoint, |&(endpoint, _)| endpoint).ok().map(|at| ranks[at].1)
    }

    /// Names members for an error, by their ranks in the group, and also by their ranks in the job if those
    /// differ.
    pub fn name(&self, ranks: &[usize]) -> String {
        let named = &ranks[..ranks.len().min(MAX_NAMED_RANKS)];
        let list = |numbers: &[usize]| {
            let mut words: Vec<_> = numbers.iter().map(usize::to_string).collect();
            words.extend(
                (ranks.len() > MAX_NAMED_RANKS).then(|| format!("{} more", ranks.len() - MAX_NAMED_RANKS)),
            );
            match &words[..] {
                [first @ .., last] if !first.is_empty() => format!("ranks {} and {last}", first.join(", ")),
                _ => format!("rank {}", words.concat()),
            }
        };
        let in_job: Vec<_> =
            named.iter().filter_map(|&rank| self.job.rank_of(self.endpoints[rank])).collect();
        if in_job == named { list(named) } else { format!("{} (the job's {})", list(named), list(&in_job)) }
    }
}
