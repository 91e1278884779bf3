//! The one error type, and the kinds that say whose fault it is.

use std::{fmt, io, sync::Arc};

use crate::{
    message::{Endpoint, Status},
    redaction::{impl_format, redact},
};

/// The result of a Lanewire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. Its text names the peer, the cause and, where there is one, the remedy.
#[derive(Clone)]
pub struct Error(Arc<Details>);

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller passed an invalid argument.
    InvalidInput,
    /// A setting is wrong or missing.
    Config,
    /// The message was longer than the buffer. [`Error::status`] gives its full length.
    Truncated,
    /// The operation was cancelled. It had no effect, except for the steps that a plan or a collective had taken.
    Cancelled,
    /// The deadline passed. The peer may be alive, and a send may have been delivered.
    TimedOut,
    /// No allowed path leads to the peer.
    Unreachable,
    /// The peer has a different secret or wire version, or the two partitions do not allow the connection.
    Incompatible,
    /// The peer died, or the network to it went silent.
    PeerLost,
    /// One side closed the endpoint in good order.
    Closed,
    /// The peer declined this one operation. The connection remains usable.
    Rejected,
    /// The peer refused a put, a get or an atomic: the key is stale or lacks the right, or the bytes are out
    /// of its range or misaligned.
    Denied,
    /// The peer violated the protocol and was disconnected.
    Protocol,
    /// A limit on memory or descriptors was reached.
    Limit,
    /// The handle belongs to the process that this one was forked from.
    Forked,
    /// A system call failed, or a call of a GPU's driver.
    System,
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    peer: Option<Endpoint>,
    rank: Option<u32>,
    status: Option<Status>,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer that the failure concerns, if there is one.
    pub fn peer(&self) -> Option<Endpoint> {
        self.0.peer
    }

    /// That peer's rank in its job, if it has one.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank.map(|rank| rank as usize)
    }

    /// For a truncated receive, the message's source, tag and full length.
    pub fn status(&self) -> Option<Status> {
        self.0.status
    }

    /// Redacts credentials from the text, which may quote anything that a caller, a setting or a launcher
    /// supplied.
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, text: redact(&text.into()), peer: None, rank: None, status: None }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        Self::new(
            ErrorKind::Forked,
            "this handle was inherited across a fork; make a new context in the child",
        )
    }

    #[cold]
    pub(crate) fn system(doing: &str, cause: &io::Error) -> Self {
        let is_limit = crate::os::is_descriptor_limit(cause) || cause.kind() == io::ErrorKind::OutOfMemory;
        let kind = if is_limit { ErrorKind::Limit } else { ErrorKind::System };
        Self::new(kind, format!("cannot {doing}: {}", crate::os::describe(cause)))
    }

    #[cold]
    pub(crate) fn device(cause: &io::Error) -> Self {
        Self::system("copy device memory", cause)
    }

    pub(crate) fn with_peer(mut self, peer: Endpoint) -> Self {
        Arc::make_mut(&mut self.0).peer = Some(peer);
        self
    }

    pub(crate) fn with_rank(mut self, rank: Option<u32>) -> Self {
        if self.0.rank != rank {
            Arc::make_mut(&mut self.0).rank = rank;
        }
        self
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        Arc::make_mut(&mut self.0).status = Some(status);
        self
    }
}

/// Checks a caller's argument. Unless the condition holds, it returns an [`InvalidInput`](ErrorKind::InvalidInput)
/// error, whose text is formatted as by `format!`.
macro_rules! ensure {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::error::Error::invalid(format!($($text)+)));
        }
    };
}
pub(crate) use ensure;

impl_format!(Display for Error, |self| "{}", self.0.text);

// `main` prints its error with `Debug`, so that form must read well too.
impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // One write, as standard error is unbuffered and other ranks write to it too.
        out.write_str(&format!("{:?}: {}", self.0.kind, self.0.text))
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Config => io::ErrorKind::InvalidInput,
            ErrorKind::Truncated | ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::Denied => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Incompatible => io::ErrorKind::ConnectionRefused,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
