//! Two functions of `libucs`, which UCXX expects to come with `libucp`. A preloaded library hides those of the real
//! `libucs`, so each passes the call on if that is loaded.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem,
    ptr::NonNull,
};

use crate::{
    abi::*,
    boundary::{quietly, text_at},
};

fn real(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: this loads nothing. The handle is never closed, so the function stays mapped.
    unsafe {
        let library =
            NonNull::new(libc::dlopen(c"libucs.so.0".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: i8) -> *const c_char {
    if let Some(real) = real(c"ucs_status_string") {
        // SAFETY: that is the function's type.
        return unsafe {
            mem::transmute::<NonNull<c_void>, extern "C" fn(i8) -> *const c_char>(real)(status)
        };
    }
    let text = match status {
        UCS_OK => c"no error",
        UCS_INPROGRESS => c"not complete yet",
        UCS_ERR_NO_RESOURCE | UCS_ERR_BUSY => c"busy",
        UCS_ERR_IO_ERROR => c"a system call failed",
        UCS_ERR_NO_MEMORY => c"past a limit",
        UCS_ERR_INVALID_PARAM => c"an invalid parameter",
        UCS_ERR_UNREACHABLE => c"the peer cannot be reached",
        UCS_ERR_INVALID_ADDR => c"the access was denied",
        UCS_ERR_MESSAGE_TRUNCATED => c"the message did not fit",
        UCS_ERR_CANCELED => c"cancelled",
        UCS_ERR_TIMED_OUT => c"timed out",
        UCS_ERR_UNSUPPORTED => c"not offered",
        UCS_ERR_REJECTED => c"rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"not connected",
        UCS_ERR_CONNECTION_RESET => c"the peer has closed",
        UCS_ERR_ENDPOINT_TIMEOUT => c"the peer is lost",
        _ => c"an error of UCX",
    };
    text.as_ptr()
}

/// Rust cannot define a variadic function. But on Linux, variadic arguments travel as named ones do, so this takes more
/// words and floats than any caller passes, and passes them all on.
macro_rules! log_dispatch {
    ($($word:ident)*; $($float:ident)*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn ucs_log_dispatch(
            file: *const c_char, line: c_uint, function: *const c_char, level: c_int, config: *const c_void,
            format: *const c_char, $($word: usize,)* $($float: f64,)*
        ) {
            type Dispatch =
                unsafe extern "C" fn(*const c_char, c_uint, *const c_char, c_int, *const c_void, *const c_char, ...);
            // SAFETY: the format names only the arguments that the caller has passed. The others are whatever lies in its
            // registers and on its stack, and are only copied.
            quietly(|| unsafe {
                if let Some(real) = real(c"ucs_log_dispatch") {
                    let real = mem::transmute::<NonNull<c_void>, Dispatch>(real);
                    return real(file, line, function, level, config, format, $($word,)* $($float,)*);
                }
                let mut text = [0; 2048];
                libc::snprintf(text.as_mut_ptr(), text.len(), format, $($word,)* $($float,)*);
                lanewire_ffi::print(&text_at(text.as_ptr()).unwrap_or_default());
            })
        }
    };
}

log_dispatch!(
    w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18 w19 w20 w21 w22 w23 w24 w25 w26 w27 w28 w29 w30 w31;
    f0 f1 f2 f3 f4 f5 f6 f7
);
