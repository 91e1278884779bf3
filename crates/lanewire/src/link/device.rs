//! The capability to map a peer's device memory, and the polling of copies on a device.

use std::time::{Duration, Instant};

use super::{Link, Reactor, Review};
use crate::{os, transport::shm::single_copy::SingleCopyMode};

/// A device has no descriptor to sleep on. It is polled in every turn for so long, and then at that interval.
const SPIN: Duration = Duration::from_millis(1);
const INTERVAL: Duration = Duration::from_micros(200);

impl Link {
    pub fn why_no_device_mapping(&mut self, reactor: &Reactor) -> Option<&'static str> {
        let is_loopback = self.is_loopback();
        Some(match self.start_single_copy(reactor) {
            None if is_loopback => "the worker sends it to itself",
            None => "the peer is not reached by shared memory",
            // A mapping opens a whole allocation.
            Some(single_copy) if !single_copy.may_pass => "the peer belongs to another user",
            Some(_) if reactor.local.config.single_copy == SingleCopyMode::Off => {
                "LANEWIRE_SINGLE_COPY is off"
            }
            Some(_) => return None,
        })
    }

    /// Keeps for `explain` how device memory last travelled.
    pub fn note_device_way(&mut self, way: &str) {
        way.clone_into(self.session.explanation.device_memory.get_or_insert_default());
    }

    pub fn note_staging(&mut self, why: &str) {
        self.note_device_way(&format!(
            "the last long payload was staged through pinned host memory, as {why}"
        ));
    }
}

impl Reactor {
    /// Makes sure of another turn soon, for work on a device that has been awaited since then.
    pub fn poll_device_again(&mut self, since: Instant) {
        if os::now() - since < SPIN {
            self.note_activity();
        } else {
            self.timers.review_after(Review::Device, || INTERVAL);
        }
    }
}
