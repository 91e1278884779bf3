//! The collectives, blocking and not. Each checks its arguments, writes its script and hands it to a runner.
#![allow(unsafe_code)]

use std::ptr;

use super::{
    Combine, Group,
    combine::{Fold, Nothing},
    runner::{Buffers, Runner, Workspace},
    script::Script,
};
use crate::{
    api::{Request, Worker},
    error::{Error, Result},
    memory::Element,
    protocol::Task,
};

/// Which collective, apart from its buffers. Counts are in elements, by rank.
#[derive(Clone, Copy)]
enum Collective<'a> {
    Barrier,
    Broadcast(usize),
    Reduce(usize),
    Allreduce,
    Allgather(Option<&'a [usize]>),
    AllToAll(Option<[&'a [usize]; 2]>),
}

/// Where each rank's block of a buffer starts, in bytes.
enum Blocks {
    Equal(usize),
    Listed(Vec<usize>),
}

impl Blocks {
    fn new<T>(what: &str, len: usize, size: usize, counts: Option<&[usize]>) -> Result<Self> {
        let Some(counts) = counts else {
            let uneven = || {
                Error::invalid(format!("the {what} has {len} elements, which is no multiple of {size} ranks"))
            };
            return len
                .is_multiple_of(size)
                .then_some(Self::Equal(len / size * size_of::<T>()))
                .ok_or_else(uneven);
        };
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        if counts.len() != size || total != len {
            let found = format!("{} counts that add up to {total}", counts.len());
            return Err(Error::invalid(format!(
                "the {what} needs {size} counts that add up to {len}, and has {found}"
            )));
        }
        let ends = counts.iter().scan(0, |sum, count| {
            *sum += count * size_of::<T>();
            Some(*sum)
        });
        Ok(Self::Listed([0].into_iter().chain(ends).collect()))
    }

    fn start(&self, rank: usize) -> usize {
        match self {
            Self::Equal(len) => rank * len,
            Self::Listed(starts) => starts[rank],
        }
    }

    fn len(&self, rank: usize) -> usize {
        self.start(rank + 1) - self.start(rank)
    }
}

impl Collective<'_> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write<T>(self, script: &mut Script, group: &Group, buffers: Buffers<'_, T>) -> Result<()> {
        let (rank, size, count) = (group.rank(), group.size(), buffers.output.len());
        let own_block = |given: usize, due: usize| {
            let text = || format!("this rank gives {given} bytes for its own block, which has {due}");
            if given == due { Ok(()) } else { Err(Error::invalid(text())) }
        };
        script.reset(rank, size);
        match self {
            Self::Broadcast(root) | Self::Reduce(root) if root >= size => {
                return Err(Error::invalid(format!("there is no rank {root} in a group of {size}")));
            }
            Self::Barrier => script.barrier(),
            Self::Broadcast(root) => script.broadcast(root, count * size_of::<T>()),
            Self::Reduce(root) => script.reduce(root, count * size_of::<T>()),
            Self::Allreduce => script.allreduce(count, size_of::<T>()),
            Self::Allgather(counts) => {
                let output = Blocks::new::<T>("output", count, size, counts)?;
                own_block(size_of_val(buffers.input), output.len(rank))?;
                script.allgather(|rank| output.start(rank));
            }
            Self::AllToAll(counts) => {
                let input =
                    Blocks::new::<T>("input", buffers.input.len(), size, counts.map(|counts| counts[0]))?;
                let output = Blocks::new::<T>("output", count, size, counts.map(|counts| counts[1]))?;
                own_block(input.len(rank), output.len(rank))?;
                script.all_to_all(|rank| input.start(rank), |rank| output.start(rank));
            }
        }
        Ok(())
    }
}

impl Group {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn run<T: Element>(
        &self,
        worker: &mut Worker,
        collective: Collective<'_>,
        input: &[T],
        output: &mut [T],
        combiner: impl Fold<T>,
    ) -> Result<()> {
        let (mut turn, buffers) = (worker.enter()?, Buffers { input, output: ptr::from_mut(output) });
        self.members.check_worker(turn.side.id)?;
        combiner.check()?;
        let mut workspace =
            turn.side.workspace.take().and_then(|kept| kept.downcast::<Workspace>().ok()).unwrap_or_default();
        collective.write(&mut workspace.script, self, buffers)?;
        // SAFETY: the task ends before the borrows do.
        let mut runner =
            unsafe { Runner::new(&*self.members, combiner, workspace, buffers, Some(turn.spins())) }?;
        let result = turn.run_task(&mut runner, self.timeout);
        if runner.workspace.is_worth_keeping() {
            turn.side.workspace = Some(runner.workspace);
        }
        result
    }

    fn start<T: Element, B: Send + 'static>(
        &self,
        worker: &mut Worker,
        collective: Collective<'_>,
        owner: B,
        buffers_of: fn(&mut B) -> Buffers<'_, T>,
        combiner: impl Fold<T> + 'static,
    ) -> Request<B> {
        Request::try_start(worker.enter(), owner, |turn, owner| {
            let (buffers, mut workspace) = (buffers_of(owner), Box::<Workspace>::default());
            self.members.check_worker(turn.side.id)?;
            combiner.check()?;
            collective.write(&mut workspace.script, self, buffers)?;
            // SAFETY: the request keeps the buffers in place.
            let mut runner =
                Box::new(unsafe { Runner::new(self.members.clone(), combiner, workspace, buffers, None) }?);
            Ok(match runner.advance(&mut turn.engine, true) {
                Some(result) => turn.engine.task_ended(result),
                None => turn.start_owned(runner, self.timeout),
            })
        })
    }
}

fn in_place<T, B: AsMut<[T]>>(values: &mut B) -> Buffers<'_, T> {
    Buffers { input: &[], output: ptr::from_mut(values.as_mut()) }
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

    /// Combines all members' values, element by element, into those of `root`. The others' stay as they are.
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

    /// As [`allgather`](Self::allgather), where rank `r` gives `counts[r]` elements.
    pub fn allgather_varying<T: Element>(
        &self,
        worker: &mut Worker,
        own: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run(worker, Collective::Allgather(Some(counts)), own, all, Nothing)
    }

    /// Cuts both buffers into a block for each rank. Block `r` of `input` goes to rank `r`, and block `r` of
    /// `output` comes from it.
    pub fn all_to_all<T: Element>(&self, worker: &mut Worker, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(worker, Collective::AllToAll(None), input, output, Nothing)
    }

    /// As [`all_to_all`](Self::all_to_all), where the counts give each block's elements.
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

/// The non-blocking collectives. Several may be under way, and they go on while the program computes, except
/// that a function of the user's runs only inside the worker's calls. One whose request is dropped goes on.
impl Group {
    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self, worker: &mut Worker) -> Request<()> {
        self.start::<u8, _>(
            worker,
            Collective::Barrier,
            (),
            |()| Buffers { input: &[], output: ptr::from_mut(&mut []) },
            Nothing,
        )
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Element, B>(&self, worker: &mut Worker, root: usize, values: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(worker, Collective::Broadcast(root), values, in_place, Nothing)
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
