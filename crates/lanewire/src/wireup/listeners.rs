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
    let (sockets, mut ips) = open_tcp(local)?;
    let port = sockets.first().and_then(Socket::local_address).map_or(0, |address| address.port());
    let mut listeners: Vec<_> =
        sockets.into_iter().map(|socket| Listener { socket, kind: ListenerKind::Tcp }).collect();
    if local.resource(Transport::Shm).is_some() {
        listeners
            .push(Listener { socket: Socket::listen_unix(&unix_name(worker))?, kind: ListenerKind::Shm });
    }
    // The short form of an address may not hold them all. Loopback goes first, as it takes a single byte.
    ips.sort_by_key(|ip| !ip.is_loopback());
    Ok((listeners, port, ips))
}

fn open_tcp(local: &LocalResources) -> io::Result<(Vec<Socket>, Vec<IpAddr>)> {
    let ips: Vec<_> = local.ips().collect();
    if local.config.devices.is_all() && !ips.is_empty() {
        let any: IpAddr = if ips.iter().any(IpAddr::is_ipv6) {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        return Ok((vec![Socket::listen_tcp(SocketAddr::new(any, 0))?], ips));
    }
    // The port that the first address got may be taken on another.
    let mut tries_left = 32;
    loop {
        match open_each(&ips) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries_left > 0 => tries_left -= 1,
            outcome => return outcome.map(|sockets| (sockets, ips)),
        }
    }
}

fn open_each(ips: &[IpAddr]) -> io::Result<Vec<Socket>> {
    let mut sockets: Vec<Socket> = Vec::new();
    for (index, &ip) in ips.iter().enumerate() {
        if !ips[..index].contains(&ip) {
            let port = sockets.first().and_then(Socket::local_address).map_or(0, |address| address.port());
            sockets.push(Socket::listen_tcp(SocketAddr::new(ip, port))?);
        }
    }
    Ok(sockets)
}
