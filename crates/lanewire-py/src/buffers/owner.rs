//! Keeps the object that owns a buffer's memory from moving or freeing it.
//!
//! An export of a NumPy array keeps the array's base alive, but does not stop `resize(refcheck=False)`, the sharing
//! of a tensor behind it, or the closing of an `mmap`.

use std::sync::OnceLock;

use pyo3::{
    intern,
    prelude::*,
    types::{PyByteArray, PyBytes, PyMemoryView, PyWeakrefReference},
};

use crate::calls::{call_package, import};

/// The longest chain of views that is followed.
const MAX_VIEWS: usize = 64;

/// An object that keeps the memory at `address` in place while it lives. `None` if an export of `object` is enough,
/// and Python's `False` if nothing can keep the memory in place.
#[inline]
pub fn move_guard(object: &Bound<'_, PyAny>, address: usize) -> PyResult<Option<Py<PyAny>>> {
    if object.is_exact_instance_of::<PyBytes>() || object.is_exact_instance_of::<PyByteArray>() {
        return Ok(None);
    }
    guard_base(object.clone(), address)
}

fn guard_base(mut object: Bound<'_, PyAny>, address: usize) -> PyResult<Option<Py<PyAny>>> {
    static PICKLE_BUFFER: OnceLock<Py<PyAny>> = OnceLock::new();
    let py = object.py();
    for _ in 0..MAX_VIEWS {
        if object.is_instance_of::<PyBytes>() {
            break;
        }
        if object.is_instance_of::<PyByteArray>() || object.is_exact_instance_of::<super::Memory>() {
            return Ok(Some(PyMemoryView::from(&object)?.into_any().unbind()));
        }
        let name =
            if object.is_instance_of::<PyMemoryView>() { intern!(py, "obj") } else { intern!(py, "base") };
        object = match object.getattr_opt(name)? {
            // NumPy resizes no array that has a weak reference.
            Some(base) if base.is_none() => {
                return Ok(PyWeakrefReference::new(&object).ok().map(|weak| weak.into_any().unbind()));
            }
            Some(base) => base,
            None if object.is_exact_instance(import(py, &PICKLE_BUFFER, "pickle", "PickleBuffer")?) => {
                PyMemoryView::from(&object)?.into_any()
            }
            None => return Ok(Some(call_package!(py, _dlpack.guard_owner(&object, address))?.unbind())),
        };
    }
    Ok(None)
}
