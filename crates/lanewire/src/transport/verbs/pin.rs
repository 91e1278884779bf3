//! Memory that is registered with each device when that first needs it.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::RdmaWork;
use crate::os::{
    sync::{Mutex, lock},
    verbs::{Access, Device, Keys, Registration},
};

/// A device, and its registration unless it refused.
type DeviceRegistration = (Arc<Device>, Option<Registration>);

/// A range of memory and its registrations. No adapter accesses the memory once this has been dropped or
/// released.
pub struct Pin {
    pub start: usize,
    pub len: usize,
    access: Access,
    /// `None` once it has been released. A device that refused is not asked again.
    registrations: Mutex<Option<Vec<DeviceRegistration>>>,
}

impl Pin {
    /// # Safety
    /// Until the pin is dropped or released, the bytes must stay allocated, and be valid for the accesses
    /// that `access` allows.
    pub unsafe fn new(start: *mut u8, len: usize, access: Access) -> Self {
        Self { start: start.expose_provenance(), len, access, registrations: Mutex::new(Some(Vec::new())) }
    }

    pub fn covers(&self, start: usize, len: usize) -> bool {
        start >= self.start && start + len <= self.start + self.len
    }

    /// `None` if the memory cannot be registered, so that it must be copied.
    pub fn keys(&self, device: &Arc<Device>, work: &mut RdmaWork) -> Option<Keys> {
        self.with_registration(device, work, |registration| registration.keys)
    }

    /// As [`keys`](Self::keys). The registration cannot end while `visit` runs.
    pub(super) fn with_registration<R>(
        &self,
        device: &Arc<Device>,
        work: &mut RdmaWork,
        visit: impl FnOnce(&mut Registration) -> R,
    ) -> Option<R> {
        let mut guard = lock(&self.registrations);
        let all = guard.as_mut().filter(|_| self.len != 0)?;
        let known = all.iter().position(|(of, _)| Arc::ptr_eq(of, device)).unwrap_or_else(|| {
            let start = std::ptr::with_exposed_provenance_mut(self.start);
            // SAFETY: the caller of `new` keeps the bytes valid until the pin is released, which it has not
            // been.
            let made = unsafe { device.register(start, self.len, self.access) };
            match &made {
                Ok(_) => work.registrations += 1,
                Err(cause) => {
                    work.refused_registrations += 1;
                    crate::os::log!(warn, "cannot register {} bytes, so they are copied: {cause}", self.len);
                }
            }
            all.retain(|(of, _)| of.failure().is_none());
            all.push((device.clone(), made.ok()));
            all.len() - 1
        });
        all[known].1.as_mut().map(visit)
    }

    /// Deregisters the memory, so that work requests with the old keys fail. The next use registers it again.
    pub fn renew(&self) {
        lock(&self.registrations).iter_mut().for_each(Vec::clear);
    }

    pub fn release(&self) {
        *lock(&self.registrations) = None;
    }
}
