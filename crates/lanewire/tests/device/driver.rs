//! Loads the driver under test, and does with it what a program's other libraries would.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_long},
    fs,
    path::Path,
    process::{self, Command},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use lanewire::{DeviceBuffer, PinnedBuffer};
use libloading::Library;

use crate::support::{MIB, cap_memory};

/// The library finds the stand-in by its SONAME, as that is loaded already.
pub fn load() -> &'static Library {
    static DRIVER: OnceLock<Library> = OnceLock::new();
    DRIVER.get_or_init(|| {
        if env::var_os("GPU_TEST_REAL").is_some() {
            // CUDA reserves terabytes of addresses.
            cap_memory(u64::MAX);
            // SAFETY: it is NVIDIA's driver.
            return unsafe { Library::new("libcuda.so.1") }.unwrap();
        }
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/device/stand_in.c");
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in-libcuda.so.1");
        let age = |path| fs::metadata(path).and_then(|it| it.modified()).ok();
        if age(&built) <= age(&source) {
            let unfinished = built.with_extension(process::id().to_string());
            let flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-o"];
            assert!(Command::new("cc").args(flags).arg(&unfinished).arg(&source).status().unwrap().success());
            fs::rename(unfinished, &built).unwrap();
        }
        // SAFETY: it has no constructors.
        unsafe { Library::new(built) }.unwrap()
    })
}

/// Calls a function whose arguments are all integers or pointers, which the ABI passes alike.
#[track_caller]
fn call(name: &str, arguments: &[usize]) {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the callers follow the header.
    let code = unsafe {
        let function =
            load().get::<unsafe extern "C" fn(usize, usize, usize, usize, usize) -> u32>(name.as_bytes());
        function.unwrap()(at(0), at(1), at(2), at(3), at(4))
    };
    assert_eq!(code, 0, "{name}");
}

/// Calls a function whose first argument is its result.
#[track_caller]
fn make(name: &str, arguments: &[usize]) -> usize {
    let mut made = 0usize;
    call(name, &[&[(&raw mut made).expose_provenance()], arguments].concat());
    made
}

fn within<R>(work: impl FnOnce() -> R) -> R {
    call("cuInit", &[]);
    call("cuCtxPushCurrent_v2", &[make("cuDevicePrimaryCtxRetain", &[0])]);
    let result = work();
    make("cuCtxPopCurrent_v2", &[]);
    result
}

/// Memory in separately mapped segments of 2 MiB, as PyTorch's expandable segments are. It is never freed.
pub fn segments(count: usize) -> DeviceBuffer {
    const SEGMENT: usize = 2 * MIB;
    // Pinned, exportable as a file, on device 0; and readable and writable there.
    let (properties, access) = ([1u32, 1, 1, 0, 0, 0, 0, 0], [1u32, 0, 3]);
    within(|| {
        let start = make("cuMemAddressReserve", &[count * SEGMENT]);
        for at in (start..).step_by(SEGMENT).take(count) {
            let handle = make("cuMemCreate", &[SEGMENT, properties.as_ptr().expose_provenance()]);
            call("cuMemMap", &[at, SEGMENT, 0, handle]);
            call("cuMemRelease", &[handle]);
        }
        call("cuMemSetAccess", &[start, count * SEGMENT, access.as_ptr().expose_provenance(), 1]);
        // SAFETY: the memory is never freed.
        unsafe { DeviceBuffer::from_raw(ptr::with_exposed_provenance_mut(start), count * SEGMENT, ()) }
            .unwrap()
    })
}

/// A program's stream that is held up, as by a long kernel, and then fills a buffer with one byte.
pub struct Producer {
    flag: PinnedBuffer,
    stream: usize,
}

impl Producer {
    /// Also gives the buffer as it waits for the stream.
    pub fn new(buffer: &DeviceBuffer, byte: u8) -> (Self, DeviceBuffer) {
        let mut flag = PinnedBuffer::allocate(0, 4).unwrap();
        within(|| {
            let stream = make("cuStreamCreate", &[1]);
            call("cuStreamWaitValue32_v2", &[stream, flag.as_mut_ptr().expose_provenance(), 1]);
            call("cuMemsetD8Async", &[buffer.address().unwrap(), byte.into(), buffer.len(), stream]);
            // SAFETY: the stream is never destroyed.
            (Self { flag, stream }, unsafe { buffer.after(stream) }.unwrap())
        })
    }

    pub fn release(&mut self) {
        // SAFETY: the flag is aligned, and only the device reads it.
        unsafe { AtomicU32::from_ptr(self.flag.as_mut_ptr().cast()) }.store(1, Ordering::SeqCst);
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.release();
        within(|| call("cuStreamSynchronize", &[self.stream]));
    }
}

/// After `spared` more calls of the stand-in whose names start so, `count` of them fail.
pub fn fail(name: &str, spared: c_long, count: c_long) {
    let name = CString::new(name).unwrap();
    // SAFETY: it is the stand-in's signature.
    unsafe {
        load().get::<unsafe extern "C" fn(*const c_char, c_long, c_long)>(b"stand_in_fail").unwrap()(
            name.as_ptr(),
            spared,
            count,
        )
    }
}

/// Gives the name of a call to `stand_in_hold` or `stand_in_stop_at`.
pub fn control(function: &str, name: &str) {
    let name = CString::new(name).unwrap();
    // SAFETY: it is the stand-in's signature.
    unsafe { load().get::<unsafe extern "C" fn(*const c_char)>(function.as_bytes()).unwrap()(name.as_ptr()) }
}

pub fn count(what: &str) -> c_long {
    let what = CString::new(what).unwrap();
    // SAFETY: it is the stand-in's signature.
    unsafe {
        load().get::<unsafe extern "C" fn(*const c_char) -> c_long>(b"stand_in_count").unwrap()(what.as_ptr())
    }
}
