//! Progress. The library's calls only collect what has happened. The program's callbacks run afterwards, as they start new
//! operations.

use std::{
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use lanewire::{ErrorKind, raw::Completion};

use crate::{
    abi::*,
    active,
    boundary::{Outcome, quietly, require, status_of},
    endpoint,
    inbox::Event,
    listener,
    request::{Kind, Request, ucp_request_free},
    start::record,
    stream,
    worker::{State, Worker},
};

impl State {
    /// Takes one turn, and collects the operations that have ended. True if anything happened.
    #[inline(always)]
    pub fn collect(&mut self) -> bool {
        let Self { inner, ended, pending, losses, .. } = self;
        let drained = inner.raw().drain(
            #[inline(always)]
            |completion| {
                // SAFETY: every token is a request's, which stays open until its operations have ended.
                let request = unsafe { Request::of_token(completion.token) };
                *pending -= 1;
                match record(request, completion.result, losses) {
                    true if request.is_plain() => _ = request.publish(),
                    true => {
                        // A flush that ends later may be published first, and must find a get's bytes in place.
                        request.unpack();
                        ended.push_back(request);
                    }
                    false => {}
                }
            },
        );
        drained.unwrap_or(false)
    }

    /// Fails the tagged receives that wait. True if there were any.
    #[cold]
    pub fn fail_receives(&mut self) -> bool {
        let (inner, mut failed) = (&mut self.inner, Vec::new());
        inner.raw().cancel_receives(0);
        let _ = inner.raw().drain(|completion| failed.push(completion));
        for Completion { token, result, .. } in failed {
            // SAFETY: as in `collect`.
            let request = unsafe { Request::of_token(token) };
            if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
                // SAFETY: the request is open.
                unsafe { (*request.header()).outcome = UCS_ERR_ENDPOINT_TIMEOUT };
            }
            self.pending -= 1;
            if record(request, result, &self.losses) {
                request.unpack();
                self.ended.push_back(request);
            }
        }
        !self.ended.is_empty()
    }
}

impl Worker {
    /// True if anything happened.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        let _lock = self.lock();
        let mut guard = self.state();
        let state = &mut *guard;
        if state.armed_by.is_some() {
            self.disarm(state);
        }
        let is_due = state.idle_polls.is_due(|| state.pending == 0 && !state.is_served);
        let has_moved = is_due && state.collect();
        if !state.closing.is_empty() {
            endpoint::advance_closes(state);
        }
        let is_idle = !has_moved && state.ended.is_empty() && !self.inbox.has_events();
        if is_idle && (state.unhandled_losses.is_empty() || !state.fail_receives()) {
            if is_due {
                state.idle_polls.back_off(&mut state.inner);
            }
            return false;
        }
        state.idle_polls.reset();
        let mut next = state.ended.pop_front();
        drop(guard);
        while let Some(request) = next {
            request.complete(self);
            next = self.state().ended.pop_front();
        }
        if self.inbox.has_events() {
            self.handle_events();
        }
        true
    }

    /// The thread that armed the worker has woken up. Any other must wake it.
    #[cold]
    fn disarm(&self, state: &mut State) {
        if state.armed_by.take() != Some(thread::current().id()) {
            self.waker.wake();
        }
    }

    #[inline(never)]
    fn handle_events(&self) {
        // A callback that probes can add events for ever, so only those that are there now count.
        for event in (0..self.inbox.len()).map_while(|_| self.inbox.pop()) {
            match event {
                Event::Active(message) => active::deliver(self, message),
                Event::Stream { from } => stream::deliver(self, from),
                Event::Connection { from, message } => listener::handle(self, from, message),
                Event::Closed(peer) => self.handle_close(peer),
                // The next flush reports a put that was refused.
                Event::Failed(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Rejected) => {
                    lanewire_ffi::print(&error)
                }
                Event::Failed(error) => {
                    self.state().losses.print(&error);
                    error
                        .peer()
                        .into_iter()
                        .for_each(|peer| endpoint::fail_peer(self, peer, status_of(&error)));
                }
            }
        }
        while let Some(request) = self.next_ended() {
            request.complete(self);
        }
    }

    /// The library may tell of a close before it has handed over the peer's last messages.
    fn handle_close(&self, peer: lanewire::Endpoint) {
        self.enter().collect();
        if self.inbox.has_message_from(peer) {
            self.inbox.push(Event::Closed(peer));
        } else {
            endpoint::fail_peer(self, peer, UCS_ERR_CONNECTION_RESET);
        }
    }

    fn next_ended(&self) -> Option<Request> {
        self.state().ended.pop_front()
    }

    /// Makes progress until what a call has returned is complete, and frees it.
    ///
    /// # Safety
    /// A request must be this worker's, and the caller's to free.
    pub unsafe fn wait(&self, started: Outcome<*mut c_void>) -> Outcome {
        let Some(handle) = Some(started?).filter(|handle| !handle.is_null()) else { return Ok(()) };
        // SAFETY: the caller vouches for the request.
        let request = unsafe { Request::of_handle(handle) };
        while request.status() == UCS_INPROGRESS {
            self.progress();
        }
        let status = request.status();
        // SAFETY: as above.
        unsafe { ucp_request_free(handle) };
        require(status == UCS_OK, status)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> u32 {
    catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || worker.progress().into(),
    ))
    .unwrap_or(0)
}

/// Only a tagged receive that has not matched can be cancelled. Its callback runs within this call.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_cancel(worker: &Worker, handle: *mut c_void) {
    // SAFETY: the crate's contract.
    quietly(|| unsafe {
        let (_lock, request) = (worker.lock(), Request::of_handle(handle));
        let Some(ticket) =
            (*request.header()).ticket.filter(|_| (*request.header()).kind == Kind::TagReceive)
        else {
            return;
        };
        let mut state = worker.enter();
        state.inner.raw().cancel(ticket);
        state.collect();
        let at = state.ended.iter().position(|&other| other == request);
        if at.and_then(|at| state.ended.remove(at)).is_some() {
            drop(state);
            request.complete(worker);
        }
    });
}
