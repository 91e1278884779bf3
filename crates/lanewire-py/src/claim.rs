//! The class `Claim`.

use std::sync::Mutex;

use pyo3::{PyTraverseError, PyVisit, prelude::*};

use crate::{
    error::{CallError, Result},
    lock,
    values::Status,
    worker::Worker,
};

/// A message that `Worker.claim` has set aside for `Worker.recv_claimed`. No other receive matches it.
///
/// If the claim is released or dropped, the message returns to its old place.
#[pyclass(module = "lanewire", frozen)]
pub struct Claim {
    worker: Py<Worker>,
    status: lanewire::Status,
    /// `None` once it is used. It is locked only with the GIL.
    claim: Mutex<Option<lanewire::Claim>>,
}

impl Claim {
    pub fn new(worker: &Bound<'_, Worker>, claim: lanewire::Claim) -> Self {
        Self { worker: worker.clone().unbind(), status: claim.status(), claim: Mutex::new(Some(claim)) }
    }

    pub fn take(&self) -> Result<lanewire::Claim> {
        let claim = lock(&self.claim).take();
        claim.ok_or_else(|| CallError::invalid("this claim has been received or released already"))
    }
}

#[pymethods]
impl Claim {
    /// The message's source, tag and length.
    #[getter]
    fn status(&self) -> Status {
        Status(self.status)
    }

    /// Gives the message back, unless it has been received.
    fn release(&self, py: Python<'_>) {
        if self.take().map(drop).is_ok() {
            // A receive may be waiting for it.
            let _ = self.worker.get().shared.progress(py);
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        Python::try_attach(|py| self.release(py));
    }
}
