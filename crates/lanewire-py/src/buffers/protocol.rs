//! Gets an object's memory through the buffer protocol.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int},
    slice,
};

use lanewire::NumberType;
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    ffi, intern,
    prelude::*,
    types::{PyByteArray, PyBytes, PyMemoryView},
};

use super::{
    export::{Export, ExportHandle, NumberKind},
    strides::Strides,
};
use crate::calls::call_package;

/// Keeps its object from being freed or resized. Dropping it needs the GIL.
pub struct View(ffi::Py_buffer);

impl Drop for View {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this releases it once, with the GIL. The protocol allows a copy in place of the original.
        unsafe { ffi::PyBuffer_Release(&raw mut self.0) };
    }
}

/// `None` if the object lacks the protocol.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn export(object: &Bound<'_, PyAny>) -> Option<PyResult<Export>> {
    // SAFETY: the object lives, and this thread has the GIL.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return None;
    }
    Some(match get_buffer(object, ffi::PyBUF_STRIDES | ffi::PyBUF_FORMAT) {
        Err(error) => get_buffer_without_format(object, error),
        export => export,
    })
}

/// NumPy has no format string for dates, nor for added types such as bfloat16, so this asks without one.
#[cold]
fn get_buffer_without_format(object: &Bound<'_, PyAny>, error: PyErr) -> PyResult<Export> {
    match has_objects(object) {
        Some(false) => narrow_to_fields(object, get_buffer(object, ffi::PyBUF_STRIDES)?),
        Some(true) => Err(holds_objects()),
        None => Err(error),
    }
}

/// A NumPy array's `dtype.hasobject`. `None` for other objects.
#[cold]
pub fn has_objects(object: &Bound<'_, PyAny>) -> Option<bool> {
    object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy()).ok()
}

#[cold]
fn holds_objects() -> PyErr {
    PyTypeError::new_err(
        "this buffer holds pointers to Python objects, which mean nothing elsewhere; pickle it",
    )
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn get_buffer(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Export> {
    let mut view = ffi::Py_buffer::new();
    // SAFETY: the object lives, this thread has the GIL, and the view is writable.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut view, flags) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    let (start, len, item_size) = (view.buf.cast(), view.len as usize, view.itemsize as usize);
    // SAFETY: the exporter has filled the view, which must be read before it moves, as it may point into
    // itself. One that is not contiguous has a count and a stride for each dimension.
    let (format, strides) = unsafe {
        let strides = (ffi::PyBuffer_IsContiguous(&raw const view, b'C' as _) == 0).then(|| {
            let [counts, strides] =
                [view.shape, view.strides].map(|list| slice::from_raw_parts(list, view.ndim as usize));
            Strides::new(item_size, counts.iter().map(|&count| count as usize).zip(strides.iter().copied()))
        });
        ((!view.format.is_null()).then(|| CStr::from_ptr(view.format).to_bytes()), strides.flatten())
    };
    let number = format.and_then(|format| number_of(format, item_size));
    let has_pointers = number.is_none() && format.is_some_and(format_has_objects);
    let is_record = number.is_none() && format.is_some_and(|format| format.starts_with(b"T{"));
    // SAFETY: the view keeps its exporter alive. For a `PickleBuffer`, that is the object inside it.
    let exporter = unsafe { Borrowed::from_ptr_or_opt(object.py(), view.obj) };
    let (is_read_only, handle) = (view.readonly != 0, ExportHandle::View(View(view)));
    if has_pointers
        || is_record && call_package!(object.py(), _records.has_hidden_objects(object))?.is_truthy()?
    {
        return Err(holds_objects());
    }
    let export = Export { start, len, item_size, strides, number, is_read_only, handle };
    let memoryview =
        exporter.filter(|exporter| item_size == 1 && exporter.is_exact_instance_of::<PyMemoryView>());
    if is_record || memoryview.map_or(Ok(false), |view| is_cast_of_fields(&view))? {
        return narrow_to_fields(object, export);
    }
    Ok(export)
}

/// For a memoryview of bytes. `cast("B")` and `PickleBuffer.raw` hide the format of the array behind it, so this
/// exports that array too.
#[inline(never)]
fn is_cast_of_fields(memoryview: &Bound<'_, PyAny>) -> PyResult<bool> {
    let object = memoryview.getattr(intern!(memoryview.py(), "obj"))?;
    if object.is_exact_instance_of::<PyBytes>() || object.is_exact_instance_of::<PyByteArray>() {
        return Ok(false);
    }
    let original = export(&object).transpose()?;
    Ok(original.and_then(|original| original.strides).is_some_and(|strides| strides.has_fields()))
}

/// A NumPy view of some fields exports whole records, though the other fields are not its own.
#[cold]
fn narrow_to_fields(object: &Bound<'_, PyAny>, mut export: Export) -> PyResult<Export> {
    let fields: Option<(usize, Vec<(usize, usize)>)> =
        call_package!(object.py(), _records.fields_of(object))?.extract()?;
    if let Some((record, runs)) = fields.filter(|_| export.len != 0) {
        let strides = Strides::of_fields(export.strides.take(), export.len, record, runs);
        export.strides = Some(
            strides.ok_or_else(|| PyBufferError::new_err("this array's dtype does not fit its buffer"))?,
        );
    }
    Ok(export)
}

#[inline]
fn number_of(format: &[u8], size: usize) -> Option<NumberType> {
    const OWN_ORDER: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let (&[code] | &[b'@' | b'=' | OWN_ORDER, code]) = format else { return None };
    match code {
        b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => NumberKind::Signed.of_size(size),
        b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => NumberKind::Unsigned.of_size(size),
        b'f' | b'd' => NumberKind::Float.of_size(size),
        _ => None,
    }
}

/// Whether a format string has an object pointer. Field names stand between colons, and are skipped.
fn format_has_objects(format: &[u8]) -> bool {
    format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}

/// Why an array does not count as whole records, and what to give in its place.
#[cold]
pub fn why_not_whole_records(object: &Bound<'_, PyAny>) -> PyResult<String> {
    call_package!(object.py(), _records.why_not_whole(object))?.extract()
}
