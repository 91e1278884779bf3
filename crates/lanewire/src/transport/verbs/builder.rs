//! Posts a connection's work requests: the stream's sends, probes, credit and memory windows.
#![allow(unsafe_code)]

use std::{io, mem, ptr, sync::Arc};

use super::{
    Piece, Pin, Purpose, RdmaWork,
    connection::{Connection, Pending, SEND_SLOTS, SharedResources},
    slots::SLOT,
};
use crate::{
    os::verbs::{Binding, Device, Local, MAX_INLINE, MemoryWindow, Request, Verb},
    transport::stream::Outbox,
    wire::verbs::{SEND_HEAD_LEN, send_head},
};

/// Selective signalling: one work request in this many asks for a completion.
const SIGNAL_EVERY: usize = 16;
/// The send slots that one connection may hold.
const SLOT_SHARE: usize = 64;
/// What a connection may hold once half of the adapter's send slots or completion entries are in use, so that
/// connections on a dead path cannot take them all.
const REDUCED_SHARE: usize = 4;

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

    /// How many work requests have completed.
    pub fn completed(&self) -> u64 {
        self.connection.completed()
    }

    pub fn load(&self) -> usize {
        self.connection.load
    }

    /// Whether a signalled request is outstanding, whose completion will wake the worker. A connection
    /// without one is not held to its reduced share of the completion queue, as nothing would resume it.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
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
        let share = if 2 * self.shared.free.len() < SEND_SLOTS { REDUCED_SHARE } else { SLOT_SHARE };
        let slot = (self.connection.slots_held < share).then(|| self.shared.free.pop())??;
        self.connection.slots_held += 1;
        Some((slot, self.shared.buffers.start(slot), self.shared.buffers.place(slot)))
    }

    #[inline]
    pub(super) fn add(
        &mut self,
        verb: Verb,
        local: Local,
        slot: Option<u16>,
        piece: Option<(Purpose, Piece)>,
    ) {
        let connection = &mut *self.connection;
        let period = SIGNAL_EVERY.min(connection.pair.depth / 2);
        let is_signalled = connection.unsignalled + 1 >= period || self.shared.is_running_low();
        connection.unsignalled = if is_signalled { 0 } else { connection.unsignalled + 1 };
        connection.load += piece.as_ref().map_or(0, |(_, piece)| piece.len);
        connection.pending.push_back(Pending { slot, piece });
        self.shared.chain.push(Request::new(connection.next_id, verb, local, is_signalled));
        connection.work.inline_posts += u64::from(matches!(local, Local::Inline(_)));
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

    /// Tells the peer of the receive buffers that it may use again, if it is running out. False if that must wait for a
    /// completion.
    pub(super) fn return_credit(&mut self) -> io::Result<bool> {
        if self.connection.window.is_low() { self.send(&mut Outbox::default(), true) } else { Ok(true) }
    }

    /// Adds a read of the peer's zeros. Its adapter answers only once the earlier writes are in memory.
    pub(super) fn add_flush(&mut self, len: usize, piece: Option<(Purpose, Piece)>) {
        self.add(Verb::Read(self.connection.zeros), Local::Registered(self.shared.sink(), len), None, piece);
        self.connection.flushed_until = self.connection.next_id;
    }

    fn post_flush(&mut self) -> io::Result<()> {
        if self.has_room(1) {
            self.add_flush(1, None);
            self.signal_last();
        }
        // SAFETY: the sink is the library's, and nothing reads it.
        unsafe { self.post_chain() }.map(drop)
    }

    /// Posts a signalled request, unless the last one is signalled and outstanding. Its completion shows that the peer's
    /// adapter answers, and frees the slots of earlier sends. It is a read, and so needs no credit.
    pub fn probe(&mut self) -> io::Result<()> {
        if self.awaits_completion() && self.connection.unsignalled == 0 { Ok(()) } else { self.post_flush() }
    }

    /// Tries a new connection with a short packet, and then with one of `mtu` bytes each way. The peer sees only the last,
    /// which is a send. The first and the last are signalled.
    pub fn probe_path(&mut self, mtu: usize) -> io::Result<()> {
        if !self.has_room(3) {
            return Err(io::Error::other("its completion queue is full"));
        }
        self.add_flush(1, None);
        self.signal_last();
        self.add_flush(mtu, None);
        self.add(Verb::Send, Local::Registered(self.shared.zeros.place(0), mtu), None, None);
        self.shared.chain.last_mut().into_iter().for_each(Request::fence);
        self.signal_last();
        self.connection.credit -= 1;
        // SAFETY: the sink and the zeros are the library's.
        unsafe { self.post_chain() }.map(drop)
    }

    /// Whether all writes that were posted without a flush read are known to be in the peer's memory.
    pub fn is_flushed(&self) -> bool {
        let Connection { written_until, flushed_until, .. } = *self.connection;
        written_until == 0 || (written_until < flushed_until && flushed_until <= self.completed())
    }

    /// Works towards [`is_flushed`](Self::is_flushed), and returns that.
    pub fn flush_writes(&mut self) -> io::Result<bool> {
        if self.connection.written_until > self.connection.flushed_until {
            self.post_flush()?;
        } else if self.is_flushed() {
            self.connection.written_until = 0;
        }
        Ok(self.is_flushed())
    }

    /// Lets the peer read `len` bytes of a pin from `start` on, through this connection alone. Later sends on it come after
    /// that. The completion is prompt only if it `is_awaited`. `None` if there is no room, no window or no registration.
    pub fn bind(
        &mut self,
        spare: Option<MemoryWindow>,
        (pin, start, len): (&Pin, usize, usize),
        purpose: Purpose,
        is_awaited: bool,
    ) -> io::Result<Option<Binding>> {
        let device = self.device;
        let window = self.has_room(1).then(|| spare.or_else(|| MemoryWindow::new(device).ok())).flatten();
        let (Some(window), mut work) = (window, RdmaWork::default()) else { return Ok(None) };
        let bound = pin.with_registration(device, &mut work, |registration| {
            let (binding, verb) = registration.bind(window, start - pin.start, len);
            self.post_for_window(verb, purpose, is_awaited).map(|()| binding)
        });
        work.windows = u64::from(bound.is_some());
        self.connection.work = self.connection.work.plus(work);
        bound.transpose()
    }

    /// Starts to end a binding, and reports the completion. False if the binding must be dropped instead.
    pub fn invalidate(&mut self, binding: &Binding, purpose: Purpose) -> io::Result<bool> {
        if !self.has_room(1) || !binding.exists() {
            return Ok(false);
        }
        self.post_for_window(Verb::Invalidate(binding.key), purpose, true).map(|()| true)
    }

    fn post_for_window(&mut self, verb: Verb, purpose: Purpose, is_awaited: bool) -> io::Result<()> {
        self.add(verb, Local::None, None, Some((purpose, Piece::default())));
        if is_awaited {
            self.signal_last();
        }
        // SAFETY: the request names no local bytes. Its window and its registration are held through the call.
        unsafe { self.post_chain() }.map(drop)
    }

    /// Whether every posted work request has completed.
    pub fn is_idle(&self) -> bool {
        self.connection.pending.is_empty()
    }

    pub fn has_unsignalled(&self) -> bool {
        self.connection.unsignalled != 0
    }

    /// The last credit is kept for a send that only `returns_credit`, or both ends could wait for each other.
    #[inline]
    fn send(&mut self, outbox: &mut Outbox, returns_credit: bool) -> io::Result<bool> {
        let (mut inline, mut must_send) = ([mem::MaybeUninit::<u8>::uninit(); MAX_INLINE], returns_credit);
        let (inline_limit, kept) = (self.connection.pair.inline_limit, usize::from(!returns_credit));
        while (mem::take(&mut must_send) || outbox.unsent() != 0)
            && self.connection.credit > kept
            && self.has_room(1)
        {
            let whole = SEND_HEAD_LEN + outbox.unsent();
            let slot = if whole > inline_limit { self.take_slot() } else { None };
            let (to, limit) = match slot {
                Some((_, to, _)) => (to, SLOT.min(self.connection.max_message)),
                // With no send slot free, the stream goes on in inline sends. That is slow, but does not wait
                // for other peers to release slots.
                None if whole <= inline_limit
                    || (inline_limit > SEND_HEAD_LEN && !self.awaits_completion()) =>
                {
                    (inline.as_mut_ptr().cast(), inline_limit)
                }
                None => break,
            };
            let (position, len) = (outbox.sent(), whole.min(limit) - SEND_HEAD_LEN);
            let (range, connection) = (position..position + len as u64, &mut *self.connection);
            let credit = self.shared.receives.grant(&mut connection.window, &connection.pair);
            // The driver can copy inline bytes straight from the outbox.
            let mut run = None;
            if slot.is_none() && connection.pair.can_gather && len != 0 {
                outbox.for_each_run(range.clone(), |start, found| run = (found == len).then_some(start));
            }
            // SAFETY: the slot or the array is this call's alone, and has room for the head and `len` bytes.
            unsafe {
                ptr::copy_nonoverlapping(send_head(position, len as u16, credit).as_ptr(), to, SEND_HEAD_LEN);
                if run.is_none() {
                    outbox.copy_to(range, to.add(SEND_HEAD_LEN));
                    connection.work.copied += len as u64;
                }
            }
            let local = match (slot, run) {
                (Some((.., place)), _) => Local::Registered(place, SEND_HEAD_LEN + len),
                (None, Some(start)) => Local::Inline([(to, SEND_HEAD_LEN), (start, len)]),
                (None, None) => Local::Inline([(to, SEND_HEAD_LEN + len), (to, 0)]),
            };
            outbox.mark_sent(len);
            connection.credit -= 1;
            connection.work.sent += len as u64;
            self.add(Verb::Send, local, slot.map(|slot| slot.0), None);
            if slot.is_none() {
                break;
            }
        }
        if returns_credit || outbox.unsent() != 0 {
            self.signal_last();
        }
        // SAFETY: the array and the outbox's bytes live through the call, and the slots are held until their completion.
        unsafe { self.post_chain() }
    }
}
