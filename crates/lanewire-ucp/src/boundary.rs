//! What crosses between C and Rust: statuses, panics, masked fields, text and socket addresses.

use std::{
    ffi::{CStr, c_char, c_void},
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use lanewire::{Error, ErrorKind};
use socket2::{SockAddr, SockAddrStorage};

use crate::abi::*;

/// The result of a call. The error is one of UCX's statuses.
pub type Outcome<T = ()> = Result<T, i8>;

/// Runs a call, so that a panic becomes an error.
#[inline(always)]
pub fn caught<T>(call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(UCS_ERR_IO_ERROR))
}

/// Runs a call that returns a status.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Outcome) -> i8 {
    caught(call).err().unwrap_or(UCS_OK)
}

/// Runs a call that returns nothing.
#[inline(always)]
pub fn quietly(call: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(call));
}

/// Runs a call that returns a pointer, or an error in its place.
#[inline(always)]
pub fn pointer(call: impl FnOnce() -> Outcome<*mut c_void>) -> *mut c_void {
    let in_place = |status: i8| ptr::without_provenance_mut(status as usize);
    // Only a word leaves `catch_unwind`. It would write an `Outcome` in parts and read it whole, which stalls the processor.
    catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || call().unwrap_or_else(in_place),
    ))
    .unwrap_or(in_place(UCS_ERR_IO_ERROR))
}

#[inline(always)]
pub fn require(condition: bool, status: i8) -> Outcome {
    if condition { Ok(()) } else { Err(status) }
}

#[cold]
pub fn status_of(error: &Error) -> i8 {
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Config => UCS_ERR_INVALID_PARAM,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::TimedOut => UCS_ERR_TIMED_OUT,
        ErrorKind::Unreachable | ErrorKind::Incompatible => UCS_ERR_UNREACHABLE,
        ErrorKind::PeerLost => UCS_ERR_ENDPOINT_TIMEOUT,
        ErrorKind::Closed => UCS_ERR_CONNECTION_RESET,
        ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::Denied => UCS_ERR_INVALID_ADDR,
        ErrorKind::Limit => UCS_ERR_NO_MEMORY,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// Prints an error, whose status alone would hide the cause, and gives that status.
#[cold]
pub fn printed(error: Error) -> i8 {
    lanewire_ffi::print(&error);
    status_of(&error)
}

/// Prints why a call is refused, and gives the status.
#[cold]
pub fn refused(status: i8, why: &str) -> i8 {
    lanewire_ffi::print(&why);
    status
}

/// Reads a field of the structure behind a pointer, if its bit is in `field_mask`. It must stand in an `unsafe` block.
macro_rules! given {
    ($structure:ident.$field:ident if $bit:ident) => {
        ((*$structure).field_mask & $bit != 0).then(|| (*$structure).$field)
    };
}

/// Writes those fields of the structure behind a pointer whose bits are in `field_mask`. It must stand in an `unsafe` block.
macro_rules! answer {
    ($structure:ident { $($field:ident if $bit:ident: $value:expr),* $(,)? }) => {{
        $(if (*$structure).field_mask & $bit != 0 {
            (&raw mut (*$structure).$field).write($value);
        })*
    }};
}
pub(crate) use {answer, given};

/// # Safety
/// Unless `len` is 0, `start` must point to that many values, which outlive the slice.
#[inline(always)]
pub unsafe fn slice_at<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the values.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}

/// # Safety
/// Unless it is null, `start` must point to a text that ends with a zero.
pub unsafe fn text_at(start: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for the text.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into())
}

/// As much of an object's name as fits its field, with a final zero.
pub fn name_field(name: &str) -> [u8; 32] {
    let (mut field, len) = ([0; 32], name.len().min(31));
    field[..len].copy_from_slice(&name.as_bytes()[..len]);
    field
}

/// # Safety
/// `stream` must be open.
pub unsafe fn write_to(stream: *mut libc::FILE, text: &str) {
    // SAFETY: the caller vouches for the stream, and the text is readable for its length.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// # Safety
/// The address must be readable for its length.
pub unsafe fn socket_address(given: ucs_sock_addr_t) -> Outcome<SocketAddr> {
    require(!given.addr.is_null(), UCS_ERR_INVALID_PARAM)?;
    let (mut storage, len) =
        (SockAddrStorage::zeroed(), given.addrlen.min(size_of::<SocketStorage>() as u32));
    // SAFETY: the storage has room for `len` bytes, and then holds an address of that length.
    let address = unsafe {
        ptr::copy_nonoverlapping(
            given.addr,
            storage.view_as::<SocketStorage>().as_mut_ptr().cast(),
            len as usize,
        );
        SockAddr::new(storage, len)
    };
    address.as_socket().ok_or(UCS_ERR_INVALID_PARAM)
}

pub fn socket_storage(address: SocketAddr) -> SocketStorage {
    // SAFETY: the storage is initialised, and is plain data of this size.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}
