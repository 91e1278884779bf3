//! Python's buffers as the library's, and the library's as Python's.

mod dlpack;
mod export;
mod lease;
mod memory;
mod owner;
mod protocol;
mod scattered;
mod strides;

pub use export::Export;
pub use lease::{Access, Lease, sweep};
pub use memory::Memory;
pub use protocol::why_not_whole_records;
