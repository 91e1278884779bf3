//! The library's pre-registered send and receive buffers.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use super::WHOLE_LIMIT;
use crate::os::{
    mapping::Mapping,
    verbs::{Access, Device, Registration},
};

/// The longest whole frame fits, with all its words.
pub const SLOT: usize = WHOLE_LIMIT + 192;

/// A registered mapping, divided into slots. A forked child does not inherit it, so copy-on-write never moves
/// its pages away from the adapter.
pub struct Buffers {
    pub registration: Registration,
    mapping: Mapping,
}

impl Buffers {
    pub fn new(device: &Arc<Device>, len: usize, access: Access) -> io::Result<Self> {
        let (mapping, _) = Mapping::create_with_fallback(len)?;
        // SAFETY: the registration is dropped before the mapping, which is reached through pointers alone.
        let registration = unsafe { device.register(mapping.base().as_ptr(), len, access) }?;
        Ok(Self { registration, mapping })
    }

    /// A slot's address in this process.
    #[inline]
    pub fn start(&self, slot: u16) -> *mut u8 {
        assert!((usize::from(slot) + 1) * SLOT <= self.mapping.len());
        self.mapping.base().as_ptr().wrapping_add(usize::from(slot) * SLOT)
    }

    /// A slot's address and local key, as a work request names them.
    #[inline]
    pub fn place(&self, slot: u16) -> (u64, u32) {
        (self.registration.keys.address + u64::from(slot) * SLOT as u64, self.registration.keys.local)
    }
}
