//! The virtual kernel and network: one clock, one queue of events, and the objects behind descriptors.

mod network;
mod readiness;
mod rng;
mod tcp;
mod threads;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    net::SocketAddr,
    os::fd::RawFd,
    time::{Duration, Instant},
};

pub use network::{Cut, Fault, Network, Packet, ip_of, place_of};
pub use readiness::Member;
pub use rng::Rng;
pub use tcp::Stream;
pub use threads::{is_simulator, join, lock, run, sleep, spawn, spawn_here, with};

use crate::{Address, Report, Simulation};

/// No real descriptor is this high, so one that reached the real kernel would do no harm.
const FIRST_DESCRIPTOR: RawFd = 1 << 30;

/// What a descriptor refers to.
pub enum Object {
    Poller(BTreeMap<RawFd, Member>),
    EventFd {
        is_set: bool,
    },
    TimerFd(Option<Duration>),
    Listener {
        address: SocketAddr,
        backlog: VecDeque<RawFd>,
    },
    Stream(Box<Stream>),
    Port {
        address: SocketAddr,
        /// The only sender that a connected port hears.
        peer: Option<SocketAddr>,
        queue: VecDeque<Packet>,
    },
    /// Never ready.
    Inert,
}

/// Something that is scheduled for a virtual time.
pub enum Event {
    /// Checks whether any of this host's sleeping threads should wake.
    Wake(usize),
    Packet(Packet),
    Transmit(RawFd),
    Keepalive(RawFd),
    Fault(Fault),
}

#[derive(Default)]
pub struct Host {
    threads: Vec<usize>,
    stopped_until: Duration,
    /// Its process has died. The program runs on to its end, but every socket fails.
    pub is_dead: bool,
    is_unplugged: bool,
    last_port: u16,
    /// For each network, when the host's device will have sent all that it has queued.
    busy_until: Vec<Duration>,
}

/// The whole state of one simulation.
pub struct World {
    pub epoch: Instant,
    pub now: Duration,
    pub rng: Rng,
    limit: Duration,
    pub hosts: Vec<Host>,
    pub networks: Vec<Network>,
    cuts: Vec<Cut>,
    pub addresses: BTreeMap<usize, Address>,
    /// The open descriptors, each with its host.
    objects: BTreeMap<RawFd, (usize, Object)>,
    last_descriptor: RawFd,
    /// The pollers that hold each descriptor.
    pub watchers: BTreeMap<RawFd, BTreeSet<RawFd>>,
    /// The listeners and UDP sockets, by host, whether they are TCP, and port number.
    bound: BTreeMap<(usize, bool, u16), BTreeSet<RawFd>>,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    threads: threads::Threads,
    trace: DefaultHasher,
    report: Report,
}

impl World {
    pub fn new(Simulation { seed, networks, hosts, limit }: Simulation) -> Self {
        let host =
            |_| Host { last_port: 1024, busy_until: vec![Duration::ZERO; networks.len()], ..Host::default() };
        Self {
            epoch: Instant::now(),
            now: Duration::ZERO,
            rng: Rng::new(seed),
            limit,
            hosts: (0..hosts).map(host).collect(),
            cuts: vec![Cut::Nothing; networks.len()],
            networks,
            addresses: BTreeMap::new(),
            objects: BTreeMap::new(),
            last_descriptor: FIRST_DESCRIPTOR,
            watchers: BTreeMap::new(),
            bound: BTreeMap::new(),
            events: BTreeMap::new(),
            scheduled: 0,
            threads: threads::Threads::default(),
            trace: DefaultHasher::new(),
            report: Report::default(),
        }
    }

    /// Each read advances the clock, so that a loop which never sleeps still reaches its deadline. `None`
    /// once the time limit has passed.
    pub fn read_clock(&mut self) -> Option<Instant> {
        self.now += Duration::from_nanos(200);
        (self.now < self.limit).then(|| self.epoch + self.now)
    }

    pub fn schedule(&mut self, after: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + after, self.scheduled), event);
    }

    pub fn open(&mut self, host: usize, object: Object) -> RawFd {
        self.last_descriptor += 1;
        if let Some(key) = binding(host, &object) {
            self.bound.entry(key).or_default().insert(self.last_descriptor);
        }
        self.objects.insert(self.last_descriptor, (host, object));
        self.last_descriptor
    }

    pub fn object(&mut self, fd: RawFd) -> Option<&mut Object> {
        self.objects.get_mut(&fd).map(|(_, object)| object)
    }

    pub fn close(&mut self, fd: RawFd) {
        if let Some(Object::Stream(_)) = self.object(fd) {
            return self.close_stream(fd);
        }
        let Some((host, object)) = self.objects.remove(&fd) else { return };
        binding(host, &object).and_then(|key| self.bound.get_mut(&key)).map(|bound| bound.remove(&fd));
        if let Object::Listener { backlog, .. } = object {
            backlog.into_iter().for_each(|stream| self.reset(stream));
        }
    }

    /// Assigns an ephemeral port to an address that has none.
    pub fn assign_port(&mut self, host: usize, mut address: SocketAddr) -> SocketAddr {
        if address.port() == 0 {
            self.hosts[host].last_port += 1;
            address.set_port(self.hosts[host].last_port);
        }
        address
    }

    fn bound_at(&self, wanted: SocketAddr, is_tcp: bool) -> Option<RawFd> {
        let bound = self.bound.get(&(place_of(wanted.ip()).1, is_tcp, wanted.port()))?;
        bound.iter().copied().find(|fd| match self.objects[fd].1 {
            Object::Listener { address, .. } | Object::Port { address, .. } => {
                address.ip().is_unspecified() || address == wanted
            }
            _ => false,
        })
    }

    fn record(&mut self, to: SocketAddr, bytes: &[u8]) {
        (self.now, to, bytes.len(), &bytes[..bytes.len().min(64)]).hash(&mut self.trace);
        self.report.digest = self.trace.finish();
    }

    /// Moves the clock to the next event. False if there is none.
    fn step(&mut self) -> bool {
        let Some(((at, _), event)) = self.events.pop_first() else { return false };
        self.now = self.now.max(at);
        match event {
            Event::Wake(host) => self.wake(host),
            Event::Packet(packet) => self.deliver(packet),
            Event::Transmit(fd) => self.transmit(fd),
            Event::Keepalive(fd) => self.keep_alive(fd),
            Event::Fault(fault) => self.apply_fault(fault),
        }
        true
    }
}

fn binding(host: usize, object: &Object) -> Option<(usize, bool, u16)> {
    match object {
        Object::Listener { address, .. } => Some((host, true, address.port())),
        Object::Port { address, .. } => Some((host, false, address.port())),
        _ => None,
    }
}
