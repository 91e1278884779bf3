//! The producer's cursors of a ring. A frame is placed by one comparison with a cached limit. Only at that
//! limit does the producer load the consumer's cursors, take more pages, or start a new lap.

use std::sync::Arc;

use super::{
    area::Area,
    budget::{Demand, PageBudget, Share},
    ring::{
        BULK, Block, FrameLocation, Memory, NEW_LAP, PUBLISH, SLOTS, SMALL, block_of, fits_slot, lap_bit,
        slots_in_lap,
    },
};
use crate::{os::sync::Ordering, wire::frame::Head};

pub struct Producer {
    next: [u64; 3],
    /// How far writing may go: within the lap, in pages that the ring has, and up to what was last seen freed.
    limit: [u64; 3],
    /// For the slots, the present lap's bit. For an area, [`PUBLISH`] unless its last block went without.
    flags: [u64; 3],
    pages: Box<RingPages>,
}

struct RingPages {
    areas: [Area; 3],
    has_short_laps: bool,
    budget: Arc<PageBudget>,
}

impl Drop for RingPages {
    fn drop(&mut self) {
        self.budget.remove_ring(self.areas.iter().map(Area::resident_pages).sum());
    }
}

impl Producer {
    pub fn new<M: Memory>(budget: Arc<PageBudget>) -> Self {
        budget.add_ring();
        let mut areas = [SLOTS, SMALL, BULK].map(Area::new::<M>);
        // The consumer polls the first slot from the start.
        areas[SLOTS].occupy(0..1, &budget);
        let pages = Box::new(RingPages { areas, has_short_laps: false, budget });
        Self { next: [0; 3], limit: [0; 3], flags: [0, PUBLISH, PUBLISH], pages }
    }

    /// The payload must not be longer than `M::BULK_LIMIT`. A place that is returned must be committed.
    #[inline(always)]
    pub fn reserve<M: Memory>(&mut self, memory: &M, head: Head) -> Option<FrameLocation> {
        if self.next[SLOTS] >= self.limit[SLOTS] && !self.find_slot(memory) {
            return None;
        }
        let slot = self.next_slot::<M>();
        if fits_slot(head) {
            return Some(FrameLocation { slot, block: None });
        }
        let (area, size, len) = block_of::<M>(head);
        let is_within_limit = self.next[area] + len <= self.limit[area];
        let flags = if is_within_limit { self.flags[area] } else { self.find_block(memory, area, len)? };
        Some(FrameLocation { slot, block: Some(self.next_block(area, size, len, flags)) })
    }

    /// Where the next frame would lie, if it has a block and the cached limit shows that to be free.
    #[inline(always)]
    pub fn peek_next<M: Memory>(&self, head: Head) -> Option<FrameLocation> {
        let (area, size, len) = block_of::<M>(head);
        let block = self.next_block(area, size, len, 0);
        (!fits_slot(head) && block.end <= self.limit[area])
            .then_some(FrameLocation { slot: self.next_slot::<M>(), block: Some(block) })
    }

    #[inline(always)]
    pub fn next_slot<M: Memory>(&self) -> usize {
        (self.next[SLOTS] % M::SIZES[SLOTS]) as usize
    }

    #[inline(always)]
    fn next_block(&self, area: usize, size: u64, len: u64, flags: u64) -> Block {
        Block { area, offset: (self.next[area] & (size - 1)) as usize, end: self.next[area] + len, flags }
    }

    #[inline(always)]
    pub fn commit<M: Memory>(&mut self, memory: &M, head: Head, place: FrameLocation) {
        let flags = self.flags[SLOTS] | place.block.map_or(0, |block| block.flags);
        // Pairs with the Acquire in `Consumer::peek`.
        memory.head(place.slot).store(head.0 | flags, Ordering::Release);
        self.next[SLOTS] += 1;
        if let Some(block) = place.block {
            self.next[block.area] = block.end;
        }
    }

    /// Moves the slots' limit on. False if no slot is free.
    #[cold]
    #[inline(never)]
    fn find_slot<M: Memory>(&mut self, memory: &M) -> bool {
        let RingPages { areas: [slots, ..], has_short_laps, budget } = &mut *self.pages;
        let (size, next) = (M::SIZES[SLOTS], &mut self.next[SLOTS]);
        slots.load_freed(memory.freed(SLOTS), *next);
        let starts_lap = slots.offset_of(*next) == slots_in_lap::<M>(*has_short_laps);
        if !if starts_lap { slots.can_start_lap(*next, 1) } else { slots.is_free_up_to(*next + 1) } {
            slots.note_full(size);
            return false;
        }
        if starts_lap {
            *next = slots.start_lap(*next);
        }
        if next.is_multiple_of(2 * size) {
            // Most peers of a large job never get a second frame, let alone a lap of them.
            let is_long = (*next != 0 || budget.has_few_rings()) && slots.may_use(0..size, budget);
            if is_long {
                slots.occupy(0..size, budget);
            }
            if std::mem::replace(has_short_laps, !is_long) == is_long {
                memory.short_laps().store(u32::from(!is_long), Ordering::Relaxed);
            }
        }
        let offset = slots.offset_of(*next);
        slots.occupy(offset..offset + 1, budget);
        self.limit[SLOTS] = slots.limit(offset + 1, slots_in_lap::<M>(*has_short_laps));
        self.flags[SLOTS] = lap_bit::<M>(*next);
        true
    }

    /// Moves an area's cursor to where a block of `len` bytes can lie, and returns the flags for its head.
    #[inline(never)]
    fn find_block<M: Memory>(&mut self, memory: &M, which: usize, len: u64) -> Option<u64> {
        let RingPages { areas, budget, .. } = &mut *self.pages;
        let (area, size, next) = (&mut areas[which], M::SIZES[which], &mut self.next[which]);
        area.load_freed(memory.freed(which), *next);
        let (offset, can_start_lap) = (area.offset_of(*next), area.can_start_lap(*next, len));
        let (starts_lap, flags) = if offset + len > size {
            // A whole area has room for the consumer to publish late. A bulk block is worth publishing anyway.
            (true, if which == SMALL { 0 } else { PUBLISH })
        } else if offset == 0 || area.has(offset..offset + len) {
            (false, self.flags[which])
        } else {
            if !can_start_lap {
                area.note_full(len);
            }
            match area.may_use(offset..offset + len, budget) {
                true => (false, self.flags[which]),
                // The producer may wait for the area's start only behind a block that will be published.
                false => (can_start_lap || self.flags[which] == PUBLISH, PUBLISH),
            }
        };
        if !if starts_lap { can_start_lap } else { area.is_free_up_to(*next + len) } {
            area.note_full(len);
            return None;
        }
        if starts_lap {
            *next = area.start_lap(*next);
        }
        let offset = area.offset_of(*next);
        area.occupy(offset..offset + len, budget);
        (self.limit[which], self.flags[which]) = (area.limit(offset + len, size), flags);
        Some(if starts_lap { flags | NEW_LAP } else { flags })
    }

    pub fn frames(&self) -> u64 {
        self.next[SLOTS] - self.pages.areas[SLOTS].skipped()
    }

    /// How many pages of the bulk area are in use, or could be taken now.
    pub fn bulk_pages_in_reach(&self) -> usize {
        self.pages.areas[BULK].pages_in_reach(&self.pages.budget)
    }

    pub fn pages_written(&self) -> u64 {
        self.pages.areas.iter().zip(self.next).map(|(area, next)| area.pages_written(next)).sum()
    }

    /// What the slots and the areas ask of a review. See [`Area::demand`].
    pub fn demands<M: Memory>(&mut self, memory: &M, ages: bool) -> [Demand; 3] {
        [SLOTS, SMALL, BULK].map(|which| {
            let (area, next) = (&mut self.pages.areas[which], self.next[which]);
            area.load_freed(memory.freed(which), next);
            area.demand(next, ages)
        })
    }

    /// Gives back the pages beyond each share. True if some of them must wait for the consumer.
    pub fn shrink_to<M: Memory>(&mut self, memory: &M, shares: [Share; 3]) -> bool {
        self.limit = [0; 3];
        let RingPages { areas, budget, .. } = &mut *self.pages;
        let shrink = |which: usize| {
            areas[which].shrink_to(shares[which], self.next[which], budget, |it| memory.discard(which, it))
        };
        [SLOTS, SMALL, BULK].map(shrink).contains(&true)
    }
}
