//! The outbox against the plain bytes of its stream.
#![allow(unsafe_code)]

use proptest::{collection::vec, prelude::*};

use super::outbox::Outbox;
use crate::{
    memory::{Source, Span},
    os::seeded,
};

fn unsent(outbox: &Outbox) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: each run is the outbox's own, or part of a buffer that is still lent to it.
    outbox.for_each_unsent(|start, len| bytes.extend(unsafe { std::slice::from_raw_parts(start, len) }));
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
                    sent = furthest.min(acknowledged + count);
                    acknowledged = sent;
                    outbox.rewind(sent as u64);
                }
                _ if lent.is_empty() => {}
                _ => {
                    let transfer = count % lent.len();
                    outbox.give_back(transfer as u64);
                    lent[transfer].fill(0xff);
                }
            }
            prop_assert!(unsent(&outbox) == stream[sent..]);
            prop_assert!(outbox.unsent_block().is_none_or(|block| *block == stream[sent..]));
            prop_assert_eq!(outbox.unsent(), stream.len() - sent);
            prop_assert_eq!(outbox.unacknowledged(), stream.len() - acknowledged);
            let (oldest, newest) = (acknowledged as u64, furthest as u64);
            let edges = [oldest.wrapping_sub(1), oldest, newest, newest + 1];
            prop_assert_eq!(edges.map(|position| outbox.is_plausible(position)), [false, true, true, false]);
            prop_assert!(!outbox.acknowledge(newest + 1));
        }
    }
}
