//! Sends that skip the queue, and go straight into the link.
//!
//! A long message that answers one on a buffered link has a path of its own, as its receiver is probably waiting. The
//! link sends it from the user's buffer, and copies it for retransmission only afterwards, while the peer reads it.
#![allow(unsafe_code)]

use crate::{
    link::{LONG_FRAME, Reactor},
    memory::{Source, Span},
    message::Endpoint,
    protocol::{
        core::Core,
        peer::{Peer, cost},
    },
    wire::{
        frame::{HEAD_LEN, Head, Kind, Mode},
        trace,
    },
};

/// No transfer has this id.
const NO_TRANSFER: u64 = 0;

/// A message that is to travel in one frame.
#[derive(Clone, Copy)]
pub struct Whole<'a> {
    pub kind: Kind,
    pub aux: u32,
    pub words: &'a [u64],
    pub payload: Source<'a>,
}

/// Writes a whole message into its link, if nothing at all stands in the way. `None` if nothing does but the link is
/// buffered: [`send_buffered`] must then follow.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn send_unbuffered(core: &mut Core, to: Endpoint, message: Whole<'_>) -> Option<bool> {
    let Whole { kind, aux, words, payload } = message;
    let Some(peer) = core.peers.get_mut(to.slot()) else { return Some(false) };
    let (len, cost) = (payload.len(), if kind.needs_credit() { cost(payload.len()) } else { 0 });
    if peer.endpoint != to || !peer.is_clear_for(len) || !peer.credits.covers(cost) || payload.is_on_device()
    {
        return Some(false);
    }
    peer.link.is_unbuffered().then_some(())?;
    if !peer.write(kind, Mode::Whole, aux, words, payload) {
        return Some(false);
    }
    peer.credits.spend(cost);
    peer.counters.count_sent(1, len);
    Some(true)
}

#[inline(always)]
pub fn send_buffered(core: &mut Core, slot: usize, message: Whole<'_>) -> bool {
    let (Whole { kind, aux, words, payload }, len) = (message, message.payload.len());
    let is_answer = len >= LONG_FRAME && send_answer(core, slot, message);
    let peer = &mut core.peers[slot];
    if !is_answer && !peer.write(kind, Mode::Whole, aux, words, payload) {
        return false;
    }
    peer.credits.spend(if kind.needs_credit() { cost(len) } else { 0 });
    peer.counters.count_sent(1, len);
    if !is_answer {
        peer.link.mark_completed(kind);
        peer.link.flush_if_urgent(HEAD_LEN + 8 * words.len() + len, &mut core.reactor);
    }
    true
}

/// Whether a message has come since the last long one went, and little but its `own` bytes waits to be sent.
pub(super) fn is_answering(peer: &mut Peer, reactor: &Reactor, own: usize) -> bool {
    peer.link.is_answering(peer.counters.messages_received(), own, reactor)
}

/// Writes a whole message and flushes it, if it is an answer.
#[inline(never)]
fn send_answer(core: &mut Core, slot: usize, Whole { kind, aux, words, payload }: Whole<'_>) -> bool {
    let (peer, head, len) = (&mut core.peers[slot], Head::new(kind, Mode::Whole, aux), payload.len());
    let Some(start) = payload.run().filter(|_| is_answering(peer, &core.reactor, 0)) else { return false };
    // SAFETY: the payload outlives this call, which takes it back. A panic before that stops the engine.
    let span = unsafe { Span::new(start, len) };
    let lent = peer.link.lend(head, words, &span, 0..len, NO_TRANSFER);
    let is_written = lent.unwrap_or_else(|| peer.link.write(head, words, payload));
    if is_written {
        trace::sent(peer.endpoint, head, words, payload);
        flush_answer(core, slot, kind, NO_TRANSFER);
    }
    is_written
}

/// Flushes an answer, and then copies the part that the link has borrowed.
///
/// An acknowledgement or credit that would soon be due goes with it. They bypass the control queue, which would request
/// the service thread. An answer leaves room for them in the link.
pub(super) fn flush_answer(core: &mut Core, slot: usize, kind: Kind, transfer: u64) {
    let peer = &mut core.peers[slot];
    peer.link.mark_completed(kind);
    if !peer.has_control() {
        let credit = peer.grant.is_soon_low().then(|| core.budget.renewal(peer, &mut core.reactor)).flatten();
        for (kind, word) in [(Kind::Ack, peer.link.early_acknowledgement()), (Kind::Credit, credit)] {
            let is_written =
                word.is_none_or(|word| peer.write(kind, Mode::Whole, 0, &[word, 0], Source::of(&[])));
            debug_assert!(is_written);
        }
    }
    peer.link.flush(&mut core.reactor);
    peer.link.stop_borrowing(transfer, &mut core.reactor);
}
