//! What `lanewire._asyncio` needs in order to drive a worker.

use std::os::fd::{IntoRawFd, RawFd};

use pyo3::prelude::*;

use crate::{fault::Result, table::Id, worker::Worker};

/// The descriptors that an event loop must watch. The caller must close them.
#[pyfunction]
pub fn descriptors(py: Python<'_>, worker: &Worker) -> Result<[RawFd; 2]> {
    Ok(worker.hub.enter(py, |state| state.descriptors())?.map(IntoRawFd::into_raw_fd))
}

/// Asks for `turn` to tell of a request's end. False if it has ended already.
#[pyfunction]
pub fn watch(py: Python<'_>, worker: &Worker, request: Id) -> Result<bool> {
    worker.hub.enter(py, |state| Ok(state.watch(request)))
}

/// An event loop's turn. It gives the awaited requests that have ended, and whether the worker is closed.
#[pyfunction]
pub fn turn(py: Python<'_>, worker: &Worker) -> Result<(Vec<Id>, bool)> {
    worker.hub.enter(py, |state| Ok((state.turn(&worker.hub.inbox)?, state.is_closed())))
}

/// Runs the handlers whose messages have come.
#[pyfunction]
pub fn run_handlers(worker: &Bound<'_, Worker>) -> Result<()> {
    Worker::run_handlers(worker)
}
