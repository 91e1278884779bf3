//! An adapter's receive buffers, and the flow control that shares them out.
//!
//! A peer may post a send only if it has credit, and each credit stands for a buffer that has been posted. So no send
//! ever meets an empty queue, however many peers send at once and however long this process is stopped. That also keeps
//! RDMA reads and writes from waiting behind a send.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use super::slots::{Buffers, SLOT};
use crate::{
    os::verbs::{Access, QueuePair, Queues},
    wire::verbs::LEAST_CREDIT,
};

/// Marks the work request id of a receive, as a failed completion has no valid opcode.
pub const RECEIVE: u64 = 1 << 63;
/// The pool grows by this many buffers, and starts with twice as many.
pub const BLOCK: usize = 128;
/// A window starts with so many buffers, and doubles whenever its peer has used half.
const FIRST_WINDOW: usize = 16;
const MAX_WINDOW: usize = 256;
/// The shared queue is refilled once this many buffers are free.
const REFILL: usize = 16;
/// No queue pair has this number.
const NO_PAIR: u32 = u32::MAX;

/// One connection's part of the pool.
#[derive(Clone, Copy)]
pub struct ReceiveWindow {
    size: usize,
    /// The credit that the peer has been given, and whose sends have not been polled.
    promised: usize,
}

impl ReceiveWindow {
    /// Whether the peer should get credit even if nothing else is sent to it.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.promised <= self.size / 2
    }
}

pub struct ReceivePool {
    /// Declared first, so that a shared queue is destroyed before its buffers are.
    queues: Arc<Queues>,
    pub(super) blocks: Vec<Arc<Buffers>>,
    /// The buffers that are neither posted nor being read.
    free: Vec<u16>,
    /// Without a shared queue: the queue pair that each buffer is posted to.
    holders: Vec<u32>,
    posted: usize,
    /// The sums over all windows.
    reserved: usize,
    promised: usize,
    windows: usize,
    /// Whether a block could not be registered. Only a new connection tries that again.
    has_been_refused: bool,
}

impl ReceivePool {
    pub fn new(queues: Arc<Queues>) -> io::Result<Self> {
        let mut pool = Self {
            queues,
            blocks: Vec::new(),
            free: Vec::new(),
            holders: Vec::new(),
            posted: 0,
            reserved: 0,
            promised: 0,
            windows: 0,
            has_been_refused: false,
        };
        pool.grow_to(2 * BLOCK).map(|()| pool)
    }

    fn capacity(&self) -> usize {
        self.queues.receives / BLOCK * BLOCK
    }

    /// What the pool needs for `more` buffers in windows. One batch of completions is always being read.
    fn needed(&self, more: usize) -> usize {
        self.reserved + more + Queues::BATCH
    }

    /// Whether it can take another connection.
    pub fn has_room(&self) -> bool {
        self.needed(LEAST_CREDIT) <= self.capacity()
    }

    fn grow_to(&mut self, count: usize) -> io::Result<()> {
        if count > self.capacity() {
            return Err(io::Error::other("the device's queues are too short"));
        }
        while self.holders.len() < count {
            let (block, first) =
                (Buffers::new(&self.queues.device, BLOCK * SLOT, Access::TARGET), self.holders.len());
            self.has_been_refused = block.is_err();
            self.blocks.push(Arc::new(block?));
            self.free.extend(first as u16..(first + BLOCK) as u16);
            self.holders.resize(first + BLOCK, NO_PAIR);
        }
        Ok(())
    }

    /// Makes a window as large as `wanted`, within an equal share of half the pool. Credit cannot be taken back, so a
    /// window shrinks only as it is used, and the last quarter of the pool is kept for new connections.
    fn resize(&mut self, window: &mut ReceiveWindow, wanted: usize) {
        let most = if self.queues.has_shared_receives() { MAX_WINDOW } else { self.queues.own_receives() };
        let share = (self.capacity() / 2 / self.windows).min(most);
        let size = wanted.min(share).max(LEAST_CREDIT).max(window.promised);
        let needed = self.needed(size.saturating_sub(window.size));
        let may_grow = !self.has_been_refused && needed <= self.capacity() * 3 / 4;
        if size <= window.size || needed <= self.holders.len() || (may_grow && self.grow_to(needed).is_ok()) {
            self.reserved = self.reserved + size - window.size;
            window.size = size;
        }
    }

    /// The window of a new connection, and its first credit.
    pub fn open(&mut self, pair: &QueuePair) -> io::Result<(ReceiveWindow, u16)> {
        self.grow_to(self.needed(LEAST_CREDIT))?;
        (self.reserved, self.windows) = (self.reserved + LEAST_CREDIT, self.windows + 1);
        let mut window = ReceiveWindow { size: LEAST_CREDIT, promised: 0 };
        self.resize(&mut window, FIRST_WINDOW);
        let credit = self.fill(&mut window, pair);
        Ok((window, credit))
    }

    /// For a queue pair that has been destroyed.
    pub fn close(&mut self, window: ReceiveWindow, pair: u32) {
        (self.reserved, self.promised) = (self.reserved - window.size, self.promised - window.promised);
        self.windows -= 1;
        for (slot, holder) in self.holders.iter_mut().enumerate().filter(|(_, holder)| **holder == pair) {
            (*holder, self.posted) = (NO_PAIR, self.posted - 1);
            self.free.push(slot as u16);
        }
    }

    /// The credit to put into a send. It is 0 while the peer has most of its window left.
    #[inline]
    pub fn grant(&mut self, window: &mut ReceiveWindow, pair: &QueuePair) -> u16 {
        if 4 * window.promised > 3 * window.size {
            return 0;
        }
        self.resize(window, if window.is_low() { 2 * window.size } else { window.size });
        self.fill(window, pair)
    }

    /// Promises all of a window, and returns how much of that is new.
    fn fill(&mut self, window: &mut ReceiveWindow, pair: &QueuePair) -> u16 {
        let credit = window.size - window.promised;
        (window.promised, self.promised) = (window.size, self.promised + credit);
        if !self.queues.has_shared_receives() {
            self.post(credit, Some(pair));
        } else if self.posted < self.promised {
            self.post(self.free.len(), None);
        }
        credit as u16
    }

    /// Posts free buffers to a queue pair, or to the shared queue.
    fn post(&mut self, count: usize, pair: Option<&QueuePair>) {
        let kept = self.free.len().saturating_sub(count);
        for batch in self.free[kept..].chunks(Queues::BATCH) {
            let buffers = batch.iter().map(|&slot| {
                let place = self.blocks[usize::from(slot) / BLOCK].place(slot % BLOCK as u16);
                (RECEIVE | u64::from(slot), place)
            });
            // SAFETY: a free buffer is used by nothing else, and is not free again before its completion or `close`.
            let posted = unsafe {
                match pair {
                    Some(pair) => pair.receive(buffers, SLOT as u32),
                    None => self.queues.receive(buffers, SLOT as u32),
                }
            };
            if let Err(cause) = posted {
                self.queues.device.fail(format!("it takes no receive buffers: {cause}"));
            }
            pair.inspect(|pair| {
                batch.iter().for_each(|&slot| self.holders[usize::from(slot)] = pair.number())
            });
            self.posted += batch.len();
        }
        self.free.truncate(kept);
    }

    /// A receive's completion has been polled, so its buffer is being read.
    #[inline]
    pub fn on_polled(&mut self, slot: u16) {
        (self.holders[usize::from(slot)], self.posted) = (NO_PAIR, self.posted - 1);
    }

    /// A peer has used one credit.
    #[inline]
    pub fn on_send(&mut self, window: &mut ReceiveWindow) {
        let used = window.promised.min(1);
        (window.promised, self.promised) = (window.promised - used, self.promised - used);
    }

    /// Takes back buffers that have been read.
    #[inline]
    pub fn release(&mut self, slots: impl Iterator<Item = u16>) {
        self.free.extend(slots);
        if self.free.len() >= REFILL && self.queues.has_shared_receives() {
            self.post(self.free.len(), None);
        }
    }
}
