//! Puts, gets and atomics. `direct` does them in a peer's mapped memory. Otherwise the `initiator` sends them, and the
//! `target` executes those that come as frames. `watches` are the waits for their counters.

mod adapter_atomic;
mod direct;
mod initiator;
mod target;
mod watches;

pub use direct::{LongCopies, get_mapped, put_mapped, write_mapped};
pub use initiator::{Initiator, order_direct_accesses};
pub use target::Target;
pub use watches::Watches;
