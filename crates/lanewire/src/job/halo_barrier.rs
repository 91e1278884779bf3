//! Records a halo exchange among the group's collectives, and runs the barrier that it may need beside it.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{
    ElementType,
    combine::Nothing,
    executor::{Buffers, Empty, Executor, Workspace},
    group::Members,
    ledger::{CollectiveId, HaloId},
    runner::Runner,
    supervised::Supervised,
};
use crate::{
    error::Result,
    protocol::{Engine, OpId, Task, TaskBody},
    wire::collective::CollectiveKind,
};

/// An exchange's place among the group's collectives.
#[derive(Clone, Copy, Default)]
pub struct ExchangeId {
    pub number: u64,
    /// All members must have agreed on this many collectives before its faces are sent.
    pub agreed_to_send: u64,
    /// All members must have agreed on this many collectives before it completes.
    pub agreed_to_complete: u64,
}

/// The task of a barrier. While it runs, it owns itself. It then returns to its group's pool, so that
/// exchanges do not allocate.
#[derive(Default)]
pub struct HaloBarrier {
    running: Option<Supervised<Arc<Members>, Runner<Nothing, Empty>>>,
    workspace: Option<Box<Workspace>>,
}

impl Members {
    #[inline]
    pub fn begin_exchange(self: &Arc<Self>, engine: &mut Engine, halo: HaloId) -> ExchangeId {
        let ledger = self.ledger.get(engine);
        let (must_check, agreed_to_send) = (ledger.must_check_exchange(halo), ledger.agreed_to_send(halo));
        let call = CollectiveKind::Exchange.call(ElementType::BYTES.code(), halo.number);
        let id = self.begin(engine, CollectiveKind::Exchange, call, must_check);
        if must_check {
            self.start_barrier(engine, id);
        }
        let agreed_to_complete = if must_check { id.number + 1 } else { 0 };
        ExchangeId { number: id.number, agreed_to_send, agreed_to_complete }
    }

    fn start_barrier(self: &Arc<Self>, engine: &mut Engine, id: CollectiveId) {
        let barrier = Box::leak(self.ledger.get(engine).idle_barriers.pop().unwrap_or_default());
        let mut workspace = barrier.workspace.take().unwrap_or_default();
        workspace.script.rewrite(self.rank, self.size).barrier();
        // SAFETY: the buffers are empty.
        let executor = unsafe { Executor::new(id, ElementType::BYTES, Nothing, Buffers::NONE) };
        let runner = Runner::new(executor, workspace, None);
        barrier.running = Some(Supervised::new(self.clone(), CollectiveKind::Exchange, id.number, runner));
        if engine.guarded(|engine| barrier.advance(engine, true)).is_none() {
            // SAFETY: the barrier is leaked, so nothing else reaches or frees it until it has ended.
            let op = engine.start_task(unsafe { TaskBody::lent(barrier) }, None);
            engine.detach(op, None);
        }
    }
}

impl HaloBarrier {
    fn return_to_pool(&mut self, engine: &mut Engine) {
        let Some(Supervised { members, body, .. }) = self.running.take() else { return };
        self.workspace = Some(body.workspace);
        // SAFETY: a running barrier is a leaked box, and the engine does not use a task after it has ended.
        // The engine also keeps a group that has a collective in progress, so the pool outlives this call.
        members.ledger.get(engine).idle_barriers.push(unsafe { Box::from_raw(self) });
    }
}

impl Task for HaloBarrier {
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        let result = self.running.as_mut()?.advance(engine, is_owner)?;
        self.return_to_pool(engine);
        Some(result)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.running.iter().for_each(|running| running.awaited(visit));
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.running.iter_mut().for_each(|running| running.withdraw(engine));
        self.return_to_pool(engine);
    }
}
