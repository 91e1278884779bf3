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

    pub fn catalogue() -> String {
        let entry = |transport: Self| match transport.names() {
            [name, aliases @ ..] if !aliases.is_empty() => format!("{name} (also {})", aliases.join(", ")),
            _ => transport.name().into(),
        };
        Self::ALL.map(entry).join(", ")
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

impl Resource {
    pub(crate) fn memory(kind: Transport) -> Self {
        Self {
            name: format!("{}/memory", kind.name()),
            transport: kind.name(),
            device: "memory".into(),
            ip: None,
            capabilities: &["messages", "bulk", "wake-up"],
            inline_limit: shm::INLINE - 8,
            frame_limit: shm::MAX_PAYLOAD,
            latency: Duration::from_nanos(if kind == Transport::Local { 30 } else { 150 }),
            bandwidth: 16_000_000_000,
            kind,
            network: None,
        }
    }

    pub(crate) fn tcp(interface: &Interface) -> Self {
        let is_loopback = interface.network.addr().is_loopback();
        let megabits = if is_loopback { 40_000 } else { interface.megabits.unwrap_or(1000) };
        Self {
            name: format!("tcp/{}", interface.name),
            transport: Transport::Tcp.name(),
            device: interface.name.clone(),
            ip: Some(interface.network.addr()),
            capabilities: &["messages", "bulk", "wake-up", "batching", "rails", "failover", "encryption"],
            inline_limit: stream::WHOLE_LIMIT,
            frame_limit: stream::WHOLE_LIMIT,
            latency: Duration::from_micros(if is_loopback { 6 } else { 25 }),
            bandwidth: u64::from(megabits) * 125_000,
            kind: Transport::Tcp,
            network: Some(interface.network),
        }
    }

    /// A port on another NUMA node is rated slower, as its traffic crosses the link between the CPU sockets.
    pub(crate) fn verbs(name: String, port: &FoundPort) -> Self {
        let (far, kind) = (u64::from(port.distance) - 10, Transport::Verbs);
        let nanos = if port.fabric == Fabric::InfiniBand { 1000 } else { 1500 };
        Self {
            name: format!("{}/{name}", kind.name()),
            transport: kind.name(),
            device: name,
            ip: None,
            capabilities: &["messages", "bulk", "put", "get", "wake-up", "batching", "rails", "failover"],
            inline_limit: verbs::WHOLE_LIMIT,
            frame_limit: verbs::WHOLE_LIMIT,
            latency: Duration::from_nanos(nanos + 20 * far),
            bandwidth: (port.gigabits.unwrap_or(10.0) * 125e6) as u64 * 20 / (20 + far),
            kind,
            network: None,
        }
    }

    /// The same device under UDP.
    pub(crate) fn as_udp(&self) -> Self {
        let kind = Transport::Udp;
        Self {
            name: format!("{}/{}", kind.name(), self.device),
            transport: kind.name(),
            kind,
            ..self.clone()
        }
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
