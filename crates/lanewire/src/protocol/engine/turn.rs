//! One turn of the engine: write what waits, read what has come, run handlers and tasks, and end lost sessions. Between
//! turns, the owner sleeps or hands progress over to the service thread.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use super::{Engine, Host, conditions, handlers, tasks};
use crate::{
    link::{self, NoHandlers, Review, Timer},
    os,
    protocol::core::Core,
};

/// The longest that the service thread works for one worker before it looks at the others.
const VISIT: Duration = Duration::from_millis(1);

impl Engine {
    /// Does what can be done without waiting, and says whether there was anything.
    #[inline(always)]
    pub fn progress(&mut self, host: &mut impl Host) -> bool {
        match self.plan_short_turn() {
            Some(slot) => self.take_short_turn(slot, host, 0),
            None => self.take_full_turn(host),
        }
    }

    /// As [`progress`](Self::progress), for a caller that has found a short turn not to be enough.
    #[inline(never)]
    pub fn take_full_turn(&mut self, host: &mut impl Host) -> bool {
        self.guarded(
            #[inline(always)]
            |engine| {
                let before = engine.core.reactor.begin_turn();
                if !engine.core.reactor.writers().is_empty() {
                    engine.pump_all();
                }
                link::poll(engine, host, before);
                engine.end_turn(host, before)
            },
        )
    }

    /// All of a turn that comes after reading. `before` is the activity at its start. True if anything has happened.
    #[inline(always)]
    pub(super) fn end_turn<H: Host>(&mut self, host: &mut H, before: u64) -> bool {
        if H::RUNS && self.active.has_work() {
            handlers::run_inboxes(self, host);
        }
        if self.core.has_tasks() {
            self.run_tasks(H::RUNS);
        }
        if !self.core.reactor.writers().is_empty() && self.core.reactor.activity() != before {
            self.pump_all();
        }
        if self.core.reactor.has_events() {
            self.handle_link_events();
        }
        self.allow_short_turns();
        self.core.reactor.activity() != before
    }

    /// A turn that polls every descriptor and runs no handler: for the service thread, and for an owner that it has
    /// signalled.
    pub fn progress_without_handlers(&mut self) -> bool {
        self.guarded(|engine| {
            let before = engine.core.reactor.begin_turn();
            link::poll_all(engine);
            engine.run_tasks(false);
            engine.pump_all();
            engine.wake_awaited_peers(false);
            engine.handle_link_events();
            engine.active.review_paused(&mut engine.core);
            if !engine.core.notices.is_empty() || engine.active.ready() != 0 {
                engine.slice.require_turn();
            }
            engine.core.reactor.service.set_review(true);
            engine.core.reactor.activity() != before
        })
    }

    #[inline(never)]
    pub fn pump_all(&mut self) {
        let mut at = 0;
        while let Some(&slot) = self.core.reactor.writers().get(at) {
            if self.guarded(|engine| engine.outbound[slot].pump(&mut engine.core)) {
                at += 1;
            } else {
                self.core.reactor.finish_write(at);
            }
        }
    }

    #[inline(never)]
    fn run_tasks(&mut self, is_owner: bool) {
        self.advance_single_copies();
        self.tagged.resume_deferred(&mut self.core, &mut self.inbound);
        self.read_group_control();
        self.watches.poll(&mut self.core);
        conditions::check(self);
        self.copies.advance(&mut self.core, &mut self.outbound);
        tasks::advance_all(self, is_owner);
    }

    pub(super) fn run_due_timers(&mut self) {
        let now = os::now();
        if !self.core.reactor.timers.is_due(now) {
            return;
        }
        let judges_peers =
            |timer| matches!(timer, Timer::Op(_) | Timer::Review(Review::StalledTransfers | Review::Credit));
        let with_polled = self.core.reactor.timers.due(now).any(judges_peers);
        link::drain_before_timers(self, with_polled);
        self.run_tasks(false);
        while let Some(timer) = self.core.reactor.timers.pop_due(now) {
            let core = &mut self.core;
            match timer {
                Timer::Op(index) => self.expire(index),
                Timer::Link(timer) => link::on_timer(self, timer, now),
                Timer::Review(Review::Tasks) => self.tasks.review(core),
                Timer::Review(Review::Credit) => core.budget.sweep(&mut core.peers, &mut core.reactor),
                Timer::Review(Review::CallWindows) => self.active.review_call_windows(core),
                Timer::Review(Review::StalledTransfers) => {
                    self.tagged.check_stalled_transfers(core, &mut self.inbound)
                }
                Timer::Review(Review::Device) => {}
                Timer::Review(Review::Slice) => {
                    self.slice.require_turn();
                    core.reactor.rotate_polled();
                }
            }
        }
    }

    /// Whether reading the polled links is all that a turn would do.
    #[inline(always)]
    pub(super) fn may_skip_turn(&mut self) -> bool {
        self.core.reactor.may_skip_turn(self.active.ready())
    }

    /// Spins briefly on a polled link if there is no other work. That sees a frame sooner than whole turns would.
    #[inline(always)]
    pub fn poll_briefly(&mut self, spins: u32) {
        if !self.core.has_tasks()
            && self.may_skip_turn()
            && let Some(slot) = self.core.reactor.next_polled(&mut self.core.peers, spins)
        {
            if self.core.peers[slot].link.await_oldest(spins).is_none() {
                self.core.reactor.count_idle_spins(spins);
            }
        } else if !self.core.reactor.has_slow_turns() {
            std::hint::spin_loop();
        }
    }

    fn review_offers(&mut self, is_last_check: bool) {
        let mut at = 0;
        while let Some(slot) = self.core.wakeups.slot_at(at) {
            self.outbound[slot].review_offers(&mut self.core, is_last_check);
            at += 1;
        }
    }

    pub(super) fn wake_awaited_peers(&mut self, is_last_check: bool) {
        self.review_offers(is_last_check);
        let Core { wakeups, peers, .. } = &mut self.core;
        wakeups.check(peers, is_last_check, |peer| self.outbound[peer.endpoint.slot()].awaits(peer));
    }

    /// Arranges for the worker's descriptor to become readable when there is work. False if there is some
    /// already. New messages count as work only with `for_frames`.
    pub fn arm(&mut self, for_frames: bool) -> bool {
        self.guarded(|engine| {
            let (before, for_frames) =
                (engine.core.reactor.activity(), for_frames || engine.core.has_tasks());
            link::wake_on_input(engine);
            engine.watches.wake_on_change(&engine.core);
            engine.active.wake_on_permits(&mut engine.core);
            engine.run_tasks(false);
            engine.review_offers(true);
            if !link::prepare_to_sleep(engine, for_frames) {
                return false;
            }
            engine.pump_all();
            if engine.core.reactor.activity() != before || engine.core.reactor.has_events() {
                return false;
            }
            engine.core.reactor.wake_on_room(&mut engine.core.peers);
            engine.wake_awaited_peers(true);
            engine.core.reactor.service.withdraw();
            engine.core.history.look_if_due(&engine.core.ops, true);
            true
        })
    }

    /// For an owner that has slept inside the library, and now polls again.
    pub fn stay_awake(&mut self) {
        self.core.reactor.stay_awake(&mut self.core.peers);
    }

    /// Says that the owner, having armed the worker, now sleeps outside the library, or no longer does.
    pub fn set_armed(&mut self, is_armed: bool) {
        self.is_armed = is_armed;
        if is_armed {
            self.core.reactor.service.set_review(false);
        }
    }

    /// For an owner that leaves the library, if the service request needs a review.
    pub fn review_pending_work(&mut self) {
        let (has_tasks, Core { wakeups, peers, reactor, .. }) = (self.core.has_tasks(), &mut self.core);
        wakeups.retain(peers, |peer| self.outbound[peer.endpoint.slot()].awaits(peer));
        let has_work =
            !reactor.writers().is_empty() || !wakeups.is_empty() || reactor.has_events() || has_tasks;
        reactor.service.set_needed(has_work);
        reactor.service.set_review(self.is_poisoned);
    }

    /// The service thread's turn. True if the owner sleeps and now has something to see.
    pub fn visit(&mut self, must_leave: impl Fn() -> bool) -> bool {
        // The thread serves other workers too, so a panic ends here. The owner hears of it from its next call.
        let work = || !self.is_poisoned && self.guarded(|engine| engine.work_for_owner(must_leave));
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(true)
    }

    fn work_for_owner(&mut self, must_leave: impl Fn() -> bool) -> bool {
        let (before, start) = (self.core.reactor.activity(), os::now());
        while (self.progress_without_handlers() | self.drain_busy_links()) || !self.arm(self.is_armed) {
            if must_leave() || os::now() - start > VISIT {
                self.core.reactor.service.raise();
                break;
            }
        }
        self.core.reactor.activity() != before && mem::take(&mut self.is_armed)
    }

    /// Reads the polled links that a transfer, a plan or a sleeping owner waits on. Others keep their messages, which the
    /// owner then takes with one copy fewer.
    fn drain_busy_links(&mut self) -> bool {
        let (before, mut at) = (self.core.reactor.activity(), 0);
        while let Some(&slot) = self.core.reactor.polled_links().get(at) {
            let peer = &self.core.peers[slot];
            if self.is_armed
                || self.core.has_tasks()
                || self.outbound[slot].awaits(peer)
                || peer.link.is_loopback()
            {
                link::drain_polled(self, slot, &mut NoHandlers, None);
            }
            at += 1;
        }
        self.core.reactor.activity() != before
    }
}
