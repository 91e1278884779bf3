//! The collectives, blocking and not.

use std::ptr;

use super::{Combine, Group, combine::Nothing, runner::Buffers, start::Collective};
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

/// The blocking collectives.
impl Group {
    /// Returns once every member has called it.
    #[inline]
    pub fn barrier(&self, worker: &mut Worker) -> Result<()> {
        self.run::<u8>(worker, Collective::Barrier, &[], &mut [], Nothing)
    }

    /// Gives every member the values of `root`.
    pub fn broadcast<T: Element>(&self, worker: &mut Worker, root: usize, values: &mut [T]) -> Result<()> {
        self.run(worker, Collective::Broadcast(root), &[], values, Nothing)
    }

    /// Combines all members' values, element by element, into those of `root`. The other members' values are
    /// unchanged.
    pub fn reduce<T: Element>(
        &self,
        worker: &mut Worker,
        root: usize,
        values: &mut [T],
        combine: impl Combine<T>,
    ) -> Result<()> {
        self.run(worker, Collective::Reduce(root), &[], values, combine)
    }

    /// Combines all members' values, element by element. Every member gets the same bits.
    #[inline]
    pub fn allreduce<T: Element>(
        &self,
        worker: &mut Worker,
        values: &mut [T],
        combine: impl Combine<T>,
    ) -> Result<()> {
        self.run(worker, Collective::Allreduce, &[], values, combine)
    }

    /// Fills `all` with every member's `own`, in the order of their ranks.
    pub fn allgather<T: Element>(&self, worker: &mut Worker, own: &[T], all: &mut [T]) -> Result<()> {
        self.run(worker, Collective::Allgather(None), own, all, Nothing)
    }

    /// As [`allgather`](Self::allgather), where rank `r` contributes `counts[r]` elements.
    pub fn allgather_varying<T: Element>(
        &self,
        worker: &mut Worker,
        own: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run(worker, Collective::Allgather(Some(counts)), own, all, Nothing)
    }

    /// Splits both buffers into one equal block for each rank. Block `r` of `input` goes to rank `r`, and
    /// block `r` of `output` comes from it.
    pub fn all_to_all<T: Element>(&self, worker: &mut Worker, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(worker, Collective::AllToAll(None), input, output, Nothing)
    }

    /// As [`all_to_all`](Self::all_to_all), where the counts give the number of elements in each block.
    pub fn all_to_all_varying<T: Element>(
        &self,
        worker: &mut Worker,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        self.run(worker, Collective::AllToAll(Some([input_counts, output_counts])), input, output, Nothing)
    }
}

/// The non-blocking collectives. Several may be in progress at once, and they make progress while the program
/// computes. The exception is a user-defined reduction function, which runs only inside the worker's calls. A
/// collective continues if its request is dropped.
impl Group {
    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self, worker: &mut Worker) -> Request<()> {
        self.start::<u8, _>(worker, Collective::Barrier, (), |()| Buffers::NONE, Nothing)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Element, B>(&self, worker: &mut Worker, root: usize, values: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Broadcast(root), values, in_place, Nothing)
    }

    /// Starts a [`broadcast`](Self::broadcast) whose root is this rank, from values that may be read-only.
    pub fn start_broadcast_from<T: Element, B>(&self, worker: &mut Worker, values: B) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Broadcast(self.rank()), values, only_sent, Nothing)
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Element, B>(
        &self,
        worker: &mut Worker,
        root: usize,
        values: B,
        combine: impl Combine<T> + 'static,
    ) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Reduce(root), values, in_place, combine)
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn start_allreduce<T: Element, B>(
        &self,
        worker: &mut Worker,
        values: B,
        combine: impl Combine<T> + 'static,
    ) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Allreduce, values, in_place, combine)
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn start_allgather<T: Element, I, O>(&self, worker: &mut Worker, own: I, all: O) -> Request<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Allgather(None), (own, all), apart, Nothing)
    }

    /// Starts an [`allgather_varying`](Self::allgather_varying).
    pub fn start_allgather_varying<T: Element, I, O>(
        &self,
        worker: &mut Worker,
        own: I,
        all: O,
        counts: &[usize],
    ) -> Request<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Allgather(Some(counts)), (own, all), apart, Nothing)
    }

    /// Starts an [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all<T: Element, I, O>(
        &self,
        worker: &mut Worker,
        input: I,
        output: O,
    ) -> Request<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::AllToAll(None), (input, output), apart, Nothing)
    }

    /// Starts an [`all_to_all_varying`](Self::all_to_all_varying).
    pub fn start_all_to_all_varying<T: Element, I, O>(
        &self,
        worker: &mut Worker,
        input: I,
        input_counts: &[usize],
        output: O,
        output_counts: &[usize],
    ) -> Request<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(
            worker,
            Collective::AllToAll(Some([input_counts, output_counts])),
            (input, output),
            apart,
            Nothing,
        )
    }
}
