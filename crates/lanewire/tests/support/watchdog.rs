//! Turns a hang into a failure.

use std::{
    panic,
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

/// Far longer than any one step takes on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);
const TEST_LIMIT: Duration = Duration::from_secs(120);

/// Runs a test on a thread of the same name, and fails if it does not end.
pub fn watched(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = channel::<()>();
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let runner = thread::Builder::new().name(name).spawn(move || {
        let _alive = alive;
        test();
    });
    assert!(ended.recv_timeout(TEST_LIMIT) != Err(RecvTimeoutError::Timeout), "hung for {TEST_LIMIT:?}");
    runner.unwrap().join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

/// Polls until the condition holds.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "the condition did not hold within {PATIENCE:?}");
        if waited > Duration::from_millis(20) {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
