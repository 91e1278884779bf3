//! The accepting side of the handshake.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    Connection, ConnectionManager, Event, Medium, Path, Terms, Token,
    handshake_socket::{Fault, HandshakeSocket},
    listeners::ListenerKind,
    locality,
    manager::Identity,
    noise::{Noise, SharedKey},
    select::{self, Candidate},
    terms,
};
use crate::{
    error::ErrorKind,
    os::{self, mapping::Mapping, poller::Interest, socket::Socket},
    transport::{Resource, Transport, shm},
    wire::{
        decode,
        handshake::{Commit, CommitReply, HandshakeStep, Refusal, Reply, Request, SessionPosition},
    },
};

/// With this many handshakes in progress, each new one evicts the oldest that has not authenticated.
const MAX_HANDSHAKES: usize = 512;
/// The hard limit. At this number, handshakes whose request was valid are evicted too, as an eavesdropper can
/// replay a request.
const HARD_LIMIT: usize = 4 * MAX_HANDSHAKES;
const ACCEPTS_PER_EVENT: usize = 64;
/// How long a listener stays out of the poller when no descriptor is left to accept with.
const LISTENER_PAUSE: Duration = Duration::from_millis(100);

/// A handshake on an accepted connection. It has authenticated once `is_answered` is set.
pub struct IncomingHandshake {
    handshake: HandshakeSocket,
    kind: ListenerKind,
    is_answered: bool,
    deadline: Instant,
    mapping: Option<Mapping>,
}

impl IncomingHandshake {
    fn refuse(&self, refusal: Refusal) -> Fault {
        self.handshake.refuse(&refusal);
        refusal.into()
    }

    fn answer_request(&mut self, own: &Identity) -> Result<(), Fault> {
        let body = self.handshake.receive(HandshakeStep::Request)?;
        // A descriptor sent before authentication must not count against this process's limit, or be mistaken
        // for the commit's.
        self.handshake.file = None;
        let Some(body) = body else { return Ok(()) };
        let (request, address) = (decode::<Request>(&body)?, &own.info.address);
        let secret = match (self.kind, &own.local.config.secret.0) {
            _ if request.worker == address.worker => &address.secret[..],
            (ListenerKind::Public(_), Some(secret)) if request.worker == 0 => secret.as_bytes(),
            _ => return Err(self.refuse(Refusal::OtherWorker)),
        };
        self.handshake.noise = Noise::new(SharedKey::from_secret(secret), request.worker, false);
        self.handshake.noise.open(&request.noise).ok_or_else(|| self.refuse(Refusal::Secret))?;
        self.is_answered = true;
        let reply = Reply { listener_port: self.kind.public_port(), info: own.info.clone() };
        self.handshake.send_sealed(HandshakeStep::Reply, &reply)
    }

    fn receive_commit(&mut self, own: &Identity) -> Result<Option<Commit>, Fault> {
        let Some(commit) = self.handshake.receive_sealed::<Commit>(HandshakeStep::Commit)? else {
            return Ok(None);
        };
        terms::check_partition(&own.info, &commit.info)?;
        if self.kind == ListenerKind::Shm {
            let file =
                self.handshake.file.take().ok_or_else(|| io::Error::other("no shared memory came with it"));
            let mapping = file.and_then(|file| Mapping::attach(file?, shm::PAIR_LEN));
            self.mapping = Some(mapping.map_err(|cause| self.refuse(refusal_for(own, &cause)))?);
        } else {
            terms::check_network(&own.info, &commit.info)?;
        }
        Ok(Some(commit))
    }
}

impl ConnectionManager {
    pub(super) fn accept(&mut self, key: usize) {
        for _ in 0..ACCEPTS_PER_EVENT {
            let Some(listener) = self.listeners.get(key) else { return };
            match listener.socket.accept() {
                Ok(socket) => self.accept_socket(socket, listener.kind),
                Err(cause) if os::is_descriptor_limit(&cause) => {
                    return self.on_descriptor_limit(key, &cause);
                }
                Err(_) => return,
            }
        }
    }

    /// Handles a lack of descriptors in `accept`. Evicts an unauthenticated handshake, or else closes the
    /// spare descriptor in order to accept the connection and tell the peer why it is refused.
    fn on_descriptor_limit(&mut self, key: usize, cause: &io::Error) {
        if self.drop_oldest_unauthenticated() {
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
                HandshakeSocket::new(&self.own, socket, Noise::Failed).refuse(&refusal);
            }
            Err(again) if os::is_descriptor_limit(&again) && !had_spare => {
                let _ = self.own.poller.remove(listener);
                self.paused.push(key);
                self.wake_at(os::now() + LISTENER_PAUSE);
            }
            Err(_) => {}
        }
        self.spare = Socket::spare().ok();
    }

    /// Returns whether it dropped one. Below the hard limit it keeps those accepted within the last second,
    /// whose request may still be in flight.
    fn drop_oldest_unauthenticated(&mut self) -> bool {
        let cut_off = os::now() + self.own.local.config.connect_timeout - Duration::from_secs(1);
        let is_at_hard_limit = self.incoming_handshakes.len() >= HARD_LIMIT;
        let evictable =
            self.incoming_handshakes.iter().filter(|(_, incoming)| !incoming.is_answered || is_at_hard_limit);
        let oldest = evictable.map(|(key, incoming)| (incoming.deadline, key)).min();
        let oldest = oldest.filter(|&(deadline, _)| deadline < cut_off || is_at_hard_limit);
        oldest.map(|(_, key)| self.drop_handshake(key, "it stayed silent")).is_some()
    }

    fn accept_socket(&mut self, socket: Socket, kind: ListenerKind) {
        if kind != ListenerKind::Shm {
            self.refresh_devices();
        }
        if self.incoming_handshakes.len() >= MAX_HANDSHAKES {
            self.drop_oldest_unauthenticated();
        }
        let deadline = os::now() + self.own.local.config.connect_timeout;
        let key = self.incoming_handshakes.vacant_key();
        if self.own.poller.add(&socket, Token::IncomingHandshake(key).bits(), Interest::Read).is_ok() {
            self.incoming_handshakes.insert(IncomingHandshake {
                handshake: HandshakeSocket::new(&self.own, socket, Noise::Failed),
                kind,
                is_answered: false,
                deadline,
                mapping: None,
            });
            self.wake_at(deadline);
            self.advance_handshake(key);
        }
    }

    pub(super) fn advance_handshake(&mut self, key: usize) {
        let Some(incoming) = self.incoming_handshakes.get_mut(key) else { return };
        match if incoming.is_answered {
            incoming.receive_commit(&self.own)
        } else {
            incoming.answer_request(&self.own).map(|()| None)
        } {
            Ok(None) => {}
            Ok(Some(commit)) => {
                self.events.push_back(Event::Incoming { incoming: key, commit: Box::new(commit) })
            }
            Err(fault) if fault.kind == ErrorKind::Incompatible => {
                os::log!(warn, from = ?incoming.handshake.socket.peer_address(), "refused a connection: {}", fault.text);
                self.drop_handshake(key, &fault.text);
            }
            Err(fault) => self.drop_handshake(key, &fault.text),
        }
    }

    fn drop_handshake(&mut self, key: usize, why: &str) {
        // An authenticated peer that hangs up has committed to another path, which is no fault.
        if !self.incoming_handshakes.remove(key).is_answered {
            self.strangers += 1;
            os::log!(debug, "dropped a stranger: {why}");
        }
    }

    pub(super) fn expire_handshakes(&mut self, now: Instant) {
        let deadlines: Vec<_> =
            self.incoming_handshakes.iter().map(|(key, incoming)| (key, incoming.deadline)).collect();
        for (key, deadline) in deadlines {
            if deadline <= now {
                self.drop_handshake(key, "it stayed silent")
            } else {
                self.wake_at(deadline)
            }
        }
        for key in std::mem::take(&mut self.paused) {
            let Some(listener) = self.listeners.get(key) else { continue };
            let _ = self.own.poller.add(&listener.socket, Token::Listener(key).bits(), Interest::Read);
        }
    }

    pub fn reject(&mut self, key: usize, reply: CommitReply) {
        if let Some(mut incoming) = self.incoming_handshakes.try_remove(key) {
            let _ = incoming.handshake.send_sealed(HandshakeStep::CommitReply, &reply);
        }
    }

    /// Whether the peer of an incoming handshake has hung up since its commit, as it does when it has
    /// accepted this side's connection instead.
    pub fn has_left(&self, key: usize) -> bool {
        self.incoming_handshakes.get(key).is_none_or(|incoming| incoming.handshake.socket.has_hung_up())
    }

    /// Accepts a commit, and replies with this side's position in the session. `None` if the connection has
    /// failed.
    pub fn admit(
        &mut self,
        key: usize,
        commit: Commit,
        mut session_position: SessionPosition,
    ) -> Option<Connection> {
        let IncomingHandshake { mut handshake, mapping, kind, .. } =
            self.incoming_handshakes.try_remove(key)?;
        let local = self.own.local.clone();
        let (medium, candidate, refusals) = if let Some(mapping) = mapping {
            let candidate = Candidate::arrived(Path::Shm, &Resource::memory(Transport::Shm), "shm/memory");
            (Medium::Memory(mapping), candidate, Vec::new())
        } else {
            let to = handshake.socket.peer_address()?;
            session_position.locality = locality::describe(local.host, &handshake.socket, false);
            let localities = [session_position.locality, commit.session_position.locality];
            let mut terms = Terms::new(&self.own.info, &commit.info, &handshake, to, localities)?;
            self.open_flow(&mut terms, kind.public_port().unwrap_or(0), None)
                .map_err(|cause| handshake.refuse(&refusal_for(&self.own, &cause)))
                .ok()?;
            session_position.udp_port = terms.flow.as_ref().map_or(0, |(port, _)| port.address().port());
            let resource = local.carrier(&local.resource_at(terms.local));
            let candidate = Candidate::arrived(Path::Tcp { from: None, to }, &resource, to);
            let refusals = select::shared_memory(&local, &commit.info.address).err().into_iter().collect();
            (Medium::Network(Box::new(terms)), candidate, refusals)
        };
        handshake.send_sealed(HandshakeStep::CommitReply, &CommitReply::Accepted(session_position)).ok()?;
        let explanation = candidate.explanation(&local, medium.is_encrypted(), refusals);
        let (socket, Commit { info, session_position, .. }) = (handshake.socket, commit);
        Some(Connection { socket, medium, is_dialler: false, candidate, info, session_position, explanation })
    }
}

fn refusal_for(own: &Identity, cause: &io::Error) -> Refusal {
    let refusal = match os::is_descriptor_limit(cause) {
        true if own.has_many_handshakes() => Refusal::Busy,
        true => Refusal::Limit,
        false => Refusal::Other,
    };
    refusal(os::describe(cause))
}
