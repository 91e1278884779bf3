//! The links that are byte streams over the network. A stream outlives the lanes that carry it: TCP connections and UDP
//! flows, in pairs called rails, and verbs lanes.

mod devices;
mod flush;
mod health;
mod packets;
mod paths;
mod rails;
mod read;
mod resume;

use std::{sync::Arc, time::Instant};

pub use devices::on_new_devices;
use foldhash::HashMap;
pub use health::check_health;
use rails::Rails;
pub use read::{ReadActivity, drain_connection_whole, drain_source, stream_at, with_reader};
pub use resume::{Outage, loss_in_silence, loss_without_memory, on_broken, review_outage};
use slab::Slab;

use super::{Drops, Link, Reactor, close::LinkEvent, verbs::Verbs};
use crate::{
    message::Endpoint,
    os::{
        self,
        datagram::{MAX_ARRIVAL, Port},
        poller::Interest,
        socket::Socket,
    },
    transport::{
        Transport,
        stream::{Carrier, LaneId, Writer},
        tcp,
        udp::{self, Batch, Flow},
        verbs::Adapters,
    },
    wireup::{Candidate, Terms, Token},
};

/// What the streams of one worker share.
#[derive(Default)]
pub struct Network {
    pub(super) adapters: Adapters,
    pub(super) drops: Drops,
    /// Packets on their way out, and in.
    batch: Batch,
    datagrams: Vec<u8>,
    /// Whether the last arrival was long, so that the next is read with its ECN mark.
    expects_bulk: bool,
    /// The slots and rails of the UDP flows, by the token that their packets start with.
    by_token: HashMap<u64, (usize, usize)>,
    /// The slots of the streams with something in flight or a lane that is down, and whether their timer is set.
    watched: Vec<usize>,
    is_watching: bool,
}

impl Network {
    /// False if there is no memory for the buffer that packets are read into.
    #[cold]
    fn make_room_for_arrivals(&mut self) -> bool {
        if self.datagrams.is_empty() && os::has_memory_for(MAX_ARRIVAL) {
            self.datagrams = vec![0; MAX_ARRIVAL];
        }
        !self.datagrams.is_empty()
    }

    /// Connects a busy port if only one flow uses it. Wireup disconnects it before it adds another.
    pub(super) fn connect_if_unshared<P: AsMut<Link>>(&self, port: &Arc<Port>, peers: &mut Slab<P>) {
        // Wireup's list holds one reference, and each flow or unfinished handshake another.
        if Arc::strong_count(port) != 2 {
            return;
        }
        let remote = self.by_token.values().find_map(|&(slot, rail)| {
            let flow = peers.get_mut(slot)?.as_mut().stream()?.writer.lanes[LaneId::udp(rail).0].udp()?;
            flow.remote.filter(|_| Arc::ptr_eq(&flow.port, port))
        });
        remote.into_iter().for_each(|remote| port.connect(remote));
    }
}

/// The writing half of a stream, with its lanes.
pub struct StreamLink {
    pub(super) writer: Writer,
    pub(super) endpoint: Endpoint,
    /// Whether the protocol has a frame that found no room.
    pub(super) is_blocked: bool,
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
}

impl Link {
    /// Makes lanes of a new connection, in place of those that its pair of addresses had.
    pub(super) fn add_rail(
        &mut self,
        socket: Socket,
        terms: Terms,
        candidate: &Candidate,
        reactor: &mut Reactor,
    ) {
        let Some(stream) = self.stream_mut() else { return };
        let (rail, is_new) = stream.rails.place(&terms, candidate, &stream.writer);
        let (slot, connection, flow) = (self.slot(), LaneId::tcp(rail), LaneId::udp(rail));
        self.drop_carrier(connection, reactor);
        self.drop_carrier(flow, reactor);
        socket.tune(reactor.local.config.peer_timeout, tcp::KERNEL_UNSENT);
        let health = socket.health();
        let _ = reactor.poller.change(&socket, Token::Connection(slot, rail).bits(), Interest::Read);
        let Some(reader) = self.reader() else { return };
        let (socket, secrets, bandwidth) = (Arc::new(socket), &terms.secrets, candidate.resource.bandwidth);
        let [sealer, opener] = [&secrets.outbound, &secrets.inbound]
            .map(|secret| terms.is_encrypted.then(|| secret.cipher(tcp::PURPOSE)));
        reader.receivers.reserve_exact((rail + 1).saturating_sub(reader.receivers.len()));
        reader.receivers.resize_with(reader.receivers.len().max(rail + 1), || None);
        reader.receivers[rail] = Some(tcp::Receiver::new(socket.clone(), opener));
        let sender = Carrier::Tcp(Box::new(tcp::Sender::new(socket, sealer)));
        let Some(stream) = self.stream_mut() else { return };
        let (writer, allows_tcp) = (&mut stream.writer, terms.transports.has(Transport::Tcp));
        writer.install(connection, sender, allows_tcp, bandwidth, health.round_trip);
        if let Some((port, remote)) = terms.flow {
            if !reactor.network.make_room_for_arrivals() {
                reactor.report(slot, LinkEvent::NoMemory);
            }
            let largest_datagram = health.mtu.saturating_sub(udp::headers(terms.local.is_ipv4()));
            let start = udp::Start {
                secrets,
                is_encrypted: terms.is_encrypted,
                round_trip: health.round_trip,
                largest_datagram,
            };
            let mut carrier = Box::new(udp::Connection { flow: Flow::new(os::now(), &start), port, remote });
            if remote.is_some() {
                carrier.flow.probe();
            }
            reactor.network.by_token.insert(carrier.flow.inbound_token, (slot, rail));
            writer.install(flow, Carrier::Udp(carrier), true, bandwidth, health.round_trip);
        }
        writer.lanes[if allows_tcp { connection } else { flow }.0].totals.reconnects += u64::from(!is_new);
        stream.announce(connection, None, reactor);
        stream.watch_health(reactor);
        reactor.schedule_write(slot);
    }

    fn drop_carrier(&mut self, lane: LaneId, reactor: &mut Reactor) {
        let (slot, Some(StreamLink { writer, .. })) = (self.slot(), self.stream_mut()) else { return };
        if !writer.lanes.get(lane.0).is_some_and(|lane| lane.exists()) {
            return;
        }
        reactor.watch_source();
        match writer.take(lane) {
            Carrier::Tcp(sender) => drop(reactor.poller.remove(&*sender.socket)),
            Carrier::Udp(carrier) => drop(reactor.network.by_token.remove(&carrier.flow.inbound_token)),
            Carrier::None => {}
        }
        if let Some(reader) = self.reader().filter(|_| !lane.is_udp()) {
            reader.receivers[lane.rail()] = None;
        }
        reactor
            .events
            .retain(|(of, event)| !matches!(event, LinkEvent::Broken(it, _) if (*of, *it) == (slot, lane)));
        reactor.manager.close_unused_ports();
        reactor.polled.forget_source_if(|source| match source {
            Token::Port(key) => !reactor.manager.ports.contains(key),
            connection => connection == Token::Connection(slot, lane.rail()),
        });
    }

    pub(super) fn drop_connections(&mut self, reactor: &mut Reactor) {
        for rail in 0..self.rails() {
            self.drop_carrier(LaneId::tcp(rail), reactor);
        }
    }

    pub(super) fn rails(&self) -> usize {
        self.stream().map_or(0, |stream| stream.rails.len())
    }

    pub(super) fn close_lanes(&mut self, reactor: &mut Reactor) {
        let Some(stream) = self.stream_mut() else { return };
        if let Some(verbs) = stream.verbs.take() {
            verbs.close(reactor);
        }
        if stream.is_watched {
            reactor.network.watched.retain(|&other| other != stream.slot());
        }
        for index in 0..stream.writer.lanes.len() {
            self.drop_carrier(LaneId(index), reactor);
        }
    }
}
