//! A domain: one context, and the lock that only a program with free-running threads pays for.

use std::{
    ffi::{c_int, c_void},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lanewire::Context;

use crate::{
    abi::*,
    address_vector,
    boundary::{Out, Outcome, complain, require, status, table},
    completion_queue, counter, endpoint,
    event_queue::EventQueue,
    fabric::Fabric,
    memory,
    object::{Handle, Object, parent},
    watch::Bell,
};

#[repr(C)]
pub struct Domain {
    handle: Handle<fid_domain>,
    /// Guards every endpoint, completion queue and counter. It holds the bells of those who sleep on one.
    lock: Option<Mutex<Vec<Arc<Bell>>>>,
    pub context: Context,
    _fabric: Arc<Fabric>,
}

// SAFETY: it begins with its handle.
unsafe impl Object for Domain {
    const CLASS: usize = FI_CLASS_DOMAIN;

    /// Every control operation ends before it returns, so an event queue gets nothing.
    unsafe fn bind(&self, other: *const fid, flags: u64) -> Outcome {
        // SAFETY: the caller vouches for the handle.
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
        let domain = Domain {
            handle: Handle::new(fid_domain { fid: Domain::fid(context), ops: TABLE, mr: memory::TABLE }),
            lock: (!is_serialised).then(Mutex::default),
            context: new_context().map_err(complain)?,
            _fabric: fabric,
        };
        domain.publish(out)
    })
}

#[cfg(test)]
use crate::tests::new_context;

#[cfg(not(test))]
fn new_context() -> lanewire::Result<Context> {
    Context::new()
}

/// The right to use the domain's endpoints, completion queues and counters.
pub struct Access<'a>(Option<MutexGuard<'a, Vec<Arc<Bell>>>>);

impl Domain {
    /// Any call on a worker undoes what a sleeping thread has arranged, so this wakes such threads.
    #[inline(always)]
    pub fn access(&self) -> Access<'_> {
        if self.lock.is_none() { Access(None) } else { self.lock_and_wake() }
    }

    #[inline(never)]
    fn lock_and_wake(&self) -> Access<'_> {
        let mut access = self.access_quietly();
        access.wake_sleepers();
        access
    }

    /// For a thread that is about to sleep too. If it woke the others, they would keep each other awake.
    pub fn access_quietly(&self) -> Access<'_> {
        Access(self.lock.as_ref().map(lock))
    }
}

impl Access<'_> {
    /// Whether other threads may use the domain while this one sleeps.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    pub fn wake_sleepers(&mut self) {
        if let Some(bells) = self.0.as_mut().filter(|bells| !bells.is_empty()) {
            bells.drain(..).for_each(|bell| bell.ring());
        }
    }

    pub fn add_sleeper(&mut self, bell: &Arc<Bell>) {
        if let Some(bells) =
            self.0.as_mut().filter(|bells| !bells.iter().any(|other| Arc::ptr_eq(other, bell)))
        {
            bells.push(bell.clone());
        }
    }
}

/// A panic has been reported as an error already, and must not make every later call fail.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
