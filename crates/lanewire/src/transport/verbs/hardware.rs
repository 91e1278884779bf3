//! An RDMA device, as all workers of a context share it.

use std::{io, sync::Arc};

use super::{adapter::LOCKED_MEMORY, slots::Buffers};
use crate::os::{
    sync::{Mutex, lock},
    verbs::{Access, Device, locked_memory_limit, prefers_relaxed_ordering},
};

/// An RDMA device that is opened on first use, as most processes of a large host need few of its devices, or
/// none.
pub struct Hardware {
    pub name: String,
    is_relaxed: bool,
    device: Mutex<Option<Arc<Device>>>,
}

/// A port's number, and the indices of a GID and a partition key in its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortIndices {
    pub port: u8,
    pub gid: u8,
    pub pkey: u16,
}

impl Hardware {
    pub fn new(name: String, is_relaxed: Option<bool>) -> Self {
        Self {
            name,
            is_relaxed: is_relaxed.unwrap_or_else(prefers_relaxed_ordering),
            device: Mutex::default(),
        }
    }

    /// A device that has failed is opened again.
    pub fn device(&self) -> io::Result<Arc<Device>> {
        let mut device = lock(&self.device);
        device.take_if(|open| open.failure().is_some());
        Ok(match &*device {
            Some(open) => open.clone(),
            None => device.insert(Arc::new(Device::open(&self.name, self.is_relaxed)?)).clone(),
        })
    }

    /// Checks that a worker's buffers can be registered. A low `RLIMIT_MEMLOCK` does not apply to a process
    /// with `CAP_IPC_LOCK`, which containers often have, so only a trial registration tells.
    pub fn check_locked_memory(&self) -> io::Result<()> {
        if locked_memory_limit().is_some_and(|limit| limit < LOCKED_MEMORY as u64) {
            Buffers::new(&self.device()?, LOCKED_MEMORY, Access::TARGET)?;
        }
        Ok(())
    }
}
