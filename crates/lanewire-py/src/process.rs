//! Process-wide matters: signals, forks, exit, and the `lanewire` command.

use std::{
    ffi::OsString,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use lanewire::{ErrorKind, ForkGeneration};
use pyo3::prelude::*;

use crate::{
    buffers::release_dropped,
    calls::call_package,
    error::{CallError, Result},
    large_messages, lock,
    shared_worker::{SharedWorker, WorkerOrJob},
    worker::Worker,
};

/// A wait returns to Python this often, so that signal handlers run.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Locked only with the GIL, so it is never locked at a fork.
static SHARED_WORKERS: Mutex<Vec<Weak<SharedWorker>>> = Mutex::new(Vec::new());
/// The fork generation for which `_exit.prepare` has run. Locked only with the GIL.
static EXIT_PREPARED_FOR: Mutex<Option<ForkGeneration>> = Mutex::new(None);
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// Fails in a forked child that inherited a value, as the value's locks may stay locked there for ever.
#[inline]
pub fn check_not_inherited(generation: ForkGeneration) -> Result<()> {
    if generation.is_inherited() {
        let text = "this handle was inherited across a fork; make a new context in the child";
        return Err(CallError::new(ErrorKind::Forked, text.into()));
    }
    Ok(())
}

pub fn close_at_exit(py: Python<'_>, shared: &Arc<SharedWorker>) {
    let mut workers = lock(&SHARED_WORKERS);
    workers.retain(|shared| shared.strong_count() != 0);
    workers.push(Arc::downgrade(shared));
    drop(workers);
    let prepared_for = lock(&EXIT_PREPARED_FOR).replace(shared.generation);
    if prepared_for != Some(shared.generation)
        && let Err(error) = call_package!(py, _exit.prepare())
    {
        error.write_unraisable(py, None);
    }
}

/// Keeps `close_all` from closing a worker, for a framework whose own exit functions run later and still use it. The
/// library's exit hook delivers its completed sends.
#[pyfunction]
pub fn leave_open_at_exit(worker: &Worker) {
    lock(&SHARED_WORKERS).retain(|other| other.as_ptr() != Arc::as_ptr(&worker.shared));
}

/// Closes every worker, so that what was sent arrives. It runs as the interpreter exits.
#[pyfunction]
pub fn close_all(py: Python<'_>) -> Result<()> {
    EXITING_THREAD.get_or_init(|| thread::current().id());
    let workers: Vec<_> = lock(&SHARED_WORKERS).iter().filter_map(Weak::upgrade).collect();
    let mut closing = Vec::new();
    for shared in workers.iter().filter(|shared| !shared.generation.is_inherited()) {
        match shared.begin_close(py) {
            Ok(inner) => closing.extend(inner),
            Err(error) => PyErr::from(error).write_unraisable(py, None),
        }
    }
    if !closing.is_empty() {
        interruptibly(py, move || close_together(closing))?;
    }
    Ok(())
}

/// Closes each worker on a thread of its own, so that all share one deadline. Dropping a worker closes it, and prints
/// what was lost.
fn close_together(closing: Vec<WorkerOrJob>) {
    thread::scope(|scope| {
        for mut inner in closing {
            inner.worker().expect_exit();
            // If the thread cannot be spawned, the worker is dropped here.
            let _ =
                thread::Builder::new().name("lanewire-close".into()).spawn_scoped(scope, move || drop(inner));
        }
    });
}

/// Whether the interpreter is exiting on another thread, which makes this one a daemon thread.
pub fn is_daemon_at_exit() -> bool {
    EXITING_THREAD.get().is_some_and(|&exiting| exiting != thread::current().id())
}

/// Lets signals interrupt a library call that has a deadline but cannot be cancelled. The call runs on a thread of
/// its own, and continues there if a signal handler raises.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    large_messages::check_not_in_callback()?;
    let (sender, mut receiver) = mpsc::channel();
    let run = move || drop(sender.send(work()));
    py.detach(|| thread::Builder::new().name("lanewire-wait".into()).spawn(run)).map_err(PyErr::from)?;
    loop {
        let receiver = &mut receiver;
        let received = py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL));
        release_dropped(py);
        match received {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => panic!("a call of the library panicked"),
        }
    }
}

/// Runs the `lanewire` command, and returns its exit status. `self_command` is the command line that starts another
/// copy of it, and `package` is the directory that holds the shared libraries.
#[pyfunction]
pub fn command(
    py: Python<'_>,
    self_command: Vec<OsString>,
    package: OsString,
    arguments: Vec<OsString>,
) -> u8 {
    py.detach(|| lanewire_cli::main(self_command, Some(package.into()), arguments))
}
