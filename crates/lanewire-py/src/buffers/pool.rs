//! Buffers for long messages, which are used again once Python has freed them.
//!
//! The kernel clears each fresh page as it is first written, which takes longer than receiving into it.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    collections::VecDeque,
    mem,
    ptr::NonNull,
    sync::{Arc, Mutex, Weak},
};

use pyo3::{exceptions::PyMemoryError, prelude::*};
use rustix::mm::{Advice, madvise};

use super::Memory;
use crate::lock;

/// The most free memory that a pool keeps, in bytes and in blocks.
const MAX_BYTES: usize = 128 << 20;
const MAX_BLOCKS: usize = 256;
const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn new(len: usize) -> Option<Self> {
        let is_huge = len >= HUGE_PAGE;
        let layout =
            Layout::from_size_align(len.max(1), if is_huge { HUGE_PAGE } else { CACHE_LINE }).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        if is_huge {
            // SAFETY: the range lies in the allocation, and this advice changes no byte. A kernel without huge pages refuses it.
            let _ = unsafe { madvise(start.as_ptr().cast(), len - len % HUGE_PAGE, Advice::LinuxHugepage) };
        }
        Some(Self { start, layout })
    }

    fn len(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// The free blocks, the oldest first, and whether each was free at the last trim already. Locked only with the GIL.
type FreeBlocks = Mutex<VecDeque<(Block, bool)>>;

/// A block that Python uses.
struct Lease(Option<Block>, Weak<FreeBlocks>);

impl Drop for Lease {
    fn drop(&mut self) {
        let block = self.0.take().filter(|block| block.len() <= MAX_BYTES);
        let Some((block, pool)) = block.zip(self.1.upgrade()) else { return };
        let mut free = lock(&pool);
        free.push_back((block, false));
        while free.len() > MAX_BLOCKS || free.iter().map(|(block, _)| block.len()).sum::<usize>() > MAX_BYTES
        {
            free.pop_front();
        }
    }
}

/// A pool of receive buffers. Only the Dask backend uses it.
#[pyclass(module = "lanewire._native", frozen)]
#[derive(Default)]
pub struct BufferPool(Arc<FreeBlocks>);

#[pymethods]
impl BufferPool {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// A writable memoryview, which must be filled before it is read. It returns to the pool with its last view.
    fn take(&self, py: Python<'_>, nbytes: usize) -> PyResult<Py<PyAny>> {
        let fits =
            |(block, _): &(Block, bool)| block.len().checked_sub(nbytes).is_some_and(|it| it <= nbytes / 8);
        let mut free = lock(&self.0);
        let used = free.iter().rposition(fits).and_then(|at| free.remove(at)).map(|(block, _)| block);
        drop(free);
        let block = used
            .or_else(|| Block::new(nbytes))
            .ok_or_else(|| PyMemoryError::new_err(format!("cannot allocate {nbytes} bytes for a message")))?;
        let start = block.start.as_ptr();
        // SAFETY: the block has at least this length, and the lease keeps it from any other use.
        unsafe { Memory::view(py, (start, nbytes), true, Lease(Some(block), Arc::downgrade(&self.0))) }
    }

    /// Frees the blocks that nobody has taken since the last trim.
    fn trim(&self) {
        lock(&self.0).retain_mut(|(_, is_old)| !mem::replace(is_old, true));
    }
}
