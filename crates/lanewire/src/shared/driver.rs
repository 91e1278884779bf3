//! Turns the engine for the futures that wait: spin, then yield, then sleep.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use super::{
    lifecycle::closed,
    lock::{Core, Guard},
    rest::{DriverFd, DriverState},
    waker_thread::WakerThread,
};
use crate::{
    error::{Error, Result},
    os,
};

/// The most turns before the executor's other tasks have theirs.
const TURNS_PER_STEP: u32 = 16;
/// Beside busy handlers each turn is long, so it also gives way after this time.
const LONGEST_STEP: Duration = Duration::from_millis(1);
/// A wait this long is no quick answer from another core, so others may want this one.
const YIELD_AFTER: Duration = Duration::from_micros(40);
/// A yield that takes longer has given a whole time slice to a thread that computes.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// For so long after that, it sleeps where it would yield: a sleeper that is woken gets the core back at once.
const LONG_YIELD: Duration = Duration::from_millis(100);
/// When so many waits in a row have ended by their own turns, it would only be in their way, and naps.
const STREAK_FOR_POLLING: u32 = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Moves a [`SharedWorker`](super::SharedWorker)'s data and wakes its futures. It spins for `LANEWIRE_SPIN` after
/// anything has happened, and then sleeps.
///
/// | to run it | call | threads |
/// |---|---|---|
/// | on a progress thread | [`spawn_thread`](Self::spawn_thread) | one |
/// | on tokio, with the feature `tokio` | `tokio::spawn(driver.on_tokio())` | none |
/// | on any executor | spawn it, as it is a future | one, which only wakes it |
///
/// It ends when the worker has closed, with the result of that. Dropping it closes the worker.
#[must_use = "dropping the driver closes the worker"]
pub struct Driver {
    pub(super) core: Arc<Core>,
    pub(super) signals: Arc<DriverFd>,
    waker_thread: Option<WakerThread>,
    busy_at: Instant,
    no_yield_until: Instant,
}

pub enum DriverStep {
    /// It goes on once others have had their turn.
    Yield,
    /// It goes on when its waker is used, or its signals are readable.
    DriverState,
    End(Result<()>),
}

impl Driver {
    pub(super) fn new(core: Arc<Core>, signals: DriverFd) -> Self {
        Self {
            core,
            signals: Arc::new(signals),
            waker_thread: None,
            busy_at: os::now(),
            no_yield_until: os::now(),
        }
    }

    /// Runs it on a thread of its own, which ends when the worker has closed. Transfers then go on at full speed
    /// whatever the program's threads do.
    pub fn spawn_thread(mut self) -> Result<()> {
        if self.core.generation.is_inherited() {
            return Err(Error::forked());
        }
        self.waker_thread = None;
        let run = move || {
            let waker = Waker::from(self.signals.clone());
            loop {
                match self.step(&waker) {
                    DriverStep::Yield => {}
                    DriverStep::DriverState => self.signals.wait(),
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
        state.rest = DriverState::Awake;
        let is_busy = mem::take(&mut state.is_driver_woken) | work(&mut state);
        state.close_if_due();
        let now = os::now();
        if is_busy {
            self.busy_at = now;
        }
        let (idle, spin) = (now - self.busy_at, self.core.context.local.config.spin);
        let spin = if now < self.no_yield_until { spin.min(YIELD_AFTER / 2) } else { spin };
        if state.spin_policy.streak >= STREAK_FOR_POLLING && state.lifecycle.is_open() {
            self.poll_later(&mut state, waker);
        } else if !is_busy && idle >= spin {
            self.sleep(&mut state, waker);
        }
        state.run_deferred_drops();
        let step = match (state.lifecycle.outcome(), &state.rest) {
            (Some(outcome), _) => DriverStep::End(outcome),
            (None, DriverState::Awake) => DriverStep::Yield,
            (None, _) => DriverStep::DriverState,
        };
        drop(state);
        if matches!(step, DriverStep::Yield) && idle >= YIELD_AFTER {
            self.yield_core();
        }
        step
    }

    fn poll_later(&self, state: &mut Guard<'_>, waker: &Waker) {
        self.signals.reset(Some(POLL_INTERVAL));
        (state.spin_policy.streak, state.rest) = (0, DriverState::Polling(waker.clone()));
    }

    /// It stays awake if there is work after all.
    fn sleep(&self, state: &mut Guard<'_>, waker: &Waker) {
        self.signals.reset(state.lifecycle.time_left());
        state.lifecycle.enter().into_iter().for_each(|mut turn| turn.engine.expect_events());
        let is_armed = state.turn_then(false, |turn| {
            let is_armed = turn.engine.arm(true);
            turn.engine.set_armed(is_armed);
            is_armed
        });
        if is_armed == Some(true) {
            match self.signals.watch_events() {
                Ok(()) => state.rest = DriverState::Asleep(waker.clone()),
                Err(cause) => state.close_for(Error::system("watch the worker's descriptor", &cause)),
            }
        }
    }

    fn yield_core(&mut self) {
        let before = os::now();
        thread::yield_now();
        let now = os::now();
        if now - before > LOST_SLICE {
            self.no_yield_until = now + LONG_YIELD;
        }
    }

    /// Closes the worker, as the driver cannot go on.
    pub(super) fn fail(&self, error: Error) -> Result<()> {
        self.core.lock()?.close_for(error.clone());
        Err(error)
    }
}

/// Turns the engine until somebody must be woken or wants the lock. True if anything happened.
fn work(state: &mut Guard<'_>) -> bool {
    let (mut has_moved, start) = (state.turn(false), os::now());
    for _ in 1..TURNS_PER_STEP {
        if !state.wakes.is_empty() || state.is_wanted() {
            break;
        }
        if state.turn(true) {
            has_moved = true;
            if os::now() - start > LONGEST_STEP {
                break;
            }
        }
    }
    if !has_moved {
        // Results that lie this long belong to tasks that are busy with something else.
        state.backlog = 0;
    }
    has_moved
}

impl Future for Driver {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        match self.step(task.waker()) {
            DriverStep::Yield => task.waker().wake_by_ref(),
            DriverStep::DriverState => {
                match self.waker_thread.take().map_or_else(|| WakerThread::start(&self.signals), Ok) {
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

impl fmt::Debug for Driver {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Driver").finish_non_exhaustive()
    }
}
