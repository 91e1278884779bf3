//! The dialling side of the handshake: tries a peer's paths side by side, best first, and commits to one.

use std::{
    io, mem,
    time::{Duration, Instant},
};

use super::{
    Choice, Connection, Event, Explanation, Path, Plan, Switchboard, Token,
    line::{Fault, Line, Prospect},
    listeners::unix_name,
    noise::{Noise, SharedKey},
    select::{self, Candidate},
    switchboard::Identity,
};
use crate::{
    error::ErrorKind,
    os::{self, mapping::Mapping, poller::Interest, socket::Socket},
    transport::{Transport, shm},
    wire::{
        address::Address,
        handshake::{Card, Commit, Reply, Request, Standing, Step, Verdict},
    },
};

/// A path's head start over the next.
const STAGGER: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(40);
/// A worker that is redialled is given up after hanging up this often.
const MAX_HANG_UPS: u32 = 8;

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Worker(&'a Address),
    /// Whoever owns a listener; on a redial, the same worker as before.
    Listener {
        secret: &'a str,
        worker: Option<u64>,
    },
}

enum Stage {
    Untried,
    Asking(Line, Instant),
    Answered(Line, Card),
    Committed(Line, Card, Option<Mapping>, Instant),
    Failed(Fault),
}

struct Attempt {
    candidate: Candidate,
    /// The worker that the request asks for, or 0, and the key that goes with that.
    credentials: (u64, SharedKey),
    stage: Stage,
}

pub struct Dial {
    attempts: Vec<Attempt>,
    refusals: Vec<Choice>,
    met_limit: bool,
    standing: Standing,
    expected: Option<u64>,
    listener_port: Option<u16>,
    started: Instant,
    next_start: Instant,
    hang_ups: u32,
}

impl Attempt {
    fn start(&self, own: &Identity, slot: usize, now: Instant) -> Result<Stage, Fault> {
        let (worker, key) = self.credentials;
        let socket = match self.candidate.path {
            Path::Tcp { from, to } => Socket::dial_tcp(from, to)?,
            _ => Socket::dial_unix(&unix_name(worker))?,
        };
        let mut line = Line::new(socket, Noise::new(key, worker, true));
        let noise =
            line.noise.seal(&[]).ok_or(Fault::new(ErrorKind::System, "cannot start the handshake"))?;
        line.prepare(Step::Request, &Request { worker, noise: &noise }.encode());
        line.send_prepared()?;
        let interest = if line.is_connecting() { Interest::ReadWrite } else { Interest::Read };
        own.poller.add(&line.socket, Token::Dial(slot).bits(), interest)?;
        let config = &own.site.config;
        let patience = if line.is_connecting() {
            config.peer_timeout.min(config.connect_timeout).mul_f32(0.9)
        } else {
            config.connect_timeout
        };
        Ok(Stage::Asking(line, now + patience))
    }

    fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Failed(_))
    }
}

fn stalled(own: &Identity) -> Fault {
    let waited = own.site.config.connect_timeout;
    let text = format!(
        "its host took the connection, but the process gave no answer in {waited:?} (LANEWIRE_CONNECT_TIMEOUT)"
    );
    Fault::new(ErrorKind::TimedOut, text)
}

impl Dial {
    fn is_redial(&self) -> bool {
        self.standing.epoch != 0
    }

    pub(super) fn deadline(&self) -> Instant {
        let deadlines = self.attempts.iter().filter_map(|attempt| match attempt.stage {
            Stage::Asking(_, at) | Stage::Committed(.., at) => Some(at),
            Stage::Untried if self.may_start_more() => Some(self.next_start),
            _ => None,
        });
        deadlines.min().unwrap_or(self.next_start)
    }

    fn has_committed(&self) -> bool {
        self.attempts.iter().any(|attempt| matches!(attempt.stage, Stage::Committed(..)))
    }

    /// A connected Unix socket proves that the worker is there, so nothing slower is tried beside it.
    fn may_start_more(&self) -> bool {
        let holds_off = |attempt: &Attempt| {
            attempt.candidate.path == Path::Shm && matches!(attempt.stage, Stage::Asking(..))
        };
        !self.has_committed() && !self.attempts.iter().any(holds_off)
    }

    fn advance(&mut self, own: &Identity, slot: usize) -> Option<Event> {
        let now = os::now();
        for index in 0..self.attempts.len() {
            let stage = mem::replace(&mut self.attempts[index].stage, Stage::Untried);
            let was_live = !matches!(stage, Stage::Failed(_));
            self.attempts[index].stage = match self.listen(own, slot, stage, now) {
                Ok(Ok(stage)) => stage,
                Ok(Err((socket, card, mapping, standing))) => {
                    let (explanation, resource) =
                        (self.success(own, index), self.attempts[index].candidate.resource.clone());
                    let connection = Connection {
                        socket,
                        mapping,
                        is_dialler: true,
                        resource,
                        card,
                        standing,
                        explanation,
                    };
                    return Some(Event::Connected { slot, connection: Box::new(connection) });
                }
                Err(fault) => Stage::Failed(fault),
            };
            if was_live && !self.attempts[index].is_live() {
                self.next_start = now;
            }
        }
        self.consider_upgrade(own, now);
        while self.act(own, slot, now) {}
        if self.attempts.iter().any(Attempt::is_live) || self.retry(own, now) {
            return None;
        }
        Some(self.failure(slot))
    }

    /// Reads what one attempt's socket has. The inner `Err` is the end of a handshake that succeeded.
    #[expect(clippy::type_complexity)]
    fn listen(
        &mut self,
        own: &Identity,
        slot: usize,
        stage: Stage,
        now: Instant,
    ) -> Result<Result<Stage, (Socket, Card, Option<Mapping>, Standing)>, Fault> {
        Ok(Ok(match stage {
            Stage::Asking(mut line, deadline) if line.is_connecting() => {
                line.send_prepared()?;
                if !line.is_connecting() {
                    own.poller.change(&line.socket, Token::Dial(slot).bits(), Interest::Read)?;
                    Stage::Asking(line, now + own.site.config.connect_timeout)
                } else if now < deadline {
                    Stage::Asking(line, deadline)
                } else {
                    return Err(io::Error::other(
                        "nothing answered in time; a firewall may drop the packets",
                    )
                    .into());
                }
            }
            Stage::Asking(mut line, deadline) => match line.receive_sealed(Step::Reply)? {
                Some(body) => Stage::Answered(line, self.check_reply(Reply::decode(&body)?)?),
                None if now < deadline => Stage::Asking(line, deadline),
                None => return Err(stalled(own)),
            },
            Stage::Answered(line, _) if line.socket.has_hung_up() => {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            Stage::Committed(mut line, card, mapping, deadline) => {
                match line.receive_sealed(Step::Verdict)? {
                    Some(body) => match Verdict::decode(&body)? {
                        Verdict::Accepted(standing) => {
                            return Ok(Err((line.socket, card, mapping, standing)));
                        }
                        Verdict::Forgotten => {
                            return Err(Fault::new(ErrorKind::PeerLost, "the peer has ended this session"));
                        }
                        // The peer's own connection should arrive before the next try.
                        Verdict::Crossed if now < self.started + own.site.config.connect_timeout => {
                            self.next_start = now + 5 * RETRY;
                            Stage::Untried
                        }
                        Verdict::Crossed => {
                            return Err(Fault::new(
                                ErrorKind::TimedOut,
                                "the peer holds on to an older connection",
                            ));
                        }
                    },
                    None if now < deadline => Stage::Committed(line, card, mapping, deadline),
                    None => return Err(stalled(own)),
                }
            }
            unchanged => unchanged,
        }))
    }

    fn check_reply(&mut self, reply: Reply) -> Result<Card, Fault> {
        if self.expected.is_some_and(|worker| worker != reply.card.address.worker) {
            return Err(Fault::new(
                ErrorKind::Unreachable,
                "a new instance listens there; the old one is gone",
            ));
        }
        self.listener_port = self.listener_port.or(reply.listener_port);
        Ok(reply.card)
    }

    /// A listener's first answer tells who is there, and so whether shared memory leads there too.
    fn consider_upgrade(&mut self, own: &Identity, now: Instant) {
        let answer = self.attempts.iter().find_map(|attempt| match &attempt.stage {
            Stage::Answered(_, card) if self.expected.is_none() => Some(card.address.clone()),
            _ => None,
        });
        let Some(address) = answer else { return };
        (self.expected, self.next_start) = (Some(address.worker), now);
        match select::shared_memory(&own.site, &address) {
            Ok(candidate) => {
                let credentials = (address.worker, SharedKey::from_secret(&address.secret));
                self.attempts.insert(0, Attempt { candidate, credentials, stage: Stage::Untried });
            }
            Err(refusal) => self.refusals.push(refusal),
        }
    }

    /// Commits to an answer or starts the next path. True if something changed.
    fn act(&mut self, own: &Identity, slot: usize, now: Instant) -> bool {
        if !self.may_start_more() {
            return false;
        }
        let is_ready = |attempt: &&mut Attempt| matches!(attempt.stage, Stage::Answered(..) | Stage::Untried);
        let mut ready = self.attempts.iter_mut().filter(is_ready);
        let Some(attempt) = ready.next() else { return false };
        let outcome = match mem::replace(&mut attempt.stage, Stage::Untried) {
            Stage::Answered(line, card) => {
                let commit = Commit {
                    standing: self.standing,
                    listener_port: self.listener_port,
                    card: own.card.clone(),
                };
                self.standing.epoch = self.standing.epoch.saturating_add(u32::from(self.standing.epoch != 0));
                commit_to(own, attempt.candidate.path, line, card, &commit, now)
            }
            _ if now < self.next_start => return false,
            _ => attempt.start(own, slot, now).inspect(|_| self.next_start = now + STAGGER),
        };
        attempt.stage = outcome.unwrap_or_else(|fault| {
            self.next_start = now;
            Stage::Failed(fault)
        });
        true
    }

    fn faults(&self) -> impl Iterator<Item = (&Candidate, &Fault)> {
        self.attempts.iter().filter_map(|attempt| match &attempt.stage {
            Stage::Failed(fault) => Some((&attempt.candidate, fault)),
            _ => None,
        })
    }

    /// Starts another round if all paths have failed, but one of them may not the next time.
    fn retry(&mut self, own: &Identity, now: Instant) -> bool {
        let has = |prospect| self.faults().any(|(_, fault)| fault.prospect == prospect);
        let is_worth_it = match (has(Prospect::Hopeless), has(Prospect::Doubtful)) {
            (true, _) => false,
            (false, true) => self.hang_ups < MAX_HANG_UPS,
            (false, false) => self.is_redial(),
        };
        let hung_up = has(Prospect::Doubtful);
        if !is_worth_it || now + RETRY >= self.started + own.site.config.peer_timeout.mul_f32(0.9) {
            return false;
        }
        (self.next_start, self.hang_ups) = (now + RETRY, self.hang_ups + u32::from(hung_up));
        self.attempts.iter_mut().for_each(|attempt| attempt.stage = Stage::Untried);
        true
    }

    fn success(&mut self, own: &Identity, chosen: usize) -> Explanation {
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
        winner.explanation(&own.site, others.chain(mem::take(&mut self.refusals)).collect())
    }

    fn failure(&mut self, slot: usize) -> Event {
        let telling = [ErrorKind::Incompatible, ErrorKind::Limit, ErrorKind::TimedOut];
        let kind = telling.into_iter().find(|&kind| self.faults().any(|(_, fault)| fault.kind == kind));
        let mut refusals: Vec<_> =
            self.faults().map(|(candidate, fault)| candidate.refused(&fault.text)).collect();
        refusals.append(&mut self.refusals);
        Event::Failed {
            slot,
            kind: kind.unwrap_or(if self.met_limit { ErrorKind::Limit } else { ErrorKind::Unreachable }),
            explanation: Explanation { refusals, ..Explanation::default() },
        }
    }
}

fn commit_to(
    own: &Identity,
    path: Path,
    mut line: Line,
    card: Card,
    commit: &Commit,
    now: Instant,
) -> Result<Stage, Fault> {
    let (mapping, file) = match path {
        Path::Shm => Some(Mapping::create(shm::PAIR_LEN)?).unzip(),
        _ if own.site.config.transports.allows(Transport::Tcp) => (None, None),
        _ => return Err(Fault::new(ErrorKind::Unreachable, select::switched_off(&own.site, Transport::Tcp))),
    };
    line.send_sealed(Step::Commit, &commit.encode(), file.as_ref())?;
    Ok(Stage::Committed(line, card, mapping, now + own.site.config.connect_timeout))
}

impl Switchboard {
    /// Starts to dial, under the name `slot`. It ends in an event unless it is stopped.
    pub fn dial(&mut self, slot: usize, goal: Goal<'_>, plan: Plan, standing: Standing) {
        let (credentials, expected) = match goal {
            Goal::Worker(address) => {
                ((address.worker, SharedKey::from_secret(&address.secret)), Some(address.worker))
            }
            Goal::Listener { secret, worker } => ((0, SharedKey::from_secret(secret.as_bytes())), worker),
        };
        let attempts = plan.candidates.into_iter().map(|candidate| Attempt {
            candidate,
            credentials,
            stage: Stage::Untried,
        });
        let (attempts, refusals, now) = (attempts.collect(), plan.refusals, os::now());
        let dial = Dial {
            attempts,
            refusals,
            met_limit: plan.met_limit,
            standing,
            expected,
            listener_port: None,
            started: now,
            next_start: now,
            hang_ups: 0,
        };
        self.dials.insert(slot, dial);
        self.advance_dial(slot);
    }

    pub fn stop_dialling(&mut self, slot: usize) {
        self.dials.remove(&slot);
    }

    /// Whether the peer may already have accepted this side's connection.
    pub fn has_committed(&self, slot: usize) -> bool {
        self.dials.get(&slot).is_some_and(Dial::has_committed)
    }

    pub(super) fn advance_dial(&mut self, slot: usize) {
        let Some(dial) = self.dials.get_mut(&slot) else { return };
        match dial.advance(&self.own, slot) {
            Some(event) => {
                self.dials.remove(&slot);
                self.events.push_back(event);
            }
            None => {
                let deadline = dial.deadline();
                self.wake_at(deadline);
            }
        }
    }
}
