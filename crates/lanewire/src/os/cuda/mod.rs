//! NVIDIA's driver, which is loaded at run time and started only for a device buffer.

mod abi;
mod device;
mod driver;
mod export;
mod import;
mod ipc;
mod pinned;

use super::library::{Library, functions};
pub use device::{Device, Event, Lines, Stream};
pub use driver::{current_device, detect_pointers, device_names, device_of, device_of_foreign, is_detecting};
pub use export::{Export, Exports};
pub use import::Import;
pub use pinned::{Block, Pinned};
