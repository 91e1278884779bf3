//! Chooses between the ring and a single copy for messages in ordinary memory, by timing both.
//!
//! Which is faster depends on the processor, the kernel, the size of the pages, and on whether the sender has a core to
//! itself. On AMD's Zen 5 the ring wins at most sizes, and on Intel's Ice Lake the single copy does. So for each size
//! class (a power of two), the receiver now and then times some messages on the present way and some on the other.

/// The lengths from 32 KiB on. All from 64 MiB on are one class.
const CLASSES: usize = 12;
/// The messages before the first trial, by when the ring's pages have been faulted in.
const WARM_UP: u16 = 8;
/// The messages between two trials. The number doubles while the choice stands, so that trials cost under 1%.
const FIRST_PERIOD: u16 = 256;
const LAST_PERIOD: u16 = 8192;
/// A trial is given up after this many messages, as when the sender's buffers cannot be offered.
const TRIAL_LIMIT: u16 = 512;
/// The batches that are timed on each way. The first is dropped, as it includes moving the buffers between the caches.
const BATCHES: usize = 4;
/// A batch has this many bytes, in at most this many messages. Programs send in bursts, and a few messages of one burst
/// would not show how well the copies overlap with the program's work.
const BATCH_LEN: usize = 4 << 20;
const BATCH_MESSAGES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    #[default]
    Ring,
    SingleCopy,
}

#[derive(Default)]
pub struct Chooser([Class; CLASSES]);

struct Class {
    best: Way,
    phase: Phase,
    /// The messages until the phase ends.
    left: u16,
    period: u16,
    times: [u32; BATCHES],
    timed: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Settled,
    TimingBest,
    /// With the time of the best way.
    TimingOther(u32),
}

impl Default for Class {
    fn default() -> Self {
        let (best, phase) = (Way::Ring, Phase::Settled);
        Self { best, phase, left: WARM_UP, period: FIRST_PERIOD / 2, times: [0; BATCHES], timed: 0 }
    }
}

impl Class {
    fn way(&self) -> Way {
        match (self.phase, self.best) {
            (Phase::TimingOther(_), Way::Ring) => Way::SingleCopy,
            (Phase::TimingOther(_), Way::SingleCopy) => Way::Ring,
            _ => self.best,
        }
    }

    fn begin(&mut self, phase: Phase) {
        (self.phase, self.left, self.times, self.timed) = (phase, TRIAL_LIMIT, [0; BATCHES], 0);
    }

    fn settle(&mut self, best: Way) {
        self.period = if best == self.best { LAST_PERIOD.min(2 * self.period) } else { FIRST_PERIOD };
        // With many messages in flight, a trial is longer, and more go on its way after it has ended.
        self.period = self.period.max(64 * (TRIAL_LIMIT - self.left));
        (self.best, self.phase, self.left) = (best, Phase::Settled, self.period);
    }
}

fn class_of(len: usize) -> usize {
    ((len >> 15).max(1).ilog2() as usize).min(CLASSES - 1)
}

impl Chooser {
    pub fn way(&self, len: usize) -> Way {
        self.0[class_of(len)].way()
    }

    pub fn is_timing(&self, len: usize) -> bool {
        self.0[class_of(len)].phase != Phase::Settled
    }

    /// Counts a message that has arrived. `time` is in nanoseconds for each MiB, if its way had the link to itself.
    pub fn record(&mut self, len: usize, way: Way, time: Option<u32>) {
        let class = &mut self.0[class_of(len)];
        class.left -= 1;
        let batch = (BATCH_LEN >> (15 + class_of(len))).clamp(1, BATCH_MESSAGES);
        if let Some(time) = time.filter(|_| class.phase != Phase::Settled && way == class.way()) {
            let total = &mut class.times[usize::from(class.timed) / batch];
            (*total, class.timed) = (total.saturating_add(time), class.timed + 1);
        }
        let median = (class.phase != Phase::Settled && usize::from(class.timed) == BATCHES * batch)
            .then(|| *class.times[1..].select_nth_unstable(1).1);
        // A single copy must win by an eighth, as it also keeps the sender's buffer for longer.
        let weighed =
            |way, time: u32| if way == Way::SingleCopy { time.saturating_add(time / 8) } else { time };
        // A way that is far behind after one batch gets no more, as its trial is what costs the most.
        let is_hopeless = |best: u32| {
            usize::from(class.timed) == 2 * batch && class.times[1] > best.saturating_add(best / 2)
        };
        match (class.phase, median.map(|time| weighed(way, time))) {
            (Phase::TimingBest, Some(time)) => class.begin(Phase::TimingOther(time)),
            (Phase::TimingOther(best), Some(time)) if time < best => class.settle(way),
            (Phase::TimingOther(_), Some(_)) => class.settle(class.best),
            (Phase::TimingOther(best), None) if is_hopeless(best) => class.settle(class.best),
            _ if class.left != 0 => {}
            (Phase::Settled, _) => class.begin(Phase::TimingBest),
            _ => class.settle(class.best),
        }
    }
}
