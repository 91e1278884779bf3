//! Exposes memory that Rust owns to Python.
#![allow(unsafe_code)]

use std::ffi::c_int;

use lanewire::{MessageBuffer, Payload};
use pyo3::{ffi, prelude::*, types::PyMemoryView};

use super::{BufferAccess, HeldBuffer, release_dropped};

/// The exporter behind the memoryview of a payload, a message buffer or a region.
#[pyclass(module = "lanewire._native", frozen)]
pub struct Memory {
    start: *mut u8,
    len: usize,
    is_writable: bool,
    owner: Option<Box<dyn Send + Sync>>,
}

// SAFETY: the pointer is only handed on, and its memory belongs to no thread.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// # Safety
    /// The bytes must stay in place for as long as `owner` lives, and be writable if that is said.
    pub unsafe fn view(
        py: Python<'_>,
        (start, len): (*mut u8, usize),
        is_writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> PyResult<Py<PyAny>> {
        let memory = Bound::new(py, Self { start, len, is_writable, owner: Some(Box::new(owner)) })?;
        Ok(PyMemoryView::from(&memory)?.into_any().unbind())
    }

    pub fn of_payload(py: Python<'_>, mut payload: Payload) -> PyResult<Py<PyAny>> {
        // SAFETY: a payload's bytes lie on the heap, and do not move with it.
        unsafe { Self::view(py, (payload.as_mut_ptr(), payload.len()), true, payload) }
    }

    pub fn of_message_buffer(py: Python<'_>, buffer: MessageBuffer) -> PyResult<Py<PyAny>> {
        // SAFETY: a message buffer keeps its bytes in place, also in a forked child.
        unsafe { Self::view(py, (buffer.as_ptr(), buffer.len()), true, buffer) }
    }

    /// A view of the first `len` bytes of a buffer.
    pub fn of_buffer(py: Python<'_>, held: HeldBuffer, len: usize) -> PyResult<Py<PyAny>> {
        // SAFETY: a `HeldBuffer` keeps its bytes in place.
        unsafe { Self::view(py, (held.start(), len.min(held.len())), !held.is_read_only(), held) }
    }
}

/// A memoryview of a contiguous buffer's bytes, for one that has only DLPack.
#[pyfunction]
pub fn memory_of(buffer: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    Memory::of_buffer(buffer.py(), HeldBuffer::contiguous(buffer, BufferAccess::Read)?, usize::MAX)
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let &Self { start, len, is_writable, .. } = slf.get();
        // SAFETY: Python gives a view to fill, which then holds this object, and so the bytes.
        let code = unsafe {
            ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start.cast(), len as _, (!is_writable).into(), flags)
        };
        if code == 0 { Ok(()) } else { Err(PyErr::fetch(slf.py())) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.owner = None;
        Python::try_attach(release_dropped);
    }
}
