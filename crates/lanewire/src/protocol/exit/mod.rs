//! Delivering completed sends as the process exits.
//!
//! Unlike closing, this says no goodbye, so peers find the process lost, and it waits for no operation that has not
//! completed. An engine with no undelivered sends is not changed at all.

mod buffers;
mod gaps;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Engine,
    outgoing::{Outbound, Outgoing},
};
use crate::{
    error::{Error, ErrorKind},
    link::{self, CloseState, NoHandlers, State},
    message::Endpoint,
    os,
    wire::frame::{Kind, Reason},
};

/// How often peers are asked whether unfinished messages still hold completed ones back.
const ASKING_INTERVAL: Duration = Duration::from_millis(100);

/// What one engine keeps between the turns of an exit.
#[derive(Default)]
pub struct Exit {
    /// The workers of this process, which need no delivery, as they end with it.
    local: Arc<BTreeSet<u64>>,
    /// The peers that have had undelivered sends during this exit.
    awaited_peers: foldhash::HashSet<Endpoint>,
    asked_at: Option<Instant>,
    has_turned: bool,
    losses: Vec<Error>,
}

impl Exit {
    pub fn new(local: Arc<BTreeSet<u64>>) -> Self {
        Self { local, ..Self::default() }
    }
}

impl Outgoing {
    fn is_completed(&self) -> bool {
        self.is_copied() && self.header.kind != Kind::Answer
    }
}

impl Outbound {
    fn holds_completed_sends(&self) -> bool {
        let mut all = self.queue.iter().chain(self.answers.iter()).chain(self.transfers.values());
        self.copied != 0 && all.any(Outgoing::is_completed)
    }
}

impl Engine {
    fn slots(&self) -> Vec<usize> {
        self.peers.iter().map(|(slot, _)| slot).collect()
    }

    /// Whether a completed send would be lost if the process ended now.
    pub fn has_undelivered_sends(&mut self, exit: &mut Exit) -> bool {
        let mut owes = false;
        for slot in self.slots() {
            if !exit.local.contains(&self.peers[slot].link.session.worker) && self.has_undelivered(slot) {
                exit.awaited_peers.insert(self.peers[slot].endpoint);
                owes = true;
            }
        }
        owes
    }

    fn has_undelivered(&mut self, slot: usize) -> bool {
        self.peers[slot].outbound.holds_completed_sends()
            || self.may_lose_written(slot)
            || self.may_leave_gap(slot)
    }

    /// Whether the link holds completed sends that would be lost with this process.
    fn may_lose_written(&mut self, slot: usize) -> bool {
        !self.peers[slot].link.has_handed_over(&mut self.reactor)
    }

    /// Makes the links readable again after a handler has called `exit`.
    ///
    /// # Safety
    /// The calls of this engine that are under way must be in user code, and must never go on.
    #[allow(unsafe_code)]
    pub unsafe fn take_back_inlets(&mut self) {
        for slot in self.slots() {
            // SAFETY: the caller promises the same.
            unsafe { link::take_back_inlet(self, slot) };
        }
    }

    /// A turn that runs no user code. True if anything happened.
    pub fn turn_at_exit(&mut self, exit: &mut Exit) -> bool {
        if !std::mem::replace(&mut exit.has_turned, true) {
            self.let_go_of_raw_buffers(exit);
        }
        link::leave_interrupted_lanes(self);
        let is_time_to_ask = exit.asked_at.is_none_or(|at| os::now() - at >= ASKING_INTERVAL);
        if is_time_to_ask {
            exit.asked_at = Some(os::now());
            for slot in self.slots() {
                self.ask_about_gaps(slot);
                self.decline_announcements(slot);
            }
        }
        self.progress(&mut NoHandlers) | self.progress_without_handlers()
    }

    /// No receive will match these announcements, and their sender may be blocked on them before it receives.
    fn decline_announcements(&mut self, slot: usize) {
        for id in self.peers[slot].incoming.keys().copied().collect::<BTreeSet<_>>() {
            self.decline(slot, id, Reason::Exiting);
        }
    }

    /// Why completed sends have not arrived, once the exit waits no longer.
    pub fn losses(&mut self, exit: &mut Exit) -> Vec<Error> {
        let timeout = self.local.config.close_timeout;
        let late =
            format!("did not take all that was sent to it within {timeout:?} (LANEWIRE_CLOSE_TIMEOUT)");
        for slot in self.slots() {
            let is_undelivered = self.has_undelivered(slot);
            let peer = &mut self.peers[slot];
            let is_of_interest = peer.is_pinned || exit.awaited_peers.contains(&peer.endpoint);
            match &peer.link.session.state {
                _ if exit.local.contains(&peer.link.session.worker) => {}
                // As at a close, a peer that has closed wanted nothing more.
                State::Ended(error) if is_of_interest && error.kind() != ErrorKind::Closed => {
                    exit.losses.extend(std::mem::take(&mut peer.fell_short).then(|| error.clone()));
                }
                _ if is_undelivered => exit.losses.push(peer.error(ErrorKind::TimedOut, &late)),
                _ => {}
            }
        }
        std::mem::take(&mut exit.losses)
    }

    /// For a close just before the exit: ends the sessions that wait only for the peer to answer their goodbye.
    pub fn stop_awaiting_goodbyes(&mut self) {
        for slot in self.slots() {
            let peer = &self.peers[slot];
            if peer.link.session.close_state != CloseState::Open
                && !peer.outbound.has_messages()
                && !self.may_lose_written(slot)
            {
                self.end(slot, self.peers[slot].error(ErrorKind::Closed, "was closed from this side"));
            }
        }
    }
}
