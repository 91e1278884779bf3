//! Moves a long message between two processes with one copy, where the ring takes two.
//!
//! The sender *offers* its buffer, and the receiver copies from it: through a mapping if that is a message buffer of the
//! library, and otherwise by a system call. It may *share* the work, by letting the sender write the second half. Both
//! claim the pieces of that half in one shared word, so the receiver takes over what a busy sender leaves.
//!
//! Either side can take its buffer back at any time, whatever the other does:
//!
//! - The sender counts a *recall* in shared memory. The receiver checks that count after each piece, and discards a
//!   piece that it may have read too late.
//! - The receiver closes the share, so that no more pieces are claimed. For a piece that is claimed already, see
//!   `Receiver::close`.

mod chooser;
mod control;
mod receiver;
mod sender;
#[cfg(all(test, not(loom)))]
mod tests;

pub use chooser::Way;
pub(super) use control::Control;
pub use control::SHARES;
pub use receiver::{Receiver, ShareState, Source, Target};
pub use sender::{Help, Sender};

/// The most that either side copies at a time. A longer piece would delay the rest of the worker's turn.
pub const PIECE: usize = 512 << 10;

/// How long messages in ordinary memory move between two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SingleCopyMode {
    /// As with `Both` or through the ring, whichever is measured to be faster.
    Auto,
    /// Through the ring.
    Off,
    /// The receiver copies alone.
    Receiver,
    /// The receiver shares the copy with the sender.
    Both,
}
