//! Bounded memory: the unmatched budget, and back-pressure on copies.

use std::time::Duration;

use lanewire::{ErrorKind, Filter, Flow};

use crate::support::{
    KIB, MIB, Pair, Side, Transport, assert_mentions, assert_pattern, failure, lane_totals, pattern,
    ranks_with, watched,
};

on_every_transport!(
    a_later_tag_completes_past_the_budget,
    sends_are_eager_again_once_the_budget_is_free,
    messages_flow_with_no_budget_at_all,
    a_full_queue_of_copies_is_an_ordinary_result,
    a_send_that_never_waits_takes_any_length,
);
between_workers!(
    many_senders_share_one_budget,
    idle_senders_give_their_credit_back,
    announcements_are_bounded_and_hold_back_only_their_sender,
);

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

fn idle_senders_give_their_credit_back(transport: Transport) {
    const LEN: usize = 16_000;
    let context = transport.context(&[("unmatched_budget", "1M")]);
    let (mut server, mut idle) = (context.worker().unwrap(), Vec::new());
    for _ in 0..100 {
        let mut worker = context.worker().unwrap();
        let to = worker.connect(&server.address()).unwrap();
        let sends: Vec<_> = (0..8).map(|_| worker.start_send(to, 1, vec![0u8; LEN])).collect();
        for send in sends {
            server.recv_payload(1).unwrap();
            worker.wait(send).unwrap();
        }
        idle.push(worker);
    }
    // No receive is posted, so this closes only if it gets credit for them all.
    let mut newcomer = context.worker().unwrap();
    let to = newcomer.connect(&server.address()).unwrap();
    (0..20).for_each(|seed| newcomer.send(to, 2, &pattern(seed, LEN)).unwrap());
    newcomer.close().unwrap();
    (0..20).for_each(|seed| assert_pattern(&server.recv_payload(2).unwrap().1, seed, LEN));
    transport.assert_used_by(&mut server);
}

fn announcements_are_bounded_and_hold_back_only_their_sender(transport: Transport) {
    const COUNT: u64 = 40_000;
    let mut pair = Pair::with(transport, &[("unmatched_budget", "0")]);
    let (to_receiver, to_sender) = (pair.to_receiver, pair.to_sender);
    let (keep, tokens) = std::sync::mpsc::channel();
    pair.sender().on_message(1, move |call| keep.send(call.defer().unwrap()).unwrap());
    let call = pair.receiver().start_call(to_sender, 1, [0u8; 0]);
    let token = pair.next_of(&tokens);

    let sends: Vec<_> = (0..COUNT).map(|number| pair.sender().start_send(to_receiver, 1, [number])).collect();
    // It is queued behind them all, and passes them once the receiver has refused to take more.
    drop(pair.sender().start_reply(token, &[7], [0u8; 0]));
    assert_eq!(pair.finish(Side::Receiver, call).unwrap().1.reply.args(), [7]);
    let waiting = pair.receiver().stats().unwrap().unmatched_messages;
    assert!((20_000..32_000).contains(&waiting), "{waiting} announcements wait");
    let later = Filter::tag(2).source(to_sender).timeout(Duration::from_millis(1));
    let error = failure(pair.receiver().recv_payload(later), ErrorKind::TimedOut);
    assert_mentions(error, &["held back", "LANEWIRE_UNMATCHED_BUDGET"]);

    let mut other = transport.worker();
    let to = other.connect(&pair.receiver().address()).unwrap();
    let _others: Vec<_> = (0..1000).map(|tag| other.start_send(to, 10 + tag, [tag])).collect();
    assert_eq!(pair.receiver().recv_payload(1009).unwrap().1.as_slice_of::<u64>().unwrap(), [999]);
    (0..999).for_each(|tag| drop(pair.receiver().recv_payload(10 + tag).unwrap()));

    let receives: Vec<_> = (0..COUNT).map(|_| pair.receiver().start_recv(1, [u64::MAX])).collect();
    for (number, receive) in (0..).zip(receives) {
        assert_eq!(pair.finish(Side::Receiver, receive).unwrap().1, [number]);
    }
    drop(sends);
    pair.expect_nothing_left();
}
