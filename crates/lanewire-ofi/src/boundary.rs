//! What crosses between C and Rust: error codes, lists and text.

use std::{
    ffi::{c_char, c_int},
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use lanewire::{Error, ErrorKind};

use crate::abi::*;

/// The result of a call. The error is one of libfabric's codes, as a positive number.
pub type Outcome<T = ()> = Result<T, c_int>;

/// An out parameter, which may be null and need not be initialised.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Runs a call and returns its count or its negated error code. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub fn count(call: impl FnOnce() -> Outcome<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(code)) => -code as isize,
        Err(_) => -FI_EOTHER as isize,
    }
}

/// Runs a call that starts an operation.
#[inline(always)]
pub fn post(call: impl FnOnce() -> Outcome) -> isize {
    count(
        #[inline(always)]
        || call().map(|()| 0),
    )
}

/// Runs a call that returns 0 or a negated error code, as an `int`.
pub fn status(call: impl FnOnce() -> Outcome) -> c_int {
    post(call) as c_int
}

/// Fills every table entry that the provider does not implement. It ignores its arguments.
pub extern "C" fn unsupported() -> isize {
    -FI_ENOSYS as isize
}

/// A reference to a table of functions. The entries after the `;` are unsupported.
macro_rules! table {
    ($kind:ident { $($place:ident: $function:expr),* $(; $($missing:ident),*)? }) => {
        &$kind {
            size: size_of::<$kind>(),
            $($place: $function as Function,)*
            $($($missing: crate::boundary::unsupported as Function,)*)?
        }
    };
}
pub(crate) use table;

#[inline(always)]
pub fn require(condition: bool, code: c_int) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

#[cold]
pub fn code_of(error: &Error) -> c_int {
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Config => FI_EINVAL,
        ErrorKind::Truncated => FI_ETRUNC,
        ErrorKind::Cancelled => FI_ECANCELED,
        ErrorKind::TimedOut => FI_ETIMEDOUT,
        ErrorKind::Unreachable => FI_EHOSTUNREACH,
        ErrorKind::Incompatible => FI_ECONNREFUSED,
        ErrorKind::PeerLost => FI_ECONNRESET,
        ErrorKind::Closed => FI_ESHUTDOWN,
        ErrorKind::Denied => FI_EACCES,
        ErrorKind::Limit => FI_ENOMEM,
        ErrorKind::Forked => FI_EOPBADSTATE,
        _ => FI_EIO,
    }
}

#[cold]
pub fn into_code(error: Error) -> c_int {
    code_of(&error)
}

/// Prints why an object cannot be opened, and returns the code. The code alone would hide the cause, and
/// there is no queue yet to carry it.
pub fn print_error(error: Error) -> c_int {
    eprintln!("lanewire: {error}");
    code_of(&error)
}

pub fn system_code(error: rustix::io::Errno) -> c_int {
    error.raw_os_error()
}

/// # Safety
/// Unless it is null, `start` must point to `count` values that outlive the slice.
#[inline(always)]
pub unsafe fn list<'a, T>(start: *const T, count: usize, limit: usize) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() || count > limit => Err(FI_EINVAL),
        // SAFETY: the caller guarantees that the values are valid.
        _ => Ok(unsafe { slice::from_raw_parts(start, count) }),
    }
}

/// Copies as much as fits, and gives that length.
///
/// # Safety
/// Unless it is null, `to` must be writable for `room` bytes.
pub unsafe fn copy_out(bytes: &[u8], to: *mut u8, room: usize) -> usize {
    let len = if to.is_null() { 0 } else { bytes.len().min(room) };
    if len != 0 {
        // SAFETY: the caller guarantees the capacity. It may have passed back the very bytes that it was
        // given.
        unsafe { ptr::copy(bytes.as_ptr(), to, len) };
    }
    len
}

/// Copies as much of a text as fits, with a final zero. Gives the length, counting that.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    let Some(room) = room.checked_sub(1).filter(|_| !to.is_null()) else { return 0 };
    // SAFETY: one byte of the room was kept for the zero.
    unsafe {
        let len = copy_out(text, to.cast(), room);
        to.add(len).write(0);
        len + 1
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`. The provider's `err_data` is the error's text.
pub unsafe extern "C" fn describe_error(
    _queue: *const fid,
    _code: c_int,
    data: *const c_char,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    let text = if data.is_null() { c"no further detail".as_ptr() } else { data };
    // SAFETY: the text ends with a zero, and the caller gives the buffer's size.
    let copied = unsafe { copy_text(std::ffi::CStr::from_ptr(text).to_bytes(), buffer, room) };
    if copied == 0 { text } else { buffer }
}
