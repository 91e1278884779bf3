//! The owner's guard on the engine, and its wait loop: spin, then yield, then sleep.

use std::{
    mem,
    os::fd::AsFd,
    panic,
    time::{Duration, Instant},
};

use super::{
    WaitStep,
    handlers::Handlers,
    worker::{OwnerState, Worker},
};
use crate::{
    error::{Error, Result},
    handover::{DUE, Inside, Key, MAIL},
    message::Status,
    os::{self, poller::sleep_on},
    protocol::{Engine, OpId, Ops, Task, TaskBody},
};

/// An idle wait reads the clock once in this many turns.
const TURNS_PER_CLOCK_READ: u32 = 32;
/// A wait that stays busy polls the sockets at least once in this many turns. That poll also wakes the peers
/// that it waits for.
const BUSY_TURNS_PER_POLL: u32 = 256;
/// How many times the rings are polled between two idle turns.
const RING_POLLS_PER_IDLE_TURN: u32 = 8;

/// The owner's exclusive access to the engine, for the length of one call on the worker.
pub struct EngineGuard<'a> {
    pub engine: Inside<'a, Engine>,
    pub owner_state: &'a mut OwnerState,
}

impl Worker {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn enter(&mut self) -> Result<EngineGuard<'_>> {
        enter(&mut self.key, &mut self.owner_state)
    }

    /// The fast path of a wait: gives what `take` finds at once, or after a short turn. With `may_spin`, that turn waits
    /// for a prompt reply. It runs no user code but handlers, whose panics are kept for later, so it does not unwind.
    ///
    /// No turn is taken if `has_ended` holds: the wait is over, though its result is not one for `take`.
    /// The error says whether a turn was taken. If so, the caller must [run the callbacks](EngineGuard::run_callbacks).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_promptly<T>(
        &mut self,
        may_spin: bool,
        take: impl Fn(&mut Ops) -> Option<T>,
        has_ended: impl FnOnce(&Ops) -> bool,
    ) -> Result<T, bool> {
        let Some(mut engine) = self.key.try_enter() else { return Err(false) };
        if engine.is_turn_due() {
            return Err(false);
        }
        if let Some(found) = take(&mut engine.core.ops) {
            return Ok(found);
        } else if has_ended(&engine.core.ops) {
            return Err(false);
        }
        let Some(slot) = engine.plan_short_turn() else { return Err(false) };
        let mut guard = EngineGuard { engine, owner_state: &mut self.owner_state };
        let spins = if may_spin { guard.spins() } else { 0 };
        guard.engine.take_short_turn(slot, &mut guard.owner_state.handlers, spins);
        if has_callbacks(&guard.engine, &guard.owner_state.handlers) {
            return Err(true);
        }
        take(&mut guard.engine.core.ops).ok_or(true)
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
        engine.progress_without_handlers();
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn has_callbacks(engine: &Engine, handlers: &Handlers) -> bool {
    !engine.core.notices.is_empty() || handlers.panic.is_some()
}

#[cold]
#[inline(never)]
fn run_callbacks_now(engine: &mut Engine, handlers: &mut Handlers) {
    handlers.deliver_notices(engine);
    if let Some(payload) = handlers.panic.take() {
        panic::resume_unwind(payload);
    }
}

#[cold]
#[inline(never)]
fn take_extra_turn(engine: &mut Engine, owner_state: &mut OwnerState) {
    engine.begin_due_turn();
    // A shared worker has a driver to take its turns.
    if !owner_state.is_shared() {
        engine.take_full_turn(&mut owner_state.handlers);
        run_callbacks_now(engine, &mut owner_state.handlers);
    }
}

impl Drop for EngineGuard<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.engine.core.reactor.service.needs_review() {
            leave_slowly(&mut self.engine, self.owner_state);
        }
    }
}

#[cold]
#[inline(never)]
fn leave_slowly(engine: &mut Engine, owner_state: &OwnerState) {
    engine.review_pending_work();
    // The next call checks for a poisoned engine only if it finds a signal.
    if engine.poison_error().is_some() {
        owner_state.shared.gate.signal(DUE);
    }
}

/// The point of the wait loop at which the condition is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPhase {
    AfterProgress,
    /// Some time has passed without progress.
    Pause,
    /// The wait is about to sleep.
    BeforeSleep,
}

// A method that is not inlined forces the guard into memory, even in a caller's paths that do not call it. So the slow
// paths of hot calls take the guard's parts, or take the guard by value.
impl EngineGuard<'_> {
    /// One turn of the engine, with the user's callbacks. True if anything happened.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&mut self) -> bool {
        let has_moved = self.engine.progress(&mut self.owner_state.handlers);
        self.run_callbacks() || has_moved
    }

    /// As [`progress`](Self::progress), for a caller's polling loop. Its first turn after a receive was posted waits for a
    /// prompt message, as a wait does: that sees the message sooner, and prepares the ring for the answer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress_for_poll(&mut self) {
        let (engine, OwnerState { handlers, seen_receive, wait_policy, .. }) =
            (&mut self.engine, &mut *self.owner_state);
        match engine.plan_short_turn() {
            Some(slot) => {
                let is_new = engine.awaited_receive().is_some_and(|it| mem::replace(seen_receive, it) != it);
                wait_policy.spin_in_poll(
                    is_new,
                    #[inline(always)]
                    |spins| engine.take_short_turn(slot, handlers, spins).then_some(()),
                );
            }
            None => _ = engine.take_full_turn(handlers),
        }
        self.run_callbacks();
    }

    /// Runs the callbacks that a turn has left, and resumes a handler's panic. True if there were any.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn run_callbacks(&mut self) -> bool {
        let is_due = has_callbacks(&self.engine, &self.owner_state.handlers);
        if is_due {
            run_callbacks_now(&mut self.engine, &mut self.owner_state.handlers);
        }
        is_due
    }

    /// The first turn of a wait, if a short one is enough: false if it is not. With `may_spin`, it waits for a prompt reply.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_short_turn(&mut self, may_spin: bool) -> bool {
        let Some(slot) = self.engine.plan_short_turn() else { return false };
        let spins = if may_spin { self.spins() } else { 0 };
        self.engine.take_short_turn(slot, &mut self.owner_state.handlers, spins);
        self.run_callbacks();
        true
    }

    /// At the start of a wait, takes a turn if the engine asks for one. A program whose waits all complete at
    /// once would otherwise never run its handlers.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_due_turn(&mut self) {
        if self.engine.is_turn_due() {
            take_extra_turn(&mut self.engine, self.owner_state);
        }
    }

    /// Runs between two busy turns: handles mail, and makes the next turn poll the sockets if that is due.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stay_responsive(&mut self, turns: u32) {
        let signals = self.engine.take_signals();
        if signals & MAIL != 0 {
            handle_signals(&mut self.engine, self.owner_state, MAIL);
        }
        if signals != 0 || turns.is_multiple_of(BUSY_TURNS_PER_POLL) {
            self.engine.core.reactor.expect_events();
        }
    }

    /// A turn for a caller that is likely to loop. It pauses the CPU after an idle turn, because polling a
    /// ring again at once would slow the peer that is writing to it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> bool {
        self.progress() || {
            std::hint::spin_loop();
            false
        }
    }

    /// Whether there has been any activity since this was last called.
    #[inline(always)]
    pub fn take_activity(&mut self) -> bool {
        mem::replace(&mut self.owner_state.seen_activity, self.engine.core.reactor.activity())
            != self.engine.core.reactor.activity()
    }

    /// How many times the fast receive path may poll the rings. Zero while the core is contended.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn spins(&self) -> u32 {
        self.owner_state.wait_policy.ring_polls()
    }

    /// Makes progress until `check` returns a value. Returns `None` on timeout.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        check: impl FnMut(&mut Engine, WaitPhase) -> Option<T>,
    ) -> Option<T> {
        self.take_due_turn();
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
            } else if self.spins() == 0 || turns.is_multiple_of(TURNS_PER_CLOCK_READ) {
                phase = self.pause(&mut idle_since);
            } else {
                self.engine.poll_briefly(RING_POLLS_PER_IDLE_TURN);
                continue;
            }
            if let Some(value) = check(&mut self.engine, phase) {
                return Some(value);
            }
            if deadline.is_some_and(|deadline| os::now() >= deadline) {
                // Data that is already in the sockets counts as having arrived in time.
                self.engine.progress_without_handlers();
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
            // The signals may have left work for handlers, so another turn must come before any sleep.
            return WaitPhase::AfterProgress;
        }
        let now = os::now();
        match self.owner_state.wait_policy.step(now - *idle_since.get_or_insert(now)) {
            WaitStep::Spin => {}
            WaitStep::Yield => self.yield_core(),
            WaitStep::Sleep => return WaitPhase::BeforeSleep,
        }
        WaitPhase::Pause
    }

    /// Yields the core. If another thread ran, it may have been a peer, so the next turn polls the sockets.
    pub fn yield_core(&mut self) {
        if self.owner_state.wait_policy.yield_core() {
            self.engine.core.reactor.expect_events();
        }
    }

    #[inline(never)]
    pub fn sleep(&mut self, deadline: Option<Instant>) {
        if !self.engine.core.notices.is_empty() || !self.engine.arm(true) {
            return;
        }
        let shared = &self.owner_state.shared;
        let start = os::now();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(start));
        if sleep_on([shared.wake_fd.as_fd(), shared.poller.as_fd()], timeout)[0] {
            shared.wake_fd.clear();
        }
        self.engine.stay_awake();
        let now = os::now();
        self.owner_state
            .wait_policy
            .record_sleep(now - start, deadline.is_some_and(|deadline| now >= deadline));
    }

    /// Waits until an operation is done, without collecting its result. Returns false on timeout.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_for(&mut self, op: OpId, timeout: Option<Duration>) -> bool {
        let done = self.wait_until(timeout, |engine, phase| {
            if phase == WaitPhase::BeforeSleep {
                engine.copy_if_short(op);
            }
            engine.is_done(op).then_some(())
        });
        done.is_some()
    }

    /// Waits for an operation on a borrowed buffer. If a callback panics, the operation is abandoned before
    /// the borrow ends.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_borrowed(&mut self, op: OpId) {
        struct Borrow<'t, 'a>(&'t mut EngineGuard<'a>, OpId);
        impl Drop for Borrow<'_, '_> {
            fn drop(&mut self) {
                self.0.engine.abandon(self.1);
            }
        }
        let borrow = Borrow(self, op);
        borrow.0.wait_for(op, None);
        mem::forget(borrow);
    }

    /// Starts a task as an operation, and drops earlier tasks that the service thread has finished. Those
    /// would otherwise pile up if every request completes before the owner waits, as the owner then takes no
    /// turn.
    pub fn start_owned(&mut self, task: Box<dyn Task>, timeout: Option<Duration>) -> OpId {
        // Start the task first: dropping a buffer may panic, and must not drop this task while its operations
        // point into it.
        let op = self.engine.start_task(TaskBody::Owned(task), timeout);
        self.owner_state.handlers.run_deferred_drops(&mut self.engine);
        op
    }

    /// Runs a task to completion.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[allow(unsafe_code)]
    pub fn run_task(&mut self, task: &mut impl Task, timeout: Option<Duration>) -> Result<()> {
        // The due turn comes second, as a callback that panics in it must not leave the task unstarted.
        if let Some(result) = self.engine.guarded(|engine| task.advance(engine, true)) {
            self.take_due_turn();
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
