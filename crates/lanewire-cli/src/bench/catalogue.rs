//! The table of tests, and the cases that a command line asks for.
//!
//! A new test is a file in `exercises/` and an entry in [`TESTS`].

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde::{Deserialize, Serialize};

use super::{
    MAX_WINDOW, Options,
    exercises::{Exercise, active, bandwidth, matching, tagged},
    pair::Pair,
};
use crate::output::{self, note};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub struct Test {
    pub name: &'static str,
    about: &'static str,
    pub unit: Unit,
    sizes: Sizes,
    /// The cases that the test has at one size.
    variants: fn(Case, &Options) -> Result<Vec<Case>>,
    /// Runs on both sides. No step is taken before both have returned.
    pub prepare: Prepare,
}

type Prepare = fn(&mut Pair, &Case) -> Result<Box<dyn Exercise>>;

enum Sizes {
    Default(&'static [usize]),
    /// `--size` does not apply.
    Only(usize),
}

/// Picks one of an exercise's two compiled forms, so that a run without `--verify` has no trace of it.
macro_rules! checked_or_not {
    ($($path:ident)::+) => {
        |pair, case| if case.verify { $($path)::+::<true>(pair, case) } else { $($path)::+::<false>(pair, case) }
    };
}

static TESTS: &[Test] = &[
    Test {
        name: "tag-lat",
        about: "Half a round trip of blocking tagged messages",
        unit: Unit::HalfRoundTrip,
        sizes: Sizes::Default(&[8, 4 * KIB]),
        variants: just_one,
        prepare: checked_or_not!(tagged::ping_pong),
    },
    Test {
        name: "tag-rate",
        about: "A one-way stream of blocking tagged sends",
        unit: Unit::Rate,
        sizes: Sizes::Default(&[8]),
        variants: just_one,
        prepare: checked_or_not!(tagged::stream),
    },
    Test {
        name: "tag-bw",
        about: "A window of non-blocking tagged sends",
        unit: Unit::Bandwidth,
        sizes: Sizes::Default(&[64 * KIB, MIB, 64 * MIB]),
        variants: windowed,
        prepare: checked_or_not!(bandwidth::prepare),
    },
    Test {
        name: "am-lat",
        about: "Half a round trip of active messages",
        unit: Unit::HalfRoundTrip,
        sizes: Sizes::Default(&[8]),
        variants: just_one,
        prepare: checked_or_not!(active::ping_pong),
    },
    Test {
        name: "am-rate",
        about: "A one-way stream of active messages",
        unit: Unit::Rate,
        sizes: Sizes::Default(&[8]),
        variants: just_one,
        prepare: checked_or_not!(active::stream),
    },
    Test {
        name: "match",
        about: "The matching rate with 1 and with 16,384 posted receives or unmatched messages",
        unit: Unit::Rate,
        sizes: Sizes::Only(matching::SIZE),
        variants: matching::variants,
        prepare: checked_or_not!(matching::prepare),
    },
];

/// What one step of an exercise stands for.
#[derive(Clone, Copy)]
pub enum Unit {
    HalfRoundTrip,
    Rate,
    Bandwidth,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::HalfRoundTrip => "us",
            Self::Rate => "Mmsg/s",
            Self::Bandwidth => "MiB/s",
        }
    }

    pub fn value(self, steps: u64, size: usize, time: Duration) -> f64 {
        let per_second = steps as f64 / time.as_secs_f64();
        match self {
            Self::HalfRoundTrip => 1e6 / per_second / 2.0,
            Self::Rate => per_second / 1e6,
            Self::Bandwidth => per_second * size as f64 / MIB as f64,
        }
    }
}

/// One figure's parameters. The follower is sent them, and `--json` prints them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Case {
    pub test: String,
    pub size: usize,
    pub verify: bool,
    #[serde(flatten)]
    pub window: Option<Window>,
    #[serde(flatten)]
    pub backlog: Option<matching::Backlog>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    #[serde(rename = "window")]
    pub slots: usize,
    pub buffers: Buffers,
    pub lockstep: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Buffers {
    /// All messages leave from one buffer and land in one, as in ucx_perftest
    One,
    /// Each message in flight has its own on both sides
    PerSlot,
}

impl Case {
    pub fn new(test: &str, size: usize) -> Self {
        Self { test: test.into(), size, ..Self::default() }
    }

    /// What sets this case apart from the test's others.
    pub fn detail(&self) -> String {
        let backlog = self.backlog.map(|backlog| format!(", {backlog}"));
        output::size(self.size) + &backlog.unwrap_or_default()
    }

    pub fn title(&self) -> String {
        format!("{} ({})", self.test, self.detail())
    }

    pub fn window(&self) -> Result<Window> {
        let window = self.window.filter(|window| (1..=MAX_WINDOW).contains(&(window.slots as u64)));
        window.context("the case has no valid window")
    }
}

pub fn find(name: &str) -> Result<&'static Test> {
    let test = TESTS.iter().find(|test| test.name.eq_ignore_ascii_case(name));
    test.with_context(|| format!("this version of lanewire has no test {name:?}"))
}

pub fn parser() -> impl TypedValueParser<Value = &'static Test> {
    let names = TESTS.iter().map(|test| PossibleValue::new(test.name).help(test.about));
    PossibleValuesParser::new(names).try_map(|name| find(&name))
}

pub fn cases(options: &Options) -> Result<Vec<Case>> {
    let tests = if options.tests.is_empty() { TESTS.iter().collect() } else { options.tests.clone() };
    let mut cases = Vec::new();
    for test in tests {
        let sizes = match &test.sizes {
            Sizes::Default(sizes) if options.size.is_empty() => sizes,
            Sizes::Default(_) => &options.size[..],
            Sizes::Only(only) => {
                if options.size.iter().any(|size| size != only) {
                    note(format_args!("{} always uses messages of {}", test.name, output::size(*only)));
                }
                std::slice::from_ref(only)
            }
        };
        for &size in sizes {
            cases.extend((test.variants)(
                Case { verify: options.verify, ..Case::new(test.name, size) },
                options,
            )?);
        }
    }
    Ok(cases)
}

fn just_one(case: Case, _: &Options) -> Result<Vec<Case>> {
    Ok(vec![case])
}

fn windowed(case: Case, options: &Options) -> Result<Vec<Case>> {
    let buffers = options.buffers.unwrap_or(if case.verify { Buffers::PerSlot } else { Buffers::One });
    ensure!(
        !case.verify || buffers == Buffers::PerSlot,
        "--verify gives each message its own bytes, so it needs --buffers per-slot"
    );
    let affordable = if buffers == Buffers::One { usize::MAX } else { 256 * MIB / case.size.max(1) };
    let slots = options.window.unwrap_or(affordable.clamp(1, 32));
    Ok(vec![Case { window: Some(Window { slots, buffers, lockstep: options.lockstep }), ..case }])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_follow_their_definitions() {
        let time = Duration::from_secs(2);
        assert_eq!(Unit::HalfRoundTrip.value(500_000, 8, time), 2.0);
        assert_eq!(Unit::Rate.value(6_000_000, 8, time), 3.0);
        assert_eq!(Unit::Bandwidth.value(64, 64 * KIB, time), 2.0);
    }
}
