//! All that a worker keeps for one peer.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{
    Engine,
    active::QueuedMessage,
    announcements::Announcements,
    credit::{Grant, SendCredits},
    incoming::Incoming,
    one_sided::{RmaInitiator, RmaTarget},
    outgoing::Outbound,
    permits::Admission,
    stats::Counters,
};
use crate::{
    error::{Error, ErrorKind, Result},
    link::{CloseState, Link, Route, State},
    memory::Source,
    message::Endpoint,
    wire::{
        frame::{Head, Kind, Mode},
        trace,
    },
};

/// The fields that every small message touches come first.
#[repr(C)]
pub struct Peer {
    pub endpoint: Endpoint,
    /// A message shorter than this may be written at once. It is 0 while anything must go before it.
    pub clear_below: usize,
    pub credits: SendCredits,
    pub grant: Grant,
    pub counters: Counters,
    pub link: Link,
    pub listed: Listed,
    pub rma_initiator: RmaInitiator,
    pub rma_target: RmaTarget,
    pub outbound: Outbound,
    pub incoming: HashMap<u64, Incoming>,
    /// Active messages and replies that could not be handled as they came.
    pub inbox: VecDeque<QueuedMessage>,
    pub queued_taken: usize,
    /// The replies that have joined the inbox since its handlers were last paused.
    pub queued_replies: usize,
    pub admission: Option<Box<Admission>>,
    /// Its announcements that wait here.
    pub announced: Announcements,
    /// The last transfer from it that a receive stopped waiting for, or 0.
    pub stalled_on: u64,
    /// The link's read position when the peer was last pinged.
    pub pinged_at: Option<u64>,
    /// The user asked for this endpoint and has not closed it, so it is kept even once it has ended.
    pub is_pinned: bool,
    /// Whether `connect` has ever given this endpoint.
    pub was_asked_for: bool,
    /// Whether accepted sends were lost when the session ended.
    pub fell_short: bool,
    /// Whether the peer closed without taking a send that had completed.
    pub has_dropped_sends: bool,
    /// The link's position up to which the peer had read when it said goodbye.
    pub taken: u64,
}

impl AsMut<Link> for Peer {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

/// Which of the schedule's lists the peer is on.
#[derive(Default)]
pub struct Listed {
    pub awaited: bool,
    pub inbox: bool,
    pub paused: bool,
    pub has_unread_replies: bool,
    /// The link's count of frames at the last check for peers that must be woken.
    pub checked_at: u64,
}

impl Peer {
    pub fn new(endpoint: Endpoint, route: Route, worker: u64) -> Self {
        Self {
            endpoint,
            clear_below: 0,
            credits: SendCredits::default(),
            grant: Grant::default(),
            counters: Counters::default(),
            link: Link::new(endpoint, route, worker),
            listed: Listed::default(),
            rma_initiator: RmaInitiator::default(),
            rma_target: RmaTarget::default(),
            outbound: Outbound::default(),
            incoming: HashMap::default(),
            inbox: VecDeque::new(),
            queued_taken: 0,
            queued_replies: 0,
            admission: None,
            announced: Announcements::default(),
            stalled_on: 0,
            pinged_at: None,
            is_pinned: false,
            was_asked_for: false,
            fell_short: false,
            has_dropped_sends: false,
            taken: 0,
        }
    }

    #[inline(always)]
    pub fn write(&mut self, kind: Kind, mode: Mode, aux: u32, words: &[u64], payload: Source<'_>) -> bool {
        let head = Head::new(kind, mode, aux);
        let is_written = self.link.write(head, words, payload);
        if is_written {
            trace::sent(self.endpoint, head, words, payload);
        }
        is_written
    }

    /// Enables or disables the fast path, for messages that skip the queue.
    pub fn update_fast_path(&mut self) {
        let is_open = self.link.is_open() && self.link.session.close_state == CloseState::Open;
        self.clear_below = if is_open && self.outbound.is_in_step() {
            self.link.frame_limit().min(self.link.eager_limit()) + 1
        } else {
            0
        };
    }

    pub fn has_ended(&self) -> bool {
        self.link.session.has_ended()
    }

    /// Whether it has ended in a way that may have lost a message. Its endpoint is then never used again.
    pub fn has_failed(&self) -> bool {
        let State::Ended(error) = &self.link.session.state else { return false };
        error.kind() != ErrorKind::Closed || self.has_dropped_sends
    }

    pub fn label(&self) -> String {
        self.link.session.label()
    }

    /// An error whose text is the peer's label and then `what`.
    #[cold]
    pub fn error(&self, kind: ErrorKind, what: &str) -> Error {
        self.link.error(kind, what)
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn slot_of(&self, endpoint: Endpoint) -> Result<usize> {
        match self.peers.get(endpoint.slot()) {
            Some(peer) if peer.endpoint == endpoint => Ok(endpoint.slot()),
            _ => Err(unknown(endpoint)),
        }
    }

    #[cold]
    pub fn timed_out(&self, peer: Endpoint, what: &str) -> Error {
        let Ok(slot) = self.slot_of(peer) else { return Error::new(ErrorKind::TimedOut, what) };
        let state = match self.peers[slot].link.session.state {
            State::Connected if self.peers[slot].announced.is_refused() => {
                "is held back, as too many of its earlier messages wait here (LANEWIRE_UNMATCHED_BUDGET)"
            }
            State::Connected if self.peers[slot].outbound.announced.is_refused() => {
                "has not received too many earlier messages (LANEWIRE_UNMATCHED_BUDGET)"
            }
            State::Connected => "is still connected, but may be busy or stopped",
            State::Resuming(_) => "is being dialled again",
            State::Ended(_) => "is no longer connected",
            State::Idle | State::Dialling => "has not answered the handshake yet",
        };
        Error::new(ErrorKind::TimedOut, format!("{what}; {} {state}", self.peers[slot].label()))
            .with_peer(peer)
    }
}

#[cold]
fn unknown(endpoint: Endpoint) -> Error {
    let text =
        format!("{endpoint:?} is not open on this worker: it ended long ago, or belongs to another worker");
    Error::new(ErrorKind::Closed, text).with_peer(endpoint)
}
