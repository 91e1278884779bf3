//! The cursors of a single-producer, single-consumer ring. This code hands out offsets and touches no
//! payload.
//!
//! Every frame takes one 64-byte slot, which starts with its head. A payload that does not fit there lies in
//! a block of one of two areas (small and bulk), at an offset that both sides compute in the same way. Heads
//! have fixed places and carry a bit that flips with each lap of the ring, so neither an old head nor a
//! payload can be mistaken for a new frame.

use crate::{
    os::sync::{AtomicU64, Ordering},
    wire::{Malformed, frame::Head},
};

/// The bytes of a slot after its head.
pub const INLINE: usize = 56;
/// Room at the start of an area's block for words that do not fit the slot.
pub const SPILLED_WORDS: usize = 128;

pub const SLOTS: usize = 0;
pub const SMALL: usize = 1;
pub const BULK: usize = 2;

/// The atomics that producer and consumer share. It is a trait so that loom can model a tiny ring.
pub trait Memory {
    /// The number of slots and the bytes of each area: powers of two.
    const SIZES: [u64; 3];
    const SMALL_LIMIT: usize = Self::SIZES[SMALL] as usize / 8;
    const BULK_LIMIT: usize = Self::SIZES[BULK] as usize / 16;

    fn head(&self, slot: usize) -> &AtomicU64;
    /// The consumer's published cursor for the slots or for an area.
    fn freed(&self, which: usize) -> &AtomicU64;
}

/// Where one frame lies.
#[derive(Clone, Copy)]
pub struct FrameLocation {
    pub slot: usize,
    pub block: Option<Block>,
}

/// The part of an area that holds one frame's payload.
#[derive(Clone, Copy)]
pub struct Block {
    pub area: usize,
    pub offset: usize,
    end: u64,
}

/// Whether a frame lies wholly in its slot.
#[inline(always)]
pub fn fits_slot(head: Head) -> bool {
    head.words_len() + head.payload_len() <= INLINE
}

#[inline(always)]
fn place<M: Memory>(next: &[u64; 3], head: Head) -> FrameLocation {
    let slot = (next[SLOTS] % M::SIZES[SLOTS]) as usize;
    if fits_slot(head) {
        return FrameLocation { slot, block: None };
    }
    let spilled = if head.words_len() > INLINE { SPILLED_WORDS } else { 0 };
    let len = (spilled + head.payload_len()).next_multiple_of(64) as u64;
    let (area, size, at) = match head.payload_len() <= M::SMALL_LIMIT {
        true => (SMALL, M::SIZES[SMALL], next[SMALL]),
        false => (BULK, M::SIZES[BULK], next[BULK]),
    };
    // A block never wraps: it skips the area's end.
    let start = if (at & (size - 1)) + len > size { (at | (size - 1)) + 1 } else { at };
    FrameLocation {
        slot,
        block: Some(Block { area, offset: (start & (size - 1)) as usize, end: start + len }),
    }
}

#[inline(always)]
fn lap_bit<M: Memory>(position: u64) -> u64 {
    if position & M::SIZES[SLOTS] == 0 { Head::LANE_BIT } else { 0 }
}

#[derive(Default)]
pub struct Producer {
    next: [u64; 3],
    /// How far writing may go, cached so that the consumer's cursors are rarely loaded.
    limit: [u64; 3],
}

impl Producer {
    /// The payload must not be longer than `M::BULK_LIMIT`.
    #[inline(always)]
    pub fn reserve<M: Memory>(&mut self, memory: &M, head: Head) -> Option<FrameLocation> {
        let place = place::<M>(&self.next, head);
        let has_room = self.is_free_up_to(memory, SLOTS, self.next[SLOTS] + 1)
            && place.block.is_none_or(|block| self.is_free_up_to(memory, block.area, block.end));
        has_room.then_some(place)
    }

    /// Where the next frame would lie, if it has a block and the cached limit shows that to be free.
    #[inline(always)]
    pub fn peek_next<M: Memory>(&self, head: Head) -> Option<FrameLocation> {
        let place = place::<M>(&self.next, head);
        place.block.is_some_and(|block| block.end <= self.limit[block.area]).then_some(place)
    }

    #[inline(always)]
    fn is_free_up_to<M: Memory>(&mut self, memory: &M, which: usize, end: u64) -> bool {
        end <= self.limit[which] || {
            // Pairs with the Release in `Consumer::publish`: the reader is done with what it freed.
            self.limit[which] = memory.freed(which).load(Ordering::Acquire).wrapping_add(M::SIZES[which]);
            end <= self.limit[which]
        }
    }

    #[inline(always)]
    pub fn commit<M: Memory>(&mut self, memory: &M, head: Head, place: FrameLocation) {
        // Pairs with the Acquire in `Consumer::peek`.
        memory.head(place.slot).store(head.0 | lap_bit::<M>(self.next[SLOTS]), Ordering::Release);
        self.next[SLOTS] += 1;
        if let Some(block) = place.block {
            self.next[block.area] = block.end;
        }
    }

    pub fn frames(&self) -> u64 {
        self.next[SLOTS]
    }
}

#[derive(Default)]
pub struct Consumer {
    next: [u64; 3],
    published: [u64; 3],
}

impl Consumer {
    #[inline(always)]
    pub fn peek<M: Memory>(&self, memory: &M) -> Option<Head> {
        let head = memory.head((self.next[SLOTS] % M::SIZES[SLOTS]) as usize).load(Ordering::Acquire);
        (head & Head::LANE_BIT == lap_bit::<M>(self.next[SLOTS])).then_some(Head(head))
    }

    #[inline(always)]
    pub fn locate<M: Memory>(&self, head: Head) -> Result<FrameLocation, Malformed> {
        if !fits_slot(head) && head.payload_len() > M::BULK_LIMIT {
            return Err(Malformed("a frame is too long for the ring"));
        }
        Ok(place::<M>(&self.next, head))
    }

    /// Frees a frame, and returns whether the cursors were published to the producer. They are published a
    /// quarter of a ring at a time, as each time costs both sides a cache miss. A bulk block is large enough
    /// to be published at once.
    #[inline(always)]
    pub fn release<M: Memory>(&mut self, memory: &M, place: FrameLocation) -> bool {
        self.next[SLOTS] += 1;
        let mut is_due = self.next[SLOTS].is_multiple_of((M::SIZES[SLOTS] / 4).max(1));
        if let Some(block) = place.block {
            self.next[block.area] = block.end;
            is_due |= block.area == BULK || block.end - self.published[SMALL] >= M::SIZES[SMALL] / 4;
        }
        if is_due {
            self.publish(memory);
        }
        is_due
    }

    fn publish<M: Memory>(&mut self, memory: &M) {
        for which in [SLOTS, SMALL, BULK] {
            if self.published[which] != self.next[which] {
                memory.freed(which).store(self.next[which], Ordering::Release);
            }
        }
        self.published = self.next;
    }

    pub fn frames(&self) -> u64 {
        self.next[SLOTS]
    }
}
