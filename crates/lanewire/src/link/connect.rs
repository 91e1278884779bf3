//! Dials peers, and turns the connections that wireup makes into links.

use super::{
    CloseState, Incoming, Inlet, Link, Loss, Outlet, Protocol, Reactor, Route, State, close::LinkEvent,
    stream,
};
use crate::{
    error::{Error, ErrorKind},
    os::{self, host::route_to, mapping::Mapping},
    transport::{Resource, shm},
    wire::{address::Address, handshake::SessionPosition},
    wireup::{Connection, DialId, DialPlan, Event, Explanation, Goal, Path, select, select_host},
};

/// Starts to connect a link. Its session must have its first grant.
pub fn start_session(protocol: &mut impl Protocol, slot: usize) {
    let Some((link, reactor)) = protocol.find(slot) else { return };
    reactor.local = reactor.manager.refresh_devices().clone();
    let plan = link.plan(reactor);
    link.session.state = State::Dialling;
    let started = match &plan.candidates[..] {
        [own] if own.path == Path::Local => {
            Mapping::create_with_fallback(shm::PAIR_LEN).map(|(mapping, _)| {
                let (writer, reader) = shm::open(mapping, None, true, reactor.rings.budget());
                let explanation = plan.forecast(&reactor.local);
                link.session.epoch = 1;
                link.open(Outlet::Ring(writer), Inlet::Ring(reader), &own.resource, explanation, reactor);
                link.session.first_grant
            })
        }
        _ => os::random_id().map(|id| {
            link.session.id = id;
            link.dial(plan.clone(), 0, reactor);
            None
        }),
    };
    match started.map_err(|cause| Error::system("connect", &cause).with_peer(link.endpoint)) {
        Ok(Some(own_credit)) => protocol.on_open(slot, own_credit as u64),
        Ok(None) => settle_wireup(protocol),
        Err(error) => protocol.on_loss(slot, Loss::certain(error)),
    }
}

/// Acts on the handshakes that have ended.
pub fn settle_wireup(protocol: &mut impl Protocol) {
    while let Some(event) = protocol.reactor().manager.events.pop_front() {
        protocol.reactor().activity += 1;
        match event {
            Event::Connected { name, connection } => {
                let Some((link, reactor)) = protocol.find(name.slot) else { continue };
                link.on_rail_dialled(name.rail, Vec::new(), reactor);
                attach(protocol, name.slot, *connection, name.rail != 0);
            }
            Event::Failed { name, kind, has_gone, explanation } => {
                let Some((link, reactor)) = protocol.find(name.slot) else { continue };
                if name.rail != 0 {
                    link.on_rail_dialled(name.rail, explanation.refusals, reactor);
                } else if let Some(loss) = link.on_dial_failed(kind, has_gone, explanation, reactor) {
                    protocol.on_loss(name.slot, loss);
                }
            }
            Event::NewDevices => stream::on_new_devices(protocol),
            Event::Incoming { incoming, commit } => {
                protocol.on_incoming(Incoming { handshake: incoming, commit })
            }
        }
    }
    let reactor = protocol.reactor();
    if let Some(at) = reactor.manager.deadline() {
        reactor.timers.fire_by(at);
    }
}

/// Gives a link a connection: its first, one that resumes its session, or a further rail.
pub fn attach(protocol: &mut impl Protocol, slot: usize, connection: Connection, adds_rail: bool) {
    let Some((link, reactor)) = protocol.find(slot) else { return };
    let Connection { is_dialler, ref info, session_position, .. } = connection;
    let (is_new, session) = (!link.is_established(), &mut link.session);
    if is_new {
        (session.id, session.is_dialler, session.worker) =
            (session_position.session, is_dialler, info.address.worker);
        (session.rank, session.name) = (session.rank.or(info.rank), Some(info.name.clone()));
        let Address { host, port, ref ips, .. } = info.address;
        let is_local = host == reactor.local.host && host != os::host::UNKNOWN && port != 0;
        session.local_port = ips.first().filter(|_| is_local).map(|&ip| (ip, port).into());
    }
    if !adds_rail {
        session.epoch = session_position.epoch.max(1);
        session.remote = connection.socket.peer_address();
    }
    let leaves_host = connection.candidate.remote_ip().is_some_and(|ip| !reactor.local.is_own(ip));
    link.take_connection(connection, is_new, adds_rail, reactor);
    if is_new && leaves_host {
        link.watch_devices(reactor);
    }
    if is_new {
        protocol.on_open(slot, session_position.credit);
    }
}

impl Link {
    /// Whether wireup has ended, for all lanes that are worth waiting for.
    pub fn is_connected(&self) -> bool {
        self.is_established()
            && !self.stream().and_then(|it| it.verbs.as_ref()).is_some_and(|verbs| verbs.is_awaited)
    }

    /// Whether a dial has committed to a path, so that the peer may know of the session.
    pub fn has_committed(&self, reactor: &Reactor) -> bool {
        reactor.manager.has_committed(self.slot())
    }

    pub fn explain(&self, reactor: &Reactor) -> Explanation {
        let mut explanation = match self.session.state {
            State::Idle | State::Dialling => self.plan(reactor).forecast(&reactor.local),
            _ => self.session.explanation.clone(),
        };
        if let Some(stream) = self.stream() {
            stream.explain(&mut explanation, reactor);
        }
        Explanation { peer: self.label(), ..explanation }
    }

    pub(super) fn plan(&self, reactor: &Reactor) -> DialPlan {
        match &self.session.route {
            Route::Address(address) => select(&reactor.local, reactor.address().worker, address, route_to),
            Route::Host(_, addresses) => select_host(&reactor.local, addresses, route_to),
            Route::Client => DialPlan::default(),
        }
    }

    pub(super) fn session_position(&self, epoch: u32) -> SessionPosition {
        let (received, credit) =
            (self.read_position().unwrap_or(0), self.session.first_grant.unwrap_or(0) as u64);
        SessionPosition { session: self.session.id, epoch, received, credit, ..SessionPosition::default() }
    }

    /// [`settle_wireup`] must follow, as a dial may end at once.
    pub(super) fn dial(&self, plan: DialPlan, epoch: u32, reactor: &mut Reactor) {
        let secret = reactor.local.config.secret.0.as_deref().unwrap_or_default();
        let goal = match &self.session.route {
            Route::Address(address) => Goal::Worker(address),
            _ => Goal::Listener { secret, worker: Some(self.session.worker).filter(|_| epoch != 0) },
        };
        reactor.manager.dial(DialId::first(self.slot()), goal, plan, self.session_position(epoch));
    }

    pub(super) fn stop_dialling(&mut self, reactor: &mut Reactor) {
        reactor.manager.stop_dialling(self.slot());
        if let Some(stream) = self.stream_mut() {
            stream.rails.forget_dials();
        }
    }

    fn on_dial_failed(
        &mut self,
        kind: ErrorKind,
        has_gone: bool,
        explanation: Explanation,
        reactor: &mut Reactor,
    ) -> Option<Loss> {
        let reasons: String = explanation.refusals.iter().map(|refusal| format!("\n  {refusal}")).collect();
        if let State::Resuming(outage) = &mut self.session.state {
            // The peer has taken this side's goodbye, and only its answer was lost.
            if kind == ErrorKind::Closed && self.session.close_state == CloseState::GoodbyeSent {
                reactor.report(self.slot(), LinkEvent::Goodbye);
                return None;
            }
            outage.on_dial_failed(&reasons, has_gone);
            return stream::review_outage(self, os::now(), reactor);
        }
        self.session.explanation = explanation;
        let what =
            if kind == ErrorKind::Incompatible { "refused the connection" } else { "cannot be reached" };
        Some(Loss::certain(self.error(kind, &format!("{what}:{reasons}"))))
    }

    pub(super) fn open(
        &mut self,
        outlet: Outlet,
        inlet: Inlet,
        resource: &Resource,
        mut explanation: Explanation,
        reactor: &mut Reactor,
    ) {
        explanation.refusals.shrink_to_fit();
        let session = &mut self.session;
        session.inlet_address = (&raw mut **self.inlet.insert(Box::new(inlet))).expose_provenance();
        (self.outlet, self.frame_limit, self.eager_limit) =
            (outlet, resource.frame_limit, explanation.eager_limit);
        (session.state, session.lane, session.explanation) =
            (State::Connected, resource.name.clone(), explanation);
        os::log!(info, peer = self.label(), lane = resource.name, "connected");
        reactor.polled.add(self);
    }
}
