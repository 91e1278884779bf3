//! Tests of [`Watch`] on a virtual clock, against a mock worker that records what is done to it.

use std::{
    os::fd::BorrowedFd,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use proptest::{collection::vec, prelude::*};

use super::{ProgressTarget, watch::Watch};
use crate::os::seeded;

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Default)]
struct MockState {
    has_event: bool,
    requests_service: bool,
    is_warned: bool,
    is_inside: bool,
    visits: u32,
}

#[derive(Default)]
struct MockWorker(Mutex<MockState>);

impl MockWorker {
    fn state(&self) -> MutexGuard<'_, MockState> {
        self.0.lock().unwrap()
    }
}

impl ProgressTarget for MockWorker {
    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("a watch is told of events")
    }

    fn requests_service(&self) -> bool {
        self.state().requests_service
    }

    fn warn(&self) {
        self.state().is_warned = true;
    }

    fn is_warned(&self) -> bool {
        self.state().is_warned
    }

    fn visit(&self) -> bool {
        let mut state = self.state();
        if !state.is_inside {
            (state.has_event, state.requests_service, state.visits) = (false, false, state.visits + 1);
        }
        !state.is_inside
    }
}

/// The service thread's loop, with its one-shot descriptor.
struct Rig {
    target: MockWorker,
    watch: Watch,
    is_listening: bool,
    now: Instant,
    steps: u32,
}

impl Rig {
    fn new() -> Self {
        Self {
            target: MockWorker::default(),
            watch: Watch::new(),
            is_listening: true,
            now: Instant::now(),
            steps: 0,
        }
    }

    fn step(&mut self) {
        let is_ready = self.is_listening && self.target.state().has_event;
        self.is_listening =
            self.watch.step(&self.target, is_ready, self.now) || (self.is_listening && !is_ready);
        self.steps += 1;
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..1000 {
            match self.watch.deadline() {
                _ if self.is_listening && self.target.state().has_event => {}
                Some(at) if at <= end => self.now = at.max(self.now),
                _ => return self.now = end,
            }
            self.step();
        }
        panic!("the watch spins");
    }

    fn request_service(&mut self) {
        self.target.state().requests_service = true;
        self.step();
    }

    fn owner_calls(&mut self) {
        let mut state = self.target.state();
        (state.has_event, state.requests_service, state.is_warned) = (false, false, false);
    }

    fn visits(&self) -> u32 {
        self.target.state().visits
    }
}

#[test]
fn an_absent_owner_gets_a_millisecond_once_and_none_after() {
    let mut rig = Rig::new();
    rig.request_service();
    rig.pass(MILLISECOND * 9 / 10);
    assert_eq!(rig.visits(), 0);
    rig.pass(MILLISECOND / 10);
    assert_eq!(rig.visits(), 1);
    rig.target.state().has_event = true;
    rig.pass(Duration::ZERO);
    assert_eq!((rig.visits(), rig.watch.deadline()), (2, None));
}

#[test]
fn a_busy_owner_is_never_visited_and_seldom_looked_at() {
    let mut rig = Rig::new();
    for _ in 0..10_000 {
        rig.target.state().has_event = true;
        rig.pass(MILLISECOND / 10);
        rig.owner_calls();
    }
    assert_eq!(rig.visits(), 0);
    assert!(rig.steps < 250, "{} steps in a second", rig.steps);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn work_is_done_in_time_and_then_the_thread_sleeps(script in vec((0..5u8, 0..3000u64), 0..60)) {
        let mut rig = Rig::new();
        for (action, micros) in script {
            match action {
                0 => rig.target.state().has_event = true,
                1 => rig.request_service(),
                2 => rig.owner_calls(),
                3 => rig.target.state().is_inside ^= true,
                _ => rig.step(),
            }
            rig.pass(Duration::from_micros(micros));
        }
        rig.target.state().is_inside = false;
        rig.pass(2 * MILLISECOND);
        prop_assert!(!rig.target.requests_service());
        rig.pass(17 * MILLISECOND);
        prop_assert!(!rig.target.state().has_event);
        prop_assert!(rig.is_listening && rig.watch.deadline().is_none());
    }
}
