//! What the lock guards, and how the engine's news reaches those who wait for it.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};

use super::{
    inbox::Inboxes,
    lifecycle::{Lifecycle, Owner},
    rest::DriverState,
    waiting::{SpinPolicy, WaitKey, WaitQueues},
};
use crate::{
    api::{Context, EngineGuard, Request},
    message::Endpoint,
    protocol::{BufferOwner, OpId},
};

/// Between two idle turns, the rings are looked at this often.
const LINGER: u32 = 8;

pub struct State {
    pub id: u64,
    pub lifecycle: Lifecycle,
    /// Who waits for each operation, by its index.
    pub waiters: Vec<Option<Waker>>,
    pub lines: WaitQueues,
    pub inboxes: Inboxes,
    /// Clients that were taken from the engine for a future, which has not come for them yet.
    pub clients: VecDeque<Endpoint>,
    /// The engine's activity when its news was last passed on.
    seen: u64,
    /// About how many results are ready and not taken. While there are some, their tasks should run.
    pub backlog: usize,
    pub spin_policy: SpinPolicy,
    pub rest: DriverState,
    /// Whether a user has come since the driver last did.
    pub is_driver_woken: bool,
    /// To be woken, and to be dropped, once the lock is released.
    pub wakes: Vec<Waker>,
    pub to_drop: Vec<BufferOwner>,
}

impl State {
    pub fn new(owner: Owner, id: u64, context: &Context) -> Self {
        let config = &context.local.config;
        Self {
            id,
            lifecycle: Lifecycle::new(owner, config.close_timeout),
            waiters: Vec::new(),
            lines: WaitQueues::default(),
            inboxes: Inboxes::new(),
            clients: VecDeque::new(),
            seen: 0,
            backlog: 0,
            spin_policy: SpinPolicy::new(config.spin),
            rest: DriverState::Awake,
            is_driver_woken: false,
            wakes: Vec::new(),
            to_drop: Vec::new(),
        }
    }

    /// Wakes the driver if it sleeps.
    #[inline]
    pub fn wake_sleeping_driver(&mut self) {
        self.is_driver_woken = true;
        if matches!(self.rest, DriverState::Asleep(_)) {
            self.wake_driver();
        }
    }

    /// Wakes the driver, also from a nap.
    pub fn wake_driver(&mut self) {
        if let DriverState::Polling(driver) | DriverState::Asleep(driver) =
            mem::replace(&mut self.rest, DriverState::Awake)
        {
            self.wakes.push(driver);
        }
    }

    /// One turn of the engine, after a moment's watch on the rings if it `lingers`. True if anything happened.
    pub fn turn(&mut self, lingers: bool) -> bool {
        self.turn_then(lingers, |_| ()).is_none()
    }

    /// A turn. If nothing happened, `then` follows before the service thread can come between.
    pub fn turn_then<R>(&mut self, lingers: bool, then: impl FnOnce(&mut EngineGuard<'_>) -> R) -> Option<R> {
        let Some(mut turn) = self.lifecycle.enter() else {
            let poisoned = self.lifecycle.worker()?.enter().err()?;
            self.close_for(poisoned);
            return None;
        };
        turn.engine.set_armed(false);
        if lingers {
            turn.engine.linger(LINGER);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| turn.progress()));
        if outcome.is_ok() && turn.engine.activity == self.seen {
            return Some(then(&mut turn));
        }
        drop(turn);
        match outcome {
            Ok(_) => self.settle_all(),
            Err(panic) => self.close_for_panic(&*panic),
        }
        None
    }

    /// Passes on all that has happened, and notes who must be woken for it.
    pub fn settle_all(&mut self) {
        let Some(mut turn) = self.lifecycle.enter() else { return };
        self.seen = turn.engine.activity;
        for index in turn.engine.take_ended() {
            self.backlog += 1;
            self.wakes.extend(self.waiters.get_mut(index).and_then(Option::take));
        }
        self.inboxes.sort(|id| {
            self.backlog += 1;
            self.wakes.extend(self.lines.take_latest(WaitKey::Inbox(id)));
        });
        while self.lines.has_any(WaitKey::Clients) {
            // One that is woken in vain finds the error itself.
            let Some(client) = turn.engine.next_client().transpose() else { break };
            self.clients.extend(client);
            self.wakes.extend(self.lines.take_latest(WaitKey::Clients));
        }
    }

    /// Makes the end of an operation wake its future.
    pub fn listen_for(&mut self, op: OpId) {
        if self.waiters.len() <= op.index() {
            self.waiters.resize(op.index() + 1, None);
        }
        let Some(mut turn) = self.lifecycle.enter() else { return };
        turn.engine.listen_for_end(op);
        let has_news = turn.engine.activity != self.seen || turn.engine.is_done(op);
        drop(turn);
        if has_news {
            self.settle_all();
        }
    }

    /// Whether an operation has ended, or never will.
    pub fn is_over(&mut self, op: OpId) -> bool {
        self.lifecycle.enter().is_none_or(|turn| turn.engine.is_done(op))
    }

    /// Notes that a result has been taken.
    pub fn tick_off(&mut self) {
        self.backlog = self.backlog.saturating_sub(1);
    }

    /// Lets go of the request of a future that was dropped.
    pub fn give_up<B: Send + 'static>(&mut self, request: Request<B>) {
        let op = request.op(self.id);
        let (Some(op), Some(mut turn)) = (op, self.lifecycle.enter()) else {
            return self.to_drop.push(Box::new(request));
        };
        let was_done = turn.engine.is_done(op);
        self.to_drop.extend(request.give_up(&mut turn));
        drop(turn);
        self.waiters[op.index()] = None;
        if was_done {
            self.tick_off();
        }
        // A message that it gave back may have ended another receive.
        self.settle_all();
    }

    /// Has the buffers of abandoned operations dropped once the lock is released. That is left to the driver,
    /// as a user may hold a lock that their `Drop` takes.
    pub fn run_deferred_drops(&mut self) {
        if let Some(deferred_drops) =
            self.lifecycle.deferred_drops().filter(|deferred_drops| !deferred_drops.is_empty())
        {
            self.to_drop.push(Box::new(mem::take(deferred_drops)));
        }
    }
}
