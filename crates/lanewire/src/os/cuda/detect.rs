//! Tells a C program's device pointers from its host pointers.
//!
//! The program may start CUDA at any time, so the driver is asked about every pointer on a host that has one. Waiting for the program
//! to load it would need the dynamic loader's lock inside a worker's call, which can deadlock with a library's constructor.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    super::log,
    Device,
    abi::*,
    driver::{attributes, call, functions},
};

static IS_DETECTING: AtomicBool = AtomicBool::new(false);

/// Notes that raw pointers may lead to a device. False if this host has no driver, so that none can. It does not start CUDA.
pub fn detect_pointers() -> bool {
    let has_driver = functions().is_ok();
    IS_DETECTING.store(has_driver, Ordering::Relaxed);
    has_driver
}

/// Whether [`device_of_foreign`] must be asked about a pointer.
#[inline(always)]
pub fn is_detecting() -> bool {
    IS_DETECTING.load(Ordering::Relaxed)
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
