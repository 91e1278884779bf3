//! Events for the program's `tracing` subscriber.

/// As the `tracing` macro that is named first. A subscriber is user code that runs in the middle of the engine's work,
/// on any thread, so its panic ends here: unwinding would leave operations that point into freed buffers.
macro_rules! log {
    ($level:ident, $($event:tt)*) => {{
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tracing::$level!($($event)*)))
            .map_err(std::mem::forget);
    }};
}
pub(crate) use log;
