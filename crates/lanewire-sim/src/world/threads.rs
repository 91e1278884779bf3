//! Real threads that take turns. One runs until it sleeps, and then picks the next.

use std::{
    cell::{Cell, RefCell},
    os::fd::RawFd,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, PoisonError},
    thread::{self, Thread},
    time::Duration,
};

use super::{Event, Object, World};
use crate::Report;

type Shared = Arc<Mutex<World>>;

thread_local! {
    /// The world of this thread, and its number there.
    static PLACE: RefCell<Option<(Shared, usize)>> = const { RefCell::new(None) };
    static IS_SIMULATOR: Cell<bool> = const { Cell::new(true) };
}

#[derive(Default)]
pub struct Threads {
    all: Vec<Actor>,
    runnable: Vec<usize>,
    running: Option<usize>,
    ended: usize,
    test: Option<Thread>,
    outcome: Option<Result<(), String>>,
}

struct Actor {
    thread: Thread,
    host: usize,
    /// What it sleeps on, and until when.
    sleep: Option<(Vec<RawFd>, Option<Duration>)>,
    /// Rung when it ends.
    wake_fd: RawFd,
}

/// Whether this thread is at work for the simulator, and not for a program. It tells whose memory is allocated.
pub fn is_simulator() -> bool {
    IS_SIMULATOR.get()
}

fn place() -> (Shared, usize) {
    PLACE.with_borrow(Clone::clone).expect("only a simulation's threads have an operating system")
}

/// Gives the world and this thread's host. What `work` allocates counts as the program's.
pub fn lock<T>(work: impl FnOnce(&mut World, usize) -> T) -> T {
    PLACE.with_borrow(|place| {
        let (world, index) = place.as_ref().expect("only a simulation's threads have an operating system");
        let mut world = world.lock().unwrap_or_else(PoisonError::into_inner);
        let host = world.threads.all[*index].host;
        work(&mut world, host)
    })
}

/// Gives the world and this thread's host.
pub fn with<T>(work: impl FnOnce(&mut World, usize) -> T) -> T {
    let was = IS_SIMULATOR.replace(true);
    let result = lock(work);
    IS_SIMULATOR.set(was);
    result
}

/// Starts a thread on a host, and gives a descriptor that is readable once it has ended.
pub fn spawn(shared: &Shared, host: usize, run: Box<dyn FnOnce() + Send>) -> RawFd {
    let mut world = shared.lock().unwrap_or_else(PoisonError::into_inner);
    let (index, shared) = (world.threads.all.len(), shared.clone());
    let live = move || {
        PLACE.set(Some((shared, index)));
        await_turn();
        IS_SIMULATOR.set(false);
        let outcome = panic::catch_unwind(AssertUnwindSafe(run));
        with(|world, host| {
            if let Err(cause) = outcome {
                let text =
                    cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref().copied());
                return world.end(Err(format!(
                    "host {host} panicked at {:?}: {}",
                    world.now,
                    text.unwrap_or("?")
                )));
            }
            if let Some(Object::EventFd { is_rung }) = world.object(world.threads.all[index].wake_fd) {
                *is_rung = true;
            }
            world.threads.ended += 1;
            world.hand_over(host);
        });
    };
    let thread = thread::Builder::new()
        .name(format!("host {host}"))
        .spawn(live)
        .expect("a thread starts")
        .thread()
        .clone();
    let wake_fd = world.open(host, Object::EventFd { is_rung: false });
    world.threads.all.push(Actor { thread, host, sleep: None, wake_fd });
    world.threads.runnable.push(index);
    world.hosts[host].threads.push(index);
    wake_fd
}

pub fn spawn_here(run: Box<dyn FnOnce() + Send>) -> RawFd {
    let was = IS_SIMULATOR.replace(true);
    let wake_fd = spawn(&place().0, lock(|_, host| host), run);
    IS_SIMULATOR.set(was);
    wake_fd
}

pub fn join(wake_fd: RawFd) {
    sleep(&[wake_fd], None);
}

/// Lets the others run until one of `fds` is readable or the time is up.
pub fn sleep(fds: &[RawFd], timeout: Option<Duration>) {
    let index = place().1;
    with(|world, host| {
        // Nothing is instant, or a thread that polls would keep time from passing.
        let timeout = timeout.map(|timeout| timeout.clamp(Duration::from_micros(1), world.limit));
        timeout.into_iter().for_each(|timeout| world.plan(timeout, Event::Poke(host)));
        world.threads.all[index].sleep = Some((fds.into(), timeout.map(|timeout| world.now + timeout)));
        world.hand_over(host);
    });
    await_turn();
}

/// The threads of a run that has failed wait here for good.
fn await_turn() {
    let index = place().1;
    while lock(|world, _| world.threads.running != Some(index)) {
        thread::park();
    }
}

pub fn run(shared: &Shared) -> Result<Report, String> {
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    lock().threads.test = Some(thread::current());
    lock().hand_over(0);
    loop {
        let mut world = lock();
        if let Some(outcome) = world.threads.outcome.take() {
            return outcome.map(|()| world.report.clone());
        }
        drop(world);
        thread::park();
    }
}

impl World {
    /// Makes the host's threads runnable whose sleep is over.
    pub(super) fn poke(&mut self, host: usize) {
        if self.hosts[host].stopped_until > self.now {
            return;
        }
        for at in 0..self.hosts[host].threads.len() {
            let index = self.hosts[host].threads[at];
            if let Some((fds, until)) = &self.threads.all[index].sleep
                && (until.is_some_and(|until| until <= self.now)
                    || fds.iter().any(|&fd| self.is_readable(fd)))
            {
                self.threads.all[index].sleep = None;
                self.threads.runnable.push(index);
            }
        }
    }

    fn hand_over(&mut self, host: usize) {
        if self.threads.ended == self.threads.all.len() {
            return self.end(Ok(()));
        }
        self.poke(host);
        while self.threads.runnable.is_empty()
            || self.events.first_key_value().is_some_and(|(&(at, _), _)| at <= self.now)
        {
            if !self.step() || self.now >= self.limit {
                let is_stuck = |host: &usize| self.threads.all[self.hosts[*host].threads[0]].sleep.is_some();
                let stuck: Vec<_> = (0..self.hosts.len()).filter(is_stuck).take(8).collect();
                return self.end(Err(format!("the hosts {stuck:?} hang at {:?}", self.now)));
            }
        }
        let next = self.dice.below(self.threads.runnable.len());
        let next = self.threads.runnable.swap_remove(next);
        self.threads.running = Some(next);
        self.threads.all[next].thread.unpark();
    }

    fn end(&mut self, outcome: Result<(), String>) {
        (self.threads.running, self.threads.outcome) = (None, Some(outcome));
        self.threads.test.iter().for_each(Thread::unpark);
    }
}
