//! TCP: frames in a byte stream that outlives the connections that carry it.

mod outbox;
mod reader;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

pub use reader::{Piece, Reader};
pub use writer::Writer;

/// The longest message that travels in one frame.
pub const WHOLE_LIMIT: usize = 64 << 10;
pub const CHUNK: usize = crate::wire::frame::MAX_PAYLOAD;
/// A shorter transfer is copied, which costs less than waiting for its acknowledgement.
pub const WORTH_LENDING: usize = 16 << 10;
/// The most unsent data that the kernel should hold, so that small messages can overtake bulk.
pub const KERNEL_UNSENT: usize = 1 << 20;
