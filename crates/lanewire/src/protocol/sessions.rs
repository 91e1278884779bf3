//! Which endpoint stands for which peer, and how long an endpoint is kept once its session has ended.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use foldhash::HashMap;

use super::{
    core::Core,
    peer::{PerPeer, set_slot},
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{Incoming, LaneStats},
    message::Endpoint,
    wire::{address::Address, frame::Reason},
};

/// How many ended peers are remembered, so that their endpoints still give the cause.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub struct Sessions {
    records: PerPeer<EndpointState>,
    /// Slots of the peers that are known by address, by worker id.
    by_worker: HashMap<u64, usize>,
    /// Slots of the clients of listeners, by session id.
    by_session: HashMap<u64, usize>,
    /// Clients that `accept` has not given out yet.
    clients: VecDeque<Endpoint>,
    /// Ended peers that nobody asked to keep, the oldest first.
    departed: VecDeque<Endpoint>,
    /// The sums of the lanes that have ended, by name.
    retired_lanes: BTreeMap<String, LaneStats>,
}

#[derive(Default)]
struct EndpointState {
    /// The user asked for this endpoint and has not closed it, so it is kept even once it has ended.
    is_pinned: bool,
    /// Whether `connect` has ever given this endpoint.
    was_asked_for: bool,
    /// Whether accepted sends were lost when the session ended, and that has not been reported.
    has_lost_sends: bool,
    /// Whether a session has ended in a way that may have lost a message. The endpoint is then never used again.
    has_failed: bool,
    /// Whether either side has aborted the session.
    is_aborted: bool,
}

impl Sessions {
    pub fn add_peer(&mut self, slot: usize) {
        set_slot(&mut self.records, slot, EndpointState::default());
    }

    pub fn add_client(&mut self, endpoint: Endpoint, session_id: u64) {
        self.by_session.insert(session_id, endpoint.slot());
        self.clients.push_back(endpoint);
    }

    /// Puts back a client that an accept had taken.
    pub fn return_client(&mut self, client: Endpoint) {
        self.clients.push_front(client);
    }

    pub fn next_client(&mut self, core: &Core) -> Result<Option<Endpoint>> {
        match self.clients.pop_front() {
            None if !core.reactor.is_listening() => {
                Err(Error::invalid("this worker does not listen; call `listen` first"))
            }
            client => Ok(client),
        }
    }

    /// The slot of a peer that is known by its address, and whether it has failed.
    pub fn find(&self, worker: u64) -> Option<(usize, bool)> {
        self.by_worker.get(&worker).map(|&slot| (slot, self.records[slot].has_failed))
    }

    /// The peer that an incoming connection is from, if it is known.
    pub fn dialler_of(&self, incoming: &Incoming) -> Option<usize> {
        let may_be_client = incoming.is_client() || incoming.joins_others();
        let client = self.by_session.get(&incoming.session_id()).filter(|_| may_be_client);
        client.or(self.by_worker.get(&incoming.address().worker).filter(|_| !incoming.is_client())).copied()
    }

    /// Makes a slot the one for an address. It takes over the rank of the failed one that it replaces.
    pub fn assign(&mut self, core: &mut Core, slot: usize, address: &Address) {
        let rank = self.by_worker.insert(address.worker, slot).and_then(|old| core.peers[old].link.rank());
        core.peers[slot].link.set_rank(rank);
        core.peers[slot].link.set_address(address);
    }

    pub fn pin(&mut self, slot: usize) {
        (self.records[slot].is_pinned, self.records[slot].was_asked_for) = (true, true);
    }

    pub fn note_abort(&mut self, slot: usize) {
        self.records[slot].is_aborted = true;
    }

    pub fn is_aborted(&self, slot: usize) -> bool {
        self.records[slot].is_aborted
    }

    pub fn is_pinned(&self, slot: usize) -> bool {
        self.records[slot].is_pinned
    }

    pub fn was_asked_for(&self, slot: usize) -> bool {
        self.records[slot].was_asked_for
    }

    /// Lets an endpoint be forgotten once its session has ended.
    pub fn unpin(&mut self, core: &Core, endpoint: Endpoint) {
        if core.peer(endpoint).is_some() && mem::take(&mut self.records[endpoint.slot()].is_pinned) {
            self.note_departure(endpoint);
        }
    }

    /// Only its latest departure counts for a peer that comes and goes.
    fn note_departure(&mut self, endpoint: Endpoint) {
        self.departed.retain(|&other| other != endpoint);
        self.departed.push_back(endpoint);
    }

    /// For a session that ends, before its link closes.
    pub fn end(&mut self, core: &mut Core, slot: usize, has_failed: bool, has_lost_sends: bool) {
        let (peer, record) = (&mut core.peers[slot], &mut self.records[slot]);
        (record.has_failed, record.has_lost_sends, record.is_aborted) = (has_failed, has_lost_sends, false);
        peer.link.client_session().inspect(|id| _ = self.by_session.remove(id));
        for lane in mem::take(&mut peer.counters).add_to(peer.link.lane_stats(&core.reactor)) {
            self.retired_lanes.entry(lane.name.clone()).or_default().absorb(lane);
        }
        if !record.is_pinned {
            self.note_departure(peer.endpoint);
        }
    }

    /// The error to report if an ended session has lost sends, or its peer has refused a put that had completed.
    pub fn loss(&self, core: &Core, slot: usize) -> Option<Error> {
        let peer = &core.peers[slot];
        match peer.link.cause_of_end().filter(|_| self.records[slot].has_lost_sends) {
            Some(cause) if cause.kind() == ErrorKind::Closed => Some(core.refusal(slot, Reason::Closing, 0)),
            cause => cause.or(peer.accesses.refusal()).cloned(),
        }
    }

    pub fn forget_loss(&mut self, slot: usize) {
        self.records[slot].has_lost_sends = false;
    }

    /// Removes the oldest departed peers. `release` gets an endpoint, and whether `connect` could still give it. It
    /// returns false if the peer is still in use.
    pub fn forget_departed(&mut self, core: &mut Core, mut release: impl FnMut(Endpoint, bool) -> bool) {
        for _ in REMEMBERED..self.departed.len() {
            let Some(endpoint) = self.departed.pop_front() else { return };
            let peer =
                core.peer(endpoint).filter(|peer| peer.link.has_ended() && !self.is_pinned(endpoint.slot()));
            let Some(worker) = peer.map(|peer| peer.link.worker()) else { continue };
            let has_address = self.by_worker.get(&worker) == Some(&endpoint.slot());
            if !release(endpoint, has_address) {
                return self.departed.push_back(endpoint);
            } else if has_address {
                self.by_worker.remove(&worker);
            }
            self.clients.retain(|&client| client != endpoint);
            core.peers.remove(endpoint.slot());
        }
    }

    /// The endpoints that closing the worker concerns. From now on, new sessions are closed as they begin.
    pub fn begin_closing(&self, core: &mut Core) -> Vec<Endpoint> {
        core.is_closing = true;
        let open = core.peers.iter().filter(|&(slot, peer)| !peer.link.has_ended() || self.is_pinned(slot));
        open.map(|(_, peer)| peer.endpoint).collect()
    }

    /// Each open lane, and then the sums of those that have ended.
    pub fn lane_stats(&self, core: &Core) -> Vec<LaneStats> {
        let open =
            core.peers.iter().flat_map(|(_, peer)| peer.counters.add_to(peer.link.lane_stats(&core.reactor)));
        open.chain(self.retired_lanes.values().cloned()).collect()
    }
}
