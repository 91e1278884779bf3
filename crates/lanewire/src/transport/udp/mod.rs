//! Reliable UDP. A [`Flow`] is the protocol, with no socket and no clock; a [`Connection`] joins one to a port.

mod batch;
mod congestion;
mod flow;
mod mtu;
mod pacer;
mod recovery;
mod reordering;
mod seen;
#[cfg(all(test, not(loom)))]
mod tests;

use std::{net::SocketAddr, ops::Range, sync::Arc, time::Instant};

pub use batch::Batch;
pub use flow::{Dropped, Flow, Start};

use super::stream::Outbox;
use crate::os::datagram::Port;

/// The bytes of IP and UDP headers in each packet.
pub fn headers(is_ipv4: bool) -> usize {
    if is_ipv4 { 28 } else { 48 }
}

/// A flow, with the socket and the address that it sends to.
pub struct Connection {
    pub flow: Flow,
    pub port: Arc<Port>,
    /// The accepting side learns it from the first packet, as there may be a NAT on the path.
    pub remote: Option<SocketAddr>,
}

impl Connection {
    pub fn mtu(&self) -> usize {
        self.flow.recovery.mtu.size() + headers(self.port.address().is_ipv4())
    }

    /// Sends one batch: retransmissions first, and then bytes of `fresh`. Returns the number of fresh bytes,
    /// or `None` if no batch was sent.
    #[inline]
    pub fn send(
        &mut self,
        now: Instant,
        outbox: &Outbox,
        fresh: Range<u64>,
        batch: &mut Batch,
    ) -> Option<usize> {
        if !fresh.is_empty() && self.flow.write_probe(now, (fresh.end - fresh.start) as usize, batch) {
            self.transmit(batch);
        }
        let taken = self.flow.write_data(now, outbox, fresh, batch)?;
        self.transmit(batch);
        Some(taken)
    }

    /// Sends the retransmissions, acknowledgement and ping that are due. Returns whether any of it elicits an
    /// acknowledgement.
    pub fn flush_pending(&mut self, now: Instant, outbox: &Outbox, batch: &mut Batch) -> bool {
        let mut has_sent = false;
        while self.send(now, outbox, 0..0, batch).is_some() {
            has_sent = true;
        }
        if let Some(is_ping) = self.flow.write_control(now, batch) {
            self.transmit(batch);
            has_sent |= is_ping;
        }
        has_sent
    }

    /// A packet that the kernel refuses counts as lost, so congestion control slows the flow down.
    #[inline]
    fn transmit(&self, batch: &Batch) {
        if let Some(remote) = self.remote {
            self.port.send(remote, &batch.bytes, batch.stride, batch.is_markable);
        }
    }
}
