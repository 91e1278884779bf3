//! Chooses whether a block is written with plain stores, through the caches, or with non-temporal stores,
//! through main memory. The latter need x86-64 with AVX.
//!
//! Between cores that share no cache, taking a cache line back from the reader can cost ten times as much as
//! a non-temporal store. Between other cores it costs less. Threads migrate and virtual machines hide their
//! topology, so the writer measures: it times both routes on 6 of every 1,024 blocks of each size class (a
//! power of two).

use std::time::Duration;

/// Shorter blocks always go through the caches.
pub const LEAST: usize = 1 << 10;
const CLASSES: usize = 6;
/// Each route is timed this often in a round, and the median is used.
const SAMPLES: usize = 3;
/// The number of blocks in a round. Timing starts at block [`TIMED_FROM`], by when the ring's pages have been
/// faulted in.
const ROUND: u16 = 1024;
const TIMED_FROM: u16 = 96;
/// Non-temporal stores are chosen only if they are this many times faster, as the reader must then fetch the
/// block from main memory.
const MARGIN: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Caches,
    Memory,
}

/// The size class of a block of at least [`LEAST`] bytes.
#[inline(always)]
pub fn class(len: usize) -> usize {
    ((len / LEAST).ilog2() as usize).min(CLASSES - 1)
}

/// Holds the timings of each size class, and the route chosen from them.
#[derive(Default)]
pub struct Router {
    /// A bit for each class that goes through memory.
    through_memory: u32,
    blocks: [u16; CLASSES],
    /// Nanoseconds for each KiB: by class, route and sample.
    times: [[[u16; SAMPLES]; 2]; CLASSES],
}

impl Router {
    /// The route of the next block, and whether its copy is to be timed.
    #[inline(always)]
    pub fn next(&mut self, len: usize) -> (Route, bool) {
        let class = class(len);
        self.blocks[class] = (self.blocks[class] + 1) % ROUND;
        match self.sample(class) {
            Some((route, _)) => (route, true),
            None if self.through_memory >> class & 1 != 0 => (Route::Memory, false),
            None => (Route::Caches, false),
        }
    }

    #[inline(always)]
    fn sample(&self, class: usize) -> Option<(Route, usize)> {
        let at = usize::from(self.blocks[class].wrapping_sub(TIMED_FROM));
        (at < 2 * SAMPLES).then_some((if at < SAMPLES { Route::Caches } else { Route::Memory }, at % SAMPLES))
    }

    /// Records the copy time of the block last passed to [`next`](Self::next). Returns the bitmask of the
    /// classes that go through memory, if it has changed.
    pub fn record(&mut self, len: usize, time: Duration) -> Option<u32> {
        let class = class(len);
        let ((route, sample), times) = (self.sample(class)?, &mut self.times[class]);
        times[route as usize][sample] = (time.as_nanos() * 1024 / len as u128).try_into().unwrap_or(u16::MAX);
        if (route, sample) != (Route::Memory, SAMPLES - 1) {
            return None;
        }
        let [caches, memory] = times.map(|mut times| u32::from(*times.select_nth_unstable(SAMPLES / 2).1));
        let chosen = self.through_memory & !(1 << class) | u32::from(caches > MARGIN * memory) << class;
        (std::mem::replace(&mut self.through_memory, chosen) != chosen).then_some(chosen)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Writes a round of blocks that take so many nanoseconds by each route, and counts those that went through memory.
    fn round(router: &mut Router, len: usize, mut nanos: impl FnMut(Route) -> u64) -> usize {
        let write = |_| {
            let (route, is_timed) = router.next(len);
            is_timed.then(|| router.record(len, Duration::from_nanos(nanos(route))));
            route
        };
        (0..ROUND).map(write).filter(|&route| route == Route::Memory).count()
    }

    fn costs(caches: u64, memory: u64) -> impl Fn(Route) -> u64 {
        move |route| if route == Route::Caches { caches } else { memory }
    }

    #[test]
    fn each_size_follows_its_own_times_as_they_change() {
        let (router, most) = (&mut Router::default(), usize::from(ROUND) - SAMPLES);
        assert_eq!(round(router, 4096, costs(500, 400)), SAMPLES);
        round(router, 4096, costs(3000, 400));
        assert_eq!(round(router, 4096, costs(3000, 400)), most);
        assert_eq!(round(router, 1024, costs(200, 200)), SAMPLES);
        round(router, 4096, costs(500, 400));
        assert_eq!(round(router, 4096, costs(500, 400)), SAMPLES);
    }

    #[test]
    fn one_interrupted_copy_decides_nothing() {
        let mut interruption = Some(u64::MAX);
        let nanos = |route| interruption.take().unwrap_or(costs(500, 400)(route));
        assert_eq!(round(&mut Router::default(), 4096, nanos), SAMPLES);
    }
}
