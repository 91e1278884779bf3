//! How endpoints fail and close.

use std::{ffi::c_void, mem, ptr, rc::Rc, time::Instant};

use super::{Endpoint, Settings};
use crate::{
    abi::*,
    active,
    boundary::{pointer, refused},
    listener,
    request::{Kind, Param, Request},
    worker::{State, Worker},
};

/// An endpoint that the program has closed, and whose operations have not all ended.
pub struct Closing {
    endpoint: Rc<Endpoint>,
    request: Request,
    /// It ends the wait for a send that no receive ever matches.
    deadline: Instant,
}

impl Endpoint {
    /// Takes no more operations, and ends all that are pending, so that their buffers are free.
    fn stop(&self, state: &mut State, status: i8) {
        if !self.pending.borrow().is_empty() {
            state.collect();
        }
        for request in self.pending.take() {
            let header = request.header();
            // SAFETY: the request is open, and the caller holds the worker's lock.
            let ticket = unsafe {
                (*header).endpoint = ptr::null();
                (*header).ticket
            };
            let Some(ticket) = ticket else { continue };
            let is_abandoned = state.inner.raw().abandon(ticket);
            active::withdraw_data(self, state, request);
            // One that has ended meanwhile, or whose device memory a peer has yet to unmap, is collected as usual.
            if is_abandoned {
                state.pending -= 1;
                state.end_part(request, status);
            }
        }
        self.peer.set(None);
        self.failure.set(status);
        self.deferred.take().into_iter().for_each(|(request, _)| state.end_part(request, status));
        self.receives.borrow_mut().fail(state, status);
    }

    fn remove(&self, state: &mut State, status: i8) {
        let peer = self.peer();
        self.stop(state, status);
        listener::hang_up(self, peer.is_some(), state);
        state.streams.discard(self.id());
        state.unhandled_losses.retain(|&lost| lost != self.id());
        state.endpoints.remove_closed(self);
    }
}

/// Fails an endpoint, unless it has failed or closed already, and runs its error handler.
pub fn fail(worker: &Worker, endpoint: &Rc<Endpoint>, status: i8) {
    if endpoint.failure() != UCS_OK {
        return;
    }
    let is_client = endpoint.peer().is_none();
    let status = if is_client && status != UCS_ERR_REJECTED { UCS_ERR_NOT_CONNECTED } else { status };
    endpoint.stop(&mut worker.enter(), status);
    let Settings { on_error: handler, tolerates_failure, is_created, .. } = *endpoint.settings.borrow();
    if is_created && !tolerates_failure && matches!(status, UCS_ERR_UNREACHABLE | UCS_ERR_ENDPOINT_TIMEOUT) {
        worker.state().unhandled_losses.push(endpoint.id());
    }
    if let Some(ucp_err_handler_t { cb: Some(callback), arg }) = handler {
        // SAFETY: the program has given the handler for such arguments.
        unsafe { callback(arg, Rc::as_ptr(endpoint).cast(), status) }
    }
}

/// Fails all endpoints to a peer whose session has ended.
pub fn fail_peer(worker: &Worker, peer: lanewire::Endpoint, status: i8) {
    let endpoints = worker.state().endpoints.of_peer(peer).to_vec();
    endpoints.iter().for_each(|endpoint| fail(worker, endpoint, status));
}

impl Closing {
    /// Waits for the operations, then flushes the accesses, and then removes the endpoint. True once that is done.
    fn advance(&self, state: &mut State) -> bool {
        let Self { endpoint, request, deadline } = self;
        let is_busy = || !endpoint.pending.borrow().is_empty() || endpoint.has_deferred();
        if let Some(peer) = endpoint.peer().filter(|_| !is_busy() && endpoint.has_written.replace(false)) {
            // SAFETY: the request is open.
            unsafe { (*request.header()).further_parts += 1 };
            let started = state.inner.raw().flush(peer, request.token());
            endpoint.track(state, *request, started);
        }
        if !is_busy() {
            endpoint.remove(state, UCS_ERR_CANCELED);
        } else if Instant::now() >= *deadline {
            let why = "an endpoint closed with operations that did not end within LANEWIRE_CLOSE_TIMEOUT";
            // SAFETY: as above.
            unsafe { (*request.header()).outcome = refused(UCS_ERR_TIMED_OUT, why) };
            endpoint.remove(state, UCS_ERR_TIMED_OUT);
        } else {
            return false;
        }
        true
    }
}

/// Ends the closes that wait for nothing more.
#[cold]
pub fn advance_closes(state: &mut State) {
    for closing in mem::take(&mut state.closing) {
        if closing.advance(state) {
            state.end_part(closing.request, UCS_OK);
        } else {
            state.closing.push(closing);
        }
    }
}

/// A session that other endpoints may use goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, param: Param) -> *mut c_void {
    pointer(|| {
        // SAFETY: the handle is from `Rc::as_ptr`. This reference outlives the table's.
        let endpoint = unsafe {
            let _lock = (*endpoint).worker().lock();
            Rc::increment_strong_count(endpoint);
            Rc::from_raw(endpoint)
        };
        // SAFETY: the worker outlives its endpoints.
        let worker = unsafe { &*endpoint.worker };
        // The endpoint is moved in, so that its count changes under the lock.
        worker.start_with(param, Kind::Send, None, move |state, request| {
            endpoint.settings.borrow_mut().on_error = None;
            if param.flags() & UCP_EP_CLOSE_FLAG_FORCE != 0 {
                endpoint.remove(state, UCS_ERR_CANCELED);
                return false;
            }
            let deadline = Instant::now() + state.inner.context().close_timeout();
            let closing = Closing { endpoint, request, deadline };
            let is_pending = !closing.advance(state);
            state.closing.extend(is_pending.then_some(closing));
            is_pending
        })
    })
}
