//! Placement callbacks: the functions given to `on_large_message`, which choose a large active message's buffer.
//!
//! The library needs the buffer before its callback returns, so this is the only Python code that runs under a
//! worker's lock. It cannot deadlock: no thread waits for such a lock with the GIL, and this thread may use no worker
//! meanwhile.

use std::{
    cell::Cell,
    sync::{
        Mutex,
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
    buffers::{BufferAccess, HeldBuffer},
    calls::call,
    endpoint::Endpoint,
    error::{CallError, Result, ensure},
    events::{Event, EventQueue},
    lock,
};

/// Whether any placement callback has run. Until then, calls skip the slower thread-local flag.
static ANY_CALLBACK_HAS_RUN: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a placement callback, and so holds a worker's lock.
#[inline]
pub fn is_in_callback() -> bool {
    ANY_CALLBACK_HAS_RUN.load(Ordering::Relaxed) && IS_IN_CALLBACK.get()
}

#[inline]
pub fn check_not_in_callback() -> Result<()> {
    if is_in_callback() {
        return Err(CallError::invalid(
            "a function given to on_large_message cannot use a worker; its handler can",
        ));
    }
    Ok(())
}

/// The user's function. `Worker::callbacks` owns it. The library has only a weak reference, as the garbage collector
/// cannot see references that the library holds.
#[pyclass(module = "lanewire._native", frozen, weakref)]
pub struct PlacementCallback {
    function: Py<PyAny>,
    /// The exception that the function raised, until it is dispatched as a handler's would be. Locked only with the
    /// GIL.
    pub raised: Mutex<Option<PyErr>>,
}

impl PlacementCallback {
    pub fn new(function: &Bound<'_, PyAny>) -> Self {
        Self { function: function.clone().unbind(), raised: Mutex::default() }
    }

    fn call(&self, py: Python<'_>, message: &lanewire::LargeMessage<'_>) -> Result<Placement> {
        let (source, nbytes) = (Endpoint::of(message.source()), message.payload_len());
        let (args, is_refused) = (PyTuple::new(py, message.args())?.unbind(), AtomicBool::new(false));
        let message_object = Bound::new(py, LargeMessage { source, args, nbytes, is_refused })?;
        let buffer = call(self.function.bind(py), (&message_object,))?;
        if message_object.get().is_refused.load(Ordering::Relaxed) {
            return Ok(Placement::refuse());
        }
        if buffer.is_none() {
            return Ok(Placement::allocate());
        }
        let held = HeldBuffer::in_place("a large message", &buffer, BufferAccess::Write)?;
        ensure!(
            held.len() >= nbytes,
            "a message of {nbytes} bytes was given a buffer of {}, and so was refused",
            held.len()
        );
        Ok(Placement::buffer::<u8, _>(held))
    }
}

#[pymethods]
impl PlacementCallback {
    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.function)
    }
}

/// Calls the placement callback. The message is refused if the callback raises, or has been freed.
pub fn place(
    callback: &Py<PyWeakrefReference>,
    events: &EventQueue,
    handler: u16,
    message: &lanewire::LargeMessage<'_>,
) -> Placement {
    ANY_CALLBACK_HAS_RUN.store(true, Ordering::Relaxed);
    let was_in_callback = IS_IN_CALLBACK.replace(true);
    let placement = Python::try_attach(|py| {
        let callback = callback.bind(py).upgrade_as::<PlacementCallback>().ok()??;
        let report = |error: CallError| {
            let error = PyErr::from(error);
            if lock(&callback.get().raised).is_some() {
                return error.write_unraisable(py, Some(callback.get().function.bind(py)));
            }
            *lock(&callback.get().raised) = Some(error);
            events.push(Event::Raised(handler));
        };
        callback.get().call(py, message).map_err(report).ok()
    });
    IS_IN_CALLBACK.set(was_in_callback);
    placement.flatten().unwrap_or_else(Placement::refuse)
}

/// An active message of more than 64 KiB, whose payload has not been sent yet.
#[pyclass(module = "lanewire", frozen)]
pub struct LargeMessage {
    /// The sender.
    #[pyo3(get)]
    source: Endpoint,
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
    /// Declines it: the payload is never sent, the handler does not run, and the sender gets `RejectedError`.
    fn refuse(&self) {
        self.is_refused.store(true, Ordering::Relaxed);
    }
}
