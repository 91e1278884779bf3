//! Receiving messages: into a buffer of their own, into a shared one, or after a peek.

use std::{ffi::c_void, ptr};

use lanewire::{Filter, raw::Packed};

use super::{
    NOTICE_OF_ATOMIC, NOTICES, State, TAGGED, UNTAGGED,
    report::Operation,
    send::{Pieces, total_len},
};
use crate::{
    abi::*,
    boundary::{Outcome, into_code, require},
};

/// The token of the empty buffer that takes every notice.
const NOTICE_TOKEN: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Wanted {
    pub from: u64,
    pub tag: u64,
    pub ignore: u64,
}

impl State {
    #[inline(always)]
    fn filter(&mut self, filter: Filter, from: u64) -> Outcome<Filter> {
        if from == FI_ADDR_UNSPEC || self.capabilities & FI_DIRECTED_RECV == 0 {
            return Ok(filter);
        }
        Ok(filter.source(self.peers.get(from, &mut self.worker)?))
    }

    #[inline(always)]
    fn tagged_filter(&mut self, wanted: Wanted) -> Outcome<Filter> {
        self.filter(Filter::tag(wanted.tag).mask(!wanted.ignore).channel(TAGGED), wanted.from)
    }

    #[inline(always)]
    fn receipt(&self, kind: u64, list: &[iovec], flags: u64, context: *mut c_void) -> Operation {
        let buffer = list.first().map_or(ptr::null_mut(), |run| run.iov_base);
        self.outlets.inbound(FI_RECV | kind, flags, context, buffer, total_len(list))
    }

    /// # Safety
    /// The runs must stay writable until the receive completes.
    #[inline(always)]
    unsafe fn post(&mut self, filter: Filter, list: &[iovec], operation: Operation) -> Outcome {
        let (token, mut raw) = (self.pending.token(), self.worker.raw());
        // SAFETY: the caller vouches for the runs.
        let started = unsafe {
            match list {
                [run] => raw.recv(filter, run.iov_base, run.iov_len, token),
                _ => raw.recv_pieces(filter, Pieces::new(list, |start| start).as_slice(), token),
            }
        };
        self.book(operation, started, None)
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub(super) unsafe fn receive_tagged(
        &mut self,
        wanted: Wanted,
        list: &[iovec],
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let filter = self.tagged_filter(wanted)?;
        // SAFETY: the caller vouches for the runs.
        unsafe { self.post(filter, list, self.receipt(FI_TAGGED, list, flags, context)) }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline]
    pub(super) unsafe fn receive_untagged(
        &mut self,
        from: u64,
        list: &[iovec],
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let filter = self.filter(Filter::tag(0).channel(UNTAGGED), from)?;
        let (operation, token) =
            (self.receipt(FI_MSG | flags & FI_MULTI_RECV, list, flags, context), self.pending.token());
        // SAFETY: the caller vouches for the runs, and the token stays taken until the buffer's last event.
        unsafe {
            if flags & FI_MULTI_RECV != 0 {
                let [run] = list else { return Err(FI_EINVAL) };
                self.buffers.post(filter, run.iov_base, run.iov_len, self.min_multi_receive, token);
            } else if self.buffered == 0 {
                return self.post(filter, list, operation);
            } else {
                // It must not overtake the shared buffers that were posted before it.
                let pieces = Pieces::new(list, |start| start);
                self.buffers.post_single(filter, pieces.as_slice(), token).map_err(into_code)?;
            }
        }
        self.pending.insert(operation, None);
        (self.buffered, self.idle_polls) = (self.buffered + 1, 0);
        Ok(())
    }

    /// A peek is always answered, even on an endpoint with selective completion.
    pub(super) fn peek(&mut self, wanted: Wanted, flags: u64, context: *mut c_void) -> Outcome {
        let is_claiming = flags & FI_CLAIM != 0 && flags & FI_DISCARD == 0;
        require(
            !is_claiming || !(context.is_null() || self.claims.contains_key(&context.addr())),
            FI_EINVAL,
        )?;
        let (filter, operation) =
            (self.tagged_filter(wanted)?, self.receipt(FI_TAGGED | FI_PEEK, &[], FI_COMPLETION, context));
        let found = if flags & (FI_CLAIM | FI_DISCARD) == 0 {
            self.worker.try_probe(filter).map(|found| found.map(|status| (status, None)))
        } else {
            self.worker.try_claim(filter).map(|found| found.map(|claim| (claim.status(), Some(claim))))
        };
        match found {
            Ok(Some((_, Some(claim)))) if !is_claiming => {
                let token = self.pending.token();
                // SAFETY: there are no bytes.
                let started = unsafe { self.worker.raw().recv_claimed_pieces(claim, &[], token) };
                return self.book(
                    Operation { flags: operation.flags | FI_DISCARD, ..operation },
                    started,
                    None,
                );
            }
            Ok(Some((status, claim))) => {
                self.claims.extend(claim.map(|claim| (context.addr(), claim)));
                self.outlets.received(&operation, &status);
                self.idle_polls = 0;
            }
            Ok(None) => {
                // A program may wait by peeking alone, and each answer keeps its queue from making progress.
                self.poll()?;
                self.outlets.refuse(&operation, FI_ENOMSG);
            }
            Err(error) => return self.book_failure(operation, error),
        }
        Ok(())
    }

    /// # Safety
    /// As for [`post`](Self::post).
    pub(super) unsafe fn receive_claimed(
        &mut self,
        list: &[iovec],
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let claim = self.claims.remove(&context.addr()).ok_or(FI_EINVAL)?;
        let list = if flags & FI_DISCARD == 0 { list } else { &[] };
        let (operation, token) =
            (self.receipt(FI_TAGGED | flags & FI_DISCARD, list, flags, context), self.pending.token());
        let pieces = Pieces::new(list, |start| start);
        // SAFETY: the caller vouches for the runs.
        let started = unsafe { self.worker.raw().recv_claimed_pieces(claim, pieces.as_slice(), token) };
        self.book(operation, started, None)
    }

    pub(super) fn await_notices(&mut self) {
        // SAFETY: there are no bytes.
        unsafe { self.buffers.post(Filter::any().channel(NOTICES), ptr::null_mut(), 0, 0, NOTICE_TOKEN) };
    }

    /// Reports what has happened to the shared buffers. True if anything has.
    #[inline(never)]
    pub(super) fn empty_buffers(&mut self) -> Outcome<bool> {
        let mut has_moved = false;
        while let Some(packed) = self.buffers.poll(&mut self.worker.raw()).map_err(into_code)? {
            has_moved = true;
            match (packed.token, &packed.result) {
                (NOTICE_TOKEN, Some(Ok(notice))) => {
                    let (len, data) =
                        ((notice.tag() & !NOTICE_OF_ATOMIC) as usize, notice.data().unwrap_or(0));
                    let kind = if notice.tag() & NOTICE_OF_ATOMIC == 0 { FI_RMA } else { FI_ATOMIC };
                    let flags = kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
                    let fields = fi_cq_tagged_entry { flags, len, data, ..Default::default() };
                    self.outlets.push_inbound(fields, Some(notice.source()));
                }
                // Only a peer that is not this provider sends a notice with a payload.
                (NOTICE_TOKEN, _) => {}
                _ => self.report_packed(packed),
            }
        }
        Ok(has_moved)
    }

    fn report_packed(&mut self, packed: Packed) {
        let mut operation = self.pending.get(packed.token);
        (operation.buffer, operation.room) =
            (operation.buffer.wrapping_add(packed.offset), operation.room - packed.offset);
        if packed.is_last {
            self.pending.remove(packed.token);
            self.buffered -= 1;
        } else {
            operation.flags &= !FI_MULTI_RECV;
        }
        // The program must learn that the buffer is free, even if it wants no other completion.
        if operation.flags & FI_MULTI_RECV != 0 {
            operation.flags |= FI_COMPLETION;
        }
        match packed.result {
            Some(result) => self.outlets.finish(&operation, result),
            None => {
                let fields = fi_cq_tagged_entry {
                    op_context: operation.context,
                    flags: FI_MULTI_RECV,
                    ..Default::default()
                };
                self.outlets.push_inbound(fields, None);
            }
        }
    }
}
