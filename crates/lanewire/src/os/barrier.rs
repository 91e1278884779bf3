//! Asymmetric memory barriers: the busy side pays nothing, and the rare side pays a system call.
//!
//! A [`light`] and a heavy barrier order a store and a later load as two `SeqCst` fences would. Where the
//! kernel refuses `membarrier`, both sides must use [`full`].

use rustix::thread::{MembarrierCommand, membarrier};

use super::sync::{Ordering, fence};

#[cfg(loom)]
thread_local! {
    /// loom has no heavy barrier. A model stands in for one by making the light barrier a full fence, and
    /// otherwise leaves that without effect.
    pub static MODEL_HAS_HEAVY: std::cell::Cell<bool> = const { std::cell::Cell::new(true) };
}

/// Registers this process for `membarrier`, and returns whether the kernel allows it.
pub fn register() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
        && membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

#[inline(always)]
pub fn light() {
    #[cfg(not(loom))]
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
    #[cfg(loom)]
    if MODEL_HAS_HEAVY.get() {
        full();
    }
}

#[inline]
pub fn full() {
    fence(Ordering::SeqCst);
}

/// Pairs with the light barriers of this process's threads. False if the kernel refused.
#[must_use]
pub fn heavy_in_process() -> bool {
    heavy(MembarrierCommand::PrivateExpedited)
}

/// Pairs with the light barriers of every registered process on this host. False if the kernel refused.
#[must_use]
pub fn heavy_on_host() -> bool {
    heavy(MembarrierCommand::GlobalExpedited)
}

fn heavy(command: MembarrierCommand) -> bool {
    full();
    cfg!(loom) || membarrier(command).is_ok()
}
