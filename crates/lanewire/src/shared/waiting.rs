//! How a future waits: it makes progress itself for a moment, and then leaves that to the driver.

use std::{
    cell::Cell,
    collections::BTreeMap,
    future::poll_fn,
    mem,
    task::{Context, Poll, Waker},
};

use super::{
    SharedWorker,
    lock::{Guard, WorkerLock},
    state::LockedState,
};
use crate::{error::Result, os};

/// The clock is read once in this many turns.
const TURNS_PER_CLOCK_READ: u32 = 4;
/// A thread's futures yield once in this many polls and turns. Otherwise a task whose results are always
/// ready would starve the executor's other tasks.
const BUDGET: u32 = 128;

thread_local! {
    static SPENT: Cell<u32> = const { Cell::new(0) };
}

/// Spends one unit of the budget. When that is used up, it wakes the task and returns `Pending`, so that
/// other tasks can run.
#[inline]
pub fn spend_budget(task: &Context<'_>) -> Poll<()> {
    if SPENT.replace(SPENT.get() + 1) < BUDGET {
        return Poll::Ready(());
    }
    SPENT.set(0);
    task.waker().wake_by_ref();
    Poll::Pending
}

impl WorkerLock {
    /// Takes the lock for a future's poll, and panics if this thread already holds one.
    pub fn lock_to_poll(&self) -> Result<Guard<'_>> {
        assert!(!self.must_defer(), "a handler or a callback cannot wait for a shared worker");
        self.lock()
    }
}

impl Guard<'_> {
    /// Returns the result of `find`, at once or after some turns of the engine. With `None`, the driver has
    /// taken over, and the caller must register its waker before it releases the lock.
    pub fn find_or_spin<T>(
        mut self,
        may_spin: bool,
        find: &mut dyn FnMut(&mut LockedState) -> Option<T>,
    ) -> (Self, Option<T>) {
        let mut found = find(&mut self);
        // Do not spin while other tasks have results to take. They run first, and their sends are then
        // batched in a later turn.
        if found.is_none() && self.backlog == 0 && !self.is_spinning {
            (self, found) = self.spin(may_spin, find);
        }
        if found.is_none() {
            self.streak = 0;
            self.wake_driver();
        }
        (self, found)
    }

    fn spin<T>(
        mut self,
        may_spin: bool,
        find: &mut dyn FnMut(&mut LockedState) -> Option<T>,
    ) -> (Self, Option<T>) {
        let (spins, mut turns, mut start) = (may_spin && self.wait_policy.allows_brief_spin(), 0, None);
        self.is_spinning = true;
        let found = loop {
            self.turn(turns != 0);
            turns += 1;
            let found = find(&mut self);
            let mut is_late = || {
                let now = os::now();
                now - *start.get_or_insert(now) >= self.wait_policy.brief_spin()
            };
            if found.is_some()
                || !spins
                || self.backlog != 0
                || (turns % TURNS_PER_CLOCK_READ == 0 && is_late())
            {
                break found;
            }
            if self.is_contended() {
                self = self.give_way();
            }
        };
        SPENT.set(SPENT.get().saturating_add(turns).min(BUDGET));
        let has_succeeded = found.is_some() || self.backlog != 0;
        (self.is_spinning, self.streak) = (false, self.streak.saturating_add(1));
        if spins {
            self.wait_policy.record_brief_spin(has_succeeded);
        }
        (self, found)
    }
}

/// The events, other than operations, that futures wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitKey {
    Clients,
    Inbox(u16),
    /// A stream port with a listener.
    #[cfg(feature = "tokio")]
    Port(u16),
    /// The two directions of the stream with this serial.
    #[cfg(feature = "tokio")]
    Reader(u64),
    #[cfg(feature = "tokio")]
    Writer(u64),
    Closed,
}

/// The waiters for each key, in the order of their registration. One item wakes one waiter: the latest, as an
/// older future may have been leaked, or may no longer be polled by its task. If the item stays untaken, the driver wakes
/// the next.
#[derive(Default)]
pub struct WaitQueues {
    waiting: BTreeMap<(WaitKey, u64), Waker>,
    last_waiter_id: u64,
}

impl WaitQueues {
    fn latest(&self, key: WaitKey) -> Option<(WaitKey, u64)> {
        self.waiting.range((key, 0)..=(key, u64::MAX)).next_back().map(|(&position, _)| position)
    }

    pub fn has_any(&self, key: WaitKey) -> bool {
        self.latest(key).is_some()
    }

    pub fn take_latest(&mut self, key: WaitKey) -> Option<Waker> {
        self.waiting.remove(&self.latest(key)?)
    }

    /// For a key that never has a second waiter.
    #[cfg(feature = "tokio")]
    pub fn set_only(&mut self, key: WaitKey, waker: Waker) {
        self.waiting.insert((key, 0), waker);
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Waker> {
        mem::take(&mut self.waiting).into_values()
    }
}

/// A future's registration in the [`WaitQueues`].
struct QueuePosition<'a> {
    core: &'a WorkerLock,
    key: WaitKey,
    waiter_id: Option<u64>,
}

impl QueuePosition<'_> {
    fn poll<T>(
        &mut self,
        task: &Context<'_>,
        find: &mut dyn FnMut(&mut LockedState) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        std::task::ready!(spend_budget(task));
        let (mut state, key) = (self.core.lock_to_poll()?, self.key);
        let waiter_id = self.waiter_id.take();
        waiter_id.map(|waiter_id| state.wait_queues.waiting.remove(&(key, waiter_id)));
        let (mut state, found) =
            state.find_or_spin(waiter_id.is_none() && matches!(key, WaitKey::Inbox(_)), find);
        if let Some(found) = found {
            return Poll::Ready(found);
        }
        state.wait_queues.last_waiter_id += 1;
        let waiter_id = *self.waiter_id.insert(state.wait_queues.last_waiter_id);
        state.wait_queues.waiting.insert((key, waiter_id), task.waker().clone());
        Poll::Pending
    }
}

impl Drop for QueuePosition<'_> {
    fn drop(&mut self) {
        let (key, Some(waiter_id)) = (self.key, self.waiter_id) else { return };
        self.core.run_or_defer(move |state| {
            // If this future was already woken, it leaves its item untaken, so wake another waiter.
            if state.wait_queues.waiting.remove(&(key, waiter_id)).is_none() {
                state.wakes.extend(state.wait_queues.take_latest(key));
            }
        });
    }
}

impl SharedWorker {
    /// Waits until `find` returns a value. The value is taken only in the poll that returns it, so dropping
    /// the future loses nothing.
    pub(super) async fn wait_on_key<T>(
        &self,
        key: WaitKey,
        mut find: impl FnMut(&mut LockedState) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut position = QueuePosition { core: self.core(), key, waiter_id: None };
        poll_fn(|task| position.poll(task, &mut find)).await
    }
}
