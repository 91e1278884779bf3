//! loom models of the ring's cursors and of the doorbell, on rings so small that three frames wrap them.
#![allow(unsafe_code)]

use loom::{cell::UnsafeCell, sync::Arc, thread};

use super::{
    doorbell::{Doorbell, FENCED, FRAMES, SPACE},
    ring::{Consumer, FrameLocation, Memory, Producer},
};
use crate::{
    os::{
        barrier,
        sync::{AtomicU32, AtomicU64},
    },
    wire::frame::{Head, Kind, Mode},
};

const IN_SLOT: usize = 8;
const IN_SMALL_AREA: usize = 64;
const IN_BULK_AREA: usize = 128;

/// Each area holds two blocks. A cell stands for the bytes of a slot or of a block.
struct Tiny<const SLOTS: usize> {
    heads: [AtomicU64; SLOTS],
    freed: [AtomicU64; 3],
    slots: [UnsafeCell<u32>; SLOTS],
    blocks: [[UnsafeCell<u32>; 2]; 2],
    doorbell: AtomicU32,
}

impl<const SLOTS: usize> Memory for Tiny<SLOTS> {
    const SIZES: [u64; 3] = [SLOTS as u64, 2 * IN_SMALL_AREA as u64, 2 * IN_BULK_AREA as u64];
    const SMALL_LIMIT: usize = IN_SMALL_AREA;
    const BULK_LIMIT: usize = IN_BULK_AREA;

    fn head(&self, slot: usize) -> &AtomicU64 {
        &self.heads[slot]
    }

    fn freed(&self, which: usize) -> &AtomicU64 {
        &self.freed[which]
    }
}

impl<const SLOTS: usize> Tiny<SLOTS> {
    fn new(has_heavy_barrier: bool) -> Arc<Self> {
        barrier::MODEL_HAS_HEAVY.set(has_heavy_barrier);
        Arc::new(Self {
            heads: std::array::from_fn(|_| AtomicU64::new(0)),
            freed: Default::default(),
            slots: std::array::from_fn(|_| UnsafeCell::new(0)),
            blocks: Default::default(),
            doorbell: AtomicU32::new(if has_heavy_barrier { 0 } else { FENCED }),
        })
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
        let place = consumer.locate::<Self>(head).unwrap();
        // SAFETY: loom checks that nothing writes the cell.
        assert_eq!(self.cell(place).with(|payload| unsafe { *payload }), head.aux());
        Some((head.aux(), consumer.release(self, place)))
    }
}

fn three_frames<const SLOTS: usize>(len: usize) {
    loom::model(move || {
        let ring = Tiny::<SLOTS>::new(true);
        let (written, mut producer, mut consumer) = (ring.clone(), Producer::default(), Consumer::default());
        let writer = thread::spawn(move || {
            (1..=3).take_while(|&number| written.write(&mut producer, number, len)).count()
        });
        let mut numbers: Vec<_> = (0..3).filter_map(|_| Some(ring.read(&mut consumer)?.0)).collect();
        let count = writer.join().unwrap();
        numbers.extend(std::iter::from_fn(|| Some(ring.read(&mut consumer)?.0)));
        assert!(count >= 2);
        assert_eq!(numbers, [1, 2, 3][..count]);
    });
}

#[test]
fn a_slot_is_reused_only_once_read() {
    three_frames::<2>(IN_SLOT);
}

#[test]
fn a_block_is_reused_only_once_read() {
    three_frames::<4>(IN_SMALL_AREA);
    three_frames::<4>(IN_BULK_AREA);
}

/// What a sleeper does before its last check of the ring. A heavy barrier begins with a full one.
fn ask(doorbell: &AtomicU32, event: u32) {
    if Doorbell(doorbell).ask(event) {
        barrier::full();
    }
}

#[test]
fn a_reader_never_sleeps_through_a_frame() {
    for has_heavy_barrier in [true, false] {
        loom::model(move || {
            let ring = Tiny::<2>::new(has_heavy_barrier);
            let written = ring.clone();
            let writer = thread::spawn(move || {
                assert!(written.write(&mut Producer::default(), 1, IN_SLOT));
                Doorbell(&written.doorbell).must_ring(FRAMES)
            });
            ask(&ring.doorbell, FRAMES);
            let has_seen = ring.read(&mut Consumer::default()).is_some();
            assert!(writer.join().unwrap() || has_seen);
        });
    }
}

#[test]
fn a_writer_never_sleeps_through_freed_space() {
    for has_heavy_barrier in [true, false] {
        loom::model(move || {
            let (ring, mut producer) = (Tiny::<2>::new(has_heavy_barrier), Producer::default());
            assert!((1..=2).all(|number| ring.write(&mut producer, number, IN_SLOT)));
            let read = ring.clone();
            let reader = thread::spawn(move || {
                read.read(&mut Consumer::default()).unwrap().1 && Doorbell(&read.doorbell).must_ring(SPACE)
            });
            ask(&ring.doorbell, SPACE);
            let has_written = ring.write(&mut producer, 3, IN_SLOT);
            assert!(reader.join().unwrap() || has_written);
        });
    }
}
