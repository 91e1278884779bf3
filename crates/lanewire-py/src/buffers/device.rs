//! Objects in a GPU's memory, as the library's device buffers.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Weak};

use lanewire::{DeviceBuffer, Element, Elements, Input, Output};
use pyo3::{exceptions::PyBufferError, prelude::*};

use super::{
    HeldBuffer,
    export::{Export, ExportHandle},
};
use crate::{error::CallError, lock};

/// The buffers of the open regions, which hold their memory. A view of one shares its mappings in peers. Locked only with the GIL.
static REGISTERED: Mutex<Vec<Weak<DeviceBuffer>>> = Mutex::new(Vec::new());

/// Lets views of a buffer share its mappings, for as long as the result lives.
pub fn keep_mapped(buffer: DeviceBuffer) -> Arc<DeviceBuffer> {
    let (buffer, mut all) = (Arc::new(buffer), lock(&REGISTERED));
    all.retain(|other| other.strong_count() != 0);
    all.push(Arc::downgrade(&buffer));
    buffer
}

fn registered(start: usize, len: usize) -> Option<DeviceBuffer> {
    let part = |whole: Arc<DeviceBuffer>| {
        let offset = start.checked_sub(whole.address()?).filter(|offset| offset + len <= whole.len())?;
        whole.slice(offset..offset + len).ok()
    };
    lock(&REGISTERED).iter().filter_map(Weak::upgrade).find_map(part)
}

/// A stream for DLPack's producer to make wait.
#[pyfunction]
pub fn idle_stream(py: Python<'_>, device: usize) -> crate::error::Result<usize> {
    // The first call starts CUDA.
    Ok(py.detach(|| DeviceBuffer::idle_stream(device))?)
}

impl Export {
    /// For an export whose addresses lead to a device, and may be used once a stream has done its work.
    pub(super) fn on_device(self, stream: usize) -> PyResult<Self> {
        if self.len == 0 {
            return Ok(self);
        }
        let backwards = "an array on a GPU can have no axis that runs backwards; make it contiguous first";
        let layout =
            self.strides.as_ref().map(|it| it.layout().ok_or_else(|| PyBufferError::new_err(backwards)));
        let (layout, start, len) = (layout.transpose()?, self.start, self.len);
        let (extent, owner) =
            (layout.as_ref().map_or(len, |layout| layout.extent()), HeldBuffer::keeping(self.handle));
        // SAFETY: the handle keeps the memory, or else the region's does. The stream was made for this, or is PyTorch's.
        let buffer = unsafe {
            let whole = registered(start.addr(), extent)
                .map_or_else(|| DeviceBuffer::from_raw(start, extent, owner), Ok);
            whole
                .and_then(|it| it.after(stream))
                .and_then(|it| layout.map_or(Ok(it.clone()), |layout| it.select(&layout)))
        };
        Ok(Self { handle: ExportHandle::Device(Box::new(buffer.map_err(CallError::from)?)), ..self })
    }

    #[inline]
    pub fn device(&self) -> Option<&DeviceBuffer> {
        if let ExportHandle::Device(buffer) = &self.handle { Some(buffer) } else { None }
    }
}

#[cold]
pub(super) fn not_on_device() -> PyErr {
    PyBufferError::new_err(
        "this array is on a GPU, which only sends, receives, puts, gets, regions and collectives take, each as one buffer; \
         copy it to the CPU first",
    )
}

/// A buffer of a collective, in either kind of memory.
pub struct Operand(pub HeldBuffer);

impl From<Operand> for HeldBuffer {
    fn from(operand: Operand) -> Self {
        operand.0
    }
}

impl<T: Element> Input<T> for Operand {
    fn elements(&self) -> Elements<'_, &[T]> {
        self.0.device().map_or_else(|| Elements::Host(self.0.as_ref()), Elements::Device)
    }
}

impl<T: Element> Output<T> for Operand {
    fn elements_mut(&mut self) -> Elements<'_, &mut [T]> {
        if self.0.device().is_none() {
            return Elements::Host(self.0.as_mut());
        }
        Elements::Device(self.0.device().expect("it is on a device"))
    }
}
