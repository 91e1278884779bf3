//! Memory that peers can access: what keeps it alive, its keys, and how an access addresses it.

mod action;
mod backing;
mod buffer;
mod key;
mod local_counter;
mod mapped;
mod marks;
mod registry;
mod remote;

pub(crate) use action::{MAX_FETCH, adapter_atomic, combine, fetch};
pub(crate) use backing::Backing;
pub(crate) use buffer::BufferMemory;
pub use key::{Key, Rights};
pub(crate) use local_counter::{CounterView, LocalCounter, add_to_counter};
pub(crate) use mapped::{Directory, Mappings};
pub(crate) use marks::{Mark, Written};
pub(crate) use registry::{KeyTable, Registry};
pub use remote::Remote;
