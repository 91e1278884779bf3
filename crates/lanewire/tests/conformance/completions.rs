//! The completion queue for requests, and the policy for waiting.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use lanewire::{Envelope, ErrorKind, Filter, Request, WaitStep, Worker, raw::Started};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{
    buffers::ALLOCATIONS,
    support::{
        MIB, Pair, Role, SPREAD, STEP_TIMEOUT, Side, Transport, assert_pattern, eventually, failure, pattern,
        usage::field_of,
    },
};

on_every_transport!(
    tokens_come_in_the_order_of_completion,
    a_request_that_has_ended_is_not_added,
    a_request_that_is_gone_leaves_no_token,
    a_failure_queues_its_token,
    a_worker_is_not_armed_while_a_token_waits,
    a_wait_ends_at_its_timeout_or_by_the_waker,
    raw_operations_keep_their_own_tokens,
    a_brief_test_returns_without_a_message,
);
between_workers!(
    a_sleeping_wait_gets_a_late_completion,
    short_sends_complete_without_their_receiver,
    a_lost_peer_ends_every_request_that_names_it,
    a_preempted_polling_loop_sleeps_and_gets_its_messages,
);

const SOON: Duration = Duration::from_millis(20);

#[track_caller]
fn added<B: Send>(
    worker: &mut Worker,
    token: u64,
    start: impl FnOnce(&mut Worker) -> Request<B>,
) -> Request<B> {
    let request = start(worker);
    assert!(worker.completions().add(&request, token), "the request has ended already");
    request
}

#[track_caller]
fn next_token(pair: &mut Pair, side: Side) -> u64 {
    let mut token = None;
    pair.until(|pair| {
        token = pair.side(side).completions().poll().unwrap();
        token.is_some()
    });
    token.unwrap()
}

fn tokens_come_in_the_order_of_completion(transport: Transport) {
    let mut pair = Pair::new(transport);
    let mut receives: Vec<_> = (0..100)
        .map(|tag| Some(added(pair.receiver(), !tag, |worker| worker.start_recv(tag, [0u8; 8]))))
        .collect();
    assert_eq!(pair.receiver().completions().poll().unwrap(), None);
    let tags = [57, 3, 99, 0];
    let sends = tags.map(|tag| pair.start_send(tag, tag, 8));
    pair.expect_sent(sends);
    pair.settle();
    for tag in tags {
        assert_eq!(pair.receiver().completions().pop().unwrap(), Some(!tag));
        let (_, buffer) = pair.receiver().wait(receives[tag as usize].take().unwrap()).unwrap();
        assert_pattern(&buffer, tag, 8);
    }
    for len in SPREAD {
        let receive = added(pair.receiver(), 1, |worker| worker.start_recv_payload(1000));
        assert!(pair.receiver().completions().add(&receive, 2));
        let send = pair.start_send(1000, 1, len);
        assert_eq!(next_token(&mut pair, Side::Receiver), 2);
        assert_pattern(&pair.receiver().wait(receive).unwrap().1, 1, len);
        pair.expect_sent([send]);
    }
    assert_eq!(pair.receiver().completions().pop().unwrap(), None);
}

fn a_request_that_has_ended_is_not_added(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, 8);
    pair.settle();
    let receive = pair.start_recv(1, 8);
    assert!(!pair.sender().completions().add(&send, 1));
    assert!(!pair.receiver().completions().add(&receive, 2));
    for side in [Side::Sender, Side::Receiver] {
        assert_eq!(pair.side(side).completions().poll().unwrap(), None);
    }
    pair.expect(receive, 1, 8);
    pair.expect_sent([send]);
}

fn a_request_that_is_gone_leaves_no_token(transport: Transport) {
    let mut pair = Pair::new(transport);
    let [collected, abandoned, dropped, unmatched] =
        [1, 2, 3, 4].map(|tag| added(pair.receiver(), tag, |worker| worker.start_recv(tag, vec![0u8; 8])));
    let sends = [1, 2, 3].map(|tag| pair.start_send(tag, tag, 8));
    pair.expect_sent(sends);
    pair.settle();
    pair.expect(collected, 1, 8);
    pair.receiver().abandon(abandoned);
    drop((dropped, unmatched));
    // These take the places of the others in the worker's table.
    let _later =
        [5, 6, 7, 8].map(|tag| added(pair.receiver(), tag, |worker| worker.start_recv(tag, [0u8; 8])));
    assert_eq!(pair.receiver().completions().poll().unwrap(), None);
    pair.expect_next(2, 2, 8);
    pair.expect_next(3, 3, 8);

    // The queue discards the tokens that nobody takes, and keeps a live one among them.
    let live = added(pair.receiver(), 9, |worker| worker.start_recv(9, [0u8; 8]));
    pair.receiver().cancel(&live);
    for _ in 0..1000 {
        let receive = added(pair.receiver(), 10, |worker| worker.start_recv(10, [0u8; 8]));
        pair.receiver().cancel(&receive);
        failure(pair.receiver().wait(receive), ErrorKind::Cancelled);
    }
    assert_eq!([(); 2].map(|()| pair.receiver().completions().pop().unwrap()), [Some(9), None]);
}

fn a_failure_queues_its_token(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    let cancelled = added(pair.sender(), 1, |worker| worker.start_send(to, 1, pattern(1, MIB)));
    pair.sender().cancel(&cancelled);
    assert_eq!(next_token(&mut pair, Side::Sender), 1);
    failure(pair.sender().wait(cancelled), ErrorKind::Cancelled);

    let late = added(pair.receiver(), 2, |worker| worker.start_recv_payload(Filter::tag(2).timeout(SOON)));
    assert_eq!(pair.receiver().completions().wait(None).unwrap(), Some(2));
    failure(pair.receiver().wait(late), ErrorKind::TimedOut);

    let short = added(pair.receiver(), 3, |worker| worker.start_recv(3, [0u8; 4]));
    let send = pair.start_send(3, 3, 8);
    assert_eq!(next_token(&mut pair, Side::Receiver), 3);
    failure(pair.receiver().wait(short), ErrorKind::Truncated);
    pair.expect_sent([send]);
}

fn a_wait_ends_at_its_timeout_or_by_the_waker(transport: Transport) {
    let mut pair = Pair::new(transport);
    let worker = pair.receiver();
    let receive = added(worker, 1, |worker| worker.start_recv_payload(1));
    let start = Instant::now();
    assert_eq!(worker.completions().wait(Some(SOON)).unwrap(), None);
    assert!(start.elapsed() >= SOON);
    for delay in [Duration::ZERO, SOON] {
        let waker = worker.waker();
        thread::spawn(move || {
            thread::sleep(delay);
            waker.wake();
        });
        assert_eq!(worker.completions().wait(None).unwrap(), None);
    }
    assert!(!worker.test(&receive));
}

#[allow(unsafe_code)]
fn raw_operations_keep_their_own_tokens(transport: Transport) {
    let mut pair = Pair::new(transport);
    // SAFETY: the buffer is empty.
    let started = unsafe { pair.receiver().raw().recv(1, std::ptr::dangling_mut(), 0, 1) }.unwrap();
    assert!(matches!(started, Started::Pending(_)));
    let _receives = [2, 3].map(|tag| added(pair.receiver(), tag, |worker| worker.start_recv(tag, [0u8; 0])));
    let sends = [2, 1, 3].map(|tag| pair.start_send(tag, 0, 0));
    pair.expect_sent(sends);
    pair.settle();
    let worker = pair.receiver();
    assert_eq!(worker.completions().pop().unwrap(), Some(2));
    assert_eq!([(); 2].map(|()| worker.raw().poll().unwrap().map(|entry| entry.token)), [Some(1), None]);
    assert_eq!([(); 2].map(|()| worker.completions().pop().unwrap()), [Some(3), None]);
}

fn a_brief_test_returns_without_a_message(transport: Transport) {
    let mut pair = Pair::new(transport);
    let receive = pair.start_recv(1, 8);
    assert!(!pair.receiver().test_briefly(&receive));
    let send = pair.start_send(1, 1, 8);
    eventually(|| pair.receiver().test_briefly(&receive));
    pair.expect(receive, 1, 8);
    pair.expect_sent([send]);
}

fn a_sleeping_wait_gets_a_late_completion(transport: Transport) {
    let [mut sender, mut receiver] = [(); 2].map(|()| transport.worker());
    let to = sender.connect(&receiver.address()).unwrap();
    let receive = added(&mut receiver, 7, |worker| worker.start_recv_payload(1));
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(SOON);
            sender.send(to, 1, &pattern(1, MIB)).unwrap();
        });
        assert_eq!(receiver.completions().wait(None).unwrap(), Some(7));
    });
    assert_pattern(&receiver.wait(receive).unwrap().1, 1, MIB);
    transport.assert_used_by(&mut receiver);
}

fn short_sends_complete_without_their_receiver(transport: Transport) {
    let mut pair = Pair::with(transport, &[("LANEWIRE_UNMATCHED_BUDGET", "64KiB")]);
    pair.settle();
    let sends: Vec<_> = (0..200).map(|seed| pair.start_send(1, seed, 1000)).collect();
    let mut queue = pair.sender().completions();
    let mut pending: BTreeSet<_> =
        (0..200).filter(|&token| queue.add(&sends[token as usize], token)).collect();
    assert!(!pending.is_empty(), "no send had to wait for credit");
    while !pending.is_empty() {
        assert!(pending.remove(&queue.wait(Some(STEP_TIMEOUT)).unwrap().unwrap()));
    }
    pair.expect_sent(sends);
    (0..200).for_each(|seed| _ = pair.expect_next(1, seed, 1000));
}

fn a_lost_peer_ends_every_request_that_names_it(transport: Transport) {
    let peer = Role::new("peer", |parent| {
        let worker = transport.worker();
        parent.say(worker.address());
        parent.wait();
    });
    let (mut peer, mut worker) = (peer.spawn(), transport.worker());
    let to = worker.connect(&peer.hear()).unwrap();
    worker.wait_connected(to).unwrap();
    let (from, envelope) = (Filter::any().source(to), Envelope::tag(1).synchronous());
    let receive = added(&mut worker, 1, |worker| worker.start_recv_payload(from));
    let probe = added(&mut worker, 2, |worker| worker.start_probe(from));
    let claim = added(&mut worker, 3, |worker| worker.start_claim(from));
    let send = added(&mut worker, 4, |worker| worker.start_send(to, envelope, b"lost"));
    let _from_anyone = added(&mut worker, 5, |worker| worker.start_probe(Filter::any()));
    peer.kill();
    let tokens = [(); 4].map(|()| worker.completions().wait(None).unwrap().unwrap());
    assert_eq!(BTreeSet::from(tokens), BTreeSet::from([1, 2, 3, 4]));
    failure(worker.wait(receive), ErrorKind::PeerLost);
    failure(worker.wait(probe), ErrorKind::PeerLost);
    failure(worker.wait(claim), ErrorKind::PeerLost);
    failure(worker.wait(send), ErrorKind::PeerLost);
    let connect = worker.start_wait_connected(to, None);
    failure(worker.wait(connect), ErrorKind::PeerLost);
    assert_eq!(worker.completions().poll().unwrap(), None);
}

fn a_preempted_polling_loop_sleeps_and_gets_its_messages(transport: Transport) {
    const ROUNDS: u64 = 20;
    let poller = Role::new("poller", |parent| {
        let mut worker = transport.worker();
        let mut core = CpuSet::new();
        let allowed = sched_getaffinity(None).unwrap();
        core.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
        sched_setaffinity(None, &core).unwrap();
        thread::spawn(|| {
            loop {
                std::hint::spin_loop();
            }
        });
        let sleeps =
            || field_of("/proc/thread-self/status", "voluntary_ctxt_switches").parse::<u64>().unwrap();
        let before = sleeps();
        while sleeps() < before + 10 {
            worker.progress().unwrap();
            (1..=64).for_each(|idle_polls| worker.back_off(idle_polls));
        }
        parent.say(worker.address());
        for round in 0..ROUNDS {
            let (receive, mut idle_polls) = (worker.start_recv(Filter::any(), [0u8; 0]), 0);
            while !worker.test(&receive) {
                idle_polls += 1;
                worker.back_off(idle_polls);
            }
            assert_eq!(worker.wait(receive).unwrap().0.tag(), round);
        }
        parent.wait();
    });
    let (mut poller, mut worker) = (poller.spawn(), transport.worker());
    let to = worker.connect(&poller.hear()).unwrap();
    for round in 0..ROUNDS {
        thread::sleep(Duration::from_millis(2));
        worker.send(to, Envelope::tag(round).synchronous(), b"").unwrap();
    }
    poller.say("all sent");
    poller.finish();
}

#[test]
fn a_completion_makes_no_allocation() {
    crate::support::watched(|| {
        let mut pair = Pair::new(Transport::SHM);
        let to = pair.to_receiver;
        let mut allocations_in_20_rounds = || {
            let before = ALLOCATIONS.get();
            for tag in 0..20 {
                let receive = added(pair.receiver(), tag, |worker| worker.start_recv(tag, [0u8; 8]));
                pair.sender().send(to, tag, &[0u8; 8]).unwrap();
                assert_eq!(pair.receiver().completions().wait(None).unwrap(), Some(tag));
                pair.receiver().wait(receive).unwrap();
            }
            ALLOCATIONS.get() - before
        };
        // Tables grow at first.
        let counts = [(); 5].map(|()| allocations_in_20_rounds());
        assert!(counts.contains(&0), "{counts:?}");
    });
}

#[test]
fn an_idle_wait_spins_then_yields_then_sleeps() {
    let steps = |spin| {
        let mut policy = Transport::OWN.context(&[("LANEWIRE_SPIN", spin)]).wait_policy();
        [0, 100, 200].map(|idle| policy.step(Duration::from_micros(idle)))
    };
    assert_eq!(steps("200us"), [WaitStep::Spin, WaitStep::Yield, WaitStep::Sleep]);
    assert_eq!(steps("0us"), [WaitStep::Sleep; 3]);
}

#[test]
fn a_shared_worker_keeps_its_queue_for_its_futures() {
    let (shared, _driver) = Transport::OWN.worker().share().unwrap();
    failure(shared.with(|worker| worker.completions().pop()), ErrorKind::InvalidInput);
    failure(shared.with(|worker| worker.completions().poll()), ErrorKind::InvalidInput);
    failure(shared.with(|worker| worker.completions().wait(Some(SOON))), ErrorKind::InvalidInput);
}

fn a_worker_is_not_armed_while_a_token_waits(transport: Transport) {
    let mut pair = Pair::new(transport);
    let worker = pair.receiver();
    let receive = worker.start_recv(1, [0u8]);
    assert!(worker.completions().add(&receive, 7));
    worker.cancel(&receive);
    assert!((0..100).all(|_| !worker.arm().unwrap()));
    assert_eq!(worker.completions().pop().unwrap(), Some(7));
    pair.until(|pair| pair.receiver().arm().unwrap());
}
