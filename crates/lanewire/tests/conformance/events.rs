//! Sleeping: the worker's descriptor in `epoll`, the waker, and waiting for several requests.

use std::{mem::MaybeUninit, thread, time::Duration};

use lanewire::{ErrorKind, Filter, Request, Worker};
use rustix::event::epoll;

use crate::support::{
    MIB, Pair, Random, SPREAD, STEP_TIMEOUT, Transport, assert_pattern, eventually, failure, pattern, ranks,
    ranks_with, serve_echo,
};

on_every_transport!(
    an_idle_descriptor_is_quiet_until_it_is_woken,
    a_waker_ends_a_wait_and_an_early_wake_is_kept,
    a_deadline_makes_the_descriptor_readable,
    an_event_loop_drives_a_transfer,
    wait_any_gives_the_request_that_ended,
);
between_workers!(
    event_loops_on_both_sides_miss_no_wake_up,
    an_event_loop_serves_calls,
    sleeping_ranks_miss_no_wake_up,
    a_peer_that_was_idle_is_heard_beside_a_busy_one,
);

/// Sleeps in `epoll` on the worker's descriptor. False if the time runs out.
fn is_readable_within(worker: &Worker, timeout: Duration) -> bool {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    epoll::add(&poller, worker.descriptor().unwrap(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .unwrap();
    let mut events = [MaybeUninit::uninit()];
    let (ready, _) = epoll::wait(&poller, &mut events, Some(&timeout.try_into().unwrap())).unwrap();
    !ready.is_empty()
}

fn sleep_until_ended<B: Send>(worker: &mut Worker, request: Request<B>) -> lanewire::Result<B> {
    while !worker.test(&request) {
        assert!(!worker.arm().unwrap() || is_readable_within(worker, STEP_TIMEOUT), "a wake-up was lost");
    }
    Ok(worker.wait(request)?.1)
}

fn an_idle_descriptor_is_quiet_until_it_is_woken(transport: Transport) {
    let mut pair = Pair::new(transport);
    pair.settle();
    let worker = pair.receiver();
    for _ in 0..2 {
        eventually(|| worker.arm().unwrap() && !is_readable_within(worker, Duration::from_millis(50)));
        let waker = worker.waker();
        thread::spawn(move || waker.wake());
        assert!(is_readable_within(worker, STEP_TIMEOUT));
        assert!(!worker.arm().unwrap());
    }
}

fn a_waker_ends_a_wait_and_an_early_wake_is_kept(transport: Transport) {
    let mut pair = Pair::new(transport);
    pair.settle();
    let worker = pair.receiver();
    for delay in [None, Some(Duration::from_millis(20))] {
        eventually(|| !worker.wait_for_activity(Some(Duration::from_millis(20))).unwrap());
        let waker = worker.waker();
        match delay {
            None => waker.wake(),
            Some(delay) => drop(thread::spawn(move || {
                thread::sleep(delay);
                waker.wake();
            })),
        }
        assert!(worker.wait_for_activity(Some(STEP_TIMEOUT)).unwrap());
    }
}

fn a_deadline_makes_the_descriptor_readable(transport: Transport) {
    let mut pair = Pair::new(transport);
    let receive = pair.start_recv(Filter::any().timeout(Duration::from_millis(30)), 8);
    failure(sleep_until_ended(pair.receiver(), receive), ErrorKind::TimedOut);
}

fn an_event_loop_drives_a_transfer(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD.into_iter().chain([8 * MIB]) {
        let (receive, send) = (pair.start_recv(1, len), pair.start_send(1, 1, len));
        assert_pattern(&sleep_until_ended(pair.receiver(), receive).unwrap(), 1, len);
        sleep_until_ended(pair.sender(), send).unwrap();
    }
}

fn wait_any_gives_the_request_that_ended(transport: Transport) {
    let mut pair = Pair::new(transport);
    let mut receives: Vec<_> = (0..3).map(|tag| pair.start_recv(tag, MIB)).collect();
    assert_eq!(pair.receiver().wait_any(&receives, Some(Duration::from_millis(5))), None);
    for tag in [2, 1, 0] {
        let send = pair.start_send(tag, tag, MIB);
        assert_eq!(pair.receiver().wait_any(&receives, None), Some(tag as usize));
        pair.expect(receives.pop().unwrap(), tag, MIB);
        pair.expect_sent([send]);
    }
    assert_eq!(pair.receiver().wait_any(&receives, None), None);
}

/// Now and then long enough for the service thread to step in.
fn dawdle(random: &mut Random) {
    if random.below(8) == 0 {
        thread::sleep(Duration::from_micros(random.length(12) as u64));
    }
}

fn event_loops_on_both_sides_miss_no_wake_up(transport: Transport) {
    ranks(transport, 2, |rank| {
        let (peer, worker) = (rank.next(), &mut rank.worker);
        let (mut lengths, mut delays) = (Random(1), Random(rank.index as u64));
        for seed in 0..1000 {
            let len = lengths.length(20);
            let request = match seed as usize % 2 == rank.index {
                true => worker.start_send(peer, 1, pattern(seed, len)),
                false => worker.start_recv(1, vec![0; len]),
            };
            dawdle(&mut delays);
            assert_pattern(&sleep_until_ended(worker, request).unwrap(), seed, len);
        }
    });
}

fn an_event_loop_serves_calls(transport: Transport) {
    ranks(transport, 2, |rank| {
        let (peer, worker, mut random) = (rank.next(), &mut rank.worker, Random(2));
        if rank.index == 0 {
            serve_echo(worker, 1);
            let end = worker.start_recv_payload(1);
            return drop(sleep_until_ended(worker, end).unwrap());
        }
        for seed in 0..500 {
            let len = random.length(20);
            dawdle(&mut random);
            assert_pattern(worker.call(peer, 1, &pattern(seed, len)).unwrap().payload(), seed, len);
        }
        worker.send(peer, 1, b"").unwrap();
    });
}

fn sleeping_ranks_miss_no_wake_up(transport: Transport) {
    ranks_with(transport, 3, &[("spin", "0")], |rank| {
        let (next, worker) = (rank.next(), &mut rank.worker);
        let (mut lengths, mut delays) = (Random(3), Random(rank.index as u64));
        for seed in 0..500 {
            let len = lengths.length(20);
            if rank.index == 0 {
                worker.send(next, 1, &pattern(seed, len)).unwrap();
            }
            let (_, bytes) = worker.recv_payload(1).unwrap();
            assert_pattern(&bytes, seed, len);
            if rank.index != 0 {
                worker.send(next, 1, &bytes).unwrap();
            }
            dawdle(&mut delays);
        }
    });
}

fn a_peer_that_was_idle_is_heard_beside_a_busy_one(transport: Transport) {
    const QUIET_RANKS: usize = 5;
    const STOP: u64 = 9;
    ranks(transport, 2 + QUIET_RANKS, |rank| {
        let (worker, hub, busy) = (&mut rank.worker, rank.peers[0], rank.peers[1]);
        match rank.index {
            0 => {
                let mut heard = 0;
                while heard < 4 * QUIET_RANKS {
                    heard += usize::from(worker.recv(Filter::any(), &mut [0u8; 8]).unwrap().source() != busy);
                }
                worker.send(busy, STOP, b"").unwrap();
            }
            1 => {
                while worker.try_probe(STOP).unwrap().is_none() {
                    (0..100).for_each(|_| _ = worker.try_send(hub, 1, b"busy").unwrap());
                }
            }
            _ => {
                for _ in 0..4 {
                    worker.send(hub, 2, b"quiet").unwrap();
                    thread::sleep(Duration::from_millis(30));
                }
            }
        }
    });
}
