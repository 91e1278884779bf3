//! The owner's time inside the engine, and how it waits there: spin, then yield, then sleep.

use std::{
    os::fd::AsFd,
    panic,
    time::{Duration, Instant},
};

use super::worker::{OwnerState, Worker};
use crate::{
    error::{Error, Result},
    handover::{DUE, Inside, Key, MAIL},
    message::Status,
    os::{self, poller::sleep_on},
    protocol::{Engine, OpId, Task, TaskBody},
};

/// The clock is read once in this many turns.
const TURNS_PER_LOOK: u32 = 32;
/// A wait that stays busy polls the sockets at least once in this many turns, which also wakes peers that it waits for.
const BUSY_TURNS_PER_POLL: u32 = 256;
/// Between two idle turns, the rings are looked at this often.
const LINGER: u32 = 8;
/// A wait this long is no quick answer from another core, so others may want this one.
const YIELD_AFTER: Duration = Duration::from_micros(40);
/// A yield that takes longer has let another thread run.
const SLOW_YIELD: Duration = Duration::from_micros(3);
/// A yield that takes longer has given a whole time slice to a thread that computes.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// For so long after that, waits sleep where they would yield: a sleeper that is woken gets the core back at once.
const LONG_YIELD: Duration = Duration::from_millis(100);
/// While sleeps keep ending soon, the spin grows to at most so many times its setting.
const MAX_STRETCH: u32 = 16;
/// So many quick yields in a row show that the core is ours again.
const CROWDED: u32 = 16;

pub struct EngineGuard<'a> {
    pub engine: Inside<'a, Engine>,
    pub owner_state: &'a mut OwnerState,
}

impl Worker {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn enter(&mut self) -> Result<EngineGuard<'_>> {
        enter(&mut self.key, &mut self.owner_state)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn enter<'a>(key: &'a mut Key<Engine>, owner_state: &'a mut OwnerState) -> Result<EngineGuard<'a>> {
    let Some((engine, signals)) = key.enter() else { return Err(Error::forked()) };
    let mut guard = EngineGuard { engine, owner_state };
    if signals != 0 {
        enter_with_signals(&mut guard.engine, guard.owner_state, signals)?;
    }
    Ok(guard)
}

#[cold]
#[inline(never)]
fn enter_with_signals(engine: &mut Engine, owner_state: &mut OwnerState, signals: u32) -> Result<()> {
    engine.poison_error().map_or(Ok(()), Err)?;
    handle_signals(engine, owner_state, signals);
    Ok(())
}

#[cold]
#[inline(never)]
fn handle_signals(engine: &mut Engine, owner_state: &mut OwnerState, signals: u32) {
    if signals & MAIL != 0 {
        owner_state.shared.deliver_mail(engine);
        owner_state.handlers.run_deferred_drops(engine);
    }
    if signals & DUE != 0 {
        engine.attend();
    }
}

impl Drop for EngineGuard<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.engine.needs_review() {
            leave_slowly(&mut self.engine, self.owner_state);
        }
    }
}

#[cold]
#[inline(never)]
fn leave_slowly(engine: &mut Engine, owner_state: &OwnerState) {
    engine.review_pending_work();
    // Only a call that finds a signal looks for the poison.
    if engine.poison_error().is_some() {
        owner_state.shared.gate.signal(DUE);
    }
}

/// Why a wait looks at its condition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPhase {
    AfterProgress,
    /// Some time has passed without news.
    Pause,
    /// The wait is about to sleep.
    BeforeSleep,
}

impl EngineGuard<'_> {
    /// One turn of the engine, with the user's callbacks. True if anything happened.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self) -> bool {
        let has_moved = self.engine.progress(&mut self.owner_state.handlers);
        if !self.engine.notices.is_empty() || self.owner_state.handlers.panic.is_some() {
            self.owner_state.handlers.deliver_notices(&mut self.engine);
            if let Some(payload) = self.owner_state.handlers.panic.take() {
                panic::resume_unwind(payload);
            }
            return true;
        }
        has_moved
    }

    /// For the start of a wait. A program whose waits all end at once would otherwise never run its handlers.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_owed_turn(&mut self) {
        if self.engine.owes_turn() {
            self.take_extra_turn();
        }
    }

    #[cold]
    #[inline(never)]
    fn take_extra_turn(&mut self) {
        self.engine.begin_owed_turn();
        // A shared worker has a driver for this.
        if self.owner_state.handlers.deferred_drops.is_none() {
            self.progress();
        }
    }

    /// Between two busy turns. The next one polls the sockets if anything is due there.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stay_responsive(&mut self, turns: u32) {
        let signals = self.engine.take_signals();
        if signals & MAIL != 0 {
            handle_signals(&mut self.engine, self.owner_state, MAIL);
        }
        if signals != 0 || turns.is_multiple_of(BUSY_TURNS_PER_POLL) {
            self.engine.expect_events();
        }
    }

    /// A turn for a caller that is likely to loop. Looking again at once would slow the peer that is writing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> bool {
        self.progress() || {
            std::hint::spin_loop();
            false
        }
    }

    /// How long a direct receive may spin on the rings.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn spins(&self) -> u32 {
        if self.owner_state.crowded == 0 { self.owner_state.spins } else { 0 }
    }

    /// Makes progress until `check` gives a value, or gives `None` at the deadline.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        check: impl FnMut(&mut Engine, WaitPhase) -> Option<T>,
    ) -> Option<T> {
        self.take_owed_turn();
        self.take_turns_until(timeout, check)
    }

    /// As [`wait_until`](Self::wait_until), for a caller that has just taken a turn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_turns_until<T>(
        &mut self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine, WaitPhase) -> Option<T>,
    ) -> Option<T> {
        if let Some(value) = check(&mut self.engine, WaitPhase::AfterProgress) {
            return Some(value);
        }
        let deadline = timeout.and_then(|timeout| os::now().checked_add(timeout));
        let (mut turns, mut idle_since) = (0u32, None);
        loop {
            turns = turns.wrapping_add(1);
            let has_moved = self.progress();
            let mut phase = WaitPhase::AfterProgress;
            if has_moved {
                idle_since = None;
            } else if self.owner_state.crowded != 0
                || self.owner_state.spins == 0
                || turns.is_multiple_of(TURNS_PER_LOOK)
            {
                phase = self.pause(&mut idle_since);
            } else {
                self.engine.linger(LINGER);
                continue;
            }
            if let Some(value) = check(&mut self.engine, phase) {
                return Some(value);
            }
            if deadline.is_some_and(|deadline| os::now() >= deadline) {
                // What lies ready in the sockets counts as having come in time.
                self.engine.attend();
                self.progress();
                return check(&mut self.engine, WaitPhase::AfterProgress);
            }
            if has_moved {
                self.stay_responsive(turns);
            } else if phase == WaitPhase::BeforeSleep {
                self.sleep(deadline);
                if let Some(value) = check(&mut self.engine, WaitPhase::AfterProgress) {
                    return Some(value);
                }
            }
        }
    }

    #[inline(never)]
    fn pause(&mut self, idle_since: &mut Option<Instant>) -> WaitPhase {
        let signals = self.engine.take_signals();
        if signals != 0 {
            handle_signals(&mut self.engine, self.owner_state, signals);
            // That may have left work for handlers, so another turn must come before any sleep.
            return WaitPhase::AfterProgress;
        }
        let now = os::now();
        let idle = now - *idle_since.get_or_insert(now);
        if idle >= self.owner_state.spin * self.owner_state.stretch {
            return WaitPhase::BeforeSleep;
        }
        if self.owner_state.no_yield_until > now {
            self.owner_state.crowded = 0;
            return if idle >= YIELD_AFTER / 2 { WaitPhase::BeforeSleep } else { WaitPhase::Pause };
        }
        if self.owner_state.crowded != 0 || idle >= YIELD_AFTER {
            self.yield_core(now);
        }
        WaitPhase::Pause
    }

    /// Lets another thread run, and learns whether any wanted to.
    pub fn yield_core(&mut self, now: Instant) {
        let before = os::thread::preemptions();
        os::thread::yield_now();
        let away = os::now() - now;
        let was_slow = away > SLOW_YIELD && os::thread::preemptions() != before;
        if was_slow && away > LOST_SLICE {
            self.owner_state.no_yield_until = now + away + LONG_YIELD;
        }
        self.owner_state.crowded =
            if was_slow { CROWDED } else { self.owner_state.crowded.saturating_sub(1) };
        if was_slow {
            self.engine.expect_events();
        }
    }

    #[inline(never)]
    fn sleep(&mut self, deadline: Option<Instant>) {
        if !self.engine.notices.is_empty() || !self.engine.arm(true) {
            return;
        }
        let shared = &self.owner_state.shared;
        let start = os::now();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(start));
        if sleep_on([shared.wake_fd.as_fd(), shared.poller.as_fd()], timeout)[0] {
            shared.wake_fd.clear();
        }
        // Where waking takes longer than the spin, two peers would otherwise put each other to sleep for ever.
        let (now, owner_state) = (os::now(), &mut *self.owner_state);
        let was_short = now - start < owner_state.spin * MAX_STRETCH
            && owner_state.crowded == 0
            && deadline.is_none_or(|deadline| now < deadline);
        owner_state.stretch = if was_short { MAX_STRETCH.min(owner_state.stretch * 2) } else { 1 };
    }

    /// Waits until an operation is done. It is not collected.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_for(&mut self, op: OpId) {
        self.wait_until(None, |engine, phase| {
            if phase == WaitPhase::BeforeSleep {
                engine.release_buffer(op);
            }
            engine.is_done(op).then_some(())
        });
    }

    /// Waits for an operation on a borrowed buffer. If a callback panics, the engine lets go of it first.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_borrowed(&mut self, op: OpId) {
        struct Borrow<'t, 'a>(&'t mut EngineGuard<'a>, OpId);
        impl Drop for Borrow<'_, '_> {
            fn drop(&mut self) {
                self.0.engine.abandon(self.1);
            }
        }
        let borrow = Borrow(self, op);
        borrow.0.wait_for(op);
        std::mem::forget(borrow);
    }

    /// Runs a task to its end.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[allow(unsafe_code)]
    pub fn run_task(&mut self, task: &mut impl Task, timeout: Option<Duration>) -> Result<()> {
        // The owed turn comes second, as a callback that panics in it must not leave the task unstarted.
        if let Some(result) = self.engine.guarded(|engine| task.advance(engine, true)) {
            self.take_owed_turn();
            return result.map(drop);
        }
        // SAFETY: the operation ends before the borrow does.
        let op = self.engine.start_task(unsafe { TaskBody::lent(task) }, timeout);
        self.finish_borrowed(op).map(drop)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn finish_borrowed(&mut self, op: OpId) -> Result<Status> {
        self.wait_borrowed(op);
        self.engine.collect(op)
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
