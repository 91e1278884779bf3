//! A stream's verbs lanes. `connect` makes them, `trials` finds out quickly whether their paths work, `lanes` keeps them,
//! and `completions` reads them. The best lane carries the stream, and all share the session's `rdma_ops` and `offers`.
//!
//! A [`Lane`] here is one queue pair. Only the first is connected at once. The other ports, and further queue pairs on a
//! fast port, follow when the first fails or bulk is sent. Users see all queue pairs of a path as one lane.

mod atomics;
mod completions;
mod connect;
mod lanes;
mod offers;
mod rdma_ops;
mod report;
mod trials;

use std::time::{Duration, Instant};

pub use completions::{arm, drain, drain_whole, on_device_events};
pub use connect::{on_note, start};
pub use lanes::maintain;
use offers::ReadOffers;
pub use offers::{OfferTiming, WORTH_A_WINDOW};
pub use rdma_ops::Flush;
use rdma_ops::RdmaOps;

use super::{Reactor, rdma::Windows, stream::StreamLink, timers::LinkTimer};
use crate::{
    message::Endpoint,
    transport::{
        stream::Writer,
        verbs::{ConnectionId, Proposal, RdmaWork},
    },
    wire::verbs::{MAX_LANES, PortOffer, Scope},
    wireup::Pairing,
};

#[derive(Default)]
pub struct Verbs {
    /// Names the peer in logs.
    label: String,
    is_dialler: bool,
    theirs: Vec<PortOffer>,
    /// The best first.
    lanes: Vec<Lane>,
    /// Whether the first lanes are still being connected.
    pub(super) is_awaited: bool,
    /// When they are no longer waited for, if tcp or udp can carry the stream.
    awaited_until: Option<Instant>,
    /// Whether bulk has been sent, so that all lanes are wanted.
    has_bulk: bool,
    /// When stalled work requests are next looked for.
    watched_until: Option<Instant>,
    /// Whether the protocol waits for a completion that belongs to no operation.
    awaits_adapter: bool,
    /// Since when no lane has been up.
    down_since: Option<Instant>,
    /// When the peer's adapter was last asked for an answer, and when the newest request that it has answered was made.
    probed_at: Option<Instant>,
    pub(super) proven_at: Option<Instant>,
    ops: RdmaOps,
    offers: ReadOffers,
    windows: Windows,
}

/// A link's verbs lanes, with what they use of their stream and their worker.
pub struct Rdma<'a> {
    verbs: &'a mut Verbs,
    peer: Endpoint,
    writer: &'a mut Writer,
    reactor: &'a mut Reactor,
}

impl StreamLink {
    #[inline]
    pub(super) fn rdma<'a>(&'a mut self, reactor: &'a mut Reactor) -> Option<Rdma<'a>> {
        Some(Rdma {
            verbs: self.verbs.as_deref_mut()?,
            peer: self.endpoint,
            writer: &mut self.writer,
            reactor,
        })
    }
}

impl Rdma<'_> {
    /// Whether operations can be started now.
    pub fn is_up(&self) -> bool {
        self.best_lane().is_some()
    }

    /// Whether the first attempt to connect is still under way.
    pub fn is_connecting(&self) -> bool {
        self.verbs.is_awaited
    }

    pub fn windows(&mut self) -> &mut Windows {
        &mut self.verbs.windows
    }

    /// The number of the best lane that is up.
    fn best_lane(&self) -> Option<u8> {
        self.verbs.lanes.iter().find(|lane| lane.if_up().is_some()).map(|lane| lane.number)
    }

    /// Has [`maintain`] called at a time.
    fn maintain_at(&mut self, at: Instant) {
        self.reactor.timers.add(at, LinkTimer::Verbs(self.peer.slot()));
    }
}

#[derive(Default)]
struct Lane {
    number: u8,
    path: Pairing,
    /// The paths that the dialler tries in turn, until one has worked.
    choices: Vec<Pairing>,
    attempt: u32,
    state: State,
    /// Why it is down, and whether the user has been told.
    fault: Option<String>,
    is_announced: bool,
    has_worked: bool,
    /// Since it was last up.
    failed_attempts: u32,
    /// The slower end's bytes per microsecond, once the lane is connected.
    speed: usize,
    has_atomics: bool,
    /// The code of its MTU, and the lower one that its path has turned out to need.
    mtu: u8,
    mtu_limit: Option<u8>,
    /// When it last came up, and how often in a row it has failed soon after that.
    up_since: Option<Instant>,
    early_failures: u32,
    /// While a request is outstanding: since when none has completed, how many had, and the adapter's activity then.
    stall: Option<(Instant, u64, u64)>,
    /// The work of its earlier connections.
    work: RdmaWork,
    failures: u64,
    reconnects: u64,
}

enum State {
    /// It is not needed yet.
    Idle,
    /// The dialler tries again at this time.
    Down(Option<Instant>),
    /// With the slot of its GID.
    Proposed(Proposal, u8),
    /// Both ends may be ready, but the probe has not passed yet. The dialler has sent that at `since`.
    Untried {
        id: ConnectionId,
        since: Instant,
        has_answered: bool,
    },
    Up(ConnectionId),
}

impl Default for State {
    fn default() -> Self {
        Self::Down(None)
    }
}

impl Lane {
    fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            State::Idle | State::Down(_) => None,
            State::Proposed(Proposal { id, .. }, _) | State::Untried { id, .. } | State::Up(id) => Some(id),
        }
    }

    fn if_up(&self) -> Option<ConnectionId> {
        if let State::Up(id) = self.state { Some(id) } else { None }
    }

    /// Whether it is the first queue pair of its path.
    fn is_first(&self) -> bool {
        usize::from(self.number) < MAX_LANES
    }

    /// Those in which the peer's keys are valid on it.
    fn scopes(&self) -> [Scope; 2] {
        [Scope::Port(self.path.theirs.port), Scope::Pair { number: self.number, attempt: self.attempt }]
    }

    /// How many attempts give each of several paths only a short time to answer. All later ones wait for the adapter.
    fn quick_attempts(&self) -> u32 {
        if self.choices.len() > 1 { self.choices.len() as u32 } else { 0 }
    }

    /// How long the dialler waits after a failure. A path that has worked is tried again at once, and then each second,
    /// unless it keeps failing soon after it has come up.
    fn pause(&self) -> Duration {
        let choices = self.choices.len().max(1) as u32;
        let (failed, in_full) =
            (self.failed_attempts, self.failed_attempts.saturating_sub(self.quick_attempts()));
        Duration::from_secs(match self.has_worked {
            true if failed == 0 && self.early_failures < 2 => 0,
            true if failed == 0 => 1 << self.early_failures.min(8),
            true => 1 << (failed / 30).min(4),
            false if in_full == 0 || in_full % choices != 0 => 0,
            false => (1u64 << (2 * (in_full / choices)).min(10)).min(300),
        })
    }
}

impl Verbs {
    fn lane(&mut self, number: u8) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.number == number)
    }
}
