//! The sending side of a reliable connection: what it has outstanding, and how the stream goes into sends.
#![allow(unsafe_code)]

use std::{collections::VecDeque, fmt, io, ptr, slice, sync::Arc};

use super::{
    Piece, Purpose,
    slots::{Buffers, SLOT},
};
use crate::{
    os::verbs::{Completion, Device, Failure, Keys, QueuePair, Request, Verb},
    transport::stream::Outbox,
    wire::verbs::{SEND_HEAD_LEN, send_head},
};

/// Selective signalling: one work request in this many asks for a completion.
const SIGNAL_EVERY: usize = 16;
/// The send slots that one connection may hold.
const SLOT_SHARE: usize = 64;
/// What a connection may hold once half of the adapter's send slots or completion entries are in use, so that
/// stopped peers cannot take them all.
const REDUCED_SHARE: usize = 4;
const MAX_INLINE: usize = 256;

/// What a verbs lane has asked of its adapter, and what the processor has done for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaWork {
    /// Work requests: sends, RDMA writes and RDMA reads.
    pub posts: u64,
    /// The sends among them whose bytes went inside the request.
    pub inline_posts: u64,
    /// The calls that posted them.
    pub doorbells: u64,
    /// The completions that they asked for and got.
    pub completions: u64,
    /// Bytes that were copied into or out of the library's registered buffers.
    pub copied: u64,
    /// Bytes that went by RDMA write.
    pub written: u64,
    /// Bytes that came by RDMA read.
    pub read: u64,
    /// How often a region or a buffer was registered.
    pub registrations: u64,
    /// How often that failed, mostly for the locked-memory limit, so that the bytes were copied.
    pub refused_registrations: u64,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

impl RdmaWork {
    fn counters(&mut self) -> [(&'static str, &mut u64); 9] {
        [
            ("posts", &mut self.posts),
            ("inline_posts", &mut self.inline_posts),
            ("doorbells", &mut self.doorbells),
            ("completions", &mut self.completions),
            ("copied", &mut self.copied),
            ("written", &mut self.written),
            ("read", &mut self.read),
            ("registrations", &mut self.registrations),
            ("refused_registrations", &mut self.refused_registrations),
        ]
    }

    pub(crate) fn plus(mut self, mut other: Self) -> Self {
        self.counters().into_iter().zip(other.counters()).for_each(|((_, sum), (_, part))| *sum += *part);
        Self { sent: self.sent + other.sent, received: self.received + other.received, ..self }
    }
}

impl fmt::Display for RdmaWork {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&{ *self }.counters().map(|(name, count)| format!("{name}={count}")).join(" "))
    }
}

/// What the connections of one adapter share.
pub struct SharedResources {
    buffers: Buffers,
    free: Vec<u16>,
    slots: usize,
    /// One byte that is always 0. A peer reads it after its RDMA writes, to learn that they have reached
    /// memory.
    flush_byte: Buffers,
    /// How many more work requests the completion queue has room for. Unsignalled ones count too, as each
    /// gives a completion if it fails.
    room: usize,
    capacity: usize,
    chain: Vec<Request>,
}

impl SharedResources {
    pub(super) fn new(buffers: Buffers, slots: usize, flush_byte: Buffers, capacity: usize) -> Self {
        let free = (0..slots as u16).collect();
        Self { buffers, free, slots, flush_byte, room: capacity, capacity, chain: Vec::new() }
    }

    pub(super) fn flush_byte(&self) -> Keys {
        self.flush_byte.registration.keys
    }

    /// The destination for reads of the peers' flush bytes: one extra slot after the send slots.
    pub(super) fn sink(&self) -> (u64, u32) {
        self.buffers.place(self.slots as u16)
    }

    #[inline]
    fn is_running_low(&self) -> bool {
        2 * self.room < self.capacity || 2 * self.free.len() < self.slots
    }
}

pub struct Connection {
    pub(super) pair: QueuePair,
    pub(super) adapter: usize,
    /// The peer's slot and the lane's number, until it is stopped.
    pub(super) owner: Option<(usize, u8)>,
    pub(super) max_message: usize,
    pub(super) flush_byte: (u64, u32),
    pub(super) work: RdmaWork,
    /// The bytes of the pieces that are outstanding.
    pub(super) load: usize,
    pending: VecDeque<Pending>,
    next_id: u64,
    /// How many work requests have followed the last signalled one.
    unsignalled: usize,
    slots_held: usize,
}

/// A work request that has not completed, with what it holds.
struct Pending {
    slot: Option<u16>,
    piece: Option<(Purpose, Piece)>,
}

/// Why a work request failed, and the transfer that it belonged to, if any.
pub type Fault = (Failure, Option<Purpose>);

impl Connection {
    pub(super) fn new(pair: QueuePair, adapter: usize, owner: (usize, u8)) -> Self {
        Self {
            pair,
            adapter,
            owner: Some(owner),
            max_message: 0,
            flush_byte: (0, 0),
            work: RdmaWork::default(),
            load: 0,
            pending: VecDeque::new(),
            next_id: 0,
            unsignalled: 0,
            slots_held: 0,
        }
    }

    /// Detaches the connection from its peer, and returns its outstanding pieces.
    pub(super) fn disown(&mut self) -> Vec<(Purpose, Piece)> {
        self.owner = None;
        self.pending.iter_mut().filter_map(|pending| pending.piece.take()).collect()
    }

    pub(super) fn release_all(&mut self, shared: &mut SharedResources) {
        shared.room += self.pending.len();
        shared.free.extend(self.pending.drain(..).filter_map(|pending| pending.slot));
    }

    /// Processes a completion. One from the send queue also completes all earlier, unsignalled work requests.
    #[inline]
    pub(super) fn complete(
        &mut self,
        shared: &mut SharedResources,
        completion: &Completion,
        received: Option<&[u8]>,
        mut on_piece: impl FnMut((usize, u8), Purpose, &Piece, Option<&[u8]>),
    ) -> Option<Fault> {
        if let Some(bytes) = received {
            let len = bytes.len().saturating_sub(SEND_HEAD_LEN) as u64;
            (self.work.received, self.work.copied) = (self.work.received + len, self.work.copied + len);
            return completion.failure().map(|failure| (failure, None));
        }
        let count = (completion.id() + 1 + self.pending.len() as u64).saturating_sub(self.next_id) as usize;
        if let (Some(failure), Some(_)) = (completion.failure(), self.owner) {
            let failed = count.checked_sub(1).and_then(|at| self.pending.get(at)?.piece.as_ref());
            return Some((failure, failed.map(|(purpose, _)| *purpose)));
        }
        for Pending { slot, piece } in self.pending.drain(..count.min(self.pending.len())) {
            if let (Some((purpose, piece)), Some(owner)) = (piece, self.owner) {
                // SAFETY: the adapter has finished with the slot, which is not yet free for others.
                let staged =
                    slot.map(|slot| unsafe { slice::from_raw_parts(shared.buffers.start(slot), piece.len) });
                self.load -= piece.len;
                on_piece(owner, purpose, &piece, staged);
            }
            shared.room += 1;
            shared.free.extend(slot);
            self.slots_held -= usize::from(slot.is_some());
        }
        self.work.completions += 1;
        None
    }
}

/// Builds a chain of work requests for one connection, and posts it with one doorbell.
pub struct WorkRequestBuilder<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) shared: &'a mut SharedResources,
    pub device: &'a Arc<Device>,
}

impl WorkRequestBuilder<'_> {
    pub fn work(&mut self) -> &mut RdmaWork {
        &mut self.connection.work
    }

    pub fn load(&self) -> usize {
        self.connection.load
    }

    /// Whether a signalled request is outstanding, whose completion will wake the worker. A connection
    /// without one is not held to its reduced share of the completion queue, as nothing would resume it.
    #[inline]
    pub(super) fn awaits_completion(&self) -> bool {
        self.connection.pending.len() > self.connection.unsignalled
    }

    #[inline]
    pub(super) fn has_room(&self, count: usize) -> bool {
        let held = self.connection.pending.len() + count;
        let is_over_share =
            held > REDUCED_SHARE && 2 * self.shared.room < self.shared.capacity && self.awaits_completion();
        held <= self.connection.pair.depth && count <= self.shared.room && !is_over_share
    }

    #[inline]
    pub(super) fn take_slot(&mut self) -> Option<(u16, *mut u8, (u64, u32))> {
        let share = if 2 * self.shared.free.len() < self.shared.slots { REDUCED_SHARE } else { SLOT_SHARE };
        let slot = (self.connection.slots_held < share).then(|| self.shared.free.pop())??;
        self.connection.slots_held += 1;
        Some((slot, self.shared.buffers.start(slot), self.shared.buffers.place(slot)))
    }

    #[inline]
    pub(super) fn add(
        &mut self,
        verb: Verb,
        local: (u64, u32),
        len: usize,
        slot: Option<u16>,
        piece: Option<(Purpose, Piece)>,
    ) {
        let connection = &mut *self.connection;
        let period = SIGNAL_EVERY.min(connection.pair.depth / 2);
        let is_signalled = connection.unsignalled + 1 >= period || self.shared.is_running_low();
        connection.unsignalled = if is_signalled { 0 } else { connection.unsignalled + 1 };
        connection.load += piece.as_ref().map_or(0, |(_, piece)| piece.len);
        connection.pending.push_back(Pending { slot, piece });
        self.shared.chain.push(Request::new(connection.next_id, verb, local, len, is_signalled));
        (connection.next_id, self.shared.room) = (connection.next_id + 1, self.shared.room - 1);
    }

    pub(super) fn signal_last(&mut self) {
        if let Some(last) = self.shared.chain.last_mut() {
            last.signal();
            self.connection.unsignalled = 0;
        }
    }

    /// Posts the chain, and says whether there was one.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline]
    pub(super) unsafe fn post_chain(&mut self) -> io::Result<bool> {
        if self.shared.chain.is_empty() {
            return Ok(false);
        }
        self.connection.work.posts += self.shared.chain.len() as u64;
        self.connection.work.doorbells += 1;
        // SAFETY: the caller keeps the requests' memory valid, as `post` requires.
        let posted = unsafe { self.connection.pair.post(&mut self.shared.chain) };
        self.shared.chain.clear();
        posted.map(|()| true)
    }

    /// Sends as much of the stream as there is room for, and says whether that was any.
    pub fn carry(&mut self, outbox: &mut Outbox) -> io::Result<bool> {
        self.send(outbox, false)
    }

    /// Posts an empty signalled send, unless the last request is signalled and outstanding. Its completion
    /// shows that the peer's adapter answers, and frees the slots of earlier sends.
    pub fn probe(&mut self) -> io::Result<()> {
        if self.awaits_completion() && self.connection.unsignalled == 0 {
            return Ok(());
        }
        self.send(&mut Outbox::default(), true).map(drop)
    }

    /// Whether every posted work request has completed.
    pub fn is_idle(&self) -> bool {
        self.connection.pending.is_empty()
    }

    pub fn has_unsignalled(&self) -> bool {
        self.connection.unsignalled != 0
    }

    #[inline]
    fn send(&mut self, outbox: &mut Outbox, is_probe: bool) -> io::Result<bool> {
        let (mut inline, mut must_send) = ([0u8; MAX_INLINE], is_probe);
        let inline_limit = self.connection.pair.inline_limit.min(MAX_INLINE);
        while (std::mem::take(&mut must_send) || outbox.unsent() != 0) && self.has_room(1) {
            let whole = SEND_HEAD_LEN + outbox.unsent();
            let slot = if whole > inline_limit { self.take_slot() } else { None };
            let (verb, to, local, limit) = match slot {
                Some((_, to, place)) => (Verb::Send, to, place, SLOT.min(self.connection.max_message)),
                // With no send slot free, the stream goes on in inline sends. That is slow, but does not wait
                // for other peers to release slots.
                None if whole <= inline_limit
                    || (inline_limit > SEND_HEAD_LEN && !self.awaits_completion()) =>
                {
                    let to = inline.as_mut_ptr();
                    (Verb::SendInline, to, (to.expose_provenance() as u64, 0), inline_limit)
                }
                None => break,
            };
            let (position, len) = (outbox.sent(), whole.min(limit) - SEND_HEAD_LEN);
            // SAFETY: the slot or the array is this call's alone, and has room for the head and `len` bytes.
            unsafe {
                ptr::copy_nonoverlapping(send_head(position).as_ptr(), to, SEND_HEAD_LEN);
                outbox.copy_to(position..position + len as u64, to.add(SEND_HEAD_LEN));
            }
            outbox.mark_sent(len);
            self.add(verb, local, SEND_HEAD_LEN + len, slot.map(|slot| slot.0), None);
            let work = self.work();
            work.sent += len as u64;
            if slot.is_none() {
                work.inline_posts += 1;
                break;
            }
            work.copied += len as u64;
        }
        if is_probe || outbox.unsent() != 0 {
            self.signal_last();
        }
        // SAFETY: the array lives through the call, and the slots are held until their completion.
        unsafe { self.post_chain() }
    }
}
