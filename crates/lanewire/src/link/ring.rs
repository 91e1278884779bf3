//! Reads the links that are shared-memory rings. Their frames are used where they lie.

use std::{hint, mem};

use super::{Consumed, FrameOutcome, Inlet, Link, Outlet, Protocol, Sink, close::LinkEvent, pace::Pace};
use crate::{
    message::Endpoint,
    transport::shm,
    wire::frame::{Frame, Head},
};

/// The most that one turn takes from a ring: frames, and those of them that do not fit their slot.
pub const FRAMES_PER_TURN: usize = 512;
const BLOCKS_PER_TURN: usize = 32;
/// The most bytes that [`Link::take_frames`] goes on after.
const BYTES_PER_TURN: usize = 256 << 10;
/// No short frame has a longer payload.
pub const SHORT_PAYLOAD: usize = shm::INLINE;

/// What becomes of a frame that [`Link::take_frames`] offers, and of those behind it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// It stays in the link.
    Leave,
    /// It is taken, and the others stay.
    Stop,
    /// It is taken, and the next is offered.
    Continue,
}

impl Link {
    /// The ring and its oldest frame, if that can be read in place. If there is none, it checks up to `spins` more times.
    #[inline(always)]
    pub fn await_oldest(&mut self, spins: u32) -> Option<InPlace<'_>> {
        let Inlet::Ring(ring) = self.inlet.as_deref_mut()? else { return None };
        let oldest = match ring.peek() {
            None if spins != 0 => spin(ring, &self.outlet, &mut self.pace, spins),
            oldest => oldest,
        };
        Some(InPlace { oldest: oldest?, ring })
    }

    /// As [`InPlace::take`], for a series of messages, which are added to `consumed` until that has a turn's worth.
    /// True if it ends at a frame that it cannot offer, or that is left.
    #[inline(always)]
    pub fn take_frames<const SHORT: bool>(
        &mut self,
        spins: u32,
        consumed: &mut Consumed,
        mut take: impl FnMut(Frame<'_>) -> Next,
    ) -> bool {
        let Some(InPlace { ring, mut oldest }) = self.await_oldest(spins) else { return false };
        loop {
            let taken = InPlace { ring, oldest }.take::<SHORT, _>(
                #[inline(always)]
                |frame| {
                    let next = take(frame);
                    (next != Next::Leave).then_some((next, frame.payload.len()))
                },
            );
            let Some((next, len)) = taken else { return true };
            consumed.add(len);
            if next == Next::Stop
                || consumed.messages == FRAMES_PER_TURN
                || (!SHORT && consumed.bytes >= BYTES_PER_TURN)
            {
                return false;
            }
            let Some(next) = ring.peek() else { return false };
            oldest = next;
        }
    }

    /// The head of the oldest frame that can be read in place. Its lengths may hold the ring's flags.
    #[inline]
    pub fn next_head(&self) -> Option<Head> {
        self.ring()?.peek().map(shm::Oldest::head)
    }

    /// Whether a frame can be read in place.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.ring().is_some_and(shm::Reader::has_frame)
    }
}

/// A link's oldest frame, which can be read in place.
pub struct InPlace<'a> {
    ring: &'a mut shm::Reader,
    oldest: shm::Oldest,
}

impl InPlace<'_> {
    /// Offers the frame to `take`. It leaves the link only if `take` gives a value. With `SHORT`, only the shortest frames
    /// are offered, which makes for much less code.
    #[inline(always)]
    pub fn take<const SHORT: bool, T>(self, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        if SHORT && !self.oldest.fits_slot() {
            return None;
        }
        let unread = self.ring.open(self.oldest).ok()?;
        let value = take(unread.frame())?;
        unread.release();
        Some(value)
    }
}

/// Waits for a frame, and prepares for the answer if one comes.
#[cold]
#[inline(never)]
fn spin(ring: &shm::Reader, outlet: &Outlet, pace: &mut Pace, spins: u32) -> Option<shm::Oldest> {
    let Outlet::Ring(writer) = outlet else { return None };
    (0..pace.pause(ring.frames(), writer.frames())).for_each(|_| hint::spin_loop());
    ring.await_frame(spins).inspect(|_| writer.prepare())
}

/// Reads a link that is polled in every turn.
///
/// With `lazy_since`, it stops at a message that nothing waits for, once the reactor's activity has grown past that
/// value. The caller may be about to post its receive, and then the message is copied only once.
#[inline(always)]
pub fn drain<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    slot: usize,
    handlers: &mut H,
    lazy_since: Option<u64>,
) {
    if protocol.link(slot).has_frame() {
        read(protocol, slot, handlers, lazy_since);
    }
}

/// As [`drain`], for a link that is known to have a frame.
#[inline(never)]
pub fn read<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    slot: usize,
    handlers: &mut H,
    lazy_since: Option<u64>,
) {
    let link = protocol.link(slot);
    let (source, Some(mut inlet)) = (link.endpoint, link.inlet.take()) else { return };
    let Inlet::Ring(ring) = &mut *inlet else { unreachable!("the caller found a ring") };
    let (mut room, mut consumed) = (FRAMES_PER_TURN, Consumed::default());
    let mut bytes_left = shm::CAPACITY;
    while let Some(oldest) = ring.peek().filter(|_| room != 0) {
        room -= 1;
        if oldest.fits_slot()
            && let Ok(unread) = ring.open(oldest)
            && protocol.consume(source, unread.frame(), handlers)
        {
            consumed.add(unread.frame().payload.len());
            unread.release();
            continue;
        }
        let may_wait =
            lazy_since.is_some_and(|since| since != protocol.reactor().activity || !consumed.is_empty());
        if !consumed.is_empty() {
            protocol.book(slot, mem::take(&mut consumed));
        }
        // While the peer has messages whose handlers are about to run, the ring is the better place for more.
        if !take_frame(protocol, source, ring, oldest, handlers, may_wait)
            || (lazy_since.is_some() && protocol.is_inbox_ready(slot))
        {
            break;
        }
        if lazy_since.is_some() && !oldest.fits_slot() {
            room = room.saturating_sub(FRAMES_PER_TURN / BLOCKS_PER_TURN);
        }
        // All that the ring held at the start has been read then. Keeping up with a fast writer would fill the heap with
        // unmatched messages, and receiving those is so slow that the writer would have this side do it again.
        let Some(left) = bytes_left.checked_sub(oldest.payload_len()) else { break };
        bytes_left = left;
    }
    // The inlet was taken out, so there is nothing to drop.
    mem::forget(protocol.link(slot).inlet.replace(inlet));
    protocol.book(slot, consumed);
}

/// True if the next frame may follow.
#[inline(never)]
fn take_frame<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    source: Endpoint,
    ring: &mut shm::Reader,
    oldest: shm::Oldest,
    handlers: &mut H,
    may_wait: bool,
) -> bool {
    let mut consumed = Consumed::default();
    let outcome = ring.open(oldest).and_then(|unread| {
        let outcome = protocol.on_frame(source, unread.frame(), handlers, &mut consumed, may_wait)?;
        if outcome != FrameOutcome::Left {
            unread.release();
        }
        Ok(outcome)
    });
    if !consumed.is_empty() {
        protocol.book(source.slot(), consumed);
    }
    match outcome {
        Ok(outcome) => matches!(outcome, FrameOutcome::Taken | FrameOutcome::Confirmed),
        Err(violation) => {
            protocol.reactor().report(source.slot(), violation);
            false
        }
    }
}

/// The socket beside a ring is readable: the peer wakes this side, passes a region, or has gone.
pub(super) fn on_ready<H, P: Protocol + Sink<H>>(protocol: &mut P, slot: usize, handlers: &mut H) {
    let Some((link, reactor)) = protocol.find(slot).filter(|(link, _)| link.ring().is_some()) else { return };
    let (is_open, events) = link.read_socket();
    reactor.polled.poll_ring(link);
    reactor.review_rings_if_awaited();
    protocol.on_mapping_events(slot, events);
    drain(protocol, slot, handlers, None);
    if !is_open {
        protocol.reactor().report(slot, LinkEvent::HungUp);
    }
}
