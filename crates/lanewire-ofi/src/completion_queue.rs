//! Completion queues. They grow as needed, and keep errors in order with the successful completions.

use std::{
    cell::RefCell,
    collections::VecDeque,
    ffi::{c_int, c_void},
    mem::offset_of,
    ptr::{self, NonNull},
    sync::atomic::{AtomicBool, Ordering},
};

use crate::{
    abi::*,
    boundary::{self, Out, Outcome, copy_text, describe_error, require, status, table},
    endpoint::Endpoint,
    info::MAX_ERROR_TEXT,
    object::{Handle, Object, parent},
    poller::Poller,
};

/// A private flag that marks an error entry. Its details are in `failures`.
const FAILED: u64 = 1 << 63;

#[repr(C)]
pub struct CompletionQueue {
    handle: Handle<fid_cq>,
    pub poller: Poller,
    entries: RefCell<VecDeque<Entry>>,
    failures: RefCell<VecDeque<Failure>>,
    /// The text of the last error, for a caller that supplies no `err_data` buffer.
    error_text: RefCell<Box<[u8; MAX_ERROR_TEXT]>>,
    is_signalled: AtomicBool,
}

// SAFETY: the cells are reached only with the domain's `DomainGuard`.
unsafe impl Sync for CompletionQueue {}
// SAFETY: nothing in it belongs to one thread.
unsafe impl Send for CompletionQueue {}

/// A queued completion.
#[derive(Clone, Copy)]
pub struct Entry {
    pub fields: fi_cq_tagged_entry,
    /// The receiving endpoint and the sender. The sender's `fi_addr_t` is looked up only if the reader asks
    /// for it.
    pub source: Option<(NonNull<Endpoint>, lanewire::Endpoint)>,
}

/// What an error entry holds beyond the fields of a completion.
pub struct Failure {
    pub code: c_int,
    /// How many bytes of a message did not fit.
    pub overflow: usize,
    pub cause: Option<lanewire::Error>,
}

// SAFETY: it begins with its handle.
unsafe impl Object for CompletionQueue {
    const CLASS: usize = FI_CLASS_CQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller guarantees that the argument is valid.
        unsafe { self.poller.control(command, argument) }
    }
}

/// The table for a format whose entries have `SIZE` bytes. Every format is a prefix of the tagged one.
const fn table_for<const SIZE: usize>() -> &'static fi_ops_cq {
    const {
        table!(fi_ops_cq {
            read: read::<SIZE>,
            readfrom: read_from::<SIZE>,
            readerr: read_error,
            sread: wait::<SIZE>,
            sreadfrom: wait_from::<SIZE>,
            signal: signal,
            strerror: describe_error
        })
    }
}

pub unsafe extern "C" fn open(
    domain: *const fid,
    attributes: Option<&mut fi_cq_attr>,
    out: Out<'_, *const CompletionQueue>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let attributes = attributes.ok_or(FI_EINVAL)?;
        require(attributes.flags & !FI_AFFINITY == 0, FI_EBADFLAGS)?;
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let ops = match attributes.format {
            FI_CQ_FORMAT_CONTEXT => table_for::<{ offset_of!(fi_cq_tagged_entry, flags) }>(),
            FI_CQ_FORMAT_MSG => table_for::<{ offset_of!(fi_cq_tagged_entry, buf) }>(),
            FI_CQ_FORMAT_DATA => table_for::<{ offset_of!(fi_cq_tagged_entry, tag) }>(),
            FI_CQ_FORMAT_TAGGED => table_for::<{ size_of::<fi_cq_tagged_entry>() }>(),
            _ => return Err(FI_EINVAL),
        };
        let queue = CompletionQueue {
            handle: Handle::new(fid_cq { fid: CompletionQueue::fid(context), ops }),
            // SAFETY: the crate's contract.
            poller: Poller::new(unsafe { parent(domain)? }, attributes.wait_obj)?,
            entries: RefCell::default(),
            failures: RefCell::default(),
            error_text: RefCell::new(Box::new([0; MAX_ERROR_TEXT])),
            is_signalled: AtomicBool::new(false),
        };
        queue.publish(out)
    })
}

impl CompletionQueue {
    #[inline(always)]
    pub fn push(&self, entry: Entry) {
        self.entries.borrow_mut().push_back(entry);
    }

    pub fn push_failure(&self, fields: fi_cq_tagged_entry, failure: Failure) {
        self.push(Entry {
            fields: fi_cq_tagged_entry { flags: fields.flags | FAILED, ..fields },
            source: None,
        });
        self.failures.borrow_mut().push_back(failure);
    }

    /// Drops all references to an endpoint that is closing. Its entries stay readable.
    pub fn forget(&self, endpoint: &Endpoint) {
        self.poller.remove(endpoint);
        for entry in self.entries.borrow_mut().iter_mut() {
            entry.source.take_if(|(receiver, _)| *receiver == NonNull::from(endpoint));
        }
    }

    pub fn try_wait(&self) -> Outcome {
        let mut guard = self.poller.domain.lock_quietly();
        let is_armed = self.poller.arm(&mut guard)?;
        require(is_armed && self.entries.borrow().is_empty() && !self.take_signal(), FI_EAGAIN)
    }

    fn take_signal(&self) -> bool {
        self.is_signalled.swap(false, Ordering::Acquire)
    }

    /// # Safety
    /// `buffer` must have room for `count` entries, and `sources`, unless it is null, for as many addresses.
    #[inline(always)]
    unsafe fn take<const SIZE: usize>(
        &self,
        buffer: *mut u8,
        count: usize,
        sources: *mut u64,
    ) -> Outcome<usize> {
        let (mut entries, mut taken) = (self.entries.borrow_mut(), 0);
        while let Some(entry) = entries.front() {
            if entry.fields.flags & FAILED != 0 {
                return if taken == 0 { Err(FI_EAVAIL) } else { Ok(taken) };
            }
            if taken == count {
                return Ok(taken);
            }
            // SAFETY: the caller guarantees the capacity, and an endpoint that an entry names is open.
            unsafe {
                ptr::copy_nonoverlapping((&raw const entry.fields).cast(), buffer.add(taken * SIZE), SIZE);
                if !sources.is_null() {
                    let address =
                        entry.source.and_then(|(receiver, peer)| receiver.as_ref().address_of(peer));
                    sources.add(taken).write(address.unwrap_or(FI_ADDR_NOTAVAIL));
                }
            }
            entries.pop_front();
            taken += 1;
        }
        if taken == 0 { Err(FI_EAGAIN) } else { Ok(taken) }
    }

    /// # Safety
    /// As for [`take`](Self::take).
    #[inline(always)]
    unsafe fn read<const SIZE: usize>(
        &self,
        buffer: *mut u8,
        count: usize,
        sources: *mut u64,
    ) -> Outcome<usize> {
        let guard = self.poller.domain.guard();
        if count == 0 || self.entries.borrow().is_empty() {
            self.poller.progress(&guard)?;
        }
        // SAFETY: the caller guarantees the capacity.
        unsafe { self.take::<SIZE>(buffer, count, sources) }
    }
}

unsafe extern "C" fn read<const SIZE: usize>(
    queue: &CompletionQueue,
    buffer: *mut u8,
    count: usize,
) -> isize {
    // SAFETY: the crate's contract.
    boundary::count(|| unsafe { queue.read::<SIZE>(buffer, count, ptr::null_mut()) })
}

unsafe extern "C" fn read_from<const SIZE: usize>(
    queue: &CompletionQueue,
    buffer: *mut u8,
    count: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: the crate's contract.
    boundary::count(|| unsafe { queue.read::<SIZE>(buffer, count, sources) })
}

unsafe extern "C" fn wait<const SIZE: usize>(
    queue: &CompletionQueue,
    buffer: *mut u8,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the crate's contract.
    unsafe { wait_from::<SIZE>(queue, buffer, count, ptr::null_mut(), condition, timeout) }
}

/// `fi_cq_sreadfrom`. A threshold condition is only a hint, so the first entry ends the wait.
unsafe extern "C" fn wait_from<const SIZE: usize>(
    queue: &CompletionQueue,
    buffer: *mut u8,
    count: usize,
    sources: *mut u64,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the crate's contract.
    let check = || match unsafe { queue.take::<SIZE>(buffer, count, sources) } {
        Err(FI_EAGAIN) if !queue.take_signal() => None,
        outcome => Some(outcome),
    };
    boundary::count(|| queue.poller.wait(timeout, check)?.unwrap_or(Err(FI_EAGAIN)))
}

extern "C" fn signal(queue: &CompletionQueue) -> c_int {
    queue.is_signalled.store(true, Ordering::Release);
    status(|| queue.poller.wake())
}

unsafe extern "C" fn read_error(
    queue: &CompletionQueue,
    out: Option<&mut fi_cq_err_entry>,
    _flags: u64,
) -> isize {
    boundary::count(|| {
        let (out, _guard) = (out.ok_or(FI_EINVAL)?, queue.poller.domain.guard());
        let Failure { code, overflow, cause } = queue.failures.borrow_mut().pop_front().ok_or(FI_EAGAIN)?;
        let mut entries = queue.entries.borrow_mut();
        let at = entries.iter().position(|entry| entry.fields.flags & FAILED != 0);
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } =
            at.and_then(|at| entries.remove(at)).ok_or(FI_EOTHER)?.fields;
        let (err_data, room) = match out.err_data_size {
            0 if cause.is_none() => (ptr::null_mut(), 0),
            0 => (queue.error_text.borrow_mut().as_mut_ptr(), MAX_ERROR_TEXT),
            room => (out.err_data, room),
        };
        let text = cause.map(|cause| cause.to_string()).unwrap_or_default();
        // SAFETY: the room is the queue's own, or the caller has stated it.
        let err_data_size = unsafe { copy_text(text.as_bytes(), err_data.cast(), room) };
        let (flags, olen) = (flags & !FAILED, overflow);
        *out = fi_cq_err_entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen,
            err: code,
            prov_errno: code,
            err_data,
            err_data_size,
        };
        Ok(1)
    })
}
