//! The policy of every wait: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use super::Context;
use crate::os;

/// After this much idle time a wait starts to yield: a prompt reply from another core would have come by
/// then, and other threads may want this core.
const YIELD_AFTER: Duration = Duration::from_micros(40);
/// A yield that takes longer has let another thread run.
const SLOW_YIELD: Duration = Duration::from_micros(3);
/// A yield that takes longer has lost a whole time slice to a compute-bound thread.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// For this long after a lost time slice, waits sleep instead of yielding, because the scheduler gives a
/// woken thread its core back at once.
const NO_YIELD_PERIOD: Duration = Duration::from_millis(100);
/// While sleeps keep ending quickly, the spin time doubles, up to this multiple of its setting.
const MAX_SPIN_FACTOR: u32 = 16;
/// After this many quick yields in a row, the core no longer counts as contended.
const CONTENTION_YIELDS: u32 = 16;
/// A polling loop yields after this many idle polls. They take longer than a prompt reply from another core.
const POLLS_PER_YIELD: u32 = 512;
/// That number doubles with each yield that finds the core free, up to this.
const MAX_POLLS_PER_YIELD: u32 = 4096;
/// The longest spin of a caller that blocks others meanwhile, such as a future's poll. It covers a round trip
/// on a local network.
const BRIEF_SPIN: Duration = Duration::from_micros(50);
/// After unsuccessful brief spins, up to this many waits skip theirs.
const MAX_SKIPPED_SPINS: u32 = 63;

/// Decides whether an idle wait spins, yields its core or sleeps. All of the library's waits follow it, and a
/// runtime with a loop of its own can too.
///
/// A wait spins for `LANEWIRE_SPIN`, and yields during the later part of that time. The policy learns from
/// each yield whether other threads want the core, and then yields or sleeps sooner. So keep one for each
/// loop.
///
/// ```
/// use lanewire::WaitStep;
/// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// # worker.send(peer, 1, b"x")?;
/// # fn epoll_wait(_: std::os::fd::BorrowedFd<'_>) {}
/// let (mut policy, start) = (worker.context().wait_policy(), std::time::Instant::now());
/// while worker.try_probe(1)?.is_none() {
///     match policy.step(start.elapsed()) {
///         WaitStep::Yield => _ = policy.yield_core(),
///         WaitStep::Sleep if worker.arm()? => epoll_wait(worker.descriptor()?),
///         _ => {}
///     }
/// }
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WaitPolicy {
    /// How long a wait spins before it sleeps, as configured.
    spin: Duration,
    /// The current multiplier of `spin`. It grows while sleeps are short.
    spin_factor: u32,
    /// How many times the fast receive path polls its ring. A poll takes about 30 ns.
    most_ring_polls: u32,
    /// The same, or zero while the core is contended.
    ring_polls: u32,
    /// Non-zero while other threads seem to want this core. Each quick yield counts it down.
    contention: u32,
    /// A power of two, and 1 while the core is contended.
    polls_per_yield: u32,
    /// Until this time, waits sleep instead of yielding, as a compute-bound thread seems to share the core.
    no_yield_until: Option<Instant>,
    /// How many more waits skip their brief spin, and how many will if the next one is unsuccessful.
    skips: u32,
    penalty: u32,
}

/// What an idle wait does next. No variant will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStep {
    /// Poll again.
    Spin,
    /// Call [`WaitPolicy::yield_core`], and then poll again.
    Yield,
    /// [Arm](super::Worker::arm) the worker, and sleep on its descriptor.
    Sleep,
}

impl Context {
    /// A new policy for waiting, with this context's `LANEWIRE_SPIN`.
    pub fn wait_policy(&self) -> WaitPolicy {
        let spin = self.local.config.spin;
        let ring_polls = (spin.as_nanos().min(2000) / 32) as u32;
        WaitPolicy {
            spin,
            spin_factor: 1,
            most_ring_polls: ring_polls,
            ring_polls,
            contention: 0,
            polls_per_yield: POLLS_PER_YIELD,
            no_yield_until: None,
            skips: 0,
            penalty: 0,
        }
    }
}

impl WaitPolicy {
    /// The next step of a wait that has seen no activity for `idle`.
    pub fn step(&mut self, idle: Duration) -> WaitStep {
        self.no_yield_until.take_if(|until| *until <= os::now());
        if idle >= self.spin * self.spin_factor {
            WaitStep::Sleep
        } else if self.no_yield_until.is_some() {
            self.set_contention(0);
            if idle >= YIELD_AFTER / 2 { WaitStep::Sleep } else { WaitStep::Spin }
        } else if self.contention != 0 || idle >= YIELD_AFTER {
            WaitStep::Yield
        } else {
            WaitStep::Spin
        }
    }

    /// Yields the core, and returns whether another thread ran. Hold no lock that other threads may want.
    pub fn yield_core(&mut self) -> bool {
        let (start, before) = (os::now(), os::thread::preemptions());
        os::thread::yield_now();
        let now = os::now();
        let was_slow = now - start > SLOW_YIELD && os::thread::preemptions() != before;
        if was_slow && now - start > LOST_SLICE {
            self.no_yield_until = Some(now + NO_YIELD_PERIOD);
        }
        self.set_contention(if was_slow { CONTENTION_YIELDS } else { self.contention.saturating_sub(1) });
        was_slow
    }

    fn set_contention(&mut self, contention: u32) {
        (self.contention, self.ring_polls) =
            (contention, if contention == 0 { self.most_ring_polls } else { 0 });
        self.polls_per_yield = match contention {
            0 => (2 * self.polls_per_yield).clamp(POLLS_PER_YIELD, MAX_POLLS_PER_YIELD),
            _ => 1,
        };
    }

    /// Spins longer after a short sleep. If waking takes longer than the spin time, two peers in a ping-pong
    /// would otherwise sleep on every message.
    pub(super) fn record_sleep(&mut self, slept: Duration, has_timed_out: bool) {
        let was_short = slept < self.spin * MAX_SPIN_FACTOR && self.contention == 0 && !has_timed_out;
        self.spin_factor = if was_short { MAX_SPIN_FACTOR.min(self.spin_factor * 2) } else { 1 };
    }

    /// For a caller's polling loop, after this many idle polls in a row.
    #[inline(always)]
    pub(super) fn is_yield_due(&self, idle_polls: u32) -> bool {
        idle_polls & (self.polls_per_yield - 1) == 0
    }

    /// How many times the fast receive path may poll the rings. Zero while the core is contended.
    #[inline(always)]
    pub(super) fn ring_polls(&self) -> u32 {
        self.ring_polls
    }

    /// Runs an attempt of a call that must not block, with the number of times that it may poll the rings. That is zero
    /// without `may_spin`, and mostly zero while such spins find nothing.
    #[inline(always)]
    pub(super) fn spin_in_poll<T>(
        &mut self,
        may_spin: bool,
        attempt: impl FnOnce(u32) -> Option<T>,
    ) -> Option<T> {
        let spins = if may_spin && self.allows_brief_spin() { self.ring_polls } else { 0 };
        let found = attempt(spins);
        if spins != 0 {
            self.record_brief_spin(found.is_some());
        }
        found
    }

    /// The longest spin of a caller that blocks others meanwhile.
    #[inline]
    pub(crate) fn brief_spin(&self) -> Duration {
        self.spin.min(BRIEF_SPIN)
    }

    /// Whether a future or a poll may spin briefly. Unsuccessful spins make it back off exponentially.
    #[inline]
    pub(crate) fn allows_brief_spin(&mut self) -> bool {
        let is_skipped = self.skips != 0;
        self.skips -= u32::from(is_skipped);
        !is_skipped && !self.spin.is_zero()
    }

    #[inline]
    pub(crate) fn record_brief_spin(&mut self, has_succeeded: bool) {
        self.skips = if has_succeeded { 0 } else { self.penalty };
        self.penalty = if has_succeeded { 0 } else { MAX_SKIPPED_SPINS.min(2 * self.penalty + 1) };
    }
}
