//! Exchanging management datagrams (MADs), with several in flight and retries on time-out.

use std::time::{Duration, Instant};

use super::SubnetOptions;
use crate::{Guid, Result};

pub const PACKET: usize = 256;
pub const DIRECTED_ROUTE: u8 = 0x81;
pub const ADMINISTRATION: u8 = 0x03;
pub const PERFORMANCE: u8 = 0x04;

pub type Packet = [u8; PACKET];

/// Where a MAD goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recipient {
    /// The end of the directed route that the packet holds.
    Route,
    Administrator,
    Port {
        lid: u16,
        guid: Guid,
    },
}

/// Sends and receives MADs: libibumad, or a model in tests.
pub trait Wire {
    fn send(&mut self, to: Recipient, packet: &Packet, timeout: Duration) -> Result<()>;
    /// Waits for a response to a request of the same class as the last one sent.
    fn receive(&mut self, wait: Duration) -> Result<Option<Arrival>>;
}

/// A received MAD.
pub struct Arrival {
    pub packet: Packet,
    /// Whether this is a request that the kernel has returned because it timed out.
    pub is_returned: bool,
}

/// The outcome of one request, after any retries.
pub enum Answer<'a> {
    Data(&'a Packet),
    Refused(u16),
    TimedOut,
}

/// Builds a MAD. All are built here and the method is always Get, so this crate cannot change a fabric.
pub fn request(class: u8, attribute: u16, modifier: u32) -> Packet {
    const GET: u8 = 1;
    let mut packet = [0; PACKET];
    packet[..4].copy_from_slice(&[1, class, if class == ADMINISTRATION { 2 } else { 1 }, GET]);
    put(&mut packet, 16, attribute.to_be_bytes());
    put(&mut packet, 20, modifier.to_be_bytes());
    packet
}

pub fn put<const N: usize>(bytes: &mut [u8], at: usize, field: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&field);
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

pub fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(bytes, at))
}

/// Matches responses to requests, and retries those that time out.
pub struct Exchange<W> {
    pub wire: W,
    pub options: SubnetOptions,
    last_id: u32,
}

struct InFlight {
    index: usize,
    id: u32,
    retries_left: u8,
    deadline: Instant,
}

impl<W: Wire> Exchange<W> {
    pub fn new(wire: W, options: SubnetOptions) -> Self {
        Self { wire, options, last_id: 0 }
    }

    /// Sends `count` requests, and reports each one's answer once, in any order.
    pub fn run(
        &mut self,
        count: usize,
        request: impl Fn(usize) -> (Recipient, Packet),
        mut report: impl FnMut(usize, Answer<'_>),
    ) -> Result<()> {
        const BUSY: u16 = 1;
        let (mut unsent, mut in_flight) = (0..count, Vec::<InFlight>::new());
        loop {
            for index in unsent.by_ref().take(usize::from(self.options.outstanding.max(1)) - in_flight.len())
            {
                in_flight.push(self.send(index, request(index), self.options.retries)?);
            }
            let Some(oldest) = (0..in_flight.len()).min_by_key(|&at| in_flight[at].deadline) else {
                return Ok(());
            };
            let deadline = in_flight[oldest].deadline;
            let failed = match self.wire.receive(deadline.saturating_duration_since(Instant::now()))? {
                None if Instant::now() < deadline => continue,
                None => oldest,
                Some(Arrival { packet, is_returned }) => {
                    // The kernel owns the upper 32 bits of the transaction id.
                    let id = u32::from_be_bytes(field(&packet, 12));
                    let Some(at) = in_flight.iter().position(|sent| sent.id == id) else { continue };
                    // The top bit is a directed route's direction.
                    let status = u16_at(&packet, 4) & 0x7fff;
                    if !is_returned {
                        // After a busy status, the request is retried when it times out.
                        if status & BUSY == 0 {
                            let answer =
                                if status == 0 { Answer::Data(&packet) } else { Answer::Refused(status) };
                            report(in_flight.swap_remove(at).index, answer);
                        }
                        continue;
                    }
                    at
                }
            };
            let InFlight { index, retries_left, .. } = in_flight.swap_remove(failed);
            match retries_left.checked_sub(1) {
                Some(retries_left) => in_flight.push(self.send(index, request(index), retries_left)?),
                None => report(index, Answer::TimedOut),
            }
        }
    }

    fn send(
        &mut self,
        index: usize,
        (to, mut packet): (Recipient, Packet),
        retries_left: u8,
    ) -> Result<InFlight> {
        self.last_id = self.last_id.wrapping_add(1);
        put(&mut packet, 12, self.last_id.to_be_bytes());
        let timeout = self.options.timeout.min(Duration::from_secs(600));
        self.wire.send(to, &packet, timeout)?;
        Ok(InFlight { index, id: self.last_id, retries_left, deadline: Instant::now() + timeout })
    }
}
