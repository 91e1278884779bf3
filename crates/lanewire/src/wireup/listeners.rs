//! The sockets on which a worker can be reached.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use super::LocalResources;
use crate::{os::socket::Socket, transport::Transport};

pub struct Listener {
    pub socket: Socket,
    pub kind: ListenerKind,
}

/// The kind of listener on which a connection was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    /// The worker's Unix socket.
    Shm,
    /// The port in the worker's address.
    Tcp,
    /// A port that the user opened. Its clients authenticate with `LANEWIRE_SECRET`.
    Public(SocketAddr),
}

impl ListenerKind {
    pub fn public_port(self) -> Option<u16> {
        if let Self::Public(bound) = self { Some(bound.port()) } else { None }
    }
}

pub fn unix_name(worker: u64) -> String {
    format!("lanewire/{worker:016x}")
}

/// Opens the listeners that a worker's address names. Also returns the TCP port, and the IP addresses on
/// which it is open.
pub fn open(local: &LocalResources, worker: u64) -> io::Result<(Vec<Listener>, u16, Vec<IpAddr>)> {
    let ips = local.advertised_ips();
    let any: IpAddr = if ips.iter().any(IpAddr::is_ipv6) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    let bound = if local.config.devices.is_all() && !ips.is_empty() { &[any] } else { &ips[..] };
    // The port that the first address got may be taken on another.
    let is_taken =
        |opened: &io::Result<_>| opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
    let (mut listeners, port) = match &local.config.ports {
        Some(ports) => ports.bind(|port| open_tcp(local, bound, port))?,
        None => (0..32)
            .map(|_| open_tcp(local, bound, 0))
            .find(|opened| !is_taken(opened))
            .unwrap_or_else(|| open_tcp(local, bound, 0))?,
    };
    if local.resource(Transport::Shm).is_some() {
        listeners
            .push(Listener { socket: Socket::listen_unix(&unix_name(worker))?, kind: ListenerKind::Shm });
    }
    Ok((listeners, port, ips))
}

/// Listens on the same port at each address, any if `port` is 0, and returns that port.
fn open_tcp(local: &LocalResources, ips: &[IpAddr], mut port: u16) -> io::Result<(Vec<Listener>, u16)> {
    let mut listeners = Vec::new();
    for (_, &ip) in ips.iter().enumerate().filter(|&(index, ip)| !ips[..index].contains(ip)) {
        let socket = Socket::listen_tcp(local.own_address(ip, port))?;
        port = socket.local_address().map_or(0, |address| address.port());
        listeners.push(Listener { socket, kind: ListenerKind::Tcp });
    }
    Ok((listeners, port))
}
