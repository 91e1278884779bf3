//! The memory behind a message buffer. Peers map it as they map a region, under a key that opens nothing else.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use super::{Backing, Key, Registry, mapped::Directory};
use crate::{
    memory::{Replaceable, racy_copy},
    os::{self, fork::Descriptor},
};

pub struct BufferMemory {
    pub backing: Backing,
    key: Key,
}

impl BufferMemory {
    pub fn allocate(registry: &Arc<Registry>, len: usize) -> io::Result<Arc<Self>> {
        let memory =
            Arc::new(Self { backing: Backing::allocate(registry.clone(), len)?, key: Key::fresh()? });
        memory.shared().0.list(memory.key);
        registry.add_buffer(&memory);
        Ok(memory)
    }

    fn shared(&self) -> (&Directory, &Descriptor) {
        self.backing.shareable().expect("the backing was allocated")
    }

    pub fn key(&self) -> u64 {
        self.key.to_bits()
    }

    pub fn file(&self) -> &Descriptor {
        self.shared().1
    }
}

impl Replaceable for BufferMemory {
    unsafe fn replace_pages(&self, start: *mut u8, len: usize) -> io::Result<()> {
        // The file no longer has all of the bytes, so the buffer counts as ordinary memory from now on.
        self.backing.registry.remove_buffer(self.backing.base());
        // An RDMA registration would go on naming the old pages.
        self.backing.registry.unpin(self.backing.base(), 0);
        // SAFETY: the caller vouches that the bytes lie in the backing's mapping.
        unsafe { os::mapping::make_private(start, len, racy_copy) }
    }
}

impl Drop for BufferMemory {
    fn drop(&mut self) {
        if self.backing.check_process().is_ok() {
            self.backing.registry.remove_buffer(self.backing.base());
            // Peers drop the mappings whose keys have gone.
            self.shared().0.unlist(self.key);
        }
    }
}
