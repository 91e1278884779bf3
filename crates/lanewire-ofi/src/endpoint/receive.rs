//! Receiving messages: plain receives, `FI_MULTI_RECV`, and peek and claim.

use std::{ffi::c_void, ptr};

use lanewire::{
    Filter,
    raw::{Packed, detects_device_memory, is_device_memory},
};

use super::{
    NOTICE_OF_ATOMIC, NOTICES, State, TAGGED, UNTAGGED,
    report::Operation,
    send::{Pieces, total_len},
};
use crate::{
    abi::*,
    boundary::{Outcome, into_code, require},
};

/// The token of the zero-length multi-receive buffer that receives every notice of remote CQ data.
const NOTICE_TOKEN: u64 = u64::MAX;

/// What a tagged receive matches.
#[derive(Clone, Copy)]
pub struct TagMatch {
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
    fn tagged_filter(&mut self, wanted: TagMatch) -> Outcome<Filter> {
        self.filter(Filter::tag(wanted.tag).mask(!wanted.ignore).channel(TAGGED), wanted.from)
    }

    #[inline(always)]
    fn receive_operation(&self, kind: u64, list: &[iovec], flags: u64, context: *mut c_void) -> Operation {
        let buffer = list.first().map_or(ptr::null_mut(), |iov| iov.iov_base);
        self.bindings.inbound(FI_RECV | kind, flags, context, buffer, total_len(list))
    }

    /// # Safety
    /// The buffers must stay writable until the receive completes.
    #[inline(always)]
    unsafe fn post(
        &mut self,
        filter: Filter,
        (list, region): (&[iovec], u32),
        operation: Operation,
    ) -> Outcome {
        let (token, mut raw) = (self.pending.token(), self.worker.raw());
        // SAFETY: the caller guarantees that the buffers are valid.
        let started = unsafe {
            match list {
                [iov] if region == 0 && !detects_device_memory() => {
                    raw.recv(filter, iov.iov_base, iov.iov_len, token)
                }
                _ => {
                    raw.within(region).recv_pieces(filter, Pieces::new(list, |start| start).as_slice(), token)
                }
            }
        };
        self.track(operation, started, None)
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub(super) unsafe fn receive_tagged(
        &mut self,
        wanted: TagMatch,
        (list, region): (&[iovec], u32),
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let filter = self.tagged_filter(wanted)?;
        // SAFETY: the caller guarantees that the buffers are valid.
        unsafe { self.post(filter, (list, region), self.receive_operation(FI_TAGGED, list, flags, context)) }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline]
    pub(super) unsafe fn receive_untagged(
        &mut self,
        from: u64,
        (list, region): (&[iovec], u32),
        flags: u64,
        context: *mut c_void,
    ) -> Outcome {
        let filter = self.filter(Filter::tag(0).channel(UNTAGGED), from)?;
        let (operation, token) = (
            self.receive_operation(FI_MSG | flags & FI_MULTI_RECV, list, flags, context),
            self.pending.token(),
        );
        // SAFETY: the caller guarantees that the buffers are valid, and the token stays taken until the
        // buffer's last event.
        unsafe {
            if flags & FI_MULTI_RECV != 0 {
                let [iov] = list else { return Err(FI_EINVAL) };
                if is_device_memory(iov.iov_base) {
                    lanewire_ffi::print(&"a buffer for FI_MULTI_RECV must lie in host memory");
                    return Err(FI_ENOSYS);
                }
                self.multi_receive.post(filter, iov.iov_base, iov.iov_len, self.min_multi_receive, token);
            } else if self.multi_receive_count == 0 {
                return self.post(filter, (list, region), operation);
            } else {
                // This receive must not overtake the multi-receive buffers that were posted before it.
                let pieces = Pieces::new(list, |start| start);
                self.multi_receive.post_single(filter, pieces.as_slice(), token).map_err(into_code)?;
            }
        }
        self.pending.insert(operation, None);
        self.multi_receive_count += 1;
        self.idle_polls.reset();
        Ok(())
    }

    /// `FI_PEEK`. It always generates an entry, even under selective completion.
    pub(super) fn peek(&mut self, wanted: TagMatch, flags: u64, context: *mut c_void) -> Outcome {
        let is_claiming = flags & FI_CLAIM != 0 && flags & FI_DISCARD == 0;
        require(
            !is_claiming || !(context.is_null() || self.claims.contains_key(&context.addr())),
            FI_EINVAL,
        )?;
        let (filter, operation) = (
            self.tagged_filter(wanted)?,
            self.receive_operation(FI_TAGGED | FI_PEEK, &[], FI_COMPLETION, context),
        );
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
                return self.track(
                    Operation { flags: operation.flags | FI_DISCARD, ..operation },
                    started,
                    None,
                );
            }
            Ok(Some((status, claim))) => {
                self.claims.extend(claim.map(|claim| (context.addr(), claim)));
                self.bindings.received(&operation, &status);
                self.idle_polls.reset();
            }
            Ok(None) => {
                // A program may wait by peeking alone. Each peek leaves an entry, and reading a queue that
                // has entries makes no progress, so make it here.
                self.poll()?;
                self.bindings.fail_with_code(&operation, FI_ENOMSG);
            }
            Err(error) => return self.report_failure(operation, error),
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
        let (operation, token) = (
            self.receive_operation(FI_TAGGED | flags & FI_DISCARD, list, flags, context),
            self.pending.token(),
        );
        let pieces = Pieces::new(list, |start| start);
        // SAFETY: the caller guarantees that the buffers are valid.
        let started = unsafe { self.worker.raw().recv_claimed_pieces(claim, pieces.as_slice(), token) };
        self.track(operation, started, None)
    }

    pub(super) fn await_notices(&mut self) {
        // SAFETY: there are no bytes.
        unsafe {
            self.multi_receive.post(Filter::any().channel(NOTICES), ptr::null_mut(), 0, 0, NOTICE_TOKEN)
        };
    }

    /// Reports the completions of the multi-receive buffers. True if there were any.
    #[inline(never)]
    pub(super) fn poll_multi_receive(&mut self) -> Outcome<bool> {
        let mut has_progressed = false;
        while let Some(packed) = self.multi_receive.poll(&mut self.worker.raw()).map_err(into_code)? {
            has_progressed = true;
            match (packed.token, &packed.result) {
                (NOTICE_TOKEN, Some(Ok(notice))) => {
                    let (len, data) =
                        ((notice.tag() & !NOTICE_OF_ATOMIC) as usize, notice.data().unwrap_or(0));
                    let kind = if notice.tag() & NOTICE_OF_ATOMIC == 0 { FI_RMA } else { FI_ATOMIC };
                    let flags = kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
                    let fields = fi_cq_tagged_entry { flags, len, data, ..Default::default() };
                    self.bindings.push_inbound(fields, Some(notice.source()));
                }
                // Only a peer that is not this provider sends a notice with a payload.
                (NOTICE_TOKEN, _) => {}
                _ => self.report_packed(packed),
            }
        }
        Ok(has_progressed)
    }

    fn report_packed(&mut self, packed: Packed) {
        let mut operation = self.pending.get(packed.token);
        (operation.buffer, operation.room) =
            (operation.buffer.wrapping_add(packed.offset), operation.room - packed.offset);
        if packed.is_last {
            self.pending.remove(packed.token);
            self.multi_receive_count -= 1;
        } else {
            operation.flags &= !FI_MULTI_RECV;
        }
        // The program must learn that the buffer is free, even if it wants no other completion.
        if operation.flags & FI_MULTI_RECV != 0 {
            operation.flags |= FI_COMPLETION;
        }
        match packed.result {
            Some(result) => self.bindings.finish(&operation, result),
            None => {
                let fields = fi_cq_tagged_entry {
                    op_context: operation.context,
                    flags: FI_MULTI_RECV,
                    ..Default::default()
                };
                self.bindings.push_inbound(fields, None);
            }
        }
    }
}
