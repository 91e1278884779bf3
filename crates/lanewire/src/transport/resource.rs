//! The transports that exist, and what each offers on a device.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

use super::{shm, stream, verbs};
use crate::os::{
    host::Interface,
    verbs::{Fabric, FoundPort},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Local,
    Shm,
    Tcp,
    Udp,
    Verbs,
}

impl Transport {
    pub const ALL: [Self; 5] = [Self::Local, Self::Shm, Self::Tcp, Self::Udp, Self::Verbs];

    /// Its name, and then the spellings of other libraries.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Local => &["self"],
            Self::Shm => &["shm", "sm", "posix", "sysv", "cma"],
            Self::Tcp => &["tcp"],
            Self::Udp => &["udp"],
            Self::Verbs => &["verbs", "rc", "ib", "rdma"],
        }
    }

    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|transport| transport.names().contains(&name))
    }

    /// Whether two workers set it up after a handshake over TCP, and can then use it if both allow it. Verbs must also
    /// find ports that reach each other.
    pub fn needs_only_a_handshake(self) -> bool {
        !matches!(self, Self::Local | Self::Shm | Self::Verbs)
    }

    pub fn catalogue() -> String {
        let entry = |transport: Self| match transport.names() {
            [name, aliases @ ..] if !aliases.is_empty() => format!("{name} (also {})", aliases.join(", ")),
            _ => transport.name().into(),
        };
        Self::ALL.map(entry).join(", ")
    }
}

/// A set of transports. A handshake carries its bits.
#[derive(Clone, Copy)]
pub struct TransportSet(pub u16);

impl TransportSet {
    pub fn of(transports: impl Iterator<Item = Transport>) -> Self {
        Self(transports.map(|transport| 1 << transport as u16).sum())
    }

    pub fn has(self, transport: Transport) -> bool {
        self.0 >> transport as u16 & 1 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Transport> {
        Transport::ALL.into_iter().filter(move |&transport| self.has(transport))
    }
}

/// A transport on a device, such as `tcp/eth0`. Its costs are estimates, used only to rank and size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resource {
    /// `transport/device`.
    pub name: String,
    /// The transport's name.
    pub transport: &'static str,
    /// The device's name.
    pub device: String,
    /// The device's address. A device with several addresses has a resource for each.
    pub ip: Option<IpAddr>,
    /// What the transport does by itself. Everything else is emulated on it.
    pub capabilities: &'static [&'static str],
    /// The longest tagged payload that travels in the same cache line or write as its header.
    pub inline_limit: usize,
    /// The longest message that travels in one frame.
    pub frame_limit: usize,
    /// The time that a small message takes.
    pub latency: Duration,
    /// Bytes per second.
    pub bandwidth: u64,
    pub(crate) kind: Transport,
    pub(crate) network: Option<IpNet>,
}

const SOCKETS: &[&str] = &["messages", "bulk", "wake-up", "batching", "rails", "failover", "encryption"];
const RDMA: &[&str] = &["messages", "bulk", "put", "get", "wake-up", "batching", "rails", "failover"];

impl Resource {
    /// A resource with the limits of its transport.
    fn new(kind: Transport, device: &str, nanos: u64, bandwidth: u64) -> Self {
        let (capabilities, inline_limit, frame_limit): (&[_], _, _) = match kind {
            Transport::Local | Transport::Shm => {
                (&["messages", "bulk", "wake-up"], shm::INLINE - 8, shm::MAX_PAYLOAD)
            }
            Transport::Tcp | Transport::Udp => (SOCKETS, stream::WHOLE_LIMIT, stream::WHOLE_LIMIT),
            Transport::Verbs => (RDMA, verbs::WHOLE_LIMIT, verbs::WHOLE_LIMIT),
        };
        Self {
            name: format!("{}/{device}", kind.name()),
            transport: kind.name(),
            device: device.into(),
            ip: None,
            capabilities,
            inline_limit,
            frame_limit,
            latency: Duration::from_nanos(nanos),
            bandwidth,
            kind,
            network: None,
        }
    }

    /// What all transports offer on this host, the cheapest first, given its RDMA ports and its devices under TCP.
    pub(crate) fn all(ports: impl Iterator<Item = Self>, devices: &[Self]) -> impl Iterator<Item = Self> {
        let kinds = Transport::ALL.into_iter().filter(|kind| kind.needs_only_a_handshake());
        let sockets = devices.iter().flat_map(move |device| kinds.clone().map(|kind| device.under(kind)));
        [Transport::Local, Transport::Shm].map(Self::memory).into_iter().chain(ports).chain(sockets)
    }

    pub(crate) fn memory(kind: Transport) -> Self {
        Self::new(kind, "memory", if kind == Transport::Local { 30 } else { 150 }, 16_000_000_000)
    }

    pub(crate) fn tcp(&Interface { ref name, network, megabits, .. }: &Interface) -> Self {
        let (nanos, megabits) =
            if network.addr().is_loopback() { (6000, 40_000) } else { (25_000, megabits.unwrap_or(1000)) };
        let resource = Self::new(Transport::Tcp, name, nanos, u64::from(megabits) * 125_000);
        Self { ip: Some(network.addr()), network: Some(network), ..resource }
    }

    /// A port on another NUMA node is rated slower, as its traffic crosses the link between the CPU sockets.
    pub(crate) fn verbs(name: String, port: &FoundPort) -> Self {
        let far = u64::from(port.distance) - 10;
        let nanos = if port.fabric == Fabric::InfiniBand { 1000 } else { 1500 };
        let bandwidth = (port.gigabits.unwrap_or(10.0) * 125e6) as u64 * 20 / (20 + far);
        Self::new(Transport::Verbs, &name, nanos + 20 * far, bandwidth)
    }

    /// The same network device under another transport.
    pub(crate) fn under(&self, kind: Transport) -> Self {
        let resource = Self::new(kind, &self.device, self.latency.as_nanos() as u64, self.bandwidth);
        Self { ip: self.ip, network: self.network, ..resource }
    }

    /// Nanoseconds for a message of 64 KiB, which weighs latency and bandwidth alike.
    pub(crate) fn cost(&self) -> u64 {
        self.latency.as_nanos() as u64 + (64 << 10) * 1_000_000_000 / self.bandwidth.max(1)
    }

    /// The size from which a rendezvous' extra round trip costs under a fifth of the transfer.
    pub(crate) fn eager_limit(&self) -> usize {
        let in_flight = 2.0 * self.latency.as_secs_f64() * self.bandwidth as f64;
        // During the round trip a ring also drains, so the two cores do not copy in parallel for the first
        // and the last chunk.
        let refill = if self.kind == Transport::Shm { 2 * self.frame_limit } else { 0 };
        ((5.0 * (in_flight + refill as f64)) as usize).next_power_of_two().clamp(64 << 10, 256 << 10)
    }
}
