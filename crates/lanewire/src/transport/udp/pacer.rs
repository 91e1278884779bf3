//! Spreads a window's packets over the round trip, so that a long path's queues need not hold a whole window at once.

use std::time::{Duration, Instant};

use super::congestion::Cubic;

/// A burst holds the packets of this much time, as a flow's timer may fire a millisecond late.
const BURST_TIME: Duration = Duration::from_millis(2);
const LEAST_BURST: f64 = 10.0;

/// A token bucket, counted in packets.
pub struct Pacer {
    tokens: f64,
    refilled_at: Instant,
    /// Packets per second.
    rate: f64,
    /// The round trip that the kernel measured in the handshake.
    path: Duration,
}

impl Pacer {
    /// Whether a path is long enough for pacing. On a shorter one, a single burst would hold the whole window.
    pub fn suits(round_trip: Duration) -> bool {
        round_trip >= BURST_TIME
    }

    pub fn new(now: Instant, congestion: &Cubic, path: Duration) -> Self {
        Self { tokens: LEAST_BURST, refilled_at: now, rate: congestion.pacing_rate(path), path }
    }

    /// How many packets may leave now.
    pub fn allowance(&self) -> usize {
        self.tokens as usize
    }

    pub fn refill(&mut self, now: Instant) {
        let earned = (now - self.refilled_at).as_secs_f64() * self.rate;
        let burst = LEAST_BURST.max(BURST_TIME.as_secs_f64() * self.rate);
        (self.tokens, self.refilled_at) = (burst.min(self.tokens + earned), now.max(self.refilled_at));
    }

    pub fn set_rate(&mut self, now: Instant, congestion: &Cubic, round_trip: Duration) {
        self.refill(now);
        // A pause of either process inflates the estimate for a while, which must not throttle the flow.
        self.rate = congestion.pacing_rate(round_trip.min(2 * self.path));
    }

    #[inline(never)]
    pub fn on_sent(&mut self, now: Instant) {
        self.refill(now);
        self.tokens = (self.tokens - 1.0).max(0.0);
    }

    /// When to [`refill`](Self::refill), if no packet may leave now.
    #[inline(never)]
    pub fn deadline(&self) -> Option<Instant> {
        // Waiting for two tokens makes sure of one, however the time is rounded.
        (self.tokens < 1.0)
            .then(|| self.refilled_at + Duration::from_secs_f64((2.0 - self.tokens) / self.rate))
    }
}
