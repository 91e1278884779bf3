//! Regions: memory that peers can access, and the local access to it.
#![allow(unsafe_code)]

use std::{
    io,
    ops::{Bound, RangeBounds},
    ptr, slice,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use foldhash::HashSet;

use super::{
    Context, DeviceBuffer, Failed,
    nonblocking::{source_of, target_of},
    stable_box::StableBox,
};
use crate::{
    error::{Error, ErrorKind, Result, ensure},
    memory::{
        Element, Layout, MemoryKind, Span, bytes_of, bytes_of_mut, longest_worth_taking, racy_copy,
        take_lines,
    },
    os,
    redaction::impl_debug,
    region::{Backing, Key, Rights},
};

/// Memory that peers can access through [`Key`]s. Any worker of its context serves their accesses.
///
/// Peers may write it at any time, so it cannot be borrowed as a plain slice: copy with [`read`](Self::read)
/// and [`write`](Self::write), or use its atomic [`words`](Self::words). Dropping it revokes its keys.
///
/// ```
/// # use lanewire::{Remote, Rights};
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// # let (target, mut initiator) = (context.worker()?, context.worker()?);
/// # let peer = initiator.connect(&target.address())?;
/// let region = context.register(vec![0.0f64; 4])?;
/// let key = region.key(.., Rights::WRITE)?;
///
/// initiator.put(&Remote::at(peer, key, 8), &[1.5f64, 2.5])?;
///
/// assert_eq!(region.into_buffer::<Vec<f64>>()?, [0.0, 1.5, 2.5, 0.0]);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[must_use = "dropping the region revokes its keys"]
pub struct Region {
    pub(crate) backing: Arc<Backing>,
    /// The keys whose revocation has not completed.
    keys: Mutex<HashSet<Key>>,
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Ok(keys) = self.lock_keys() {
            self.backing.registry.revoke(keys.iter().copied());
            self.backing.stop_device_copies();
            // A part keeps the memory in use after the region has gone.
            if Arc::strong_count(&self.backing) > 1 && !self.backing.await_writers(|key| keys.contains(&key))
            {
                os::log!(warn, "a region was dropped while a stopped peer was writing to it");
            }
        }
    }
}

impl Context {
    /// A zeroed region of `len` bytes, aligned to 4096 bytes. It uses one file descriptor.
    ///
    /// A peer on this host maps the region and accesses it at memory speed, if its key covers the whole
    /// region with [`Rights::ALL`].
    pub fn allocate(&self, len: usize) -> Result<Region> {
        Region::new(self.allocate_shared("a region", len, || Backing::allocate(self.regions.clone(), len))?)
    }

    /// Allocates memory that peers can map, within the limit.
    pub(super) fn allocate_shared<T>(
        &self,
        what: &str,
        len: usize,
        allocate: impl FnOnce() -> io::Result<T>,
    ) -> Result<T> {
        let limit = self.local.config.max_allocation.0;
        if self.regions.is_inherited() {
            return Err(Error::forked());
        } else if len > limit {
            let text = format!("cannot allocate {what} of {len} bytes (LANEWIRE_MAX_ALLOCATION is {limit})");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        allocate().map_err(|cause| Error::system(&format!("allocate {what} of {len} bytes"), &cause))
    }

    /// Makes a region of any owner of a mutable slice. [`Region::into_buffer`] gives it back.
    pub fn register<T: Element, B: AsMut<[T]> + Send + 'static>(&self, buffer: B) -> Result<Region> {
        let mut stable_box = StableBox::new(buffer);
        let bytes = bytes_of_mut(stable_box.get().as_mut());
        let (base, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the box keeps the buffer in place, and is not accessed until the backing is released.
        Region::new(unsafe {
            Backing::register(self.regions.clone(), base, len, Some(Box::new(stable_box)), None)
        })
    }

    /// Makes a region of memory that the caller keeps alive.
    ///
    /// # Safety
    /// The bytes must lie in host memory; a GPU's go to [`register_device`](Self::register_device). They must stay allocated
    /// until the region and its parts have been dropped, and writable if a key lets peers write. While a peer may reach them,
    /// they must not be used through references.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize) -> Result<Region> {
        // SAFETY: the caller vouches for the bytes.
        Region::new(unsafe { Backing::register(self.regions.clone(), start, len, None, None) })
    }

    /// As [`register_raw`](Self::register_raw), for a caller that may free the memory before it drops the region, as MPI
    /// libraries do. Only a transfer that [names the region](crate::raw::Raw::within) uses its RDMA registration.
    ///
    /// # Safety
    /// As for `register_raw`, but the bytes may be freed once no transfer, part or key of the region will be used again.
    pub unsafe fn register_by_id(&self, start: *mut u8, len: usize) -> Result<Region> {
        // SAFETY: the caller vouches for the bytes.
        Region::new(unsafe { Backing::register_numbered(self.regions.clone(), start, len) })
    }

    /// Makes a region of a contiguous device buffer, once the work that it [waits for](DeviceBuffer::after) has ended.
    ///
    /// Peers can put and get, but not use atomics or counters there. The program itself must order its kernels with their
    /// accesses. [`Region::into_buffer`] gives the buffer back.
    pub fn register_device(&self, buffer: DeviceBuffer) -> Result<Region> {
        let (span, record) = (buffer.part(0, buffer.len())?, buffer.record.clone());
        ensure!(span.is_contiguous(), "a region needs a contiguous device buffer");
        let (start, owner) =
            (ptr::with_exposed_provenance_mut(buffer.address().unwrap_or(1)), StableBox::new(buffer));
        // SAFETY: the buffer keeps its memory.
        Region::new(unsafe {
            Backing::register(self.regions.clone(), start, span.len(), Some(Box::new(owner)), Some(record))
        })
    }
}

impl Region {
    fn new(backing: Backing) -> Result<Self> {
        backing.check_process().map(|()| Self::around(Arc::new(backing)))
    }

    fn around(backing: Arc<Backing>) -> Self {
        Self { backing, keys: Mutex::default() }
    }

    fn lock_keys(&self) -> Result<MutexGuard<'_, HashSet<Key>>> {
        self.backing.check_process().map(|()| self.keys.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.backing.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What names it in [`Raw::within`](crate::raw::Raw::within). It is 0 if its transfers need not name it.
    pub fn id(&self) -> u32 {
        self.backing.number
    }

    /// A new key for a range of bytes. Its holders count offsets from the start of that range.
    pub fn key(&self, range: impl RangeBounds<usize>, rights: Rights) -> Result<Key> {
        let (offset, len) = self.bounds(range)?;
        let mut keys = self.lock_keys()?;
        self.backing.registry.open(&self.backing, offset..offset + len, rights).inspect(|&key| {
            keys.insert(key);
        })
    }

    /// Revokes a key. Once this has returned `Ok`, no access through the key changes the region, and none that succeeds
    /// reads it. It waits for the puts and atomics that peers have begun through their mappings.
    ///
    /// # Errors
    /// It fails with `TimedOut` if such a write is still unfinished after a second, as when its peer is stopped. The
    /// key is revoked all the same, but that write may yet land. Call this again to wait for it again.
    pub fn revoke(&self, key: Key) -> Result<()> {
        let is_own = self.lock_keys()?.contains(&key);
        ensure!(is_own, "this key is not one of the region's, or has been revoked already");
        self.backing.registry.revoke([key]);
        self.backing.stop_device_copies();
        if !self.backing.await_writers(|other| other == key) {
            let text = "the key is revoked, but a peer on this host that may be stopped is still in the middle of a \
                        write through it; call `revoke` again before you reuse the memory";
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        self.lock_keys()?.remove(&key);
        Ok(())
    }

    fn bounds(&self, range: impl RangeBounds<usize>) -> Result<(usize, usize)> {
        let (offset, len) = bounds_within(range, self.len())?;
        self.backing.locate(offset, len).map(|_| (offset, len))
    }

    /// Copies the bytes from `offset` on into `values`.
    #[inline]
    pub fn read<T: Element>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let bytes = bytes_of_mut(values);
        let from = self.backing.locate(offset, bytes.len())?;
        if self.backing.is_on_device() {
            return self.read_device(offset, bytes);
        }
        // SAFETY: the bytes were located in the region.
        unsafe { racy_copy(from, bytes.as_mut_ptr(), bytes.len()) };
        // These bytes may be a flag for those that are read next.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies the bytes from `offset` on into those of `values` that a layout picks.
    pub(crate) fn read_laid_out<T: Element>(
        &self,
        offset: usize,
        mut values: &mut [T],
        layout: &Layout,
    ) -> Result<()> {
        let from = self.backing.locate(offset, layout.len())?;
        // SAFETY: the bytes were located in the region, and neither span is kept.
        let (source, target) = unsafe { (Span::new(from, layout.len()).in_region(), target_of(&mut values)) };
        source.copy_into(0, layout.len(), &target.select(layout)?, 0);
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Takes the cache lines of bytes that are no longer needed away from other cores, to speed up the next
    /// write to them. The bytes lose their values.
    pub(crate) fn recycle(&self, offset: usize, len: usize) {
        if let Some(start) = self.backing.locate(offset, len).ok().filter(|_| longest_worth_taking() != 0) {
            // SAFETY: the bytes were located in the region.
            unsafe { take_lines(start, len) };
        }
    }

    /// Copies `values` to the bytes from `offset` on.
    #[inline]
    pub fn write<T: Element>(&self, offset: usize, values: &[T]) -> Result<()> {
        let bytes = bytes_of(values);
        let to = self.backing.locate(offset, bytes.len())?;
        if self.backing.is_on_device() {
            return self.write_device(offset, bytes);
        }
        // SAFETY: the bytes were located in the region.
        unsafe { racy_copy(bytes.as_ptr(), to, bytes.len()) };
        // The next write or put may be a flag for these bytes.
        fence(Ordering::Release);
        Ok(())
    }

    #[cold]
    fn read_device(&self, offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the span is not kept.
        let (part, target) = (self.part(offset..)?, unsafe { target_of(&mut bytes) });
        part.span.copy_start_into(target.len(), &target).map_err(|cause| Error::device(&cause))
    }

    #[cold]
    fn write_device(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the span is not kept.
        let (part, source) = (self.part(offset..)?, unsafe { source_of(&bytes) });
        source.copy_start_into(source.len(), &part.span).map_err(|cause| Error::device(&cause))
    }

    /// The region's whole 64-bit words, as atomics. They are atomic with respect to peers' atomics of any
    /// width. A registered buffer must be aligned to 8 bytes for this.
    ///
    /// The slice stays valid in a forked child. There it shows the parent's memory if the region was
    /// allocated, and the child's own copy if it was registered.
    #[inline]
    pub fn words(&self) -> Result<&[AtomicU64]> {
        let base = self.backing.locate(0, 0)?.cast::<AtomicU64>();
        ensure!(
            !self.backing.is_on_device(),
            "this region lies on a device, where the processor cannot reach its words"
        );
        if !base.is_aligned() {
            return Err(Error::invalid("this region's buffer is not aligned to 8 bytes"));
        }
        self.backing.expose()?;
        // SAFETY: the words lie in the region, also in a forked child. The library reaches them only by
        // 64-bit atomics, and by narrower atomics and copies that are written in assembly.
        Ok(unsafe { slice::from_raw_parts(base, self.len() / 8) })
    }

    /// The address of the first byte, for code that synchronises with peers by its own means. A pointer that
    /// was taken before a fork stays valid in the child, as [`words`](Self::words) does. For a region on a device it
    /// is a device address.
    pub fn as_ptr(&self) -> *mut u8 {
        // This fails only in a forked child, where a pointer taken after the fork is not promised to be
        // valid.
        let _ = self.backing.expose();
        self.backing.base()
    }

    /// A range of its bytes, as the local side of a transfer.
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<Part> {
        self.bounds(range).and_then(|(offset, len)| self.part_laid_out(&Layout::contiguous(offset, len)))
    }

    /// The bytes of a layout, as the local side of a transfer.
    pub fn part_laid_out(&self, layout: &Layout) -> Result<Part> {
        // SAFETY: the part holds the backing.
        let span = unsafe { self.backing.span() }?.select(layout)?;
        Ok(Part { span, backings: [self.backing.clone()].into() })
    }

    /// Revokes every key, and gives back the buffer that was registered.
    ///
    /// It fails if the buffer's type is not `B`, or if a [`Part`] of the region is still alive. The keys are
    /// revoked even then.
    pub fn into_buffer<B: Send + 'static>(self) -> Result<B, Failed<Self>> {
        let mut backing = self.backing.clone();
        drop(self);
        let error = match backing.check_process().map(|()| Arc::get_mut(&mut backing).map(Backing::owner)) {
            Ok(Some(Some(owner))) => match owner
                .take_if(|owner| owner.is::<StableBox<B>>())
                .map(|owner| owner.downcast::<StableBox<B>>())
            {
                Some(Ok(stable_box)) => return Ok(stable_box.into_inner()),
                _ => Error::invalid(format!("this region's buffer is no {}", std::any::type_name::<B>())),
            },
            Ok(Some(None)) => Error::invalid(
                "this region was allocated, so it has no buffer to give back; `read` copies from it",
            ),
            Ok(None) => Error::invalid("a part, a plan or a request still uses this region"),
            Err(error) => error,
        };
        Err(Failed { error, buffer: Self::around(backing) })
    }
}

/// The offset and the length of a range, which ends at `len` if it has no end of its own.
pub(super) fn bounds_within(range: impl RangeBounds<usize>, len: usize) -> Result<(usize, usize)> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len.max(start),
    };
    ensure!(start <= end, "the range {start}..{end} ends before it starts");
    Ok((start, end - start))
}

impl_debug!(Region, |self| { len: self.len(), .. });

/// Bytes of this process's regions, as the local side of a transfer. It keeps their memory alive. Cloning is
/// cheap.
#[derive(Clone)]
pub struct Part {
    span: Span,
    backings: Arc<[Arc<Backing>]>,
}

// SAFETY: its span is shared memory, which any thread may copy from and to.
unsafe impl Sync for Part {}

impl Part {
    /// A part made of `(region, offset, length)` pages, in the order given.
    pub fn pages<'a>(pages: impl IntoIterator<Item = (&'a Region, usize, usize)>) -> Result<Self> {
        let (mut seen, mut backings, mut pieces) =
            (HashSet::default(), Vec::<Arc<Backing>>::new(), Vec::new());
        for page in Layout::within_limit(pages)? {
            let (region, offset, len) = page?;
            pieces.push((region.backing.locate(offset, len)?.cast_const(), len));
            if seen.insert(Arc::as_ptr(&region.backing)) {
                backings.push(region.backing.clone());
            }
        }
        let kind = MemoryKind::of_all(backings.iter().map(|backing| backing.kind()), MemoryKind::Region(0))?;
        // SAFETY: the pieces were located in backings that the part holds.
        let span = unsafe { Span::of_pieces(pieces.into_iter())?.of_kind(kind) };
        Ok(Self { span, backings: backings.into() })
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.backings.iter().try_for_each(|backing| backing.check_process())
    }

    /// # Safety
    /// The part must outlive the span's use.
    pub(super) unsafe fn span(&self) -> Result<Span> {
        self.check_process().map(|()| self.span.clone())
    }
}

impl_debug!(Part, |self| { len: self.len(), .. });
