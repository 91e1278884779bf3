//! A stream's verbs lanes. `connect` makes them, `lanes` keeps them, and `completions` reads them. The best lane
//! carries the stream, and all share the session's `rdma_ops`.

mod completions;
mod connect;
mod lanes;
mod rdma_ops;
mod report;

use std::time::{Duration, Instant};

pub use completions::{arm, drain, drain_whole};
pub use connect::{on_note, start};
pub use lanes::maintain;
use rdma_ops::RdmaOps;

use super::{Link, Reactor, rdma::Windows, timers::LinkTimer};
use crate::{
    message::Endpoint,
    transport::{
        stream::Writer,
        verbs::{Adapters, ConnectionId, Proposal, RdmaWork},
    },
    wire::verbs::PortOffer,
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
    is_awaited: bool,
    /// Since when no lane has been up.
    down_since: Option<Instant>,
    /// When the peer's adapter was last asked for an answer, and when the newest request that it has answered was made.
    probed_at: Option<Instant>,
    proven_at: Option<Instant>,
    pub(super) ops: RdmaOps,
    pub(super) windows: Windows,
}

/// What verbs lanes use of their stream and their worker.
pub struct Context<'a> {
    pub peer: Endpoint,
    pub writer: &'a mut Writer,
    pub reactor: &'a mut Reactor,
}

impl Context<'_> {
    fn adapters(&mut self) -> &mut Adapters {
        &mut self.reactor.network.adapters
    }

    fn schedule_write(&mut self) {
        self.reactor.schedule_write(self.peer.slot());
    }

    /// Has [`maintain`] called at a time.
    fn maintain_at(&mut self, at: Instant) {
        self.reactor.timers.add(at, LinkTimer::Verbs(self.peer.slot()));
    }
}

impl Link {
    #[inline]
    pub(super) fn verbs<'a>(&'a mut self, reactor: &'a mut Reactor) -> Option<(&'a mut Verbs, Context<'a>)> {
        self.stream_mut()?.verbs(reactor)
    }
}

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
    /// The slower end's bytes per microsecond.
    speed: usize,
    /// The work of its earlier connections.
    work: RdmaWork,
    failures: u64,
    reconnects: u64,
}

enum State {
    /// The dialler tries again at this time.
    Down(Option<Instant>),
    /// With the slot of its GID.
    Proposed(Proposal, u8),
    /// Both ends may be ready, but nothing has passed yet.
    Untried(ConnectionId),
    Up(ConnectionId),
}

impl Lane {
    fn new(number: u8, path: Pairing, choices: Vec<Pairing>, state: State) -> Self {
        Self {
            number,
            path,
            choices,
            attempt: 0,
            state,
            fault: None,
            is_announced: false,
            has_worked: false,
            failed_attempts: 0,
            speed: 1,
            work: Default::default(),
            failures: 0,
            reconnects: 0,
        }
    }

    fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            State::Down(_) => None,
            State::Proposed(Proposal { id, .. }, _) | State::Untried(id) | State::Up(id) => Some(id),
        }
    }

    fn if_up(&self) -> Option<ConnectionId> {
        if let State::Up(id) = self.state { Some(id) } else { None }
    }

    /// How long the dialler waits after a failure. A path that has worked is tried again at once, and then each second.
    fn pause(&self) -> Duration {
        let (failed, choices) = (self.failed_attempts, self.choices.len().max(1) as u32);
        Duration::from_secs(match self.has_worked {
            true if failed == 0 => 0,
            true => 1 << (failed / 30).min(4),
            false if failed % choices != 0 => 0,
            false => (1u64 << (2 * (failed / choices)).min(10)).min(300),
        })
    }
}

impl Verbs {
    fn lane(&mut self, number: u8) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.number == number)
    }

    /// The number of the best lane that is up.
    fn best_lane(&self) -> Option<u8> {
        self.lanes.iter().find(|lane| lane.if_up().is_some()).map(|lane| lane.number)
    }

    pub fn is_up(&self) -> bool {
        self.best_lane().is_some()
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn proven_at(&self) -> Option<Instant> {
        self.proven_at
    }
}
