//! The transports under test, and the macros that run one behaviour on each of them.

use lanewire::{Context, ContextBuilder, LaneStats, Worker};

pub const SECRET: &str = "the secret of the tests";

/// Settings by name, as [`ContextBuilder::set`] takes them.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// Makes a test of each function, which takes a [`Transport`], for every transport that joins two workers.
macro_rules! between_workers {
    ($($behaviour:ident),* $(,)?) => { $(between_workers!(@module $behaviour);)* };
    (@module $behaviour:ident $($test:ident = $lane:literal)?) => {
        mod $behaviour {
            $(between_workers!(@test $behaviour, $test, $lane);)?
            // One line for each transport.
            between_workers!(@test $behaviour, shm, "shm/memory");
            between_workers!(@test $behaviour, tcp, "tcp/lo");
            between_workers!(@test $behaviour, udp, "udp/lo");

            #[test]
            #[ignore = "needs an RDMA device; scripts/rdma-tests runs it"]
            fn verbs() {
                crate::support::watched(|| super::$behaviour(crate::support::Transport::verbs()));
            }
        }
    };
    (@test $behaviour:ident, $test:ident, $lane:literal) => {
        #[test]
        fn $test() {
            crate::support::watched(|| super::$behaviour(crate::support::Transport::with_lane($lane)));
        }
    };
}

/// As `between_workers`, and also from a worker to itself.
#[allow(unused_macros, reason = "each test binary uses its own part")]
macro_rules! on_every_transport {
    ($($behaviour:ident),* $(,)?) => { $(between_workers!(@module $behaviour own = "self/memory");)* };
}

/// A transport under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transport {
    pub name: &'static str,
    /// The lane that must carry everything.
    pub lane: &'static str,
}

impl Transport {
    pub const OWN: Self = Self::with_lane("self/memory");
    pub const SHM: Self = Self::with_lane("shm/memory");
    pub const TCP: Self = Self::with_lane("tcp/lo");
    pub const UDP: Self = Self::with_lane("udp/lo");

    pub const fn with_lane(lane: &'static str) -> Self {
        let mut len = 0;
        while lane.as_bytes()[len] != b'/' {
            len += 1;
        }
        Self { name: lane.split_at(len).0, lane }
    }

    /// On the port that `RDMA_TEST_PORT` names, such as `mlx5_0:1`.
    pub fn verbs() -> Self {
        let port = std::env::var("RDMA_TEST_PORT").expect("RDMA_TEST_PORT names no port");
        Self::with_lane(format!("verbs/{port}").leak())
    }

    pub fn devices(self) -> String {
        self.lane.strip_prefix("verbs/").map_or("127.0.0.1".into(), |port| format!("127.0.0.1,{port}"))
    }

    pub fn builder(self) -> ContextBuilder {
        Context::builder().ignore_environment().transports(self.name).devices(&self.devices()).secret(SECRET)
    }

    pub fn context(self, settings: Settings<'_>) -> Context {
        settings
            .iter()
            .fold(self.builder(), |builder, (name, value)| builder.set(name, value))
            .build()
            .unwrap()
    }

    /// A worker with a context, and so a service thread, of its own.
    pub fn worker(self) -> Worker {
        self.worker_with(&[])
    }

    pub fn worker_with(self, settings: Settings<'_>) -> Worker {
        self.context(settings).worker().unwrap()
    }

    /// Checks that the worker has used this transport's lane, and no other to another worker.
    #[track_caller]
    pub fn assert_used_by(self, worker: &mut Worker) {
        let lanes: Vec<_> = worker.stats().unwrap().lanes.into_iter().map(|lane| lane.name).collect();
        let is_allowed = |lane: &String| lane == self.lane || lane == Self::OWN.lane;
        assert!(
            lanes.iter().any(|lane| lane == self.lane) && lanes.iter().all(is_allowed),
            "the lanes are {lanes:?}, not {}",
            self.lane
        );
    }
}

/// One counter, summed over the worker's open and ended lanes.
pub fn lane_totals(worker: &mut Worker, counter: impl Fn(&LaneStats) -> u64) -> u64 {
    worker.stats().unwrap().lanes.iter().map(counter).sum()
}
