//! Fences, flushes and notices, and how late errors are told.

use std::time::Duration;

use lanewire::{Envelope, ErrorKind, Flow, Key, Level, Remote};

use super::fixture::{Fixture, Kind, with_region};
use crate::support::{MIB, SPREAD, Side, Transport, assert_pattern, failure, pattern, record_errors};

on_every_transport!(
    a_fence_orders_puts_and_gets,
    a_fence_orders_messages_behind_puts,
    a_flush_reports_an_earlier_refusal_once,
    a_notice_follows_the_bytes,
    a_refused_put_sends_no_notice,
    accesses_that_time_out_leave_nothing_behind,
    a_cancelled_put_has_one_outcome,
);
between_workers!(close_delivers_accepted_puts, a_peer_that_leaves_after_confirmed_puts_is_no_error);

const LONG: usize = 5 * MIB;

fn a_fence_orders_puts_and_gets(transport: Transport) {
    with_region(transport, LONG, |target| {
        let (whole, tail, peer) = (target.at(0), target.at(LONG - 8), target.peer);
        let worker = target.worker();
        let long_put = worker.start_put(&whole, pattern(1, LONG));
        worker.fence(peer).unwrap();
        let long_get = worker.start_get(&whole, vec![0u8; LONG]);
        worker.fence(peer).unwrap();
        worker.put(&tail.level(Level::Local), &pattern(2, 8)).unwrap();
        target.flush().unwrap();
        target.pair.expect_sent([long_put]);
        assert_pattern(&target.worker().wait(long_get).unwrap().1, 1, LONG);
        assert_pattern(&target.bytes(LONG - 8, 8), 2, 8);
    });
}

fn a_fence_orders_messages_behind_puts(transport: Transport) {
    with_region(transport, LONG, |target| {
        let (peer, (worker, remote)) = (target.peer, target.aim(0));
        let put = worker.start_put(&remote, pattern(1, LONG));
        worker.fence(peer).unwrap();
        let send = target.pair.start_send(7, 2, 8);
        target.pair.expect_next(7, 2, 8);
        assert_pattern(&target.bytes(0, LONG), 1, LONG);
        target.pair.expect_sent([put, send]);
    });
}

fn a_flush_reports_an_earlier_refusal_once(transport: Transport) {
    with_region(transport, 8, |target| {
        let (errors, peer) = (record_errors(target.worker()), target.peer);
        for round in 0..20 {
            let (worker, remote) = target.aim(1);
            if round % 2 == 0 {
                worker.put(&remote.level(Level::Local), &[1u64]).unwrap();
            } else {
                assert_eq!(worker.try_put(&remote, &[1u64]).unwrap(), Flow::Accepted);
            }
            if round % 3 == 0 {
                worker.fence(peer).unwrap();
            }
            assert_eq!(failure(target.flush(), ErrorKind::Denied).peer(), Some(peer));
            target.flush().unwrap();
            assert_eq!(target.pair.next_of(&errors).kind(), ErrorKind::Denied);
        }
        let (worker, remote) = target.aim(1);
        assert_eq!(worker.try_put(&remote, &pattern(1, MIB)).unwrap(), Flow::Accepted);
        failure(worker.flush_all(), ErrorKind::Denied);
        worker.flush_all().unwrap();

        // Without a flush, the end of the session reports it.
        errors.try_iter().for_each(drop);
        assert_eq!(worker.try_put(&remote, &[1u64]).unwrap(), Flow::Accepted);
        assert_eq!(target.pair.next_of(&errors).kind(), ErrorKind::Denied);
        failure(target.worker().disconnect(peer), ErrorKind::Denied);
    });
}

fn a_notice_follows_the_bytes(transport: Transport) {
    with_region(transport, LONG, |target| {
        for (seed, len) in (0..).zip(SPREAD.into_iter().chain([LONG])) {
            let remote = target.at(0).notice(Envelope::tag(seed).channel(3)).level(Level::Local);
            let filter = lanewire::Filter::tag(seed).channel(3);
            let put = target.worker().start_put(&remote, pattern(seed, len));
            target.pair.expect_next(filter, 0, 0);
            assert_pattern(&target.bytes(0, len), seed, len);
            target.pair.expect_sent([put]);

            assert_eq!(target.worker().try_put(&remote, &pattern(!seed, len)).unwrap(), Flow::Accepted);
            target.pair.expect_next(filter, 0, 0);
            assert_pattern(&target.bytes(0, len), !seed, len);
        }
        target.pair.expect_nothing_left();
    });
}

fn a_refused_put_sends_no_notice(transport: Transport) {
    with_region(transport, 8, |target| {
        let stale = Remote::at(target.peer, Key::default(), 0).notice(1).level(Level::Local);
        for len in SPREAD {
            failure(target.put(&stale, pattern(1, len)), ErrorKind::Denied);
            assert_eq!(target.worker().try_put(&stale, &pattern(1, len)).unwrap(), Flow::Accepted);
            failure(target.flush(), ErrorKind::Denied);
        }
        target.pair.expect_nothing_left();
    });
}

fn accesses_that_time_out_leave_nothing_behind(transport: Transport) {
    with_region(transport, LONG, |target| {
        let mut late = 0;
        for micros in (0..40).map(|step| step * step) {
            let remote = target.at(0).timeout(Duration::from_micros(micros));
            for result in [target.put(&remote, vec![7; LONG]), target.get(&remote, LONG).map(drop)] {
                if let Err(error) = result {
                    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
                    late += 1;
                }
            }
        }
        assert!(late != 0);
        target.flush().unwrap();
        target.put(&target.at(0), pattern(1, LONG)).unwrap();
        assert_pattern(&target.get(&target.at(0), LONG).unwrap(), 1, LONG);
    });
}

fn a_cancelled_put_has_one_outcome(transport: Transport) {
    with_region(transport, LONG + 8, |target| {
        let (peer, tail, (worker, whole)) = (target.peer, target.at(LONG).notice(1), target.aim(0));
        let first = worker.start_put(&whole, pattern(1, LONG));
        worker.fence(peer).unwrap();
        let held_back = worker.start_put(&tail, pattern(2, 8));
        worker.cancel(&held_back);
        worker.cancel(&first);
        target.pair.expect_sent([first]);
        assert_pattern(&target.bytes(0, LONG), 1, LONG);
        match target.pair.finish(Side::Sender, held_back) {
            Ok(_) => drop(target.pair.expect_next(1, 0, 0)),
            Err(failed) => {
                assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
                target.flush().unwrap();
                assert_eq!(target.bytes(LONG, 8), [0; 8]);
            }
        }
        target.pair.expect_nothing_left();
    });
}

fn close_delivers_accepted_puts(transport: Transport) {
    with_region(transport, LONG + 8, |target| {
        let mut worker = transport.worker();
        let peer = worker.connect(&target.pair.receiver().address()).unwrap();
        worker.put(&Remote::at(peer, target.key, LONG).level(Level::Local), &pattern(2, 8)).unwrap();
        drop(worker.start_put(&Remote::at(peer, target.key, 0).notice(9), pattern(1, LONG)));
        worker.close().unwrap();
        target.pair.receiver().recv(9, &mut [0u8; 0]).unwrap();
        assert_pattern(&target.bytes(0, LONG), 1, LONG);
        assert_pattern(&target.bytes(LONG, 8), 2, 8);
    });
}

fn a_peer_that_leaves_after_confirmed_puts_is_no_error(transport: Transport) {
    for (level, expected) in [(Level::Delivered, None), (Level::Local, Some(ErrorKind::Closed))] {
        let (mut target, mut worker) = (Fixture::new(transport, Kind::Registered, 8), transport.worker());
        let peer = worker.connect(&target.pair.receiver().address()).unwrap();
        worker.wait_connected(peer).unwrap();
        worker.put(&Remote::at(peer, target.key, 0).level(level), &[1u64]).unwrap();
        drop(target);
        failure(worker.recv(lanewire::Filter::any().source(peer), &mut [0u8; 0]), ErrorKind::Closed);
        assert_eq!(worker.flush_all().err().map(|error| error.kind()), expected);
    }
}
