//! Connecting, listening and disconnecting, as futures.

use std::{net::SocketAddr, time::Instant};

use super::{Pending, SharedWorker, pending::without_result, state::LockedState, waiting::WaitKey};
use crate::{
    api::{Request, Worker, resolve},
    error::Result,
    link::Route,
    message::Endpoint,
    os,
    protocol::{Engine, Task},
    wire::address::Address,
};

/// A task that completes when an endpoint's wireup does.
struct Connecting(Endpoint);

impl Task for Connecting {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        engine.is_connected(self.0).map(|is_connected| is_connected.then_some(0)).transpose()
    }

    fn withdraw(&mut self, _: &mut Engine) {}
}

/// A task that completes when an endpoint has closed. It checks its deadline itself, so that it fails with
/// the endpoint's close error and not with a generic timeout.
struct Disconnecting(Endpoint, Option<Instant>);

impl Task for Disconnecting {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        let is_over = engine.has_ended(self.0) || self.1.is_some_and(|deadline| os::now() >= deadline);
        is_over.then(|| engine.finish_close(self.0).map(|()| 0))
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        let _ = engine.finish_close(self.0);
    }
}

/// Disconnects a newly dialled endpoint, unless `dial` gets to return it to the caller.
struct DisconnectOnDrop<'a>(&'a SharedWorker, Option<Endpoint>);

impl Drop for DisconnectOnDrop<'_> {
    fn drop(&mut self) {
        drop(self.1.map(|endpoint| self.0.disconnect(endpoint)));
    }
}

/// Connections. Each call is like the [`Worker`]'s of the same name.
impl SharedWorker {
    /// Returns the endpoint for the worker at `address`. The connection is made on first use, and no send
    /// completes before then.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        self.with(|worker| worker.connect(address))
    }

    /// Connects an endpoint now. The future completes when wireup does.
    pub fn wait_connected(&self, endpoint: Endpoint) -> Pending<(), Result<()>> {
        let start = move |worker: &mut Worker, ()| {
            Request::try_start(worker.enter(), (), |guard, ()| {
                Ok(match Connecting(endpoint).advance(&mut guard.engine, true) {
                    Some(result) => guard.engine.task_ended(result),
                    None => guard.start_owned(Box::new(Connecting(endpoint)), None),
                })
            })
        };
        Pending::start(self, (), start, without_result)
    }

    /// Connects to a listener at `host:port`. If the future is dropped, so is the connection.
    ///
    /// A host name is looked up with the system's resolver, which blocks the polling thread. A numeric
    /// address does not block.
    pub async fn dial(&self, host_and_port: &str) -> Result<Endpoint> {
        let addresses = resolve(host_and_port)?;
        let endpoint = self.with(|worker| {
            worker.enter()?.engine.dial(Route::Host(host_and_port.trim().into(), addresses))
        })?;
        let mut unclaimed = DisconnectOnDrop(self, Some(endpoint));
        self.wait_connected(endpoint).await?;
        unclaimed.1 = None;
        Ok(endpoint)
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
        let timeout = self.context().local.config.close_timeout;
        let start = move |worker: &mut Worker, ()| {
            Request::try_start(worker.enter(), (), |guard, ()| {
                guard.engine.begin_close(endpoint);
                let task = Disconnecting(endpoint, os::now().checked_add(timeout));
                Ok(guard.start_owned(Box::new(task), Some(timeout)))
            })
        };
        Pending::start(self, (), start, without_result)
    }
}
