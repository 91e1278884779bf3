//! Blocking receives that take their message straight from a link, without a turn of the engine.

use super::Engine;
use crate::{
    message::{Endpoint, Pattern, Status},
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
        let slot = if pattern.source == Endpoint::ANY {
            self.core.reactor.next_polled(&mut self.core.peers, spins)?
        } else {
            pattern.source.slot()
        };
        let peer = self.core.peers.get_mut(slot)?;
        let status = peer.link.await_oldest(spins)?.take::<SHORT, _>(
            #[inline(always)]
            |frame| {
                let status = frame.whole_tagged(peer.endpoint)?;
                if !pattern.matches(&status)
                    || status.len > buffer.len()
                    || trace::is_on()
                    || !peer.grant.spend(status.len)
                {
                    return None;
                }
                frame.payload.copy_into(buffer);
                Some(status)
            },
        )?;
        peer.counters.count_received(1, status.len);
        self.core.budget.refund(status.len, true);
        if peer.grant.is_low() {
            self.renew_grant(slot);
        }
        Some(status)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn renew_grant(&mut self, slot: usize) {
        self.core.budget.renew_if_low(&mut self.core.peers[slot], &mut self.core.reactor);
        self.pump_all();
        self.allow_short_turns();
    }
}
