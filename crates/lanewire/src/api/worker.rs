//! The worker: creation, statistics and closing.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use super::{
    Context, WaitPolicy, Waker, exit::deliver_completed_sends, guard::enter, handlers::Handlers,
    polling::Preemption, shared::Shared, stable_box::StableBoxPool, status::Relay,
};
use crate::{
    error::{Error, ErrorKind, Result},
    handover::Key,
    link::Drops,
    message::{Endpoint, Status},
    os,
    os::{
        fork::{self, Generation},
        poller::{EventFd, Poller},
    },
    protocol::{BufferOwner, Engine, Stats},
    redaction::impl_debug,
    wire::address::Address,
};

/// How long a close before the exit waits for peers to answer its goodbye.
const GOODBYE_GRACE: Duration = Duration::from_millis(250);
/// No event reports that a peer's kernel has acknowledged data, so a close before the exit polls at this
/// interval.
const ACK_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A progress engine with its own queues and sockets. One thread uses it at a time, so it takes no lock.
///
/// Handlers and callbacks run only inside calls that wait or make progress, on the calling thread. When the
/// program is busy elsewhere, the context's service thread accepts peers and moves data for it.
///
/// Dropping a worker closes it, as [`close`](Self::close) does. If the process exits while a worker is open,
/// its completed sends are still delivered, within `LANEWIRE_CLOSE_TIMEOUT`, and its peers then report it as
/// lost. In both cases, a failure to deliver is printed on standard error.
pub struct Worker {
    pub(super) key: Key<Engine>,
    pub(super) owner_state: OwnerState,
    pub(super) waker: Waker,
    address: Address,
    context: Context,
    /// When closing began, and the endpoints that it concerns.
    closing: Option<(Instant, Vec<Endpoint>)>,
    is_closed: bool,
    expects_exit: bool,
}

/// The state that only the owner thread touches, and that is therefore outside the gate.
pub struct OwnerState {
    pub id: u64,
    pub shared: Arc<Shared>,
    pub handlers: Handlers,
    pub box_pool: StableBoxPool,
    /// The descriptor for the user's own event loop, made when it is first asked for.
    pub descriptor: OnceLock<Poller>,
    /// The engine's activity count when activity was last reported to the user.
    pub seen_activity: u64,
    /// The newest receive that a poll has seen posted.
    pub seen_receive: u64,
    /// The status of a receive on the slow path. Returning it instead would force the fast path's status
    /// through memory too.
    pub status: Status,
    pub wait_policy: WaitPolicy,
    pub preemption: Preemption,
    /// The state that blocking collectives reuse between calls.
    pub workspace: Option<BufferOwner>,
}

impl OwnerState {
    /// Whether a shared handle owns the worker. Only such an owner collects deferred drops while it is open.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.handlers.deferred_drops.is_some()
    }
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
        let mut engine = Engine::new(
            local.clone(),
            context.regions.clone(),
            poller.clone(),
            service_request.clone(),
            rank,
        )?;
        let relay = Relay::attach(&mut engine);
        let (address, key) =
            (engine.core.reactor.address().clone(), Key::new(engine, local.has_heavy_barrier));
        let (id, waker) = (address.worker, Waker::new(wake_fd.clone(), Generation::current()));
        let shared = Arc::new(Shared {
            id,
            process: std::process::id(),
            close_timeout: local.config.close_timeout,
            gate: key.gate().clone(),
            poller,
            service_request,
            wake_fd,
            mail: Mutex::default(),
            relay,
        });
        context.service.register(id, shared.clone())?;
        fork::register_object(id, shared.clone());
        os::exit::on_exit(deliver_completed_sends);
        let owner_state = OwnerState {
            id,
            shared,
            handlers: Handlers::new(id),
            box_pool: StableBoxPool::default(),
            descriptor: OnceLock::new(),
            seen_activity: 0,
            seen_receive: 0,
            status: Status::of(Endpoint::ANY, 0),
            wait_policy: context.wait_policy(),
            preemption: Preemption::default(),
            workspace: None,
        };
        Ok(Self {
            key,
            owner_state,
            waker,
            address,
            context: context.clone(),
            closing: None,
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

    /// Takes the buffers of abandoned requests, if the owner collects them to drop later.
    pub(crate) fn take_deferred_drops(&mut self) -> Option<BufferOwner> {
        let kept = self.owner_state.handlers.deferred_drops.as_mut().filter(|kept| !kept.is_empty())?;
        Some(Box::new(mem::take(kept)))
    }

    /// The counters of each lane, and the depths of the queues.
    pub fn stats(&mut self) -> Result<Stats> {
        Ok(self.enter()?.engine.stats())
    }

    /// Delivers what was sent, closes every session in good order and releases all resources.
    ///
    /// It waits for at most `LANEWIRE_CLOSE_TIMEOUT`. No handler or callback runs.
    ///
    /// `Ok` does not mean that a peer has received anything: a peer that dies or closes its worker leaves its
    /// messages unread, and that is not an error here. A sender that must know should send at
    /// [`Level::Matched`](crate::Level::Matched).
    ///
    /// # Errors
    /// It fails if a completed send never left this worker, or may be missing at a peer that is still alive.
    /// The error is `TimedOut`, `PeerLost` if the network went silent, `Closed` if the peer disconnected first, or the
    /// error from connecting. It is `Denied` for a refused put that no flush has reported. The worker is closed in any
    /// case.
    pub fn close(mut self) -> Result<()> {
        self.shut()
    }

    /// Declares that the process will exit once this worker has closed, as in a language runtime's exit hook.
    ///
    /// Closing then still delivers all messages, but waits only briefly for a peer that has them all and has
    /// not confirmed the close, such as an idle process that is stopped.
    pub fn expect_exit(&mut self) {
        self.expects_exit = true;
    }

    /// Starts to close every session, unless that has begun. [`shut`](Self::shut) finishes.
    pub(crate) fn begin_close(&mut self) -> Result<()> {
        if self.closing.is_none() {
            let mut guard = enter(&mut self.key, &mut self.owner_state)?;
            let endpoints = guard.engine.endpoints_to_close();
            endpoints.iter().for_each(|&endpoint| guard.engine.begin_close(endpoint));
            self.closing = Some((os::now(), endpoints));
        }
        Ok(())
    }

    /// How much longer closing may take, once it has begun.
    pub(crate) fn close_time_left(&self) -> Option<Duration> {
        let (start, _) = self.closing.as_ref()?;
        Some(self.context.local.config.close_timeout.saturating_sub(os::now() - *start))
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Closes the worker. The results of its requests can still be collected.
    pub(crate) fn shut(&mut self) -> Result<()> {
        if mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        // The engine must stop even if a user's destructor or reduction panics, so buffers are dropped only
        // after that.
        self.owner_state.handlers.deferred_drops.get_or_insert_default();
        let retired = catch_unwind(AssertUnwindSafe(|| drop(self.owner_state.handlers.retire())));
        let delivered = catch_unwind(AssertUnwindSafe(|| self.deliver_last_messages()));
        self.stop_engine();
        retired.and(delivered).unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn stop_engine(&mut self) {
        let (id, prints_stats) = (self.owner_state.id, self.context.local.config.stats);
        let stats = match self.enter().map(|mut guard| {
            // The callbacks have been dropped, so this only prints the refusals that came too late for them.
            guard.owner_state.handlers.deliver_notices(&mut guard.engine);
            guard.engine.shut();
            prints_stats.then(|| guard.engine.stats())
        }) {
            Ok(stats) => stats,
            // The fork may have copied the engine in the middle of an update, so a child never drops it.
            Err(error) if error.kind() == ErrorKind::Forked => {
                return mem::forget(self.owner_state.shared.clone());
            }
            // A panic has stopped it already.
            Err(_) => None,
        };
        self.context.service.release(id);
        fork::unregister_object(id);
        stats.inspect(|stats| print_stats(id, stats));
    }

    fn deliver_last_messages(&mut self) -> Result<()> {
        self.begin_close()?;
        let (timeout, expects_exit, start) =
            (self.close_time_left().unwrap_or_default(), self.expects_exit, os::now());
        let (_, endpoints) = self.closing.take().expect("closing has begun");
        let mut guard = self.enter()?;
        let mut wait = if expects_exit { timeout.min(GOODBYE_GRACE) } else { timeout };
        while guard.wait_until(Some(wait), |engine, _| engine.is_all_closed().then_some(())).is_none()
            && expects_exit
        {
            guard.engine.stop_awaiting_goodbyes();
            let Some(left) = timeout.checked_sub(os::now() - start) else { break };
            wait = left.min(ACK_POLL_INTERVAL);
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

impl_debug!(Worker, |self| { address, .. });
