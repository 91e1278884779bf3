//! One turn of the engine: write what waits, read what has come, run handlers and tasks, and end lost sessions.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{Engine, Host};
use crate::{
    link::{self, Timer},
    os,
};

/// How long a turn runs handlers, and how long waits may end without running any. The service thread signals the
/// timer's expiry, so the check costs each handler one load, and neither path reads the clock.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// Lists of peers, by slot, which keep the cost of a turn independent of the number of idle ones.
pub struct Schedule {
    /// The peers whose progress this worker waits for, and when they were last checked.
    pub awaited: Vec<usize>,
    pub woken_at: Instant,
    /// The peers whose active messages are ready for their handlers, and the peers whose handlers are paused.
    pub inboxes: VecDeque<usize>,
    pub paused: Vec<usize>,
    /// Whether the next wait must take a turn, even if it could end without one.
    pub owes_turn: bool,
    has_handlers: bool,
    /// Whether the timer of a time slice is set, and otherwise the last turn that ran a handler.
    is_in_slice: bool,
    handled_in: u64,
    pub is_watching_transfers: bool,
    /// Whether the owner may be asleep outside the library, on the worker's descriptor.
    pub is_armed: bool,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            awaited: Vec::new(),
            woken_at: os::now(),
            inboxes: VecDeque::new(),
            paused: Vec::new(),
            owes_turn: false,
            has_handlers: false,
            is_in_slice: false,
            handled_in: 0,
            is_watching_transfers: false,
            is_armed: false,
        }
    }
}

impl Engine {
    /// Does what can be done without waiting, and says whether there was anything.
    #[inline]
    pub fn progress<H: Host>(&mut self, host: &mut H) -> bool {
        self.guarded(
            #[inline(always)]
            |engine| engine.take_turn(host),
        )
    }

    #[inline(always)]
    fn take_turn<H: Host>(&mut self, host: &mut H) -> bool {
        let before = self.reactor.activity;
        self.reactor.turns += 1;
        if !self.reactor.writers().is_empty() {
            self.pump_all();
        }
        link::poll(self, host, before);
        if H::RUNS && self.schedule.inboxes.len() | self.schedule.paused.len() != 0 {
            self.run_inboxes(host);
        }
        if !self.tasks.is_empty() {
            self.run_tasks(H::RUNS);
        }
        if !self.reactor.writers().is_empty() && self.reactor.activity != before {
            self.pump_all();
        }
        if self.reactor.has_events() {
            self.handle_link_events();
        }
        self.reactor.activity != before
    }

    /// A turn that polls every descriptor and runs no handler: for the service thread, and for an owner that it has
    /// signalled.
    pub fn progress_without_handlers(&mut self) -> bool {
        self.guarded(Self::take_thorough_turn)
    }

    fn take_thorough_turn(&mut self) -> bool {
        let before = self.reactor.activity;
        self.reactor.turns += 1;
        link::poll_all(self);
        self.run_tasks(false);
        self.pump_all();
        self.wake_stalled_peers(false);
        self.handle_link_events();
        self.schedule.owes_turn |= !self.notices.is_empty() || !self.schedule.inboxes.is_empty();
        self.reactor.service.needs_review = true;
        self.reactor.activity != before
    }

    pub(super) fn run_due_timers(&mut self) {
        let now = os::now();
        if !self.reactor.timers.is_due(now) {
            return;
        }
        let judges_peers = |timer| matches!(timer, Timer::Op(_) | Timer::StalledTransfers | Timer::Credit);
        let with_polled = self.reactor.timers.due(now).any(judges_peers);
        link::drain_before_timers(self, with_polled);
        self.run_tasks(false);
        while let Some(timer) = self.reactor.timers.pop_due(now) {
            match timer {
                Timer::Op(index) => self.expire(index),
                Timer::Link(timer) => link::on_timer(self, timer, now),
                Timer::Review => self.review_tasks(),
                Timer::Credit => self.sweep_credit(),
                Timer::CallWindows => self.review_call_windows(),
                Timer::StalledTransfers => self.check_stalled_transfers(),
                Timer::Slice => self.end_slice(),
            }
        }
    }

    /// From now on, waits take a turn once in each time slice, so that no handler starves.
    pub fn expect_handlers(&mut self) {
        (self.schedule.has_handlers, self.schedule.owes_turn) = (true, true);
    }

    #[inline(always)]
    pub fn owes_turn(&self) -> bool {
        self.schedule.owes_turn
    }

    /// For a wait that is about to take its mandatory turn.
    pub fn begin_owed_turn(&mut self) {
        self.schedule.owes_turn = false;
        if self.schedule.has_handlers {
            self.begin_slice();
        }
    }

    /// Called after each handler. A turn that runs more than one gets a time slice.
    #[inline(always)]
    pub(super) fn limit_turn(&mut self) {
        let (schedule, turn) = (&mut self.schedule, self.reactor.turns);
        if !schedule.is_in_slice && std::mem::replace(&mut schedule.handled_in, turn) == turn {
            self.begin_slice();
        }
    }

    #[cold]
    fn begin_slice(&mut self) {
        if !std::mem::replace(&mut self.schedule.is_in_slice, true) {
            self.reactor.timers.add(os::now() + TIME_SLICE, Timer::Slice);
        }
    }

    fn end_slice(&mut self) {
        (self.schedule.is_in_slice, self.schedule.owes_turn) = (false, true);
        self.reactor.rotate_polled();
    }

    /// Whether reading the polled links is all that a turn would do.
    #[inline(always)]
    pub(super) fn may_skip_turn(&mut self) -> bool {
        self.reactor.may_skip_turn(self.schedule.inboxes.len())
    }

    /// Spins briefly on a polled link if there is no other work. That sees a frame sooner than whole turns would.
    #[inline(always)]
    pub fn poll_briefly(&mut self, spins: u32) {
        if self.tasks.is_empty()
            && self.may_skip_turn()
            && let Some(slot) = self.reactor.next_polled(&mut self.peers, spins)
        {
            if !self.peers[slot].link.await_frame(spins) {
                self.reactor.count_idle_spins(spins);
            }
        } else if !self.reactor.has_slow_turns() {
            std::hint::spin_loop();
        }
    }

    pub(super) fn schedule_inbox(&mut self, slot: usize) {
        self.reactor.activity += 1;
        if !std::mem::replace(&mut self.peers[slot].listed.inbox, true) {
            self.schedule.inboxes.push_back(slot);
        }
    }
}
