//! The shared handle, on shm and tcp, with each way to drive it.

#[allow(unused_macros, reason = "this binary has its own")]
#[macro_use]
#[path = "../support/mod.rs"]
mod support;
#[macro_use]
mod rig;

mod back_pressure;
mod documented;
mod dropping;
mod endings;
mod groups;
mod operations;
mod processes;
mod reentry;
mod servers;
mod streams;
mod streams_against_duplex;
mod threads;
