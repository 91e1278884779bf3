//! The handshake on one path, as its dialler sees it.

use std::{
    io,
    time::{Duration, Instant},
};

use super::DialId;
use crate::{
    error::ErrorKind,
    os::{self, mapping::Mapping, poller::Interest, socket::Socket},
    transport::shm,
    wire::handshake::{Commit, HandshakeStep, PeerInfo, SessionPosition},
    wireup::{
        Candidate, Path, Token,
        handshake_socket::{Fault, HandshakeSocket, RetryOutlook},
        listeners::unix_name,
        locality,
        manager::Identity,
        noise::{Noise, SharedKey},
        terms,
    },
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The number of retries after refusals that are not known to be transient. They take about half a second.
const DOUBTFUL_TRIES: u32 = 8;

/// The result of a handshake that succeeded.
pub type Accepted = (HandshakeSocket, PeerInfo, Option<Mapping>, SessionPosition);

/// How far the handshake on one path has come.
pub enum Stage {
    Untried,
    /// Connecting, or waiting for the reply to the request, until this deadline.
    Asking(HandshakeSocket, Instant),
    /// The peer has replied, and this side may commit to the path.
    Answered(HandshakeSocket, PeerInfo),
    /// The kernel has refused the shared memory's descriptor for now. The sealed commit is sent again at this time.
    Committing(HandshakeSocket, PeerInfo, Vec<u8>, Instant),
    /// Waiting for the reply to the commit, until this deadline.
    Committed(HandshakeSocket, PeerInfo, Option<Mapping>, Instant),
    Failed(Fault),
}

pub struct Attempt {
    pub candidate: Candidate,
    /// The worker that the request asks for, or 0, and the key that goes with that.
    pub credentials: (u64, SharedKey),
    pub stage: Stage,
}

impl Attempt {
    pub fn start(&self, own: &Identity, name: DialId, now: Instant) -> Result<Stage, Fault> {
        let (worker, key) = self.credentials;
        let socket = match self.candidate.path {
            Path::Tcp { from, to } => Socket::dial_tcp(from, to)?,
            _ => Socket::dial_unix(&unix_name(worker))?,
        };
        let mut handshake = HandshakeSocket::new(own, socket, Noise::new(key, worker, true));
        handshake.prepare_request(worker)?;
        handshake.send_prepared()?;
        let interest = if handshake.is_connecting() { Interest::ReadWrite } else { Interest::Read };
        own.poller.add(&handshake.socket, Token::Dial(name).bits(), interest)?;
        let config = &own.local.config;
        let time_limit = if handshake.is_connecting() {
            config.peer_timeout.min(config.connect_timeout).mul_f32(0.9)
        } else {
            if let Path::Tcp { .. } = self.candidate.path {
                handshake.socket.watch_handshake(config.peer_timeout);
            }
            config.connect_timeout
        };
        Ok(Stage::Asking(handshake, now + time_limit))
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Failed(_))
    }
}

pub fn stalled(own: &Identity) -> Fault {
    let waited = own.local.config.connect_timeout;
    let text = format!(
        "its host took the connection, but the process gave no answer in {waited:?} (LANEWIRE_CONNECT_TIMEOUT)"
    );
    Fault::new(ErrorKind::TimedOut, text)
}

pub fn commit_on_network(
    own: &Identity,
    mut handshake: HandshakeSocket,
    info: PeerInfo,
    mut commit: Commit,
    now: Instant,
) -> Result<Stage, Fault> {
    terms::check_network(&own.info, &info)?;
    commit.session_position.locality = locality::describe(own.local.host, &handshake.socket, true);
    handshake.send_sealed(HandshakeStep::Commit, &commit)?;
    Ok(Stage::Committed(handshake, info, None, now + own.local.config.connect_timeout))
}

/// Sends the commit with the pair's shared memory. Each try creates that anew, so that a dial holds only one
/// descriptor while it waits.
pub fn commit_on_shm(
    own: &Identity,
    handshake: HandshakeSocket,
    info: PeerInfo,
    sealed: Vec<u8>,
    backoff: &mut Backoff,
    now: Instant,
) -> Result<Stage, Fault> {
    let (mapping, file) = Mapping::create(shm::PAIR_LEN)?;
    match handshake.send(&sealed, Some(&file)) {
        Ok(()) => {
            Ok(Stage::Committed(handshake, info, Some(mapping), now + own.local.config.connect_timeout))
        }
        Err(fault) if fault.is_transient => {
            let at = backoff.next_try(own, &fault, now).ok_or(fault)?;
            Ok(Stage::Committing(handshake, info, sealed, at))
        }
        Err(fault) => Err(fault),
    }
}

/// Exponential backoff for a shm path that was refused. A pair keeps its first lane permanently, so a transient
/// refusal, such as too many descriptors in flight, must not leave it on TCP.
pub struct Backoff {
    pause: Duration,
    doubtful_tries: u32,
    until: Instant,
}

impl Backoff {
    pub fn new(own: &Identity, now: Instant) -> Self {
        // The last tenth is left for committing to a TCP path that has answered, as the peer drops that
        // handshake when the timeout expires.
        let until = now + own.local.config.connect_timeout.mul_f32(0.9);
        Self { pause: FIRST_PAUSE, doubtful_tries: 0, until }
    }

    /// `None` if the path is to be given up.
    pub fn next_try(&mut self, own: &Identity, fault: &Fault, now: Instant) -> Option<Instant> {
        // The limit on file size does not pass, unlike a shortage of descriptors.
        let is_limit = fault.kind == ErrorKind::Limit && fault.cause != Some(io::ErrorKind::FileTooLarge);
        let may_retry = if fault.is_transient || (is_limit && own.has_many_handshakes()) {
            true
        } else {
            self.doubtful_tries += 1;
            (is_limit || fault.outlook == RetryOutlook::Doubtful) && self.doubtful_tries <= DOUBTFUL_TRIES
        };
        if !may_retry || now >= self.until {
            return None;
        }
        // Jitter keeps dials that were refused together from retrying together.
        let [jitter] = os::random().unwrap_or([0]);
        let at = now + self.pause / 2 + self.pause * u32::from(jitter) / 256;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Some(at.min(self.until))
    }
}
