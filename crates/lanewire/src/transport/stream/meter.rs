//! Estimates a lane's delivery rate and round-trip time, from which striping predicts arrival times.

use std::time::{Duration, Instant};

/// With fewer bytes in flight, a sample would measure latency and not bandwidth.
pub const BULK: usize = 8 << 10;
const SAMPLE: Duration = Duration::from_millis(5);
/// The cap on the initial rate, in bytes per second. It is low because devices overstate their speed, and
/// bytes handed to a slow lane cannot be taken back.
const FIRST_GUESS: u64 = 50_000_000;
/// A lane is given this many seconds of data, so that it stays busy while either side is descheduled.
const HORIZON: f64 = 0.010;
const LEAST_LOAD: usize = 256 << 10;

pub struct Meter {
    /// In bytes per second.
    rate: f64,
    /// The minimum seen, in seconds.
    round_trip: f64,
    in_flight: usize,
    last_event: Instant,
    sample: (usize, Duration),
}

impl Meter {
    pub fn new(now: Instant, nominal_rate: u64, round_trip: Duration) -> Self {
        let (rate, round_trip) = (nominal_rate.clamp(1, FIRST_GUESS) as f64, round_trip.as_secs_f64());
        Self { rate, round_trip, in_flight: 0, last_event: now, sample: Default::default() }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_secs_f64(self.round_trip)
    }

    pub fn on_sent(&mut self, now: Instant, len: usize) {
        if self.in_flight < BULK {
            self.last_event = now;
        }
        self.in_flight += len;
    }

    /// `sent_at` is when the newest of these bytes were sent.
    pub fn on_delivered(&mut self, now: Instant, len: usize, sent_at: Instant) {
        self.round_trip = self.round_trip.min((now - sent_at).as_secs_f64());
        if self.in_flight >= BULK {
            self.sample = (self.sample.0 + len, self.sample.1 + (now - self.last_event));
        }
        (self.in_flight, self.last_event) = (self.in_flight.saturating_sub(len), now);
        if self.sample.1 >= SAMPLE && self.sample.0 >= BULK {
            let (bytes, time) = std::mem::take(&mut self.sample);
            self.rate += (bytes as f64 / time.as_secs_f64() - self.rate) / 4.0;
        }
    }

    /// Drops the current sample, as time in which the lane was down says nothing of its rate.
    pub fn restart(&mut self) {
        (self.in_flight, self.sample) = Default::default();
    }

    /// Seconds until `len` more bytes would have arrived.
    pub fn arrival(&self, len: usize) -> f64 {
        (self.in_flight + len) as f64 / self.rate + self.round_trip / 2.0
    }

    /// The stripe size: about what the lane carries in a millisecond.
    pub fn stripe(&self) -> usize {
        ((self.rate / 1000.0) as usize).clamp(16 << 10, 256 << 10)
    }

    pub fn is_full(&self) -> bool {
        self.in_flight >= LEAST_LOAD.max((self.rate * (HORIZON + 4.0 * self.round_trip)) as usize)
    }
}
