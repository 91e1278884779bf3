//! The errors of calls, and their conversion to Python's exceptions.

use std::sync::Arc;

use lanewire::{ErrorKind, Failed};
use pyo3::{exceptions::PySystemExit, prelude::*};

use crate::{buffers::release_dropped, endpoint::Endpoint, process, values::Status};

pub type Result<T> = std::result::Result<T, CallError>;

/// Every variant but `Python` can be made without the GIL. The boxes keep `Result` small on the fast path.
#[derive(Clone)]
pub enum CallError {
    Library(lanewire::Error),
    /// An error that these bindings detect themselves, with one of the library's kinds.
    Binding(Box<(ErrorKind, String)>),
    /// The worker was closed.
    Closed,
    Python(Arc<PyErr>),
}

impl CallError {
    #[cold]
    pub fn new(kind: ErrorKind, text: String) -> Self {
        Self::Binding(Box::new((kind, lanewire::redact(&text))))
    }

    pub fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text.into())
    }
}

/// Returns an `InvalidInput` error with the formatted text, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::error::CallError::invalid(format!($($text)+)));
        }
    };
}
pub(crate) use ensure;

impl From<lanewire::Error> for CallError {
    fn from(error: lanewire::Error) -> Self {
        Self::Library(error)
    }
}

impl<B> From<Failed<B>> for CallError {
    fn from(failed: Failed<B>) -> Self {
        Self::Library(failed.error)
    }
}

impl From<PyErr> for CallError {
    #[cold]
    fn from(error: PyErr) -> Self {
        Self::Python(Arc::new(error))
    }
}

impl From<CallError> for PyErr {
    #[cold]
    fn from(error: CallError) -> Self {
        Python::attach(|py| {
            // The failed call has dropped its buffers while it returned.
            release_dropped(py);
            let made = match error {
                CallError::Library(error) => exception_of(py, &error),
                CallError::Binding(binding) => exception(py, binding.0, &binding.1),
                // `SystemExit` ends a daemon thread without a traceback.
                CallError::Closed if process::is_daemon_at_exit() => return PySystemExit::new_err(()),
                CallError::Closed => exception(py, ErrorKind::Closed, "the worker was closed"),
                CallError::Python(error) => {
                    return Arc::try_unwrap(error).unwrap_or_else(|kept| kept.clone_ref(py));
                }
            };
            made.map_or_else(|error| error, Self::from_value)
        })
    }
}

pub fn exception_of<'py>(py: Python<'py>, error: &lanewire::Error) -> PyResult<Bound<'py, PyAny>> {
    let exception = exception(py, error.kind(), &error.to_string())?;
    exception.setattr("peer", error.peer().map(Endpoint::of))?;
    exception.setattr("rank", error.rank())?;
    exception.setattr("status", error.status().map(Status))?;
    Ok(exception)
}

fn exception<'py>(py: Python<'py>, kind: ErrorKind, text: &str) -> PyResult<Bound<'py, PyAny>> {
    // Each class is named after its kind. `SystemError` is a built-in exception's name.
    let class = if kind == ErrorKind::System { "SystemCallError".into() } else { format!("{kind:?}Error") };
    let module = py.import("lanewire._errors")?;
    module.getattr(class).or_else(|_| module.getattr("Error"))?.call1((text,))
}
