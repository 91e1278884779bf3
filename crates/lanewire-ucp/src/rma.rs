//! Puts, gets and atomics, and the fences and flushes that order them.

use std::{ffi::c_void, ptr};

use lanewire::{
    Flow, Level, NumberType, Operation, Remote,
    raw::{Started, is_device_memory},
};

use crate::{
    abi::*,
    boundary::{Outcome, pointer, refused, require, slice_at, status},
    datatype::{Buffer, contiguous_len},
    endpoint::Endpoint,
    listener::clients_with_deferred,
    memory::RemoteKey,
    request::{Kind, Param, Request, ucp_request_free},
    start::{end_part, report},
    worker::{State, Worker},
};

/// A put up to this length is copied if it cannot leave at once, so that it needs no request.
const MAX_COPIED: usize = 8 << 10;

/// Where an access goes, once its endpoint has a peer.
#[derive(Clone, Copy)]
struct Target(lanewire::Key, usize);

impl Target {
    #[inline(always)]
    fn new(key: &RemoteKey, address: u64) -> Self {
        let (key, offset) = key.locate(address);
        Self(key, offset)
    }

    /// A put is complete when its buffer is free.
    #[inline(always)]
    fn at(self, peer: lanewire::Endpoint) -> Remote {
        Remote::at(peer, self.0, self.1).level(Level::Local)
    }
}

impl Endpoint {
    #[inline(always)]
    fn note_access(&self, state: &mut State, peer: lanewire::Endpoint) {
        if !self.has_accessed.replace(true) {
            state.endpoints.accessed.insert(peer);
        }
    }

    /// As [`try_at_once`](Self::try_at_once), for a call of the library that copies what cannot leave. An error is left
    /// to the call that follows.
    #[inline(always)]
    fn try_access(
        &self,
        param: Param,
        attempt: impl FnOnce(&mut lanewire::Worker, lanewire::Endpoint) -> lanewire::Result<Flow>,
    ) -> bool {
        self.try_at_once(
            param,
            #[inline(always)]
            |state, peer| {
                self.note_access(state, peer);
                self.has_written.set(true);
                matches!(attempt(&mut state.inner, peer), Ok(Flow::Accepted))
            },
        )
    }

    /// `writes` says that the operation may end before it has taken effect.
    fn start_access(
        &self,
        param: Param,
        writes: bool,
        staging: Option<Box<crate::datatype::Staging>>,
        operation: impl crate::start::Operation,
    ) -> Outcome<*mut c_void> {
        let endpoint = ptr::from_ref(self);
        self.start(param, staging, move |state, peer, request| {
            // SAFETY: an endpoint runs or drops its operations before it closes.
            let endpoint = unsafe { &*endpoint };
            endpoint.note_access(state, peer);
            endpoint.has_written.set(endpoint.has_written.get() || writes);
            operation(state, peer, request)
        })
    }
}

/// # Safety
/// The crate's contract.
#[inline(always)]
pub unsafe fn put(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> Outcome<*mut c_void> {
    // SAFETY: the program keeps its buffer until the request ends, and the request keeps what is staged.
    unsafe {
        let (target, Buffer { start, len, staging }) =
            (Target::new(key, address), Buffer::to_send(start, count, param.datatype())?);
        // Open MPI gives no valid address with an empty put.
        if len == 0 {
            return endpoint.worker().start_with(param, Kind::Send, staging, |_, _| false);
        } else if len <= MAX_COPIED
            && !is_device_memory(start)
            && endpoint
                .try_access(param, |worker, peer| worker.try_put(&target.at(peer), slice_at(start, len)))
        {
            return Ok(ptr::null_mut());
        }
        let region = if staging.is_none() { param.region() } else { 0 };
        endpoint.start_access(param, true, staging, move |state, peer, request| {
            state.inner.raw().within(region).put(&target.at(peer), &[(start, len)], request.token())
        })
    }
}

/// # Safety
/// The crate's contract.
pub unsafe fn get(
    endpoint: &Endpoint,
    start: *mut u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> Outcome<*mut c_void> {
    // SAFETY: as in `put`.
    unsafe {
        let (target, Buffer { start, len, staging }) =
            (Target::new(key, address), Buffer::to_receive(start, count, param.datatype())?);
        if len == 0 {
            return endpoint.worker().start_with(param, Kind::Send, staging, |_, _| false);
        }
        let region = if staging.is_none() { param.region() } else { 0 };
        endpoint.start_access(param, false, staging, move |state, peer, request| {
            state.inner.raw().within(region).get(&target.at(peer), &[(start, len)], request.token())
        })
    }
}

/// # Safety
/// The crate's contract.
pub unsafe fn atomic(
    endpoint: &Endpoint,
    opcode: u32,
    operand: *const u8,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> Outcome<*mut c_void> {
    let (target, reply, len) =
        (Target::new(key, address), param.reply_buffer(), contiguous_len(1, param.datatype()).unwrap_or(0));
    require(
        matches!(len, 4 | 8)
            && (!reply.is_null() || !matches!(opcode, UCP_ATOMIC_OP_SWAP | UCP_ATOMIC_OP_CSWAP)),
        UCS_ERR_INVALID_PARAM,
    )?;
    if is_device_memory(operand) || (!reply.is_null() && is_device_memory(reply)) {
        return Err(refused(
            UCS_ERR_UNSUPPORTED,
            "the operand and the result of an atomic must lie in host memory",
        ));
    }
    let number = if len == 4 { NumberType::U32 } else { NumberType::U64 };
    let operation = match opcode {
        UCP_ATOMIC_OP_ADD => Some(Operation::Sum),
        UCP_ATOMIC_OP_SWAP => Some(Operation::Replace),
        UCP_ATOMIC_OP_CSWAP => None,
        UCP_ATOMIC_OP_AND => Some(Operation::And),
        UCP_ATOMIC_OP_OR => Some(Operation::Or),
        UCP_ATOMIC_OP_XOR => Some(Operation::Xor),
        _ => return Err(UCS_ERR_INVALID_PARAM),
    };
    // The operand is copied at once, as OpenSHMEM reuses it. A compare-and-swap's new value comes in the reply buffer.
    let mut operands = [0u64; 2];
    // SAFETY: each buffer holds one number, and the request keeps the operands.
    unsafe {
        operands.as_mut_ptr().cast::<u8>().copy_from(operand, len);
        match operation {
            None => operands.as_mut_ptr().cast::<u8>().add(len).copy_from(reply, len),
            Some(operation) if reply.is_null() => {
                let accumulate = |worker: &mut lanewire::Worker, peer| match len {
                    4 => worker.try_accumulate(
                        &target.at(peer),
                        operation,
                        &[operand.cast::<u32>().read_unaligned()],
                    ),
                    _ => worker.try_accumulate(&target.at(peer), operation, &operands[..1]),
                };
                if endpoint.try_access(param, accumulate) {
                    return Ok(ptr::null_mut());
                }
            }
            Some(_) => {}
        }
        let handle = endpoint.start_access(param, reply.is_null(), None, move |state, peer, request| {
            let (kept, remote, token) = (
                (*request.header()).operands.write(operands).as_ptr().cast::<u8>(),
                target.at(peer),
                request.token(),
            );
            match operation {
                None => state.inner.raw().compare_swap(
                    &remote,
                    number,
                    &[(kept, 2 * len)],
                    &[(reply, len)],
                    token,
                ),
                Some(operation) if reply.is_null() => {
                    state.inner.raw().accumulate(&remote, (operation, number), &[(kept, len)], token)
                }
                Some(operation) => state.inner.raw().fetch(
                    &remote,
                    (operation, number),
                    &[(kept, len)],
                    &[(reply, len)],
                    token,
                ),
            }
        })?;
        // Callers wait for no atomic that has no result, so they would never free its request.
        if reply.is_null()
            && !handle.is_null()
            && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST)
        {
            ucp_request_free(handle);
            return Ok(ptr::null_mut());
        }
        Ok(handle)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    start: *const u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    pointer(|| unsafe { put(endpoint, start, count, address, key, param) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    start: *mut u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> *mut c_void {
    // SAFETY: the crate's contract.
    pointer(|| unsafe { get(endpoint, start, count, address, key, param) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    opcode: u32,
    operand: *const u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> *mut c_void {
    pointer(|| {
        require(count == 1, UCS_ERR_INVALID_PARAM)?;
        // SAFETY: the crate's contract.
        unsafe { atomic(endpoint, opcode, operand, address, key, param) }
    })
}

pub fn flush_endpoint(endpoint: &Endpoint, param: Param) -> Outcome<*mut c_void> {
    let flushed = ptr::from_ref(endpoint);
    endpoint.start(param, None, move |state, peer, request| {
        // SAFETY: an endpoint runs or drops its operations before it closes.
        unsafe { &*flushed }.has_written.set(false);
        flush(state, peer, request)
    })
}

fn flush(state: &mut State, peer: lanewire::Endpoint, request: Request) -> lanewire::Result<Started> {
    let started = state.inner.raw().flush(peer, request.token());
    if matches!(started, Ok(Started::Done(_))) && state.pending != 0 {
        // A get that has ended may still have its bytes staged.
        state.collect();
    }
    started
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: Param) -> *mut c_void {
    pointer(|| flush_endpoint(endpoint, param))
}

pub fn flush_worker(worker: &Worker, param: Param) -> Outcome<*mut c_void> {
    worker.start_with(param, Kind::Send, None, |state, request| {
        // SAFETY: the request is open. The part that it starts with keeps it from ending before all have begun.
        let add_part = || unsafe { (*request.header()).further_parts += 1 };
        let mut peers = std::mem::take(&mut state.endpoints.accessed);
        // A peer stays listed until a flush finds nothing to wait for, as a later flush must wait for it too.
        peers.retain(|&peer| {
            let has_written = state.endpoints.of_peer(peer).iter().any(|endpoint| endpoint.has_written.get());
            if !has_written && state.inner.is_connected(peer).is_err() {
                // An earlier flush has told what became of the writes to this peer, which has gone since.
                return false;
            }
            add_part();
            let started = flush(state, peer, request);
            let is_pending = matches!(started, Ok(Started::Pending(_)));
            state.track(request, started);
            for endpoint in state.endpoints.of_peer(peer) {
                endpoint.has_written.set(false);
                endpoint.has_accessed.set(endpoint.has_accessed.get() && is_pending);
            }
            is_pending
        });
        state.endpoints.accessed = peers;
        for client in clients_with_deferred(state) {
            client.defer(state.requests.open_hidden(worker, Some(request)), Box::new(flush));
        }
        // SAFETY: as above.
        unsafe { !end_part(request) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> *mut c_void {
    pointer(|| flush_worker(worker, param))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> i8 {
    status(|| {
        worker.with(|state| {
            for client in clients_with_deferred(state) {
                // A deferred operation must start something, and a flush adds no order of its own.
                let fence = |state: &mut State, peer, request| {
                    state.inner.fence(peer).and_then(|()| flush(state, peer, request))
                };
                client.defer(state.requests.open_hidden(worker, None), Box::new(fence));
            }
            let State { inner, endpoints, losses, .. } = state;
            // A peer that has gone takes no later access either.
            let failures = endpoints.accessed.iter().filter_map(|&peer| inner.fence(peer).err());
            failures.for_each(|error| _ = report(error, losses));
        });
        Ok(())
    })
}
