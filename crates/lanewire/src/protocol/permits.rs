//! Back-pressure for active messages that are handled after their handler has returned, as by a task.
//!
//! Such a message carries a [`Permit`], which counts it against its sender. The handlers of a sender that has too
//! much outstanding do not run. Its messages then wait in its inbox, on its credit, and other senders go on.

use std::{
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use super::{Engine, active::QueuedMessage, ops::Phase};
use crate::{
    link::Timer,
    message::Endpoint,
    os::{self, fork::Generation, poller::EventFd},
};

/// How many calls of one sender may be outstanding at first. Each may still add a reply of any length.
const FIRST_CALL_WINDOW: usize = 128;
/// A window that keeps a sender waiting for so long doubles, as its calls may be waiting for later ones.
const CALL_WINDOW_INTERVAL: Duration = Duration::from_millis(250);

/// Counts an active message against its sender until it is dropped, which any thread may do.
///
/// While a worker's permits stand for more than `LANEWIRE_UNMATCHED_BUDGET`, the senders that have the most wait, and
/// the others go on. A sender with many calls outstanding is slowed down too, but never stopped for that.
#[must_use = "dropping the permit ends the back-pressure"]
pub struct Permit {
    account: Arc<Account>,
    source: Endpoint,
    bytes: usize,
    is_call: bool,
}

/// The bytes and the calls that one sender's permits count.
struct Account {
    bytes: AtomicUsize,
    calls: AtomicUsize,
    has_unread_replies: AtomicBool,
    totals: Arc<Totals>,
}

/// The state that all permits of a worker share.
struct Totals {
    bytes: AtomicUsize,
    has_fallen: AtomicBool,
    /// Whether the worker sleeps while a sender waits.
    is_awaited: AtomicBool,
    wake_fd: Arc<EventFd>,
    generation: Generation,
}

impl Permit {
    pub(crate) fn source(&self) -> Endpoint {
        self.source
    }

    /// Whether it is a call whose reply would join too many that its sender has not read.
    pub(crate) fn must_wait(&self) -> bool {
        self.is_call && self.account.has_unread_replies.load(SeqCst)
    }

    /// Stops counting the message's memory. A call still counts as one.
    pub(crate) fn release_bytes(&mut self) {
        let (bytes, totals) = (mem::take(&mut self.bytes), &self.account.totals);
        if bytes != 0 {
            self.account.bytes.fetch_sub(bytes, SeqCst);
            totals.bytes.fetch_sub(bytes, SeqCst);
        }
        if !totals.has_fallen.load(SeqCst) {
            totals.has_fallen.store(true, SeqCst);
        }
        let is_awaited = totals.is_awaited.load(SeqCst) && totals.is_awaited.swap(false, SeqCst);
        if is_awaited && !totals.generation.is_inherited() {
            totals.wake_fd.notify();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.is_call {
            self.account.calls.fetch_sub(1, SeqCst);
        }
        self.release_bytes();
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Permit").field("source", &self.source).field("bytes", &self.bytes).finish()
    }
}

/// The back-pressure state of one sender, created with its first permit.
pub struct Admission {
    account: Arc<Account>,
    call_window: usize,
    /// The calls that were admitted since the window was last reviewed.
    recent_calls: usize,
}

impl Admission {
    fn is_window_full(&self) -> bool {
        self.account.calls.load(SeqCst) >= self.call_window
    }
}

pub struct Permits {
    totals: Arc<Totals>,
    is_review_due: bool,
}

impl Permits {
    pub fn new(wake_fd: Arc<EventFd>) -> Self {
        let (bytes, has_fallen, is_awaited) = Default::default();
        let totals = Totals { bytes, has_fallen, is_awaited, wake_fd, generation: Generation::current() };
        Self { totals: Arc::new(totals), is_review_due: false }
    }
}

impl Engine {
    /// A permit for the message whose handler is running.
    pub fn permit(&mut self, source: Endpoint, bytes: usize, is_call: bool) -> Permit {
        let (slot, totals) = (source.slot(), &self.permits.totals);
        let admission = self.peers[slot].admission.get_or_insert_with(|| {
            let (bytes, calls, has_unread_replies) = Default::default();
            let account = Arc::new(Account { bytes, calls, has_unread_replies, totals: totals.clone() });
            Box::new(Admission { account, call_window: FIRST_CALL_WINDOW, recent_calls: 0 })
        });
        let account = admission.account.clone();
        account.bytes.fetch_add(bytes, SeqCst);
        totals.bytes.fetch_add(bytes, SeqCst);
        if is_call {
            admission.recent_calls += 1;
            if account.calls.fetch_add(1, SeqCst) == 0 {
                admission.call_window = FIRST_CALL_WINDOW;
            }
        }
        if !self.may_run_handlers(slot) {
            self.pause_handlers(slot);
        }
        Permit { account, source, bytes, is_call }
    }

    pub(super) fn may_run_handlers(&self, slot: usize) -> bool {
        let (peer, config) = (&self.peers[slot], &self.local.config);
        // Replies cannot be refused, so a peer that does not read them gets no more calls run.
        !peer.outbound.has_unread_replies(config.send_queue.0)
            && peer.admission.as_ref().is_none_or(|admission| {
                let (own, total) =
                    (admission.account.bytes.load(SeqCst), self.permits.totals.bytes.load(SeqCst));
                // Senders that hold little may together exceed the budget by half.
                let excess = total.saturating_sub(config.unmatched_budget.0);
                let has_room = own == 0 || excess == 0 || 4 * own + excess < config.unmatched_budget.0 / 2;
                has_room && !admission.is_window_full()
            })
    }

    /// Makes a sender's active messages wait. Its replies overtake them, as the tasks that hold permits may need those.
    pub(super) fn pause_handlers(&mut self, slot: usize) {
        if mem::replace(&mut self.peers[slot].listed.paused, true) {
            return;
        }
        self.schedule.paused.push(slot);
        let queued = if mem::take(&mut self.peers[slot].queued_replies) == 0 {
            0
        } else {
            self.peers[slot].inbox.len()
        };
        for at in 0..queued {
            let QueuedMessage::Reply(call) = self.peers[slot].inbox[at] else { continue };
            match self.ops.get(call) {
                Some(op) if op.phase == Phase::Answered => self.complete(call.index()),
                // Its payload is still on its way. It gives up its place, and ends when that has come.
                Some(op) => op.order = 0,
                None => {}
            }
        }
        self.watch_call_window(slot);
    }

    fn watch_call_window(&mut self, slot: usize) {
        let is_full = self.peers[slot].admission.as_ref().is_some_and(|admission| admission.is_window_full());
        if is_full && !mem::replace(&mut self.permits.is_review_due, true) {
            self.reactor.timers.add(os::now() + CALL_WINDOW_INTERVAL, Timer::CallWindows);
        }
    }

    pub(super) fn review_call_windows(&mut self) {
        self.permits.is_review_due = false;
        for at in 0..self.schedule.paused.len() {
            let slot = self.schedule.paused[at];
            let Some(admission) = self.peers[slot].admission.as_mut() else { continue };
            let is_slow = mem::take(&mut admission.recent_calls) <= admission.call_window;
            if is_slow && admission.is_window_full() && !admission.account.has_unread_replies.load(SeqCst) {
                admission.call_window *= 2;
            }
            self.watch_call_window(slot);
        }
        self.resume_handlers();
    }

    /// Lets the senders go on for which there is room again, if any permit has been dropped.
    #[inline]
    pub(super) fn review_permits(&mut self) {
        let has_fallen = &self.permits.totals.has_fallen;
        if !self.schedule.paused.is_empty() && has_fallen.load(SeqCst) && has_fallen.swap(false, SeqCst) {
            self.resume_handlers();
        }
    }

    /// Arranges for the worker's descriptor to become readable when a permit is dropped that a sender waits for.
    pub(super) fn wake_on_permits(&mut self) {
        self.permits.totals.is_awaited.store(!self.schedule.paused.is_empty(), SeqCst);
        self.review_permits();
    }

    fn resume_handlers(&mut self) {
        let mut at = 0;
        while let Some(&slot) = self.schedule.paused.get(at) {
            if self.may_run_handlers(slot) {
                self.schedule.paused.swap_remove(at);
                self.peers[slot].listed.paused = false;
                self.schedule_inbox(slot);
            } else {
                at += 1;
            }
        }
    }

    /// For when replies to a peer have been queued or have left.
    #[inline]
    pub(super) fn review_replies(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        let has_unread = peer.outbound.has_unread_replies(self.local.config.send_queue.0);
        if mem::replace(&mut peer.listed.has_unread_replies, has_unread) != has_unread {
            peer.admission.iter().for_each(|it| it.account.has_unread_replies.store(has_unread, SeqCst));
            self.reactor.activity += 1;
            self.resume_handlers();
        }
    }
}
