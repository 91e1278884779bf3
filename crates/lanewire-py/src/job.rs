//! The class `Job`.

use std::{sync::Arc, time::Duration};

use pyo3::{prelude::*, types::PyBytes};

use crate::{
    arguments::{self, parts_of},
    buffers::{BufferAccess, HeldBuffer},
    calls::call,
    context::Context,
    endpoint::Endpoint,
    error::{CallError, Result},
    events::EventQueue,
    group::Group,
    process::interruptibly,
    shared_worker::WorkerOrJob,
    store::Store,
    values::Address,
    worker::Worker,
};

/// One rank's view of a job: a worker with a lazy endpoint to every rank.
#[pyclass(module = "lanewire", frozen, extends = Worker)]
pub struct Job {
    /// This process's number, from 0.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
}

impl Job {
    fn new(
        py: Python<'_>,
        job: lanewire::Job,
        context: Py<Context>,
        events: Arc<EventQueue>,
    ) -> Result<Py<Self>> {
        let own = Self { rank: job.rank(), size: job.size() };
        let worker = Worker::new(py, WorkerOrJob::Job(job), context, events);
        Ok(Py::new(py, PyClassInitializer::from(worker).add_subclass(own))?)
    }

    /// Makes a library call without the GIL, as it may block to ask the launcher for an address.
    fn with<T: Send>(
        slf: &Bound<'_, Self>,
        call: impl FnOnce(&mut lanewire::Job) -> lanewire::Result<T> + Send,
    ) -> Result<T> {
        let shared = &slf.as_super().get().shared;
        slf.py().detach(|| shared.with_state_detached(|state| Ok(call(state.job()?)?)))
    }
}

#[pymethods]
impl Job {
    /// Joins the job that a launcher started, and returns once every rank has. Alone, it is a job of one.
    ///
    /// The launcher may be `lanewire run`, `mpirun`, `mpiexec`, `srun` or `torchrun`. A process joins once.
    #[staticmethod]
    #[pyo3(signature = (context=None))]
    fn from_env(py: Python<'_>, context: Option<Py<Context>>) -> Result<Py<Self>> {
        let context = Context::or_default(py, context)?;
        let inner = context.get().0.clone();
        Self::new(
            py,
            interruptibly(py, move || lanewire::Job::with_context(&inner))??,
            context,
            Arc::default(),
        )
    }

    /// Joins a job through an allgather of the caller's, such as mpi4py's `comm.allgather`.
    ///
    /// `allgather` is called once, with bytes that are equally long on all ranks, and are credentials. It returns
    /// those of every rank in order, joined or as a list.
    #[staticmethod]
    #[pyo3(signature = (allgather, context=None))]
    fn from_allgather(
        py: Python<'_>,
        allgather: Py<PyAny>,
        context: Option<Py<Context>>,
    ) -> Result<Py<Self>> {
        let (context, mut raised) = (Context::or_default(py, context)?, None);
        let exchange = |own: &[u8]| {
            Python::attach(|py| concatenate(&call(allgather.bind(py), (PyBytes::new(py, own),))?)).map_err(
                |error| {
                    raised = Some(error);
                    "it raised an exception".into()
                },
            )
        };
        let job = py.detach(|| lanewire::Job::from_allgather(&context.get().0, exchange));
        raised.map_or(Ok(()), Err)?;
        Self::new(py, job?, context, Arc::default())
    }

    /// Joins a job through a store of `torch.distributed`, or any object with its `set`, `get` and `check`.
    ///
    /// Whoever can only read the store learns no address. Whoever can write it can pose as a rank, unless a secret is set.
    #[staticmethod]
    #[pyo3(signature = (store, rank, size, context=None, *, timeout=None))]
    fn from_store(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: usize,
        size: usize,
        context: Option<Py<Context>>,
        timeout: Option<f64>,
    ) -> Result<Py<Self>> {
        let (context, mut store) = (Context::or_default(py, context)?, Store::new(store));
        let timeout = arguments::timeout(timeout)?.unwrap_or(Duration::MAX);
        let job = py.detach(|| lanewire::Job::from_store(&context.get().0, &mut store, rank, size, timeout));
        // Rank 0 may take the store with it once all have their addresses, so a late exception counts for nothing.
        let job = job.map_err(|error| store.raised.map_or(error.into(), CallError::from))?;
        Self::new(py, job, context, Arc::default())
    }

    /// Makes a job of workers that have exchanged their addresses by other means.
    ///
    /// Each gives the same list, which holds its own address at its rank. The job takes over the worker's
    /// endpoints and handlers, and the `worker` object counts as closed.
    #[staticmethod]
    fn from_addresses(worker: &Bound<'_, Worker>, addresses: Vec<Bound<'_, PyAny>>) -> Result<Py<Self>> {
        let addresses: Vec<_> = addresses.iter().map(Address::read).collect::<Result<_>>()?;
        let (py, old) = (worker.py(), worker.get());
        let inner = old.shared.with_state(py, |state| state.take_worker_for_job())?;
        let job = py.detach(|| lanewire::Job::from_addresses(inner, &addresses))?;
        let job = Self::new(py, job, old.context.clone_ref(py), old.shared.events.clone())?;
        job.bind(py).as_super().get().take_over_from(py, old)?;
        Ok(job)
    }

    /// Gives this rank another worker, as a job whose peers are the other ranks' new workers.
    ///
    /// Every rank must call it, in the same order. A job of several that no launcher started cannot.
    fn add_worker(slf: &Bound<'_, Self>) -> Result<Py<Self>> {
        let (py, old) = (slf.py(), slf.as_super().get());
        let shared = old.shared.clone();
        let job =
            interruptibly(py, move || shared.with_state_detached(|state| Ok(state.job()?.add_worker()?)))??;
        Self::new(py, job, old.context.clone_ref(py), Arc::default())
    }

    /// The endpoint for a rank, which may be this one.
    fn peer(slf: &Bound<'_, Self>, rank: usize) -> Result<Endpoint> {
        Self::with(slf, |job| job.peer(rank)).map(Endpoint::of)
    }

    /// The rank behind an endpoint, such as a message's source. None for a peer outside the job.
    fn rank_of(slf: &Bound<'_, Self>, peer: &Endpoint) -> Result<Option<usize>> {
        let peer = peer.inner()?;
        Self::with(slf, |job| Ok(job.rank_of(peer)))
    }

    /// The group of all ranks. Getting it sends nothing.
    fn world(slf: &Bound<'_, Self>) -> Result<Group> {
        Ok(Group::new(slf.as_super(), &Self::with(slf, lanewire::Job::world)?))
    }
}

/// The bytes of a buffer, or of a list of them.
fn concatenate(all: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let mut bytes = Vec::new();
    for part in parts_of(all)? {
        bytes.extend_from_slice(HeldBuffer::contiguous(&part, BufferAccess::Read)?.bytes());
    }
    Ok(bytes)
}
