//! Connecting, listening and disconnecting, as futures.

use std::net::SocketAddr;

use super::{Pending, SharedWorker, pending::without_result, state::LockedState, waiting::WaitKey};
use crate::{
    api::{Worker, route_to_listener},
    error::Result,
    message::Endpoint,
    wire::address::Address,
};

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
}
