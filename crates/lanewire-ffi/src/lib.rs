//! What the libfabric provider and the UCP library share. Their callers are C programs such as MPI's, which show no
//! error's text, install no logger and wait by polling.
//!
//! It is a part of those libraries and of the command, and its API may change with any release.

mod log;
mod losses;
pub mod memory;
mod polling;

use std::env;

use lanewire::{Context, ContextBuilder};
pub use log::start_logging;
pub use losses::LossPrinter;
pub use polling::IdlePolls;

/// An MPI job cannot replace a lost rank, so it waits out an outage for longer than a server would.
const PEER_TIMEOUT: &str = "2min";

/// A builder with the defaults for C programs. It also starts logging, and prints why if it cannot.
pub fn builder() -> ContextBuilder {
    start_logging().unwrap_or_else(|why| print(&why));
    Context::builder().set_default("peer_timeout", PEER_TIMEOUT)
}

/// Sets a setting from another library's variable. That overrides the files, but not the setting's own variable.
pub fn with_translated(builder: ContextBuilder, name: &str, value: &str) -> ContextBuilder {
    let is_set = env::var_os(format!("LANEWIRE_{name}"))
        .is_some_and(|given| !given.as_encoded_bytes().trim_ascii().is_empty());
    if is_set { builder } else { builder.set(name, value) }
}

/// Prints a line on standard error, with one write so that the lines of ranks stay apart.
pub fn print(text: &dyn std::fmt::Display) {
    use std::io::Write;
    let line = format!("lanewire: pid={}: {text}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
