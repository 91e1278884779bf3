//! Memory regions. A region provides the key for remote access. Local buffers need none, but a long transfer is faster on
//! verbs if its call passes the descriptor of one.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use lanewire::{Key, Rights};
use lanewire_ffi::memory::Registration;

use crate::{
    abi::*,
    boundary::{Out, into_code, list, require, status, table},
    domain::Domain,
    object::{Handle, Object, parent},
};

#[repr(C)]
pub struct MemoryRegion {
    handle: Handle<fid_mr>,
    /// Dropping it revokes the key.
    _region: Registration,
    _domain: Arc<Domain>,
}

// SAFETY: it begins with its handle.
unsafe impl Object for MemoryRegion {
    const CLASS: usize = FI_CLASS_MR;
}

pub const TABLE: &fi_ops_mr =
    table!(fi_ops_mr { reg: register, regv: register_list, regattr: register_described });

/// The upper half of a descriptor, whose lower half is the region's id. A program may pass anything in place of one.
const DESCRIPTOR: usize = 0x4c57_6d72 << 32;

/// The id of the region that a descriptor names, or 0.
#[inline(always)]
pub fn region_of(descriptor: *mut c_void) -> u32 {
    u32::try_from(descriptor.addr() ^ DESCRIPTOR).unwrap_or(0)
}

/// An atomic can both read and write, so it needs both rights.
fn rights_of(access: u64) -> Option<Rights> {
    match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
        (true, true) => Some(Rights::ALL),
        (true, false) => Some(Rights::READ),
        (false, true) => Some(Rights::WRITE),
        (false, false) => None,
    }
}

unsafe extern "C" fn register_described(
    domain: *const fid,
    attributes: Option<&fi_mr_attr>,
    flags: u64,
    out: Out<'_, *const MemoryRegion>,
) -> c_int {
    status(|| {
        let attributes = attributes.ok_or(FI_EINVAL)?;
        require(flags & !FI_HMEM_DEVICE_ONLY == 0, FI_EBADFLAGS)?;
        require(attributes.offset == 0 && attributes.auth_key_size == 0, FI_EINVAL)?;
        // SAFETY: the crate's contract.
        let (domain, iovs) =
            unsafe { (parent::<Domain>(domain)?, list(attributes.mr_iov, attributes.iov_count, 1)?) };
        // Programs that were built for a libfabric before 1.9 have no such field, and do not ask for `FI_HMEM`.
        require(!domain.has_hmem || [FI_HMEM_SYSTEM, FI_HMEM_CUDA].contains(&attributes.iface), FI_ENOSYS)?;
        let iov = iovs.first().ok_or(FI_EINVAL)?;
        // SAFETY: the program keeps the bytes for as long as it uses the region.
        let region = unsafe { lanewire_ffi::memory::register(&domain.context, iov.iov_base, iov.iov_len) };
        let region = region.map_err(into_code)?;
        let key = rights_of(attributes.access)
            .map(|rights| region.key(.., rights))
            .transpose()
            .map_err(into_code)?;
        let (fid, key) = (MemoryRegion::fid(attributes.context), key.map_or(0, Key::to_bits));
        let mem_desc = ptr::without_provenance_mut(DESCRIPTOR | region.id() as usize);
        let handle = Handle::new(fid_mr { fid, mem_desc, key });
        MemoryRegion { handle, _region: region, _domain: domain }.publish(out)
    })
}

unsafe extern "C" fn register_list(
    domain: *const fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<'_, *const MemoryRegion>,
    context: *mut c_void,
) -> c_int {
    let attributes =
        fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
    // SAFETY: the crate's contract.
    unsafe { register_described(domain, Some(&attributes), flags, out) }
}

unsafe extern "C" fn register(
    domain: *const fid,
    start: *const u8,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<'_, *const MemoryRegion>,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        register_list(domain, &iovec::new(start, len), 1, access, offset, requested_key, flags, out, context)
    }
}
