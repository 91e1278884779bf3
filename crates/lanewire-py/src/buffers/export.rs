//! An object's memory and its layout, from the buffer protocol or from DLPack.
#![allow(unsafe_code)]

use std::slice;

use lanewire::NumberType;
use pyo3::{exceptions::PyTypeError, intern, prelude::*};

use super::{Borrowed, dlpack, protocol, strides::Strides};

/// An object's memory, which stays in place until this is dropped. Dropping it needs the GIL.
pub struct Export {
    /// The first element.
    pub(super) start: *mut u8,
    /// The bytes of all elements.
    pub(super) len: usize,
    pub(super) item_size: usize,
    /// `None` if the elements are contiguous, in C order, and own all their bytes.
    pub(super) strides: Option<Strides>,
    /// `None` unless the elements are numbers that reductions and atomics support.
    pub(super) number: Option<NumberType>,
    pub(super) is_read_only: bool,
    pub(super) handle: ExportHandle,
}

#[expect(dead_code, reason = "each is kept for its drop")]
pub enum ExportHandle {
    View(protocol::View),
    /// The second field is the guard that keeps PyTorch from moving the memory.
    Tensor(dlpack::ManagedTensor, Option<Py<PyAny>>),
    Owner(Py<PyAny>),
    /// The export's addresses lead to a GPU.
    Device(Box<lanewire::DeviceBuffer>),
}

#[derive(Clone, Copy)]
pub enum NumberKind {
    Signed,
    Unsigned,
    Float,
}

impl NumberKind {
    pub fn of_size(self, size: usize) -> Option<NumberType> {
        Some(match (self, size) {
            (Self::Signed, 1) => NumberType::I8,
            (Self::Signed, 2) => NumberType::I16,
            (Self::Signed, 4) => NumberType::I32,
            (Self::Signed, 8) => NumberType::I64,
            (Self::Unsigned, 1) => NumberType::U8,
            (Self::Unsigned, 2) => NumberType::U16,
            (Self::Unsigned, 4) => NumberType::U32,
            (Self::Unsigned, 8) => NumberType::U64,
            (Self::Float, 4) => NumberType::F32,
            (Self::Float, 8) => NumberType::F64,
            _ => return None,
        })
    }
}

impl Export {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        match protocol::export(object) {
            Some(Ok(export)) => Ok(export),
            other => Self::of_dlpack(object, other.and_then(Result::err)),
        }
    }

    #[inline]
    pub fn contiguous_bytes(&self) -> Option<&[u8]> {
        (self.strides.is_none() && self.device().is_none()).then(|| match self.len {
            0 => &[][..],
            // SAFETY: the handle keeps that many bytes in place while this thread holds the GIL. A caller that releases
            // it copies them first.
            len => unsafe { slice::from_raw_parts(self.start, len) },
        })
    }

    /// Keeps the owner of the exported `object` from moving its memory. A tensor's export has done so already.
    #[inline]
    pub(super) fn move_guard(&self, object: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        match self.handle {
            ExportHandle::Tensor(..) | ExportHandle::Owner(_) | ExportHandle::Device(_) => Ok(None),
            _ => super::owner::move_guard(object, self.start.addr()),
        }
    }

    /// For an object without the buffer protocol, or whose export failed. A device array may refuse to export, and
    /// still have DLPack.
    #[cold]
    fn of_dlpack(object: &Bound<'_, PyAny>, refusal: Option<PyErr>) -> PyResult<Self> {
        if let Ok(borrowed) = object.cast::<Borrowed>() {
            return borrowed.get().export(object.py());
        }
        let has_dlpack = object.hasattr(intern!(object.py(), "__dlpack__"))?;
        match refusal {
            Some(error) if !has_dlpack || protocol::has_objects(object) == Some(true) => Err(error),
            _ if has_dlpack => dlpack::export(object),
            _ => Err(PyTypeError::new_err(format!(
                "a buffer must have the buffer protocol or DLPack, as bytes, arrays and tensors do; {} has neither",
                object.get_type().name()?
            ))),
        }
    }
}
