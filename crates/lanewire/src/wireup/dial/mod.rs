//! The dialling side of the handshake: tries a peer's paths side by side, best first, and commits to one.

mod attempt;
mod backoff;
mod outcome;
mod race;

use std::{net::SocketAddr, time::Instant};

use attempt::{Attempt, Stage};
use backoff::Backoff;

use super::{
    Choice, ConnectionManager, Event, Explanation, Medium, Path, Plan, line::Fault, noise::SharedKey,
};
use crate::{
    os,
    wire::{address::Address, handshake::SessionPosition},
};

/// A peer's slot, and 0 for the dial that gives it its first connection or a number for each further rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DialName {
    pub slot: usize,
    pub rail: usize,
}

impl DialName {
    pub fn first(slot: usize) -> Self {
        Self { slot, rail: 0 }
    }
}

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Worker(&'a Address),
    /// Whoever owns a listener; on a redial, the same worker as before.
    Listener {
        secret: &'a str,
        worker: Option<u64>,
    },
    /// A worker that is connected already. With a secret, also through its listener.
    Rail {
        address: &'a Address,
        secret: Option<&'a str>,
    },
}

pub struct Dial {
    attempts: Vec<Attempt>,
    refusals: Vec<Choice>,
    met_limit: bool,
    session_position: SessionPosition,
    expected: Option<u64>,
    listener_port: Option<u16>,
    started: Instant,
    next_start: Instant,
    hang_ups: u32,
    backoff: Backoff,
}

impl ConnectionManager {
    /// Starts to dial. It ends in an event unless it is stopped.
    pub fn dial(&mut self, name: DialName, goal: Goal<'_>, plan: Plan, session_position: SessionPosition) {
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
        while let Some((&name, _)) = self.dials.range(DialName::first(slot)..DialName::first(slot + 1)).next()
        {
            self.dials.remove(&name);
        }
        self.events.retain(|event| !matches!(event, Event::Connected { name, .. } | Event::Failed { name, .. } if name.slot == slot));
    }

    /// Whether a dial has a connection to the peer's host, which would fail if the network were silent.
    pub fn is_in_handshake(&self, slot: usize) -> bool {
        let attempts = self.dials.get(&DialName::first(slot)).map_or(&[][..], |dial| &dial.attempts);
        attempts.iter().any(|attempt| match &attempt.stage {
            Stage::Asking(line, _) => !line.is_connecting(),
            Stage::Answered(..) | Stage::Committing(..) | Stage::Committed(..) => true,
            Stage::Untried | Stage::Failed(_) => false,
        })
    }

    /// Whether the peer may already have accepted this side's connection.
    pub fn has_committed(&self, slot: usize) -> bool {
        self.dials.get(&DialName::first(slot)).is_some_and(Dial::has_committed)
    }

    pub(super) fn advance_dial(&mut self, name: DialName) {
        let Some(dial) = self.dials.get_mut(&name) else { return };
        let Some(mut event) = dial.advance(&self.own, name) else {
            let deadline = dial.deadline();
            return self.wake_at(deadline);
        };
        let listener_port = self.dials.remove(&name).and_then(|dial| dial.listener_port);
        if let Event::Connected { connection, .. } = &mut event
            && let Medium::Network(terms) = &mut connection.medium
        {
            // A listener's port may be forwarded from another, which is then the way for packets too.
            let told = connection.session_position.udp_port;
            let port = if listener_port == Some(told) { terms.remote.port() } else { told };
            terms.allows_udp &= told != 0;
            if let Err(cause) = self.open_flow(terms, 0, Some(SocketAddr::new(terms.remote.ip(), port))) {
                let Fault { kind, text, .. } = cause.into();
                let refusals = vec![connection.candidate.refused(text)];
                event = Event::Failed {
                    name,
                    kind,
                    has_gone: false,
                    explanation: Explanation { refusals, ..Explanation::default() },
                };
            }
        }
        self.events.push_back(event);
    }
}
