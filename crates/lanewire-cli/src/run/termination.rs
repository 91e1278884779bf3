//! Terminating a job's processes: first with a signal that they can catch, then with `SIGKILL`.

use std::{
    collections::HashSet,
    fs,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

const GRACE: Duration = Duration::from_secs(2);

/// No signal announces that an orphan has become the launcher's child, so it looks for them this often.
pub const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// The state of a job that is being terminated.
pub struct Termination {
    pub exit_code: u8,
    signal: Signal,
    deadline: Instant,
    signalled: HashSet<Pid>,
}

impl Termination {
    pub fn new(exit_code: u8, signal: Signal) -> Self {
        Self { exit_code, signal, deadline: Instant::now() + GRACE, signalled: HashSet::new() }
    }

    /// Ends the grace period, so that the next sweep sends `SIGKILL`.
    pub fn end_grace_period(&mut self) {
        self.deadline = Instant::now();
    }

    /// Signals the ranks and the orphans that they have left. False once there are none.
    pub fn sweep(&mut self, ranks: impl Iterator<Item = Pid>) -> bool {
        let (children, is_late) =
            (ranks.chain(children()).collect::<Vec<_>>(), Instant::now() >= self.deadline);
        for &child in &children {
            if is_late || self.signalled.insert(child) {
                // A child keeps its id until it is reaped, and one that has ended needs no signal.
                let _ = kill_process(child, if is_late { Signal::KILL } else { self.signal });
            }
        }
        !children.is_empty()
    }
}

fn children() -> Vec<Pid> {
    let listed = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    // `/proc` may belong to another PID namespace, so the kernel confirms each one.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let ids = listed.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?));
    ids.filter(|&id| waitid(WaitId::Pid(id), peek).is_ok()).collect()
}
