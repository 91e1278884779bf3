//! A completion queue with its channel, and a shared receive queue if the device has those.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int, c_void},
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use super::{
    abi::*,
    device::{Device, NULL, Owned, name_the_limit},
    library::checked,
};
use crate::os::fork::Foreign;

/// A shared receive queue that is smaller than this is not used.
const LEAST_SHARED: usize = 256;
/// The size of each queue pair's own receive queue, where there is no shared one.
const OWN_RECEIVES: usize = 64;

pub struct Queues {
    /// The size of the completion queue, and how many receives may be posted.
    pub capacity: usize,
    pub receives: usize,
    _descriptor: Foreign,
    pub(super) shared: Option<Owned<c_void>>,
    pub(super) completions: Owned<c_void>,
    channel: Owned<ibv_comp_channel>,
    pub device: Arc<Device>,
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Completion(ibv_wc);

/// Why a work request failed. Any failure puts the queue pair in the error state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The transport's retry count was exceeded.
    Unanswered,
    /// A protection or access error at either adapter.
    Refused,
    /// The connection had failed before.
    Flushed,
    Other,
}

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline]
    pub fn pair(&self) -> u32 {
        self.0.qp_num
    }

    /// The length of what was received.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.byte_len as usize
    }

    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        Some(match self.0.status {
            IBV_WC_SUCCESS => return None,
            IBV_WC_RETRY_EXC_ERR => Failure::Unanswered,
            IBV_WC_LOC_PROT_ERR
            | IBV_WC_MW_BIND_ERR
            | IBV_WC_REM_INV_REQ_ERR
            | IBV_WC_REM_ACCESS_ERR
            | IBV_WC_REM_OP_ERR => Failure::Refused,
            IBV_WC_WR_FLUSH_ERR => Failure::Flushed,
            _ => Failure::Other,
        })
    }
}

impl Queues {
    /// The most receives that one call posts.
    pub const BATCH: usize = 32;

    /// Makes queues of these sizes, or of the device's largest.
    pub fn new(device: Arc<Device>, capacity: usize, receives: usize) -> io::Result<Self> {
        let (library, context) = (device.library, device.context.get());
        let capacity = capacity.min(device.limits.max_cqe as usize);
        let most_shared = if device.limits.max_srq > 0 { device.limits.max_srq_wr as usize } else { 0 };
        let is_shared = receives.min(most_shared) >= LEAST_SHARED;
        let receives = receives.min(capacity / 2).min(if is_shared { most_shared } else { usize::MAX });
        let mut wanted = ibv_srq_init_attr::default();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (receives as u32, 1);
        // SAFETY: each object is declared, and so dropped, before what it is made from.
        let queues = unsafe {
            let channel =
                Owned::new((library.ibv_create_comp_channel)(context), library.ibv_destroy_comp_channel)?;
            let completions = (library.ibv_create_cq)(context, capacity as c_int, NULL, channel.get(), 0);
            let completions = Owned::new(completions, library.ibv_destroy_cq).map_err(name_the_limit)?;
            let create = || {
                Owned::new(
                    (library.ibv_create_srq)(device.domain.get(), &mut wanted),
                    library.ibv_destroy_srq,
                )
            };
            let shared = is_shared.then(create).transpose().map_err(name_the_limit)?;
            let _descriptor = Foreign::new((*channel.get()).fd);
            Self { capacity, receives, _descriptor, shared, completions, channel, device }
        };
        rustix::fs::fcntl_setfl(&queues, rustix::fs::OFlags::NONBLOCK)?;
        queues.ask_for_event().map(|()| queues)
    }

    #[inline]
    pub fn has_shared_receives(&self) -> bool {
        self.shared.is_some()
    }

    /// How many receives a queue pair can hold if there is no shared queue.
    pub fn own_receives(&self) -> usize {
        OWN_RECEIVES.min(self.device.limits.max_qp_wr as usize)
    }

    /// Polls the completion queue, and returns the number of completions written.
    #[inline]
    pub fn poll(&self, into: &mut [Completion]) -> usize {
        let poll = self.device.operations().poll_cq;
        // SAFETY: the queue exists, and a completion is an `ibv_wc`.
        let count = unsafe { poll(self.completions.get(), into.len() as c_int, into.as_mut_ptr().cast()) };
        if count < 0 {
            self.device.fail("its completion queue cannot be polled".into());
        }
        count.max(0) as usize
    }

    /// Consumes the channel's event, if there is one, and requests the next. The caller must then poll for
    /// completions that came before the request.
    pub fn rearm(&self) {
        let (library, mut queue, mut unused) = (self.device.library, NULL, NULL);
        // SAFETY: the channel exists, and serves one queue, which has one request for an event at a time.
        if unsafe { (library.ibv_get_cq_event)(self.channel.get(), &mut queue, &mut unused) } == 0 {
            // SAFETY: the queue has just had this event.
            unsafe { (library.ibv_ack_cq_events)(queue, 1) };
            // It fails only once the device is gone, and then nothing more completes.
            let _ = self.ask_for_event();
        }
    }

    fn ask_for_event(&self) -> io::Result<()> {
        // SAFETY: the queue exists.
        checked(unsafe { (self.device.operations().req_notify_cq)(self.completions.get(), 0) })
    }

    /// Posts up to [`BATCH`](Self::BATCH) buffers of `len` bytes to the shared queue. Each is an id, and an address with its key.
    ///
    /// # Safety
    /// Nothing else may use a buffer until its completion has been polled, or the queues are gone.
    pub unsafe fn receive(
        &self,
        buffers: impl Iterator<Item = (u64, (u64, u32))>,
        len: u32,
    ) -> io::Result<()> {
        let shared = self.shared.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let post = self.device.operations().post_srq_recv;
        // SAFETY: the chain lives through the call, and the caller leaves the buffers to the adapter.
        with_receives(buffers, len, |first| unsafe { post(shared.get(), first, &mut ptr::null_mut()) })
    }

    pub fn describe(&self, completion: &Completion) -> String {
        // SAFETY: it gives a static C string for any number.
        let status = unsafe { CStr::from_ptr((self.device.library.ibv_wc_status_str)(completion.0.status)) };
        format!("{}, vendor code {:#x}", status.to_string_lossy(), completion.0.vendor_err)
    }
}

/// Gives `post` a chain of receive work requests.
pub(super) fn with_receives(
    buffers: impl Iterator<Item = (u64, (u64, u32))>,
    length: u32,
    post: impl FnOnce(*mut ibv_recv_wr) -> c_int,
) -> io::Result<()> {
    let mut chain = [(ibv_recv_wr::default(), ibv_sge::default()); Queues::BATCH];
    let mut first = ptr::null_mut();
    for ((request, entry), (wr_id, (addr, lkey))) in chain.iter_mut().zip(buffers) {
        *entry = ibv_sge { addr, length, lkey };
        *request = ibv_recv_wr { wr_id, next: first, sg_list: entry, num_sge: 1 };
        first = request;
    }
    checked(post(first))
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }
}
