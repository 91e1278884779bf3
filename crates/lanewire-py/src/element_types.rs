//! The type of a buffer's elements, as the members of a collective compare it.

use std::sync::Mutex;

use lanewire::ElementType;
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    intern,
    prelude::*,
    types::{PyByteArray, PyBytes},
};

use crate::{
    arguments::with_number,
    buffers::{BufferAccess, HeldBuffer},
    calls::call_package,
    lock,
};

/// Naming a dtype takes microseconds, so this many are cached.
const CACHE_SIZE: usize = 32;

/// The newest entry is last. Locked only with the GIL, and no Python code runs under the lock.
static CACHE: Mutex<Vec<(Py<PyAny>, ElementType)>> = Mutex::new(Vec::new());

/// The object's dtype, or else its format. Bytes without a dtype agree with every type.
pub fn element_type(object: &Bound<'_, PyAny>) -> PyResult<ElementType> {
    if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>() {
        return Ok(ElementType::BYTES);
    }
    let Some(dtype) = object.getattr_opt(intern!(object.py(), "dtype"))? else { return of_format(object) };
    if let Some((_, known)) = lock(&CACHE).iter().rev().find(|(other, _)| other.is(&dtype)) {
        return Ok(known.clone());
    }
    let name: String = call_package!(object.py(), _dtypes.name_of_dtype(&dtype))?.extract()?;
    let (element, mut types) = (ElementType::named(&name), lock(&CACHE));
    let oldest = (types.len() == CACHE_SIZE).then(|| types.remove(0));
    types.push((dtype.unbind(), element.clone()));
    // Dropping a dtype may run Python.
    drop(types);
    drop(oldest);
    Ok(element)
}

#[cold]
fn of_format(object: &Bound<'_, PyAny>) -> PyResult<ElementType> {
    let py = object.py();
    match call_package!(py, _dtypes.name_of_format(object)) {
        Ok(name) => {
            Ok(name.extract::<Option<String>>()?.map_or(ElementType::BYTES, |name| ElementType::named(&name)))
        }
        // The object has DLPack, but no buffer protocol.
        Err(error)
            if error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyBufferError>(py) =>
        {
            let held = HeldBuffer::contiguous_or_on_device(object, BufferAccess::Read)?;
            Ok(match held.number() {
                Some(number) => with_number!(number, T => ElementType::of::<T>()),
                None => ElementType::named(&format!("DLPack elements of {} bytes", held.item_size())),
            })
        }
        Err(error) => Err(error),
    }
}
