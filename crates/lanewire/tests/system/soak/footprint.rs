//! What a process holds: live heap, shared mappings, threads and descriptors.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    array,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    data::{KIB, MIB},
    usage,
};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static LIVE_BLOCKS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        LIVE_BLOCKS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        LIVE_BLOCKS.fetch_sub(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

pub const NAMES: [&str; 5] = ["heap bytes", "heap blocks", "mappings", "threads", "descriptors"];

#[derive(Clone, Copy, Debug)]
pub struct Footprint(pub [usize; NAMES.len()]);

impl Footprint {
    /// What may be added while peers are connected: lanes keep some buffers and mappings for their next use, and
    /// a rail may have been down at the start.
    pub const SLACK_CONNECTED: Self = Self([64 * MIB, 1000, 16, 0, 12]);
    /// What may be added once all peers have gone: tables keep the size of their busiest moment.
    pub const SLACK_ALONE: Self = Self([512 * KIB, 64, 0, 0, 0]);

    pub fn of_this_process() -> Self {
        let (bytes, blocks) = (LIVE_BYTES.load(Relaxed), LIVE_BLOCKS.load(Relaxed));
        let threads = usage::field_of("/proc/self/status", "Threads").parse().unwrap();
        Self([bytes, blocks, usage::shared_mappings().len(), threads, usage::descriptors().len()])
    }

    pub fn to_text(self) -> String {
        self.0.map(|number| number.to_string()).join(" ")
    }

    pub fn from_text(text: &str) -> Self {
        let mut numbers = text.split(' ').map(|number| number.parse().unwrap());
        Self(array::from_fn(|_| numbers.next().unwrap()))
    }

    /// The name of the first measure that has grown by more than its slack.
    pub fn growth_since(self, before: Self, slack: Self) -> Option<&'static str> {
        (0..NAMES.len()).find(|&at| self.0[at] > before.0[at] + slack.0[at]).map(|at| NAMES[at])
    }
}
