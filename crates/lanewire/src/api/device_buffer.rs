//! Buffers in a GPU's memory, and pinned ones on the host.
#![allow(unsafe_code)]

use std::{
    any::Any,
    io,
    ops::{Deref, DerefMut, RangeBounds},
    ptr, slice,
    sync::Arc,
};

use super::{nonblocking::source_of, region::bounds_within, target_of};
use crate::{
    error::{Error, ErrorKind, Result, ensure},
    memory::{DeviceRecord, Element, Layout, Span},
    os::cuda::{self, Device, Exports, Pinned},
    redaction::impl_debug,
};

/// Memory on an NVIDIA GPU, as the source or the target of a message, a put, a get or a collective, or as a region.
///
/// The processor cannot touch it, so it is never a slice: [`read`](Self::read) and [`write`](Self::write) copy. A clone, a
/// [`slice`](Self::slice) or a [`select`](Self::select) names the same memory, and keeps all of it alive.
///
/// From its second long payload on, a peer on this host keeps the buffer mapped, so reuse it. Dropping the last handle ends those
/// mappings before it lets go of the memory. It waits a second for that at most, and leaves any longer wait to a thread.
///
/// ```no_run
/// # use lanewire::DeviceBuffer;
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// # let (mut sender, mut receiver) = (context.worker()?, context.worker()?);
/// # let peer = sender.connect(&receiver.address())?;
/// let (from, to) = (DeviceBuffer::allocate(0, 1 << 20)?, DeviceBuffer::allocate(0, 1 << 20)?);
/// from.write(0, &[1.5f32])?;
///
/// let send = sender.start_send_from(peer, 7, from);
/// receiver.recv_into(7, &to)?;
/// sender.wait(send)?;
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceBuffer {
    pub(super) record: Arc<DeviceRecord>,
    span: Span,
    memory: Arc<Memory>,
}

// SAFETY: a span on a device is only ever passed to the driver, which any thread may call.
unsafe impl Sync for DeviceBuffer {}

struct Memory {
    device: &'static Device,
    exports: Arc<Exports>,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            self.exports.close(self.owner.take());
        }
    }
}

struct Allocation(&'static Device, usize);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the last handle has gone, and so has every mapping.
        unsafe { self.0.free(self.1) };
    }
}

fn start(ordinal: usize) -> Result<&'static Device> {
    match Device::get(ordinal) {
        Ok(device) if device.is_inherited() => Err(Error::new(
            ErrorKind::Forked,
            "CUDA was started before this process was forked, so it cannot be used here",
        )),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => Err(Error::invalid(cause.to_string())),
        device => device.map_err(|cause| Error::system("use device memory", &cause)),
    }
}

impl DeviceBuffer {
    /// A zeroed buffer of `len` bytes on the device with this CUDA ordinal. The first device buffer starts CUDA.
    pub fn allocate(device: usize, len: usize) -> Result<Self> {
        let device = start(device)?;
        let doing = || format!("allocate {len} bytes on device {}", device.ordinal());
        let address = device.allocate(len).map_err(|cause| Error::system(&doing(), &cause))?;
        // SAFETY: the allocation is its own owner.
        Ok(unsafe { Self::new(device, address, len, Box::new(Allocation(device, address))) })
    }

    /// Takes `len` bytes of device memory that another library has allocated. `owner` may be dropped on any thread.
    ///
    /// # Errors
    /// `InvalidInput` unless the driver knows the first and the last byte as memory of one device.
    ///
    /// # Safety
    /// The bytes must stay allocated for as long as `owner` lives, or else until their last use and a call of
    /// [`end_mappings`](Self::end_mappings) after it.
    pub unsafe fn from_raw(address: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Result<Self> {
        let (first, last) = (address.addr(), address.addr().saturating_add(len.saturating_sub(1)));
        let device_of = |at| cuda::device_of(at).map_err(|cause| Error::system("use device memory", &cause));
        let (first_on, last_on) = (device_of(first)?, device_of(last)?);
        let device = first_on.filter(|_| first_on == last_on).ok_or_else(|| {
            Error::invalid(format!("these {len} bytes do not lie in a CUDA device's memory"))
        })?;
        // SAFETY: the caller vouches for the owner.
        Ok(unsafe { Self::new(start(device)?, first, len, Box::new(owner)) })
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    unsafe fn new(
        device: &'static Device,
        address: usize,
        len: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let memory = Arc::new(Memory { device, exports: Arc::default(), owner: Some(owner) });
        let record = DeviceRecord::new(device, address..address + len, memory.exports.clone(), None);
        // SAFETY: the buffer keeps the owner, and whoever uses the span keeps the buffer.
        let span = unsafe { Span::new(ptr::with_exposed_provenance(address), len).of_kind(record.kind()) };
        Self { record, span, memory }
    }

    /// The same bytes, on which every operation first waits for the work that is now queued on a CUDA stream. This call does not
    /// wait. Without it, that work must have ended when an operation starts.
    ///
    /// # Safety
    /// `stream` must be a `CUstream` of the device's primary context, or 0, 1 or 2 for a default stream.
    pub unsafe fn after(&self, stream: usize) -> Result<Self> {
        let (DeviceRecord { device, bytes, exports, .. }, memory) = (&*self.record, self.memory.clone());
        // SAFETY: the caller vouches for the stream.
        let event = unsafe { device.record_on(stream) }
            .map_err(|cause| Error::system("wait for a stream", &cause))?;
        let record = DeviceRecord::new(device, bytes.clone(), exports.clone(), Some(event));
        // SAFETY: it is the same memory.
        Ok(Self { span: unsafe { self.span.clone().of_kind(record.kind()) }, record, memory })
    }

    /// A `CUstream` that does no work, and is never destroyed. Give it to DLPack's producer, and then to [`after`](Self::after).
    pub fn idle_stream(device: usize) -> Result<usize> {
        start(device)?.lend_stream().map_err(|cause| Error::system("make a stream", &cause))
    }

    /// The device of the CUDA context that the program has made current on this thread, if any.
    pub fn current_device() -> Option<usize> {
        cuda::current_device()
    }

    /// Ends the peers' mappings of the whole buffer, and waits until each has unmapped it or died. A stopped peer makes it wait for as
    /// long as that lasts, or for a second if the process is exiting. Only memory that its owner in [`from_raw`](Self::from_raw) cannot
    /// keep allocated needs this, after its last operation and region and before it is freed.
    pub fn end_mappings(&self) {
        if !self.memory.device.is_inherited() {
            self.memory.exports.end_and_await();
        }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The CUDA ordinal of its device.
    pub fn device(&self) -> usize {
        self.memory.device.ordinal()
    }

    /// The device address of its first byte, for kernels. `None` if it is empty or not contiguous.
    pub fn address(&self) -> Option<usize> {
        self.span.device_run()
    }

    /// A range of a contiguous buffer's bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = bounds_within(range, self.len())?;
        self.check_range(offset, len)?;
        self.select(&Layout::contiguous(offset, len))
    }

    fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let fits = offset <= self.len() && len <= self.len() - offset;
        ensure!(fits, "{len} bytes at offset {offset} do not lie in a device buffer of {} bytes", self.len());
        ensure!(offset == 0 || self.span.is_contiguous(), "only a contiguous device buffer takes an offset");
        Ok(())
    }

    /// The bytes that a layout picks from a contiguous buffer.
    pub fn select(&self, layout: &Layout) -> Result<Self> {
        Ok(Self { span: self.span.clone().select(layout)?, ..self.clone() })
    }

    /// Copies the bytes from `offset` on into `values`. Here and in `write`, only a contiguous buffer takes an offset above 0.
    pub fn read<T: Element>(&self, offset: usize, mut values: &mut [T]) -> Result<()> {
        // SAFETY: the span is not kept.
        let target = unsafe { target_of(&mut values) };
        self.part(offset, target.len())?
            .copy_start_into(target.len(), &target)
            .map_err(|cause| Error::device(&cause))
    }

    /// Copies `values` to the bytes from `offset` on, and returns when they are on the device.
    pub fn write<T: Element>(&self, offset: usize, values: &[T]) -> Result<()> {
        // SAFETY: the span is not kept.
        let source = unsafe { source_of(&values) };
        source
            .copy_start_into(source.len(), &self.part(offset, source.len())?)
            .map_err(|cause| Error::device(&cause))
    }

    /// Some bytes, once the earlier work on them has ended.
    pub(super) fn part(&self, offset: usize, len: usize) -> Result<Span> {
        self.check_range(offset, len)?;
        // SAFETY: callers use the span only while they borrow the buffer.
        let span = unsafe { self.span() }?;
        self.record.await_earlier_work().map_err(|cause| Error::device(&cause))?;
        if offset == 0 { Ok(span.prefix(len)) } else { span.select(&Layout::contiguous(offset, len)) }
    }

    /// # Safety
    /// The buffer must outlive the span's use.
    pub(crate) unsafe fn span(&self) -> Result<Span> {
        start(self.device()).map(|_| self.span.clone())
    }
}

impl_debug!(DeviceBuffer, |self| { device: self.device(), len: self.len(), .. });

/// Zeroed host memory that is page-locked. A device fills it at the full speed of its bus, also for a peer on this host.
pub struct PinnedBuffer(Pinned, usize);

impl PinnedBuffer {
    /// A buffer of `len` bytes, aligned for any element. It starts CUDA on that device, and serves all devices.
    pub fn allocate(device: usize, len: usize) -> Result<Self> {
        let pinned = Pinned::new(start(device)?, len)
            .map_err(|cause| Error::system(&format!("pin {len} bytes"), &cause))?;
        // SAFETY: the bytes have just been allocated.
        unsafe { pinned.start().write_bytes(0, len) };
        Ok(Self(pinned, len))
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns the bytes, which were zeroed.
        unsafe { slice::from_raw_parts(self.0.start(), self.1) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.1) }
    }
}

impl AsRef<[u8]> for PinnedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for PinnedBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl_debug!(PinnedBuffer, |self| { len: self.1, .. });

/// A kind of memory that buffers may lie in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemorySupport {
    /// `host` or `cuda`.
    pub kind: &'static str,
    /// The names of its devices, or why this process cannot use it.
    pub devices: std::result::Result<Vec<String>, String>,
}

impl MemorySupport {
    /// Every kind. Asking starts CUDA, which a child that is forked later cannot use.
    pub fn all() -> Vec<Self> {
        let cuda = cuda::device_names().map_err(|cause| cause.to_string());
        let cuda =
            cuda.and_then(
                |names| if names.is_empty() { Err("the driver sees no device".into()) } else { Ok(names) },
            );
        vec![Self { kind: "host", devices: Ok(Vec::new()) }, Self { kind: "cuda", devices: cuda }]
    }
}
