//! Counters.

use std::fmt;

use super::{Engine, peer::Peer};
use crate::message::Endpoint;

#[derive(Clone, Copy, Default)]
pub struct Counters {
    messages_sent: u64,
    bytes_sent: u64,
    messages_received: u64,
    bytes_received: u64,
    pub rendezvous: u64,
    pub reconnects: u64,
}

impl Counters {
    #[inline(always)]
    pub fn count_sent(&mut self, len: usize) {
        self.messages_sent += 1;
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
}

impl LaneStats {
    fn add(&mut self, counters: &Counters) {
        self.messages_sent += counters.messages_sent;
        self.bytes_sent = self.bytes_sent.wrapping_add(counters.bytes_sent);
        self.messages_received += counters.messages_received;
        self.bytes_received = self.bytes_received.wrapping_add(counters.bytes_received);
        self.rendezvous += counters.rendezvous;
        self.reconnects += counters.reconnects;
    }
}

impl fmt::Display for LaneStats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            messages_sent,
            bytes_sent,
            messages_received,
            bytes_received,
            rendezvous,
            reconnects,
            ..
        } = self;
        write!(
            out,
            "lane={name} messages_sent={messages_sent} bytes_sent={bytes_sent} messages_received={messages_received} \
             bytes_received={bytes_received} rendezvous={rendezvous} reconnects={reconnects}"
        )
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
}

impl Engine {
    pub fn stats(&self) -> Stats {
        let of_peer = |(_, peer): (usize, &Peer)| {
            let mut lane = LaneStats {
                name: peer.session.lane.clone(),
                peer: Some(peer.endpoint),
                ..LaneStats::default()
            };
            lane.add(&peer.counters);
            (peer.session.epoch != 0).then_some(lane)
        };
        let promised: usize = self.peers.iter().map(|(_, peer)| peer.grant.left).sum();
        Stats {
            lanes: self
                .peers
                .iter()
                .filter_map(of_peer)
                .chain(self.retired_lanes.values().cloned())
                .collect(),
            posted_receives: self.posted.len(),
            unmatched_messages: self.unmatched.len(),
            unmatched_bytes: self.site.config.unmatched_budget.0.saturating_sub(self.pool + promised),
            strangers: self.switchboard.strangers,
        }
    }

    pub(super) fn retire_counters(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        if peer.session.epoch != 0 {
            let name = &peer.session.lane;
            let sum = self
                .retired_lanes
                .entry(name.clone())
                .or_insert_with(|| LaneStats { name: name.clone(), ..LaneStats::default() });
            sum.add(&std::mem::take(&mut peer.counters));
        }
    }
}
