//! What waits for the user's handlers and callbacks.
//!
//! The library calls back under the worker's lock, where no handler may run. So events are queued there, and
//! one thread at a time runs them afterwards. Each message keeps its permit until its handler or its task has ended,
//! so a sender that is too far ahead waits.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use lanewire::{Endpoint, Error, LaneChange, MessageQueue, Payload, Permit, ReplyToken};

use crate::{buffers::Lease, table::Id};

pub enum Event {
    Message {
        handler: u16,
        source: Endpoint,
        args: Vec<u64>,
        body: Body,
        token: Option<ReplyToken>,
    },
    Failed(Error),
    Closed(Endpoint),
    Lane(LaneChange),
    /// The chooser for this handler has raised.
    Raised(u16),
    /// A request was dropped inside a chooser, where it could not be withdrawn.
    Dropped(Id),
}

/// Where a message's payload lies.
pub enum Body {
    Allocated(Payload),
    /// In so many bytes at the start of the user's buffer.
    Placed(Lease, usize),
}

/// Behind more events than this, the news of a failure does not wait for the peer's earlier messages.
const SHORT_QUEUE: usize = 1024;

#[derive(Default)]
pub struct Inbox {
    has_events: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    events: MessageQueue<Event>,
    is_running: bool,
}

/// The right to run events.
pub struct Turn<'a>(&'a Inbox);

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether no event is ready to run.
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_events.load(Ordering::Relaxed) || !self.lock().events.is_ready()
    }

    pub fn push_message(&self, permit: Permit, message: Event) {
        let mut queue = self.lock();
        queue.events.push(permit, message);
        self.has_events.store(true, Ordering::Relaxed);
    }

    pub fn push(&self, event: Event) {
        let mut queue = self.lock();
        let peer = match &event {
            Event::Closed(peer) => Some(*peer),
            Event::Failed(error) if queue.events.len() < SHORT_QUEUE => error.peer(),
            _ => None,
        };
        queue.events.push_event(peer, event);
        self.has_events.store(true, Ordering::Relaxed);
    }

    /// Whether a thread that waits should run the events.
    pub fn must_run(&self) -> bool {
        !self.is_empty() && !self.lock().is_running
    }

    /// The turn, and how many events wait. `None` while a handler runs.
    pub fn take_turn(&self) -> Option<(Turn<'_>, usize)> {
        let mut queue = self.lock();
        (!std::mem::replace(&mut queue.is_running, true)).then(|| (Turn(self), queue.events.len()))
    }

    pub fn clear(&self) {
        let mut queue = self.lock();
        queue.events = MessageQueue::new();
        self.has_events.store(false, Ordering::Relaxed);
    }
}

impl Turn<'_> {
    pub fn next(&self) -> Option<(Option<Permit>, Event)> {
        let mut queue = self.0.lock();
        let event = queue.events.pop()?;
        self.0.has_events.store(!queue.events.is_empty(), Ordering::Relaxed);
        Some(event)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.lock().is_running = false;
    }
}
