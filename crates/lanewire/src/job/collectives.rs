//! The collectives, blocking and not.
#![allow(clippy::too_many_arguments, reason = "they are those that MPI has")]

use std::ptr;

use super::{
    Combine, Elements, Group, Input, Output,
    arguments::Collective,
    combine::Nothing,
    executor::{Buffers, Empty},
    staged::Operands,
};
use crate::{
    api::{Request, Worker},
    error::Result,
    memory::Element,
    wire::collective::CollectiveKind,
};

fn output_of<T: Element>(output: &mut impl Output<T>) -> Elements<'_, *mut [T]> {
    match output.elements_mut() {
        Elements::Host(values) => Elements::Host(ptr::from_mut(values)),
        Elements::Device(buffer) => Elements::Device(buffer),
    }
}

fn in_place<T: Element, B: Output<T>>(values: &mut B) -> Operands<'_, T> {
    (Elements::Host(&[]), output_of(values))
}

/// For a broadcast's root, whose script sends from the output and never writes to it.
fn only_sent<T, B: Input<T>>(values: &mut B) -> Operands<'_, T> {
    let output = match B::elements(values) {
        Elements::Host(values) => Elements::Host(ptr::from_ref(values).cast_mut()),
        Elements::Device(buffer) => Elements::Device(buffer),
    };
    (Elements::Host(&[]), output)
}

fn apart<T: Element, I: Input<T>, O: Output<T>>((input, output): &mut (I, O)) -> Operands<'_, T> {
    (I::elements(input), output_of(output))
}

fn nothing((): &mut ()) -> Operands<'_, Empty> {
    (Elements::Host(&[]), Elements::Host(Buffers::NONE.output))
}

/// The first of its arguments.
macro_rules! first {
    ($first:expr $(, $other:expr)*) => {
        $first
    };
}

#[inline(always)]
fn collective<'a>(
    kind: CollectiveKind,
    root: usize,
    is_in_place: bool,
    counts: &[&'a [usize]],
) -> Collective<'a> {
    Collective {
        kind,
        root,
        is_in_place,
        counts: counts.first().copied(),
        output_counts: counts.get(1).copied(),
    }
}

/// Declares the blocking and the non-blocking form of each collective. A row gives their names, their kind, their buffers with the
/// counts of their blocks, and whether they take a root and an operator.
macro_rules! collectives {
    (
        in place {$(
            $(#[$attribute:meta])*
            fn $blocking:ident, $start:ident = $kind:ident(values $(at $root:ident)? $(with $combine:ident)?);
        )*}
        apart {$(
            $(#[$attribute_2:meta])*
            fn $blocking_2:ident, $start_2:ident = $kind_2:ident(
                $input:ident $(by $input_counts:ident)?, $output:ident $(by $output_counts:ident)?
                $(at $root_2:ident)? $(with $combine_2:ident)?
            );
        )*}
    ) => {$(
        $(#[$attribute])*
        pub fn $blocking<T: Element>(
            &self,
            worker: &mut Worker,
            $($root: usize,)?
            values: &mut [T],
            $($combine: impl Combine<T>,)?
        ) -> Result<()> {
            let collective = collective(CollectiveKind::$kind, first!($($root,)? 0), true, &[]);
            self.run(worker, collective, &[], values, first!($($combine,)? Nothing))
        }

        #[doc = concat!("The non-blocking form of [`Self::", stringify!($blocking), "`].")]
        pub fn $start<T: Element, B>(
            &self,
            worker: &mut Worker,
            $($root: usize,)?
            values: B,
            $($combine: impl Combine<T> + 'static,)?
        ) -> Request<B>
        where
            B: Output<T>,
        {
            let collective = collective(CollectiveKind::$kind, first!($($root,)? 0), true, &[]);
            self.start(worker, collective, values, in_place, first!($($combine,)? Nothing))
        }
    )* $(
        $(#[$attribute_2])*
        pub fn $blocking_2<T: Element>(
            &self,
            worker: &mut Worker,
            $($root_2: usize,)?
            $input: &[T],
            $($input_counts: &[usize],)?
            $output: &mut [T],
            $($output_counts: &[usize],)?
            $($combine_2: impl Combine<T>,)?
        ) -> Result<()> {
            let counts = [$($input_counts,)? $($output_counts,)?];
            let collective = collective(CollectiveKind::$kind_2, first!($($root_2,)? 0), false, &counts);
            self.run(worker, collective, $input, $output, first!($($combine_2,)? Nothing))
        }

        #[doc = concat!("The non-blocking form of [`Self::", stringify!($blocking_2), "`].")]
        pub fn $start_2<T: Element, I, O>(
            &self,
            worker: &mut Worker,
            $($root_2: usize,)?
            $input: I,
            $($input_counts: &[usize],)?
            $output: O,
            $($output_counts: &[usize],)?
            $($combine_2: impl Combine<T> + 'static,)?
        ) -> Request<(I, O)>
        where
            I: Input<T>,
            O: Output<T>,
        {
            let counts = [$($input_counts,)? $($output_counts,)?];
            let collective = collective(CollectiveKind::$kind_2, first!($($root_2,)? 0), false, &counts);
            self.start(worker, collective, ($input, $output), apart, first!($($combine_2,)? Nothing))
        }
    )*};
}

/// The collectives. Each has a blocking form, and a non-blocking one whose name starts with `start_`.
///
/// Several non-blocking collectives may be in progress at once, and they make progress while the program computes.
/// The exception is a user-defined reduction function, which runs only inside the worker's calls. A collective
/// continues if its request is dropped. The non-blocking forms also take a [`DeviceArray`](super::DeviceArray).
impl Group {
    /// Returns once every member has called it.
    #[inline]
    pub fn barrier(&self, worker: &mut Worker) -> Result<()> {
        self.run::<Empty>(worker, collective(CollectiveKind::Barrier, 0, true, &[]), &[], &mut [], Nothing)
    }

    /// The non-blocking form of [`Self::barrier`].
    pub fn start_barrier(&self, worker: &mut Worker) -> Request<()> {
        self.start(worker, collective(CollectiveKind::Barrier, 0, true, &[]), (), nothing, Nothing)
    }

    /// Starts a [`broadcast`](Self::broadcast) whose root is this rank, from values that may be read-only.
    pub fn start_broadcast_from<T: Element, B>(&self, worker: &mut Worker, values: B) -> Request<B>
    where
        B: Input<T>,
    {
        self.start(
            worker,
            collective(CollectiveKind::Broadcast, self.rank(), true, &[]),
            values,
            only_sent,
            Nothing,
        )
    }

    collectives! {
        in place {
            /// Gives every member the values of `root`.
            fn broadcast, start_broadcast = Broadcast(values at root);

            /// Combines all members' values, element by element, into those of `root`. The other members' values are
            /// unchanged.
            fn reduce, start_reduce = Reduce(values at root with combine);

            /// Combines all members' values, element by element. Every member gets the same bits.
            #[inline]
            fn allreduce, start_allreduce = Allreduce(values with combine);

            /// Gives rank `r` the combination of the values of ranks 0 to `r`.
            fn scan, start_scan = Scan(values with combine);

            /// Gives rank `r` the combination of the values of the ranks below `r`. The values of rank 0 are unchanged.
            fn exclusive_scan, start_exclusive_scan = ExclusiveScan(values with combine);
        }
        apart {
            /// As [`reduce`](Self::reduce), into the output of `root`. The other members' outputs are not used, and may be empty.
            fn reduce_into, start_reduce_into = Reduce(input, output at root with combine);

            /// As [`allreduce`](Self::allreduce), into another buffer.
            fn allreduce_into, start_allreduce_into = Allreduce(input, output with combine);

            /// As [`scan`](Self::scan), into another buffer.
            fn scan_into, start_scan_into = Scan(input, output with combine);

            /// As [`exclusive_scan`](Self::exclusive_scan), into another buffer. The output of rank 0 is unchanged.
            fn exclusive_scan_into, start_exclusive_scan_into = ExclusiveScan(input, output with combine);

            /// Combines all members' `all`, element by element, and gives rank `r` block `r` of the result. The blocks are equal.
            fn reduce_scatter, start_reduce_scatter = ReduceScatter(all, own with combine);

            /// As [`reduce_scatter`](Self::reduce_scatter), where rank `r` gets `counts[r]` elements.
            fn reduce_scatter_varying, start_reduce_scatter_varying = ReduceScatter(all by counts, own with combine);

            /// Fills `all` with every member's `own`, in the order of their ranks.
            fn allgather, start_allgather = Allgather(own, all);

            /// As [`allgather`](Self::allgather), where rank `r` contributes `counts[r]` elements.
            fn allgather_varying, start_allgather_varying = Allgather(own, all by counts);

            /// As [`allgather`](Self::allgather), for `root` alone. The other members' `all` is not used, and may be empty.
            fn gather, start_gather = Gather(own, all at root);

            /// As [`gather`](Self::gather), where rank `r` contributes `counts[r]` elements. Every member gives the counts.
            fn gather_varying, start_gather_varying = Gather(own, all by counts at root);

            /// Gives rank `r` block `r` of the root's `all`. The blocks are equal. The other members' `all` is not used, and may be empty.
            fn scatter, start_scatter = Scatter(all, own at root);

            /// As [`scatter`](Self::scatter), where rank `r` gets `counts[r]` elements. Every member gives the counts.
            fn scatter_varying, start_scatter_varying = Scatter(all by counts, own at root);

            /// Splits both buffers into one equal block for each rank. Block `r` of `input` goes to rank `r`, and
            /// block `r` of `output` comes from it.
            fn all_to_all, start_all_to_all = AllToAll(input, output);

            /// As [`all_to_all`](Self::all_to_all), where the counts give the number of elements in each block.
            fn all_to_all_varying, start_all_to_all_varying = AllToAll(input by input_counts, output by output_counts);
        }
    }
}
