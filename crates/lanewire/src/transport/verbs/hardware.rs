//! An RDMA device, as all workers of a context share it.

use std::{io, sync::Arc};

use super::{adapter::LOCKED_MEMORY, slots::Buffers};
use crate::os::{
    sync::{Mutex, lock},
    verbs::{Access, Device, locked_memory_limit},
};

/// An RDMA device that is opened on first use, as most processes of a large host need few of its devices, or
/// none.
pub struct Hardware {
    pub name: String,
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
    pub fn new(name: String) -> Self {
        Self { name, device: Mutex::default() }
    }

    pub fn device(&self) -> io::Result<Arc<Device>> {
        let mut device = lock(&self.device);
        Ok(match &*device {
            Some(open) => open.clone(),
            None => device.insert(Arc::new(Device::open(&self.name)?)).clone(),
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
