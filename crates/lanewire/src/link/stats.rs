//! What the user learns of lanes: their counters and their changes.

use std::fmt;

use super::{Explanation, Link, Reactor, session::Route};
use crate::{
    message::Endpoint,
    transport::{udp::Dropped, verbs::RdmaWork},
    wire::status,
};

impl Link {
    /// Whether it leads to another worker that is connected by its address.
    pub fn is_member(&self) -> bool {
        self.is_open()
            && !self.is_closing()
            && !self.is_loopback()
            && matches!(self.session.route, Route::Address(_))
    }

    /// For `lanewire status`.
    pub fn report(&self, reactor: &Reactor) -> status::Peer {
        let is_local = matches!(&self.session.route, Route::Address(it) if it.host == reactor.local.host);
        let fallback = self.stream().and_then(|_| {
            let Explanation { lanes, refusals, .. } = self.explain(reactor);
            let used = &lanes.first()?.local;
            // A refusal names a device only if the transport could have been used here.
            let is_faster = |name: &str| {
                (is_local && name.starts_with("shm"))
                    || (name.starts_with("verbs/") && !used.starts_with("verbs"))
            };
            let faster = refusals.iter().find(|it| is_faster(&it.local))?;
            Some(format!("{used} in place of {}: {}", faster.local, faster.reason))
        });
        status::Peer {
            worker: self.worker(),
            rank: self.rank(),
            name: self.session.name.clone().unwrap_or_default(),
            is_member: self.is_member(),
            outage: self.describe_outage().map(str::to_owned),
            fallback,
        }
    }

    /// The link's lanes, without the counts of messages, which the protocol keeps.
    pub fn lane_stats(&self, reactor: &Reactor) -> Vec<LaneStats> {
        let blank = LaneStats { peer: Some(self.endpoint), ..LaneStats::default() };
        match self.stream() {
            Some(stream) => stream.lane_stats(&blank, reactor),
            None if self.is_open() => {
                vec![LaneStats { name: self.session.lane.clone(), is_up: true, ..blank }]
            }
            None => Vec::new(),
        }
    }
}

/// What one lane has carried. A message counts, with its whole payload, from the moment that it starts.
///
/// Where a peer has several lanes, a message may be spread over all of them. It then counts on the peer's first
/// lane, and `wire_sent` and `wire_received` tell each lane's share.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneStats {
    /// The local resource, such as `shm/memory` or `tcp/eth0`.
    pub name: String,
    /// The peer. `None` stands for all the lanes of this name that have ended.
    pub peer: Option<Endpoint>,
    /// Messages, replies, accesses and answers sent.
    pub messages_sent: u64,
    /// Their payload bytes.
    pub bytes_sent: u64,
    /// Messages, replies, accesses and answers received.
    pub messages_received: u64,
    /// Their payload bytes.
    pub bytes_received: u64,
    /// Messages that were announced, and whose payload waited for the receiver.
    pub rendezvous: u64,
    /// Messages that were received with one copy, straight from the sender's buffer.
    pub single_copies: u64,
    /// How often a broken connection was replaced.
    pub reconnects: u64,
    /// The bytes of frames and RDMA writes that this network lane was given, also those that it took over from another.
    pub wire_sent: u64,
    /// The bytes of frames and RDMA reads that came on this network lane.
    pub wire_received: u64,
    /// UDP packets whose data had to be sent again.
    pub lost_packets: u64,
    /// How often the lane has gone down.
    pub failures: u64,
    /// Whether it is open and not down.
    pub is_up: bool,
    /// For UDP, the longest IP packet that the path is known to carry. Only bulk makes a lane look for it.
    pub mtu: Option<usize>,
    /// For verbs, the work of the adapter.
    pub rdma: Option<RdmaWork>,
}

impl LaneStats {
    /// Adds the counters of a lane that has ended.
    pub(crate) fn absorb(&mut self, mut lane: Self) {
        for ((_, total), (_, part)) in self.sums().into_iter().zip(lane.sums()) {
            *total = total.wrapping_add(*part);
        }
        self.rdma = lane.rdma.map(|work| work.plus(self.rdma.unwrap_or_default()));
        (self.name, self.mtu) = (lane.name, self.mtu.max(lane.mtu));
    }

    /// The counters that add up, with their names.
    pub(crate) fn sums(&mut self) -> [(&'static str, &mut u64); 11] {
        [
            ("messages_sent", &mut self.messages_sent),
            ("bytes_sent", &mut self.bytes_sent),
            ("messages_received", &mut self.messages_received),
            ("bytes_received", &mut self.bytes_received),
            ("rendezvous", &mut self.rendezvous),
            ("single_copies", &mut self.single_copies),
            ("reconnects", &mut self.reconnects),
            ("wire_sent", &mut self.wire_sent),
            ("wire_received", &mut self.wire_received),
            ("lost_packets", &mut self.lost_packets),
            ("failures", &mut self.failures),
        ]
    }
}

impl fmt::Display for LaneStats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "lane={}", self.name)?;
        self.clone().sums().iter().try_for_each(|(name, sum)| write!(out, " {name}={sum}"))?;
        self.mtu.map_or(Ok(()), |mtu| write!(out, " mtu={mtu}"))?;
        self.rdma.map_or(Ok(()), |work| write!(out, " {work}"))
    }
}

/// Packets, and encrypted records, that were dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// They belonged to no flow, or to one that has ended.
    pub stray: u64,
    /// They were too old to tell whether they had come before.
    pub stale: u64,
    /// They had come before.
    pub repeated: u64,
    /// They failed their authentication, came from the wrong address, or said something impossible.
    pub forged: u64,
}

impl Drops {
    pub(super) fn count(&mut self, why: Dropped) {
        *match why {
            Dropped::Stray => &mut self.stray,
            Dropped::Stale => &mut self.stale,
            Dropped::Repeated => &mut self.repeated,
            Dropped::Forged => &mut self.forged,
        } += 1;
    }
}

impl fmt::Display for Drops {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stray, stale, repeated, forged } = self;
        write!(out, "stray={stray} stale={stale} repeated={repeated} forged={forged}")
    }
}

/// A lane has gone down, or has come back. No message is lost, repeated or reordered by either.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneChange {
    /// The peer that the lane leads to.
    pub peer: Endpoint,
    /// The local resource, such as `tcp/eth0`.
    pub lane: String,
    /// The other end's address.
    pub remote: String,
    /// Whether the lane is in use again.
    pub is_up: bool,
    /// What happened, in words.
    pub reason: String,
}

impl fmt::Display for LaneChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_up { "up" } else { "down" };
        write!(out, "{} -> {} is {state}: {}", self.lane, self.remote, self.reason)
    }
}
