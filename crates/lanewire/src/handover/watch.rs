//! Decides when the service thread drives one worker. It is a state machine with no clock of its own.

use std::time::{Duration, Instant};

use super::ProgressTarget;

/// How long the owner has to deal with work itself.
const GRACE: Duration = Duration::from_millis(1);
/// While the owner keeps doing its own work, the service thread backs off exponentially, up to this interval.
const MAX_BACKOFF: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Waiting for the worker's descriptor or for a service request.
    Listening,
    /// The owner has been signalled that work is due, and has until this time to do it.
    Warned(Instant),
    /// The owner is active, so the descriptor is ignored until this time.
    BackingOff(Instant),
}

/// The service thread's state for one worker.
pub struct Watch {
    phase: Phase,
    backoff: Duration,
}

impl Watch {
    pub fn new() -> Self {
        Self { phase: Phase::Listening, backoff: GRACE }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Listening => None,
            Phase::Warned(at) | Phase::BackingOff(at) => Some(at),
        }
    }

    /// `is_ready` says that the worker's descriptor has fired. Returns true if the one-shot descriptor must
    /// be re-armed.
    pub fn step(&mut self, target: &dyn ProgressTarget, is_ready: bool, now: Instant) -> bool {
        match self.phase {
            Phase::Warned(at) if now < at => false,
            Phase::Warned(_) if target.is_warned() && target.visit() => self.listen(target, now),
            Phase::Warned(_) if !target.requests_service() => {
                self.phase = Phase::BackingOff(now + self.backoff);
                self.backoff = MAX_BACKOFF.min(self.backoff * 2);
                false
            }
            // If the signal is still raised, the owner has made no call since the last visit, so it gets no
            // grace period.
            Phase::Listening if is_ready && target.is_warned() && target.visit() => self.listen(target, now),
            _ if is_ready || target.requests_service() => {
                self.warn(target, now);
                false
            }
            Phase::BackingOff(at) if now >= at => {
                self.phase = Phase::Listening;
                true
            }
            _ => false,
        }
    }

    fn warn(&mut self, target: &dyn ProgressTarget, now: Instant) {
        target.warn();
        self.phase = Phase::Warned(now + GRACE);
    }

    fn listen(&mut self, target: &dyn ProgressTarget, now: Instant) -> bool {
        (self.phase, self.backoff) = (Phase::Listening, GRACE);
        // The visit left work undone, so the next one follows at once.
        if target.requests_service() {
            self.phase = Phase::Warned(now);
        }
        true
    }
}
