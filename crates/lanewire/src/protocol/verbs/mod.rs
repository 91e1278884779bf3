//! A session's verbs lanes. `connect` makes them, `lanes` keeps them, and `intake` reads them. `accesses` and
//! `rendezvous` turn puts, gets and long messages into `rdma_ops`, and back into frames where that fails.

mod accesses;
mod connect;
mod exit;
mod intake;
mod lanes;
mod rdma_ops;
mod rendezvous;
mod report;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

pub use accesses::{Direct, RdmaOutcome};
use foldhash::HashMap;

use crate::{
    region::Key,
    transport::verbs::{ConnectionId, Proposal, Purpose, RdmaOp, RdmaWork, Spare},
    wire::verbs::{PortOffer, Window},
    wireup::Pairing,
};

#[derive(Default)]
pub struct Verbs {
    theirs: Vec<PortOffer>,
    /// The best first.
    lanes: Vec<Lane>,
    /// Whether the first lanes are still being connected.
    pub is_awaited: bool,
    /// Since when no lane has been up.
    down_since: Option<Instant>,
    /// When the peer's adapter was last asked for an answer, and when the newest request that it has answered was made.
    probed_at: Option<Instant>,
    pub proven_at: Option<Instant>,

    rdma_ops: HashMap<Purpose, RdmaOp>,
    /// The moves with pieces to post, in turn, and those that may have ended.
    waiting: VecDeque<Purpose>,
    touched: Vec<Purpose>,
    spares: Vec<Spare>,
    /// Writes that a lane had in flight as it was stopped, with that lane and the time at which they may end.
    held: Vec<(u8, Instant, Purpose)>,
    /// What is known of the peer's keys, and how many of them it has yet to tell of.
    windows: HashMap<Key, WindowState>,
    unanswered: usize,
    /// Accesses that must go on as frames, at the head of the queue.
    returned: Vec<u64>,
}

enum WindowState {
    /// One short get has used the key, which is not yet worth a registration.
    Seen,
    Asked,
    Known(Arc<Window>),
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
    /// That of its earlier connections.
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

    fn is_up(&self) -> bool {
        self.lanes.iter().any(|lane| lane.if_up().is_some())
    }
}
