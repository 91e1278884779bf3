//! The rails of a session over the network: each a connection and a flow between one pair of devices.

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Engine, Notice,
    close::Trouble,
    intake::Tap,
    peer::{Peer, Route, State},
    timers::Timer,
};
use crate::{
    message::Endpoint,
    os::{self, host::route_to, poller::Interest, socket::Socket},
    transport::{
        Inlet, Outlet, Resource,
        stream::{Carrier, LaneId, MAX_RAILS},
        tcp,
        udp::{self, Flow, Link},
    },
    wire::{
        address::Address,
        handshake::{Card, Standing},
    },
    wireup::{Candidate, Choice, DialName, Explanation, Goal, Plan, Role, Terms, Token, select_rails},
};

/// A path that has worked is dialled this often. One that never has is dialled less and less, up to the longest.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A lane has gone down, or has come back. No message is lost, repeated or reordered by either.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneChange {
    /// The peer that the lane leads to.
    pub peer: Endpoint,
    /// The local resource, such as `tcp/eth0`.
    pub lane: String,
    /// The other end's address.
    pub remote: String,
    /// Whether the lane is in use again.
    pub is_up: bool,
    /// What happened, in words.
    pub reason: String,
}

impl fmt::Display for LaneChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_up { "up" } else { "down" };
        write!(out, "{} -> {} is {state}: {}", self.lane, self.remote, self.reason)
    }
}

#[derive(Default)]
pub struct Rails {
    /// In the order of the stream's lanes.
    pub known: Vec<Rail>,
    /// The paths that the dialler keeps connected, and the peer's address. None if there is only one.
    paths: Vec<KeptPath>,
    address: Option<Box<Address>>,
}

pub struct Rail {
    ends: (IpAddr, IpAddr),
    device: String,
    remote: String,
    reason: String,
    /// Why its connection and its flow are down, as the user was last told.
    faults: [Option<String>; 2],
}

struct KeptPath {
    candidate: Candidate,
    /// `None` while it is being dialled.
    dial_at: Option<Instant>,
    pause: Duration,
}

impl Rail {
    pub fn lane_name(&self, lane: LaneId) -> String {
        format!("{}/{}", if lane.is_udp() { "udp" } else { "tcp" }, self.device)
    }
}

impl Rails {
    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.paths.iter().map(|path| &path.candidate)
    }
}

impl Engine {
    /// Makes lanes of a new connection, in place of those that its pair of addresses had.
    pub(super) fn add_rail(
        &mut self,
        slot: usize,
        socket: Socket,
        terms: Terms,
        resource: &Resource,
        choice: &Choice,
    ) {
        let (rail, is_new) = self.place_rail(slot, (terms.local, terms.remote.ip()), resource, choice);
        let (connection, flow) = (LaneId::tcp(rail), LaneId::udp(rail));
        self.drop_carrier(slot, connection);
        self.drop_carrier(slot, flow);
        let tuned =
            socket.tune(self.site.config.peer_timeout, tcp::KERNEL_UNSENT).and_then(|()| socket.health());
        let health =
            tuned.map_err(|cause| self.report(slot, Trouble::Broken(connection, cause))).unwrap_or_default();
        let _ = self.poller.change(&socket, Token::Connection(slot, rail).bits(), Interest::Read);
        let Peer { outlet: Outlet::Stream(writer), inlet: Some(inlet), .. } = &mut self.peers[slot] else {
            return;
        };
        let Inlet::Stream(reader) = &mut **inlet else { return };
        let (socket, secrets) = (Arc::new(socket), &terms.secrets);
        let [sealer, opener] = [&secrets.outbound, &secrets.inbound]
            .map(|secret| terms.is_encrypted.then(|| secret.cipher(tcp::PURPOSE)));
        reader.receivers.resize_with(reader.receivers.len().max(rail + 1), || None);
        reader.receivers[rail] = Some(tcp::Receiver::new(socket.clone(), opener));
        let sender = Carrier::Tcp(Box::new(tcp::Sender::new(socket, sealer)));
        writer.install(connection, sender, terms.allows_tcp, resource.bandwidth, health.round_trip);
        if let Some((port, remote)) = terms.flow {
            let largest_datagram = health.mtu.saturating_sub(udp::headers(terms.local.is_ipv4()));
            let start = udp::Start {
                secrets,
                is_encrypted: terms.is_encrypted,
                round_trip: health.round_trip,
                largest_datagram,
            };
            let mut link = Box::new(Link { flow: Flow::new(os::now(), &start), port, remote });
            if remote.is_some() {
                link.flow.probe();
            }
            self.by_token.insert(link.flow.inbound_token, (slot, rail));
            writer.install(flow, Carrier::Udp(link), true, resource.bandwidth, health.round_trip);
        }
        writer.lanes[if terms.allows_tcp { connection } else { flow }.0].tally.reconnects +=
            u64::from(!is_new);
        self.announce(slot, connection, None);
        self.watch_health(slot);
        self.schedule_pump(slot);
    }

    fn place_rail(
        &mut self,
        slot: usize,
        ends: (IpAddr, IpAddr),
        resource: &Resource,
        choice: &Choice,
    ) -> (usize, bool) {
        let peer = &mut self.peers[slot];
        let (rails, remote, reason) = (&mut peer.session.rails, choice.remote.clone(), choice.reason.clone());
        for path in rails.paths.iter_mut().filter(|path| path.candidate.remote_ip() == Some(ends.1)) {
            path.pause = Duration::ZERO;
        }
        let known = &mut rails.known;
        if let Some(rail) = known.iter().position(|rail| rail.ends == ends) {
            (known[rail].remote, known[rail].reason) = (remote, reason);
            return (rail, false);
        }
        let new = Rail { ends, device: resource.device.clone(), remote, reason, faults: Default::default() };
        if known.len() < MAX_RAILS {
            known.reserve_exact(1);
            known.push(new);
            return (known.len() - 1, true);
        }
        // A client that roams leaves dead rails behind.
        let rail = (1..MAX_RAILS).find(|&rail| !peer.is_connected_on(rail)).unwrap_or(MAX_RAILS - 1);
        peer.session.rails.known[rail] = new;
        (rail, true)
    }

    pub(super) fn drop_carrier(&mut self, slot: usize, lane: LaneId) {
        if !self.writer(slot).and_then(|writer| writer.lanes.get(lane.0)).is_some_and(|lane| lane.exists()) {
            return;
        }
        self.watch_hot_tap();
        match self.writer(slot).map(|writer| writer.take(lane)) {
            Some(Carrier::Tcp(sender)) => drop(self.poller.remove(&*sender.socket)),
            Some(Carrier::Udp(link)) => drop(self.by_token.remove(&link.flow.inbound_token)),
            _ => {}
        }
        let peer = &mut self.peers[slot];
        if let Some(Inlet::Stream(reader)) = peer.inlet.as_deref_mut().filter(|_| !lane.is_udp()) {
            reader.receivers[lane.rail()] = None;
        }
        let is_old = |(of, trouble): &(Endpoint, Trouble)| {
            *of == peer.endpoint && matches!(trouble, Trouble::Broken(broken, _) if *broken == lane)
        };
        self.schedule.troubles.retain(|trouble| !is_old(trouble));
        self.switchboard.close_unused_ports();
        self.schedule.hot_tap.take_if(|tap| match *tap {
            Tap::Port(key) => !self.switchboard.ports.contains(key),
            connection => connection == Tap::Connection { slot, rail: lane.rail() },
        });
    }

    /// Tells the user that a lane has gone down, and why, or that it is back.
    #[cold]
    pub(super) fn announce(&mut self, slot: usize, id: LaneId, fault: Option<String>) {
        let peer = &mut self.peers[slot];
        let Outlet::Stream(writer) = &mut peer.outlet else { return };
        let stands_by = id.is_udp() && writer.lanes[LaneId::tcp(id.rail()).0].may_carry;
        let (lane, rail) = (&mut writer.lanes[id.0], &mut peer.session.rails.known[id.rail()]);
        let (told, is_up) = (&mut rail.faults[usize::from(id.is_udp())], fault.is_none());
        // Nobody misses a lane that has never carried anything.
        if !lane.may_carry || told.is_none() == is_up || (stands_by && lane.tally.sent == 0 && !is_up) {
            return;
        }
        told.clone_from(&fault);
        lane.tally.failures += u64::from(!is_up);
        let reason = fault.unwrap_or_else(|| "it answers again".into());
        let change = LaneChange {
            peer: peer.endpoint,
            lane: rail.lane_name(id),
            remote: rail.remote.clone(),
            is_up,
            reason,
        };
        os::log!(info, peer = peer.label(), "{change}");
        self.notify(Notice::Lane(Box::new(change)));
    }

    /// Picks the further paths of a session that this side has just dialled.
    pub(super) fn plan_rails(&mut self, slot: usize, first: &Candidate, card: &Card) {
        let candidates = select_rails(&self.site, first, card, route_to);
        if candidates.len() > 1 {
            let path = |candidate| KeptPath { candidate, dial_at: Some(os::now()), pause: PAUSE };
            let rails = &mut self.peers[slot].session.rails;
            (rails.paths, rails.address) =
                (candidates.into_iter().map(path).collect(), Some(Box::new(card.address.clone())));
            rails.paths[0].pause = Duration::ZERO;
        }
    }

    /// Dials the kept paths that have no connection.
    pub(super) fn tend_rails(&mut self, slot: usize) {
        let is_connected = |peer: &&Peer| matches!(peer.session.state, State::Connected);
        let count =
            self.peers.get(slot).filter(is_connected).map_or(0, |peer| peer.session.rails.paths.len());
        for index in 0..count {
            let (peer, now) = (&self.peers[slot], os::now());
            let Rails { known, paths, address: Some(address) } = &peer.session.rails else { return };
            let KeptPath { candidate, dial_at: Some(at), .. } = &paths[index] else { continue };
            let leads_there = |rail: usize| candidate.remote_ip() == Some(known[rail].ends.1);
            if (0..known.len()).any(|rail| leads_there(rail) && peer.is_connected_on(rail)) {
                continue;
            }
            if *at > now {
                self.timers.add(*at, Timer::Rails(slot));
                continue;
            }
            let secret = self
                .site
                .config
                .secret
                .0
                .as_deref()
                .filter(|_| matches!(peer.session.route, Route::Host(..)));
            let (session, plan) = (&peer.session, Plan::of_rail(candidate, address.port));
            let standing = Standing {
                session: session.id,
                epoch: session.epoch,
                adds_rail: true,
                ..Standing::default()
            };
            self.switchboard.dial(
                DialName { slot, rail: index + 1 },
                Goal::Rail { address, secret },
                plan,
                standing,
            );
            self.peers[slot].session.rails.paths[index].dial_at = None;
        }
    }

    /// A dial for a kept path has ended, with these refusals if it has failed.
    pub(super) fn on_rail_dialled(&mut self, DialName { slot, rail }: DialName, refusals: Vec<Choice>) {
        let session = &mut self.peers[slot].session;
        let Some(path) = session.rails.paths.get_mut(rail - 1) else { return };
        let at = os::now() + PAUSE.max(path.pause);
        (path.dial_at, path.pause) = (Some(at), LONGEST_PAUSE.min(path.pause * 2));
        self.timers.add(at, Timer::Rails(slot));
        if let Some(refusal) = refusals.into_iter().next() {
            session.explanation.refusals.retain(|old| old.remote != refusal.remote);
            session.explanation.refusals.push(refusal);
        }
    }

    pub(super) fn stop_dialling(&mut self, slot: usize) {
        self.switchboard.stop_dialling(slot);
        for path in &mut self.peers[slot].session.rails.paths {
            path.dial_at.get_or_insert_with(os::now);
        }
    }
}

impl Peer {
    fn is_connected_on(&self, rail: usize) -> bool {
        matches!(&self.outlet, Outlet::Stream(writer) if writer.lanes[LaneId::tcp(rail).0].exists())
    }

    /// Wireup's record, with the lanes as they are now.
    pub(super) fn explain(&self) -> Explanation {
        let mut explanation = self.session.explanation.clone();
        let (Outlet::Stream(writer), known) = (&self.outlet, &self.session.rails.known) else {
            return explanation;
        };
        explanation.refusals.retain(|refusal| known.iter().all(|rail| rail.remote != refusal.remote));
        let (mut lanes, mut lifelines, quickest) = (Vec::new(), Vec::new(), writer.quickest());
        for (index, lane) in writer.lanes.iter().enumerate() {
            let (id, rail) = (LaneId(index), &known[LaneId(index).rail()]);
            let choice = |roles: &[Role], reason: &str| Choice {
                roles: roles.into(),
                ..Choice::refusal(&rail.lane_name(id), &rail.remote, reason)
            };
            match &rail.faults[usize::from(id.is_udp())] {
                Some(fault) => explanation
                    .refusals
                    .push(choice(&[], &format!("it is down, and is being probed: {fault}"))),
                None if !lane.exists() => {}
                None if !lane.may_carry => {
                    lifelines.push(choice(&[Role::Wireup], "it stays open to tell whether the peer lives"))
                }
                None if writer.is_next_best(id) => {
                    let is_quickest = quickest.is_none_or(|quickest| quickest == id);
                    let has = |role: &Role| match role {
                        Role::Message | Role::Atomic => is_quickest,
                        Role::Wireup => !id.is_udp(),
                        Role::Bulk | Role::Rma => true,
                    };
                    lanes.push(choice(&Role::ALL.into_iter().filter(has).collect::<Vec<_>>(), &rail.reason));
                }
                None => {
                    explanation.refusals.push(choice(&[], "it stands by, in case tcp fails on this path"))
                }
            }
        }
        lanes.append(&mut lifelines);
        Explanation { lanes, ..explanation }
    }
}
