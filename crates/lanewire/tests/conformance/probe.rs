//! Looking at a message before it is received: probes, claims and receives of unknown length.

use std::time::Duration;

use lanewire::{Envelope, ErrorKind, Filter};

use crate::support::{MIB, Pair, SIZES, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure};

on_every_transport!(
    a_probe_describes_a_message_and_leaves_it,
    a_claim_takes_a_message_out_of_matching,
    a_dropped_claim_gives_its_message_back,
    a_claim_of_a_send_that_timed_out_fails,
    a_receive_of_unknown_length_allocates,
    a_message_past_the_allocation_limit_waits_for_a_buffer,
);
between_workers!(a_claim_belongs_to_its_worker);

fn a_probe_describes_a_message_and_leaves_it(transport: Transport) {
    let mut pair = Pair::new(transport);
    assert_eq!(pair.receiver().try_probe(Filter::any()).unwrap(), None);
    failure(pair.receiver().probe(Filter::any().timeout(Duration::from_millis(5))), ErrorKind::TimedOut);
    for len in SPREAD {
        let send = pair.start_send(Envelope::tag(3).data(4), 1, len);
        let status = pair.receiver().probe(Filter::any()).unwrap();
        assert_eq!((status.tag(), status.data(), status.len()), (3, Some(4), len));
        assert_eq!(pair.receiver().try_probe(3).unwrap(), Some(status));
        assert_eq!(pair.receiver().try_probe(4).unwrap(), None);
        assert_eq!(pair.expect_next(3, 1, len), status);
        pair.expect_sent([send]);
    }
}

fn a_claim_takes_a_message_out_of_matching(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let sends = [0, 1, 2, 3].map(|seed| pair.start_send(1, seed, len));
        let [first, second, third] = [(); 3].map(|()| pair.receiver().claim(1).unwrap());
        assert_eq!(first.status().len(), len);
        pair.expect_next(1, 3, len);
        assert!(pair.receiver().try_claim(1).unwrap().is_none());

        let receive = pair.receiver().start_recv_claimed(third, vec![0u8; len]);
        pair.expect(receive, 2, len);
        assert_pattern(&pair.receiver().recv_claimed_payload(second).unwrap().1, 1, len);
        let mut buffer = vec![0u8; len];
        pair.receiver().recv_claimed(first, &mut buffer).unwrap();
        assert_pattern(&buffer, 0, len);
        pair.expect_sent(sends);
    }
    pair.expect_nothing_left();
}

fn a_dropped_claim_gives_its_message_back(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let sends = [0, 1, 2].map(|seed| pair.start_send(1, seed, len));
        let [first, second] = [(); 2].map(|()| pair.receiver().claim(1).unwrap());
        pair.settle();
        drop((first, second));
        for seed in 0..3 {
            pair.expect_next(1, seed, len);
        }
        pair.expect_sent(sends);
    }
    pair.expect_nothing_left();
}

fn a_claim_of_a_send_that_timed_out_fails(transport: Transport) {
    let mut pair = Pair::new(transport);
    let mut timeout = Duration::from_millis(20);
    let claim = loop {
        let send = pair.start_send(Envelope::tag(1).timeout(timeout), 1, MIB);
        pair.settle();
        let claim = pair.receiver().try_claim(1).unwrap();
        failure(pair.finish(Side::Sender, send), ErrorKind::TimedOut);
        pair.settle();
        match claim {
            Some(claim) => break claim,
            // This thread was kept waiting for longer than the send.
            None => timeout *= 2,
        }
    };
    failure(pair.receiver().recv_claimed_payload(claim), ErrorKind::Rejected);
    pair.expect_nothing_left();
}

fn a_receive_of_unknown_length_allocates(transport: Transport) {
    let mut pair = Pair::new(transport);
    for (seed, len) in (0..).zip(SIZES) {
        let early = pair.receiver().start_recv_payload(1);
        let sends = [(); 2].map(|()| pair.start_send(1, seed, len));
        pair.settle();
        let late = pair.receiver().start_recv_payload(1);
        for receive in [early, late] {
            let (status, payload) = pair.finish(Side::Receiver, receive).unwrap();
            assert_eq!((status.len(), payload.as_ptr().addr() % 64), (len, 0));
            assert_pattern(&payload, seed, len);
        }
        pair.expect_sent(sends);
    }
    pair.expect_nothing_left();
}

fn a_message_past_the_allocation_limit_waits_for_a_buffer(transport: Transport) {
    let mut pair = Pair::with(transport, &[("max_allocation", "1M")]);
    let send = pair.start_send(1, 1, MIB + 1);
    let error = failure(pair.receiver().recv_payload(1), ErrorKind::Limit);
    assert_eq!(error.status().map(|status| status.len()), Some(MIB + 1));
    assert_mentions(error, &["LANEWIRE_MAX_ALLOCATION"]);
    pair.expect_next(1, 1, MIB + 1);
    pair.expect_sent([send]);
}

fn a_claim_belongs_to_its_worker(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, 8);
    let claim = pair.receiver().claim(1).unwrap();
    failure(pair.sender().recv_claimed_payload(claim), ErrorKind::InvalidInput);
    pair.expect_next(1, 1, 8);
    pair.expect_sent([send]);
}
