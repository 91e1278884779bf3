//! Connecting, listening, explaining the choice of lanes, and disconnecting.

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    time::Duration,
};

use super::{Request, Worker, request::Finish};
use crate::{
    error::{Error, ErrorKind, Result, ensure},
    link::{LaneChange, Route},
    message::Endpoint,
    protocol::Condition,
    redaction::redact,
    wire::address::Address,
    wireup::Explanation,
};

/// Resolves a listener's name, which may block.
pub fn route_to_listener(host_and_port: &str) -> Result<Route> {
    Ok(Route::Host(host_and_port.trim().into(), resolve(host_and_port)?))
}

fn resolve(host_and_port: &str) -> Result<Vec<SocketAddr>> {
    let text = host_and_port.trim();
    // The resolver would leak a credential to a name server.
    ensure!(
        redact(text) == text,
        "a credential was given where HOST:PORT belongs; a worker's address goes to `connect`"
    );
    // The standard library takes a device's name, as in `[fe80::1%eth0]:7000`, only without the brackets.
    let scoped = text
        .strip_prefix('[')
        .filter(|it| it.contains('%') && it.contains("]:"))
        .map(|it| it.replace("]:", ":"));
    let addresses =
        scoped.as_deref().unwrap_or(text).to_socket_addrs().map_err(|cause| match cause.kind() {
            std::io::ErrorKind::InvalidInput => {
                let port = text.rsplit(':').next().unwrap_or_default();
                let is_ip_or_has_port =
                    text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || port.parse::<i32>().is_ok();
                // Any other text may be a secret.
                let what = if is_ip_or_has_port { format!("{text:?}") } else { "the given text".into() };
                Error::invalid(format!("{what} is not HOST:PORT or [IPV6]:PORT: {cause}"))
            }
            _ => Error::new(ErrorKind::Unreachable, format!("cannot resolve {text:?}: {cause}")),
        })?;
    Ok(addresses.collect())
}

impl Worker {
    /// Returns the endpoint for the worker at `address`. The connection is made on first use, and no send
    /// completes before then.
    ///
    /// A peer always has the same endpoint, whichever side connected first, and also after a disconnect. The
    /// exceptions are an endpoint that has failed and one whose peer closed without taking a completed send:
    /// these stay failed, and `connect` returns a new endpoint. Only the first `connect` to a peer can return
    /// its failed endpoint, and only if messages from that peer are still waiting to be received.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        Ok(self.enter()?.engine.connect(address, None))
    }

    /// The [`worker_id`](Address::worker_id) of an endpoint's peer, as reported by that peer.
    pub fn worker_id_of(&mut self, endpoint: Endpoint) -> Option<u64> {
        self.enter().ok()?.engine.core.worker_id_of(endpoint)
    }

    /// The socket address of an endpoint's peer: the other end of the TCP connection that began or last resumed their
    /// session. It stays known after the session has ended.
    ///
    /// Shared memory has no socket address. There it is the address that was dialled, or else the TCP port of the peer's
    /// worker on this host. It is `None` if that has no port, or has not been reached.
    pub fn peer_addr(&mut self, endpoint: Endpoint) -> Result<Option<SocketAddr>> {
        self.enter()?.engine.core.peer_addr(endpoint)
    }

    /// Connects to a listener at `host:port`, and waits until wireup is complete. Each call makes a new
    /// endpoint.
    ///
    /// Both sides must have the same `LANEWIRE_SECRET`. The server does not need to be able to connect to
    /// this host.
    ///
    /// # Errors
    /// `Config` if no secret is set, `Incompatible` if the secrets differ, and `Unreachable` if nothing
    /// listens there.
    ///
    /// # Examples
    ///
    /// ```
    /// # let context = lanewire::Context::builder().devices("lo").secret("example").build()?;
    /// let (mut server, mut client) = (context.worker()?, context.worker()?);
    /// let port = server.listen("127.0.0.1:0")?.port();
    ///
    /// let to_server = client.dial(&format!("127.0.0.1:{port}"))?;
    /// client.send(to_server, 1, b"hello")?;
    ///
    /// let to_client = server.accept()?;
    /// let (status, greeting) = server.recv_payload(1)?;
    /// assert_eq!((status.source(), &greeting[..]), (to_client, &b"hello"[..]));
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn dial(&mut self, host_and_port: &str) -> Result<Endpoint> {
        let request = self.start_dial(host_and_port, None);
        Ok(self.wait(request)?.0.source())
    }

    /// Starts a [`dial`](Self::dial), which may have a time limit. It waits only for name resolution. The new
    /// endpoint is the [source](crate::Status::source) of the request's status.
    ///
    /// If the request fails, or is dropped or abandoned, the connection is closed.
    pub fn start_dial(&mut self, host_and_port: &str, timeout: Option<Duration>) -> Request<()> {
        self.start_dial_by(route_to_listener(host_and_port), timeout)
    }

    pub(crate) fn start_dial_by(&mut self, route: Result<Route>, timeout: Option<Duration>) -> Request<()> {
        Request::start_condition(self, timeout, |engine| engine.dial(route?).map(Condition::Dialled))
    }

    /// As [`dial`](Self::dial), but waits only for name resolution. No send completes before wireup is
    /// complete.
    pub fn dial_lazily(&mut self, host_and_port: &str) -> Result<Endpoint> {
        let route = route_to_listener(host_and_port)?;
        self.enter()?.engine.dial(route)
    }

    /// Returns whether an endpoint's wireup is complete, and starts it if necessary. It never waits.
    pub fn is_connected(&mut self, endpoint: Endpoint) -> Result<bool> {
        self.enter()?.engine.is_connected(endpoint)
    }

    /// Connects an endpoint now, and waits until wireup is complete.
    pub fn wait_connected(&mut self, endpoint: Endpoint) -> Result<()> {
        let request = self.start_wait_connected(endpoint, None);
        Ok(self.wait(request).map(drop)?)
    }

    /// Connects an endpoint now. The request completes when wireup does. Wireup continues if the request
    /// times out, or is cancelled or dropped.
    pub fn start_wait_connected(&mut self, endpoint: Endpoint, timeout: Option<Duration>) -> Request<()> {
        Request::start_condition(self, timeout, |_| Ok(Condition::Connected(endpoint)))
    }

    /// Listens for clients, and returns the bound address. Port 0 picks a free port of `LANEWIRE_PORTS`, and
    /// `[::]` listens on every IPv4 and IPv6 address. `LANEWIRE_SECRET` must be set.
    pub fn listen(&mut self, host_and_port: &str) -> Result<SocketAddr> {
        let addresses = resolve(host_and_port)?;
        let mut guard = self.enter()?;
        let mut outcome = Err(Error::invalid(format!("{host_and_port:?} has no address")));
        for address in addresses {
            outcome = outcome.or_else(|_| guard.engine.core.reactor.listen(address));
        }
        outcome
    }

    /// Closes a port that [`listen`](Self::listen) opened. Its clients stay connected, but cannot reconnect
    /// after a connection reset.
    pub fn stop_listening(&mut self, address: SocketAddr) -> Result<()> {
        let mut guard = self.enter()?;
        let was_open = guard.engine.core.reactor.stop_listening(address);
        guard.engine.check_accepts();
        ensure!(was_open, "this worker does not listen on {address}");
        Ok(())
    }

    /// Waits for the next client. Calling this is optional: clients' messages arrive without it.
    pub fn accept(&mut self) -> Result<Endpoint> {
        self.accept_timeout(Duration::MAX)?.ok_or_else(|| Error::new(ErrorKind::TimedOut, "no client came"))
    }

    /// As [`accept`](Self::accept), but returns `None` after `timeout`. A timeout of zero polls once.
    pub fn accept_timeout(&mut self, timeout: Duration) -> Result<Option<Endpoint>> {
        self.enter()?.wait_until(Some(timeout), |engine, _| engine.next_client().transpose()).transpose()
    }

    /// Starts an [`accept`](Self::accept), which may have a time limit. The client is the
    /// [source](crate::Status::source) of the request's status. Pending accepts get clients in the order in
    /// which they were started, and fail with `InvalidInput` when the last listener is closed.
    ///
    /// If the request is dropped or abandoned, a client that it had taken goes to the next accept.
    pub fn start_accept(&mut self, timeout: Option<Duration>) -> Request<()> {
        Request::start_condition(self, timeout, |_| Ok(Condition::Client))
    }

    /// The lanes to a peer, the paths that were refused, and the reasons for both.
    pub fn explain(&mut self, endpoint: Endpoint) -> Result<Explanation> {
        self.enter()?.engine.core.explain(endpoint)
    }

    /// Delivers what was sent to a peer, closes the session in good order and releases the endpoint.
    ///
    /// It waits for at most `LANEWIRE_CLOSE_TIMEOUT`, and fails as [`close`](Self::close) does.
    /// Receives and calls that still wait for this peer fail with `Closed`.
    pub fn disconnect(&mut self, endpoint: Endpoint) -> Result<()> {
        let request = self.start_disconnect(endpoint);
        Ok(self.wait(request).map(drop)?)
    }

    /// Starts a [`disconnect`](Self::disconnect). Closing continues if the request is cancelled, abandoned or
    /// dropped, and the close timeout then starts again. The next disconnect or [`close`](Self::close) reports a loss
    /// that no request has returned. Until closing has ended, the endpoint refuses every call with `Closed`, also after a
    /// [`connect`](Self::connect).
    pub fn start_disconnect(&mut self, endpoint: Endpoint) -> Request<()> {
        let finish: Finish<()> = |(), engine, op| _ = engine.keep_outcome(op);
        Request::start(self.enter(), (), Some(finish), |guard, ()| guard.engine.start_disconnect(endpoint))
    }

    /// Ends the session with a peer at once, and releases the endpoint. What has not been delivered is dropped, and the
    /// operations that wait for this peer fail with `Closed`.
    ///
    /// The peer gets `PeerLost`. If the network has no room for that notice, it may take `LANEWIRE_PEER_TIMEOUT`.
    /// [`connect`](Self::connect) then gives a new endpoint.
    pub fn abort(&mut self, endpoint: Endpoint) -> Result<()> {
        self.enter().map(|mut guard| guard.engine.abort(endpoint))
    }

    /// Sets the callback for errors that no operation reports. [`Error::peer`] names the endpoint.
    ///
    /// It hears of a peer that is lost or unreachable, of a put or a long message that the peer refused after it had
    /// completed, and of a one-way message for which this worker has no handler. Without a callback, the first few
    /// dropped messages are reported on standard error.
    pub fn on_error(&mut self, callback: impl FnMut(&Error) + Send + 'static) {
        self.owner_state.handlers.on_error = Some(Box::new(callback));
    }

    /// Sets the callback that runs when a network lane goes down or comes back.
    pub fn on_lane_change(&mut self, callback: impl FnMut(&LaneChange) + Send + 'static) {
        self.owner_state.handlers.on_lane_change = Some(Box::new(callback));
    }

    /// Sets the callback that runs when a peer closes its endpoint in good order.
    pub fn on_close(&mut self, callback: impl FnMut(Endpoint) + Send + 'static) {
        self.owner_state.handlers.on_close = Some(Box::new(callback));
    }
}
