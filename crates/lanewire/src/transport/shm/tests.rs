//! The ring at its real size, against a `VecDeque` and against a peer that scribbles.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsFd;

use proptest::{collection::vec, prelude::*};

use super::{Half, MAX_PAYLOAD, PAIR_LEN, Reader, open};
use crate::{
    memory::Source,
    os::{mapping::Mapping, seeded, sync::Ordering},
    wire::frame::{Head, Kind, Mode},
};

type Contents = (u32, Vec<u8>, Vec<u8>);

fn read(reader: &mut Reader) -> Option<Contents> {
    let unread = reader.open(reader.peek()?).unwrap();
    let frame = unread.frame();
    let contents =
        (frame.head.aux(), Source::View(frame.words).to_vec(), Source::View(frame.payload).to_vec());
    unread.release();
    Some(contents)
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![0..70usize, 0..9000usize, 8185..8200usize, 0..=MAX_PAYLOAD, Just(MAX_PAYLOAD)]
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn the_ring_is_a_queue(
        bursts in vec((0..16usize, lengths(), 0..600usize, 0..600usize), 1..24),
        through_memory in any::<u32>(),
        ownership_limit in proptest::array::uniform2(prop_oneof![Just(0), Just(4096), Just(usize::MAX)]),
    ) {
        let (mut writer, mut reader) = open(Mapping::create(PAIR_LEN).unwrap().0, None, true, false);
        // Either route must do, whatever the reader has been told.
        writer.router = Some(Box::default());
        [writer.ownership_limit, reader.ownership_limit] = ownership_limit;
        writer.outgoing.routes().store(through_memory, Ordering::Relaxed);
        let pattern: Vec<u8> = (0..MAX_PAYLOAD + 251).map(|at| (at % 251) as u8).collect();
        let (mut model, mut number) = (VecDeque::new(), 0u32);
        for (word_count, len, writes, reads) in bursts {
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
        let (mut writer, mut reader) = open(mapping, None, false, false);
        for (slot, &(bits, len)) in heads.iter().enumerate() {
            scribble(Half::SLOTS_AT + slot * 64, bits & !0xf_ffff | len as u64 | Head::LANE_BIT);
        }
        for (_, len) in heads {
            let Ok(unread) = reader.open(reader.peek().unwrap()) else {
                prop_assert!(len > MAX_PAYLOAD);
                break;
            };
            let half = unread.reader.incoming;
            let (words, payload) = half.parts(unread.head, unread.place);
            for (start, len) in [(words, unread.head.words_len()), (payload, len)] {
                let offset = start.addr() - half.0.addr().get();
                prop_assert!(offset >= Half::SLOTS_AT && offset + len <= Half::LEN);
            }
            unread.release();
        }
        cursors.iter().enumerate().for_each(|(which, &cursor)| scribble(Half::FREED_AT + which * 8, cursor));
        for _ in 0..40 {
            writer.write(Head::new(Kind::Chunk, Mode::Whole, 0), &[0; 15], Source::of(&[0xff; MAX_PAYLOAD]));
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
