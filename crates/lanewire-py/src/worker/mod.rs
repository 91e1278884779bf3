//! The class `Worker`: its creation, its short sends and its drop.

mod methods;

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
};

use lanewire::{Endpoint, Envelope, Flow};
use pyo3::{prelude::*, types::PyDict};

use crate::{
    buffers::release_dropped,
    context::Context,
    error::Result,
    events::EventQueue,
    large_messages, lock, process,
    shared_worker::{SharedWorker, State, WorkerOrJob},
    values::LastStatus,
};

/// A blocking send of up to this many bytes is copied if it cannot leave at once, so it never waits for its receive.
const MAX_COPIED_SEND: usize = 16 << 10;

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

    /// Sends a short message without a request, which is usually possible. Returns false if it needs one.
    #[inline]
    fn send_or_copy(&self, py: Python<'_>, peer: Endpoint, envelope: Envelope, bytes: &[u8]) -> Result<bool> {
        let send_now = |state: &mut State| state.worker().map(|it| it.raw().send_now(peer, envelope, bytes));
        let mut is_sent = self.shared.try_state()?.map_or(Ok(false), |mut state| send_now(&mut state));
        if matches!(is_sent, Ok(false)) && bytes.len() <= MAX_COPIED_SEND {
            // Waiting for the lock releases the GIL, and progress may run Python code. Either could free the bytes.
            let copy = bytes.to_vec();
            is_sent = self.with(py, |worker| {
                // Credit may have arrived. A program that only sends makes no other progress, and would never see it.
                worker.progress()?;
                // Until the peer has been reached, a copy would report a success that may never come.
                Ok(worker.is_connected(peer)? && worker.try_send(peer, envelope, &copy)? == Flow::Accepted)
            });
        }
        release_dropped(py);
        is_sent
    }

    /// Makes a library call that does not block.
    pub fn with<T: Send>(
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
