//! A session's frames as one stream of bytes, which outlives the lanes that carry it.
//!
//! Every record and packet names its position in the stream. So any lane can send or resend any range, and
//! the reader reorders the ranges and drops duplicates. Striping, retransmission and failover are thus one
//! mechanism: when a lane fails, all unacknowledged bytes count as unsent again. Frames come out in order and
//! exactly once, so nothing above the stream knows of lanes.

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
pub use reader::{Intake, Reader, Refusal};
pub use writer::{LONG_FRAME, Writer};

/// The longest message that travels in one frame.
pub const WHOLE_LIMIT: usize = 64 << 10;
pub const CHUNK: usize = crate::wire::frame::MAX_PAYLOAD;
/// From this length on, a payload is lent to the outbox (zero-copy), and completes when it is acknowledged.
/// For a shorter one, a copy costs less than that wait.
pub const WORTH_LENDING: usize = 16 << 10;
/// A reply up to this length is written from the user's buffer, and then copied into the replay log while the
/// peer reads it. That costs less than the peer's write of an acknowledgement.
pub const WORTH_COPYING_BACK: usize = 128 << 10;
/// A stream that is trimmed may leave fewer bytes than this unacknowledged, as they are not worth a frame.
const WORTH_TRIMMING: usize = 2 << 10;
/// The reordering window: no range may end further than this past the first byte that the reader lacks.
pub const WINDOW: u64 = 16 << 20;
pub const MAX_RAILS: usize = 16;
