//! The rails of a session over the network: each a connection and a flow between one pair of devices.

mod paths;
mod report;

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub use report::LaneChange;

use super::{Engine, close::SessionEvent, intake::ReceiveSource, peer::Peer};
use crate::{
    message::Endpoint,
    os::{self, poller::Interest, socket::Socket},
    transport::{
        Inlet, Outlet, Resource,
        stream::{Carrier, LaneId, MAX_RAILS},
        tcp,
        udp::{self, Flow, Link},
    },
    wire::address::Address,
    wireup::{Candidate, Choice, Terms, Token},
};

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
    is_encrypted: bool,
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
        let (rail, is_new) = self.place_rail(slot, &terms, resource, choice);
        let (connection, flow) = (LaneId::tcp(rail), LaneId::udp(rail));
        self.drop_carrier(slot, connection);
        self.drop_carrier(slot, flow);
        let tuned =
            socket.tune(self.local.config.peer_timeout, tcp::KERNEL_UNSENT).and_then(|()| socket.health());
        let health = tuned
            .map_err(|cause| self.report(slot, SessionEvent::Broken(connection, cause)))
            .unwrap_or_default();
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
        writer.lanes[if terms.allows_tcp { connection } else { flow }.0].totals.reconnects +=
            u64::from(!is_new);
        self.announce(slot, connection, None);
        self.watch_health(slot);
        self.schedule_pump(slot);
    }

    fn place_rail(
        &mut self,
        slot: usize,
        terms: &Terms,
        resource: &Resource,
        choice: &Choice,
    ) -> (usize, bool) {
        let (ends, is_encrypted) = ((terms.local, terms.remote.ip()), terms.is_encrypted);
        let peer = &mut self.peers[slot];
        let (rails, remote, reason) = (&mut peer.session.rails, choice.remote.clone(), choice.reason.clone());
        for path in rails.paths.iter_mut().filter(|path| path.candidate.remote_ip() == Some(ends.1)) {
            path.pause = Duration::ZERO;
        }
        let known = &mut rails.known;
        if let Some(rail) = known.iter().position(|rail| rail.ends == ends) {
            (known[rail].remote, known[rail].reason, known[rail].is_encrypted) =
                (remote, reason, is_encrypted);
            return (rail, false);
        }
        let new = Rail {
            ends,
            device: resource.device.clone(),
            remote,
            reason,
            is_encrypted,
            faults: Default::default(),
        };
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
        self.watch_hot_source();
        match self.writer(slot).map(|writer| writer.take(lane)) {
            Some(Carrier::Tcp(sender)) => drop(self.poller.remove(&*sender.socket)),
            Some(Carrier::Udp(link)) => drop(self.by_token.remove(&link.flow.inbound_token)),
            _ => {}
        }
        let peer = &mut self.peers[slot];
        if let Some(Inlet::Stream(reader)) = peer.inlet.as_deref_mut().filter(|_| !lane.is_udp()) {
            reader.receivers[lane.rail()] = None;
        }
        let is_old = |(of, event): &(Endpoint, SessionEvent)| {
            *of == peer.endpoint && matches!(event, SessionEvent::Broken(broken, _) if *broken == lane)
        };
        self.schedule.session_events.retain(|event| !is_old(event));
        self.manager.close_unused_ports();
        self.schedule.hot_source.take_if(|source| match *source {
            ReceiveSource::Port(key) => !self.manager.ports.contains(key),
            connection => connection == ReceiveSource::Connection { slot, rail: lane.rail() },
        });
    }
}

impl Peer {
    fn is_connected_on(&self, rail: usize) -> bool {
        matches!(&self.outlet, Outlet::Stream(writer) if writer.lanes[LaneId::tcp(rail).0].exists())
    }
}
