//! What happened in a soak: the summary, and the last events if it fails.

use std::{collections::BTreeMap, env, fmt::Display, fs, process, thread, time::Instant};

use super::{
    cast::Cast,
    data::MIB,
    footprint::{Footprint, NAMES},
};

const SHOWN_EVENTS: usize = 30;

/// Those of the long-lived members at rest, by part: with their peers, and after disconnecting from all.
pub struct Footprints {
    pub connected: BTreeMap<usize, Footprint>,
    pub alone: BTreeMap<usize, Footprint>,
}

pub struct Record {
    seed: u64,
    start: Instant,
    events: Vec<String>,
    /// Operations and bytes, by route.
    traffic: BTreeMap<String, (u64, u64)>,
    faults: BTreeMap<&'static str, u64>,
}

impl Record {
    pub fn new(seed: u64) -> Self {
        println!("soak: seed {seed}");
        let (events, traffic, faults) = Default::default();
        Self { seed, start: Instant::now(), events, traffic, faults }
    }

    pub fn note(&mut self, event: impl Display) {
        self.events.push(format!("{:9.3} s  {event}", self.start.elapsed().as_secs_f64()));
    }

    pub fn count_fault(&mut self, kind: &'static str) {
        *self.faults.entry(kind).or_default() += 1;
    }

    pub fn count_traffic(&mut self, route: String, operations: u64, bytes: u64) {
        let sums = self.traffic.entry(route).or_default();
        *sums = (sums.0 + operations, sums.1 + bytes);
    }

    pub fn conclude(&self, cast: Cast, before: &Footprints, after: &Footprints) {
        println!("\n{:26}{:>12}{:>10}", "verified", "operations", "MiB");
        for (route, (operations, bytes)) in &self.traffic {
            println!("{route:26}{operations:12}{:10}", bytes / MIB as u64);
        }
        println!();
        self.faults.iter().for_each(|(kind, count)| println!("{count:6} {kind}"));

        println!("\n{:34}{}", "before -> after", NAMES.map(|name| format!("{name:>22}")).concat());
        let mut leaks = Vec::new();
        for (state, before, after, slack) in [
            ("connected", &before.connected, &after.connected, Footprint::SLACK_CONNECTED),
            ("alone", &before.alone, &after.alone, Footprint::SLACK_ALONE),
        ] {
            for (&part, now) in after {
                let who = format!("part {part}, {:?}, {state}", cast.parts[part].style);
                let changes = before[&part].0.iter().zip(now.0).map(|(then, now)| format!("{then} -> {now}"));
                println!("{who:34}{}", changes.map(|change| format!("{change:>22}")).collect::<String>());
                leaks.extend(now.growth_since(before[&part], slack).map(|what| format!("{what} of {who}")));
            }
        }
        assert!(leaks.is_empty(), "these have grown: {}", leaks.join("; "));
        for &route in cast.routes {
            assert!(self.traffic.contains_key(route), "nothing went by {route}");
        }
        println!("\nsoak: passed after {} s, with seed {}", self.start.elapsed().as_secs(), self.seed);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if thread::panicking() {
            let (path, mut last) =
                (env::temp_dir().join(format!("soak-{}.log", process::id())), self.events.clone());
            last.retain(|event| !event.contains(": lane "));
            last.iter().skip(last.len().saturating_sub(SHOWN_EVENTS)).for_each(|event| println!("{event}"));
            if fs::write(&path, self.events.join("\n")).is_ok() {
                println!("soak: {} has every event, with the lanes that went down and up", path.display());
            }
            println!("soak: FAILED after {} s, with seed {}", self.start.elapsed().as_secs(), self.seed);
        }
    }
}
