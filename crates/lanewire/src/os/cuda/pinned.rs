//! Host memory that a device can copy at full speed, and each device's bounded pool of it.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io, mem, ptr,
    sync::{Mutex, PoisonError},
};

use super::{Device, Event, Stream, abi::CU_MEMHOSTALLOC_PORTABLE, driver::call};

/// The most that one pool pins. It never gives any back, as freeing waits for every kernel of the process.
const LIMIT: usize = 256 << 20;
/// Blocks longer than 1 MiB, which only collectives take, leave this much of it for the chunks of messages.
const RESERVED: usize = 32 << 20;
/// Blocks have lengths that are powers of two, from this one on.
const SHORTEST: usize = 64 << 10;
/// Rather than pin more, a taker waits for the oldest of so many blocks that the device still copies.
const MAX_BUSY: usize = 4;

/// Page-locked host memory, aligned for any number. Its bytes start uninitialised.
pub struct Pinned {
    device: &'static Device,
    start: usize,
    len: usize,
}

impl Pinned {
    pub fn new(device: &'static Device, len: usize) -> io::Result<Self> {
        let mut start = ptr::null_mut();
        device.within(|| {
            // SAFETY: the call writes only the pointer.
            unsafe { call!(cuMemHostAlloc(&mut start, len.max(1), CU_MEMHOSTALLOC_PORTABLE)) }
        })?;
        Ok(Self { device, start: start.expose_provenance(), len })
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the memory's last use.
        let _ = self.device.within(|| unsafe { call!(cuMemFreeHost(self.start().cast())) });
    }
}

#[derive(Default)]
pub(super) struct Pool(Mutex<Blocks>);

#[derive(Default)]
struct Blocks {
    pinned_bytes: usize,
    /// By length and then by age, each with the copy that may still use it.
    free: [VecDeque<(Pinned, Option<Event>)>; (LIMIT / SHORTEST).ilog2() as usize + 1],
}

fn class_of(len: usize) -> usize {
    len.div_ceil(SHORTEST).next_power_of_two().ilog2() as usize
}

impl Pool {
    fn take(&self, device: &'static Device, len: usize) -> Option<(Pinned, Option<Event>)> {
        let mut blocks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (Blocks { pinned_bytes, free }, class) = (&mut *blocks, class_of(len));
        let (free, len) = (free.get_mut(class)?, SHORTEST << class);
        let is_busy = |(_, copy): &(_, Option<Event>)| {
            copy.as_ref().is_some_and(|it| matches!(it.is_done(), Ok(false)))
        };
        if free.len() < MAX_BUSY
            && *pinned_bytes + len <= if len > 1 << 20 { LIMIT - RESERVED } else { LIMIT }
            && free.front().is_none_or(is_busy)
            && let Ok(pinned) = Pinned::new(device, len)
        {
            *pinned_bytes += len;
            return Some((pinned, None));
        }
        free.pop_front()
    }

    fn give(&self, pinned: Pinned, copy: Option<Event>) {
        let mut blocks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let free = &mut blocks.free[class_of(pinned.len)];
        // An idle block goes first, as it may still be in a cache.
        if copy.is_some() { free.push_back((pinned, copy)) } else { free.push_front((pinned, copy)) }
    }
}

/// Host memory for a copy to or from a device: from the pool while that lasts, and otherwise from the heap. It may be dropped
/// while the copy runs.
pub struct Block {
    device: &'static Device,
    pinned: Option<Pinned>,
    /// Only its capacity is used.
    heap: Vec<u128>,
    copy: Option<Event>,
}

impl Block {
    pub fn new(device: &'static Device, len: usize) -> io::Result<Self> {
        let mut block = Self { device, pinned: None, heap: Vec::new(), copy: None };
        // In a forked child the pool's lock may be taken for good.
        match (!device.is_inherited()).then(|| device.pool.take(device, len)).flatten() {
            Some((pinned, copy)) => (block.pinned, block.copy) = (Some(pinned), copy),
            None => block.heap.try_reserve_exact(len.div_ceil(16)).map_err(|_| io::ErrorKind::OutOfMemory)?,
        }
        block.wait().map(|()| block)
    }

    pub fn start(&mut self) -> *mut u8 {
        self.pinned.as_ref().map_or(self.heap.as_mut_ptr().cast(), Pinned::start)
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// Lets `queue` put copies on a stream, and notes that they use the block.
    pub fn copy(&mut self, stream: Stream, queue: impl FnOnce(usize) -> io::Result<()>) -> io::Result<()> {
        match queue(self.start().expose_provenance()).and_then(|()| self.device.record(stream)) {
            Ok(event) => self.copy = Some(event),
            // Some of the copies may have been queued.
            Err(error) => return self.device.synchronize(stream).and(Err(error)),
        }
        Ok(())
    }

    /// Whether its last copy has ended.
    pub fn is_idle(&self) -> io::Result<bool> {
        self.copy.as_ref().map_or(Ok(true), Event::is_done)
    }

    /// Waits for its last copy.
    pub fn wait(&mut self) -> io::Result<()> {
        self.copy.as_ref().map_or(Ok(()), Event::wait).map(|()| self.copy = None)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.pinned.take() {
            Some(pinned) if !self.device.is_inherited() => self.device.pool.give(pinned, self.copy.take()),
            Some(_) => {}
            // Nothing says that the copy has ended.
            None if self.wait().is_err() => mem::forget(mem::take(&mut self.heap)),
            None => {}
        }
    }
}
