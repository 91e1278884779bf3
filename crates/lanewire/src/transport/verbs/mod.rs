//! InfiniBand and RoCE. A reliable connection carries a session's stream in sends, and its [`RdmaOp`]s in RDMA reads and
//! writes.

mod adapter;
mod connection;
mod hardware;
mod inbox;
mod pin;
mod rdma_ops;
mod slots;

pub use adapter::{Adapters, ConnectionId, MAX_BACKLOG, Proposal};
pub use connection::{Outcome, RdmaWork};
pub use hardware::{Hardware, Slots};
pub use inbox::Inbox;
pub use pin::Pin;
pub use rdma_ops::{Issue, Piece, Purpose, RdmaDirection, RdmaOp, Spare};

/// The longest message that travels in one frame, which then fits one receive buffer.
pub const WHOLE_LIMIT: usize = 8 << 10;
/// Shorter runs of memory are copied, which costs less than a work request for each.
pub const LONG_RUN: usize = 2048;
/// A move lists its pieces, and a strided layout can describe more of them than memory holds.
pub const MAX_RUNS: usize = 1 << 17;
