//! The `lanewire` command.

mod arguments;
mod bench;
mod fabric;
mod info;
mod mpi_env;
mod output;
mod ping;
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
    /// Show this host's resources, the settings, and the lanes that peers would get
    Info(info::Options),
    /// Start the ranks of a job on this host
    Run(run::Options),
    /// Connect to another host's `ping --listen`, and show the lanes and round-trip times
    Ping(ping::Options),
    /// Measure latency, message rate, bandwidth and matching
    Bench(bench::Options),
    /// Print the environment that makes the MPI on the PATH use Lanewire: eval "$(lanewire mpi-env)"
    MpiEnv(mpi_env::Options),
    /// See an InfiniBand fabric: its ports, links and partition keys
    Fabric(fabric::Options),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = start_log().and_then(|()| match command {
        Command::Info(options) => info::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Run(options) => run::run(&options),
        Command::Ping(options) => ping::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Bench(options) => bench::run(&options).map(|()| ExitCode::SUCCESS),
        Command::MpiEnv(options) => mpi_env::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Fabric(options) => Ok(fabric::run(&options)),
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
