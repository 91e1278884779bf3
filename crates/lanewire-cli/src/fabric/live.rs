//! The commands that query a live subnet.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use lanewire_fabric::{Destination, FaultKind, Progress, Subnet, SubnetOptions};
use serde_json::json;

use super::{Ends, print::Format};
use crate::output::note;

#[derive(clap::Args)]
pub struct SubnetArgs {
    /// The port to ask through, such as mlx5_0 or mlx4_0:2 [default: the first active one]
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Option<String>,
    /// How long to wait for each answer
    #[arg(long, value_name = "MS", default_value_t = SubnetOptions::default().timeout.as_millis() as u64)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=60_000))]
    timeout_ms: u64,
    /// How often to ask again
    #[arg(long, value_name = "N", default_value_t = SubnetOptions::default().retries)]
    retries: u8,
    /// The M_Key, if the subnet protects its nodes with one
    #[arg(long, value_name = "KEY", value_parser = number::<u64>, default_value = "0")]
    mkey: u64,
}

impl SubnetArgs {
    fn open(&self, adjust: impl FnOnce(&mut SubnetOptions)) -> Result<Subnet> {
        let mut options = SubnetOptions::default();
        options.device = self.device.clone();
        if let Some((device, port)) = self.device.as_ref().and_then(|device| device.split_once(':')) {
            options.device = Some(device.into());
            options.port =
                Some(port.parse().with_context(|| format!("--device: {port:?} is not a port number"))?);
        }
        options.timeout = Duration::from_millis(self.timeout_ms);
        options.retries = self.retries;
        options.management_key = self.mkey;
        adjust(&mut options);
        Ok(Subnet::open(options)?)
    }
}

fn number<T: TryFrom<u64>>(text: &str) -> Result<T, &'static str> {
    let value =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    value.map_err(|_| "expected a number such as 16 or 0x10")?.try_into().map_err(|_| "it is too large")
}

#[derive(clap::Args)]
pub struct Scan {
    /// The snapshot to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Leave the key tables out, which is quicker
    #[arg(long)]
    no_keys: bool,
    /// Leave the error counters out, which is quicker
    #[arg(long)]
    no_counters: bool,
    /// The requests in flight
    #[arg(long, value_name = "N", default_value_t = SubnetOptions::default().outstanding)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..))]
    outstanding: u8,
    #[command(flatten)]
    subnet_args: SubnetArgs,
}

impl Scan {
    pub fn run(&self, format: Format) -> Result<()> {
        let destination = Destination::new(&self.output)?;
        let mut subnet = self.subnet_args.open(|options| {
            options.keys = !self.no_keys;
            options.counters = !self.no_counters;
            options.outstanding = self.outstanding;
        })?;
        let spinner = ProgressBar::new_spinner();
        let scanned = subnet.scan(progress_on(&spinner));
        spinner.finish_and_clear();
        let snapshot = scanned?;
        snapshot.write(&destination)?;

        let mut silent =
            if snapshot.unanswered().is_empty() { vec![] } else { snapshot.check(None).ungrouped().faults };
        silent.retain(|fault| fault.kind == FaultKind::Unanswered);
        let data =
            json!({ "nodes": snapshot.nodes().len(), "links": snapshot.links().len(), "unanswered": silent });
        format.print_either(&snapshot.show(), &data)
    }
}

/// Shows a spinner on a terminal. Otherwise prints a line for each stage, and one every few seconds.
fn progress_on(spinner: &ProgressBar) -> impl FnMut(&Progress) {
    let is_log = spinner.is_hidden();
    let interval = Duration::from_millis(if is_log { 5_000 } else { 100 });
    let mut last: Option<(Instant, &str)> = None;
    move |progress| {
        let is_due = last.is_none_or(|(time, stage)| stage != progress.stage || time.elapsed() > interval);
        if is_due && progress.links > 1 {
            last = Some((Instant::now(), progress.stage));
            if is_log {
                note(progress)
            } else {
                spinner.set_message(progress.to_string())
            }
            spinner.tick();
        }
    }
}

#[derive(clap::Args)]
pub struct Pkeys {
    /// The LID of the port, or of its switch [default: this host's]
    #[arg(long, value_parser = number::<u16>)]
    lid: Option<u16>,
    /// The port of a switch [default: 0, the switch itself]
    #[arg(long)]
    port: Option<u8>,
    /// One block of 32 slots, counted from 0 [default: all]
    #[arg(long)]
    block: Option<u16>,
    /// The administrator's key, which is sa_key in opensm.conf
    #[arg(long, visible_alias = "smkey", value_name = "KEY", value_parser = number::<u64>)]
    #[arg(default_value_t = SubnetOptions::default().administration_key)]
    sa_key: u64,
    #[command(flatten)]
    subnet_args: SubnetArgs,
}

impl Pkeys {
    pub fn run(&self, format: Format) -> Result<()> {
        let mut subnet = self.subnet_args.open(|options| options.administration_key = self.sa_key)?;
        format.print(&subnet.key_table(self.lid, self.port, self.block)?)
    }
}

/// Returns whether there is a path.
pub fn path(ends: &Ends, subnet_args: &SubnetArgs, format: Format) -> Result<bool> {
    let path = subnet_args.open(|_| {})?.path(&ends.a, &ends.b, ends.pkey)?;
    let none = || "no path; `lanewire fabric reach` tells why, from a snapshot".into();
    format.print_either(
        &path.as_ref().map_or_else(none, ToString::to_string),
        &serde_json::json!({ "path": path }),
    )?;
    Ok(path.is_some())
}
