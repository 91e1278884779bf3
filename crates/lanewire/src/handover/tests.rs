//! The watch on a made-up clock, against a worker that only records what is done to it.

use std::{
    os::fd::BorrowedFd,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use proptest::{collection::vec, prelude::*};

use super::{Ward, watch::Watch};
use crate::os::seeded;

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    has_event: bool,
    is_summoning: bool,
    is_warned: bool,
    is_inside: bool,
    visits: u32,
}

#[derive(Default)]
struct Puppet(Mutex<State>);

impl Puppet {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Ward for Puppet {
    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("a watch is told of events")
    }

    fn is_summoning(&self) -> bool {
        self.state().is_summoning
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
            (state.has_event, state.is_summoning, state.visits) = (false, false, state.visits + 1);
        }
        !state.is_inside
    }
}

/// The service thread's loop, with its one-shot descriptor.
struct Rig {
    ward: Puppet,
    watch: Watch,
    is_listening: bool,
    now: Instant,
    steps: u32,
}

impl Rig {
    fn new() -> Self {
        Self {
            ward: Puppet::default(),
            watch: Watch::new(),
            is_listening: true,
            now: Instant::now(),
            steps: 0,
        }
    }

    fn step(&mut self) {
        let is_ready = self.is_listening && self.ward.state().has_event;
        self.is_listening =
            self.watch.step(&self.ward, is_ready, self.now) || (self.is_listening && !is_ready);
        self.steps += 1;
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..1000 {
            match self.watch.deadline() {
                _ if self.is_listening && self.ward.state().has_event => {}
                Some(at) if at <= end => self.now = at.max(self.now),
                _ => return self.now = end,
            }
            self.step();
        }
        panic!("the watch spins");
    }

    fn summon(&mut self) {
        self.ward.state().is_summoning = true;
        self.step();
    }

    fn owner_calls(&mut self) {
        let mut state = self.ward.state();
        (state.has_event, state.is_summoning, state.is_warned) = (false, false, false);
    }

    fn visits(&self) -> u32 {
        self.ward.state().visits
    }
}

#[test]
fn an_absent_owner_gets_a_millisecond_once_and_none_after() {
    let mut rig = Rig::new();
    rig.summon();
    rig.pass(MILLISECOND * 9 / 10);
    assert_eq!(rig.visits(), 0);
    rig.pass(MILLISECOND / 10);
    assert_eq!(rig.visits(), 1);
    rig.ward.state().has_event = true;
    rig.pass(Duration::ZERO);
    assert_eq!((rig.visits(), rig.watch.deadline()), (2, None));
}

#[test]
fn a_busy_owner_is_never_visited_and_seldom_looked_at() {
    let mut rig = Rig::new();
    for _ in 0..10_000 {
        rig.ward.state().has_event = true;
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
                0 => rig.ward.state().has_event = true,
                1 => rig.summon(),
                2 => rig.owner_calls(),
                3 => rig.ward.state().is_inside ^= true,
                _ => rig.step(),
            }
            rig.pass(Duration::from_micros(micros));
        }
        rig.ward.state().is_inside = false;
        rig.pass(2 * MILLISECOND);
        prop_assert!(!rig.ward.is_summoning());
        rig.pass(17 * MILLISECOND);
        prop_assert!(!rig.ward.state().has_event);
        prop_assert!(rig.is_listening && rig.watch.deadline().is_none());
    }
}
