//! The class `Group`, and its collectives.
//!
//! Any error before the start must fail the group, or this rank's next collective would be matched with the others'
//! current one. PyO3 raises argument errors before a method's body runs, so collectives parse their arguments here.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanewire::ElementType;
use pyo3::prelude::*;

use crate::{
    arguments::{self, Args, Keywords, bind, with_number},
    buffers::{BufferAccess, HeldBuffer},
    element_types::element_type,
    error::{Result, ensure},
    methods::methods,
    outcome::{self, Finish},
    request::{CallMode, CallResult, run},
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

    /// Runs `body`, and refuses the collective if that fails before it has [started](CollectiveCall::start) it.
    #[inline]
    pub fn call(
        &self,
        py: Python<'_>,
        mode: CallMode,
        body: impl FnOnce(&CollectiveCall<'_, '_>) -> CallResult,
    ) -> CallResult {
        let call = CollectiveCall { worker: self.worker.bind(py), mode, has_started: AtomicBool::new(false) };
        body(&call).map_err(|error| {
            if call.has_started.load(Relaxed) {
                return error;
            }
            let error = PyErr::from(error);
            self.group.refuse(error.value(py));
            error.into()
        })
    }
}

/// One call of a collective, from its raw arguments until it has started.
pub struct CollectiveCall<'a, 'py> {
    worker: &'a Bound<'py, Worker>,
    mode: CallMode,
    has_started: AtomicBool,
}

impl CollectiveCall<'_, '_> {
    #[inline]
    pub fn start<B: Send + 'static>(
        &self,
        finish: impl Finish<B>,
        start: impl FnOnce(&mut lanewire::Worker) -> lanewire::Request<B> + Send,
    ) -> CallResult {
        let has_started = &self.has_started;
        run(self.worker, self.mode, finish, |worker| {
            has_started.store(true, Relaxed);
            start(worker)
        })
    }
}

/// As [`methods`], for collectives. Each names its positional parameters, and after a `;` its keyword-only ones other
/// than `timeout`. Its body gets each as an [`Argument`](arguments::Argument), and the group with that timeout.
macro_rules! collectives {
    (
        impl Group $plain:tt getters $getters:tt
        $(
            $(#[doc = $doc:tt])+
            #[pyo3(text_signature = $text:tt)]
            fn $blocking:ident, $start:ident($($positional:ident),* $(; $($keyword:ident),+)?)
                = |$call:ident, $group:ident| $body:block
        )*
    ) => {
        methods! {
            impl Group $plain getters $getters
            $(
                $(#[doc = $doc])+
                #[pyo3(signature = (*args, **keywords), text_signature = $text)]
                fn $blocking, $start(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
                    self.call(args.py(), mode, |$call| {
                        let positional = <[&str]>::len(&[$(stringify!($positional)),*]);
                        let names = [$(stringify!($positional),)* $($(stringify!($keyword),)+)? "timeout"];
                        let [$($positional,)* $($($keyword,)+)? timeout] = bind(args, keywords, positional, names)?;
                        let $group = self.group.with_timeout(timeout.limit()?);
                        $body
                    })
                }
            )*
        }
    };
}

collectives! {
    impl Group {
        fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> std::result::Result<(), pyo3::PyTraverseError> {
            visit.call(&self.worker)
        }
    }

    getters {
        /// This process's number in the group, from 0.
        fn rank(&self) -> usize = self.group.rank();
        /// The number of members.
        fn size(&self) -> usize = self.group.size();
        /// The members' endpoints, in order.
        fn peers(&self) -> Vec<Endpoint> = self.group.peers().iter().copied().map(Endpoint).collect();
    }

    /// A collective that gives a new group of the members with the same `colour`, ranked by `order` and then by
    /// their old ranks.
    #[pyo3(text_signature = "($self, colour, order=0, *, timeout=None)")]
    fn split, start_split(colour, order) = |call, group| {
        let (colour, order) = (colour.required()?, order.or(0)?);
        call.start(outcome::group, |worker| group.start_split(worker, colour, order))
    }

    /// A collective that lays the members out on a grid of their number, and gives that `Torus`. They get new
    /// ranks in it, so that neighbours share a host where they can.
    #[pyo3(text_signature = "($self, grid, *, timeout=None)")]
    fn torus, start_torus(grid) = |call, group| {
        let grid = grid.required::<Py<Grid>>()?;
        call.start(outcome::torus, |worker| group.start_torus(worker, &grid.get().0))
    }

    /// Returns once every member has called it.
    #[pyo3(text_signature = "($self, *, timeout=None)")]
    fn barrier, start_barrier() = |call, group| {
        call.start(outcome::nothing, |worker| group.start_barrier(worker))
    }

    /// Gives every member the values of `root`.
    #[pyo3(text_signature = "($self, values, root=0, *, timeout=None)")]
    fn broadcast, start_broadcast(values, root) = |call, group| {
        let (values, root) = (values.object()?, root.or(0)?);
        let is_root = root == group.rank();
        let held =
            HeldBuffer::contiguous(values, if is_root { BufferAccess::Read } else { BufferAccess::Write })?;
        let group = group.with_element_type(element_type(values)?);
        call.start(outcome::released, |worker| match is_root {
            true => group.start_broadcast_from::<u8, _>(worker, held),
            false => group.start_broadcast::<u8, _>(worker, root, held),
        })
    }

    /// Combines all members' values, element by element, into those of `root`. The others' stay as they are.
    #[pyo3(text_signature = "($self, values, operation='sum', root=0, *, timeout=None)")]
    fn reduce, start_reduce(values, operation, root) = |call, group| {
        start_reduction(call, &group, values.object()?, operation.text_or("sum")?, Some(root.or(0)?))
    }

    /// Combines all members' values in place, element by element. Every member gets the same bits.
    #[pyo3(text_signature = "($self, values, operation='sum', *, timeout=None)")]
    fn allreduce, start_allreduce(values, operation) = |call, group| {
        start_reduction(call, &group, values.object()?, operation.text_or("sum")?, None)
    }

    /// Fills `output` with every member's `own`, by rank. `counts` has each rank's elements, if they differ.
    #[pyo3(text_signature = "($self, own, output, *, counts=None, timeout=None)")]
    fn allgather, start_allgather(own, output; counts) = |call, group| {
        let (own, output, counts) = (own.object()?, output.object()?, counts.or(None)?);
        let (own, output, element) = disjoint_buffers(own, output)?;
        let blocks = blocks("output", &output, counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| {
            group.start_allgather_varying::<u8, _, _>(worker, own, output, &blocks)
        })
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    ///
    /// The blocks are equal, unless counts give each one's elements.
    #[pyo3(text_signature = "($self, input, output, *, input_counts=None, output_counts=None, timeout=None)")]
    fn all_to_all, start_all_to_all(input, output; input_counts, output_counts) = |call, group| {
        let (input, input_counts) = (input.object()?, input_counts.or(None)?);
        let (output, output_counts) = (output.object()?, output_counts.or(None)?);
        let (input, output, element) = disjoint_buffers(input, output)?;
        let sent = blocks("input", &input, input_counts, group.size())?;
        let received = blocks("output", &output, output_counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| {
            group.start_all_to_all_varying::<u8, _, _>(worker, input, &sent, output, &received)
        })
    }
}

/// Without a root, it is an allreduce.
fn start_reduction(
    call: &CollectiveCall<'_, '_>,
    group: &lanewire::Group,
    values: &Bound<'_, PyAny>,
    operation: &str,
    root: Option<usize>,
) -> CallResult {
    let (operation, (held, number)) =
        (arguments::operation(operation)?, HeldBuffer::numbers(values, BufferAccess::Write)?);
    call.start(outcome::released, |worker| {
        with_number!(number, T => match root {
            Some(root) => group.start_reduce::<T, _>(worker, root, held, operation),
            None => group.start_allreduce::<T, _>(worker, held, operation),
        })
    })
}

/// The bytes of each rank's block. Counts are in elements, and without them the blocks are equal.
fn blocks(what: &str, buffer: &HeldBuffer, counts: Option<Vec<usize>>, ranks: usize) -> Result<Vec<usize>> {
    let len = buffer.len() / buffer.item_size();
    ensure!(
        counts.is_some() || len.is_multiple_of(ranks),
        "the {what} has {len} elements, which is no multiple of {ranks} ranks"
    );
    let counts = counts.unwrap_or_else(|| vec![len / ranks; ranks]);
    let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    ensure!(
        counts.len() == ranks && total == len,
        "the {what} needs {ranks} counts that add up to {len}, and has {} counts that add up to {total}",
        counts.len()
    );
    Ok(counts.iter().map(|count| count * buffer.item_size()).collect())
}

/// Returns the input, the output and their common type. The input is copied if it overlaps the output.
fn disjoint_buffers(
    input: &Bound<'_, PyAny>,
    output: &Bound<'_, PyAny>,
) -> Result<(HeldBuffer, HeldBuffer, ElementType)> {
    let (mut source, sink) = (
        HeldBuffer::contiguous(input, BufferAccess::Read)?,
        HeldBuffer::contiguous(output, BufferAccess::Write)?,
    );
    let (sent, received) = (element_type(input)?, element_type(output)?);
    ensure!(sent.agrees_with(&received), "the input holds {sent}, but the output holds {received}");
    if source.overlaps(&sink) {
        source.use_copy()?;
    }
    Ok((source, sink, if sent.is_bytes() { received } else { sent }))
}
