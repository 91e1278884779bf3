//! What two sides agree on from each other's [`PeerInfo`], and the UDP sockets that this needs.

use std::{
    io,
    net::{IpAddr, SocketAddr, SocketAddrV6},
    sync::Arc,
};

use super::{
    ConnectionManager, Token,
    handshake_socket::{Fault, HandshakeSocket},
    locality, pairing,
};
use crate::{
    error::ErrorKind,
    os::{self, datagram::Port, poller::Interest},
    transport::{Transport, TransportSet, cipher::Secrets},
    wire::handshake::PeerInfo,
};

/// What a network connection needs to become a rail.
pub struct Terms {
    pub local: IpAddr,
    pub remote: SocketAddr,
    pub secrets: Secrets,
    pub is_encrypted: bool,
    /// The transports that both sides allow.
    pub transports: TransportSet,
    /// The UDP socket of the rail's flow. The dialler also knows the peer's address.
    pub flow: Option<(Arc<Port>, Option<SocketAddr>)>,
}

impl Terms {
    /// `localities` are the two sides' descriptions of the connection. `None` if the connection has failed.
    pub(super) fn new(
        own: &PeerInfo,
        theirs: &PeerInfo,
        handshake: &HandshakeSocket,
        remote: SocketAddr,
        localities: [u128; 2],
    ) -> Option<Self> {
        Some(Self {
            local: handshake.socket.local_address()?.ip(),
            remote,
            secrets: handshake.noise.secrets()?,
            is_encrypted: own.encryption.max(theirs.encryption).applies(locality::stays_on_host(localities)),
            transports: TransportSet(own.transports & theirs.transports),
            flow: None,
        })
    }
}

pub fn check_partition(own: &PeerInfo, theirs: &PeerInfo) -> Result<(), Fault> {
    let refusal = own.partition.why_not(theirs.partition);
    refusal.map_or(Ok(()), |why| Err(Fault::conclusive(ErrorKind::Incompatible, why)))
}

pub fn check_network(own: &PeerInfo, theirs: &PeerInfo) -> Result<(), Fault> {
    if own.transports & theirs.transports != 0 {
        return Ok(());
    }
    let Some(no_verbs) = pairing::why_not(own, theirs) else { return Ok(()) };
    let allowed = |info: &PeerInfo| match &TransportSet(info.transports)
        .iter()
        .map(Transport::name)
        .collect::<Vec<_>>()[..]
    {
        [] => "neither tcp nor udp".into(),
        [name] => format!("only {name}"),
        names => names.join(" and "),
    };
    let sockets = format!("{} here, and {} at the peer", allowed(own), allowed(theirs));
    let text = match own.ports.is_empty() && theirs.ports.is_empty() {
        true => format!("LANEWIRE_TRANSPORTS allows {sockets}"),
        false => format!("the settings allow {sockets}, and verbs is refused: {no_verbs}"),
    };
    Err(Fault::new(ErrorKind::Unreachable, text))
}

impl ConnectionManager {
    /// Opens the rail's UDP socket, on port `wanted` if that is free. A failure is ignored if TCP may carry
    /// the data.
    pub(super) fn open_flow(
        &mut self,
        terms: &mut Terms,
        wanted: u16,
        to: Option<SocketAddr>,
    ) -> io::Result<()> {
        if terms.transports.has(Transport::Udp) {
            // Both ends of a link-local connection have the same scope.
            let at = |port| match (terms.local, terms.remote) {
                (IpAddr::V6(ip), SocketAddr::V6(remote)) if ip.is_unicast_link_local() => {
                    SocketAddrV6::new(ip, port, 0, remote.scope_id()).into()
                }
                (ip, _) => SocketAddr::new(ip, port),
            };
            match self.port_at(at(wanted)).or_else(|_| self.port_at(at(0))) {
                Ok(port) => terms.flow = Some((port, to)),
                Err(cause) if terms.transports.has(Transport::Tcp) => {
                    os::log!(debug, "no udp beside tcp: {cause}")
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// The UDP socket on an address, with any port if its own is 0. All flows through one address share a
    /// socket, except that a listener's clients get the listener's port, which is known to be reachable.
    fn port_at(&mut self, wanted: SocketAddr) -> io::Result<Arc<Port>> {
        let number = wanted.port();
        let with_port = |port| {
            let mut address = wanted;
            address.set_port(port);
            address
        };
        let fits = |address: SocketAddr| {
            address == with_port(address.port()) && [0, address.port()].contains(&number)
        };
        if let Some((_, port)) = self.ports.iter().find(|(_, port)| fits(port.address())) {
            port.disconnect();
            return Ok(port.clone());
        }
        let open = |number| Port::open(with_port(number));
        let port = Arc::new(match &self.own.local.config.ports {
            Some(ports) if number == 0 => ports.bind(open)?,
            _ => open(number)?,
        });
        self.own.poller.add(&*port, Token::Port(self.ports.vacant_key()).bits(), Interest::Read)?;
        self.ports.insert(port.clone());
        Ok(port)
    }

    pub fn close_unused_ports(&mut self) {
        self.ports.retain(|_, port| Arc::strong_count(port) > 1);
    }
}
