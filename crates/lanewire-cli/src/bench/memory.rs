//! `--memory`: the resident memory of a shm pair and of an idle endpoint, as the kernel counts it.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{
    Options,
    catalogue::Case,
    idle::Peers,
    leader::Trial,
    placement::Cores,
    report::{Report, Row},
    session::Session,
};

const SIZES: [usize; 3] = [8, 1 << 10, 1 << 20];
const IDLE_ENDPOINTS: u32 = 1000;

pub fn measure(options: &Options, cores: Cores, report: &mut Report) -> Result<()> {
    let (transports, count) = (options.local_transports()?, options.idle.unwrap_or(IDLE_ENDPOINTS));
    ensure!(count > 0, "--memory needs at least 1 idle endpoint");
    let mut sizes = if options.size.is_empty() { SIZES.to_vec() } else { options.size.clone() };
    sizes.sort_unstable();
    sizes.retain(|_| transports.contains(&"shm"));
    report.expect(transports.len() + sizes.len());

    // New endpoints would reuse freed memory and seem smaller, so every session stays open until all are
    // measured.
    measure_idle(&transports, count, cores, report)?;
    if sizes.is_empty() { Ok(()) } else { measure_pair(&sizes, cores, report) }
}

fn measure_idle(transports: &[&str], count: u32, cores: Cores, report: &mut Report) -> Result<()> {
    let Some((transport, others)) = transports.split_first() else { return Ok(()) };
    report.begin(&format!("{count} idle endpoints over {transport}"));
    Session::start(transport, cores)?.run(|pair| {
        let before = private_kib()?;
        let _peers = Peers::join(pair, count, cores)?;
        let each = private_kib()?.saturating_sub(before) as f64 / f64::from(count);
        report.add(Row {
            idle: Some(count),
            ..Row::new(Case::new("idle-memory", 8), transport, each, "KiB")
        })?;
        measure_idle(others, count, cores, report)
    })
}

/// One pair runs a ping-pong at each size in ascending order, long enough for every ring to wrap.
fn measure_pair(sizes: &[usize], cores: Cores, report: &mut Report) -> Result<()> {
    Session::start("shm", cores)?.run(|pair| {
        sizes.iter().try_for_each(|&size| {
            let case = Case::new("pair-memory", size);
            report.begin(&case.title());
            let mut trial = Trial::prepare(pair, &Case::new("tag-lat", size))?;
            trial.batch(((16 << 20) / size.max(1)).clamp(2, 4096) as u64)?;
            trial.finish()?;
            report.add(Row::new(case, "shm", shared_kib()? as f64, "KiB"))
        })
    })
}

fn kib(line: &str, field: &str) -> Option<u64> {
    line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok()
}

fn private_kib() -> Result<u64> {
    let totals =
        fs::read_to_string("/proc/self/smaps_rollup").context("cannot read this process's memory")?;
    totals.lines().find_map(|line| kib(line, "Anonymous:")).context("the kernel reports no anonymous memory")
}

fn shared_kib() -> Result<u64> {
    let mappings = fs::read_to_string("/proc/self/smaps").context("cannot read this process's mappings")?;
    let resident = |mapping: &str| mapping.lines().find_map(|line| kib(line, "Rss:"));
    let total = mappings.split("/memfd:lanewire").skip(1).filter_map(resident).sum();
    ensure!(total > 0, "the pair's mapping was not found");
    Ok(total)
}
