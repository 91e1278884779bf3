//! The class `Group`, and its collectives.
//!
//! Any error before the start must fail the group, or this rank's next collective would be matched with the others'
//! current one. PyO3 raises argument errors before a method's body runs, so collectives parse their arguments here.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use lanewire::{ElementType, Made};
use pyo3::prelude::*;

use crate::{
    arguments::{self, Args, Keywords, bind},
    buffers::{BufferAccess, HeldBuffer, Operand},
    calls::call_package,
    element_types::element_type,
    endpoint::Endpoint,
    error::{Result, ensure},
    methods::methods,
    outcome::{self, Finish},
    reductions::{self, Reduction},
    request::{CallMode, CallResult, run},
    torus::Grid,
    values::Address,
    worker::Worker,
};

/// Ranks that take part in collectives together. Every member must start the same ones in the same order, with the
/// same operation, root, dtype and length. Plain bytes, which have no dtype, agree with every dtype. Members that
/// disagree each get an error, at the latest in the next collective.
///
/// If a collective is refused, fails, times out or is interrupted at any member, it fails at all of them, as does
/// every later one.
/// Reductions take integers, floats of 16 to 64 bits, bfloat16, complex numbers and bools.
#[pyclass(module = "lanewire", frozen, subclass)]
pub struct Group {
    pub worker: Py<Worker>,
    group: lanewire::Group,
}

impl Group {
    pub fn new(worker: &Bound<'_, Worker>, group: &lanewire::Group) -> Self {
        Self { worker: worker.clone().unbind(), group: group.clone() }
    }

    /// Makes a group in a call that is no collective of this one.
    fn make(
        &self,
        py: Python<'_>,
        mode: CallMode,
        timeout: Option<f64>,
        start: impl FnOnce(&lanewire::Group, &mut lanewire::Worker) -> lanewire::Request<Made<lanewire::Group>>
        + Send,
    ) -> CallResult {
        let group = self.group.with_timeout(arguments::timeout(timeout)?.unwrap_or(Duration::MAX));
        run(self.worker.bind(py), mode, outcome::group, |worker| start(&group, worker))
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

        /// The endpoint for a member, which may be this one.
        fn peer(&self, py: Python<'_>, rank: usize) -> Result<Endpoint> {
            let shared = &self.worker.get().shared;
            shared.with_state(py, |state| Ok(Endpoint::of(self.group.peer(state.worker()?, rank)?)))
        }

        /// Raises the group's error if this member knows that it has failed. It sends nothing and never waits.
        fn check(&self, py: Python<'_>) -> Result<()> {
            self.worker.get().shared.with_state(py, |state| Ok(self.group.check(state.worker()?)?))
        }

        /// Fails this member's next collective, and so the group at every member, with this reason.
        ///
        /// Call it when the program cannot make a call that the other members wait for.
        fn refuse(&self, reason: &str) {
            self.group.refuse(reason);
        }

        /// Gives a group of the members with these ranks, in this order. Only they call it, each with the same list.
        #[pyo3(signature = (ranks, *, timeout=None))]
        fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, timeout: Option<f64>) -> CallResult {
            self.make(py, CallMode::Block, timeout, |group, worker| group.start_subgroup(worker, &ranks))
        }

        /// Starts `subgroup`, and gives its request.
        #[pyo3(signature = (ranks, *, timeout=None))]
        fn start_subgroup(&self, py: Python<'_>, ranks: Vec<usize>, timeout: Option<f64>) -> CallResult {
            self.make(py, CallMode::Start, timeout, |group, worker| group.start_subgroup(worker, &ranks))
        }

        /// Gives every member the object of `root`, which gets its own back. The others unpickle it, and so trust the root.
        #[pyo3(signature = (*args, **keywords), text_signature = "($self, value=None, root=0, *, timeout=None)")]
        fn broadcast_object(slf: &Bound<'_, Self>, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) -> CallResult {
            Ok(call_package!(slf.py(), _objects.call(slf, "broadcast_object", args, keywords))?.unbind())
        }

        /// Gives `root` the list of all members' objects, and the others None. The root unpickles them, and so trusts the members.
        #[pyo3(signature = (*args, **keywords), text_signature = "($self, value, root=0, *, timeout=None)")]
        fn gather_objects(slf: &Bound<'_, Self>, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) -> CallResult {
            Ok(call_package!(slf.py(), _objects.call(slf, "gather_objects", args, keywords))?.unbind())
        }

        /// As `gather_objects`, for every member.
        #[pyo3(signature = (*args, **keywords), text_signature = "($self, value, *, timeout=None)")]
        fn allgather_objects(slf: &Bound<'_, Self>, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) -> CallResult {
            Ok(call_package!(slf.py(), _objects.call(slf, "allgather_objects", args, keywords))?.unbind())
        }

        /// Gives rank `r` item `r` of the root's list. The others unpickle theirs, and so trust the root.
        #[pyo3(signature = (*args, **keywords), text_signature = "($self, values=None, root=0, *, timeout=None)")]
        fn scatter_objects(slf: &Bound<'_, Self>, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) -> CallResult {
            Ok(call_package!(slf.py(), _objects.call(slf, "scatter_objects", args, keywords))?.unbind())
        }
    }

    getters {
        /// This process's number in the group, from 0.
        fn rank(&self) -> usize = self.group.rank();
        /// The number of members.
        fn size(&self) -> usize = self.group.size();
        /// The members' endpoints, in order.
        fn peers(&self, py: Python<'_>) -> Result<Vec<Endpoint>> = (0..self.group.size()).map(|rank| self.peer(py, rank)).collect();
        /// Each member's rank in the job, or None if the group descends from one that `admit` gave.
        fn ranks_in_job(&self) -> Option<Vec<usize>> = self.group.ranks_in_job();
        /// A number that is the same at every member, and differs from that of any other group of the job.
        fn id(&self) -> u64 = self.group.id();
    }

    /// A collective that gives a new group of the members with the same `colour`, ranked by `order` and then by
    /// their old ranks.
    #[pyo3(text_signature = "($self, colour, order=0, *, timeout=None)")]
    fn split, start_split(colour, order) = |call, group| {
        let (colour, order) = (colour.required()?, order.or(0)?);
        call.start(outcome::group, |worker| group.start_split(worker, colour, order))
    }

    /// Gives the group of the members that are left, in their old order. Every member that is alive calls it, usually after a
    /// collective has failed, and all get the same group. With a timeout, one that does not call it in time is left out too.
    #[pyo3(text_signature = "($self, *, timeout=None)")]
    fn shrink, start_shrink() = |call, group| {
        call.start(outcome::group, |worker| group.start_shrink(worker))
    }

    /// A collective that gives a group of all members and of the workers at these addresses, which get the ranks after theirs.
    ///
    /// Every member gives the same list, and each of those workers calls `join_group`.
    #[pyo3(text_signature = "($self, addresses, *, timeout=None)")]
    fn admit, start_admit(addresses) = |call, group| {
        let addresses = arguments::parts_of(addresses.object()?)?.iter().map(Address::read).collect::<Result<Vec<_>>>()?;
        call.start(outcome::group, |worker| group.start_admit(worker, &addresses))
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
            HeldBuffer::contiguous_or_on_device(values, if is_root { BufferAccess::Read } else { BufferAccess::Write })?;
        let group = group.with_element_type(element_type(values)?);
        call.start(outcome::released, |worker| match is_root {
            true => group.start_broadcast_from::<u8, _>(worker, Operand(held)),
            false => group.start_broadcast::<u8, _>(worker, root, Operand(held)),
        })
    }

    /// Combines all members' values, element by element, into those of `root` or into its `output`. The others' stay as they are.
    #[pyo3(text_signature = "($self, values, operation='sum', root=0, *, output=None, timeout=None)")]
    fn reduce, start_reduce(values, operation, root; output) = |call, group| {
        let reduction = Reduction::Reduce { root: root.or(0)? };
        reductions::start(call, &group, reduction, operation.text_or("sum")?, values.object()?, output.optional())
    }

    /// Combines all members' values element by element, in place or into `output`. Every member gets the same bits.
    #[pyo3(text_signature = "($self, values, operation='sum', *, output=None, timeout=None)")]
    fn allreduce, start_allreduce(values, operation; output) = |call, group| {
        reductions::start(call, &group, Reduction::Allreduce, operation.text_or("sum")?, values.object()?, output.optional())
    }

    /// Gives rank `r` the combination of the values of ranks 0 to `r`, in place or in `output`.
    ///
    /// With `exclusive` it leaves out its own, and rank 0 gets nothing.
    #[pyo3(text_signature = "($self, values, operation='sum', *, exclusive=False, output=None, timeout=None)")]
    fn scan, start_scan(values, operation; exclusive, output) = |call, group| {
        let reduction = Reduction::Scan { is_exclusive: exclusive.or(false)? };
        reductions::start(call, &group, reduction, operation.text_or("sum")?, values.object()?, output.optional())
    }

    /// Combines all members' inputs, and gives rank `r` block `r` of the result. `counts` has each rank's elements, if they differ.
    #[pyo3(text_signature = "($self, input, output, operation='sum', *, counts=None, timeout=None)")]
    fn reduce_scatter, start_reduce_scatter(input, output, operation; counts) = |call, group| {
        let counts: Option<Vec<usize>> = counts.or(None)?;
        let reduction = Reduction::ReduceScatter(counts.as_deref());
        reductions::start(call, &group, reduction, operation.text_or("sum")?, input.object()?, Some(output.object()?))
    }

    /// Fills `output` with every member's `own`, by rank. `counts` has each rank's elements, if they differ.
    #[pyo3(text_signature = "($self, own, output, *, counts=None, timeout=None)")]
    fn allgather, start_allgather(own, output; counts) = |call, group| {
        let (own, output, counts) = (own.object()?, output.object()?, counts.or(None)?);
        let (own, output, element) = disjoint_buffers(own, output)?;
        let blocks = bytes_of_blocks("output", &output, counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| {
            group.start_allgather_varying::<u8, _, _>(worker, Operand(own), Operand(output), &blocks)
        })
    }

    /// As `allgather`, for `root` alone. The other members need no `output`, but give the same `counts`.
    #[pyo3(text_signature = "($self, own, output=None, root=0, *, counts=None, timeout=None)")]
    fn gather, start_gather(own, output, root; counts) = |call, group| {
        let (own, root, counts) = (own.object()?, root.or(0)?, counts.or(None)?);
        let (own, output, element) = match root == group.rank() {
            true => disjoint_buffers(own, output.object()?)?,
            false => (HeldBuffer::contiguous_or_on_device(own, BufferAccess::Read)?, HeldBuffer::empty_output(), element_type(own)?),
        };
        let blocks = blocks_with_root("output", (root == group.rank()).then_some(&output), &own, counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| group.start_gather_varying::<u8, _, _>(worker, root, Operand(own), Operand(output), &blocks))
    }

    /// Gives rank `r` block `r` of the root's `input`. The other members give None for that, and the same `counts`.
    #[pyo3(text_signature = "($self, input, own, root=0, *, counts=None, timeout=None)")]
    fn scatter, start_scatter(input, own, root; counts) = |call, group| {
        let (own, root, counts) = (own.object()?, root.or(0)?, counts.or(None)?);
        let (input, own, element) = match root == group.rank() {
            true => disjoint_buffers(input.object()?, own)?,
            false => (HeldBuffer::empty(), HeldBuffer::contiguous_or_on_device(own, BufferAccess::Write)?, element_type(own)?),
        };
        let blocks = blocks_with_root("input", (root == group.rank()).then_some(&input), &own, counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| group.start_scatter_varying::<u8, _, _>(worker, root, Operand(input), &blocks, Operand(own)))
    }

    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    ///
    /// The blocks are equal, unless counts give each one's elements.
    #[pyo3(text_signature = "($self, input, output, *, input_counts=None, output_counts=None, timeout=None)")]
    fn all_to_all, start_all_to_all(input, output; input_counts, output_counts) = |call, group| {
        let (input, input_counts) = (input.object()?, input_counts.or(None)?);
        let (output, output_counts) = (output.object()?, output_counts.or(None)?);
        let (input, output, element) = disjoint_buffers(input, output)?;
        let sent = bytes_of_blocks("input", &input, input_counts, group.size())?;
        let received = bytes_of_blocks("output", &output, output_counts, group.size())?;
        let group = group.with_element_type(element);
        call.start(outcome::gathered, |worker| {
            group.start_all_to_all_varying::<u8, _, _>(worker, Operand(input), &sent, Operand(output), &received)
        })
    }
}

/// The bytes of each rank's block of a buffer. Counts are in elements.
fn bytes_of_blocks(
    what: &str,
    buffer: &HeldBuffer,
    counts: Option<Vec<usize>>,
    ranks: usize,
) -> Result<Vec<usize>> {
    let counts = blocks(what, buffer.nbytes() / buffer.item_size(), counts.as_deref(), ranks)?;
    Ok(counts.iter().map(|count| count * buffer.item_size()).collect())
}

/// As [`bytes_of_blocks`], where only the root has that buffer.
fn blocks_with_root(
    what: &str,
    all: Option<&HeldBuffer>,
    own: &HeldBuffer,
    counts: Option<Vec<usize>>,
    ranks: usize,
) -> Result<Vec<usize>> {
    match (all, counts) {
        (Some(all), counts) => bytes_of_blocks(what, all, counts, ranks),
        (None, Some(counts)) => {
            Ok(counts.iter().map(|count| count.saturating_mul(own.item_size())).collect())
        }
        (None, None) => Ok(vec![own.nbytes(); ranks]),
    }
}

/// The elements of each rank's block of a buffer of `len`. Without counts the blocks are equal.
pub fn blocks(what: &str, len: usize, counts: Option<&[usize]>, ranks: usize) -> Result<Vec<usize>> {
    ensure!(
        counts.is_some() || len.is_multiple_of(ranks),
        "the {what} has {len} elements, which is no multiple of {ranks} ranks"
    );
    let counts = counts.map_or_else(|| vec![len / ranks; ranks], <[_]>::to_vec);
    let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    ensure!(
        counts.len() == ranks && total == len,
        "the {what} needs {ranks} counts that add up to {len}, and has {} counts that add up to {total}",
        counts.len()
    );
    Ok(counts)
}

/// Returns the input, the output and their common type. The input is copied if it overlaps the output.
pub fn disjoint_buffers(
    input: &Bound<'_, PyAny>,
    output: &Bound<'_, PyAny>,
) -> Result<(HeldBuffer, HeldBuffer, ElementType)> {
    let (mut source, sink) = (
        HeldBuffer::contiguous_or_on_device(input, BufferAccess::Read)?,
        HeldBuffer::contiguous_or_on_device(output, BufferAccess::Write)?,
    );
    let (sent, received) = (element_type(input)?, element_type(output)?);
    ensure!(sent.agrees_with(&received), "the input holds {sent}, but the output holds {received}");
    if source.overlaps(&sink) {
        source.use_copy()?;
    }
    Ok((source, sink, if sent.is_bytes() { received } else { sent }))
}
