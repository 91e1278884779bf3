//! A worker's endpoints.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    rc::{Rc, Weak},
};

use super::{Endpoint, PairId};
use crate::worker::Worker;

/// Endpoints that were made through a listener have a number with this bit.
pub const THROUGH_LISTENER: u64 = 1 << 63;

#[derive(Default)]
pub struct Endpoints {
    by_peer: HashMap<lanewire::Endpoint, OfPeer>,
    /// The peers with accesses that no flush is known to have covered.
    pub accessed: HashSet<lanewire::Endpoint>,
    /// Those whose stream has got bytes since they were last reported.
    readable: VecDeque<Weak<Endpoint>>,
}

#[derive(Default)]
struct OfPeer {
    open: Vec<Rc<Endpoint>>,
    /// How many the program has made from the peer's address.
    created: u64,
}

impl Endpoints {
    pub fn find(&self, id: PairId) -> Option<Rc<Endpoint>> {
        self.of_peer(id.peer).iter().find(|endpoint| endpoint.id().number == id.number).cloned()
    }

    pub fn of_peer(&self, peer: lanewire::Endpoint) -> &[Rc<Endpoint>] {
        self.by_peer.get(&peer).map_or(&[], |entry| &entry.open)
    }

    /// Adds an endpoint that sends to `peer`, or else waits to be connected.
    pub fn add(&mut self, worker: &Worker, id: PairId, peer: Option<lanewire::Endpoint>) -> Rc<Endpoint> {
        let endpoint = Endpoint::new(worker, id, peer);
        self.by_peer.entry(id.peer).or_default().open.push(endpoint.clone());
        endpoint
    }

    /// The endpoint that a message was sent to. If the program has none, one is made, which the program gets if it creates
    /// the endpoint with that number later.
    pub fn for_sender(&mut self, worker: &Worker, id: PairId) -> Rc<Endpoint> {
        self.find(id).unwrap_or_else(|| self.add(worker, id, Some(id.peer)))
    }

    /// As [`for_sender`](Self::for_sender), but `None` if the program has closed that endpoint.
    pub fn unless_closed(&mut self, worker: &Worker, id: PairId) -> Option<Rc<Endpoint>> {
        let created = self.by_peer.get(&id.peer).map_or(0, |entry| entry.created);
        self.find(id).or_else(|| {
            (created..THROUGH_LISTENER).contains(&id.number).then(|| self.add(worker, id, Some(id.peer)))
        })
    }

    /// The next endpoint that the program makes from a peer's address.
    pub fn create_next(&mut self, worker: &Worker, peer: lanewire::Endpoint) -> Rc<Endpoint> {
        let created = &mut self.by_peer.entry(peer).or_default().created;
        let number = std::mem::replace(created, *created + 1);
        self.for_sender(worker, PairId { peer, number })
    }

    fn remove(&mut self, endpoint: &Endpoint) -> Option<Rc<Endpoint>> {
        let peer = endpoint.id().peer;
        let entry = self.by_peer.get_mut(&peer)?;
        let removed =
            entry.open.swap_remove(entry.open.iter().position(|other| std::ptr::eq(&**other, endpoint))?);
        if entry.open.is_empty() && entry.created == 0 {
            self.by_peer.remove(&peer);
        }
        Some(removed)
    }

    /// For a client that another worker has accepted than the one that it dialled.
    pub fn move_to(&mut self, endpoint: &Endpoint, peer: lanewire::Endpoint) {
        let removed = self.remove(endpoint);
        endpoint.id.set(PairId { peer, ..endpoint.id() });
        self.by_peer.entry(peer).or_default().open.extend(removed);
    }

    pub fn note_readable(&mut self, endpoint: &Rc<Endpoint>) {
        if !std::mem::replace(&mut endpoint.settings.borrow_mut().is_readable, true) {
            self.readable.push_back(Rc::downgrade(endpoint));
        }
    }

    pub fn next_readable(&mut self) -> Option<Rc<Endpoint>> {
        let endpoint =
            std::iter::from_fn(|| self.readable.pop_front()).find_map(|endpoint| endpoint.upgrade())?;
        endpoint.settings.borrow_mut().is_readable = false;
        Some(endpoint)
    }

    pub fn remove_closed(&mut self, endpoint: &Endpoint) {
        if endpoint.settings.borrow().is_readable {
            self.readable.retain(|other| !std::ptr::eq(other.as_ptr(), endpoint));
        }
        let peer = endpoint.id().peer;
        self.remove(endpoint);
        if !self.of_peer(peer).iter().any(|other| other.has_accessed.get()) {
            self.accessed.remove(&peer);
        }
    }
}
