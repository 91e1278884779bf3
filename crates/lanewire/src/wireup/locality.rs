//! Decides whether a TCP connection stays within one host, and so needs no encryption by default.
//!
//! Each side describes the connection as its own kernel sees it, and the descriptions travel inside the authenticated
//! handshake. They agree only if both sides have one host identity and hold the two ends of one connection between
//! local addresses. A tunnel, a proxy or NAT gives them different ends. Any doubt means encryption.

use std::net::SocketAddr;

use blake2::{Blake2s256, Digest};

use crate::os::{host, socket::Socket};

/// The description of a connection that may leave the host.
const ELSEWHERE: u128 = 0;

/// A digest of the host and the connection's two ends as this side sees them, or [`ELSEWHERE`].
pub fn describe(host: u32, socket: &Socket, is_dialler: bool) -> u128 {
    match (socket.local_address(), socket.peer_address()) {
        (Some(own), Some(theirs)) if is_dialler => of_ends(host, own, theirs),
        (Some(own), Some(theirs)) => of_ends(host, theirs, own),
        _ => ELSEWHERE,
    }
}

pub fn stays_on_host([own, theirs]: [u128; 2]) -> bool {
    own != ELSEWHERE && own == theirs
}

fn of_ends(host: u32, from: SocketAddr, to: SocketAddr) -> u128 {
    // The kernel never sends such packets off the host. A match in the list of devices would not prove that,
    // as an address can move to another host.
    let is_local = from.ip() == to.ip() || (from.ip().is_loopback() && to.ip().is_loopback());
    if host == host::UNKNOWN || !is_local {
        return ELSEWHERE;
    }
    let digest =
        Blake2s256::digest(format!("{host} {} {} {} {}", from.ip(), from.port(), to.ip(), to.port()));
    u128::from_le_bytes(std::array::from_fn(|at| digest[at]))
}

#[cfg(test)]
mod tests {
    use super::*;

    type View = (u32, &'static str, &'static str);

    fn agree(dialler: View, other: View) -> bool {
        let describe = |(host, from, to): View| of_ends(host, from.parse().unwrap(), to.parse().unwrap());
        stays_on_host([dialler, other].map(describe))
    }

    #[test]
    fn only_one_local_connection_on_one_known_host_stays_there() {
        let loopback = (1, "127.0.0.1:5", "127.0.0.2:7");
        for view in [loopback, (1, "[::1]:5", "[::1]:7"), (1, "10.0.0.1:5", "10.0.0.1:7")] {
            assert!(agree(view, view), "{view:?}");
        }
        // Two clones of a virtual machine have one identity, and a sandbox may hide it.
        for view in [(1, "10.0.0.1:5", "10.0.0.2:7"), (host::UNKNOWN, "127.0.0.1:5", "127.0.0.1:7")] {
            assert!(!agree(view, view), "{view:?}");
        }
        // Both ends of a tunnel look local.
        for view in
            [(2, loopback.1, loopback.2), (1, "127.0.0.1:6", loopback.2), (1, loopback.1, "127.0.0.3:7")]
        {
            assert!(!agree(loopback, view), "{view:?}");
        }
    }
}
