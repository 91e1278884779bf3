//! Accesses that this processor makes itself: in a peer's mapped region, or in a region of its own.
//!
//! Any access that fails a check here is sent as frames, so that only the target decides on refusals.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use crate::{
    error::{Error, Result},
    link::MappingEvents,
    memory::{Layout, Source, Span, racy_copy},
    message::Endpoint,
    os,
    protocol::{Engine, peer::Peer},
    region::{self, Key, KeyTable, Mappings, Remote, Rights, add_to_counter},
    wire::{access::Action, frame::Reason},
};

/// A longer copy is made in slices of this size, between which the engine does its other work.
pub const SLICE: usize = 1 << 20;

/// A put or a get that is made directly, and how far it has come.
pub struct LongCopy {
    pub remote: Remote,
    pub local: Span,
    pub is_put: bool,
    pub progress: CopyProgress,
}

/// How far a direct access has come, across the parts of its target layout.
#[derive(Clone, Copy, Default)]
pub struct CopyProgress {
    part: usize,
    /// The bytes of the parts before that one.
    before: usize,
    done: usize,
}

/// Where a direct access looks up its keys.
#[derive(Clone, Copy)]
enum Memory<'a> {
    Mapped(&'a Mappings),
    Own(&'a KeyTable),
}

impl Memory<'_> {
    #[inline]
    fn locate(self, key: Key, offset: usize, len: usize, right: Rights) -> Option<*mut u8> {
        match self {
            Self::Mapped(mappings) => mappings.locate(key, offset, len),
            Self::Own(table) => table.locate(key, offset, len, right).ok(),
        }
    }

    #[inline]
    fn span(self, (key, layout): &(u64, Layout), right: Rights) -> Option<Span> {
        let base = self.locate(Key::from_bits(*key), 0, layout.extent(), right)?;
        // SAFETY: the layout lies in a region, and the span is used only while `self` keeps that in reach.
        Some(unsafe { Span::laid_out(base, layout) }.in_region())
    }

    #[inline]
    fn counter(self, (key, offset): (Key, usize)) -> Option<*mut u8> {
        self.locate(key, offset, region::LocalCounter::LEN, Rights::ATOMIC)
            .filter(|at| at.addr().is_multiple_of(8))
    }
}

/// What an access asks for, apart from where it goes.
#[derive(Clone, Copy)]
pub struct RmaOp<'a> {
    pub action: Action,
    pub is_put: bool,
    pub local: &'a Span,
    pub operands: &'a Span,
}

impl RmaOp<'_> {
    /// Does up to `limit` more bytes. At the start it checks everything, so a refusal leaves no trace.
    #[inline]
    fn run(
        self,
        memory: Memory<'_>,
        parts: &[(u64, Layout)],
        progress: &mut CopyProgress,
        limit: usize,
        scratch: &mut Vec<u8>,
    ) -> Option<()> {
        let right = self.action.right(self.is_put);
        let size = self.action.number().map_or(1, |number| number.size());
        let usable = |part| memory.span(part, right).filter(|span| size == 1 || span.is_aligned(size));
        if progress.done == 0 && !parts.iter().skip(1).all(|part| usable(part).is_some()) {
            return None;
        }
        let end = self.local.len().min(progress.done.saturating_add(limit));
        while let Some(part) = parts.get(progress.part) {
            let (far, at) = (usable(part)?, progress.done - progress.before);
            let len = (far.len() - at).min(end - progress.done);
            match (self.action, self.is_put) {
                (Action::Copy, true) => self.local.copy_into(progress.done, len, &far, at),
                (Action::Copy, false) => far.copy_into(at, len, self.local, progress.done),
                (Action::Combine(operation, number), true) => {
                    for done in (0..len).step_by(region::MAX_FETCH) {
                        let len = region::MAX_FETCH.min(len - done);
                        scratch.clear();
                        Source::Part { span: self.local, from: progress.done + done, len }.append_to(scratch);
                        // SAFETY: the span is shared and aligned, and all positions are multiples of the size.
                        unsafe { region::combine(&far, at + done, operation, number, scratch) };
                    }
                }
                _ if parts.len() > 1 => return None,
                _ => {
                    // SAFETY: the span is shared and aligned.
                    unsafe { region::fetch(&far, self.action, Source::whole(self.operands), scratch) };
                    self.local.write(0, scratch[..].into());
                }
            }
            if !self.is_put {
                // What was read after a revocation may be anything.
                fence(Ordering::Acquire);
                memory.locate(Key::from_bits(part.0), 0, 0, right)?;
            }
            progress.done += len;
            if at + len < far.len() {
                break;
            }
            (progress.part, progress.before) = (progress.part + 1, progress.done);
        }
        Some(())
    }
}

impl Engine {
    /// The peer, if nothing but a missing mapping can keep this access from being made at once.
    #[inline(always)]
    fn plain_peer(&mut self, remote: &Remote) -> Option<&mut Peer> {
        self.peers.get_mut(remote.peer.slot()).filter(|peer| {
            peer.endpoint == remote.peer
                && peer.rma_initiator.fenced <= peer.rma_initiator.flushed
                && remote.is_plain()
        })
    }

    /// The address of a plain remote's bytes, if they are mapped here. It is valid until the next call.
    #[inline(always)]
    pub fn locate_now(&mut self, remote: &Remote, len: usize, is_put: bool) -> Option<*mut u8> {
        let peer = self.plain_peer(remote)?;
        let at = peer.rma_initiator.mappings.locate(remote.key, remote.offset, len)?;
        peer.counters.count(is_put, len);
        Some(at)
    }

    /// True if the put has landed.
    #[inline(always)]
    pub fn put_mapped(&mut self, remote: &Remote, bytes: &[u8]) -> bool {
        let Some(to) = self.locate_now(remote, bytes.len(), true) else { return false };
        // SAFETY: the bytes lie in a mapping.
        unsafe { racy_copy(bytes.as_ptr(), to, bytes.len()) };
        fence(Ordering::Release);
        true
    }

    /// True if the get has landed.
    #[inline(always)]
    pub fn get_mapped(&mut self, remote: &Remote, bytes: &mut [u8]) -> bool {
        let Some(peer) = self.plain_peer(remote) else { return false };
        let has_landed = peer.rma_initiator.mappings.read(remote.key, remote.offset, bytes);
        if has_landed {
            peer.counters.count(false, bytes.len());
        }
        has_landed
    }

    pub(super) fn may_go_directly(&self, slot: usize) -> bool {
        let peer = &self.peers[slot];
        peer.rma_initiator.fenced <= peer.rma_initiator.flushed && peer.link.is_unbuffered()
    }

    /// Does up to `limit` more bytes of an access, and updates its counters. False if it cannot be done here.
    pub(super) fn go_directly(
        &mut self,
        remote: &Remote,
        rma_op: RmaOp<'_>,
        progress: &mut CopyProgress,
        limit: usize,
    ) -> bool {
        let peer = &mut self.peers[remote.peer.slot()];
        let table = peer.rma_initiator.is_own.then(|| self.regions.read());
        let memory = table.as_deref().map_or(Memory::Mapped(&peer.rma_initiator.mappings), Memory::Own);
        let counter = match remote.counter.map(|counter| memory.counter(counter)) {
            Some(None) => return false,
            counter => counter.flatten(),
        };
        let plain = [(remote.key.to_bits(), Layout::contiguous(remote.offset, rma_op.local.len()))];
        let (parts, before) =
            (remote.spread.as_ref().map_or(&plain[..], |spread| &spread.parts), progress.done);
        if rma_op.run(memory, parts, progress, limit, &mut self.scratch).is_none() {
            return false;
        }
        fence(Ordering::AcqRel);
        let moved = (progress.done - before) as u64;
        // SAFETY: the counter was located and is aligned.
        if counter.is_some_and(|at| unsafe { add_to_counter(at, moved) }) {
            if peer.rma_initiator.is_own {
                self.regions.wake_sleepers()
            } else {
                peer.link.report_moved_counter()
            }
        }
        remote.local_counter.as_ref().inspect(|local_counter| local_counter.add(moved));
        if before == 0 {
            peer.counters.count(rma_op.is_put, rma_op.local.len());
        }
        true
    }

    /// Copies one more slice. True if that was the last.
    pub(in crate::protocol) fn continue_copy(&mut self, copy: &mut LongCopy) -> Result<bool> {
        self.reactor.activity += 1;
        // A slice lasts thousands of ordinary turns, so deadlines and lost peers are checked after each.
        self.reactor.expect_events();
        let rma_op =
            RmaOp { action: Action::Copy, is_put: copy.is_put, local: &copy.local, operands: &Span::EMPTY };
        if self.go_directly(&copy.remote, rma_op, &mut copy.progress, SLICE) {
            return Ok(copy.progress.done == copy.local.len());
        }
        Err(self.revoked_midway(copy.remote.peer))
    }

    pub(in crate::protocol) fn revoked_midway(&self, peer: Endpoint) -> Error {
        match self.slot_of(peer) {
            Ok(slot) if !self.peers[slot].has_ended() => self.refusal(slot, Reason::StaleKey, 0),
            _ => self.loss_of_claim(peer),
        }
    }

    pub(in crate::protocol) fn take_mapping_events(&mut self, slot: usize, events: MappingEvents) {
        let peer = &mut self.peers[slot];
        if let Some(Err(cause)) = events.region.map(|file| peer.rma_initiator.mappings.add(file?)) {
            if os::is_descriptor_limit(&cause) {
                peer.link.report_lost_region();
            }
            os::log!(debug, peer = peer.label(), "cannot map a region: {}", os::describe(&cause));
        }
        if events.has_lost_region {
            peer.rma_target.offered.clear();
        }
        if events.has_moved_counter {
            self.regions.wake_sleepers();
        }
    }
}
