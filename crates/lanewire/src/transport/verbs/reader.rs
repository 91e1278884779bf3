//! A batch of an adapter's completions, with the receive buffers that they have filled.
#![allow(unsafe_code)]

use std::{slice, sync::Arc};

use super::{
    receives::{BLOCK, RECEIVE, ReceivePool},
    slots::{Buffers, SLOT},
};
use crate::os::verbs::{Completion, Queues};

#[derive(Default)]
pub struct CompletionReader {
    completions: [Completion; Queues::BATCH],
    count: usize,
    /// Those of the pool, so that the buffers stay while a handler reads them.
    blocks: Vec<Arc<Buffers>>,
}

impl CompletionReader {
    fn slots(&self) -> impl Iterator<Item = u16> {
        let ids = self.completions[..self.count].iter().map(Completion::id);
        ids.filter(|id| id & RECEIVE != 0).map(|id| id as u16)
    }

    /// Releases the last batch of completions and polls for the next. False if there are none.
    #[inline]
    pub(super) fn poll(&mut self, queues: &Queues, pool: &mut ReceivePool) -> bool {
        if self.count != 0 {
            pool.release(self.slots());
        }
        self.count = queues.poll(&mut self.completions);
        self.slots().for_each(|slot| pool.on_polled(slot));
        if self.blocks.len() != pool.blocks.len() {
            self.blocks.clone_from(&pool.blocks);
        }
        self.count != 0
    }

    /// Each completion, with its bytes if it is that of a receive.
    #[inline]
    pub fn polled(&self) -> impl Iterator<Item = (&Completion, Option<&[u8]>)> {
        self.completions[..self.count].iter().map(|completion| {
            let bytes = (completion.id() & RECEIVE != 0).then(|| {
                let len = if completion.failure().is_none() { completion.len().min(SLOT) } else { 0 };
                let slot = usize::from(completion.id() as u16);
                // SAFETY: the adapter has finished with the slot, and gets it back only in a later `poll`.
                unsafe { slice::from_raw_parts(self.blocks[slot / BLOCK].start((slot % BLOCK) as u16), len) }
            });
            (completion, bytes)
        })
    }
}
