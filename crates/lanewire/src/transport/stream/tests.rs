//! The outbox, the assembly and the parser against the plain bytes of their stream.
#![allow(unsafe_code)]

use proptest::{collection::vec, prelude::*, sample::Index};

use super::{Assembly, Outbox, Parser, Piece, WINDOW, Writer};
use crate::{
    memory::{Source, Span},
    os::seeded,
    wire::frame::{Head, Kind, Mode},
};

fn unsent(outbox: &Outbox) -> Vec<u8> {
    let mut bytes = Vec::new();
    outbox.for_each_run(outbox.sent()..outbox.end(), |start, len| {
        // SAFETY: each run is the outbox's own, or part of a buffer that is still lent to it.
        bytes.extend(unsafe { std::slice::from_raw_parts(start, len) })
    });
    bytes
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn the_outbox_offers_exactly_what_the_peer_lacks(
        script in vec((0..7u8, prop_oneof![0..40usize, 0..70_000usize]), 0..60),
    ) {
        let pattern: Vec<u8> = (0..70_251).map(|at| (at % 251) as u8).collect();
        let (mut outbox, mut stream, mut lent) = (Outbox::default(), Vec::new(), Vec::<Vec<u8>>::new());
        let (mut acknowledged, mut sent, mut furthest) = (0, 0, 0);
        for (step, (action, count)) in script.into_iter().enumerate() {
            let bytes = &pattern[step..][..count];
            match action {
                0 | 1 => {
                    outbox.append(step as u64, &[7], Source::of(bytes));
                    stream.extend([&(step as u64).to_le_bytes(), &7u64.to_le_bytes(), bytes].concat());
                }
                2 => {
                    lent.push(bytes.into());
                    // SAFETY: the buffer lives to the end, and changes only once it has been given back.
                    let span = unsafe { Span::new(lent[lent.len() - 1].as_ptr(), count) };
                    outbox.lend(&span, count / 3, count - count / 3, lent.len() as u64 - 1);
                    stream.extend(&bytes[count / 3..]);
                }
                3 => {
                    let count = (3 * count).min(stream.len() - sent);
                    outbox.mark_sent(count);
                    sent += count;
                    furthest = furthest.max(sent);
                }
                4 => {
                    // A late acknowledgement may be older than the last one.
                    let position = furthest.saturating_sub(count);
                    prop_assert!(outbox.acknowledge(position as u64));
                    (acknowledged, sent) = (acknowledged.max(position), sent.max(position));
                }
                5 => {
                    sent = acknowledged;
                    outbox.rewind();
                }
                _ if lent.is_empty() => {}
                _ => {
                    let transfer = count % lent.len();
                    outbox.stop_borrowing(transfer as u64);
                    lent[transfer].fill(0xff);
                }
            }
            prop_assert!(unsent(&outbox) == stream[sent..]);
            let (from, mut copy) = (stream.len().min(acknowledged + count / 2), Vec::new());
            let to = stream.len().min(from + count);
            outbox.copy(from as u64..to as u64, &mut copy);
            prop_assert!(copy == stream[from..to]);
            prop_assert_eq!(outbox.unsent(), stream.len() - sent);
            prop_assert_eq!(outbox.unacknowledged(), stream.len() - acknowledged);
            prop_assert!(!outbox.acknowledge(furthest as u64 + 1));
        }
    }

    #[test]
    fn parts_in_any_order_and_overlap_give_the_stream_once(parts in vec((0..3000usize, 0..400usize), 0..80)) {
        let stream: Vec<u8> = (0..3400).map(|at| (at % 251) as u8).collect();
        let (mut assembly, mut taken, mut has_come) = (Assembly::default(), Vec::<u8>::new(), [false; 3401]);
        for (from, len) in parts {
            taken.extend(assembly.admit(from as u64, &stream[from..][..len]).unwrap());
            while let Some((position, block)) = assembly.take_due() {
                taken.extend(assembly.admit(position, &block).unwrap());
            }
            has_come[from..][..len].fill(true);
            prop_assert!(taken == stream[..has_come.iter().position(|has| !has).unwrap()]);
        }
    }

    #[test]
    fn frames_come_out_whole_wherever_the_stream_is_cut(
        frames in vec((any::<bool>(), 0..300usize), 1..12),
        cuts in vec(any::<Index>(), 0..40),
    ) {
        let (mut stream, mut wanted) = (Vec::new(), Vec::new());
        for (index, &(is_chunk, len)) in frames.iter().enumerate() {
            let head = Head::new(if is_chunk { Kind::Chunk } else { Kind::Tagged }, Mode::Whole, 0).sized(2, len);
            stream.extend([head.0, index as u64, 0].into_iter().flat_map(u64::to_le_bytes));
            wanted.push((0..len).map(|at| (index + at) as u8).collect::<Vec<_>>());
            stream.extend(&wanted[index]);
        }
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(stream.len())).chain([0, stream.len()]).collect();
        cuts.sort();
        let (mut parser, mut payloads) = (Parser::default(), Vec::new());
        for part in cuts.windows(2) {
            let mut input = &stream[part[0]..part[1]];
            while let Some(piece) = parser.next(&mut input).unwrap() {
                match piece {
                    Piece::Frame(frame) => payloads.push(Source::View(frame.payload).to_vec()),
                    Piece::Chunk { transfer, offset, bytes } => {
                        let payload = &mut payloads[transfer as usize];
                        prop_assert!(frames[transfer as usize].0 && offset == payload.len() as u64);
                        Source::View(bytes).append_to(payload);
                    }
                }
            }
        }
        prop_assert_eq!(payloads, wanted);
    }
}

#[test]
fn nothing_is_kept_past_the_window() {
    let mut assembly = Assembly::default();
    assert!(assembly.admit(WINDOW - 2, &[1, 2]).is_ok() && assembly.admit(WINDOW - 1, &[1, 2]).is_err());
}

#[test]
fn a_burst_is_packed_into_writes_by_the_length_of_its_frames() {
    for (len, batch) in [(1 << 10, 64 << 10), (4 << 10, 256 << 10), (64 << 10, 256 << 10)] {
        let (mut writer, payload, mut writes) = (Writer::default(), vec![0; len - 8], Vec::new());
        for _ in 0..=2 * batch / len {
            assert!(writer.write(Head::new(Kind::Tagged, Mode::Whole, 0), &[], Source::of(&payload)));
            if writer.should_flush(len, 1) {
                writes.push(writer.outbox.unsent());
                writer.outbox.mark_sent(writer.outbox.unsent());
            }
        }
        assert_eq!(writes, [len, batch, batch]);
    }
}
