//! The `lanewire` command.

mod output;
mod process;
mod run;

use std::{env, io, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Messages between processes, over shared memory and TCP.
///
/// LANEWIRE_LOG=debug, or any other tracing filter, prints this command's events on standard error.
#[derive(Parser)]
#[command(name = "lanewire", version)]
enum Command {
    /// Start the ranks of a job on this host
    Run(run::Options),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = start_log().and_then(|()| match command {
        Command::Run(options) => run::run(&options),
    });
    outcome.unwrap_or_else(|error| {
        if error.is::<output::ReaderGone>() {
            return ExitCode::SUCCESS;
        }
        output::note(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn start_log() -> Result<()> {
    let filter = env::var("LANEWIRE_LOG").unwrap_or_default().replace(char::is_whitespace, "");
    if !filter.is_empty() {
        let targets: Targets = filter.parse().with_context(|| format!("LANEWIRE_LOG={filter:?}"))?;
        let printer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
        tracing_subscriber::registry().with(printer).with(targets).init();
    }
    Ok(())
}
