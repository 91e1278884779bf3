//! Paces a program's polling loop.

use lanewire::Worker;

/// After this many idle polls, a worker with nothing in flight is polled only once in `DORMANT_STRIDE` calls. Open MPI
/// polls its one-sided worker in every wait, and each poll of a worker without busy lanes costs a system call.
const DORMANT_AFTER: u32 = 1 << 12;
const DORMANT_STRIDE: u32 = 32;

/// Counts the polls in a row that have found nothing.
#[derive(Default)]
pub struct IdlePolls(u32);

impl IdlePolls {
    /// Counts a poll. False if it may be left out, given whether the worker has nothing in flight.
    #[inline(always)]
    pub fn is_due(&mut self, is_dormant: impl FnOnce() -> bool) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0 <= DORMANT_AFTER || !is_dormant() || self.0.is_multiple_of(DORMANT_STRIDE)
    }

    /// For a poll that has found nothing.
    #[inline(always)]
    pub fn back_off(&self, worker: &mut Worker) {
        worker.back_off(self.0);
    }

    /// For a poll that has found something, and before a sleep, as the very next poll must see what ends that.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.0 = 0;
    }
}
