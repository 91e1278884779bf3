//! Tells a C program's device pointers from its host pointers, at no cost until the program has loaded the driver.
//!
//! Most programs load it with their first call of CUDA, which may come at any time. The dynamic loader appends each library to a
//! public list, so the `l_next` of that list's last entry is null until another one is loaded. Each call reads only that word. Once
//! it is set, either the driver has been loaded, or the new last entry is watched in its place.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_int, c_void},
    io,
    ptr::{self, NonNull},
    sync::{
        Once,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
    },
};

use libloading::os::unix;

use super::{
    super::log,
    Device, Library,
    abi::*,
    driver::{self, attributes, call},
};

/// The public start of `struct link_map`, from `<link.h>`.
#[repr(C)]
struct LinkMap {
    l_addr: usize,
    l_name: usize,
    l_ld: usize,
    l_next: AtomicUsize,
}

/// A word that is 0 only while the driver is not loaded, and that is never freed. Null while pointers are not told apart.
static WATCHED: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::null_mut());

/// Notes that raw pointers may lead to a device. False if this host has no driver, so that none can. It loads nothing.
pub fn detect_pointers() -> bool {
    static NOT_YET_WATCHED: AtomicUsize = AtomicUsize::new(1);
    // SAFETY: with this flag nothing is loaded.
    let found = unsafe { unix::Library::open(Some(driver::NAME), unix::RTLD_LAZY | libc::RTLD_NOLOAD) };
    // The loader gives no reason if it finds a library that is not loaded.
    let has_driver = matches!(found, Ok(_) | Err(libloading::Error::DlOpenUnknown));
    if has_driver {
        WATCHED.store(ptr::from_ref(&NOT_YET_WATCHED).cast_mut(), Ordering::Release);
    }
    has_driver
}

/// Whether [`device_of_foreign`] must be asked about a pointer. It calls no function.
#[inline(always)]
pub fn is_detecting() -> bool {
    // SAFETY: the word is a static, or lies in the entry of a library that stays loaded.
    unsafe { WATCHED.load(Ordering::Acquire).as_ref() }.is_some_and(|word| word.load(Ordering::Relaxed) != 0)
}

/// The entry of the library that was loaded last. That library stays loaded from now on, as unloading would free its entry.
fn hold_last_library() -> Option<&'static LinkMap> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, last: *mut c_void) -> c_int {
        // SAFETY: the loader passes a library's name, which may be empty, and the pointer from below.
        unsafe { *last.cast::<CString>() = CStr::from_ptr((*info).dlpi_name).into() };
        0
    }
    let (mut name, mut entry) = (CString::default(), ptr::null::<LinkMap>());
    // SAFETY: the calls load nothing, and write only the name and the entry's address. The handle is never closed.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let handle = NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        libc::dlinfo(handle.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut entry).cast());
        entry.as_ref()
    }
}

fn is_driver_loaded() -> bool {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    if IS_LOADED.load(Ordering::Relaxed) {
        return true;
    }
    // In this order, a driver that the second call misses lies behind the entry. It stays loaded, so a watched word stays set.
    let (last, is_loaded) = (hold_last_library(), Library::if_loaded(driver::NAME).is_some());
    if is_loaded {
        IS_LOADED.store(true, Ordering::Relaxed);
    } else if let Some(last) = last {
        WATCHED.store(ptr::from_ref(&last.l_next).cast_mut(), Ordering::Release);
    }
    is_loaded
}

/// A driver that cannot answer must not stop a program that sends only host memory.
#[cold]
fn warn_once(cause: &io::Error) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| log!(warn, "a pointer is taken for host memory, as the driver cannot tell: {cause}"));
}

/// As [`device_of`](super::device_of), for a C program's pointer. Such a program takes `cudaMemcpy` and `cudaMemset` to have ended
/// when they return, which holds only for memory that has been marked so.
pub fn device_of_foreign(address: usize) -> Option<usize> {
    const SYNC: CUpointer_attribute = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    static ON: u32 = 1;
    if !is_driver_loaded() {
        return None;
    }
    let names = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, SYNC];
    let [CU_MEMORYTYPE_DEVICE, ordinal, is_marked] =
        attributes(address, names).inspect_err(warn_once).ok()?
    else {
        return None;
    };
    if is_marked == 0 {
        // Memory from `cuMemMap` cannot be marked.
        let _ = Device::get(ordinal as usize).and_then(|device| {
            // SAFETY: the call reads only the number.
            device.within(|| unsafe {
                call!(cuPointerSetAttribute((&raw const ON).cast(), SYNC, address as u64))
            })
        });
    }
    Some(ordinal as usize)
}
