//! The table of a worker's outstanding operations, and the search for those that have ended.

use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    mem, slice,
    time::Duration,
};

use lanewire::{Endpoint, Filter, Request, Worker};

use crate::{
    error::CallError,
    outcome::{IntoOutput, Outcome, Output},
};

pub type OperationId = u64;

/// Something to wait for that has no request in the library, and so is polled.
pub enum Condition {
    Message(Filter),
    Claim(Filter),
    Accepted,
    /// The wireup of a dialled endpoint has ended. The endpoint is disconnected if the wait fails or is withdrawn.
    Dialled(Endpoint),
    /// The wireup of an endpoint has ended. The user has that endpoint already, so it is never disconnected.
    Connected(Endpoint),
    /// Never met: the wait ends when the worker closes.
    Forever,
}

#[derive(Default)]
pub struct OperationTable {
    last_id: OperationId,
    entries: HashMap<OperationId, Entry>,
    /// One list for each type of request, as `wait_any` on a slice is far quicker than testing each request.
    lists: Vec<Box<dyn RequestList>>,
    conditions: Vec<(OperationId, Condition)>,
    /// Clients that an accept had taken before it was withdrawn. The next accepts get them.
    unaccepted: VecDeque<Endpoint>,
    /// Operations that the event loop awaits, and that have ended or been removed. Their tasks must be woken.
    pub to_wake: Vec<OperationId>,
}

struct Entry {
    state: EntryState,
    has_ended: bool,
    is_awaited: bool,
}

enum EntryState {
    /// The request is at index `at` of a list. A receive stays there until its result is taken, so that withdrawing
    /// it can still return its message to the unexpected queue.
    Request {
        list: usize,
        at: usize,
    },
    Condition,
    Ended(Outcome),
}

impl OperationTable {
    fn insert(&mut self, state: EntryState) -> OperationId {
        self.last_id += 1;
        self.entries.insert(self.last_id, Entry { state, has_ended: false, is_awaited: false });
        self.last_id
    }

    pub fn add<B: IntoOutput>(&mut self, request: Request<B>) -> OperationId {
        let found = self.lists.iter().position(|list| (&**list as &dyn Any).is::<TypedRequestList<B>>());
        let list = found.unwrap_or_else(|| {
            self.lists.push(Box::new(TypedRequestList::<B> { requests: Vec::new(), ids: Vec::new() }));
            self.lists.len() - 1
        });
        let id = self.insert(EntryState::Request { list, at: self.lists[list].ids().len() });
        let own: &mut TypedRequestList<B> =
            (&mut *self.lists[list] as &mut dyn Any).downcast_mut().expect("it was chosen by this type");
        own.requests.push(request);
        own.ids.push(id);
        id
    }

    pub fn add_condition(&mut self, condition: Condition) -> OperationId {
        let id = self.insert(EntryState::Condition);
        self.conditions.push((id, condition));
        id
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the operation is known to have ended. This makes no progress.
    pub fn has_ended(&self, id: OperationId) -> bool {
        self.entries.get(&id).is_none_or(|entry| entry.has_ended)
    }

    /// Has the operation added to `to_wake` when it ends. Returns false if it has ended already.
    pub fn watch(&mut self, id: OperationId) -> bool {
        self.entries
            .get_mut(&id)
            .filter(|entry| !entry.has_ended)
            .map(|entry| entry.is_awaited = true)
            .is_some()
    }

    /// Makes progress on one operation for up to `time`, or for one turn if that is `None`.
    pub fn poll(&mut self, worker: &mut Worker, id: OperationId, time: Option<Duration>) {
        match self.entries.get(&id).filter(|entry| !entry.has_ended).map(|entry| &entry.state) {
            Some(&EntryState::Request { list, at }) if self.lists[list].wait(worker, at, time) => {
                mark_ended(&mut self.entries, &mut self.to_wake, id, None);
            }
            Some(EntryState::Condition) => self.check_conditions(worker),
            _ => {}
        }
    }

    /// Marks the operations that have ended. The scan itself makes progress, so one that it has passed may end
    /// unnoticed until the next.
    pub fn scan(&mut self, worker: &mut Worker) {
        for list in &self.lists {
            list.find_ended(worker, &mut |id| mark_ended(&mut self.entries, &mut self.to_wake, id, None));
        }
        self.check_conditions(worker);
    }

    fn check_conditions(&mut self, worker: &mut Worker) {
        let mut lanes = None;
        self.conditions.retain(|(id, condition)| {
            let found = match *condition {
                Condition::Message(filter) => worker
                    .try_probe(filter)
                    .map(|status| status.map(|status| (Some(status), Output::Nothing))),
                Condition::Claim(filter) => worker
                    .try_claim(filter)
                    .map(|claim| claim.map(|claim| (None, Output::Claim(claim.into())))),
                Condition::Accepted => (self.unaccepted.pop_front())
                    .map_or_else(|| worker.accept_timeout(Duration::ZERO), |client| Ok(Some(client)))
                    .map(|client| client.map(|client| (None, Output::Accepted(client)))),
                Condition::Dialled(peer) | Condition::Connected(peer) => {
                    // A probe fails once the peer has failed, and the peer has a lane once wireup has succeeded.
                    let probed = worker.try_probe(Filter::any().source(peer));
                    let lanes = lanes.get_or_insert_with(|| worker.stats().unwrap_or_default().lanes);
                    let has_lane = lanes.iter().any(|lane| lane.peer == Some(peer));
                    let is_dialled = matches!(condition, Condition::Dialled(_));
                    if is_dialled && probed.is_err() {
                        let _ = worker.disconnect(peer);
                    }
                    let output = if is_dialled { Output::Dialled(peer) } else { Output::Nothing };
                    probed.map(|message| (has_lane || message.is_some()).then_some((None, output)))
                }
                Condition::Forever => Ok(None),
            };
            let outcome = match found {
                Ok(None) => return true,
                Ok(Some((status, output))) => Outcome { result: Ok(status), output },
                Err(error) => Outcome::failed(error.into()),
            };
            mark_ended(&mut self.entries, &mut self.to_wake, *id, Some(outcome));
            false
        });
    }

    /// Removes an entry that has ended. `None` if it has not, or has been removed.
    pub fn take(&mut self, worker: Option<&mut Worker>, id: OperationId) -> Option<Outcome> {
        self.entries.get(&id).filter(|entry| entry.has_ended)?;
        match self.entries.remove(&id)?.state {
            EntryState::Ended(outcome) => Some(outcome),
            EntryState::Request { list, at } => self.remove_request(list, at, worker),
            EntryState::Condition => None,
        }
    }

    /// Returns the request's outcome. Without a worker, it drops the request and returns `None`.
    fn remove_request(&mut self, list: usize, at: usize, worker: Option<&mut Worker>) -> Option<Outcome> {
        let outcome = self.lists[list].remove(at, worker);
        self.update_moved_entry(list, at);
        outcome
    }

    /// Corrects the index of the request that `swap_remove` has moved to `at`.
    fn update_moved_entry(&mut self, list: usize, at: usize) {
        if let Some(moved) = self.lists[list].ids().get(at).and_then(|id| self.entries.get_mut(id)) {
            moved.state = EntryState::Request { list, at };
        }
    }

    /// Makes the library release an operation's buffer now. The entry stays until it is discarded.
    pub fn abandon(&mut self, worker: &mut Worker, id: OperationId) {
        if let Some(&EntryState::Request { list, at }) = self.entries.get(&id).map(|entry| &entry.state) {
            self.lists[list].abandon(worker, at);
            self.update_moved_entry(list, at);
            mark_ended(
                &mut self.entries,
                &mut self.to_wake,
                id,
                Some(Outcome::failed(CallError::withdrawn())),
            );
        }
    }

    /// Asks to cancel an operation. It then ends either as cancelled, or with its normal result.
    pub fn cancel(&mut self, worker: &mut Worker, id: OperationId) {
        match self.entries.get(&id).map(|entry| &entry.state) {
            Some(&EntryState::Request { list, at }) => self.lists[list].cancel(worker, at),
            Some(EntryState::Condition) => {
                self.remove_condition(worker, id);
                let error = CallError::new(lanewire::ErrorKind::Cancelled, "the wait was cancelled".into());
                mark_ended(&mut self.entries, &mut self.to_wake, id, Some(Outcome::failed(error)));
            }
            _ => {}
        }
    }

    fn remove_condition(&mut self, worker: &mut Worker, id: OperationId) {
        if let Some((_, Condition::Dialled(peer))) =
            self.conditions.extract_if(.., |condition| condition.0 == id).next()
        {
            let _ = worker.disconnect(peer);
        }
    }

    /// Removes an operation whose result nobody wants. A message or a client that it had taken goes to the next
    /// receive or accept, once the worker has made progress. Returns false if it had been removed already.
    pub fn discard(&mut self, worker: Option<&mut Worker>, id: OperationId) -> bool {
        mark_ended(&mut self.entries, &mut self.to_wake, id, None);
        let Some(entry) = self.entries.remove(&id) else { return false };
        match (entry.state, worker) {
            (EntryState::Request { list, at }, _) => drop(self.remove_request(list, at, None)),
            (EntryState::Condition, Some(worker)) => self.remove_condition(worker, id),
            (EntryState::Ended(Outcome { output: Output::Accepted(client), .. }), _) => {
                self.unaccepted.push_front(client)
            }
            (EntryState::Ended(Outcome { output: Output::Dialled(peer), .. }), Some(worker)) => {
                drop(worker.disconnect(peer))
            }
            _ => {}
        }
        true
    }

    /// Ends every entry. Those that had ended keep their results.
    pub fn close(&mut self, worker: &mut Worker) {
        self.scan(worker);
        for mut list in mem::take(&mut self.lists) {
            while let Some(&id) = list.ids().last() {
                let at = list.ids().len() - 1;
                let outcome = if self.has_ended(id) {
                    list.remove(at, Some(worker))
                } else {
                    // The request's caller may see the error, and reuse the buffer, while the worker is still
                    // closing.
                    list.abandon(worker, at);
                    None
                };
                let outcome = outcome.unwrap_or(Outcome::failed(CallError::Closed));
                mark_ended(&mut self.entries, &mut self.to_wake, id, Some(outcome));
            }
        }
        for (id, _) in mem::take(&mut self.conditions) {
            mark_ended(&mut self.entries, &mut self.to_wake, id, Some(Outcome::failed(CallError::Closed)));
        }
    }
}

fn mark_ended(
    entries: &mut HashMap<OperationId, Entry>,
    to_wake: &mut Vec<OperationId>,
    id: OperationId,
    outcome: Option<Outcome>,
) {
    let Some(entry) = entries.get_mut(&id) else { return };
    entry.has_ended = true;
    if let Some(outcome) = outcome {
        entry.state = EntryState::Ended(outcome);
    }
    if mem::take(&mut entry.is_awaited) {
        to_wake.push(id);
    }
}

trait RequestList: Any + Send {
    fn ids(&self) -> &[OperationId];
    fn wait(&self, worker: &mut Worker, at: usize, time: Option<Duration>) -> bool;
    fn find_ended(&self, worker: &mut Worker, found: &mut dyn FnMut(OperationId));
    fn cancel(&self, worker: &mut Worker, at: usize);
    /// Removes the request at `at`, and moves the last request there.
    fn remove(&mut self, at: usize, worker: Option<&mut Worker>) -> Option<Outcome>;
    /// As `remove`, and ends the operation now.
    fn abandon(&mut self, worker: &mut Worker, at: usize);
}

struct TypedRequestList<B: IntoOutput> {
    requests: Vec<Request<B>>,
    ids: Vec<OperationId>,
}

/// Makes progress for up to `time`, or for one turn if that is `None`. Returns whether the request has ended.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn wait<B: IntoOutput>(worker: &mut Worker, request: &Request<B>, time: Option<Duration>) -> bool {
    match time {
        Some(_) => worker.wait_any(slice::from_ref(request), time).is_some(),
        None => worker.test(request),
    }
}

impl<B: IntoOutput> RequestList for TypedRequestList<B> {
    fn ids(&self) -> &[OperationId] {
        &self.ids
    }

    fn wait(&self, worker: &mut Worker, at: usize, time: Option<Duration>) -> bool {
        wait(worker, &self.requests[at], time)
    }

    fn find_ended(&self, worker: &mut Worker, found: &mut dyn FnMut(OperationId)) {
        /// A `test` costs one turn of the worker, and a `wait_any` that finds nothing about this many.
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
