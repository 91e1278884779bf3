//! The collectives, blocking and not.

use std::ptr;

use super::{
    Combine, Group,
    combine::Nothing,
    runner::{Buffers, Empty},
    start::Collective,
};
use crate::{
    api::{Request, Worker},
    error::Result,
    memory::Element,
};

fn in_place<T, B: AsMut<[T]>>(values: &mut B) -> Buffers<'_, T> {
    Buffers { input: &[], output: ptr::from_mut(values.as_mut()) }
}

/// For a broadcast's root, whose script sends from the output and never writes to it.
fn only_sent<T, B: AsRef<[T]>>(values: &mut B) -> Buffers<'_, T> {
    Buffers { input: &[], output: ptr::from_ref(B::as_ref(values)).cast_mut() }
}

fn apart<T, I: AsRef<[T]>, O: AsMut<[T]>>((input, output): &mut (I, O)) -> Buffers<'_, T> {
    Buffers { input: I::as_ref(input), output: ptr::from_mut(output.as_mut()) }
}

/// Declares the blocking and the non-blocking form of each collective that works on one buffer, `values`. A row
/// gives their names, whether they take a root and an operator, and what they pass to the runner.
macro_rules! on_one_buffer {
    ($($(#[$attribute:meta])* fn $blocking:ident, $start:ident(values $(at $root:ident)? $(by $combine:ident)?)
        => $collective:expr, $operator:expr;)*) => {$(
        $(#[$attribute])*
        pub fn $blocking<T: Element>(
            &self,
            worker: &mut Worker,
            $($root: usize,)?
            values: &mut [T],
            $($combine: impl Combine<T>,)?
        ) -> Result<()> {
            self.run(worker, $collective, &[], values, $operator)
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
            B: AsMut<[T]> + Send + 'static,
        {
            self.start(worker, $collective, values, in_place, $operator)
        }
    )*};
}

/// As `on_one_buffer`, for collectives that move data from an input to an output. Each buffer may be followed by
/// the counts of its blocks.
macro_rules! on_two_buffers {
    ($($(#[$attribute:meta])* fn $blocking:ident, $start:ident(
        $input:ident $(by $input_counts:ident)?, $output:ident $(by $output_counts:ident)?
    ) => $collective:expr;)*) => {$(
        $(#[$attribute])*
        pub fn $blocking<T: Element>(
            &self,
            worker: &mut Worker,
            $input: &[T],
            $($input_counts: &[usize],)?
            $output: &mut [T],
            $($output_counts: &[usize],)?
        ) -> Result<()> {
            self.run(worker, $collective, $input, $output, Nothing)
        }

        #[doc = concat!("The non-blocking form of [`Self::", stringify!($blocking), "`].")]
        pub fn $start<T: Element, I, O>(
            &self,
            worker: &mut Worker,
            $input: I,
            $($input_counts: &[usize],)?
            $output: O,
            $($output_counts: &[usize],)?
        ) -> Request<(I, O)>
        where
            I: AsRef<[T]> + Send + 'static,
            O: AsMut<[T]> + Send + 'static,
        {
            self.start(worker, $collective, ($input, $output), apart, Nothing)
        }
    )*};
}

/// The collectives. Each has a blocking form, and a non-blocking one whose name starts with `start_`.
///
/// Several non-blocking collectives may be in progress at once, and they make progress while the program computes.
/// The exception is a user-defined reduction function, which runs only inside the worker's calls. A collective
/// continues if its request is dropped.
impl Group {
    /// Returns once every member has called it.
    #[inline]
    pub fn barrier(&self, worker: &mut Worker) -> Result<()> {
        self.run::<Empty>(worker, Collective::Barrier, &[], &mut [], Nothing)
    }

    /// The non-blocking form of [`Self::barrier`].
    pub fn start_barrier(&self, worker: &mut Worker) -> Request<()> {
        self.start(worker, Collective::Barrier, (), |()| Buffers::NONE, Nothing)
    }

    on_one_buffer! {
        /// Gives every member the values of `root`.
        fn broadcast, start_broadcast(values at root) => Collective::Broadcast(root), Nothing;

        /// Combines all members' values, element by element, into those of `root`. The other members' values are
        /// unchanged.
        fn reduce, start_reduce(values at root by combine) => Collective::Reduce(root), combine;

        /// Combines all members' values, element by element. Every member gets the same bits.
        #[inline]
        fn allreduce, start_allreduce(values by combine) => Collective::Allreduce, combine;
    }

    /// Starts a [`broadcast`](Self::broadcast) whose root is this rank, from values that may be read-only.
    pub fn start_broadcast_from<T: Element, B>(&self, worker: &mut Worker, values: B) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Broadcast(self.rank()), values, only_sent, Nothing)
    }

    on_two_buffers! {
        /// Fills `all` with every member's `own`, in the order of their ranks.
        fn allgather, start_allgather(own, all) => Collective::Allgather(None);

        /// As [`allgather`](Self::allgather), where rank `r` contributes `counts[r]` elements.
        fn allgather_varying, start_allgather_varying(own, all by counts) => Collective::Allgather(Some(counts));

        /// Splits both buffers into one equal block for each rank. Block `r` of `input` goes to rank `r`, and
        /// block `r` of `output` comes from it.
        fn all_to_all, start_all_to_all(input, output) => Collective::AllToAll(None);

        /// As [`all_to_all`](Self::all_to_all), where the counts give the number of elements in each block.
        fn all_to_all_varying, start_all_to_all_varying(input by input_counts, output by output_counts)
            => Collective::AllToAll(Some([input_counts, output_counts]));
    }
}
