//! The fabric, which only opens other objects.

use std::ffi::{c_int, c_void};

use crate::{
    abi::*,
    boundary::{Out, list, status, table},
    completion_queue::CompletionQueue,
    counter::Counter,
    domain,
    event_queue::{self, EventQueue},
    object::{Handle, Object},
};

#[repr(C)]
pub struct Fabric(Handle<fid_fabric>);

// SAFETY: it begins with its handle.
unsafe impl Object for Fabric {
    const CLASS: usize = FI_CLASS_FABRIC;
}

const TABLE: &fi_ops_fabric = table!(fi_ops_fabric {
    domain: domain::open, eq_open: event_queue::open, trywait: try_wait; passive_ep, wait_open
});

pub extern "C" fn open(
    attributes: Option<&fi_fabric_attr>,
    out: Out<'_, *const Fabric>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let api_version = attributes.ok_or(FI_EINVAL)?.api_version;
        Fabric(Handle::new(fid_fabric { fid: Fabric::fid(context), ops: TABLE, api_version })).publish(out)
    })
}

/// `fi_trywait`. Succeeds if the program may now sleep on the descriptors of these objects.
unsafe extern "C" fn try_wait(_fabric: &Fabric, handles: *const *const fid, count: c_int) -> c_int {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        list(handles, count as usize, c_int::MAX as usize)?.iter().try_for_each(|&handle| {
            if let Some(queue) = CompletionQueue::share(handle) {
                queue.try_wait()
            } else if let Some(counter) = Counter::share(handle) {
                counter.try_wait()
            } else {
                EventQueue::share(handle).ok_or(FI_EINVAL)?.try_wait()
            }
        })
    })
}
