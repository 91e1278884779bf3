//! UDP sockets.

use std::{io, net::SocketAddr};

use super::descriptor::{Descriptor, as_fd};
pub use super::real::datagram::{MAX_ARRIVAL, MAX_BATCH, MAX_SEGMENTS};
use crate::world::{self, Object, Packet};

#[derive(Debug)]
pub struct Port(Descriptor, SocketAddr);
as_fd!(Port);

impl Port {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let address = world::with(|world, host| world.assign_port(host, address));
        Ok(Self(
            Descriptor::open(|| Object::Port { address, peer: None, queue: Default::default() }),
            address,
        ))
    }

    pub fn address(&self) -> SocketAddr {
        self.1
    }

    pub fn connect(&self, peer: SocketAddr) {
        self.set_peer(Some(peer));
    }

    pub fn disconnect(&self) {
        self.set_peer(None);
    }

    fn set_peer(&self, only: Option<SocketAddr>) {
        world::with(|world, _| {
            if let Some(Object::Port { peer, .. }) = world.object(self.0.0) {
                *peer = only;
            }
        });
    }

    pub fn send(&self, to: SocketAddr, bytes: &[u8], stride: usize, is_markable: bool) {
        let is_markable = is_markable && bytes.len() > stride;
        let packet = |bytes: &[u8]| Packet { from: self.1, to, bytes: bytes.into(), is_marked: false };
        world::with(|world, _| {
            bytes.chunks(stride).for_each(|bytes| world.send_packet(packet(bytes), is_markable))
        });
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Option<(SocketAddr, usize)> {
        self.receive_with_mark(buffer).map(|(from, len, _)| (from, len))
    }

    /// Joins packets of one sender, size and mark, as receive offload does.
    pub fn receive_with_mark(&self, buffer: &mut [u8]) -> Option<(SocketAddr, usize, bool)> {
        world::with(|world, _| {
            let Object::Port { queue, .. } = world.object(self.0.0)? else { return None };
            let (from, stride, mut len) = (queue.front()?.from, queue.front()?.bytes.len(), 0);
            let is_marked = queue.front()?.is_marked;
            while let Some(Packet { bytes, .. }) = queue
                .front()
                .filter(|next| (next.from, next.is_marked) == (from, is_marked) && next.bytes.len() <= stride)
                && len % stride == 0
                && let Some(place) = buffer.get_mut(len..len + bytes.len())
            {
                place.copy_from_slice(bytes);
                len += bytes.len();
                queue.pop_front();
            }
            Some((from, len, is_marked))
        })
    }
}
