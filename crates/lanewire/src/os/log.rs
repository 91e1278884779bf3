//! Events for the program's `tracing` subscriber.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::exit::Activity;

/// Logs like the `tracing` macro of the level given first, through [`run_subscriber`].
macro_rules! log {
    ($level:ident, $($event:tt)*) => {
        $crate::os::run_subscriber(|| tracing::$level!($($event)*))
    };
}
pub(crate) use log;

/// Emits an event, and catches any panic. A subscriber is user code that runs in the middle of the engine's
/// work, on any thread, and unwinding from there would leave operations that point into freed buffers.
#[cold]
#[inline(never)]
pub fn run_subscriber(event: impl FnOnce()) {
    if Activity::current() != Activity::Exiting {
        let _ = Activity::Logging.during(|| catch_unwind(AssertUnwindSafe(event)).map_err(std::mem::forget));
    }
}
