//! The timers that a worker's rings need: one to review their memory, and one to check them again after a
//! request for a wake-up that an update may have crossed. An idle worker has neither.

use std::{
    hint, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use slab::Slab;

use super::{Link, Outlet, Reactor, timers::LinkTimer};
use crate::{
    os::{self, poller::EventFd},
    transport::shm::{self, PageBudget, WakeRequest},
};

/// A store leaves its core's store buffer within microseconds, even if its thread is preempted or stopped.
const STORE_IS_VISIBLE: Duration = Duration::from_millis(1);
/// About a microsecond, in which nearly every such store arrives. The timer then finds nothing.
const SPINS_FOR_STORE: u32 = 32;
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// Pages move to busier rings only after 16 times the budget has been written, so that their faults cost little
/// however slowly the program runs. It also keeps the peers that an all-to-all has served from counting as idle.
const PAGES_PER_REVIEW: u64 = 1 << 14;

pub struct RingUpkeep {
    budget: Arc<PageBudget>,
    is_review_set: bool,
    /// The pages that all rings had written when their traffic last aged.
    aged_at: u64,
    /// Whether the budget is overdrawn by pages that peers have yet to read. They wake this side when they do.
    awaits_readers: bool,
    /// The time of the latest timer that checks the rings again.
    recheck_at: Option<Instant>,
}

impl RingUpkeep {
    pub fn new(wake_fd: Arc<EventFd>) -> Self {
        let budget = PageBudget::new(wake_fd);
        Self { budget, is_review_set: false, aged_at: 0, awaits_readers: false, recheck_at: None }
    }

    pub fn budget(&self) -> Arc<PageBudget> {
        self.budget.clone()
    }
}

impl Link {
    fn ring_writer(&mut self) -> Option<&mut shm::Writer> {
        if let Outlet::Ring(ring) = &mut self.outlet { Some(ring) } else { None }
    }
}

impl Reactor {
    /// Follows requests for wake-ups, before the rings are checked. If one was unfenced, a timer makes the poller
    /// readable once more. Whoever sleeps on that checks the rings before it sleeps again.
    pub(super) fn secure(&mut self, request: WakeRequest) {
        if request != WakeRequest::Unfenced {
            return;
        }
        let earliest = os::now() + STORE_IS_VISIBLE;
        if self.rings.recheck_at < Some(earliest) {
            // It is set later than it must be, so that it serves the next requests too.
            let at = *self.rings.recheck_at.insert(earliest + STORE_IS_VISIBLE);
            self.timers.add(at, LinkTimer::RecheckRings);
        }
        (0..SPINS_FOR_STORE).for_each(|_| hint::spin_loop());
    }

    /// Must follow each time that the eventfd is cleared or seen readable, as the budget notifies it.
    pub(super) fn review_rings_if_short(&mut self) {
        if self.rings.budget.needs_review() {
            self.review_rings_soon();
        }
    }

    /// For a wake-up from a ring's peer, which may have freed pages.
    pub(super) fn review_rings_if_awaited(&mut self) {
        if self.rings.awaits_readers {
            self.review_rings_soon();
        }
    }

    fn review_rings_soon(&mut self) {
        if !mem::replace(&mut self.rings.is_review_set, true) {
            self.timers.add(os::now() + REVIEW_INTERVAL, LinkTimer::ReviewRings);
        }
    }

    /// Divides the budget anew, and gives the pages that rings have beyond their shares back to the kernel.
    pub(super) fn review_rings<P: AsMut<Link>>(&mut self, peers: &mut Slab<P>) {
        self.rings.is_review_set = false;
        let mut rings: Vec<_> = peers.iter_mut().filter_map(|(_, it)| it.as_mut().ring_writer()).collect();
        let written: u64 = rings.iter().map(|ring| ring.pages_written()).sum();
        let is_overdrawn = self.rings.budget.is_overdrawn();
        // An overdraft that the last review could not end lasts until some rings count as idle.
        let is_lasting = mem::take(&mut self.rings.awaits_readers) && is_overdrawn;
        let ages = is_lasting || written.abs_diff(self.rings.aged_at) >= PAGES_PER_REVIEW;
        if ages {
            self.rings.aged_at = written;
        } else if !is_overdrawn {
            return self.rings.budget.put_off_review();
        }
        let demands: Vec<_> = rings.iter_mut().map(|ring| ring.demands(ages)).collect();
        let mut shares = self.rings.budget.review(&demands).into_iter();
        rings.retain_mut(|ring| shares.next().is_some_and(|shares| ring.shrink_to(shares)));
        self.rings.awaits_readers = self.rings.budget.is_overdrawn();
        if !self.rings.awaits_readers {
            return;
        }
        let request = rings.iter().map(|ring| ring.wake_on_space()).fold(WakeRequest::Standing, Ord::max);
        self.secure(request);
        // Pages may have been freed just before a new request. Traffic that has ended counts for a few reviews more.
        if request != WakeRequest::Standing || !demands.as_flattened().iter().all(|it| it.is_idle()) {
            self.review_rings_soon();
        }
    }
}
