//! How a polling loop gives up its core when the host is oversubscribed.
//!
//! `sched_yield` is enough among ranks in one process session. But Linux divides CPU time among sessions and
//! control groups first, and MPICH's launcher gives each rank its own session. A yield there changes little,
//! so each message would wait for the scheduler. An endpoint whose thread keeps being preempted therefore
//! sleeps briefly instead.

use std::{
    mem,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use lanewire::Worker;

use crate::poller::sleep_on;

const POLLS_PER_CHECK: u32 = 32;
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

/// The number of endpoints in the process. Sleeping needs exactly one, as it would delay any other endpoint
/// that the same loop polls.
static ENDPOINTS: AtomicUsize = AtomicUsize::new(0);

/// Decides whether an endpoint spins, yields or sleeps after an idle poll.
pub struct PollBackoff {
    usage: CpuUsage,
    preempted_at: Option<Instant>,
    sleep_phase: Option<SleepPhase>,
}

impl PollBackoff {
    pub fn new() -> Self {
        ENDPOINTS.fetch_add(1, Ordering::Relaxed);
        Self { usage: CpuUsage::read(), preempted_at: None, sleep_phase: None }
    }

    /// Called after a poll that found nothing. `idle_polls` counts such polls in a row.
    #[inline(always)]
    pub fn on_idle_poll(&mut self, worker: &mut Worker, idle_polls: u32) {
        if self.sleep_phase.is_some() {
            return self.sleep_if_due(worker, idle_polls);
        }
        worker.raw().relax(idle_polls);
        if idle_polls.is_multiple_of(POLLS_PER_CHECK) {
            self.check_preemption();
        }
    }

    /// Starts a sleep phase if the thread keeps being preempted. It measures whole periods, since preemption
    /// may happen anywhere in the program's loop, and a little in each of many short waits.
    #[cold]
    fn check_preemption(&mut self) {
        if self.usage.at.elapsed() < SAMPLE_PERIOD {
            return;
        }
        let before = mem::replace(&mut self.usage, CpuUsage::read());
        let now = self.usage.at;
        if self.usage.was_preempted_since(&before)
            && self.preempted_at.replace(now).is_some_and(|then| now - then < 2 * SLEEP_PHASE)
            && ENDPOINTS.load(Ordering::Relaxed) == 1
        {
            self.sleep_phase = Some(SleepPhase::new(now));
        }
    }

    #[cold]
    fn sleep_if_due(&mut self, worker: &mut Worker, idle_polls: u32) {
        let is_timed = idle_polls == 1 || idle_polls.is_multiple_of(POLLS_PER_BATCH);
        let Some(sleep_phase) = self.sleep_phase.as_mut().filter(|_| is_timed) else { return };
        let now = Instant::now();
        match sleep_phase.action(now, idle_polls) {
            IdleAction::Poll => {}
            IdleAction::Yield => thread::yield_now(),
            IdleAction::Sleep => {
                if worker.arm().is_ok_and(|is_armed| is_armed)
                    && let Ok(descriptor) = worker.descriptor()
                {
                    sleep_on([descriptor], Some(now + MAX_SLEEP));
                }
            }
        }
        self.sleep_phase.take_if(|sleep_phase| now > sleep_phase.until);
    }
}

impl Drop for PollBackoff {
    fn drop(&mut self) {
        ENDPOINTS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A sample of the calling thread's CPU time and voluntary context switches.
struct CpuUsage {
    at: Instant,
    cpu_time: Duration,
    voluntary_switches: libc::c_long,
}

impl CpuUsage {
    /// Uses libc, because rustix looks for the vDSO itself and crashes under valgrind, which unmaps it.
    fn read() -> Self {
        // SAFETY: zeros are valid for both structures, and each call writes only its own.
        let (time, usage) = unsafe {
            let (mut time, mut usage): (libc::timespec, libc::rusage) = mem::zeroed();
            libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            (time, usage)
        };
        let cpu_time = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        Self { at: Instant::now(), cpu_time, voluntary_switches: usage.ru_nvcsw }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum IdleAction {
    Poll,
    Yield,
    Sleep,
}

impl SleepPhase {
    fn new(now: Instant) -> Self {
        Self { until: now + SLEEP_PHASE, wait_began: now, batch_began: now, due: 0 }
    }

    /// Called at the first poll of a wait, and at the end of each batch.
    fn action(&mut self, now: Instant, idle_polls: u32) -> IdleAction {
        let batch_time = now - mem::replace(&mut self.batch_began, now);
        if idle_polls == 1 {
            (self.wait_began, self.due) = (now, 0);
        }
        if now - self.wait_began < SPIN || idle_polls < self.due {
            IdleAction::Poll
        } else if batch_time >= TIGHT_POLL * POLLS_PER_BATCH {
            IdleAction::Yield
        } else {
            self.due = idle_polls.wrapping_add(POLLS_PER_SLEEP);
            IdleAction::Sleep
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
                && sleep_phase.action(now, poll) == IdleAction::Sleep;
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
        thread::sleep(SAMPLE_PERIOD);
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
