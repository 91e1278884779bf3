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

use super::{Reactor, rdma::Windows, stream::StreamLink, timers::LinkTimer};
use crate::{
    message::Endpoint,
    transport::{
        stream::Writer,
        verbs::{ConnectionId, Proposal, RdmaWork},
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
    pub(super) is_awaited: bool,
    /// Since when no lane has been up.
    down_since: Option<Instant>,
    /// When the peer's adapter was last asked for an answer, and when the newest request that it has answered was made.
    probed_at: Option<Instant>,
    pub(super) proven_at: Option<Instant>,
    ops: RdmaOps,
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

impl Default for State {
    fn default() -> Self {
        Self::Down(None)
    }
}

impl Lane {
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
}
