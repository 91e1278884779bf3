//! Who a link leads to, and where its session stands.

use std::net::SocketAddr;

use super::{Link, single_copy::SingleCopy, stream::Outage};
use crate::{error::Error, wire::address::Address, wireup::Explanation};

#[derive(Default)]
pub(super) struct Session {
    pub state: State,
    pub route: Route,
    pub worker: u64,
    pub rank: Option<u32>,
    pub close_state: CloseState,
    /// The credit that this side grants in the handshake.
    pub first_grant: Option<usize>,
    pub id: u64,
    /// `host:pid`, once the peer has said it.
    pub name: Option<String>,
    /// Counts how often the session was connected afresh. 0 until the first time.
    pub epoch: u32,
    pub is_dialler: bool,
    /// The port of a client on this host, which shows whether its process lives.
    pub local_port: Option<SocketAddr>,
    /// The other end of the session's latest TCP connection that was no further rail.
    pub remote: Option<SocketAddr>,
    /// The name of the resource that the link was opened on.
    pub lane: String,
    /// Where the link's inlet lies, for an exit that begins while the inlet is taken out.
    pub inlet_address: usize,
    pub explanation: Explanation,
    pub single_copy: Option<Box<SingleCopy>>,
}

#[derive(Default)]
pub(super) enum State {
    #[default]
    Idle,
    Dialling,
    Connected,
    /// The last connection has broken.
    Resuming(Box<Outage>),
    Ended(Error),
}

#[derive(Default)]
pub enum Route {
    Address(Address),
    /// A listener, by the name that the user gave and the addresses that this has.
    Host(String, Vec<SocketAddr>),
    /// A client of a listener here, which only it can dial.
    #[default]
    Client,
}

/// How far this side has come in closing the session.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CloseState {
    #[default]
    Open,
    /// Accepted messages still go out, and no new ones are taken.
    Delivering,
    GoodbyeSent,
}

impl Link {
    /// Whether the peer has been reached, and the session has not ended since.
    pub fn is_established(&self) -> bool {
        self.session.epoch != 0
    }

    /// Names the peer in errors and logs.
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

    /// The peer's worker id, or 0 for a listener that has not answered yet.
    pub fn worker(&self) -> u64 {
        self.session.worker
    }

    /// A ring has no socket address, so it gives the one that was dialled, or else the peer's own port.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        let dialled = if let Route::Host(_, all) = &self.session.route { all.first() } else { None };
        self.session.remote.or(dialled.copied()).or(self.session.local_port)
    }

    pub fn rank(&self) -> Option<u32> {
        self.session.rank
    }

    /// `None` keeps the rank that is known.
    pub fn set_rank(&mut self, rank: Option<u32>) {
        self.session.rank = rank.or(self.session.rank);
    }

    /// The id of the session, if the peer is a client of a listener here.
    pub fn client_session(&self) -> Option<u64> {
        matches!(self.session.route, Route::Client).then_some(self.session.id)
    }

    /// Lets a link without a session connect to this address on first use.
    pub fn set_address(&mut self, address: &Address) {
        if self.is_idle() || self.has_ended() {
            (self.session.state, self.session.route) = (State::Idle, Route::Address(address.clone()));
        }
    }

    /// Sets the credit that this side grants in the handshake, unless the session has its grant already.
    pub fn grant_once(&mut self, credit: impl FnOnce() -> usize) {
        self.session.first_grant.get_or_insert_with(credit);
    }

    /// Whether its connection has not been started.
    pub fn is_idle(&self) -> bool {
        matches!(self.session.state, State::Idle)
    }

    pub fn cause_of_end(&self) -> Option<&Error> {
        if let State::Ended(error) = &self.session.state { Some(error) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        self.cause_of_end().is_some()
    }

    /// What the peer is doing instead, if it is not connected.
    pub fn describe_outage(&self) -> Option<&'static str> {
        match self.session.state {
            State::Connected => None,
            State::Resuming(_) => Some("is being dialled again"),
            State::Ended(_) => Some("is no longer connected"),
            State::Idle | State::Dialling => Some("has not answered the handshake yet"),
        }
    }

    pub fn begin_close(&mut self) {
        self.session.close_state = CloseState::Delivering;
    }

    pub fn is_closing(&self) -> bool {
        self.session.close_state != CloseState::Open
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.session.close_state == CloseState::GoodbyeSent
    }
}
