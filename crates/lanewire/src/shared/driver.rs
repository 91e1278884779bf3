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
    life::closed,
    lock::{Core, Guard},
    lookout::Lookout,
    rest::{Rest, Signals},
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
const HOGGED: Duration = Duration::from_millis(100);
/// When so many waits in a row have ended by their own turns, it would only be in their way, and naps.
const STREAK_FOR_NAP: u32 = 16;
const NAP: Duration = Duration::from_millis(1);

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
    pub(super) signals: Arc<Signals>,
    lookout: Option<Lookout>,
    busy_at: Instant,
    hogged_until: Instant,
}

pub enum Step {
    /// It goes on once others have had their turn.
    Yield,
    /// It goes on when its waker is used, or its signals are readable.
    Rest,
    End(Result<()>),
}

impl Driver {
    pub(super) fn new(core: Arc<Core>, signals: Signals) -> Self {
        Self { core, signals: Arc::new(signals), lookout: None, busy_at: os::now(), hogged_until: os::now() }
    }

    /// Runs it on a thread of its own, which ends when the worker has closed. Transfers then go on at full speed
    /// whatever the program's threads do.
    pub fn spawn_thread(mut self) -> Result<()> {
        if self.core.generation.is_inherited() {
            return Err(Error::forked());
        }
        self.lookout = None;
        let run = move || {
            let waker = Waker::from(self.signals.clone());
            loop {
                match self.step(&waker) {
                    Step::Yield => {}
                    Step::Rest => self.signals.wait(),
                    Step::End(_) => return,
                }
            }
        };
        let thread = os::thread::spawn_quiet("lanewire-driver", run);
        thread.map(drop).map_err(|cause| Error::system("start the progress thread", &cause))
    }

    pub(super) fn step(&mut self, waker: &Waker) -> Step {
        let mut state = match self.core.lock_after_others() {
            Ok(state) => state,
            Err(error) => return Step::End(Err(error)),
        };
        state.rest = Rest::Awake;
        let is_busy = mem::take(&mut state.is_stirred) | work(&mut state);
        state.close_if_due();
        let now = os::now();
        if is_busy {
            self.busy_at = now;
        }
        let (idle, spin) = (now - self.busy_at, self.core.context.site.config.spin);
        let spin = if now < self.hogged_until { spin.min(YIELD_AFTER / 2) } else { spin };
        if state.patience.streak >= STREAK_FOR_NAP && state.life.is_open() {
            self.nap(&mut state, waker);
        } else if !is_busy && idle >= spin {
            self.sleep(&mut state, waker);
        }
        state.take_out_litter();
        let step = match (state.life.outcome(), &state.rest) {
            (Some(outcome), _) => Step::End(outcome),
            (None, Rest::Awake) => Step::Yield,
            (None, _) => Step::Rest,
        };
        drop(state);
        if matches!(step, Step::Yield) && idle >= YIELD_AFTER {
            self.yield_core();
        }
        step
    }

    fn nap(&self, state: &mut Guard<'_>, waker: &Waker) {
        self.signals.reset(Some(NAP));
        (state.patience.streak, state.rest) = (0, Rest::Napping(waker.clone()));
    }

    /// It stays awake if there is work after all.
    fn sleep(&self, state: &mut Guard<'_>, waker: &Waker) {
        self.signals.reset(state.life.time_left());
        state.life.enter().into_iter().for_each(|mut turn| turn.engine.expect_events());
        let is_armed = state.turn_then(false, |turn| {
            let is_armed = turn.engine.arm(true);
            turn.engine.set_armed(is_armed);
            is_armed
        });
        if is_armed == Some(true) {
            match self.signals.watch_events() {
                Ok(()) => state.rest = Rest::Asleep(waker.clone()),
                Err(cause) => state.close_for(Error::system("watch the worker's descriptor", &cause)),
            }
        }
    }

    fn yield_core(&mut self) {
        let before = os::now();
        thread::yield_now();
        let now = os::now();
        if now - before > LOST_SLICE {
            self.hogged_until = now + HOGGED;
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
            Step::Yield => task.waker().wake_by_ref(),
            Step::Rest => match self.lookout.take().map_or_else(|| Lookout::start(&self.signals), Ok) {
                Ok(lookout) => self.lookout.insert(lookout).watch_for(task.waker()),
                Err(cause) => {
                    return Poll::Ready(self.fail(Error::system("start the driver's thread", &cause)));
                }
            },
            Step::End(outcome) => return Poll::Ready(outcome),
        }
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.core.generation.is_inherited() {
            mem::forget(self.lookout.take());
        }
        self.core.release(|| closed("its driver was dropped"));
        self.core.attend_later();
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Driver").finish_non_exhaustive()
    }
}
