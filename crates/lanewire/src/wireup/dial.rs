//! The dialling side of the handshake: tries a peer's paths side by side, best first, and commits to one.

use std::{
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    Choice, Connection, Event, Explanation, Medium, Path, Plan, Switchboard, Terms, Token,
    line::{Fault, Line, Prospect},
    listeners::unix_name,
    noise::{Noise, SharedKey},
    select::{self, Candidate},
    switchboard::Identity,
    terms,
};
use crate::{
    error::ErrorKind,
    os::{self, mapping::Mapping, poller::Interest, socket::Socket},
    transport::shm,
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

/// A peer's slot, and 0 for the dial that gives it its first connection or a number for each further rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DialName {
    pub slot: usize,
    pub rail: usize,
}

impl DialName {
    pub fn first(slot: usize) -> Self {
        Self { slot, rail: 0 }
    }
}

#[derive(Clone, Copy)]
pub enum Goal<'a> {
    Worker(&'a Address),
    /// Whoever owns a listener; on a redial, the same worker as before.
    Listener {
        secret: &'a str,
        worker: Option<u64>,
    },
    /// A worker that is connected already. With a secret, also through its listener.
    Rail {
        address: &'a Address,
        secret: Option<&'a str>,
    },
}

/// The end of a handshake that succeeded.
type Accepted = (Line, Card, Option<Mapping>, Standing);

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
    fn start(&self, own: &Identity, name: DialName, now: Instant) -> Result<Stage, Fault> {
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
        own.poller.add(&line.socket, Token::Dial(name).bits(), interest)?;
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
        self.standing.epoch != 0 && !self.standing.adds_rail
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

    fn advance(&mut self, own: &Identity, name: DialName) -> Option<Event> {
        let now = os::now();
        for index in 0..self.attempts.len() {
            let stage = mem::replace(&mut self.attempts[index].stage, Stage::Untried);
            let was_live = !matches!(stage, Stage::Failed(_));
            self.attempts[index].stage = match self.listen(own, name, stage, now) {
                Ok(Ok(stage)) => stage,
                Ok(Err(accepted)) => match self.connection(own, index, accepted) {
                    Some(connection) => {
                        return Some(Event::Connected { name, connection: Box::new(connection) });
                    }
                    None => Stage::Failed(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                },
                Err(fault) => Stage::Failed(fault),
            };
            if was_live && !self.attempts[index].is_live() {
                self.next_start = now;
            }
        }
        if self.faults().any(|(_, fault)| fault.prospect == Prospect::Final) {
            return Some(self.failure(name));
        }
        self.consider_upgrade(own, now);
        while self.act(own, name, now) {}
        if self.attempts.iter().any(Attempt::is_live) || self.retry(own, now) {
            return None;
        }
        Some(self.failure(name))
    }

    /// Reads what one attempt's socket has. The inner `Err` is the end of a handshake that succeeded.
    fn listen(
        &mut self,
        own: &Identity,
        name: DialName,
        stage: Stage,
        now: Instant,
    ) -> Result<Result<Stage, Accepted>, Fault> {
        Ok(Ok(match stage {
            Stage::Asking(mut line, deadline) if line.is_connecting() => {
                line.send_prepared()?;
                if !line.is_connecting() {
                    own.poller.change(&line.socket, Token::Dial(name).bits(), Interest::Read)?;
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
                Some(body) => Stage::Answered(line, self.check_reply(own, Reply::decode(&body)?)?),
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
                            return Ok(Err((line, card, mapping, standing)));
                        }
                        Verdict::Forgotten => {
                            return Err(Fault::new(ErrorKind::PeerLost, "the peer has ended this session"));
                        }
                        Verdict::Crossed if self.standing.adds_rail => {
                            return Err(Fault::new(ErrorKind::Unreachable, "the peer is connecting afresh"));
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

    fn check_reply(&mut self, own: &Identity, reply: Reply) -> Result<Card, Fault> {
        if self.expected.is_some_and(|worker| worker != reply.card.address.worker) {
            return Err(Fault::new(
                ErrorKind::Unreachable,
                "a new instance listens there; the old one is gone",
            ));
        }
        terms::check_partition(&own.card, &reply.card)?;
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
    fn act(&mut self, own: &Identity, name: DialName, now: Instant) -> bool {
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
            _ => attempt.start(own, name, now).inspect(|_| self.next_start = now + STAGGER),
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

    fn connection(
        &mut self,
        own: &Identity,
        chosen: usize,
        (line, card, mapping, standing): Accepted,
    ) -> Option<Connection> {
        let (Line { socket, noise, .. }, candidate) = (line, self.attempts[chosen].candidate.clone());
        let medium = match candidate.path {
            Path::Tcp { to, .. } => {
                // Packets come from the address that the kernel has made of a wildcard or a mapped one.
                let to = socket.peer_address().unwrap_or(to);
                let terms = Terms::new(&own.card, &card, socket.local_address()?.ip(), to, noise.secrets()?);
                Medium::Network(Box::new(terms))
            }
            _ => Medium::Memory(mapping?),
        };
        let explanation = self.success(own, chosen);
        Some(Connection { socket, medium, is_dialler: true, candidate, card, standing, explanation })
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

    fn failure(&mut self, name: DialName) -> Event {
        let telling = [ErrorKind::Incompatible, ErrorKind::Limit, ErrorKind::TimedOut];
        let kind = telling.into_iter().find(|&kind| self.faults().any(|(_, fault)| fault.kind == kind));
        let mut refusals: Vec<_> =
            self.faults().map(|(candidate, fault)| candidate.refused(&fault.text)).collect();
        refusals.append(&mut self.refusals);
        Event::Failed {
            name,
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
        _ => terms::check_network(&own.card, &card).map(|()| (None, None))?,
    };
    line.send_sealed(Step::Commit, &commit.encode(), file.as_ref())?;
    Ok(Stage::Committed(line, card, mapping, now + own.site.config.connect_timeout))
}

impl Switchboard {
    /// Starts to dial. It ends in an event unless it is stopped.
    pub fn dial(&mut self, name: DialName, goal: Goal<'_>, plan: Plan, standing: Standing) {
        let of_worker = |address: &Address| (address.worker, SharedKey::from_secret(&address.secret));
        let of_listener = |secret: &str| (0, SharedKey::from_secret(secret.as_bytes()));
        let expected = match goal {
            Goal::Worker(address) | Goal::Rail { address, .. } => Some(address.worker),
            Goal::Listener { worker, .. } => worker,
        };
        let attempts = plan.candidates.into_iter().map(|candidate| {
            let credentials = match (goal, candidate.path) {
                (Goal::Rail { address, secret: Some(secret) }, Path::Tcp { to, .. })
                    if to.port() != address.port =>
                {
                    of_listener(secret)
                }
                (Goal::Worker(address) | Goal::Rail { address, .. }, _) => of_worker(address),
                (Goal::Listener { secret, .. }, _) => of_listener(secret),
            };
            Attempt { candidate, credentials, stage: Stage::Untried }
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
        self.dials.insert(name, dial);
        self.advance_dial(name);
    }

    /// Stops every dial to a peer.
    pub fn stop_dialling(&mut self, slot: usize) {
        while let Some((&name, _)) = self.dials.range(DialName::first(slot)..DialName::first(slot + 1)).next()
        {
            self.dials.remove(&name);
        }
        self.events.retain(|event| !matches!(event, Event::Connected { name, .. } | Event::Failed { name, .. } if name.slot == slot));
    }

    /// Whether the peer may already have accepted this side's connection.
    pub fn has_committed(&self, slot: usize) -> bool {
        self.dials.get(&DialName::first(slot)).is_some_and(Dial::has_committed)
    }

    pub(super) fn advance_dial(&mut self, name: DialName) {
        let Some(dial) = self.dials.get_mut(&name) else { return };
        let Some(mut event) = dial.advance(&self.own, name) else {
            let deadline = dial.deadline();
            return self.wake_at(deadline);
        };
        let listener_port = self.dials.remove(&name).and_then(|dial| dial.listener_port);
        if let Event::Connected { connection, .. } = &mut event
            && let Medium::Network(terms) = &mut connection.medium
        {
            // A listener's port may be forwarded from another, which is then the way for packets too.
            let told = connection.standing.udp_port;
            let port = if listener_port == Some(told) { terms.remote.port() } else { told };
            terms.allows_udp &= told != 0;
            if let Err(cause) = self.open_flow(terms, 0, Some(SocketAddr::new(terms.remote.ip(), port))) {
                let Fault { kind, text, .. } = cause.into();
                let refusals = vec![connection.candidate.refused(text)];
                event = Event::Failed {
                    name,
                    kind,
                    explanation: Explanation { refusals, ..Explanation::default() },
                };
            }
        }
        self.events.push_back(event);
    }
}
