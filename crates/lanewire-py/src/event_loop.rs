//! What `lanewire._asyncio` needs in order to drive a worker.

use std::os::fd::{IntoRawFd, RawFd};

use pyo3::prelude::*;

use crate::{error::Result, table::OperationId, worker::Worker};

/// The descriptors that an event loop must watch. The caller must close them.
#[pyfunction]
pub fn descriptors(py: Python<'_>, worker: &Worker) -> Result<[RawFd; 2]> {
    Ok(worker.shared.with_state(py, |state| state.descriptors())?.map(IntoRawFd::into_raw_fd))
}

/// Has `turn` report the request when it ends. Returns false if it has ended already.
#[pyfunction]
pub fn watch(py: Python<'_>, worker: &Worker, request: OperationId) -> Result<bool> {
    worker.shared.with_state(py, |state| Ok(state.table.watch(request)))
}

/// Makes progress for the event loop. Returns the awaited requests that have ended, and whether the worker is closed.
///
/// With `lingers`, it first [follows](crate::shared_worker::State::follow_transfers) long transfers, without the GIL.
#[pyfunction]
pub fn turn(py: Python<'_>, worker: &Worker, lingers: bool) -> Result<(Vec<OperationId>, bool)> {
    if lingers {
        let shared = &worker.shared;
        py.detach(|| shared.with_state_detached(|state| state.follow_transfers(&shared.events)))?;
    }
    worker.shared.with_state(py, |state| Ok((state.turn(&worker.shared.events)?, state.is_closed())))
}
