//! The `lanewire` command, as a function that its own binary and the Python package both call.
//!
//! **Its Rust items are not API**, and any release may change them. The command's flags, JSON and exit statuses are.

mod arguments;
mod bench;
mod exports;
mod fabric;
mod help;
mod info;
mod libraries;
mod mpi_env;
mod output;
mod ping;
mod process;
mod run;
mod status;
mod ucx_env;

use std::{
    ffi::OsString,
    io::{self, Write},
    iter,
    path::PathBuf,
};

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// Messages between the processes of HPC and AI clusters.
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
    /// Show what this host's workers wait for, and what is wrong
    Status(status::Options),
    /// Watch this host's workers: rates by process, peer and lane, and who waits
    Top(status::top::Options),
    /// Serve this host's counters to Prometheus
    Metrics(status::metrics::Options),
    /// Measure latency, message rate, bandwidth and matching
    Bench(bench::Options),
    /// Print the environment that makes the MPI on the PATH use Lanewire: eval "$(lanewire mpi-env)"
    MpiEnv(mpi_env::Options),
    /// Print the environment that makes a UCX program use Lanewire: eval "$(lanewire ucx-env)"
    UcxEnv(ucx_env::Options),
    /// Build the libfabric provider and the UCP library with cargo, and put them where mpi-env finds them
    InstallProvider(libraries::Options),
    /// See an InfiniBand fabric: its ports, links and partition keys
    Fabric(fabric::Options),
    /// Print the script that completes this command in a shell
    Completions(help::Completions),
    /// Print the manual page: lanewire manual | man -l -
    Manual(help::Manual),
}

/// Runs the command, and gives its exit status. It takes over the process: it may pin it to a core, handle its
/// signals and reap its children.
///
/// `command` is the words that start this same command again, such as `["/usr/bin/python3", "-m", "lanewire"]`.
/// `arguments` is the words that follow them. `package` is a directory that holds the shared libraries, if there is one.
pub fn main(
    command: Vec<OsString>,
    package: Option<PathBuf>,
    arguments: impl IntoIterator<Item = OsString>,
) -> u8 {
    package.into_iter().for_each(libraries::set_package_directory);
    process::set_own_command(command);
    let status = match Command::try_parse_from(iter::once("lanewire".into()).chain(arguments)) {
        Ok(command) => {
            let failure = if matches!(command, Command::Fabric(_)) { fabric::ERROR_STATUS } else { 1 };
            lanewire_ffi::start_logging()
                .map_err(anyhow::Error::msg)
                .and_then(|()| execute(command))
                .unwrap_or_else(|error| report(&error, failure))
        }
        // clap returns `--help` and `--version` as errors too.
        Err(usage) => {
            let (text, redacted) = (usage.to_string(), output::redact(&usage.to_string()));
            let has_credential = usage.use_stderr() && text != redacted;
            let _ = if has_credential { io::stderr().write_all(redacted.as_bytes()) } else { usage.print() };
            usage.exit_code() as u8
        }
    };
    // A caller that is not a Rust program would not flush Rust's buffer at exit.
    let _ = io::stdout().flush();
    status
}

fn execute(command: Command) -> Result<u8> {
    match command {
        Command::Run(options) => return run::run(&options),
        Command::Fabric(options) => return fabric::run(&options),
        Command::Info(options) => info::run(&options)?,
        Command::Ping(options) => ping::run(&options)?,
        Command::Status(options) => status::run(&options)?,
        Command::Top(options) => status::top::run(&options)?,
        Command::Metrics(options) => status::metrics::run(&options)?,
        Command::Bench(options) => bench::run(&options)?,
        Command::MpiEnv(options) => mpi_env::run(&options)?,
        Command::UcxEnv(options) => ucx_env::run(&options)?,
        Command::InstallProvider(options) => libraries::install(&options)?,
        Command::Completions(options) => help::completions(&options, Command::command())?,
        Command::Manual(options) => help::manual(&options, Command::command())?,
    }
    Ok(0)
}

fn report(error: &anyhow::Error, status: u8) -> u8 {
    if error.is::<output::StdoutClosed>() {
        return 0;
    }
    output::note(format_args!("{error:#}"));
    status
}
