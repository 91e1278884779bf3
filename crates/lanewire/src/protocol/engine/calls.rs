//! The user's calls. Each starts its peer's connection if that is still to be made, and then goes to its part.

use std::time::Duration;

use super::Engine;
use crate::{
    error::{ErrorKind, Result},
    memory::{Source, Span},
    message::{Endpoint, Envelope, Filter, Flow, Level, Pattern, Status},
    protocol::{
        ops::{OpId, OpRef, Phase},
        rma::order_direct_accesses,
        send::{self, Outgoing, Whole},
        tagged::Destination,
    },
    region::{CounterView, Remote},
    wire::{
        access::Action,
        frame::{HAS_DEADLINE, Header, Kind, Reason, TimedWords},
    },
};

impl Envelope {
    /// True if the message is in its link, and the send is complete.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn send_now(&self, engine: &mut Engine, to: Endpoint, payload: Source<'_>) -> bool {
        self.level == Level::Local
            && match self.data {
                None => engine.send_now(to, Kind::Tagged, self.channel, &[self.tag], payload),
                Some(data) => engine.send_now(to, Kind::Tagged, self.channel, &[self.tag, data], payload),
            }
    }

    #[inline(never)]
    pub(crate) fn start_send(&self, engine: &mut Engine, to: Endpoint, source: Span) -> OpId {
        engine.start_send(
            Status::sent(to, self, source.len()),
            self.header(),
            source,
            self.level,
            self.timeout,
        )
    }
}

impl Engine {
    /// Starts an operation with a peer that must be open. `begin` gets its slot.
    #[inline]
    fn start(
        &mut self,
        peer: Endpoint,
        timeout: Option<Duration>,
        begin: impl FnOnce(&mut Self, usize) -> Result<OpId>,
    ) -> OpId {
        self.guarded(|engine| match engine.open_slot(peer).and_then(|slot| begin(engine, slot)) {
            Ok(op) => engine.core.with_timeout(op, timeout),
            Err(error) => engine.core.failed_op(error),
        })
    }

    /// Writes a whole message into its link, if nothing at all stands in the way.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send_now(
        &mut self,
        to: Endpoint,
        kind: Kind,
        aux: u32,
        words: &[u64],
        payload: Source<'_>,
    ) -> bool {
        match send::send_unbuffered(&mut self.core, to, Whole { kind, aux, words, payload }) {
            Some(is_sent) => is_sent,
            None => self.send_buffered(to.slot(), (kind, aux), words, payload),
        }
    }

    /// It takes the message in parts, so that the caller's fast path need not store it in memory.
    #[inline(never)]
    fn send_buffered(&mut self, slot: usize, head: (Kind, u32), words: &[u64], payload: Source<'_>) -> bool {
        let message = Whole { kind: head.0, aux: head.1, words, payload };
        self.guarded(|engine| send::send_buffered(&mut engine.core, slot, message))
    }

    /// Starts a tagged send, which may be done at once.
    pub fn start_tagged(&mut self, to: Endpoint, envelope: &Envelope, source: Span) -> OpId {
        if envelope.send_now(self, to, Source::whole(&source)) {
            return self.core.completed_op(Status::sent(to, envelope, source.len()));
        }
        envelope.start_send(self, to, source)
    }

    /// Starts a send that reads `source` until the operation is done.
    pub fn start_send(
        &mut self,
        status: Status,
        header: Header,
        source: Span,
        level: Level,
        timeout: Option<Duration>,
    ) -> OpId {
        self.start(status.source, timeout, |Self { core, outbound, .. }, slot| {
            let (op, _) = core.ops.open(Phase::Sending, status);
            outbound[slot].start(core, Outgoing::new(header, source, level, Some(op.index())));
            Ok(op)
        })
    }

    /// Sends or copies a message, and never waits.
    pub fn send_or_copy(&mut self, to: Endpoint, header: Header, payload: Source<'_>) -> Result<Flow> {
        if self.send_now(to, header.kind, header.aux, header.words(), payload) {
            return Ok(Flow::Accepted);
        }
        let slot = self.open_slot(to)?;
        self.guarded(|engine| engine.outbound[slot].start_copy(&mut engine.core, header, payload))
    }

    /// Completes a short send that cannot leave yet, by copying it, if the queue of copies has room.
    pub fn copy_if_short(&mut self, id: OpId) {
        if self.core.ops.phase(id) == Phase::Sending {
            let slot = self.core.ops[id.index()].status.source.slot();
            self.guarded(|engine| engine.outbound[slot].copy_if_short(&mut engine.core, id.index()));
        }
    }

    /// Calls [`copy_if_short`](Self::copy_if_short) for every operation with a listener.
    pub fn copy_listened_sends(&mut self) {
        for index in self.core.ops.indexes() {
            if self.core.ops[index].has_listener() {
                self.copy_if_short(self.core.ops.id(index));
            }
        }
    }

    /// Starts a call, which reads `source` until the operation is done.
    #[inline]
    pub fn start_call(
        &mut self,
        to: Endpoint,
        handler: u32,
        args: &[u64],
        source: Span,
        timeout: Option<Duration>,
    ) -> OpId {
        self.start(to, None, |engine, slot| {
            let (op, _) = engine
                .core
                .ops
                .open(Phase::Calling, Status { channel: handler, ..Status::of(to, source.len()) });
            let (header, payload) =
                (Header::new(Kind::Call, handler, Some(op.0), args), Source::whole(&source));
            let is_sent = match timeout {
                None => engine.send_now(to, Kind::Call, handler, header.words(), payload),
                Some(timeout) => engine.send_timed_call_now(op, timeout, &header, payload),
            };
            if !is_sent {
                engine.outbound[slot]
                    .start(&mut engine.core, Outgoing::new(header, source, Level::Local, Some(op.index())));
            }
            Ok(op)
        })
    }

    /// Sets a call's deadline, and sends the call as [`send_now`](Self::send_now) does.
    #[inline(never)]
    fn send_timed_call_now(
        &mut self,
        op: OpId,
        timeout: Duration,
        header: &Header,
        payload: Source<'_>,
    ) -> bool {
        self.core.with_timeout(op, Some(timeout));
        let (to, aux) = (self.core.ops[op.index()].status.source, header.aux | HAS_DEADLINE);
        TimedWords::new(header.words(), timeout)
            .is_some_and(|words| self.send_now(to, Kind::Call, aux, words.as_slice(), payload))
    }

    /// For a reply that is sent after its handler has returned. Past the limit on unread replies, the call fails instead.
    pub fn admit_late_reply(&mut self, caller: Endpoint, call: u64, len: usize) -> Result<()> {
        let peer = &self.core.peers[self.core.slot_of(caller)?];
        if !peer.replies.refuses(len, self.core.config().unmatched_budget.0) {
            return Ok(());
        }
        let what = "has left too many replies unread (LANEWIRE_UNMATCHED_BUDGET), so its call has failed";
        let error = peer.link.error(ErrorKind::Limit, what);
        self.refuse_call(caller, call, Reason::UnreadReplies);
        Err(error)
    }

    pub fn refuse_call(&mut self, caller: Endpoint, call: u64, reason: Reason) {
        // A caller that has gone needs no answer.
        let _ = self.send_or_copy(
            caller,
            Header::new(Kind::Reply, reason as u32, Some(call), &[]),
            Source::of(&[]),
        );
    }

    /// As [`start_receive`](Self::start_receive), but only if the receive has no deadline and need only be posted.
    /// That leaves no work for the service thread.
    #[inline(always)]
    pub fn post_now(&mut self, filter: &Filter, sink: impl FnOnce() -> Span) -> Option<OpRef> {
        if filter.timeout.is_some() || !self.is_source_clear(filter.pattern.source) {
            return None;
        }
        let at = self.tagged.ready_record(&self.core.ops)?;
        self.tagged.post(&mut self.core.ops, at, &filter.pattern, sink());
        Some(at)
    }

    /// Starts a receive that may write to `sink` until the operation is done.
    #[inline]
    pub fn start_receive(&mut self, &Filter { ref pattern, timeout }: &Filter, sink: Destination) -> OpId {
        let waiting = self.tagged.find(pattern);
        // Connecting may fail at once, which ends the peer's operations. This one must not exist by then.
        if waiting.is_none()
            && let Err(error) = self.check_source(pattern.source)
        {
            return self.core.failed_op(error);
        }
        let id = self.tagged.open(&mut self.core, pattern, sink, waiting.is_none());
        if let Some(position) = waiting {
            self.deliver_waiting(id.index(), position);
        }
        self.core.with_timeout(id, timeout)
    }

    #[inline(never)]
    fn deliver_waiting(&mut self, index: usize, position: usize) {
        self.guarded(|Self { core, inbound, tagged, .. }| {
            tagged.deliver_waiting(core, inbound, index, position)
        });
    }

    /// Waiting for one peer connects to it, or its death could never be noticed.
    #[inline(always)]
    fn check_source(&mut self, source: Endpoint) -> Result<()> {
        if self.is_source_clear(source) { Ok(()) } else { self.open_slot(source).map(drop) }
    }

    #[inline(always)]
    fn is_source_clear(&self, source: Endpoint) -> bool {
        match self.core.peer(source) {
            Some(peer) => peer.is_clear_for(0),
            None => source == Endpoint::ANY,
        }
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Result<Option<Status>> {
        let found = self.tagged.probe(&self.core, &self.inbound, pattern);
        self.end_probe(pattern, found)
    }

    #[inline(always)]
    fn end_probe<T>(&mut self, pattern: &Pattern, found: Option<T>) -> Result<Option<T>> {
        if found.is_some() {
            self.core.history.end_probe();
            return Ok(found);
        }
        self.core.history.failed_probe = Some(*pattern);
        self.check_source(pattern.source).map(|()| None)
    }

    /// Declares that a handler takes byte streams' messages.
    pub fn add_stream_handler(&mut self, handler: u32) {
        self.active.add_stream_handler(handler);
    }

    /// Whether the next turn runs handlers for a peer's messages.
    pub fn has_ready_inbox(&self, peer: Endpoint) -> bool {
        self.core.slot_of(peer).is_ok_and(|slot| self.active.is_ready(slot))
    }

    /// Takes a message out of matching, for [`receive_claimed`](Self::receive_claimed).
    pub fn claim(&mut self, pattern: &Pattern) -> Result<Option<(OpId, Status)>> {
        let found = self.tagged.claim(&mut self.core, &mut self.inbound, pattern);
        self.end_probe(pattern, found)
    }

    /// False if the operation is no claim.
    pub fn receive_claimed(&mut self, id: OpId, sink: Destination) -> bool {
        self.guarded(|Self { core, inbound, tagged, .. }| tagged.receive_claimed(core, inbound, id, sink))
    }

    /// Starts a put or an accumulate that reads `buffer` until the operation is done. With `may_linger`, a long
    /// copy is left to later turns.
    pub fn start_put(&mut self, remote: &Remote, action: Action, buffer: Span, may_linger: bool) -> OpId {
        self.start(remote.peer, remote.timeout, |engine, slot| {
            engine.initiator(slot).lingering_if(may_linger).put(remote, action, buffer)
        })
    }

    /// Does, sends or copies a put, and never waits.
    pub fn put_or_copy(&mut self, remote: &Remote, action: Action, buffer: Span) -> Result<Flow> {
        let slot = self.open_slot(remote.peer)?;
        self.guarded(|engine| engine.initiator(slot).put_or_copy(remote, action, buffer))
    }

    /// Starts a get or a fetching atomic that reads `operands` and writes `buffer` until the operation is done.
    pub fn start_get(
        &mut self,
        remote: &Remote,
        action: Action,
        operands: Span,
        buffer: Span,
        may_linger: bool,
    ) -> OpId {
        self.start(remote.peer, remote.timeout, |engine, slot| {
            engine.initiator(slot).lingering_if(may_linger).get(remote, action, operands, buffer)
        })
    }

    /// Starts an operation that is done once every earlier access to a peer has taken effect.
    pub fn start_flush(&mut self, to: Endpoint, timeout: Option<Duration>) -> OpId {
        order_direct_accesses();
        // A refusal says more than the end of the session that followed it.
        if let (Err(_), Ok(slot)) = (self.open_slot(to), self.core.slot_of(to))
            && let Some(failure) = self.core.peers[slot].accesses.take_failure()
        {
            return self.core.failed_op(failure);
        }
        self.start(to, timeout, |engine, slot| Ok(engine.initiator(slot).flush(true)))
    }

    /// Makes whatever is started to a peer from now on take effect after its earlier accesses. A fence is a flush that
    /// nobody waits for.
    pub fn fence(&mut self, to: Endpoint) -> Result<()> {
        order_direct_accesses();
        let slot = self.open_slot(to)?;
        if self.core.peers[slot].accesses.fence() {
            let id = self.guarded(|engine| engine.initiator(slot).flush(false));
            self.detach(id, None);
        }
        Ok(())
    }

    /// Starts an operation that is done when a counter has reached a value, and fails if `from` is lost first.
    pub fn start_watch(
        &mut self,
        view: &CounterView,
        value: u64,
        from: Endpoint,
        timeout: Option<Duration>,
    ) -> OpId {
        let is_open = self.check_source(from);
        match self.watches.start(&mut self.core, view, value, from, is_open) {
            Ok(op) => self.core.with_timeout(op, timeout),
            Err(error) => self.core.failed_op(error),
        }
    }
}
