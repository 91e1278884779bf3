//! Gives each frame, and each event of a link, to the part that it concerns.

use std::mem;

use slab::Slab;

use super::{Engine, Host, PeerEvent, handlers};
use crate::{
    error::ErrorKind,
    link::{
        Consumed, FrameOutcome, Incoming, LaneChange, Loss, MappingEvents, Protocol, Reactor, Sink,
        rdma::{Purpose, Window},
        single_copy::receive_files,
    },
    memory::{ReceiveBuffer, Source, View},
    message::Endpoint,
    os::{self, cuda::Import},
    protocol::{
        budget::LONG_INBOX,
        core::Core,
        ops::{Notice, OpId},
        peer::{Peer, SendCredits},
        receive::{COPIED_PER_TURN, Ended, Owner},
    },
    region::Key,
    wire::{
        Malformed,
        device::DeviceOffer,
        frame::{DecodedFrame, Frame, FramePayload, Invocation, Kind, Mode, Quota, Reason},
        trace,
    },
};

impl<H: Host> Sink<H> for Engine {
    #[inline(always)]
    fn consume(&mut self, source: Endpoint, frame: Frame<'_>, host: &mut H) -> bool {
        let mut invocation;
        !trace::is_on()
            && match frame.whole_tagged(source) {
                Some(status) => {
                    let Core { ops, reactor, notices, .. } = &mut self.core;
                    self.tagged.fill(ops, (&mut reactor.timers, notices), status, frame.payload)
                }
                None => {
                    invocation = Invocation::EMPTY;
                    frame.whole_active(&mut invocation)
                        && handlers::run_in_place(self, source, &invocation, frame.payload, host)
                }
            }
    }

    #[inline(always)]
    fn on_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut H,
        consumed: &mut Consumed,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        if self.consume(source, frame, host) {
            consumed.add(frame.payload.len());
            return Ok(FrameOutcome::Taken);
        }
        let (Self { core, inbound, tagged, .. }, payload) = (&mut *self, FramePayload::Whole(frame.payload));
        let outcome = match frame.whole_tagged(source) {
            Some(status) if tagged.on_message(core, inbound, status, payload, may_wait)? => {
                FrameOutcome::Taken
            }
            Some(_) => FrameOutcome::Left,
            None => {
                // This frame may be a request for credit, so the accounts must be up to date.
                self.book(source.slot(), mem::take(consumed));
                self.on_other_frame(source, frame, host, may_wait)?
            }
        };
        if outcome != FrameOutcome::Left {
            trace::received(source, frame);
            self.core.reactor.note_activity();
        }
        Ok(outcome)
    }
}

impl Engine {
    #[inline(never)]
    fn on_other_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut impl Host,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        let Core { offer, peers, reactor, .. } = &mut self.core;
        *offer = frame.offer().filter(|_| peers[source.slot()].link.start_single_copy(reactor).is_some());
        if let Some(offer) = *offer {
            self.map_buffer(source.slot(), offer.key);
        }
        let (slot, core) = (source.slot(), &mut self.core);
        let (inbound, outbound, target) =
            (&mut self.inbound[slot], &mut self.outbound[slot], &mut self.targets[slot]);
        match frame.decode(source)? {
            DecodedFrame::Chunk { id, offset, bytes } => self.on_chunk(slot, id, offset, bytes)?,
            DecodedFrame::Tagged(_, FramePayload::Whole(_)) => {
                return Err(Malformed("a message changed while it was read"));
            }
            DecodedFrame::Tagged(status, transfer) => {
                if !self.tagged.on_message(core, &mut self.inbound, status, transfer, may_wait)? {
                    return Ok(FrameOutcome::Left);
                } else if let FramePayload::Transfer { mode: Mode::Pushed, id, .. } = transfer {
                    self.inbound[slot].refuse_read(core, id);
                }
            }
            DecodedFrame::Active(invocation, payload) => {
                handlers::on_message(self, source, invocation, payload, host)?
            }
            DecodedFrame::TimedCall(invocation, time_left, payload) => {
                handlers::on_timed_call(self, source, (invocation, time_left), payload, host)?
            }
            DecodedFrame::CallNotice { call, notice } => self.on_call_notice(slot, call, notice),
            DecodedFrame::Aborted => {
                self.sessions.note_abort(slot);
                core.peers[slot].link.on_goodbye_received(0, &mut core.reactor);
                return Ok(FrameOutcome::Last);
            }
            DecodedFrame::Reply { call, outcome, frame_payload } => {
                self.active.on_reply(core, (inbound, outbound), OpId(call), outcome, frame_payload)?
            }
            DecodedFrame::Put(access, payload) => target.on_put(core, inbound, &access, payload)?,
            DecodedFrame::Get(access, operands) => target.on_get(core, outbound, &access, operands)?,
            DecodedFrame::Shape(payload) => target.on_shape(core, inbound, payload)?,
            DecodedFrame::Answer { get, refusal, frame_payload } => {
                self.initiator(slot).on_answer(OpId(get), refusal, frame_payload)?
            }
            DecodedFrame::Accept { id, len } => outbound.on_accept(core, id, len),
            DecodedFrame::Decline { id, reason } => outbound.on_decline(core, id, reason),
            DecodedFrame::Done { id } => outbound.on_done(core, id),
            DecodedFrame::Resend { id } => outbound.on_resend(core, id),
            DecodedFrame::Recall { id, pushed } => inbound.on_recall(core, id, pushed as usize)?,
            DecodedFrame::Share { id, ticket } => {
                outbound.on_share(core, id, ticket);
                let key = core.peers[slot].link.single_copy().map_or(0, |it| it.sender.target_key(ticket));
                self.map_buffer(slot, key);
            }
            DecodedFrame::Cancel { id: 0 } => self.on_sender_exiting(source),
            DecodedFrame::Cancel { id } => self.decline(slot, id, Reason::Cancelled),
            DecodedFrame::Abort { id, reason } => {
                // An announcement that was never accepted is charged to no budget, so it cannot stay as a failed message.
                let failure = reason
                    .filter(|_| inbound.get(id).is_some_and(|it| it.is_flowing()))
                    .map(|reason| core.refusal(slot, reason, 0));
                let ended = inbound.give_up(core, id).map(|ended| Ended { failure, ..ended });
                self.end_transfer(slot, ended);
            }
            DecodedFrame::DeviceOffer(offer) => self.on_device_offer(slot, offer)?,
            DecodedFrame::Map { id, answer } => outbound.on_map_answer(core, id, answer),
            DecodedFrame::ReadOffer { id, window, is_early } => {
                inbound.on_read_offer(core, id, window, is_early)?
            }
            DecodedFrame::Confirm { id } => {
                core.send_control(slot, Kind::Done, [id, 0]);
                return Ok(FrameOutcome::Confirmed);
            }
            DecodedFrame::Credit { bytes } => {
                core.peers[slot].credits.add(bytes as usize);
                core.reactor.schedule_write(slot);
            }
            DecodedFrame::CreditRequest { bytes } => {
                core.budget.on_request(&mut core.peers, &mut core.reactor, slot, bytes)
            }
            DecodedFrame::Quota { change, amount } => self.on_quota(slot, change, amount as usize),
            DecodedFrame::Ack { position } => core.peers[slot].link.on_ack(position, &mut core.reactor)?,
            DecodedFrame::Open { key } => target.on_window_request(core, key)?,
            DecodedFrame::Window { key, window } => {
                let window = Window::decode(&Source::View(window).to_vec())?;
                if core
                    .rdma(slot)
                    .is_some_and(|mut rdma| rdma.windows().on_answer(Key::from_bits(key), window))
                {
                    core.reactor.schedule_write(slot);
                }
            }
            DecodedFrame::Goodbye { taken, messages, lives_on } => {
                core.peers[slot].link.on_goodbye_received(taken, &mut core.reactor);
                outbound.on_goodbye(core, taken, messages, lives_on);
                return Ok(FrameOutcome::Last);
            }
        }
        Ok(FrameOutcome::Taken)
    }

    /// Maps the message buffer that a peer has named, unless the key is 0.
    fn map_buffer(&mut self, slot: usize, key: u64) {
        if key != 0 && self.core.peers[slot].accesses.mappings.locate_buffer(key, 0, 0).is_none() {
            receive_files(self, slot);
        }
    }

    fn on_device_offer(&mut self, slot: usize, offer: DeviceOffer) -> Result<(), Malformed> {
        if offer.export != 0 && Import::find(offer.export).is_none() {
            receive_files(self, slot);
        }
        let (regions, inbound) = (self.core.regions.clone(), &mut self.inbound[slot]);
        let table = inbound.get(offer.id).filter(|it| it.owner == Owner::Put).map(|_| regions.read());
        let may_write = table.as_ref().is_none_or(|table| self.targets[slot].may_write_put(offer.id, table));
        inbound.on_device_offer(&mut self.core, offer, may_write)
    }

    #[inline]
    pub(super) fn advance_single_copies(&mut self) {
        let mut at = 0;
        while let Some(&slot) = self.core.copying.get(at) {
            let mut budget = COPIED_PER_TURN;
            while let Some(ended) = self.inbound[slot].advance_copies(&mut self.core, &mut budget) {
                self.end_transfer(slot, Some(ended));
            }
            if self.inbound[slot].has_copies() {
                at += 1;
            } else {
                self.core.copying.swap_remove(at);
                self.core.remove_task();
            }
        }
    }

    fn on_quota(&mut self, slot: usize, change: Quota, amount: usize) {
        let Core { budget, peers, reactor, .. } = &mut self.core;
        match change {
            Quota::RecallCredit => self.outbound[slot].on_credit_recall(&mut self.core, amount),
            Quota::GrantAnnouncements => self.outbound[slot].on_granted_announcements(&mut self.core, amount),
            Quota::ReturnCredit => budget.on_returned(peers, reactor, slot, amount),
            Quota::RequestAnnouncements => budget.announcements.on_request(&mut peers[slot], reactor),
            Quota::ReturnAnnouncements => budget.announcements.on_returned(peers, reactor, slot, amount),
        }
    }

    /// Tells a transfer's owner that it is over.
    fn end_transfer(&mut self, slot: usize, ended: Option<Ended>) {
        let (core, Some(ended)) = (&mut self.core, ended) else { return };
        match ended.owner {
            Owner::Unmatched(_) | Owner::Claim(_) | Owner::Receive(_) => {
                self.tagged.on_transfer_end(core, &mut self.inbound, ended)
            }
            Owner::Inbox(_) | Owner::Reply(_) => self.active.on_transfer_end(core, slot, ended),
            Owner::Put | Owner::Shape => self.targets[slot].on_transfer_end(core, ended),
            Owner::Fetch(_) => self.initiator(slot).on_transfer_end(ended),
            Owner::Nobody => {}
        }
    }

    fn finish_transfer(&mut self, slot: usize, id: u64) {
        let ended = self.inbound[slot].finish(&mut self.core, id);
        self.end_transfer(slot, ended);
    }

    pub(super) fn give_up(&mut self, slot: usize, id: u64) {
        let ended = self.inbound[slot].give_up(&mut self.core, id);
        self.end_transfer(slot, ended);
    }

    pub(super) fn decline(&mut self, slot: usize, id: u64, reason: Reason) {
        let ended = self.inbound[slot].decline(&mut self.core, id, reason);
        self.end_transfer(slot, ended);
    }

    /// A receiver drops what could be mistaken for a message that its lost sender left unfinished, and only it knows
    /// whether there is any. So it declines those of an exiting sender's unfinished messages that hold no complete one
    /// back, and the sender goes on with the others.
    #[cold]
    fn on_sender_exiting(&mut self, source: Endpoint) {
        let (slot, mut last_complete) = (source.slot(), foldhash::HashMap::default());
        for (topic, order) in self.tagged.complete_messages(source) {
            last_complete.entry(topic).and_modify(|last| *last = order.max(*last)).or_insert(order);
        }
        let last_queued = self.active.complete_messages(slot).map(|(number, _)| number).last();
        for id in self.inbound[slot].ids() {
            let Some((owner, is_flowing)) = self.inbound[slot].get(id).map(|it| (it.owner, it.is_flowing()))
            else {
                continue;
            };
            let must_stay = match (owner, self.tagged.message_of(&self.core, owner)) {
                (_, Some((topic, order))) => last_complete.get(&topic) > Some(&order),
                (Owner::Inbox(number), _) => last_queued > Some(number),
                _ => matches!(owner, Owner::Reply(_) | Owner::Put | Owner::Shape | Owner::Fetch(_)),
            };
            if must_stay {
                continue;
            } else if !is_flowing {
                // An accepted transfer may have chunks in flight. It ends by the sender's abort, or with the session.
                self.give_up(slot, id);
            }
            self.core.send_control(slot, Kind::Decline, [id, Reason::Cancelled as u64]);
        }
    }
}

impl Protocol for Engine {
    type Peer = Peer;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Reactor, &mut Slab<Peer>) {
        (&mut self.core.reactor, &mut self.core.peers)
    }

    #[inline(always)]
    fn book(&mut self, slot: usize, consumed: Consumed) {
        self.core.budget.book(&mut self.core.peers[slot], &mut self.core.reactor, consumed);
    }

    #[inline]
    fn on_chunk(&mut self, slot: usize, id: u64, offset: u64, bytes: View<'_>) -> Result<(), Malformed> {
        let transfer = self.inbound[slot].prepare(id, offset, bytes.len())?;
        match transfer.owner {
            Owner::Put => self.targets[slot].on_put_chunk(&mut self.core, id, transfer, bytes),
            _ => transfer.buffer.append(bytes, transfer.wanted()),
        }
        if transfer.is_complete() {
            self.finish_transfer(slot, id);
        }
        Ok(())
    }

    #[inline(always)]
    fn receive_in_place<R>(
        &mut self,
        slot: usize,
        (id, offset, len): (u64, u64, usize),
        read: impl FnOnce(Option<&mut ReceiveBuffer>, usize) -> R,
    ) -> Result<R, Malformed> {
        let transfer = self.inbound[slot].prepare(id, offset, len)?;
        let table = (transfer.owner == Owner::Put).then(|| self.core.regions.read());
        let (wanted, buffer) = (transfer.wanted(), &mut transfer.buffer);
        let result = match table.as_ref().is_none_or(|table| self.targets[slot].may_write_put(id, table)) {
            true => buffer.fill_in_place(len, wanted, |buffer| read(buffer, wanted)),
            false => read(None, wanted),
        };
        drop(table);
        if transfer.is_complete() {
            self.finish_transfer(slot, id);
        }
        Ok(result)
    }

    fn acknowledge(&mut self, slot: usize, position: u64) {
        self.core.peers[slot].acknowledge(&mut self.core.reactor, position);
    }

    #[inline(always)]
    fn is_inbox_ready(&self, slot: usize) -> bool {
        self.active.is_ready(slot)
    }

    #[inline(always)]
    fn is_inbox_long(&self, slot: usize) -> bool {
        self.core.peers[slot].queued_messages > LONG_INBOX
    }

    #[inline(always)]
    fn has_handlers_due(&self) -> bool {
        self.active.ready() != 0
    }

    fn on_rdma_progress(&mut self, slot: usize) {
        while let Some((purpose, ending)) = self.core.rdma(slot).and_then(|mut rdma| rdma.take_ended()) {
            self.core.reactor.note_activity();
            self.core.reactor.schedule_write(slot);
            match purpose {
                Purpose::Access(id) => {
                    let get = self.outbound[slot].on_rdma_access_end(&mut self.core, id, ending);
                    get.into_iter().for_each(|get| self.core.finish_fetch(slot, get));
                }
                Purpose::OwnOffer(id) => self.outbound[slot].on_read_offer_end(&mut self.core, id, ending),
                Purpose::ReadOffer(id) => {
                    let ended = self.inbound[slot].on_rdma_read_end(&mut self.core, id, ending);
                    self.end_transfer(slot, ended);
                }
            }
        }
    }

    fn on_mapping_events(&mut self, slot: usize, events: MappingEvents) {
        self.targets[slot].on_mapping_events(&mut self.core, events);
    }

    fn on_open(&mut self, slot: usize, credit: u64) {
        let peer = &mut self.core.peers[slot];
        peer.credits = SendCredits::new(credit as usize);
        self.core.history.record(format_args!("{} is connected", peer.link.label()));
        self.sessions.forget_loss(slot);
        if self.core.is_closing {
            peer.link.begin_close();
        }
        peer.set_clear(self.outbound[slot].is_in_step());
        self.core.reactor.schedule_write(slot);
        self.publish(PeerEvent::Connected(self.core.peers[slot].endpoint));
    }

    fn on_incoming(&mut self, incoming: Incoming) {
        self.admit_connection(incoming);
    }

    fn on_lane_change(&mut self, change: LaneChange) {
        os::log!(info, peer = self.core.peers[change.peer.slot()].link.label(), "{change}");
        self.core.history.record(&change);
        self.publish(PeerEvent::Lane(change.clone()));
        self.core.notify(Notice::Lane(Box::new(change)));
    }

    fn on_goodbye(&mut self, slot: usize) {
        if self.sessions.is_aborted(slot) {
            return self.end_because(slot, ErrorKind::PeerLost, "is lost: it has aborted the connection");
        }
        let core = &mut self.core;
        let link = &mut core.peers[slot].link;
        link.answer_goodbye(&mut core.reactor);
        let what =
            if link.has_said_goodbye() { "was closed from this side" } else { "has closed the connection" };
        self.end_because(slot, ErrorKind::Closed, what);
    }

    fn on_loss(&mut self, slot: usize, loss: Loss) {
        self.end(slot, loss.error, loss.peer_may_live);
    }

    fn run_timers(&mut self) {
        self.run_due_timers();
    }

    #[inline]
    fn after_poll(&mut self) {
        self.core.history.look_if_due(&self.core.ops, false);
        if self.core.wakeups.is_due() {
            self.wake_awaited_peers(false);
        }
    }
}
