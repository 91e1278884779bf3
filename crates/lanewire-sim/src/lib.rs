//! Whole workers on a virtual network, with seeded loss, delay, reordering, duplication, cuts and crashes.
//!
//! This crate compiles the library's own source, with its `os` layer replaced. Programs use the usual API, blocking
//! calls and service threads included. Each thread is a real one, but only one runs at a time, and the seed decides
//! which. So a run can be repeated exactly.
#![allow(
    dead_code,
    unused_imports,
    clippy::forget_non_drop,
    reason = "the library's source is checked in its own crate"
)]

#[path = "../../lanewire/src/api/mod.rs"]
mod api;
#[path = "../../lanewire/src/config/mod.rs"]
mod config;
#[path = "../../lanewire/src/error.rs"]
mod error;
#[path = "../../lanewire/src/handover/mod.rs"]
mod handover;
#[path = "../../lanewire/src/job/mod.rs"]
mod job;
#[path = "../../lanewire/src/link/mod.rs"]
mod link;
#[path = "../../lanewire/src/memory/mod.rs"]
mod memory;
#[path = "../../lanewire/src/message.rs"]
mod message;
#[path = "../../lanewire/src/protocol/mod.rs"]
mod protocol;
#[path = "../../lanewire/src/redaction.rs"]
mod redaction;
#[path = "../../lanewire/src/region/mod.rs"]
mod region;
#[path = "../../lanewire/src/transport/mod.rs"]
mod transport;
#[path = "../../lanewire/src/wire/mod.rs"]
mod wire;
#[path = "../../lanewire/src/wireup/mod.rs"]
mod wireup;

mod os;
mod simulation;
mod world;

include!("../../lanewire/src/exports.rs");
pub use simulation::{Report, Simulation, compute, elapsed, exchange_addresses, inject, join};
pub use world::{Cut, Fault, Network, Rng, is_simulator};
