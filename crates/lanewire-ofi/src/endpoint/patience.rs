//! What a program's polling loop does with a core that others want.
//!
//! Yielding is enough among ranks of one session. But Linux shares cores among sessions and control groups
//! first, and MPICH's launcher gives each rank its own session. A yield there changes nothing, so each message
//! would cost a time slice. An endpoint that keeps losing whole slices therefore naps instead.

use std::{
    mem,
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use lanewire::Worker;
use rustix::time::{ClockId, clock_gettime};

use crate::watch::sleep_on;

const POLLS_PER_LOOK: u32 = 512;
/// A poller that is off the core for longer has lost it to a thread that kept it.
const SLICE: Duration = Duration::from_micros(500);
/// How long the naps go on. Two lost slices start them, and one soon after their end starts them again.
const SPELL: Duration = Duration::from_millis(200);
/// A nap ends at any news. This bounds the harm to a program that waits for something else.
const NAP: Duration = Duration::from_micros(250);
const POLLS_PER_NAP: u32 = 32;
/// A program whose polls take longer does work between them.
const TIGHT_POLL: Duration = Duration::from_micros(2);

/// A nap would hold up any other endpoint that the same loop polls.
static ENDPOINTS: AtomicUsize = AtomicUsize::new(0);

pub struct Patience {
    /// The time, and how long the thread had run.
    looked_at: (Instant, Duration),
    lost_slice_at: Option<Instant>,
    naps: Option<Naps>,
}

struct Naps {
    until: Instant,
    /// When the polls since the last nap or the last news began.
    since: Instant,
}

impl Patience {
    pub fn new() -> Self {
        ENDPOINTS.fetch_add(1, Ordering::Relaxed);
        Self { looked_at: (Instant::now(), Duration::ZERO), lost_slice_at: None, naps: None }
    }

    /// After a poll that found nothing, which was this many in a row.
    #[inline(always)]
    pub fn rest(&mut self, worker: &mut Worker, idle_polls: u32) {
        if self.naps.is_some() {
            self.nap(worker, idle_polls);
        } else if worker.raw().relax(idle_polls) {
            self.note_lost_slice(Instant::now());
        } else if idle_polls.is_multiple_of(POLLS_PER_LOOK) {
            self.look(idle_polls == POLLS_PER_LOOK);
        }
    }

    /// The core may also be lost elsewhere in the program's loop, and then only the thread's own clock shows it.
    #[cold]
    fn look(&mut self, is_first: bool) {
        let (now, ran) =
            (Instant::now(), Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default());
        let (then, ran_then) = mem::replace(&mut self.looked_at, (now, ran));
        if !is_first && now - then >= ran.saturating_sub(ran_then) + SLICE {
            self.note_lost_slice(now);
        }
    }

    #[cold]
    fn note_lost_slice(&mut self, now: Instant) {
        let is_second = self.lost_slice_at.replace(now).is_some_and(|before| now - before < 2 * SPELL);
        if is_second && ENDPOINTS.load(Ordering::Relaxed) == 1 {
            self.naps = Some(Naps { until: now + SPELL, since: now });
        }
    }

    #[cold]
    fn nap(&mut self, worker: &mut Worker, idle_polls: u32) {
        let is_due = idle_polls.is_multiple_of(POLLS_PER_NAP);
        let Some(naps) = self.naps.as_mut().filter(|_| is_due || idle_polls == 1) else { return };
        let now = Instant::now();
        if is_due
            && now - naps.since < TIGHT_POLL * POLLS_PER_NAP
            && worker.arm().is_ok_and(|is_armed| is_armed)
            && let Ok(descriptor) = worker.descriptor()
        {
            sleep_on(descriptor, Some(now + NAP));
        }
        naps.since = Instant::now();
        self.naps.take_if(|naps| naps.since > naps.until);
    }
}

impl Drop for Patience {
    fn drop(&mut self) {
        ENDPOINTS.fetch_sub(1, Ordering::Relaxed);
    }
}
