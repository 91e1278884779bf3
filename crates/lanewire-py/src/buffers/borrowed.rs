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
    /// For memory on a GPU, the stream whose work so far comes first.
    stream: Option<usize>,
}

#[pymethods]
impl Borrowed {
    #[new]
    #[pyo3(signature = (owner, address, nbytes, item_size, dtype, stream=None))]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        nbytes: usize,
        item_size: usize,
        dtype: Py<PyAny>,
        stream: Option<usize>,
    ) -> Self {
        Self { owner, address, nbytes, item_size, dtype, stream }
    }
}

impl Borrowed {
    pub(super) fn export(&self, py: Python<'_>) -> PyResult<Export> {
        let export = Export {
            start: std::ptr::with_exposed_provenance_mut(self.address),
            len: self.nbytes,
            item_size: self.item_size,
            strides: None,
            number: None,
            is_read_only: false,
            handle: ExportHandle::Owner(self.owner.clone_ref(py)),
        };
        self.stream.into_iter().try_fold(export, Export::on_device)
    }
}
