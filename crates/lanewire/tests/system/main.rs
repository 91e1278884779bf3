//! Tests that need root: hosts as network namespaces, and peers in sandboxes. `scripts/system-tests` runs them.

#[macro_use]
#[path = "../../src/os/constants.rs"]
mod constants;
#[macro_use]
mod header;

mod collectives;
mod cuda_header;
mod failures;
mod hosts;
mod packets;
mod paths;
mod peer;
mod rails;
mod sandboxes;
#[path = "../support/seccomp.rs"]
mod seccomp;
mod shortages;
mod soak;
mod strangers;
mod verbs_header;

use std::{
    panic,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use lanewire::{Context, ContextBuilder};

/// From inline to rendezvous.
const SIZES: [usize; 5] = [0, 8, 5000, 200_000, 8 << 20];

/// Runs a test under a watchdog, on a thread of its own that may move between hosts.
fn watched(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _alive = alive;
        test();
    });
    assert_eq!(
        ended.recv_timeout(Duration::from_secs(90)),
        Err(RecvTimeoutError::Disconnected),
        "the test hangs"
    );
    thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

fn defaults() -> ContextBuilder {
    Context::builder().ignore_environment()
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|at| (at % 251) as u8).collect()
}
