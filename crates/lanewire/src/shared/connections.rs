//! Making and closing endpoints.

use std::{net::SocketAddr, time::Instant};

use super::{Pending, SharedWorker, pending::without_result, state::State, waiting::WaitKey};
use crate::{
    api::{Request, Worker, resolve},
    error::Result,
    message::Endpoint,
    os,
    protocol::{Engine, Task},
    wire::address::Address,
};

/// Ends when an endpoint's wireup has.
struct Connecting(Endpoint);

impl Task for Connecting {
    fn advance(&mut self, engine: &mut Engine, _: bool) -> Option<Result<usize>> {
        engine.is_connected(self.0).map(|is_connected| is_connected.then_some(0)).transpose()
    }

    fn withdraw(&mut self, _: &mut Engine) {}
}

/// Ends when an endpoint has closed. At its deadline it gives the endpoint's error, before the operation's own
/// time limit can.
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

/// An endpoint that nobody has been told of yet. It is closed if nobody will be.
struct Unclaimed<'a>(&'a SharedWorker, Option<Endpoint>);

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        drop(self.1.map(|endpoint| self.0.disconnect(endpoint)));
    }
}

/// Connections. Each call is like the [`Worker`]'s of the same name.
impl SharedWorker {
    /// The endpoint for the worker at an address. It connects on first use, and no send completes before that.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        self.with(|worker| worker.connect(address))
    }

    /// Connects an endpoint now. The future ends when wireup has.
    pub fn wait_connected(&self, endpoint: Endpoint) -> Pending<(), Result<()>> {
        let start = move |worker: &mut Worker, ()| {
            Request::try_start(worker.enter(), (), |turn, ()| {
                Ok(match Connecting(endpoint).advance(&mut turn.engine, true) {
                    Some(result) => turn.engine.task_ended(result),
                    None => turn.start_owned(Box::new(Connecting(endpoint)), None),
                })
            })
        };
        Pending::start(self, (), start, without_result)
    }

    /// Connects to a listener at `host:port`. If the future is dropped, so is the connection.
    ///
    /// The system's resolver looks a host's name up, which blocks the polling thread. A numeric address does not.
    pub async fn dial(&self, host_and_port: &str) -> Result<Endpoint> {
        let addresses = resolve(host_and_port)?;
        let endpoint = self.with(|worker| worker.enter()?.engine.dial(host_and_port.trim(), addresses))?;
        let mut unclaimed = Unclaimed(self, Some(endpoint));
        self.wait_connected(endpoint).await?;
        unclaimed.1 = None;
        Ok(endpoint)
    }

    /// Opens a port for clients, and gives the address that it got. It needs `LANEWIRE_SECRET`.
    pub fn listen(&self, host_and_port: &str) -> Result<SocketAddr> {
        self.with(|worker| worker.listen(host_and_port))
    }

    /// Waits for the next client. If the future is dropped, the client waits for another.
    pub async fn accept(&self) -> Result<Endpoint> {
        let find = |state: &mut State| {
            let next = |worker: &mut Worker| match state.clients.pop_front() {
                None => worker.enter()?.engine.next_client(),
                client => Ok(client),
            };
            state.lifecycle.open_worker().and_then(next).transpose()
        };
        self.wait_in_line(WaitKey::Clients, find).await
    }

    /// Delivers what was sent to a peer, says goodbye and releases the endpoint, within `LANEWIRE_CLOSE_TIMEOUT`.
    pub fn disconnect(&self, endpoint: Endpoint) -> Pending<(), Result<()>> {
        let timeout = self.context().local.config.close_timeout;
        let start = move |worker: &mut Worker, ()| {
            Request::try_start(worker.enter(), (), |turn, ()| {
                turn.engine.begin_close(endpoint);
                let task = Disconnecting(endpoint, os::now().checked_add(timeout));
                Ok(turn.start_owned(Box::new(task), Some(timeout)))
            })
        };
        Pending::start(self, (), start, without_result)
    }
}
