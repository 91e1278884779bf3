//! Situations in which users of communication libraries meet trouble. None needs root or a namespace.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod crowds;
mod deaths;
mod exits;
mod fork;
mod full_host;
mod guest;
mod huge;
mod limits;
mod one_sided;
mod partitions;
mod ranks;
mod refusals;
mod relay;
mod resets;
mod server;
mod single_copy;
mod stopped;
mod tampering;
mod wireup;
