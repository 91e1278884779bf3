//! A context's table of keys. Code that accesses memory for a peer holds the table's read lock meanwhile, so
//! no such access continues after a key has been revoked. For RDMA, revoking a key deregisters its memory. A peer
//! that writes through a mapping sets a [mark](super::marks) instead.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering, fence},
    },
};

use foldhash::HashMap;

use super::{Backing, BufferMemory, Key, Rights};
use crate::{
    error::{Error, Result, ensure},
    memory::MemoryKind,
    os::{
        fork::{Descriptor, Generation},
        poller::EventFd,
        sync::{Mutex, lock},
        verbs::Access,
    },
    transport::verbs::Pin,
    wire::frame::Reason,
};

pub struct Registry {
    table: RwLock<KeyTable>,
    /// The eventfds of the workers that sleep until a counter changes.
    sleepers: Mutex<Vec<Arc<EventFd>>>,
    /// The regions whose memory stays while they live, by address, for their use as the local side of a transfer.
    pins: Mutex<BTreeMap<usize, Arc<Pin>>>,
    /// The others, by number. MPI keeps regions whose memory has been freed, so a lookup by address would take
    /// the old pages for a new allocation.
    numbered_pins: Mutex<HashMap<u32, Arc<Pin>>>,
    /// The message buffers, by address, and whether there has ever been one.
    buffers: Mutex<BTreeMap<usize, Weak<BufferMemory>>>,
    has_buffers: AtomicBool,
    has_raw: AtomicBool,
    generation: Generation,
}

#[derive(Default)]
pub struct KeyTable {
    windows: HashMap<Key, Window>,
    /// Counts revocations, so that a long transfer need not check each of its keys again for every chunk.
    pub epoch: u64,
    /// Whether any key has ever led to a device.
    has_device: bool,
}

/// The range and the rights that one key grants.
struct Window {
    pin: Pin,
    backing: Arc<Backing>,
    range: Range<usize>,
    rights: Rights,
    is_mappable: bool,
}

impl Registry {
    pub fn new() -> Self {
        Self {
            table: RwLock::default(),
            sleepers: Mutex::default(),
            pins: Mutex::default(),
            numbered_pins: Mutex::default(),
            buffers: Mutex::default(),
            has_buffers: AtomicBool::new(false),
            has_raw: AtomicBool::new(false),
            generation: Generation::current(),
        }
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, KeyTable> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, backing: &Arc<Backing>, range: Range<usize>, rights: Rights) -> Result<Key> {
        let start = backing.locate(range.start, range.len())?;
        let is_for_adapter = rights.contains(Rights::ADAPTER_ATOMIC);
        ensure!(
            !(is_for_adapter && rights.contains(Rights::ATOMIC)),
            "a key cannot have both ATOMIC and ADAPTER_ATOMIC, as the two kinds are not atomic with each other"
        );
        let access = Access::SOURCE
            .updated_by_peers(is_for_adapter)
            .read_by_peers(rights.contains(Rights::READ))
            .written_by_peers(rights.contains(Rights::WRITE));
        // SAFETY: the window drops its pin before its backing, whose bytes peers may use at any time.
        let pin = unsafe { Pin::new(start, range.len(), access) };
        let key =
            Key::fresh().map_err(|cause| Error::system("make a key", &cause))?.for_adapter_if(is_for_adapter);
        // Accesses through a mapping cannot be checked, so only a key for the whole region with all rights is
        // mappable.
        let withholds_nothing = rights == Rights::ALL && range == (0..backing.len());
        let is_mappable =
            withholds_nothing && backing.shareable().is_some_and(|(directory, _)| directory.list(key));
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        table.has_device |= backing.is_on_device();
        table.windows.insert(key, Window { pin, backing: backing.clone(), range, rights, is_mappable });
        Ok(key)
    }

    /// The caller keeps the backing alive, so that no user's buffer is dropped under the lock.
    pub fn revoke(&self, keys: impl IntoIterator<Item = Key>) {
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        for key in keys {
            table.epoch += 1;
            if let Some(window) = table.windows.remove(&key).filter(|window| window.is_mappable) {
                window.backing.shareable().inspect(|(directory, _)| directory.unlist(key));
            }
        }
        // A peer that reads anything that this process writes next must also see that its key is revoked.
        fence(Ordering::Release);
    }

    pub(super) fn note_raw_region(&self) {
        self.has_raw.store(true, Ordering::Relaxed);
    }

    /// Revokes the keys of raw regions at exit, when their memory may already be freed. Returns false if
    /// there has never been a raw region.
    pub fn revoke_raw(&self) -> bool {
        let has_raw = self.has_raw.load(Ordering::Relaxed);
        if has_raw {
            let is_raw = |(&key, window): (&Key, &Window)| window.backing.is_raw().then_some(key);
            let raw: Vec<_> = self.read().windows.iter().filter_map(is_raw).collect();
            self.revoke(raw);
        }
        has_raw
    }

    /// Returns the pin's number, or 0 if it is found by its address.
    ///
    /// # Safety
    /// The bytes must stay allocated until [`unpin`](Self::unpin), and be writable if they are received into.
    pub(super) unsafe fn pin(&self, start: *mut u8, len: usize, is_numbered: bool) -> u32 {
        // All contexts share the numbers, as a region's part may be used by another context's worker.
        static NUMBERS: AtomicU32 = AtomicU32::new(1);
        // SAFETY: the caller vouches for the bytes.
        let pin = Arc::new(unsafe { Pin::new(start, len, Access::REGION) });
        if !is_numbered {
            lock(&self.pins).insert(start.addr(), pin);
            return 0;
        }
        let (mut pins, mut number) = (lock(&self.numbered_pins), 0);
        while number == 0 || pins.contains_key(&number) {
            number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        }
        pins.insert(number, pin);
        number
    }

    pub(super) fn unpin(&self, start: *mut u8, number: u32) {
        // Of two raw regions with one start, either may remove the other's pin. Its transfers then only copy more.
        let pin = if number == 0 {
            lock(&self.pins).remove(&start.addr())
        } else {
            lock(&self.numbered_pins).remove(&number)
        };
        pin.inspect(|pin| pin.release());
    }

    /// The only pin that can contain an address: that which its kind names, or the one that starts nearest below or at it.
    pub fn pin_at(&self, kind: MemoryKind, address: usize) -> Option<Arc<Pin>> {
        match kind {
            MemoryKind::Region(number @ 1..) => lock(&self.numbered_pins).get(&number).cloned(),
            _ => lock(&self.pins).range(..=address).next_back().map(|(_, pin)| pin.clone()),
        }
    }

    pub(super) fn add_buffer(&self, buffer: &Arc<BufferMemory>) {
        self.has_buffers.store(true, Ordering::Relaxed);
        lock(&self.buffers).insert(buffer.backing.base().addr(), Arc::downgrade(buffer));
    }

    pub(super) fn remove_buffer(&self, start: *mut u8) {
        lock(&self.buffers).remove(&start.addr());
    }

    /// The message buffer that some bytes lie in, and their offset there.
    #[inline]
    pub fn buffer_at(&self, start: *mut u8, len: usize) -> Option<(Arc<BufferMemory>, usize)> {
        self.has_buffers.load(Ordering::Relaxed).then_some(())?;
        let buffer = lock(&self.buffers).range(..=start.addr()).next_back()?.1.upgrade()?;
        let offset = start.addr() - buffer.backing.base().addr();
        (offset + len <= buffer.backing.len()).then_some((buffer, offset))
    }

    pub fn add_sleeper(&self, wake_fd: &Arc<EventFd>) {
        let mut sleepers = lock(&self.sleepers);
        // An eventfd that only this list holds belonged to a worker that has closed.
        sleepers.retain(|other| !Arc::ptr_eq(other, wake_fd) && Arc::strong_count(other) > 1);
        sleepers.push(wake_fd.clone());
    }

    #[cold]
    pub fn wake_sleepers(&self) {
        lock(&self.sleepers).drain(..).for_each(|wake_fd| wake_fd.notify());
    }
}

impl KeyTable {
    /// The address of `len` bytes from `offset` on, which stays valid until the key is revoked.
    #[inline]
    pub fn locate(&self, key: Key, offset: usize, len: usize, right: Rights) -> Result<*mut u8, Reason> {
        let window = self.windows.get(&key).ok_or(Reason::StaleKey)?;
        if !window.rights.contains(right) {
            return Err(Reason::NoRight);
        } else if right == Rights::ATOMIC && window.backing.is_on_device() {
            return Err(Reason::AtomicOnDevice);
        }
        if offset > window.range.len() || len > window.range.len() - offset {
            return Err(Reason::OutOfRange);
        }
        Ok(window.backing.base().wrapping_add(window.range.start + offset))
    }

    #[inline]
    pub fn kind(&self, key: Key) -> MemoryKind {
        let window = self.has_device.then(|| self.windows.get(&key)).flatten();
        window.map_or(MemoryKind::Region(0), |window| window.backing.kind())
    }

    /// `None` also for device memory, which adapters do not reach.
    pub fn pin(&self, key: Key) -> Option<(&Pin, Rights)> {
        self.windows
            .get(&key)
            .filter(|window| !window.backing.is_on_device())
            .map(|window| (&window.pin, window.rights))
    }

    pub fn is_valid(&self, key: Key) -> bool {
        self.windows.contains_key(&key)
    }

    /// The file that a peer on this host may map for this key.
    #[inline]
    pub fn file(&self, key: Key) -> Option<&Descriptor> {
        Some(self.windows.get(&key).filter(|window| window.is_mappable)?.backing.shareable()?.1)
    }
}
