//! One GPU, in its primary context: its streams, events, allocations and copies.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io, ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use super::{
    super::fork::Generation,
    abi::*,
    driver::{self, call, checked},
    pinned::Pool,
};

const MAX_DEVICES: usize = 64;
/// Past this many, a stream is lent that still waits for earlier work.
const MAX_LENT_STREAMS: usize = 16;

/// The library's streams. Each way has its own, so that they overlap.
#[derive(Clone, Copy)]
pub enum Stream {
    ToHost,
    ToDevice,
    FromPeer,
}

/// Equal runs at equal distances, which one call copies to or from contiguous host memory.
#[derive(Clone, Copy)]
pub struct Lines {
    pub start: usize,
    pub len: usize,
    pub pitch: usize,
    pub count: usize,
}

impl Lines {
    /// The driver's limit.
    pub const MAX_PITCH: usize = i32::MAX as usize;
}

/// A device that has been started. It stays so until the process ends.
pub struct Device {
    ordinal: usize,
    context: CUcontext,
    streams: [CUstream; 3],
    lent_streams: Mutex<Vec<usize>>,
    pub(super) pool: Pool,
    generation: Generation,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

static DEVICES: [OnceLock<Device>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];

/// Runs `work` with a context current, and leaves the thread's own as it was.
fn with_context<R>(context: CUcontext, work: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
    // SAFETY: the context is retained for good.
    unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
    let result = work();
    // SAFETY: it undoes the push, and writes only its argument.
    let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    result
}

fn new_stream() -> io::Result<CUstream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the call writes only the handle.
    unsafe { call!(cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)) }.map(|()| stream)
}

impl Device {
    /// Starts CUDA and the device, unless that has been done.
    pub fn get(ordinal: usize) -> io::Result<&'static Self> {
        if let Some(device) = DEVICES.get(ordinal).and_then(OnceLock::get) {
            return Ok(device);
        }
        let count = driver::start()?.min(MAX_DEVICES);
        if ordinal >= count {
            let text = format!("there is no device {ordinal}; this process sees {count}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
        }
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: the calls write only the handles.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let streams = with_context(context, || Ok([new_stream()?, new_stream()?, new_stream()?]))?;
        let (lent_streams, pool, generation) = (Mutex::default(), Pool::default(), Generation::current());
        Ok(DEVICES[ordinal].get_or_init(|| Self {
            ordinal,
            context,
            streams,
            lent_streams,
            pool,
            generation,
        }))
    }

    /// A device that this process uses already, so that no context is made for it.
    pub fn active() -> Option<&'static Self> {
        DEVICES.iter().find_map(OnceLock::get).or_else(|| Self::get(driver::active_device()?).ok())
    }

    /// Waits for every copy that the library has queued, on any device.
    pub fn await_copies() {
        for device in DEVICES.iter().filter_map(OnceLock::get) {
            // A stream that has failed copies nothing more.
            [Stream::ToHost, Stream::ToDevice, Stream::FromPeer]
                .into_iter()
                .for_each(|it| _ = device.synchronize(it));
        }
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Whether it was started before a fork, which CUDA does not survive.
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(super) fn within<R>(&self, work: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        if self.is_inherited() {
            return Err(io::Error::other("CUDA was started before this process was forked"));
        }
        with_context(self.context, work)
    }

    /// Zeroed memory, which the caller must [`free`](Self::free).
    pub fn allocate(&self, len: usize) -> io::Result<usize> {
        let (mut address, stream) = (0, self.streams[Stream::ToDevice as usize]);
        // SAFETY: the calls touch only the new allocation.
        self.within(|| unsafe {
            call!(cuMemAlloc_v2(&mut address, len.max(1)))?;
            let zeroed = call!(cuMemsetD8Async(address, 0, len, stream));
            zeroed
                .and_then(|()| call!(cuStreamSynchronize(stream)))
                .inspect_err(|_| self.free(address as usize))
        })?;
        Ok(address as usize)
    }

    /// # Safety
    /// The address must come from [`allocate`](Self::allocate), and nothing may use the memory again.
    pub unsafe fn free(&self, address: usize) {
        // SAFETY: the caller gives the memory up.
        let _ = self.within(|| unsafe { call!(cuMemFree_v2(address as u64)) });
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must stay allocated, and be used by nothing else of the host, until the stream has passed the copy.
    pub unsafe fn copy(&self, stream: Stream, from: usize, to: usize, len: usize) -> io::Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.within(|| unsafe {
            call!(cuMemcpyAsync(to as u64, from as u64, len, self.streams[stream as usize]))
        })
    }

    /// Queues a copy between lines on the device and as many bytes at `host`, in the stream's direction.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    pub unsafe fn copy_lines(&self, stream: Stream, lines: Lines, host: usize) -> io::Result<()> {
        let (Lines { start, len, pitch, count }, is_to_host) = (lines, matches!(stream, Stream::ToHost));
        if count == 1 {
            let (from, to) = if is_to_host { (start, host) } else { (host, start) };
            // SAFETY: the caller promises the same.
            return unsafe { self.copy(stream, from, to, len) };
        }
        let here = Side { MemoryType: CU_MEMORYTYPE_HOST, Host: host, Pitch: len, ..Side::default() };
        let there =
            Side { MemoryType: CU_MEMORYTYPE_DEVICE, Device: start as u64, Pitch: pitch, ..Side::default() };
        let (src, dst) = if is_to_host { (there, here) } else { (here, there) };
        let copy = CUDA_MEMCPY2D { src, dst, WidthInBytes: len, Height: count };
        // SAFETY: the caller vouches for the ranges.
        self.within(|| unsafe { call!(cuMemcpy2DAsync_v2(&copy, self.streams[stream as usize])) })
    }

    /// Waits for all that has been queued on a stream.
    pub fn synchronize(&self, stream: Stream) -> io::Result<()> {
        // SAFETY: the stream is never destroyed.
        self.within(|| unsafe { call!(cuStreamSynchronize(self.streams[stream as usize])) })
    }

    /// An event that is done when all that has been queued on a stream is.
    pub fn record(&'static self, stream: Stream) -> io::Result<Event> {
        // SAFETY: the stream is never destroyed.
        unsafe { self.record_on(self.streams[stream as usize].expose_provenance()) }
    }

    /// # Safety
    /// `stream` must be a `CUstream` of the primary context, or the number of a default stream.
    pub unsafe fn record_on(&'static self, stream: usize) -> io::Result<Event> {
        let mut handle = ptr::null_mut();
        // SAFETY: the first call writes only the handle, and the caller vouches for the stream.
        self.within(|| unsafe {
            call!(cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING))?;
            let event = Event { device: self, handle };
            call!(cuEventRecord(handle, ptr::with_exposed_provenance_mut(stream))).map(|()| event)
        })
    }

    /// A stream that does no work, for another library to make wait for its own.
    pub fn lend_stream(&self) -> io::Result<usize> {
        self.within(|| {
            let mut streams = self.lent_streams.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: these streams are never destroyed.
            let is_idle =
                |&it: &usize| unsafe { call!(cuStreamQuery(ptr::with_exposed_provenance_mut(it))) }.is_ok();
            let stream = match streams.iter().position(is_idle) {
                Some(at) => streams.remove(at),
                None if streams.len() == MAX_LENT_STREAMS => streams.remove(0),
                None => new_stream()?.expose_provenance(),
            };
            streams.push(stream);
            Ok(stream)
        })
    }
}

/// A point in a stream.
pub struct Event {
    device: &'static Device,
    handle: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn is_done(&self) -> io::Result<bool> {
        // SAFETY: this value keeps the event.
        self.device.within(|| match unsafe { (driver::functions()?.cuEventQuery)(self.handle) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => checked("cuEventQuery", code).map(|()| true),
        })
    }

    pub fn wait(&self) -> io::Result<()> {
        // SAFETY: this value keeps the event.
        self.device.within(|| unsafe { call!(cuEventSynchronize(self.handle)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        let _ = self.device.within(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}
