//! Sealed anonymous files, and shared mappings of them. They have no name, so nothing outlives a crash.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::AsFd,
    ptr::{self, NonNull},
};

pub use rustix::param::page_size;
use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create},
    io::Errno,
    mm::{Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous, mremap_fixed, munmap},
    process::{Resource, getrlimit},
};

use super::fork::{Descriptor, Generation};

/// Zeroed memory that other processes may map too. Its pages cost nothing until they are touched.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes the memory, and the file through which a peer can map it.
    pub fn create(len: usize) -> io::Result<(Self, Descriptor)> {
        // `ftruncate` would raise `SIGXFSZ`, which kills the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
            return Err(Errno::FBIG.into());
        }
        let file = Descriptor::open(|| {
            Ok(memfd_create("lanewire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?)
        })?;
        ftruncate(&file, len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::attach(&file, len)?, file))
    }

    /// Like [`create`](Self::create), for memory that is of use even if no peer maps it. Where a limit on file size or a
    /// sandbox forbids the file, the descriptor is a stand-in that [`attach`](Self::attach) refuses.
    pub fn create_with_fallback(len: usize) -> io::Result<(Self, Descriptor)> {
        let is_forbidden = |cause: &io::Error| {
            matches!(
                Errno::from_io_error(cause),
                Some(Errno::FBIG | Errno::PERM | Errno::ACCESS | Errno::NOSYS)
            )
        };
        match Self::create(len) {
            Err(cause) if is_forbidden(&cause) => {}
            outcome => return outcome,
        }
        let stand_in = Descriptor::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC)?))?;
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the kernel picks a free address, so no existing memory changes and nothing else owns the new.
        let mapping =
            unsafe { Self::adopt(mmap_anonymous(ptr::null_mut(), len, access, flags)?.cast(), len)? };
        Ok((mapping, stand_in))
    }

    /// Maps a peer's file. One that could shrink is refused, as touching its lost pages would raise `SIGBUS`.
    pub fn attach(file: impl AsFd, len: usize) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) || fstat(&file)?.st_size as u64 != len as u64
        {
            return Err(io::Error::other("the shared memory is not sealed at the agreed size"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, so no existing memory changes and nothing else owns the new.
        unsafe { Self::adopt(mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)?.cast(), len) }
    }

    /// # Safety
    /// The range must be one that `mmap` has returned and that nothing else owns, as it is unmapped on drop.
    unsafe fn adopt(base: *mut u8, len: usize) -> io::Result<Self> {
        let base = NonNull::new(base).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self { base, len, generation: Generation::current() };
        // Where this is refused, a forked child only keeps the memory alive.
        // SAFETY: the advice concerns this mapping alone, and only what a forked child sees.
        let _ = unsafe { madvise(base.as_ptr().cast(), len, Advice::LinuxDontFork) };
        Ok(mapping)
    }

    /// Lets children that are forked from now on share the memory. They keep it until they end.
    pub fn keep_in_children(&self) -> io::Result<()> {
        // SAFETY: the advice concerns this mapping alone, and only what a forked child sees.
        Ok(unsafe { madvise(self.base.as_ptr().cast(), self.len, Advice::LinuxDoFork) }?)
    }

    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// Frees the memory of the whole pages among these bytes, in every process that maps them. They then read as
/// zeros. Where the kernel refuses, as it does for locked memory, they stay as they are.
///
/// # Safety
/// The bytes must lie in a [`Mapping`], and nothing may rely on their contents.
pub unsafe fn discard(start: *mut u8, len: usize) {
    // SAFETY: the call has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (first, end) = (start.addr().next_multiple_of(page), (start.addr() + len) / page * page);
    if first < end {
        // SAFETY: the pages lie within the caller's bytes, and stay mapped.
        let _ = unsafe { madvise(start.with_addr(first).cast(), end - first, Advice::LinuxRemove) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: the range is this mapping's own, and pointers into it do not outlive it.
            let _ = unsafe { munmap(self.base.as_ptr().cast(), self.len) };
        }
    }
}

/// Replaces the pages that some bytes lie in by private copies, at the same address. Other processes keep the old pages.
/// What this process writes to them meanwhile may be lost.
///
/// # Safety
/// The bytes must lie in a [`Mapping`]. `copy_bytes` must copy as `memcpy` does, and allow that a peer writes its source.
pub unsafe fn make_private(
    start: *mut u8,
    len: usize,
    copy_bytes: unsafe fn(*const u8, *mut u8, usize),
) -> io::Result<()> {
    let first = start.map_addr(|address| address / page_size() * page_size());
    let len = (start.addr() + len).next_multiple_of(page_size()) - first.addr();
    // SAFETY: the kernel picks a free address for the copy. Moving that over the old pages is one step, so their
    // addresses are valid throughout, and the mapping unmaps them as before.
    unsafe {
        let copy =
            mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)?;
        copy_bytes(first, copy.cast(), len);
        mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, first.cast())
            .inspect_err(|_| _ = munmap(copy, len))?;
    }
    Ok(())
}
