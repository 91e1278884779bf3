//! Bounded memory: the unmatched budget, and back-pressure on copies.

use lanewire::{Filter, Flow};

use crate::support::{KIB, MIB, Pair, Transport, assert_pattern, lane_totals, pattern, ranks_with, watched};

on_every_transport!(
    a_later_tag_completes_past_the_budget,
    sends_are_eager_again_once_the_budget_is_free,
    messages_flow_with_no_budget_at_all,
    a_full_queue_of_copies_is_an_ordinary_result,
    a_send_that_never_waits_takes_any_length,
);
between_workers!(many_senders_share_one_budget);

fn a_later_tag_completes_past_the_budget(transport: Transport) {
    for (len, count) in [(8, 20_000), (4 * KIB, 1000), (60 * KIB, 200)] {
        let mut pair = Pair::with(transport, &[("unmatched_budget", "1M")]);
        let mut sends: Vec<_> = (0..count).map(|seed| pair.start_send(1, seed, len)).collect();
        sends.push(pair.start_send(2, 0, len));
        pair.expect_next(2, 0, len);
        let stats = pair.receiver().stats().unwrap();
        assert_eq!(stats.unmatched_messages, count as usize);
        assert!((MIB / 2..=MIB).contains(&stats.unmatched_bytes), "{stats:?}");
        let eager = count + 1 - lane_totals(pair.sender(), |lane| lane.rendezvous);
        assert!(eager as usize * len <= MIB && eager < count, "{eager} messages of {len} bytes were eager");
        for seed in 0..count {
            pair.expect_next(1, seed, len);
        }
        pair.expect_sent(sends);
        pair.expect_nothing_left();
    }
}

fn sends_are_eager_again_once_the_budget_is_free(transport: Transport) {
    for len in [100, 5 * KIB, 20 * KIB, 33 * KIB, 47 * KIB, 60 * KIB] {
        let mut pair = Pair::with(transport, &[("unmatched_budget", "512K")]);
        let count = (MIB / len) as u64;
        let sends: Vec<_> = (0..count).map(|seed| pair.start_send(1, seed, len)).collect();
        pair.settle();
        (0..count).for_each(|seed| _ = pair.expect_next(1, seed, len));
        pair.expect_sent(sends);
        let announced = [(); 2].map(|()| {
            for seed in 0..5 {
                let send = pair.start_send(1, seed, len);
                pair.expect_next(1, seed, len);
                pair.expect_sent([send]);
            }
            lane_totals(pair.sender(), |lane| lane.rendezvous)
        });
        assert!(announced[0] > 1);
        assert_eq!(announced[0], announced[1], "messages of {len} bytes are still announced");
    }
}

#[test]
fn a_steady_sender_seldom_needs_a_packet_of_credit() {
    const COUNT: u64 = 400;
    watched(|| {
        let mut pair = Pair::with(Transport::TCP, &[]);
        for seed in 0..COUNT {
            let send = pair.start_send(1, seed, 16 * KIB);
            pair.expect_next(1, seed, 16 * KIB);
            pair.expect_sent([send]);
        }
        // Credits and acknowledgements are all that comes back, and each takes 24 bytes.
        let frames = lane_totals(pair.sender(), |lane| lane.wire_received) / 24;
        assert!((1..COUNT / 4).contains(&frames), "{frames} frames came back");
    });
}

fn messages_flow_with_no_budget_at_all(transport: Transport) {
    let mut pair = Pair::with(transport, &[("unmatched_budget", "0")]);
    let sends: Vec<_> = (0..100).map(|tag| pair.start_send(tag, tag, tag as usize)).collect();
    for tag in (0..100).rev() {
        pair.expect_next(tag, tag, tag as usize);
    }
    pair.expect_sent(sends);
}

fn a_full_queue_of_copies_is_an_ordinary_result(transport: Transport) {
    const LEN: usize = 4 * KIB;
    let mut pair = Pair::with(transport, &[("unmatched_budget", "256K"), ("send_queue", "256K")]);
    let (to, mut accepted) = (pair.to_receiver, 0);
    for _ in 0..1000 {
        accepted +=
            u64::from(pair.sender().try_send(to, 1, &pattern(accepted, LEN)).unwrap() == Flow::Accepted);
        pair.progress();
    }
    assert!((256 * KIB / 2..=512 * KIB).contains(&(accepted as usize * LEN)), "{accepted} were accepted");
    for seed in 0..accepted {
        pair.expect_next(1, seed, LEN);
    }
    pair.until(|pair| pair.sender().try_send(to, 1, &pattern(accepted, LEN)).unwrap() == Flow::Accepted);
    pair.expect_next(1, accepted, LEN);
    pair.expect_nothing_left();
}

fn a_send_that_never_waits_takes_any_length(transport: Transport) {
    let mut pair = Pair::with(transport, &[("send_queue", "64K")]);
    let (to, mut bytes) = (pair.to_receiver, pattern(1, 3 * MIB));
    assert_eq!(pair.sender().try_send(to, 1, &bytes).unwrap(), Flow::Accepted);
    bytes.fill(0);
    assert_eq!(pair.sender().try_send(to, 1, &bytes).unwrap(), Flow::Full);
    pair.expect_next(1, 1, 3 * MIB);
    pair.expect_nothing_left();
}

fn many_senders_share_one_budget(transport: Transport) {
    const LEN: usize = 10 * KIB;
    ranks_with(transport, 4, &[("unmatched_budget", "256K"), ("send_queue", "64K")], |rank| {
        if rank.index != 0 {
            return (0..300)
                .for_each(|seed| rank.worker.send(rank.peers[0], 1, &pattern(seed, LEN)).unwrap());
        }
        // The others' messages fill the budget while one sender is served.
        for &peer in &rank.peers[1..] {
            for seed in 0..300 {
                assert_pattern(&rank.worker.recv_payload(Filter::tag(1).source(peer)).unwrap().1, seed, LEN);
            }
        }
        assert_eq!(rank.worker.stats().unwrap().unmatched_bytes, 0);
    });
}
