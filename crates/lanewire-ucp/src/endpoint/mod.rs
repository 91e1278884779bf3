//! Endpoints. The library has one for each peer, and UCP any number, so each has a number besides its peer. The n-th that
//! one worker makes from another's address is paired with the n-th that the other makes from its own.

mod close;
mod query;
mod table;

use std::{
    cell::{Cell, RefCell},
    ffi::c_void,
    net::SocketAddr,
    ptr,
    rc::Rc,
};

pub use close::{Closing, advance_closes, fail, fail_peer, ucp_ep_close_nbx};
use lanewire::raw::Started;
pub use table::{Endpoints, THROUGH_LISTENER};

use crate::{
    abi::*,
    address,
    boundary::{Outcome, given, printed, socket_address, status, text_at},
    listener,
    request::Request,
    start::Operation,
    stream::Receives,
    worker::{State, Worker},
};

/// Names an endpoint among its worker's, and its stream too.
pub type PairId = lanewire::StreamId;

/// Only the holder of its worker's lock touches its cells. The program's handle is valid while the worker's table has it.
pub struct Endpoint {
    /// Where it sends. `None` until a client is accepted, and after a failure.
    peer: Cell<Option<lanewire::Endpoint>>,
    worker: *const Worker,
    id: Cell<PairId>,
    /// Whether it is paired with the next or the previous endpoint of its own worker, and not with itself.
    is_crossed: Cell<bool>,
    /// Whether its peer may be among those that a flush of the worker must visit.
    pub has_accessed: Cell<bool>,
    /// Whether it has started a write since its last flush. Only then does a close flush, as that fails if the peer has closed.
    pub has_written: Cell<bool>,
    failure: Cell<i8>,
    pub settings: RefCell<Settings>,
    pub receives: RefCell<Receives>,
    /// The requests whose operations the library has. Each knows its place here.
    pending: RefCell<Vec<Request>>,
    /// A client's operations until it is accepted.
    deferred: RefCell<Vec<(Request, Box<dyn Operation>)>>,
}

#[derive(Default)]
pub struct Settings {
    on_error: Option<ucp_err_handler_t>,
    /// Whether the program has asked to go on without this peer if it fails.
    tolerates_failure: bool,
    /// Whether the program has made it, and has not only been sent to.
    is_created: bool,
    user_data: *mut c_void,
    name: Option<String>,
    /// The local and the remote address, if it was made through a listener.
    pub sockets: Option<[SocketAddr; 2]>,
    /// Whether no other endpoint uses its session.
    pub owns_session: bool,
    /// Whether it is listed for `ucp_stream_worker_poll`.
    is_readable: bool,
}

impl Endpoint {
    fn new(worker: &Worker, id: PairId, peer: Option<lanewire::Endpoint>) -> Rc<Self> {
        let (is_crossed, has_accessed, has_written, settings, receives, pending, deferred) =
            Default::default();
        Rc::new(Self {
            peer: peer.into(),
            worker,
            id: id.into(),
            is_crossed,
            has_accessed,
            has_written,
            failure: UCS_OK.into(),
            settings,
            receives,
            pending,
            deferred,
        })
    }

    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: the worker owns its endpoints, and never moves.
        unsafe { &*self.worker }
    }

    #[inline(always)]
    pub fn peer(&self) -> Option<lanewire::Endpoint> {
        self.peer.get()
    }

    pub fn id(&self) -> PairId {
        self.id.get()
    }

    /// The number of the endpoint that it is paired with. It never changes once the program has the endpoint.
    pub fn remote_number(&self) -> u64 {
        let _lock = self.worker().lock();
        self.id().number ^ u64::from(self.is_crossed.get())
    }

    pub fn failure(&self) -> i8 {
        self.failure.get()
    }

    pub fn user_data(&self) -> *mut c_void {
        self.settings.borrow().user_data
    }

    pub fn defer(&self, request: Request, operation: Box<dyn Operation>) {
        self.deferred.borrow_mut().push((request, operation));
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.borrow().is_empty()
    }

    /// As [`State::track`], and lists an operation that is pending.
    pub fn track(&self, state: &mut State, request: Request, started: lanewire::Result<Started>) -> bool {
        if matches!(started, Ok(Started::Pending(_))) {
            let mut pending = self.pending.borrow_mut();
            // SAFETY: the request is open.
            unsafe {
                ((*request.header()).endpoint, (*request.header()).place) = (self, pending.len() as u32)
            };
            pending.push(request);
        }
        state.track(request, started)
    }

    /// For the request at this place, whose operation has ended.
    pub fn unlist(&self, place: u32) {
        let mut pending = self.pending.borrow_mut();
        pending.swap_remove(place as usize);
        // SAFETY: a listed request is open.
        pending.get(place as usize).inspect(|moved| unsafe { (*moved.header()).place = place });
    }

    /// For a client that its server has accepted.
    pub fn connect(&self, state: &mut State, peer: lanewire::Endpoint) {
        self.peer.set(Some(peer));
        for (request, operation) in self.deferred.take() {
            let started = operation(state, peer, request);
            if !self.track(state, request, started) {
                state.ended.push_back(request);
            }
        }
    }

    /// # Safety
    /// The crate's contract.
    unsafe fn configure(&self, params: *const ucp_ep_params_t) {
        let mut settings = self.settings.borrow_mut();
        // SAFETY: the crate's contract.
        unsafe {
            settings.on_error =
                given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER).or(settings.on_error);
            settings.tolerates_failure |= settings.on_error.is_some_and(|handler| handler.cb.is_some())
                || given!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
                    .is_some_and(|mode| mode != 0);
            settings.user_data =
                given!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA).unwrap_or(settings.user_data);
            settings.name = given!(params.name if UCP_EP_PARAM_FIELD_NAME)
                .and_then(|name| text_at(name))
                .or(settings.name.take());
        }
    }
}

/// # Safety
/// The crate's contract.
unsafe fn create(
    worker: &Worker,
    state: &mut State,
    params: *const ucp_ep_params_t,
) -> Outcome<Rc<Endpoint>> {
    // SAFETY: the crate's contract.
    unsafe {
        let flags = given!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        if let Some(request) = given!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST) {
            return listener::accept(worker, state, *Box::from_raw(request.cast()));
        } else if let Some(server) = given!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            return listener::dial(
                worker,
                state,
                socket_address(server)?,
                flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0,
            );
        }
        let address = address::unpack(
            given!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS).ok_or(UCS_ERR_INVALID_PARAM)?,
        )?;
        let peer = state.inner.connect(&address).map_err(printed)?;
        // As on UCX. A program that only receives from the peer would otherwise wait for ever.
        let explanation = state.inner.explain(peer).map_err(printed)?;
        if explanation.lanes.is_empty() {
            lanewire_ffi::print(&format_args!("no lane leads to {}", explanation.to_string().trim_end()));
            return Err(UCS_ERR_UNREACHABLE);
        }
        let endpoint = state.endpoints.create_next(worker, peer);
        endpoint
            .is_crossed
            .set(flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && address == state.inner.address());
        if given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER)
            .is_some_and(|handler| handler.cb.is_some())
        {
            // Only a connection shows that its peer has died. A failure comes as an event.
            let _ = state.inner.is_connected(endpoint.id().peer);
        }
        Ok(endpoint)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: *const ucp_ep_params_t,
    out: *mut *const Endpoint,
) -> i8 {
    status(|| {
        // SAFETY: the crate's contract.
        worker.with(|state| unsafe {
            let endpoint = create(worker, state, params)?;
            endpoint.configure(params);
            endpoint.settings.borrow_mut().is_created = true;
            out.write(Rc::as_ptr(&endpoint));
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_modify_nb(endpoint: &Endpoint, params: *const ucp_ep_params_t) -> *mut c_void {
    crate::boundary::pointer(|| {
        let _lock = endpoint.worker().lock();
        // SAFETY: the crate's contract.
        unsafe { endpoint.configure(params) };
        Ok(ptr::null_mut())
    })
}
