//! Counters.

use std::fmt;

use super::{Engine, peer::Peer};
use crate::{
    message::Endpoint,
    transport::{
        Outlet,
        stream::LaneId,
        udp::{Dropped, Link},
        verbs::RdmaWork,
    },
};

#[derive(Clone, Copy, Default)]
pub struct Counters {
    messages_sent: u64,
    bytes_sent: u64,
    messages_received: u64,
    bytes_received: u64,
    pub rendezvous: u64,
}

impl Counters {
    #[inline(always)]
    pub fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
        self.bytes_sent = self.bytes_sent.wrapping_add(len as u64);
    }

    pub fn messages_sent(&self) -> u64 {
        self.messages_sent
    }

    pub fn messages_received(&self) -> u64 {
        self.messages_received
    }

    /// Counts the bytes of a message that is yet to be counted without them.
    pub fn count_moved(&mut self, len: usize) {
        self.bytes_sent = self.bytes_sent.wrapping_add(len as u64);
    }

    #[inline(always)]
    pub fn count(&mut self, is_sent: bool, len: usize) {
        if is_sent { self.count_sent(len) } else { self.count_received(len) }
    }

    #[inline(always)]
    pub fn count_received(&mut self, len: usize) {
        self.count_all_received(1, len);
    }

    #[inline(always)]
    pub fn count_all_received(&mut self, messages: usize, len: usize) {
        self.messages_received += messages as u64;
        self.bytes_received = self.bytes_received.wrapping_add(len as u64);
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
    /// The counters that add up, with their names.
    fn sums(&mut self) -> [(&'static str, &mut u64); 10] {
        [
            ("messages_sent", &mut self.messages_sent),
            ("bytes_sent", &mut self.bytes_sent),
            ("messages_received", &mut self.messages_received),
            ("bytes_received", &mut self.bytes_received),
            ("rendezvous", &mut self.rendezvous),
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

/// A worker's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Each open lane, and then the sums of those that have ended.
    pub lanes: Vec<LaneStats>,
    /// Receives that wait for a message.
    pub posted_receives: usize,
    /// Messages that wait for a receive.
    pub unmatched_messages: usize,
    /// The part of the unmatched budget that waiting messages take.
    pub unmatched_bytes: usize,
    /// Connections that were dropped before they had proved the secret.
    pub strangers: u64,
    /// What came from the network and was not taken.
    pub drops: Drops,
}

impl Peer {
    fn lane_stats(&self, verbs: Vec<LaneStats>) -> Vec<LaneStats> {
        let blank = LaneStats { peer: Some(self.endpoint), ..LaneStats::default() };
        let mut all = match &self.outlet {
            Outlet::Absent => return Vec::new(),
            Outlet::Ring(_) => vec![LaneStats { name: self.session.lane.clone(), is_up: true, ..blank }],
            Outlet::Stream(writer) => {
                let lanes = writer.lanes.iter().enumerate().map(|(index, lane)| (LaneId(index), lane));
                // A flow that has only ever stood by is left out.
                let stands_by = |id: LaneId| id.is_udp() && writer.lanes[LaneId::tcp(id.rail()).0].may_carry;
                let used = lanes.filter(|&(id, lane)| {
                    lane.may_carry && (!stands_by(id) || lane.totals.sent + lane.totals.received != 0)
                });
                let stats = used.map(|(id, lane)| LaneStats {
                    name: self.session.rails.known[id.rail()].lane_name(id),
                    is_up: !lane.is_down(),
                    reconnects: lane.totals.reconnects,
                    wire_sent: lane.totals.sent,
                    wire_received: lane.totals.received,
                    lost_packets: lane.totals.losses
                        + lane.link().map_or(0, |link| link.flow.recovery.losses),
                    failures: lane.totals.failures,
                    mtu: lane.link().map(Link::mtu),
                    ..blank.clone()
                });
                verbs.into_iter().chain(stats).collect()
            }
        };
        if let Some(first) = all.first_mut() {
            let Counters { messages_sent, bytes_sent, messages_received, bytes_received, rendezvous } =
                self.counters;
            *first = LaneStats {
                messages_sent,
                bytes_sent,
                messages_received,
                bytes_received,
                rendezvous,
                ..first.clone()
            };
        }
        all
    }
}

impl Engine {
    pub fn stats(&self) -> Stats {
        let promised: usize = self.peers.iter().map(|(_, peer)| peer.grant.left).sum();
        let open = self.peers.iter().flat_map(|(slot, peer)| peer.lane_stats(self.verbs_stats(slot)));
        Stats {
            lanes: open.chain(self.retired_lanes.values().cloned()).collect(),
            posted_receives: self.posted.len(),
            unmatched_messages: self.unmatched.len(),
            unmatched_bytes: self.local.config.unmatched_budget.0.saturating_sub(self.pool + promised),
            strangers: self.manager.strangers,
            drops: self.drops,
        }
    }

    pub(super) fn retire_counters(&mut self, slot: usize) {
        for mut lane in self.peers[slot].lane_stats(self.verbs_stats(slot)) {
            let total = self.retired_lanes.entry(lane.name.clone()).or_default();
            for ((_, total), (_, part)) in total.sums().into_iter().zip(lane.sums()) {
                *total = total.wrapping_add(*part);
            }
            total.rdma = lane.rdma.map(|work| work.plus(total.rdma.unwrap_or_default()));
            (total.name, total.mtu) = (lane.name, total.mtu.max(lane.mtu));
        }
        self.peers[slot].counters = Counters::default();
    }
}
