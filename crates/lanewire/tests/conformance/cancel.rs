//! Cancelling and deadlines: every operation ends, exactly once.

use std::time::{Duration, Instant};

use lanewire::{Envelope, ErrorKind, Filter};

use crate::support::{
    MIB, Pair, Random, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure, pattern, ranks,
};

on_every_transport!(
    a_cancelled_receive_takes_nothing,
    a_receive_that_has_matched_is_not_cancelled,
    an_unmatched_send_is_cancelled,
    a_claimed_send_is_not_cancelled,
    a_cancel_ends_once_the_claim_is_dropped,
    a_receive_times_out_and_loses_nothing,
    a_send_times_out_and_is_withdrawn,
    a_deadline_in_mid_transfer_loses_no_message,
    a_send_that_gives_up_midway_leaves_the_receive_posted,
    abandoned_requests_give_their_buffers_back_at_once,
    extreme_deadlines_work,
);
between_workers!(
    a_send_being_cancelled_is_not_completed_by_a_copy,
    a_cancel_that_races_a_receive_has_one_outcome
);

const SOON: Duration = Duration::from_millis(20);

fn a_cancelled_receive_takes_nothing(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (cancelled, kept) = (pair.receiver().start_recv(1, vec![7u8; 8]), pair.start_recv(1, 8));
    pair.receiver().cancel(&cancelled);
    pair.receiver().cancel(&cancelled);
    let send = pair.start_send(1, 1, 8);
    pair.expect(kept, 1, 8);
    let failed = pair.receiver().wait(cancelled).unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::Cancelled, vec![7; 8]));
    pair.expect_sent([send]);
    pair.expect_nothing_left();
}

fn a_receive_that_has_matched_is_not_cancelled(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let send = pair.start_send(1, 1, len);
        pair.settle();
        let receive = pair.start_recv(1, len);
        pair.receiver().cancel(&receive);
        pair.expect(receive, 1, len);
        pair.expect_sent([send]);
    }
}

fn an_unmatched_send_is_cancelled(transport: Transport) {
    let mut pair = Pair::new(transport);
    for (envelope, len) in [(Envelope::tag(1), MIB), (Envelope::tag(1).synchronous(), 8)] {
        let [before, cancelled, after] = [0, 1, 2].map(|seed| pair.start_send(envelope, seed, len));
        pair.sender().cancel(&cancelled);
        let failed = pair.sender().wait(cancelled).unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
        assert_pattern(&failed.buffer, 1, len);
        pair.expect_next(1, 0, len);
        pair.expect_next(1, 2, len);
        pair.expect_sent([before, after]);
    }
    pair.expect_nothing_left();
}

fn a_claimed_send_is_not_cancelled(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, MIB);
    let claim = pair.receiver().claim(1).unwrap();
    pair.sender().cancel(&send);
    pair.settle();
    assert_pattern(&pair.receiver().recv_claimed_payload(claim).unwrap().1, 1, MIB);
    pair.expect_sent([send]);
}

fn a_cancel_ends_once_the_claim_is_dropped(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, MIB);
    let claim = pair.receiver().claim(1).unwrap();
    pair.sender().cancel(&send);
    pair.settle();
    drop(claim);
    failure(pair.finish(Side::Sender, send), ErrorKind::Cancelled);
    pair.expect_nothing_left();
}

fn a_receive_times_out_and_loses_nothing(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (from, start) = (pair.to_sender, Instant::now());
    let filter = Filter::tag(1).source(from).timeout(SOON);
    let error = failure(pair.receiver().recv(filter, &mut [0u8; 8]), ErrorKind::TimedOut);
    assert!(start.elapsed() >= SOON);
    assert_eq!(error.peer(), Some(from));
    assert_mentions(error, &["20ms", "still connected"]);

    let patient = pair.start_recv(Filter::tag(1).timeout(Duration::from_secs(3600)), 8);
    let hasty = pair.start_recv(filter, 8);
    failure(pair.finish(Side::Receiver, hasty), ErrorKind::TimedOut);
    let send = pair.start_send(1, 1, 8);
    pair.expect(patient, 1, 8);
    pair.expect_sent([send]);
    pair.expect_nothing_left();
}

fn a_send_times_out_and_is_withdrawn(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for (envelope, len) in [(Envelope::tag(1), MIB), (Envelope::tag(1).synchronous(), 8)] {
        let error =
            failure(pair.sender().send(to, envelope.timeout(SOON), &pattern(1, len)), ErrorKind::TimedOut);
        assert_eq!(error.peer(), Some(to));
    }
    pair.expect_nothing_left();
}

/// Deadlines from nothing up to more than a transfer takes.
fn growing_deadlines() -> impl Iterator<Item = Duration> {
    (0..).map(|step| Duration::from_micros(50 << step))
}

fn a_deadline_in_mid_transfer_loses_no_message(transport: Transport) {
    const LEN: usize = 16 * MIB;
    let mut pair = Pair::new(transport);
    let sends = [pair.start_send(1, 1, LEN), pair.start_send(1, 2, 8)];
    pair.settle();
    for timeout in growing_deadlines() {
        let receive = pair.start_recv(Filter::tag(1).timeout(timeout), LEN);
        match pair.finish(Side::Receiver, receive) {
            Ok((_, buffer)) => {
                assert_pattern(&buffer, 1, LEN);
                break;
            }
            failed => drop(failure(failed, ErrorKind::TimedOut)),
        }
    }
    pair.expect_next(1, 2, 8);
    pair.expect_sent(sends);
    pair.expect_nothing_left();
}

fn a_send_that_gives_up_midway_leaves_the_receive_posted(transport: Transport) {
    const LEN: usize = 16 * MIB;
    let mut pair = Pair::new(transport);
    let receive = pair.start_recv(1, LEN);
    for (seed, timeout) in (0..).zip(growing_deadlines()) {
        let send = pair.start_send(Envelope::tag(1).timeout(timeout), seed, LEN);
        match pair.finish(Side::Sender, send) {
            Ok(_) => pair.until(|pair| pair.receiver().test(&receive)),
            Err(mut failed) => {
                assert_eq!(failed.error.kind(), ErrorKind::TimedOut);
                failed.buffer.fill(0);
                pair.settle();
            }
        }
        // A send that timed out may have been delivered, but only whole and as it was.
        if pair.receiver().test(&receive) {
            pair.expect(receive, seed, LEN);
            break;
        }
    }
    pair.expect_nothing_left();
}

fn abandoned_requests_give_their_buffers_back_at_once(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, MIB);
    pair.receiver().probe(1).unwrap();
    assert_pattern(&pair.sender().abandon(send), 1, MIB);
    pair.settle();

    let (receive, send) = (pair.receiver().start_recv(1, vec![0u8; MIB]), pair.start_send(1, 2, MIB));
    pair.until(|pair| pair.receiver().test(&receive));
    pair.receiver().abandon(receive).fill(0);
    pair.expect_next(1, 2, MIB);
    pair.expect_sent([send]);
    pair.expect_nothing_left();
}

fn extreme_deadlines_work(transport: Transport) {
    let mut pair = Pair::new(transport);
    let at_once = Filter::tag(1).timeout(Duration::ZERO);
    failure(pair.receiver().recv(at_once, &mut [0u8; 8]), ErrorKind::TimedOut);
    let sends = [1, 2].map(|seed| pair.start_send(Envelope::tag(1).timeout(Duration::MAX), seed, 8));
    pair.settle();
    pair.expect_next(at_once, 1, 8);
    pair.expect_next(Filter::tag(1).timeout(Duration::MAX), 2, 8);
    pair.expect_sent(sends);
}

fn a_send_being_cancelled_is_not_completed_by_a_copy(transport: Transport) {
    let mut pair = Pair::with(transport, &[("unmatched_budget", "0"), ("send_queue", "1"), ("spin", "0")]);
    for _ in 0..20 {
        let [copied, cancelled] = [1, 2].map(|tag| pair.start_send(tag, tag, 100));
        pair.settle();
        // This makes room for another copy just as the cancel is on its way.
        let receive = pair.start_recv(1, 100);
        pair.receiver().progress().unwrap();
        pair.sender().cancel(&cancelled);
        let was_delivered = match pair.sender().wait(cancelled) {
            Ok(_) => true,
            Err(failed) => failed.error.kind() != ErrorKind::Cancelled,
        };
        pair.expect(receive, 1, 100);
        pair.expect_sent([copied]);
        pair.settle();
        assert_eq!(pair.receiver().try_probe(2).unwrap().is_some(), was_delivered);
        if was_delivered {
            pair.expect_next(2, 2, 100);
        }
    }
}

fn a_cancel_that_races_a_receive_has_one_outcome(transport: Transport) {
    const LEN: usize = 300_000;
    const END: u64 = u64::MAX;
    let outcomes = ranks(transport, 2, |rank| {
        let (peer, worker, mut random) = (rank.next(), &mut rank.worker, Random(rank.index as u64));
        let mut delivered = Vec::new();
        worker.wait_connected(peer).unwrap();
        if rank.index == 0 {
            for tag in 0..300 {
                let send = worker.start_send(peer, tag, pattern(tag, LEN));
                for _ in 0..random.length(6) {
                    worker.test(&send);
                }
                worker.cancel(&send);
                match worker.wait(send) {
                    Ok(_) => delivered.push(tag),
                    failed => drop(failure(failed, ErrorKind::Cancelled)),
                }
            }
            worker.send(peer, END, b"").unwrap();
            return delivered;
        }
        loop {
            for _ in 0..random.length(12) {
                worker.progress().unwrap();
            }
            match worker.recv_payload(Filter::any()).unwrap() {
                (status, _) if status.tag() == END => return delivered,
                (status, bytes) => {
                    assert_pattern(&bytes, status.tag(), LEN);
                    delivered.push(status.tag());
                }
            }
        }
    });
    assert_eq!(outcomes[0], outcomes[1]);
}
