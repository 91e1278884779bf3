//! Text, tables and JSON, printed in a way that survives a closed pipe.

use std::{
    env,
    fmt::{self, Display},
    io::{self, Write},
};

use anyhow::{Context, Result};
use lanewire::{Choice, Explanation, Role};
use serde_json::{Value, json};

/// The reader of standard output has closed the pipe. The command then exits quietly.
#[derive(Debug)]
pub struct StdoutClosed;

impl Display for StdoutClosed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("standard output was closed")
    }
}

impl std::error::Error for StdoutClosed {}

/// Prints a line on standard error, in one write so that it stays whole among other processes' lines.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(redact(&format!("lanewire: {text}\n")).as_bytes());
}

/// Removes the credentials that a message may quote from the command line.
pub fn redact(text: &str) -> String {
    let secrets =
        lanewire::Context::builder().secrets_to_hide().into_iter().chain(env::var("LANEWIRE_SECRET"));
    let mut text = text.to_owned();
    for secret in secrets.filter(|secret| !secret.is_empty()) {
        // It is hidden only between quotes, because a short one could match any word of the message.
        for quote in ['"', '\'', '`'] {
            text = text.replace(&format!("{quote}{secret}{quote}"), &format!("{quote}(hidden){quote}"));
        }
    }
    lanewire::redact(&text)
}

/// Prints a line on standard output.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Lines up rows of equal length. The columns that `is_number` picks are flush right.
pub fn table(rows: &[Vec<String>], is_number: impl Fn(usize) -> bool) -> String {
    let cell = |(column, text): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        if is_number(column) { format!("{text:>width$}") } else { format!("{text:width$}") }
    };
    let line = |row: &Vec<String>| {
        row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A size in the largest unit that keeps it whole.
pub fn size(bytes: usize) -> String {
    let is_whole = |&(shift, _): &(u32, &str)| bytes != 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) =
        [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(is_whole).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// A measured value, to at least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).max(0.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

pub fn explanation_json(explanation: &Explanation) -> Value {
    let choice = |choice: &Choice| {
        let roles: Vec<_> = choice.roles.iter().map(Role::to_string).collect();
        json!({ "local": choice.local, "remote": choice.remote, "roles": roles, "encrypted": choice.is_encrypted, "reason": choice.reason })
    };
    json!({
        "peer": explanation.peer,
        "lanes": explanation.lanes.iter().map(choice).collect::<Value>(),
        "refusals": explanation.refusals.iter().map(choice).collect::<Value>(),
        "inline_limit": explanation.inline_limit,
        "eager_limit": explanation.eager_limit,
        "device_memory": explanation.device_memory,
    })
}
