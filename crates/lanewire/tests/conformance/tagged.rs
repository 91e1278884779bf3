//! Tagged messages of every size: their bytes, their order and when their sends complete.

use lanewire::{Envelope, ErrorKind, Filter, Level};

use crate::support::{
    MIB, Pair, SIZES, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure, lane_totals,
    pattern, ranks,
};

on_every_transport!(
    expected_messages_arrive_whole,
    unexpected_messages_arrive_whole,
    waiting_messages_match_in_the_order_sent,
    posted_receives_match_in_the_order_posted,
    only_messages_past_the_eager_limit_wait_for_their_receive,
    any_eager_limit_works,
    a_synchronous_send_waits_for_its_match,
    a_delivered_send_needs_no_receive,
    truncation_gives_the_true_length,
    a_small_message_overtakes_bulk,
);
between_workers!(
    blocking_calls_carry_every_size,
    eager_sends_head_to_head_do_not_deadlock,
    large_sends_head_to_head_complete,
    a_completed_send_arrives_with_no_further_call,
    a_large_transfer_ends_while_one_side_computes,
    all_ranks_dial_each_other_at_once,
);

fn expected_messages_arrive_whole(transport: Transport) {
    let mut pair = Pair::new(transport);
    for (seed, len) in (0..).zip(SIZES) {
        for envelope in [Envelope::tag(seed), Envelope::tag(seed).data(!seed)] {
            let receive = pair.receiver().start_recv(seed, vec![0xee_u8; len + 64]);
            let send = pair.start_send(envelope, seed, len);
            let (status, buffer) = pair.finish(Side::Receiver, receive).unwrap();
            assert_eq!((status.tag(), status.len(), status.source()), (seed, len, pair.to_sender));
            assert_pattern(&buffer[..len], seed, len);
            assert_eq!(buffer[len..], [0xee; 64], "bytes behind a message of {len} were touched");
            let (status, buffer) = pair.finish(Side::Sender, send).unwrap();
            assert_eq!((status.len(), status.source()), (len, pair.to_receiver));
            assert_pattern(&buffer, seed, len);
        }
    }
    pair.expect_nothing_left();
}

fn unexpected_messages_arrive_whole(transport: Transport) {
    let mut pair = Pair::new(transport);
    let sends: Vec<_> = (0..).zip(SIZES).map(|(seed, len)| pair.start_send(seed, seed, len)).collect();
    pair.settle();
    assert_eq!(pair.receiver().stats().unwrap().unmatched_messages, SIZES.len());
    for (seed, len) in SIZES.into_iter().enumerate().rev() {
        pair.expect_next(seed as u64, seed as u64, len);
    }
    pair.expect_sent(sends);
    pair.expect_nothing_left();
}

/// Large and small by turns, so that each small one could overtake.
fn zigzag() -> impl Iterator<Item = (u64, usize)> {
    (0..).zip(SIZES.into_iter().rev().zip(SIZES).flat_map(<[usize; 2]>::from))
}

fn waiting_messages_match_in_the_order_sent(transport: Transport) {
    let mut pair = Pair::new(transport);
    let sends: Vec<_> = zigzag().map(|(seed, len)| pair.start_send(7, seed, len)).collect();
    for (seed, len) in zigzag() {
        pair.expect_next(7, seed, len);
    }
    pair.expect_sent(sends);
}

fn posted_receives_match_in_the_order_posted(transport: Transport) {
    let mut pair = Pair::new(transport);
    let filters = [Filter::tag(7), Filter::any(), Filter::tag(3).mask(3).source(pair.to_sender)];
    let receives: Vec<_> =
        zigzag().map(|(seed, len)| pair.start_recv(filters[seed as usize % 3], len)).collect();
    let sends: Vec<_> = zigzag().map(|(seed, len)| pair.start_send(7, seed, len)).collect();
    for (receive, (seed, len)) in receives.into_iter().zip(zigzag()) {
        pair.expect(receive, seed, len);
    }
    pair.expect_sent(sends);
}

fn only_messages_past_the_eager_limit_wait_for_their_receive(transport: Transport) {
    let mut pair = Pair::new(transport);
    let limit = pair.eager_limit();
    let eager = pair.start_send(1, 1, limit);
    pair.expect_sent([eager]);
    assert_eq!(lane_totals(pair.sender(), |lane| lane.rendezvous), 0);
    let announced = pair.start_send(2, 2, limit + 1);
    pair.settle();
    assert!(!pair.sender().test(&announced));
    pair.expect_next(2, 2, limit + 1);
    pair.expect_next(1, 1, limit);
    pair.expect_sent([announced]);
}

fn any_eager_limit_works(transport: Transport) {
    for limit in ["0", "100", "8M"] {
        let mut pair = Pair::with(transport, &[("eager_limit", limit)]);
        let sends: Vec<_> = (0..).zip(SPREAD).map(|(seed, len)| pair.start_send(1, seed, len)).collect();
        pair.settle();
        for (seed, len) in (0..).zip(SPREAD) {
            pair.expect_next(1, seed, len);
        }
        pair.expect_sent(sends);
        pair.expect_nothing_left();
    }
}

fn a_synchronous_send_waits_for_its_match(transport: Transport) {
    let mut pair = Pair::new(transport);
    for (seed, len) in (0..).zip(SPREAD) {
        let send = pair.start_send(Envelope::tag(1).synchronous(), seed, len);
        pair.settle();
        assert_eq!(pair.receiver().try_probe(1).unwrap().map(|status| status.len()), Some(len));
        assert!(!pair.sender().test(&send), "a send of {len} bytes completed unmatched");
        let receive = pair.start_recv(1, len);
        pair.expect_sent([send]);
        assert!(pair.receiver().test(&receive));
        pair.expect(receive, seed, len);
    }
}

fn a_delivered_send_needs_no_receive(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, limit) = (pair.to_receiver, pair.eager_limit());
    for (seed, len) in (0..).zip([0, 8, 20_000, limit]) {
        pair.sender().send(to, Envelope::tag(1).level(Level::Delivered), &pattern(seed, len)).unwrap();
        assert_eq!(pair.receiver().stats().unwrap().unmatched_messages, 1);
        pair.expect_next(1, seed, len);
    }
    let never_waits = pair.sender().try_send(to, Envelope::tag(1).level(Level::Delivered), b"x");
    failure(never_waits, ErrorKind::InvalidInput);
}

fn truncation_gives_the_true_length(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD.into_iter().skip(1) {
        for (room, is_expected) in
            [0, len / 2, len - 1].into_iter().flat_map(|room| [(room, true), (room, false)])
        {
            let early = is_expected.then(|| pair.start_recv(5, room));
            let sends = [pair.start_send(5, 1, len), pair.start_send(5, 2, 100)];
            pair.settle();
            let receive = early.unwrap_or_else(|| pair.start_recv(5, room));
            let failed = pair.finish(Side::Receiver, receive).unwrap_err();
            assert_pattern(&failed.buffer, 1, room);
            let error = failure(Err::<(), _>(failed), ErrorKind::Truncated);
            let status = error.status().unwrap();
            assert_eq!((status.len(), status.tag(), status.source()), (len, 5, pair.to_sender));
            assert_mentions(error, &[&len.to_string(), &room.to_string()]);
            pair.expect_next(5, 2, 100);
            pair.expect_sent(sends);
        }
    }
    pair.expect_nothing_left();
}

fn a_small_message_overtakes_bulk(transport: Transport) {
    const LEN: usize = 128 * MIB;
    let mut pair = Pair::new(transport);
    let (to, source) = (pair.to_receiver, vec![0u8; LEN]);
    let (mut bulk, mut small) = (vec![0u8; LEN], [0u8; 8]);
    // Completions come in the order of the ends, however long this thread is kept from looking.
    let (first, send) = crate::raw::with_receives(&mut pair, [&mut bulk[..], &mut small[..]], |pair| {
        let send = pair.sender().start_send(to, 0, source);
        drop(pair.start_send(1, 1, 8));
        send
    });
    assert_eq!(first, [1, 0]);
    pair.expect_sent([send]);
}

fn blocking_calls_carry_every_size(transport: Transport) {
    ranks(transport, 2, |rank| {
        let (peer, worker) = (rank.next(), &mut rank.worker);
        for (seed, len) in (0..).zip(SIZES) {
            let mut buffer = vec![0u8; len];
            if rank.index == 0 {
                worker.send(peer, seed, &pattern(seed, len)).unwrap();
            }
            assert_eq!(worker.recv(Filter::any().source(peer), &mut buffer).unwrap().tag(), seed);
            assert_pattern(&buffer, seed, len);
            if rank.index == 1 {
                worker.send(peer, seed, &buffer).unwrap();
            }
        }
    });
}

fn eager_sends_head_to_head_do_not_deadlock(transport: Transport) {
    const LEN: usize = 60_000;
    ranks(transport, 2, |rank| {
        let (peer, worker) = (rank.next(), &mut rank.worker);
        for seed in 0..200 {
            worker.send(peer, 1, &pattern(seed, LEN)).unwrap();
        }
        for seed in 0..200 {
            assert_pattern(&worker.recv_payload(1).unwrap().1, seed, LEN);
        }
    });
}

fn large_sends_head_to_head_complete(transport: Transport) {
    const LEN: usize = 16 * MIB;
    ranks(transport, 2, |rank| {
        let (peer, own, worker) = (rank.next(), rank.index as u64, &mut rank.worker);
        let receive = worker.start_recv(1, vec![0u8; LEN]);
        worker.send(peer, 1, &pattern(own, LEN)).unwrap();
        assert_pattern(&worker.wait(receive).unwrap().1, 1 - own, LEN);
    });
}

fn a_completed_send_arrives_with_no_further_call(transport: Transport) {
    ranks(transport, 2, |rank| {
        let peer = rank.next();
        // The first burst also precedes wireup.
        for (count, len) in [(3, 8), (1, 8), (2, 8), (5000, 8), (40, 60_000), (1, 0), (700, 1000)] {
            for seed in 0..count {
                match rank.index {
                    0 => rank.worker.send(peer, 1, &pattern(seed, len)).unwrap(),
                    _ => assert_pattern(&rank.worker.recv_payload(1).unwrap().1, seed, len),
                }
            }
            rank.meet();
        }
    });
}

fn a_large_transfer_ends_while_one_side_computes(transport: Transport) {
    const LEN: usize = 6 * MIB;
    ranks(transport, 2, |rank| {
        for busy in [0, 1] {
            let peer = rank.next();
            let request = match rank.index {
                0 => rank.worker.start_send(peer, 1, pattern(9, LEN)),
                _ => rank.worker.start_recv(1, vec![0u8; LEN]),
            };
            if rank.index == busy {
                rank.meet();
            }
            assert_pattern(&rank.worker.wait(request).unwrap().1, 9, LEN);
            if rank.index != busy {
                rank.meet();
            }
        }
    });
}

fn all_ranks_dial_each_other_at_once(transport: Transport) {
    for count in [2; 20].into_iter().chain([6; 4]) {
        ranks(transport, count, |rank| {
            for seed in 0..3 {
                for &peer in &rank.peers {
                    rank.worker.send(peer, rank.index as u64, &pattern(seed, 100)).unwrap();
                }
            }
            for (index, &peer) in (0..).zip(&rank.peers) {
                for seed in 0..3 {
                    let (status, bytes) = rank.worker.recv_payload(Filter::any().source(peer)).unwrap();
                    assert_eq!(status.tag(), index);
                    assert_pattern(&bytes, seed, 100);
                }
            }
            let lanes = rank.worker.stats().unwrap().lanes;
            assert!(lanes.len() == count && lanes.iter().all(|lane| lane.peer.is_some()), "{lanes:?}");
        });
    }
}
