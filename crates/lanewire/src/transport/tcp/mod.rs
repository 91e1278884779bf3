//! A TCP connection that carries parts of a session's stream, as records.

mod receiver;
mod sender;
#[cfg(all(test, not(loom)))]
mod tests;

pub use receiver::{Item, Receiver};
pub use sender::Sender;

/// The most unsent data that the kernel should hold, so that small messages can overtake bulk.
pub const KERNEL_UNSENT: usize = 1 << 20;
/// What a connection's ciphers are derived for.
pub const PURPOSE: &[u8] = b"tcp";
