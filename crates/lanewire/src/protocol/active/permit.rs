//! Counts the active messages that are handled after their handler has returned, as by a task.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{
    message::Endpoint,
    os::{fork::Generation, poller::EventFd},
    redaction::impl_debug,
};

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
pub struct Account {
    bytes: AtomicUsize,
    calls: AtomicUsize,
    has_unread_replies: Arc<AtomicBool>,
    totals: Arc<Totals>,
}

/// The state that all permits of a worker share.
pub struct Totals {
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

impl_debug!(Permit, |self| { source, bytes });

impl Totals {
    pub fn new(wake_fd: Arc<EventFd>) -> Arc<Self> {
        let (bytes, has_fallen, is_awaited) = Default::default();
        Arc::new(Self { bytes, has_fallen, is_awaited, wake_fd, generation: Generation::current() })
    }

    /// Whether any permit has been released since this was last asked.
    #[inline]
    pub fn take_fallen(&self) -> bool {
        self.has_fallen.load(SeqCst) && self.has_fallen.swap(false, SeqCst)
    }

    /// Says whether the next release must wake the worker.
    pub fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, SeqCst);
    }
}

impl Account {
    pub fn new(totals: Arc<Totals>, has_unread_replies: Arc<AtomicBool>) -> Arc<Self> {
        Arc::new(Self { bytes: 0.into(), calls: 0.into(), has_unread_replies, totals })
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    /// Senders that hold little may together exceed the budget by half.
    pub fn has_room(&self, budget: usize) -> bool {
        let (own, excess) = (self.bytes.load(SeqCst), self.totals.bytes.load(SeqCst).saturating_sub(budget));
        own == 0 || excess == 0 || 4 * own + excess < budget / 2
    }

    pub fn permit(self: &Arc<Self>, source: Endpoint, bytes: usize, is_call: bool) -> Permit {
        self.bytes.fetch_add(bytes, SeqCst);
        self.totals.bytes.fetch_add(bytes, SeqCst);
        if is_call {
            self.calls.fetch_add(1, SeqCst);
        }
        Permit { account: self.clone(), source, bytes, is_call }
    }
}
