//! The checks of the library's parsers. Those are private, so this crate compiles their source, as the simulator does.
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
    pub mod link;
    pub mod memory;
    pub mod message;
    pub mod os;
    pub mod protocol;
    pub mod redaction;
    pub mod region;
    pub mod transport;
    pub mod wire;
    pub mod wireup;
}
#[path = "../../../crates/lanewire-cli/src/run/pmi.rs"]
mod pmi_server;

use source::{error::*, memory::Element, *};

pub mod addresses;
pub mod frames;
mod input;
pub mod keys;
pub mod launchers;
pub mod packets;
pub mod settings;
pub use source::protocol::fuzzing::check as check_protocol;
