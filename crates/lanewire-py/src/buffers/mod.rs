//! Passes the memory of Python objects to the library, and the library's memory to Python.

mod borrowed;
mod device;
mod dlpack;
mod export;
mod held;
mod memory;
mod owner;
mod pool;
mod protocol;
mod strided;
mod strides;

pub use borrowed::Borrowed;
pub use device::{Operand, idle_stream, keep_mapped};
pub use export::Export;
pub use held::{BufferAccess, HeldBuffer, release_dropped};
pub use memory::{Memory, memory_of};
pub use pool::BufferPool;
pub use protocol::why_not_whole_records;
pub use strided::Transferred;
