//! A stream outlives its lanes. One that breaks or goes silent gives way to the others, and when no connection is
//! left the peer is dialled again. It is lost once nothing answers.

use std::{
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::{
    error::ErrorKind,
    link::{Link, Loss, Outlet, Reactor, Route, Session, State, timers::LinkTimer},
    os::{self, socket::Socket},
    transport::stream::LaneId,
};

/// How long the side that was dialled waits to be dialled again, where all points to a death. That is to be noticed
/// within a second.
const GRACE: Duration = Duration::from_millis(700);
/// While it cannot tell whether the peer lives, it looks again this often.
const DOUBT: Duration = Duration::from_millis(250);
/// How long flows get to show that the peer lives, once its last connection has broken.
const FLOW_GRACE: Duration = Duration::from_millis(200);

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
    is_dialling: bool,
    /// Why the last dial failed.
    refusals: String,
    /// Whether it failed without showing that the peer has gone.
    may_live: bool,
    /// Whether this side was dialled, and the connection was reset. A living peer's can be, and so is that of one
    /// which dies with data unread.
    is_in_doubt: bool,
    /// A connection to the port of a client on this host.
    probe: Option<Socket>,
}

impl Outage {
    pub fn on_dial_failed(&mut self, reasons: &str, has_gone: bool) {
        (self.is_dialling, self.may_live) = (false, !has_gone);
        self.refusals = format!(", and dialling again failed:{reasons}");
    }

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

pub fn loss_without_memory(link: &Link) -> Loss {
    let why = os::describe(&io::Error::from_raw_os_error(libc::ENOMEM));
    let what = format!("was cut off, as there is no memory for its buffers: {why}");
    Loss::cut_off(link.error(ErrorKind::Limit, &what))
}

/// A lane's connection has broken. Unless that ends the session, wireup must be settled afterwards.
pub fn on_broken(link: &mut Link, lane: LaneId, cause: &io::Error, reactor: &mut Reactor) -> Option<Loss> {
    use io::ErrorKind::{BrokenPipe, HostUnreachable, NetworkUnreachable, TimedOut, UnexpectedEof};
    // This side's own buffers could not grow, which a new connection would not cure.
    if cause.kind() == io::ErrorKind::OutOfMemory && cause.raw_os_error().is_none() {
        return Some(loss_without_memory(link));
    }
    let slot = link.slot();
    link.stream().filter(|stream| stream.writer.lanes[lane.0].exists())?;
    let is_silence = matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable);
    // A write fails with a broken pipe only if the peer had closed its end in good order before.
    let is_reset = !is_silence && !matches!(cause.kind(), UnexpectedEof | BrokenPipe);
    let cause = match cause.kind() {
        UnexpectedEof => "its connection closed without a goodbye".into(),
        _ => format!("its connection broke ({cause})"),
    };
    link.drop_carrier(lane, reactor);
    let (stream, now) = (link.stream_mut()?, os::now());
    stream.announce(lane, Some(cause.clone()), reactor);
    reactor.schedule_write(slot);
    stream.watch_health(reactor);
    if stream.writer.lanes.iter().step_by(2).any(|connection| connection.is_up()) {
        link.maintain_rails(reactor);
        return None;
    }
    let has_flows = stream.probe_other_lanes(is_silence, now, reactor);
    link.drop_connections(reactor);
    link.stop_dialling(reactor);
    let session = &mut link.session;
    let (is_in_doubt, is_client) = (is_reset && !session.is_dialler, matches!(session.route, Route::Client));
    let grace = match (is_silence, has_flows) {
        (true, true) => reactor.local.config.peer_timeout / 20,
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
    reactor.timers.add(now + grace, LinkTimer::Outage(slot));
    if is_silence {
        return review_outage(link, now, reactor);
    }
    redial(link, reactor);
    None
}

impl super::StreamLink {
    /// Asks for an answer on the lanes that need no connection. False if there are none.
    fn probe_other_lanes(&mut self, is_silence: bool, now: Instant, reactor: &mut Reactor) -> bool {
        // A closed connection may be a death, and a dying process's adapter answers for a while longer.
        self.writer.probe_flows(now)
            | (is_silence && self.rdma(reactor).is_some_and(|mut rdma| rdma.probe(now)))
    }
}

fn redial(link: &mut Link, reactor: &mut Reactor) {
    let Session { state: State::Resuming(outage), route, epoch, .. } = &mut *link.session else { return };
    if matches!(route, Route::Client) || mem::replace(&mut outage.is_dialling, true) {
        return;
    }
    let (epoch, mut plan) = (epoch.saturating_add(1), link.plan(reactor));
    // A wrong guess at a link-local path would delay the news of a death by seconds.
    plan.candidates.retain(|path| {
        !path.is_link_local()
            || link.stream().is_some_and(|stream| stream.rails.has_reached(path.remote_ip()))
    });
    plan.keep_to_the_network(link.stream().into_iter().flat_map(|stream| stream.rails.candidates()));
    link.dial(plan, epoch, reactor);
}

/// Decides whether a peer without a connection is lost. It is not while a flow gets answers, and wireup must then be
/// settled afterwards.
pub fn review_outage(link: &mut Link, now: Instant, reactor: &mut Reactor) -> Option<Loss> {
    let (silence_limit, period) = (reactor.silence_limit(), reactor.local.config.peer_timeout / 20);
    let (slot, Outlet::Stream(stream)) = (link.slot(), &mut link.outlet) else { return None };
    let Session { state: State::Resuming(outage), local_port, route, .. } = &mut *link.session else {
        return None;
    };
    // A stopped peer's flows are silent, but its kernel takes the dial.
    let (is_in_touch, is_silence) = (reactor.manager.is_in_handshake(slot), outage.is_silence);
    let verbs_proof = stream.verbs.as_ref().and_then(|verbs| verbs.proven_at).filter(|_| is_silence);
    let proof = stream.writer.flows_confirmed_at().max(verbs_proof);
    if now < outage.review_at {
        return None;
    }
    if now - outage.review_at > silence_limit / 4 {
        outage.ignore_until = now + silence_limit / 4;
    }
    let has_answered = proof >= Some(outage.since);
    let local_port = local_port.filter(|_| matches!(route, Route::Client));
    let awaits_peer =
        !has_answered && !outage.is_dialling && outage.awaits_peer(local_port, now, silence_limit);
    if has_answered || is_silence {
        if proof.is_none_or(|at| now - at >= silence_limit && now >= outage.ignore_until && !is_in_touch) {
            return Some(loss_in_silence(link, "the network to it has gone silent", reactor));
        }
    } else if !outage.is_dialling && !awaits_peer {
        let (mut what, peer_may_live) =
            (format!("is lost: {}{}", outage.cause, outage.refusals), outage.may_live);
        if outage.is_in_doubt && peer_may_live {
            what += ", and it did not connect again within LANEWIRE_PEER_TIMEOUT";
        }
        return Some(Loss { error: link.error(ErrorKind::PeerLost, &what), peer_may_live });
    }
    if proof.is_some() || awaits_peer {
        outage.review_at = now + if awaits_peer { DOUBT.min(period) } else { period };
        reactor.timers.add(outage.review_at, LinkTimer::Outage(slot));
        stream.probe_other_lanes(is_silence, now, reactor);
        stream.flush_or_schedule(reactor);
    }
    if has_answered {
        redial(link, reactor);
    }
    None
}

pub fn loss_in_silence(link: &Link, what: &str, reactor: &Reactor) -> Loss {
    let what = format!("is lost: {what} (LANEWIRE_PEER_TIMEOUT is {:?})", reactor.local.config.peer_timeout);
    Loss::cut_off(link.error(ErrorKind::PeerLost, &what))
}
