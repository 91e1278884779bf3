//! UCP's older calls, which both MPIs still use, in terms of the present ones.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use crate::{
    abi::*,
    active::ucp_am_send_nbx,
    boundary::{Outcome, caught, pointer, status},
    endpoint::{Endpoint, ucp_ep_close_nbx},
    memory::RemoteKey,
    request::{Request, ucp_request_free, ucp_tag_recv_request_test},
    rma,
    stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx},
    tagged::{self, ucp_tag_msg_recv_nbx, ucp_tag_send_sync_nbx},
    worker::Worker,
};

const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT;

#[inline(always)]
fn params(datatype: u64, cb: Function, flags: u32) -> ucp_request_param_t {
    let op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS;
    ucp_request_param_t { op_attr_mask, datatype, cb, flags, ..ucp_request_param_t::NONE }
}

/// For the receives, which always return a request.
#[inline(always)]
fn always_request(datatype: u64, callback: Function) -> ucp_request_param_t {
    let params = params(datatype, callback, 0);
    ucp_request_param_t { op_attr_mask: params.op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..params }
}

#[inline(always)]
fn in_request(datatype: u64, request: *mut c_void) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REQUEST,
        datatype,
        request,
        ..ucp_request_param_t::NONE
    }
}

fn of_atomic(len: usize, reply_buffer: *mut u8, callback: Function) -> ucp_request_param_t {
    let params = params((len as u64) << UCP_DATATYPE_SHIFT, callback, 0);
    ucp_request_param_t {
        op_attr_mask: params.op_attr_mask | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        reply_buffer,
        ..params
    }
}

/// An operand as the bytes of a number of `len` bytes.
fn operand(value: u64, len: usize) -> [u8; 8] {
    let mut bytes = value.to_ne_bytes();
    if len == 4 {
        bytes[..4].copy_from_slice(&(value as u32).to_ne_bytes());
    }
    bytes
}

/// Runs a call whose request the program does not get, and says whether the operation is pending.
///
/// # Safety
/// The call must return a request of the pool, if any.
unsafe fn implicit(call: impl FnOnce() -> Outcome<*mut c_void>) -> i8 {
    match caught(call) {
        Ok(handle) if handle.is_null() => UCS_OK,
        Ok(handle) => {
            // SAFETY: the caller vouches for the request.
            unsafe { ucp_request_free(handle) };
            UCS_INPROGRESS
        }
        Err(status) => status,
    }
}

/// Declares calls whose bodies rely on the crate's contract.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the crate's contract.
            unsafe { $body }
        }
    )*};
}

calls! {
    fn ucp_request_is_completed(handle: *mut c_void) -> c_int {
        (Request::of_handle(handle).status() != UCS_INPROGRESS).into()
    }

    fn ucp_request_test(handle: *mut c_void, info: *mut ucp_tag_recv_info_t) -> i8 {
        ucp_tag_recv_request_test(handle, info)
    }

    fn ucp_tag_send_nb(to: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, callback: Function) -> *mut c_void {
        pointer(|| tagged::send(to, start, count, tag, params(datatype, callback, 0).as_param()))
    }

    fn ucp_tag_send_nbr(to: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, request: *mut c_void) -> i8 {
        let started = caught(|| tagged::send(to, start, count, tag, in_request(datatype, request).as_param()));
        started.map_or_else(|status| status, |handle| if handle.is_null() { UCS_OK } else { UCS_INPROGRESS })
    }

    fn ucp_tag_send_sync_nb(to: &Endpoint, start: *const u8, count: usize, datatype: u64, tag: u64, callback: Function) -> *mut c_void {
        ucp_tag_send_sync_nbx(to, start, count, tag, always_request(datatype, callback).as_param())
    }

    fn ucp_tag_recv_nb(worker: &Worker, start: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, callback: Function) -> *mut c_void {
        tagged::ucp_tag_recv_nbx(worker, start, count, tag, mask, always_request(datatype, callback).as_param())
    }

    fn ucp_tag_recv_nbr(worker: &Worker, start: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, request: *mut c_void) -> i8 {
        let mut params = in_request(datatype, request);
        params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        let started = tagged::ucp_tag_recv_nbx(worker, start, count, tag, mask, params.as_param());
        if started == request { UCS_OK } else { started as i8 }
    }

    fn ucp_tag_msg_recv_nb(worker: &Worker, start: *mut u8, count: usize, datatype: u64, claim: Box<tagged::Probed>, callback: Function) -> *mut c_void {
        ucp_tag_msg_recv_nbx(worker, start, count, claim, always_request(datatype, callback).as_param())
    }

    fn ucp_am_send_nb(to: &Endpoint, id: u16, start: *const u8, count: usize, datatype: u64, callback: Function, flags: u32) -> *mut c_void {
        let params = params(datatype, callback, flags | UCP_AM_SEND_FLAG_EAGER);
        ucp_am_send_nbx(to, id.into(), ptr::null(), 0, start, count, params.as_param())
    }

    fn ucp_stream_send_nb(to: &Endpoint, start: *const u8, count: usize, datatype: u64, callback: Function, flags: u32) -> *mut c_void {
        ucp_stream_send_nbx(to, start, count, params(datatype, callback, flags).as_param())
    }

    fn ucp_stream_recv_nb(from: &Endpoint, start: *mut u8, count: usize, datatype: u64, callback: Function, length: *mut usize, flags: u32) -> *mut c_void {
        ucp_stream_recv_nbx(from, start, count, length, params(datatype, callback, flags).as_param())
    }

    fn ucp_put_nb(to: &Endpoint, start: *const u8, len: usize, address: u64, key: &RemoteKey, callback: Function) -> *mut c_void {
        pointer(|| rma::put(to, start, len, address, key, params(BYTES, callback, 0).as_param()))
    }

    fn ucp_get_nb(from: &Endpoint, start: *mut u8, len: usize, address: u64, key: &RemoteKey, callback: Function) -> *mut c_void {
        pointer(|| rma::get(from, start, len, address, key, params(BYTES, callback, 0).as_param()))
    }

    fn ucp_put_nbi(to: &Endpoint, start: *const u8, len: usize, address: u64, key: &RemoteKey) -> i8 {
        implicit(|| rma::put(to, start, len, address, key, ucp_request_param_t::NONE.as_param()))
    }

    fn ucp_get_nbi(from: &Endpoint, start: *mut u8, len: usize, address: u64, key: &RemoteKey) -> i8 {
        implicit(|| rma::get(from, start, len, address, key, ucp_request_param_t::NONE.as_param()))
    }

    fn ucp_put(to: &Endpoint, start: *const u8, len: usize, address: u64, key: &RemoteKey) -> i8 {
        status(|| to.worker().wait(rma::put(to, start, len, address, key, ucp_request_param_t::NONE.as_param())))
    }

    fn ucp_get(from: &Endpoint, start: *mut u8, len: usize, address: u64, key: &RemoteKey) -> i8 {
        status(|| from.worker().wait(rma::get(from, start, len, address, key, ucp_request_param_t::NONE.as_param())))
    }

    fn ucp_atomic_post(to: &Endpoint, opcode: u32, value: u64, len: usize, address: u64, key: &RemoteKey) -> i8 {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => return UCS_ERR_INVALID_PARAM,
        };
        let (operand, params) = (operand(value, len), of_atomic(len, ptr::null_mut(), None));
        implicit(|| rma::atomic(to, opcode, operand.as_ptr(), address, key, params.as_param())).min(UCS_OK)
    }

    fn ucp_atomic_fetch_nb(to: &Endpoint, opcode: u32, value: u64, result: *mut u8, len: usize, address: u64, key: &RemoteKey, callback: Function) -> *mut c_void {
        // The codes of the fetching operations are those of the present call.
        pointer(|| rma::atomic(to, opcode, operand(value, len).as_ptr(), address, key, of_atomic(len, result, callback).as_param()))
    }

    fn ucp_ep_flush(endpoint: &Endpoint) -> i8 {
        status(|| endpoint.worker().wait(rma::flush_endpoint(endpoint, ucp_request_param_t::NONE.as_param())))
    }

    fn ucp_worker_flush(worker: &Worker) -> i8 {
        status(|| worker.wait(rma::flush_worker(worker, ucp_request_param_t::NONE.as_param())))
    }

    fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: u32) -> *mut c_void {
        let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        ucp_ep_close_nbx(endpoint, params(BYTES, None, flags).as_param())
    }

    fn ucp_disconnect_nb(endpoint: *const Endpoint) -> *mut c_void {
        ucp_ep_close_nbx(endpoint, ucp_request_param_t::NONE.as_param())
    }

    fn ucp_ep_destroy(endpoint: *const Endpoint) {
        let (worker, handle) = (ptr::from_ref((*endpoint).worker()), ucp_disconnect_nb(endpoint));
        // The last hundred addresses stand for errors.
        if (handle.addr() as isize).is_positive() {
            status(|| (*worker).wait(Ok(handle)));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: u32, callback: Function) -> *mut c_void {
    pointer(|| rma::flush_endpoint(endpoint, params(BYTES, callback, 0).as_param()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, _flags: u32, callback: Function) -> *mut c_void {
    pointer(|| rma::flush_worker(worker, params(BYTES, callback, 0).as_param()))
}

/// # Safety
/// The crate's contract.
unsafe fn blocking_atomic<T>(
    to: &Endpoint,
    opcode: u32,
    operand: T,
    (address, key): (u64, &RemoteKey),
    result: *mut T,
) -> i8 {
    let params = of_atomic(size_of::<T>(), result.cast(), None);
    // SAFETY: the crate's contract.
    status(|| unsafe {
        to.worker().wait(rma::atomic(
            to,
            opcode,
            (&raw const operand).cast(),
            address,
            key,
            params.as_param(),
        ))
    })
}

macro_rules! blocking_atomics {
    ($($number:ty: $add:ident $fetch_add:ident $swap:ident $compare_swap:ident;)*) => {calls! {$(
        fn $add(to: &Endpoint, value: $number, address: u64, key: &RemoteKey) -> i8 {
            blocking_atomic(to, UCP_ATOMIC_OP_ADD, value, (address, key), ptr::null_mut())
        }

        fn $fetch_add(to: &Endpoint, value: $number, address: u64, key: &RemoteKey, result: *mut $number) -> i8 {
            blocking_atomic(to, UCP_ATOMIC_OP_ADD, value, (address, key), result)
        }

        fn $swap(to: &Endpoint, value: $number, address: u64, key: &RemoteKey, result: *mut $number) -> i8 {
            blocking_atomic(to, UCP_ATOMIC_OP_SWAP, value, (address, key), result)
        }

        fn $compare_swap(to: &Endpoint, expected: $number, new: $number, address: u64, key: &RemoteKey, result: *mut $number) -> i8 {
            result.write(new);
            blocking_atomic(to, UCP_ATOMIC_OP_CSWAP, expected, (address, key), result)
        }
    )*}};
}

blocking_atomics! {
    u32: ucp_atomic_add32 ucp_atomic_fadd32 ucp_atomic_swap32 ucp_atomic_cswap32;
    u64: ucp_atomic_add64 ucp_atomic_fadd64 ucp_atomic_swap64 ucp_atomic_cswap64;
}
