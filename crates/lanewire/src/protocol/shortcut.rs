//! Receives that take their message straight from a ring, without a turn of the engine.

use super::{
    Engine, OpId,
    credit::cost,
    matching::Body,
    ops::{Ops, Phase},
};
use crate::{
    memory::View,
    message::{Endpoint, Pattern, Status},
    transport::Inlet,
    wire::trace,
};

impl Engine {
    /// Receives a whole message that has come or is about to, without an operation. It looks at its ring up to
    /// `spins` times, and gives up at the first thing that is out of the ordinary. With `SHORT`, a message must
    /// also fit its slot, which makes for much less code.
    #[inline(always)]
    pub fn receive_now<const SHORT: bool>(
        &mut self,
        pattern: &Pattern,
        buffer: &mut [u8],
        spins: u32,
    ) -> Option<Status> {
        if !SHORT && !self.unmatched.is_empty() {
            return self.receive_held(pattern, buffer);
        }
        if !(self.unmatched.is_empty() & self.posted.is_empty() & !self.schedule.owes_turn
            && self.has_only_rings_to_poll())
        {
            return None;
        }
        self.last_receive = 0;
        self.take_from_ring::<SHORT>(
            pattern,
            buffer.len(),
            spins,
            #[inline(always)]
            |_, payload| payload.copy_into(buffer),
            |_, _| {},
        )
    }

    /// Fills the only posted receive as [`receive_now`](Self::receive_now) would, and says whether it did. With
    /// several busy rings it does not, as handlers for the others would have to wait.
    #[inline(always)]
    pub fn fill_sole_receive(&mut self, id: OpId, spins: u32) -> bool {
        let op = &self.ops[id.index()];
        let (pattern, room) = (op.pattern, op.sink.len());
        if !(op.phase == Phase::Posted
            && !op.allocates
            && self.posted.is_sole()
            && self.tasks.is_empty()
            && self.schedule.hot.len() == 1
            && self.has_only_rings_to_poll())
        {
            return false;
        }
        let filled = self.take_from_ring::<false>(
            &pattern,
            room,
            spins,
            #[inline(always)]
            |ops, payload| ops[id.index()].sink.write(0, payload),
            #[inline(always)]
            |engine, status| {
                engine.schedule.polls += 1;
                engine.posted.take_oldest();
                engine.finish_receive(id.index(), status);
            },
        );
        filled.is_some()
    }

    /// `finish` runs once the message has left the ring, and before anything else can happen.
    #[inline(always)]
    fn take_from_ring<const SHORT: bool>(
        &mut self,
        pattern: &Pattern,
        room: usize,
        spins: u32,
        copy: impl FnOnce(&Ops, View<'_>),
        finish: impl FnOnce(&mut Self, Status),
    ) -> Option<Status> {
        let slot =
            if pattern.source == Endpoint::ANY { self.next_busy_ring(spins)? } else { pattern.source.slot() };
        let peer = self.peers.get_mut(slot)?;
        let Inlet::Ring(ring) = peer.inlet.as_deref_mut()? else { return None };
        let oldest = ring.await_frame(spins).filter(|oldest| !SHORT || oldest.fits_slot())?;
        let unread = ring.open(oldest).ok()?;
        let frame = unread.frame();
        let status = frame.whole_tagged(peer.endpoint)?;
        if !pattern.matches(&status) || status.len > room || trace::is_on() || !peer.grant.spend(status.len) {
            return None;
        }
        copy(&self.ops, frame.payload);
        unread.release();
        peer.counters.count_received(status.len);
        self.pool += cost(status.len);
        let needs_credit = peer.grant.is_low();
        finish(self, status);
        if needs_credit {
            self.renew_grant(slot);
            self.pump_all();
        }
        Some(status)
    }

    #[inline]
    fn receive_held(&mut self, pattern: &Pattern, buffer: &mut [u8]) -> Option<Status> {
        let position = self.unmatched.find(pattern)?;
        let Body::Held(bytes) = &self.unmatched.at(position).body else { return None };
        buffer.get_mut(..bytes.len())?.copy_from_slice(bytes);
        let arrival = self.unmatched.take(position);
        self.refund(arrival.status.len, arrival.is_charged);
        self.last_receive = 0;
        Some(arrival.status)
    }
}
