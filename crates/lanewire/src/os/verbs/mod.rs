//! RDMA devices, through libibverbs. It is loaded when a host turns out to have one.

mod abi;
mod device;
mod library;
mod memory;
mod pair;
mod ports;
mod queues;
mod request;

pub use device::{Device, PortState, locked_memory_limit, prefers_relaxed_ordering};
pub use library::device_names;
pub use memory::{Access, Binding, Keys, MemoryWindow, Registration};
pub use pair::{MAX_INLINE, QueuePair, Route};
pub use ports::{Fabric, FoundGid, FoundPort, place_on_host, ports};
pub use queues::{Completion, Failure, Queues};
pub use request::{Atomic, Local, Request, Verb};
