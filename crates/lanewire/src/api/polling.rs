//! The wait policy for a caller's polling loop, which must regain control soon: how it gives up its core
//! when the host is oversubscribed.
//!
//! `sched_yield` is enough among ranks in one process session. But Linux divides CPU time among sessions and
//! control groups first, and MPICH's launcher gives each rank its own session. A yield there changes little,
//! so each message would wait for the scheduler. A worker whose thread keeps being preempted therefore
//! sleeps briefly instead.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{WaitStep, Worker, shared::Shared};
use crate::os::{self, fork};

/// The clock is read once in this many polls while the loop yields, and otherwise more seldom, as it may be computing.
const POLLS_PER_CHECK: u32 = 32;
const CHECKS_PER_QUIET_CHECK: u32 = 8;
/// Reading the thread's CPU usage costs system calls, so it is sampled at most this often.
const SAMPLE_PERIOD: Duration = Duration::from_millis(4);
/// How long a sleep phase lasts. Two samples that show preemption start one, and a single such sample soon
/// after its end starts the next.
const SLEEP_PHASE: Duration = Duration::from_millis(200);
/// The longest sleep. Any event of the worker ends it sooner, so this bounds the delay for a program that
/// waits for something else.
const MAX_SLEEP: Duration = Duration::from_micros(250);
/// The fewest polls between two sleeps of one wait, which bounds that delay too.
const POLLS_PER_SLEEP: u32 = 32;
/// A wait spins this long before it sleeps. A peer that is running answers sooner.
const SPIN: Duration = Duration::from_micros(15);
/// The clock is read once per batch of this many polls.
const POLLS_PER_BATCH: u32 = 8;
/// A program whose polls take longer than this computes between them, and is not put to sleep. The limit
/// allows for MPICH, which makes a system call in each poll.
const TIGHT_POLL: Duration = Duration::from_micros(8);

/// Detects that a polling thread keeps being preempted.
#[derive(Default)]
pub struct Preemption {
    /// Counts across waits, as each may be short.
    checks_due: u32,
    usage: Option<CpuUsage>,
    preempted_at: Option<Instant>,
    sleep_phase: Option<SleepPhase>,
}

impl Worker {
    /// Backs off in a polling loop, such as MPI's. Call it after each idle poll, with the number of idle polls
    /// in a row. It costs almost nothing while the thread has a core to itself.
    ///
    /// It yields as [`Raw::relax`](super::raw::Raw::relax) does. If the thread keeps being preempted all the
    /// same, it sleeps until the worker has an event, for at most 250 µs. It never sleeps if the loop computes
    /// between polls, or if the process has other workers, which the same loop may be polling.
    #[inline(always)]
    pub fn back_off(&mut self, idle_polls: u32) {
        if self.owner_state.preemption.sleep_phase.is_some() {
            return self.sleep_if_due(idle_polls);
        }
        self.raw().relax(idle_polls);
        if idle_polls.is_multiple_of(POLLS_PER_CHECK) {
            let is_yielding = self.owner_state.wait_policy.is_yield_due(idle_polls);
            let preemption = &mut self.owner_state.preemption;
            preemption.checks_due = preemption.checks_due.wrapping_add(1);
            if is_yielding || preemption.checks_due.is_multiple_of(CHECKS_PER_QUIET_CHECK) {
                preemption.check();
            }
        }
    }

    #[cold]
    fn sleep_if_due(&mut self, idle_polls: u32) {
        let is_timed = idle_polls == 1 || idle_polls.is_multiple_of(POLLS_PER_BATCH);
        let sleep_phase = &mut self.owner_state.preemption.sleep_phase;
        let Some(phase) = sleep_phase.as_mut().filter(|_| is_timed) else { return };
        let now = os::now();
        let step = phase.step(now, idle_polls);
        sleep_phase.take_if(|phase| now > phase.until);
        match step {
            WaitStep::Spin => {}
            WaitStep::Yield => os::thread::yield_now(),
            WaitStep::Sleep => {
                self.enter().into_iter().for_each(|mut guard| guard.sleep(Some(now + MAX_SLEEP)))
            }
        }
    }
}

impl Preemption {
    /// Starts a sleep phase if the thread keeps being preempted. It measures whole periods, since preemption
    /// may happen anywhere in the program's loop, and a little in each of many short waits.
    #[cold]
    fn check(&mut self) {
        let now = os::now();
        if self.usage.is_some_and(|usage| now - usage.at < SAMPLE_PERIOD) {
            return;
        }
        let usage = CpuUsage::read();
        if self.usage.replace(usage).is_some_and(|before| usage.was_preempted_since(&before))
            && self.preempted_at.replace(now).is_some_and(|then| now - then < 2 * SLEEP_PHASE)
            && fork::registered::<Shared>().is_some_and(|workers| workers.len() == 1)
        {
            self.sleep_phase = Some(SleepPhase::new(now));
        }
    }
}

/// A sample of the calling thread's CPU time and voluntary context switches.
#[derive(Clone, Copy)]
struct CpuUsage {
    at: Instant,
    cpu_time: Duration,
    voluntary_switches: i64,
}

impl CpuUsage {
    fn read() -> Self {
        let (cpu_time, voluntary_switches) = os::thread::cpu_usage();
        Self { at: os::now(), cpu_time, voluntary_switches }
    }

    /// Whether the thread was runnable all the time, but ran for less than three quarters of it.
    fn was_preempted_since(&self, before: &Self) -> bool {
        self.voluntary_switches == before.voluntary_switches
            && 4 * self.cpu_time.saturating_sub(before.cpu_time) < 3 * (self.at - before.at)
    }
}

/// A period in which idle polls may sleep.
struct SleepPhase {
    until: Instant,
    wait_began: Instant,
    batch_began: Instant,
    /// The current wait does not sleep again before this poll.
    due: u32,
}

impl SleepPhase {
    fn new(now: Instant) -> Self {
        Self { until: now + SLEEP_PHASE, wait_began: now, batch_began: now, due: 0 }
    }

    /// Called at the first poll of a wait, and at the end of each batch.
    fn step(&mut self, now: Instant, idle_polls: u32) -> WaitStep {
        let batch_time = now - mem::replace(&mut self.batch_began, now);
        if idle_polls == 1 {
            (self.wait_began, self.due) = (now, 0);
        }
        if now - self.wait_began < SPIN || idle_polls < self.due {
            WaitStep::Spin
        } else if batch_time >= TIGHT_POLL * POLLS_PER_BATCH {
            WaitStep::Yield
        } else {
            self.due = idle_polls.wrapping_add(POLLS_PER_SLEEP);
            WaitStep::Sleep
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The polls at which a wait of 100 polls sleeps, given the nanoseconds that each takes.
    fn sleeps_of(nanoseconds: impl Fn(u32) -> u64) -> Vec<u32> {
        let mut now = Instant::now();
        let mut sleep_phase = SleepPhase::new(now);
        let is_sleep = |&poll: &u32| {
            now += Duration::from_nanos(nanoseconds(poll));
            let is_sleep = (poll == 1 || poll.is_multiple_of(POLLS_PER_BATCH))
                && sleep_phase.step(now, poll) == WaitStep::Sleep;
            now += MAX_SLEEP * u32::from(is_sleep);
            is_sleep
        };
        (1..=100).filter(is_sleep).collect()
    }

    #[test]
    fn a_loop_that_yields_at_each_poll_sleeps_even_if_it_is_preempted() {
        assert_eq!(sleeps_of(|_| 3000), [8, 40, 72]);
        assert_eq!(sleeps_of(|poll| if poll == 5 { 1_000_000 } else { 3000 }), [16, 48, 80]);
    }

    #[test]
    fn neither_a_short_wait_nor_a_loop_that_computes_sleeps() {
        assert_eq!(sleeps_of(|_| 100), [0; 0]);
        assert_eq!(sleeps_of(|_| 10_000), [0; 0]);
    }

    #[test]
    fn a_thread_that_slept_was_not_preempted() {
        let before = CpuUsage::read();
        std::thread::sleep(SAMPLE_PERIOD);
        let after = CpuUsage::read();
        assert!(!after.was_preempted_since(&before));
        let starved = CpuUsage {
            at: before.at + SAMPLE_PERIOD,
            cpu_time: before.cpu_time + SAMPLE_PERIOD / 2,
            ..before
        };
        assert!(starved.was_preempted_since(&before));
        assert!(
            !CpuUsage { cpu_time: before.cpu_time + SAMPLE_PERIOD, ..starved }.was_preempted_since(&before)
        );
    }
}
