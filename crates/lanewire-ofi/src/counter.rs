//! Counters of completed and failed operations.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

use crate::{
    abi::*,
    boundary::{Out, Outcome, require, status, table},
    object::{Handle, Object, parent},
    poller::Poller,
};

#[repr(C)]
pub struct Counter {
    handle: Handle<fid_cntr>,
    pub poller: Poller,
    /// Successes, then errors.
    values: [Cell<u64>; 2],
    /// The values at the last `fi_trywait`.
    seen: Cell<[u64; 2]>,
}

// SAFETY: the cells are reached only with the domain's `DomainGuard`.
unsafe impl Sync for Counter {}
// SAFETY: nothing in it belongs to one thread.
unsafe impl Send for Counter {}

// SAFETY: it begins with its handle.
unsafe impl Object for Counter {
    const CLASS: usize = FI_CLASS_CNTR;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller guarantees that the argument is valid.
        unsafe { self.poller.control(command, argument) }
    }
}

const SUCCESSES: usize = 0;
const ERRORS: usize = 1;

const TABLE: &fi_ops_cntr = table!(fi_ops_cntr {
    read: read::<SUCCESSES>,
    readerr: read::<ERRORS>,
    add: add::<SUCCESSES>,
    adderr: add::<ERRORS>,
    set: set::<SUCCESSES>,
    seterr: set::<ERRORS>,
    wait: wait
});

pub unsafe extern "C" fn open(
    domain: *const fid,
    attributes: Option<&fi_cntr_attr>,
    out: Out<'_, *const Counter>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let attributes = attributes.ok_or(FI_EINVAL)?;
        require(attributes.flags == 0, FI_EBADFLAGS)?;
        require(attributes.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        let counter = Counter {
            handle: Handle::new(fid_cntr { fid: Counter::fid(context), ops: TABLE }),
            // SAFETY: the crate's contract.
            poller: Poller::new(unsafe { parent(domain)? }, attributes.wait_obj)?,
            values: Default::default(),
            seen: Cell::default(),
        };
        counter.publish(out)
    })
}

impl Counter {
    #[inline]
    pub fn count(&self, has_failed: bool) {
        self.values[if has_failed { ERRORS } else { SUCCESSES }].update(|value| value.wrapping_add(1));
    }

    pub fn try_wait(&self) -> Outcome {
        let mut guard = self.poller.domain.lock_quietly();
        let (is_armed, values) = (self.poller.arm(&mut guard)?, self.values.each_ref().map(Cell::get));
        require(self.seen.replace(values) == values && is_armed, FI_EAGAIN)
    }

    fn change(&self, which: usize, change: impl FnOnce(u64) -> u64) -> c_int {
        status(|| {
            let _guard = self.poller.domain.guard();
            self.values[which].update(change);
            Ok(())
        })
    }
}

extern "C" fn read<const WHICH: usize>(counter: &Counter) -> u64 {
    let guard = counter.poller.domain.guard();
    // `fi_cntr_read` cannot report an error. The value is valid even if progress fails.
    status(|| counter.poller.progress(&guard).map(drop));
    counter.values[WHICH].get()
}

extern "C" fn add<const WHICH: usize>(counter: &Counter, amount: u64) -> c_int {
    counter.change(WHICH, |value| value.wrapping_add(amount))
}

extern "C" fn set<const WHICH: usize>(counter: &Counter, value: u64) -> c_int {
    counter.change(WHICH, |_| value)
}

extern "C" fn wait(counter: &Counter, threshold: u64, timeout: c_int) -> c_int {
    let mut errors_before = None;
    let check = || {
        let [successes, errors] = counter.values.each_ref().map(Cell::get);
        if successes >= threshold {
            return Some(Ok(()));
        }
        (*errors_before.get_or_insert(errors) != errors).then_some(Err(FI_EAVAIL))
    };
    status(|| counter.poller.wait(timeout, check)?.unwrap_or(Err(FI_ETIMEDOUT)))
}
