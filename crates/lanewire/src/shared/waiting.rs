//! How a future waits: it turns the engine itself for a moment, and then leaves that to the driver.

use std::{
    cell::Cell,
    collections::BTreeMap,
    future::poll_fn,
    mem,
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{
    SharedWorker,
    lock::{Core, Guard},
    state::State,
};
use crate::{error::Result, os};

/// The longest that one poll spins. It covers a round trip on a local network, and executors bear it.
const LONGEST_SPIN: Duration = Duration::from_micros(50);
/// After spins in vain, at most so many waits go without one.
const MOST_SKIPPED: u32 = 63;
/// The clock is read once in this many turns.
const TURNS_PER_LOOK: u32 = 4;
/// A thread's futures yield once in so many polls and turns, or a task that always finds its result would keep
/// its executor from all others.
const BUDGET: u32 = 128;

thread_local! {
    static SPENT: Cell<u32> = const { Cell::new(0) };
}

/// Pending, with a wake, when it is the turn of other tasks.
#[inline]
pub fn take_turns(task: &Context<'_>) -> Poll<()> {
    if SPENT.replace(SPENT.get() + 1) < BUDGET {
        return Poll::Ready(());
    }
    SPENT.set(0);
    task.waker().wake_by_ref();
    Poll::Pending
}

/// Whether spinning in a poll has paid lately.
pub struct SpinPolicy {
    spin: Duration,
    /// How many waits go without a spin after the next that is in vain, and how many still do.
    penalty: u32,
    skips: u32,
    is_spinning: bool,
    /// How many waits in a row have ended by their own turns.
    pub streak: u32,
}

impl SpinPolicy {
    pub fn new(spin: Duration) -> Self {
        Self { spin: spin.min(LONGEST_SPIN), penalty: 0, skips: 0, is_spinning: false, streak: 0 }
    }

    fn allows_spin(&mut self) -> bool {
        let is_skipped = self.skips != 0;
        self.skips -= u32::from(is_skipped);
        !is_skipped && !self.spin.is_zero()
    }

    fn learn(&mut self, has_paid: bool) {
        self.skips = if has_paid { 0 } else { self.penalty };
        self.penalty = if has_paid { 0 } else { MOST_SKIPPED.min(2 * self.penalty + 1) };
    }
}

impl Core {
    /// The lock, for a poll.
    pub fn lock_to_poll(&self) -> Result<Guard<'_>> {
        assert!(!self.must_defer(), "a handler or a callback cannot wait for a shared worker");
        self.lock()
    }
}

impl Guard<'_> {
    /// Gives what `find` finds, now or after some turns of the engine. With `None`, the driver has taken over, and
    /// the caller must leave its waker before it releases the lock.
    pub fn seek<T>(
        mut self,
        may_spin: bool,
        find: &mut dyn FnMut(&mut State) -> Option<T>,
    ) -> (Self, Option<T>) {
        let mut found = find(&mut self);
        // Tasks that have results go first. Their sends then leave together, with a later turn.
        if found.is_none() && self.backlog == 0 && !self.spin_policy.is_spinning {
            (self, found) = self.spin(may_spin, find);
        }
        if found.is_none() {
            self.spin_policy.streak = 0;
            self.wake_driver();
        }
        (self, found)
    }

    fn spin<T>(mut self, may_spin: bool, find: &mut dyn FnMut(&mut State) -> Option<T>) -> (Self, Option<T>) {
        let (spins, mut turns, mut start) = (may_spin && self.spin_policy.allows_spin(), 0, None);
        self.spin_policy.is_spinning = true;
        let found = loop {
            self.turn(turns != 0);
            turns += 1;
            let found = find(&mut self);
            let mut is_late = || {
                let now = os::now();
                now - *start.get_or_insert(now) >= self.spin_policy.spin
            };
            if found.is_some() || !spins || self.backlog != 0 || (turns % TURNS_PER_LOOK == 0 && is_late()) {
                break found;
            }
            if self.is_wanted() {
                self = self.give_way();
            }
        };
        SPENT.set(SPENT.get().saturating_add(turns).min(BUDGET));
        let has_paid = found.is_some() || self.backlog != 0;
        let spin_policy = &mut self.spin_policy;
        (spin_policy.is_spinning, spin_policy.streak) = (false, spin_policy.streak.saturating_add(1));
        if spins {
            spin_policy.learn(has_paid);
        }
        (self, found)
    }
}

/// What futures wait for that is no operation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitKey {
    Clients,
    Inbox(u16),
    Closed,
}

/// Those who wait for each topic, by their tickets. One item wakes one of them: the latest, as an old one may have
/// been leaked, or set aside by its task.
#[derive(Default)]
pub struct WaitQueues {
    waiting: BTreeMap<(WaitKey, u64), Waker>,
    last_ticket: u64,
}

impl WaitQueues {
    fn latest(&self, topic: WaitKey) -> Option<(WaitKey, u64)> {
        self.waiting.range((topic, 0)..=(topic, u64::MAX)).next_back().map(|(&place, _)| place)
    }

    pub fn has_any(&self, topic: WaitKey) -> bool {
        self.latest(topic).is_some()
    }

    pub fn take_latest(&mut self, topic: WaitKey) -> Option<Waker> {
        self.waiting.remove(&self.latest(topic)?)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Waker> {
        mem::take(&mut self.waiting).into_values()
    }
}

/// A future's place in a line.
struct QueuePosition<'a> {
    core: &'a Core,
    topic: WaitKey,
    ticket: Option<u64>,
}

impl QueuePosition<'_> {
    fn poll<T>(
        &mut self,
        task: &Context<'_>,
        find: &mut dyn FnMut(&mut State) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        std::task::ready!(take_turns(task));
        let (mut state, topic) = (self.core.lock_to_poll()?, self.topic);
        let ticket = self.ticket.take();
        ticket.map(|ticket| state.lines.waiting.remove(&(topic, ticket)));
        let (mut state, found) = state.seek(ticket.is_none() && matches!(topic, WaitKey::Inbox(_)), find);
        if let Some(found) = found {
            return Poll::Ready(found);
        }
        state.lines.last_ticket += 1;
        let ticket = *self.ticket.insert(state.lines.last_ticket);
        state.lines.waiting.insert((topic, ticket), task.waker().clone());
        Poll::Pending
    }
}

impl Drop for QueuePosition<'_> {
    fn drop(&mut self) {
        let (topic, Some(ticket)) = (self.topic, self.ticket) else { return };
        self.core.see_to(move |state| {
            // One that was woken passes that on, as it leaves its item.
            if state.lines.waiting.remove(&(topic, ticket)).is_none() {
                state.wakes.extend(state.lines.take_latest(topic));
            }
        });
    }
}

impl SharedWorker {
    /// Waits until `find` gives something, which it takes only in the poll that returns it.
    pub(super) async fn wait_in_line<T>(
        &self,
        topic: WaitKey,
        mut find: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut place = QueuePosition { core: self.core(), topic, ticket: None };
        poll_fn(|task| place.poll(task, &mut find)).await
    }
}
