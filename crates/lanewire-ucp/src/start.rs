//! Starts operations, and turns what the library returns into what UCP's calls do: null, an error or a request.

use std::{ffi::c_void, mem, ptr};

use lanewire::{Error, ErrorKind, Status, raw::Started};

use crate::{
    abi::*,
    active,
    boundary::{Outcome, printed, require, status_of},
    datatype::Staging,
    endpoint::Endpoint,
    request::{Kind, Param, Request},
    worker::{State, Worker},
};

/// Starts an operation to a peer, with the request's token.
pub trait Operation:
    FnOnce(&mut State, lanewire::Endpoint, Request) -> lanewire::Result<Started> + 'static
{
}

impl<F: FnOnce(&mut State, lanewire::Endpoint, Request) -> lanewire::Result<Started> + 'static> Operation
    for F
{
}

/// Stores a result in its request. True if the request waits for nothing else.
#[inline(always)]
pub fn record(
    request: Request,
    result: lanewire::Result<Status>,
    losses: &lanewire_ffi::LossPrinter,
) -> bool {
    let header = request.header();
    // SAFETY: the request is open, and the caller holds its worker's lock.
    unsafe {
        match result {
            Ok(status) => {
                (*header).info = ucp_tag_recv_info_t { sender_tag: status.tag(), length: status.len() }
            }
            Err(error) => record_error(request, error, losses),
        }
        if (*header).kind != Kind::TagReceive {
            record_other(request);
        }
        end_part(request)
    }
}

/// # Safety
/// The request must be open, and its worker locked.
#[inline(never)]
unsafe fn record_other(request: Request) {
    let header = request.header();
    // SAFETY: an endpoint clears this pointer before it closes.
    unsafe {
        mem::take(&mut (*header).endpoint).as_ref().inspect(|endpoint| endpoint.unlist((*header).place));
        if (*header).kind != Kind::Send && (*header).outcome == UCS_OK {
            (*header).outcome = active::status_in((*header).info.sender_tag);
        }
    }
}

/// True if the request waits for nothing else.
///
/// # Safety
/// As for `record_other`.
#[inline(always)]
pub unsafe fn end_part(request: Request) -> bool {
    let header = request.header();
    // SAFETY: the caller vouches for the request.
    unsafe { (*header).further_parts.checked_sub(1).map(|left| (*header).further_parts = left).is_none() }
}

#[cold]
fn record_error(request: Request, error: Error, losses: &lanewire_ffi::LossPrinter) {
    let header = request.header();
    // SAFETY: as in `record`.
    unsafe {
        if let Some(status) = error.status() {
            (*header).info = ucp_tag_recv_info_t { sender_tag: status.tag(), length: status.len() };
        }
        let status = report(error, losses);
        if (*header).outcome == UCS_OK {
            (*header).outcome = status;
        }
    }
}

/// Gives an error's status, and prints the cause where the status does not tell it.
#[cold]
pub fn report(error: Error, losses: &lanewire_ffi::LossPrinter) -> i8 {
    losses.print(&error);
    if matches!(error.kind(), ErrorKind::Denied | ErrorKind::InvalidInput | ErrorKind::Limit) {
        printed(error)
    } else {
        status_of(&error)
    }
}

impl State {
    /// Keeps an operation that is pending, or records its result. True if it is pending.
    #[inline(always)]
    pub fn track(&mut self, request: Request, started: lanewire::Result<Started>) -> bool {
        let result = match started {
            Ok(Started::Pending(ticket)) => {
                // SAFETY: the request is open.
                unsafe { (*request.header()).ticket = Some(ticket) };
                self.pending += 1;
                return true;
            }
            Ok(Started::Done(status)) => Ok(status),
            Err(error) => Err(error),
        };
        !record(request, result, &self.losses)
    }

    /// Leaves a request that has ended to the next progress. True, as it is pending until then.
    pub fn defer(&mut self, request: Request) -> bool {
        self.ended.push_back(request);
        true
    }

    /// Ends one of the things that a request waits for. After the last, its callback runs in the next progress.
    pub fn end_part(&mut self, request: Request, outcome: i8) {
        // SAFETY: the request is open.
        unsafe {
            if (*request.header()).outcome == UCS_OK {
                (*request.header()).outcome = outcome;
            }
            self.ended.extend(end_part(request).then_some(request));
        }
    }

    /// Starts an operation whose result the program never sees. A peer's loss is reported all the same.
    pub fn start_hidden(
        &mut self,
        worker: &Worker,
        staging: Option<Box<Staging>>,
        start: impl FnOnce(&mut Self, Request) -> lanewire::Result<Started>,
    ) {
        let request = self.requests.open_hidden(worker, None);
        // SAFETY: the request is open.
        unsafe { (*request.header()).staging = staging };
        let started = start(self, request);
        if !self.track(request, started) {
            request.publish();
            self.requests.free(request);
        }
    }
}

impl Worker {
    /// Opens a request, and lets `start` begin its work and say whether that is pending.
    #[inline(always)]
    pub fn start_with(
        &self,
        param: Param,
        kind: Kind,
        staging: Option<Box<Staging>>,
        start: impl FnOnce(&mut State, Request) -> bool,
    ) -> Outcome<*mut c_void> {
        let _lock = self.lock();
        let mut state = self.enter();
        let request = state.requests.open(self, param, kind);
        // SAFETY: the request is open, and has no staging to drop.
        unsafe { (&raw mut (*request.header()).staging).write(staging) };
        if start(&mut state, request) {
            return Ok(request.handle());
        }
        drop(state);
        self.end_slowly(request, param)
    }

    /// For a request that has ended within the call that started it.
    #[inline(never)]
    fn end_slowly(&self, request: Request, param: Param) -> Outcome<*mut c_void> {
        self.end_at_once(request, param)
    }

    /// The same, inline. The state must not be borrowed.
    #[inline(always)]
    pub fn end_at_once(&self, request: Request, param: Param) -> Outcome<*mut c_void> {
        // SAFETY: the request is open, and the program has given room for the kind's information.
        unsafe {
            let (kind, outcome, info) =
                ((*request.header()).kind, (*request.header()).outcome, (*request.header()).info);
            if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && (outcome == UCS_OK || kind != Kind::Send) {
                request.complete(self);
                return Ok(request.handle());
            }
            match (kind, param.recv_info()) {
                (_, out) if out.is_null() => {}
                (Kind::TagReceive, out) => out.cast::<ucp_tag_recv_info_t>().write(info),
                (Kind::Receive, out) => out.cast::<usize>().write(info.length),
                (Kind::Send | Kind::Verdict, _) => {}
            }
        }
        let outcome = request.publish();
        self.state().requests.free(request);
        require(outcome == UCS_OK, outcome).map(|()| ptr::null_mut())
    }
}

impl Endpoint {
    /// Runs `attempt` if the operation may end without a request. It says whether the operation has ended.
    #[inline(always)]
    pub fn try_at_once(
        &self,
        param: Param,
        attempt: impl FnOnce(&mut State, lanewire::Endpoint) -> bool,
    ) -> bool {
        !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
            && self.worker().with(
                #[inline(always)]
                |state| {
                    self.peer().is_some_and(
                        #[inline(always)]
                        |peer| attempt(state, peer),
                    )
                },
            )
    }

    /// Starts an operation on this endpoint. A client's waits until the server has accepted.
    #[inline(always)]
    pub fn start(
        &self,
        param: Param,
        staging: Option<Box<Staging>>,
        operation: impl Operation,
    ) -> Outcome<*mut c_void> {
        require(!param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL), UCS_ERR_NO_RESOURCE)?;
        self.worker().start_with(param, Kind::Send, staging, |state, request| {
            match (self.peer(), self.failure()) {
                (Some(peer), _) => {
                    let started = operation(state, peer, request);
                    self.track(state, request, started)
                }
                (None, UCS_OK) => {
                    self.defer(request, Box::new(operation));
                    true
                }
                (None, failure) => {
                    // SAFETY: the request is open.
                    unsafe { (*request.header()).outcome = failure };
                    false
                }
            }
        })
    }
}
