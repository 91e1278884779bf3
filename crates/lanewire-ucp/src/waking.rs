//! Sleeping until a worker has work.

use std::{
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, BorrowedFd},
    thread,
};

use rustix::event::{PollFd, PollFlags, epoll, poll};

use crate::{
    abi::*,
    boundary::{Outcome, printed, refused, require, status},
    worker::Worker,
};

/// Adds a worker's descriptor to the program's own epoll set.
///
/// # Safety
/// `epoll` must be open.
pub unsafe fn add_to_epoll(
    worker: &lanewire::Worker,
    epoll: c_int,
    events: u32,
    user_data: *mut c_void,
) -> Outcome {
    require(epoll >= 0, UCS_ERR_INVALID_PARAM)?;
    let flags = epoll::EventFlags::IN
        | if events & UCP_WAKEUP_EDGE != 0 { epoll::EventFlags::ET } else { epoll::EventFlags::empty() };
    // SAFETY: the caller vouches for the descriptor.
    epoll::add(
        unsafe { BorrowedFd::borrow_raw(epoll) },
        worker.descriptor().map_err(printed)?,
        epoll::EventData::new_ptr(user_data),
        flags,
    )
    .map_err(|cause| refused(UCS_ERR_IO_ERROR, &format!("cannot add a worker to its event_fd: {cause}")))
}

fn descriptor(worker: &Worker) -> Outcome<c_int> {
    let _lock = worker.lock();
    worker.state().inner.descriptor().map(|descriptor| descriptor.as_raw_fd()).map_err(printed)
}

fn arm(worker: &Worker) -> Outcome {
    let _lock = worker.lock();
    let mut state = worker.state();
    state.idle_polls.reset();
    // No event would end a sleep at the deadline of a close.
    let is_armed = state.ended.is_empty()
        && state.closing.is_empty()
        && (state.unhandled_losses.is_empty() || !state.fail_receives())
        && state.inner.arm().map_err(printed)?
        && !worker.inbox.has_events();
    state.armed_by = is_armed.then(|| thread::current().id());
    require(is_armed, UCS_ERR_BUSY)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_efd(worker: &Worker, out: *mut c_int) -> i8 {
    // SAFETY: the crate's contract.
    status(|| descriptor(worker).map(|descriptor| unsafe { out.write(descriptor) }))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> i8 {
    status(|| arm(worker))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> i8 {
    status(|| {
        // SAFETY: the descriptor lives as long as the worker.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor(worker)?) };
        match arm(worker) {
            // The program polls after any return, so a signal may end the wait too.
            Ok(()) => _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None),
            Err(UCS_ERR_BUSY) => {}
            Err(failure) => return Err(failure),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> i8 {
    worker.waker.wake();
    UCS_OK
}

/// The call may return at any time, as its caller checks the memory in a loop.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: *const c_void) {
    std::hint::spin_loop();
}
