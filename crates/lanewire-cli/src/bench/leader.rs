//! The leader's side of a measurement: the warm-up, the timed batches, and checking which lanes were used.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    catalogue::{self, Case},
    pair::{LeaderCommand, Pair, transport_of},
    report::Row,
    workloads::Workload,
};

/// Batches are kept this short because the progress bar moves only between them.
const LONGEST_BATCH: Duration = Duration::from_millis(250);

/// A workload that both sides have prepared.
pub struct Trial<'a> {
    pair: &'a mut Pair,
    workload: Box<dyn Workload>,
    steps_taken: u64,
}

impl<'a> Trial<'a> {
    pub fn prepare(pair: &'a mut Pair, case: &Case) -> Result<Self> {
        let prepare = catalogue::find(&case.test)?.prepare;
        let workload = pair.command(&LeaderCommand::Prepare(case.clone()), |pair| prepare(pair, case))?;
        Ok(Self { pair, workload, steps_taken: 0 })
    }

    /// Runs `count` steps, and returns the time from sending the command until the follower confirms them.
    pub fn batch(&mut self, count: u64) -> Result<Duration> {
        let steps = self.steps_taken..self.steps_taken + count;
        self.steps_taken = steps.end;
        let start = Instant::now();
        self.pair.command(&LeaderCommand::Run(steps.clone()), |pair| self.workload.lead(pair, steps))?;
        Ok(start.elapsed())
    }

    pub fn finish(self) -> Result<()> {
        self.pair.command(&LeaderCommand::Finish, |pair| self.workload.finish(pair))
    }
}

/// Measures a case for about `length`, and tells `advance` what share of that has passed.
pub fn measure(
    pair: &mut Pair,
    case: &Case,
    warm_up: Duration,
    length: Duration,
    advance: impl Fn(f64),
) -> Result<Row> {
    let before = traffic_by_lane(pair)?;
    let mut trial = Trial::prepare(pair, case)?;

    // Doubling batches warm up the caches and the lanes, and show how many steps fill the time.
    let (granularity, enough) = (trial.workload.granularity(), warm_up.min(LONGEST_BATCH));
    // The first batch pays for what is set up on first use, so its time says nothing.
    trial.batch(granularity)?;
    let (mut count, mut took) = (granularity, trial.batch(granularity)?);
    while took < enough {
        count *= 2;
        took = trial.batch(count)?;
    }

    let (mut steps, mut time) = (0, Duration::ZERO);
    while time < length {
        let fitting = count as f64 * (length - time).min(LONGEST_BATCH).div_duration_f64(took);
        // A little extra keeps a last, tiny batch from being needed.
        count = ((fitting * 1.05) as u64 + 1).next_multiple_of(granularity);
        took = trial.batch(count)?;
        (steps, time) = (steps + count, time + took);
        advance(time.div_duration_f64(length).min(1.0));
    }
    trial.finish()?;

    let unit = catalogue::find(&case.test)?.unit;
    let row = Row::new(case.clone(), &pair.transport, unit.value(steps, case.bytes(), time), unit.name());
    let lane = Some(lanes_used(pair, &before)?);
    let encrypted = Some(pair.is_encrypted);
    Ok(Row { lane, encrypted, iterations: Some(steps), seconds: Some(time.as_secs_f64()), ..row })
}

fn traffic_by_lane(pair: &mut Pair) -> Result<BTreeMap<String, u64>> {
    let mut messages = BTreeMap::new();
    for lane in pair.worker.stats()?.lanes {
        *messages.entry(lane.name).or_default() +=
            lane.messages_sent + lane.messages_received + lane.wire_sent + lane.wire_received;
    }
    Ok(messages)
}

/// The lanes that have carried traffic since `before`. At least one must belong to the reported transport.
/// Between hosts, traffic may have failed over to a lane of the other network transport, which is then listed
/// too.
fn lanes_used(pair: &mut Pair, before: &BTreeMap<String, u64>) -> Result<String> {
    let mut used = traffic_by_lane(pair)?;
    used.retain(|lane, messages| *messages != before.get(lane).copied().unwrap_or(0));
    let used: Vec<_> = used.into_keys().collect();
    ensure!(
        used.iter().any(|lane| transport_of(lane) == pair.transport),
        "the traffic was meant for {}, but the counters show it on {used:?}",
        pair.transport
    );
    Ok(used.join(","))
}
