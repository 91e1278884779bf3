//! Leaving the engine alone: going to sleep, waking a peer that has, and calling the service thread.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use slab::Slab;

use super::{Engine, close::SessionEvent, credit::CreditRequest, intake::ReceiveSource, peer::Peer};
use crate::{
    os::{self, poller::Interest},
    transport::{Inlet, Outlet, stream::LaneId, tcp},
    wireup::Token,
};

/// The longest that the service thread works for one worker before it looks at the others.
const VISIT: Duration = Duration::from_millis(1);

/// After so many reads that find data, with no sleep between, a socket counts as busy.
const BUSY_READS: u32 = 64;

impl Peer {
    /// Whether something here cannot go on until the peer's engine has run.
    fn awaits_peer(&self) -> bool {
        let outbound = &self.outbound;
        outbound.is_blocked
            || self.credits.credit_request == CreditRequest::Sent
            || outbound.open != 0
            || self.rma_initiator.needs_nudge
            || !outbound.transfers.is_empty()
            || !self.incoming.is_empty()
    }
}

fn sender_on(peers: &mut Slab<Peer>, slot: usize, rail: usize) -> Option<&mut tcp::Sender> {
    let Outlet::Stream(stream) = &mut peers.get_mut(slot)?.outlet else { return None };
    stream.lanes.get_mut(LaneId::tcp(rail).0)?.sender()
}

impl Engine {
    #[inline]
    pub(super) fn schedule_nudge(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        if !peer.listed.nudging && peer.awaits_peer() {
            (peer.listed.nudging, peer.listed.looked_at) = (true, u64::MAX);
            self.schedule.nudging.push(slot);
            self.schedule.owe();
        }
    }

    /// Rings peers whose answer is awaited and whose lane has not moved since the last look. Their program
    /// may be computing, and then only an event on the socket calls their service thread.
    pub(super) fn nudge_stalled(&mut self, is_last_look: bool) {
        self.schedule.nudging.retain(|&slot| {
            let peer = &mut self.peers[slot];
            let awaits_peer = peer.awaits_peer();
            peer.listed.nudging = match (&mut peer.outlet, peer.inlet.as_deref()) {
                (Outlet::Ring(writer), Some(Inlet::Ring(reader))) if awaits_peer => {
                    let mark = writer.frames() + reader.frames();
                    let has_moved = mem::replace(&mut peer.listed.looked_at, mark) != mark && !is_last_look;
                    if !has_moved {
                        writer.nudge();
                        peer.rma_initiator.needs_nudge = false;
                    }
                    has_moved
                }
                _ => {
                    peer.rma_initiator.needs_nudge = false;
                    false
                }
            };
            peer.listed.nudging
        });
    }

    /// Arranges for the worker's descriptor to become readable when there is work. False if there is some
    /// already. New messages count as work only with `for_frames`.
    pub fn arm(&mut self, for_frames: bool) -> bool {
        self.guarded(|engine| engine.prepare_for_sleep(for_frames))
    }

    fn prepare_for_sleep(&mut self, for_frames: bool) -> bool {
        let (before, for_frames) = (self.activity, for_frames || !self.tasks.is_empty());
        self.watch_hot_source();
        self.arm_adapters(&mut super::Absent);
        self.wake_on_counters();
        self.wake_on_permits();
        self.run_tasks(false);
        let mut needs_barrier = false;
        for &slot in &self.schedule.pumping {
            if let Outlet::Ring(ring) = &mut self.peers[slot].outlet {
                needs_barrier |= ring.wake_on_space();
            }
        }
        let rings = self
            .schedule
            .hot
            .iter()
            .filter_map(|&slot| self.peers[slot].ring())
            .filter(|ring| for_frames || ring.is_local());
        rings.clone().for_each(|ring| needs_barrier |= ring.wake_on_frames());
        if (needs_barrier && !self.pass_barrier()) || rings.clone().any(|ring| ring.has_frame()) {
            return false;
        }
        self.pump_all();
        if self.activity != before || !self.schedule.session_events.is_empty() {
            return false;
        }
        self.await_room();
        self.nudge_stalled(true);
        self.schedule.service_request.withdraw();
        (self.schedule.requests_service, self.schedule.needs_review) = (false, true);
        self.expect_events();
        true
    }

    /// A flow that is blocked is woken by its next acknowledgement, but a connection must ask.
    fn await_room(&mut self) {
        for &slot in &self.schedule.pumping {
            let Outlet::Stream(stream) = &mut self.peers[slot].outlet else { continue };
            for (index, lane) in stream.lanes.iter_mut().enumerate() {
                if let Some(sender) =
                    lane.sender().filter(|sender| sender.has_backlog() && !sender.awaits_room)
                {
                    let token = Token::Connection(slot, LaneId(index).rail()).bits();
                    sender.awaits_room =
                        self.poller.change(&*sender.socket, token, Interest::ReadWrite).is_ok();
                }
            }
        }
    }

    pub(super) fn stop_awaiting_room(&mut self, slot: usize, rail: usize) {
        if let Some(sender) = sender_on(&mut self.peers, slot, rail)
            && mem::take(&mut sender.awaits_room)
        {
            let _ = self.poller.change(&*sender.socket, Token::Connection(slot, rail).bits(), Interest::Read);
            // Whatever was arranged for this lane must be arranged again.
            self.activity += 1;
        }
    }

    /// Takes a socket that stays busy out of the poller, which would otherwise be told of every packet. The
    /// bell rings in its place, so that the service thread still comes if the owner leaves.
    #[inline]
    pub(super) fn count_hot_read(&mut self, source: ReceiveSource) {
        (self.schedule.hot_reads, self.schedule.has_flowed) =
            (self.schedule.hot_reads.saturating_add(1), true);
        if self.schedule.is_unwatched || self.schedule.hot_reads < BUSY_READS {
            return;
        }
        let removed = match source {
            ReceiveSource::Connection { slot, rail } => {
                sender_on(&mut self.peers, slot, rail).map(|sender| {
                    sender.awaits_room = false;
                    self.poller.remove(&*sender.socket)
                })
            }
            ReceiveSource::Port(key) => self.manager.ports.get(key).map(|port| self.poller.remove(&**port)),
            ReceiveSource::Adapters => None,
        };
        if let Some(Ok(())) = removed {
            self.schedule.is_unwatched = true;
            self.timers.wake_fd().notify();
        }
    }

    pub(super) fn watch_hot_source(&mut self) {
        self.schedule.hot_reads = 0;
        let Some(source) = self.schedule.hot_source.filter(|_| self.schedule.is_unwatched) else { return };
        let added = match source {
            ReceiveSource::Connection { slot, rail } => {
                sender_on(&mut self.peers, slot, rail).map(|sender| {
                    self.poller.add(&*sender.socket, Token::Connection(slot, rail).bits(), Interest::Read)
                })
            }
            ReceiveSource::Port(key) => self
                .manager
                .ports
                .get(key)
                .map(|port| self.poller.add(&**port, Token::Port(key).bits(), Interest::Read)),
            ReceiveSource::Adapters => None,
        };
        self.schedule.is_unwatched = false;
        self.timers.wake_fd().clear();
        self.timers.rearm();
        match (added, source) {
            (Some(Err(cause)), ReceiveSource::Connection { slot, rail }) => {
                self.report(slot, SessionEvent::Broken(LaneId::tcp(rail), cause))
            }
            // Its peers then find their flows down, and move on or fail.
            (Some(Err(cause)), ReceiveSource::Port(_)) => os::log!(warn, "cannot watch a UDP port: {cause}"),
            _ => {}
        }
    }

    /// Says that the owner, having armed the worker, now sleeps outside the library, or no longer does.
    pub fn set_armed(&mut self, is_armed: bool) {
        self.schedule.is_armed = is_armed;
        self.schedule.needs_review &= !is_armed;
    }

    /// Whether an owner on its way out must call [`review_pending_work`](Self::review_debts).
    #[inline(always)]
    pub fn needs_review(&self) -> bool {
        self.schedule.needs_review
    }

    pub fn review_pending_work(&mut self) {
        self.schedule.nudging.retain(|&slot| {
            let peer = &mut self.peers[slot];
            peer.listed.nudging = peer.awaits_peer();
            peer.listed.nudging
        });
        let schedule = &mut self.schedule;
        let has_pending_work = !schedule.pumping.is_empty()
            || !schedule.nudging.is_empty()
            || !schedule.session_events.is_empty()
            || !self.tasks.is_empty();
        match (has_pending_work, mem::replace(&mut schedule.requests_service, has_pending_work)) {
            (true, false) => schedule.service_request.raise(),
            (false, true) => schedule.service_request.withdraw(),
            _ => {}
        }
        schedule.needs_review = self.is_poisoned;
    }

    /// The service thread's turn. True if the owner sleeps and now has something to see.
    pub fn visit(&mut self, must_leave: impl Fn() -> bool) -> bool {
        // The thread serves other workers too, so a panic ends here. The owner hears of it from its next call.
        let work = || !self.is_poisoned && self.guarded(|engine| engine.stand_in(must_leave));
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(true)
    }

    fn stand_in(&mut self, must_leave: impl Fn() -> bool) -> bool {
        let (before, start) = (self.activity, os::now());
        let is_settled = loop {
            let has_moved = self.attend() | self.drain_busy_rings();
            if !has_moved && self.arm(self.schedule.is_armed) {
                break true;
            }
            if must_leave() || os::now() - start > VISIT {
                break false;
            }
        };
        if !is_settled {
            self.schedule.service_request.raise();
            self.schedule.requests_service = true;
        }
        self.activity != before && mem::take(&mut self.schedule.is_armed)
    }

    /// Reads the rings that a transfer, a plan or a sleeping owner waits on. Others keep their messages, which the
    /// owner then takes with one copy fewer.
    fn drain_busy_rings(&mut self) -> bool {
        let (before, mut at) = (self.activity, 0);
        while let Some(&slot) = self.schedule.hot.get(at) {
            let peer = &self.peers[slot];
            if self.schedule.is_armed
                || !self.tasks.is_empty()
                || peer.awaits_peer()
                || peer.session.worker == self.address().worker
            {
                self.drain_ring(slot, &mut super::Absent, None);
            }
            at += 1;
        }
        self.activity != before
    }
}
