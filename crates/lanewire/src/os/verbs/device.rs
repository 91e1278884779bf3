//! An open device, with its protection domain and its asynchronous events.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int, c_void},
    io,
    net::Ipv6Addr,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::OnceLock,
};

use rustix::process::{Resource, getrlimit};

use super::{
    super::poller::EventFd,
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

/// The most events that one call reads.
const EVENTS: usize = 1024;

pub struct Device {
    pub(super) library: &'static Verbs,
    pub(super) limits: ibv_device_attr,
    /// vmw_pvrdma ignores the address under which memory is to be registered.
    honours_addresses: bool,
    pub(super) is_relaxed: bool,
    /// Why it can no longer be used, and a descriptor that is readable from then on.
    failure: OnceLock<String>,
    on_failure: EventFd,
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
    /// With `is_relaxed`, its writes to memory may pass each other on the PCIe bus.
    pub fn open(name: &str, is_relaxed: bool) -> io::Result<Self> {
        let (library, mut context) = (library()?, Err(io::ErrorKind::NotFound.into()));
        library.for_each_device(|device, found| {
            if found == name {
                // SAFETY: the device is on a list that has not been freed.
                context = unsafe { Owned::new((library.ibv_open_device)(device), library.ibv_close_device) };
            }
        })?;
        let (context, mut limits) = (context?, ibv_device_attr::default());
        let (honours_addresses, failure, on_failure) =
            (!name.starts_with("vmw_pvrdma"), OnceLock::new(), EventFd::new()?);
        // SAFETY: the context is open, and is declared after the objects made from it, so it is dropped last.
        let device = unsafe {
            checked((library.ibv_query_device)(context.get(), &mut limits))?;
            let domain = Owned::new((library.ibv_alloc_pd)(context.get()), library.ibv_dealloc_pd)?;
            let _descriptors =
                [(*context.get()).cmd_fd, (*context.get()).async_fd].map(|fd| Foreign::new(fd));
            Self {
                library,
                limits,
                honours_addresses,
                is_relaxed,
                failure,
                on_failure,
                _descriptors,
                domain,
                context,
            }
        };
        rustix::fs::fcntl_setfl(device.event_descriptors()[0], rustix::fs::OFlags::NONBLOCK)?;
        Ok(device)
    }

    /// Call [`read_events`](Self::read_events) when either is readable. Only one of the device's workers gets each
    /// event, so the second descriptor tells the others of a failure.
    pub fn event_descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the context keeps its descriptor open.
        [unsafe { BorrowedFd::borrow_raw((*self.context.get()).async_fd) }, self.on_failure.as_fd()]
    }

    /// Reads the asynchronous events. Those of a port or a queue pair need no action, as work requests fail if they matter.
    pub fn read_events(&self) {
        for _ in 0..EVENTS {
            let mut event = ibv_async_event::default();
            // SAFETY: the context is open.
            if unsafe { (self.library.ibv_get_async_event)(self.context.get(), &mut event) } != 0 {
                let cause = io::Error::last_os_error();
                if !matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) {
                    self.fail(format!("its events cannot be read: {cause}"));
                }
                return;
            }
            // SAFETY: the event has just been read, and any number has a static C string for its name.
            let name = unsafe {
                (self.library.ibv_ack_async_event)(&mut event);
                CStr::from_ptr((self.library.ibv_event_type_str)(event.event_type)).to_string_lossy()
            };
            match event.event_type {
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                    self.fail(format!("it has reported \"{name}\""))
                }
                _ => os::log!(debug, "an RDMA device reports: {name}"),
            }
        }
    }

    /// Gives it up. Its workers drop their connections, and the next connection opens the device anew.
    #[cold]
    pub fn fail(&self, reason: String) {
        if self.failure.set(reason).is_ok() {
            self.on_failure.notify();
        }
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Whether peers may be given keys for the program's memory. That needs a random address, as only that makes a
    /// revoked key useless.
    pub fn honours_addresses(&self) -> bool {
        self.honours_addresses
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != IBV_ATOMIC_NONE && self.honours_addresses
    }

    pub fn has_windows(&self) -> bool {
        self.limits.device_cap_flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0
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
        let queried = checked(unsafe { (self.library.ibv_query_port)(self.context.get(), port, &mut found) });
        queried.inspect_err(|cause| {
            // So the kernel answers for a device that has been removed.
            if let Some(libc::EIO | libc::ENODEV) = cause.raw_os_error() {
                self.fail(format!("it cannot be queried: {cause}"));
            }
        })?;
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
}

/// Whether strict ordering on the PCIe bus costs this processor bandwidth, as it does AMD's from Zen on.
pub fn prefers_relaxed_ordering() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "newer compilers count `__cpuid` as safe")]
    // SAFETY: every x86-64 processor has these two leaves.
    let (vendor, version) = unsafe { (std::arch::x86_64::__cpuid(0).ebx, std::arch::x86_64::__cpuid(1).eax) };
    #[cfg(not(target_arch = "x86_64"))]
    let (vendor, version) = (0u32, 0u32);
    vendor.to_le_bytes() == *b"Auth" && (version >> 8 & 15) + (version >> 20 & 255) >= 0x17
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
