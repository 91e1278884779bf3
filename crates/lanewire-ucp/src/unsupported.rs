//! The calls that are not offered. They are exported all the same, as a missing symbol would keep a program from starting.
//! They ignore their arguments, which the C calling convention allows.

use std::{
    ffi::{c_char, c_void},
    ptr,
};

use crate::{abi::*, boundary::write_to};

macro_rules! returning {
    ($($($name:ident),+ -> $type:ty = $value:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $value
        }
    )+)*};
}

returning! {
    ucp_device_local_mem_list_create, ucp_device_remote_mem_list_create, ucp_device_counter_init -> i8 = UCS_ERR_UNSUPPORTED;
    ucp_device_get_mem_list_length, ucp_device_counter_read -> u64 = 0;
    ucp_device_mem_list_release -> () = {};
    // UCX gives this status for memory that it has not mapped, so programs fall back on puts and gets.
    ucp_rkey_ptr -> i8 = UCS_ERR_UNREACHABLE;
    // UCX has never implemented it either.
    ucp_request_alloc -> *mut c_void = ptr::null_mut();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_print_info(
    _size: *const c_char,
    _context: *const c_void,
    stream: *mut libc::FILE,
) {
    // SAFETY: the crate's contract.
    unsafe {
        write_to(stream, "#\n# Lanewire allocates host memory that peers on the same host can map\n#\n")
    }
}
