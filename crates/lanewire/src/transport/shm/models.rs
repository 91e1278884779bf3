//! loom models of the ring's cursors and of the doorbell, on rings so small that three frames wrap them.
#![allow(unsafe_code)]

use std::ops::Range;

use loom::{cell::UnsafeCell, sync::Arc, thread};

use super::{
    budget::{PageBudget, Share},
    doorbell::{Doorbell, FENCES_AFTER_REQUEST, FRAMES, SPACE, WakeRequest},
    producer::Producer,
    ring::{Consumer, FrameLocation, Memory},
};
use crate::{
    os::{
        barrier,
        poller::EventFd,
        sync::{AtomicU32, AtomicU64, Ordering},
    },
    wire::frame::{Head, Kind, Mode},
};

const IN_SLOT: usize = 8;
const IN_SMALL_AREA: usize = 64;
const IN_BULK_AREA: usize = 128;

/// Each area holds two blocks, and the slots and the areas have two pages each.
/// A cell stands for the bytes of a slot or of a block.
struct Tiny<const SLOTS: usize> {
    heads: [AtomicU64; SLOTS],
    freed: [AtomicU64; 3],
    slots: [UnsafeCell<u32>; SLOTS],
    blocks: [[UnsafeCell<u32>; 2]; 2],
    short_laps: AtomicU32,
    doorbell: AtomicU32,
}

impl<const SLOTS: usize> Memory for Tiny<SLOTS> {
    const SIZES: [u64; 3] = [SLOTS as u64, 2 * IN_SMALL_AREA as u64, 2 * IN_BULK_AREA as u64];
    const PER_PAGE: [u64; 3] = [SLOTS as u64 / 2, IN_SMALL_AREA as u64, IN_BULK_AREA as u64];
    const SMALL_LIMIT: usize = IN_SMALL_AREA;
    const BULK_LIMIT: usize = IN_BULK_AREA;

    fn head(&self, slot: usize) -> &AtomicU64 {
        &self.heads[slot]
    }

    fn freed(&self, which: usize) -> &AtomicU64 {
        &self.freed[which]
    }

    fn short_laps(&self) -> &AtomicU32 {
        &self.short_laps
    }

    fn discard(&self, which: usize, pages: Range<usize>) {
        let cells = if which == super::ring::SLOTS {
            let slots = pages.start * SLOTS / 2..pages.end * SLOTS / 2;
            self.heads[slots.clone()].iter().for_each(|head| head.store(0, Ordering::Relaxed));
            &self.slots[slots]
        } else {
            &self.blocks[which - 1][pages]
        };
        // SAFETY: loom checks that nothing else has the cell.
        cells.iter().for_each(|cell| cell.with_mut(|payload| unsafe { *payload = 0 }));
    }
}

impl<const SLOTS: usize> Tiny<SLOTS> {
    fn new() -> Arc<Self> {
        // No ring may count on a heavy barrier.
        barrier::MODEL_HAS_HEAVY.set(false);
        Arc::new(Self {
            heads: std::array::from_fn(|_| AtomicU64::new(0)),
            freed: Default::default(),
            slots: std::array::from_fn(|_| UnsafeCell::new(0)),
            blocks: Default::default(),
            short_laps: AtomicU32::new(0),
            doorbell: AtomicU32::new(0),
        })
    }

    fn ends(&self) -> (Producer, Consumer) {
        let budget = PageBudget::new(EventFd::new().unwrap().into());
        (Producer::new::<Self>(budget), Consumer::new::<Self>())
    }

    fn shrink(&self, producer: &mut Producer) {
        producer.demands(self, false);
        producer.shrink_to(self, [Share { kept: 0, allowed: 0 }; 3]);
    }

    fn cell(&self, place: FrameLocation) -> &UnsafeCell<u32> {
        place.block.map_or(&self.slots[place.slot], |block| {
            &self.blocks[block.area - 1][usize::from(block.offset != 0)]
        })
    }

    fn write(&self, producer: &mut Producer, number: u32, len: usize) -> bool {
        let head = Head::new(Kind::Tagged, Mode::Whole, number).sized(0, len);
        let Some(place) = producer.reserve(self, head) else { return false };
        // SAFETY: loom checks that nothing else has the cell.
        self.cell(place).with_mut(|payload| unsafe { *payload = number });
        producer.commit(self, head, place);
        true
    }

    /// The frame's number, and whether space was returned.
    fn read(&self, consumer: &mut Consumer) -> Option<(u32, bool)> {
        let head = consumer.peek(self)?;
        let (head, place) = consumer.locate::<Self>(head).unwrap();
        // SAFETY: loom checks that nothing writes the cell.
        assert_eq!(self.cell(place).with(|payload| unsafe { *payload }), head.aux());
        let is_due = consumer.release::<Self>(place);
        if is_due {
            consumer.publish(self);
        }
        Some((head.aux(), is_due))
    }
}

/// With `is_shrunk`, the writer gives back all that it can after each frame.
fn three_frames<const SLOTS: usize>(len: usize, is_shrunk: bool) {
    loom::model(move || {
        let ring = Tiny::<SLOTS>::new();
        let (written, (mut producer, mut consumer)) = (ring.clone(), ring.ends());
        let mut write = move |&number: &u32| {
            let is_written = written.write(&mut producer, number, len);
            if is_shrunk {
                written.shrink(&mut producer);
            }
            is_written
        };
        let writer = thread::spawn(move || (1..=3).take_while(&mut write).count());
        let mut numbers: Vec<_> = (0..3).filter_map(|_| Some(ring.read(&mut consumer)?.0)).collect();
        let count = writer.join().unwrap();
        numbers.extend(std::iter::from_fn(|| Some(ring.read(&mut consumer)?.0)));
        assert!(count >= 2 || is_shrunk);
        assert_eq!(numbers, [1, 2, 3][..count]);
    });
}

#[test]
fn a_slot_is_reused_only_once_read() {
    three_frames::<2>(IN_SLOT, false);
}

#[test]
fn a_block_is_reused_only_once_read() {
    three_frames::<4>(IN_SMALL_AREA, false);
    three_frames::<4>(IN_BULK_AREA, false);
}

#[test]
fn a_page_is_given_back_only_once_read() {
    three_frames::<2>(IN_SLOT, true);
    three_frames::<4>(IN_BULK_AREA, true);
}

#[test]
fn the_reader_follows_the_writer_from_short_laps_to_long_ones() {
    loom::model(|| {
        let ring = Tiny::<2>::new();
        let (written, (mut producer, mut consumer)) = (ring.clone(), ring.ends());
        producer.shrink_to(&*ring, [Share { kept: 1, allowed: 1 }; 3]);
        assert!(ring.write(&mut producer, 1, IN_SLOT) && !ring.write(&mut producer, 2, IN_SLOT));
        producer.shrink_to(&*ring, [Share { kept: 2, allowed: 2 }; 3]);
        assert!(ring.read(&mut consumer).is_some() && ring.write(&mut producer, 2, IN_SLOT));
        let writer = thread::spawn(move || {
            (3..=4).take_while(|&number| written.write(&mut producer, number, IN_SLOT)).count()
        });
        let mut numbers: Vec<_> = (0..3).filter_map(|_| Some(ring.read(&mut consumer)?.0)).collect();
        let count = writer.join().unwrap();
        numbers.extend(std::iter::from_fn(|| Some(ring.read(&mut consumer)?.0)));
        assert_eq!(numbers, [2, 3, 4][..1 + count]);
    });
}

/// The updating side's fences so far: none, or so many that its next one is its last.
const IDLE_FENCES: [u8; 2] = [0, FENCES_AFTER_REQUEST - 1];

/// A sleeper that is told that its request was unfenced checks again by a timer, which loom cannot model. So these
/// models check that it is told whenever it would miss an update, and never while the other side still fences.
#[test]
fn a_reader_never_sleeps_through_a_frame() {
    for fences in IDLE_FENCES {
        loom::model(move || {
            let ring = Tiny::<2>::new();
            let (written, (mut producer, mut consumer), mut idle_fences) =
                (ring.clone(), ring.ends(), fences);
            Doorbell(&ring.doorbell).start_fenced();
            let writer = thread::spawn(move || {
                (1..=2).any(|number| {
                    assert!(written.write(&mut producer, number, IN_SLOT));
                    Doorbell(&written.doorbell).must_ring(FRAMES, &mut idle_fences)
                })
            });
            let needs_timer = Doorbell(&ring.doorbell).ask(FRAMES) == WakeRequest::Unfenced;
            let has_seen = (0..2).all(|_| ring.read(&mut consumer).is_some());
            assert!(writer.join().unwrap() || has_seen || needs_timer);
            assert!(!needs_timer || fences != 0);
        });
    }
}

#[test]
fn a_writer_never_sleeps_through_freed_space() {
    for fences in IDLE_FENCES {
        loom::model(move || {
            let ring = Tiny::<2>::new();
            let (read, (mut producer, mut consumer), mut idle_fences) = (ring.clone(), ring.ends(), fences);
            Doorbell(&ring.doorbell).start_fenced();
            assert!((1..=2).all(|number| ring.write(&mut producer, number, IN_SLOT)));
            let reader = thread::spawn(move || {
                (0..2).any(|_| {
                    read.read(&mut consumer).unwrap().1
                        && Doorbell(&read.doorbell).must_ring(SPACE, &mut idle_fences)
                })
            });
            let needs_timer = Doorbell(&ring.doorbell).ask(SPACE) == WakeRequest::Unfenced;
            let has_written = (3..=4).all(|number| ring.write(&mut producer, number, IN_SLOT));
            assert!(reader.join().unwrap() || has_written || needs_timer);
            assert!(!needs_timer || fences != 0);
        });
    }
}
