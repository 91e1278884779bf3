//! The low-latency path for a long message that answers one on a buffered link. Its receiver is probably waiting.
//!
//! The link sends it straight from the user's buffer, and copies it for retransmission only afterwards, while the peer
//! reads it. An acknowledgement or credit that would soon be due is piggybacked.
#![allow(unsafe_code)]

use super::Engine;
use crate::{
    memory::{Source, Span},
    wire::{
        frame::{Head, Kind, Mode},
        trace,
    },
};

/// No transfer has this id.
const PASSING: u64 = 0;

impl Engine {
    /// Whether a message has come since the last long one went, and little but its `own` bytes waits to be sent.
    pub(super) fn is_answering(&mut self, slot: usize, own: usize) -> bool {
        let peer = &mut self.peers[slot];
        peer.link.is_answering(peer.counters.messages_received(), own, &self.reactor)
    }

    /// Writes a whole message and flushes it, if it is an answer.
    #[inline(never)]
    pub(super) fn answer_whole(
        &mut self,
        slot: usize,
        kind: Kind,
        aux: u32,
        words: &[u64],
        payload: Source<'_>,
    ) -> bool {
        let Some(start) = payload.run().filter(|_| self.is_answering(slot, 0)) else { return false };
        let (peer, head, len) = (&mut self.peers[slot], Head::new(kind, Mode::Whole, aux), payload.len());
        // SAFETY: the payload outlives this call, which takes it back.
        let span = unsafe { Span::new(start, len) };
        let is_written = if peer.link.borrows(&span) {
            peer.link.lend(head, words, &span, 0..len, PASSING)
        } else {
            peer.link.write(head, words, payload)
        };
        if is_written {
            trace::sent(peer.endpoint, head, words, payload);
            self.flush_answer(slot, kind, PASSING);
        }
        is_written
    }

    /// Flushes an answer, and then copies the part that the link has borrowed.
    pub(super) fn flush_answer(&mut self, slot: usize, kind: Kind, transfer: u64) {
        self.peers[slot].link.mark_completed(kind);
        if self.peers[slot].outbound.control.is_empty() {
            self.write_pending_control(slot);
        }
        self.peers[slot].link.flush(&mut self.reactor);
        self.peers[slot].link.give_back(transfer);
    }

    /// Piggybacks an acknowledgement and credit. They bypass the control queue, which would request the service thread.
    /// An answer leaves room for them in the link.
    fn write_pending_control(&mut self, slot: usize) {
        let credit = if self.peers[slot].grant.is_soon_low() { self.renewal(slot) } else { None };
        let peer = &mut self.peers[slot];
        let position = peer.link.early_acknowledgement();
        for (kind, word) in [(Kind::Ack, position), (Kind::Credit, credit)] {
            let is_written =
                word.is_none_or(|word| peer.write(kind, Mode::Whole, 0, &[word, 0], Source::of(&[])));
            debug_assert!(is_written);
        }
    }
}
