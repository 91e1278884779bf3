//! InfiniBand and RoCE. A reliable connection (an RC queue pair) carries a session's stream in sends. Bulk
//! data bypasses the stream as [`RdmaOp`]s: RDMA reads and writes that are striped over all verbs lanes.
//!
//! An RDMA operation is only a shortcut. If it fails, its transfer goes on as frames, so errors and failover
//! need no second mechanism. A lane is down when a work request fails or stalls, or when its device fails.

mod adapter;
mod builder;
mod connection;
mod hardware;
mod loopback;
mod pin;
mod rdma_ops;
mod reader;
mod receives;
mod slots;
mod work;

pub use adapter::{Adapters, ConnectionId, MAX_BACKLOG, Outcome, Proposal};
pub use hardware::{Hardware, PortIndices};
pub use loopback::Loopback;
pub use pin::Pin;
pub use rdma_ops::{Ending, Issue, Piece, Purpose, RdmaDirection, RdmaOp, Regions, Spare};
pub use reader::CompletionReader;
pub use work::RdmaWork;

/// The longest message that travels in one frame, which then fits one receive buffer.
pub const WHOLE_LIMIT: usize = 8 << 10;
/// Shorter runs of memory are copied, which costs less than a work request for each.
pub const LONG_RUN: usize = 2048;
/// The most runs that are transferred zero-copy. An [`RdmaOp`] keeps a piece for each, and a strided layout
/// can describe more of them than fit in memory.
pub const MAX_RUNS: usize = 1 << 17;
