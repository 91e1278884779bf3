//! Exponential backoff for a shm path that was refused. A pair keeps its first lane permanently, so a
//! transient refusal, such as too many descriptors in flight, must not leave it on TCP.

use std::time::{Duration, Instant};

use crate::{
    error::ErrorKind,
    os,
    wireup::{
        handshake_socket::{Fault, RetryOutlook},
        manager::Identity,
    },
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The number of retries after refusals that are not known to be transient. They take about half a second.
const DOUBTFUL_TRIES: u32 = 8;

pub struct Backoff {
    pause: Duration,
    doubtful_tries: u32,
    until: Instant,
}

impl Backoff {
    pub fn new(own: &Identity, now: Instant) -> Self {
        // The last tenth is left for committing to a TCP path that has answered, as the peer drops that
        // handshake when the timeout expires.
        let until = now + own.local.config.connect_timeout.mul_f32(0.9);
        Self { pause: FIRST_PAUSE, doubtful_tries: 0, until }
    }

    /// `None` if the path is to be given up.
    pub fn next_try(&mut self, own: &Identity, fault: &Fault, now: Instant) -> Option<Instant> {
        let is_limit = fault.kind == ErrorKind::Limit;
        let may_retry = if fault.is_transient || (is_limit && own.has_many_handshakes()) {
            true
        } else {
            self.doubtful_tries += 1;
            (is_limit || fault.outlook == RetryOutlook::Doubtful) && self.doubtful_tries <= DOUBTFUL_TRIES
        };
        if !may_retry || now >= self.until {
            return None;
        }
        // Jitter keeps dials that were refused together from retrying together.
        let [jitter] = os::random().unwrap_or([0]);
        let at = now + self.pause / 2 + self.pause * u32::from(jitter) / 256;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Some(at.min(self.until))
    }
}
