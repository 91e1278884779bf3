//! Where the parts of a ring lie in a pair's mapping.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull};

use super::{
    doorbell::Doorbell,
    ring::{BULK, FrameLocation, INLINE, Memory, SLOTS, SMALL, SPILLED_WORDS},
};
use crate::{
    os::{
        mapping,
        sync::{AtomicU32, AtomicU64},
    },
    wire::frame::Head,
};

/// One direction of a mapping: a page of control words, the slots and the two areas.
#[derive(Clone, Copy)]
pub struct Half(pub NonNull<u8>);

// SAFETY: it points into a mapping that its owner keeps alive, and mappings belong to no thread.
unsafe impl Send for Half {}

impl Half {
    /// The unit in which memory is counted and given back, whatever the size of the system's pages.
    pub const PAGE: usize = 4096;
    pub const CONTROL_PAGES: usize = Self::SLOTS_AT / Self::PAGE;
    pub const FREED_AT: usize = 0;
    /// Two cache lines away from the cursors, as processors prefetch lines in pairs.
    const DOORBELL_AT: usize = 128;
    const ROUTES_AT: usize = 256;
    const SHORT_LAPS_AT: usize = 260;
    pub const SLOTS_AT: usize = 4096;
    const SMALL_AT: usize = Self::SLOTS_AT + Self::SIZES[SLOTS] as usize * 64;
    const BULK_AT: usize = Self::SMALL_AT + Self::SIZES[SMALL] as usize;
    pub const LEN: usize = Self::BULK_AT + Self::SIZES[BULK] as usize;

    #[inline(always)]
    fn at(self, offset: usize) -> *mut u8 {
        debug_assert!(offset < Self::LEN);
        self.0.as_ptr().wrapping_add(offset)
    }

    /// The doorbell of the side that reads this half.
    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell<'_> {
        // SAFETY: the word is aligned, lies in the mapping and is only ever accessed atomically.
        Doorbell(unsafe { &*self.at(Self::DOORBELL_AT).cast::<AtomicU32>() })
    }

    /// The bitmask of the size classes that the writer stores non-temporally. It is only a hint for how the
    /// reader copies them.
    #[inline(always)]
    pub fn routes(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { &*self.at(Self::ROUTES_AT).cast() }
    }

    #[inline(always)]
    pub fn behind_head(self, place: FrameLocation) -> *mut u8 {
        self.at(Self::SLOTS_AT + place.slot * 64 + 8)
    }

    /// Where a frame's words and its payload lie. The ring keeps both within this half.
    #[inline(always)]
    pub fn parts(self, head: Head, place: FrameLocation) -> (*mut u8, *mut u8) {
        let in_slot = self.behind_head(place);
        let Some(block) = place.block else { return (in_slot, in_slot.wrapping_add(head.words_len())) };
        let in_area = self.at(if block.area == BULK { Self::BULK_AT } else { Self::SMALL_AT } + block.offset);
        if head.words_len() > INLINE {
            (in_area, in_area.wrapping_add(SPILLED_WORDS))
        } else {
            (in_slot, in_area)
        }
    }
}

impl Memory for Half {
    // The bulk area is as large as it can be while it stays in a core's own cache.
    const SIZES: [u64; 3] = [512, 64 << 10, 512 << 10];
    const PER_PAGE: [u64; 3] = [Self::PAGE as u64 / 64, Self::PAGE as u64, Self::PAGE as u64];

    #[inline(always)]
    fn head(&self, slot: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, lies in the mapping and is only ever accessed atomically.
        unsafe { &*self.at(Self::SLOTS_AT + slot % Self::SIZES[SLOTS] as usize * 64).cast() }
    }

    #[inline(always)]
    fn freed(&self, which: usize) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { &*self.at(Self::FREED_AT + which % 3 * 8).cast() }
    }

    fn short_laps(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { &*self.at(Self::SHORT_LAPS_AT).cast() }
    }

    fn discard(&self, which: usize, pages: Range<usize>) {
        let bounds = [Self::SLOTS_AT, Self::SMALL_AT, Self::BULK_AT, Self::LEN];
        let (start, len) = (bounds[which] + pages.start * Self::PAGE, pages.len() * Self::PAGE);
        assert!(start + len <= bounds[which + 1]);
        // SAFETY: the pages lie in the mapping, which is reached only through atomics and raw pointers.
        unsafe { mapping::discard(self.at(start), len) }
    }
}
