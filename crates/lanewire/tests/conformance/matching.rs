//! Which receive gets which message: tags, masks, channels and sources.

use lanewire::{Envelope, Filter};

use crate::support::{Pair, Random, SPREAD, Transport, ranks};

on_every_transport!(
    all_64_bits_of_a_tag_count,
    a_mask_ignores_the_other_bits,
    channels_are_separate_spaces_of_tags,
    user_data_arrives_and_takes_no_part_in_matching,
    deep_queues_match_in_any_order,
);
between_workers!(a_receive_takes_one_source_or_any);

fn all_64_bits_of_a_tag_count(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tags: Vec<_> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
    let sends: Vec<_> = tags.iter().map(|&tag| pair.start_send(tag, tag, 16)).collect();
    for &tag in tags.iter().rev() {
        assert_eq!(pair.expect_next(tag, tag, 16).tag(), tag);
    }
    pair.expect_sent(sends);
}

fn a_mask_ignores_the_other_bits(transport: Transport) {
    let mut pair = Pair::new(transport);
    // The filter's own tag has bits outside its mask too.
    let upper_is_2 = Filter::tag(0x2ff).mask(0xf00);
    let early = pair.start_recv(upper_is_2, 8);
    let sends = [0x101, 0x202, 0x103, 0x204, 0x305].map(|tag| pair.start_send(tag, tag, 8));
    pair.expect(early, 0x202, 8);
    assert_eq!(pair.expect_next(upper_is_2, 0x204, 8).tag(), 0x204);
    for tag in [0x101, 0x103, 0x305] {
        pair.expect_next(Filter::any(), tag, 8);
    }
    pair.expect_sent(sends);
}

fn channels_are_separate_spaces_of_tags(transport: Transport) {
    let mut pair = Pair::new(transport);
    let wildcard = pair.start_recv(Filter::any(), 8);
    for len in SPREAD {
        let sends = [1, 2, 0xfffe]
            .map(|channel| pair.start_send(Envelope::tag(7).channel(channel), channel.into(), len));
        for channel in [0xfffe, 2, 1] {
            assert_eq!(
                pair.expect_next(Filter::any().channel(channel), channel.into(), len).channel(),
                channel
            );
        }
        pair.expect_sent(sends);
    }
    let send = pair.start_send(7, 0, 8);
    assert_eq!(pair.expect(wildcard, 0, 8).channel(), 0);
    pair.expect_sent([send]);
}

fn user_data_arrives_and_takes_no_part_in_matching(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        for data in [Some(u64::MAX), None, Some(0)] {
            let send =
                pair.start_send(data.map_or(Envelope::tag(1), |data| Envelope::tag(1).data(data)), 1, len);
            assert_eq!(pair.expect_next(1, 1, len).data(), data);
            pair.expect_sent([send]);
        }
    }
}

fn deep_queues_match_in_any_order(transport: Transport) {
    const DEPTH: u64 = 16_384;
    let (mut pair, mut random) = (Pair::new(transport), Random(1));
    let mut shuffled: Vec<_> = (0..DEPTH).collect();
    shuffled.sort_by_cached_key(|_| random.next());
    // Eight masks, each of which keeps the bits that tell the messages apart.
    let filter = |tag: u64| Filter::tag(tag).mask(!(1 << (32 + tag % 8)));

    let receives: Vec<_> = shuffled.iter().map(|&tag| pair.start_recv(filter(tag), 8)).collect();
    let mut sends: Vec<_> = (0..DEPTH).map(|tag| pair.start_send(tag, tag, 8)).collect();
    for (receive, &tag) in receives.into_iter().zip(&shuffled) {
        pair.expect(receive, tag, 8);
    }
    sends.extend((0..DEPTH).map(|tag| pair.start_send(tag, tag, 8)));
    pair.settle();
    for &tag in &shuffled {
        pair.expect_next(filter(tag), tag, 8);
    }
    pair.expect_sent(sends);
    pair.expect_nothing_left();
}

fn a_receive_takes_one_source_or_any(transport: Transport) {
    const EACH: u64 = 500;
    ranks(transport, 5, |rank| {
        if rank.index != 0 {
            let (root, own) = (rank.peers[0], rank.index as u64);
            return (0..=EACH).for_each(|number| rank.worker.send(root, 1, &[own, number]).unwrap());
        }
        let mut message = [0u64; 2];
        for index in (1..5).rev() {
            let status = rank.worker.recv(Filter::tag(1).source(rank.peers[index]), &mut message).unwrap();
            assert_eq!((status.source(), message), (rank.peers[index], [index as u64, 0]));
        }
        let mut last = [0; 5];
        for _ in 0..4 * EACH {
            let status = rank.worker.recv(1, &mut message).unwrap();
            let index = message[0] as usize;
            last[index] += 1;
            assert_eq!((status.source(), message[1]), (rank.peers[index], last[index]));
        }
    });
}
