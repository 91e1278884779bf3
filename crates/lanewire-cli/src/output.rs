//! Printing that survives a closed pipe.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

/// Whoever read standard output has seen enough. The command ends quietly.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("standard output was closed")
    }
}

impl std::error::Error for ReaderGone {}

/// Prints a line on standard error, in one write so that it stays whole among other processes' lines.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("lanewire: {text}\n").as_bytes());
}
