//! A worker's life: how it is made, what it tells of itself, and how it closes.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, Write},
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use super::{
    Context, Waker, exit::deliver_completed_sends, handlers::Handlers, shared::Shared,
    stable_box::StableBoxPool,
};
use crate::{
    error::{Error, ErrorKind, Result},
    handover::Key,
    message::{Endpoint, Status},
    os,
    os::{
        fork::{self, Generation},
        poller::{EventFd, Poller},
    },
    protocol::{BufferOwner, Drops, Engine, Notice, Stats},
    wire::address::Address,
};

/// How long a close before the exit waits for peers to answer its goodbye.
const GOODBYE_GRACE: Duration = Duration::from_millis(250);
/// No event tells that a peer's kernel has acknowledged, so such a close looks this often.
const LOOK: Duration = Duration::from_millis(5);

/// A progress engine with its own queues and sockets. One thread uses it at a time, so it takes no lock.
///
/// Handlers and callbacks run only inside calls that wait or make progress, on the calling thread. When the
/// program is busy elsewhere, the context's service thread accepts peers and moves data for it.
///
/// Dropping a worker closes it, as [`close`](Self::close) does. If the process exits while a worker is open, its
/// completed sends are still delivered, within `LANEWIRE_CLOSE_TIMEOUT`, and its peers then find it lost. In both cases
/// a loss is printed on standard error.
pub struct Worker {
    pub(super) key: Key<Engine>,
    pub(super) owner_state: OwnerState,
    pub(super) waker: Waker,
    address: Address,
    context: Context,
    is_closed: bool,
    expects_exit: bool,
}

/// What only the owner ever touches.
pub struct OwnerState {
    pub id: u64,
    pub shared: Arc<Shared>,
    pub handlers: Handlers,
    pub box_pool: StableBoxPool,
    /// The descriptor for the user's own event loop, made when it is first asked for.
    pub descriptor: OnceLock<Poller>,
    /// The engine's activity when the user last heard of it.
    pub seen: u64,
    /// Where a slow receive leaves its status. Were it returned, a quick one's would have to pass through memory too.
    pub status: Status,
    pub spin: Duration,
    pub stretch: u32,
    /// How often a quick receive looks at its ring. A look takes some 30 ns.
    pub spins: u32,
    /// Not 0 while other threads seem to want this core.
    pub crowded: u32,
    /// Until when a thread that never yields is thought to share this core.
    pub no_yield_until: Instant,
    /// What blocking collectives keep between calls.
    pub workspace: Option<BufferOwner>,
}

impl Worker {
    pub(crate) fn new(context: &Context, rank: Option<u32>) -> Result<Self> {
        if context.service.is_inherited() {
            return Err(Error::forked());
        }
        Self::open(context, rank).map_err(|cause| Error::system("make a worker", &cause))
    }

    fn open(context: &Context, rank: Option<u32>) -> io::Result<Self> {
        let (local, service_request) = (&context.local, context.service.service_request());
        let (poller, wake_fd) = (Arc::new(Poller::new()?), Arc::new(EventFd::new()?));
        let engine = Engine::new(
            local.clone(),
            context.regions.clone(),
            poller.clone(),
            service_request.clone(),
            rank,
        )?;
        let (address, key) = (engine.address().clone(), Key::new(engine, local.has_heavy_barrier));
        let (id, spin, waker) =
            (address.worker, local.config.spin, Waker::new(wake_fd.clone(), Generation::current()));
        let shared = Arc::new(Shared {
            id,
            process: std::process::id(),
            close_timeout: local.config.close_timeout,
            gate: key.gate().clone(),
            poller,
            service_request,
            wake_fd,
            mail: Mutex::default(),
        });
        context.service.adopt(id, shared.clone())?;
        fork::enrol(id, shared.clone());
        os::exit::on_exit(deliver_completed_sends);
        let owner_state = OwnerState {
            id,
            shared,
            handlers: Handlers::new(id),
            box_pool: StableBoxPool::default(),
            descriptor: OnceLock::new(),
            seen: 0,
            status: Status::of(Endpoint::ANY, 0),
            spin,
            stretch: 1,
            spins: (spin.as_nanos().min(2000) / 32) as u32,
            crowded: 0,
            no_yield_until: crate::os::now(),
            workspace: None,
        };
        Ok(Self {
            key,
            owner_state,
            waker,
            address,
            context: context.clone(),
            is_closed: false,
            expects_exit: false,
        })
    }

    /// What a peer needs to connect to this worker. It is a credential.
    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// The context that made this worker.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The buffers of abandoned requests, if the owner has asked to drop them itself.
    pub(crate) fn deferred_drops(&mut self) -> Option<&mut Vec<Notice>> {
        self.owner_state.handlers.deferred_drops.as_mut()
    }

    /// The counters of each lane, and the depths of the queues.
    pub fn stats(&mut self) -> Result<Stats> {
        Ok(self.enter()?.engine.stats())
    }

    /// Delivers what was sent, says goodbye to every peer and releases everything.
    ///
    /// It waits for at most `LANEWIRE_CLOSE_TIMEOUT`. No handler or callback runs.
    ///
    /// `Ok` does not say that a peer has read anything: one that dies or closes leaves its messages unread, and that
    /// is no error here. A sender that must know sends at [`Level::Matched`](crate::Level::Matched).
    ///
    /// # Errors
    /// If a completed send never left this worker, or may be missing at a peer that lives on: `TimedOut`, `PeerLost`
    /// after a silent network, or the error of connecting. The worker is closed all the same.
    pub fn close(mut self) -> Result<()> {
        self.shut()
    }

    /// Says that the process will exit once this worker has closed, as in a language runtime's exit hook.
    ///
    /// Closing then delivers as always, but does not wait long for a peer that lacks only the goodbye, such as an idle
    /// one that is stopped.
    pub fn expect_exit(&mut self) {
        self.expects_exit = true;
    }

    pub(super) fn shut(&mut self) -> Result<()> {
        if mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        // The engine must stop even if a user's destructor or reduction panics, so buffers are dropped only after that.
        self.owner_state.handlers.deferred_drops.get_or_insert_default();
        let retired = catch_unwind(AssertUnwindSafe(|| drop(self.owner_state.handlers.retire())));
        let delivered = catch_unwind(AssertUnwindSafe(|| self.deliver_last_messages()));
        self.stop_engine();
        retired.and(delivered).unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn stop_engine(&mut self) {
        let (id, prints_stats) = (self.owner_state.id, self.context.local.config.stats);
        let stats = match self.enter().map(|mut guard| {
            guard.engine.shut();
            prints_stats.then(|| guard.engine.stats())
        }) {
            Ok(stats) => stats,
            // A forked child's copy may have been made in the middle of a change, so it is never dropped.
            Err(error) if error.kind() == ErrorKind::Forked => {
                return mem::forget(self.owner_state.shared.clone());
            }
            // A panic has stopped it already.
            Err(_) => None,
        };
        self.context.service.release(id);
        fork::withdraw(id);
        stats.inspect(|stats| print_stats(id, stats));
    }

    fn deliver_last_messages(&mut self) -> Result<()> {
        let (timeout, expects_exit, start) =
            (self.context.local.config.close_timeout, self.expects_exit, os::now());
        let mut guard = self.enter()?;
        let endpoints = guard.engine.endpoints_to_close();
        endpoints.iter().for_each(|&endpoint| guard.engine.begin_close(endpoint));
        let mut wait = if expects_exit { timeout.min(GOODBYE_GRACE) } else { timeout };
        while guard.wait_until(Some(wait), |engine, _| engine.is_all_closed().then_some(())).is_none()
            && expects_exit
        {
            guard.engine.stop_awaiting_goodbyes();
            let Some(left) = timeout.checked_sub(os::now() - start) else { break };
            wait = left.min(LOOK);
        }
        let results: Vec<_> =
            endpoints.into_iter().map(|endpoint| guard.engine.finish_close(endpoint)).collect();
        results.into_iter().collect()
    }
}

fn print_stats(id: u64, stats: &Stats) {
    let lanes: BTreeMap<_, _> = stats.lanes.iter().map(|lane| (&lane.name, lane)).collect();
    let prefix = format!("lanewire: pid={} worker={id:016x}", std::process::id());
    let mut text: String = lanes.values().map(|lane| format!("{prefix} {lane}\n")).collect();
    if lanes.is_empty() || stats.strangers != 0 {
        text += &format!("{prefix} lanes={} strangers={}\n", lanes.len(), stats.strangers);
    }
    if stats.drops != Drops::default() {
        text += &format!("{prefix} dropped {}\n", stats.drops);
    }
    // One write keeps the lines of several ranks apart.
    let _ = io::stderr().write_all(text.as_bytes());
}

impl Drop for Worker {
    fn drop(&mut self) {
        match self.shut() {
            Err(error) if error.kind() != ErrorKind::Forked => {
                os::exit::print_loss("as a worker was dropped", error)
            }
            _ => {}
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Worker").field("address", &self.address).finish_non_exhaustive()
    }
}
