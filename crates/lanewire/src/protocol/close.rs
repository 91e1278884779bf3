//! How sessions end, in good order or not, and what becomes of the operations that they leave.

use std::{collections::BTreeSet, mem};

use super::{
    Engine, Notice,
    credit::SendCredits,
    one_sided::{RmaInitiator, RmaTarget},
    ops::Phase,
    outgoing::Outgoing,
    peer::Peer,
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{self, CloseState, Loss, Protocol, Route, State},
    message::Endpoint,
    os,
    wire::frame::Reason,
};

/// How many ended peers are remembered, so that their endpoints still give the cause.
const REMEMBERED: usize = 64;

impl Peer {
    /// Whether a send had completed that the peer did not read before it said goodbye.
    fn has_unread_sends(&self) -> bool {
        let is_unread = || self.taken < self.outbound.end_of_messages(self.link.write_position());
        self.outbound.copied != 0
            || self.link.has_unacknowledged_sends()
            || (self.link.is_unbuffered() && is_unread())
    }
}

impl Engine {
    #[cold]
    pub(super) fn handle_link_events(&mut self) {
        link::handle_events(self);
        self.forget_departed();
    }

    pub(super) fn end_in_order(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        let close_state = peer.link.session.close_state;
        peer.has_dropped_sends |= close_state == CloseState::Open && peer.has_unread_sends();
        peer.link.answer_goodbye(&mut self.reactor);
        let is_answer = close_state == CloseState::GoodbyeSent;
        let what = if is_answer { "was closed from this side" } else { "has closed the connection" };
        self.end(slot, self.peers[slot].error(ErrorKind::Closed, what));
    }

    pub(super) fn end_in_loss(&mut self, slot: usize, Loss { error, peer_may_live }: Loss) {
        // A peer that is still alive also drops acknowledged messages that follow an unfinished one.
        let peer = &self.peers[slot];
        let is_in_doubt = !peer.outbound.transfers.is_empty() || peer.link.has_unacknowledged_sends();
        self.end(slot, error);
        self.peers[slot].fell_short |= peer_may_live && is_in_doubt;
    }

    /// Ends a session at once. Every operation that depends on it fails with `error`.
    pub(super) fn end(&mut self, slot: usize, error: Error) {
        self.guarded(|engine| engine.end_session(slot, error));
    }

    fn end_session(&mut self, slot: usize, error: Error) {
        self.retire_counters(slot);
        let peer = &mut self.peers[slot];
        let (endpoint, session) = (peer.endpoint, &peer.link.session);
        let is_expected = session.close_state != CloseState::Open;
        // An idle session has no operations, so a large job's many unused endpoints skip the scan.
        let suspects = if matches!(session.state, State::Idle) { 0..0 } else { self.ops.indexes() };
        // If a send's request was dropped, only the close can report that the peer was never reached.
        let is_disowned = |message: &Outgoing| message.op.is_some_and(|op| self.ops[op].is_disowned());
        let is_unreported = !session.is_established() && peer.outbound.queue.iter().any(is_disowned);
        peer.fell_short = peer.outbound.copied != 0
            || peer.link.has_unsent_sends()
            || is_unreported
            || (is_expected && error.kind() == ErrorKind::TimedOut);
        peer.link.close(error.clone(), &mut self.reactor);
        if mem::take(&mut peer.listed.awaited) {
            self.schedule.awaited.retain(|&other| other != slot);
        }
        let outbound = mem::take(&mut peer.outbound);
        peer.outbound.last_id = outbound.last_id;
        (peer.clear_below, peer.credits) = (0, SendCredits::default());
        (peer.rma_target, peer.pinged_at) = (RmaTarget::default(), None);
        peer.rma_initiator.end(&error, &outbound);
        drop(outbound);
        // The peer may have updated a counter, and its notification may be lost with the link.
        self.regions.wake_sleepers();
        self.pool += mem::take(&mut peer.grant).left;
        if matches!(peer.link.session.route, Route::Client) {
            self.by_session.remove(&peer.link.session.id());
        }
        if !peer.is_pinned {
            self.remember_departure(endpoint);
        }
        self.reactor.take_events(slot).into_iter().for_each(|change| self.on_lane_change(change));
        if error.kind() != ErrorKind::Closed {
            self.drop_messages_behind_gaps(slot);
        }
        for id in self.peers[slot].incoming.keys().copied().collect::<BTreeSet<_>>() {
            self.give_up(slot, id);
        }
        self.peers[slot].incoming.shrink_to_fit();
        self.forget_announcements(slot);
        self.review_replies(slot);
        for index in suspects {
            let op = &self.ops[index];
            if op.status.source == endpoint
                && matches!(
                    op.phase,
                    Phase::Sending | Phase::Calling | Phase::Posted | Phase::Fetching | Phase::Copying
                )
            {
                self.withdraw(index);
                self.fail(index, error.clone());
            }
        }
        self.reactor.activity += 1;
        match error.kind() {
            _ if is_expected => os::log!(debug, "{error}"),
            ErrorKind::Closed => {
                os::log!(debug, "{error}");
                self.notify(Notice::Closed(endpoint));
            }
            _ => {
                os::log!(warn, "{error}");
                self.notify(Notice::Failed(error));
            }
        }
    }

    /// Only its latest departure counts for a peer that comes and goes.
    pub(super) fn remember_departure(&mut self, endpoint: Endpoint) {
        self.departed.retain(|&other| other != endpoint);
        self.departed.push_back(endpoint);
    }

    pub(super) fn forget_departed(&mut self) {
        for _ in REMEMBERED..self.departed.len() {
            let Some(endpoint) = self.departed.pop_front() else { return };
            let Ok(slot) = self.slot_of(endpoint) else { continue };
            let peer = &self.peers[slot];
            if !peer.has_ended() || peer.is_pinned {
                continue;
            }
            // Its messages must keep their source, which `connect` may yet be asked for.
            let by_address = self.by_worker.get(&peer.link.session.worker) == Some(&slot);
            if peer.listed.inbox
                || peer.listed.paused
                || !peer.inbox.is_empty()
                || (by_address && self.unmatched.sent_by(endpoint).next().is_some())
            {
                self.departed.push_back(endpoint);
                return;
            }
            if by_address {
                self.by_worker.remove(&peer.link.session.worker);
            }
            self.clients.retain(|&client| client != endpoint);
            self.peers.remove(slot);
        }
    }

    /// Starts to close an endpoint: what was accepted is delivered, and nothing new is taken.
    pub fn begin_close(&mut self, endpoint: Endpoint) {
        let Ok(slot) = self.slot_of(endpoint) else { return };
        let peer = &mut self.peers[slot];
        if peer.has_ended() || peer.link.session.close_state != CloseState::Open {
            return;
        }
        (peer.link.session.close_state, peer.clear_below) = (CloseState::Delivering, 0);
        if !peer.link.session.is_established()
            && !peer.link.has_committed(&self.reactor)
            && !peer.outbound.has_messages()
        {
            let error = peer.error(ErrorKind::Closed, "was closed from this side");
            return self.end(slot, error);
        }
        for id in peer.incoming.keys().copied().collect::<BTreeSet<_>>() {
            self.guarded(|engine| engine.decline(slot, id, Reason::Closing));
        }
        self.reactor.schedule_write(slot);
    }

    pub fn has_ended(&self, endpoint: Endpoint) -> bool {
        self.slot_of(endpoint)
            .map_or(true, |slot| self.peers[slot].link.session.close_state == CloseState::Open)
    }

    pub fn is_all_closed(&self) -> bool {
        self.peers.iter().all(|(_, peer)| peer.link.session.close_state == CloseState::Open)
    }

    /// Ends a closing endpoint now, and says whether all that was accepted for it was delivered.
    pub fn finish_close(&mut self, endpoint: Endpoint) -> Result<()> {
        let Ok(slot) = self.slot_of(endpoint) else { return Ok(()) };
        if !self.has_ended(endpoint) {
            let timeout = self.local.config.close_timeout;
            let what =
                format!("did not take all that was sent to it within {timeout:?} (LANEWIRE_CLOSE_TIMEOUT)");
            self.end(slot, self.peers[slot].error(ErrorKind::TimedOut, &what));
        }
        if !self.peers[slot].has_ended() {
            // Another session has begun since, and nothing here is the old one's any more.
            return Ok(());
        }
        // No flush is to come for this session, and one in the next must not fail for it.
        self.peers[slot].rma_initiator = RmaInitiator::default();
        if mem::take(&mut self.peers[slot].is_pinned) {
            self.remember_departure(endpoint);
        }
        let peer = &mut self.peers[slot];
        let result = match (&peer.link.session.state, mem::take(&mut peer.fell_short)) {
            (State::Ended(error), true) if error.kind() != ErrorKind::Closed => Err(error.clone()),
            _ => Ok(()),
        };
        self.forget_departed();
        result
    }

    /// The endpoints that closing the worker concerns. From now on, new sessions are closed as they begin.
    pub fn endpoints_to_close(&mut self) -> Vec<Endpoint> {
        self.is_closing = true;
        let open = self.peers.iter().filter(|(_, peer)| !peer.has_ended() || peer.is_pinned);
        open.map(|(_, peer)| peer.endpoint).collect()
    }

    /// Stops everything. No user's buffer is touched after this.
    pub fn shut(&mut self) {
        self.reactor.stop_connecting();
        for index in self.ops.indexes() {
            if matches!(
                self.ops[index].phase,
                Phase::Copying | Phase::Watching | Phase::Waiting | Phase::Running
            ) {
                self.withdraw(index);
                self.fail(index, Error::new(ErrorKind::Closed, "the worker was closed"));
            }
        }
        for slot in
            self.peers.iter().filter(|(_, peer)| !peer.has_ended()).map(|(slot, _)| slot).collect::<Vec<_>>()
        {
            self.end(slot, self.peers[slot].error(ErrorKind::Closed, "was closed from this side"));
        }
        self.reactor.stop_devices();
    }
}
