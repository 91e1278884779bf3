//! Message counters per peer, and the statistics that a worker reports.

use super::{Engine, peer::Peer};
use crate::link::{Drops, LaneStats, Reactor};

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

    /// Counts the bytes of a put by RDMA. The frame that updates its counter is counted as the message.
    pub fn count_rdma_bytes(&mut self, len: usize) {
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
    fn lane_stats(&self, reactor: &Reactor) -> Vec<LaneStats> {
        let mut all = self.link.lane_stats(reactor);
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
        let open = self.peers.iter().flat_map(|(_, peer)| peer.lane_stats(&self.reactor));
        Stats {
            lanes: open.chain(self.retired_lanes.values().cloned()).collect(),
            posted_receives: self.posted.len(),
            unmatched_messages: self.unmatched.len(),
            unmatched_bytes: self.local.config.unmatched_budget.0.saturating_sub(self.pool + promised),
            strangers: self.reactor.strangers(),
            drops: self.reactor.drops(),
        }
    }

    pub(super) fn retire_counters(&mut self, slot: usize) {
        for lane in self.peers[slot].lane_stats(&self.reactor) {
            self.retired_lanes.entry(lane.name.clone()).or_default().absorb(lane);
        }
        self.peers[slot].counters = Counters::default();
    }
}
