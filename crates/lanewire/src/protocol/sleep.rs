//! Leaving the engine alone: going to sleep, waking a peer that has, and calling the service thread.

use std::{mem, time::Duration};

use super::{Engine, close::Trouble, credit::Hunger, peer::Peer};
use crate::{
    os::{self, poller::Interest},
    transport::{Inlet, Outlet},
    wireup::Token,
};

/// The longest that the service thread works for one worker before it looks at the others.
const VISIT: Duration = Duration::from_millis(1);

/// After so many reads that find data, with no sleep between, a stream counts as busy.
const BUSY_READS: u32 = 64;

impl Peer {
    /// Whether something here cannot go on until the peer's engine has run.
    fn awaits_peer(&self) -> bool {
        let outbound = &self.outbound;
        outbound.is_blocked
            || self.wallet.hunger == Hunger::Said
            || outbound.open != 0
            || self.reach.needs_nudge
            || !outbound.transfers.is_empty()
            || !self.incoming.is_empty()
    }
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
                        peer.reach.needs_nudge = false;
                    }
                    has_moved
                }
                _ => {
                    peer.reach.needs_nudge = false;
                    false
                }
            };
            peer.listed.nudging
        });
    }

    /// Arranges for the worker's descriptor to become readable when there is work. False if there is some
    /// already. New messages count as work only with `for_frames`.
    pub fn arm(&mut self, for_frames: bool) -> bool {
        let (before, for_frames) = (self.activity, for_frames || !self.works.is_empty());
        self.watch_hot_stream();
        self.wake_on_counters();
        self.run_works(false);
        let mut needs_barrier = false;
        for &slot in &self.schedule.pumping {
            match &mut self.peers[slot].outlet {
                Outlet::Ring(ring) => needs_barrier |= ring.wake_on_space(),
                Outlet::Stream(stream) => {
                    if let Some(socket) = stream.socket.as_ref().filter(|_| !stream.awaits_room) {
                        stream.awaits_room =
                            self.poller.change(socket, Token::Lane(slot).bits(), Interest::ReadWrite).is_ok();
                    }
                }
                Outlet::Absent => {}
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
        if self.activity != before || !self.schedule.troubles.is_empty() {
            return false;
        }
        self.nudge_stalled(true);
        self.schedule.summons.withdraw();
        (self.schedule.is_summoning, self.schedule.needs_review) = (false, true);
        self.expect_events();
        true
    }

    /// Takes a stream that stays busy out of the poller, which would otherwise be told of every packet. The
    /// bell rings in its place, so that the service thread still comes if the owner leaves.
    pub(super) fn count_hot_read(&mut self, slot: usize) {
        self.schedule.hot_reads += 1;
        if self.schedule.hot_reads >= BUSY_READS
            && let Outlet::Stream(stream) = &mut self.peers[slot].outlet
            && stream.socket.as_ref().is_some_and(|socket| self.poller.remove(socket).is_ok())
        {
            (self.schedule.is_unwatched, stream.awaits_room) = (true, false);
            self.timers.bell().ring();
        }
    }

    pub(super) fn watch_hot_stream(&mut self) {
        self.schedule.hot_reads = 0;
        let (true, Some(slot)) = (mem::take(&mut self.schedule.is_unwatched), self.schedule.hot_stream)
        else {
            return;
        };
        self.timers.bell().silence();
        if let Outlet::Stream(stream) = &self.peers[slot].outlet
            && let Some(socket) = &stream.socket
            && let Err(cause) = self.poller.add(socket, Token::Lane(slot).bits(), Interest::Read)
        {
            self.report(slot, Trouble::Broken(cause));
        }
    }

    pub(super) fn stop_awaiting_room(&mut self, slot: usize) {
        if let Outlet::Stream(stream) = &mut self.peers[slot].outlet
            && mem::take(&mut stream.awaits_room)
            && let Some(socket) = &stream.socket
        {
            let _ = self.poller.change(socket, Token::Lane(slot).bits(), Interest::Read);
            // Whatever was arranged for this lane must be arranged again.
            self.activity += 1;
        }
    }

    /// Says that the owner, having armed the worker, now sleeps outside the library, or no longer does.
    pub fn set_armed(&mut self, is_armed: bool) {
        self.schedule.is_armed = is_armed;
        self.schedule.needs_review &= !is_armed;
    }

    /// For an owner on its way out.
    #[inline(always)]
    pub fn leave(&mut self) {
        if self.schedule.needs_review {
            self.review_debts();
        }
    }

    #[cold]
    fn review_debts(&mut self) {
        self.schedule.nudging.retain(|&slot| {
            let peer = &mut self.peers[slot];
            peer.listed.nudging = peer.awaits_peer();
            peer.listed.nudging
        });
        let schedule = &mut self.schedule;
        let has_debts = !schedule.pumping.is_empty()
            || !schedule.nudging.is_empty()
            || !schedule.troubles.is_empty()
            || !self.works.is_empty();
        match (has_debts, mem::replace(&mut schedule.is_summoning, has_debts)) {
            (true, false) => schedule.summons.raise(),
            (false, true) => schedule.summons.withdraw(),
            _ => {}
        }
        schedule.needs_review = false;
    }

    /// The service thread's turn. True if the owner sleeps and now has something to see.
    pub fn visit(&mut self, must_leave: impl Fn() -> bool) -> bool {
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
            self.schedule.summons.raise();
            self.schedule.is_summoning = true;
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
                || !self.works.is_empty()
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
