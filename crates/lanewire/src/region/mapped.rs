//! Regions that peers on the same host map. The first page of such a region lists its valid keys, and the
//! [marks](super::marks) of its writers follow.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use foldhash::HashMap;

use super::{
    Key,
    marks::{Mark, Marks, NO_SLOT, Slot, Written},
};
use crate::{
    memory::racy_copy,
    os::{self, barrier, fork::Descriptor, mapping::Mapping},
};

/// The most keys that are mapped for one peer. Its further regions are accessed through frames.
const MAX_MAPPED: usize = 4096;
const KEYS_LEN: usize = 4096;

/// An entry that holds no key.
static UNLISTED: AtomicU64 = AtomicU64::new(0);

/// A mapping of an allocated region: a page of keys, the marks, and then the data.
pub struct Directory(Mapping);

impl Directory {
    pub const LEN: usize = (KEYS_LEN + size_of::<Marks>()).next_multiple_of(4096);

    pub fn new(mapping: Mapping) -> Option<Self> {
        (mapping.len() >= Self::LEN).then_some(Self(mapping))
    }

    /// Makes zeroed memory for `len` bytes of data, and the file through which peers can map it.
    pub fn create(len: usize) -> io::Result<(Self, Descriptor)> {
        let (mapping, file) =
            Mapping::create_with_fallback(len.checked_add(Self::LEN).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let directory = Self(mapping);
        directory.marks().initialise();
        Ok((directory, file))
    }

    pub fn mapping(&self) -> &Mapping {
        &self.0
    }

    pub fn data(&self) -> *mut u8 {
        self.0.base().as_ptr().wrapping_add(Self::LEN)
    }

    pub fn data_len(&self) -> usize {
        self.0.len() - Self::LEN
    }

    #[inline(always)]
    fn entries(&self) -> &[AtomicU64] {
        // SAFETY: the page lies in the mapping, and is only ever accessed atomically.
        unsafe { slice::from_raw_parts(self.0.base().as_ptr().cast(), KEYS_LEN / 8) }
    }

    pub fn marks(&self) -> &Marks {
        // SAFETY: they lie in the mapping, are aligned, and consist of atomics.
        unsafe { self.0.base().add(KEYS_LEN).cast().as_ref() }
    }

    /// Adds a key to the page. Returns false if the page is full.
    pub fn list(&self, key: Key) -> bool {
        self.replace(0, key.to_bits())
    }

    pub fn unlist(&self, key: Key) {
        self.replace(key.to_bits(), 0);
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.entries()
            .iter()
            .any(|entry| entry.compare_exchange(old, new, Ordering::SeqCst, Ordering::Relaxed).is_ok())
    }
}

/// A peer's region as it is mapped for one key, with that key's entry in the directory.
struct Mapped {
    data: *mut u8,
    len: usize,
    entry: *const AtomicU64,
    /// The entry that a writer checks after a light barrier. Where that barrier is not enough, it is [`UNLISTED`].
    unfenced_entry: *const AtomicU64,
    slot: *const Slot,
    directory: Arc<Directory>,
}

// SAFETY: the pointers point into a mapping that this value keeps alive.
unsafe impl Send for Mapped {}

impl Mapped {
    #[inline(always)]
    fn is_valid(&self, key: Key) -> bool {
        // SAFETY: the entry lies in the directory.
        unsafe { &*self.entry }.load(Ordering::Relaxed) == key.to_bits()
    }

    #[inline(always)]
    fn locate(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset <= self.len && len <= self.len - offset).then(|| self.data.wrapping_add(offset))
    }

    #[cold]
    fn may_write_after_fence(&self, key: Key) -> bool {
        barrier::full();
        !ptr::eq(self.slot, &NO_SLOT) && self.is_valid(key)
    }
}

/// The regions of one peer that are mapped here. Each of their keys grants every right.
#[derive(Default)]
pub struct Mappings(HashMap<Key, Mapped>);

impl Mappings {
    /// Maps a file that the peer sent, for each key that it lists.
    pub fn add(&mut self, file: OwnedFd) -> io::Result<()> {
        self.forget_revoked();
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        // A slot's lock belongs to an open file description, and the one that was sent is shared with the peer.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let own = match Descriptor::open(|| Ok(File::options().read(true).write(true).open(path)?.into())) {
            Err(cause) if os::is_descriptor_limit(&cause) => return Err(cause),
            own => own.ok(),
        };
        let mapping = Mapping::attach(own.as_ref().map_or(file.as_fd(), AsFd::as_fd), len)?;
        let directory = Arc::new(Directory::new(mapping).ok_or(io::ErrorKind::InvalidData)?);
        let slot = own.and_then(|own| directory.marks().take_slot(own));
        let is_fenced = slot.is_none() || directory.marks().needs_full_barrier();
        let slot = slot.unwrap_or(&NO_SLOT);
        for entry in directory.entries() {
            let key = entry.load(Ordering::Acquire);
            if key != 0 && self.0.len() < MAX_MAPPED {
                let (data, len, directory) = (directory.data(), directory.data_len(), directory.clone());
                let unfenced_entry = if is_fenced { &UNLISTED } else { entry };
                let mapped = Mapped { data, len, entry, unfenced_entry, slot, directory };
                self.0.entry(Key::from_bits(key)).or_insert(mapped);
            }
        }
        Ok(())
    }

    /// Removes a key, and gives its memory.
    pub fn take(&mut self, key: Key) -> Option<Arc<Directory>> {
        self.0.remove(&key).map(|mapped| mapped.directory)
    }

    fn forget_revoked(&mut self) {
        self.0.retain(|&key, mapped| mapped.is_valid(key));
    }

    /// The address of `len` bytes from `offset` on, for reading. It stays valid until the mappings change.
    #[inline(always)]
    pub fn locate(&self, key: Key, offset: usize, len: usize) -> Option<*mut u8> {
        self.0.get(&key).filter(|mapped| mapped.is_valid(key))?.locate(offset, len)
    }

    /// As [`locate`](Self::locate), for writing. A revocation of the key waits until the mark is dropped.
    #[inline(always)]
    pub fn begin_write(
        &self,
        written: Written,
        key: Key,
        offset: usize,
        len: usize,
    ) -> Option<(*mut u8, Mark<'_>)> {
        let mapped = self.0.get(&key)?;
        let at = mapped.locate(offset, len)?;
        // SAFETY: the slot and the entry lie in the directory, or are static.
        let (mark, entry) = unsafe { ((*mapped.slot).mark(written, key), &*mapped.unfenced_entry) };
        (entry.load(Ordering::Relaxed) == key.to_bits() || mapped.may_write_after_fence(key))
            .then_some((at, mark))
    }

    /// As [`locate`](Self::locate), in a message buffer. No buffer has the key 0.
    #[inline]
    pub fn locate_buffer(&self, key: u64, offset: usize, len: usize) -> Option<*mut u8> {
        self.locate((key != 0).then(|| Key::from_bits(key))?, offset, len)
    }

    /// Copies from a mapped region. Returns true only if the key was valid throughout the copy, because the
    /// peer may reuse the memory once it has revoked the key.
    #[inline(always)]
    pub fn read(&self, key: Key, offset: usize, bytes: &mut [u8]) -> bool {
        let Some(mapped) = self.0.get(&key).filter(|mapped| mapped.is_valid(key)) else { return false };
        let Some(from) = mapped.locate(offset, bytes.len()) else { return false };
        // SAFETY: the bytes lie in the mapping.
        unsafe { racy_copy(from, bytes.as_mut_ptr(), bytes.len()) };
        fence(Ordering::Acquire);
        mapped.is_valid(key)
    }
}
