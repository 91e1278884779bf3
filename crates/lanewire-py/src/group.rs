//! The class `Group`.

use pyo3::prelude::*;

use crate::{
    collective_call::{Args, Argument, CollectiveCall, Keywords, bind},
    collectives::Collective,
    error::Result,
    methods::methods,
    outcome,
    request::{CallMode, CallResult},
    torus::Grid,
    values::Endpoint,
    worker::Worker,
};

/// Ranks that take part in collectives together. Every member must start the same ones in the same order, with the
/// same operation, root, dtype and length. Plain bytes, which have no dtype, agree with every dtype. Members that
/// disagree each get an error, at the latest in the next collective.
///
/// If a collective is refused, fails, times out or is interrupted at any member, it fails at all of them, as does
/// every later one.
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

    #[inline]
    pub fn call(
        &self,
        py: Python<'_>,
        mode: CallMode,
        body: impl FnOnce(&CollectiveCall<'_, '_>) -> CallResult,
    ) -> CallResult {
        CollectiveCall::make(self.worker.bind(py), &self.group, mode, body)
    }

    fn collective<'a, 'py>(
        &self,
        call: &'a CollectiveCall<'a, 'py>,
        timeout: &Argument<'_>,
    ) -> Result<Collective<'a, 'py>> {
        Ok(Collective { call, group: self.group.with_timeout(timeout.limit()?) })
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
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, colour, order=0, *, timeout=None)")]
    fn split, start_split(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [colour, order, timeout] = bind(args, keywords, 2, ["colour", "order", "timeout"])?;
            let (group, colour, order) = (self.group.with_timeout(timeout.limit()?), colour.required()?, order.or(0)?);
            call.start(outcome::group, |worker| group.start_split(worker, colour, order))
        })
    }

    /// A collective that lays the members out on a grid of their number, and gives that `Torus`. They get new
    /// ranks in it, so that neighbours share a host where they can.
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, grid, *, timeout=None)")]
    fn torus, start_torus(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [grid, timeout] = bind(args, keywords, 1, ["grid", "timeout"])?;
            let (group, grid) = (self.group.with_timeout(timeout.limit()?), grid.required::<Py<Grid>>()?);
            call.start(outcome::torus, |worker| group.start_torus(worker, &grid.get().0))
        })
    }

    /// Returns once every member has called it.
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, *, timeout=None)")]
    fn barrier, start_barrier(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [timeout] = bind(args, keywords, 0, ["timeout"])?;
            let group = self.group.with_timeout(timeout.limit()?);
            call.start(outcome::nothing, |worker| group.start_barrier(worker))
        })
    }

    /// Gives every member the values of `root`.
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, values, root=0, *, timeout=None)")]
    fn broadcast, start_broadcast(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [values, root, timeout] = bind(args, keywords, 2, ["values", "root", "timeout"])?;
            self.collective(call, &timeout)?.broadcast(values.object()?, root.or(0)?)
        })
    }

    /// Combines all members' values, element by element, into those of `root`. The others' stay as they are.
    #[pyo3(signature = (*args, **keywords))]
    #[pyo3(text_signature = "($self, values, operation='sum', root=0, *, timeout=None)")]
    fn reduce, start_reduce(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [values, operation, root, timeout] =
                bind(args, keywords, 3, ["values", "operation", "root", "timeout"])?;
            self.collective(call, &timeout)?.reduce(values.object()?, operation.text_or("sum")?, Some(root.or(0)?))
        })
    }

    /// Combines all members' values in place, element by element. Every member gets the same bits.
    #[pyo3(signature = (*args, **keywords))]
    #[pyo3(text_signature = "($self, values, operation='sum', *, timeout=None)")]
    fn allreduce, start_allreduce(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [values, operation, timeout] = bind(args, keywords, 2, ["values", "operation", "timeout"])?;
            self.collective(call, &timeout)?.reduce(values.object()?, operation.text_or("sum")?, None)
        })
    }

    /// Fills `output` with every member's `own`, by rank. `counts` has each rank's elements, if they differ.
    #[pyo3(signature = (*args, **keywords))]
    #[pyo3(text_signature = "($self, own, output, *, counts=None, timeout=None)")]
    fn allgather, start_allgather(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [own, output, counts, timeout] =
                bind(args, keywords, 2, ["own", "output", "counts", "timeout"])?;
            self.collective(call, &timeout)?.allgather(own.object()?, output.object()?, counts.or(None)?)
        })
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    ///
    /// The blocks are equal, unless counts give each one's elements.
    #[pyo3(signature = (*args, **keywords))]
    #[pyo3(text_signature = "($self, input, output, *, input_counts=None, output_counts=None, timeout=None)")]
    fn all_to_all, start_all_to_all(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.call(args.py(), mode, |call| {
            let [input, output, input_counts, output_counts, timeout] =
                bind(args, keywords, 2, ["input", "output", "input_counts", "output_counts", "timeout"])?;
            self.collective(call, &timeout)?.all_to_all(
                (input.object()?, input_counts.or(None)?),
                (output.object()?, output_counts.or(None)?),
            )
        })
    }
}
