//! Counters, and the ways in which a sleeper on one is woken.

use std::{thread, time::Duration};

use lanewire::{ErrorKind, Level, Operation, Remote, Until};
use rustix::event::{PollFd, PollFlags, poll};

use super::fixture::{Fixture, Kind, with_region};
use crate::support::{MIB, Pair, SPREAD, Side, Transport, assert_pattern, failure, pattern};

on_every_transport!(
    a_counter_moves_once_the_bytes_have_landed,
    a_local_counter_moves_with_gets,
    a_refused_access_moves_no_counter,
    a_wait_can_time_out_be_cancelled_or_be_dropped,
    another_thread_wakes_every_sleeper,
);
between_workers!(
    a_put_wakes_a_sleeper,
    a_put_wakes_a_worker_that_it_does_not_go_through,
    a_put_makes_the_descriptor_readable,
    a_wait_ends_when_its_peer_leaves,
);

const ROUNDS: u64 = 24;

/// From no time at all to long enough for a waiter to have fallen asleep.
fn dawdle(round: u64) {
    thread::sleep(Duration::from_micros(round % 6 * (round % 6) * 120));
}

fn a_counter_moves_once_the_bytes_have_landed(transport: Transport) {
    with_region(transport, 5 * MIB, |target| {
        let (counter, mut total) = (target.counter(), 0);
        let remote = target.at(0).counter(counter.key()).level(Level::Local);
        for (seed, len) in (0..).zip(SPREAD.into_iter().chain([5 * MIB])) {
            let put = target.worker().start_put(&remote, pattern(seed, len));
            total += len as u64;
            target.pair.until(|pair| pair.receiver().test_counter(&counter, total).unwrap());
            assert_pattern(&target.bytes(0, len), seed, len);
            target.pair.expect_sent([put]);
        }
        target.worker().accumulate(&remote, Operation::Sum, &[1u32; 3]).unwrap();
        target.flush().unwrap();
        assert_eq!(counter.value().unwrap(), total + 12);
        assert!(!target.pair.receiver().test_counter(&counter, total + 13).unwrap());
    });
}

fn a_local_counter_moves_with_gets(transport: Transport) {
    with_region(transport, 5 * MIB, |target| {
        let (counter, local, mut total) =
            (target.worker().context().counter().unwrap(), target.local_region(5 * MIB), 0);
        let remote = target.at(0).local_counter(&counter);
        for (seed, len) in (0..).zip(SPREAD.into_iter().chain([5 * MIB])) {
            target.region.write(0, &pattern(seed, len)).unwrap();
            drop(target.worker().start_get_into(&remote, local.part(..len).unwrap()));
            total += len as u64;
            target.worker().wait_counter(&counter, total).unwrap();
            assert_pattern(&super::fixture::contents::<u8>(&local)[..len], seed, len);
        }
        assert_eq!(counter.value().unwrap(), total);
    });
}

fn a_refused_access_moves_no_counter(transport: Transport) {
    with_region(transport, 8, |target| {
        let (far, near) = (target.counter(), target.worker().context().counter().unwrap());
        for len in [8, MIB] {
            failure(target.put(&target.at(1).counter(far.key()), pattern(1, len)), ErrorKind::Denied);
            failure(target.get(&target.at(1).local_counter(&near), len), ErrorKind::Denied);
        }
        failure(target.get(&target.at(0).counter(far.key()), 8), ErrorKind::InvalidInput);
        failure(target.put(&target.at(0).local_counter(&near), pattern(1, 8)), ErrorKind::InvalidInput);
        assert_eq!([far.value().unwrap(), near.value().unwrap()], [0, 0]);
    });
}

fn a_wait_can_time_out_be_cancelled_or_be_dropped(transport: Transport) {
    let mut pair = Pair::new(transport);
    let worker = pair.receiver();
    let counter = worker.context().counter().unwrap();
    failure(
        worker.wait_counter(&counter, Until::value(1).timeout(Duration::from_millis(5))),
        ErrorKind::TimedOut,
    );
    let [cancelled, dropped, kept] = [(); 3].map(|()| worker.start_wait_counter(&counter, 1));
    worker.cancel(&cancelled);
    drop(dropped);
    failure(worker.wait(cancelled), ErrorKind::Cancelled);
    assert!(!worker.test(&kept));
    counter.add(1).unwrap();
    pair.finish(Side::Receiver, kept).unwrap();
    let foreign = transport.context(&[]).counter().unwrap();
    failure(pair.receiver().wait_counter(&foreign, 1), ErrorKind::InvalidInput);
}

fn another_thread_wakes_every_sleeper(transport: Transport) {
    let context = transport.context(&[("spin", "0us")]);
    let [started, ended] = [(); 2].map(|()| context.counter().unwrap());
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut worker = context.worker().unwrap();
                for round in 1..=10 * ROUNDS {
                    worker.wait_counter(&started, round).unwrap();
                    ended.add(1).unwrap();
                }
            });
        }
        let mut worker = context.worker().unwrap();
        for round in 1..=10 * ROUNDS {
            started.add(1).unwrap();
            worker.wait_counter(&ended, 3 * round).unwrap();
        }
    });
    assert_eq!(ended.value().unwrap(), 30 * ROUNDS);
}

/// A peer puts one number after another, each once the last has been seen.
fn wake_by_puts(transport: Transport, wait: impl Fn(&mut Fixture, &lanewire::Counter, u64)) {
    with_region(transport, 8, |target| {
        let (counter, key, address) = (target.counter(), target.key, target.pair.receiver().address());
        let (counter_key, (go, may_go)) = (counter.key(), std::sync::mpsc::channel());
        let peer = thread::spawn(move || {
            let mut worker = transport.worker();
            let remote = Remote::at(worker.connect(&address).unwrap(), key, 0);
            for round in may_go {
                dawdle(round);
                worker.put(&remote.clone().counter(counter_key).level(Level::Local), &[round]).unwrap();
            }
        });
        for round in 1..=ROUNDS {
            go.send(round).unwrap();
            wait(target, &counter, 8 * round);
            assert_eq!(target.bytes(0, 8), round.to_ne_bytes());
        }
        drop(go);
        peer.join().unwrap();
    });
}

fn a_put_wakes_a_sleeper(transport: Transport) {
    wake_by_puts(transport, |target, counter, value| {
        target.pair.receiver().wait_counter(counter, value).unwrap()
    });
}

fn a_put_wakes_a_worker_that_it_does_not_go_through(transport: Transport) {
    wake_by_puts(transport, |target, counter, value| {
        target.pair.receiver().context().worker().unwrap().wait_counter(counter, value).unwrap();
    });
}

fn a_put_makes_the_descriptor_readable(transport: Transport) {
    wake_by_puts(transport, |target, counter, value| {
        let worker = target.pair.receiver();
        let wait = worker.start_wait_counter(counter, value);
        while !worker.test(&wait) {
            if worker.arm().unwrap() {
                poll(&mut [PollFd::new(&worker.descriptor().unwrap(), PollFlags::IN)], None).unwrap();
            }
        }
        worker.wait(wait).unwrap();
    });
}

fn a_wait_ends_when_its_peer_leaves(transport: Transport) {
    let (mut target, mut worker) = (Fixture::new(transport, Kind::Allocated, 8), transport.worker());
    let (counter, key, receiver) = (target.counter(), target.key, target.pair.receiver());
    let (peer, back) =
        (worker.connect(&receiver.address()).unwrap(), receiver.connect(&worker.address()).unwrap());
    worker.put(&Remote::at(peer, key, 0).counter(counter.key()).level(Level::Local), &[1u64]).unwrap();
    worker.close().unwrap();
    receiver.wait_counter(&counter, Until::value(8).source(back)).unwrap();
    let error = failure(receiver.wait_counter(&counter, Until::value(9).source(back)), ErrorKind::Closed);
    assert_eq!(error.peer(), Some(back));
}
