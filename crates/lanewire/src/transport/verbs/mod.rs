//! InfiniBand and RoCE. A reliable connection (an RC queue pair) carries a session's stream in sends. Bulk
//! data bypasses the stream as [`RdmaOp`]s: RDMA reads and writes that are striped over all verbs lanes.
//!
//! An RDMA operation is only a shortcut. If it fails, its transfer goes on as frames, so errors and failover
//! need no second mechanism. Failed completions decide that a lane is down, and the device's asynchronous
//! events are not read.

mod adapter;
mod connection;
mod hardware;
mod pin;
mod rdma_ops;
mod reader;
mod slots;

pub use adapter::{Adapters, ConnectionId, MAX_BACKLOG, Proposal};
pub use connection::RdmaWork;
pub use hardware::{Hardware, PortIndices};
pub use pin::Pin;
pub use rdma_ops::{Issue, Piece, Purpose, RdmaDirection, RdmaOp, Regions, Spare};
pub use reader::CompletionReader;

/// The longest message that travels in one frame, which then fits one receive buffer.
pub const WHOLE_LIMIT: usize = 8 << 10;
/// Shorter runs of memory are copied, which costs less than a work request for each.
pub const LONG_RUN: usize = 2048;
/// The most runs that are transferred zero-copy. An [`RdmaOp`] keeps a piece for each, and a strided layout
/// can describe more of them than fit in memory.
pub const MAX_RUNS: usize = 1 << 17;
