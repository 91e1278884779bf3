//! `lanewire bench`: measures between two processes.
//!
//! The leader reads the command line, sends the commands and takes the times. The follower, a child process
//! or a listener on another host, executes the commands.

mod catalogue;
mod follower;
mod idle;
mod leader;
mod memory;
mod pair;
mod placement;
mod plot;
mod report;
mod session;
mod verify;
mod workloads;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, Result, ensure};
use catalogue::{Buffers, Case, Test};
use clap::{builder::RangedU64ValueParser, value_parser};
use lanewire::ContextBuilder;
use placement::Cores;
use report::Report;
use session::{Role, Session};

use crate::{arguments::parse_size, output::note};

const MAX_WINDOW: u64 = 65_536;

#[derive(clap::Args)]
#[command(
    after_help = "--listen and --connect need the same LANEWIRE_SECRET in the environment of both sides."
)]
pub struct Options {
    /// The tests to run [default: all]
    #[arg(value_name = "TEST", value_delimiter = ',', value_parser = catalogue::parser(), ignore_case = true)]
    tests: Vec<&'static Test>,
    /// Message sizes, such as 8,64K,1M [default: each test's own]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// The transports, written as for LANEWIRE_TRANSPORTS, which is the default
    #[arg(long, value_name = "LIST")]
    transports: Option<String>,
    /// How long each figure is measured, after its warm-up
    #[arg(long, default_value = "0.5", value_parser = parse_seconds, allow_negative_numbers = true)]
    seconds: Duration,
    /// The least time of the last untimed batch [default: a tenth of --seconds]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_negative_numbers = true)]
    warm_up: Option<Duration>,
    /// Give each message its own bytes, and check them all. The figures include that work
    #[arg(long)]
    verify: bool,
    /// In tag-bw and window-rate, write each message before its send and read it after its receive
    #[arg(long, conflicts_with = "verify")]
    rewrite: bool,
    /// The messages in flight in a test with a window [default: 32, or fewer if their buffers would pass 256 MiB]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_WINDOW))]
    window: Option<usize>,
    /// The buffers of each side in a test with a window [default: one; with --verify or --rewrite, per-slot]
    #[arg(long)]
    buffers: Option<Buffers>,
    /// Wait for the receiver's answer after each window, as MPI benchmarks do
    #[arg(long)]
    lockstep: bool,
    /// In the tag- tests and window-rate, use the library's message buffers, which peers map [default: the heap]
    #[arg(long)]
    allocated: bool,
    /// In a one-sided test, register heap buffers as the regions, which no peer maps [default: allocate them]
    #[arg(long)]
    registered: bool,
    /// Give both processes this many idle endpoints beside the active one
    #[arg(long, value_name = "N", value_parser = value_parser!(u32), conflicts_with_all = ["listen", "connect"])]
    idle: Option<u32>,
    /// Measure memory instead of speed: shared per shm pair, and private per idle endpoint
    #[arg(long, conflicts_with_all = ["tests", "listen", "connect"])]
    memory: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Also draw the figures
    #[arg(long, value_name = "FILE.svg", conflicts_with = "listen")]
    plot: Option<PathBuf>,
    /// Serve one client, which chooses the tests, and exit
    #[arg(long, value_name = "[ADDR:]PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against a `lanewire bench --listen`, on the best lane that the transports allow
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// What a process that the leader started is to do.
    #[arg(long, hide = true)]
    role: Option<Role>,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|&seconds| seconds <= 86_400.0);
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .context("expected seconds above 0 and up to 86400, such as 0.5")
}

impl Options {
    fn settings(&self) -> ContextBuilder {
        let builder = lanewire::Context::builder();
        match &self.transports {
            Some(transports) => builder.transports(transports),
            None => builder,
        }
    }

    /// The allowed transports that lead to another process on this host.
    fn local_transports(&self) -> Result<Vec<&'static str>> {
        let listed = self.transports.clone().or_else(|| std::env::var("LANEWIRE_TRANSPORTS").ok());
        let listed = listed.unwrap_or_default().to_lowercase();
        let is_named = |name| {
            !listed.contains('^')
                && listed.split(|letter: char| !letter.is_alphabetic()).any(|word| word == name)
        };
        let wants_verbs = ["verbs", "rc", "ib", "rdma"].into_iter().any(is_named);
        let devices = session::devices_for(if wants_verbs { "verbs" } else { "tcp" });
        let mut transports = Vec::new();
        for resource in self.settings().devices(&devices).build()?.resources() {
            if resource.transport != "self" && !transports.contains(&resource.transport) {
                transports.push(resource.transport);
            }
        }
        // As in the library, udp is only a fallback while tcp is allowed, unless it is named.
        if transports.contains(&"tcp") && !is_named("udp") {
            transports.retain(|&transport| transport != "udp");
        }
        ensure!(
            !transports.is_empty(),
            "none of these transports leads to a second process; try shm, tcp, udp or verbs"
        );
        // If tcp has no device but shm works, the library reports no error. Say why tcp is missing.
        if let Err(cause) = self.settings().transports("tcp").devices(session::LOOPBACK).build() {
            note(format_args!("tcp cannot be measured here: {cause}"));
        }
        Ok(transports)
    }
}

pub fn run(options: &Options) -> Result<()> {
    match options.role {
        Some(Role::Follower) => return session::follow_parent().context("the second process"),
        Some(Role::IdlePeers) => return idle::serve(options.idle.unwrap_or(0)).context("the idle peers"),
        None => {}
    }
    let cores = Cores::choose()?;
    if let Some(host_port) = &options.listen {
        placement::pin(cores.follower)?;
        return session::follow_client(&options.settings(), host_port);
    }
    placement::pin(cores.leader)?;
    let mut report = Report::new(options.json, options.plot.as_deref())?;
    let outcome = if options.memory {
        memory::measure(options, cores, &mut report)
    } else {
        measure_speed(options, cores, &mut report)
    };
    // What was measured before a failure is still shown.
    outcome.and(report.finish())
}

fn measure_speed(options: &Options, cores: Cores, report: &mut Report) -> Result<()> {
    let cases = catalogue::cases(options)?;
    if let Some(server) = &options.connect {
        report.expect(cases.len());
        return Session::dial(&options.settings(), server)?
            .run(|pair| cases.iter().try_for_each(|case| measure_case(pair, case, options, report)));
    }
    let transports = options.local_transports()?;
    report.expect(cases.len() * transports.len());
    transports.into_iter().try_for_each(|transport| {
        Session::start(transport, cores)?.run(|pair| {
            let _idle_peers = options.idle.map(|count| idle::Peers::join(pair, count, cores)).transpose()?;
            cases.iter().try_for_each(|case| measure_case(pair, case, options, report))
        })
    })
}

fn measure_case(pair: &mut pair::Pair, case: &Case, options: &Options, report: &mut Report) -> Result<()> {
    let name = format!("{} over {}", case.title(), pair.transport);
    report.begin(&name);
    let warm_up = options.warm_up.unwrap_or(options.seconds / 10);
    let mut row =
        leader::measure(pair, case, warm_up, options.seconds, |share| report.advance(share)).context(name)?;
    row.idle = options.idle;
    report.add(row)
}
