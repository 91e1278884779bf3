//! How endpoints are named, and how their sessions begin.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering},
};

use super::{
    Absent, Engine,
    close::SessionEvent,
    intake::ReceiveSource,
    peer::{CloseState, Peer, Route, State},
};
use crate::{
    error::{Error, ErrorKind, Result},
    message::Endpoint,
    os::{self, host::route_to, mapping::Mapping, poller::Interest},
    transport::{Inlet, Outlet, Resource, shm, stream::Reader},
    wire::{
        Malformed,
        address::Address,
        handshake::{Commit, CommitReply, SessionPosition},
    },
    wireup::{
        Connection, DialName, Event, Explanation, Goal, Medium, Path, Plan, Token, select, select_host,
    },
};

impl Engine {
    fn add_peer(&mut self, route: Route, worker: u64) -> usize {
        static STAMPS: AtomicU32 = AtomicU32::new(0);
        let endpoint = Endpoint::new(self.peers.vacant_key(), STAMPS.fetch_add(1, Ordering::Relaxed));
        self.peers.insert(Peer::new(endpoint, route, worker))
    }

    fn slot_for(&mut self, address: &Address) -> usize {
        let known = self.by_worker.get(&address.worker).copied();
        let slot = known.filter(|&slot| !self.peers[slot].has_failed()).unwrap_or_else(|| {
            let slot = self.add_peer(Route::Client, address.worker);
            self.peers[slot].session.rank = known.and_then(|failed| self.peers[failed].session.rank);
            slot
        });
        self.by_worker.insert(address.worker, slot);
        let session = &mut self.peers[slot].session;
        if matches!(session.state, State::Idle | State::Ended(_)) {
            (session.state, session.route) = (State::Idle, Route::Address(address.clone()));
        }
        slot
    }

    /// The endpoint for an address, which connects on first use. One that was closed starts afresh, and one that has
    /// failed gets a successor.
    pub fn connect(&mut self, address: &Address, rank: Option<u32>) -> Endpoint {
        let failed =
            self.by_worker.get(&address.worker).copied().filter(|&slot| self.peers[slot].has_failed());
        let slot = match failed {
            // A rank keeps its endpoint, and so do the messages of a peer that failed before it was asked for.
            Some(slot) if rank.is_some() || self.has_unasked_messages(slot) => slot,
            Some(slot) => {
                let successor = self.slot_for(address);
                self.release_failed(slot);
                successor
            }
            None => self.slot_for(address),
        };
        let session = &mut self.peers[slot].session;
        (session.is_pinned, session.was_asked_for, session.rank) = (true, true, rank.or(session.rank));
        self.peers[slot].endpoint
    }

    fn has_unasked_messages(&self, slot: usize) -> bool {
        let peer = &self.peers[slot];
        !peer.session.was_asked_for && self.unmatched.sent_by(peer.endpoint).next().is_some()
    }

    /// Keeps a program that connects again and again from piling up failed endpoints, unless `close` must report them.
    fn release_failed(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        if !peer.session.fell_short && std::mem::take(&mut peer.session.is_pinned) {
            self.remember_departure(self.peers[slot].endpoint);
            self.forget_departed();
        }
    }

    pub fn worker_id_of(&self, endpoint: Endpoint) -> Option<u64> {
        Some(self.peers[self.slot_of(endpoint).ok()?].session.worker).filter(|&id| id != 0)
    }

    pub fn secret(&self, doing: &str) -> Result<&str> {
        let text = || format!("{doing} needs a secret: set LANEWIRE_SECRET to the same text on both sides");
        self.local.config.secret.0.as_deref().ok_or_else(|| Error::new(ErrorKind::Config, text()))
    }

    pub fn dial(&mut self, host: &str, addresses: Vec<SocketAddr>) -> Result<Endpoint> {
        self.secret("connecting by host:port")?;
        let slot = self.add_peer(Route::Host(host.into(), addresses), 0);
        self.peers[slot].session.is_pinned = true;
        self.start_session(slot);
        Ok(self.peers[slot].endpoint)
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr> {
        self.secret("listening")?;
        self.manager.listen(address).map_err(|cause| Error::system(&format!("listen on {address}"), &cause))
    }

    pub fn stop_listening(&mut self, address: SocketAddr) -> bool {
        self.manager.stop_listening(address)
    }

    pub fn next_client(&mut self) -> Result<Option<Endpoint>> {
        match self.clients.pop_front() {
            None if !self.manager.is_listening() => {
                Err(Error::invalid("this worker does not listen; call `listen` first"))
            }
            client => Ok(client),
        }
    }

    /// Starts wireup if it has not started, and says whether it has ended.
    pub fn is_connected(&mut self, endpoint: Endpoint) -> Result<bool> {
        let slot = self.open_slot(endpoint)?;
        let session = &self.peers[slot].session;
        Ok(session.epoch != 0 && session.verbs.as_ref().is_none_or(|verbs| !verbs.is_awaited))
    }

    pub fn rank_of(&self, endpoint: Endpoint) -> Option<u32> {
        self.peers[self.slot_of(endpoint).ok()?].session.rank
    }

    pub fn explain(&self, endpoint: Endpoint) -> Result<Explanation> {
        let slot = self.slot_of(endpoint)?;
        let peer = &self.peers[slot];
        let mut explanation = match peer.session.state {
            State::Idle | State::Dialling => self.plan(slot).forecast(&self.local),
            _ => peer.explain(),
        };
        let (lanes, faults) = self.explain_verbs(slot);
        explanation.refusals.extend(faults);
        if let (false, Outlet::Stream(writer)) = (lanes.is_empty(), &peer.outlet) {
            explanation.put_verbs_first(lanes, writer.lanes[0].may_carry);
        }
        Ok(Explanation { peer: peer.label(), ..explanation })
    }

    pub(super) fn plan(&self, slot: usize) -> Plan {
        match &self.peers[slot].session.route {
            Route::Address(address) => select(&self.local, self.address().worker, address, route_to),
            Route::Host(_, addresses) => select_host(&self.local, addresses, route_to),
            Route::Client => Plan::default(),
        }
    }

    pub(super) fn start_session(&mut self, slot: usize) {
        let plan = self.plan(slot);
        let session = &mut self.peers[slot].session;
        (session.state, session.fell_short) = (State::Dialling, false);
        let started = match &plan.candidates[..] {
            [own] if own.path == Path::Local => Mapping::create(shm::PAIR_LEN).map(|(mapping, _)| {
                let (writer, reader) = shm::open(mapping, None, true, false);
                let credit = self.first_grant(slot);
                self.peers[slot].session.epoch = 1;
                self.open_lane(
                    slot,
                    (Outlet::Ring(writer), Inlet::Ring(reader)),
                    &own.resource,
                    credit,
                    plan.forecast(&self.local),
                );
            }),
            _ => os::random_id().map(|id| {
                self.peers[slot].session.id = id;
                self.start_dial(slot, plan.clone(), 0);
            }),
        };
        if let Err(cause) = started {
            self.end(slot, Error::system("connect", &cause).with_peer(self.peers[slot].endpoint));
        }
    }

    pub(super) fn session_position(&mut self, slot: usize, epoch: u32) -> SessionPosition {
        let (credit, peer) = (self.first_grant(slot), &self.peers[slot]);
        let received = peer.inlet.as_deref().map_or(0, Inlet::position);
        SessionPosition { session: peer.session.id, epoch, received, credit, ..SessionPosition::default() }
    }

    pub(super) fn start_dial(&mut self, slot: usize, plan: Plan, epoch: u32) {
        let session_position = self.session_position(slot, epoch);
        let (session, secret) =
            (&self.peers[slot].session, self.local.config.secret.0.as_deref().unwrap_or_default());
        let goal = match &session.route {
            Route::Address(address) => Goal::Worker(address),
            _ => Goal::Listener { secret, worker: Some(session.worker).filter(|_| epoch != 0) },
        };
        self.manager.dial(DialName::first(slot), goal, plan, session_position);
        self.settle_wireup();
    }

    pub(super) fn settle_wireup(&mut self) {
        while let Some(event) = self.manager.events.pop_front() {
            self.activity += 1;
            match event {
                Event::Connected { name, connection } if name.rail == 0 => {
                    self.attach(name.slot, *connection, false)
                }
                Event::Connected { name, connection } => {
                    self.on_rail_dialled(name, Vec::new());
                    self.attach(name.slot, *connection, true);
                }
                Event::Failed { name, kind, has_gone, explanation } if name.rail == 0 => {
                    self.on_dial_failed(name.slot, kind, has_gone, explanation)
                }
                Event::Failed { name, explanation, .. } => self.on_rail_dialled(name, explanation.refusals),
                Event::Incoming { incoming, commit } => self.on_incoming_handshake(incoming, *commit),
            }
        }
        if let Some(at) = self.manager.deadline() {
            self.timers.fire_by(at);
        }
    }

    fn on_dial_failed(&mut self, slot: usize, kind: ErrorKind, has_gone: bool, explanation: Explanation) {
        let peer = &mut self.peers[slot];
        let reasons: String = explanation.refusals.iter().map(|refusal| format!("\n  {refusal}")).collect();
        if let State::Resuming(outage) = &mut peer.session.state {
            // The peer has taken this side's goodbye, and only its answer was lost.
            if kind == ErrorKind::Closed && peer.session.close_state == CloseState::Sent {
                return self.report(slot, SessionEvent::Goodbye);
            }
            (outage.is_dialling, outage.refusals) = (false, format!(", and dialling again failed:{reasons}"));
            outage.may_live = !has_gone;
            return self.review_outage(slot, os::now());
        }
        peer.session.explanation = explanation;
        let what =
            if kind == ErrorKind::Incompatible { "refused the connection" } else { "cannot be reached" };
        let error = peer.error(kind, &format!("{what}:{reasons}"));
        self.end(slot, error);
    }

    fn on_incoming_handshake(&mut self, incoming: usize, commit: Commit) {
        let (worker, theirs, is_client) =
            (commit.info.address.worker, commit.session_position, commit.listener_port.is_some());
        let find = |engine: &Self| {
            // A client's further rails may come through any port.
            let client = engine.by_session.get(&theirs.session).filter(|_| is_client || theirs.adds_rail);
            client.or(engine.by_worker.get(&worker).filter(|_| !is_client)).copied()
        };
        if let Some(slot) = find(self) {
            // The end of its last session may be waiting to be read.
            self.on_ring_ready(slot, &mut Absent);
            for rail in 0..self.peers[slot].session.rails.known.len() {
                self.on_source_ready(ReceiveSource::Connection { slot, rail }, &mut Absent);
            }
            self.handle_session_events();
        }
        let known = find(self);
        if self.manager.has_left(incoming) {
            return self.manager.reject(incoming, CommitReply::Forgotten);
        }
        if let Some(verdict) = self.why_not(known, &commit) {
            return self.manager.reject(incoming, verdict);
        }
        let is_resumed = known.is_some_and(|slot| self.is_same_session(slot, &theirs));
        if let Some(slot) = known.filter(|&slot| !is_resumed && self.peers[slot].session.epoch != 0) {
            self.end(
                slot,
                self.peers[slot].error(ErrorKind::PeerLost, "gave up the session, and has started another"),
            );
        }
        let slot = match known {
            Some(slot) if is_resumed => slot,
            _ if is_client => self.add_peer(Route::Client, worker),
            _ => self.slot_for(&commit.info.address),
        };
        let epoch = theirs.epoch.max(1);
        let session_position =
            SessionPosition { session: theirs.session, ..self.session_position(slot, epoch) };
        let Some(mut connection) = self.manager.admit(incoming, commit, session_position) else {
            if is_client && !is_resumed {
                self.pool += self.peers.remove(slot).grant.left;
            }
            return;
        };
        connection.session_position.epoch = epoch;
        let adds_rail = is_resumed && theirs.adds_rail;
        if !adds_rail {
            self.stop_dialling(slot);
        }
        if is_client && !is_resumed {
            self.by_session.insert(theirs.session, slot);
            self.clients.push_back(self.peers[slot].endpoint);
        }
        self.attach(slot, connection, adds_rail);
    }

    fn is_same_session(&self, slot: usize, theirs: &SessionPosition) -> bool {
        let session = &self.peers[slot].session;
        session.epoch != 0 && session.id == theirs.session
    }

    fn why_not(&self, known: Option<usize>, commit: &Commit) -> Option<CommitReply> {
        let theirs = &commit.session_position;
        let Some(slot) = known else { return (theirs.epoch != 0).then_some(CommitReply::Forgotten) };
        let (peer, is_same) = (&self.peers[slot], self.is_same_session(slot, theirs));
        let is_connected = matches!(peer.session.state, State::Connected);
        if matches!(&peer.session.state, State::Ended(error) if error.kind() == ErrorKind::Closed)
            && theirs.epoch != 0
            && peer.session.id == theirs.session
        {
            return Some(CommitReply::ClosedInOrder);
        }
        let is_stale = match &peer.outlet {
            Outlet::Stream(_) if is_same && theirs.adds_rail => !is_connected,
            Outlet::Stream(_) if is_same => is_connected && theirs.epoch <= peer.session.epoch,
            // The peer accepted this side's connection, but its verdict was lost. The dial here will find it again.
            _ if matches!(peer.session.state, State::Dialling) && peer.session.id == theirs.session => true,
            _ if is_same || theirs.epoch != 0 => return Some(CommitReply::Forgotten),
            _ => is_connected,
        };
        // Where both have committed, the connection that the lower id dialled wins.
        let is_outranked =
            self.manager.has_committed(slot) && self.address().worker < commit.info.address.worker;
        (is_stale || is_outranked).then_some(CommitReply::Crossed)
    }

    fn attach(&mut self, slot: usize, connection: Connection, adds_rail: bool) {
        let Connection { socket, medium, is_dialler, candidate, info, session_position, explanation } =
            connection;
        let (session, choice) = (&mut self.peers[slot].session, candidate.refused(&candidate.reason));
        let is_new = session.epoch == 0;
        if is_new {
            (session.id, session.is_dialler, session.worker) =
                (session_position.session, is_dialler, info.address.worker);
            (session.rank, session.name) = (session.rank.or(info.rank), Some(info.name.clone()));
            let Address { host, port, ref ips, .. } = info.address;
            let is_local = host == self.local.host && host != os::host::UNKNOWN && port != 0;
            session.local_port = ips.first().filter(|_| is_local).map(|&ip| SocketAddr::new(ip, port));
        }
        if !adds_rail {
            session.epoch = session_position.epoch.max(1);
        }
        let terms = match medium {
            Medium::Network(terms) => terms,
            Medium::Memory(_) if !is_new => {
                return self.report(slot, Malformed("it resumed on shared memory").into());
            }
            Medium::Memory(mapping) => {
                let _ = self.poller.change(&socket, Token::Ring(slot).bits(), Interest::Read);
                let is_fenced = !(info.has_heavy_barrier && self.local.has_heavy_barrier);
                let (writer, reader) = shm::open(mapping, Some(socket), is_dialler, is_fenced);
                let lane = (Outlet::Ring(writer), Inlet::Ring(reader));
                return self.open_lane(slot, lane, &candidate.resource, session_position.credit, explanation);
            }
        };
        if is_new {
            self.schedule.streams += 1;
            let lane = (Outlet::Stream(Box::default()), Inlet::Stream(Reader::default()));
            self.open_lane(slot, lane, &candidate.resource, session_position.credit, explanation);
            if is_dialler {
                self.plan_rails(slot, &candidate, &info);
            }
        } else if !adds_rail {
            self.peers[slot].session.state = State::Connected;
            self.drop_connections(slot);
        }
        self.add_rail(slot, socket, *terms, &candidate.resource, &choice);
        if !self.writer(slot).is_some_and(|writer| writer.outbox.acknowledge(session_position.received)) {
            self.report(slot, Malformed("it resumed at an impossible position").into());
        }
        if is_new {
            self.start_verbs(slot, &info)
        } else {
            self.repeat_notes(slot)
        }
        self.maintain_rails(slot);
    }

    fn open_lane(
        &mut self,
        slot: usize,
        (outlet, inlet): (Outlet, Inlet),
        resource: &Resource,
        credit: u64,
        explanation: Explanation,
    ) {
        let (peer, is_ring) = (&mut self.peers[slot], matches!(inlet, Inlet::Ring(_)));
        (peer.outlet, peer.inlet, peer.credits.credit) = (outlet, Some(Box::new(inlet)), credit as usize);
        peer.session.inlet_address =
            peer.inlet.as_deref_mut().map_or(0, |inlet| (&raw mut *inlet).expose_provenance());
        (peer.frame_limit, peer.eager_limit) = (resource.frame_limit, explanation.eager_limit);
        (peer.session.state, peer.session.lane, peer.session.explanation) =
            (State::Connected, resource.name.clone(), explanation);
        (peer.session.fell_short, peer.rma_initiator.is_own) =
            (false, is_ring && peer.outlet.ring_socket().is_none());
        os::log!(info, peer = peer.label(), lane = resource.name, "connected");
        if self.is_closing {
            peer.session.close_state = CloseState::Delivering;
        }
        peer.update_fast_path();
        if is_ring {
            self.mark_hot(slot);
        }
        self.schedule_pump(slot);
    }
}
