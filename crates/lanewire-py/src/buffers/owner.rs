//! Keeps the object that owns an array's memory from moving it.
//!
//! An export of a NumPy array keeps its owner alive, but neither `resize(refcheck=False)` nor a tensor behind it
//! looks at exports.

use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyByteArray, PyBytes, PyMemoryView, PyWeakrefReference},
};

/// The longest chain of views that is followed.
const MAX_VIEWS: usize = 64;

/// What holds the memory in place while it lives, if the export does not do so by itself.
pub fn hold(object: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
    static HOLD_TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, mut object) = (object.py(), object.clone());
    for _ in 0..MAX_VIEWS {
        if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>() {
            break;
        }
        let name =
            if object.is_instance_of::<PyMemoryView>() { intern!(py, "obj") } else { intern!(py, "base") };
        object = match object.getattr_opt(name)? {
            // NumPy resizes no array that has a weak reference.
            Some(base) if base.is_none() => {
                return Ok(PyWeakrefReference::new(&object).ok().map(|weak| weak.into_any().unbind()));
            }
            Some(base) => base,
            None => {
                let hold = HOLD_TENSOR.import(py, "lanewire._dlpack", "hold_if_tensor")?.call1((&object,))?;
                return Ok(Some(hold.unbind()));
            }
        };
    }
    Ok(None)
}
