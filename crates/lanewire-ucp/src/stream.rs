//! UCP's streams, on the library's. An endpoint keeps the receives that wait for bytes.

use std::{collections::VecDeque, ffi::c_void, ptr, rc::Rc, slice};

use crate::{
    abi::*,
    boundary::{caught, pointer, quietly, require, slice_at},
    bytes::Bytes,
    datatype::{Buffer, contiguous_len},
    endpoint::{Endpoint, PairId},
    request::{Kind, Param, Request},
    worker::{State, Worker},
};

/// The receives of an endpoint's stream that have not ended, the oldest first.
#[derive(Default)]
pub struct Receives(VecDeque<Receive>);

struct Receive {
    request: Request,
    start: *mut u8,
    room: usize,
    filled: usize,
    /// It ends once it has a positive multiple of this many bytes.
    unit: usize,
}

impl Receive {
    /// Reads what has arrived. True if the receive has ended.
    fn fill(&mut self, state: &State, stream: PairId) -> bool {
        // SAFETY: the request is open, and its buffer stays valid until it ends.
        unsafe {
            if self.filled < self.room {
                let rest = slice::from_raw_parts_mut(self.start.add(self.filled), self.room - self.filled);
                self.filled += state.streams.try_read(stream, rest).unwrap_or(0);
            }
            (*self.request.header()).info.length = self.filled;
        }
        self.filled == self.room || (self.filled != 0 && self.filled.is_multiple_of(self.unit))
    }
}

impl Receives {
    pub fn fail(&mut self, state: &mut State, status: i8) {
        self.0.drain(..).for_each(|receive| state.end_part(receive.request, status));
    }
}

/// For a stream that has got bytes.
pub fn deliver(worker: &Worker, from: PairId) {
    let mut state = worker.state();
    let Some(endpoint) = state.endpoints.unless_closed(worker, from) else {
        return state.streams.discard(from);
    };
    let Receives(receives) = &mut *endpoint.receives.borrow_mut();
    while let Some(receive) = receives.front_mut() {
        if !receive.fill(&state, from) {
            return;
        }
        state.end_part(receive.request, UCS_OK);
        receives.pop_front();
    }
    state.endpoints.note_readable(&endpoint);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program keeps its buffer until the request ends, and the request keeps what is staged.
    pointer(|| unsafe {
        let (number, Buffer { start, len, staging }) =
            (endpoint.remote_number(), Buffer::to_send(start, count, param.datatype())?);
        if !lanewire::raw::is_device_memory(start)
            && endpoint.try_at_once(param, |state, peer| {
                state.inner.raw().send_active_now(peer, state.streams.message(&number), slice_at(start, len))
            })
        {
            return Ok(ptr::null_mut());
        }
        endpoint.start(param, staging, move |state, peer, request| {
            state.inner.raw().send_active(peer, state.streams.message(&number), start, len, request.token())
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    start: *mut u8,
    count: usize,
    length: *mut usize,
    param: Param,
) -> *mut c_void {
    // SAFETY: as above.
    pointer(|| unsafe {
        let Buffer { start, len: room, staging } =
            Buffer::to_receive_on_host(start, count, param.datatype())?;
        let unit = if param.flags() & UCP_STREAM_RECV_FLAG_WAITALL != 0 {
            room
        } else {
            contiguous_len(1, param.datatype()).unwrap_or(1)
        };
        endpoint.worker().start_with(param, Kind::Receive, staging, |state, request| {
            let Receives(receives) = &mut *endpoint.receives.borrow_mut();
            let mut receive = Receive { request, start, room, filled: 0, unit };
            let has_ended = receives.is_empty() && receive.fill(state, endpoint.id());
            match (has_ended, endpoint.failure()) {
                (true, _) => length.write(receive.filled),
                (false, UCS_OK) => receives.push_back(receive),
                (false, failure) => (*request.header()).outcome = failure,
            }
            !has_ended && endpoint.failure() == UCS_OK
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, length: *mut usize) -> *mut c_void {
    pointer(|| {
        let _lock = endpoint.worker().lock();
        let (state, stream) = (endpoint.worker().state(), endpoint.id());
        let Some(len) = state.streams.unread_len(stream).filter(|_| endpoint.receives.borrow().0.is_empty())
        else {
            return require(endpoint.failure() == UCS_OK, endpoint.failure()).map(|()| ptr::null_mut());
        };
        let chunk = Bytes::filled(len, |bytes| _ = state.streams.try_read(stream, bytes));
        // SAFETY: the crate's contract.
        unsafe { length.write(len) };
        Ok(chunk.into_raw().cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(_endpoint: *const Endpoint, data: *mut u8) {
    // SAFETY: the crate's contract.
    quietly(|| drop(unsafe { Bytes::<()>::from_raw(data) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    out: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: u32,
) -> isize {
    let listed = caught(|| {
        let _lock = worker.lock();
        let mut state = worker.state();
        let State { endpoints, streams, .. } = &mut *state;
        let readable = std::iter::from_fn(|| endpoints.next_readable())
            .filter(|endpoint| streams.unread_len(endpoint.id()).is_some());
        let write = |(at, endpoint): (usize, Rc<Endpoint>)| {
            let entry = ucp_stream_poll_ep_t {
                ep: Rc::as_ptr(&endpoint).cast(),
                user_data: endpoint.user_data(),
                flags: 0,
                reserved: [0; 16],
            };
            // SAFETY: the program has given room for that many.
            unsafe { out.add(at).write(entry) }
        };
        Ok((0..room).zip(readable).map(write).count())
    });
    listed.map_or_else(isize::from, |count| count as isize)
}
