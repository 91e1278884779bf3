//! Ordered subsets of a job.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::HashMap;

use super::{
    ElementType, cell::EngineCell, ledger::Ledger, pipeline::Pipelines, roster::Roster, sequence::Sequence,
};
use crate::{
    api::Worker,
    error::{Error, Result, ensure},
    memory::Element,
    message::Endpoint,
    protocol::{Engine, FIRST_RESERVED, Topic},
    redaction::impl_debug,
};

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
    pub(super) pipelines: Arc<EngineCell<Pipelines>>,
    pub(super) timeout: Option<Duration>,
    element: Option<ElementType>,
}

/// A member of a group that is not the whole job.
#[derive(Clone, Copy)]
pub struct Member {
    pub roster_rank: u32,
    /// The channel on which it receives the group's messages.
    pub channel: u32,
}

/// The fields of each [`Member`], by rank.
struct List {
    roster_ranks: Sequence,
    channels: Sequence,
}

/// A group's membership and its state at this rank. All clones of the [`Group`] share it.
pub struct Members {
    pub worker: u64,
    /// It is the same at every member, and differs between groups.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    /// This member's channel.
    pub channel: u32,
    pub roster: Arc<Roster>,
    /// The whole job's group needs none.
    list: Option<List>,
    pub ledger: EngineCell<Ledger>,
    /// The endpoint and the channel of each member that has been addressed.
    routes: EngineCell<HashMap<usize, (Endpoint, u32)>>,
    /// The ranks, sorted by their ranks in the roster. It is built lazily, as only control messages and errors need it,
    /// and only if the list is irregular.
    sorted: OnceLock<Vec<u32>>,
}

impl Group {
    pub(super) fn world(engine: &mut Engine, roster: Arc<Roster>) -> Self {
        Self::new(engine, 1, roster, None, None)
    }

    /// The list must include this worker. A failure of the split that made the group is reported on `split_topic`.
    pub(super) fn new(
        engine: &mut Engine,
        id: u64,
        roster: Arc<Roster>,
        list: Option<Box<[Member]>>,
        split_topic: Option<Topic>,
    ) -> Self {
        let worker = engine.core.reactor.address().worker;
        let (rank, size, channel) =
            list.as_ref().map_or((roster.rank, roster.size, FIRST_RESERVED), |list| {
                let own = list.iter().position(|member| member.roster_rank as usize == roster.rank);
                own.map(|own| (own, list.len(), list[own].channel)).expect("the list includes this worker")
            });
        let (ledger, routes) =
            (EngineCell::new(worker, Ledger::new(id)), EngineCell::new(worker, HashMap::default()));
        let list = list.map(|list| List {
            roster_ranks: Sequence::new(list.iter().map(|member| member.roster_rank).collect()),
            channels: Sequence::new(list.iter().map(|member| member.channel).collect()),
        });
        let sorted = OnceLock::new();
        let members =
            Arc::new(Members { worker, id, rank, size, channel, roster, list, ledger, routes, sorted });
        engine.add_group(channel, split_topic, members.clone());
        Self {
            members,
            pipelines: Arc::new(EngineCell::new(worker, Pipelines::default())),
            timeout: None,
            element: None,
        }
    }

    /// The group of these ranks, each with its channel. It has this group's timeout.
    pub(super) fn child(
        &self,
        engine: &mut Engine,
        id: u64,
        ranks: impl Iterator<Item = (usize, u32)>,
        split_topic: Option<Topic>,
    ) -> Self {
        let list = ranks
            .map(|(rank, channel)| Member { roster_rank: self.members.roster_rank(rank) as u32, channel });
        let child = Self::new(engine, id, self.members.roster.clone(), Some(list.collect()), split_topic);
        Self { timeout: self.timeout, ..child }
    }

    /// This process's rank in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.size
    }

    /// A number that is the same at every member, and differs from that of any other group of its job. The whole job's is 1.
    pub fn id(&self) -> u64 {
        self.members.id
    }

    /// The endpoint for a member, which may be this one. It connects on first use.
    pub fn peer(&self, worker: &mut Worker, rank: usize) -> Result<Endpoint> {
        ensure!(worker.enter()?.owner_state.id == self.members.worker, "{WRONG_WORKER}");
        ensure!(rank < self.size(), "there is no rank {rank} in a group of {}", self.size());
        self.members.roster.peer(worker, self.members.roster_rank(rank))
    }

    /// The members' endpoints, in order. Each takes a look-up and some memory, which a collective spends only on the members
    /// that it addresses.
    pub fn peers(&self, worker: &mut Worker) -> Result<Vec<Endpoint>> {
        (0..self.size()).map(|rank| self.peer(worker, rank)).collect()
    }

    /// Each member's rank in the job. A group that has [admitted](Self::admit) processes has none, nor have those made from it.
    pub fn ranks_in_job(&self) -> Option<Vec<usize>> {
        let ranks = (0..self.size()).map(|rank| self.members.roster_rank(rank));
        self.members.roster.is_job.then(|| ranks.collect())
    }

    /// Gives the group's error if this member knows that it has failed. It sends nothing and never waits.
    pub fn check(&self, worker: &mut Worker) -> Result<()> {
        let guard = &mut worker.enter()?;
        ensure!(guard.owner_state.id == self.members.worker, "{WRONG_WORKER}");
        match self.members.ledger.get(&mut guard.engine).failure {
            Some(_) => Err(self.members.error_so_far(&mut guard.engine)),
            None => Ok(()),
        }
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
        Self { element: Some(element), ..self.clone() }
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

    pub fn roster_rank(&self, rank: usize) -> usize {
        assert!(self.list.is_none() || rank < self.size, "the group has no such rank");
        self.list.as_ref().map_or(rank, |list| list.roster_ranks.get(rank) as usize)
    }

    /// A member's endpoint and channel.
    #[inline(always)]
    pub fn route(&self, engine: &mut Engine, rank: usize) -> Result<(Endpoint, u32)> {
        match self.routes.get(engine).get(&rank) {
            Some(&route) => Ok(route),
            None => self.add_route(engine, rank),
        }
    }

    #[cold]
    fn add_route(&self, engine: &mut Engine, rank: usize) -> Result<(Endpoint, u32)> {
        let channel = self.list.as_ref().map_or(self.channel, |list| list.channels.get(rank));
        let route = (self.roster.endpoint(engine, self.roster_rank(rank))?, channel);
        self.routes.get(engine).insert(rank, route);
        Ok(route)
    }

    /// Frees the buffers of the links to the members that have been addressed.
    pub fn trim_links(&self, engine: &mut Engine) {
        let mut routes: Vec<_> =
            self.routes.get(engine).iter().map(|(&rank, route)| (rank, route.0)).collect();
        // A simulation repeats only if the order does not depend on the table's hashes.
        routes.sort_unstable_by_key(|route| route.0);
        routes.into_iter().for_each(|(_, endpoint)| engine.trim_link(endpoint));
    }

    pub fn rank_of(&self, engine: &mut Engine, endpoint: Endpoint) -> Option<usize> {
        let in_roster = self.roster.rank_of(engine, endpoint)?;
        let Some(list) = &self.list else { return Some(in_roster) };
        if let Some(rank) = list.roster_ranks.quick_position(in_roster as u32, self.size) {
            return rank;
        }
        let key = |&rank: &u32| list.roster_ranks.get(rank as usize) as usize;
        let sorted = self.sorted.get_or_init(|| {
            let mut ranks: Vec<_> = (0..self.size as u32).collect();
            ranks.sort_unstable_by_key(key);
            ranks
        });
        sorted.binary_search_by_key(&in_roster, key).ok().map(|at| sorted[at] as usize)
    }

    /// Makes the worker with this rank in the roster the error's peer.
    pub fn blame(&self, engine: &mut Engine, error: Error, roster_rank: usize) -> Error {
        let peer = (roster_rank < self.roster.size).then(|| self.roster.endpoint(engine, roster_rank).ok());
        let error = peer.flatten().into_iter().fold(error, Error::with_peer);
        engine.core.ranked(error)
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
        let in_job: Vec<_> = named.iter().map(|&rank| self.roster_rank(rank)).collect();
        if in_job == named { list(named) } else { format!("{} (the job's {})", list(named), list(&in_job)) }
    }
}
