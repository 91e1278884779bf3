//! Memory that is registered with a device, and the memory windows that open part of it to a peer.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use super::{
    Verb,
    abi::*,
    device::{Device, Owned, name_the_limit},
    library::optional_access,
};
use crate::os;

impl Device {
    /// # Safety
    /// The bytes must stay allocated while the registration lives. Whatever `access` allows may happen to them at
    /// any time.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> io::Result<Registration> {
        let mut address = start.expose_provenance() as u64;
        if self.honours_addresses() {
            address = access.address_of(address, os::random_id()?);
        }
        let lacking = if self.has_atomics() { 0 } else { IBV_ACCESS_REMOTE_ATOMIC }
            | if self.has_windows() { 0 } else { IBV_ACCESS_MW_BIND };
        let (domain, flags) = (self.domain.get(), access.0 & !lacking & !IBV_ACCESS_RELAXED_ORDERING);
        // SAFETY: the caller keeps the bytes allocated, and the registration holds the device.
        let register = |is_relaxed: bool| unsafe {
            let region = match optional_access().filter(|_| is_relaxed) {
                Some(it) => {
                    (it.ibv_reg_mr_iova2)(domain, start, len, address, flags | IBV_ACCESS_RELAXED_ORDERING)
                }
                None => (self.library.ibv_reg_mr_iova)(domain, start, len, address, flags as c_int),
            };
            Owned::new(region, self.library.ibv_dereg_mr)
        };
        // Some firmware makes only relaxed keys. A flush still works there, as no read passes an earlier write.
        let is_relaxed = self.is_relaxed && access.0 & IBV_ACCESS_RELAXED_ORDERING != 0;
        let region = register(is_relaxed).or_else(|cause| match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::EPERM | libc::EFAULT) => Err(name_the_limit(cause)),
            _ => register(!is_relaxed).map_err(|_| cause),
        })?;
        // SAFETY: the region has just been made.
        let keys = unsafe { Keys { address, local: (*region.get()).lkey, remote: (*region.get()).rkey } };
        Ok(Registration { keys, bound: Vec::new(), region, _device: self.clone() })
    }
}

/// What an adapter may do to registered memory, beyond reading it for this process.
#[derive(Clone, Copy)]
pub struct Access(u32);

impl Access {
    pub const SOURCE: Self = Self(IBV_ACCESS_RELAXED_ORDERING);
    pub const TARGET: Self = Self(Self::SOURCE.0 | IBV_ACCESS_LOCAL_WRITE);
    /// The local side of any transfer, to which windows can be bound.
    pub const REGION: Self = Self(Self::TARGET.0 | IBV_ACCESS_MW_BIND);
    /// What peers read to flush their writes, in strict order.
    pub const FLUSH: Self = Self(IBV_ACCESS_REMOTE_READ);

    /// The I/O virtual address (IOVA) under which the memory is registered.
    ///
    /// Memory that peers can access gets a random one. Drivers soon reuse keys, so only the address makes an
    /// old key useless and a valid one hard to guess. The low bits are kept, as the adapter maps huge pages
    /// only if they match. Local memory must keep its virtual address, as mlx5's driver copies short receives
    /// to it in software.
    fn address_of(self, start: u64, random: u64) -> u64 {
        const KEPT: u64 = (1 << 30) - 1;
        let is_for_peers =
            self.0 & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if is_for_peers { random >> 2 & !KEPT | start & KEPT } else { start }
    }

    pub fn read_by_peers(self, is_allowed: bool) -> Self {
        Self(self.0 | if is_allowed { IBV_ACCESS_REMOTE_READ } else { 0 })
    }

    pub fn written_by_peers(self, is_allowed: bool) -> Self {
        Self(self.0 | if is_allowed { IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE } else { 0 })
    }

    /// Atomics keep strict ordering.
    pub fn updated_by_peers(self, is_allowed: bool) -> Self {
        let flags = self.0 & !IBV_ACCESS_RELAXED_ORDERING | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE;
        if is_allowed { Self(flags) } else { self }
    }
}

/// A memory region. Once it is dropped, the adapter no longer accesses the memory.
pub struct Registration {
    pub keys: Keys,
    bound: Vec<Weak<BoundWindow>>,
    region: Owned<ibv_mr>,
    _device: Arc<Device>,
}

#[derive(Clone, Copy)]
pub struct Keys {
    /// The I/O virtual address of the first byte.
    pub address: u64,
    pub local: u32,
    pub remote: u32,
}

impl Registration {
    /// The work request that lets the peer read `len` bytes from `offset` on, through the queue pair that it is posted
    /// to. It must be posted before the registration or the binding is dropped.
    pub fn bind(&mut self, window: MemoryWindow, offset: usize, len: usize) -> (Binding, Verb) {
        let (mw, address) = (window.object.get(), self.keys.address + offset as u64);
        // The low byte of a key is for its user to change.
        let key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
        // SAFETY: the window exists, and is this call's alone. Some drivers read its current key from there.
        unsafe { (*mw).rkey = window.key };
        let window = Arc::new(BoundWindow(Mutex::new(Some(MemoryWindow { key, ..window }))));
        if self.bound.len() == self.bound.capacity() {
            self.bound.retain(|it| it.strong_count() != 0);
        }
        self.bound.push(Arc::downgrade(&window));
        let bind_info = ibv_mw_bind_info {
            mr: self.region.get(),
            addr: address,
            length: len as u64,
            mw_access_flags: IBV_ACCESS_REMOTE_READ,
        };
        (Binding { address, key, window }, Verb::Bind(bind_mw { mw, rkey: key, bind_info }))
    }
}

impl Drop for Registration {
    /// A region cannot be deregistered while a window is bound to it.
    fn drop(&mut self) {
        self.bound.iter().filter_map(Weak::upgrade).for_each(|window| window.destroy());
    }
}

/// A memory window of type 2 that is not bound. Binding and invalidating it are work requests, and need no system call.
pub struct MemoryWindow {
    key: u32,
    object: Owned<ibv_mw>,
    _device: Arc<Device>,
}

impl MemoryWindow {
    pub fn new(device: &Arc<Device>) -> io::Result<Self> {
        let calls = device.operations().alloc_mw.zip(device.operations().dealloc_mw);
        let (allocate, destroy) = calls.filter(|_| device.has_windows()).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the window holds the device.
        unsafe {
            let object = Owned::new(allocate(device.domain.get(), IBV_MW_TYPE_2), destroy)?;
            Ok(Self { key: (*object.get()).rkey, object, _device: device.clone() })
        }
    }
}

/// Shared by a binding and its registration, either of which may end first, on any thread.
struct BoundWindow(Mutex<Option<MemoryWindow>>);

impl BoundWindow {
    fn lock(&self) -> std::sync::MutexGuard<'_, Option<MemoryWindow>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock is held meanwhile, so that the other owner does not go on before the window has gone.
    fn destroy(&self) {
        *self.lock() = None;
    }
}

/// A window that is bound. Dropping it destroys the window, which ends the peer's access at once.
pub struct Binding {
    pub address: u64,
    pub key: u32,
    window: Arc<BoundWindow>,
}

impl Binding {
    /// False if the window has gone with its registration.
    pub fn exists(&self) -> bool {
        self.window.lock().is_some()
    }

    /// Keeps the window for another use, once its invalidation has completed.
    pub fn into_window(self) -> Option<MemoryWindow> {
        self.window.lock().take()
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.window.destroy();
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn only_memory_that_peers_reach_has_a_random_address() {
    let address = |access: Access| access.address_of(0x7f00_1234_5678, u64::MAX);
    assert_eq!([Access::SOURCE, Access::TARGET].map(address), [0x7f00_1234_5678; 2]);
    let open = [Access::SOURCE.read_by_peers(true), Access::SOURCE.written_by_peers(true)];
    assert_eq!(open.map(address), [0x3fff_ffff_d234_5678; 2]);
}
