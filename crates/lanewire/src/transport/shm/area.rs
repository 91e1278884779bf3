//! The producer's account of one part of a ring (the slots, the small area or the bulk area): its laps, and
//! which of its pages take memory.
//!
//! A *cursor* grows by the area's whole size with each lap, however short the lap was. An *offset* counts from
//! the start of the present lap. Both are in slots or in bytes, as the area's size is.

use std::{mem, ops::Range};

use super::{
    budget::{Demand, PageBudget, Share},
    ring::{BULK, Memory, SLOTS},
};
use crate::os::sync::{AtomicU64, Ordering};

/// A bit for each page of an area.
type PageSet = u128;
pub const MAX_PAGES: usize = PageSet::BITS as usize;
/// A bulk area that is in use keeps at least this many pages, which hold one short chunk.
pub const LEAST_BULK_PAGES: usize = 4;
/// More traffic than this is not counted, so that a busy past fades within a few reviews.
const MAX_TRAFFIC: u64 = 1 << 14;

fn first_pages(count: usize) -> PageSet {
    if count < MAX_PAGES { (1 << count) - 1 } else { PageSet::MAX }
}

fn count(pages: PageSet) -> usize {
    pages.count_ones() as usize
}

pub struct Area {
    which: usize,
    size: u64,
    /// The base 2 logarithm of what a page holds.
    page_bits: u32,
    /// The cursors at which the present lap began, and at which the one before it ended.
    lap_start: u64,
    last_lap_end: u64,
    skipped: u64,
    /// The consumer's cursor, as last loaded.
    freed: u64,
    resident: PageSet,
    /// A lap ends within this many pages, as the last review decided.
    allowed: usize,
    /// The pages that would have kept the producer from finding the area full.
    wanted: usize,
    /// The pages of the longest block that had to go beyond those allowed.
    needed: usize,
    /// The pages written lately.
    traffic: u64,
    written_at_review: u64,
    /// The lap in which the area last reported a shortage.
    reported_lap: Option<u64>,
}

impl Area {
    pub fn new<M: Memory>(which: usize) -> Self {
        Self {
            which,
            size: M::SIZES[which],
            page_bits: M::PER_PAGE[which].ilog2(),
            lap_start: 0,
            last_lap_end: 0,
            skipped: 0,
            freed: 0,
            resident: 0,
            allowed: MAX_PAGES,
            wanted: 0,
            needed: 0,
            traffic: 0,
            written_at_review: 0,
            reported_lap: None,
        }
    }

    pub fn offset_of(&self, cursor: u64) -> u64 {
        cursor - self.lap_start
    }

    /// How far the cursor has moved without anything being written.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    pub fn resident_pages(&self) -> usize {
        count(self.resident)
    }

    /// Whatever a faulty consumer publishes, the result only grows, and never passes the producer's cursor.
    pub fn load_freed(&mut self, published: &AtomicU64, next: u64) {
        // Pairs with the Release in `Consumer::publish`: the reader is done with what it freed.
        self.set_freed(published.load(Ordering::Acquire).min(next).max(self.freed));
    }

    fn set_freed(&mut self, freed: u64) {
        self.freed = if freed >= self.last_lap_end { freed.max(self.lap_start) } else { freed };
    }

    pub fn is_free_up_to(&self, cursor: u64) -> bool {
        cursor <= self.freed + self.size
    }

    /// Whether a block of this length could lie at the area's start.
    pub fn can_start_lap(&self, next: u64, len: u64) -> bool {
        self.freed == next || self.lap_start + len <= self.freed
    }

    /// Ends the lap at the cursor `next`, and returns the cursor at the start of the new one. The consumer must
    /// have left the lap before, as only two laps are kept track of.
    pub fn start_lap(&mut self, next: u64) -> u64 {
        (self.last_lap_end, self.lap_start) = (next, self.lap_start + self.size);
        self.skipped += self.lap_start - next;
        self.set_freed(self.freed);
        self.lap_start
    }

    fn pages_up_to(&self, offset: u64) -> usize {
        ((offset + (1 << self.page_bits) - 1) >> self.page_bits) as usize
    }

    fn pages_of(&self, offsets: Range<u64>) -> PageSet {
        if offsets.is_empty() {
            return 0;
        }
        first_pages(self.pages_up_to(offsets.end)) & !first_pages((offsets.start >> self.page_bits) as usize)
    }

    /// The pages that can be written without asking the budget.
    fn usable(&self) -> PageSet {
        self.resident & first_pages(self.allowed)
    }

    pub fn has(&self, offsets: Range<u64>) -> bool {
        self.pages_of(offsets) & !self.usable() == 0
    }

    /// The cursor up to which the producer can go on from the offset `from`, in a lap of at most `lap_len`.
    pub fn limit(&self, from: u64, lap_len: u64) -> u64 {
        let usable = self.usable() | first_pages((from >> self.page_bits) as usize);
        let end = (u64::from(usable.trailing_ones()) << self.page_bits).max(from).min(lap_len);
        (self.lap_start + end).min(self.freed + self.size)
    }

    /// Notes that there was no room for `len` more. The area then wants twice what that would have taken.
    pub fn note_full(&mut self, len: u64) {
        let whole = self.pages_up_to(self.size);
        if self.wanted < whole {
            self.wanted = self.wanted.max(2 * (self.resident_pages() + self.pages_up_to(len))).min(whole);
        }
    }

    /// Whether the lap may go on through these offsets. A refusal that matters asks for a review, but only once
    /// in a lap, so that a producer which waits for a stopped consumer comes to rest.
    pub fn may_use(&mut self, offsets: Range<u64>, budget: &PageBudget) -> bool {
        let (end, missing) = (self.pages_up_to(offsets.end), count(self.pages_of(offsets) & !self.resident));
        let is_wanted = end <= self.wanted;
        let is_granted = end <= self.allowed
            && (missing == 0 || budget.is_ample() || (is_wanted && missing <= budget.room()));
        if !is_granted && is_wanted && self.reported_lap.replace(self.lap_start) != Some(self.lap_start) {
            budget.report_shortage();
        }
        is_granted
    }

    /// Charges the pages of these offsets. It cannot fail, as a ring must carry a frame whatever others hold.
    pub fn occupy(&mut self, offsets: Range<u64>, budget: &PageBudget) {
        let end = self.pages_up_to(offsets.end);
        if offsets.start == 0 && end > self.allowed {
            (self.needed, self.allowed) = (end, end);
        }
        let missing = self.pages_of(offsets) & !self.resident;
        if missing != 0 {
            self.resident |= missing;
            budget.charge(count(missing));
        }
    }

    pub fn pages_in_reach(&self, budget: &PageBudget) -> usize {
        self.allowed.min(self.resident_pages() + budget.room())
    }

    /// The pages that cannot be given back: those that the consumer has yet to free, and those that it polls.
    fn pinned(&self, next: u64) -> PageSet {
        let (offset, last_start) = (self.offset_of(next), self.lap_start.saturating_sub(self.size));
        let unread = match self.freed.checked_sub(self.lap_start) {
            Some(freed) => self.pages_of(freed..offset),
            None => {
                let of_last_lap = self.freed.saturating_sub(last_start)..self.last_lap_end - last_start;
                self.pages_of(of_last_lap) | self.pages_of(0..offset)
            }
        };
        let polled = if self.which == SLOTS { 1 | self.pages_of(offset..offset + 1) } else { 0 };
        (unread | polled) & self.resident
    }

    pub fn pages_written(&self, next: u64) -> u64 {
        (next - self.skipped) >> self.page_bits
    }

    /// Counts the traffic since the last review, and says how many pages the area must and could have. With
    /// `ages`, earlier traffic counts half from now on.
    pub fn demand(&mut self, next: u64, ages: bool) -> Demand {
        let written = next - self.skipped;
        let new = written - mem::replace(&mut self.written_at_review, written);
        self.traffic = MAX_TRAFFIC.min((self.traffic >> u8::from(ages)) + new.div_ceil(1 << self.page_bits));
        let least = if self.traffic == 0 {
            (self.wanted, self.needed) = (0, 0);
            count(self.pinned(next))
        } else {
            self.needed.max(if self.which == BULK { LEAST_BULK_PAGES } else { 1 })
        };
        Demand { traffic: self.traffic, least, most: least.max(self.wanted).max(self.resident_pages()) }
    }

    /// Passes the runs of pages beyond the share to `discard`. True if some are pinned, and so remain.
    pub fn shrink_to(
        &mut self,
        share: Share,
        next: u64,
        budget: &PageBudget,
        mut discard: impl FnMut(Range<usize>),
    ) -> bool {
        let pinned = self.pinned(next);
        // An idle area's share includes its pinned pages, wherever they lie.
        let kept = if self.traffic == 0 { share.kept.saturating_sub(count(pinned)) } else { share.kept };
        let kept = if self.resident_pages() <= share.kept { share.allowed } else { kept };
        let excess = self.resident & !first_pages(kept.max(usize::from(self.which == SLOTS)));
        let mut freed = excess & !pinned;
        (self.resident, self.allowed) = (self.resident & !freed, share.allowed);
        budget.refund(count(freed));
        while freed != 0 {
            let start = freed.trailing_zeros() as usize;
            let end = start + (freed >> start).trailing_ones() as usize;
            discard(start..end);
            freed &= !first_pages(end);
        }
        excess & pinned != 0
    }
}
