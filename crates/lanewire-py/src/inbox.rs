//! What waits for the user's handlers and callbacks.
//!
//! The library calls back under the worker's lock, where no handler may run. So events are queued there, and
//! one thread at a time runs them afterwards.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, ThreadId},
};

use lanewire::{Endpoint, Error, LaneChange, Payload, ReplyToken};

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

impl Event {
    fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Message { body: Body::Allocated(payload), .. } => payload.len() + 128,
                Self::Message { body: Body::Placed(_, len), .. } => *len,
                _ => 0,
            }
    }
}

#[derive(Default)]
pub struct Inbox {
    has_events: AtomicBool,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    events: VecDeque<Event>,
    weight: usize,
    runner: Option<ThreadId>,
}

/// What the inbox asks of a thread that waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Demand {
    Nothing,
    /// That it runs the events.
    Run,
    /// That it takes no more in, until another thread's handler has returned.
    Pause,
    /// The same, but the handler is this thread's, so it cannot go on.
    GiveUp,
}

/// The right to run events.
pub struct Turn<'a>(&'a Inbox);

impl Inbox {
    /// The bytes that may pile up behind a handler that is running.
    pub const CAPACITY: usize = 256 << 20;

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_events.load(Ordering::Relaxed)
    }

    pub fn push(&self, event: Event) {
        let mut queue = self.lock();
        queue.weight += event.weight();
        queue.events.push_back(event);
        self.has_events.store(true, Ordering::Relaxed);
    }

    pub fn demand(&self) -> Demand {
        if self.is_empty() {
            return Demand::Nothing;
        }
        let queue = self.lock();
        match queue.runner {
            None => Demand::Run,
            Some(_) if queue.weight <= Self::CAPACITY || queue.events.len() == 1 => Demand::Nothing,
            Some(runner) if runner == thread::current().id() => Demand::GiveUp,
            Some(_) => Demand::Pause,
        }
    }

    pub fn has_room(&self) -> bool {
        matches!(self.demand(), Demand::Nothing | Demand::Run)
    }

    /// The turn, and how many events wait. `None` while a handler runs.
    pub fn take_turn(&self) -> Option<(Turn<'_>, usize)> {
        let mut queue = self.lock();
        queue.runner.is_none().then(|| {
            queue.runner = Some(thread::current().id());
            (Turn(self), queue.events.len())
        })
    }

    pub fn clear(&self) {
        let mut queue = self.lock();
        (queue.events, queue.weight) = (VecDeque::new(), 0);
        self.has_events.store(false, Ordering::Relaxed);
    }
}

impl Turn<'_> {
    pub fn next(&self) -> Option<Event> {
        let mut queue = self.0.lock();
        let event = queue.events.pop_front()?;
        queue.weight -= event.weight();
        self.0.has_events.store(!queue.events.is_empty(), Ordering::Relaxed);
        Some(event)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.lock().runner = None;
    }
}
