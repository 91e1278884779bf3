//! NVIDIA's driver, which is loaded at run time and started only for a device buffer.

mod abi;
mod detect;
mod device;
mod driver;
mod export;
mod import;
mod ipc;
mod pinned;

use super::library::{Library, functions};
pub use detect::{detect_pointers, device_of_foreign, is_detecting};
pub use device::{Device, Event, Lines, Stream};
pub use driver::{current_device, device_names, device_of};
pub use export::{Export, Exports, RawExport};
pub use import::Import;
pub use pinned::{Block, Pinned};
