//! The ring at its real size, against a `VecDeque` and against a peer that scribbles.
#![allow(unsafe_code)]

use std::{collections::VecDeque, os::fd::AsFd, sync::Arc};

use proptest::{collection::vec, prelude::*};

use super::{Half, MAX_PAYLOAD, PAIR_LEN, PageBudget, Reader, Share, Writer, open};
use crate::{
    memory::Source,
    os::{fork::Descriptor, mapping::Mapping, poller::EventFd, seeded, sync::Ordering},
    wire::frame::{Head, Kind, Mode},
};

type Contents = (u32, Vec<u8>, Vec<u8>);

pub fn budget() -> Arc<PageBudget> {
    PageBudget::new(Arc::new(EventFd::new().unwrap()))
}

fn read(reader: &mut Reader) -> Option<Contents> {
    let unread = reader.open(reader.peek()?).unwrap();
    let frame = unread.frame();
    let contents =
        (frame.head.aux(), Source::View(frame.words).to_vec(), Source::View(frame.payload).to_vec());
    unread.release();
    Some(contents)
}

/// What a review may decide, and more: shares that are as small as can be, or have no relation to each other.
fn shares() -> impl Strategy<Value = Option<[Share; 3]>> {
    let pages = || prop_oneof![0..3usize, 0..20usize, Just(128)];
    let share = (pages(), pages()).prop_map(|(kept, more)| Share { kept, allowed: kept.max(more) });
    proptest::option::of(proptest::array::uniform3(share))
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![0..70usize, 0..9000usize, 8185..8200usize, 0..=MAX_PAYLOAD, Just(MAX_PAYLOAD)]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_ring_is_a_queue(
        bursts in vec((0..16usize, lengths(), 0..600usize, 0..600usize, shares()), 1..40),
        held_by_others in prop_oneof![Just(0), 400..1100usize],
        through_memory in any::<u32>(),
        ownership_limit in proptest::array::uniform2(prop_oneof![Just(0), Just(4096), Just(usize::MAX)]),
    ) {
        let budget = budget();
        budget.charge(held_by_others);
        let (mut writer, mut reader) = open(Mapping::create(PAIR_LEN).unwrap().0, None, true, budget);
        // Either route must do, whatever the reader has been told.
        writer.router = Some(Box::default());
        [writer.ownership_limit, reader.ownership_limit] = ownership_limit;
        writer.outgoing.routes().store(through_memory, Ordering::Relaxed);
        let pattern: Vec<u8> = (0..MAX_PAYLOAD + 251).map(|at| (at % 251) as u8).collect();
        let (mut model, mut number) = (VecDeque::new(), 0u32);
        for (word_count, len, writes, reads, shares) in bursts {
            for _ in 0..writes {
                number += 1;
                let words: Vec<_> = (0..word_count as u64).map(|word| !(word << 32 | u64::from(number))).collect();
                let payload = &pattern[number as usize % 251..][..len];
                if !writer.write(Head::new(Kind::Tagged, Mode::Whole, number), &words, Source::of(payload)) {
                    prop_assert!(!model.is_empty(), "an empty ring refused a frame");
                    break;
                }
                model.push_back((number, words.iter().flat_map(|word| word.to_le_bytes()).collect(), payload.into()));
            }
            for _ in 0..reads {
                prop_assert!(read(&mut reader) == model.pop_front());
            }
            prop_assert_eq!(writer.frames() - reader.frames(), model.len() as u64);
            if let Some(shares) = shares {
                writer.demands(true);
                writer.shrink_to(shares);
            }
        }
        prop_assert!(std::iter::from_fn(|| read(&mut reader)).eq(model));
    }

    #[test]
    fn no_head_or_cursor_leads_out_of_the_mapping(
        heads in vec((any::<u64>(), prop_oneof![50 => lengths(), 1 => 0..1usize << 20]), 512),
        cursors in any::<[u64; 3]>(),
    ) {
        let (mapping, file) = Mapping::create(PAIR_LEN).unwrap();
        let scribbled = Mapping::attach(&file, PAIR_LEN).unwrap();
        // SAFETY: the offsets below are aligned and lie in the mapping, which only this thread uses.
        let scribble = |offset: usize, word| unsafe { scribbled.base().add(offset).cast::<u64>().write(word) };
        let (mut writer, mut reader) = open(mapping, None, false, budget());
        for (slot, &(bits, len)) in heads.iter().enumerate() {
            scribble(Half::SLOTS_AT + slot * 64, bits & !0x3_ffff | len as u64 | Head::LANE_BIT | 1 << 24);
        }
        for _ in heads {
            let Ok(unread) = reader.open(reader.peek().unwrap()) else { break };
            let half = unread.reader.incoming;
            let (words, payload) = half.parts(unread.head, unread.place);
            for (start, len) in [(words, unread.head.words_len()), (payload, unread.head.payload_len())] {
                let offset = start.addr() - half.0.addr().get();
                prop_assert!(offset >= Half::SLOTS_AT && offset + len <= Half::LEN);
            }
            unread.release();
        }
        cursors.iter().enumerate().for_each(|(which, &cursor)| scribble(Half::FREED_AT + which * 8, cursor));
        for _ in 0..40 {
            writer.write(Head::new(Kind::Chunk, Mode::Whole, 0), &[0; 15], Source::of(&[0xff; MAX_PAYLOAD]));
            writer.demands(true);
            writer.shrink_to([Share { kept: 0, allowed: 0 }; 3]);
        }
        // SAFETY: as above.
        prop_assert_eq!(unsafe { scribbled.base().add(Half::LEN).read() }, 0, "the writer left its half");
    }
}

#[test]
fn memory_that_could_shrink_or_has_another_size_is_refused() {
    let unsealed = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, PAIR_LEN as u64).unwrap();
    let (_, short) = Mapping::create(PAIR_LEN / 2).unwrap();
    for file in [unsealed.as_fd(), short.as_fd()] {
        assert!(
            Mapping::attach(file, PAIR_LEN)
                .unwrap_err()
                .to_string()
                .contains("not sealed at the agreed size")
        );
    }
}

/// The rings of one worker, each of which this thread also reads.
struct Rings {
    budget: Arc<PageBudget>,
    rings: Vec<(Writer, Reader, Descriptor)>,
}

impl Rings {
    fn new(count: usize) -> Self {
        let budget = budget();
        let ring = |_| {
            let (mapping, file) = Mapping::create(PAIR_LEN).unwrap();
            let (writer, reader) = open(mapping, None, true, budget.clone());
            (writer, reader, file)
        };
        Self { rings: (0..count).map(ring).collect(), budget }
    }

    /// Writes `count` frames to each of the first `busy` rings, and reads a ring only when it is full and at the
    /// end. A length of `None` stands for the ring's own chunks.
    fn stream(&mut self, busy: usize, count: usize, len: Option<usize>) {
        let (head, bytes) = (Head::new(Kind::Chunk, Mode::Whole, 0), vec![1; MAX_PAYLOAD]);
        for (writer, reader, _) in &mut self.rings[..busy] {
            for _ in 0..count {
                let payload = Source::of(&bytes[..len.unwrap_or(writer.chunk_len())]);
                while !writer.write(head, &[], payload) {
                    read(reader).expect("an empty ring refused a frame");
                }
            }
            while read(reader).is_some() {}
        }
    }

    fn review(&mut self) {
        let demands: Vec<_> = self.rings.iter_mut().map(|(writer, ..)| writer.demands(true)).collect();
        for ((writer, ..), shares) in self.rings.iter_mut().zip(self.budget.review(&demands)) {
            writer.shrink_to(shares);
        }
    }

    /// The bytes that each ring's file really holds.
    fn held(&self) -> Vec<usize> {
        self.rings
            .iter()
            .map(|(.., file)| rustix::fs::fstat(file).unwrap().st_blocks as usize * 512)
            .collect()
    }
}

#[test]
fn six_busy_rings_are_whole_and_need_no_review() {
    let mut rings = Rings::new(6);
    for len in [8, 4096, MAX_PAYLOAD] {
        rings.stream(6, if len == 8 { 3000 } else { 100 }, Some(len));
    }
    assert_eq!(rings.held(), [Half::LEN - Half::SLOTS_AT + Half::PAGE; 6]);
    assert!(!rings.budget.needs_review());
}

#[test]
fn many_busy_rings_share_the_budget_and_then_keep_their_pages() {
    for (count, len) in [(31, None), (127, None), (127, Some(8)), (127, Some(64)), (127, Some(4096))] {
        let mut rings = Rings::new(count);
        let mut round = || {
            rings.stream(count, if len.is_some_and(|len| len < 100) { 300 } else { 24 }, len);
            let before = rings.held();
            rings.review();
            (before, rings.held())
        };
        let peak = (0..8).map(|_| round().0.iter().sum::<usize>()).max().unwrap();
        assert!(peak <= (4 << 20) + count * (20 << 10), "{count} rings of {len:?} held {peak} bytes");
        let (before, after) = round();
        assert_eq!(before, after, "{count} rings of {len:?}");
        assert!(after.iter().sum::<usize>() <= 4 << 20, "{count} rings of {len:?} hold {after:?}");
    }
}

#[test]
fn idle_rings_give_their_pages_to_the_busy_ones() {
    let mut rings = Rings::new(63);
    rings.rings.rotate_left(6);
    rings.stream(63, 24, None);
    rings.rings.rotate_right(6);
    assert!(rings.held()[0] < 256 << 10);
    for _ in 0..12 {
        rings.stream(6, 40, None);
        rings.review();
    }
    let held = rings.held();
    assert!(
        held[..6].iter().all(|&held| held > 448 << 10) && held.iter().sum::<usize>() <= 4 << 20,
        "{held:?}"
    );
}
