//! Closing endpoints and workers.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc::channel,
    thread,
    time::Instant,
};

use lanewire::{Endpoint, Envelope, ErrorKind, Filter, Flow, Level, Worker};

use crate::support::{
    KIB, MIB, Pair, STEP_TIMEOUT, Settings, Side, Transport, assert_mentions, assert_pattern, eventually,
    failure, pattern, ranks, record_errors,
};

on_every_transport!(an_endpoint_connects_again_after_a_disconnect);
between_workers!(
    close_and_drop_deliver_what_was_accepted,
    close_delivers_sends_that_nobody_waited_for,
    close_says_when_a_completed_send_did_not_arrive,
    close_says_when_the_peer_was_gone_first,
    a_disconnect_fails_what_waits_on_both_sides,
    a_message_that_left_with_its_sender_fails_its_claim,
    both_sides_close_at_once,
    a_send_to_a_peer_that_cannot_be_reached_fails,
    a_failed_endpoint_stays_failed,
    an_endpoint_whose_peer_dropped_a_send_is_not_used_again,
    close_fails_for_a_dropped_send_only_if_its_peer_lives_on,
    a_message_that_arrives_before_a_disconnect_is_no_loss,
    messages_of_a_peer_that_failed_early_are_found_by_its_address,
    reconnecting_loses_and_repeats_nothing,
    closing_an_unused_endpoint_dials_nothing,
    a_destructor_that_panics_does_not_keep_a_worker_open,
);

/// A sender that has not connected yet, its endpoint, and the receiver.
fn strangers(transport: Transport, settings: Settings<'_>) -> (Worker, Endpoint, Worker) {
    let [mut sender, receiver] = [(); 2].map(|()| transport.worker_with(settings));
    let to = sender.connect(&receiver.address()).unwrap();
    (sender, to, receiver)
}

fn a_destructor_that_panics_does_not_keep_a_worker_open(transport: Transport) {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            resume_unwind(Box::new("a destructor"));
        }
    }
    let (mut sender, to, mut receiver) = strangers(transport, &[]);
    let (bomb, _context) = (Bomb, sender.context().clone());
    let from = receiver.connect(&sender.address()).unwrap();
    sender.on_message(0, move |_| _ = std::hint::black_box(&bomb));
    sender.send(to, 1, b"last").unwrap();
    catch_unwind(AssertUnwindSafe(|| sender.close())).unwrap_err();
    assert_eq!(*receiver.recv_payload(1).unwrap().1, *b"last");
    failure(receiver.recv_payload(Filter::any().source(from)), ErrorKind::Closed);
}

fn an_endpoint_connects_again_after_a_disconnect(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, address) = (pair.to_receiver, pair.receiver().address());
    for seed in 0..5 {
        pair.sender().send(to, 1, &pattern(seed, 100)).unwrap();
        pair.sender().disconnect(to).unwrap();
        failure(pair.sender().send(to, 1, b"late"), ErrorKind::Closed);
        assert_eq!(pair.sender().connect(&address).unwrap(), to);
    }
    for seed in 0..5 {
        pair.expect_next(1, seed, 100);
    }
}

fn close_and_drop_deliver_what_was_accepted(transport: Transport) {
    for (count, len) in [(1, 0), (10_000, 8), (200, 60 * KIB)] {
        for is_dropped in [false, true] {
            let (mut sender, to, mut receiver) = strangers(transport, &[]);
            (0..count).for_each(|seed| sender.send(to, 1, &pattern(seed, len)).unwrap());
            if is_dropped {
                drop(sender)
            } else {
                sender.close().unwrap()
            }
            assert!(receiver.try_probe(1).unwrap().is_some());
            (0..count).for_each(|seed| assert_pattern(&receiver.recv_payload(1).unwrap().1, seed, len));
            transport.assert_used_by(&mut receiver);
        }
    }
}

fn close_delivers_sends_that_nobody_waited_for(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[]);
    let seen = crate::active::record(&mut receiver, 1);
    let receive = receiver.start_recv(1, vec![0u8; 8 * MIB]);
    sender.send_active(to, 1, &pattern(2, 60 * KIB)).unwrap();
    drop(sender.start_send(to, 1, pattern(1, 8 * MIB)));
    sender.close().unwrap();
    assert_pattern(&receiver.wait(receive).unwrap().1, 1, 8 * MIB);
    receiver.progress().unwrap();
    assert_pattern(&seen.try_recv().unwrap().1, 2, 60 * KIB);
    transport.assert_used_by(&mut receiver);
}

fn close_says_when_a_completed_send_did_not_arrive(transport: Transport) {
    let (mut sender, to, _receiver) = strangers(transport, &[("close_timeout", "100ms")]);
    assert_eq!(sender.try_send(to, 1, &pattern(1, MIB)).unwrap(), Flow::Accepted);
    let start = Instant::now();
    assert_mentions(failure(sender.close(), ErrorKind::TimedOut), &["LANEWIRE_CLOSE_TIMEOUT"]);
    assert!((100..5000).contains(&start.elapsed().as_millis()));
}

fn close_says_when_the_peer_was_gone_first(transport: Transport) {
    let (mut sender, to, receiver) = strangers(transport, &[]);
    drop(receiver);
    let outcome = sender.try_send(to, 1, b"lost").and_then(|_| sender.close());
    failure(outcome, ErrorKind::Unreachable);
}

fn a_send_to_a_peer_that_cannot_be_reached_fails(transport: Transport) {
    let (mut sender, to, receiver) = strangers(transport, &[]);
    let address = receiver.address();
    drop(receiver);
    failure(sender.send(to, 1, b"lost"), ErrorKind::Unreachable);
    let to = sender.connect(&address).unwrap();
    failure(sender.send_active(to, 1, b"lost"), ErrorKind::Unreachable);
    let to = sender.connect(&address).unwrap();
    let request = sender.start_send(to, 1, *b"lost");
    failure(sender.wait(request), ErrorKind::Unreachable);
    sender.close().unwrap();
}

/// Ends a session without a goodbye, so that the receiver sees a lost peer.
fn break_off(sender: &mut Worker, to: Endpoint) {
    assert_eq!(sender.try_send(to, 99, &pattern(1, MIB)).unwrap(), Flow::Accepted);
    failure(sender.disconnect(to), ErrorKind::TimedOut);
}

fn a_failed_endpoint_stays_failed(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[("close_timeout", "200ms")]);
    let from = receiver.connect(&sender.address()).unwrap();
    sender.wait_connected(to).unwrap();
    break_off(&mut sender, to);

    let again = sender.connect(&receiver.address()).unwrap();
    assert_ne!(again, to);
    sender.send(again, 1, b"new").unwrap();
    failure(sender.send(to, 1, b"old"), ErrorKind::TimedOut);

    // The other side did not call `connect`, and must not go on as if nothing were missing either.
    let source = receiver.recv_payload(1).unwrap().0.source();
    assert_ne!(source, from);
    assert_eq!(receiver.connect(&sender.address()).unwrap(), source);
    failure(receiver.send(from, 1, b"old"), ErrorKind::PeerLost);
}

fn an_endpoint_whose_peer_dropped_a_send_is_not_used_again(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, from, address) = (pair.to_receiver, pair.to_sender, pair.sender().address());
    assert_eq!(pair.sender().try_send(to, 1, &pattern(1, MIB)).unwrap(), Flow::Accepted);
    pair.receiver().disconnect(from).unwrap();
    assert_eq!(pair.receiver().connect(&address).unwrap(), from);
    pair.receiver().send(from, 2, b"back").unwrap();
    assert_ne!(pair.sender().recv_payload(2).unwrap().0.source(), to);
    failure(pair.sender().send(to, 1, b"after the gap"), ErrorKind::Closed);
}

fn close_fails_for_a_dropped_send_only_if_its_peer_lives_on(transport: Transport) {
    for lives_on in [true, false] {
        let (mut sender, to, mut receiver) = strangers(transport, &[]);
        assert_eq!(sender.try_send(to, 1, &pattern(1, MIB)).unwrap(), Flow::Accepted);
        let from = receiver.probe(1).unwrap().source();
        if lives_on {
            receiver.disconnect(from).unwrap();
            assert_mentions(failure(sender.close(), ErrorKind::Closed), &["without receiving the message"]);
        } else {
            receiver.close().unwrap();
            sender.close().unwrap();
        }
    }
}

fn a_message_that_arrives_before_a_disconnect_is_no_loss(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[]);
    sender.send(to, 1, b"first").unwrap();
    let from = receiver.recv_payload(1).unwrap().0.source();
    sender.send(to, 1, b"last").unwrap();
    sender.progress().unwrap();
    receiver.disconnect(from).unwrap();
    assert_eq!(*receiver.recv_payload(1).unwrap().1, *b"last");
    sender.close().unwrap();
}

fn messages_of_a_peer_that_failed_early_are_found_by_its_address(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[("close_timeout", "200ms")]);
    let (errors, address) = (record_errors(&mut receiver), sender.address());
    sender.send(to, Envelope::tag(1).level(Level::Delivered), b"last").unwrap();
    break_off(&mut sender, to);
    drop(sender);
    eventually(|| receiver.progress().is_ok() && errors.try_recv().is_ok());
    let from = receiver.connect(&address).unwrap();
    assert_eq!(*receiver.recv_payload(Filter::tag(1).source(from)).unwrap().1, *b"last");
    failure(receiver.send(from, 1, b""), ErrorKind::PeerLost);
    assert_ne!(receiver.connect(&address).unwrap(), from);
}

fn a_disconnect_fails_what_waits_on_both_sides(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to_receiver, to_sender, (record, closed)) = (pair.to_receiver, pair.to_sender, channel());
    let errors = [Side::Sender, Side::Receiver].map(|side| record_errors(pair.side(side)));
    pair.sender().on_close(move |endpoint| record.send(endpoint).unwrap());
    let (keep, tokens) = channel();
    pair.receiver().on_message(1, move |message| keep.send(message.defer().unwrap()).unwrap());

    let call = pair.sender().start_call(to_receiver, 1, [0u8; 0]);
    let token = pair.next_of(&tokens);
    let unmatched = pair.start_send(1, 1, MIB);
    let at_sender = pair.sender().start_recv_payload(Filter::tag(2).source(to_receiver));
    let from_anyone = pair.sender().start_recv_payload(2);
    let at_receiver = pair.start_recv(Filter::tag(2).source(to_sender), 8);
    pair.receiver().disconnect(to_sender).unwrap();

    assert_eq!(pair.next_of(&closed), to_receiver);
    let errors_at_sender = [
        failure(pair.sender().wait(call), ErrorKind::Closed),
        failure(pair.sender().wait(unmatched), ErrorKind::Closed),
        failure(pair.sender().wait(at_sender), ErrorKind::Closed),
        failure(pair.sender().send(to_receiver, 1, b""), ErrorKind::Closed),
        failure(pair.sender().probe(Filter::any().source(to_receiver)), ErrorKind::Closed),
    ];
    assert!(errors_at_sender.iter().all(|error| error.peer() == Some(to_receiver)));
    failure(pair.receiver().wait(at_receiver), ErrorKind::Closed);
    failure(pair.receiver().reply(token, &[], b""), ErrorKind::Closed);
    assert!(!pair.sender().test(&from_anyone));
    assert!(closed.try_recv().is_err() && errors.iter().all(|errors| errors.try_recv().is_err()));
}

fn a_message_that_left_with_its_sender_fails_its_claim(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[("close_timeout", "50ms")]);
    // Under the same tag, the last would be dropped, as it could pass for one that was lost.
    let _sends = [(1, MIB), (1, MIB), (2, 8)].map(|(tag, len)| sender.start_send(to, tag, pattern(1, len)));
    let claim = receiver.claim(1).unwrap();
    drop(sender);
    failure(receiver.recv_claimed_payload(claim), ErrorKind::PeerLost);
    assert_pattern(&receiver.recv_payload(2).unwrap().1, 1, 8);
    assert_eq!(receiver.try_probe(Filter::any()).unwrap(), None);
    transport.assert_used_by(&mut receiver);
}

fn both_sides_close_at_once(transport: Transport) {
    for round in 0..60 {
        let mut workers = [(); 2].map(|()| transport.worker_with(&[("close_timeout", "60s")]));
        let peers = [1, 0].map(|other| workers[other].address());
        let start = Instant::now();
        thread::scope(|scope| {
            for (worker, peer) in workers.iter_mut().zip(&peers) {
                scope.spawn(move || {
                    let to = worker.connect(peer).unwrap();
                    // Either may find that the other has closed first.
                    let sent = worker.try_send(to, 1, &pattern(1, [8, 60 * KIB, MIB][round % 3]));
                    for outcome in [sent.map(drop), worker.disconnect(to)] {
                        assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Closed));
                    }
                });
            }
        });
        workers.iter_mut().for_each(|worker| transport.assert_used_by(worker));
        drop(workers);
        assert!(start.elapsed() < STEP_TIMEOUT);
    }
}

fn reconnecting_loses_and_repeats_nothing(transport: Transport) {
    let addresses = std::sync::OnceLock::new();
    ranks(transport, 2, |rank| {
        let (peer, is_receiver) = (rank.next(), rank.index == 0);
        let errors = record_errors(&mut rank.worker);
        if is_receiver {
            addresses.set(rank.worker.address()).unwrap();
        }
        for seed in 0..100 {
            if is_receiver {
                let (status, bytes) = rank.worker.recv_payload(1).unwrap();
                assert_eq!(status.source(), peer);
                assert_pattern(&bytes, seed, 40 * KIB);
            } else {
                rank.worker.connect(addresses.wait()).unwrap();
                rank.worker.send(peer, 1, &pattern(seed, 40 * KIB)).unwrap();
                rank.worker.disconnect(peer).unwrap();
            }
        }
        assert_eq!(errors.try_iter().map(|error| error.to_string()).collect::<Vec<_>>(), [""; 0]);
    });
}

fn closing_an_unused_endpoint_dials_nothing(transport: Transport) {
    let (mut sender, to, mut receiver) = strangers(transport, &[]);
    sender.disconnect(to).unwrap();
    sender.disconnect(to).unwrap();
    assert_eq!(sender.stats().unwrap().lanes, []);
    sender.close().unwrap();
    assert_eq!(receiver.stats().unwrap(), lanewire::Stats::default());
}
