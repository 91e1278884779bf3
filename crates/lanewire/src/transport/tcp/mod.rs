//! A TCP connection that carries parts of a session's stream, as records.

mod receiver;
mod sealer;
mod sender;
mod staged;
#[cfg(all(test, not(loom)))]
mod tests;

pub use receiver::{Item, Receiver};
pub use sender::Sender;

/// The most unsent data that the kernel should hold (`TCP_NOTSENT_LOWAT`), so that small messages can
/// overtake bulk data.
pub const KERNEL_UNSENT: usize = 1 << 20;
/// The label with which a connection's keys are derived.
pub const PURPOSE: &[u8] = b"tcp";
