//! The classes `Job` and `Group`.

use std::{sync::Arc, time::Duration};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyList, PyTuple},
};

use crate::{
    arguments,
    buffers::{Access, Lease},
    collectives::Collective,
    context::Context,
    fault::Result,
    hub::Owner,
    inbox::Inbox,
    process::interruptibly,
    request::{Answer, Way},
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
    fn new(py: Python<'_>, job: lanewire::Job, context: Py<Context>, inbox: Arc<Inbox>) -> Result<Py<Self>> {
        let own = Self { rank: job.rank(), size: job.size() };
        let worker = Worker::new(py, Owner::Job(job), context, inbox);
        Ok(Py::new(py, PyClassInitializer::from(worker).add_subclass(own))?)
    }

    /// Makes a call that may ask the launcher for an address.
    fn with<T: Send>(
        slf: &Bound<'_, Self>,
        call: impl FnOnce(&mut lanewire::Job) -> lanewire::Result<T> + Send,
    ) -> Result<T> {
        let hub = &slf.as_super().get().hub;
        slf.py().detach(|| hub.enter_detached(|state| Ok(call(state.job()?)?)))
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
            Python::attach(|py| joined(&allgather.bind(py).call1((PyBytes::new(py, own),))?)).map_err(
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
        let inner = old.hub.enter(py, |state| state.give_up_worker())?;
        let job = py.detach(|| lanewire::Job::from_addresses(inner, &addresses))?;
        let job = Self::new(py, job, old.context.clone_ref(py), old.hub.inbox.clone())?;
        job.bind(py).as_super().get().callbacks.bind(py).update(old.callbacks.bind(py).as_mapping())?;
        Ok(job)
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
        Ok(Group { group: Self::with(slf, lanewire::Job::world)?, worker: slf.as_super().clone().unbind() })
    }
}

/// The bytes of a buffer, or of a list of them.
fn joined(all: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    if all.is_instance_of::<PyList>() || all.is_instance_of::<PyTuple>() {
        return Ok(all.try_iter()?.map(|part| joined(&part?)).collect::<PyResult<Vec<_>>>()?.concat());
    }
    Ok(Lease::contiguous(all, Access::Read)?.bytes().to_vec())
}

/// Ranks that take part in collectives together. Every member must start the same ones in the same order.
///
/// If a collective fails, times out or is interrupted at any member, all later ones of this group fail at once.
/// Reductions take integers, float32 and float64.
#[pyclass(module = "lanewire", frozen)]
pub struct Group {
    worker: Py<Worker>,
    group: lanewire::Group,
}

impl Group {
    fn collective<'a, 'py>(
        &'a self,
        py: Python<'py>,
        way: Way,
        seconds: Option<f64>,
    ) -> Result<Collective<'a, 'py>> {
        let group =
            arguments::timeout(seconds)?.map_or(self.group.clone(), |time| self.group.with_timeout(time));
        Ok(Collective { worker: self.worker.bind(py), group, way })
    }
}

#[pymethods]
impl Group {
    /// This process's number in the group, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of members.
    #[getter]
    fn size(&self) -> usize {
        self.group.size()
    }

    /// The members' endpoints, in order.
    #[getter]
    fn peers(&self) -> Vec<Endpoint> {
        self.group.peers().iter().copied().map(Endpoint).collect()
    }

    /// A collective that gives a new group of the members with the same `colour`, ranked by `order` and then by
    /// their old ranks.
    #[pyo3(signature = (colour, order=0, *, timeout=None))]
    fn split(&self, py: Python<'_>, colour: u64, order: u64, timeout: Option<f64>) -> Result<Self> {
        /// A member may yet be held up, by a handler or an interrupt.
        const AFTER_BARRIER: Duration = Duration::from_secs(60);
        // The library's split keeps the worker to itself and cannot be interrupted, so the waiting is done here.
        self.barrier(py, timeout)?;
        let (hub, group) = (&self.worker.get().hub, self.group.with_timeout(AFTER_BARRIER));
        let new =
            py.detach(|| hub.enter_detached(|state| Ok(group.split(state.worker()?, colour, order)?)))?;
        Ok(Self { worker: self.worker.clone_ref(py), group: new.with_timeout(Duration::MAX) })
    }

    /// Returns once every member has called it.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        self.collective(py, Way::Block, timeout)?.barrier()
    }

    /// Starts a `barrier`, and gives its request.
    #[pyo3(signature = (*, timeout=None))]
    fn start_barrier(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        self.collective(py, Way::Start, timeout)?.barrier()
    }

    /// Gives every member the values of `root`.
    #[pyo3(signature = (values, root=0, *, timeout=None))]
    fn broadcast(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        root: usize,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Block, timeout)?.broadcast(values, root)
    }

    /// Starts a `broadcast`, and gives its request.
    #[pyo3(signature = (values, root=0, *, timeout=None))]
    fn start_broadcast(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        root: usize,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Start, timeout)?.broadcast(values, root)
    }

    /// Combines all members' values, element by element, into those of `root`. The others' stay as they are.
    #[pyo3(signature = (values, operation="sum", root=0, *, timeout=None))]
    fn reduce(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        operation: &str,
        root: usize,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Block, timeout)?.reduce(values, operation, Some(root))
    }

    /// Starts a `reduce`, and gives its request.
    #[pyo3(signature = (values, operation="sum", root=0, *, timeout=None))]
    fn start_reduce(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        operation: &str,
        root: usize,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Start, timeout)?.reduce(values, operation, Some(root))
    }

    /// Combines all members' values in place, element by element. Every member gets the same bits.
    #[pyo3(signature = (values, operation="sum", *, timeout=None))]
    fn allreduce(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        operation: &str,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Block, timeout)?.reduce(values, operation, None)
    }

    /// Starts an `allreduce`, and gives its request.
    #[pyo3(signature = (values, operation="sum", *, timeout=None))]
    fn start_allreduce(
        &self,
        py: Python<'_>,
        values: &Bound<'_, PyAny>,
        operation: &str,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Start, timeout)?.reduce(values, operation, None)
    }

    /// Fills `output` with every member's `own`, by rank. `counts` has each rank's elements, if they differ.
    #[pyo3(signature = (own, output, *, counts=None, timeout=None))]
    fn allgather(
        &self,
        py: Python<'_>,
        own: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Block, timeout)?.allgather(own, output, counts)
    }

    /// Starts an `allgather`, and gives its request.
    #[pyo3(signature = (own, output, *, counts=None, timeout=None))]
    fn start_allgather(
        &self,
        py: Python<'_>,
        own: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Start, timeout)?.allgather(own, output, counts)
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    ///
    /// The blocks are equal, unless counts give each one's elements.
    #[pyo3(signature = (input, output, *, input_counts=None, output_counts=None, timeout=None))]
    fn all_to_all(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        input_counts: Option<Vec<usize>>,
        output_counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Block, timeout)?.all_to_all((input, input_counts), (output, output_counts))
    }

    /// Starts an `all_to_all`, and gives its request.
    #[pyo3(signature = (input, output, *, input_counts=None, output_counts=None, timeout=None))]
    fn start_all_to_all(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        input_counts: Option<Vec<usize>>,
        output_counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Answer {
        self.collective(py, Way::Start, timeout)?.all_to_all((input, input_counts), (output, output_counts))
    }

    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> std::result::Result<(), pyo3::PyTraverseError> {
        visit.call(&self.worker)
    }
}
