//! A domain: one Lanewire context, and a lock unless the program serialises its own calls.

use std::{
    ffi::{c_int, c_void},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lanewire::{Context, EventFd};

use crate::{
    abi::*,
    address_vector,
    boundary::{Out, Outcome, print_error, require, status, table},
    completion_queue, counter, endpoint,
    event_queue::EventQueue,
    fabric::Fabric,
    memory,
    object::{Handle, Object, parent},
};

#[repr(C)]
pub struct Domain {
    handle: Handle<fid_domain>,
    /// Guards every endpoint, completion queue and counter, and lists the eventfds that wake the threads
    /// which sleep on them. `None` under `FI_THREAD_DOMAIN` and `FI_THREAD_COMPLETION`.
    lock: Option<Mutex<Vec<Arc<EventFd>>>>,
    pub context: Context,
    /// Whether the program has asked for `FI_HMEM`.
    pub has_hmem: bool,
    _fabric: Arc<Fabric>,
}

// SAFETY: it begins with its handle.
unsafe impl Object for Domain {
    const CLASS: usize = FI_CLASS_DOMAIN;

    /// Accepts an event queue, which gets no events because every control operation is synchronous.
    unsafe fn bind(&self, other: *const fid, flags: u64) -> Outcome {
        // SAFETY: the caller guarantees that the handle is valid.
        unsafe { parent::<EventQueue>(other)? };
        require(flags == 0, FI_EBADFLAGS)
    }
}

const TABLE: &fi_ops_domain = table!(fi_ops_domain {
    av_open: address_vector::open,
    cq_open: completion_queue::open,
    endpoint: endpoint::open,
    cntr_open: counter::open,
    query_atomic: endpoint::query_atomic;
    scalable_ep, poll_open, stx_ctx, srx_ctx, query_collective
});

pub unsafe extern "C" fn open(
    fabric: *const fid,
    info: Option<&fi_info>,
    out: Out<'_, *const Domain>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the crate's contract.
        let (fabric, attributes) =
            unsafe { (parent(fabric)?, info.and_then(|info| info.domain_attr.as_ref())) };
        let is_serialised =
            matches!(attributes.ok_or(FI_EINVAL)?.threading, FI_THREAD_DOMAIN | FI_THREAD_COMPLETION);
        // Open MPI 4 passes device pointers without asking for `FI_HMEM`.
        lanewire::raw::detect_device_memory();
        let domain = Domain {
            handle: Handle::new(fid_domain { fid: Domain::fid(context), ops: TABLE, mr: memory::TABLE }),
            lock: (!is_serialised).then(Mutex::default),
            context: new_context().map_err(print_error)?,
            has_hmem: info.is_some_and(|info| info.caps & FI_HMEM != 0),
            _fabric: fabric,
        };
        domain.publish(out)
    })
}

#[cfg(test)]
use crate::tests::new_context;

#[cfg(not(test))]
fn new_context() -> lanewire::Result<Context> {
    lanewire_ffi::builder().build()
}

/// Permits the use of the domain's endpoints, completion queues and counters. It holds the domain's lock, if
/// there is one.
pub struct DomainGuard<'a>(Option<MutexGuard<'a, Vec<Arc<EventFd>>>>);

impl Domain {
    /// Locks the domain and wakes its sleeping threads. Any call on a worker disarms it, so they must arm it
    /// again.
    #[inline(always)]
    pub fn guard(&self) -> DomainGuard<'_> {
        if self.lock.is_none() { DomainGuard(None) } else { self.lock_and_wake() }
    }

    #[inline(never)]
    fn lock_and_wake(&self) -> DomainGuard<'_> {
        let mut guard = self.lock_quietly();
        guard.wake_sleepers();
        guard
    }

    /// Locks the domain for a thread that is about to sleep too. If it woke the other sleepers, they would
    /// keep each other awake.
    pub fn lock_quietly(&self) -> DomainGuard<'_> {
        DomainGuard(self.lock.as_ref().map(lock))
    }
}

impl DomainGuard<'_> {
    /// Whether other threads may use the domain while this one sleeps.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    pub fn wake_sleepers(&mut self) {
        if let Some(sleepers) = self.0.as_mut().filter(|sleepers| !sleepers.is_empty()) {
            sleepers.drain(..).for_each(|wake_fd| wake_fd.notify());
        }
    }

    pub fn add_sleeper(&mut self, wake_fd: &Arc<EventFd>) {
        if let Some(sleepers) =
            self.0.as_mut().filter(|sleepers| !sleepers.iter().any(|other| Arc::ptr_eq(other, wake_fd)))
        {
            sleepers.push(wake_fd.clone());
        }
    }
}

/// Locks a mutex and ignores poisoning. The panic has been reported as an error already, and must not make
/// every later call fail.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
