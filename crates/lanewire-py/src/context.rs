//! A process's settings and resources.

use std::sync::Arc;

use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyBytes, PyDict},
};

use crate::{
    arguments::{is_list, parts_of},
    buffers::Memory,
    error::{CallError, Result},
    region::{Counter, Region},
    shared_worker::WorkerOrJob,
    worker::Worker,
};

/// The settings, the resources that were found, and the service thread. Several may coexist.
///
/// Each keyword overrides the `LANEWIRE_` variable of its name, as in
/// `Context(transports="shm,tcp", peer_timeout=30)`. Times are seconds, or text such as `"500ms"`.
#[pyclass(module = "lanewire", frozen)]
pub struct Context(pub lanewire::Context);

impl Context {
    /// The given context, or a new one with the settings of the environment.
    pub fn or_default(py: Python<'_>, given: Option<Py<Self>>) -> Result<Py<Self>> {
        given.map_or_else(|| Ok(Py::new(py, Self::new(py, None)?)?), Ok)
    }
}

fn text_of(name: &str, value: &Bound<'_, PyAny>) -> Result<String> {
    let refuse = |what| Err(CallError::new(lanewire::ErrorKind::Config, format!("{name} takes {what}")));
    let text_of_part = |part: &Bound<'_, PyAny>| match part {
        _ if is_list(part) => refuse("no list within a list"),
        _ if part.is_instance_of::<PyBytes>() => refuse("text, not bytes"),
        _ => Ok(part.str()?.to_str()?.to_owned()),
    };
    Ok(parts_of(value)?.iter().map(text_of_part).collect::<Result<Vec<_>>>()?.join(","))
}

#[pymethods]
impl Context {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let mut builder = lanewire::Context::builder();
        for (name, value) in settings.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
            let name = name.to_string();
            builder = builder.set(&name, &text_of(&name, &value)?);
        }
        Ok(Self(py.detach(|| builder.build())?))
    }

    /// A new worker, which peers can reach at once.
    fn worker(slf: Py<Self>, py: Python<'_>) -> Result<Worker> {
        let worker = py.detach(|| slf.get().0.worker())?;
        Ok(Worker::new(py, WorkerOrJob::Worker(worker), slf, Arc::default()))
    }

    /// A region of `nbytes` zero bytes. Peers on this host map it, if their key has every right to all of it.
    fn allocate(&self, nbytes: usize) -> Result<Region> {
        Ok(Region::allocated(self.0.allocate(nbytes)?))
    }

    /// A region of a contiguous buffer's own memory, which stays in place until the region is closed.
    ///
    /// While an array on a GPU is registered, peers on this host keep it mapped for messages from any view of it.
    fn register(&self, buffer: &Bound<'_, PyAny>) -> Result<Region> {
        Region::registered(&self.0, buffer)
    }

    /// A memoryview of `nbytes` zero bytes, for `numpy.frombuffer` and the like. Between two processes on one host, a long
    /// message from or into it, or any contiguous view of it, takes one copy and no system call.
    ///
    /// A peer maps all of it with the first such message, and can read and write it from then on.
    fn message_buffer(&self, py: Python<'_>, nbytes: usize) -> Result<Py<PyAny>> {
        Ok(Memory::of_message_buffer(py, self.0.message_buffer(nbytes)?)?)
    }

    /// A new counter, at 0.
    fn counter(&self) -> Result<Counter> {
        Ok(Counter(self.0.counter()?))
    }

    /// The names of the resources that the settings allow, the cheapest first.
    #[getter]
    fn resource_names(&self) -> Vec<&str> {
        self.0.resources().iter().map(|resource| resource.name.as_str()).collect()
    }

    /// Every setting's value, by the name of its variable. A secret is never shown.
    #[getter]
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.settings().into_iter().map(|setting| (setting.name, setting.value)).into_py_dict(py)
    }
}
