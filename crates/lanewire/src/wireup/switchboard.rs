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
    Candidate, DialName, Explanation, Site, Terms,
    dial::Dial,
    guest::Guest,
    listeners::{self, Door, Listener},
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
    transport::{Resource, Transport},
    wire::{
        address::Address,
        handshake::{Card, Commit, Offer, Standing},
    },
};

/// What a descriptor in the worker's poller belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Alarm,
    Bell,
    /// The socket beside a peer's ring.
    Ring(usize),
    /// A peer's connection on one rail.
    Connection(usize, usize),
    Port(usize),
    /// The completion channel of any RDMA device.
    Adapters,
    Listener(usize),
    Guest(usize),
    Dial(DialName),
}

impl Token {
    pub fn bits(self) -> u64 {
        let (kind, index, rail) = match self {
            Self::Alarm => (0, 0, 0),
            Self::Bell => (1, 0, 0),
            Self::Ring(slot) => (2, slot, 0),
            Self::Connection(slot, rail) => (3, slot, rail),
            Self::Port(key) => (4, key, 0),
            Self::Listener(key) => (5, key, 0),
            Self::Guest(key) => (6, key, 0),
            Self::Dial(DialName { slot, rail }) => (7, slot, rail),
            Self::Adapters => (8, 0, 0),
        };
        (index as u64) << 16 | (rail as u64) << 8 | kind
    }

    pub fn from_bits(bits: u64) -> Self {
        let (index, rail) = ((bits >> 16) as usize, usize::from((bits >> 8) as u8));
        match bits as u8 {
            0 => Self::Alarm,
            1 => Self::Bell,
            2 => Self::Ring(index),
            3 => Self::Connection(index, rail),
            4 => Self::Port(index),
            5 => Self::Listener(index),
            6 => Self::Guest(index),
            7 => Self::Dial(DialName { slot: index, rail }),
            _ => Self::Adapters,
        }
    }
}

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
    pub card: Card,
    /// Where the peer stands.
    pub standing: Standing,
    pub explanation: Explanation,
}

pub enum Event {
    Connected {
        name: DialName,
        connection: Box<Connection>,
    },
    Failed {
        name: DialName,
        kind: ErrorKind,
        /// Whether a path has shown that the worker is there no more.
        has_gone: bool,
        explanation: Explanation,
    },
    /// A guest has proved the secret, and must be admitted or turned away.
    Knock {
        guest: usize,
        commit: Box<Commit>,
    },
}

/// What every handshake of one worker needs.
pub struct Identity {
    pub site: Arc<Site>,
    pub card: Card,
    pub poller: Arc<Poller>,
    /// Each unfinished handshake holds a clone.
    pub handshakes: Arc<()>,
}

impl Identity {
    /// Whether unfinished handshakes hold enough descriptors that a shortage may end with them. A new shm lane needs
    /// two, so two handshakes that compete for the last ones do not count.
    pub fn has_many_handshakes(&self) -> bool {
        Arc::strong_count(&self.handshakes) - 1 > 2
    }
}

pub struct Switchboard {
    pub(super) own: Identity,
    pub(super) listeners: Slab<Listener>,
    pub(super) guests: Slab<Guest>,
    pub(super) dials: BTreeMap<DialName, Dial>,
    pub ports: Slab<Arc<Port>>,
    /// Given up to accept, and explain, one more connection when descriptors have run out.
    pub(super) spare: Option<Socket>,
    /// Listeners that are out of the poller, as not even the spare could be used.
    pub(super) paused: Vec<usize>,
    pub(super) deadline: Option<Instant>,
    pub events: VecDeque<Event>,
    /// Connections that were dropped before they had proved the secret.
    pub strangers: u64,
}

impl Switchboard {
    pub fn new(site: Arc<Site>, poller: Arc<Poller>, rank: Option<u32>) -> io::Result<Self> {
        let worker = os::random_id()?;
        let (listeners, port, ips) = listeners::open(&site, worker)?;
        let offers_shm = listeners.iter().any(|listener| listener.door == Door::Shm);
        let offer = |resource: &Resource| Offer {
            transport: resource.transport.into(),
            device: resource.device.clone(),
            ip: resource.ip,
            latency_nanos: resource.latency.as_nanos() as u32,
            megabytes_per_second: (resource.bandwidth / 1_000_000) as u32,
        };
        let card = Card {
            address: Address { worker, secret: os::random()?, host: site.host, offers_shm, port, ips },
            name: site.name.clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            rank,
            has_heavy_barrier: site.has_heavy_barrier,
            allows_tcp: site.allows(Transport::Tcp),
            allows_udp: site.allows(Transport::Udp),
            encryption: site.config.encrypt,
            partition: site.config.partition,
            resources: site
                .resources
                .iter()
                .filter(|found| found.kind != Transport::Verbs)
                .map(offer)
                .collect(),
            ports: site.ports.offers(),
            verbs_excuse: site.ports.excuse(),
        };
        let mut switchboard = Self {
            own: Identity { site, card, poller, handshakes: Arc::default() },
            listeners: Slab::new(),
            guests: Slab::new(),
            dials: BTreeMap::new(),
            ports: Slab::new(),
            spare: Some(Socket::spare()?),
            paused: Vec::new(),
            deadline: None,
            events: VecDeque::new(),
            strangers: 0,
        };
        listeners.into_iter().try_for_each(|listener| switchboard.add_listener(listener))?;
        Ok(switchboard)
    }

    pub fn address(&self) -> &Address {
        &self.own.card.address
    }

    pub fn card(&self) -> &Card {
        &self.own.card
    }

    fn add_listener(&mut self, listener: Listener) -> io::Result<()> {
        let entry = self.listeners.vacant_entry();
        self.own.poller.add(&listener.socket, Token::Listener(entry.key()).bits(), Interest::Read)?;
        entry.insert(listener);
        Ok(())
    }

    /// Opens a port for `host:port` clients, and gives the address that it got.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = Socket::listen_tcp(address)?;
        let bound = socket.local_address().unwrap_or(address);
        self.add_listener(Listener { socket, door: Door::Public(bound) }).map(|()| bound)
    }

    /// False if no such port is open.
    pub fn stop_listening(&mut self, address: SocketAddr) -> bool {
        let before = self.listeners.len();
        self.listeners.retain(|_, listener| listener.door != Door::Public(address));
        self.listeners.len() != before
    }

    pub fn is_listening(&self) -> bool {
        self.listeners.iter().any(|(_, listener)| matches!(listener.door, Door::Public(_)))
    }

    /// Closes every socket.
    pub fn shut(&mut self) {
        (self.listeners, self.guests, self.dials, self.spare) = Default::default();
    }

    pub fn on_ready(&mut self, token: Token) {
        match token {
            Token::Listener(key) => self.accept(key),
            Token::Guest(key) => self.serve_guest(key),
            Token::Dial(name) => self.advance_dial(name),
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
        self.expire_guests(now);
        let (due, later): (Vec<_>, Vec<_>) =
            self.dials.iter().map(|(&name, dial)| (name, dial.deadline())).partition(|&(_, at)| at <= now);
        later.into_iter().for_each(|(_, at)| self.wake_at(at));
        due.into_iter().for_each(|(name, _)| self.advance_dial(name));
    }
}
