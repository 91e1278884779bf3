//! Loads the driver, turns its codes into errors, and asks it what a pointer is.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int},
    io, ptr,
    sync::OnceLock,
};

use super::{super::library::Library, abi::*};

const NAME: &str = "libcuda.so.1";

/// Loading starts nothing: the driver stays idle until somebody calls `cuInit`.
pub(super) fn functions() -> io::Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions, String>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| {
        // SAFETY: a library of this name is NVIDIA's driver.
        let library = unsafe { Library::load(NAME) }
            .map_err(|cause| format!("NVIDIA's driver is not installed ({cause})"))?;
        Functions::of(&library).map_err(|cause| format!("NVIDIA's driver is older than CUDA 11.1 ({cause})"))
    });
    loaded.as_ref().map_err(|why| io::Error::new(io::ErrorKind::Unsupported, why.clone()))
}

/// Calls a function of the driver, and gives an error that names it unless it succeeds.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match super::driver::functions() {
            Ok(driver) => super::driver::checked(stringify!($name), (driver.$name)($($argument),*)),
            Err(error) => Err(error),
        }
    };
}
pub(super) use call;

#[inline]
pub(super) fn checked(function: &str, code: CUresult) -> io::Result<()> {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
fn failure(function: &str, code: CUresult) -> io::Error {
    let mut text = ptr::null();
    // SAFETY: the call writes only the pointer, which is then null or a static string.
    let text = unsafe {
        functions().into_iter().for_each(|driver| _ = (driver.cuGetErrorString)(code, &mut text));
        if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }
    };
    let kind =
        if code == CUDA_ERROR_OUT_OF_MEMORY { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
    let name = function.trim_end_matches("_v2");
    io::Error::new(kind, format!("{name} failed: {} (CUDA error {code})", text.to_string_lossy()))
}

/// Starts CUDA, and gives the number of devices.
pub(super) fn start() -> io::Result<usize> {
    let mut count = 0;
    // SAFETY: the calls write only the count.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }.map(|()| count as usize)
}

/// Starts CUDA, and names the devices.
pub fn device_names() -> io::Result<Vec<String>> {
    let name_of = |ordinal| {
        let (mut device, mut name) = (0, [0u8; 128]);
        // SAFETY: the calls write only the device, and a string within the array.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        }
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    };
    (0..start()?).map(name_of).collect()
}

/// The first device on which the program has started CUDA by itself. It loads and starts nothing.
pub(super) fn active_device() -> Option<usize> {
    Library::if_loaded(NAME)?;
    let (mut count, mut device, mut flags, mut is_active) = (0, 0, 0, 0);
    // SAFETY: the calls write only these numbers, and fail before `cuInit`.
    unsafe {
        call!(cuDeviceGetCount(&mut count)).ok()?;
        (0..count as usize).find(|&ordinal| {
            call!(cuDeviceGet(&mut device, ordinal as c_int)).is_ok()
                && call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active)).is_ok()
                && is_active != 0
        })
    }
}

/// A device's handle is its ordinal.
pub fn current_device() -> Option<usize> {
    let mut device = 0;
    // SAFETY: the call writes only the handle.
    unsafe { call!(cuCtxGetDevice(&mut device)) }.ok().map(|()| device as usize)
}

/// Attributes of at most 32 bits each. They are 0 for memory that the driver does not know.
pub(super) fn attributes<const N: usize>(
    address: usize,
    mut names: [CUpointer_attribute; N],
) -> io::Result<[u32; N]> {
    let (mut values, ask) = ([0u32; N], functions()?.cuPointerGetAttributes);
    let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast());
    // SAFETY: each attribute has its place.
    match unsafe { ask(N as u32, names.as_mut_ptr(), places.as_mut_ptr(), address as u64) } {
        // There is no device memory yet.
        CUDA_ERROR_NOT_INITIALIZED => Ok([0; N]),
        code => checked("cuPointerGetAttributes", code).map(|()| values),
    }
}

/// The device that an address lies on, or `None` for host memory. It does not start CUDA.
pub fn device_of(address: usize) -> io::Result<Option<usize>> {
    attributes(address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL])
        .map(|[kind, ordinal]| (kind == CU_MEMORYTYPE_DEVICE).then_some(ordinal as usize))
}
