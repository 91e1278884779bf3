//! The messages that have passed between a worker and one peer.

use crate::link::LaneStats;

#[derive(Clone, Copy, Default)]
pub struct Counters {
    messages_sent: u64,
    bytes_sent: u64,
    messages_received: u64,
    bytes_received: u64,
    rendezvous: u64,
    single_copies: u64,
}

impl Counters {
    pub fn messages_sent(&self) -> u64 {
        self.messages_sent
    }

    pub fn messages_received(&self) -> u64 {
        self.messages_received
    }

    #[inline(always)]
    pub fn count_sent(&mut self, messages: usize, bytes: usize) {
        self.messages_sent += messages as u64;
        self.bytes_sent = self.bytes_sent.wrapping_add(bytes as u64);
    }

    #[inline(always)]
    pub fn count_received(&mut self, messages: usize, bytes: usize) {
        self.messages_received += messages as u64;
        self.bytes_received = self.bytes_received.wrapping_add(bytes as u64);
    }

    #[inline(always)]
    pub fn count_access(&mut self, is_put: bool, len: usize) {
        if is_put { self.count_sent(1, len) } else { self.count_received(1, len) }
    }

    pub fn count_rendezvous(&mut self) {
        self.rendezvous += 1;
    }

    pub fn count_single_copy(&mut self) {
        self.single_copies += 1;
    }

    /// Messages belong to no one lane, so a peer's first lane shows them.
    pub fn add_to(self, mut lanes: Vec<LaneStats>) -> Vec<LaneStats> {
        if let Some(first) = lanes.first_mut() {
            (first.messages_sent, first.bytes_sent) = (self.messages_sent, self.bytes_sent);
            (first.messages_received, first.bytes_received) = (self.messages_received, self.bytes_received);
            (first.rendezvous, first.single_copies) = (self.rendezvous, self.single_copies);
        }
        lanes
    }
}
