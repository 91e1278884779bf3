//! A worker behind a lock, for any number of threads and tasks.
//!
//! A future makes progress on the engine itself when it is polled, so a quick reply involves no other thread.
//! The [`Driver`] makes progress for the futures that wait longer, and only it sleeps on the worker's
//! descriptors.

mod collectives;
mod driver;
mod driver_fd;
mod inbox;
mod lifecycle;
mod lock;
#[cfg(feature = "tokio")]
mod on_tokio;
mod peer_events;
mod pending;
mod state;
#[cfg(feature = "tokio")]
pub mod streams;
mod transfers;
mod waiting;

use std::{net::SocketAddr, sync::Arc};

pub use driver::Driver;
pub use inbox::{Inbox, Incoming};
use lifecycle::Lifecycle;
use lock::WorkerLock;
pub use peer_events::PeerEventStream;
pub use pending::Pending;
use pending::without_result;
use state::LockedState;
use waiting::WaitKey;

use crate::{
    api::{Context, Request, Worker, route_to_listener},
    error::{Error, Result},
    job::Job,
    message::Endpoint,
    redaction::impl_debug,
    wire::address::Address,
};

/// A handle on a worker, for any number of threads and tasks. Its futures are `Send`, and work on any
/// executor.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> lanewire::Result<()> {
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// let (shared, driver) = context.worker()?.share()?;
/// driver.spawn_thread()?;
///
/// let peer = shared.connect(&shared.address())?;
/// let receive = shared.recv(7, vec![0.0f64; 1 << 20]);
/// shared.send(peer, 7, vec![1.5f64; 1 << 20]).await?;
/// let (_, values) = receive.await?;
/// assert_eq!(values[0], 1.5);
/// shared.close().await
/// # }
/// ```
///
/// A call that returns a [`Pending`] starts its operation at once, so operations start in the order of the
/// calls. Any future may be dropped at any time without losing a message, a client or a call.
///
/// The worker closes with [`close`](Self::close), when its [`Driver`] is dropped, when a callback panics, or
/// when the last handle is dropped. Unfinished futures, inboxes and their messages count as handles. Except
/// for `close`, each of these blocks its thread as [`Worker::close`] does.
#[derive(Clone)]
pub struct SharedWorker(Arc<Handle>);

/// The users' reference to the core, which closes the worker when dropped. The driver has none, so that it
/// does not keep the worker open.
struct Handle(Arc<WorkerLock>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.release(|| lifecycle::closed("its last handle was dropped"));
    }
}

impl Worker {
    /// Turns this worker into a handle for any number of threads and tasks, and the driver that must run for
    /// it.
    ///
    /// Handlers and callbacks that are already set are kept, and run as [`SharedWorker::with`] describes.
    pub fn share(self) -> Result<(SharedWorker, Driver)> {
        SharedWorker::new(Lifecycle::new(self, None))
    }
}

impl Job {
    /// As [`Worker::share`]. The rank leaves the job when the worker closes.
    ///
    /// Get the [`world`](Self::world) first, which has the rank and the endpoints.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> lanewire::Result<()> {
    /// let mut job = lanewire::Job::from_env()?;
    /// let world = job.world()?;
    /// let (shared, driver) = job.share()?;
    /// driver.spawn_thread()?;
    ///
    /// let (_, [ranks]) = shared.allreduce(&world, [1], lanewire::Operation::Sum).await?;
    /// # let ranks: usize = ranks;
    /// assert_eq!(ranks, world.size());
    /// shared.close().await
    /// # }
    /// ```
    pub fn share(self) -> Result<(SharedWorker, Driver)> {
        let (worker, membership) = self.into_parts();
        SharedWorker::new(Lifecycle::new(worker, Some(membership)))
    }
}

impl SharedWorker {
    fn new(mut lifecycle: Lifecycle) -> Result<(Self, Driver)> {
        lifecycle.worker.contain_panics();
        let guard = lifecycle.worker.enter()?;
        guard.owner_state.handlers.deferred_drops = Some(Vec::new());
        let shared = guard.owner_state.shared.clone();
        drop(guard);
        let driver_fd = driver_fd::DriverFd::new(shared.poller.clone(), shared.wake_fd.clone())
            .map_err(|cause| Error::system("share the worker", &cause))?;
        let core = Arc::new(WorkerLock::new(lifecycle, shared.wake_fd.clone()));
        Ok((Self(Arc::new(Handle(core.clone()))), Driver::new(core, driver_fd)))
    }

    fn core(&self) -> &WorkerLock {
        &self.0.0
    }

    /// What a peer needs to connect to this worker. It is a credential.
    pub fn address(&self) -> Address {
        self.core().address.clone()
    }

    /// The context that made this worker.
    pub fn context(&self) -> &Context {
        &self.core().context
    }

    /// Runs a closure on the locked worker, for the calls that do not wait: `stats`, `explain`, `try_send`,
    /// `fence`, `on_error` and the like. All other users of the worker are blocked meanwhile.
    ///
    /// The worker is locked in the same way while its handlers and callbacks run, which is on the driver or
    /// inside any future's poll. They may start operations and drop futures, on any shared worker, and that
    /// takes effect after they return. A call that returns its result directly, as this one does, fails there
    /// with `InvalidInput`. They must not wait for a lock that other code holds while it uses this worker.
    pub fn with<R>(&self, call: impl FnOnce(&mut Worker) -> Result<R>) -> Result<R> {
        let mut state = self.core().lock()?;
        let result = call(state.lifecycle.open_worker()?);
        state.dispatch_events();
        result
    }

    /// Starts any of the worker's non-blocking calls, as a future.
    ///
    /// ```
    /// # use lanewire::{Endpoint, SharedWorker};
    /// # async fn send(shared: SharedWorker, peer: Endpoint) -> lanewire::Result<()> {
    /// let parts = vec![b"head".to_vec(), b"body".to_vec()];
    /// shared.start(parts, move |worker, parts| worker.start_send_list(peer, 7, parts)).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        buffer: B,
        start: impl FnOnce(&mut Worker, B) -> Request<B> + Send + 'static,
    ) -> Pending<B> {
        Pending::start(self, buffer, start, |outcome| outcome)
    }

    /// Closes the worker for all handles, as [`Worker::close`] does, but without blocking a thread. Futures
    /// that have not completed by then fail with `Closed`. Once begun, closing continues even if this future
    /// is dropped.
    pub async fn close(&self) -> Result<()> {
        self.core().lock()?.begin_close(lifecycle::closed("`close` was called"));
        self.wait_on_key(WaitKey::Closed, |state: &mut LockedState| state.lifecycle.outcome()).await
    }
}

impl_debug!(SharedWorker, |self| { address: self.core().address, .. });

/// Connections. Each call is like the [`Worker`]'s of the same name.
impl SharedWorker {
    /// Returns the endpoint for the worker at `address`. The connection is made on first use, and no send
    /// completes before then.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        self.with(|worker| worker.connect(address))
    }

    /// Connects an endpoint now. The future completes when wireup does.
    pub fn wait_connected(&self, endpoint: Endpoint) -> Pending<(), Result<()>> {
        Pending::start(
            self,
            (),
            move |worker, ()| worker.start_wait_connected(endpoint, None),
            without_result,
        )
    }

    /// Connects to a listener at `host:port`. If the future is dropped, so is the connection.
    ///
    /// A host name is looked up with the system's resolver, which blocks the polling thread. A numeric
    /// address does not block.
    pub async fn dial(&self, host_and_port: &str) -> Result<Endpoint> {
        let route = route_to_listener(host_and_port);
        Ok(self.start((), |worker, ()| worker.start_dial_by(route, None)).await?.0.source())
    }

    /// Listens for clients, and returns the bound address. `LANEWIRE_SECRET` must be set.
    pub fn listen(&self, host_and_port: &str) -> Result<SocketAddr> {
        self.with(|worker| worker.listen(host_and_port))
    }

    /// Waits for the next client. If the future is dropped, the client stays queued for a later `accept`.
    pub async fn accept(&self) -> Result<Endpoint> {
        let find = |state: &mut LockedState| {
            let next = |worker: &mut Worker| match state.clients.pop_front() {
                None => worker.enter()?.engine.next_client(),
                client => Ok(client),
            };
            state.lifecycle.open_worker().and_then(next).transpose()
        };
        self.wait_on_key(WaitKey::Clients, find).await
    }

    /// Delivers what was sent to a peer, closes the session in good order and releases the endpoint, within
    /// `LANEWIRE_CLOSE_TIMEOUT`.
    pub fn disconnect(&self, endpoint: Endpoint) -> Pending<(), Result<()>> {
        Pending::start(self, (), move |worker, ()| worker.start_disconnect(endpoint), without_result)
    }

    /// Ends the session with a peer at once, drops what has not been delivered, and releases the endpoint.
    pub fn abort(&self, endpoint: Endpoint) -> Result<()> {
        self.with(|worker| worker.abort(endpoint))
    }

    /// The socket address of an endpoint's peer.
    pub fn peer_addr(&self, endpoint: Endpoint) -> Result<Option<SocketAddr>> {
        self.with(|worker| worker.peer_addr(endpoint))
    }
}
