//! A worker's listeners and unfinished handshakes. It turns socket events into connections.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use slab::Slab;

use super::{
    Candidate, DialId, Explanation, LocalResources, Terms,
    devices::{DeviceWatch, device_offers},
    dial::Dial,
    incoming::IncomingHandshake,
    listeners::{self, Listener, ListenerKind},
};
use crate::{
    error::ErrorKind,
    os::{
        self,
        datagram::Port,
        mapping::Mapping,
        poller::{Interest, Poller},
        socket::Socket,
    },
    wire::{
        address::Address,
        handshake::{Commit, PeerInfo, SessionPosition},
    },
};

/// What a descriptor in the worker's poller belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Timer,
    Wake,
    /// The descriptor of a peer's link that is no stream, such as the Unix socket beside a ring.
    Link(usize),
    /// A peer's connection on one rail.
    Connection(usize, usize),
    /// A UDP socket.
    Port(usize),
    /// The completion channel of any RDMA device.
    Adapters,
    /// The asynchronous events of any RDMA device.
    AdapterEvents,
    Listener(usize),
    IncomingHandshake(usize),
    Dial(DialId),
    /// The socket on which the kernel tells of changes to the network devices.
    Devices,
}

impl Token {
    pub fn bits(self) -> u64 {
        let (kind, index, rail) = match self {
            Self::Timer => (0, 0, 0),
            Self::Wake => (1, 0, 0),
            Self::Link(slot) => (2, slot, 0),
            Self::Connection(slot, rail) => (3, slot, rail),
            Self::Port(key) => (4, key, 0),
            Self::Listener(key) => (5, key, 0),
            Self::IncomingHandshake(key) => (6, key, 0),
            Self::Dial(DialId { slot, rail }) => (7, slot, rail),
            Self::Adapters => (8, 0, 0),
            Self::AdapterEvents => (10, 0, 0),
            Self::Devices => (9, 0, 0),
        };
        (index as u64) << 16 | (rail as u64) << 8 | kind
    }

    pub fn from_bits(bits: u64) -> Self {
        let (index, rail) = ((bits >> 16) as usize, usize::from((bits >> 8) as u8));
        match bits as u8 {
            0 => Self::Timer,
            1 => Self::Wake,
            2 => Self::Link(index),
            3 => Self::Connection(index, rail),
            4 => Self::Port(index),
            5 => Self::Listener(index),
            6 => Self::IncomingHandshake(index),
            7 => Self::Dial(DialId { slot: index, rail }),
            10 => Self::AdapterEvents,
            9 => Self::Devices,
            _ => Self::Adapters,
        }
    }
}

/// What a completed handshake yields: a pair's shared memory, or the terms of a network rail.
pub enum Medium {
    Memory(Mapping),
    Network(Box<Terms>),
}

impl Medium {
    pub(super) fn is_encrypted(&self) -> bool {
        matches!(self, Self::Network(terms) if terms.is_encrypted)
    }
}

/// A path on which the right worker has answered. Its socket is still in the poller.
pub struct Connection {
    pub socket: Socket,
    pub medium: Medium,
    pub is_dialler: bool,
    pub candidate: Candidate,
    pub info: PeerInfo,
    /// The peer's position in the session.
    pub session_position: SessionPosition,
    pub explanation: Explanation,
}

/// An outcome of a handshake, for the engine to act on.
pub enum Event {
    Connected {
        name: DialId,
        connection: Box<Connection>,
    },
    Failed {
        name: DialId,
        kind: ErrorKind,
        /// Whether some path has shown that the worker no longer exists.
        has_gone: bool,
        explanation: Explanation,
    },
    /// This worker has gained a network device or an address.
    NewDevices,
    /// An incoming handshake has authenticated and committed. It must be passed to `admit` or `reject`.
    Incoming {
        incoming: usize,
        commit: Box<Commit>,
    },
}

/// What every handshake of one worker needs.
pub struct Identity {
    pub local: Arc<LocalResources>,
    pub info: PeerInfo,
    pub poller: Arc<Poller>,
    /// Counts the unfinished handshakes, each of which holds a clone.
    pub handshakes: Arc<()>,
}

impl Identity {
    /// Whether unfinished handshakes hold so many descriptors that a shortage may end when they finish. A new
    /// shm lane needs two, so two handshakes that compete for the last ones do not count.
    pub fn has_many_handshakes(&self) -> bool {
        Arc::strong_count(&self.handshakes) - 1 > 2
    }
}

/// Accepts and dials a worker's connections, and runs their handshakes.
pub struct ConnectionManager {
    pub(super) own: Identity,
    /// The address as it was at first. Users compare it, so only the handshake's copy gains new devices.
    address: Address,
    pub(super) devices: DeviceWatch,
    pub(super) listeners: Slab<Listener>,
    pub(super) incoming_handshakes: Slab<IncomingHandshake>,
    pub(super) dials: BTreeMap<DialId, Dial>,
    pub ports: Slab<Arc<Port>>,
    /// A reserve descriptor. When there are no others left, it is closed so that a connection can be accepted
    /// and told why it is refused.
    pub(super) spare: Option<Socket>,
    /// Listeners that are out of the poller, as not even the spare could be used.
    pub(super) paused: Vec<usize>,
    pub(super) deadline: Option<Instant>,
    pub events: VecDeque<Event>,
    /// How many connections were dropped before they had authenticated.
    pub strangers: u64,
}

impl ConnectionManager {
    pub fn new(local: Arc<LocalResources>, poller: Arc<Poller>, rank: Option<u32>) -> io::Result<Self> {
        let (worker, local) = (os::random_id()?, local.with_new_devices().unwrap_or(local));
        let (listeners, port, ips) = listeners::open(&local, worker)?;
        let offers_shm = listeners.iter().any(|listener| listener.kind == ListenerKind::Shm);
        let info = PeerInfo {
            address: Address { worker, secret: os::random()?, host: local.host, offers_shm, port, ips },
            name: local.name.clone(),
            rank,
            transports: local.offered_transports().0,
            encryption: local.config.encrypt,
            partition: local.config.partition,
            devices: device_offers(&local),
            ports: local.ports.offers(),
            verbs_refusal: local.ports.why_unusable(),
        };
        let mut manager = Self {
            address: info.address.clone(),
            devices: DeviceWatch::new(),
            own: Identity { local, info, poller, handshakes: Arc::default() },
            listeners: Slab::new(),
            incoming_handshakes: Slab::new(),
            dials: BTreeMap::new(),
            ports: Slab::new(),
            spare: Some(Socket::spare()?),
            paused: Vec::new(),
            deadline: None,
            events: VecDeque::new(),
            strangers: 0,
        };
        listeners.into_iter().try_for_each(|listener| manager.add_listener(listener))?;
        Ok(manager)
    }

    pub fn set_rank(&mut self, rank: u32) {
        self.own.info.rank = Some(rank);
    }

    pub fn rank(&self) -> Option<u32> {
        self.own.info.rank
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn info(&self) -> &PeerInfo {
        &self.own.info
    }

    pub(super) fn add_listener(&mut self, listener: Listener) -> io::Result<()> {
        let entry = self.listeners.vacant_entry();
        self.own.poller.add(&listener.socket, Token::Listener(entry.key()).bits(), Interest::Read)?;
        entry.insert(listener);
        Ok(())
    }

    /// Opens a port for `host:port` clients, and gives the address that it got.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let on_port = |port| {
            let mut address = address;
            address.set_port(port);
            Socket::listen_tcp(address)
        };
        let socket = match &self.own.local.config.ports {
            Some(ports) if address.port() == 0 => ports.bind(on_port)?,
            _ => Socket::listen_tcp(address)?,
        };
        let bound = socket.local_address().unwrap_or(address);
        self.add_listener(Listener { socket, kind: ListenerKind::Public(bound) }).map(|()| bound)
    }

    /// False if no such port is open.
    pub fn stop_listening(&mut self, address: SocketAddr) -> bool {
        let before = self.listeners.len();
        self.listeners.retain(|_, listener| listener.kind != ListenerKind::Public(address));
        self.listeners.len() != before
    }

    pub fn is_listening(&self) -> bool {
        self.listeners.iter().any(|(_, listener)| matches!(listener.kind, ListenerKind::Public(_)))
    }

    /// Closes every socket.
    pub fn shut(&mut self) {
        (self.listeners, self.incoming_handshakes, self.dials, self.spare) = Default::default();
    }

    pub fn on_ready(&mut self, token: Token) {
        match token {
            Token::Listener(key) => self.accept(key),
            Token::IncomingHandshake(key) => self.advance_handshake(key),
            Token::Dial(name) => self.advance_dial(name),
            Token::Devices => self.on_device_change(),
            _ => {}
        }
    }

    /// When [`on_time`](Self::on_time) must next be called.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn wake_at(&mut self, at: Instant) {
        self.deadline = Some(self.deadline.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn on_time(&mut self, now: Instant) {
        if self.deadline.take_if(|at| *at <= now).is_none() {
            return;
        }
        self.expire_handshakes(now);
        self.list_devices_if_changed();
        let (due, later): (Vec<_>, Vec<_>) =
            self.dials.iter().map(|(&name, dial)| (name, dial.deadline())).partition(|&(_, at)| at <= now);
        later.into_iter().for_each(|(_, at)| self.wake_at(at));
        due.into_iter().for_each(|(name, _)| self.advance_dial(name));
    }
}
