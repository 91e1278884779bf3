//! What every collective does besides moving its data: it ends when its group fails, it fails the group when
//! it cannot continue, and after a long wait it asks its peers whether they made the same call.

use std::{mem, ops::Deref, time::Duration};

use super::group::Members;
use crate::{
    api::EngineGuard,
    error::{Error, ErrorKind, Result},
    message::Endpoint,
    protocol::{Engine, HELD_BY_DEVICE, OpId, Task},
    wire::{collective::CollectiveKind, status::Wait},
};

/// What a collective on device buffers waits for, other than its peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceWait {
    EarlierWork,
    /// It has all its data.
    Storing,
}

/// The data movement of one collective at one rank.
pub trait CollectiveBody: Send {
    /// Makes as much progress as it can. Once it has completed, it returns the number of bytes transferred.
    fn advance(&mut self, members: &Members, engine: &mut Engine, is_owner: bool) -> Result<Option<usize>>;

    /// A position that changes whenever it goes on to wait for other peers.
    fn step(&self) -> usize {
        0
    }

    fn device_wait(&self) -> Option<DeviceWait> {
        None
    }

    /// As [`Task::awaited`].
    fn awaited(&self, visit: &mut dyn FnMut(OpId));

    /// Abandons its operations, as the collective has failed.
    fn abandon(&mut self, engine: &mut Engine);
}

/// An engine task that runs a [`CollectiveBody`], and handles failures, timeouts and inquiries for it.
pub struct Supervised<M, P> {
    pub members: M,
    pub body: P,
    kind: CollectiveKind,
    number: u64,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    New,
    /// Waiting at `step`. It sends an inquiry once the engine's count of periodic reviews reaches `due`.
    Waiting {
        step: usize,
        due: u64,
    },
    /// It has no operations left, and waits only until the group's error is final.
    Failed,
}

impl<M: Deref<Target = Members>, P: CollectiveBody> Supervised<M, P> {
    #[inline(always)]
    pub fn new(members: M, kind: CollectiveKind, number: u64, body: P) -> Self {
        Self { members, body, kind, number, phase: Phase::New }
    }

    fn awaited_peers(&self, engine: &Engine) -> Vec<Endpoint> {
        let mut peers = Vec::new();
        self.body.awaited(&mut |op| peers.extend(engine.core.ops.awaited_peer(op)));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    fn wait(&mut self, engine: &mut Engine) {
        let (now, at) = (engine.reviews(), self.body.step());
        let due = match self.phase {
            Phase::Waiting { step, due } if step == at => due,
            // The next review may be only a moment away, so a wait counts as long only at the review after
            // that.
            _ => now + 2,
        };
        if let Phase::New = mem::replace(&mut self.phase, Phase::Waiting { step: at, due }) {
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
        if let Phase::Waiting { .. } = self.phase {
            let ledger = self.members.ledger.get(engine);
            ledger.waiting -= 1;
            if ledger.retire_inquirer(self.number) && ledger.waiting != 0 {
                engine.request_review();
            }
        }
    }

    #[cold]
    fn abandon(&mut self, engine: &mut Engine) {
        self.stop_waiting(engine);
        self.body.abandon(engine);
        self.phase = Phase::Failed;
    }
}

impl EngineGuard<'_> {
    /// Advances a task at once, and hands it to the engine unless it has already completed.
    pub(super) fn launch(&mut self, mut task: impl Task + 'static, timeout: Option<Duration>) -> OpId {
        match self.engine.guarded(|engine| task.advance(engine, true)) {
            Some(result) => self.engine.core.task_ended(result),
            None => self.start_owned(Box::new(task), timeout),
        }
    }
}

impl<M: Deref<Target = Members> + Send, P: CollectiveBody> Task for Supervised<M, P> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn advance(&mut self, engine: &mut Engine, is_owner: bool) -> Option<Result<usize>> {
        match self.phase {
            Phase::Failed => return self.members.final_error(engine).map(Err),
            Phase::New if self.members.has_failed(engine, self.number) => {}
            // A collective that has all its data succeeds, even if the group has failed meanwhile.
            _ => match self.body.advance(&self.members, engine, is_owner) {
                Ok(Some(len)) => {
                    self.stop_waiting(engine);
                    return Some(Ok(len));
                }
                Ok(None) if self.body.device_wait() == Some(DeviceWait::Storing) => return None,
                Ok(None) => {
                    self.wait(engine);
                    if !self.members.has_failed(engine, self.number) {
                        return None;
                    }
                }
                Err(error) => self.members.fail(engine, self.number, error),
            },
        }
        self.abandon(engine);
        self.members.final_error(engine).map(Err)
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.body.awaited(visit);
    }

    fn describe(&self) -> Wait {
        Wait {
            operation: self.kind.name(),
            group: Some(self.members.id),
            number: self.number,
            ..Wait::default()
        }
    }

    fn expire(&mut self, engine: &mut Engine, timeout: Duration) -> bool {
        let peer = self.awaited_peers(engine).first().copied();
        let mut text = format!("the {} did not complete within {timeout:?}", self.kind.name());
        if self.body.device_wait() == Some(DeviceWait::EarlierWork) {
            text = format!("{text}, as {HELD_BY_DEVICE}");
        }
        let error = peer.into_iter().fold(Error::new(ErrorKind::TimedOut, text), Error::with_peer);
        let error = engine.core.ranked(error);
        self.members.fail(engine, self.number, error);
        self.abandon(engine);
        true
    }

    fn withdraw(&mut self, engine: &mut Engine) {
        self.members.cancel(engine, self.number);
        self.abandon(engine);
    }
}
