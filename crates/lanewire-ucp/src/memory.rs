//! Mapped memory and its remote keys.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use lanewire::{DeviceBuffer, Key, Rights, raw::is_device_memory};
use lanewire_ffi::memory::Registration;
use rustix::mm::{MremapFlags, mremap_fixed, munmap};

use crate::{
    abi::*,
    address::{behind_mark, to_heap},
    boundary::{Outcome, answer, given, printed, refused, require, status},
    context::Context,
};

const MARK: [u8; 4] = *b"OLwk";

pub struct Memory {
    region: Registration,
    key: RemoteKey,
    start: *mut u8,
    /// Whether `start` is a second mapping of the region's pages, at the address that the program has chosen.
    is_remapped: bool,
}

/// Accesses name addresses in the target, and the library's name offsets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteKey {
    key: u64,
    start: u64,
}

impl RemoteKey {
    /// The key and the offset of an address. One before the region gives an offset that its target refuses.
    #[inline(always)]
    pub fn locate(&self, address: u64) -> (Key, usize) {
        (Key::from_bits(self.key), (address.wrapping_sub(self.start) as usize).min(isize::MAX as usize))
    }
}

impl Memory {
    pub fn id(&self) -> u32 {
        self.region.id()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_remapped {
            // SAFETY: the mapping is this handle's, and the library uses only the first.
            let _ = unsafe { munmap(self.start.cast(), self.region.len()) };
        }
    }
}

/// # Safety
/// The crate's contract.
unsafe fn map(context: &lanewire::Context, params: *const ucp_mem_map_params_t) -> Outcome<Memory> {
    // SAFETY: the crate's contract. With `UCP_MEM_MAP_FIXED`, the program gives up what lies at its address.
    unsafe {
        let kind =
            given!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE).unwrap_or(UCS_MEMORY_TYPE_HOST);
        let is_cuda = [UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED].contains(&kind);
        if !(is_cuda || [UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_UNKNOWN].contains(&kind))
            || given!(params.exported_memh_buffer if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER).is_some()
        {
            return Err(refused(
                UCS_ERR_UNSUPPORTED,
                "only this process's host and CUDA memory can be mapped",
            ));
        }
        let len = given!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH).ok_or(UCS_ERR_INVALID_PARAM)?;
        let wanted = given!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = given!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let (allocates, is_fixed) =
            (flags & UCP_MEM_MAP_ALLOCATE != 0 && len != 0, flags & UCP_MEM_MAP_FIXED != 0 && len != 0);
        require(
            if is_fixed {
                allocates && !wanted.is_null()
            } else {
                allocates || len == 0 || !wanted.is_null()
            },
            UCS_ERR_INVALID_PARAM,
        )?;
        require(!(is_cuda && is_fixed), UCS_ERR_UNSUPPORTED)?;
        let region = if allocates && is_cuda {
            let device = DeviceBuffer::current_device().unwrap_or(0);
            DeviceBuffer::allocate(device, len)
                .and_then(|buffer| context.register_device(buffer))
                .map(Registration::from)
        } else if allocates {
            context.allocate(len).map(Registration::from)
        } else {
            lanewire_ffi::memory::register(context, if len == 0 { ptr::dangling_mut() } else { wanted }, len)
        };
        let region = region.map_err(printed)?;
        let rights = match given!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT).unwrap_or(!0) {
            prot if prot & UCP_MEM_MAP_PROT_REMOTE_WRITE == 0 => {
                (prot & UCP_MEM_MAP_PROT_REMOTE_READ != 0).then_some(Rights::READ)
            }
            prot if prot & UCP_MEM_MAP_PROT_REMOTE_READ == 0 => Some(Rights::WRITE),
            _ => Some(Rights::ALL),
        };
        let key = rights.map_or(Ok(Key::default()), |rights| region.key(.., rights)).map_err(printed)?;
        if is_fixed {
            // An old length of 0 maps the same pages again, so peers on this host can still map them too.
            mremap_fixed(region.as_ptr().cast(), 0, len, MremapFlags::MAYMOVE, wanted.cast()).map_err(
                |cause| {
                    refused(UCS_ERR_INVALID_PARAM, &format!("cannot map {len} bytes at {wanted:p}: {cause}"))
                },
            )?;
        }
        let start = if allocates && !is_fixed { region.as_ptr() } else { wanted };
        Ok(Memory {
            region,
            key: RemoteKey { key: key.to_bits(), start: start.addr() as u64 },
            start,
            is_remapped: is_fixed,
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: *const ucp_mem_map_params_t,
    out: *mut *mut Memory,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe { map(&context.inner, params).map(|memory| out.write(Box::into_raw(Box::new(memory)))) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: *const Context, memory: Option<Box<Memory>>) -> i8 {
    status(|| memory.map(drop).ok_or(UCS_ERR_INVALID_PARAM))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_query(memory: &Memory, attributes: *mut ucp_mem_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    unsafe {
        answer!(attributes {
            address if UCP_MEM_ATTR_FIELD_ADDRESS: memory.start,
            length if UCP_MEM_ATTR_FIELD_LENGTH: memory.region.len(),
            mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE: if is_device_memory(memory.start) { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST },
        });
    }
    UCS_OK
}

/// Advice changes only speed, and no page needs preparing here.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(_context: *const Context, _memory: *const Memory, _params: *const c_void) -> i8 {
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_pack(
    _context: *const Context,
    memory: &Memory,
    out: *mut *mut u8,
    length: *mut usize,
) -> i8 {
    status(|| {
        let (start, len) =
            to_heap(&[&MARK[..], &memory.key.key.to_le_bytes(), &memory.key.start.to_le_bytes()].concat())?;
        // SAFETY: the crate's contract.
        unsafe {
            out.write(start);
            length.write(len);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_pack(
    memory: &Memory,
    params: *const ucp_memh_pack_params_t,
    out: *mut *mut u8,
    length: *mut usize,
) -> i8 {
    // SAFETY: the crate's contract.
    unsafe {
        match given!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT
        {
            0 => ucp_rkey_pack(ptr::null(), memory, out, length),
            _ => UCS_ERR_UNSUPPORTED,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(packed: *mut c_void) {
    // SAFETY: it is from `to_heap`.
    unsafe { libc::free(packed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(packed: *mut c_void, _params: *const c_void) {
    // SAFETY: as above.
    unsafe { libc::free(packed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    _endpoint: *const c_void,
    packed: *const u8,
    out: *mut *mut RemoteKey,
) -> i8 {
    // SAFETY: the crate's contract. The mark shows that two words follow.
    status(|| unsafe {
        let [key, start] =
            behind_mark(packed, MARK, "remote key")?.cast::<[[u8; 8]; 2]>().read().map(u64::from_le_bytes);
        out.write(Box::into_raw(Box::new(RemoteKey { key, start })));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_key: Option<Box<RemoteKey>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_compare(
    _worker: *const c_void,
    first: &RemoteKey,
    second: &RemoteKey,
    _params: *const c_void,
    out: *mut c_int,
) -> i8 {
    // SAFETY: the crate's contract.
    unsafe { out.write(first.cmp(second) as c_int) };
    UCS_OK
}
