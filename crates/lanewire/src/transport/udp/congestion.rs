//! Congestion control: CUBIC, as in RFC 9438, counted in packets.

use std::time::{Duration, Instant};

const INITIAL: f64 = 32.0;
/// The minimum window. With a smaller one, most losses would be detected by a timeout and not by the
/// acknowledgement of later packets.
const LEAST: f64 = 10.0;
const BETA: f64 = 0.7;
const C: f64 = 0.4;
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone)]
pub struct Cubic {
    window: f64,
    threshold: f64,
    /// The window at which the curve flattens (`W_max`).
    plateau: f64,
    /// The window before the last loss (`cwnd_prior`).
    prior: f64,
    /// The window that Reno would have by now (`W_est`).
    estimate: f64,
    /// When the curve started, and how many seconds it takes to reach the plateau.
    curve: Option<(Instant, f64)>,
}

impl Cubic {
    pub fn new() -> Self {
        Self { window: INITIAL, threshold: f64::MAX, plateau: 0.0, prior: 0.0, estimate: 0.0, curve: None }
    }

    #[inline]
    pub fn window(&self) -> f64 {
        self.window
    }

    /// Packets per second. It exceeds a window in each round trip, so that pacing never keeps the window from growing.
    pub fn pacing_rate(&self, round_trip: Duration) -> f64 {
        (if self.window < self.threshold { 2.0 } else { 1.25 }) * self.window / round_trip.as_secs_f64()
    }

    /// Whether a cut would shrink the window in full.
    pub fn can_yield(&self) -> bool {
        self.window * BETA >= LEAST
    }

    pub fn on_acknowledged(&mut self, now: Instant, packets: f64, round_trip: Duration) {
        if self.window < self.threshold {
            self.window += packets;
            return;
        }
        let (start, k) = *self.curve.get_or_insert_with(|| (now, ((self.plateau - self.window) / C).cbrt()));
        let cubic = |seconds: f64| C * (seconds - k).powi(3) + self.plateau;
        let elapsed = (now - start).as_secs_f64();
        self.estimate += if self.estimate < self.prior { ALPHA } else { 1.0 } * packets / self.window;
        if cubic(elapsed) < self.estimate {
            self.window = self.window.max(self.estimate);
        } else {
            let target = cubic(elapsed + round_trip.as_secs_f64()).clamp(self.window, 1.5 * self.window);
            self.window += (target - self.window) * (packets / self.window).min(1.0);
        }
    }

    /// Restarts the curve, as time in which the flow was application-limited must not count.
    pub fn on_underuse(&mut self) {
        self.curve = None;
    }

    pub fn on_loss(&mut self) {
        // Fast convergence: a flow whose share is shrinking releases bandwidth sooner.
        self.plateau =
            if self.window < self.plateau { self.window * (1.0 + BETA) / 2.0 } else { self.window };
        self.prior = self.window;
        self.window = LEAST.max(self.window * BETA);
        (self.threshold, self.estimate, self.curve) = (self.window, self.window, None);
    }
}
