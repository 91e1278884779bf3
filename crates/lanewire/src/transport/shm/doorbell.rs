//! The shared word through which one side asks to be woken.
//!
//! The sleeper sets a flag, passes a heavy barrier (`membarrier`) and checks the ring once more. The other
//! side updates the ring, passes a light barrier and checks the flag. So at least one of them sees the
//! other's store, and the busy side pays for no fence.

use crate::os::{
    barrier,
    sync::{AtomicU32, Ordering},
};

/// Asks for a wake-up when a frame has been written.
pub const FRAMES: u32 = 1;
/// Asks for a wake-up when space has been freed.
pub const SPACE: u32 = 2;
/// Set permanently if a side cannot use `membarrier`. Both sides then use full fences.
pub const FENCED: u32 = 4;

#[derive(Clone, Copy)]
pub struct Doorbell<'a>(pub &'a AtomicU32);

impl Doorbell<'_> {
    /// Called by the sleeper. True if the flag was not set yet, in which case the caller must pass a heavy
    /// barrier and check the ring again.
    pub fn ask(self, event: u32) -> bool {
        self.0.fetch_or(event, Ordering::Relaxed) & event != event
    }

    /// Called by the other side after it has updated the ring. True if it must now wake the sleeper.
    #[inline(always)]
    pub fn must_ring(self, event: u32) -> bool {
        barrier::light();
        self.0.load(Ordering::Relaxed) & (event | FENCED) != 0 && self.take(event)
    }

    #[cold]
    fn take(self, event: u32) -> bool {
        barrier::full();
        self.0.load(Ordering::Relaxed) & event != 0
            && self.0.fetch_and(!event, Ordering::Relaxed) & event != 0
    }
}
