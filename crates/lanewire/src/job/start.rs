//! Starts a collective: records its call, and gives it to a runner or, if it is long, to a pipeline.
#![allow(unsafe_code)]

use std::ptr;

use super::{
    ElementType, Group,
    arguments::{Arguments, Collective},
    combine::Fold,
    executor::{Buffers, Executor, Workspace},
    pipeline::Pipeline,
    runner::Runner,
    staged::{HostCopies, Operands, Staged},
    supervised::Supervised,
};
use crate::{
    api::{EngineGuard, Request, Worker},
    error::{Result, ensure},
    memory::{Element, Operation},
    protocol::Engine,
    wire::collective::{Call, CollectiveKind, Signature},
};

/// A collective whose call has been recorded.
struct Begun<C, T> {
    executor: Executor<C, T>,
    arguments: Arguments,
    /// If not, its script has been written.
    is_long: bool,
}

/// Checks the arguments, and says whether the collective is long. If not, it writes the script.
#[cfg_attr(not(debug_assertions), inline(always))]
fn prepare<T, C: Fold<T>>(
    collective: Collective<'_>,
    place @ (_, size): (usize, usize),
    lens: [usize; 2],
    combiner: &C,
    must_check: bool,
    workspace: &mut Workspace,
) -> Result<(Arguments, bool)> {
    combiner.check()?;
    let is_scan = matches!(collective.kind, CollectiveKind::Scan | CollectiveKind::ExclusiveScan);
    ensure!(!is_scan || combiner.code() != Operation::Average as u8, "a scan cannot take an average");
    let arguments = Arguments::new(collective, place, lens, size_of::<T>(), must_check)?;
    let is_long = arguments.is_long(size) && combiner.is_commutative();
    if !is_long {
        arguments.write(&mut workspace.script, place, C::IS_ANONYMOUS);
        workspace.reserve()?;
    }
    Ok((arguments, is_long))
}

impl Group {
    /// Checks the arguments and records the call. Invalid arguments fail the group.
    ///
    /// # Safety
    /// As for [`Executor::new`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn begin<T: Element, C: Fold<T>>(
        &self,
        engine: &mut Engine,
        collective: Collective<'_>,
        buffers: Buffers<T>,
        combiner: C,
        workspace: &mut Workspace,
    ) -> Result<Begun<C, T>> {
        let (kind, place) = (collective.kind, (self.rank(), self.size()));
        let must_check = C::IS_ANONYMOUS || self.members.ledger.get(engine).must_check(kind);
        let lens = [buffers.input.len(), buffers.output.len()];
        let prepared = prepare(collective, place, lens, &combiner, must_check, workspace);
        let (arguments, is_long) =
            prepared.inspect_err(|error| self.members.refuse(engine, &error.to_string()))?;
        let element = match kind {
            CollectiveKind::Barrier => ElementType::BYTES,
            _ if kind.is_reduction() => ElementType::of::<T>(),
            _ => self.element_type::<T>(),
        };
        let signature = Signature::new(kind, combiner.code(), arguments.root, element.code());
        let detail = arguments.detail() ^ u64::from(combiner.digest_of_name());
        let call = Call {
            signature: if is_long { signature.segmented() } else { signature },
            len: arguments.len as u64,
            detail,
        };
        let id = self.members.begin(engine, kind, call, must_check);
        // SAFETY: the caller vouches for the buffers.
        Ok(Begun { executor: unsafe { Executor::new(id, element, combiner, buffers) }, arguments, is_long })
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
        // SAFETY: the task ends before the borrows do.
        let begun = unsafe { self.begin(&mut guard.engine, collective, buffers, combiner, &mut workspace) }?;
        if begun.is_long {
            guard.owner_state.workspace = Some(workspace);
            return self.run_long(&mut guard, begun.executor, begun.arguments);
        }
        let number = begun.executor.id.number;
        let runner = Runner::new(begun.executor, workspace, Some(guard.spins()));
        let mut task = Supervised::new(&*self.members, collective.kind, number, runner);
        let result = guard.run_task(&mut task, self.timeout);
        if task.body.workspace.is_worth_keeping() {
            guard.owner_state.workspace = Some(task.body.workspace);
        }
        result
    }

    #[inline(never)]
    fn run_long<T: Element, C: Fold<T>>(
        &self,
        guard: &mut EngineGuard<'_>,
        executor: Executor<C, T>,
        arguments: Arguments,
    ) -> Result<()> {
        let (kind, number) = (arguments.kind, executor.id.number);
        let pipeline = Pipeline::new(&mut guard.engine, self.pipelines.clone(), executor, arguments);
        guard.run_task(&mut Supervised::new(&*self.members, kind, number, pipeline), self.timeout)
    }

    pub(super) fn start<T: Element, B: Send + 'static>(
        &self,
        worker: &mut Worker,
        collective: Collective<'_>,
        owner: B,
        buffers_of: fn(&mut B) -> Operands<'_, T>,
        combiner: impl Fold<T> + 'static,
    ) -> Request<B> {
        Request::try_start(worker.enter(), owner, |guard, owner| {
            let (operands, mut workspace) = (buffers_of(owner), Box::<Workspace>::default());
            self.members.check_worker(guard.owner_state.id)?;
            // SAFETY: the request keeps the buffers.
            let (copies, buffers) = unsafe { HostCopies::of(operands, collective, self.rank()) }
                .inspect_err(|error| self.members.refuse(&mut guard.engine, &error.to_string()))?;
            // SAFETY: the request keeps the buffers in place, and the task their copies.
            let Begun { executor, arguments, is_long } =
                unsafe { self.begin(&mut guard.engine, collective, buffers, combiner, &mut workspace) }?;
            let (members, kind, number) = (self.members.clone(), collective.kind, executor.id.number);
            Ok(if is_long {
                let body = Pipeline::new(&mut guard.engine, self.pipelines.clone(), executor, arguments);
                guard.launch(Supervised::new(members, kind, number, Staged { body, copies }), self.timeout)
            } else {
                let body = Runner::new(executor, workspace, None);
                guard.launch(Supervised::new(members, kind, number, Staged { body, copies }), self.timeout)
            })
        })
    }
}
