//! How sessions begin and end, in good order or not, and what becomes of the operations that they leave.

use std::sync::atomic::{AtomicU32, Ordering};

use super::{Engine, PeerEvent, conditions};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{self, Incoming, NoHandlers, Protocol, Route},
    memory::Source,
    message::Endpoint,
    os,
    protocol::{
        core::Core,
        ops::{Notice, Phase},
        peer::{Accesses, Peer, more_slots, set_slot},
        receive::Inbound,
        rma::Target,
        send::Outbound,
    },
    wire::{
        address::Address,
        frame::{ABORTS, Kind, Mode},
    },
};

const CLOSED_HERE: &str = "was closed from this side";

impl Engine {
    fn add_peer(&mut self, route: Route, worker: u64) -> usize {
        static STAMPS: AtomicU32 = AtomicU32::new(0);
        let slot = self.core.peers.vacant_key();
        self.core.peers.reserve_exact(more_slots(slot, self.core.peers.capacity()));
        self.core.budget.add_peer(slot);
        self.sessions.add_peer(slot);
        set_slot(&mut self.outbound, slot, Outbound::new(slot));
        set_slot(&mut self.inbound, slot, Inbound::new(slot));
        set_slot(&mut self.targets, slot, Target::new(slot));
        self.active.add_peer(slot);
        self.core.peers.insert(Peer::new(
            Endpoint::new(slot, STAMPS.fetch_add(1, Ordering::Relaxed)),
            route,
            worker,
        ))
    }

    fn slot_for(&mut self, address: &Address) -> usize {
        let slot = match self.sessions.find(address.worker) {
            Some((slot, false)) => slot,
            _ => self.add_peer(Route::Client, address.worker),
        };
        self.sessions.assign(&mut self.core, slot, address);
        slot
    }

    /// The endpoint for an address, which connects on first use. One that was closed starts afresh, and one that has
    /// failed is replaced by a new endpoint.
    pub fn connect(&mut self, address: &Address, rank: Option<u32>) -> Endpoint {
        let failed = self.sessions.find(address.worker).filter(|&(_, has_failed)| has_failed);
        let failed = failed.map(|(slot, _)| self.core.peers[slot].endpoint);
        // A rank keeps its endpoint, and so do the messages of a peer that failed before it was asked for.
        let is_kept = |it: &Endpoint| {
            rank.is_some() || !self.sessions.was_asked_for(it.slot()) && self.tagged.has_messages_from(*it)
        };
        let slot = failed.filter(is_kept).map_or_else(|| self.slot_for(address), Endpoint::slot);
        // A program that connects again and again must not pile up failed endpoints, unless `close` must report them.
        if let Some(replaced) =
            failed.filter(|it| it.slot() != slot && self.sessions.loss(&self.core, it.slot()).is_none())
        {
            self.sessions.unpin(&self.core, replaced);
            self.forget_departed();
        }
        self.sessions.pin(slot);
        self.core.peers[slot].link.set_rank(rank);
        self.core.peers[slot].endpoint
    }

    /// Whether the worker with this id has an endpoint here.
    pub fn knows_worker(&self, worker: u64) -> bool {
        self.sessions.find(worker).is_some()
    }

    /// Starts to connect to a listener.
    pub fn dial(&mut self, listener: Route) -> Result<Endpoint> {
        self.core.reactor.require_secret("connecting by host:port")?;
        let slot = self.add_peer(listener, 0);
        self.sessions.pin(slot);
        self.start_session(slot);
        Ok(self.core.peers[slot].endpoint)
    }

    pub fn next_client(&mut self) -> Result<Option<Endpoint>> {
        self.sessions.next_client(&self.core)
    }

    /// Starts wireup if it has not started, and says whether it has ended.
    pub fn is_connected(&mut self, endpoint: Endpoint) -> Result<bool> {
        self.open_slot(endpoint).map(|slot| self.core.peers[slot].link.is_connected())
    }

    /// The slot of a peer that takes new operations. This is what starts a lazy connection.
    pub(super) fn open_slot(&mut self, endpoint: Endpoint) -> Result<usize> {
        match self.core.peer(endpoint) {
            Some(peer) if peer.is_clear_for(0) => return Ok(endpoint.slot()),
            Some(peer) if peer.link.is_idle() => self.start_session(endpoint.slot()),
            _ => {}
        }
        self.core.open_slot(endpoint)
    }

    #[cold]
    fn start_session(&mut self, slot: usize) {
        self.sessions.forget_loss(slot);
        self.core.budget.make_first_grant(&mut self.core.peers[slot], &mut self.core.reactor);
        link::start_session(self, slot);
    }

    pub(super) fn admit_connection(&mut self, incoming: Incoming) {
        if let Some(slot) = self.sessions.dialler_of(&incoming) {
            // The end of its last session may be waiting to be read.
            link::drain(self, slot);
            self.handle_link_events();
        }
        let known = self.sessions.dialler_of(&incoming);
        let link = known.map(|slot| &self.core.peers[slot].link);
        let Some(incoming) = incoming.screen(link, &mut self.core.reactor) else { return };
        let resumed = known.filter(|_| link.is_some_and(|link| incoming.resumes(link)));
        if let Some(slot) =
            known.filter(|_| resumed.is_none() && link.is_some_and(|link| link.is_established()))
        {
            self.end_because(slot, ErrorKind::PeerLost, "gave up the session, and has started another");
        }
        let (is_new_client, session_id) = (incoming.is_client() && resumed.is_none(), incoming.session_id());
        let slot = match resumed {
            Some(slot) => slot,
            None if is_new_client => self.add_peer(Route::Client, incoming.address().worker),
            None => self.slot_for(incoming.address()),
        };
        let Core { peers, reactor, budget, .. } = &mut self.core;
        budget.make_first_grant(&mut peers[slot], reactor);
        if let Some((connection, joins_others)) = incoming.admit(&mut peers[slot].link, reactor) {
            if is_new_client {
                self.sessions.add_client(peers[slot].endpoint, session_id);
            }
            link::attach(self, slot, connection, joins_others);
            self.check_accepts();
        } else if is_new_client {
            budget.end_grant(&mut peers.remove(slot));
        }
    }

    #[cold]
    pub(super) fn handle_link_events(&mut self) {
        link::handle_events(self);
        self.forget_departed();
    }

    fn forget_departed(&mut self) {
        // A peer's messages must keep their source, which `connect` may yet be asked for.
        self.sessions.forget_departed(&mut self.core, |endpoint, has_address| {
            !(has_address && self.tagged.has_messages_from(endpoint)) && self.active.release(endpoint.slot())
        });
    }

    pub(super) fn end_because(&mut self, slot: usize, kind: ErrorKind, what: &str) {
        self.end(slot, self.core.peers[slot].link.error(kind, what), false);
    }

    /// Ends a session at once. Every operation that depends on it fails with `error`.
    pub(super) fn end(&mut self, slot: usize, error: Error, peer_may_live: bool) {
        self.guarded(|engine| engine.end_session(slot, error, peer_may_live));
    }

    fn end_session(&mut self, slot: usize, error: Error, peer_may_live: bool) {
        let (core, outbound) = (&mut self.core, &mut self.outbound[slot]);
        let Peer { endpoint, ref link, .. } = core.peers[slot];
        let (is_expected, was_idle) = (link.is_closing(), link.is_idle());
        let is_orderly = error.kind() == ErrorKind::Closed && !self.sessions.is_aborted(slot);
        let event = match error.kind() {
            ErrorKind::Closed => link.is_established().then_some(PeerEvent::Closed(endpoint)),
            _ => (!link.has_ended()).then(|| PeerEvent::Lost(endpoint, error.clone())),
        };
        let has_lost_sends = if is_orderly {
            outbound.has_missed_sends()
        } else {
            // A peer that is still alive also drops acknowledged messages that follow an unfinished one.
            outbound.would_lose_sends(core)
                || (is_expected && error.kind() == ErrorKind::TimedOut)
                || (peer_may_live && (outbound.has_transfers() || link.has_unacknowledged_sends()))
        };
        self.sessions.end(core, slot, !is_orderly || outbound.has_dropped_sends(), has_lost_sends);
        core.peers[slot].link.close(error.clone(), &mut core.reactor);
        outbound.end(core, &error);
        core.wakeups.retain(&mut core.peers, |peer| peer.endpoint != endpoint);
        core.budget.end_grant(&mut core.peers[slot]);
        set_slot(&mut self.targets, slot, Target::new(slot));
        // The peer may have updated a counter, and its notification may be lost with the link.
        core.regions.wake_sleepers();
        core.reactor.take_events(slot).into_iter().for_each(|change| self.on_lane_change(change));
        if !is_orderly {
            self.active.drop_behind_gap(slot);
            self.tagged.drop_behind_gaps(&mut self.core, &self.inbound[slot], endpoint);
        }
        self.inbound[slot].ids().into_iter().for_each(|id| self.give_up(slot, id));
        set_slot(&mut self.inbound, slot, Inbound::new(slot));
        #[cfg(feature = "tokio")]
        self.report_session_end(slot, &error);
        self.core.budget.announcements.end(&mut self.core.peers, &mut self.core.reactor, slot);
        // An idle session has no operations, so a large job's many unused endpoints skip the scan.
        if !was_idle {
            let phases = [Phase::Sending, Phase::Calling, Phase::Posted, Phase::Fetching, Phase::Copying];
            self.fail_all(&error, |op| op.status.source == endpoint && phases.contains(&op.phase));
            // The endpoint may be given a new session before the next turn.
            self.watches.poll(&mut self.core);
            self.active.end_session(&mut self.core, slot);
            conditions::check_cancellations(self);
        }
        event.into_iter().for_each(|event| self.publish(event));
        self.core.reactor.note_activity();
        if !was_idle {
            self.core.history.record(&error);
        }
        if is_expected || is_orderly {
            os::log!(debug, "{error}")
        } else {
            os::log!(warn, "{error}")
        }
        if !is_expected {
            self.core.notify(if is_orderly { Notice::Closed(endpoint) } else { Notice::Failed(error) });
        }
    }

    /// Starts to close an endpoint: what was accepted is delivered, and nothing new is taken.
    pub fn begin_close(&mut self, endpoint: Endpoint) {
        let Ok(slot) = self.core.open_slot(endpoint) else { return };
        if !self.core.is_closing {
            // What has arrived can still be received, and its sender must not be told that it is lost.
            self.guarded(|engine| link::drain_polled(engine, slot, &mut NoHandlers, None));
        }
        let (reason, peer) = (self.core.reason_for_closing(), &mut self.core.peers[slot]);
        peer.link.begin_close();
        peer.set_clear(false);
        if !peer.link.is_established()
            && !peer.link.has_committed(&self.core.reactor)
            && !self.outbound[slot].has_messages()
        {
            return self.end_because(slot, ErrorKind::Closed, CLOSED_HERE);
        }
        self.guarded(|engine| {
            engine.inbound[slot].ids().into_iter().for_each(|id| engine.decline(slot, id, reason))
        });
        self.core.reactor.schedule_write(slot);
    }

    /// Ends an endpoint's session now, whatever is undelivered, and releases the endpoint.
    pub fn abort(&mut self, endpoint: Endpoint) {
        let Ok(slot) = self.core.slot_of(endpoint) else { return };
        // A disconnect that is under way must still report what was lost, and then releases the endpoint.
        let is_disconnecting = !self.has_ended(endpoint);
        if !self.core.peers[slot].link.has_ended() {
            self.guarded(|engine| {
                let (peer, reactor) = (&mut engine.core.peers[slot], &mut engine.core.reactor);
                // Without this frame, a peer on the network would wait for the session to resume.
                if !peer.link.has_said_goodbye()
                    && peer.write(Kind::Goodbye, Mode::Whole, ABORTS, &[], Source::of(&[]))
                {
                    peer.link.flush(reactor);
                }
                peer.link.begin_close();
            });
            self.sessions.note_abort(slot);
            self.end(
                slot,
                self.core.peers[slot].link.error(ErrorKind::Closed, "was aborted from this side"),
                true,
            );
        }
        if !is_disconnecting {
            self.release_endpoint(endpoint);
        }
    }

    /// Whether an endpoint's close is over.
    pub fn has_ended(&self, endpoint: Endpoint) -> bool {
        self.core.peer(endpoint).is_none_or(|peer| !peer.link.is_closing())
    }

    pub fn is_all_closed(&self) -> bool {
        self.core.peers.iter().all(|(_, peer)| !peer.link.is_closing())
    }

    /// Ends a closing endpoint now, and says whether all that was accepted for it was delivered.
    pub fn finish_close(&mut self, endpoint: Endpoint) -> Result<()> {
        let Ok(slot) = self.core.slot_of(endpoint) else { return Ok(()) };
        if !self.has_ended(endpoint) {
            let error = self.core.close_timed_out(slot, self.outbound[slot].is_held_by_device());
            self.end(slot, error, false);
        }
        // A loss stays with the endpoint until a caller has been told of it.
        self.sessions.loss(&self.core, slot).map_or(Ok(()), Err).inspect(|()| self.release_endpoint(endpoint))
    }

    /// Lets a closed endpoint be forgotten, unless another session has begun on it.
    pub(super) fn release_endpoint(&mut self, endpoint: Endpoint) {
        if self.core.peer(endpoint).is_some_and(|peer| peer.link.has_ended()) {
            // No flush is to come for this session, and one in the next must not fail for it.
            self.core.peers[endpoint.slot()].accesses = Accesses::default();
            self.sessions.forget_loss(endpoint.slot());
            self.sessions.unpin(&self.core, endpoint);
            self.forget_departed();
        }
    }

    /// The endpoints that closing the worker concerns. From now on, new sessions are closed as they begin.
    pub fn endpoints_to_close(&mut self) -> Vec<Endpoint> {
        self.sessions.begin_closing(&mut self.core)
    }

    /// For a close just before the exit: ends the sessions that wait only for the peer to answer their goodbye.
    pub fn stop_awaiting_goodbyes(&mut self) {
        for slot in self.core.slots() {
            let link = &mut self.core.peers[slot].link;
            if link.is_closing()
                && !self.outbound[slot].has_messages()
                && link.has_handed_over(&mut self.core.reactor)
            {
                self.end_because(slot, ErrorKind::Closed, CLOSED_HERE);
            }
        }
    }

    /// Stops everything. No user's buffer is touched after this.
    pub fn shut(&mut self) {
        self.core.reactor.stop_connecting();
        let phases = [Phase::Copying, Phase::Watching, Phase::Waiting, Phase::Running];
        self.fail_all(&Error::new(ErrorKind::Closed, "the worker was closed"), |op| {
            phases.contains(&op.phase)
        });
        for slot in self.core.slots() {
            if !self.core.peers[slot].link.has_ended() {
                self.end_because(slot, ErrorKind::Closed, CLOSED_HERE);
            }
        }
        self.core.reactor.stop_devices();
        while let Some(op) = self.core.ops.await_unmapping() {
            self.core.complete(op.index());
        }
    }
}
