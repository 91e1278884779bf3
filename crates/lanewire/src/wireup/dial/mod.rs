//! The dialling side of the handshake. It races a peer's paths, best first and with staggered starts, as
//! Happy Eyeballs does. A path counts only once the right worker has authenticated on it. The dialler then
//! commits to that path and drops the others.

mod attempt;
mod race;

use std::{mem, time::Instant};

use attempt::{Accepted, Attempt, Backoff, Stage};

use super::{
    Choice, Connection, ConnectionManager, DialPlan, Event, Explanation, Medium, Path, Terms,
    handshake_socket::Fault, locality, manager::Identity, noise::SharedKey,
};
use crate::{
    error::ErrorKind,
    os,
    wire::{address::Address, handshake::SessionPosition},
};

/// Identifies a dial. `rail` is 0 for the dial that gives a peer its first connection, and numbers each
/// further rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DialId {
    pub slot: usize,
    pub rail: usize,
}

impl DialId {
    pub fn first(slot: usize) -> Self {
        Self { slot, rail: 0 }
    }
}

/// Whom a dial is to reach, and with which secret.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Worker(&'a Address),
    /// Whoever owns a listener; on a redial, the same worker as before.
    Listener {
        secret: &'a str,
        worker: Option<u64>,
    },
    /// A further rail to a connected worker. With a secret, its public listener may be dialled too.
    Rail {
        address: &'a Address,
        secret: Option<&'a str>,
    },
}

/// The race of all paths for one connection to a peer.
pub struct Dial {
    attempts: Vec<Attempt>,
    refusals: Vec<Choice>,
    met_limit: bool,
    session_position: SessionPosition,
    /// The id of the worker that must answer, once it is known.
    expected: Option<u64>,
    listener_port: Option<u16>,
    started: Instant,
    next_start: Instant,
    hang_ups: u32,
    backoff: Backoff,
}

impl ConnectionManager {
    /// Starts a dial. Unless it is stopped, it ends in [`Event::Connected`] or [`Event::Failed`].
    pub fn dial(&mut self, name: DialId, goal: Goal<'_>, plan: DialPlan, session_position: SessionPosition) {
        let of_worker = |address: &Address| (address.worker, SharedKey::from_secret(&address.secret));
        let of_listener = |secret: &str| (0, SharedKey::from_secret(secret.as_bytes()));
        let expected = match goal {
            Goal::Worker(address) | Goal::Rail { address, .. } => Some(address.worker),
            Goal::Listener { worker, .. } => worker,
        };
        let attempts = plan.candidates.into_iter().map(|candidate| {
            let credentials = match (goal, candidate.path) {
                (Goal::Rail { address, secret: Some(secret) }, Path::Tcp { to, .. })
                    if to.port() != address.port =>
                {
                    of_listener(secret)
                }
                (Goal::Worker(address) | Goal::Rail { address, .. }, _) => of_worker(address),
                (Goal::Listener { secret, .. }, _) => of_listener(secret),
            };
            Attempt { candidate, credentials, stage: Stage::Untried }
        });
        let (attempts, refusals, now) = (attempts.collect(), plan.refusals, os::now());
        let dial = Dial {
            attempts,
            refusals,
            met_limit: plan.met_limit,
            session_position,
            expected,
            listener_port: None,
            started: now,
            next_start: now,
            hang_ups: 0,
            backoff: Backoff::new(&self.own, now),
        };
        self.dials.insert(name, dial);
        self.advance_dial(name);
    }

    /// Stops every dial to a peer.
    pub fn stop_dialling(&mut self, slot: usize) {
        while let Some((&name, _)) = self.dials.range(DialId::first(slot)..DialId::first(slot + 1)).next() {
            self.dials.remove(&name);
        }
        self.events.retain(|event| !matches!(event, Event::Connected { name, .. } | Event::Failed { name, .. } if name.slot == slot));
    }

    /// Whether a dial has an established connection to the peer's host. That shows the host to be reachable,
    /// as the connection would time out otherwise.
    pub fn is_in_handshake(&self, slot: usize) -> bool {
        let attempts = self.dials.get(&DialId::first(slot)).map_or(&[][..], |dial| &dial.attempts);
        attempts.iter().any(|attempt| match &attempt.stage {
            Stage::Asking(handshake, _) => !handshake.is_connecting(),
            Stage::Answered(..) | Stage::Committing(..) | Stage::Committed(..) => true,
            Stage::Untried | Stage::Failed(_) => false,
        })
    }

    /// Whether the peer may already have accepted this side's connection.
    pub fn has_committed(&self, slot: usize) -> bool {
        self.dials.get(&DialId::first(slot)).is_some_and(Dial::has_committed)
    }

    pub(super) fn advance_dial(&mut self, name: DialId) {
        let Some(dial) = self.dials.get_mut(&name) else { return };
        let Some(mut event) = dial.advance(&self.own, name) else {
            let deadline = dial.deadline();
            return self.wake_at(deadline);
        };
        let listener_port = self.dials.remove(&name).and_then(|dial| dial.listener_port);
        if let Event::Connected { connection, .. } = &mut event
            && let Medium::Network(terms) = &mut connection.medium
            && let udp_port @ 1.. = connection.session_position.udp_port
        {
            // If the peer takes packets on its listener's port, send them to the port that was dialled, as
            // that may be forwarded to the listener's.
            let mut to = terms.remote;
            if listener_port != Some(udp_port) {
                to.set_port(udp_port);
            }
            if let Err(cause) = self.open_flow(terms, 0, Some(to)) {
                let Fault { kind, text, .. } = cause.into();
                let refusals = vec![connection.candidate.refused(text)];
                event = failed(name, kind, false, refusals);
            }
        }
        self.events.push_back(event);
    }
}

fn failed(name: DialId, kind: ErrorKind, has_gone: bool, refusals: Vec<Choice>) -> Event {
    Event::Failed { name, kind, has_gone, explanation: Explanation { refusals, ..Explanation::default() } }
}

/// What a dial ends in: a connection or a failure, and the reason for each path that was not taken.
impl Dial {
    fn connection(&mut self, own: &Identity, chosen: usize, accepted: Accepted) -> Option<Connection> {
        let (handshake, info, mapping, session_position) = accepted;
        let candidate = self.attempts[chosen].candidate.clone();
        let medium = match candidate.path {
            Path::Tcp { to, .. } => {
                // UDP packets will come from the connected address, which differs from a dialled wildcard or
                // IPv4-mapped one.
                let to = handshake.socket.peer_address().unwrap_or(to);
                let localities =
                    [locality::describe(own.local.host, &handshake.socket, true), session_position.locality];
                Medium::Network(Box::new(Terms::new(&own.info, &info, &handshake, to, localities)?))
            }
            _ => Medium::Memory(mapping?),
        };
        let (local, remote) = (&candidate.resource.name, &candidate.remote);
        // No warning if the peer turned out to be on another host, where shm is expected to fail.
        let lost_shm = self.faults().find(|(tried, fault)| tried.path == Path::Shm && !fault.shows_absence());
        if let Some((_, fault)) = lost_shm {
            os::log!(warn, peer = info.name, "{local} takes the place of shm: {}", fault.text);
        }
        let others = self.attempts.iter().enumerate().filter(|&(index, _)| index != chosen);
        let others = others.map(|(index, attempt)| match &attempt.stage {
            Stage::Failed(fault) => attempt.candidate.refused(&fault.text),
            _ if index < chosen => {
                attempt.candidate.refused(format!("it had not answered when {remote} did"))
            }
            _ => attempt.candidate.refused(format!("{local} to {remote} ranks higher")),
        });
        let (socket, refusals) = (handshake.socket, others.chain(mem::take(&mut self.refusals)).collect());
        let explanation = candidate.explanation(&own.local, medium.is_encrypted(), refusals);
        Some(Connection { socket, medium, is_dialler: true, candidate, info, session_position, explanation })
    }

    fn failure(&mut self, name: DialId) -> Event {
        let by_priority = [ErrorKind::Closed, ErrorKind::Incompatible, ErrorKind::Limit, ErrorKind::TimedOut];
        let kind = by_priority.into_iter().find(|&kind| self.faults().any(|(_, fault)| fault.kind == kind));
        let kind = kind.unwrap_or(if self.met_limit { ErrorKind::Limit } else { ErrorKind::Unreachable });
        let mut refusals: Vec<_> =
            self.faults().map(|(candidate, fault)| candidate.refused(&fault.text)).collect();
        refusals.append(&mut self.refusals);
        failed(name, kind, self.faults().any(|(_, fault)| fault.shows_absence()), refusals)
    }
}
