//! Accesses that this processor makes itself: in a peer's mapped region, or in a region of its own.
//!
//! Any access that fails a check here is sent as frames, so that only the target decides on refusals.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    sync::atomic::{Ordering, fence},
};

use crate::{
    error::Error,
    memory::{Layout, Source, Span, racy_copy},
    protocol::{
        core::Core,
        ops::{OpId, Phase},
        peer::{Peer, PerPeer},
        send::Outbound,
    },
    region::{self, Key, KeyTable, Mappings, Mark, Remote, Rights, Written, add_to_counter},
    wire::{access::Action, frame::Reason},
};

/// A longer copy is made in slices of this size, between which the engine does its other work.
const SLICE: usize = 1 << 20;
/// An access that ends within its call checks its keys again after this many bytes, so that a revocation waits briefly.
const BLOCKING_SLICE: usize = 16 << 20;

/// A put or a get that is made directly, and how far it has come.
struct LongCopy {
    op: usize,
    remote: Remote,
    local: Span,
    is_put: bool,
    progress: CopyProgress,
}

/// How far a direct access has come, across the parts of its target layout.
#[derive(Clone, Copy, Default)]
struct CopyProgress {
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

impl<'a> Memory<'a> {
    /// The bytes may be written for as long as the mark lives.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate(
        self,
        written: Written,
        key: Key,
        offset: usize,
        len: usize,
        right: Rights,
    ) -> Option<(*mut u8, Option<Mark<'a>>)> {
        match self {
            Self::Mapped(mappings) if right == Rights::READ => {
                Some((mappings.locate(key, offset, len)?, None))
            }
            Self::Mapped(mappings) => {
                mappings.begin_write(written, key, offset, len).map(|(at, mark)| (at, Some(mark)))
            }
            Self::Own(table) if !table.kind(key).is_region() => None,
            Self::Own(table) => Some((table.locate(key, offset, len, right).ok()?, None)),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn span(self, (key, layout): &(u64, Layout), right: Rights) -> Option<(Span, Option<Mark<'a>>)> {
        let (base, mark) = self.locate(Written::Data, Key::from_bits(*key), 0, layout.extent(), right)?;
        // SAFETY: the layout lies in a region, and the span is used only while `self` keeps that in reach.
        Some((unsafe { Span::laid_out(base, layout) }.in_region(), mark))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn counter(self, (key, offset): (Key, usize)) -> Option<(*mut u8, Option<Mark<'a>>)> {
        self.locate(Written::Counter, key, offset, region::LocalCounter::LEN, Rights::ATOMIC)
            .filter(|(at, _)| at.addr().is_multiple_of(8))
    }
}

/// An access, with its local bytes.
#[derive(Clone, Copy)]
pub struct RmaOp<'a> {
    pub remote: &'a Remote,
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
        let usable = |part| memory.span(part, right).filter(|(span, _)| size == 1 || span.is_aligned(size));
        if progress.done == 0 && !parts.iter().skip(1).all(|part| usable(part).is_some()) {
            return None;
        }
        let end = self.local.len().min(progress.done.saturating_add(limit));
        while let Some(part) = parts.get(progress.part) {
            let ((far, _mark), at) = (usable(part)?, progress.done - progress.before);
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
            if right == Rights::READ {
                // What was read after a revocation may be anything.
                fence(Ordering::Acquire);
                memory.locate(Written::Data, Key::from_bits(part.0), 0, 0, right)?;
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

/// The peer, if nothing but a missing mapping can keep this access from being made at once.
#[inline(always)]
fn plain_peer<'a>(core: &'a mut Core, remote: &Remote) -> Option<&'a mut Peer> {
    let peer = core.peers.get_mut(remote.peer.slot());
    peer.filter(|peer| peer.endpoint == remote.peer && !peer.accesses.is_fenced() && remote.is_plain())
}

/// Calls `write` with the address of a plain remote's bytes, if they are mapped here.
#[inline(always)]
pub fn write_mapped<R>(
    core: &mut Core,
    remote: &Remote,
    len: usize,
    write: impl FnOnce(*mut u8) -> R,
) -> Option<R> {
    let peer = plain_peer(core, remote)?;
    let (at, _mark) = peer.accesses.mappings.begin_write(Written::Data, remote.key, remote.offset, len)?;
    peer.counters.count_access(true, len);
    Some(write(at))
}

/// True if the put has landed.
#[inline(always)]
pub fn put_mapped(core: &mut Core, remote: &Remote, bytes: &[u8]) -> bool {
    // SAFETY: the bytes lie in a mapping.
    let copy = |to| unsafe { racy_copy(bytes.as_ptr(), to, bytes.len()) };
    let has_landed = bytes.len() <= BLOCKING_SLICE && write_mapped(core, remote, bytes.len(), copy).is_some();
    fence(Ordering::Release);
    has_landed
}

/// True if the get has landed.
#[inline(always)]
pub fn get_mapped(core: &mut Core, remote: &Remote, bytes: &mut [u8]) -> bool {
    let Some(peer) = plain_peer(core, remote) else { return false };
    let succeeded = peer.accesses.mappings.read(remote.key, remote.offset, bytes);
    if succeeded {
        peer.counters.count_access(false, bytes.len());
    }
    succeeded
}

fn is_possible(core: &Core, rma_op: RmaOp<'_>) -> bool {
    let peer = &core.peers[rma_op.remote.peer.slot()];
    !peer.accesses.is_fenced() && peer.link.is_unbuffered() && !rma_op.local.is_on_device()
}

/// False if the access cannot be made here, or a key is revoked meanwhile.
pub(super) fn run_whole(core: &mut Core, rma_op: RmaOp<'_>) -> bool {
    let mut progress = CopyProgress::default();
    while is_possible(core, rma_op) && advance(core, rma_op, &mut progress, BLOCKING_SLICE) {
        if progress.done == rma_op.local.len() {
            return true;
        }
    }
    false
}

/// Starts an operation's access, unless it cannot be made here. With `copies`, the rest of a long copy is left to them.
pub(super) fn start(
    core: &mut Core,
    outbound: &mut Outbound,
    id: OpId,
    rma_op: RmaOp<'_>,
    copies: Option<&mut LongCopies>,
) -> bool {
    let Some(copies) = copies.filter(|_| rma_op.action == Action::Copy && rma_op.local.len() > SLICE) else {
        return run_whole(core, rma_op).then(|| outbound.complete_send(core, Some(id.index()))).is_some();
    };
    let (op, remote, mut progress) = (id.index(), rma_op.remote, CopyProgress::default());
    let has_started = is_possible(core, rma_op) && advance(core, rma_op, &mut progress, SLICE);
    if has_started {
        core.peers[remote.peer.slot()].accesses.issue();
        outbound.open_access();
        core.ops[op].phase = Phase::Copying;
        let (remote, local) = (remote.clone(), rma_op.local.clone());
        copies.0.push_back(LongCopy { op, remote, local, is_put: rma_op.is_put, progress });
        core.add_task();
    }
    has_started
}

/// Does up to `limit` more bytes of an access, and updates its counters. False if it cannot be done here.
fn advance(core: &mut Core, rma_op: RmaOp<'_>, progress: &mut CopyProgress, limit: usize) -> bool {
    let (remote, peer) = (rma_op.remote, &mut core.peers[rma_op.remote.peer.slot()]);
    let table = peer.link.is_loopback().then(|| core.regions.read());
    let memory = table.as_deref().map_or(Memory::Mapped(&peer.accesses.mappings), Memory::Own);
    let counter = match remote.counter.map(|counter| memory.counter(counter)) {
        Some(None) => return false,
        counter => counter.flatten(),
    };
    let plain = [(remote.key.to_bits(), Layout::contiguous(remote.offset, rma_op.local.len()))];
    let (parts, before) = (remote.shape.as_ref().map_or(&plain[..], |shape| &shape.parts), progress.done);
    if rma_op.run(memory, parts, progress, limit, &mut core.scratch).is_none() {
        return false;
    }
    fence(Ordering::AcqRel);
    let moved = (progress.done - before) as u64;
    // SAFETY: the counter was located and is aligned.
    if counter.is_some_and(|(at, _mark)| unsafe { add_to_counter(at, moved) }) {
        if peer.link.is_loopback() { core.regions.wake_sleepers() } else { peer.link.report_moved_counter() }
    }
    remote.local_counter.as_ref().inspect(|local_counter| local_counter.add(moved));
    if before == 0 {
        peer.counters.count_access(rma_op.is_put, rma_op.local.len());
    }
    true
}

pub(super) fn revoked_midway(core: &Core, slot: usize) -> Error {
    core.peers[slot].link.cause_of_end().cloned().unwrap_or_else(|| core.refusal(slot, Reason::StaleKey, 0))
}

/// The long copies that are under way.
#[derive(Default)]
pub struct LongCopies(VecDeque<LongCopy>);

impl LongCopies {
    /// Copies one more slice of each.
    pub fn advance(&mut self, core: &mut Core, outbound: &mut PerPeer<Outbound>) {
        self.0.retain_mut(|LongCopy { op, remote, local, is_put, progress }| {
            core.reactor.note_activity();
            // A slice lasts thousands of ordinary turns, so deadlines and lost peers are checked after each.
            core.reactor.expect_events();
            let rma_op =
                RmaOp { remote, action: Action::Copy, is_put: *is_put, local, operands: &Span::EMPTY };
            let (is_valid, slot) = (advance(core, rma_op, progress, SLICE), remote.peer.slot());
            if is_valid && progress.done != local.len() {
                return true;
            }
            core.remove_task();
            outbound[slot].close_access(core);
            if is_valid {
                core.ops[*op].phase = Phase::Sending;
                outbound[slot].complete_send(core, Some(*op));
            } else {
                core.fail(*op, revoked_midway(core, slot));
            }
            false
        });
    }

    pub fn withdraw(&mut self, core: &mut Core, outbound: &mut Outbound, op: usize) {
        if let Some(at) = self.0.iter().position(|copy| copy.op == op) {
            self.0.remove(at);
            core.remove_task();
            outbound.close_access(core);
        }
    }
}
