//! Active messages and replies. They are handled in the order sent: at once where that is possible, and otherwise from
//! the peer's inbox.

mod allocations;
mod cancellations;
mod pause;
mod permit;
mod replies;

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

pub use cancellations::{report_cancellation, report_withdrawal};
pub use permit::Permit;
use permit::Totals;

use self::{allocations::Allocations, cancellations::Cancellations, pause::Admission};
use super::{
    core::Core,
    ops::{BufferOwner, Epoch, Notice, OpId, Phase},
    peer::{Peer, PerPeer, set_slot},
    receive::{Body, Ended, Inbound, OUT_OF_MEMORY, Owner},
};
use crate::{
    memory::{Held, ReceiveBuffer, Span, View},
    wire::{
        Malformed,
        frame::{FramePayload, Invocation, Mode, Reason},
    },
};

/// The capacity that an empty inbox keeps.
const KEPT_QUEUE_CAPACITY: usize = 1024;

/// Where an active message's payload is while its handler runs. `InLink` is still in the link.
pub enum ActivePayload<'a> {
    InLink(View<'a>),
    Copied(&'a [u8]),
    Held(Held),
    /// In the user's buffer, with its length.
    Placed(BufferOwner, usize),
}

/// The user's buffer for an announced payload, `None` for one of the library's, or the reason to decline it.
pub type BufferChoice = Result<Option<(Span, BufferOwner)>, Reason>;

/// What the head of an inbox needs next.
pub enum InboxStep {
    /// Nothing can be done. Whatever changes that makes the inbox ready again.
    Wait,
    /// An entry that needed no handler has left it, or another has come to its head.
    Skip,
    /// The user must choose a buffer for an announced payload of this length, and then [`PeerInboxes::place`] follows.
    Place(Invocation, usize),
    /// [`PeerInboxes::end_delivery`] must follow its handler.
    Run(Invocation, ActivePayload<'static>),
}

/// An entry of an inbox: an active message, or a reply that must not overtake earlier ones.
enum Entry {
    Active {
        invocation: Invocation,
        deadline: Option<Instant>,
        len: usize,
        body: Body,
        is_charged: bool,
        /// Whether the session in which it came has ended.
        is_orphan: bool,
        buffer_owner: Option<BufferOwner>,
    },
    Reply(OpId),
}

impl Entry {
    /// Whether it is a byte stream's message of a session that has ended, or the report of that end. No pause holds it back.
    fn ends_streams(&self, stream_handlers: &[u32]) -> bool {
        matches!(self, Self::Active { is_orphan: true, invocation, .. } if stream_handlers.contains(&invocation.handler))
    }
}

/// One peer's active messages and replies that could not be handled as they came.
#[derive(Default)]
struct PeerInbox {
    entries: VecDeque<Entry>,
    /// How many have left it, which is the sequence number of the first.
    taken: usize,
    /// Whether a reply has joined it since its handlers were last paused.
    has_new_replies: bool,
    /// Whether an entry that [ends streams](Entry::ends_streams) may be behind others.
    has_new_end: bool,
    is_ready: bool,
    is_paused: bool,
    admission: Option<Box<Admission>>,
}

impl PeerInbox {
    fn push(&mut self, peer: &mut Peer, entry: Entry) {
        self.entries.push_back(entry);
        peer.queued_messages = self.entries.len();
    }

    fn bodies(&mut self) -> impl Iterator<Item = (usize, &mut Body)> {
        let numbered = (self.taken..).zip(&mut self.entries);
        numbered.filter_map(
            |(number, it)| if let Entry::Active { body, .. } = it { Some((number, body)) } else { None },
        )
    }
}

/// The inboxes of all peers.
pub struct PeerInboxes {
    inboxes: PerPeer<PeerInbox>,
    /// The slots whose messages are ready for their handlers, and those whose handlers are paused.
    ready: VecDeque<usize>,
    paused: Vec<usize>,
    /// The ids of the handlers that take byte streams' messages.
    stream_handlers: Vec<u32>,
    totals: Arc<Totals>,
    allocations: Allocations,
    pub cancellations: Cancellations,
    /// The deadline of the call that is being queued or handled. It is `None` at all other times, so that messages without
    /// a deadline need not carry or set one.
    pub deadline: Option<Instant>,
    /// Whether the session of the message that is being handled ended while that waited in its inbox.
    is_orphan: bool,
}

impl PeerInboxes {
    pub fn new(core: &Core) -> Self {
        let (inboxes, ready, paused, stream_handlers, allocations, cancellations) = Default::default();
        let totals = Totals::new(core.reactor.wake_fd().clone());
        Self {
            inboxes,
            ready,
            paused,
            stream_handlers,
            allocations,
            cancellations,
            totals,
            deadline: None,
            is_orphan: false,
        }
    }

    /// Lets a handler's messages pass a pause once their session has ended, so that a stream's last bytes precede its error.
    pub fn add_stream_handler(&mut self, handler: u32) {
        if !self.stream_handlers.contains(&handler) {
            self.stream_handlers.push(handler);
        }
    }

    pub fn add_peer(&mut self, slot: usize) {
        set_slot(&mut self.inboxes, slot, PeerInbox::default());
    }

    /// How many inboxes are ready.
    #[inline(always)]
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.ready.len() | self.paused.len() != 0
    }

    #[inline(always)]
    pub fn is_ready(&self, slot: usize) -> bool {
        !self.ready.is_empty() && self.inboxes[slot].is_ready
    }

    /// Frees the inbox of a peer that is to be forgotten. False if it is still in use.
    pub fn release(&mut self, slot: usize) -> bool {
        let inbox = &self.inboxes[slot];
        (!inbox.is_ready && !inbox.is_paused && inbox.entries.is_empty())
            .then(|| self.add_peer(slot))
            .is_some()
    }

    /// Whether the handler of a message that arrives now is the next to run, given its sender's [backlog](Peer::backlog).
    #[inline(always)]
    pub fn is_next(&self, slot: usize, backlog: usize) -> bool {
        let ahead = backlog | self.ready.len();
        ahead | self.paused.len() == 0 || (ahead == 0 && !self.inboxes[slot].is_paused)
    }

    /// Keeps a message whose handler cannot run now.
    pub fn queue(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbound,
        invocation: Invocation,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let (slot, inbox) = (inbound.slot(), &mut self.inboxes[inbound.slot()]);
        let (body, is_charged) = match payload {
            FramePayload::Whole(bytes) => (Body::Held(Held::copy_of(bytes).ok_or(OUT_OF_MEMORY)?), true),
            FramePayload::Transfer { mode, id, len } => {
                let owner = Owner::Inbox(inbox.taken + inbox.entries.len());
                let Some(_) = inbound.expect(core, id, len, mode, owner)? else { return Ok(()) };
                (Body::Transfer(id), mode == Mode::Pushed)
            }
        };
        let (deadline, len) = (self.deadline, payload.len());
        let entry = Entry::Active {
            invocation,
            deadline,
            len,
            body,
            is_charged,
            is_orphan: false,
            buffer_owner: None,
        };
        inbox.push(&mut core.peers[slot], entry);
        if !inbox.is_paused {
            self.make_ready(core, slot);
        }
        Ok(())
    }

    /// Queues the report of a session's end behind the peer's messages. Its handler gets `value` as a placed payload.
    #[cfg(feature = "tokio")]
    pub fn queue_own(&mut self, core: &mut Core, slot: usize, invocation: Invocation, value: BufferOwner) {
        let (body, buffer_owner) = (Body::Held(Held::EMPTY), Some(value));
        let entry = Entry::Active {
            invocation,
            len: 0,
            body,
            is_charged: false,
            is_orphan: true,
            buffer_owner,
            deadline: None,
        };
        self.inboxes[slot].has_new_end = true;
        self.inboxes[slot].push(&mut core.peers[slot], entry);
        self.make_ready(core, slot);
    }

    fn make_ready(&mut self, core: &mut Core, slot: usize) {
        core.reactor.note_activity();
        core.reactor.require_full_turn();
        if !mem::replace(&mut self.inboxes[slot].is_ready, true) {
            self.ready.push_back(slot);
        }
    }

    pub fn on_transfer_end(&mut self, core: &mut Core, slot: usize, ended: Ended) {
        let (Ended { owner, payload, failure, .. }, inbox) = (ended, &mut self.inboxes[slot]);
        if let Owner::Inbox(number) = owner {
            if let Some(Entry::Active { body, .. }) = inbox.entries.get_mut(number.wrapping_sub(inbox.taken))
            {
                *body = payload.map_or(Body::Gone, Body::Held);
            }
            failure.into_iter().for_each(|error| core.notify(Notice::Failed(error)));
            self.make_ready(core, slot);
        } else if let Owner::Reply(call) = owner {
            let result = payload.ok_or_else(|| core.loss_of_message(core.peers[slot].endpoint));
            self.settle_reply(core, slot, call, result);
        }
    }

    /// The inbox whose turn it is. It stays marked as ready until [`end_turn`](Self::end_turn).
    pub fn next_ready(&mut self) -> Option<usize> {
        self.ready.pop_front()
    }

    pub fn end_turn(&mut self, slot: usize, may_have_more: bool) {
        self.inboxes[slot].is_ready = may_have_more;
        if may_have_more {
            self.ready.push_back(slot);
        }
    }

    pub fn step(&mut self, core: &mut Core, inbound: &Inbound) -> InboxStep {
        let (slot, inbox) = (inbound.slot(), &self.inboxes[inbound.slot()]);
        match inbox.entries.front() {
            None => return InboxStep::Wait,
            Some(entry @ Entry::Active { .. })
                if (inbox.is_paused || !self.may_run_handlers(core, slot))
                    && !entry.ends_streams(&self.stream_handlers) =>
            {
                self.pause(core, slot);
                if self.allocations.stop_waiting(slot) {
                    self.retry_allocations(core);
                }
                let has_new_end = mem::take(&mut self.inboxes[slot].has_new_end);
                return if has_new_end { self.let_ends_overtake(slot) } else { InboxStep::Wait };
            }
            Some(&Entry::Active { body: Body::Transfer(id), invocation, len, .. }) => {
                let needs_place = inbound.get(id).is_some_and(|transfer| !transfer.is_flowing())
                    && self.allocations.admit(slot, len, core.config().max_allocation.0);
                return if needs_place { InboxStep::Place(invocation, len) } else { InboxStep::Wait };
            }
            Some(&Entry::Reply(call)) if core.ops.phase(call) == Phase::Calling => return InboxStep::Wait,
            Some(_) => core.reactor.note_activity(),
        }
        if !self.allocations.is_empty() && self.allocations.remove(slot) {
            self.retry_allocations(core);
        }
        let inbox = &mut self.inboxes[slot];
        let entry = inbox.entries.pop_front();
        (inbox.taken, core.peers[slot].queued_messages) = (inbox.taken + 1, inbox.entries.len());
        if inbox.entries.is_empty() {
            inbox.entries.shrink_to(KEPT_QUEUE_CAPACITY);
        }
        match entry {
            Some(Entry::Active { invocation, deadline, len, body, is_charged, is_orphan, buffer_owner }) => {
                core.budget.refund(len, is_charged);
                let Body::Held(bytes) = body else {
                    core.drop_later(buffer_owner);
                    invocation.call.inspect(|&call| self.cancellations.remove(slot, call));
                    return InboxStep::Skip;
                };
                (self.deadline, self.is_orphan) = (deadline, is_orphan);
                let placed = buffer_owner.map(|buffer_owner| ActivePayload::Placed(buffer_owner, len));
                return InboxStep::Run(invocation, placed.unwrap_or(ActivePayload::Held(bytes)));
            }
            Some(Entry::Reply(call)) if core.ops.phase(call) == Phase::Answered => {
                core.complete(call.index())
            }
            _ => {}
        }
        InboxStep::Skip
    }

    #[inline(always)]
    pub fn end_delivery(&mut self) {
        (self.deadline, self.is_orphan) = (None, false);
    }

    /// The epoch of the call that is being handled.
    #[inline]
    pub fn call_epoch(&self) -> Epoch {
        if self.is_orphan { Epoch::default() } else { self.cancellations.epoch() }
    }

    /// Cancels the calls of a session that has ended, also those whose handlers have yet to run.
    pub fn end_session(&mut self, core: &mut Core, slot: usize) {
        self.cancellations.end_session(slot);
        let inbox = &mut self.inboxes[slot];
        for entry in &mut inbox.entries {
            if let Entry::Active { is_orphan, .. } = entry {
                *is_orphan = true;
            }
        }
        if inbox.entries.iter().any(|entry| entry.ends_streams(&self.stream_handlers)) {
            inbox.has_new_end = true;
            self.make_ready(core, slot);
        }
    }

    #[cold]
    fn retry_allocations(&mut self, core: &mut Core) {
        self.allocations.waiters().to_vec().into_iter().for_each(|waiter| self.make_ready(core, waiter));
    }

    /// Accepts the payload at the head of an inbox, into the user's buffer or else one of the library's, or declines it.
    pub fn place(&mut self, core: &mut Core, inbound: &mut Inbound, choice: BufferChoice) {
        let slot = inbound.slot();
        let Some(&mut Entry::Active { body: Body::Transfer(id), len, ref mut buffer_owner, .. }) =
            self.inboxes[slot].entries.front_mut()
        else {
            return;
        };
        core.reactor.note_activity();
        let buffer = choice.and_then(|choice| {
            let buffer = match choice {
                Some((span, owner)) => {
                    *buffer_owner = Some(owner);
                    (span.len() >= len).then(|| ReceiveBuffer::in_span(span))
                }
                None => {
                    let buffer =
                        (len <= core.config().max_allocation.0).then(|| ReceiveBuffer::allocate(len));
                    buffer.flatten().inspect(|_| self.allocations.add(slot, len))
                }
            };
            buffer.ok_or(Reason::TooLong)
        });
        let ended = match buffer {
            Ok(buffer) => inbound
                .redirect(core, id)
                .map(|it| it.buffer = buffer)
                .and_then(|()| inbound.accept(core, id)),
            Err(reason) => inbound.decline(core, id, reason),
        };
        ended.into_iter().for_each(|ended| self.on_transfer_end(core, slot, ended));
    }

    /// The sequence numbers and the payloads of the complete messages in an inbox.
    pub fn complete_messages(&mut self, slot: usize) -> impl Iterator<Item = (usize, &Held)> {
        self.inboxes[slot]
            .bodies()
            .filter_map(|(number, body)| if let Body::Held(it) = body { Some((number, &*it)) } else { None })
    }

    /// For a lost peer: no message may be handled in place of an earlier one whose payload will never come.
    pub fn drop_behind_gap(&mut self, slot: usize) {
        let bodies = self.inboxes[slot].bodies().map(|(_, body)| body);
        let behind = bodies.skip_while(|body| !matches!(body, Body::Transfer(_)));
        behind.filter(|body| matches!(body, Body::Held(_))).for_each(|body| *body = Body::Gone);
    }
}
