//! `lanewire status`, and the two commands that show the same reports in other ways.

mod findings;
mod gather;
pub mod metrics;
mod mpi;
mod text;
pub mod top;
mod torch;
mod view;

use anyhow::{Result, bail};

use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// Show only these processes [default: all of this user's, or for root all]
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Also show their jobs' other ranks, on any host
    #[arg(long)]
    job: bool,
    /// Print a JSON array with an object for each worker
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let mut gathered = gather::host()?;
    let is_named = |pid: &u32| options.pids.is_empty() || options.pids.contains(pid);
    if let Some(pid) =
        options.pids.iter().find(|&&pid| gathered.workers.iter().all(|it| it.local_pid != Some(pid)))
    {
        match gathered.foreign.contains(pid) {
            true => bail!("process {pid} belongs to another user; only that user and root may look at it"),
            false => bail!("no process {pid} has a worker of Lanewire in this network namespace"),
        }
    }
    if options.job {
        gathered.add_jobs(is_named);
    }
    let mut workers = look(gathered);
    let jobs: Vec<_> =
        workers.iter().filter(|it| it.is_local && is_named(&it.pid)).map(|it| it.job).collect();
    workers.retain(|it| if options.job { jobs.contains(&it.job) } else { is_named(&it.pid) });
    output::print(if options.json {
        serde_json::to_string_pretty(&workers)?
    } else {
        text::describe(&workers)
    })
}

fn look(gathered: gather::Gathered) -> Vec<view::Worker> {
    let mut workers = view::resolve(gathered.workers);
    findings::add(&mut workers);
    workers
}
