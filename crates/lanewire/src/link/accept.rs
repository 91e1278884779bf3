//! Decides on the connections that peers make to this worker.

use super::{Link, Reactor, State};
use crate::{
    error::ErrorKind,
    wire::{
        address::Address,
        handshake::{Commit, CommitReply, SessionPosition},
    },
    wireup::Connection,
};

/// A connection whose dialler has proved the secret and committed to it.
pub struct Incoming {
    pub(super) handshake: usize,
    pub(super) commit: Box<Commit>,
}

impl Incoming {
    pub fn address(&self) -> &Address {
        &self.commit.info.address
    }

    pub fn session_id(&self) -> u64 {
        self.commit.session_position.session
    }

    /// Whether it came through a listener.
    pub fn is_client(&self) -> bool {
        self.commit.listener_port.is_some()
    }

    /// Whether it joins the other connections of its session, and so may come through any port, also from a client.
    pub fn joins_others(&self) -> bool {
        self.commit.session_position.adds_rail
    }

    /// Whether it belongs to the link's present session.
    pub fn resumes(&self, link: &Link) -> bool {
        link.is_established() && link.session.id == self.session_id()
    }

    /// Refuses the connection if it is stale, or loses against one that this side is making. `known` is the link to
    /// its dialler, if there is one.
    pub fn screen(self, known: Option<&Link>, reactor: &mut Reactor) -> Option<Self> {
        let has_left = reactor.manager.has_left(self.handshake);
        match if has_left { Some(CommitReply::Forgotten) } else { self.refusal(known, reactor) } {
            Some(refusal) => reactor.manager.reject(self.handshake, refusal),
            None => return Some(self),
        }
        None
    }

    fn refusal(&self, known: Option<&Link>, reactor: &Reactor) -> Option<CommitReply> {
        let theirs = &self.commit.session_position;
        let Some(link) = known else { return (theirs.epoch != 0).then_some(CommitReply::Forgotten) };
        let (session, is_same) = (&link.session, self.resumes(link));
        let is_connected = matches!(session.state, State::Connected);
        if matches!(&session.state, State::Ended(error) if error.kind() == ErrorKind::Closed)
            && theirs.epoch != 0
            && session.id == theirs.session
        {
            return Some(CommitReply::ClosedInOrder);
        }
        let is_stale = match link.stream() {
            Some(_) if is_same && theirs.adds_rail => !is_connected,
            Some(_) if is_same => is_connected && theirs.epoch <= session.epoch,
            // The peer accepted this side's connection, but its reply was lost. The dial here will find it again.
            _ if matches!(session.state, State::Dialling) && session.id == theirs.session => true,
            _ if is_same || theirs.epoch != 0 => return Some(CommitReply::Forgotten),
            _ => is_connected,
        };
        // Where both sides have committed, the connection that the lower id dialled wins.
        let is_outranked = link.has_committed(reactor) && reactor.address().worker < self.address().worker;
        (is_stale || is_outranked).then_some(CommitReply::Crossed)
    }

    /// Accepts the connection for a link whose session has its first grant. Gives what [`attach`](super::attach)
    /// needs, or `None` if the dialler has gone meanwhile.
    pub fn admit(self, link: &mut Link, reactor: &mut Reactor) -> Option<(Connection, bool)> {
        let (theirs, joins_others) =
            (self.commit.session_position, self.resumes(link) && self.joins_others());
        let epoch = theirs.epoch.max(1);
        let position = SessionPosition { session: theirs.session, ..link.session_position(epoch) };
        let mut connection = reactor.manager.admit(self.handshake, *self.commit, position)?;
        connection.session_position.epoch = epoch;
        if !joins_others {
            link.stop_dialling(reactor);
        }
        Some((connection, joins_others))
    }
}
