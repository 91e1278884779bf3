//! Subscriptions to a worker's connections, losses and lane changes.

use std::{sync::Arc, time::Duration};

use super::{Request, Worker};
use crate::{
    error::{Error, Result, ensure},
    os::fork::Generation,
    protocol::{Condition, PeerEvent, PeerEventQueue},
    redaction::impl_debug,
};

/// The [`PeerEvent`]s of one worker, in order, from the call of [`Worker::peer_events`] on. Each event is taken by one
/// of its clones.
#[derive(Clone)]
pub struct PeerEvents {
    worker: u64,
    id: u64,
    queue: Arc<PeerEventQueue>,
    generation: Generation,
}

impl PeerEvents {
    /// Takes the oldest event, if there is one. It makes no progress, and also works after the worker has closed.
    ///
    /// # Errors
    /// `Limit` in the place of events that were dropped, as 65,536 were unread. Later events follow it.
    pub fn try_next(&self) -> Result<Option<PeerEvent>> {
        if self.generation.is_inherited() { Err(Error::forked()) } else { self.queue.pop().transpose() }
    }
}

impl_debug!(PeerEvents, |self| { .. });

impl Worker {
    /// Subscribes to this worker's connections, losses and lane changes. Every subscription gets every event, and
    /// callbacks and `accept` work as without it.
    pub fn peer_events(&mut self) -> Result<PeerEvents> {
        let mut guard = self.enter()?;
        let (id, queue) = guard.engine.subscribe();
        Ok(PeerEvents { worker: guard.owner_state.id, id, queue, generation: Generation::current() })
    }

    /// Starts to wait until a subscription has an event, which [`PeerEvents::try_next`] then takes.
    pub fn start_wait_event(&mut self, events: &PeerEvents, timeout: Option<Duration>) -> Request<()> {
        let is_own = events.worker == self.owner_state.id;
        Request::start_condition(self, timeout, |_| {
            ensure!(is_own, "these events are another worker's");
            Ok(Condition::PeerEvent(events.id))
        })
    }
}
