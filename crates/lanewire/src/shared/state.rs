//! The state behind a shared worker's lock, and how completions wake the futures that wait for them.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};

use super::{
    driver_fd::DriverState,
    inbox::Inboxes,
    lifecycle::Lifecycle,
    waiting::{WaitKey, WaitQueues},
};
use crate::{
    api::{EngineGuard, Request, WaitPolicy},
    message::Endpoint,
    protocol::{BufferOwner, OpId},
};

/// How many times the rings are polled between two idle turns.
const RING_POLLS_PER_IDLE_TURN: u32 = 8;

pub struct LockedState {
    pub id: u64,
    pub lifecycle: Lifecycle,
    /// The waker of each operation's future, by its token in the completion queue, which is the operation's
    /// index.
    pub waiters: Vec<Option<Waker>>,
    pub wait_queues: WaitQueues,
    pub inboxes: Inboxes,
    #[cfg(feature = "tokio")]
    pub streams: super::streams::Streams,
    /// Clients that were taken from the engine for an `accept` future that has not been polled since. Those
    /// futures are not requests, so that one that is leaked takes no client.
    pub clients: VecDeque<Endpoint>,
    /// The engine's activity count when completions were last dispatched.
    seen_activity: u64,
    /// Roughly how many results are ready but not yet taken. While there are any, futures do not spin, so
    /// that those tasks can run.
    pub backlog: usize,
    /// The policy of the futures' brief spins. Only one future spins at a time.
    pub wait_policy: WaitPolicy,
    pub is_spinning: bool,
    /// How many futures in a row have completed by making progress themselves.
    pub streak: u32,
    pub driver_state: DriverState,
    /// Whether a user has taken the lock since the driver's last step.
    pub is_driver_woken: bool,
    /// The tasks to wake, and the buffers to drop, once the lock is released.
    pub wakes: Vec<Waker>,
    pub to_drop: Vec<BufferOwner>,
}

impl LockedState {
    pub fn new(lifecycle: Lifecycle, id: u64) -> Self {
        Self {
            id,
            wait_policy: lifecycle.worker.context().wait_policy(),
            lifecycle,
            waiters: Vec::new(),
            wait_queues: WaitQueues::default(),
            inboxes: Inboxes::default(),
            #[cfg(feature = "tokio")]
            streams: Default::default(),
            clients: VecDeque::new(),
            seen_activity: 0,
            backlog: 0,
            is_spinning: false,
            streak: 0,
            driver_state: DriverState::Awake,
            is_driver_woken: false,
            wakes: Vec::new(),
            to_drop: Vec::new(),
        }
    }

    /// Wakes the driver if it sleeps.
    #[inline]
    pub fn wake_sleeping_driver(&mut self) {
        self.is_driver_woken = true;
        if matches!(self.driver_state, DriverState::Asleep(_)) {
            self.wake_driver();
        }
    }

    /// Wakes the driver, whether it is sleeping or polling.
    pub fn wake_driver(&mut self) {
        if let DriverState::Polling(driver) | DriverState::Asleep(driver) =
            mem::replace(&mut self.driver_state, DriverState::Awake)
        {
            self.wakes.push(driver);
        }
    }

    /// Takes one turn of the engine. With `lingers`, it first polls the rings for a moment. Returns true if
    /// there was any activity.
    pub fn turn(&mut self, lingers: bool) -> bool {
        self.turn_then(lingers, |_| ()).is_none()
    }

    /// Takes one turn. If there was no activity, it runs `then` before it leaves the gate, so that the
    /// service thread cannot intervene.
    pub fn turn_then<R>(&mut self, lingers: bool, then: impl FnOnce(&mut EngineGuard<'_>) -> R) -> Option<R> {
        let Some(mut guard) = self.lifecycle.enter() else {
            let poisoned = self.lifecycle.worker.enter().err()?;
            self.close_for(poisoned);
            return None;
        };
        guard.engine.set_armed(false);
        if lingers {
            guard.engine.poll_briefly(RING_POLLS_PER_IDLE_TURN);
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| guard.progress()));
        if outcome.is_ok() && guard.engine.core.reactor.activity() == self.seen_activity {
            return Some(then(&mut guard));
        }
        drop(guard);
        match outcome {
            Ok(_) => self.dispatch_events(),
            Err(panic) => self.close_for_panic(&*panic),
        }
        None
    }

    /// Dispatches completions, inbox messages and new clients, and queues the wakers of the futures that wait
    /// for them.
    pub fn dispatch_events(&mut self) {
        let Some(mut guard) = self.lifecycle.enter() else { return };
        self.seen_activity = guard.engine.core.reactor.activity();
        while let Some(index) = guard.engine.core.ops.take_ended() {
            self.backlog += 1;
            self.wakes.extend(self.waiters.get_mut(index as usize).and_then(Option::take));
        }
        self.inboxes.enqueue_arrivals(|id| {
            self.backlog += 1;
            self.wakes.extend(self.wait_queues.take_latest(WaitKey::Inbox(id)));
        });
        #[cfg(feature = "tokio")]
        self.streams.take_changes(&guard.engine, |key| {
            let waker = self.wait_queues.take_latest(key);
            self.backlog += usize::from(waker.is_some());
            self.wakes.extend(waker);
        });
        while self.wait_queues.has_any(WaitKey::Clients) {
            // An error wakes a waiter without a client. That waiter then gets the error from the engine
            // itself.
            let Some(client) = guard.engine.next_client().transpose() else { break };
            self.clients.extend(client);
            self.wakes.extend(self.wait_queues.take_latest(WaitKey::Clients));
        }
    }

    /// The keys that have both an item and a waiter.
    pub fn untaken(&self) -> Vec<WaitKey> {
        let keys =
            self.inboxes.ready().map(WaitKey::Inbox).chain(self.clients.front().map(|_| WaitKey::Clients));
        keys.filter(|&key| self.wait_queues.has_any(key)).collect()
    }

    /// Wakes one more waiter for each such key that is also in `earlier`, which it then replaces. The future that was woken
    /// first may never be polled again.
    pub fn wake_next_waiters(&mut self, earlier: &mut Vec<WaitKey>) {
        let untaken = self.untaken();
        for &key in untaken.iter().filter(|key| earlier.contains(key)) {
            self.wakes.extend(self.wait_queues.take_latest(key));
        }
        *earlier = untaken;
    }

    /// Adds an operation to the completion queue, so that its completion wakes its future.
    pub fn listen_for(&mut self, op: OpId) {
        if self.waiters.len() <= op.index() {
            self.waiters.resize(op.index() + 1, None);
        }
        let Some(mut guard) = self.lifecycle.enter() else { return };
        self.backlog += usize::from(!guard.engine.core.ops.listen_for_end(op, op.index() as u64));
        let has_events = guard.engine.core.reactor.activity() != self.seen_activity;
        drop(guard);
        if has_events {
            self.dispatch_events();
        }
    }

    /// Whether an operation has ended, or never will.
    pub fn is_over(&mut self, op: OpId) -> bool {
        self.lifecycle.enter().is_none_or(|guard| guard.engine.is_done(op))
    }

    /// Notes that a result has been taken.
    pub fn note_result_taken(&mut self) {
        self.backlog = self.backlog.saturating_sub(1);
    }

    /// Abandons the request of a future that was dropped.
    pub fn abandon<B: Send + 'static>(&mut self, request: Request<B>) {
        let op = request.op(self.id);
        let (Some(op), Some(mut guard)) = (op, self.lifecycle.enter()) else {
            return self.to_drop.push(Box::new(request));
        };
        let was_done = guard.engine.is_done(op);
        self.to_drop.extend(request.give_up(&mut guard));
        drop(guard);
        self.waiters[op.index()] = None;
        if was_done {
            self.note_result_taken();
        }
        // A message that the request gave back may have completed another receive.
        self.dispatch_events();
    }
}
