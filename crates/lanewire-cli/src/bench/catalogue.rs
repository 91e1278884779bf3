//! The table of tests, and the cases that a command line asks for.
//!
//! A new test is a file in `workloads/` and an entry in [`TESTS`].

use std::{ops::Not, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde::{Deserialize, Serialize};

use super::{
    MAX_WINDOW, Options,
    pair::Pair,
    workloads::{Workload, active, bandwidth, collective, matching, one_sided, tagged, transfers},
};
use crate::output::{self, note};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A benchmark that the command line can name.
pub struct Test {
    pub name: &'static str,
    about: &'static str,
    pub unit: Unit,
    sizes: Sizes,
    /// Expands a case of one size into the test's variants.
    variants: fn(Case, &Options) -> Result<Vec<Case>>,
    /// Sets up the workload. It runs on both sides, and no step starts before both have returned.
    pub prepare: Prepare,
}

type Prepare = fn(&mut Pair, &Case) -> Result<Box<dyn Workload>>;

enum Sizes {
    Default(&'static [usize]),
    /// `--size` does not apply.
    Only(usize),
}

/// Picks the workload's `VERIFY` instantiation, so that a run without `--verify` pays nothing for the checks.
macro_rules! select_verify {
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
        variants: tagged_case,
        prepare: select_verify!(tagged::ping_pong),
    },
    Test {
        name: "tag-rate",
        about: "A one-way stream of blocking tagged sends",
        unit: Unit::Rate,
        sizes: Sizes::Default(&[8]),
        variants: tagged_case,
        prepare: select_verify!(tagged::stream),
    },
    Test {
        name: "window-rate",
        about: "A window of non-blocking tagged sends and receives, in messages",
        unit: Unit::Rate,
        sizes: Sizes::Default(&[8]),
        variants: windowed,
        prepare: select_verify!(bandwidth::prepare),
    },
    Test {
        name: "tag-bw",
        about: "A window of non-blocking tagged sends and receives, in bytes",
        unit: Unit::Bandwidth,
        sizes: Sizes::Default(&[64 * KIB, MIB, 64 * MIB]),
        variants: windowed,
        prepare: select_verify!(bandwidth::prepare),
    },
    Test {
        name: "am-lat",
        about: "Half a round trip of active messages",
        unit: Unit::HalfRoundTrip,
        sizes: Sizes::Default(&[8]),
        variants: single_case,
        prepare: select_verify!(active::ping_pong),
    },
    Test {
        name: "am-rate",
        about: "A one-way stream of active messages",
        unit: Unit::Rate,
        sizes: Sizes::Default(&[8]),
        variants: single_case,
        prepare: select_verify!(active::stream),
    },
    Test {
        name: "match",
        about: "The matching rate with 1 and with 16,384 posted receives or unmatched messages",
        unit: Unit::Rate,
        sizes: Sizes::Only(matching::SIZE),
        variants: matching::variants,
        prepare: select_verify!(matching::prepare),
    },
    Test {
        name: "put-lat",
        about: "Half a round trip of puts, each side polling its memory",
        unit: Unit::HalfRoundTrip,
        sizes: Sizes::Default(&[8]),
        variants: polled,
        prepare: select_verify!(one_sided::put_latency),
    },
    Test {
        name: "put-bw",
        about: "A window of non-blocking puts",
        unit: Unit::Bandwidth,
        sizes: Sizes::Default(&[MIB]),
        variants: windowed_in_region,
        prepare: select_verify!(transfers::puts),
    },
    Test {
        name: "get-lat",
        about: "A blocking get",
        unit: Unit::Time,
        sizes: Sizes::Default(&[8]),
        variants: in_region,
        prepare: select_verify!(one_sided::get_latency),
    },
    Test {
        name: "get-bw",
        about: "A window of non-blocking gets",
        unit: Unit::Bandwidth,
        sizes: Sizes::Default(&[MIB]),
        variants: windowed_in_region,
        prepare: select_verify!(transfers::gets),
    },
    Test {
        name: "fadd-lat",
        about: "A blocking fetch-add",
        unit: Unit::Time,
        sizes: Sizes::Only(8),
        variants: in_region,
        prepare: select_verify!(one_sided::fetch_add_latency),
    },
    Test {
        name: "scatter",
        about: "One put of 20,000 blocks, scattered on both sides or contiguous",
        unit: Unit::Bandwidth,
        sizes: Sizes::Only(4 * KIB),
        variants: transfers::scatter_variants,
        prepare: select_verify!(transfers::puts),
    },
    Test {
        name: "halo",
        about: "A periodic 4-D halo exchange of two ranks; the size is one face's",
        unit: Unit::Time,
        sizes: Sizes::Default(&[4 * KIB, 32 * KIB]),
        variants: collective::round_to_faces,
        prepare: select_verify!(collective::halo),
    },
    Test {
        name: "allreduce",
        about: "A sum of doubles over two ranks",
        unit: Unit::Time,
        sizes: Sizes::Default(&[8]),
        variants: collective::round_to_doubles,
        prepare: select_verify!(collective::allreduce),
    },
    Test {
        name: "barrier",
        about: "A barrier of two ranks",
        unit: Unit::Time,
        sizes: Sizes::Only(0),
        variants: single_case,
        prepare: select_verify!(collective::barrier),
    },
];

/// How the time of a workload's steps is converted to the reported value.
#[derive(Clone, Copy)]
pub enum Unit {
    HalfRoundTrip,
    Time,
    Rate,
    Bandwidth,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::HalfRoundTrip | Self::Time => "us",
            Self::Rate => "Mmsg/s",
            Self::Bandwidth => "MiB/s",
        }
    }

    pub fn value(self, steps: u64, size: usize, time: Duration) -> f64 {
        let per_second = steps as f64 / time.as_secs_f64();
        match self {
            Self::HalfRoundTrip => 1e6 / per_second / 2.0,
            Self::Time => 1e6 / per_second,
            Self::Rate => per_second / 1e6,
            Self::Bandwidth => per_second * size as f64 / MIB as f64,
        }
    }
}

/// The parameters of one measurement. They are sent to the follower, and `--json` prints them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Case {
    pub test: String,
    pub size: usize,
    pub verify: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub rewrite: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub allocated: bool,
    #[serde(flatten)]
    pub window: Option<Window>,
    #[serde(flatten)]
    pub shape: Option<matching::QueueShape>,
    #[serde(flatten)]
    pub block_list: Option<transfers::BlockList>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<Memory>,
}

/// How a one-sided test gets its regions.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    Allocated,
    Registered,
}

/// How a test keeps several operations in flight.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    #[serde(rename = "window")]
    pub slots: usize,
    pub buffers: Buffers,
    pub lockstep: bool,
}

impl Window {
    /// Every batch is a multiple of this many steps. Using whole windows also makes the warm-up touch every
    /// buffer.
    pub fn granularity(self) -> u64 {
        if self.lockstep || self.buffers == Buffers::PerSlot { self.slots as u64 } else { 1 }
    }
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
        let shape = self.shape.map(|shape| format!(", {shape}"));
        let block_list = self.block_list.map(|block_list| {
            format!(
                ", {} blocks, {}",
                block_list.blocks,
                if block_list.scattered { "scattered" } else { "contiguous" }
            )
        });
        let region = if self.region == Some(Memory::Registered) { ", registered" } else { "" };
        let rewrite = if self.rewrite { ", rewritten" } else { "" };
        let allocated = if self.allocated { ", allocated" } else { "" };
        output::size(self.size) + &shape.or(block_list).unwrap_or_default() + region + allocated + rewrite
    }

    /// The bytes that one step transfers.
    pub fn bytes(&self) -> usize {
        self.size.saturating_mul(self.block_list.map_or(1, |block_list| block_list.blocks))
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

fn single_case(case: Case, _: &Options) -> Result<Vec<Case>> {
    Ok(vec![case])
}

fn tagged_case(case: Case, options: &Options) -> Result<Vec<Case>> {
    Ok(vec![Case { allocated: options.allocated, ..case }])
}

fn windowed(case: Case, options: &Options) -> Result<Vec<Case>> {
    let case = Case { rewrite: options.rewrite, ..case };
    tagged_case(Case { window: Some(window_for(&case, options)?), ..case }, options)
}

fn window_for(case: &Case, options: &Options) -> Result<Window> {
    let has_own_bytes = case.verify || case.rewrite;
    let buffers = options.buffers.unwrap_or(if has_own_bytes { Buffers::PerSlot } else { Buffers::One });
    ensure!(
        !has_own_bytes || buffers == Buffers::PerSlot,
        "--verify and --rewrite give each message its own bytes, so they need --buffers per-slot"
    );
    let affordable = if buffers == Buffers::One { usize::MAX } else { 256 * MIB / case.size.max(1) };
    let slots = options.window.unwrap_or(affordable.clamp(1, 32));
    Ok(Window { slots, buffers, lockstep: options.lockstep })
}

pub fn in_region(case: Case, options: &Options) -> Result<Vec<Case>> {
    let region = if options.registered { Memory::Registered } else { Memory::Allocated };
    Ok(vec![Case { region: Some(region), ..case }])
}

/// Like [`in_region`], with a size of at least 1, because the receiver polls the message's last byte.
fn polled(case: Case, options: &Options) -> Result<Vec<Case>> {
    in_region(Case { size: case.size.max(1), ..case }, options)
}

fn windowed_in_region(case: Case, options: &Options) -> Result<Vec<Case>> {
    let window = window_for(&case, options)?;
    // The passive side does not see a transfer complete, so buffers can be checked and refilled only between
    // windows.
    let window = Some(Window { lockstep: window.lockstep || case.verify, ..window });
    in_region(Case { window, ..case }, options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_follow_their_definitions() {
        let time = Duration::from_secs(2);
        assert_eq!(Unit::HalfRoundTrip.value(500_000, 8, time), 2.0);
        assert_eq!(Unit::Time.value(500_000, 8, time), 4.0);
        assert_eq!(Unit::Rate.value(6_000_000, 8, time), 3.0);
        assert_eq!(Unit::Bandwidth.value(64, 64 * KIB, time), 2.0);
    }
}
