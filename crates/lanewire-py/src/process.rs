//! What concerns the whole process: signals, forks, its exit, and the command.

use std::{
    ffi::OsString,
    sync::{
        Arc, Mutex, OnceLock, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use pyo3::prelude::*;

use crate::{
    buffers::sweep,
    fault::{Fault, Result},
    hub::{Hub, Owner},
    placing,
};

/// A wait returns to Python this often, so that signal handlers run.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

static FORKS: AtomicU64 = AtomicU64::new(0);
/// It is locked only with the GIL, so no fork finds it taken.
static HUBS: Mutex<Vec<Weak<Hub>>> = Mutex::new(Vec::new());
/// The generation whose exit has been prepared.
static PREPARED: AtomicU64 = AtomicU64::new(u64::MAX);
static EXITING: OnceLock<ThreadId> = OnceLock::new();

/// Tells the process that made a value from its forked children, where its locks may be taken for good.
#[derive(Clone, Copy)]
pub struct Generation(u64);

impl Generation {
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() { Err(Fault::forked()) } else { Ok(()) }
    }
}

/// Runs in the child of each fork.
#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

pub fn close_at_exit(py: Python<'_>, hub: &Arc<Hub>) {
    let mut hubs = HUBS.lock().unwrap_or_else(PoisonError::into_inner);
    hubs.retain(|hub| hub.strong_count() != 0);
    hubs.push(Arc::downgrade(hub));
    drop(hubs);
    if PREPARED.swap(hub.generation.0, Ordering::Relaxed) != hub.generation.0
        && let Err(error) = py.import("lanewire._exit").and_then(|module| module.call_method0("prepare"))
    {
        error.write_unraisable(py, None);
    }
}

/// Closes every worker, so that what was sent arrives. It runs as the interpreter exits.
#[pyfunction]
pub fn close_all(py: Python<'_>) -> Result<()> {
    EXITING.get_or_init(|| thread::current().id());
    let hubs: Vec<_> =
        HUBS.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect();
    let mut owners = Vec::new();
    for hub in hubs.iter().filter(|hub| !hub.generation.is_inherited()) {
        match hub.begin_close(py) {
            Ok(owner) => owners.extend(owner),
            Err(fault) => PyErr::from(fault).write_unraisable(py, None),
        }
    }
    if !owners.is_empty() {
        interruptibly(py, move || close_together(owners))?;
    }
    Ok(())
}

/// Each gets a thread, so that all share one deadline. Dropping a worker closes it, and prints what was lost.
fn close_together(owners: Vec<Owner>) {
    thread::scope(|scope| {
        for mut owner in owners {
            owner.worker().expect_exit();
            // If no thread can be had, the worker is dropped here.
            let _ =
                thread::Builder::new().name("lanewire-close".into()).spawn_scoped(scope, move || drop(owner));
        }
    });
}

/// Whether this is a daemon thread of an interpreter that exits.
pub fn is_left_behind() -> bool {
    EXITING.get().is_some_and(|&exiting| exiting != thread::current().id())
}

/// Runs a call of the library that has a deadline, but cannot be interrupted. It gets a thread of its own,
/// which goes on alone if a signal handler raises.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    placing::check_not_choosing()?;
    let (sender, mut receiver) = mpsc::channel();
    let run = move || drop(sender.send(work()));
    py.detach(|| thread::Builder::new().name("lanewire-wait".into()).spawn(run)).map_err(PyErr::from)?;
    loop {
        let receiver = &mut receiver;
        let received = py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL));
        sweep(py);
        match received {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => panic!("a call of the library panicked"),
        }
    }
}

/// Runs the `lanewire` command, and gives its exit status. `again` is the words that start another copy.
#[pyfunction]
pub fn command(py: Python<'_>, again: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| lanewire_cli::main(again, arguments))
}
