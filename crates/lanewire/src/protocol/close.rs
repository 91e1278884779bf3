//! How sessions end, in good order or not, and what becomes of the operations that they leave.

use std::{collections::BTreeSet, io, mem};

use super::{
    Absent, Engine, Notice,
    credit::SendCredits,
    intake::{ReadActivity, ReceiveSource},
    one_sided::{RmaInitiator, RmaTarget},
    ops::Phase,
    outgoing::Outgoing,
    peer::{CloseState, Peer, Route, State},
    rails::Rails,
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::Source,
    message::Endpoint,
    os,
    transport::{
        Outlet,
        stream::{LaneId, Writer},
    },
    wire::{
        Malformed,
        frame::{Kind, Mode, Reason},
    },
};

/// How many ended peers are remembered, so that their endpoints still give the cause.
const REMEMBERED: usize = 64;

pub enum SessionEvent {
    Goodbye,
    /// A ring's socket has closed.
    HungUp,
    Broken(LaneId, io::Error),
    /// No flow gets through to a peer that lives, and nothing else may carry.
    NoUsableLane,
    Violation(Malformed),
}

impl From<Malformed> for SessionEvent {
    fn from(violation: Malformed) -> Self {
        Self::Violation(violation)
    }
}

impl Peer {
    /// Whether a send had completed that the peer did not read before it said goodbye.
    fn has_unread_sends(&self) -> bool {
        self.outbound.copied != 0
            || match &self.outlet {
                Outlet::Stream(writer) => writer.outbox.is_in_doubt(),
                ring => self.session.taken < self.outbound.end_of_messages(ring.position()),
            }
    }
}

impl Engine {
    #[cold]
    pub(super) fn report(&mut self, slot: usize, event: SessionEvent) {
        self.schedule.session_events.push_back((self.peers[slot].endpoint, event));
        self.schedule.owe();
    }

    #[cold]
    pub(super) fn handle_session_events(&mut self) {
        while let Some((endpoint, event)) = self.schedule.session_events.pop_front() {
            let is_live = |&slot: &usize| self.peers[slot].session.epoch != 0;
            if let Some(slot) = self.slot_of(endpoint).ok().filter(is_live) {
                self.activity += 1;
                self.settle(slot, event);
            }
        }
        self.forget_departed();
    }

    fn settle(&mut self, slot: usize, event: SessionEvent) {
        let peer = &mut self.peers[slot];
        let error = match event {
            SessionEvent::Goodbye => {
                let is_answer = peer.session.close_state == CloseState::Sent;
                peer.session.has_dropped_sends |=
                    peer.session.close_state == CloseState::Open && peer.has_unread_sends();
                // The answer goes both ways, as the connections may be gone and packets may be lost.
                if !is_answer && matches!(peer.outlet, Outlet::Stream(_)) {
                    peer.write(Kind::Goodbye, Mode::Whole, 0, &[], Source::of(&[]));
                    self.flush(slot);
                }
                self.writer(slot).map(Writer::end);
                let what = if is_answer { "was closed from this side" } else { "has closed the connection" };
                self.peers[slot].error(ErrorKind::Closed, what)
            }
            SessionEvent::NoUsableLane => {
                let what = "it answers over TCP, but no UDP packet gets through; open the firewall for UDP, or allow tcp in LANEWIRE_TRANSPORTS";
                return self.end_in_silence(slot, what);
            }
            SessionEvent::Violation(Malformed(why)) => {
                peer.error(ErrorKind::Protocol, &format!("was cut off: {why}"))
            }
            SessionEvent::HungUp | SessionEvent::Broken(..) => {
                // What the peer sent before it went is still delivered, and may end with a goodbye.
                let endpoint = peer.endpoint;
                self.drain_ring(slot, &mut Absent, None);
                if let SessionEvent::Broken(lane, _) = event {
                    self.drain_adapters_whole(&mut Absent);
                    while self
                        .drain_source(ReceiveSource::Connection { slot, rail: lane.rail() }, &mut Absent)
                        != ReadActivity::Nothing
                    {}
                }
                let is_final = |(of, news): &(Endpoint, SessionEvent)| {
                    *of == endpoint && matches!(news, SessionEvent::Goodbye | SessionEvent::Violation(_))
                };
                let news = self
                    .schedule
                    .session_events
                    .iter()
                    .position(is_final)
                    .and_then(|at| self.schedule.session_events.remove(at));
                match (news, event) {
                    (Some((_, news)), _) => return self.settle(slot, news),
                    (None, SessionEvent::Broken(lane, cause)) => return self.on_broken(slot, lane, &cause),
                    _ => self.peers[slot]
                        .error(ErrorKind::PeerLost, "is lost: its process ended without closing its worker"),
                }
            }
        };
        self.end(slot, error);
    }

    /// Ends a session at once. Every operation that depends on it fails with `error`.
    pub(super) fn end(&mut self, slot: usize, error: Error) {
        self.guarded(|engine| engine.end_session(slot, error));
    }

    fn end_session(&mut self, slot: usize, error: Error) {
        self.manager.stop_dialling(slot);
        let endpoint = self.peers[slot].endpoint;
        self.schedule.session_events.retain(|(of, _)| *of != endpoint);
        let has_unsent_completed =
            self.writer(slot).is_some_and(|writer| writer.outbox.has_unsent_completed());
        self.retire_counters(slot);
        self.drop_lane(slot);
        let peer = &mut self.peers[slot];
        let session = &mut peer.session;
        let is_expected = mem::replace(&mut session.close_state, CloseState::Open) != CloseState::Open;
        // An operation starts its peer's session, so none names one of a large job's many unused endpoints.
        let suspects = if matches!(session.state, State::Idle) { 0..0 } else { self.ops.indexes() };
        let outbound = mem::take(&mut peer.outbound);
        peer.outbound.last_id = outbound.last_id;
        // Nobody else would tell that a send whose request was dropped never found its peer.
        let is_disowned = |message: &Outgoing| message.op.is_some_and(|op| self.ops[op].is_disowned());
        let is_unreported = session.epoch == 0 && outbound.queue.iter().any(is_disowned);
        session.fell_short = outbound.copied != 0
            || has_unsent_completed
            || is_unreported
            || (is_expected && error.kind() == ErrorKind::TimedOut);
        (session.state, session.epoch, session.first_grant) = (State::Ended(error.clone()), 0, None);
        (peer.clear_below, peer.credits) = (0, SendCredits::default());
        peer.service = RmaTarget::default();
        peer.rma_initiator.end(&error, &outbound);
        drop(outbound);
        // The peer may have moved a counter, and its word of that is lost with the lane.
        self.regions.wake_sleepers();
        self.pool += mem::take(&mut peer.grant).left;
        if matches!(session.route, Route::Client) {
            self.by_session.remove(&session.id);
        }
        if !session.is_pinned {
            self.remember_departure(endpoint);
        }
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
        self.activity += 1;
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

    fn drop_lane(&mut self, slot: usize) {
        self.drop_verbs(slot);
        for index in 0..self.writer(slot).map_or(0, |writer| writer.lanes.len()) {
            self.drop_carrier(slot, LaneId(index));
        }
        let (peer, schedule) = (&mut self.peers[slot], &mut self.schedule);
        let outlet = mem::replace(&mut peer.outlet, Outlet::Absent);
        let _ = outlet.ring_socket().map(|socket| self.poller.remove(socket));
        schedule.streams -= usize::from(matches!(outlet, Outlet::Stream(_)));
        peer.session.rails = Rails::default();
        let listed = &mut peer.listed;
        for (is_listed, list) in [
            (&mut listed.hot, &mut schedule.hot),
            (&mut listed.pumping, &mut schedule.pumping),
            (&mut listed.nudging, &mut schedule.nudging),
            (&mut listed.watched, &mut schedule.watched),
        ] {
            if mem::take(is_listed) {
                list.retain(|&other| other != slot);
            }
        }
        peer.inlet = None;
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
            if !peer.has_ended() || peer.session.is_pinned {
                continue;
            }
            // Its messages must keep their source, which `connect` may yet be asked for.
            let by_address = self.by_worker.get(&peer.session.worker) == Some(&slot);
            if peer.listed.inbox
                || peer.listed.paused
                || !peer.inbox.is_empty()
                || (by_address && self.unmatched.sent_by(endpoint).next().is_some())
            {
                self.departed.push_back(endpoint);
                return;
            }
            if by_address {
                self.by_worker.remove(&peer.session.worker);
            }
            self.clients.retain(|&client| client != endpoint);
            self.peers.remove(slot);
        }
    }

    /// Starts to close an endpoint: what was accepted is delivered, and nothing new is taken.
    pub fn begin_close(&mut self, endpoint: Endpoint) {
        let Ok(slot) = self.slot_of(endpoint) else { return };
        let (is_committed, peer) = (self.manager.has_committed(slot), &mut self.peers[slot]);
        if peer.has_ended() || peer.session.close_state != CloseState::Open {
            return;
        }
        (peer.session.close_state, peer.clear_below) = (CloseState::Delivering, 0);
        if peer.session.epoch == 0 && !is_committed && !peer.outbound.has_messages() {
            let error = peer.error(ErrorKind::Closed, "was closed from this side");
            return self.end(slot, error);
        }
        for id in peer.incoming.keys().copied().collect::<BTreeSet<_>>() {
            self.guarded(|engine| engine.decline(slot, id, Reason::Closing));
        }
        self.schedule_pump(slot);
    }

    pub fn has_ended(&self, endpoint: Endpoint) -> bool {
        self.slot_of(endpoint).map_or(true, |slot| self.peers[slot].session.close_state == CloseState::Open)
    }

    pub fn is_all_closed(&self) -> bool {
        self.peers.iter().all(|(_, peer)| peer.session.close_state == CloseState::Open)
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
        if mem::take(&mut self.peers[slot].session.is_pinned) {
            self.remember_departure(endpoint);
        }
        let session = &mut self.peers[slot].session;
        let result = match (&session.state, mem::take(&mut session.fell_short)) {
            (State::Ended(error), true) if error.kind() != ErrorKind::Closed => Err(error.clone()),
            _ => Ok(()),
        };
        self.forget_departed();
        result
    }

    /// The endpoints that closing the worker concerns. From now on, new sessions are closed as they begin.
    pub fn endpoints_to_close(&mut self) -> Vec<Endpoint> {
        self.is_closing = true;
        let open = self.peers.iter().filter(|(_, peer)| !peer.has_ended() || peer.session.is_pinned);
        open.map(|(_, peer)| peer.endpoint).collect()
    }

    /// Stops everything. No user's buffer is touched after this.
    pub fn shut(&mut self) {
        self.manager.shut();
        for index in self.ops.indexes() {
            if matches!(self.ops[index].phase, Phase::Copying | Phase::Watching | Phase::Running) {
                self.withdraw(index);
                self.fail(index, Error::new(ErrorKind::Closed, "the worker was closed"));
            }
        }
        for slot in
            self.peers.iter().filter(|(_, peer)| !peer.has_ended()).map(|(slot, _)| slot).collect::<Vec<_>>()
        {
            self.end(slot, self.peers[slot].error(ErrorKind::Closed, "was closed from this side"));
        }
        self.adapters = Default::default();
    }
}
