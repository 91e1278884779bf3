//! The class `Group`.

use pyo3::prelude::*;

use crate::{
    arguments, collectives::Collective, fault::Result, methods::methods, request::Way, torus::Grid,
    values::Endpoint, worker::Worker,
};

/// Ranks that take part in collectives together. Every member must start the same ones in the same order.
///
/// If a collective fails, times out or is interrupted at any member, all later ones of this group fail at once.
/// Reductions take integers, float32 and float64.
#[pyclass(module = "lanewire", frozen, subclass)]
pub struct Group {
    pub worker: Py<Worker>,
    group: lanewire::Group,
}

impl Group {
    pub fn new(worker: &Bound<'_, Worker>, group: &lanewire::Group) -> Self {
        Self { worker: worker.clone().unbind(), group: group.clone() }
    }

    fn collective<'a, 'py>(
        &'a self,
        py: Python<'py>,
        way: Way,
        seconds: Option<f64>,
    ) -> Result<Collective<'a, 'py>> {
        let group = self.group.with_timeout(arguments::limit(seconds)?);
        Ok(Collective { worker: self.worker.bind(py), group, way })
    }
}

methods! {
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

        fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> std::result::Result<(), pyo3::PyTraverseError> {
            visit.call(&self.worker)
        }
    }

    /// A collective that gives a new group of the members with the same `colour`, ranked by `order` and then by
    /// their old ranks.
    #[pyo3(signature = (colour, order=0, *, timeout=None))]
    fn split, start_split(&self, py: Python<'_>, colour: u64, order: u64, timeout: Option<f64>) = |way| {
        self.collective(py, way, timeout)?.split(colour, order)
    }

    /// A collective that lays the members out on a grid of their number, and gives that `Torus`. They get new
    /// ranks in it, so that neighbours share a host where they can.
    #[pyo3(signature = (grid, *, timeout=None))]
    fn torus, start_torus(&self, py: Python<'_>, grid: &Grid, timeout: Option<f64>) = |way| {
        self.collective(py, way, timeout)?.torus(&grid.0)
    }

    /// Returns once every member has called it.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier, start_barrier(&self, py: Python<'_>, timeout: Option<f64>) = |way| {
        self.collective(py, way, timeout)?.barrier()
    }

    /// Gives every member the values of `root`.
    #[pyo3(signature = (values, root=0, *, timeout=None))]
    fn broadcast, start_broadcast(
        &self, py: Python<'_>, values: &Bound<'_, PyAny>, root: usize, timeout: Option<f64>,
    ) = |way| {
        self.collective(py, way, timeout)?.broadcast(values, root)
    }

    /// Combines all members' values, element by element, into those of `root`. The others' stay as they are.
    #[pyo3(signature = (values, operation="sum", root=0, *, timeout=None))]
    fn reduce, start_reduce(
        &self, py: Python<'_>, values: &Bound<'_, PyAny>, operation: &str, root: usize, timeout: Option<f64>,
    ) = |way| {
        self.collective(py, way, timeout)?.reduce(values, operation, Some(root))
    }

    /// Combines all members' values in place, element by element. Every member gets the same bits.
    #[pyo3(signature = (values, operation="sum", *, timeout=None))]
    fn allreduce, start_allreduce(
        &self, py: Python<'_>, values: &Bound<'_, PyAny>, operation: &str, timeout: Option<f64>,
    ) = |way| {
        self.collective(py, way, timeout)?.reduce(values, operation, None)
    }

    /// Fills `output` with every member's `own`, by rank. `counts` has each rank's elements, if they differ.
    #[pyo3(signature = (own, output, *, counts=None, timeout=None))]
    fn allgather, start_allgather(
        &self, py: Python<'_>, own: &Bound<'_, PyAny>, output: &Bound<'_, PyAny>,
        counts: Option<Vec<usize>>, timeout: Option<f64>,
    ) = |way| {
        self.collective(py, way, timeout)?.allgather(own, output, counts)
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    ///
    /// The blocks are equal, unless counts give each one's elements.
    #[pyo3(signature = (input, output, *, input_counts=None, output_counts=None, timeout=None))]
    fn all_to_all, start_all_to_all(
        &self, py: Python<'_>, input: &Bound<'_, PyAny>, output: &Bound<'_, PyAny>,
        input_counts: Option<Vec<usize>>, output_counts: Option<Vec<usize>>, timeout: Option<f64>,
    ) = |way| {
        self.collective(py, way, timeout)?.all_to_all((input, input_counts), (output, output_counts))
    }
}
