//! The class `Worker`: its creation, its listening ports and its drop.

mod methods;

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
};

use pyo3::{prelude::*, types::PyDict};

use crate::{
    buffers::release_dropped,
    context::Context,
    error::{CallError, Result},
    events::EventQueue,
    large_messages, lock, process,
    shared_worker::{SharedWorker, WorkerOrJob},
    values::LastStatus,
};

/// Exchanges messages with other workers. `Context.worker` makes one, and any threads may use it at once.
///
/// A buffer is any object with the buffer protocol or DLPack. Each call that waits releases the GIL, runs
/// handlers, and has a `start_` form whose `Request` can be waited for or awaited. Timeouts are in seconds.
///
/// It is a context manager, and also closes when it is dropped and when the interpreter exits.
#[pyclass(module = "lanewire", frozen, subclass, weakref)]
pub struct Worker {
    pub shared: Arc<SharedWorker>,
    /// The user's handlers and callbacks. They are kept here so that the garbage collector can see them.
    pub callbacks: Py<PyDict>,
    pub last_status: LastStatus,
    address: lanewire::Address,
    pub context: Py<Context>,
    /// The addresses that it listens on. Locked only with the GIL.
    ports: Mutex<Vec<SocketAddr>>,
}

impl Worker {
    pub fn new(
        py: Python<'_>,
        mut inner: WorkerOrJob,
        context: Py<Context>,
        events: Arc<EventQueue>,
    ) -> Self {
        let (address, shared) = (inner.worker().address(), SharedWorker::new(inner, events));
        process::close_at_exit(py, &shared);
        Self {
            shared,
            callbacks: PyDict::new(py).unbind(),
            last_status: LastStatus::default(),
            address,
            context,
            ports: Mutex::default(),
        }
    }

    /// Takes over the ports and callbacks of the Python object that wrapped this worker before.
    pub fn take_over_from(&self, py: Python<'_>, old: &Self) -> PyResult<()> {
        *lock(&self.ports) = mem::take(&mut lock(&old.ports));
        self.callbacks.bind(py).update(old.callbacks.bind(py).as_mapping())
    }

    fn open_port(&self, py: Python<'_>, host_and_port: &str) -> Result<u16> {
        // Resolving the name may block, so the GIL is released.
        let bound = py.detach(|| {
            self.shared.with_state_detached(|state| Ok(state.worker()?.listen(host_and_port)?))
        })?;
        lock(&self.ports).push(bound);
        Ok(bound.port())
    }

    fn close_port(&self, py: Python<'_>, port: u16) -> Result<()> {
        let bound: Vec<_> = lock(&self.ports).iter().copied().filter(|bound| bound.port() == port).collect();
        if bound.is_empty() {
            return Err(CallError::invalid(format!("this worker does not listen on port {port}")));
        }
        self.with(py, |worker| bound.iter().try_for_each(|&bound| worker.stop_listening(bound)))?;
        lock(&self.ports).retain(|open| !bound.contains(open));
        Ok(())
    }

    /// Makes a library call that does not block.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut lanewire::Worker) -> lanewire::Result<T> + Send,
    ) -> Result<T> {
        self.shared.with_state(py, |state| Ok(call(state.worker()?)?))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.shared.generation.is_inherited() {
            // The fork may have happened while another thread was changing the worker's state.
            return mem::forget(self.shared.clone());
        }
        if large_messages::is_in_callback() {
            // The close may wait for the worker whose lock this thread holds. If the thread cannot be spawned,
            // dropping the `SharedWorker` closes the worker.
            let shared = self.shared.clone();
            return drop(
                thread::Builder::new().name("lanewire-close".into()).spawn(move || release(&shared)),
            );
        }
        release(&self.shared);
    }
}

fn release(shared: &SharedWorker) {
    Python::try_attach(|py| {
        if let Ok(Some(inner)) = shared.begin_close(py) {
            py.detach(|| drop(inner));
            release_dropped(py);
        }
    });
}
