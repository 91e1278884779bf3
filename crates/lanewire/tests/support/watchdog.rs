//! Turns a hang into a failure.

use std::{
    cell::RefCell,
    panic,
    sync::mpsc::{RecvTimeoutError, Sender, channel},
    thread,
    time::{Duration, Instant},
};

/// The time-out for one step of a test. It is far longer than any step takes on a loaded machine.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(30);
const TEST_LIMIT: Duration = Duration::from_secs(300);

thread_local! {
    static PANIC_GUARD: RefCell<Option<PanicGuard>> = const { RefCell::new(None) };
}

/// Fails the test at once if the thread that holds it panics, though others still wait for that thread.
#[derive(Clone)]
pub struct PanicGuard(Sender<()>);

impl PanicGuard {
    pub fn of_this_test() -> Option<Self> {
        PANIC_GUARD.with_borrow(Clone::clone)
    }
}

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.0.send(());
        }
    }
}

/// Runs a test on a thread of the same name, and fails if it does not end.
pub fn watched(test: impl FnOnce() + Send + 'static) {
    watch(Box::new(test));
}

/// Not generic, as a thousand copies of it would take minutes to compile.
fn watch(test: Box<dyn FnOnce() + Send>) {
    let (panic_sender, panics) = channel();
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let runner = thread::Builder::new().name(name).spawn(move || {
        PANIC_GUARD.set(Some(PanicGuard(panic_sender)));
        test();
    });
    match panics.recv_timeout(TEST_LIMIT) {
        Ok(()) => panic!("one of the test's threads failed, as it says above"),
        Err(RecvTimeoutError::Timeout) => panic!("hung for {TEST_LIMIT:?}"),
        Err(RecvTimeoutError::Disconnected) => {}
    }
    runner.unwrap().join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

/// Polls until the condition holds.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        let waited = start.elapsed();
        assert!(waited < STEP_TIMEOUT, "the condition did not hold within {STEP_TIMEOUT:?}");
        if waited > Duration::from_millis(20) {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
