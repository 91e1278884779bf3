//! Puts, gets and counters between real processes, which may be stopped, killed or cut off.

#[path = "../conformance/one_sided/fixture.rs"]
mod fixture;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use fixture::{KINDS, Kind, await_mapping, contents};
use lanewire::{
    Endpoint, ErrorKind, Key, Layout, Level, Operation, Remote, Rights, Until, Worker, raw::Started,
};

use crate::{
    deaths::assert_noticed_in_time,
    relay::Relay,
    support::{
        Child, KIB, MIB, Role, Transport, assert_mentions, assert_pattern, eventually, failure, lane_totals,
        pattern, watched,
    },
};

between_workers!(
    twenty_thousand_scattered_blocks_have_one_completion,
    a_stale_key_leaves_the_target_untouched_and_alive,
    a_stopped_target_is_late_but_not_lost,
    a_killed_target_fails_every_access,
    a_killed_initiator_ends_the_wait_for_its_bytes,
);

/// Opens one region, and then calls the library only to revoke the keys that its parent names.
fn target(transport: Transport) -> Role {
    Role::new("target", |parent| {
        let (kind, len, worker) = (KINDS[parent.hear::<usize>()], parent.hear(), transport.worker());
        let (region, counter) = (kind.region(worker.context(), len), worker.context().counter().unwrap());
        parent.say(worker.address());
        parent.say(counter.key().to_bits());
        loop {
            parent.say(region.key(.., Rights::ALL).unwrap().to_bits());
            region.revoke(Key::from_bits(parent.hear())).unwrap();
        }
    })
}

struct Reached {
    child: Child,
    worker: Worker,
    peer: Endpoint,
    key: Key,
    counter: Key,
    is_mapped: bool,
}

fn for_each_target(transport: Transport, len: usize, test: impl Fn(Reached)) {
    let role = target(transport);
    for (index, kind) in KINDS.into_iter().enumerate() {
        let (mut child, mut worker, is_mapped) =
            (role.spawn(), transport.worker(), kind.is_mapped_on(transport));
        child.say(index);
        child.say(len);
        let peer = worker.connect(&child.hear()).unwrap();
        let [counter, key] = [(); 2].map(|()| Key::from_bits(child.hear()));
        worker.wait_connected(peer).unwrap();
        transport.assert_used_by(&mut worker);
        if is_mapped {
            [counter, key].into_iter().for_each(|key| await_mapping(&mut worker, peer, key));
        }
        test(Reached { child, worker, peer, key, counter, is_mapped });
    }
}

#[allow(unsafe_code)]
fn twenty_thousand_scattered_blocks_have_one_completion(transport: Transport) {
    const BLOCKS: usize = 20_000;
    const BLOCK: usize = 4 * KIB;
    for_each_target(transport, BLOCKS * BLOCK, |Reached { child, mut worker, peer, key, .. }| {
        let (bytes, place) = (pattern(1, BLOCKS * BLOCK), |block: usize| block * 7919 % BLOCKS * BLOCK);
        let remote = Remote::pages(peer, (0..BLOCKS).map(|block| (key, place(block), BLOCK))).unwrap();
        child.stop();
        // SAFETY: the bytes outlive the put.
        let started = unsafe { worker.raw().put(&remote, &[(bytes.as_ptr(), bytes.len())], 7) }.unwrap();
        assert!(matches!(started, Started::Pending(_)));
        child.resume();
        eventually(|| {
            let end = (0..1000).find_map(|_| worker.raw().poll().unwrap());
            end.map(|end| assert_eq!((end.token, end.result.unwrap().len()), (7, bytes.len()))).is_some()
        });
        let mut landed = vec![0u8; bytes.len()];
        worker.get(&Remote::at(peer, key, 0), &mut landed).unwrap();
        assert!(
            bytes.chunks(BLOCK).enumerate().all(|(block, sent)| &landed[place(block)..][..BLOCK] == sent)
        );
        assert!(worker.raw().poll().unwrap().is_none());
    });
}

fn a_stale_key_leaves_the_target_untouched_and_alive(transport: Transport) {
    for_each_target(transport, MIB, |Reached { mut child, mut worker, peer, key, .. }| {
        let (stale, mut back) = (Remote::at(peer, key, 0), vec![0u8; MIB]);
        worker.put(&stale, &pattern(1, MIB)).unwrap();
        child.say(key.to_bits());
        let fresh = Remote::at(peer, Key::from_bits(child.hear()), 0);
        for len in [8, MIB] {
            failure(worker.put(&stale, &pattern(2, len)), ErrorKind::Denied);
            failure(worker.get(&stale, &mut back[..len]), ErrorKind::Denied);
        }
        failure(worker.fetch(&stale, Operation::Sum, 1u64), ErrorKind::Denied);
        worker.get(&fresh, &mut back).unwrap();
        assert_pattern(&back, 1, MIB);
    });
}

fn a_stopped_target_is_late_but_not_lost(transport: Transport) {
    const LEN: usize = 16 * MIB;
    const SOON: Duration = Duration::from_millis(30);
    for_each_target(transport, LEN, |Reached { child, mut worker, peer, key, counter, is_mapped }| {
        let (remote, mut back) = (Remote::at(peer, key, 0), vec![0u8; LEN]);
        child.stop();
        let hasty = remote.clone().timeout(SOON);
        let results = [
            worker.put(&hasty.clone().counter(counter), &pattern(1, LEN)),
            worker.get(&hasty, &mut back),
            worker.fetch(&hasty, Operation::Keep, 0u64).map(drop),
        ];
        if is_mapped {
            results.into_iter().for_each(Result::unwrap);
            assert_pattern(&back, 1, LEN);
        } else {
            results.into_iter().for_each(|result| drop(failure(result, ErrorKind::TimedOut)));
            let flush = worker.start_flush(peer, Some(SOON));
            failure(worker.wait(flush), ErrorKind::TimedOut);
        }
        let never = worker.context().counter().unwrap();
        failure(worker.wait_counter(&never, Until::value(1).source(peer).timeout(SOON)), ErrorKind::TimedOut);
        back.fill(0);
        child.resume();
        worker.flush(peer).unwrap();
        assert!(
            back.iter().all(|&byte| byte == 0),
            "a late answer was written to a buffer that had been returned"
        );
        worker.put(&remote, &pattern(2, LEN)).unwrap();
        worker.get(&remote, &mut back).unwrap();
        assert_pattern(&back, 2, LEN);
    });
}

/// Far more bytes than can be moved while a test runs.
fn endless() -> Layout {
    Layout::strided(0, MIB, &[(1 << 24, 0)]).unwrap()
}

fn a_killed_target_fails_every_access(transport: Transport) {
    for_each_target(transport, MIB, |Reached { mut child, mut worker, peer, key, .. }| {
        let remote = Remote::laid_out(peer, key, endless()).unwrap().local(endless());
        let (never, small) = (worker.context().counter().unwrap(), Remote::at(peer, key, 0));
        let accesses = [worker.start_put(&remote, vec![1u8; MIB]), worker.start_get(&remote, vec![0u8; MIB])];
        eventually(|| worker.fetch(&small, Operation::Keep, 0u8).unwrap() == 1);
        let waits =
            [worker.start_wait_counter(&never, Until::value(1).source(peer)), worker.start_flush(peer, None)];
        child.kill();
        let killed = Instant::now();
        for access in accesses {
            let failed = worker.wait(access).unwrap_err();
            assert_eq!((failed.error.kind(), failed.error.peer()), (ErrorKind::PeerLost, Some(peer)));
            assert_eq!(failed.buffer.len(), MIB);
        }
        waits.into_iter().for_each(|wait| drop(failure(worker.wait(wait), ErrorKind::PeerLost)));
        assert_noticed_in_time(killed);
        failure(worker.put(&small, &[1u8]), ErrorKind::PeerLost);
        failure(worker.flush_all(), ErrorKind::PeerLost);
    });
}

fn a_killed_initiator_ends_the_wait_for_its_bytes(transport: Transport) {
    let initiator = Role::new("initiator", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.address());
        let peer = worker.connect(&parent.hear()).unwrap();
        let [key, counter] = [(); 2].map(|()| Key::from_bits(parent.hear()));
        let remote = Remote::laid_out(peer, key, endless()).unwrap().local(endless());
        worker.put(&remote.counter(counter), &vec![1u8; MIB]).unwrap();
    });
    let (mut child, mut worker) = (initiator.spawn(), transport.worker());
    let (region, landed) =
        (Kind::Registered.region(worker.context(), MIB), worker.context().counter().unwrap());
    let peer = worker.connect(&child.hear()).unwrap();
    child.say(worker.address());
    child.say(region.key(.., Rights::WRITE).unwrap().to_bits());
    child.say(landed.key().to_bits());
    eventually(|| contents::<u8>(&region)[0] == 1);
    child.kill();
    failure(worker.wait_counter(&landed, Until::value(1).source(peer)), ErrorKind::PeerLost);
    assert_eq!(region.into_buffer::<Vec<u64>>().unwrap().len(), MIB / 8);
    transport.assert_used_by(&mut worker);
}

#[test]
fn resets_apply_no_put_and_no_atomic_twice() {
    const ROUNDS: u64 = 60;
    const WORDS: usize = 20_000;
    watched(|| {
        let [mut server, mut client] = [(); 2].map(|()| Transport::TCP.worker());
        let relay = Relay::cutting(&server.listen("127.0.0.1:0").unwrap().to_string(), 19);
        let peer = client.dial(&relay.address()).unwrap();
        let (region, landed) =
            (server.context().allocate(8 + 16 * WORDS).unwrap(), server.context().counter().unwrap());
        let key = region.key(.., Rights::ALL).unwrap();
        let (sums, copies) = (Remote::at(peer, key, 8), Remote::at(peer, key, 8 + 8 * WORDS));
        thread::scope(|scope| {
            scope.spawn(|| server.recv(1, &mut [0u8; 0]).unwrap());
            let (ticket, mut back) = (Remote::at(peer, key, 0), vec![0u8; 8 * WORDS]);
            for round in 0..ROUNDS {
                client.accumulate(&sums, Operation::Sum, &[1u64; WORDS]).unwrap();
                client.put(&copies.clone().counter(landed.key()), &pattern(round, 8 * WORDS)).unwrap();
                client.accumulate(&ticket.clone().level(Level::Local), Operation::Sum, &[1u64]).unwrap();
                client.fence(peer).unwrap();
                assert_eq!(client.fetch(&ticket, Operation::Sum, 1u64).unwrap(), 2 * round + 1);
                client.get(&copies, &mut back).unwrap();
                assert_pattern(&back, round, 8 * WORDS);
            }
            client.send(peer, 1, b"").unwrap();
        });
        assert!(contents::<u64>(&region)[1..=WORDS].iter().all(|&sum| sum == ROUNDS));
        assert_eq!(landed.value().unwrap(), ROUNDS * 8 * WORDS as u64);
        assert!(lane_totals(&mut client, |lane| lane.reconnects) >= 20);
        client.close().unwrap();
    });
}

/// The writer maps each key that it is told, and writes through it in one of several ways until it is denied.
#[test]
fn nothing_is_written_through_a_mapping_once_its_key_is_revoked() {
    const LEN: usize = 4 * MIB;
    let role = Role::new("writer", |parent| {
        let (mut worker, ones) = (Transport::SHM.worker(), Arc::<[u64]>::from(vec![1; LEN / 8]));
        let peer = worker.connect(&parent.hear()).unwrap();
        for way in (0..4).cycle() {
            let key = Key::from_bits(parent.hear());
            await_mapping(&mut worker, peer, key);
            let (all, last) = (Remote::at(peer, key, 0), Remote::at(peer, key, LEN - 8));
            let mut write = || match way {
                0 => worker.put(&all, &ones),
                1 => worker.accumulate(&all, Operation::Sum, &ones),
                2 => worker.fetch(&last, Operation::Sum, 1u64).map(drop),
                _ => {
                    let request = worker.start_put(&all, ones.clone());
                    Ok(worker.wait(request).map(drop)?)
                }
            };
            parent.say("mapped");
            failure(std::iter::repeat_with(&mut write).find(Result::is_err).unwrap(), ErrorKind::Denied);
            parent.say("denied");
        }
    });
    watched(move || {
        let (mut child, worker) = (role.spawn(), Transport::SHM.worker());
        let region = worker.context().allocate(LEN).unwrap();
        let last = &region.words().unwrap()[LEN / 8 - 1];
        child.say(worker.address());
        let begin = |child: &mut Child| {
            let key = region.key(.., Rights::ALL).unwrap();
            child.say(key.to_bits());
            assert_eq!(child.hear::<String>(), "mapped");
            eventually(|| last.load(SeqCst) != 0);
            key
        };
        let end = |child: &mut Child| {
            last.store(0, SeqCst);
            assert_eq!(child.hear::<String>(), "denied");
            assert_eq!(last.load(SeqCst), 0, "the region was written after its key was revoked");
        };
        for _ in 0..12 {
            region.revoke(begin(&mut child)).unwrap();
            end(&mut child);
        }
        for is_killed in [false, true] {
            // The writer is nearly always in a write when it is stopped.
            let (key, error) = loop {
                let key = begin(&mut child);
                child.stop();
                if let result @ Err(_) = region.revoke(key) {
                    break (key, failure(result, ErrorKind::TimedOut));
                }
                child.resume();
                end(&mut child);
            };
            assert_mentions(error, &["is revoked", "stopped"]);
            if is_killed {
                child.kill();
                region.revoke(key).unwrap();
            } else {
                child.resume();
                region.revoke(key).unwrap();
                end(&mut child);
            }
        }
    });
}
