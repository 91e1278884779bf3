//! Connections by socket address.
//!
//! A client dials the listener and sends a request. The server may accept that on any of its workers. The listener's own
//! worker answers on the client's session, and any other connects to the client's address.

use std::{
    collections::HashMap,
    ffi::c_void,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ptr,
    rc::Rc,
};

use lanewire::{Active, Address};

use crate::{
    abi::*,
    boundary::{Outcome, answer, given, printed, quietly, socket_address, socket_storage, status},
    datatype::Buffer,
    endpoint::{self, Endpoint, PairId, THROUGH_LISTENER},
    inbox::{CONNECTION, Event},
    worker::{State, Worker},
};

/// The codes in a message's second argument.
const REQUEST: u64 = 0;
const ACCEPT: u64 = 1;
const REJECT: u64 = 2;
const CLOSE: u64 = 3;

pub enum ConnectionMessage {
    /// With the port that was dialled, the client's id if it gives one, and its address as the payload.
    Request {
        port: u16,
        client_id: Option<u64>,
        address: Address,
    },
    Accept,
    Reject,
    Close,
}

impl ConnectionMessage {
    pub fn parse(args: &[u64], payload: &[u8]) -> Option<Self> {
        Some(match *args.get(1..)? {
            [REQUEST, port, ref id @ ..] => Self::Request {
                port: port as u16,
                client_id: id.first().copied(),
                address: Address::from_bytes(payload).ok()?,
            },
            [ACCEPT] => Self::Accept,
            [REJECT] => Self::Reject,
            [CLOSE] => Self::Close,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Listener {
    worker: *const Worker,
    bound: SocketAddr,
    handler: ucp_listener_conn_handler_t,
    /// Whether the handler gets an endpoint, and not a request.
    accepts_all: bool,
}

pub struct ConnectionRequest {
    listener: Listener,
    from: PairId,
    client_id: Option<u64>,
    address: Address,
    socket: SocketAddr,
}

/// A worker's listeners, and its sessions that are being made or ended.
#[derive(Default)]
pub struct Connections {
    listeners: Vec<Listener>,
    /// The sessions on which clients wait for an answer, by the numbers of their endpoints.
    dialled: HashMap<u64, lanewire::Endpoint>,
    dials: u64,
    disconnects: Vec<lanewire::Request<()>>,
}

fn send(worker: &Worker, state: &mut State, to: PairId, args: &[u64], payload: Vec<u8>) {
    let (args, Buffer { start, len, staging }) = ([&[to.number], args].concat(), Buffer::owning(payload));
    // SAFETY: the request keeps the payload.
    state.start_hidden(worker, staging, |state, hidden| unsafe {
        state.inner.raw().send_active(
            to.peer,
            Active::handler(CONNECTION).args(&args),
            start,
            len,
            hidden.token(),
        )
    });
}

/// Ends a session once its messages are delivered. The library forgets it when a later call has collected the result.
fn disconnect(state: &mut State, session: lanewire::Endpoint) {
    let State { inner, connections: Connections { disconnects, .. }, .. } = state;
    let ended: Vec<_> = disconnects.extract_if(.., |request| inner.test(request)).collect();
    ended.into_iter().for_each(|request| drop(inner.wait(request)));
    disconnects.push(inner.start_disconnect(session));
}

fn unspecified_like(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(
        if address.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() },
        0,
    )
}

pub fn dial(worker: &Worker, state: &mut State, server: SocketAddr, sends_id: bool) -> Outcome<Rc<Endpoint>> {
    let (peer, address) =
        (state.inner.dial_lazily(&server.to_string()).map_err(printed)?, state.inner.address());
    state.is_served = true;
    state.connections.dials += 1;
    // Two workers may dial each other, so the numbers of one must differ from those of the other.
    let id =
        PairId { peer, number: address.worker_id().wrapping_add(state.connections.dials) | THROUGH_LISTENER };
    state.connections.dialled.insert(id.number, peer);
    let args: Vec<_> =
        [REQUEST, server.port().into()].into_iter().chain(sends_id.then_some(worker.client_id)).collect();
    send(worker, state, id, &args, address.to_bytes());
    let endpoint = state.endpoints.add(worker, id, None);
    let mut settings = endpoint.settings.borrow_mut();
    (settings.sockets, settings.owns_session) = (Some([unspecified_like(server), server]), true);
    drop(settings);
    Ok(endpoint)
}

pub fn accept(worker: &Worker, state: &mut State, request: ConnectionRequest) -> Outcome<Rc<Endpoint>> {
    let owns_session = ptr::eq(request.listener.worker, worker);
    let peer = if owns_session {
        request.from.peer
    } else {
        state.inner.connect(&request.address).map_err(printed)?
    };
    let id = PairId { peer, ..request.from };
    state.is_served = true;
    send(worker, state, id, &[ACCEPT], Vec::new());
    if state.inner.is_connected(peer).is_err() {
        // The client went while the program held its request, and no endpoint was there to fail.
        worker.inbox.push(Event::Closed(peer));
    }
    let endpoint = state.endpoints.add(worker, id, Some(peer));
    let mut settings = endpoint.settings.borrow_mut();
    (settings.sockets, settings.owns_session) =
        (Some([request.listener.bound, request.socket]), owns_session);
    drop(settings);
    Ok(endpoint)
}

/// The clients that wait to be accepted, and have operations that wait for that.
pub fn clients_with_deferred(state: &State) -> Vec<Rc<Endpoint>> {
    let clients = state
        .connections
        .dialled
        .iter()
        .filter_map(|(&number, &peer)| state.endpoints.find(PairId { peer, number }));
    clients.filter(|client| client.has_deferred()).collect()
}

/// Tells the other side that an endpoint which was made through a listener closes.
pub fn hang_up(endpoint: &Endpoint, was_connected: bool, state: &mut State) {
    let id = endpoint.id();
    state.connections.dialled.remove(&id.number);
    if endpoint.settings.borrow().owns_session {
        disconnect(state, id.peer);
    } else if id.number & THROUGH_LISTENER != 0 && was_connected {
        send(endpoint.worker(), state, id, &[CLOSE], Vec::new());
    }
}

pub fn handle(worker: &Worker, from: PairId, message: ConnectionMessage) {
    let mut state = worker.enter();
    let (endpoint, status) = match message {
        ConnectionMessage::Request { port, client_id, address } => {
            drop(state);
            return on_request(worker, from, port, client_id, address);
        }
        ConnectionMessage::Accept => {
            let dialled = state.connections.dialled.remove(&from.number);
            let client = dialled.and_then(|peer| state.endpoints.find(PairId { peer, ..from }));
            let Some(client) = client.filter(|client| client.failure() == UCS_OK) else {
                return send(worker, &mut state, from, &[CLOSE], Vec::new());
            };
            if let Some(session) = dialled.filter(|&session| session != from.peer) {
                state.endpoints.move_to(&client, from.peer);
                client.settings.borrow_mut().owns_session = false;
                disconnect(&mut state, session);
            }
            return client.connect(&mut state, from.peer);
        }
        ConnectionMessage::Reject => (state.endpoints.find(from), UCS_ERR_REJECTED),
        ConnectionMessage::Close => (state.endpoints.find(from), UCS_ERR_CONNECTION_RESET),
    };
    drop(state);
    endpoint.inspect(|endpoint| endpoint::fail(worker, endpoint, status));
}

fn on_request(worker: &Worker, from: PairId, port: u16, client_id: Option<u64>, address: Address) {
    let mut state = worker.state();
    let listeners = &state.connections.listeners;
    // The client may have dialled a port that is forwarded to the listener's.
    let Some(&listener) =
        listeners.iter().find(|listener| listener.bound.port() == port).or(listeners.first())
    else {
        return send(worker, &mut state, from, &[REJECT], Vec::new());
    };
    // A client on this host has moved to shared memory, and has no socket.
    let lanes = state.inner.explain(from.peer).map(|explanation| explanation.lanes).unwrap_or_default();
    let socket =
        lanes.iter().find_map(|lane| lane.remote.parse().ok()).unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let request = ConnectionRequest { listener, from, client_id, address, socket };
    let argument: Outcome<*const c_void> = match listener.accepts_all {
        true => accept(worker, &mut state, request).map(|endpoint| Rc::as_ptr(&endpoint).cast()),
        false => Ok(Box::into_raw(Box::new(request)).cast_const().cast()),
    };
    drop(state);
    if let (Some(callback), Ok(argument)) = (listener.handler.cb, argument) {
        // SAFETY: the program has given the handler for such arguments.
        unsafe { callback(argument, listener.handler.arg) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: *const ucp_listener_params_t,
    out: *mut *mut Listener,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let wanted = socket_address(
            given!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR).ok_or(UCS_ERR_INVALID_PARAM)?,
        )?;
        let for_endpoints = given!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let handler = for_endpoints
            .xor(given!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER))
            .ok_or(UCS_ERR_INVALID_PARAM)?;
        worker.with(|state| {
            // Programs try the next port after `UCS_ERR_BUSY`.
            let bound = state
                .inner
                .listen(&wanted.to_string())
                .map_err(printed)
                .map_err(|status| if status == UCS_ERR_IO_ERROR { UCS_ERR_BUSY } else { status })?;
            let listener = Listener { worker, bound, handler, accepts_all: for_endpoints.is_some() };
            state.is_served = true;
            state.connections.listeners.push(listener);
            out.write(Box::into_raw(Box::new(listener)));
            Ok(())
        })
    })
}

impl Listener {
    fn worker(&self) -> &Worker {
        // SAFETY: the program destroys a listener before its worker.
        unsafe { &*self.worker }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Box<Listener>) {
    quietly(|| {
        listener.worker().with(|state| {
            state.connections.listeners.retain(|other| other.bound != listener.bound);
            let _ = state.inner.stop_listening(listener.bound);
        });
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_query(listener: &Listener, attributes: *mut ucp_listener_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    unsafe {
        answer!(attributes { sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR: socket_storage(listener.bound) })
    };
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(listener: &Listener, request: Box<ConnectionRequest>) -> i8 {
    status(|| {
        listener.worker().with(|state| send(listener.worker(), state, request.from, &[REJECT], Vec::new()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_conn_request_query(
    request: &ConnectionRequest,
    attributes: *mut ucp_conn_request_attr_t,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        answer!(attributes {
            client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR: socket_storage(request.socket),
            client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID: request.client_id.ok_or(UCS_ERR_UNSUPPORTED)?,
        });
        Ok(())
    })
}
