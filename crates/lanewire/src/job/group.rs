//! Ordered subsets of a job, and how the failure of one member reaches all.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use super::split::Channels;
use crate::{
    error::{Error, ErrorKind, Result},
    memory::Source,
    message::{Endpoint, Envelope, Pattern, Status},
    protocol::{ALARM, Engine, FIRST_RESERVED},
};

/// The first of the channels that are out of users' reach is the whole job's.
pub const WORLD_CHANNEL: u32 = FIRST_RESERVED;
/// The tag of the message that says that a member has given up. No collective counts that far.
const GIVEN_UP: u64 = u64::MAX;
/// With a split's own tag, the tag that tells the groups that it made that it failed at another member.
const SPLIT_GIVEN_UP: u64 = ALARM;
/// The kinds of failure that the other members are told of as they are.
const TOLD_KINDS: [ErrorKind; 3] = [ErrorKind::Rejected, ErrorKind::PeerLost, ErrorKind::TimedOut];

/// Ranks that take part in collectives together. Clones are the same group.
///
/// Every member must start the same collectives in the same order. If one fails at any member, it tells the
/// others: from then on every collective of this group fails at once, so none waits for a rank that has
/// given up. Other groups and plain messages go on. A call that is refused for its arguments has not
/// started, and leaves the group as it was.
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
}

pub struct Members {
    pub worker: u64,
    pub endpoints: Vec<Endpoint>,
    pub rank: usize,
    pub channel: u32,
    pub channels: Arc<Channels>,
    /// Where news comes that the split which made this group failed at a member, who thus never joined it.
    birth: Option<Pattern>,
    /// Only the worker's owner counts.
    collectives: AtomicU64,
    failure: OnceLock<Error>,
}

impl Group {
    pub(super) fn world(worker: u64, endpoints: Vec<Endpoint>, rank: usize) -> Self {
        Self { members: Arc::new(Members::of_world(worker, endpoints, rank)), timeout: None }
    }

    /// This process's number in the group, from 0.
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

    /// The same group, whose collectives fail with `TimedOut` if they take longer than this.
    #[must_use = "the timeout applies only to the group that this gives"]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { members: self.members.clone(), timeout: Some(timeout) }
    }

    /// The group of these ranks, among which is this one.
    pub(super) fn child(&self, ranks: &[usize], channel: u32, birth: Pattern) -> Self {
        let rank = ranks.iter().position(|&rank| rank == self.rank()).unwrap_or_default();
        let endpoints = ranks.iter().map(|&rank| self.peers()[rank]).collect();
        let members = Members {
            channel,
            birth: Some(birth),
            channels: self.members.channels.clone(),
            ..Members::of_world(self.members.worker, endpoints, rank)
        };
        Self { members: Arc::new(members), timeout: self.timeout }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl Members {
    fn of_world(worker: u64, endpoints: Vec<Endpoint>, rank: usize) -> Self {
        let (collectives, failure, channels) =
            (AtomicU64::new(0), OnceLock::new(), Arc::new(Channels::new(rank, endpoints.len())));
        Self { worker, endpoints, rank, channel: WORLD_CHANNEL, channels, birth: None, collectives, failure }
    }

    /// Whether no failure is known here.
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.failure.get().is_none()
    }

    /// Where the groups that the next collective makes hear that it failed at another member.
    pub fn next_birth(&self) -> Pattern {
        self.news_pattern(SPLIT_GIVEN_UP | self.collectives.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn check_worker(&self, worker: u64) -> Result<()> {
        if worker == self.worker {
            Ok(())
        } else {
            Err(Error::invalid("this group belongs to another worker"))
        }
    }

    #[inline]
    pub fn next_tag(&self) -> u64 {
        let tag = self.collectives.load(Ordering::Relaxed);
        self.collectives.store(tag + 1, Ordering::Relaxed);
        tag
    }

    #[inline]
    pub fn pattern(&self, rank: usize, tag: u64) -> Pattern {
        Pattern { tag, mask: u64::MAX, source: self.endpoints[rank], channel: self.channel }
    }

    fn rank_of(&self, endpoint: Endpoint) -> Option<usize> {
        self.endpoints.iter().position(|&other| other == endpoint)
    }

    /// Fails if this or another member has given up.
    #[inline]
    pub fn check(&self, engine: &mut Engine) -> Result<()> {
        if self.is_whole() && !engine.has_unmatched() { Ok(()) } else { self.look_for_failure(engine) }
    }

    fn news_pattern(&self, tag: u64) -> Pattern {
        Pattern { source: Endpoint::ANY, ..self.pattern(0, tag) }
    }

    fn look_for_failure(&self, engine: &mut Engine) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        if let Some(news) = engine.probe(&self.news_pattern(GIVEN_UP))? {
            let (kind, culprit) = read_news(news);
            let why = match kind {
                ErrorKind::PeerLost => format!("rank {culprit} is lost"),
                ErrorKind::TimedOut => format!("rank {culprit} ran out of time or cancelled"),
                _ => format!("one failed at rank {culprit}"),
            };
            let error = Error::new(kind, format!("the group has given up its collectives, as {why}"));
            let culprit = self.endpoints.get(culprit).copied().unwrap_or(news.source);
            return Err(self.fail(engine, error.with_peer(culprit)));
        }
        match self.birth.map_or(Ok(None), |birth| engine.probe(&birth))? {
            Some(news) => {
                let text = "the split that made this group failed at another rank";
                Err(self.fail(engine, Error::new(read_news(news).0, text).with_peer(news.source)))
            }
            None => Ok(()),
        }
    }

    /// Marks the group as failed, and tells the other members. Even news from one of them is passed on, as
    /// that one may die before it has told all.
    #[cold]
    pub fn fail(&self, engine: &mut Engine, error: Error) -> Error {
        if self.failure.set(error.clone()).is_ok() {
            self.tell(engine, GIVEN_UP, &error);
            let birth = self.birth.map(|birth| (birth.channel, birth.tag));
            engine.ignore([(self.channel, 0), (self.channel, GIVEN_UP)].into_iter().chain(birth));
            engine.rouse_tasks();
        }
        error
    }

    pub fn tell(&self, engine: &mut Engine, tag: u64, error: &Error) {
        let kind = match error.kind() {
            ErrorKind::Closed | ErrorKind::Unreachable | ErrorKind::Protocol => ErrorKind::PeerLost,
            kind => kind,
        };
        let code = TOLD_KINDS.iter().position(|&told| told == kind);
        let culprit = code.and(error.peer()).and_then(|peer| self.rank_of(peer)).unwrap_or(self.rank);
        let data = (code.unwrap_or(0) as u64) << 32 | culprit as u64;
        let news = Envelope { channel: self.channel, ..Envelope::tag(tag).data(data) };
        for (_, &peer) in self.endpoints.iter().enumerate().filter(|&(rank, _)| rank != self.rank) {
            // It must not be turned away by a full queue. A member that has gone needs no news.
            if !news.send_now(engine, peer, Source::of(&[])) {
                let op = news.start_send(engine, peer, crate::memory::Span::EMPTY);
                engine.adopt(op, None);
            }
        }
    }

    pub fn withdrawn() -> Error {
        Error::new(ErrorKind::TimedOut, "an earlier collective of this group timed out or was cancelled")
    }

    #[cold]
    pub fn disagreement(&self, status: Status, expected: usize) -> Error {
        let rank = self.rank_of(status.source).unwrap_or_default();
        let what = if status.len == expected {
            "has an array of another length".into()
        } else {
            format!("sent {} bytes where {expected} were due", status.len)
        };
        let text = format!("the ranks disagree on a collective: rank {rank} {what}");
        Error::invalid(text).with_peer(status.source)
    }
}

/// The kind of failure, and the rank that it concerns.
fn read_news(news: Status) -> (ErrorKind, usize) {
    let kind = TOLD_KINDS.get((news.data >> 32) as usize).copied().unwrap_or(ErrorKind::Rejected);
    (kind, news.data as u32 as usize)
}
