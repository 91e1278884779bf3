//! A C program's pointers, which may lead to a GPU.
#![allow(unsafe_code)]

use std::{ops::Deref, slice};

use lanewire::{Context, DeviceBuffer, Region, Result, raw::is_device_memory};

/// Copies bytes of the program's to the end of a vector.
///
/// # Safety
/// The bytes must be readable, by the processor or by their device.
pub unsafe fn append(to: &mut Vec<u8>, from: *const u8, len: usize) -> Result<()> {
    let start = to.len();
    // SAFETY: the caller vouches for the bytes, and nothing keeps them past this call.
    unsafe {
        if len == 0 {
        } else if is_device_memory(from) {
            to.resize(start + len, 0);
            DeviceBuffer::from_raw(from.cast_mut(), len, ())?.read(0, &mut to[start..])?;
        } else {
            to.extend_from_slice(slice::from_raw_parts(from, len));
        }
    }
    Ok(())
}

/// Copies bytes to the program's memory.
///
/// # Safety
/// So many bytes must be writable at `to`, by the processor or by their device.
pub unsafe fn copy_out(from: &[u8], to: *mut u8) -> Result<()> {
    // SAFETY: as above.
    unsafe {
        if from.is_empty() {
        } else if is_device_memory(to) {
            DeviceBuffer::from_raw(to, from.len(), ())?.write(0, from)?;
        } else {
            to.copy_from(from.as_ptr(), from.len());
        }
    }
    Ok(())
}

/// A region whose memory the program may free as soon as this is dropped. If it lies on a device, dropping therefore waits until
/// every peer has unmapped it or died.
pub struct Registration {
    /// Declared first, so that its keys are revoked, and no new mapping begins, before the wait.
    region: Region,
    _on_device: Option<DeviceMemory>,
}

struct DeviceMemory(DeviceBuffer);

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.0.end_mappings();
    }
}

/// For a region that holds its memory by itself.
impl From<Region> for Registration {
    fn from(region: Region) -> Self {
        Self { region, _on_device: None }
    }
}

impl Deref for Registration {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

/// # Safety
/// As for [`Context::register_by_id`].
pub unsafe fn register(context: &Context, start: *mut u8, len: usize) -> Result<Registration> {
    // SAFETY: the caller keeps the bytes for as long as the registration, which outlives the region and its mappings.
    unsafe {
        if len == 0 || !is_device_memory(start) {
            return context.register_by_id(start, len).map(Registration::from);
        }
        let buffer = DeviceBuffer::from_raw(start, len, ())?;
        let region = context.register_device(buffer.clone())?;
        Ok(Registration { region, _on_device: Some(DeviceMemory(buffer)) })
    }
}
