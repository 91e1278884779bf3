//! The handshake on one path, as its dialler sees it.

use std::time::Instant;

use super::{DialName, backoff::Backoff};
use crate::{
    error::ErrorKind,
    os::{mapping::Mapping, poller::Interest, socket::Socket},
    transport::shm,
    wire::handshake::{Card, Commit, Request, Standing, Step},
    wireup::{
        Candidate, Path, Token,
        line::{Fault, Line},
        listeners::unix_name,
        locality,
        noise::{Noise, SharedKey},
        switchboard::Identity,
        terms,
    },
};

/// The end of a handshake that succeeded.
pub type Accepted = (Line, Card, Option<Mapping>, Standing);

pub enum Stage {
    Untried,
    Asking(Line, Instant),
    Answered(Line, Card),
    /// The kernel has refused the shared memory's descriptor for now. The sealed commit is sent again at this time.
    Committing(Line, Card, Vec<u8>, Instant),
    Committed(Line, Card, Option<Mapping>, Instant),
    Failed(Fault),
}

pub struct Attempt {
    pub candidate: Candidate,
    /// The worker that the request asks for, or 0, and the key that goes with that.
    pub credentials: (u64, SharedKey),
    pub stage: Stage,
}

impl Attempt {
    pub fn start(&self, own: &Identity, name: DialName, now: Instant) -> Result<Stage, Fault> {
        let (worker, key) = self.credentials;
        let socket = match self.candidate.path {
            Path::Tcp { from, to } => Socket::dial_tcp(from, to)?,
            _ => Socket::dial_unix(&unix_name(worker))?,
        };
        let mut line = Line::new(own, socket, Noise::new(key, worker, true));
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
            if let Path::Tcp { .. } = self.candidate.path {
                line.socket.watch_handshake(config.peer_timeout)?;
            }
            config.connect_timeout
        };
        Ok(Stage::Asking(line, now + patience))
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Failed(_))
    }
}

pub fn stalled(own: &Identity) -> Fault {
    let waited = own.site.config.connect_timeout;
    let text = format!(
        "its host took the connection, but the process gave no answer in {waited:?} (LANEWIRE_CONNECT_TIMEOUT)"
    );
    Fault::new(ErrorKind::TimedOut, text)
}

pub fn commit_on_network(
    own: &Identity,
    mut line: Line,
    card: Card,
    mut commit: Commit,
    now: Instant,
) -> Result<Stage, Fault> {
    terms::check_network(&own.card, &card)?;
    commit.standing.locality = locality::describe(own.site.host, &line.socket, true);
    line.send_sealed(Step::Commit, &commit.encode())?;
    Ok(Stage::Committed(line, card, None, now + own.site.config.connect_timeout))
}

/// Each try makes the memory anew, so that a dial holds only one descriptor while it waits.
pub fn commit_on_shm(
    own: &Identity,
    line: Line,
    card: Card,
    sealed: Vec<u8>,
    backoff: &mut Backoff,
    now: Instant,
) -> Result<Stage, Fault> {
    let (mapping, file) = Mapping::create(shm::PAIR_LEN)?;
    match line.send(&sealed, Some(&file)) {
        Ok(()) => Ok(Stage::Committed(line, card, Some(mapping), now + own.site.config.connect_timeout)),
        Err(fault) if fault.is_transient => {
            let at = backoff.next_try(own, &fault, now).ok_or(fault)?;
            Ok(Stage::Committing(line, card, sealed, at))
        }
        Err(fault) => Err(fault),
    }
}
