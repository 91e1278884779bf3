//! The driver, which makes progress for the futures that wait: spin, then yield, then sleep.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    driver_fd::{DriverFd, DriverState, WakerThread},
    lifecycle::closed,
    lock::{Guard, WorkerLock},
    waiting::WaitKey,
};
use crate::{
    api::{WaitPolicy, WaitStep},
    error::{Error, Result},
    os,
    redaction::impl_debug,
};

/// The most turns that the driver takes before it yields to the executor's other tasks.
const TURNS_PER_STEP: u32 = 16;
/// It also yields after this time, as each turn is long when handlers are busy.
const LONGEST_STEP: Duration = Duration::from_millis(1);
/// When this many futures in a row have completed by making progress themselves, the driver would only
/// contend with them for the lock. It then runs only once in each `POLL_INTERVAL`.
const STREAK_FOR_POLLING: u32 = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How often an item that has not been taken wakes a further waiter.
const REWAKE_INTERVAL: Duration = Duration::from_millis(2);

/// Moves a [`SharedWorker`](super::SharedWorker)'s data and wakes its futures. It spins for `LANEWIRE_SPIN`
/// after any activity, and then sleeps.
///
/// | to run it | call | threads |
/// |---|---|---|
/// | on a progress thread | [`spawn_thread`](Self::spawn_thread) | one |
/// | on tokio, with the feature `tokio` | `tokio::spawn(driver.on_tokio())` | none |
/// | on any executor | spawn it, as it is a future | one, which only wakes it |
///
/// It completes when the worker has closed, with the result of the close. Dropping it closes the worker.
#[must_use = "dropping the driver closes the worker"]
pub struct Driver {
    pub(super) core: Arc<WorkerLock>,
    pub(super) driver_fd: Arc<DriverFd>,
    waker_thread: Option<WakerThread>,
    busy_at: Instant,
    /// When the driver last looked for untaken items, and the keys that had some.
    reviewed_at: Instant,
    untaken: Vec<WaitKey>,
    wait_policy: WaitPolicy,
}

/// What the driver's runner must do after one step.
pub enum DriverStep {
    /// Step again once other tasks have run.
    Yield,
    /// Step again when the waker is called, or the [`DriverFd`] is readable.
    Sleep,
    End(Result<()>),
}

impl Driver {
    pub(super) fn new(core: Arc<WorkerLock>, driver_fd: DriverFd) -> Self {
        let wait_policy = core.context.wait_policy();
        let (driver_fd, now) = (Arc::new(driver_fd), os::now());
        Self {
            core,
            driver_fd,
            waker_thread: None,
            busy_at: now,
            reviewed_at: now,
            untaken: Vec::new(),
            wait_policy,
        }
    }

    /// Runs the driver on a thread of its own, which ends when the worker has closed. Transfers then proceed
    /// at full speed whatever the program's threads do.
    pub fn spawn_thread(mut self) -> Result<()> {
        if self.core.generation.is_inherited() {
            return Err(Error::forked());
        }
        self.waker_thread = None;
        let run = move || {
            let waker = Waker::from(self.driver_fd.clone());
            loop {
                match self.step(&waker) {
                    DriverStep::Yield => {}
                    DriverStep::Sleep => self.driver_fd.wait(),
                    DriverStep::End(_) => return,
                }
            }
        };
        let thread = os::thread::spawn_quiet("lanewire-driver", run);
        thread.map(drop).map_err(|cause| Error::system("start the progress thread", &cause))
    }

    pub(super) fn step(&mut self, waker: &Waker) -> DriverStep {
        let mut state = match self.core.lock_after_others() {
            Ok(state) => state,
            Err(error) => return DriverStep::End(Err(error)),
        };
        state.driver_state = DriverState::Awake;
        let was_used = mem::take(&mut state.is_driver_woken);
        let is_busy = was_used | take_turns(&mut state, !was_used);
        state.close_if_due();
        let now = os::now();
        let wait_step = if is_busy {
            self.busy_at = now;
            WaitStep::Spin
        } else {
            self.wait_policy.step(now - self.busy_at)
        };
        if now - self.reviewed_at >= REWAKE_INTERVAL {
            self.reviewed_at = now;
            state.wake_next_waiters(&mut self.untaken);
        }
        if state.streak >= STREAK_FOR_POLLING && state.lifecycle.is_open() {
            self.poll_later(&mut state, waker);
        } else if wait_step == WaitStep::Sleep {
            self.sleep(&mut state, waker);
        }
        // Only the driver drops the buffers of abandoned operations, as a user's thread may hold a lock that
        // their `Drop` takes.
        let buffers = state.lifecycle.worker.take_deferred_drops();
        state.to_drop.extend(buffers);
        let step = match (state.lifecycle.outcome(), &state.driver_state) {
            (Some(outcome), _) => DriverStep::End(outcome),
            (None, DriverState::Awake) => DriverStep::Yield,
            (None, _) => DriverStep::Sleep,
        };
        drop(state);
        if matches!(step, DriverStep::Yield) && wait_step == WaitStep::Yield {
            self.wait_policy.yield_core();
        }
        step
    }

    fn poll_later(&self, state: &mut Guard<'_>, waker: &Waker) {
        self.driver_fd.reset(Some(POLL_INTERVAL));
        (state.streak, state.driver_state) = (0, DriverState::Polling(waker.clone()));
    }

    /// Arms the worker for sleep. The driver stays awake if that finds more work.
    fn sleep(&self, state: &mut Guard<'_>, waker: &Waker) {
        let rewake = (!state.untaken().is_empty()).then_some(REWAKE_INTERVAL);
        self.driver_fd.reset(state.lifecycle.worker.close_time_left().into_iter().chain(rewake).min());
        state.lifecycle.enter().into_iter().for_each(|mut guard| guard.engine.core.reactor.expect_events());
        let is_armed = state.turn_then(false, |guard| {
            let is_armed = guard.engine.arm(true);
            guard.engine.set_armed(is_armed);
            is_armed
        });
        if is_armed == Some(true) {
            match self.driver_fd.watch_events() {
                Ok(()) => state.driver_state = DriverState::Asleep(waker.clone()),
                Err(cause) => state.close_for(Error::system("watch the worker's descriptor", &cause)),
            }
        }
    }

    /// Closes the worker, as the driver cannot go on.
    pub(super) fn fail(&self, error: Error) -> Result<()> {
        self.core.lock()?.close_for(error.clone());
        Err(error)
    }
}

/// Takes turns until a task must be woken or another thread wants the lock. Returns true if there was any
/// activity.
///
/// Without `lingers` it also stops at an idle turn: a task has just used the worker, and those that it woke may be
/// queued behind the driver.
fn take_turns(state: &mut Guard<'_>, lingers: bool) -> bool {
    let (mut has_moved, start) = (state.turn(false), os::now());
    let mut is_idle = !has_moved;
    for _ in 1..TURNS_PER_STEP {
        if !state.wakes.is_empty() || state.is_contended() || (is_idle && !lingers) {
            break;
        }
        is_idle = !state.turn(true);
        has_moved |= !is_idle;
        if !is_idle && os::now() - start > LONGEST_STEP {
            break;
        }
    }
    if !has_moved {
        // Results that are still untaken belong to tasks that are busy elsewhere, so they must not stop
        // others from spinning.
        state.backlog = 0;
    }
    has_moved
}

impl Future for Driver {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        match self.step(task.waker()) {
            DriverStep::Yield => task.waker().wake_by_ref(),
            DriverStep::Sleep => {
                match self.waker_thread.take().map_or_else(|| WakerThread::start(&self.driver_fd), Ok) {
                    Ok(waker_thread) => self.waker_thread.insert(waker_thread).watch_for(task.waker()),
                    Err(cause) => {
                        return Poll::Ready(self.fail(Error::system("start the driver's thread", &cause)));
                    }
                }
            }
            DriverStep::End(outcome) => return Poll::Ready(outcome),
        }
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.core.generation.is_inherited() {
            mem::forget(self.waker_thread.take());
        }
        self.core.release(|| closed("its driver was dropped"));
        self.core.run_deferred_later();
    }
}

impl_debug!(Driver, |self| { .. });
