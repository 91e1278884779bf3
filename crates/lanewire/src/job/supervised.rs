//! What every collective does beside moving its data: it ends when its group fails, fails the group when it cannot go
//! on, and asks the peers that it has long waited for whether they made the same call.

use std::{mem, ops::Deref, time::Duration};

use super::{call::CollectiveKind, group::Members};
use crate::{
    api::EngineGuard,
    error::Result,
    message::Endpoint,
    protocol::{Engine, OpId, Task},
};

/// One rank's part in a collective.
pub trait Part: Send {
    /// Goes as far as it can, and gives the number of bytes that it moved once it has ended.
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>>;

    /// It changes when the part goes on to wait for other peers.
    fn step(&self) -> usize {
        0
    }

    /// As [`Task::awaited`].
    fn awaited(&self, visit: &mut dyn FnMut(OpId));

    /// Abandons its operations, as the collective has failed.
    fn abandon(&mut self, engine: &mut Engine);
}

/// A part, as a task of the engine.
pub struct Supervised<M, P> {
    pub members: M,
    pub part: P,
    kind: CollectiveKind,
    number: u64,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    New,
    /// At this step. It inquires at the review that is due.
    Waiting {
        step: usize,
        due: u64,
    },
    /// It holds no operation, and waits only for its error.
    Failed,
}

impl<M: Deref<Target = Members>, P: Part> Supervised<M, P> {
    #[inline(always)]
    pub fn new(members: M, kind: CollectiveKind, number: u64, part: P) -> Self {
        Self { members, part, kind, number, state: State::New }
    }

    fn awaited_peers(&self, engine: &Engine) -> Vec<Endpoint> {
        let mut peers = Vec::new();
        self.part.awaited(&mut |op| peers.extend(engine.awaited_peer(op)));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    fn wait(&mut self, engine: &mut Engine) {
        let (now, at) = (engine.reviews(), self.part.step());
        let due = match self.state {
            State::Waiting { step, due } if step == at => due,
            // The next review may be a moment away, so a wait is long only at the one after.
            _ => now + 2,
        };
        if let State::New = mem::replace(&mut self.state, State::Waiting { step: at, due }) {
            self.members.ledger.get(engine).waiting += 1;
        }
        if now < due {
            engine.request_review();
        } else if self.members.ledger.get(engine).may_inquire(self.number, at) {
            self.members.inquire(engine, self.number, &self.awaited_peers(engine));
        }
    }

    #[inline(always)]
    fn stop_waiting(&mut self, engine: &mut Engine) {
        if let State::Waiting { .. } = self.state {
            let ledger = self.members.ledger.get(engine);
            ledger.waiting -= 1;
            if ledger.retire_inquirer(self.number) && ledger.waiting != 0 {
                engine.request_review();
            }
        }
    }

    #[cold]
    fn give_up(&mut self, engine: &mut Engine) {
        self.stop_waiting(engine);
        self.part.abandon(engine);
        self.state = State::Failed;
    }
}

impl EngineGuard<'_> {
    /// Advances a task at once, and hands it to the engine unless that has ended it.
    pub(super) fn launch(&mut self, mut task: impl Task + 'static, timeout: Option<Duration>) -> OpId {
        match self.engine.guarded(|engine| task.advance(engine, true)) {
            Some(result) => self.engine.task_ended(result),
            None => self.start_owned(Box::new(task), timeout),
        }
    }
}

impl<M: Deref<Target = Members> + Send, P: Part> Task for Supervised<M, P> {
    #[inline]
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        match self.state {
            State::Failed => return self.members.final_error(engine).map(Err),
            State::New if self.members.has_failed(engine, self.number) => {}
            // One that has all that it needs ends well, even if the group has failed meanwhile.
            _ => match self.part.advance(&self.members, engine, is_owner) {
                Ok(Some(len)) => {
                    self.stop_waiting(engine);
                    return Some(Ok(len));
                }
                Ok(None) => {
                    self.wait(engine);
                    if !self.members.has_failed(engine, self.number) {
                        return None;
                    }
                }
                Err(error) => self.members.fail(engine, self.number, error),
            },
        }
        self.give_up(engine);
        self.members.final_error(engine).map(Err)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.part.awaited(visit);
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        let peer = self.awaited_peers(engine).first().copied();
        self.members.time_out(engine, self.number, self.kind, timeout, peer);
        self.give_up(engine);
        true
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.members.cancel(engine, self.number);
        self.give_up(engine);
    }
}
