//! The shared memory that the rings which one worker writes may hold together.
//!
//! Rings take pages as they need them, and keep them for as long as no other ring runs short, so a steady
//! program pays no page faults. A ring that gets no more pages makes its laps shorter. It always gets those for
//! one frame, so no ring waits for another. A shortage asks for a *review*, which divides the budget anew.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::{area::MAX_PAGES, half::Half};
use crate::os::poller::EventFd;

/// A little under 4 MiB, as a few pages cannot be given back. That is six whole rings.
const TOTAL_PAGES: usize = (3968 << 10) / Half::PAGE;
/// However many rings take their control pages out of the total, this much is left for slots and blocks.
const LEAST_PAGES: usize = (2 << 20) / Half::PAGE;
const FEW_RINGS: usize = 8;
/// An area counts as busy unless another has more than this many times its traffic.
const BUSY_RATIO: u64 = 8;

/// One thread at a time uses it. The fields are atomic only because every ring holds a reference.
pub struct PageBudget {
    rings: AtomicUsize,
    /// The resident pages of slots and blocks.
    held: AtomicUsize,
    is_short: AtomicBool,
    wake_fd: Arc<EventFd>,
}

impl PageBudget {
    /// `wake_fd` is notified when a review is needed.
    pub fn new(wake_fd: Arc<EventFd>) -> Arc<Self> {
        Arc::new(Self { rings: 0.into(), held: 0.into(), is_short: false.into(), wake_fd })
    }

    fn limit(&self) -> usize {
        TOTAL_PAGES.saturating_sub(self.rings.load(Relaxed) * Half::CONTROL_PAGES).max(LEAST_PAGES)
    }

    pub(super) fn add_ring(&self) {
        self.rings.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_ring(&self, pages: usize) {
        self.rings.fetch_sub(1, Relaxed);
        self.refund(pages);
    }

    pub(super) fn has_few_rings(&self) -> bool {
        self.rings.load(Relaxed) <= FEW_RINGS
    }

    pub(super) fn room(&self) -> usize {
        self.limit().saturating_sub(self.held.load(Relaxed))
    }

    /// While half of the budget is free, rings grow even if they were never full, as longer laps are faster.
    pub(super) fn is_ample(&self) -> bool {
        self.room() >= self.limit() / 2
    }

    pub fn is_overdrawn(&self) -> bool {
        self.held.load(Relaxed) > self.limit()
    }

    pub(super) fn charge(&self, pages: usize) {
        self.held.fetch_add(pages, Relaxed);
        if self.is_overdrawn() {
            self.report_shortage();
        }
    }

    pub(super) fn refund(&self, pages: usize) {
        self.held.fetch_sub(pages, Relaxed);
    }

    pub(super) fn report_shortage(&self) {
        if !self.is_short.swap(true, Relaxed) {
            self.wake_fd.notify();
        }
    }

    pub fn needs_review(&self) -> bool {
        self.is_short.load(Relaxed)
    }

    pub fn put_off_review(&self) {
        self.is_short.store(false, Relaxed);
    }

    /// Divides the budget among the parts of all rings. Each gets the least that it needs. The busy parts share
    /// the rest equally, up to what they can use. What they leave goes to the quiet ones, and then to the idle.
    pub fn review(&self, rings: &[[Demand; 3]]) -> Vec<[Share; 3]> {
        self.is_short.store(false, Relaxed);
        let demands = rings.as_flattened();
        let busiest = demands.iter().map(|demand| demand.traffic).max().unwrap_or(0);
        let class = |demand: &Demand| match demand.traffic {
            0 => Class::Idle,
            traffic if traffic < busiest / BUSY_RATIO => Class::Quiet,
            _ => Class::Busy,
        };
        let mut left = self.limit().saturating_sub(demands.iter().map(|demand| demand.least).sum());
        let levels = [Class::Busy, Class::Quiet, Class::Idle].map(|served| {
            let members = || demands.iter().filter(|demand| class(demand) == served);
            let cost = |level| members().map(|demand| demand.at(level) - demand.least).sum::<usize>();
            let candidates: [usize; MAX_PAGES] = std::array::from_fn(|index| index + 1);
            let level = candidates.partition_point(|&level| cost(level) <= left);
            left -= cost(level);
            level
        });
        let share = |demand: Demand| {
            let kept = demand.at(levels[class(&demand) as usize]);
            // A part that is idle now may be busy before the next review.
            let grows_as = if class(&demand) == Class::Quiet { Class::Quiet } else { Class::Busy };
            Share { kept, allowed: kept.max(levels[grows_as as usize]) }
        };
        rings.iter().map(|ring| ring.map(share)).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Busy,
    Quiet,
    Idle,
}

/// What one part of a ring asks for, in pages.
#[derive(Clone, Copy)]
pub struct Demand {
    pub(super) traffic: u64,
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Demand {
    pub fn is_idle(&self) -> bool {
        self.traffic == 0
    }

    /// What the part gets if its class gets `level` pages each.
    fn at(&self, level: usize) -> usize {
        level.clamp(self.least, self.most)
    }
}

/// What a review gives to one part of a ring, in pages.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub(super) kept: usize,
    /// How far it may grow while the budget has room.
    pub(super) allowed: usize,
}
