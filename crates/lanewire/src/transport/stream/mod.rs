//! A session's frames as one stream of bytes, which outlives the lanes that carry it.
//!
//! Whatever a lane carries names its position in the stream. So any lane can carry any part, and carry it again:
//! the reader puts the parts in order and skips what it has had. That is all there is to striping and failover.

mod assembly;
mod lane;
mod meter;
mod outbox;
mod parser;
mod reader;
#[cfg(all(test, not(loom)))]
mod tests;
mod unparsed;
mod watch;
mod writer;

pub use assembly::Assembly;
pub use lane::{Carrier, Lane, LaneId};
pub use outbox::Outbox;
pub use parser::{Parser, Piece};
pub use reader::{Intake, Reader};
pub use writer::{LONG_FRAME, Writer};

/// The longest message that travels in one frame.
pub const WHOLE_LIMIT: usize = 64 << 10;
pub const CHUNK: usize = crate::wire::frame::MAX_PAYLOAD;
/// A shorter transfer is copied, which costs less than waiting for its acknowledgement.
pub const WORTH_LENDING: usize = 16 << 10;
/// An answer up to this length is copied after all, which costs less than the write that would confirm it.
pub const WORTH_COPYING_BACK: usize = 128 << 10;
/// No part may end further than this beyond the first byte that its reader lacks.
pub const WINDOW: u64 = 16 << 20;
pub const MAX_RAILS: usize = 16;
