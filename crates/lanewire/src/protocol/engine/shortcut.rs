//! Receives that take their message straight from a link, without a turn of the engine.

use super::Engine;
use crate::{
    memory::View,
    message::{Endpoint, Pattern, Status},
    protocol::ops::{OpId, Ops, Phase},
    wire::trace,
};

impl Engine {
    /// Receives a whole message that has come or is about to, without an operation. It checks its link up to `spins`
    /// times, and gives up as soon as the general path is needed. With `SHORT`, a message must also be very short,
    /// which makes for much less code.
    #[inline(always)]
    pub fn receive_now<const SHORT: bool>(
        &mut self,
        pattern: &Pattern,
        buffer: &mut [u8],
        spins: u32,
    ) -> Option<Status> {
        if !SHORT && !self.tagged.unmatched().is_empty() {
            return self.tagged.receive_held(&mut self.core, pattern, buffer);
        }
        if !(self.tagged.unmatched().is_empty() & self.tagged.posted().is_empty() & !self.is_turn_due()
            && self.may_skip_turn())
        {
            return None;
        }
        self.tagged.note_direct_receive();
        self.take_from_link::<SHORT>(
            pattern,
            buffer.len(),
            spins,
            #[inline(always)]
            |_, payload| payload.copy_into(buffer),
            |_, _| {},
        )
    }

    /// Fills the only posted receive as [`receive_now`](Self::receive_now) would, and says whether it did. With
    /// several polled links it does not, as handlers for the others would have to wait.
    #[inline(always)]
    pub fn fill_sole_receive(&mut self, id: OpId, spins: u32) -> bool {
        let op = &self.core.ops[id.index()];
        let (pattern, room) = (op.pattern, op.sink.len());
        if !(op.phase == Phase::Posted
            && !op.allocates
            && self.tagged.posted().is_sole()
            && !self.core.has_tasks()
            && self.core.reactor.polled_links().len() == 1
            && self.may_skip_turn())
        {
            return false;
        }
        let filled = self.take_from_link::<false>(
            &pattern,
            room,
            spins,
            #[inline(always)]
            |ops, payload| ops[id.index()].sink.write(0, payload),
            #[inline(always)]
            |engine, status| {
                engine.core.reactor.begin_turn();
                engine.tagged.finish_sole(&mut engine.core, id.index(), status);
            },
        );
        filled.is_some()
    }

    /// `finish` runs once the message has left the link, and before anything else can happen.
    #[inline(always)]
    fn take_from_link<const SHORT: bool>(
        &mut self,
        pattern: &Pattern,
        room: usize,
        spins: u32,
        copy: impl FnOnce(&Ops, View<'_>),
        finish: impl FnOnce(&mut Self, Status),
    ) -> Option<Status> {
        let slot = if pattern.source == Endpoint::ANY {
            self.core.reactor.next_polled(&mut self.core.peers, spins)?
        } else {
            pattern.source.slot()
        };
        let peer = self.core.peers.get_mut(slot)?;
        let status = peer.link.take_next::<SHORT, _>(
            spins,
            #[inline(always)]
            |frame| {
                let status = frame.whole_tagged(peer.endpoint)?;
                if !pattern.matches(&status)
                    || status.len > room
                    || trace::is_on()
                    || !peer.grant.spend(status.len)
                {
                    return None;
                }
                copy(&self.core.ops, frame.payload);
                Some(status)
            },
        )?;
        peer.counters.count_received(1, status.len);
        self.core.budget.refund(status.len, true);
        let needs_credit = peer.grant.is_low();
        finish(self, status);
        if needs_credit {
            self.renew_grant(slot);
        }
        Some(status)
    }

    #[inline(never)]
    fn renew_grant(&mut self, slot: usize) {
        self.core.budget.renew_if_low(&mut self.core.peers[slot], &mut self.core.reactor);
        self.pump_all();
    }
}
