//! What a worker remembers for `lanewire status`: since when its operations wait, and its last events.
//!
//! Starting an operation reads no clock. Instead the worker looks its operations over where it makes a system call anyway:
//! after asking the poller, and before it sleeps. So every age is a lower bound.

use std::{
    collections::VecDeque,
    fmt::Display,
    time::{Duration, Instant},
};

use super::ops::{OpId, Ops};
use crate::{message::Pattern, os};

const MAX_EVENTS: usize = 16;
/// Each record of the table delays the next look by this much, which keeps the looks under a thousandth of the time.
const INTERVAL_PER_OP: Duration = Duration::from_micros(4);
/// A table this short is looked over before every sleep.
const FEW_OPS: usize = 64;
/// An owner that has polled this recently still counts as polling, though it may have lost its core.
const POLLING: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct History {
    /// By index, the operation that was last seen there, and when it was first seen.
    first_seen: Vec<(OpId, Instant)>,
    looked_at: Option<Instant>,
    /// A sum that changes whenever an operation begins or ends, and when it was last seen to.
    turnover: u64,
    changed_at: Option<Instant>,
    /// Whether the service thread is in the engine, and when the owner was last seen there.
    pub is_visited: bool,
    owner_seen_at: Option<Instant>,
    /// The pattern of a probe that has found nothing since the last look.
    pub failed_probe: Option<Pattern>,
    /// A probe that keeps failing, with the times of the first and the last look that saw it.
    probing: Option<(Pattern, Instant, Instant)>,
    /// While the owner waits for the other ranks to join: the size of the job, or 0 if that is not known, and since when.
    pub joining: Option<(u32, Instant)>,
    events: VecDeque<(Instant, String)>,
}

impl History {
    #[cold]
    pub fn record(&mut self, event: impl Display) {
        let text = event.to_string();
        // One loss fails many operations.
        if self.events.back().is_some_and(|(_, last)| *last == text) {
            self.events.pop_back();
        }
        self.events.drain(..usize::from(self.events.len() == MAX_EVENTS));
        self.events.push_back((os::now(), text));
    }

    pub fn events(&self) -> impl Iterator<Item = &(Instant, String)> {
        self.events.iter()
    }

    #[inline(never)]
    pub fn look_if_due(&mut self, ops: &Ops, will_sleep: bool) {
        let (now, len) = (os::now(), ops.indexes().len());
        // Only a loop that polls without a break comes here often.
        self.owner_seen_at = if self.is_visited { self.owner_seen_at } else { Some(now) };
        let is_due = |last| now - last >= INTERVAL_PER_OP * len.max(FEW_OPS) as u32;
        if (will_sleep && len <= FEW_OPS) || self.looked_at.is_none_or(is_due) {
            self.look(ops, now, true);
        }
    }

    /// Without `counts`, what has changed since the last look is taken for the work of a status query.
    pub fn look(&mut self, ops: &Ops, now: Instant, counts: bool) {
        self.first_seen.resize(ops.indexes().len(), (OpId(0), now));
        let mut turnover = 0u64;
        for (index, seen) in self.first_seen.iter_mut().enumerate() {
            let id = ops.id(index);
            let is_pending = ops.is_pending(id);
            turnover = turnover.wrapping_add(id.0).wrapping_add(is_pending.into());
            if is_pending && seen.0 != id {
                *seen = (id, now);
            }
        }
        if (std::mem::replace(&mut self.turnover, turnover) != turnover && counts)
            || self.changed_at.is_none()
        {
            self.changed_at = Some(now);
        }
        if let Some(pattern) = self.failed_probe.take() {
            let same = self.probing.filter(|it| it.0 == pattern && Some(it.1) >= self.changed_at);
            self.probing = Some((pattern, same.map_or(now, |it| it.1), now));
        }
        self.looked_at = Some(now);
    }

    /// For a probe that has found its message.
    #[inline]
    pub fn end_probe(&mut self) {
        (self.failed_probe, self.probing) = (None, None);
    }

    /// The probe that the owner repeats, and since when.
    pub fn probe(&self, now: Instant) -> Option<(Pattern, Instant)> {
        self.probing.filter(|it| now - it.2 < POLLING && it.1 != it.2).map(|it| (it.0, it.1))
    }

    /// For an operation that was pending at the last look.
    pub fn first_seen(&self, index: usize) -> Instant {
        self.first_seen[index].1
    }

    pub fn quiet_for(&self, now: Instant) -> Duration {
        now - self.changed_at.unwrap_or(now)
    }

    pub fn is_owner_present(&self, now: Instant) -> bool {
        self.owner_seen_at.is_some_and(|at| now - at < POLLING)
    }
}
