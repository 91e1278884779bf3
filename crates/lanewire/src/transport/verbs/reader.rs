//! The reading side of an adapter: its completions, and the receive buffers that all its connections share.
#![allow(unsafe_code)]

use std::{io, slice, sync::Arc};

use super::slots::{Buffers, SLOT};
use crate::os::verbs::{Access, Completion, Queues};

/// Marks the work request id of a receive, as a failed completion has no valid opcode.
const RECEIVE: u64 = 1 << 63;
/// Receive buffers are reposted once this many have been consumed.
const REFILL: usize = 16;

pub struct CompletionReader {
    completions: [Completion; Queues::BATCH],
    count: usize,
    spent: Vec<u16>,
    queues: Arc<Queues>,
    buffers: Buffers,
}

impl CompletionReader {
    pub(super) fn new(queues: Arc<Queues>) -> io::Result<Self> {
        let buffers = Buffers::new(&queues.device, queues.receives * SLOT, Access::TARGET)?;
        let spent = (0..queues.receives as u16).collect();
        let mut reader = Self { completions: Default::default(), count: 0, spent, queues, buffers };
        reader.refill().map(|()| reader)
    }

    #[inline]
    fn refill(&mut self) -> io::Result<()> {
        while self.spent.len() >= REFILL {
            let from = self.spent.len().saturating_sub(Queues::BATCH);
            let slots =
                self.spent.drain(from..).map(|slot| (RECEIVE | u64::from(slot), self.buffers.place(slot).0));
            // SAFETY: `polled` has lent these slots only until this exclusive borrow began.
            unsafe { self.queues.receive(slots, SLOT as u32, self.buffers.place(0).1) }?;
        }
        Ok(())
    }

    /// Releases the last batch of completions and polls for the next. False if there are none.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let ids = self.completions[..self.count].iter().map(Completion::id);
        self.spent.extend(ids.filter(|id| id & RECEIVE != 0).map(|id| id as u16));
        if let Err(cause) = self.refill() {
            // Only a device that has failed refuses, and then its connections fail too.
            crate::os::log!(warn, "cannot post receive buffers: {cause}");
        }
        self.count = self.queues.poll(&mut self.completions);
        self.count != 0
    }

    /// Each completion, with its bytes if it is that of a receive.
    #[inline]
    pub fn polled(&self) -> impl Iterator<Item = (&Completion, Option<&[u8]>)> {
        self.completions[..self.count].iter().map(|completion| {
            let bytes = (completion.id() & RECEIVE != 0).then(|| {
                let len = if completion.failure().is_none() { completion.len().min(SLOT) } else { 0 };
                // SAFETY: the adapter has finished with the slot, and gets it back only in a later `poll`.
                unsafe { slice::from_raw_parts(self.buffers.start(completion.id() as u16), len) }
            });
            (completion, bytes)
        })
    }
}
