//! Tells subscribers of connections, losses and lane changes.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use super::{Engine, conditions};
use crate::{
    error::{Error, ErrorKind, Result},
    link::LaneChange,
    message::Endpoint,
};

/// A subscriber that never reads must not make its queue grow for ever.
const MAX_UNREAD: usize = 1 << 16;

/// Something that has happened to a peer's connection. One `Closed` or one `Lost` follows each `Connected`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A connection has been made, by either side.
    Connected(Endpoint),
    /// Either side has closed the connection in good order, or this side has aborted it.
    Closed(Endpoint),
    /// The peer is lost, or could not be reached.
    Lost(Endpoint, Error),
    /// A network lane has gone down, or has come back.
    Lane(LaneChange),
}

impl PeerEvent {
    /// The peer that it concerns.
    pub fn peer(&self) -> Endpoint {
        match self {
            Self::Connected(peer) | Self::Closed(peer) | Self::Lost(peer, _) => *peer,
            Self::Lane(change) => change.peer,
        }
    }
}

/// One subscriber's unread events. An error stands where some were dropped.
#[derive(Default)]
pub struct PeerEventQueue(Mutex<VecDeque<Result<PeerEvent>>>);

impl PeerEventQueue {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Result<PeerEvent>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, event: PeerEvent) {
        let mut unread = self.lock();
        if unread.len() < MAX_UNREAD {
            unread.push_back(Ok(event));
        } else if unread.back().is_some_and(Result::is_ok) {
            let text = format!("events were dropped here, as {MAX_UNREAD} earlier ones had not been read");
            unread.push_back(Err(Error::new(ErrorKind::Limit, text)));
        }
    }

    pub fn pop(&self) -> Option<Result<PeerEvent>> {
        self.lock().pop_front()
    }
}

/// A subscription ends when its queue is dropped.
#[derive(Default)]
pub struct Subscribers {
    queues: Vec<(u64, Weak<PeerEventQueue>)>,
    last_id: u64,
}

impl Subscribers {
    pub fn has_event(&self, id: u64) -> bool {
        let queue = self.queues.iter().find(|(other, _)| *other == id).and_then(|(_, queue)| queue.upgrade());
        queue.is_some_and(|queue| !queue.lock().is_empty())
    }
}

impl Engine {
    /// The id of a new subscription, and the queue that gets all events from now on.
    pub fn subscribe(&mut self) -> (u64, Arc<PeerEventQueue>) {
        let (Subscribers { queues, last_id }, queue) = (&mut self.subscribers, Arc::default());
        *last_id += 1;
        queues.retain(|(_, queue)| queue.strong_count() != 0);
        queues.push((*last_id, Arc::downgrade(&queue)));
        (*last_id, queue)
    }

    pub(super) fn publish(&mut self, event: PeerEvent) {
        for queue in self.subscribers.queues.iter().filter_map(|(_, queue)| queue.upgrade()) {
            queue.push(event.clone());
        }
        conditions::check_peer_events(self);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_reports_its_gap_once_and_goes_on() {
        let queue = PeerEventQueue::default();
        (0..MAX_UNREAD + 5).for_each(|_| queue.push(PeerEvent::Connected(Endpoint::ANY)));
        (0..MAX_UNREAD).for_each(|_| assert!(matches!(queue.pop(), Some(Ok(PeerEvent::Connected(_))))));
        queue.push(PeerEvent::Closed(Endpoint::ANY));
        assert_eq!(queue.pop().unwrap().unwrap_err().kind(), ErrorKind::Limit);
        assert!(matches!(queue.pop(), Some(Ok(PeerEvent::Closed(_)))) && queue.pop().is_none());
    }
}
