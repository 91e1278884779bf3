//! The socket of a handshake in progress, and the ways in which a handshake fails.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use super::{manager::Identity, noise::Noise};
use crate::{
    error::ErrorKind,
    os::{
        self,
        fork::Descriptor,
        socket::{Socket, is_congested, would_block},
    },
    wire::{
        Field, Malformed, VERSION, decode, encode,
        handshake::{self, HEAD_LEN, HandshakeStep, Head, Refusal, Request},
    },
};

/// Why a path failed.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: ErrorKind,
    pub text: String,
    pub outlook: RetryOutlook,
    /// Whether the cause is expected to clear by itself, as other connections make progress.
    pub is_transient: bool,
    /// The kind of the system's error behind it, if there is one.
    pub cause: Option<io::ErrorKind>,
}

/// Whether dialling again could succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryOutlook {
    /// The right worker has answered, and no path would change the outcome.
    Final,
    /// The worker is not there, or refuses this side.
    Refused,
    /// The connection was accepted and then dropped, as happens while a process dies.
    Doubtful,
    /// The network may come back.
    Open,
}

impl Fault {
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into(), outlook: RetryOutlook::Refused, is_transient: false, cause: None }
    }

    pub fn conclusive(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self { outlook: RetryOutlook::Final, ..Self::new(kind, text) }
    }

    pub fn hung_up() -> Self {
        io::Error::from(io::ErrorKind::UnexpectedEof).into()
    }

    /// Adds the cause that only a network path can have. A firewall's answer looks like that of a closed port or of a router.
    pub fn on_network(mut self) -> Self {
        use io::ErrorKind::*;
        self.text += match self.cause {
            Some(ConnectionRefused) => ", or a firewall rejects the connection",
            Some(HostUnreachable | NetworkUnreachable) => {
                "; the host is down, or a firewall rejects the connection"
            }
            Some(PermissionDenied) => "; a firewall or a sandbox forbids the connection",
            _ => "",
        };
        self
    }

    /// Whether nothing listens at the path's end, or something other than the worker.
    pub fn shows_absence(&self) -> bool {
        (self.kind, self.outlook) == (ErrorKind::Unreachable, RetryOutlook::Refused)
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind::*;
        let is_in_flight_limit = cause.raw_os_error() == Some(libc::ETOOMANYREFS);
        let (text, outlook) = match cause.kind() {
            ConnectionRefused => ("nothing listens there".into(), RetryOutlook::Refused),
            UnexpectedEof | ConnectionReset | BrokenPipe => {
                ("the other side hung up during the handshake".into(), RetryOutlook::Doubtful)
            }
            // This host has reset it, which says nothing about the peer.
            ConnectionAborted => (os::describe(&cause), RetryOutlook::Doubtful),
            WouldBlock => ("too many connections wait for the peer (net.core.somaxconn)".into(), RetryOutlook::Open),
            _ if is_in_flight_limit => (
                "this user's processes have more descriptors in flight than RLIMIT_NOFILE allows; raise it with `ulimit -n`".into(),
                RetryOutlook::Open,
            ),
            _ => (os::describe(&cause), RetryOutlook::Open),
        };
        let is_limit = is_in_flight_limit
            || os::is_descriptor_limit(&cause)
            || matches!(cause.kind(), FileTooLarge | OutOfMemory);
        let kind = if is_limit { ErrorKind::Limit } else { ErrorKind::Unreachable };
        Self { kind, text, outlook, is_transient: is_congested(&cause), cause: Some(cause.kind()) }
    }
}

impl From<Malformed> for Fault {
    fn from(Malformed(why): Malformed) -> Self {
        Self::new(ErrorKind::Unreachable, format!("something answered, but {why}"))
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Version => Self::new(ErrorKind::Incompatible, "the peer refused this wire version"),
            Refusal::Secret => Self::new(
                ErrorKind::Incompatible,
                "the peer has another secret; give both sides the same LANEWIRE_SECRET, or get its address again",
            ),
            Refusal::OtherWorker => Self::new(ErrorKind::Unreachable, "another worker answered there"),
            Refusal::Limit(text) => Self::new(ErrorKind::Limit, format!("at the peer, {text}")),
            Refusal::Busy(text) => Self { is_transient: true, ..Refusal::Limit(text).into() },
            Refusal::Other(text) => Self::new(ErrorKind::Unreachable, format!("the peer refused: {text}")),
        }
    }
}

pub struct HandshakeSocket {
    pub socket: Socket,
    pub noise: Noise,
    /// The shared memory that came with a commit.
    pub file: Option<io::Result<OwnedFd>>,
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    _counted: Arc<()>,
}

impl HandshakeSocket {
    pub fn new(own: &Identity, socket: Socket, noise: Noise) -> Self {
        let (file, inbound, outbound) = Default::default();
        Self { socket, noise, file, inbound, outbound, _counted: own.handshakes.clone() }
    }

    /// Holds the first message back until the socket has connected.
    pub fn prepare_request(&mut self, worker: u64) -> Result<(), Fault> {
        let noise = self.noise.seal(&[]).and_then(|sealed| sealed.try_into().ok());
        let noise = noise.ok_or(Fault::new(ErrorKind::System, "cannot start the handshake"))?;
        self.outbound = handshake::envelope(HandshakeStep::Request, &encode(&Request { worker, noise }));
        Ok(())
    }

    pub fn is_connecting(&self) -> bool {
        !self.outbound.is_empty()
    }

    pub fn send_prepared(&mut self) -> io::Result<()> {
        match self.socket.write(&self.outbound) {
            Ok(count) => drop(self.outbound.drain(..count)),
            Err(error) if would_block(&error) => {}
            // The other side may have sent a refusal before it hung up, so go on to read.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                self.outbound.clear();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Encrypts the next message. It must be sent before another is sealed, as nonces are implicit.
    pub fn seal(&mut self, step: HandshakeStep, message: &impl Field) -> Result<Vec<u8>, Fault> {
        let sealed = self
            .noise
            .seal(&encode(message))
            .ok_or(Fault::new(ErrorKind::System, "cannot encrypt the handshake"))?;
        Ok(handshake::envelope(step, &sealed))
    }

    /// Each side sends one short message and then waits, so a connected socket always has room for it.
    pub fn send(&self, bytes: &[u8], file: Option<&Descriptor>) -> Result<(), Fault> {
        let written = match file {
            Some(file) => self.socket.write_with_file(bytes, file.as_fd())?,
            None => self.socket.write(bytes)?,
        };
        if written == bytes.len() { Ok(()) } else { Err(io::Error::from(io::ErrorKind::WriteZero).into()) }
    }

    pub fn send_sealed(&mut self, step: HandshakeStep, message: &impl Field) -> Result<(), Fault> {
        let bytes = self.seal(step, message)?;
        self.send(&bytes, None)
    }

    pub fn refuse(&self, refusal: &Refusal) {
        let _ = self.socket.write(&handshake::envelope(HandshakeStep::Refusal, &encode(refusal)));
    }

    /// The body of the next message, once it is complete. It reads no further, as frames may follow.
    pub fn receive(&mut self, expected: HandshakeStep) -> Result<Option<Vec<u8>>, Fault> {
        loop {
            let wanted = match handshake::read_head(&self.inbound)? {
                None => HEAD_LEN,
                Some(Head::OtherVersion(theirs)) => {
                    self.refuse(&Refusal::Version);
                    let text = format!(
                        "the peer speaks wire version {theirs} and this side version {VERSION}; run the same release on both"
                    );
                    return Err(Fault::new(ErrorKind::Incompatible, text));
                }
                Some(Head::Ours { len, .. }) if self.inbound.len() < HEAD_LEN + len => HEAD_LEN + len,
                Some(Head::Ours { step, .. }) => {
                    let body = std::mem::take(&mut self.inbound).split_off(HEAD_LEN);
                    return match step {
                        HandshakeStep::Refusal => Err(decode::<Refusal>(&body)?.into()),
                        _ if step == expected => Ok(Some(body)),
                        _ => Err(Malformed("its handshake is out of order").into()),
                    };
                }
            };
            let mut bytes = vec![0; wanted - self.inbound.len()];
            match self.socket.read_with_file(&mut bytes) {
                Ok((0, _)) => return Err(Fault::hung_up()),
                Ok((count, file)) => {
                    self.inbound.extend_from_slice(&bytes[..count]);
                    self.file = file.or(self.file.take());
                }
                Err(error) if would_block(&error) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub fn receive_sealed<T: Field>(&mut self, expected: HandshakeStep) -> Result<Option<T>, Fault> {
        let Some(sealed) = self.receive(expected)? else { return Ok(None) };
        Ok(Some(decode(&self.noise.open(&sealed).ok_or(Refusal::Secret)?)?))
    }
}
