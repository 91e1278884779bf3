//! What byte streams need of the engine beyond active messages: reading a ring in place, a queue that they limit
//! themselves, and the ends of sessions in order with the messages.

use super::Engine;
use crate::{
    error::{Error, ErrorKind, Result},
    link::{Consumed, Next},
    memory::{Source, View},
    message::Endpoint,
    protocol::send::{LARGE, Outgoing},
    wire::{
        byte_stream::HANDLER,
        frame::{Header, Invocation, Kind},
        trace,
    },
};

/// What the streams' handler gets as a placed payload, after the last message of a session.
pub struct SessionEnd {
    pub error: Error,
    /// The value that this end raised [`Engine::watch_session_ends`] to.
    pub count: u64,
}

/// How a link takes a stream's bytes.
#[derive(Clone, Copy)]
pub struct Carriage {
    /// The longest payload that needs neither a second frame nor a rendezvous.
    pub chunk_len: usize,
    pub is_shared_memory: bool,
}

impl Engine {
    /// Reports the ends of sessions to the streams' handler from now on. Returns how many it has reported.
    pub fn watch_session_ends(&mut self) -> u64 {
        *self.session_ends.get_or_insert(0)
    }

    pub(super) fn report_session_end(&mut self, slot: usize, error: &Error) {
        let Some(count) = &mut self.session_ends else { return };
        *count += 1;
        let end = Box::new(SessionEnd { error: error.clone(), count: *count });
        self.active.queue_own(
            &mut self.core,
            slot,
            Invocation { handler: HANDLER, ..Invocation::EMPTY },
            end,
        );
    }

    /// An error whose text is the peer's label and then `what`.
    pub fn error_about(&self, peer: Endpoint, kind: ErrorKind, what: &str) -> Error {
        self.core
            .slot_of(peer)
            .map_or_else(|error| error, |slot| self.core.peers[slot].link.error(kind, what))
    }

    pub fn unmatched_budget(&self) -> usize {
        self.core.config().unmatched_budget.0
    }

    /// It fails if the session has ended or is closing.
    pub fn carriage(&self, peer: Endpoint) -> Result<Carriage> {
        let link = &self.core.peers[self.core.open_slot(peer)?].link;
        let chunk_len = link.ring_chunk_len().unwrap_or(link.frame_limit()).min(LARGE);
        Ok(Carriage { chunk_len, is_shared_memory: link.is_unbuffered() })
    }

    /// Sends a stream's message, or queues a copy however long the queue is. Returns the id of a message that was queued.
    pub fn send_or_queue(&mut self, to: Endpoint, args: &[u64], payload: &[u8]) -> Result<Option<u64>> {
        if self.send_now(to, Kind::Active, HANDLER, args, Source::of(payload)) {
            return Ok(None);
        }
        let slot = self.core.open_slot(to)?;
        let message = Outgoing::copied(Header::new(Kind::Active, HANDLER, None, args), Source::of(payload))?;
        let id = self.outbound[slot].next_id();
        self.guarded(|engine| engine.outbound[slot].start(&mut engine.core, message));
        Ok(Some(id))
    }

    pub fn is_queued(&self, to: Endpoint, id: u64) -> bool {
        self.core.slot_of(to).is_ok_and(|slot| self.outbound[slot].is_queued_up_to(id))
    }

    /// Sends what the links have batched.
    pub fn flush_links(&mut self) {
        if !self.core.reactor.writers().is_empty() {
            self.pump_all();
        }
    }

    /// Offers `take` the arguments and the payload of each stream message that is next in a peer's ring, until it returns
    /// false. That message stays in the ring. An empty ring is checked up to `spins` more times.
    pub fn read_in_place(
        &mut self,
        from: Endpoint,
        spins: u32,
        mut take: impl FnMut(&[u64], View<'_>) -> bool,
    ) {
        let (slot, mut invocation, mut consumed) = (from.slot(), Invocation::EMPTY, Consumed::default());
        if trace::is_on() || !self.core.peer(from).is_some_and(|it| self.active.is_next(slot, it.backlog())) {
            return;
        }
        let peer = &mut self.core.peers[slot];
        peer.link.take_frames::<false>(spins, &mut consumed, |frame| {
            let is_taken = frame.whole_active(&mut invocation)
                && (invocation.handler, invocation.call) == (HANDLER, None)
                && take(invocation.args.as_slice(), frame.payload);
            if is_taken { Next::Continue } else { Next::Leave }
        });
        if !consumed.is_empty() {
            self.core.budget.book(peer, &mut self.core.reactor, consumed);
            self.flush_links();
        }
    }
}
