//! The shared word through which one side asks to be woken.
//!
//! The sleeper asks, passes a heavy barrier and looks once more. The other side acts, passes a light barrier
//! and looks at the word. So one of them always sees the other, and the busy side pays for no fence.

use crate::os::{
    barrier,
    sync::{AtomicU32, Ordering},
};

/// "Wake me when you have written a frame."
pub const FRAMES: u32 = 1;
/// "Wake me when you have freed space."
pub const SPACE: u32 = 2;
/// Set for good where a side has no heavy barrier. Both sides then use full ones.
pub const FENCED: u32 = 4;

#[derive(Clone, Copy)]
pub struct Doorbell<'a>(pub &'a AtomicU32);

impl Doorbell<'_> {
    /// For the sleeper. True if the wish is new, so that a barrier and another look must follow.
    pub fn ask(self, wish: u32) -> bool {
        self.0.fetch_or(wish, Ordering::Relaxed) & wish != wish
    }

    /// For the other side, after it has acted. True if it must now wake the sleeper.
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
