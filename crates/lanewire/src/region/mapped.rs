//! Regions that peers on the same host map. The first page of such a region lists its valid keys.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::OwnedFd,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use foldhash::HashMap;

use super::Key;
use crate::{memory::racy_copy, os::mapping::Mapping};

/// The most keys that are mapped for one peer. Its further regions are accessed through frames.
const MAX_MAPPED: usize = 4096;

/// A mapping of an allocated region: a page of keys, and then the data.
pub struct Directory(Mapping);

impl Directory {
    pub const LEN: usize = 4096;

    pub fn new(mapping: Mapping) -> Option<Self> {
        (mapping.len() >= Self::LEN).then_some(Self(mapping))
    }

    pub fn mapping(&self) -> &Mapping {
        &self.0
    }

    pub fn data(&self) -> *mut u8 {
        self.0.base().as_ptr().wrapping_add(Self::LEN)
    }

    #[inline(always)]
    fn entries(&self) -> &[AtomicU64] {
        // SAFETY: the page lies in the mapping, and is only ever accessed atomically.
        unsafe { slice::from_raw_parts(self.0.base().as_ptr().cast(), Self::LEN / 8) }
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
    _directory: Arc<Directory>,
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
    fn locate(&self, key: Key, offset: usize, len: usize) -> Option<*mut u8> {
        let is_within = offset <= self.len && len <= self.len - offset;
        (is_within && self.is_valid(key)).then(|| self.data.wrapping_add(offset))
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
        let directory =
            Arc::new(Directory::new(Mapping::attach(file, len)?).ok_or(io::ErrorKind::InvalidData)?);
        for entry in directory.entries() {
            let key = entry.load(Ordering::Acquire);
            if key != 0 && self.0.len() < MAX_MAPPED {
                let (data, len, _directory) = (directory.data(), len - Directory::LEN, directory.clone());
                self.0.entry(Key::from_bits(key)).or_insert(Mapped { data, len, entry, _directory });
            }
        }
        Ok(())
    }

    fn forget_revoked(&mut self) {
        self.0.retain(|&key, mapped| mapped.is_valid(key));
    }

    /// The address of `len` bytes from `offset` on, which stays valid until the mappings change.
    #[inline(always)]
    pub fn locate(&self, key: Key, offset: usize, len: usize) -> Option<*mut u8> {
        self.0.get(&key)?.locate(key, offset, len)
    }

    /// As [`locate`](Self::locate), in a message buffer. No buffer has the key 0.
    #[inline]
    pub fn locate_buffer(&self, key: u64, offset: usize, len: usize) -> Option<*mut u8> {
        let key = (key != 0).then(|| Key::from_bits(key))?;
        self.0.get(&key)?.locate(key, offset, len)
    }

    /// Copies from a mapped region. Returns true only if the key was valid throughout the copy, because the
    /// peer may reuse the memory once it has revoked the key.
    #[inline(always)]
    pub fn read(&self, key: Key, offset: usize, bytes: &mut [u8]) -> bool {
        let Some(mapped) = self.0.get(&key) else { return false };
        let Some(from) = mapped.locate(key, offset, bytes.len()) else { return false };
        // SAFETY: the bytes lie in the mapping.
        unsafe { racy_copy(from, bytes.as_mut_ptr(), bytes.len()) };
        fence(Ordering::Acquire);
        mapped.is_valid(key)
    }
}
