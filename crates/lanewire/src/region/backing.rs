//! The memory behind a region.
#![allow(unsafe_code)]

use std::{
    any::Any,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rustix::fs::{FallocateFlags, fallocate};

use super::{Key, Registry, mapped::Directory};
use crate::{
    error::{Error, Result},
    memory::{DeviceRecord, MemoryKind, Span},
    os::{
        cuda::Device,
        fork::{self, Descriptor},
    },
    transport::verbs::LONG_RUN,
};

/// A region's memory. It stays in place for as long as this lives, and is accessed only by atomics and racy
/// copies.
pub struct Backing {
    pub registry: Arc<Registry>,
    base: *mut u8,
    len: usize,
    origin: Origin,
    device: Option<Arc<DeviceRecord>>,
    is_pinned: bool,
    /// That of its pin, if the pin is found by number and not by address.
    pub number: u32,
    /// The number of forks at the time when the user first got a pointer or reference to the bytes, or
    /// `NEVER`.
    viewed_at: AtomicU64,
}

const NEVER: u64 = u64::MAX;

enum Origin {
    Allocated(Directory, Descriptor),
    /// The user's buffer, which keeps the bytes alive. `None` for a raw region, whose user keeps them alive.
    Registered(Option<Box<dyn Any + Send>>),
}

// SAFETY: the bytes may be reached from any thread, and the user's owner only through `&mut self`.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

impl Backing {
    pub fn allocate(registry: Arc<Registry>, len: usize) -> io::Result<Self> {
        let (directory, file) = Directory::create(len)?;
        Ok(Self::new(registry, directory.data(), len, Origin::Allocated(directory, file), None, false))
    }

    /// # Safety
    /// The bytes must be initialised, and stay so, in place and unborrowed, while the backing lives.
    pub unsafe fn register(
        registry: Arc<Registry>,
        base: *mut u8,
        len: usize,
        owner: Option<Box<dyn Any + Send>>,
        device: Option<Arc<DeviceRecord>>,
    ) -> Self {
        if owner.is_none() {
            registry.note_raw_region();
        }
        Self::new(registry, base, len, Origin::Registered(owner), device, false)
    }

    /// A raw region whose memory may be freed while no transfer names it.
    ///
    /// # Safety
    /// As for [`register`](Self::register), during those transfers.
    pub unsafe fn register_numbered(registry: Arc<Registry>, base: *mut u8, len: usize) -> Self {
        registry.note_raw_region();
        Self::new(registry, base, len, Origin::Registered(None), None, true)
    }

    fn new(
        registry: Arc<Registry>,
        base: *mut u8,
        len: usize,
        origin: Origin,
        device: Option<Arc<DeviceRecord>>,
        is_numbered: bool,
    ) -> Self {
        let is_pinned = len >= LONG_RUN && device.is_none() && !registry.is_inherited();
        // SAFETY: the origin, or the user of a raw region, keeps the bytes alive until after `unpin`.
        let number = if is_pinned { unsafe { registry.pin(base, len, is_numbered) } } else { 0 };
        Self { registry, base, len, origin, device, is_pinned, number, viewed_at: AtomicU64::new(NEVER) }
    }

    fn unpin(&mut self) {
        if std::mem::take(&mut self.is_pinned) && !self.registry.is_inherited() {
            self.registry.unpin(self.base, self.number);
        }
    }

    /// Whether this is a raw region, whose bytes the user keeps alive.
    pub fn is_raw(&self) -> bool {
        matches!(self.origin, Origin::Registered(None))
    }

    /// Fails in a forked child, which has neither the mappings nor the threads that may hold the locks.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.registry.is_inherited() { Err(Error::forked()) } else { Ok(()) }
    }

    /// Makes forked children inherit the memory. Call it before the user gets a pointer or a reference: those
    /// survive a fork, and unlike a call they cannot fail in the child.
    #[inline]
    pub fn expose(&self) -> Result<()> {
        if self.viewed_at.load(Ordering::Acquire) == NEVER { self.expose_first() } else { Ok(()) }
    }

    #[cold]
    fn expose_first(&self) -> Result<()> {
        self.check_process()?;
        let children = fork::children();
        if let Some((directory, _)) = self.shareable() {
            let kept = directory.mapping().keep_in_children();
            kept.map_err(|cause| Error::system("keep a region's memory for forked children", &cause))?;
        }
        self.viewed_at.fetch_min(children, Ordering::Release);
        Ok(())
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes from `offset` on.
    #[inline]
    pub fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.check_process()?;
        if offset > self.len || len > self.len - offset {
            return Err(self.overrun(offset, len));
        }
        Ok(self.base.wrapping_add(offset))
    }

    #[cold]
    fn overrun(&self, offset: usize, len: usize) -> Error {
        Error::invalid(format!("{len} bytes at offset {offset} do not lie in a region of {} bytes", self.len))
    }

    /// # Safety
    /// The backing must outlive the span's use.
    pub unsafe fn span(&self) -> Result<Span> {
        // SAFETY: the caller keeps the bytes alive.
        self.check_process().map(|()| unsafe { Span::new(self.base, self.len).of_kind(self.kind()) })
    }

    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.device.is_some()
    }

    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.device.as_ref().map_or(MemoryKind::Region(self.number), |record| record.kind())
    }

    /// After a revocation: makes peers' copies from the memory fail, and waits for those that were queued here.
    pub fn stop_device_copies(&self) {
        if let Some(record) = self.device.as_ref().filter(|record| !record.device.is_inherited()) {
            record.exports.end_all();
            Device::await_copies();
        }
    }

    /// The key directory and the file through which a peer can map the bytes, if the library allocated them.
    pub fn shareable(&self) -> Option<(&Directory, &Descriptor)> {
        match &self.origin {
            Origin::Allocated(directory, file) => Some((directory, file)),
            Origin::Registered(_) => None,
        }
    }

    /// Waits for the writes that peers have begun in their mappings, through the revoked keys for which `is_awaited`
    /// holds. Returns false if one is still unfinished after a second.
    pub fn await_writers(&self, is_awaited: impl Fn(Key) -> bool) -> bool {
        self.shareable().is_none_or(|(directory, file)| directory.marks().await_writers(file, is_awaited))
    }

    pub fn owner(&mut self) -> Option<&mut Option<Box<dyn Any + Send>>> {
        self.unpin();
        match &mut self.origin {
            Origin::Registered(owner) => Some(owner),
            Origin::Allocated(..) => None,
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.unpin();
        // Do not free the pages if a child may have a pointer to them, as it would see them turn to zeros.
        let is_viewed_by_child = fork::children() > *self.viewed_at.get_mut();
        if let Some((_, file)) =
            self.shareable().filter(|_| !self.registry.is_inherited() && !is_viewed_by_child)
        {
            // Free the pages now. Peers drop their mappings lazily, and would keep the pages allocated until
            // then.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, flags, 0, (Directory::LEN + self.len) as u64);
        }
    }
}
