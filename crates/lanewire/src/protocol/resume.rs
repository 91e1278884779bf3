//! A stream outlives its lanes. One that breaks or goes silent gives way to the others, and when no connection is
//! left the peer is dialled again. It is lost once nothing answers.

use std::{
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    Engine,
    close::SessionEvent,
    peer::{Route, Session, State},
    timers::Timer,
};
use crate::{
    error::{Error, ErrorKind},
    os::{self, socket::Socket},
    transport::{Outlet, stream::LaneId},
};

/// How long the side that was dialled waits to be dialled again, where all points to a death. That is to be noticed
/// within a second.
const GRACE: Duration = Duration::from_millis(700);
/// While it cannot tell whether the peer lives, it looks again this often.
const DOUBT: Duration = Duration::from_millis(250);
/// How long flows get to show that the peer lives, once its last connection has broken.
const FLOW_GRACE: Duration = Duration::from_millis(200);
/// Lanes with something in flight are looked at this often.
const LOOK: Duration = Duration::from_millis(100);

/// The time in which a session has no connection.
pub struct Outage {
    since: Instant,
    /// The peer has until then to come back by itself, even if dialling it fails. Later, the next review.
    review_at: Instant,
    /// Silence decides nothing before then, as this process was stopped and could hear no answer.
    ignore_until: Instant,
    /// Whether the last connection timed out, and did not close.
    is_silence: bool,
    cause: String,
    pub is_dialling: bool,
    /// Why the last dial failed.
    pub refusals: String,
    /// Whether it failed without showing that the peer has gone.
    pub may_live: bool,
    /// Whether this side was dialled, and the connection was reset. A living peer's can be, and so is that of one
    /// which dies with data unread.
    is_in_doubt: bool,
    /// A connection to the port of a client on this host.
    probe: Option<Socket>,
}

impl Outage {
    /// Whether a client's process lives, if its port has shown that since the last call.
    fn probe(&mut self, port: SocketAddr) -> Option<bool> {
        let is_refused = |cause: &io::Error| cause.kind() == io::ErrorKind::ConnectionRefused;
        match self.probe.take() {
            Some(probe) if probe.peer_address().is_some() && !probe.has_hung_up() => {
                self.probe = Some(probe);
                return Some(true);
            }
            Some(probe) if probe.write(&[]).is_err_and(|cause| is_refused(&cause)) => return Some(false),
            _ => {}
        }
        match Socket::dial_tcp(None, port) {
            Ok(probe) => self.probe = Some(probe),
            Err(cause) if is_refused(&cause) => return Some(false),
            Err(_) => {}
        }
        None
    }

    /// Whether a peer that cannot be dialled gets more time to dial this side.
    fn awaits_peer(&mut self, local_port: Option<SocketAddr>, now: Instant, silence_limit: Duration) -> bool {
        if !(self.is_in_doubt && self.may_live) {
            return false;
        }
        let lives = local_port.and_then(|port| self.probe(port));
        self.may_live = lives != Some(false);
        lives.unwrap_or(now - self.since < silence_limit || now < self.ignore_until)
    }
}

impl Engine {
    /// The part of the peer timeout that is spent waiting. The rest is for timers that come late.
    pub(super) fn silence_limit(&self) -> Duration {
        self.local.config.peer_timeout.mul_f32(0.85)
    }

    pub(super) fn on_broken(&mut self, slot: usize, lane: LaneId, cause: &io::Error) {
        use io::ErrorKind::{BrokenPipe, HostUnreachable, NetworkUnreachable, TimedOut, UnexpectedEof};
        if !self.writer(slot).is_some_and(|writer| writer.lanes[lane.0].exists()) {
            return;
        }
        let is_silence = matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
        // A write fails with a broken pipe only if the peer had closed its end in good order before.
        let is_reset = !is_silence && !matches!(cause.kind(), UnexpectedEof | BrokenPipe);
        let cause = match cause.kind() {
            UnexpectedEof => "its connection closed without a goodbye".into(),
            _ => format!("its connection broke ({cause})"),
        };
        self.drop_carrier(slot, lane);
        self.announce(slot, lane, Some(cause.clone()));
        self.schedule_pump(slot);
        self.watch_health(slot);
        let (now, timeout) = (os::now(), self.local.config.peer_timeout);
        let Some(writer) = self.writer(slot) else { return };
        if writer.lanes.iter().step_by(2).any(|connection| connection.is_up()) {
            self.maintain_rails(slot);
            return self.settle_wireup();
        }
        // A closed connection may be a death, and a dying process's adapter answers for a while longer.
        let has_flows = writer.probe_flows(now) | (is_silence && self.probe_verbs(slot, now));
        self.drop_connections(slot);
        self.stop_dialling(slot);
        let session = &mut self.peers[slot].session;
        let (is_in_doubt, is_client) =
            (is_reset && !session.is_dialler, matches!(session.route, Route::Client));
        let grace = match (is_silence, has_flows) {
            (true, true) => timeout / 20,
            (false, _) if is_in_doubt && is_client => DOUBT,
            (false, _) if !session.is_dialler => GRACE,
            (false, true) => FLOW_GRACE,
            (_, false) => Duration::ZERO,
        };
        let outage = Outage {
            since: now,
            review_at: now + grace,
            ignore_until: now,
            is_silence,
            cause,
            is_dialling: false,
            refusals: String::new(),
            may_live: is_in_doubt,
            is_in_doubt,
            probe: None,
        };
        session.state = State::Resuming(Box::new(outage));
        self.timers.add(now + grace, Timer::Outage(slot));
        if is_silence { self.review_outage(slot, now) } else { self.redial(slot) }
    }

    pub(super) fn drop_connections(&mut self, slot: usize) {
        for rail in 0..self.peers[slot].session.rails.known.len() {
            self.drop_carrier(slot, LaneId::tcp(rail));
        }
    }

    fn redial(&mut self, slot: usize) {
        let session = &mut self.peers[slot].session;
        let State::Resuming(outage) = &mut session.state else { return };
        if matches!(session.route, Route::Client) || mem::replace(&mut outage.is_dialling, true) {
            return;
        }
        let (epoch, mut plan) = (session.epoch.saturating_add(1), self.plan(slot));
        plan.keep_to_the_network(self.peers[slot].session.rails.candidates());
        self.start_dial(slot, plan, epoch);
    }

    /// Decides whether a peer without a connection is lost. It is not while a flow gets answers.
    pub(super) fn review_outage(&mut self, slot: usize, now: Instant) {
        let (silence_limit, period) = (self.silence_limit(), self.local.config.peer_timeout / 20);
        let proof = self.writer(slot).and_then(|writer| writer.flows_proven_at());
        // A stopped peer's flows are silent, but its kernel takes the dial.
        let is_in_touch = self.manager.is_in_handshake(slot);
        let Some(Session { state: State::Resuming(outage), verbs, local_port, route, .. }) =
            self.peers.get_mut(slot).map(|peer| &mut *peer.session)
        else {
            return;
        };
        let is_silence = outage.is_silence;
        let proof = proof.max(verbs.as_ref().and_then(|verbs| verbs.proven_at).filter(|_| is_silence));
        if now < outage.review_at {
            return;
        }
        if now - outage.review_at > silence_limit / 4 {
            outage.ignore_until = now + silence_limit / 4;
        }
        let has_answered = proof >= Some(outage.since);
        let local_port = local_port.filter(|_| matches!(route, Route::Client));
        let awaits_peer =
            !has_answered && !outage.is_dialling && outage.awaits_peer(local_port, now, silence_limit);
        if has_answered || outage.is_silence {
            if proof.is_none_or(|at| now - at >= silence_limit && now >= outage.ignore_until && !is_in_touch)
            {
                return self.end_in_silence(slot, "the network to it has gone silent");
            }
        } else if !outage.is_dialling && !awaits_peer {
            let mut what = format!("is lost: {}{}", outage.cause, outage.refusals);
            if outage.is_in_doubt && outage.may_live {
                what += ", and it did not connect again within LANEWIRE_PEER_TIMEOUT";
            }
            let (may_live, error) = (outage.may_live, self.peers[slot].error(ErrorKind::PeerLost, &what));
            return if may_live { self.end_cut_off(slot, error) } else { self.end(slot, error) };
        }
        if proof.is_some() || awaits_peer {
            let period = if awaits_peer { DOUBT.min(period) } else { period };
            outage.review_at = now + period;
            self.timers.add(now + period, Timer::Outage(slot));
            self.writer(slot).map(|writer| writer.probe_flows(now));
            if is_silence {
                self.probe_verbs(slot, now);
            }
            self.flush_or_schedule(slot);
        }
        if has_answered {
            self.redial(slot);
        }
    }

    /// Keepalive watches only a connection that has nothing to send, so the other lanes are looked at from here.
    #[cold]
    pub(super) fn watch_health(&mut self, slot: usize) {
        if !mem::replace(&mut self.peers[slot].listed.watched, true) {
            self.schedule.watched.push(slot);
        }
        if !mem::replace(&mut self.schedule.is_watching, true) {
            self.timers.add(os::now() + LOOK.min(self.local.config.peer_timeout / 16), Timer::Health);
        }
    }

    pub(super) fn check_health(&mut self, now: Instant) {
        let doubts =
            |&slot: &usize| matches!(&self.peers[slot].outlet, Outlet::Stream(writer) if writer.has_doubts());
        if self.schedule.watched.iter().any(doubts) {
            self.drain_ports_whole();
        }
        self.schedule.is_watching = false;
        let silence_limit = self.silence_limit();
        // From the end, as those that stay are added there again.
        for at in (0..self.schedule.watched.len()).rev() {
            let slot = self.schedule.watched.swap_remove(at);
            self.peers[slot].listed.watched = false;
            let Some(findings) = self.writer(slot).map(|writer| writer.look(now, silence_limit)) else {
                continue;
            };
            self.check_verbs(slot);
            for lane in findings.timed_out {
                self.report(slot, SessionEvent::Broken(lane, io::ErrorKind::TimedOut.into()));
            }
            for lane in findings.gone_down {
                self.announce(
                    slot,
                    lane,
                    Some("it has gone silent, while the peer answers on another".into()),
                );
            }
            if findings.has_no_usable_lane {
                self.report(slot, SessionEvent::NoUsableLane);
            }
            if findings.needs_another_look {
                self.watch_health(slot);
                self.flush_or_schedule(slot);
            }
        }
    }

    pub(super) fn end_in_silence(&mut self, slot: usize, what: &str) {
        let what = format!("is lost: {what} (LANEWIRE_PEER_TIMEOUT is {:?})", self.local.config.peer_timeout);
        self.end_cut_off(slot, self.peers[slot].error(ErrorKind::PeerLost, &what));
    }

    /// Ends the session of a peer that may well live on, and so would miss what it has not acknowledged.
    pub(super) fn end_cut_off(&mut self, slot: usize, error: Error) {
        // The peer also drops what it has acknowledged, if that lies behind an unfinished message.
        let is_in_doubt = !self.peers[slot].outbound.transfers.is_empty()
            || self.writer(slot).is_some_and(|writer| writer.outbox.is_in_doubt());
        self.end(slot, error);
        self.peers[slot].session.fell_short |= is_in_doubt;
    }
}
