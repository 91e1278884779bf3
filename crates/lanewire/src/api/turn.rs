//! The owner's time inside the engine, and how it waits there: spin, then yield, then sleep.

use std::{
    os::fd::AsFd,
    panic,
    time::{Duration, Instant},
};

use super::worker::{Side, Worker};
use crate::{
    error::{Error, Result},
    handover::{DUE, Inside, Key, MAIL},
    message::Status,
    os::{self, poller::sleep_on},
    protocol::{Engine, OpId, Task, Work},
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
const HOGGED: Duration = Duration::from_millis(100);
/// While sleeps keep ending soon, the spin grows to at most so many times its setting.
const MAX_STRETCH: u32 = 16;
/// So many quick yields in a row show that the core is ours again.
const CROWDED: u32 = 16;

pub struct Turn<'a> {
    pub engine: Inside<'a, Engine>,
    pub side: &'a mut Side,
}

impl Worker {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn enter(&mut self) -> Result<Turn<'_>> {
        enter(&mut self.key, &mut self.side)
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn enter<'a>(key: &'a mut Key<Engine>, side: &'a mut Side) -> Result<Turn<'a>> {
    let Some((engine, signals)) = key.enter() else { return Err(Error::forked()) };
    let mut turn = Turn { engine, side };
    if signals != 0 {
        enter_with_signals(&mut turn.engine, turn.side, signals)?;
    }
    Ok(turn)
}

#[cold]
#[inline(never)]
fn enter_with_signals(engine: &mut Engine, side: &mut Side, signals: u32) -> Result<()> {
    engine.poison_error().map_or(Ok(()), Err)?;
    handle_signals(engine, side, signals);
    Ok(())
}

#[cold]
#[inline(never)]
fn handle_signals(engine: &mut Engine, side: &mut Side, signals: u32) {
    if signals & MAIL != 0 {
        side.shared.deliver_mail(engine);
        side.handlers.sweep_litter(engine);
    }
    if signals & DUE != 0 {
        engine.attend();
    }
}

impl Drop for Turn<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.engine.needs_review() {
            leave_slowly(&mut self.engine, self.side);
        }
    }
}

#[cold]
#[inline(never)]
fn leave_slowly(engine: &mut Engine, side: &Side) {
    engine.review_debts();
    // Only a call that finds a signal looks for the poison.
    if engine.poison_error().is_some() {
        side.shared.gate.signal(DUE);
    }
}

/// Why a wait looks at its condition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cue {
    News,
    /// Some time has passed without news.
    Pause,
    /// The wait is about to sleep.
    Bedtime,
}

impl Turn<'_> {
    /// One turn of the engine, with the user's callbacks. True if anything happened.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self) -> bool {
        let has_moved = self.engine.progress(&mut self.side.handlers);
        if !self.engine.notices.is_empty() || self.side.handlers.panic.is_some() {
            self.side.handlers.deliver_notices(&mut self.engine);
            if let Some(payload) = self.side.handlers.panic.take() {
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
        if self.side.handlers.litter.is_none() {
            self.progress();
        }
    }

    /// Between two busy turns. The next one polls the sockets if anything is due there.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stay_responsive(&mut self, turns: u32) {
        let signals = self.engine.take_signals();
        if signals & MAIL != 0 {
            handle_signals(&mut self.engine, self.side, MAIL);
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
        if self.side.crowded == 0 { self.side.spins } else { 0 }
    }

    /// Makes progress until `check` gives a value, or gives `None` at the deadline.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        check: impl FnMut(&mut Engine, Cue) -> Option<T>,
    ) -> Option<T> {
        self.take_owed_turn();
        self.take_turns_until(timeout, check)
    }

    /// As [`wait_until`](Self::wait_until), for a caller that has just taken a turn.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_turns_until<T>(
        &mut self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine, Cue) -> Option<T>,
    ) -> Option<T> {
        if let Some(value) = check(&mut self.engine, Cue::News) {
            return Some(value);
        }
        let deadline = timeout.and_then(|timeout| os::now().checked_add(timeout));
        let (mut turns, mut idle_since) = (0u32, None);
        loop {
            turns = turns.wrapping_add(1);
            let has_moved = self.progress();
            let mut cue = Cue::News;
            if has_moved {
                idle_since = None;
            } else if self.side.crowded != 0 || self.side.spins == 0 || turns.is_multiple_of(TURNS_PER_LOOK) {
                cue = self.pause(&mut idle_since);
            } else {
                self.engine.linger(LINGER);
                continue;
            }
            if let Some(value) = check(&mut self.engine, cue) {
                return Some(value);
            }
            if deadline.is_some_and(|deadline| os::now() >= deadline) {
                // What lies ready in the sockets counts as having come in time.
                self.engine.attend();
                self.progress();
                return check(&mut self.engine, Cue::News);
            }
            if has_moved {
                self.stay_responsive(turns);
            } else if cue == Cue::Bedtime {
                self.sleep(deadline);
                if let Some(value) = check(&mut self.engine, Cue::News) {
                    return Some(value);
                }
            }
        }
    }

    #[inline(never)]
    fn pause(&mut self, idle_since: &mut Option<Instant>) -> Cue {
        let signals = self.engine.take_signals();
        if signals != 0 {
            handle_signals(&mut self.engine, self.side, signals);
            // That may have left work for handlers, so another turn must come before any sleep.
            return Cue::News;
        }
        let now = os::now();
        let idle = now - *idle_since.get_or_insert(now);
        if idle >= self.side.spin * self.side.stretch {
            return Cue::Bedtime;
        }
        if self.side.hogged_until > now {
            self.side.crowded = 0;
            return if idle >= YIELD_AFTER / 2 { Cue::Bedtime } else { Cue::Pause };
        }
        if self.side.crowded != 0 || idle >= YIELD_AFTER {
            self.yield_core(now);
        }
        Cue::Pause
    }

    /// Lets another thread run, and learns whether any wanted to.
    pub fn yield_core(&mut self, now: Instant) {
        let before = os::thread::preemptions();
        os::thread::yield_now();
        let away = os::now() - now;
        let was_slow = away > SLOW_YIELD && os::thread::preemptions() != before;
        if was_slow && away > LOST_SLICE {
            self.side.hogged_until = now + away + HOGGED;
        }
        self.side.crowded = if was_slow { CROWDED } else { self.side.crowded.saturating_sub(1) };
        if was_slow {
            self.engine.expect_events();
        }
    }

    #[inline(never)]
    fn sleep(&mut self, deadline: Option<Instant>) {
        if !self.engine.notices.is_empty() || !self.engine.arm(true) {
            return;
        }
        let shared = &self.side.shared;
        let start = os::now();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(start));
        if sleep_on([shared.bell.as_fd(), shared.poller.as_fd()], timeout)[0] {
            shared.bell.silence();
        }
        // Where waking takes longer than the spin, two peers would otherwise put each other to sleep for ever.
        let (now, side) = (os::now(), &mut *self.side);
        let was_short = now - start < side.spin * MAX_STRETCH
            && side.crowded == 0
            && deadline.is_none_or(|deadline| now < deadline);
        side.stretch = if was_short { MAX_STRETCH.min(side.stretch * 2) } else { 1 };
    }

    /// Waits until an operation is done. It is not collected.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_for(&mut self, op: OpId) {
        self.wait_until(None, |engine, cue| {
            if cue == Cue::Bedtime {
                engine.release_buffer(op);
            }
            engine.is_done(op).then_some(())
        });
    }

    /// Waits for an operation on a borrowed buffer. If a callback panics, the engine lets go of it first.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_borrowed(&mut self, op: OpId) {
        struct Borrow<'t, 'a>(&'t mut Turn<'a>, OpId);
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
        let op = self.engine.start_work(unsafe { Work::lent(task) }, timeout);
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
