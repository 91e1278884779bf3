//! Why a call failed, and the exception that says so.

use lanewire::ErrorKind;
use pyo3::{exceptions::PySystemExit, prelude::*};

use crate::{
    buffers::sweep,
    process,
    values::{Endpoint, Status},
};

pub type Result<T> = std::result::Result<T, Fault>;

/// All but `Python` can be made without the GIL. The boxes keep the results of quick calls small.
pub enum Fault {
    Library(lanewire::Error),
    /// A failure of one of the library's kinds that only this module can see.
    Own(Box<(ErrorKind, String)>),
    /// The worker was closed.
    Closed,
    Python(Box<PyErr>),
}

impl Fault {
    #[cold]
    pub fn own(kind: ErrorKind, text: String) -> Self {
        Self::Own(Box::new((kind, lanewire::redact(&text))))
    }

    pub fn invalid(text: impl Into<String>) -> Self {
        Self::own(ErrorKind::InvalidInput, text.into())
    }

    pub fn forked() -> Self {
        let text = "this handle was inherited across a fork; make a new context in the child";
        Self::own(ErrorKind::Forked, text.into())
    }

    pub fn withdrawn() -> Self {
        Self::own(ErrorKind::Cancelled, "the request was withdrawn, as its task was cancelled".into())
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            Self::Library(error) => Self::Library(error.clone()),
            Self::Own(own) => Self::Own(own.clone()),
            Self::Closed => Self::Closed,
            Self::Python(error) => error.clone_ref(py).into(),
        }
    }
}

impl From<lanewire::Error> for Fault {
    fn from(error: lanewire::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Fault {
    #[cold]
    fn from(error: PyErr) -> Self {
        Self::Python(Box::new(error))
    }
}

impl From<Fault> for PyErr {
    #[cold]
    fn from(fault: Fault) -> Self {
        Python::attach(|py| {
            // A call that fails has dropped its leases on the way out.
            sweep(py);
            let made = match fault {
                Fault::Library(error) => exception_of(py, &error),
                Fault::Own(own) => exception(py, own.0, &own.1),
                // It ends a daemon thread without a traceback.
                Fault::Closed if process::is_left_behind() => return PySystemExit::new_err(()),
                Fault::Closed => exception(py, ErrorKind::Closed, "the worker was closed"),
                Fault::Python(error) => return *error,
            };
            made.map_or_else(|error| error, Self::from_value)
        })
    }
}

pub fn exception_of<'py>(py: Python<'py>, error: &lanewire::Error) -> PyResult<Bound<'py, PyAny>> {
    let exception = exception(py, error.kind(), &error.to_string())?;
    exception.setattr("peer", error.peer().map(Endpoint))?;
    exception.setattr("status", error.status().map(Status))?;
    Ok(exception)
}

fn exception<'py>(py: Python<'py>, kind: ErrorKind, text: &str) -> PyResult<Bound<'py, PyAny>> {
    let class = match kind {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Config => "ConfigError",
        ErrorKind::Truncated => "TruncatedError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::Unreachable => "UnreachableError",
        ErrorKind::Incompatible => "IncompatibleError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Rejected => "RejectedError",
        ErrorKind::Denied => "DeniedError",
        ErrorKind::Protocol => "ProtocolError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::Forked => "ForkedError",
        ErrorKind::System => "SystemCallError",
        _ => "Error",
    };
    py.import("lanewire._errors")?.getattr(class)?.call1((text,))
}
