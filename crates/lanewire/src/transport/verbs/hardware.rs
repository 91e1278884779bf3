//! An RDMA device, as all workers of a context share it.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
};

use super::{adapter::LOCKED_MEMORY, slots::Buffers};
use crate::os::verbs::{Access, Device, locked_memory_limit};

/// It is opened on first use, as most processes of a large host need few of its devices, or none.
pub struct Hardware {
    pub name: String,
    device: Mutex<Option<Arc<Device>>>,
}

/// A port, and the places of a GID and a partition key in its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    pub port: u8,
    pub gid: u8,
    pub pkey: u16,
}

impl Hardware {
    pub fn new(name: String) -> Self {
        Self { name, device: Mutex::default() }
    }

    pub fn device(&self) -> io::Result<Arc<Device>> {
        let mut device = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match &*device {
            Some(open) => open.clone(),
            None => device.insert(Arc::new(Device::open(&self.name)?)).clone(),
        })
    }

    /// A low limit does not bind a process with `CAP_IPC_LOCK`, as containers often have, so only a trial tells.
    pub fn check_locked_memory(&self) -> io::Result<()> {
        if locked_memory_limit().is_some_and(|limit| limit < LOCKED_MEMORY as u64) {
            Buffers::new(&self.device()?, LOCKED_MEMORY, Access::TARGET)?;
        }
        Ok(())
    }
}
