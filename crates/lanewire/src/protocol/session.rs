//! How endpoints are named, and how their sessions begin.

use std::sync::atomic::{AtomicU32, Ordering};

use super::{Engine, peer::Peer};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{self, CloseState, Explanation, Incoming, Route, State},
    message::Endpoint,
    wire::address::Address,
};

impl Engine {
    fn add_peer(&mut self, route: Route, worker: u64) -> usize {
        static STAMPS: AtomicU32 = AtomicU32::new(0);
        let endpoint = Endpoint::new(self.peers.vacant_key(), STAMPS.fetch_add(1, Ordering::Relaxed));
        self.peers.insert(Peer::new(endpoint, route, worker))
    }

    fn slot_for(&mut self, address: &Address) -> usize {
        let known = self.by_worker.get(&address.worker).copied();
        let slot = known.filter(|&slot| !self.peers[slot].has_failed()).unwrap_or_else(|| {
            let slot = self.add_peer(Route::Client, address.worker);
            self.peers[slot].link.session.rank =
                known.and_then(|failed| self.peers[failed].link.session.rank);
            slot
        });
        self.by_worker.insert(address.worker, slot);
        let session = &mut self.peers[slot].link.session;
        if matches!(session.state, State::Idle | State::Ended(_)) {
            (session.state, session.route) = (State::Idle, Route::Address(address.clone()));
        }
        slot
    }

    /// The endpoint for an address, which connects on first use. One that was closed starts afresh, and one that has
    /// failed is replaced by a new endpoint.
    pub fn connect(&mut self, address: &Address, rank: Option<u32>) -> Endpoint {
        let failed =
            self.by_worker.get(&address.worker).copied().filter(|&slot| self.peers[slot].has_failed());
        let slot = match failed {
            // A rank keeps its endpoint, and so do the messages of a peer that failed before it was asked for.
            Some(slot) if rank.is_some() || self.has_unasked_messages(slot) => slot,
            Some(slot) => {
                let successor = self.slot_for(address);
                self.release_failed(slot);
                successor
            }
            None => self.slot_for(address),
        };
        let peer = &mut self.peers[slot];
        (peer.is_pinned, peer.was_asked_for, peer.link.session.rank) =
            (true, true, rank.or(peer.link.session.rank));
        peer.endpoint
    }

    fn has_unasked_messages(&self, slot: usize) -> bool {
        let peer = &self.peers[slot];
        !peer.was_asked_for && self.unmatched.sent_by(peer.endpoint).next().is_some()
    }

    /// Keeps a program that connects again and again from piling up failed endpoints, unless `close` must report them.
    fn release_failed(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        if !peer.fell_short && std::mem::take(&mut peer.is_pinned) {
            self.remember_departure(self.peers[slot].endpoint);
            self.forget_departed();
        }
    }

    pub fn worker_id_of(&self, endpoint: Endpoint) -> Option<u64> {
        Some(self.peers[self.slot_of(endpoint).ok()?].link.session.worker).filter(|&id| id != 0)
    }

    /// Starts to connect to a listener.
    pub fn dial(&mut self, listener: Route) -> Result<Endpoint> {
        self.reactor.require_secret("connecting by host:port")?;
        let slot = self.add_peer(listener, 0);
        self.peers[slot].is_pinned = true;
        self.start_session(slot);
        Ok(self.peers[slot].endpoint)
    }

    pub fn next_client(&mut self) -> Result<Option<Endpoint>> {
        match self.clients.pop_front() {
            None if !self.reactor.is_listening() => {
                Err(Error::invalid("this worker does not listen; call `listen` first"))
            }
            client => Ok(client),
        }
    }

    /// Starts wireup if it has not started, and says whether it has ended.
    pub fn is_connected(&mut self, endpoint: Endpoint) -> Result<bool> {
        self.open_slot(endpoint).map(|slot| self.peers[slot].link.is_connected())
    }

    pub fn rank_of(&self, endpoint: Endpoint) -> Option<u32> {
        self.peers[self.slot_of(endpoint).ok()?].link.session.rank
    }

    pub fn explain(&self, endpoint: Endpoint) -> Result<Explanation> {
        Ok(self.peers[self.slot_of(endpoint)?].link.explain(&self.reactor))
    }

    pub(super) fn start_session(&mut self, slot: usize) {
        self.peers[slot].fell_short = false;
        self.make_first_grant(slot);
        link::start_session(self, slot);
    }

    /// The peer that an incoming connection is from, if it is known.
    fn dialler_of(&self, incoming: &Incoming) -> Option<usize> {
        let may_be_client = incoming.is_client() || incoming.joins_others();
        let client = self.by_session.get(&incoming.session_id()).filter(|_| may_be_client);
        client.or(self.by_worker.get(&incoming.address().worker).filter(|_| !incoming.is_client())).copied()
    }

    pub(super) fn admit_connection(&mut self, incoming: Incoming) {
        if let Some(slot) = self.dialler_of(&incoming) {
            // The end of its last session may be waiting to be read.
            link::drain(self, slot);
            self.handle_link_events();
        }
        let known = self.dialler_of(&incoming);
        let Some(incoming) = incoming.screen(known.map(|slot| &self.peers[slot].link), &mut self.reactor)
        else {
            return;
        };
        let resumed = known.filter(|&slot| incoming.resumes(&self.peers[slot].link));
        if let Some(slot) =
            known.filter(|&slot| resumed.is_none() && self.peers[slot].link.session.is_established())
        {
            let what = "gave up the session, and has started another";
            self.end(slot, self.peers[slot].error(ErrorKind::PeerLost, what));
        }
        let (is_new_client, session_id) = (incoming.is_client() && resumed.is_none(), incoming.session_id());
        let slot = match resumed {
            Some(slot) => slot,
            None if is_new_client => self.add_peer(Route::Client, incoming.address().worker),
            None => self.slot_for(incoming.address()),
        };
        self.make_first_grant(slot);
        let Some((connection, joins_others)) = incoming.admit(&mut self.peers[slot].link, &mut self.reactor)
        else {
            if is_new_client {
                self.pool += self.peers.remove(slot).grant.left;
            }
            return;
        };
        if is_new_client {
            self.by_session.insert(session_id, slot);
            self.clients.push_back(self.peers[slot].endpoint);
        }
        link::attach(self, slot, connection, joins_others);
        self.check_accepts();
    }

    /// The peer's link has opened.
    pub(super) fn begin_session(&mut self, slot: usize, credit: u64) {
        let peer = &mut self.peers[slot];
        (peer.credits.credit, peer.fell_short) = (credit as usize, false);
        peer.rma_initiator.is_own = peer.link.is_loopback();
        if self.is_closing {
            peer.link.session.close_state = CloseState::Delivering;
        }
        peer.update_fast_path();
        self.reactor.schedule_write(slot);
    }
}
