//! A cooperative scheduler for real threads. One runs until it sleeps, and then picks the next with the
//! seeded generator.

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
    static CURRENT: RefCell<Option<(Shared, usize)>> = const { RefCell::new(None) };
    static IS_SIMULATOR: Cell<bool> = const { Cell::new(true) };
}

#[derive(Default)]
pub struct Threads {
    all: Vec<SimThread>,
    runnable: Vec<usize>,
    running: Option<usize>,
    ended: usize,
    test: Option<Thread>,
    outcome: Option<Result<(), String>>,
}

struct SimThread {
    thread: Thread,
    host: usize,
    /// What it sleeps on, and until when.
    sleep: Option<(Vec<RawFd>, Option<Duration>)>,
    /// Becomes readable when the thread ends.
    exit_fd: RawFd,
}

/// Whether this thread is running the simulator's code and not a program's. A test's allocator uses it to
/// count only the programs' memory.
pub fn is_simulator() -> bool {
    IS_SIMULATOR.get()
}

fn current() -> (Shared, usize) {
    CURRENT.with_borrow(Clone::clone).expect("only a simulation's threads have an operating system")
}

/// Calls `work` with the world and this thread's host. What it allocates counts as the program's.
pub fn lock<T>(work: impl FnOnce(&mut World, usize) -> T) -> T {
    CURRENT.with_borrow(|current| {
        let (world, index) = current.as_ref().expect("only a simulation's threads have an operating system");
        let mut world = world.lock().unwrap_or_else(PoisonError::into_inner);
        let host = world.threads.all[*index].host;
        work(&mut world, host)
    })
}

/// Like [`lock`], but what `work` allocates counts as the simulator's.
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
    let body = move || {
        CURRENT.set(Some((shared, index)));
        await_turn();
        IS_SIMULATOR.set(false);
        let outcome = panic::catch_unwind(AssertUnwindSafe(run));
        // The last thread to end may free the world, which no program has allocated.
        IS_SIMULATOR.set(true);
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
            if let Some(Object::EventFd { is_set }) = world.object(world.threads.all[index].exit_fd) {
                *is_set = true;
            }
            world.threads.ended += 1;
            world.schedule_next(host);
        });
    };
    let thread = thread::Builder::new()
        .name(format!("host {host}"))
        .spawn(body)
        .expect("a thread starts")
        .thread()
        .clone();
    let exit_fd = world.open(host, Object::EventFd { is_set: false });
    world.threads.all.push(SimThread { thread, host, sleep: None, exit_fd });
    world.threads.runnable.push(index);
    world.hosts[host].threads.push(index);
    exit_fd
}

pub fn spawn_here(run: Box<dyn FnOnce() + Send>) -> RawFd {
    let was = IS_SIMULATOR.replace(true);
    let exit_fd = spawn(&current().0, lock(|_, host| host), run);
    IS_SIMULATOR.set(was);
    exit_fd
}

pub fn join(exit_fd: RawFd) {
    sleep(&[exit_fd], None);
}

/// Lets the others run until one of `fds` is readable or the time is up.
pub fn sleep(fds: &[RawFd], timeout: Option<Duration>) {
    let index = current().1;
    with(|world, host| {
        // A timeout lasts at least 1 µs, or a thread that polls would keep virtual time from passing.
        let timeout = timeout.map(|timeout| timeout.clamp(Duration::from_micros(1), world.limit));
        timeout.into_iter().for_each(|timeout| world.schedule(timeout, Event::Wake(host)));
        world.threads.all[index].sleep = Some((fds.into(), timeout.map(|timeout| world.now + timeout)));
        world.schedule_next(host);
    });
    await_turn();
}

/// Parks this thread until it is scheduled. The threads of a failed run stay parked for ever.
fn await_turn() {
    let index = current().1;
    while lock(|world, _| world.threads.running != Some(index)) {
        thread::park();
    }
}

pub fn run(shared: &Shared) -> Result<Report, String> {
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    lock().threads.test = Some(thread::current());
    lock().schedule_next(0);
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
    /// Makes runnable those of the host's threads whose sleep is over.
    pub(super) fn wake(&mut self, host: usize) {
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

    fn schedule_next(&mut self, host: usize) {
        if self.threads.ended == self.threads.all.len() {
            return self.end(Ok(()));
        }
        self.wake(host);
        while self.threads.runnable.is_empty()
            || self.events.first_key_value().is_some_and(|(&(at, _), _)| at <= self.now)
        {
            if !self.step() || self.now >= self.limit {
                let is_stuck = |host: &usize| self.threads.all[self.hosts[*host].threads[0]].sleep.is_some();
                let stuck: Vec<_> = (0..self.hosts.len()).filter(is_stuck).take(8).collect();
                return self.end(Err(format!("the hosts {stuck:?} hang at {:?}", self.now)));
            }
        }
        let next = self.rng.below(self.threads.runnable.len());
        let next = self.threads.runnable.swap_remove(next);
        self.threads.running = Some(next);
        self.threads.all[next].thread.unpark();
    }

    fn end(&mut self, outcome: Result<(), String>) {
        (self.threads.running, self.threads.outcome) = (None, Some(outcome));
        self.threads.test.iter().for_each(Thread::unpark);
    }
}
