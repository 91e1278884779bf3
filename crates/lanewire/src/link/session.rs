//! Who a link leads to, and where its session stands.

use std::net::SocketAddr;

use super::stream::Outage;
use crate::{error::Error, wire::address::Address, wireup::Explanation};

pub struct Session {
    pub state: State,
    pub route: Route,
    pub worker: u64,
    pub rank: Option<u32>,
    pub close_state: CloseState,
    /// The credit that this side grants in the handshake.
    pub first_grant: Option<usize>,
    pub(super) id: u64,
    /// `host:pid`, once the peer has said it.
    pub(super) name: Option<String>,
    /// Counts how often the session was connected afresh. 0 until the first time.
    pub(super) epoch: u32,
    pub(super) is_dialler: bool,
    /// The port of a client on this host, which shows whether its process lives.
    pub(super) local_port: Option<SocketAddr>,
    /// The name of the resource that the link was opened on.
    pub(super) lane: String,
    /// Where the link's inlet lies, for an exit that begins while the inlet is taken out.
    pub(super) inlet_address: usize,
    pub(super) explanation: Explanation,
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

/// How far this side has come in closing the session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CloseState {
    Open,
    /// Accepted messages still go out, and no new ones are taken.
    Delivering,
    GoodbyeSent,
}

impl Session {
    pub(super) fn new(route: Route, worker: u64) -> Self {
        Self {
            state: State::Idle,
            route,
            worker,
            rank: None,
            close_state: CloseState::Open,
            first_grant: None,
            id: 0,
            name: None,
            epoch: 0,
            is_dialler: false,
            local_port: None,
            lane: String::new(),
            inlet_address: 0,
            explanation: Explanation::default(),
        }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether the peer has been reached, and the session has not ended since.
    pub fn is_established(&self) -> bool {
        self.epoch != 0
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    /// Names the peer in errors and logs.
    pub fn label(&self) -> String {
        let Self { route, worker, rank, name, .. } = self;
        let who = match (rank, route) {
            (_, Route::Host(host, _)) => format!("the server at {host}"),
            (_, Route::Client) => format!("client {worker:016x}"),
            (Some(rank), _) => format!("rank {rank}"),
            (None, _) => format!("worker {worker:016x}"),
        };
        name.as_ref().map_or(who.clone(), |name| format!("{who} ({name})"))
    }
}
