//! Reads the links that are shared-memory rings. Their frames are used where they lie.

use std::mem;

use super::{Consumed, FrameOutcome, Inlet, Link, Outlet, Protocol, Sink, close::LinkEvent};
use crate::{message::Endpoint, transport::shm, wire::frame::Frame};

/// The most that one turn takes from a ring: frames, and those of them that do not fit their slot.
const FRAMES_PER_TURN: usize = 512;
const BLOCKS_PER_TURN: usize = 32;

impl Link {
    /// Offers the next frame to `take`, if it can be read in place, after checking for one up to `spins` more times. The
    /// frame leaves the link only if `take` gives a value. With `SHORT`, only the shortest frames are offered, which
    /// makes for much less code.
    #[inline(always)]
    pub fn take_next<const SHORT: bool, T>(
        &mut self,
        spins: u32,
        take: impl FnOnce(Frame<'_>) -> Option<T>,
    ) -> Option<T> {
        let Inlet::Ring(ring) = self.inlet.as_deref_mut()? else { return None };
        let oldest = ring.await_frame(spins).filter(|oldest| !SHORT || oldest.fits_slot())?;
        let unread = ring.open(oldest).ok()?;
        let value = take(unread.frame())?;
        unread.release();
        Some(value)
    }

    /// Whether a frame can be read in place.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.ring().is_some_and(shm::Reader::has_frame)
    }

    /// Checks for such a frame up to `spins` more times, and prepares for the answer if one comes.
    #[inline(always)]
    pub fn await_frame(&self, spins: u32) -> bool {
        match (self.ring().and_then(|ring| ring.await_frame(spins)), &self.outlet) {
            (Some(_), Outlet::Ring(writer)) => writer.prepare(),
            _ => return false,
        }
        true
    }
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

#[inline(never)]
fn read<H, P: Protocol + Sink<H>>(protocol: &mut P, slot: usize, handlers: &mut H, lazy_since: Option<u64>) {
    let link = protocol.link(slot);
    let (source, Some(mut inlet)) = (link.endpoint, link.inlet.take()) else { return };
    let Inlet::Ring(ring) = &mut *inlet else { unreachable!("the caller found a ring") };
    let (mut room, mut consumed) = (FRAMES_PER_TURN, Consumed::default());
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
