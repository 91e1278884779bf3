//! The functions of `fi_rma`. A write completes once it is in the target's memory, which satisfies every
//! completion level that the provider offers.

use lanewire::{Envelope, Key, Remote};

use super::{
    Endpoint, NOTICE_OF_ATOMIC, NOTICES, State,
    calls::{Context, Descriptor},
    report::Operation,
    send::{Pieces, check_flags, data_if_flagged, total_len},
};
use crate::{
    abi::*,
    boundary::{Outcome, list, require, table},
    info::MAX_PIECES,
    memory::region_of,
};

pub const TABLE: &fi_ops_rma = table!(fi_ops_rma {
    read: read,
    readv: read_list,
    readmsg: read_message,
    write: write,
    writev: write_list,
    writemsg: write_message,
    inject: inject,
    writedata: write_data,
    injectdata: inject_data
});

/// The remote address of a one-sided operation, and how its completion is reported.
#[derive(Clone, Copy)]
pub struct Target {
    pub peer: u64,
    pub offset: u64,
    pub key: u64,
    pub data: Option<u64>,
    /// `None` stands for the endpoint's defaults.
    pub flags: Option<u64>,
    /// An injected operation has none, and gets an entry only if it fails.
    pub context: Option<Context>,
}

impl Target {
    pub fn new(peer: u64, offset: u64, key: u64, context: Context) -> Self {
        Self { peer, offset, key, data: None, flags: None, context: Some(context) }
    }

    pub fn injected(peer: u64, offset: u64, key: u64) -> Self {
        Self { peer, offset, key, data: None, flags: Some(FI_INJECT), context: None }
    }

    /// For the calls that take flags.
    pub fn flagged(self, data: u64, flags: u64) -> Outcome<Self> {
        check_flags(flags).map(|()| Self { data: data_if_flagged(data, flags), flags: Some(flags), ..self })
    }
}

impl State {
    /// Resolves the target of an access of `len` bytes. Also returns its completion record and the flags that
    /// apply.
    pub(super) fn resolve_target(
        &mut self,
        target: Target,
        kind: u64,
        len: usize,
    ) -> Outcome<(Remote, Operation, u64)> {
        let flags = target.flags.unwrap_or(self.transmit_flags);
        let peer = self.peers.get(target.peer, &mut self.worker)?;
        let mut remote = Remote::at(peer, Key::from_bits(target.key), target.offset as usize);
        if let Some(data) = target.data {
            require(kind & FI_WRITE != 0, FI_EBADFLAGS)?;
            let tag = len as u64 | if kind & FI_ATOMIC == 0 { 0 } else { NOTICE_OF_ATOMIC };
            remote = remote.notice(Envelope::tag(tag).channel(NOTICES).data(data));
        }
        let operation = match target.context {
            Some(context) => self.bindings.outbound(kind, flags, context),
            None => Operation::unreported(kind),
        };
        Ok((remote, operation, flags))
    }

    /// # Safety
    /// The buffers must stay writable until the read completes.
    unsafe fn read(&mut self, target: Target, (list, region): (&[iovec], u32)) -> Outcome {
        let (remote, operation, _) = self.resolve_target(target, FI_RMA | FI_READ, total_len(list))?;
        let token = self.pending.token();
        // SAFETY: the caller guarantees that the buffers are valid.
        let started = unsafe {
            self.worker.raw().within(region).get(&remote, Pieces::new(list, |start| start).as_slice(), token)
        };
        self.track(operation, started, None)
    }

    /// # Safety
    /// As for [`send`](Self::send).
    unsafe fn write(&mut self, target: Target, (list, region): (&[iovec], u32)) -> Outcome {
        let (remote, operation, flags) = self.resolve_target(target, FI_RMA | FI_WRITE, total_len(list))?;
        // SAFETY: the caller guarantees that the buffers are valid, and a copy is kept until the write
        // completes.
        unsafe {
            let ((pieces, copy), token) =
                (self.outgoing(list, flags, total_len(list))?, self.pending.token());
            let region = if copy.is_none() { region } else { 0 };
            let started = self.worker.raw().within(region).put(&remote, pieces.as_slice(), token);
            self.track(operation, started, copy)
        }
    }
}

/// # Safety
/// The lists must be as long as the call says.
unsafe fn unpack(call: &fi_msg_rma, flags: u64) -> Outcome<(Target, &[iovec])> {
    // SAFETY: the caller guarantees that the lists are valid.
    let (iovs, places) = unsafe {
        (list(call.msg_iov, call.iov_count, MAX_PIECES)?, list(call.rma_iov, call.rma_iov_count, 1)?)
    };
    let place = places.first().filter(|place| place.len >= total_len(iovs)).ok_or(FI_EINVAL)?;
    Ok((Target::new(call.addr, place.addr, place.key, call.context).flagged(call.data, flags)?, iovs))
}

unsafe extern "C" fn read(
    endpoint: &Endpoint,
    buffer: *mut u8,
    len: usize,
    descriptor: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.read(
            Target::new(peer, offset, key, context),
            (&[iovec::new(buffer, len)], region_of(descriptor)),
        )
    })
}

unsafe extern "C" fn read_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.read(Target::new(peer, offset, key, context), (list(iovs, count, MAX_PIECES)?, 0))
    })
}

unsafe extern "C" fn read_message(endpoint: &Endpoint, call: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        unpack(call, flags).and_then(|(target, iovs)| state.read(target, (iovs, 0)))
    })
}

unsafe extern "C" fn write(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.write(
            Target::new(peer, offset, key, context),
            (&[iovec::new(buffer, len)], region_of(descriptor)),
        )
    })
}

unsafe extern "C" fn write_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.write(Target::new(peer, offset, key, context), (list(iovs, count, MAX_PIECES)?, 0))
    })
}

unsafe extern "C" fn write_message(endpoint: &Endpoint, call: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        unpack(call, flags).and_then(|(target, iovs)| state.write(target, (iovs, 0)))
    })
}

unsafe extern "C" fn write_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
    context: Context,
) -> isize {
    let target = Target { data: Some(data), ..Target::new(peer, offset, key, context) };
    // SAFETY: the crate's contract.
    endpoint
        .start(|state| unsafe { state.write(target, (&[iovec::new(buffer, len)], region_of(descriptor))) })
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.write(Target::injected(peer, offset, key), (&[iovec::new(buffer, len)], 0))
    })
}

unsafe extern "C" fn inject_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    let target = Target { data: Some(data), ..Target::injected(peer, offset, key) };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe { state.write(target, (&[iovec::new(buffer, len)], 0)) })
}
