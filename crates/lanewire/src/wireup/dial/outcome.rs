//! What a dial ends in: a connection or a failure, and the reason for each path that was not taken.

use std::mem;

use super::{
    Dial, DialId,
    attempt::{Accepted, Stage},
};
use crate::{
    error::ErrorKind,
    os,
    wireup::{
        Connection, Event, Explanation, Medium, Path, Terms, handshake_socket::HandshakeSocket, locality,
        manager::Identity,
    },
};

impl Dial {
    pub(super) fn connection(
        &mut self,
        own: &Identity,
        chosen: usize,
        (handshake, info, mapping, session_position): Accepted,
    ) -> Option<Connection> {
        let (HandshakeSocket { socket, noise, .. }, candidate) =
            (handshake, self.attempts[chosen].candidate.clone());
        let medium = match candidate.path {
            Path::Tcp { to, .. } => {
                // UDP packets will come from the connected address, which differs from a dialled wildcard or
                // IPv4-mapped one.
                let to = socket.peer_address().unwrap_or(to);
                let ends = (socket.local_address()?.ip(), to);
                let locality = locality::describe(own.local.host, &socket, true);
                let stays_on_host = locality::stays_on_host(locality, session_position.locality);
                let terms = Terms::new(&own.info, &info, ends, noise.secrets()?, stays_on_host);
                Medium::Network(Box::new(terms))
            }
            _ => Medium::Memory(mapping?),
        };
        // No warning if the peer turned out to be on another host, where shm is expected to fail.
        let lost_shm = self.faults().find(|(tried, fault)| tried.path == Path::Shm && !fault.shows_absence());
        if let Some((_, fault)) = lost_shm {
            os::log!(
                warn,
                peer = info.name,
                "{} takes the place of shm: {}",
                candidate.resource.name,
                fault.text
            );
        }
        let explanation = self.success(own, chosen, medium.is_encrypted());
        Some(Connection { socket, medium, is_dialler: true, candidate, info, session_position, explanation })
    }

    fn success(&mut self, own: &Identity, chosen: usize, is_encrypted: bool) -> Explanation {
        let winner = &self.attempts[chosen].candidate;
        let others = self.attempts.iter().enumerate().filter(|&(index, _)| index != chosen);
        let others = others.map(|(index, attempt)| match &attempt.stage {
            Stage::Failed(fault) => attempt.candidate.refused(&fault.text),
            _ if index < chosen => {
                attempt.candidate.refused(format!("it had not answered when {} did", winner.remote))
            }
            _ => attempt
                .candidate
                .refused(format!("{} to {} ranks higher", winner.resource.name, winner.remote)),
        });
        winner.explanation(&own.local, is_encrypted, others.chain(mem::take(&mut self.refusals)).collect())
    }

    pub(super) fn failure(&mut self, name: DialId) -> Event {
        let by_priority = [ErrorKind::Closed, ErrorKind::Incompatible, ErrorKind::Limit, ErrorKind::TimedOut];
        let kind = by_priority.into_iter().find(|&kind| self.faults().any(|(_, fault)| fault.kind == kind));
        let mut refusals: Vec<_> =
            self.faults().map(|(candidate, fault)| candidate.refused(&fault.text)).collect();
        refusals.append(&mut self.refusals);
        Event::Failed {
            name,
            kind: kind.unwrap_or(if self.met_limit { ErrorKind::Limit } else { ErrorKind::Unreachable }),
            has_gone: self.faults().any(|(_, fault)| fault.shows_absence()),
            explanation: Explanation { refusals, ..Explanation::default() },
        }
    }
}
