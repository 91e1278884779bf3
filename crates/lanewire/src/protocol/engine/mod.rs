//! The engine composes the parts of the protocol, and has no state of theirs.
//!
//! `calls` starts the user's operations and `cancel` ends them early. `dispatch` passes each frame to its part, `turn` is
//! the progress loop, `short_turn` its commonest case, and `connections` begins and ends sessions. The other files are clients of the engine, each with
//! state of its own.

#[cfg(feature = "tokio")]
pub mod byte_streams;
mod calls;
mod cancel;
mod conditions;
mod connections;
mod dispatch;
mod exit;
#[cfg(any(test, feature = "fake-link"))]
pub mod fuzzing;
mod groups;
mod handlers;
mod peer_events;
mod program;
mod report;
mod short_turn;
mod shortcut;
mod tasks;
mod turn;

use std::{io, mem, sync::Arc};

use conditions::Conditions;
pub use exit::Exit;
use groups::ControlReceives;
pub use groups::GroupListener;
use handlers::TimeSlice;
pub use handlers::{Delivery, Host};
use peer_events::Subscribers;
pub use peer_events::{PeerEvent, PeerEventQueue};
pub use program::Program;
use tasks::Tasks;
pub use tasks::{Task, TaskBody};

use super::{
    active::PeerInboxes,
    core::Core,
    ops::{OpId, Phase},
    peer::PerPeer,
    receive::Inbound,
    rma::{Initiator, LongCopies, Target, Watches},
    send::Outbound,
    sessions::Sessions,
    tagged::Tagged,
};
use crate::{
    error::{Error, ErrorKind, Result},
    handover::ServiceRequest,
    link::{Drops, LaneStats, LocalResources, Reactor},
    message::Status,
    os::poller::Poller,
    region::Registry,
};

/// One worker's protocol state.
pub struct Engine {
    /// Declared first, so that its devices stop before any buffer is dropped.
    pub core: Core,
    sessions: Sessions,
    outbound: PerPeer<Outbound>,
    inbound: PerPeer<Inbound>,
    tagged: Tagged<dyn GroupListener>,
    active: PeerInboxes,
    targets: PerPeer<Target>,
    copies: LongCopies,
    watches: Watches,
    conditions: Conditions,
    subscribers: Subscribers,
    tasks: Tasks,
    control_receives: ControlReceives,
    slice: TimeSlice,
    /// How many ends of sessions byte streams have been told of, once there are any streams.
    #[cfg(feature = "tokio")]
    session_ends: Option<u64>,
    /// Whether the owner may be asleep outside the library, on the worker's descriptor.
    is_armed: bool,
    is_poisoned: bool,
}

/// A worker's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Each open lane, and then the sums of those that have ended.
    pub lanes: Vec<LaneStats>,
    /// Receives that wait for a message.
    pub posted_receives: usize,
    /// Messages that wait for a receive.
    pub unmatched_messages: usize,
    /// The part of the unmatched budget that waiting messages take.
    pub unmatched_bytes: usize,
    /// Connections that were dropped before they had proved the secret.
    pub strangers: u64,
    /// What came from the network and was not taken.
    pub drops: Drops,
}

impl Engine {
    pub fn new(
        local: Arc<LocalResources>,
        regions: Arc<Registry>,
        poller: Arc<Poller>,
        service_request: Arc<ServiceRequest>,
        rank: Option<u32>,
    ) -> io::Result<Self> {
        let core = Core::new(local.clone(), regions, Reactor::new(local, poller, service_request, rank)?);
        Ok(Self {
            active: PeerInboxes::new(&core),
            core,
            sessions: Sessions::default(),
            outbound: PerPeer::default(),
            inbound: PerPeer::default(),
            tagged: Tagged::new(),
            targets: PerPeer::default(),
            copies: LongCopies::default(),
            watches: Watches::default(),
            conditions: Conditions::default(),
            subscribers: Subscribers::default(),
            tasks: Tasks::default(),
            control_receives: ControlReceives::default(),
            slice: TimeSlice::default(),
            #[cfg(feature = "tokio")]
            session_ends: None,
            is_armed: false,
            is_poisoned: false,
        })
    }

    #[inline(always)]
    pub fn is_done(&self, op: OpId) -> bool {
        self.core.ops.is_done(op)
    }

    /// Frees an operation that is done, and gives its result.
    #[inline(always)]
    pub fn collect(&mut self, op: OpId) -> Result<Status> {
        self.core.ops.collect(self.core.ops.locate(op))
    }

    pub fn stats(&self) -> Stats {
        Stats {
            lanes: self.sessions.lane_stats(&self.core),
            posted_receives: self.tagged.posted().len(),
            unmatched_messages: self.tagged.unmatched().len(),
            unmatched_bytes: self.core.budget.in_use(&self.core.peers),
            strangers: self.core.reactor.strangers(),
            drops: self.core.reactor.drops(),
        }
    }

    #[inline]
    fn initiator(&mut self, slot: usize) -> Initiator<'_> {
        let (outbound, inbound) = (&mut self.outbound[slot], &mut self.inbound[slot]);
        Initiator { core: &mut self.core, outbound, inbound, slot, copies: Some(&mut self.copies) }
    }

    /// Runs `work`, and stops the worker for good if it panics. That costs nothing otherwise.
    ///
    /// After a panic the engine's tables may disagree with each other, and still point into buffers whose borrows the
    /// panic ends. So every call that keeps such a pointer, or follows one, runs guarded.
    #[inline(always)]
    pub fn guarded<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        struct Guard<'a>(&'a mut Engine);
        impl Drop for Guard<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.poison();
            }
        }
        let guard = Guard(self);
        let result = work(guard.0);
        mem::forget(guard);
        result
    }

    /// What every call fails with, once the engine is poisoned.
    pub fn poison_error(&self) -> Option<Error> {
        let text =
            "the worker has stopped after a panic inside Lanewire, and what it had not yet sent is lost";
        self.is_poisoned.then(|| Error::new(ErrorKind::Closed, text))
    }

    /// Drops all that can reach a buffer. It runs during the panic, so it trusts no table and runs no user's code.
    #[cold]
    #[inline(never)]
    fn poison(&mut self) {
        (self.is_poisoned, self.is_armed) = (true, false);
        self.core.abort();
        (self.outbound, self.inbound, self.targets, self.sessions, self.slice) = Default::default();
        (self.copies, self.watches, self.conditions, self.control_receives) = Default::default();
        mem::forget((
            mem::replace(&mut self.active, PeerInboxes::new(&self.core)),
            mem::take(&mut self.tasks),
        ));
        self.tagged.clear();
        for index in self.core.ops.indexes() {
            let op = &mut self.core.ops[index];
            op.arrival = 0;
            op.take_condition();
            if !matches!(op.phase, Phase::Free | Phase::Done) {
                self.poison_error().into_iter().for_each(|error| self.core.fail(index, error));
            }
        }
    }
}
