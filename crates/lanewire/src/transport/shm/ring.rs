//! The rules of a single-producer, single-consumer ring, and its consumer's cursors. This code hands out
//! offsets and touches no payload.
//!
//! Every frame takes one 64-byte slot, which starts with its head. A payload that does not fit there lies in
//! a block of one of two areas (small and bulk), behind the previous block. Heads have fixed places and carry
//! a bit that flips with each lap of the ring, so neither an old head nor a payload can be mistaken for a new
//! frame. Nor can zeros, which a page holds after it was given back to the kernel.
//!
//! The producer may end a lap early, so that it touches fewer pages. The cursors then skip the rest of the lap.

use std::ops::Range;

use crate::{
    os::sync::{AtomicU32, AtomicU64, Ordering},
    wire::{Malformed, frame::Head},
};

/// The bytes of a slot after its head.
pub const INLINE: usize = 56;
/// Room at the start of an area's block for words that do not fit the slot.
pub const SPILLED_WORDS: usize = 128;

pub const SLOTS: usize = 0;
pub const SMALL: usize = 1;
pub const BULK: usize = 2;

/// Set in the head of a frame whose block starts a new lap of its area. No length in a ring needs this bit.
pub const NEW_LAP: u64 = 1 << 19;
/// Set in the head of a frame after whose block the consumer publishes its cursors at once.
pub const PUBLISH: u64 = 1 << 18;

/// What producer and consumer share. It is a trait so that loom can model a tiny ring.
pub trait Memory {
    /// The number of slots and the bytes of each area: powers of two.
    const SIZES: [u64; 3];
    /// How much of each a page holds: powers of two. A short lap of the slots takes one page.
    const PER_PAGE: [u64; 3];
    /// An area holds at least 16 blocks. With 8, its writer waits a tenth of the time.
    const SMALL_LIMIT: usize = Self::SIZES[SMALL] as usize / 16;
    const BULK_LIMIT: usize = Self::SIZES[BULK] as usize / 16;

    fn head(&self, slot: usize) -> &AtomicU64;
    /// The consumer's published cursor for the slots or for an area.
    fn freed(&self, which: usize) -> &AtomicU64;
    /// Not zero if the producer's present two laps of the slots are short. Laps change length only in pairs,
    /// so that the slots which they skip never carry the bit of the next full lap.
    fn short_laps(&self) -> &AtomicU32;
    /// Gives pages of the slots or of an area back to the kernel. They may then read as zeros.
    ///
    /// The pages must hold no frame that is yet to be freed.
    fn discard(&self, which: usize, pages: Range<usize>);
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
    /// The area's cursor behind the block.
    pub end: u64,
    /// [`NEW_LAP`] and [`PUBLISH`].
    pub flags: u64,
}

/// Whether a frame lies wholly in its slot.
#[inline(always)]
pub fn fits_slot(head: Head) -> bool {
    head.words_len() + head.payload_len() <= INLINE
}

/// The area of a frame that does not fit its slot, that area's size, and the length of the frame's block.
#[inline(always)]
pub fn block_of<M: Memory>(head: Head) -> (usize, u64, u64) {
    let spilled = if head.words_len() > INLINE { SPILLED_WORDS } else { 0 };
    let len = (spilled + head.payload_len()).next_multiple_of(64) as u64;
    match head.payload_len() <= M::SMALL_LIMIT {
        true => (SMALL, M::SIZES[SMALL], len),
        false => (BULK, M::SIZES[BULK], len),
    }
}

#[inline(always)]
pub fn lap_bit<M: Memory>(position: u64) -> u64 {
    if position & M::SIZES[SLOTS] == 0 { Head::LANE_BIT } else { 0 }
}

pub fn slots_in_lap<M: Memory>(is_short: bool) -> u64 {
    if is_short { M::PER_PAGE[SLOTS] } else { M::SIZES[SLOTS] }
}

pub struct Consumer {
    next: [u64; 3],
    /// The slots' cursor at which the cursors are next published.
    due_at: u64,
    /// The lower half of a new head is at least this, and less than 2³¹ above it. So one comparison checks
    /// both that the head has this lap's bit and that it is not zero.
    least_head: u32,
    has_short_laps: bool,
    published: [u64; 3],
    skipped_slots: u64,
}

impl Consumer {
    pub fn new<M: Memory>() -> Self {
        Self {
            next: [0; 3],
            due_at: Self::interval::<M>(true),
            least_head: lap_bit::<M>(0) as u32,
            has_short_laps: true,
            published: [0; 3],
            skipped_slots: 0,
        }
    }

    /// Cursors are published a quarter of a lap at a time, as each time costs both sides a cache miss.
    fn interval<M: Memory>(is_short: bool) -> u64 {
        (slots_in_lap::<M>(is_short) / 4).max(1)
    }

    #[inline(always)]
    pub fn peek<M: Memory>(&self, memory: &M) -> Option<Head> {
        let head = memory.head((self.next[SLOTS] % M::SIZES[SLOTS]) as usize).load(Ordering::Acquire);
        ((head as u32).wrapping_sub(self.least_head) as i32 >= 0).then_some(Head(head))
    }

    /// The oldest frame's head without the ring's flags, and where the frame lies.
    #[inline(always)]
    pub fn locate<M: Memory>(&self, head: Head) -> Result<(Head, FrameLocation), Malformed> {
        let slot = (self.next[SLOTS] % M::SIZES[SLOTS]) as usize;
        if fits_slot(head) {
            return Ok((head, FrameLocation { slot, block: None }));
        }
        let (flags, head) = (head.0 & (NEW_LAP | PUBLISH), Head(head.0 & !(NEW_LAP | PUBLISH)));
        let (area, size, len) = block_of::<M>(head);
        let start =
            if flags & NEW_LAP != 0 { (self.next[area] + size - 1) & !(size - 1) } else { self.next[area] };
        let offset = start & (size - 1);
        if head.payload_len() > M::BULK_LIMIT || offset + len > size {
            return Err(Malformed("a frame is too long for the ring"));
        }
        let block = Block { area, offset: offset as usize, end: start + len, flags };
        Ok((head, FrameLocation { slot, block: Some(block) }))
    }

    /// Frees a frame, and returns whether the caller must now [publish](Self::publish) the cursors.
    #[inline(always)]
    pub fn release<M: Memory>(&mut self, place: FrameLocation) -> bool {
        self.next[SLOTS] += 1;
        let mut is_due = self.next[SLOTS] == self.due_at;
        if let Some(block) = place.block {
            self.next[block.area] = block.end;
            is_due |=
                block.flags & PUBLISH != 0 || block.end - self.published[block.area] >= M::SIZES[SMALL] / 4;
        }
        is_due
    }

    pub fn publish<M: Memory>(&mut self, memory: &M) {
        if self.next[SLOTS] == self.due_at {
            self.follow_laps(memory);
        }
        for which in [SLOTS, SMALL, BULK] {
            if self.published[which] != self.next[which] {
                memory.freed(which).store(self.next[which], Ordering::Release);
            }
        }
        self.published = self.next;
    }

    /// Learns the length of new laps, skips the rest of a short one, and sets the next time to publish.
    fn follow_laps<M: Memory>(&mut self, memory: &M) {
        let (size, next) = (M::SIZES[SLOTS], &mut self.next[SLOTS]);
        if *next % (2 * size) == Self::interval::<M>(true) {
            // The producer stored it before the pair's first head, and stores it again only after it has seen
            // a cursor in the pair's second lap.
            self.has_short_laps = memory.short_laps().load(Ordering::Relaxed) != 0;
        }
        if self.has_short_laps && *next % size == M::PER_PAGE[SLOTS] {
            *next += size - M::PER_PAGE[SLOTS];
            self.skipped_slots += size - M::PER_PAGE[SLOTS];
        }
        let interval = Self::interval::<M>(self.has_short_laps || next.is_multiple_of(2 * size));
        self.due_at = (*next | (interval - 1)) + 1;
        self.least_head = lap_bit::<M>(*next).max(1) as u32;
    }

    pub fn frames(&self) -> u64 {
        self.next[SLOTS] - self.skipped_slots
    }
}
