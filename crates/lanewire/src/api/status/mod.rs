//! What `lanewire status` sees of a process. This module serves the command, and is not API.
//!
//! Each context listens on an abstract Unix socket, which its service thread watches. A client of the same user, or root, gets
//! a thread that asks each worker for its report. A query for the whole job spreads over the workers' own connections.

mod client;
mod process;
mod relay;
mod server;

pub use client::{Answer, Listener, listeners};
pub(super) use relay::Relay;
pub(super) use server::listen;

pub use crate::wire::status::{Counter, Event, Group, Lane, Peer, Process, Report, Unmatched, Wait};

/// A listener's name goes on with its process id and a random number.
const NAME_PREFIX: &str = "lanewire/status/";
/// A client's only byte.
const ASK_PROCESS: u8 = 1;
const ASK_JOB: u8 = 2;
