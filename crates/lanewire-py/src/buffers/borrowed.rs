//! A tensor's memory as the PyTorch backend lends it.

use pyo3::prelude::*;

use super::export::{Export, ExportHandle};

/// Contiguous memory that `owner` keeps alive. Nothing keeps it in place: as under any backend of PyTorch, the program must not
/// resize it before its operation has ended.
#[pyclass(module = "lanewire._native", frozen)]
pub struct Borrowed {
    owner: Py<PyAny>,
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    item_size: usize,
    #[pyo3(get)]
    dtype: Py<PyAny>,
}

#[pymethods]
impl Borrowed {
    #[new]
    fn new(owner: Py<PyAny>, address: usize, nbytes: usize, item_size: usize, dtype: Py<PyAny>) -> Self {
        Self { owner, address, nbytes, item_size, dtype }
    }
}

impl Borrowed {
    pub(super) fn export(&self, py: Python<'_>) -> Export {
        Export {
            start: std::ptr::with_exposed_provenance_mut(self.address),
            len: self.nbytes,
            item_size: self.item_size,
            strides: None,
            number: None,
            is_read_only: false,
            _handle: ExportHandle::Owner(self.owner.clone_ref(py)),
        }
    }
}
