//! The answering side of the handshake.

use std::time::{Duration, Instant};

use super::{
    Connection, Event, Medium, Path, Switchboard, Terms, Token,
    line::{Fault, Line},
    listeners::Door,
    locality,
    noise::{Noise, SharedKey},
    select::{self, Candidate},
    switchboard::Identity,
    terms,
};
use crate::{
    error::ErrorKind,
    os::{self, mapping::Mapping, poller::Interest, socket::Socket},
    transport::{Resource, Transport, shm},
    wire::handshake::{Commit, Refusal, Reply, Request, Standing, Step, Verdict},
};

/// Past this many guests, each new one displaces the oldest that has proved nothing.
const MAX_GUESTS: usize = 512;
/// There are never more. An eavesdropper can replay a request, so here those that were greeted go too.
const CROWD: usize = 4 * MAX_GUESTS;
const ACCEPTS_PER_EVENT: usize = 64;
const PAUSE: Duration = Duration::from_millis(100);

pub struct Guest {
    line: Line,
    door: Door,
    is_greeted: bool,
    deadline: Instant,
    mapping: Option<Mapping>,
}

impl Guest {
    fn refuse(&self, refusal: Refusal) -> Fault {
        self.line.refuse(&refusal);
        refusal.into()
    }

    fn greet(&mut self, own: &Identity) -> Result<(), Fault> {
        let body = self.line.receive(Step::Request)?;
        // A stranger's descriptor must not use up one of ours, or stand in for the commit's.
        self.line.file = None;
        let Some(body) = body else { return Ok(()) };
        let (request, address) = (Request::decode(&body)?, &own.card.address);
        let secret = match (self.door, &own.site.config.secret.0) {
            _ if request.worker == address.worker => &address.secret[..],
            (Door::Public(_), Some(secret)) if request.worker == 0 => secret.as_bytes(),
            _ => return Err(self.refuse(Refusal::OtherWorker)),
        };
        self.line.noise = Noise::new(SharedKey::from_secret(secret), request.worker, false);
        self.line.noise.open(request.noise).ok_or_else(|| self.refuse(Refusal::Secret))?;
        self.is_greeted = true;
        let port = if let Door::Public(bound) = self.door { Some(bound.port()) } else { None };
        self.line.send_sealed(Step::Reply, &Reply::encode(port, &own.card))
    }

    fn hear_commit(&mut self, own: &Identity) -> Result<Option<Commit>, Fault> {
        let Some(body) = self.line.receive_sealed(Step::Commit)? else { return Ok(None) };
        let commit = Commit::decode(&body)?;
        terms::check_partition(&own.card, &commit.card)?;
        if self.door == Door::Shm {
            let file =
                self.line.file.take().unwrap_or(Err(std::io::Error::other("no shared memory came with it")));
            let mapping = file.and_then(|file| Mapping::attach(file, shm::PAIR_LEN));
            self.mapping = Some(mapping.map_err(|cause| self.refuse(refusal_for(own, &cause)))?);
        } else {
            terms::check_network(&own.card, &commit.card)?;
        }
        Ok(Some(commit))
    }
}

impl Switchboard {
    pub(super) fn accept(&mut self, key: usize) {
        for _ in 0..ACCEPTS_PER_EVENT {
            let Some(listener) = self.listeners.get(key) else { return };
            match listener.socket.accept() {
                Ok(socket) => self.welcome(socket, listener.door),
                Err(cause) if os::is_descriptor_limit(&cause) => return self.refuse_for_lack(key, &cause),
                Err(_) => return,
            }
        }
    }

    fn refuse_for_lack(&mut self, key: usize, cause: &std::io::Error) {
        if self.drop_oldest_stranger() {
            return;
        }
        let (listener, had_spare) = (&self.listeners[key].socket, self.spare.take().is_some());
        match listener.accept() {
            Ok(socket) => {
                let refusal = refusal_for(&self.own, cause);
                match refusal {
                    Refusal::Busy(_) => os::log!(debug, "asked a peer to try again: {}", os::describe(cause)),
                    _ => os::log!(warn, "turned a peer away: {}", os::describe(cause)),
                }
                Line::new(&self.own, socket, Noise::Failed).refuse(&refusal);
            }
            Err(again) if os::is_descriptor_limit(&again) && !had_spare => {
                let _ = self.own.poller.remove(listener);
                self.paused.push(key);
                self.wake_at(os::now() + PAUSE);
            }
            Err(_) => {}
        }
        self.spare = Socket::spare().ok();
    }

    /// Spares those that came within the last second: their request may be on its way.
    fn drop_oldest_stranger(&mut self) -> bool {
        let cut_off = os::now() + self.own.site.config.connect_timeout - Duration::from_secs(1);
        let is_crowded = self.guests.len() >= CROWD;
        let strangers = self.guests.iter().filter(|(_, guest)| !guest.is_greeted || is_crowded);
        let oldest = strangers.map(|(key, guest)| (guest.deadline, key)).min();
        let oldest = oldest.filter(|&(deadline, _)| deadline < cut_off || is_crowded);
        oldest.map(|(_, key)| self.dismiss(key, "it stayed silent")).is_some()
    }

    fn welcome(&mut self, socket: Socket, door: Door) {
        if self.guests.len() >= MAX_GUESTS {
            self.drop_oldest_stranger();
        }
        let deadline = os::now() + self.own.site.config.connect_timeout;
        let key = self.guests.vacant_key();
        if self.own.poller.add(&socket, Token::Guest(key).bits(), Interest::Read).is_ok() {
            self.guests.insert(Guest {
                line: Line::new(&self.own, socket, Noise::Failed),
                door,
                is_greeted: false,
                deadline,
                mapping: None,
            });
            self.wake_at(deadline);
            self.serve_guest(key);
        }
    }

    pub(super) fn serve_guest(&mut self, key: usize) {
        let Some(guest) = self.guests.get_mut(key) else { return };
        match if guest.is_greeted {
            guest.hear_commit(&self.own)
        } else {
            guest.greet(&self.own).map(|()| None)
        } {
            Ok(None) => {}
            Ok(Some(commit)) => self.events.push_back(Event::Knock { guest: key, commit: Box::new(commit) }),
            Err(fault) if fault.kind == ErrorKind::Incompatible => {
                os::log!(warn, from = ?guest.line.socket.peer_address(), "refused a connection: {}", fault.text);
                self.dismiss(key, &fault.text);
            }
            Err(fault) => self.dismiss(key, &fault.text),
        }
    }

    fn dismiss(&mut self, key: usize, why: &str) {
        // One that proved the secret and left was a peer whose other path answered first.
        if !self.guests.remove(key).is_greeted {
            self.strangers += 1;
            os::log!(debug, "dropped a stranger: {why}");
        }
    }

    pub(super) fn expire_guests(&mut self, now: Instant) {
        let deadlines: Vec<_> = self.guests.iter().map(|(key, guest)| (key, guest.deadline)).collect();
        for (key, deadline) in deadlines {
            if deadline <= now { self.dismiss(key, "it stayed silent") } else { self.wake_at(deadline) }
        }
        for key in std::mem::take(&mut self.paused) {
            let resume = |listener: &super::listeners::Listener| {
                self.own.poller.add(&listener.socket, Token::Listener(key).bits(), Interest::Read)
            };
            let _ = self.listeners.get(key).map(resume);
        }
    }

    pub fn turn_away(&mut self, key: usize, verdict: Verdict) {
        let _ = self
            .guests
            .try_remove(key)
            .map(|mut guest| guest.line.send_sealed(Step::Verdict, &verdict.encode()));
    }

    /// Whether a guest that knocked has left since, as one does that has taken our connection instead.
    pub fn has_left(&self, key: usize) -> bool {
        self.guests.get(key).is_none_or(|guest| guest.line.socket.has_hung_up())
    }

    /// Tells a guest where this side stands. `None` if it has gone.
    pub fn admit(&mut self, key: usize, commit: Commit, mut standing: Standing) -> Option<Connection> {
        let Guest { mut line, mapping, door, .. } = self.guests.try_remove(key)?;
        let site = self.own.site.clone();
        let (medium, candidate, refusals) = if let Some(mapping) = mapping {
            let candidate = Candidate::arrived(Path::Shm, &Resource::memory(Transport::Shm), "shm/memory");
            (Medium::Memory(mapping), candidate, Vec::new())
        } else {
            let (local, to) = (line.socket.local_address()?.ip(), line.socket.peer_address()?);
            standing.locality = locality::describe(site.host, &line.socket, false);
            let stays_on_host = locality::stays_on_host(standing.locality, commit.standing.locality);
            let mut terms =
                Terms::new(&self.own.card, &commit.card, (local, to), line.noise.secrets()?, stays_on_host);
            let wanted = if let Door::Public(bound) = door { bound.port() } else { 0 };
            self.open_flow(&mut terms, wanted, None)
                .map_err(|cause| line.refuse(&refusal_for(&self.own, &cause)))
                .ok()?;
            standing.udp_port = terms.flow.as_ref().map_or(0, |(port, _)| port.address().port());
            let candidate =
                Candidate::arrived(Path::Tcp { from: None, to }, &site.carrier(&site.resource_at(local)), to);
            let refusals = select::shared_memory(&site, &commit.card.address).err().into_iter().collect();
            (Medium::Network(Box::new(terms)), candidate, refusals)
        };
        line.send_sealed(Step::Verdict, &Verdict::Accepted(standing).encode()).ok()?;
        let explanation = candidate.explanation(&site, medium.is_encrypted(), refusals);
        let Commit { card, standing, .. } = commit;
        Some(Connection {
            socket: line.socket,
            medium,
            is_dialler: false,
            candidate,
            card,
            standing,
            explanation,
        })
    }
}

fn refusal_for(own: &Identity, cause: &std::io::Error) -> Refusal {
    let refusal = match os::is_descriptor_limit(cause) {
        true if own.has_many_handshakes() => Refusal::Busy,
        true => Refusal::Limit,
        false => Refusal::Other,
    };
    refusal(os::describe(cause))
}
