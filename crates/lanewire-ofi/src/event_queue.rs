//! Event queues. The provider has no events of its own, so they hold only what the program writes.

use std::{
    collections::VecDeque,
    ffi::{c_int, c_void},
    os::fd::AsFd,
    sync::{Arc, Mutex},
    time::Instant,
};

use lanewire::EventFd;

use crate::{
    abi::*,
    boundary::{Out, Outcome, copy_out, count, describe_error, list, require, status, table},
    domain::lock,
    fabric::Fabric,
    object::{Handle, Object, parent},
    poller::{can_wait, deadline_after, describe_wait_object, new_event_fd, sleep_on},
};

#[repr(C)]
pub struct EventQueue {
    handle: Handle<fid_eq>,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    /// Readable while the queue has events.
    wake_fd: Option<EventFd>,
    _fabric: Arc<Fabric>,
}

// SAFETY: it begins with its handle.
unsafe impl Object for EventQueue {
    const CLASS: usize = FI_CLASS_EQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller guarantees that the argument is valid.
        unsafe { describe_wait_object(self.wake_fd.as_ref().map(EventFd::as_fd), command, argument) }
    }
}

const TABLE: &fi_ops_eq = table!(fi_ops_eq {
    read: read,
    readerr: read_error,
    write: write,
    sread: wait,
    strerror: describe_error
});

pub unsafe extern "C" fn open(
    fabric: *const fid,
    attributes: Option<&fi_eq_attr>,
    out: Out<'_, *const EventQueue>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let attributes = attributes.ok_or(FI_EINVAL)?;
        require(attributes.flags & !(FI_WRITE | FI_AFFINITY) == 0, FI_EBADFLAGS)?;
        let queue = EventQueue {
            handle: Handle::new(fid_eq { fid: EventQueue::fid(context), ops: TABLE }),
            events: Mutex::default(),
            wake_fd: can_wait(attributes.wait_obj)?.then(new_event_fd).transpose()?,
            // SAFETY: the crate's contract.
            _fabric: unsafe { parent(fabric)? },
        };
        queue.publish(out)
    })
}

impl EventQueue {
    pub fn try_wait(&self) -> Outcome {
        require(self.wake_fd.is_some(), FI_EINVAL)?;
        require(lock(&self.events).is_empty(), FI_EAGAIN)
    }
}

unsafe extern "C" fn write(
    queue: &EventQueue,
    kind: u32,
    bytes: *const u8,
    len: usize,
    _flags: u64,
) -> isize {
    count(|| {
        let mut events = lock(&queue.events);
        // SAFETY: the crate's contract.
        events.push_back((kind, unsafe { list(bytes, len, isize::MAX as usize)? }.to_vec()));
        queue.wake_fd.iter().for_each(EventFd::notify);
        Ok(len)
    })
}

unsafe extern "C" fn read(
    queue: &EventQueue,
    kind: Out<'_, u32>,
    buffer: *mut u8,
    room: usize,
    flags: u64,
) -> isize {
    count(|| {
        let mut events = lock(&queue.events);
        let (oldest_kind, bytes) = events.front().ok_or(FI_EAGAIN)?;
        require(bytes.len() <= room, FI_ETOOSMALL)?;
        kind.ok_or(FI_EINVAL)?.write(*oldest_kind);
        // SAFETY: the crate's contract.
        let len = unsafe { copy_out(bytes, buffer, room) };
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        queue.wake_fd.iter().filter(|_| events.is_empty()).for_each(EventFd::clear);
        Ok(len)
    })
}

unsafe extern "C" fn wait(
    queue: &EventQueue,
    mut kind: Out<'_, u32>,
    buffer: *mut u8,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    let (Some(wake_fd), deadline) = (&queue.wake_fd, deadline_after(timeout)) else {
        return -FI_EINVAL as isize;
    };
    loop {
        // SAFETY: the crate's contract.
        let outcome = unsafe { read(queue, kind.as_deref_mut(), buffer, room, flags) };
        if outcome != -FI_EAGAIN as isize || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return outcome;
        }
        sleep_on([wake_fd.as_fd()], deadline);
    }
}

/// The queue never holds an error, because the program cannot write one.
extern "C" fn read_error() -> isize {
    -FI_EAGAIN as isize
}
