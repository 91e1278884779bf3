//! Work requests for a send queue.
#![allow(unsafe_code)]

use std::ptr;

use super::abi::*;

/// An atomic on 64 bits, with its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Atomic {
    Add(u64),
    CompareSwap { expected: u64, new: u64 },
}

/// The opcode of a work request. A pair of numbers is a remote address and key.
#[derive(Clone, Copy)]
pub enum Verb {
    Send,
    Write((u64, u32)),
    Read((u64, u32)),
    Atomic((u64, u32), Atomic),
    Bind(bind_mw),
    /// With the key of a window.
    Invalidate(u32),
}

/// The local bytes of a work request.
#[derive(Clone, Copy)]
pub enum Local {
    None,
    /// An address with its local key, and a length.
    Registered((u64, u32), usize),
    /// Two runs, which are copied into the queue as the request is posted, and so need no key. The second may be empty.
    Inline([(*const u8, usize); 2]),
}

/// A work request with its scatter/gather list.
pub struct Request(ibv_send_wr, [ibv_sge; 2]);

// SAFETY: its pointers are only passed on, by a call that is itself unsafe.
unsafe impl Send for Request {}

impl Request {
    #[inline]
    pub fn new(id: u64, verb: Verb, local: Local, is_signalled: bool) -> Self {
        let (mut request, mut entries) = (ibv_send_wr::default(), [ibv_sge::default(); 2]);
        request.opcode = match verb {
            Verb::Send => IBV_WR_SEND,
            Verb::Write((remote_addr, rkey)) | Verb::Read((remote_addr, rkey)) => {
                request.wr.rdma = rdma { remote_addr, rkey };
                if let Verb::Write(_) = verb { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ }
            }
            Verb::Atomic((remote_addr, rkey), Atomic::Add(compare_add)) => {
                request.wr.atomic = atomic { remote_addr, compare_add, swap: 0, rkey };
                IBV_WR_ATOMIC_FETCH_AND_ADD
            }
            Verb::Atomic((remote_addr, rkey), Atomic::CompareSwap { expected, new }) => {
                request.wr.atomic = atomic { remote_addr, compare_add: expected, swap: new, rkey };
                IBV_WR_ATOMIC_CMP_AND_SWP
            }
            Verb::Bind(bind) => {
                request.bind_mw = bind;
                IBV_WR_BIND_MW
            }
            Verb::Invalidate(key) => {
                request.invalidate_rkey = key;
                IBV_WR_LOCAL_INV
            }
        };
        match local {
            Local::None => {}
            Local::Registered((addr, lkey), len) => {
                (request.num_sge, entries[0]) = (1, ibv_sge { addr, length: len as u32, lkey });
            }
            Local::Inline(runs) => {
                let entry = |(start, len): (*const u8, usize)| ibv_sge {
                    addr: start.expose_provenance() as u64,
                    length: len as u32,
                    lkey: 0,
                };
                (request.num_sge, entries) = (1 + i32::from(runs[1].1 != 0), runs.map(entry));
                request.send_flags = IBV_SEND_INLINE;
            }
        }
        request.wr_id = id;
        request.send_flags |= if is_signalled { IBV_SEND_SIGNALED } else { 0 };
        Self(request, entries)
    }

    pub fn signal(&mut self) {
        self.0.send_flags |= IBV_SEND_SIGNALED;
    }

    /// Makes it wait for the earlier reads.
    pub fn fence(&mut self) {
        self.0.send_flags |= IBV_SEND_FENCE;
    }

    /// Links requests into a list, and returns its head.
    #[inline]
    pub(super) fn link(chain: &mut [Self]) -> *mut ibv_send_wr {
        let mut first = ptr::null_mut();
        for Self(request, entries) in chain.iter_mut().rev() {
            (request.next, request.sg_list) = (first, entries.as_mut_ptr());
            first = request;
        }
        first
    }
}
