//! The conformance suite: each behaviour is written once, and runs on every transport under a watchdog.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod active;
mod buffers;
mod busy;
mod byte_streams;
mod calls;
mod cancel;
mod close;
mod completions;
mod conditions;
mod credits;
mod dropped;
mod events;
mod insight;
mod matching;
mod mix;
mod one_sided;
mod probe;
mod raw;
mod responsive;
mod servers;
mod tagged;
mod together;
