//! RDMA devices, through libibverbs. It is loaded when a host turns out to have one.

mod abi;
mod device;
mod library;
mod pair;
mod ports;
mod queues;

pub use device::{Access, Device, Keys, PortState, Registration, locked_memory_limit};
pub use library::device_names;
pub use pair::{QueuePair, Request, Route, Verb};
pub use ports::{Fabric, FoundGid, FoundPort, place_on_host, ports};
pub use queues::{Completion, Failure, Queues};
