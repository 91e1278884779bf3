//! Tagged messages.

use std::{ffi::c_void, ptr, slice};

use lanewire::{
    Claim, Envelope, Filter, Level,
    raw::{detects_device_memory, is_device_memory},
};

use crate::{
    abi::*,
    boundary::{Outcome, caught, pointer, slice_at},
    datatype::{Buffer, contiguous_len, pieces},
    endpoint::Endpoint,
    request::{Kind, Param},
    start::report,
    worker::{State, Worker},
};

/// Enough for a short message that waits at its sender, if that is the receiving worker.
const TURNS_OF_OWN_MESSAGE: u32 = 4;

/// # Safety
/// The crate's contract.
#[inline(never)]
unsafe fn start_send(
    endpoint: &Endpoint,
    (start, count): (*const u8, usize),
    envelope: Envelope,
    param: Param,
) -> Outcome<*mut c_void> {
    let region = param.region();
    // SAFETY: the program keeps its buffer until the request ends, and the request keeps what is staged.
    unsafe {
        if let Some(pieces) = pieces(start, count, param.datatype()) {
            let pieces: Vec<_> = pieces.map(|(start, len)| (start.cast_const(), len)).collect();
            return endpoint.start(param, None, move |state, peer, request| {
                state.inner.raw().within(region).send_pieces(peer, envelope, &pieces, request.token())
            });
        }
        let Buffer { start, len, staging } = Buffer::to_send(start, count, param.datatype())?;
        let region = if staging.is_none() { region } else { 0 };
        endpoint.start(param, staging, move |state, peer, request| {
            state.inner.raw().within(region).send_pieces(peer, envelope, &[(start, len)], request.token())
        })
    }
}

/// # Safety
/// The crate's contract.
#[inline(always)]
pub unsafe fn send(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param,
) -> Outcome<*mut c_void> {
    // SAFETY: the crate's contract.
    unsafe {
        if let Some(len) = contiguous_len(count, param.datatype())
            && !is_device_memory(start)
            && endpoint.try_at_once(
                param,
                #[inline(always)]
                |state, peer| state.inner.raw().send_now(peer, tag, slice_at(start, len)),
            )
        {
            return Ok(ptr::null_mut());
        }
        start_send(endpoint, (start, count), Envelope::tag(tag), param)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    pointer(
        #[inline(always)]
        || unsafe { send(endpoint, start, count, tag, param) },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    tag: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    pointer(|| unsafe {
        start_send(endpoint, (start, count), Envelope::tag(tag).level(Level::Matched), param)
    })
}

/// Whether a receive whose message is there already leaves its callback to the next progress. UCX runs it within the call,
/// and MPICH 5 then hangs in a receive from any source, as it links that request to its own only afterwards.
#[inline(always)]
fn defers_callback(mask: u64, param: Param) -> bool {
    mask != u64::MAX && param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
}

/// Most receives take one of two fast paths. With nothing pending, a short message may come straight from its ring.
/// Otherwise the receive is only posted, which needs no call and so no stack frame.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    unsafe {
        match detects_device_memory() {
            true => receive_anywhere(worker, start, count, tag, mask, param),
            false => receive_on_host(worker, start, count, tag, mask, param),
        }
    }
}

/// # Safety
/// The crate's contract.
#[inline(never)]
unsafe extern "C" fn receive_anywhere(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    let receive = if is_device_memory(start) { start_receive } else { receive_on_host };
    // SAFETY: the crate's contract.
    unsafe { receive(worker, start, count, tag, mask, param) }
}

/// # Safety
/// The crate's contract.
#[inline(always)]
unsafe extern "C" fn receive_on_host(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    unsafe {
        match worker.uncontended() {
            Some(state) if state.pending == 0 && !defers_callback(mask, param) => {
                receive_now(worker, start, count, tag, mask, param)
            }
            _ => post(worker, start, count, tag, mask, param),
        }
    }
}

/// # Safety
/// The crate's contract.
#[inline(never)]
unsafe extern "C" fn receive_now(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program lends its buffer for the call, and the state is not used once a callback may run.
    pointer(
        #[inline(always)]
        || unsafe {
            let received = contiguous_len(count, param.datatype()).and_then(|len| {
                let buffer = if len == 0 { &mut [] } else { slice::from_raw_parts_mut(start, len) };
                // A caller that brings its own request is about to wait for it, as in `MPI_Recv`.
                let may_spin = param.has(UCP_OP_ATTR_FIELD_REQUEST);
                worker.uncontended()?.inner.raw().recv_now(Filter::tag(tag).mask(mask), buffer, may_spin)
            });
            let Some(status) = received else { return Ok(post(worker, start, count, tag, mask, param)) };
            let request = worker.state().requests.open(worker, param, Kind::TagReceive);
            (*request.header()).info = ucp_tag_recv_info_t { sender_tag: status.tag(), length: status.len() };
            worker.end_at_once(request, param)
        },
    )
}

/// # Safety
/// The crate's contract.
#[inline(never)]
unsafe extern "C" fn post(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program keeps its buffer until the request ends. The request opens before any progress is made.
    unsafe {
        if let Some(state) = worker.uncontended()
            && !param.has(UCP_OP_ATTR_FIELD_MEMH)
            && let Some(len) = contiguous_len(count, param.datatype())
            && let Some(request) = state.requests.next(param)
            && let Some(ticket) =
                state.inner.raw().post_now(Filter::tag(tag).mask(mask), start, len, request.token())
        {
            state.requests.open_next(request, worker, param, Kind::TagReceive, Some(ticket));
            state.pending += 1;
            return request.handle();
        }
        start_receive(worker, start, count, tag, mask, param)
    }
}

/// # Safety
/// The crate's contract.
#[inline(never)]
unsafe extern "C" fn start_receive(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program keeps its buffer until the request ends, and the request keeps what is staged.
    pointer(|| unsafe {
        let Buffer { start, len, staging } = Buffer::to_receive(start, count, param.datatype())?;
        let region = if staging.is_none() { param.region() } else { 0 };
        worker.start_with(param, Kind::TagReceive, staging, |state, request| {
            let started = state.inner.raw().within(region).recv_pieces(
                Filter::tag(tag).mask(mask),
                &[(start, len)],
                request.token(),
            );
            state.track(request, started) || defers_callback(mask, param) && state.defer(request)
        })
    })
}

/// What a probe has removed. `None` stands for a message from a [lost peer](State::unhandled_losses): a probe cannot fail,
/// so it reports an empty message whose receive does.
pub type Probed = Option<Claim>;

/// Without `removes`, the result only says whether there is a message.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    removes: i32,
    info: *mut ucp_tag_recv_info_t,
) -> *mut Probed {
    let filter = Filter::tag(tag).mask(mask);
    let probe = |state: &mut State| {
        let found = match removes {
            0 => state.inner.try_probe(filter).map(|found| found.map(|status| (status, None))),
            _ => state.inner.try_claim(filter).map(|found| found.map(|claim| (claim.status(), Some(claim)))),
        };
        Ok(match found.map_err(|error| report(error, &state.losses))? {
            Some((status, claim)) => Some((status.tag(), status.len(), claim)),
            None => (!state.unhandled_losses.is_empty()).then_some((tag, 0, None)),
        })
    };
    let Ok(Some((sender_tag, length, claim))) = caught(|| worker.with(probe)) else { return ptr::null_mut() };
    // SAFETY: the crate's contract.
    unsafe { info.write(ucp_tag_recv_info_t { sender_tag, length }) };
    if removes == 0 { ptr::dangling_mut() } else { Box::into_raw(Box::new(claim)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    start: *mut u8,
    count: usize,
    claim: Box<Probed>,
    param: Param,
) -> *mut c_void {
    // SAFETY: as in `start_receive`.
    pointer(|| unsafe {
        let Buffer { start, len, staging } = Buffer::to_receive(start, count, param.datatype())?;
        worker.start_with(param, Kind::TagReceive, staging, |state, request| {
            let Some(claim) = *claim else {
                (*request.header()).outcome = UCS_ERR_ENDPOINT_TIMEOUT;
                return false;
            };
            let started = state.inner.raw().recv_claimed(claim, start, len, request.token());
            let is_pending = state.track(request, started);
            // UCX receives a worker's message to itself within this call, and mpi4py's tests rely on that.
            (0..TURNS_OF_OWN_MESSAGE).take_while(|_| is_pending && state.collect()).for_each(drop);
            is_pending
        })
    })
}
