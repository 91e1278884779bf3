//! Gets an object's memory through DLPack.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ptr::NonNull,
    slice,
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyCapsule};

use super::{
    export::{Export, ExportHandle, NumberKind},
    strides::Strides,
};
use crate::calls::call_package;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
const USED_VERSIONED: &CStr = c"used_dltensor_versioned";
const USED_UNVERSIONED: &CStr = c"used_dltensor";
const IS_READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    manager: *mut c_void,
    deleter: Deleter,
}

/// A tensor that was taken out of its capsule. Dropping it needs the GIL.
pub struct ManagedTensor(NonNull<c_void>, Deleter);

impl ManagedTensor {
    /// The new name tells the capsule not to delete the tensor, and other consumers not to take it.
    fn out_of(
        capsule: &Bound<'_, PyCapsule>,
        name: &'static CStr,
        tensor: NonNull<c_void>,
        deleter: Deleter,
    ) -> PyResult<Self> {
        // SAFETY: the capsule lives, this thread has the GIL, and the name outlives the capsule.
        if unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), name.as_ptr()) } != 0 {
            return Err(PyErr::fetch(capsule.py()));
        }
        Ok(Self(tensor, deleter))
    }
}

impl Drop for ManagedTensor {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: it is this tensor's deleter, and since the renaming nobody else calls it.
            unsafe { deleter(self.0.as_ptr()) };
        }
    }
}

pub fn export(object: &Bound<'_, PyAny>) -> PyResult<Export> {
    let (capsule, move_guard, stream): (Bound<'_, PyCapsule>, Option<Py<PyAny>>, Option<usize>) =
        call_package!(object.py(), _dlpack.capsule_of(object))?.extract()?;
    let (tensor, is_read_only, managed_tensor) = if capsule.is_valid_checked(Some(VERSIONED)) {
        let pointer = capsule.pointer_checked(Some(VERSIONED))?;
        // SAFETY: every version starts with its number.
        let major = unsafe { pointer.cast::<u32>().read() };
        if major != 1 {
            return Err(PyBufferError::new_err(format!(
                "this tensor has DLPack {major}, and 1 was asked for"
            )));
        }
        // SAFETY: the capsule's name and the version say that it holds this.
        let managed = unsafe { pointer.cast::<Versioned>().as_ref() };
        let managed_tensor = ManagedTensor::out_of(&capsule, USED_VERSIONED, pointer, managed.deleter)?;
        // A copy counts as read-only, as the user would never see what is written to it.
        (&managed.tensor, managed.flags & (IS_READ_ONLY | IS_COPIED) != 0, managed_tensor)
    } else if capsule.is_valid_checked(Some(UNVERSIONED)) {
        let pointer = capsule.pointer_checked(Some(UNVERSIONED))?;
        // SAFETY: the capsule's name says that it holds this.
        let managed = unsafe { pointer.cast::<Unversioned>().as_ref() };
        let managed_tensor = ManagedTensor::out_of(&capsule, USED_UNVERSIONED, pointer, managed.deleter)?;
        // This version has no read-only flag. Only PyTorch's memory is known to be writable.
        (&managed.tensor, move_guard.is_none(), managed_tensor)
    } else {
        return Err(PyBufferError::new_err(
            "this capsule has been used already, or is not DLPack's; `__dlpack__` must make a new one each time",
        ));
    };

    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(PyBufferError::new_err(format!(
            "elements of {bits} bits have no address; view them as bytes"
        )));
    }
    let list = |start: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: a list that is there has an entry for each dimension.
        Ok(count @ 1..) if !start.is_null() => unsafe { slice::from_raw_parts(start, count) },
        _ => &[],
    };
    let (item_size, counts, strides) = (bits / 8, list(tensor.shape), list(tensor.strides));
    let len = counts.iter().try_fold(item_size, |len, &count| len.checked_mul(count.try_into().ok()?));
    let len = len.filter(|&len| isize::try_from(len).is_ok());
    let len = len.ok_or_else(|| PyBufferError::new_err("this tensor has more bytes than memory can hold"))?;
    if tensor.data.is_null() && len != 0 {
        return Err(PyBufferError::new_err("this tensor has a shape, but no memory"));
    }
    let steps = strides.iter().map(|&stride| (stride as isize).wrapping_mul(item_size as isize));
    let kind = [NumberKind::Signed, NumberKind::Unsigned, NumberKind::Float].get(usize::from(tensor.code));
    let export = Export {
        start: tensor.data.wrapping_add(tensor.byte_offset as usize),
        len,
        item_size,
        strides: Strides::new(item_size, counts.iter().map(|&count| count as usize).zip(steps)),
        number: kind.filter(|_| tensor.lanes == 1).and_then(|kind| kind.of_size(item_size)),
        is_read_only,
        handle: ExportHandle::Tensor(managed_tensor, move_guard),
    };
    stream.into_iter().try_fold(export, Export::on_device)
}
