//! Starts a collective: checks its arguments, builds its script and passes that to a runner.
#![allow(unsafe_code)]

use std::ptr;

use super::{
    ElementType, Group,
    combine::Fold,
    ledger::{CollectiveId, mix},
    runner::{Buffers, Runner, Workspace},
    script::Script,
    supervised::Supervised,
};
use crate::{
    api::{Request, Worker},
    error::{Error, Result, ensure},
    memory::Element,
    protocol::Engine,
    wire::collective::{Call, CollectiveKind, Signature},
};

/// A collective and its arguments, other than its buffers. Counts are in elements, and indexed by rank.
#[derive(Clone, Copy)]
pub enum Collective<'a> {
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
            let is_whole = len.is_multiple_of(size);
            ensure!(is_whole, "the {what} has {len} elements, which is no multiple of {size} ranks");
            return Ok(Self::Equal(len / size * size_of::<T>()));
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

    /// A digest of the lengths. It is 0 if they are all equal, whether or not they were given as a list.
    fn digest(&self) -> u64 {
        match self {
            Self::Listed(starts) if starts.windows(2).any(|pair| pair[1] - pair[0] != starts[1]) => {
                starts.iter().fold(1, |digest, &start| mix(digest, start as u64))
            }
            _ => 0,
        }
    }
}

impl Collective<'_> {
    #[inline(always)]
    fn kind(self) -> CollectiveKind {
        match self {
            Self::Barrier => CollectiveKind::Barrier,
            Self::Broadcast(_) => CollectiveKind::Broadcast,
            Self::Reduce(_) => CollectiveKind::Reduce,
            Self::Allreduce => CollectiveKind::Allreduce,
            Self::Allgather(_) => CollectiveKind::Allgather,
            Self::AllToAll(_) => CollectiveKind::AllToAll,
        }
    }

    /// Builds the script, and returns the root, the length and the detail of the [`Call`]. With `must_check`,
    /// it adds messages so that every rank depends on every other.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write<T>(
        self,
        script: &mut Script,
        group: &Group,
        buffers: Buffers<'_, T>,
        must_check: bool,
        is_anonymous: bool,
    ) -> Result<(usize, usize, u64)> {
        let (rank, size, count) = (group.rank(), group.size(), buffers.output.len());
        let own_block = |given: usize, due: usize| {
            let text = || format!("this rank gives {given} bytes for its own block, which has {due}");
            if given == due { Ok(()) } else { Err(Error::invalid(text())) }
        };
        let (len, element) = (count * size_of::<T>(), size_of::<T>());
        let variant = self.kind() as usize | usize::from(must_check) << 4 | usize::from(is_anonymous) << 5;
        let arguments = |root: usize| [variant | root << 8, len, element];
        Ok(match self {
            Self::Broadcast(root) | Self::Reduce(root) if root >= size => {
                return Err(Error::invalid(format!("there is no rank {root} in a group of {size}")));
            }
            Self::Barrier => {
                script.write_once(rank, size, arguments(0), Script::barrier);
                (0, 0, 0)
            }
            Self::Broadcast(root) => {
                script.write_once(rank, size, arguments(root), |script| {
                    if must_check {
                        script.fan_in(root);
                    }
                    script.broadcast(root, len);
                });
                (root, len, (root as u64) << 32)
            }
            Self::Reduce(root) => {
                script.write_once(rank, size, arguments(root), |script| {
                    if is_anonymous {
                        return script.reduce_everywhere(Some(root), len);
                    }
                    script.reduce(root, len);
                    if must_check {
                        script.fan_out(root);
                    }
                });
                (root, len, (root as u64) << 32 ^ element as u64)
            }
            Self::Allreduce => {
                script.write_once(rank, size, arguments(0), |script| match is_anonymous {
                    true => script.reduce_everywhere(None, len),
                    false => script.allreduce(count, element),
                });
                (0, len, element as u64)
            }
            Self::Allgather(counts) => {
                let output = Blocks::new::<T>("output", count, size, counts)?;
                own_block(size_of_val(buffers.input), output.len(rank))?;
                script.reset(rank, size);
                script.allgather(|rank| output.start(rank));
                (0, len, output.digest())
            }
            Self::AllToAll(counts) => {
                let input =
                    Blocks::new::<T>("input", buffers.input.len(), size, counts.map(|counts| counts[0]))?;
                let output = Blocks::new::<T>("output", count, size, counts.map(|counts| counts[1]))?;
                own_block(input.len(rank), output.len(rank))?;
                script.reset(rank, size);
                script.all_to_all(|rank| input.start(rank), |rank| output.start(rank));
                // Each pair of ranks has its own lengths.
                (0, 0, 0)
            }
        })
    }
}

impl Group {
    /// Checks the arguments, builds the script and records the call. Invalid arguments fail the group.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn begin<T: Element, C: Fold<T>>(
        &self,
        engine: &mut Engine,
        collective: Collective<'_>,
        buffers: Buffers<'_, T>,
        combiner: &C,
        workspace: &mut Workspace,
    ) -> Result<(CollectiveId, ElementType)> {
        let kind = collective.kind();
        let must_check = C::IS_ANONYMOUS || self.members.ledger.get(engine).must_check(kind);
        let written = collective.write(&mut workspace.script, self, buffers, must_check, C::IS_ANONYMOUS);
        let (root, len, detail) = match combiner.check().and_then(|()| workspace.reserve()).and(written) {
            Ok(written) => written,
            Err(error) => {
                self.members.refuse(engine, &error.to_string());
                return Err(error);
            }
        };
        let element = match kind {
            CollectiveKind::Barrier => ElementType::BYTES,
            CollectiveKind::Reduce | CollectiveKind::Allreduce => ElementType::of::<T>(),
            _ => self.element_type::<T>(),
        };
        let signature = Signature::new(kind, combiner.code(), root, element.code());
        let call = Call { signature, len: len as u64, detail: detail ^ u64::from(combiner.digest_of_name()) };
        Ok((self.members.begin(engine, kind, call, must_check), element))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn run<T: Element>(
        &self,
        worker: &mut Worker,
        collective: Collective<'_>,
        input: &[T],
        output: &mut [T],
        combiner: impl Fold<T>,
    ) -> Result<()> {
        let (mut guard, buffers) = (worker.enter()?, Buffers { input, output: ptr::from_mut(output) });
        self.members.check_worker(guard.owner_state.id)?;
        let kept = guard.owner_state.workspace.take().and_then(|kept| kept.downcast::<Workspace>().ok());
        let mut workspace = kept.unwrap_or_default();
        let begun = self.begin(&mut guard.engine, collective, buffers, &combiner, &mut workspace)?;
        let number = begun.0.number;
        // SAFETY: the task ends before the borrows do.
        let runner = unsafe { Runner::new(begun, combiner, workspace, buffers, Some(guard.spins())) };
        let mut task = Supervised::new(&*self.members, collective.kind(), number, runner);
        let result = guard.run_task(&mut task, self.timeout);
        if task.body.workspace.is_worth_keeping() {
            guard.owner_state.workspace = Some(task.body.workspace);
        }
        result
    }

    pub(super) fn start<T: Element, B: Send + 'static>(
        &self,
        worker: &mut Worker,
        collective: Collective<'_>,
        owner: B,
        buffers_of: fn(&mut B) -> Buffers<'_, T>,
        combiner: impl Fold<T> + 'static,
    ) -> Request<B> {
        Request::try_start(worker.enter(), owner, |guard, owner| {
            let (buffers, mut workspace) = (buffers_of(owner), Box::<Workspace>::default());
            self.members.check_worker(guard.owner_state.id)?;
            let begun = self.begin(&mut guard.engine, collective, buffers, &combiner, &mut workspace)?;
            let number = begun.0.number;
            // SAFETY: the request keeps the buffers in place.
            let runner = unsafe { Runner::new(begun, combiner, workspace, buffers, None) };
            let task = Supervised::new(self.members.clone(), collective.kind(), number, runner);
            Ok(guard.launch(task, self.timeout))
        })
    }
}
