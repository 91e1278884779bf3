//! The shared word through which one side asks to be woken.
//!
//! The sleeper sets a flag, fences and checks the ring once more. The other side updates the ring, fences and
//! checks the flag. So at least one of them sees the other's store.
//!
//! A fence would slow a busy ring, so the updating side leaves it out after some updates that nobody slept
//! through, and says so in the word. The next request turns the fences on again. That one request may cross an
//! update which is still in the other core's store buffer, so that neither side sees the other's store. The
//! sleeper is told of this, and checks the ring again by a timer, long after any store buffer has drained.
//! No other process is interrupted, as it would be by a heavy barrier.

use crate::os::{
    barrier,
    sync::{AtomicU32, Ordering},
};

/// Asks for a wake-up when a frame has been written.
pub const FRAMES: u32 = 1;
/// Asks for a wake-up when space has been freed.
pub const SPACE: u32 = 2;
/// So many fences cost about as much as the sleeper's timer.
pub const FENCES_AFTER_REQUEST: u8 = 16;

/// The flag that makes the updating side fence before it checks for an event's request. A request sets both.
const fn fenced(event: u32) -> u32 {
    event << 2
}

/// What a request for a wake-up found. The greatest of several says what their sleeper must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WakeRequest {
    /// An earlier request still stands.
    Standing,
    /// Each update from now on is either seen by the next check of the ring, or rings.
    Fenced,
    /// An update may do neither, so the ring must also be checked a little later.
    Unfenced,
}

#[derive(Clone, Copy)]
pub struct Doorbell<'a>(pub &'a AtomicU32);

impl Doorbell<'_> {
    /// Called by the updating side before its first update, so that a ring which was never busy needs no timer.
    pub fn start_fenced(self) {
        self.0.fetch_or(fenced(FRAMES | SPACE), Ordering::Relaxed);
    }

    /// Called by the sleeper, which must check the ring afterwards.
    pub fn ask(self, event: u32) -> WakeRequest {
        if self.0.load(Ordering::Relaxed) & event != 0 {
            return WakeRequest::Standing;
        }
        let before = self.0.fetch_or(event | fenced(event), Ordering::Relaxed);
        barrier::full();
        if before & fenced(event) != 0 { WakeRequest::Fenced } else { WakeRequest::Unfenced }
    }

    /// Called by a sleeper that is awake again and polls the ring, to save the other side a system call.
    pub fn withdraw(self, event: u32) {
        if self.0.load(Ordering::Relaxed) & event != 0 {
            self.0.fetch_and(!event, Ordering::Relaxed);
        }
    }

    /// Called by the other side after it has updated the ring. True if it must now wake the sleeper.
    /// `idle_fences` counts its fences since the last request.
    #[inline(always)]
    pub fn must_ring(self, event: u32, idle_fences: &mut u8) -> bool {
        barrier::light();
        self.0.load(Ordering::Relaxed) & fenced(event) != 0 && self.take(event, idle_fences)
    }

    #[cold]
    #[inline(never)]
    fn take(self, event: u32, idle_fences: &mut u8) -> bool {
        barrier::full();
        let word = self.0.load(Ordering::Relaxed);
        if word & event != 0 {
            *idle_fences = 0;
            return self.0.fetch_and(!event, Ordering::Relaxed) & event != 0;
        }
        *idle_fences = idle_fences.saturating_add(1);
        if *idle_fences >= FENCES_AFTER_REQUEST {
            // This fails if a request has come meanwhile, as that counts on the fences.
            let (unfenced, order) = (word & !fenced(event), Ordering::Relaxed);
            if self.0.compare_exchange(word, unfenced, order, order).is_ok() {
                *idle_fences = 0;
            }
        }
        false
    }
}
