//! The class `Worker`, and its life.

mod methods;

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use pyo3::{prelude::*, types::PyDict};

use crate::{
    arguments,
    buffers::sweep,
    context::Context,
    fault::{Fault, Result},
    hub::{Hub, Owner},
    inbox::Inbox,
    placing, process,
    request::{Answer, Way, look},
    table::Look,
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
    pub hub: Arc<Hub>,
    /// The user's handlers and callbacks. They lie here, where the garbage collector sees them.
    pub callbacks: Py<PyDict>,
    pub last_status: LastStatus,
    address: lanewire::Address,
    pub context: Py<Context>,
    /// Where it listens. It is locked only with the GIL.
    ports: Mutex<Vec<SocketAddr>>,
}

impl Worker {
    pub fn new(py: Python<'_>, mut owner: Owner, context: Py<Context>, inbox: Arc<Inbox>) -> Self {
        let (address, hub) = (owner.worker().address(), Hub::new(owner, inbox));
        process::close_at_exit(py, &hub);
        Self {
            hub,
            callbacks: PyDict::new(py).unbind(),
            last_status: LastStatus::default(),
            address,
            context,
            ports: Mutex::default(),
        }
    }

    /// Takes on what the object of the same worker had.
    pub fn succeed(&self, py: Python<'_>, old: &Self) -> PyResult<()> {
        *self.ports() = mem::take(&mut old.ports());
        self.callbacks.bind(py).update(old.callbacks.bind(py).as_mapping())
    }

    fn ports(&self) -> MutexGuard<'_, Vec<SocketAddr>> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_port(&self, py: Python<'_>, host_and_port: &str) -> Result<u16> {
        // It resolves the name.
        let bound =
            py.detach(|| self.hub.enter_detached(|state| Ok(state.worker()?.listen(host_and_port)?)))?;
        self.ports().push(bound);
        Ok(bound.port())
    }

    fn close_port(&self, py: Python<'_>, port: u16) -> Result<()> {
        let bound: Vec<_> = self.ports().iter().copied().filter(|bound| bound.port() == port).collect();
        if bound.is_empty() {
            return Err(Fault::invalid(format!("this worker does not listen on port {port}")));
        }
        self.with(py, |worker| bound.iter().try_for_each(|&bound| worker.stop_listening(bound)))?;
        self.ports().retain(|open| !bound.contains(open));
        Ok(())
    }

    /// Makes a quick call of the library.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut lanewire::Worker) -> lanewire::Result<T> + Send,
    ) -> Result<T> {
        self.hub.enter(py, |state| Ok(call(state.worker()?)?))
    }

    fn dial_in(slf: &Bound<'_, Self>, way: Way, host_and_port: &str, timeout: Option<f64>) -> Answer {
        let (hub, what) = (&slf.get().hub, format!("{host_and_port} did not answer"));
        let limit = arguments::timeout(timeout)?.map(|time| (time, what.as_str()));
        // It resolves the name.
        let peer = slf
            .py()
            .detach(|| hub.enter_detached(|state| Ok(state.worker()?.dial_lazily(host_and_port)?)))?;
        look(slf, way, Look::Server(peer), limit)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.hub.generation.is_inherited() {
            // The fork may have come in the middle of a change.
            return mem::forget(self.hub.clone());
        }
        if placing::is_choosing() {
            // The close may wait for the worker whose lock this thread holds. If no thread can be had, the
            // hub's drop closes it.
            let hub = self.hub.clone();
            return drop(thread::Builder::new().name("lanewire-close".into()).spawn(move || release(&hub)));
        }
        release(&self.hub);
    }
}

fn release(hub: &Hub) {
    Python::try_attach(|py| {
        if let Ok(Some(owner)) = hub.begin_close(py) {
            py.detach(|| drop(owner));
            sweep(py);
        }
    });
}
