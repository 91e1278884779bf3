//! The links that are byte streams over the network. A stream outlives the lanes that carry it: TCP connections and UDP
//! flows, in pairs called rails, and verbs lanes.

mod flush;
mod health;
mod packets;
mod rails;
mod read;
mod resume;

use std::{sync::Arc, time::Instant};

use foldhash::HashMap;
pub use health::check_health;
use rails::Rails;
pub use read::{
    ReadActivity, ReceiveSource, drain_connection_whole, drain_source, parse_buffered, stream_at, take_part,
    take_sent_part,
};
pub use resume::{Outage, loss_in_silence, on_broken, review_outage};

use super::{
    Drops, Inlet, LaneStats, Link, Outlet, Protocol, Reactor, State,
    close::LinkEvent,
    verbs::{self, Verbs},
};
use crate::{
    message::Endpoint,
    os::{self, poller::Interest, socket::Socket},
    transport::{
        stream::{Carrier, LaneId, Reader, Writer},
        tcp,
        udp::{self, Batch, Flow},
        verbs::Adapters,
    },
    wire::{Malformed, handshake::PeerInfo},
    wireup::{Candidate, Choice, DialId, Explanation, Terms, Token},
};

/// What the streams of one worker share.
#[derive(Default)]
pub struct Network {
    pub(super) adapters: Adapters,
    pub(super) drops: Drops,
    /// Packets on their way out, and in.
    batch: Batch,
    datagrams: Vec<u8>,
    /// The slots and rails of the UDP flows, by the token that their packets start with.
    by_token: HashMap<u64, (usize, usize)>,
    /// The slots of the streams with something in flight or a lane that is down, and whether their timer is set.
    watched: Vec<usize>,
    is_watching: bool,
}

/// The writing half of a stream, with its lanes.
pub struct StreamLink {
    pub(super) writer: Writer,
    endpoint: Endpoint,
    /// Whether the protocol has a frame that found no room.
    is_blocked: bool,
    /// Whether the stream is among those whose health is checked.
    is_watched: bool,
    /// When the timer for its flows fires next.
    flow_timer: Option<Instant>,
    pub(super) rails: Rails,
    pub(super) verbs: Option<Box<Verbs>>,
}

impl StreamLink {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            writer: Writer::default(),
            endpoint,
            is_blocked: false,
            is_watched: false,
            flow_timer: None,
            rails: Rails::default(),
            verbs: None,
        }
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        self.endpoint.slot()
    }

    #[inline]
    pub(super) fn sender(&mut self, rail: usize) -> Option<&mut tcp::Sender> {
        self.writer.lanes.get_mut(LaneId::tcp(rail).0)?.sender()
    }

    #[inline]
    pub(super) fn verbs<'a>(
        &'a mut self,
        reactor: &'a mut Reactor,
    ) -> Option<(&'a mut Verbs, verbs::Context<'a>)> {
        let context = verbs::Context { peer: self.endpoint, writer: &mut self.writer, reactor };
        Some((self.verbs.as_deref_mut()?, context))
    }

    pub(super) fn awaits_verbs(&self) -> bool {
        self.verbs.as_ref().is_some_and(|verbs| verbs.is_awaited())
    }

    /// Tells the user that a lane has gone down, and why, or that it is back.
    #[cold]
    fn announce(&mut self, lane: LaneId, fault: Option<String>, reactor: &mut Reactor) {
        if let Some(change) = self.rails.note_change(self.endpoint, &mut self.writer, lane, fault) {
            reactor.report(self.slot(), LinkEvent::Lane(Box::new(change)));
        }
    }

    /// Brings wireup's record up to date with the lanes as they are now.
    pub(super) fn explain(&self, explanation: &mut Explanation, reactor: &Reactor) {
        self.rails.explain(&self.writer, explanation);
        let (lanes, faults) =
            self.verbs.as_ref().map(|verbs| verbs.explain(&reactor.local)).unwrap_or_default();
        explanation.refusals.extend(faults);
        if !lanes.is_empty() {
            explanation.put_verbs_first(lanes, self.writer.lanes[0].may_carry);
        }
    }

    pub(super) fn lane_stats(&self, blank: &LaneStats, reactor: &Reactor) -> Vec<LaneStats> {
        let verbs = self.verbs.iter().flat_map(|verbs| verbs.lane_stats(blank, reactor));
        verbs.chain(self.rails.lane_stats(&self.writer, blank)).collect()
    }
}

/// Both halves of a stream, for adding and dropping the carriers of its lanes.
pub struct Halves<'a> {
    stream: &'a mut StreamLink,
    /// Absent while it is being read.
    reader: Option<&'a mut Reader>,
}

impl<'a> Halves<'a> {
    pub(super) fn of(link: &'a mut Link) -> Option<Self> {
        let Outlet::Stream(stream) = &mut link.outlet else { return None };
        let reader =
            if let Some(Inlet::Stream(reader)) = link.inlet.as_deref_mut() { Some(reader) } else { None };
        Some(Self { stream, reader })
    }

    /// Makes lanes of a new connection, in place of those that its pair of addresses had.
    fn add_rail(&mut self, socket: Socket, terms: Terms, candidate: &Candidate, reactor: &mut Reactor) {
        let (rail, is_new) = self.stream.rails.place(&terms, candidate, &self.stream.writer);
        let (slot, connection, flow) = (self.stream.slot(), LaneId::tcp(rail), LaneId::udp(rail));
        self.drop_carrier(connection, reactor);
        self.drop_carrier(flow, reactor);
        let tuned =
            socket.tune(reactor.local.config.peer_timeout, tcp::KERNEL_UNSENT).and_then(|()| socket.health());
        let health = tuned
            .map_err(|cause| reactor.report(slot, LinkEvent::Broken(connection, cause)))
            .unwrap_or_default();
        let _ = reactor.poller.change(&socket, Token::Connection(slot, rail).bits(), Interest::Read);
        let (Some(reader), writer) = (&mut self.reader, &mut self.stream.writer) else { return };
        let (socket, secrets, bandwidth) = (Arc::new(socket), &terms.secrets, candidate.resource.bandwidth);
        let [sealer, opener] = [&secrets.outbound, &secrets.inbound]
            .map(|secret| terms.is_encrypted.then(|| secret.cipher(tcp::PURPOSE)));
        reader.receivers.resize_with(reader.receivers.len().max(rail + 1), || None);
        reader.receivers[rail] = Some(tcp::Receiver::new(socket.clone(), opener));
        let sender = Carrier::Tcp(Box::new(tcp::Sender::new(socket, sealer)));
        writer.install(connection, sender, terms.allows_tcp, bandwidth, health.round_trip);
        if let Some((port, remote)) = terms.flow {
            let largest_datagram = health.mtu.saturating_sub(udp::headers(terms.local.is_ipv4()));
            let start = udp::Start {
                secrets,
                is_encrypted: terms.is_encrypted,
                round_trip: health.round_trip,
                largest_datagram,
            };
            let mut carrier = Box::new(udp::Link { flow: Flow::new(os::now(), &start), port, remote });
            if remote.is_some() {
                carrier.flow.probe();
            }
            reactor.network.by_token.insert(carrier.flow.inbound_token, (slot, rail));
            writer.install(flow, Carrier::Udp(carrier), true, bandwidth, health.round_trip);
        }
        writer.lanes[if terms.allows_tcp { connection } else { flow }.0].totals.reconnects +=
            u64::from(!is_new);
        self.stream.announce(connection, None, reactor);
        self.stream.watch_health(reactor);
        reactor.schedule_write(slot);
    }

    fn drop_carrier(&mut self, lane: LaneId, reactor: &mut Reactor) {
        let (slot, writer) = (self.stream.slot(), &mut self.stream.writer);
        if !writer.lanes.get(lane.0).is_some_and(|lane| lane.exists()) {
            return;
        }
        reactor.watch_source();
        match writer.take(lane) {
            Carrier::Tcp(sender) => drop(reactor.poller.remove(&*sender.socket)),
            Carrier::Udp(carrier) => drop(reactor.network.by_token.remove(&carrier.flow.inbound_token)),
            Carrier::None => {}
        }
        if let Some(reader) = self.reader.as_mut().filter(|_| !lane.is_udp()) {
            reader.receivers[lane.rail()] = None;
        }
        reactor
            .events
            .retain(|(of, event)| !matches!(event, LinkEvent::Broken(it, _) if (*of, *it) == (slot, lane)));
        reactor.manager.close_unused_ports();
        reactor.polled.forget_source_if(|source| match source {
            ReceiveSource::Port(key) => !reactor.manager.ports.contains(key),
            connection => connection == ReceiveSource::Connection { slot, rail: lane.rail() },
        });
    }

    fn drop_connections(&mut self, reactor: &mut Reactor) {
        for rail in 0..self.stream.rails.len() {
            self.drop_carrier(LaneId::tcp(rail), reactor);
        }
    }

    pub(super) fn close(&mut self, reactor: &mut Reactor) {
        if let Some(verbs) = self.stream.verbs.take() {
            verbs.close(reactor);
        }
        for index in 0..self.stream.writer.lanes.len() {
            self.drop_carrier(LaneId(index), reactor);
        }
        if self.stream.is_watched {
            reactor.network.watched.retain(|&other| other != self.stream.slot());
        }
    }
}

/// How a connection joins its session.
pub struct Joining {
    /// Whether it is the session's first.
    pub is_new: bool,
    /// Whether it joins the session's other connections, and does not replace them.
    pub adds_rail: bool,
    /// How many bytes of this side's stream the peer has received.
    pub received: u64,
}

pub fn attach(
    link: &mut Link,
    (socket, terms): (Socket, Terms),
    candidate: &Candidate,
    info: &PeerInfo,
    Joining { is_new, adds_rail, received }: Joining,
    reactor: &mut Reactor,
) {
    let (slot, is_dialler, replaces) = (link.slot(), link.session.is_dialler, !is_new && !adds_rail);
    if replaces {
        link.session.state = State::Connected;
    }
    let Some(mut halves) = Halves::of(link) else {
        return reactor.report(slot, Malformed("it resumed at an impossible position"));
    };
    if is_new && is_dialler {
        halves.stream.rails.plan(candidate, info, &reactor.local);
    } else if replaces {
        halves.drop_connections(reactor);
    }
    halves.add_rail(socket, terms, candidate, reactor);
    if !halves.stream.writer.outbox.acknowledge(received) {
        reactor.report(slot, Malformed("it resumed at an impossible position"));
    }
    if is_new {
        verbs::start(link, info, reactor);
    } else {
        // Notes on verbs lanes may have been lost with a connection.
        halves.stream.writer.repeat_notes();
    }
    maintain_rails(link, reactor);
}

/// Dials the further rails that have no connection.
pub fn maintain_rails(link: &mut Link, reactor: &mut Reactor) {
    if let (Outlet::Stream(stream), State::Connected) = (&mut link.outlet, &link.session.state) {
        stream.rails.dial(link.endpoint.slot(), &link.session, &stream.writer, reactor);
    }
}

/// A dial has ended, with these refusals if it has failed. Only those for further rails matter here.
pub fn on_rail_dialled(protocol: &mut impl Protocol, name: DialId, refusals: Vec<Choice>) {
    if let Some((Link { outlet: Outlet::Stream(stream), session, .. }, reactor)) = protocol.find(name.slot)
        && stream.rails.on_dialled(name, reactor)
        && let Some(refusal) = refusals.into_iter().next()
    {
        session.explanation.refusals.retain(|old| old.remote != refusal.remote);
        session.explanation.refusals.push(refusal);
    }
}
