//! TCP sockets. Each process has a host of its own, so there are no Unix sockets.
#![allow(unsafe_code)]

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    os::fd::{BorrowedFd, OwnedFd, RawFd},
    slice,
    time::Duration,
};

use super::descriptor::{Descriptor, as_fd};
pub use super::real::socket::{Health, MAX_PIECES, is_congested, piece, would_block};
use crate::world::{self, Object, place_of};

#[derive(Debug)]
pub struct Socket(Descriptor);
as_fd!(Socket);

impl Socket {
    pub fn spare() -> io::Result<Self> {
        Ok(Self(Descriptor::open(|| Object::Inert)))
    }

    pub fn watch_devices() -> io::Result<Self> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn inherited(_: RawFd) -> io::Result<Self> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn listen_unix(_: &str) -> io::Result<Self> {
        Self::spare()
    }

    pub fn dial_unix(_: &str) -> io::Result<Self> {
        Err(ErrorKind::ConnectionRefused.into())
    }

    pub fn write_with_file(&self, _: &[u8], _: BorrowedFd<'_>) -> io::Result<usize> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn listen_tcp(address: SocketAddr) -> io::Result<Self> {
        let address = world::with(|world, host| world.assign_port(host, address));
        Ok(Self(Descriptor::open(|| Object::Listener { address, backlog: Default::default() })))
    }

    pub fn dial_tcp(from: Option<IpAddr>, to: SocketAddr) -> io::Result<Self> {
        let from = SocketAddr::new(from.unwrap_or(super::host::route_to(to.ip())?), 0);
        let fd = world::with(|world, host| (!world.hosts[host].is_dead).then(|| world.dial(host, from, to)));
        Ok(Self(Descriptor(fd.ok_or(ErrorKind::ConnectionRefused)?)))
    }

    pub fn accept(&self) -> io::Result<Self> {
        let fd = world::with(|world, _| match world.object(self.0.0)? {
            Object::Listener { backlog, .. } => backlog.pop_front(),
            _ => None,
        });
        Ok(Self(Descriptor(fd.ok_or(ErrorKind::WouldBlock)?)))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        world::with(|world, _| match world.object(self.0.0)? {
            Object::Listener { address, .. } => Some(*address),
            Object::Stream(stream) => Some(stream.local),
            _ => None,
        })
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        world::with(|world, _| Some(world.stream(self.0.0)?.remote))
    }

    pub fn has_hung_up(&self) -> bool {
        world::with(|world, _| world.stream(self.0.0).is_none_or(|stream| stream.has_hung_up()))
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        world::with(|world, _| world.write(self.0.0, bytes))
    }

    pub fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        world::with(|world, _| world.read(self.0.0, bytes))
    }

    pub fn read_with_file(&self, bytes: &mut [u8]) -> io::Result<(usize, Option<io::Result<OwnedFd>>)> {
        Ok((self.read(bytes)?, None))
    }

    /// # Safety
    /// Each piece must be readable.
    pub unsafe fn write_pieces(&self, pieces: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the caller guarantees that each piece is readable.
        let bytes = |piece: &libc::iovec| unsafe {
            slice::from_raw_parts(piece.iov_base.cast::<u8>(), piece.iov_len)
        };
        self.write(&pieces.iter().map(bytes).collect::<Vec<_>>().concat())
    }

    /// # Safety
    /// Each piece must be writable.
    pub unsafe fn read_pieces(&self, pieces: &[libc::iovec]) -> io::Result<usize> {
        let mut bytes = vec![0; pieces.iter().map(|piece| piece.iov_len).sum()];
        let count = self.read(&mut bytes)?;
        let mut rest = &bytes[..count];
        for piece in pieces {
            let part;
            (part, rest) = rest.split_at(piece.iov_len.min(rest.len()));
            // SAFETY: the caller guarantees that the piece is writable, and the part is no longer than it.
            unsafe { piece.iov_base.cast::<u8>().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
        Ok(count)
    }

    /// `TCP_USER_TIMEOUT` is not modelled, so only its own deadline ends a handshake.
    pub fn watch_handshake(&self, _: Duration) {}

    pub fn is_paced(&self) -> bool {
        false
    }

    pub fn tune(&self, timeout: Duration, _: usize) {
        world::with(|world, _| world.set_keepalive(self.0.0, timeout * 4 / 5));
    }

    pub fn health(&self) -> Health {
        world::with(|world, _| {
            let (now, Some(stream)) = (world.now, world.stream(self.0.0)) else { return Health::default() };
            let (outstanding, is_unanswered, unheard_for) =
                (stream.is_outstanding(), stream.retries != 0, now - stream.heard_at);
            let network = place_of(stream.local.ip()).0;
            let network = world.networks[network];
            Health {
                outstanding,
                is_unanswered,
                unheard_for,
                round_trip: 2 * network.delay,
                mtu: network.device_mtu,
            }
        })
    }
}
