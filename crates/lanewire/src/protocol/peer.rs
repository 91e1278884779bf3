//! All that a worker keeps for one peer.

use std::{collections::VecDeque, net::SocketAddr};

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
    rails::Rails,
    resume::Outage,
    stats::Counters,
    verbs::Verbs,
};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::Source,
    message::Endpoint,
    transport::{Inlet, Outlet, shm},
    wire::{
        address::Address,
        frame::{Head, Kind, Mode},
        trace,
    },
    wireup::Explanation,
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
    pub outlet: Outlet,
    /// Absent also while its frames are being dispatched.
    pub inlet: Option<Box<Inlet>>,
    pub listed: Listed,
    pub frame_limit: usize,
    pub eager_limit: usize,
    pub rma_initiator: RmaInitiator,
    pub service: RmaTarget,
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
    /// How much had come from it when it was last asked for a sign of life.
    pub pinged_at: Option<u64>,
    pub session: Box<Session>,
}

/// Which of the schedule's lists the peer is on.
#[derive(Default)]
pub struct Listed {
    pub hot: bool,
    pub pumping: bool,
    pub nudging: bool,
    pub inbox: bool,
    pub paused: bool,
    pub has_unread_replies: bool,
    pub watched: bool,
    /// The lane's count of frames at the last sweep for idle lanes, and at the last look for stalled ones.
    pub swept_at: u64,
    pub looked_at: u64,
}

pub struct Session {
    pub state: State,
    pub route: Route,
    pub worker: u64,
    pub rank: Option<u32>,
    /// `host:pid`, once the peer has said it.
    pub name: Option<String>,
    pub id: u64,
    /// Counts how often the session was connected afresh. 0 until the first.
    pub epoch: u32,
    pub first_grant: Option<usize>,
    pub is_dialler: bool,
    /// The user asked for this endpoint and has not closed it, so it is kept even once it has ended.
    pub is_pinned: bool,
    /// Whether `connect` has ever given this endpoint.
    pub was_asked_for: bool,
    pub close_state: CloseState,
    /// Whether accepted sends were lost when the session ended.
    pub fell_short: bool,
    /// Whether the peer closed without taking a send that had completed.
    pub has_dropped_sends: bool,
    /// The lane's position up to which the peer had read when it said goodbye.
    pub taken: u64,
    /// The port of a client on this host, which shows whether its process lives.
    pub local_port: Option<SocketAddr>,
    /// The lane of a session that has a ring.
    pub lane: String,
    /// Where the peer's inlet lies, for an exit that begins while that is taken out.
    pub inlet_address: usize,
    pub explanation: Explanation,
    pub rails: Rails,
    pub verbs: Option<Box<Verbs>>,
}

pub enum State {
    Idle,
    Dialling,
    Connected,
    /// The last connection has broken.
    Resuming(Box<Outage>),
    Ended(Error),
}

pub enum Route {
    Address(Address),
    /// A listener, by the name that the user gave and the addresses that this has.
    Host(String, Vec<SocketAddr>),
    /// A client of a listener here, which only it can dial.
    Client,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CloseState {
    Open,
    Delivering,
    Sent,
}

impl Peer {
    pub fn new(endpoint: Endpoint, route: Route, worker: u64) -> Self {
        let session = Session {
            state: State::Idle,
            route,
            worker,
            rank: None,
            name: None,
            id: 0,
            epoch: 0,
            first_grant: None,
            is_dialler: false,
            is_pinned: false,
            was_asked_for: false,
            close_state: CloseState::Open,
            fell_short: false,
            has_dropped_sends: false,
            taken: 0,
            local_port: None,
            lane: String::new(),
            inlet_address: 0,
            explanation: Explanation::default(),
            rails: Rails::default(),
            verbs: None,
        };
        Self {
            endpoint,
            clear_below: 0,
            credits: SendCredits::default(),
            grant: Grant::default(),
            counters: Counters::default(),
            outlet: Outlet::Absent,
            inlet: None,
            listed: Listed::default(),
            frame_limit: 0,
            eager_limit: 0,
            rma_initiator: RmaInitiator::default(),
            service: RmaTarget::default(),
            outbound: Outbound::default(),
            incoming: HashMap::default(),
            inbox: VecDeque::new(),
            queued_taken: 0,
            queued_replies: 0,
            admission: None,
            announced: Announcements::default(),
            stalled_on: 0,
            pinged_at: None,
            session: Box::new(session),
        }
    }

    #[inline(always)]
    pub fn write(&mut self, kind: Kind, mode: Mode, aux: u32, words: &[u64], payload: Source<'_>) -> bool {
        let head = Head::new(kind, mode, aux);
        let is_written = self.outlet.write(head, words, payload);
        if is_written {
            trace::sent(self.endpoint, head, words, payload);
        }
        is_written
    }

    /// Opens or shuts the way for messages that skip the queue.
    pub fn update_fast_path(&mut self) {
        let is_open = !matches!(self.outlet, Outlet::Absent) && self.session.close_state == CloseState::Open;
        self.clear_below = if is_open && self.outbound.is_in_step() {
            self.frame_limit.min(self.eager_limit) + 1
        } else {
            0
        };
    }

    #[inline(always)]
    pub fn ring(&self) -> Option<&shm::Reader> {
        if let Inlet::Ring(ring) = self.inlet.as_deref()? { Some(ring) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.session.state, State::Ended(_))
    }

    /// Whether it has ended in a way that may have lost a message. Its endpoint is then never used again.
    pub fn has_failed(&self) -> bool {
        let State::Ended(error) = &self.session.state else { return false };
        error.kind() != ErrorKind::Closed || self.session.has_dropped_sends
    }

    pub fn label(&self) -> String {
        let Session { route, worker, rank, name, .. } = &*self.session;
        let who = match (rank, route) {
            (_, Route::Host(host, _)) => format!("the server at {host}"),
            (_, Route::Client) => format!("client {worker:016x}"),
            (Some(rank), _) => format!("rank {rank}"),
            (None, _) => format!("worker {worker:016x}"),
        };
        name.as_ref().map_or(who.clone(), |name| format!("{who} ({name})"))
    }

    /// An error whose text is the peer's label and then `what`.
    #[cold]
    pub fn error(&self, kind: ErrorKind, what: &str) -> Error {
        Error::new(kind, format!("{} {what}", self.label())).with_peer(self.endpoint)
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
        let state = match self.peers[slot].session.state {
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
