//! Streams of bytes between two endpoints. Each send is one active message.

use std::{collections::VecDeque, ffi::c_void, ptr, rc::Rc};

use lanewire::{Active, Permit};

use crate::{
    abi::*,
    boundary::{caught, pointer, quietly, require, slice_at},
    bytes::Bytes,
    datatype::{Buffer, contiguous_len},
    endpoint::{Endpoint, PairId},
    inbox::STREAM,
    request::{Kind, Param, Request},
    worker::{State, Worker},
};

/// Bytes count against their sender until the program takes them.
type Chunk = Bytes<Option<Permit>>;

/// The receiving side of an endpoint's stream. It has either bytes or receives.
#[derive(Default)]
pub struct Stream {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk has been read.
    read: usize,
    receives: VecDeque<Receive>,
}

struct Receive {
    request: Request,
    start: *mut u8,
    room: usize,
    filled: usize,
    /// It ends once it has a positive multiple of this many bytes.
    unit: usize,
}

impl Stream {
    /// Moves bytes into a receive. True if that has ended.
    fn fill(&mut self, receive: &mut Receive) -> bool {
        while let Some(chunk) = self.chunks.front().filter(|_| receive.filled < receive.room) {
            let rest = &chunk.as_slice()[self.read..];
            let len = rest.len().min(receive.room - receive.filled);
            // SAFETY: the bytes lie within the receive's buffer, which stays valid until it ends.
            unsafe { receive.start.add(receive.filled).copy_from_nonoverlapping(rest.as_ptr(), len) };
            (receive.filled, self.read) = (receive.filled + len, self.read + len);
            if len == rest.len() {
                self.read = 0;
                self.chunks.pop_front();
            }
        }
        // SAFETY: the request is open.
        unsafe { (*receive.request.header()).info.length = receive.filled };
        receive.filled == receive.room || (receive.filled != 0 && receive.filled.is_multiple_of(receive.unit))
    }

    /// Ends the receives that wait.
    pub fn fail(&mut self, state: &mut State, status: i8) {
        self.receives.drain(..).for_each(|receive| state.end_part(receive.request, status));
    }
}

pub fn deliver(worker: &Worker, from: PairId, chunk: Chunk) {
    let mut state = worker.state();
    let Some(endpoint) = state.endpoints.unless_closed(worker, from) else { return };
    let mut stream = endpoint.stream.borrow_mut();
    stream.chunks.extend(Some(chunk).filter(|chunk| !chunk.as_slice().is_empty()));
    while let Some(mut receive) = stream.receives.pop_front() {
        if !stream.fill(&mut receive) {
            return stream.receives.push_front(receive);
        }
        state.end_part(receive.request, UCS_OK);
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
        let (args, Buffer { start, len, staging }) =
            ([endpoint.remote_number()], Buffer::to_send(start, count, param.datatype())?);
        if endpoint.try_at_once(param, |state, peer| {
            state.inner.raw().send_active_now(peer, Active::handler(STREAM).args(&args), slice_at(start, len))
        }) {
            return Ok(ptr::null_mut());
        }
        endpoint.start(param, staging, move |state, peer, request| {
            state.inner.raw().send_active(
                peer,
                Active::handler(STREAM).args(&args),
                start,
                len,
                request.token(),
            )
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
        let Buffer { start, len: room, staging } = Buffer::to_receive(start, count, param.datatype())?;
        let unit = if param.flags() & UCP_STREAM_RECV_FLAG_WAITALL != 0 {
            room
        } else {
            contiguous_len(1, param.datatype()).unwrap_or(1)
        };
        endpoint.worker().start_with(param, Kind::Receive, staging, |_, request| {
            let (mut stream, mut receive) =
                (endpoint.stream.borrow_mut(), Receive { request, start, room, filled: 0, unit });
            let has_ended = stream.receives.is_empty() && stream.fill(&mut receive);
            match (has_ended, endpoint.failure()) {
                (true, _) => length.write(receive.filled),
                (false, UCS_OK) => stream.receives.push_back(receive),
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
        let mut stream = endpoint.stream.borrow_mut();
        let Some(mut chunk) = stream.chunks.pop_front() else {
            return require(endpoint.failure() == UCS_OK, endpoint.failure()).map(|()| ptr::null_mut());
        };
        if stream.read != 0 {
            chunk = Bytes::new(None, &chunk.as_slice()[std::mem::take(&mut stream.read)..], 1);
        }
        *chunk.value_mut() = None;
        // SAFETY: the crate's contract.
        unsafe { length.write(chunk.as_slice().len()) };
        Ok(chunk.into_raw().cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(_endpoint: *const Endpoint, data: *mut u8) {
    // SAFETY: the crate's contract.
    quietly(|| drop(unsafe { Chunk::from_raw(data) }));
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
        let readable = std::iter::from_fn(|| state.endpoints.next_readable())
            .filter(|endpoint| !endpoint.stream.borrow().chunks.is_empty());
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
