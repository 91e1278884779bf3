//! Active messages. The library's message holds the data and then the header. Long data follows as a tagged message
//! instead, so that the handler can choose its buffer. An empty one comes back with the handler's verdict.

use std::{
    collections::HashMap,
    ffi::c_void,
    mem::{self, ManuallyDrop},
    ptr,
    rc::Rc,
};

use lanewire::{Active, Envelope, Filter, Permit, raw::is_device_memory};

use crate::{
    abi::*,
    boundary::{Outcome, given, pointer, printed, quietly, require, slice_at, status},
    bytes::Bytes,
    datatype::{Buffer, contiguous_len, pack_into},
    endpoint::{Endpoint, PairId},
    inbox::ACTIVE,
    request::{Kind, Param, Request},
    worker::{State, Worker},
};

pub const MAX_HEADER: usize = 8 << 10;
/// Longer data waits for its receiver's buffer, unless the sender asks otherwise.
const MAX_EAGER: usize = 32 << 10;
const DATA_CHANNEL: u16 = 1;
const VERDICT_CHANNEL: u16 = 2;
/// A tag on those channels has a status from this bit on. An empty message with an error takes the place of data whose
/// send was given up.
const STATUS_SHIFT: u32 = 56;

pub fn status_in(tag: u64) -> i8 {
    (tag >> STATUS_SHIFT) as i8
}

fn with_any_status(tag: u64, channel: u16, peer: lanewire::Endpoint) -> Filter {
    Filter::tag(tag).mask((1 << STATUS_SHIFT) - 1).channel(channel).source(peer)
}

fn send_status(
    worker: &Worker,
    state: &mut State,
    peer: lanewire::Endpoint,
    (tag, channel): (u64, u16),
    status: i8,
) {
    let envelope = Envelope::tag(tag | u64::from(status as u8) << STATUS_SHIFT).channel(channel);
    // SAFETY: the buffer is empty.
    state.start_hidden(worker, None, |state, hidden| unsafe {
        state.inner.raw().send(peer, envelope, ptr::dangling(), 0, hidden.token())
    });
}

#[derive(Clone, Copy)]
enum Handler {
    WithHeader(ucp_am_recv_callback_t),
    /// The older kind, which takes only eager messages without a header.
    Plain(ucp_am_callback_t),
}

#[derive(Default)]
pub struct Handlers {
    by_id: HashMap<u16, (Handler, *mut c_void)>,
    /// The tag of the last data that was sent apart.
    last_tag: u64,
    /// Where short messages are put together.
    scratch: Vec<u8>,
}

/// What is known of a message besides its bytes.
pub struct Message {
    pub from: PairId,
    id: u16,
    wants_reply: bool,
    header_len: usize,
    len: usize,
    /// That of data which follows apart, until it is received.
    tag: Option<u64>,
    /// While its handler runs, the handler's caller owns the message.
    is_in_handler: bool,
    /// Whether the program has received or released the data.
    is_done: bool,
    _permit: Option<Permit>,
}

impl Message {
    /// The second argument has the handler's id in bits 0–15, a request for a reply endpoint in bit 16, and the header's
    /// length from bit 32. If the data follows apart, its tag and length are the third and the fourth.
    pub fn parse(from: PairId, args: &[u64], payload_len: usize, permit: Option<Permit>) -> Option<Self> {
        let (word, header_len) = args.get(1).map(|&word| (word, (word >> 32) as usize))?;
        let eager_len = payload_len.checked_sub(header_len)?;
        let (tag, len) =
            if let [_, _, tag, len] = *args { (Some(tag), len as usize) } else { (None, eager_len) };
        Some(Self {
            from,
            id: word as u16,
            wants_reply: word >> 16 & 1 != 0,
            header_len,
            len,
            tag,
            is_in_handler: true,
            is_done: false,
            _permit: permit,
        })
    }

    /// If the data follows apart, sends the verdict on it and gives the filter that receives it.
    fn answer(&mut self, worker: &Worker, verdict: i8) -> Option<Filter> {
        let tag = self.tag.take()?;
        send_status(worker, &mut worker.enter(), self.from.peer, (tag, VERDICT_CHANNEL), verdict);
        Some(with_any_status(tag, DATA_CHANNEL, self.from.peer))
    }
}

fn set_handler(worker: &Worker, id: u32, handler: Option<Handler>, argument: *mut c_void) -> Outcome {
    let id = id.try_into().map_err(|_| UCS_ERR_INVALID_PARAM)?;
    worker.with(|state| {
        state.is_served = true;
        match handler {
            Some(handler) => state.handlers.by_id.insert(id, (handler, argument)),
            None => state.handlers.by_id.remove(&id),
        }
    });
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    params: *const ucp_am_handler_param_t,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let id = given!(params.id if UCP_AM_HANDLER_PARAM_FIELD_ID);
        let (id, callback) =
            id.zip(given!(params.cb if UCP_AM_HANDLER_PARAM_FIELD_CB)).ok_or(UCS_ERR_INVALID_PARAM)?;
        set_handler(
            worker,
            id,
            callback.map(Handler::WithHeader),
            given!(params.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default(),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<ucp_am_callback_t>,
    argument: *mut c_void,
    _flags: u32,
) -> i8 {
    status(|| set_handler(worker, id.into(), callback.map(Handler::Plain), argument))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    start: *const u8,
    count: usize,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program keeps its data until the request ends, and the request keeps what is staged.
    pointer(|| unsafe {
        require(id <= u16::MAX.into() && header_len <= MAX_HEADER, UCS_ERR_INVALID_PARAM)?;
        let (flags, header, datatype) = (param.flags(), slice_at(header, header_len), param.datatype());
        let word =
            u64::from(id) | u64::from(flags & UCP_AM_SEND_FLAG_REPLY != 0) << 16 | (header_len as u64) << 32;
        let args = [endpoint.remote_number(), word];
        let is_on_host = !is_device_memory(start);
        let is_eager = |len| {
            flags & UCP_AM_SEND_FLAG_EAGER != 0
                || (len <= MAX_EAGER && is_on_host && flags & UCP_AM_SEND_FLAG_RNDV == 0)
                || len == 0
        };
        if let Some(len) =
            contiguous_len(count, datatype).filter(|&len| len <= MAX_EAGER && is_on_host && is_eager(len))
            && endpoint.try_at_once(param, |state, peer| {
                send_now(state, peer, &args, [slice_at(start, len), header])
            })
        {
            return Ok(ptr::null_mut());
        }
        let mut data = Buffer::to_send(start, count, datatype)?;
        if !is_eager(data.len) {
            return send_apart(endpoint, args, header.to_vec(), data, param);
        } else if !header.is_empty() {
            let mut bytes = Vec::new();
            pack_into(&mut bytes, data.start, data.len, 1 << UCP_DATATYPE_SHIFT)?;
            bytes.extend_from_slice(header);
            data = Buffer::owning(bytes);
        }
        let Buffer { start, len, staging } = data;
        endpoint.start(param, staging, move |state, peer, request| {
            state.inner.raw().send_active(
                peer,
                Active::handler(ACTIVE).args(&args),
                start,
                len,
                request.token(),
            )
        })
    })
}

fn send_now(state: &mut State, peer: lanewire::Endpoint, args: &[u64], [data, header]: [&[u8]; 2]) -> bool {
    let scratch = &mut state.handlers.scratch;
    if !header.is_empty() {
        scratch.clear();
        [data, header].into_iter().for_each(|part| scratch.extend_from_slice(part));
    }
    state.inner.raw().send_active_now(
        peer,
        Active::handler(ACTIVE).args(args),
        if header.is_empty() { data } else { scratch },
    )
}

/// # Safety
/// The data must stay valid until the request ends.
unsafe fn send_apart(
    endpoint: &Endpoint,
    [number, word]: [u64; 2],
    header: Vec<u8>,
    data: Buffer,
    param: Param,
) -> Outcome<*mut c_void> {
    let (sender, Buffer { start, len, staging }) = (ptr::from_ref(endpoint), data);
    let region = if staging.is_none() { param.region() } else { 0 };
    // SAFETY: an endpoint runs or drops its operations before it closes. Each request keeps what it sends.
    endpoint.start(param, staging, move |state, peer, request| unsafe {
        state.handlers.last_tag += 1;
        let (tag, header) = (state.handlers.last_tag, Buffer::owning(header));
        (*request.header()).info.sender_tag = tag;
        await_verdict(&*sender, state, request, with_any_status(tag, VERDICT_CHANNEL, peer));
        state.start_hidden((*sender).worker(), header.staging, |state, hidden| {
            state.inner.raw().send_active(
                peer,
                Active::handler(ACTIVE).args(&[number, word, tag, len as u64]),
                header.start,
                header.len,
                hidden.token(),
            )
        });
        state.inner.raw().within(region).send_pieces(
            peer,
            Envelope::tag(tag).channel(DATA_CHANNEL),
            &[(start, len)],
            request.token(),
        )
    })
}

/// Makes a send wait for its handler's verdict too.
fn await_verdict(endpoint: &Endpoint, state: &mut State, send: Request, filter: Filter) {
    let part = state.requests.open_hidden(endpoint.worker(), Some(send));
    // SAFETY: the request is open, and the buffer is empty.
    let started = unsafe {
        (*part.header()).kind = Kind::Verdict;
        state.inner.raw().recv(filter, ptr::dangling_mut(), 0, part.token())
    };
    if !endpoint.track(state, part, started) {
        state.ended.push_back(part);
    }
}

/// For a send that was given up. If its header has gone ahead, the receiver would otherwise wait for the data.
pub fn withdraw_data(endpoint: &Endpoint, state: &mut State, request: Request) {
    // SAFETY: the request is open. Only `send_apart` sets this tag in a send that is pending.
    let tag = unsafe { (*request.header()).info.sender_tag };
    if let Some(peer) = endpoint.peer().filter(|_| tag != 0) {
        send_status(endpoint.worker(), state, peer, (tag, DATA_CHANNEL), UCS_ERR_CONNECTION_RESET);
    }
}

/// Runs a message's handler.
pub fn deliver(worker: &Worker, bytes: Bytes<Message>) {
    let &Message { from, id, wants_reply, header_len, len, tag, .. } = bytes.value();
    let (handler, reply) = {
        let mut state = worker.state();
        (
            state.handlers.by_id.get(&id).copied(),
            wants_reply.then(|| state.endpoints.for_sender(worker, from)),
        )
    };
    let reply_ep = reply.as_ref().map_or(ptr::null(), |endpoint| Rc::as_ptr(endpoint).cast());
    let header = bytes.start().wrapping_add(bytes.as_slice().len() - header_len);
    let data = bytes.into_raw();
    // SAFETY: the program has given the handler for such arguments. During the call it cannot free the bytes.
    let (status, mut bytes) = unsafe {
        let status = match handler {
            Some((Handler::WithHeader(handler), argument)) => {
                let kind =
                    if tag.is_some() { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA };
                let recv_attr = kind | if wants_reply { UCP_AM_RECV_ATTR_FIELD_REPLY_EP } else { 0 };
                handler(argument, header, header_len, data, len, &ucp_am_recv_param_t { recv_attr, reply_ep })
            }
            Some((Handler::Plain(handler), argument)) if tag.is_none() => {
                handler(argument, data, len, reply_ep, UCP_CB_PARAM_FLAG_DATA)
            }
            _ => {
                lanewire_ffi::print(&format_args!(
                    "an active message was dropped, as no handler that can take it is set for id {id}"
                ));
                UCS_OK
            }
        };
        (status, Bytes::<Message>::from_raw(data))
    };
    bytes.value_mut().is_in_handler = false;
    if status == UCS_INPROGRESS && !bytes.value().is_done {
        // The program decides how many it keeps.
        bytes.value_mut()._permit = None;
        mem::forget(bytes);
    } else {
        discard_data(worker, bytes.value_mut(), status.min(UCS_OK));
    }
}

/// Ends the send of data that the program does not want.
fn discard_data(worker: &Worker, message: &mut Message, verdict: i8) {
    if let Some(filter) = message.answer(worker, verdict) {
        // SAFETY: the buffer is empty.
        worker.enter().start_hidden(worker, None, |state, hidden| unsafe {
            state.inner.raw().recv(filter, ptr::dangling_mut(), 0, hidden.token())
        });
    }
}

/// Lets `last_use` use a message that the program gives back, and frees it unless its handler is running.
///
/// # Safety
/// `data` must be what a handler was given, and the program's to give back.
unsafe fn give_back<T>(data: *mut u8, last_use: impl FnOnce(&mut Bytes<Message>) -> T) -> T {
    // SAFETY: the caller vouches for the bytes.
    let mut bytes = ManuallyDrop::new(unsafe { Bytes::<Message>::from_raw(data) });
    bytes.value_mut().is_done = true;
    let result = last_use(&mut bytes);
    if !bytes.value().is_in_handler {
        drop(ManuallyDrop::into_inner(bytes));
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_data_release(worker: &Worker, data: *mut u8) {
    quietly(|| {
        let _lock = worker.lock();
        // SAFETY: the crate's contract.
        unsafe { give_back(data, |bytes| discard_data(worker, bytes.value_mut(), UCS_OK)) }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    data: *mut u8,
    start: *mut u8,
    count: usize,
    param: Param,
) -> *mut c_void {
    // SAFETY: the program keeps its buffer until the request ends, and the request keeps what is staged.
    pointer(|| unsafe {
        let (_lock, Buffer { start, len: room, staging }) = (
            worker.lock(),
            Buffer::to_receive(start, count, param.datatype())
                .inspect_err(|_| ucp_am_data_release(worker, data))?,
        );
        let region = if staging.is_none() { param.region() } else { 0 };
        give_back(data, |bytes| match bytes.value_mut().answer(worker, UCS_OK) {
            // It never ends within the call. On UCX it does not either, and MPICH crashes if it does.
            Some(filter) => worker.start_with(param, Kind::Receive, staging, |state, request| {
                let started =
                    state.inner.raw().within(region).recv_pieces(filter, &[(start, room)], request.token());
                state.track(request, started) || state.defer(request)
            }),
            None => worker.start_with(param, Kind::Receive, staging, |_, request| {
                let (len, header) = (bytes.value().len, request.header());
                let fitting = if len <= room { UCS_OK } else { UCS_ERR_MESSAGE_TRUNCATED };
                let copied = lanewire_ffi::memory::copy_out(&bytes.as_slice()[..len.min(room)], start);
                ((*header).info.length, (*header).outcome) = (len, copied.map_or_else(printed, |()| fitting));
                false
            }),
        })
    })
}
