//! The queue of events for the user's handlers and callbacks.
//!
//! The library calls back under the worker's lock, where no Python handler may run. So its callbacks only queue
//! events, and one thread at a time dispatches them afterwards. Each message keeps its permit until its handler or
//! its task has ended, which applies back-pressure to a sender that is too far ahead.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use lanewire::{Endpoint, Error, LaneChange, MessageQueue, Payload, Permit, ReplyToken};

use crate::{buffers::HeldBuffer, lock, table::OperationId};

pub enum Event {
    Message {
        handler: u16,
        source: Endpoint,
        args: Vec<u64>,
        location: PayloadLocation,
        token: Option<ReplyToken>,
    },
    Failed(Error),
    Closed(Endpoint),
    Lane(LaneChange),
    /// The placement callback for this handler has raised an exception.
    Raised(u16),
    /// A request was dropped inside a placement callback, where it could not be withdrawn.
    Dropped(OperationId),
}

/// Where a message's payload lies.
pub enum PayloadLocation {
    Allocated(Payload),
    /// In the user's buffer, with the payload's length.
    Placed(HeldBuffer, usize),
}

/// A peer's failure is reported after that peer's earlier messages only while fewer events than this are queued.
const SHORT_QUEUE: usize = 1024;

#[derive(Default)]
pub struct EventQueue {
    has_events: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: MessageQueue<Event>,
    is_running: bool,
}

/// The exclusive right to dispatch events, until it is dropped.
pub struct Dispatcher<'a>(&'a EventQueue);

impl EventQueue {
    /// Whether no event is ready to run.
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_events.load(Ordering::Relaxed) || !lock(&self.state).events.is_ready()
    }

    pub fn push_message(&self, permit: Permit, message: Event) {
        let mut state = lock(&self.state);
        state.events.push(permit, message);
        self.has_events.store(true, Ordering::Relaxed);
    }

    pub fn push(&self, event: Event) {
        let mut state = lock(&self.state);
        let peer = match &event {
            Event::Closed(peer) => Some(*peer),
            Event::Failed(error) if state.events.len() < SHORT_QUEUE => error.peer(),
            _ => None,
        };
        state.events.push_event(peer, event);
        self.has_events.store(true, Ordering::Relaxed);
    }

    /// Whether events are ready and no thread is dispatching them.
    pub fn needs_dispatch(&self) -> bool {
        !self.is_empty() && !lock(&self.state).is_running
    }

    /// Returns the dispatcher and the number of queued events. `None` while a handler is running.
    pub fn try_dispatch(&self) -> Option<(Dispatcher<'_>, usize)> {
        let mut state = lock(&self.state);
        (!std::mem::replace(&mut state.is_running, true)).then(|| (Dispatcher(self), state.events.len()))
    }

    pub fn clear(&self) {
        let mut state = lock(&self.state);
        state.events = MessageQueue::new();
        self.has_events.store(false, Ordering::Relaxed);
    }
}

impl Dispatcher<'_> {
    pub fn next(&self) -> Option<(Option<Permit>, Event)> {
        let mut state = lock(&self.0.state);
        let event = state.events.pop()?;
        self.0.has_events.store(!state.events.is_empty(), Ordering::Relaxed);
        Some(event)
    }
}

impl Drop for Dispatcher<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).is_running = false;
    }
}
