//! An open device with its protection domain, and the memory that is registered with it.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io,
    net::Ipv6Addr,
    ptr::{self, NonNull},
    sync::Arc,
};

use rustix::process::{Resource, getrlimit};

use super::{
    abi::*,
    library::{Verbs, checked, library, made},
};
use crate::os::{self, fork::Foreign};

/// Owns one of libibverbs' objects. A forked child shares the kernel's objects, so it must not destroy them.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    generation: os::fork::Generation,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` must be null or new, `destroy` its destructor, and what it was made from must outlive it.
    pub unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self { object: made(object)?, destroy, generation: os::fork::Generation::current() })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: this is its last use. It fails only once the device is gone, and the object with it.
            unsafe { (self.destroy)(self.get()) };
        }
    }
}

pub struct Device {
    pub(super) library: &'static Verbs,
    pub(super) limits: ibv_device_attr,
    _descriptors: [Foreign; 2],
    pub(super) domain: Owned<c_void>,
    pub(super) context: Owned<ibv_context>,
}

/// A port, as it is now.
pub struct PortState {
    pub is_active: bool,
    pub lid: u16,
    /// InfiniBand's code: 1 for 256 bytes, up to 5 for 4,096.
    pub mtu: u8,
    pub max_message: u32,
    /// A virtual function's packets need a global route, also within a subnet.
    pub needs_global_route: bool,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Self> {
        let (library, mut context) = (library()?, Err(io::ErrorKind::NotFound.into()));
        library.for_each_device(|device, found| {
            if found == name {
                // SAFETY: the device is on a list that has not been freed.
                context = unsafe { Owned::new((library.ibv_open_device)(device), library.ibv_close_device) };
            }
        })?;
        let (context, mut limits) = (context?, ibv_device_attr::default());
        // SAFETY: the context is open, and is declared after the objects made from it, so it is dropped last.
        unsafe {
            checked((library.ibv_query_device)(context.get(), &mut limits))?;
            let domain = Owned::new((library.ibv_alloc_pd)(context.get()), library.ibv_dealloc_pd)?;
            let _descriptors =
                [(*context.get()).cmd_fd, (*context.get()).async_fd].map(|fd| Foreign::new(fd));
            Ok(Self { library, limits, _descriptors, domain, context })
        }
    }

    #[inline]
    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context.get()).ops }
    }

    /// How many RDMA reads a connection can have outstanding, and how many it can answer at once.
    pub fn reads(&self) -> (u8, u8) {
        let [issued, answered] = [self.limits.max_qp_init_rd_atom, self.limits.max_qp_rd_atom]
            .map(|count| count.clamp(0, 16) as u8);
        (issued, answered)
    }

    pub fn link(&self, port: u8) -> io::Result<PortState> {
        let mut found = ibv_port_attr::default();
        // SAFETY: the context is open, and the structure has room for every release's fields.
        checked(unsafe { (self.library.ibv_query_port)(self.context.get(), port, &mut found) })?;
        Ok(PortState {
            is_active: found.state == IBV_PORT_ACTIVE,
            lid: found.lid,
            mtu: found.active_mtu as u8,
            max_message: found.max_msg_sz,
            needs_global_route: u32::from(found.flags) & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    pub fn gid(&self, port: u8, slot: u8) -> Option<Ipv6Addr> {
        let mut words = [0; 2];
        // SAFETY: the context is open, and a GID is two aligned words.
        let code = unsafe { (self.library.ibv_query_gid)(self.context.get(), port, slot.into(), &mut words) };
        let [high, low] = words.map(|word| u128::from(u64::from_be(word)));
        (code == 0).then(|| Ipv6Addr::from_bits(high << 64 | low))
    }

    pub fn pkey(&self, port: u8, slot: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let code = unsafe { (self.library.ibv_query_pkey)(self.context.get(), port, slot.into(), &mut key) };
        (code == 0).then_some(u16::from_be(key))
    }

    /// # Safety
    /// The bytes must stay allocated while the registration lives. Whatever `access` allows may happen to them at
    /// any time.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> io::Result<Registration> {
        let address = access.address_of(start.expose_provenance() as u64, os::random_id()?);
        let Verbs { ibv_reg_mr_iova: register, ibv_dereg_mr: release, .. } = self.library;
        // SAFETY: the caller keeps the bytes allocated, and the registration holds the device.
        unsafe {
            let region = register(self.domain.get(), start, len, address, access.0 as c_int);
            let region = Owned::new(region, *release).map_err(name_the_limit)?;
            let keys = Keys { address, local: (*region.get()).lkey, remote: (*region.get()).rkey };
            Ok(Registration { keys, _region: region, _device: self.clone() })
        }
    }
}

/// What an adapter may do to registered memory, beyond reading it for this process.
#[derive(Clone, Copy)]
pub struct Access(u32);

impl Access {
    pub const SOURCE: Self = Self(0);
    pub const TARGET: Self = Self(IBV_ACCESS_LOCAL_WRITE);

    /// The I/O virtual address (IOVA) under which the memory is registered.
    ///
    /// Memory that peers can access gets a random one. Drivers soon reuse keys, so only the address makes an
    /// old key useless and a valid one hard to guess. The low bits are kept, as the adapter maps huge pages
    /// only if they match. Local memory must keep its virtual address, as mlx5's driver copies short receives
    /// to it in software.
    fn address_of(self, start: u64, random: u64) -> u64 {
        const KEPT: u64 = (1 << 30) - 1;
        let is_for_peers = self.0 & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) != 0;
        if is_for_peers { random >> 2 & !KEPT | start & KEPT } else { start }
    }

    pub fn read_by_peers(self, is_allowed: bool) -> Self {
        Self(self.0 | if is_allowed { IBV_ACCESS_REMOTE_READ } else { 0 })
    }

    pub fn written_by_peers(self, is_allowed: bool) -> Self {
        Self(self.0 | if is_allowed { IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE } else { 0 })
    }
}

/// A memory region. Once it is dropped, the adapter no longer accesses the memory.
pub struct Registration {
    pub keys: Keys,
    _region: Owned<ibv_mr>,
    _device: Arc<Device>,
}

#[derive(Clone, Copy)]
pub struct Keys {
    /// The I/O virtual address of the first byte.
    pub address: u64,
    pub local: u32,
    pub remote: u32,
}

pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// Names `RLIMIT_MEMLOCK` in an error that it has probably caused. Queues and registrations count against it,
/// but the kernel reports only `ENOMEM` or `EPERM`.
pub(super) fn name_the_limit(cause: io::Error) -> io::Error {
    match (cause.raw_os_error(), locked_memory_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => io::Error::other(format!(
            "the locked-memory limit (RLIMIT_MEMLOCK) of {} KiB is too low; raise it with `ulimit -l unlimited`",
            limit >> 10
        )),
        _ => cause,
    }
}

pub(super) const NULL: *mut c_void = ptr::null_mut();

#[cfg(all(test, not(loom)))]
#[test]
fn only_memory_that_peers_reach_has_a_random_address() {
    let address = |access: Access| access.address_of(0x7f00_1234_5678, u64::MAX);
    assert_eq!([Access::SOURCE, Access::TARGET].map(address), [0x7f00_1234_5678; 2]);
    let open = [Access::SOURCE.read_by_peers(true), Access::SOURCE.written_by_peers(true)];
    assert_eq!(open.map(address), [0x3fff_ffff_d234_5678; 2]);
}
