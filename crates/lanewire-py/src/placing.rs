//! Lets the user's function choose where a large active message lands.
//!
//! The library needs the answer on the spot, so this is the only Python that runs under a worker's lock. That is
//! safe, as no thread waits for such a lock with the GIL, and this one is refused every worker meanwhile.

use std::{
    cell::Cell,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use lanewire::Placement;
use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyTuple, PyWeakrefReference},
};

use crate::{
    buffers::{Access, Lease},
    fault::{Fault, Result},
    inbox::{Event, Inbox},
    values::Endpoint,
};

/// Spares all other programs a look at the thread's own flag.
static HAS_CHOSEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_CHOOSING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread runs a chooser, and so holds a worker's lock.
#[inline]
pub fn is_choosing() -> bool {
    HAS_CHOSEN.load(Ordering::Relaxed) && IS_CHOOSING.get()
}

#[inline]
pub fn check_not_choosing() -> Result<()> {
    if is_choosing() {
        return Err(Fault::invalid(
            "a function given to on_large_message cannot use a worker; its handler can",
        ));
    }
    Ok(())
}

/// The user's function. It lies among the worker's callbacks, and the library holds it only weakly, as the
/// garbage collector cannot see there.
#[pyclass(module = "lanewire._native", frozen, weakref)]
pub struct Chooser {
    function: Py<PyAny>,
    /// What it has raised, until that goes on as a handler's exception would. It is locked only with the GIL.
    raised: Mutex<Option<PyErr>>,
}

impl Chooser {
    pub fn new(function: &Bound<'_, PyAny>) -> Self {
        Self { function: function.clone().unbind(), raised: Mutex::default() }
    }

    pub fn raised(&self) -> MutexGuard<'_, Option<PyErr>> {
        self.raised.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, py: Python<'_>, message: &lanewire::LargeMessage<'_>) -> Result<Placement> {
        let (source, nbytes) = (message.source(), message.payload_len());
        let (args, is_refused) = (PyTuple::new(py, message.args())?.unbind(), AtomicBool::new(false));
        let offer = Bound::new(py, LargeMessage { source, args, nbytes, is_refused })?;
        let buffer = self.function.bind(py).call1((&offer,))?;
        if offer.get().is_refused.load(Ordering::Relaxed) {
            return Ok(Placement::refuse());
        }
        if buffer.is_none() {
            return Ok(Placement::allocate());
        }
        let lease = Lease::in_place("a large message", &buffer, Access::Write)?;
        if lease.len() < nbytes {
            return Err(Fault::invalid(format!(
                "a message of {nbytes} bytes was given a buffer of {}, and so was refused",
                lease.len()
            )));
        }
        Ok(Placement::buffer::<u8, _>(lease))
    }
}

#[pymethods]
impl Chooser {
    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.function)
    }
}

/// A message whose chooser has gone, or has raised, is refused.
pub fn choose(
    chooser: &Py<PyWeakrefReference>,
    inbox: &Inbox,
    handler: u16,
    message: &lanewire::LargeMessage<'_>,
) -> Placement {
    HAS_CHOSEN.store(true, Ordering::Relaxed);
    let was_choosing = IS_CHOOSING.replace(true);
    let placement = Python::try_attach(|py| {
        let chooser = chooser.bind(py).upgrade_as::<Chooser>().ok()??;
        let report = |fault: Fault| {
            let error = PyErr::from(fault);
            if chooser.get().raised().is_some() {
                return error.write_unraisable(py, Some(chooser.get().function.bind(py)));
            }
            *chooser.get().raised() = Some(error);
            inbox.push(Event::Raised(handler));
        };
        chooser.get().ask(py, message).map_err(report).ok()
    });
    IS_CHOOSING.set(was_choosing);
    placement.flatten().unwrap_or_else(Placement::refuse)
}

/// An active message of more than 64 KiB, whose payload has not been sent yet.
#[pyclass(module = "lanewire", frozen)]
pub struct LargeMessage {
    source: lanewire::Endpoint,
    /// The arguments.
    #[pyo3(get)]
    args: Py<PyTuple>,
    /// The payload's length in bytes.
    #[pyo3(get)]
    nbytes: usize,
    is_refused: AtomicBool,
}

#[pymethods]
impl LargeMessage {
    /// The sender.
    #[getter]
    fn source(&self) -> Endpoint {
        Endpoint(self.source)
    }

    /// Declines it: the payload is never sent, the handler does not run, and the sender gets `RejectedError`.
    fn refuse(&self) {
        self.is_refused.store(true, Ordering::Relaxed);
    }
}
