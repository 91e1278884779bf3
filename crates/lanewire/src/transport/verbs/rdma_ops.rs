//! Transfers by RDMA write, read or atomic, split into pieces that any verbs lane can carry.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, sync::Arc};

use super::{LONG_RUN, MAX_RUNS, Pin, WHOLE_LIMIT, builder::WorkRequestBuilder};
use crate::{
    memory::{MemoryKind, Span},
    os::verbs::{Access, Atomic, Local, MAX_INLINE, Verb},
    wire::verbs::{MAX_PAIRS, Scope, Window},
};

/// The bytes posted on one lane with one doorbell, before the other lanes get their share.
const STRIPE: usize = 256 << 10;
/// An operation fails once its lanes have failed more often than this.
const MAX_RETRIES: u8 = 3;

const KEPT_PIECES: usize = 1024;

/// Looks up the pin of the only region that may contain an address of some kind.
pub trait Regions: Fn(MemoryKind, usize) -> Option<Arc<Pin>> {}
impl<F: Fn(MemoryKind, usize) -> Option<Arc<Pin>>> Regions for F {}

/// The transfer that a work request serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// This side's put or get.
    Access(u64),
    /// A rendezvous payload that the peer offers for RDMA read.
    ReadOffer(u64),
    /// A payload that this side offers, through memory windows.
    OwnOffer(u64),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RdmaDirection {
    #[default]
    Write,
    /// A write that ends once the peer's adapter has it. A flush of the connection shows that it is in memory.
    UnflushedWrite,
    Read,
    /// Its local bytes get the old value, unless there are none.
    Atomic(Atomic),
}

impl RdmaDirection {
    fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::UnflushedWrite)
    }
}

/// How an operation has ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    Succeeded,
    /// Its transfer is to go on as frames.
    Failed,
    /// An atomic was outstanding when its connection failed. It may have been executed, and so must not be repeated.
    InDoubt,
}

/// A part of an operation that is contiguous in the remote window.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// Its offset in the transfer. `window` and `offset` give its place in the peer's memory.
    at: usize,
    window: usize,
    offset: usize,
    pub(super) len: usize,
    /// The index of its pin and its local address. `None` if it is staged through a send slot.
    pinned: Option<(usize, usize)>,
}

impl Piece {
    /// Takes up to `most` bytes off the front.
    fn split(&mut self, most: usize) -> Self {
        let first = Self { len: self.len.min(most), ..*self };
        (self.at, self.offset, self.len) =
            (self.at + first.len, self.offset + first.len, self.len - first.len);
        self.pinned = self.pinned.map(|(pin, address)| (pin, address + first.len));
        first
    }
}

/// One transfer by RDMA write or read. The local span must stay valid until the operation ends or is
/// abandoned. If it is abandoned, each lane that [still uses the buffer](Self::touches_buffer) must be
/// stopped.
#[derive(Default)]
pub struct RdmaOp {
    direction: RdmaDirection,
    local: Span,
    /// How many of the local bytes have been assigned a remote address.
    placed: usize,
    pins: Vec<Arc<Pin>>,
    windows: Vec<Arc<Window>>,
    waiting: VecDeque<Piece>,
    /// The number of outstanding pieces.
    outstanding: usize,
    /// The outstanding zero-copy pieces on each lane.
    direct: [usize; MAX_PAIRS],
    /// For each lane: whether a write has completed there, and the flush read behind it has not.
    is_unproven: [bool; MAX_PAIRS],
    retries: u8,
    pub ending: Ending,
    pub issued: usize,
}

/// The emptied lists of an operation that has ended, so that the next need not allocate.
#[derive(Default)]
pub struct Spare(Vec<Arc<Pin>>, Vec<Arc<Window>>, VecDeque<Piece>);

#[derive(PartialEq, Eq)]
pub enum Issue {
    Posted,
    LaneIsFull,
}

impl RdmaOp {
    /// A contiguous buffer of `register_from` bytes or more is registered for this operation alone, unless it
    /// lies in a region.
    pub fn new(
        direction: RdmaDirection,
        local: Span,
        register_from: usize,
        region_at: &impl Regions,
        spare: Spare,
    ) -> Self {
        let Spare(mut pins, windows, waiting) = spare;
        if let Some(start) = local.as_run().filter(|_| local.len() >= register_from)
            && !region_at(local.kind(), start.addr()).is_some_and(|pin| pin.covers(start.addr(), local.len()))
        {
            let access = if direction.is_write() { Access::SOURCE } else { Access::TARGET };
            // SAFETY: the pin is dropped when the operation ends or is abandoned, until when the span is
            // valid.
            pins.push(Arc::new(unsafe { Pin::new(start, local.len(), access) }));
        }
        Self { direction, local, pins, windows, waiting, ..Self::default() }
    }

    /// Maps the next `len` local bytes to `offset` in a remote window.
    pub fn place(&mut self, window: &Arc<Window>, offset: usize, len: usize, region_at: &impl Regions) {
        let Self { local, pins, windows, waiting, .. } = self;
        let window = windows.iter().position(|known| Arc::ptr_eq(known, window)).unwrap_or_else(|| {
            windows.push(window.clone());
            windows.len() - 1
        });
        let mut rest = Piece { at: self.placed, window, offset, len, pinned: None };
        self.placed += len;
        if local.len() < LONG_RUN || !local.has_long_runs() || local.runs() > MAX_RUNS {
            return waiting.push_back(rest);
        }
        local.for_each_run(rest.at, len, |start, len| {
            let address = start.expose_provenance();
            let covers = |pin: &Arc<Pin>| pin.covers(address, len);
            if !pins.last().is_some_and(covers) {
                pins.extend(region_at(local.kind(), address).filter(covers));
            }
            let pinned = pins.last().filter(|pin| covers(pin)).map(|_| (pins.len() - 1, address));
            waiting.push_back(Piece { pinned, ..rest.split(len) });
        });
    }

    /// Deregisters the buffer, which is about to be returned to the user.
    pub fn end(mut self) -> Spare {
        self.abandon();
        self.windows.clear();
        self.waiting.shrink_to(KEPT_PIECES);
        Spare(self.pins, self.windows, self.waiting)
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.waiting.is_empty() && self.outstanding == 0
    }

    /// Whether all the windows have a remote key in one of a connection's scopes, the first of which is its port.
    pub fn is_open_to(&self, scopes: &[Scope; 2], has_atomics: bool) -> bool {
        self.windows.iter().all(|window| {
            let takes_atomics = || has_atomics && window.atomic_port.map(Scope::Port) == Some(scopes[0]);
            window.remote_key(scopes).is_some() && (!self.is_atomic() || takes_atomics())
        })
    }

    fn is_atomic(&self) -> bool {
        matches!(self.direction, RdmaDirection::Atomic(_))
    }

    /// Whether a lane's adapter may be using the local buffer itself.
    pub fn touches_buffer(&self, lane: u8) -> bool {
        self.direct[usize::from(lane)] != 0
    }

    /// Starts no more pieces.
    pub fn fail(&mut self) {
        if self.ending == Ending::Succeeded {
            self.ending = Ending::Failed;
        }
        self.waiting.clear();
    }

    /// Deregisters the local buffer, even a region's, if an adapter may be using it. Stopping a queue pair
    /// does not guarantee that its accesses have ended.
    pub fn revoke(&self) {
        if self.direct.iter().any(|&count| count != 0) {
            self.pins.iter().for_each(|pin| pin.renew());
        }
    }

    /// Fails the operation and drops its references to the local buffer.
    pub fn abandon(&mut self) {
        self.fail();
        self.local = Span::EMPTY;
        self.pins.clear();
    }

    /// Posts the next stripe on a connection.
    pub fn issue(
        &mut self,
        purpose: Purpose,
        lane: u8,
        scopes: &[Scope; 2],
        mut builder: WorkRequestBuilder<'_>,
    ) -> io::Result<Issue> {
        let (mut left, mut inline) = (STRIPE, [0u8; MAX_INLINE]);
        // There is one array, so only an operation that is one piece can use it.
        let is_inline = self.direction.is_write()
            && self
                .waiting
                .front()
                .is_some_and(|it| it.len == self.placed && it.len <= builder.connection.pair.inline_limit);
        // One entry of the send queue stays free for the flush read that follows writes.
        while let Some(next) = self.waiting.front_mut().filter(|_| left != 0 && builder.has_room(2)) {
            let most = left.min(builder.connection.max_message);
            let direct = next.pinned.and_then(|(pin, address)| {
                let keys = self.pins[pin].keys(builder.device, &mut builder.connection.work)?;
                Some((keys.address + (address - self.pins[pin].start) as u64, keys.local))
            });
            let (piece, local, slot) = match direct {
                Some(place) => {
                    let piece = next.split(most);
                    (piece, Local::Registered(place, piece.len), None)
                }
                None if is_inline => {
                    let (piece, start) =
                        (Piece { pinned: None, ..next.split(MAX_INLINE) }, inline.as_mut_ptr());
                    // SAFETY: the piece is no longer than the array.
                    unsafe { self.local.read(piece.at, piece.len, start) };
                    (piece, Local::Inline([(start, piece.len), (start, 0)]), None)
                }
                None => {
                    let Some((slot, start, place)) = builder.take_slot() else { break };
                    let piece = Piece { pinned: None, ..next.split(most.min(WHOLE_LIMIT)) };
                    if self.direction.is_write() {
                        // SAFETY: the slot is this call's alone, and has room for the piece.
                        unsafe { self.local.read(piece.at, piece.len, start) };
                    }
                    builder.work().copied += piece.len as u64;
                    (piece, Local::Registered(place, piece.len), Some(slot))
                }
            };
            if next.len == 0 {
                self.waiting.pop_front();
            }
            let (address, key) = self.windows[piece.window].remote_key(scopes).unwrap_or_default();
            let (remote, work) = ((address.wrapping_add(piece.offset as u64), key), builder.work());
            let (verb, total, amount) = match self.direction {
                RdmaDirection::Read => (Verb::Read(remote), &mut work.read, piece.len),
                RdmaDirection::Atomic(atomic) => (Verb::Atomic(remote, atomic), &mut work.atomics, 1),
                _ => (Verb::Write(remote), &mut work.written, piece.len),
            };
            *total += amount as u64;
            builder.add(verb, local, slot, Some((purpose, piece)));
            self.direct[usize::from(lane)] += usize::from(piece.pinned.is_some());
            (self.outstanding, self.issued, left) =
                (self.outstanding + 1, self.issued + piece.len, left - piece.len);
        }
        if left == STRIPE {
            // Other peers hold all the send slots, perhaps on a dead path, so fall back to frames.
            if !builder.awaits_completion() && builder.has_room(2) {
                self.fail();
            }
            return Ok(Issue::LaneIsFull);
        }
        // A write is acknowledged once the peer's adapter has it, which may be before it is in memory. A read
        // that follows is answered only after that, so one byte is read as a flush.
        if self.direction == RdmaDirection::Write {
            builder.add_flush(1, Some((purpose, Piece::default())));
            self.outstanding += 1;
        } else if self.direction == RdmaDirection::UnflushedWrite {
            builder.connection.written_until = builder.connection.next_id;
        }
        builder.signal_last();
        // SAFETY: the array lives through the call, slots are held until their completion, and the span is valid while
        // the operation lasts.
        unsafe { builder.post_chain() }.map(|_| Issue::Posted)
    }

    /// Accounts for a piece that has completed. `staged` is its send slot, if it had one.
    pub fn complete_piece(&mut self, lane: u8, piece: &Piece, staged: Option<&[u8]>) {
        self.forget(lane, piece);
        self.is_unproven[usize::from(lane)] = self.direction == RdmaDirection::Write && piece.len != 0;
        if let Some(bytes) = staged.filter(|_| !self.direction.is_write()) {
            self.local.write(piece.at, bytes.into());
        }
    }

    /// Requeues the outstanding pieces of a lane that has stopped. Transferring bytes twice does no harm
    /// before the operation completes. `was_refused` says that the peer's adapter has refused this very operation.
    pub fn take_back(&mut self, lane: u8, pieces: &[Piece], was_refused: bool) {
        self.retries += 1;
        if self.is_atomic() && !was_refused {
            self.ending = Ending::InDoubt;
        }
        for piece in pieces.iter().rev() {
            self.forget(lane, piece);
            self.waiting.extend((piece.len != 0).then_some(*piece));
        }
        // Such a write may never reach memory, as the peer's adapter may have been reset.
        let is_unproven = self.is_unproven[usize::from(lane)];
        if self.ending != Ending::Succeeded || was_refused || is_unproven || self.retries > MAX_RETRIES {
            self.fail();
        }
    }

    /// Keeps a write from completing until [`release`](Self::release), as late packets of a stopped lane
    /// could still overwrite its target. Does nothing for a read, and returns false.
    pub fn hold(&mut self) -> bool {
        self.outstanding += usize::from(self.direction.is_write());
        self.direction.is_write()
    }

    pub fn release(&mut self) {
        self.outstanding -= 1;
    }

    fn forget(&mut self, lane: u8, piece: &Piece) {
        self.outstanding -= 1;
        self.direct[usize::from(lane)] -= usize::from(piece.pinned.is_some());
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_put_starts_again_if_a_lost_lane_has_acknowledged_bytes_that_no_read_has_followed() {
    let (write, flush) = (Piece { len: 8, ..Piece::default() }, Piece::default());
    let posted = [write, write, flush, write, flush];
    let fails_after = |completed: usize| {
        let mut op = RdmaOp { outstanding: posted.len(), ..RdmaOp::default() };
        posted[..completed].iter().for_each(|piece| op.complete_piece(1, piece, None));
        op.take_back(1, &posted[completed..], false);
        op.ending == Ending::Failed
    };
    assert_eq!([0, 1, 2, 3, 4].map(fails_after), [false, true, true, false, true]);
}
