//! The checks of the library's parsers and protocol. Those are private, so this crate compiles their source, as the simulator does.
#![allow(
    dead_code,
    unused_imports,
    unfulfilled_lint_expectations,
    reason = "the library's source is checked in its own crate"
)]

#[path = "../../../crates/lanewire/src"]
mod source {
    pub mod config;
    pub mod error;
    pub mod handover;
    pub mod job {
        pub mod launcher;
    }
    pub mod memory;
    pub mod message;
    pub mod os;
    pub mod redaction;
    pub mod region;
    pub mod transport;
    pub mod wire;
}
// These name their own paths from the crate's root.
#[path = "../../../crates/lanewire/src/link/mod.rs"]
mod link;
#[path = "../../../crates/lanewire-cli/src/run/pmi.rs"]
mod pmi_server;
#[path = "../../../crates/lanewire/src/protocol/mod.rs"]
mod protocol;
#[path = "../../../crates/lanewire/src/wireup/mod.rs"]
mod wireup;

use source::{error::*, memory::Element, *};

pub mod addresses;
pub mod frames;
mod input;
pub mod keys;
pub mod launchers;
pub mod packets;
pub mod settings;
pub use protocol::fuzzing::check as check_protocol;
