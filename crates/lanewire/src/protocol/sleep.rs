//! Going to sleep, waking sleeping peers, and handing progress over to the service thread.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use super::{Engine, credit::CreditRequest, peer::Peer};
use crate::{
    link::{self, NoHandlers},
    os,
};

/// The longest that the service thread works for one worker before it looks at the others.
const VISIT: Duration = Duration::from_millis(1);
/// A worker checks at most this often for peers that have stopped answering.
const WAKEUP_INTERVAL: Duration = Duration::from_micros(100);

impl Peer {
    /// Whether something here cannot go on until the peer's engine has run.
    fn awaits_peer(&self) -> bool {
        let outbound = &self.outbound;
        outbound.is_blocked
            || self.credits.credit_request == CreditRequest::Sent
            || outbound.open != 0
            || self.rma_initiator.needs_wakeup
            || !outbound.transfers.is_empty()
            || !self.incoming.is_empty()
    }
}

impl Engine {
    #[inline]
    pub(super) fn schedule_wakeup(&mut self, slot: usize) {
        let peer = &mut self.peers[slot];
        if !peer.listed.awaited && peer.awaits_peer() {
            (peer.listed.awaited, peer.listed.checked_at) = (true, u64::MAX);
            self.schedule.awaited.push(slot);
            self.reactor.service.note_work();
        }
    }

    #[inline]
    pub(super) fn wake_peers_if_due(&mut self) {
        if !self.schedule.awaited.is_empty()
            && let now = os::now()
            && now - self.schedule.woken_at >= WAKEUP_INTERVAL
        {
            self.schedule.woken_at = now;
            self.wake_stalled_peers(false);
        }
    }

    /// Wakes the peers whose answer is awaited and whose link has not moved since the last check. Their program may be
    /// computing, and then only a wake-up calls their service thread.
    pub(super) fn wake_stalled_peers(&mut self, is_last_check: bool) {
        self.schedule.awaited.retain(|&slot| {
            let peer = &mut self.peers[slot];
            let frames = peer.link.frames_moved().filter(|_| peer.awaits_peer());
            let has_moved =
                frames.is_some_and(|frames| mem::replace(&mut peer.listed.checked_at, frames) != frames);
            peer.listed.awaited = has_moved && !is_last_check;
            if !peer.listed.awaited {
                frames.inspect(|_| peer.link.wake_peer());
                peer.rma_initiator.needs_wakeup = false;
            }
            peer.listed.awaited
        });
    }

    /// Arranges for the worker's descriptor to become readable when there is work. False if there is some
    /// already. New messages count as work only with `for_frames`.
    pub fn arm(&mut self, for_frames: bool) -> bool {
        self.guarded(|engine| engine.prepare_for_sleep(for_frames))
    }

    fn prepare_for_sleep(&mut self, for_frames: bool) -> bool {
        let (before, for_frames) = (self.reactor.activity, for_frames || !self.tasks.is_empty());
        link::wake_on_input(self);
        self.wake_on_counters();
        self.wake_on_permits();
        self.run_tasks(false);
        if !link::prepare_to_sleep(self, for_frames) {
            return false;
        }
        self.pump_all();
        if self.reactor.activity != before || self.reactor.has_events() {
            return false;
        }
        self.reactor.wake_on_room(&mut self.peers);
        self.wake_stalled_peers(true);
        self.reactor.service.withdraw();
        true
    }

    /// Says that the owner, having armed the worker, now sleeps outside the library, or no longer does.
    pub fn set_armed(&mut self, is_armed: bool) {
        self.schedule.is_armed = is_armed;
        self.reactor.service.needs_review &= !is_armed;
    }

    /// Whether an owner that leaves the library must call [`review_pending_work`](Self::review_pending_work).
    #[inline(always)]
    pub fn needs_review(&self) -> bool {
        self.reactor.service.needs_review
    }

    pub fn review_pending_work(&mut self) {
        self.schedule.awaited.retain(|&slot| {
            let peer = &mut self.peers[slot];
            peer.listed.awaited = peer.awaits_peer();
            peer.listed.awaited
        });
        let has_pending_work = !self.reactor.writers().is_empty()
            || !self.schedule.awaited.is_empty()
            || self.reactor.has_events()
            || !self.tasks.is_empty();
        self.reactor.service.set_needed(has_pending_work);
        self.reactor.service.needs_review = self.is_poisoned;
    }

    /// The service thread's turn. True if the owner sleeps and now has something to see.
    pub fn visit(&mut self, must_leave: impl Fn() -> bool) -> bool {
        // The thread serves other workers too, so a panic ends here. The owner hears of it from its next call.
        let work = || !self.is_poisoned && self.guarded(|engine| engine.work_for_owner(must_leave));
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(true)
    }

    fn work_for_owner(&mut self, must_leave: impl Fn() -> bool) -> bool {
        let (before, start) = (self.reactor.activity, os::now());
        let is_settled = loop {
            let has_moved = self.progress_without_handlers() | self.drain_busy_links();
            if !has_moved && self.arm(self.schedule.is_armed) {
                break true;
            }
            if must_leave() || os::now() - start > VISIT {
                break false;
            }
        };
        if !is_settled {
            self.reactor.service.raise();
        }
        self.reactor.activity != before && mem::take(&mut self.schedule.is_armed)
    }

    /// Reads the polled links that a transfer, a plan or a sleeping owner waits on. Others keep their messages, which the
    /// owner then takes with one copy fewer.
    fn drain_busy_links(&mut self) -> bool {
        let (before, mut at) = (self.reactor.activity, 0);
        while let Some(&slot) = self.reactor.polled_links().get(at) {
            let peer = &self.peers[slot];
            if self.schedule.is_armed
                || !self.tasks.is_empty()
                || peer.awaits_peer()
                || peer.link.session.worker == self.address().worker
            {
                link::drain_polled(self, slot, &mut NoHandlers, None);
            }
            at += 1;
        }
        self.reactor.activity != before
    }
}
