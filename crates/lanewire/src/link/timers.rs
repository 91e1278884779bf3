//! A worker's deadlines, behind one timerfd in its poller.

use std::{
    collections::BTreeSet,
    io, mem,
    time::{Duration, Instant},
};

use crate::{
    os::{
        self,
        poller::{Interest, Poller, TimerFd},
    },
    wireup::Token,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The timeout of the operation with this index.
    Op(usize),
    Link(LinkTimer),
    Review(Review),
}

/// The protocol's timers, of which at most one of each kind is set.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Review {
    /// Tasks check whether they have waited long.
    Tasks,
    /// The credit of idle senders is recalled.
    Credit,
    CallWindows,
    /// Receives from any source may have matched a sender that has stalled.
    StalledTransfers,
    /// Only causes a turn, which polls the work on a device.
    Device,
    /// A time slice for handlers ends.
    Slice,
}

/// The timers that links set, with the slot of their peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkTimer {
    /// A peer that has no connection is dialled again, or given up.
    Outage(usize),
    Flows(usize),
    Rails(usize),
    Health,
    Verbs(usize),
    /// Stopped queue pairs may be due to be destroyed.
    Adapters,
    /// Only wakes the worker, which then checks its rings before it sleeps again.
    RecheckRings,
    /// The budget for the rings' memory is divided anew.
    ReviewRings,
}

impl From<LinkTimer> for Timer {
    fn from(timer: LinkTimer) -> Self {
        Self::Link(timer)
    }
}

pub struct Timers {
    pending: BTreeSet<(Instant, Timer)>,
    /// Which reviews are among them.
    reviews: [bool; Review::Slice as usize + 1],
    timer_fd: TimerFd,
    set_for: Option<Instant>,
}

impl Timers {
    pub(super) fn new(poller: &Poller) -> io::Result<Self> {
        let timer_fd = TimerFd::new()?;
        poller.add(&timer_fd, Token::Timer.bits(), Interest::Read)?;
        Ok(Self { pending: BTreeSet::new(), reviews: Default::default(), timer_fd, set_for: None })
    }

    pub fn add(&mut self, at: Instant, timer: impl Into<Timer>) {
        self.pending.insert((at, timer.into()));
        self.fire_by(at);
    }

    #[inline(always)]
    pub fn is_set(&self, review: Review) -> bool {
        self.reviews[review as usize]
    }

    /// Sets a review's timer, unless it is set already.
    #[inline]
    pub fn review_after(&mut self, review: Review, delay: impl FnOnce() -> Duration) {
        if !mem::replace(&mut self.reviews[review as usize], true) {
            self.add(os::now() + delay(), Timer::Review(review));
        }
    }

    /// The timerfd is left as it is: firing once in vain costs less than a system call for each operation.
    pub fn remove(&mut self, at: Instant, timer: impl Into<Timer>) {
        self.pending.remove(&(at, timer.into()));
    }

    pub fn due(&self, now: Instant) -> impl Iterator<Item = Timer> {
        self.pending.iter().take_while(move |&&(at, _)| at <= now).map(|&(_, timer)| timer)
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.pending.first().is_some_and(|&(at, _)| at <= now)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        let (_, timer) = self.is_due(now).then(|| self.pending.pop_first())??;
        if let Timer::Review(review) = timer {
            self.reviews[review as usize] = false;
        }
        Some(timer)
    }

    /// For a reactor that reads the clock itself for now. [`arm_for_first`](Self::arm_for_first) ends that.
    pub(super) fn add_unarmed(&mut self, at: Instant, timer: LinkTimer) {
        self.pending.insert((at, timer.into()));
    }

    /// Sets the timerfd for the first timer that needs it.
    pub(super) fn arm_for_first(&mut self, needs_it: impl Fn(Timer) -> bool) {
        if let Some(&(at, _)) = self.pending.iter().find(|&&(_, timer)| needs_it(timer)) {
            self.fire_by(at);
        }
    }

    pub(super) fn fire_by(&mut self, at: Instant) {
        if self.set_for.is_none_or(|set_for| at < set_for) {
            self.set_for = Some(at);
            self.timer_fd.set(Some(at.saturating_duration_since(os::now())));
        }
    }

    pub(super) fn disarm(&mut self) {
        self.timer_fd.set(None);
        self.set_for = None;
    }

    pub(super) fn clear(&mut self) {
        self.pending.clear();
        self.disarm();
    }
}
