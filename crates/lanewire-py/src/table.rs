//! The operations of a worker that are under way, and finding those that have ended.

use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    mem, slice,
    time::Duration,
};

use lanewire::{Endpoint, Filter, Request, Worker};

use crate::{
    fault::Fault,
    outcome::{Cargo, Load, Outcome},
};

pub type Id = u64;

/// A wait for which the library has no request.
pub enum Look {
    Message(Filter),
    Claim(Filter),
    Client,
    /// Until the wireup of a dialled endpoint has ended.
    Server(Endpoint),
    /// As `Server`, for an endpoint that the user has, and so keeps whatever happens.
    Peer(Endpoint),
    /// Until the worker closes.
    Forever,
}

#[derive(Default)]
pub struct Table {
    last_id: Id,
    entries: HashMap<Id, Entry>,
    /// One for each type of request, as the library looks through a slice of one type far quicker than it
    /// tests them one by one.
    shelves: Vec<Box<dyn Shelf>>,
    looks: Vec<(Id, Look)>,
    /// Clients whose accept was withdrawn after it had taken them.
    unaccepted: VecDeque<Endpoint>,
    /// The entries that an event loop awaits, and that have ended or gone.
    pub news: Vec<Id>,
}

struct Entry {
    place: Place,
    has_ended: bool,
    is_awaited: bool,
}

enum Place {
    /// A receive stays here until its result is asked for, so that it can still give its message back.
    Shelf {
        shelf: usize,
        at: usize,
    },
    Looking,
    Settled(Outcome),
}

impl Table {
    fn insert(&mut self, place: Place) -> Id {
        self.last_id += 1;
        self.entries.insert(self.last_id, Entry { place, has_ended: false, is_awaited: false });
        self.last_id
    }

    pub fn add<B: Load>(&mut self, request: Request<B>) -> Id {
        let found = self.shelves.iter().position(|shelf| (&**shelf as &dyn Any).is::<Requests<B>>());
        let shelf = found.unwrap_or_else(|| {
            self.shelves.push(Box::new(Requests::<B> { requests: Vec::new(), ids: Vec::new() }));
            self.shelves.len() - 1
        });
        let id = self.insert(Place::Shelf { shelf, at: self.shelves[shelf].ids().len() });
        let own: &mut Requests<B> =
            (&mut *self.shelves[shelf] as &mut dyn Any).downcast_mut().expect("it was chosen by this type");
        own.requests.push(request);
        own.ids.push(id);
        id
    }

    pub fn add_look(&mut self, look: Look) -> Id {
        let id = self.insert(Place::Looking);
        self.looks.push((id, look));
        id
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether it is known to have ended. This makes no progress.
    pub fn has_ended(&self, id: Id) -> bool {
        self.entries.get(&id).is_none_or(|entry| entry.has_ended)
    }

    /// Asks for news of its end. False if it has ended already.
    pub fn watch(&mut self, id: Id) -> bool {
        self.entries
            .get_mut(&id)
            .filter(|entry| !entry.has_ended)
            .map(|entry| entry.is_awaited = true)
            .is_some()
    }

    /// Makes progress for one entry, for about so long, or just once.
    pub fn attend(&mut self, worker: &mut Worker, id: Id, time: Option<Duration>) {
        match self.entries.get(&id).filter(|entry| !entry.has_ended).map(|entry| &entry.place) {
            Some(&Place::Shelf { shelf, at }) if self.shelves[shelf].wait(worker, at, time) => {
                end(&mut self.entries, &mut self.news, id, None);
            }
            Some(Place::Looking) => self.look(worker),
            _ => {}
        }
    }

    /// Finds all that have ended. It makes progress on the way, which may end others that it has passed.
    pub fn scan(&mut self, worker: &mut Worker) {
        for shelf in &self.shelves {
            shelf.find_ended(worker, &mut |id| end(&mut self.entries, &mut self.news, id, None));
        }
        self.look(worker);
    }

    fn look(&mut self, worker: &mut Worker) {
        let mut lanes = None;
        self.looks.retain(|(id, look)| {
            let found = match *look {
                Look::Message(filter) => {
                    worker.try_probe(filter).map(|status| status.map(|status| (Some(status), Cargo::Nothing)))
                }
                Look::Claim(filter) => worker
                    .try_claim(filter)
                    .map(|claim| claim.map(|claim| (None, Cargo::Claim(claim.into())))),
                Look::Client => (self.unaccepted.pop_front())
                    .map_or_else(|| worker.accept_timeout(Duration::ZERO), |client| Ok(Some(client)))
                    .map(|client| client.map(|client| (None, Cargo::Client(client)))),
                Look::Server(peer) | Look::Peer(peer) => {
                    // A probe tells of a failure, and the peer's first lane of success.
                    let probed = worker.try_probe(Filter::any().source(peer));
                    let lanes = lanes.get_or_insert_with(|| worker.stats().unwrap_or_default().lanes);
                    let has_lane = lanes.iter().any(|lane| lane.peer == Some(peer));
                    let is_dialled = matches!(look, Look::Server(_));
                    if is_dialled && probed.is_err() {
                        let _ = worker.disconnect(peer);
                    }
                    let cargo = if is_dialled { Cargo::Server(peer) } else { Cargo::Nothing };
                    probed.map(|message| (has_lane || message.is_some()).then_some((None, cargo)))
                }
                Look::Forever => Ok(None),
            };
            let outcome = match found {
                Ok(None) => return true,
                Ok(Some((status, cargo))) => Outcome { result: Ok(status), cargo },
                Err(error) => Outcome::failed(error.into()),
            };
            end(&mut self.entries, &mut self.news, *id, Some(outcome));
            false
        });
    }

    /// Removes an entry that has ended. `None` if it has not, or has been removed.
    pub fn take(&mut self, worker: Option<&mut Worker>, id: Id) -> Option<Outcome> {
        self.entries.get(&id).filter(|entry| entry.has_ended)?;
        match self.entries.remove(&id)?.place {
            Place::Settled(outcome) => Some(outcome),
            Place::Shelf { shelf, at } => self.unshelve(shelf, at, worker),
            Place::Looking => None,
        }
    }

    /// Gives the outcome if there is a worker to ask. If not, the request is dropped.
    fn unshelve(&mut self, shelf: usize, at: usize, worker: Option<&mut Worker>) -> Option<Outcome> {
        let outcome = self.shelves[shelf].remove(at, worker);
        self.note_move(shelf, at);
        outcome
    }

    /// The shelf's last request has taken the place of one that was removed.
    fn note_move(&mut self, shelf: usize, at: usize) {
        if let Some(moved) = self.shelves[shelf].ids().get(at).and_then(|id| self.entries.get_mut(id)) {
            moved.place = Place::Shelf { shelf, at };
        }
    }

    /// Makes the library let go of an operation's buffer now. The entry stays, to be discarded.
    pub fn abandon(&mut self, worker: &mut Worker, id: Id) {
        if let Some(&Place::Shelf { shelf, at }) = self.entries.get(&id).map(|entry| &entry.place) {
            self.shelves[shelf].abandon(worker, at);
            self.note_move(shelf, at);
            end(&mut self.entries, &mut self.news, id, Some(Outcome::failed(Fault::withdrawn())));
        }
    }

    /// Asks for an operation to end without effect. It ends either so, or as it would have.
    pub fn cancel(&mut self, worker: &mut Worker, id: Id) {
        match self.entries.get(&id).map(|entry| &entry.place) {
            Some(&Place::Shelf { shelf, at }) => self.shelves[shelf].cancel(worker, at),
            Some(Place::Looking) => {
                self.stop_looking(worker, id);
                let fault = Fault::own(lanewire::ErrorKind::Cancelled, "the wait was cancelled".into());
                end(&mut self.entries, &mut self.news, id, Some(Outcome::failed(fault)));
            }
            _ => {}
        }
    }

    fn stop_looking(&mut self, worker: &mut Worker, id: Id) {
        if let Some((_, Look::Server(peer))) = self.looks.extract_if(.., |look| look.0 == id).next() {
            let _ = worker.disconnect(peer);
        }
    }

    /// Removes an entry whose result nobody wants. A message or a client that it had taken waits for another,
    /// once the worker has made progress. False if it had been removed.
    pub fn discard(&mut self, worker: Option<&mut Worker>, id: Id) -> bool {
        end(&mut self.entries, &mut self.news, id, None);
        let Some(entry) = self.entries.remove(&id) else { return false };
        match (entry.place, worker) {
            (Place::Shelf { shelf, at }, _) => drop(self.unshelve(shelf, at, None)),
            (Place::Looking, Some(worker)) => self.stop_looking(worker, id),
            (Place::Settled(Outcome { cargo: Cargo::Client(client), .. }), _) => {
                self.unaccepted.push_front(client)
            }
            (Place::Settled(Outcome { cargo: Cargo::Server(peer), .. }), Some(worker)) => {
                drop(worker.disconnect(peer))
            }
            _ => {}
        }
        true
    }

    /// Ends every entry. Those that had ended keep their results.
    pub fn close(&mut self, worker: &mut Worker) {
        self.scan(worker);
        for mut shelf in mem::take(&mut self.shelves) {
            while let Some(&id) = shelf.ids().last() {
                let at = shelf.ids().len() - 1;
                let outcome = if self.has_ended(id) {
                    shelf.remove(at, Some(worker))
                } else {
                    // Its caller may hear of this, and use the buffer again, while the worker still closes.
                    shelf.abandon(worker, at);
                    None
                };
                let outcome = outcome.unwrap_or(Outcome::failed(Fault::Closed));
                end(&mut self.entries, &mut self.news, id, Some(outcome));
            }
        }
        for (id, _) in mem::take(&mut self.looks) {
            end(&mut self.entries, &mut self.news, id, Some(Outcome::failed(Fault::Closed)));
        }
    }
}

fn end(entries: &mut HashMap<Id, Entry>, news: &mut Vec<Id>, id: Id, outcome: Option<Outcome>) {
    let Some(entry) = entries.get_mut(&id) else { return };
    entry.has_ended = true;
    if let Some(outcome) = outcome {
        entry.place = Place::Settled(outcome);
    }
    if mem::take(&mut entry.is_awaited) {
        news.push(id);
    }
}

trait Shelf: Any + Send {
    fn ids(&self) -> &[Id];
    fn wait(&self, worker: &mut Worker, at: usize, time: Option<Duration>) -> bool;
    fn find_ended(&self, worker: &mut Worker, found: &mut dyn FnMut(Id));
    fn cancel(&self, worker: &mut Worker, at: usize);
    /// The last request takes its place.
    fn remove(&mut self, at: usize, worker: Option<&mut Worker>) -> Option<Outcome>;
    /// As `remove`, and the operation ends now.
    fn abandon(&mut self, worker: &mut Worker, at: usize);
}

struct Requests<B: Load> {
    requests: Vec<Request<B>>,
    ids: Vec<Id>,
}

/// Makes progress for about so long, or just once, and says whether the request has ended.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn wait<B: Load>(worker: &mut Worker, request: &Request<B>, time: Option<Duration>) -> bool {
    match time {
        Some(_) => worker.wait_any(slice::from_ref(request), time).is_some(),
        None => worker.test(request),
    }
}

impl<B: Load> Shelf for Requests<B> {
    fn ids(&self) -> &[Id] {
        &self.ids
    }

    fn wait(&self, worker: &mut Worker, at: usize, time: Option<Duration>) -> bool {
        wait(worker, &self.requests[at], time)
    }

    fn find_ended(&self, worker: &mut Worker, found: &mut dyn FnMut(Id)) {
        /// A test takes one turn of the worker, and a wait that finds nothing about so many.
        const TURNS_PER_WAIT: usize = 32;
        let mut from = 0;
        while self.requests.len() - from > TURNS_PER_WAIT {
            let Some(skipped) = worker.wait_any(&self.requests[from..], Some(Duration::ZERO)) else { return };
            found(self.ids[from + skipped]);
            from += skipped + 1;
        }
        (from..self.requests.len())
            .filter(|&at| worker.test(&self.requests[at]))
            .for_each(|at| found(self.ids[at]));
    }

    fn cancel(&self, worker: &mut Worker, at: usize) {
        worker.cancel(&self.requests[at]);
    }

    fn remove(&mut self, at: usize, worker: Option<&mut Worker>) -> Option<Outcome> {
        self.ids.swap_remove(at);
        let request = self.requests.swap_remove(at);
        worker.map(|worker| Outcome::of(worker, request))
    }

    fn abandon(&mut self, worker: &mut Worker, at: usize) {
        self.ids.swap_remove(at);
        worker.abandon(self.requests.swap_remove(at));
    }
}
