//! Workers' addresses as UCP passes them: without a length, so they carry their own.

use std::ptr;

use lanewire::Address;

use crate::{
    abi::*,
    boundary::{Outcome, answer, printed, refused, slice_at, status},
};

/// UCX reads the first byte as a version that it does not know.
const MARK: [u8; 4] = *b"OLwa";

/// Gives the address in memory from `malloc`, and its length.
pub fn pack(address: &Address) -> Outcome<(*mut u8, usize)> {
    let bytes = address.to_bytes();
    to_heap(&[&MARK[..], &(bytes.len() as u16).to_le_bytes(), &bytes].concat())
}

/// A copy that C code may keep, and gives back without its length.
pub fn to_heap(bytes: &[u8]) -> Outcome<(*mut u8, usize)> {
    // SAFETY: the copy goes to a new allocation of its length.
    unsafe {
        let start =
            ptr::NonNull::new(libc::malloc(bytes.len()).cast::<u8>()).ok_or(UCS_ERR_NO_MEMORY)?.as_ptr();
        start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok((start, bytes.len()))
    }
}

/// Checks that an address or a key is this library's, and gives what follows its mark.
///
/// # Safety
/// Four bytes must be readable, as they are in all that UCX packs too.
pub unsafe fn behind_mark(start: *const u8, mark: [u8; 4], what: &str) -> Outcome<*const u8> {
    // SAFETY: the caller vouches for the bytes.
    if start.is_null() || unsafe { slice_at(start, mark.len()) } != mark {
        let why = format!(
            "a peer's {what} is not Lanewire's, so that peer probably runs on UCX itself. Every process of a job must preload liblanewire_ucp.so; see `lanewire ucx-env`"
        );
        return Err(refused(UCS_ERR_UNREACHABLE, &why));
    }
    Ok(start.wrapping_add(mark.len()))
}

/// # Safety
/// `start` must point to a packed address, of this library or of UCX.
pub unsafe fn unpack(start: *const u8) -> Outcome<Address> {
    // SAFETY: the mark shows that a length follows, and then that many bytes.
    let bytes = unsafe {
        let rest = behind_mark(start, MARK, "address")?;
        slice_at(rest.add(2), u16::from_le_bytes(rest.cast::<[u8; 2]>().read()).into())
    };
    Address::from_bytes(bytes).map_err(printed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: *const u8, address: *mut u8) {
    // SAFETY: the address is from `to_heap`.
    unsafe { libc::free(address.cast()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    attributes: *mut ucp_worker_address_attr_t,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        answer!(attributes { worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID: unpack(address)?.worker_id() });
        Ok(())
    })
}
