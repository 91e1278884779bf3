//! Which path is tried when, and which one is committed to.

use std::{
    io, mem,
    time::{Duration, Instant},
};

use super::{
    Dial, DialId,
    attempt::{Accepted, Attempt, Stage, commit_on_network, commit_on_shm, stalled},
};
use crate::{
    error::ErrorKind,
    os::{self, poller::Interest},
    wire::handshake::{Commit, CommitReply, HandshakeStep, PeerInfo, Reply},
    wireup::{
        Candidate, Event, Path, Token,
        handshake_socket::{Fault, RetryOutlook},
        manager::Identity,
        noise::SharedKey,
        select, terms,
    },
};

/// A path's head start over the next.
const STAGGER: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(40);
/// A dial stops retrying once the peer has hung up in this many rounds.
const MAX_HANG_UPS: u32 = 8;

impl Dial {
    fn is_redial(&self) -> bool {
        self.session_position.epoch != 0 && !self.session_position.adds_rail
    }

    pub(in crate::wireup) fn deadline(&self) -> Instant {
        let deadlines = self.attempts.iter().filter_map(|attempt| match attempt.stage {
            Stage::Asking(_, at) | Stage::Committing(.., at) | Stage::Committed(.., at) => Some(at),
            Stage::Untried if self.may_start_more() => Some(self.next_start),
            _ => None,
        });
        deadlines.min().unwrap_or(self.next_start)
    }

    pub(super) fn has_committed(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::Committed(..)))
    }

    /// False after a commit, and during a shm handshake: a connected Unix socket shows that the worker is on
    /// this host, so no slower path is raced against it.
    fn may_start_more(&self) -> bool {
        let holds_off = |attempt: &Attempt| {
            attempt.candidate.path == Path::Shm
                && matches!(attempt.stage, Stage::Asking(..) | Stage::Committing(..))
        };
        !self.has_committed() && !self.attempts.iter().any(holds_off)
    }

    pub(super) fn advance(&mut self, own: &Identity, name: DialId) -> Option<Event> {
        let now = os::now();
        for index in 0..self.attempts.len() {
            let stage = mem::replace(&mut self.attempts[index].stage, Stage::Untried);
            self.attempts[index].stage = match self.poll_attempt(own, name, stage, now) {
                Ok(Ok(stage)) => stage,
                Ok(Err(accepted)) => match self.connection(own, index, accepted) {
                    Some(connection) => {
                        return Some(Event::Connected { name, connection: Box::new(connection) });
                    }
                    None => self.after_fault(own, index, Fault::hung_up(), now),
                },
                Err(fault) => self.after_fault(own, index, fault, now),
            };
        }
        if self.faults().any(|(_, fault)| fault.outlook == RetryOutlook::Final) {
            return Some(self.failure(name));
        }
        self.consider_upgrade(own, now);
        while self.commit_or_start(own, name, now) {}
        if self.attempts.iter().any(Attempt::is_live) || self.retry(own, now) {
            return None;
        }
        Some(self.failure(name))
    }

    /// The stage of a path that has failed. A shm path that will be retried becomes untried again, which
    /// keeps the paths ranked after it from starting.
    fn after_fault(&mut self, own: &Identity, index: usize, fault: Fault, now: Instant) -> Stage {
        let is_shm = self.attempts[index].candidate.path == Path::Shm;
        let again = is_shm.then(|| self.backoff.next_try(own, &fault, now)).flatten();
        self.next_start = again.unwrap_or(now);
        if again.is_some() {
            Stage::Untried
        } else {
            Stage::Failed(if is_shm { fault } else { fault.on_network() })
        }
    }

    /// Advances one attempt by what its socket has received. The inner `Err` is a handshake that has
    /// succeeded.
    fn poll_attempt(
        &mut self,
        own: &Identity,
        name: DialId,
        stage: Stage,
        now: Instant,
    ) -> Result<Result<Stage, Accepted>, Fault> {
        Ok(Ok(match stage {
            Stage::Asking(mut handshake, deadline) if handshake.is_connecting() => {
                handshake.send_prepared()?;
                if !handshake.is_connecting() {
                    own.poller.change(&handshake.socket, Token::Dial(name).bits(), Interest::Read)?;
                    handshake.socket.watch_handshake(own.local.config.peer_timeout);
                    Stage::Asking(handshake, now + own.local.config.connect_timeout)
                } else if now < deadline {
                    Stage::Asking(handshake, deadline)
                } else {
                    let text = "nothing answered in time; a firewall may drop the packets";
                    return Err(io::Error::other(text).into());
                }
            }
            Stage::Asking(mut handshake, deadline) => match handshake.receive_sealed(HandshakeStep::Reply)? {
                Some(reply) => Stage::Answered(handshake, self.check_reply(own, reply)?),
                None if now < deadline => Stage::Asking(handshake, deadline),
                None => return Err(stalled(own)),
            },
            Stage::Answered(handshake, _) | Stage::Committing(handshake, ..)
                if handshake.socket.has_hung_up() =>
            {
                return Err(Fault::hung_up());
            }
            Stage::Committing(handshake, info, sealed, at) if now >= at => {
                commit_on_shm(own, handshake, info, sealed, &mut self.backoff, now)?
            }
            Stage::Committed(mut handshake, info, mapping, deadline) => {
                match handshake.receive_sealed(HandshakeStep::CommitReply)? {
                    Some(CommitReply::Accepted(position)) => {
                        return Ok(Err((handshake, info, mapping, position)));
                    }
                    Some(rejection) => self.on_rejection(own, rejection, now)?,
                    None if now < deadline => Stage::Committed(handshake, info, mapping, deadline),
                    None => return Err(stalled(own)),
                }
            }
            unchanged => unchanged,
        }))
    }

    fn on_rejection(&mut self, own: &Identity, rejection: CommitReply, now: Instant) -> Result<Stage, Fault> {
        Err(match rejection {
            CommitReply::Forgotten => Fault::new(ErrorKind::PeerLost, "the peer has ended this session"),
            CommitReply::ClosedInOrder => {
                Fault::conclusive(ErrorKind::Closed, "the peer has closed this session")
            }
            _ if self.session_position.adds_rail => {
                Fault::new(ErrorKind::Unreachable, "the peer is connecting afresh")
            }
            // Both sides dialled. The peer's own connection should arrive before the next try.
            _ if now < self.started + own.local.config.connect_timeout => {
                self.next_start = now + 5 * RETRY;
                return Ok(Stage::Untried);
            }
            _ => Fault::new(ErrorKind::TimedOut, "the peer holds on to an older connection"),
        })
    }

    fn check_reply(&mut self, own: &Identity, reply: Reply) -> Result<PeerInfo, Fault> {
        if self.expected.is_some_and(|worker| worker != reply.info.address.worker) {
            return Err(Fault::new(
                ErrorKind::Unreachable,
                "a new instance listens there; the old one is gone",
            ));
        }
        terms::check_partition(&own.info, &reply.info)?;
        self.listener_port = self.listener_port.or(reply.listener_port);
        Ok(reply.info)
    }

    /// Adds a shm path if a listener's first reply shows that its worker is on this host.
    fn consider_upgrade(&mut self, own: &Identity, now: Instant) {
        let answer = self.attempts.iter().find_map(|attempt| match &attempt.stage {
            Stage::Answered(_, info) if self.expected.is_none() => Some(info.address.clone()),
            _ => None,
        });
        let Some(address) = answer else { return };
        (self.expected, self.next_start) = (Some(address.worker), now);
        match select::shared_memory(&own.local, &address) {
            Ok(candidate) => {
                let credentials = (address.worker, SharedKey::from_secret(&address.secret));
                self.attempts.insert(0, Attempt { candidate, credentials, stage: Stage::Untried });
            }
            Err(refusal) => self.refusals.push(refusal),
        }
    }

    /// Commits to an answer or starts the next path. True if something changed.
    fn commit_or_start(&mut self, own: &Identity, name: DialId, now: Instant) -> bool {
        if !self.may_start_more() {
            return false;
        }
        let is_ready = |attempt: &Attempt| matches!(attempt.stage, Stage::Answered(..) | Stage::Untried);
        let Some(index) = self.attempts.iter().position(is_ready) else { return false };
        let attempt = &mut self.attempts[index];
        let outcome = match mem::replace(&mut attempt.stage, Stage::Untried) {
            Stage::Answered(mut handshake, info) => {
                let commit = Commit {
                    session_position: self.session_position,
                    listener_port: self.listener_port,
                    info: own.info.clone(),
                };
                self.session_position.epoch =
                    self.session_position.epoch.saturating_add(u32::from(self.session_position.epoch != 0));
                match attempt.candidate.path {
                    Path::Shm => handshake.seal(HandshakeStep::Commit, &commit).and_then(|sealed| {
                        commit_on_shm(own, handshake, info, sealed, &mut self.backoff, now)
                    }),
                    _ => commit_on_network(own, handshake, info, commit, now),
                }
            }
            _ if now < self.next_start => return false,
            _ => attempt.start(own, name, now).inspect(|_| self.next_start = now + STAGGER),
        };
        self.attempts[index].stage = outcome.unwrap_or_else(|fault| self.after_fault(own, index, fault, now));
        true
    }

    pub(super) fn faults(&self) -> impl Iterator<Item = (&Candidate, &Fault)> {
        self.attempts.iter().filter_map(|attempt| match &attempt.stage {
            Stage::Failed(fault) => Some((&attempt.candidate, fault)),
            _ => None,
        })
    }

    /// Called when all paths have failed. Starts another round, and returns true, if one of them may work the
    /// next time.
    fn retry(&mut self, own: &Identity, now: Instant) -> bool {
        let has = |outlook| self.faults().any(|(_, fault)| fault.outlook == outlook);
        let is_worth_it = match (has(RetryOutlook::Refused), has(RetryOutlook::Doubtful)) {
            (true, _) => false,
            (false, true) => self.hang_ups < MAX_HANG_UPS,
            (false, false) => self.is_redial(),
        };
        let hung_up = has(RetryOutlook::Doubtful);
        // If a side was stopped during the first handshake, the time is used up, but a reset still gets one
        // retry.
        let is_first_hang_up = hung_up && self.hang_ups == 0 && self.session_position.epoch == 0;
        let is_late = now + RETRY >= self.started + own.local.config.peer_timeout.mul_f32(0.9);
        if !is_worth_it || (is_late && !is_first_hang_up) {
            return false;
        }
        (self.next_start, self.hang_ups) = (now + RETRY, self.hang_ups + u32::from(hung_up));
        self.attempts.iter_mut().for_each(|attempt| attempt.stage = Stage::Untried);
        true
    }
}
