//! The class `Job`.

use std::sync::Arc;

use pyo3::{prelude::*, types::PyBytes};

use crate::{
    arguments::parts_of,
    buffers::{BufferAccess, HeldBuffer},
    calls::call,
    context::Context,
    error::Result,
    events::EventQueue,
    group::Group,
    process::interruptibly,
    shared_worker::WorkerOrJob,
    values::{Address, Endpoint},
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
        Self::with(slf, |job| job.peer(rank)).map(Endpoint)
    }

    /// The rank behind an endpoint, such as a message's source. None for a peer outside the job.
    fn rank_of(slf: &Bound<'_, Self>, peer: &Endpoint) -> Result<Option<usize>> {
        Self::with(slf, |job| Ok(job.rank_of(peer.0)))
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
