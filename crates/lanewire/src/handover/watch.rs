//! When the service thread steps in for one worker. A state machine, with no clock of its own.

use std::time::{Duration, Instant};

use super::ProgressTarget;

/// How long the owner has to deal with work itself.
const GRACE: Duration = Duration::from_millis(1);
/// An owner that keeps doing so is looked at less and less often, down to once in this time.
const LONGEST_REST: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Listening,
    /// The owner has been told of work, and has until then.
    Warned(Instant),
    Resting(Instant),
}

pub struct Watch {
    phase: Phase,
    rest: Duration,
}

impl Watch {
    pub fn new() -> Self {
        Self { phase: Phase::Listening, rest: GRACE }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Listening => None,
            Phase::Warned(at) | Phase::Resting(at) => Some(at),
        }
    }

    /// `is_ready` says that the worker's descriptor has fired. True if it is to be listened to again.
    pub fn step(&mut self, target: &dyn ProgressTarget, is_ready: bool, now: Instant) -> bool {
        match self.phase {
            Phase::Warned(at) if now < at => false,
            Phase::Warned(_) if target.is_warned() && target.visit() => self.listen(target, now),
            Phase::Warned(_) if !target.requests_service() => {
                self.phase = Phase::Resting(now + self.rest);
                self.rest = LONGEST_REST.min(self.rest * 2);
                false
            }
            // A warning that still stands means that the owner has not called since the last visit.
            Phase::Listening if is_ready && target.is_warned() && target.visit() => self.listen(target, now),
            _ if is_ready || target.requests_service() => {
                self.warn(target, now);
                false
            }
            Phase::Resting(at) if now >= at => {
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
        (self.phase, self.rest) = (Phase::Listening, GRACE);
        // The visit ended with work in hand, so the next follows at once.
        if target.requests_service() {
            self.phase = Phase::Warned(now);
        }
        true
    }
}
