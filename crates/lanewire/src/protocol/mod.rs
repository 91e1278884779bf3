//! Matching, eager and rendezvous transfers, credits, active messages and emulated accesses, written once for
//! every transport.
//!
//! The [`Engine`] holds one worker's state. Each file here is one part of its behaviour.

mod active;
mod announcements;
mod answering;
mod backlog;
mod close;
mod conditions;
mod credit;
mod dispatch;
mod exit;
#[cfg(any(test, feature = "fake-link"))]
pub mod fuzzing;
mod gaps;
mod incoming;
mod matching;
mod one_sided;
mod ops;
mod outgoing;
mod peer;
mod permits;
mod poison;
mod program;
mod progress;
mod pump;
mod rdma;
mod recall;
mod receive;
mod reserved;
mod send;
mod session;
mod shortcut;
mod sleep;
mod stalled;
mod stats;
mod tasks;
mod upcalls;
mod watches;

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    io,
    sync::Arc,
};

pub use active::{ActivePayload, Delivery, Host, LARGE};
use announcements::AnnouncementPool;
pub use conditions::Condition;
pub use exit::Exit;
use foldhash::HashMap;
use matching::{Posted, Unmatched};
use ops::Ops;
pub use ops::{Finished, OpId};
use peer::Peer;
pub use permits::Permit;
use permits::Permits;
pub use program::{PlanStep, Program, Sequence};
use progress::Schedule;
use recall::Recalls;
pub use receive::Sink;
use reserved::Reserved;
pub use reserved::{FIRST_RESERVED, GroupListener, Topic};
use slab::Slab;
pub use stats::Stats;
use tasks::Tasks;
pub use tasks::{Task, TaskBody};

use crate::{
    error::Error,
    handover::ServiceRequest,
    link::{LaneChange, LaneStats, LocalResources, Reactor},
    message::Endpoint,
    os::poller::Poller,
    region::Registry,
    wire::address::Address,
};

/// A user's value that the engine keeps alive. Only the worker's owner drops one, as that runs user code.
pub type BufferOwner = Box<dyn Any + Send>;

/// An event that the engine queues for the worker's owner.
pub enum Notice {
    Failed(Error),
    Closed(Endpoint),
    Lane(Box<LaneChange>),
    DeferredDrop(#[expect(dead_code, reason = "it is here to be dropped")] BufferOwner),
}

/// One worker's protocol state: its peers, operations, matching queues and credit.
pub struct Engine {
    local: Arc<LocalResources>,
    regions: Arc<Registry>,
    /// Declared before all that owns a buffer, so that its devices stop first.
    pub reactor: Reactor,
    schedule: Schedule,

    peers: Slab<Peer>,
    /// Slots of the peers that are known by address, by worker id.
    by_worker: HashMap<u64, usize>,
    /// Slots of the clients of listeners, by session id.
    by_session: HashMap<u64, usize>,
    /// Clients that `accept` has not given out yet.
    clients: VecDeque<Endpoint>,
    /// Ended peers that nobody asked to keep, the oldest first.
    departed: VecDeque<Endpoint>,
    retired_lanes: BTreeMap<String, LaneStats>,
    is_closing: bool,

    ops: Ops,
    tasks: Tasks,
    /// A temporary buffer, used within one call.
    scratch: Vec<u8>,
    posted: Posted,
    unmatched: Unmatched,
    reserved: Reserved,
    /// A logical clock that orders receives and messages.
    clock: u64,
    /// The part of the unmatched budget that is neither granted to a sender nor in use.
    pool: usize,
    recalls: Recalls,
    announcements: AnnouncementPool,
    permits: Permits,
    /// The order of the receive that began last, or 0 if that had none.
    last_receive: u64,
    is_poisoned: bool,

    pub notices: VecDeque<Notice>,
    pub finished: VecDeque<Finished>,
}

impl Engine {
    pub fn new(
        local: Arc<LocalResources>,
        regions: Arc<Registry>,
        poller: Arc<Poller>,
        service_request: Arc<ServiceRequest>,
        rank: Option<u32>,
    ) -> io::Result<Self> {
        let reactor = Reactor::new(local.clone(), poller, service_request, rank)?;
        Ok(Self {
            permits: Permits::new(reactor.wake_fd().clone()),
            reactor,
            schedule: Schedule::new(),
            pool: local.config.unmatched_budget.0,
            recalls: Recalls::default(),
            announcements: AnnouncementPool::new(local.config.unmatched_budget.0),
            last_receive: 0,
            is_poisoned: false,
            local,
            regions,
            peers: Slab::new(),
            by_worker: HashMap::default(),
            by_session: HashMap::default(),
            clients: VecDeque::new(),
            departed: VecDeque::new(),
            retired_lanes: BTreeMap::new(),
            is_closing: false,
            ops: Ops::default(),
            tasks: Tasks::default(),
            scratch: Vec::new(),
            posted: Posted::default(),
            unmatched: Unmatched::default(),
            reserved: Reserved::default(),
            clock: 0,
            notices: VecDeque::new(),
            finished: VecDeque::new(),
        })
    }

    pub fn address(&self) -> &Address {
        self.reactor.address()
    }

    #[inline(always)]
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn notify(&mut self, notice: Notice) {
        /// An owner that never calls must not make the queue grow for ever.
        const MAX_NOTICES: usize = 1 << 20;
        self.reactor.activity += 1;
        if self.notices.len() < MAX_NOTICES || matches!(notice, Notice::DeferredDrop(_)) {
            self.notices.push_back(notice);
        }
    }
}
