//! What the integration tests share: transports, connected workers, test data and child processes.
#![allow(dead_code, unused_imports, reason = "each test binary uses its own part")]

#[macro_use]
mod transport;
mod data;
mod pair;
mod process;
mod ranks;
pub mod seccomp;
pub mod usage;
mod watchdog;

pub use data::{KIB, MIB, Random, SIZES, SPREAD, assert_pattern, pattern};
use lanewire::{Error, ErrorKind, Worker};
pub use pair::{Pair, Side};
pub use process::{Child, Parent, Role, cap_memory, isolated};
pub use ranks::{Rank, ranks, ranks_with};
use std::sync::mpsc::{Receiver, channel};
pub use transport::{SECRET, Settings, Transport, lane_totals};
pub use watchdog::{STEP_TIMEOUT, eventually, watched};

/// Asserts that the result is an error of this kind, and returns the error.
#[track_caller]
pub fn failure<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind) -> Error {
    let Err(error) = result.map_err(Into::into) else { panic!("it succeeded, but should give {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// Collects the errors that the worker's error callback gets.
pub fn record_errors(worker: &mut Worker) -> Receiver<Error> {
    let (record, errors) = channel();
    worker.on_error(move |error| drop(record.send(error.clone())));
    errors
}

/// Makes a handler answer each call with the call's own arguments and payload.
pub fn serve_echo(worker: &mut Worker, handler: u16) {
    // The reply fails if the caller has gone, which is not an error here.
    worker.on_message(handler, |message| drop(message.reply(message.args(), message.payload())));
}
