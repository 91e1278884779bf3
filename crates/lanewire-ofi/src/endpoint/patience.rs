//! What a program's polling loop does with a core that others want.
//!
//! Yielding is enough among ranks of one session. But Linux shares cores among sessions and control groups
//! first, and MPICH's launcher gives each rank its own session. A yield there changes little, so each message
//! would wait for the scheduler. An endpoint that keeps losing the core therefore naps instead.

use std::{
    mem,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use lanewire::Worker;

use crate::watch::sleep_on;

const POLLS_PER_LOOK: u32 = 32;
/// The thread's own clocks cost system calls, so they are read at most this often.
const PERIOD: Duration = Duration::from_millis(4);
/// How long the naps go on. Two crowded periods start them, and one soon after their end starts them again.
const SPELL: Duration = Duration::from_millis(200);
/// A nap ends at any news. This bounds the harm to a program that waits for something else.
const NAP: Duration = Duration::from_micros(250);
/// So do this many polls between two naps of one wait.
const POLLS_PER_NAP: u32 = 32;
/// A peer that has a core answers sooner.
const SPIN: Duration = Duration::from_micros(15);
/// So many polls are timed together.
const POLLS_PER_LAP: u32 = 8;
/// A program whose polls take longer does work between them. MPICH's take a system call each.
const TIGHT_POLL: Duration = Duration::from_micros(8);

/// A nap would hold up any other endpoint that the same loop polls.
static ENDPOINTS: AtomicUsize = AtomicUsize::new(0);

pub struct Patience {
    clocks: Clocks,
    crowded_at: Option<Instant>,
    naps: Option<Naps>,
}

impl Patience {
    pub fn new() -> Self {
        ENDPOINTS.fetch_add(1, Ordering::Relaxed);
        Self { clocks: Clocks::read(), crowded_at: None, naps: None }
    }

    /// After a poll that found nothing, which was this many in a row.
    #[inline(always)]
    pub fn rest(&mut self, worker: &mut Worker, idle_polls: u32) {
        if self.naps.is_some() {
            return self.nap(worker, idle_polls);
        }
        worker.raw().relax(idle_polls);
        if idle_polls.is_multiple_of(POLLS_PER_LOOK) {
            self.look();
        }
    }

    /// The core may be lost anywhere in the program's loop, and a little in each of many short waits.
    #[cold]
    fn look(&mut self) {
        if self.clocks.at.elapsed() < PERIOD {
            return;
        }
        let before = mem::replace(&mut self.clocks, Clocks::read());
        let now = self.clocks.at;
        if self.clocks.was_crowded_since(&before)
            && self.crowded_at.replace(now).is_some_and(|then| now - then < 2 * SPELL)
            && ENDPOINTS.load(Ordering::Relaxed) == 1
        {
            self.naps = Some(Naps::new(now));
        }
    }

    #[cold]
    fn nap(&mut self, worker: &mut Worker, idle_polls: u32) {
        let is_timed = idle_polls == 1 || idle_polls.is_multiple_of(POLLS_PER_LAP);
        let Some(naps) = self.naps.as_mut().filter(|_| is_timed) else { return };
        let now = Instant::now();
        match naps.step(now, idle_polls) {
            Step::Poll => {}
            Step::Yield => thread::yield_now(),
            Step::Nap => {
                if worker.arm().is_ok_and(|is_armed| is_armed)
                    && let Ok(descriptor) = worker.descriptor()
                {
                    sleep_on([descriptor], Some(now + NAP));
                }
            }
        }
        self.naps.take_if(|naps| now > naps.until);
    }
}

impl Drop for Patience {
    fn drop(&mut self) {
        ENDPOINTS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The time, and what the calling thread has done until then.
struct Clocks {
    at: Instant,
    ran: Duration,
    sleeps: libc::c_long,
}

impl Clocks {
    /// Through libc: rustix looks for the kernel's vDSO by itself, and crashes under valgrind, which unmaps it.
    fn read() -> Self {
        // SAFETY: zeros are valid for both structures, and each call writes only its own.
        let (time, usage) = unsafe {
            let (mut time, mut usage): (libc::timespec, libc::rusage) = mem::zeroed();
            libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            (time, usage)
        };
        let ran = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        Self { at: Instant::now(), ran, sleeps: usage.ru_nvcsw }
    }

    /// Whether the thread wanted the core all the time, and lacked it for a quarter of that.
    fn was_crowded_since(&self, before: &Self) -> bool {
        self.sleeps == before.sleeps && 4 * self.ran.saturating_sub(before.ran) < 3 * (self.at - before.at)
    }
}

/// When to nap, during one spell.
struct Naps {
    until: Instant,
    wait_began: Instant,
    lap_began: Instant,
    /// The wait's next nap is not before this poll.
    due: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Poll,
    Yield,
    Nap,
}

impl Naps {
    fn new(now: Instant) -> Self {
        Self { until: now + SPELL, wait_began: now, lap_began: now, due: 0 }
    }

    /// At the first poll of a wait, and at the end of each lap.
    fn step(&mut self, now: Instant, idle_polls: u32) -> Step {
        let lap = now - mem::replace(&mut self.lap_began, now);
        if idle_polls == 1 {
            (self.wait_began, self.due) = (now, 0);
        }
        if now - self.wait_began < SPIN || idle_polls < self.due {
            Step::Poll
        } else if lap >= TIGHT_POLL * POLLS_PER_LAP {
            Step::Yield
        } else {
            self.due = idle_polls.wrapping_add(POLLS_PER_NAP);
            Step::Nap
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The polls at which a wait of 100 polls naps, if each takes so many nanoseconds.
    fn naps_of(nanoseconds: impl Fn(u32) -> u64) -> Vec<u32> {
        let mut now = Instant::now();
        let mut naps = Naps::new(now);
        let is_nap = |&poll: &u32| {
            now += Duration::from_nanos(nanoseconds(poll));
            let is_nap =
                (poll == 1 || poll.is_multiple_of(POLLS_PER_LAP)) && naps.step(now, poll) == Step::Nap;
            now += NAP * u32::from(is_nap);
            is_nap
        };
        (1..=100).filter(is_nap).collect()
    }

    #[test]
    fn a_loop_that_yields_at_each_poll_naps_even_if_it_is_preempted() {
        assert_eq!(naps_of(|_| 3000), [8, 40, 72]);
        assert_eq!(naps_of(|poll| if poll == 5 { 1_000_000 } else { 3000 }), [16, 48, 80]);
    }

    #[test]
    fn neither_a_short_wait_nor_a_loop_that_computes_naps() {
        assert_eq!(naps_of(|_| 100), [0; 0]);
        assert_eq!(naps_of(|_| 10_000), [0; 0]);
    }

    #[test]
    fn a_thread_that_slept_was_not_crowded() {
        let before = Clocks::read();
        thread::sleep(PERIOD);
        let after = Clocks::read();
        assert!(!after.was_crowded_since(&before));
        let starved = Clocks { at: before.at + PERIOD, ran: before.ran + PERIOD / 2, ..before };
        assert!(starved.was_crowded_since(&before));
        assert!(!Clocks { ran: before.ran + PERIOD, ..starved }.was_crowded_since(&before));
    }
}
