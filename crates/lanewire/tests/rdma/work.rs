//! Counts the adapter's and the processor's work for each kind of operation, which stands in for timing it.

use std::{fs, time::Instant};

use lanewire::{Address, ErrorKind, Key, Level, Operation, RdmaWork, Remote, Rights, Worker};

use crate::support::{KIB, MIB, Pair, Role, Side, Transport, assert_pattern, failure, pattern, watched};

/// The growth of one side's [`RdmaWork`].
#[derive(Clone, Copy, Debug)]
struct Work {
    posts: u64,
    inline: u64,
    doorbells: u64,
    completions: u64,
    copied: usize,
    written: usize,
    read: usize,
    registrations: u64,
    windows: u64,
    atomics: u64,
}

fn work_of(worker: &mut Worker) -> RdmaWork {
    worker.stats().unwrap().lanes.iter().find_map(|lane| lane.rdma).unwrap()
}

/// What the sender and the receiver do meanwhile, and how many probes each may have sent as time passed.
fn measure(pair: &mut Pair, operation: impl FnOnce(&mut Pair)) -> (Work, Work, u64) {
    let both = |pair: &mut Pair| [work_of(pair.sender()), work_of(pair.receiver())];
    let (start, before) = (Instant::now(), both(pair));
    operation(pair);
    let after = both(pair);
    let [sender, receiver] = [0, 1].map(|side| Work {
        posts: after[side].posts - before[side].posts,
        inline: after[side].inline_posts - before[side].inline_posts,
        doorbells: after[side].doorbells - before[side].doorbells,
        completions: after[side].completions - before[side].completions,
        copied: (after[side].copied - before[side].copied) as usize,
        written: (after[side].written - before[side].written) as usize,
        read: (after[side].read - before[side].read) as usize,
        registrations: after[side].registrations - before[side].registrations,
        windows: after[side].windows - before[side].windows,
        atomics: after[side].atomics - before[side].atomics,
    });
    (sender, receiver, start.elapsed().as_millis() as u64 / 100 + 1)
}

/// Control frames are copied out of the receive buffers too.
const CHATTER: usize = KIB;

fn transfer(pair: &mut Pair, len: usize) {
    let (receive, send) = (pair.start_recv(1, len), pair.start_send(1, 7, len));
    pair.expect(receive, 7, len);
    pair.expect_sent([send]);
}

fn warm_pair() -> Pair {
    let mut pair = Pair::new(Transport::verbs());
    // This wins the credit for a long eager message.
    (0..3).for_each(|_| transfer(&mut pair, 60 * KIB));
    pair
}

#[test]
fn a_small_message_is_one_inline_post_and_one_in_sixteen_completes() {
    watched(|| {
        let mut pair = warm_pair();
        // This lets the window of receive buffers grow to its full size.
        (0..320).for_each(|_| transfer(&mut pair, 8));
        let (sender, receiver, probes) = measure(&mut pair, |pair| (0..320).for_each(|_| transfer(pair, 8)));
        assert!(sender.copied < CHATTER, "{sender:?}");
        assert!((320..=321 + probes).contains(&sender.posts) && sender.inline >= 320, "{sender:?}");
        assert!(sender.completions <= 321 / 16 + 1 + probes && sender.registrations == 0, "{sender:?}");
        assert!(receiver.posts <= 4 + probes, "{receiver:?}");
    });
}

#[test]
fn a_message_between_regions_is_read_through_a_window_that_comes_with_its_announcement() {
    watched(|| {
        let mut pair = warm_pair();
        let (from, peer) = (pair.sender().context().allocate(MIB).unwrap(), pair.to_receiver);
        let to = pair.receiver().context().message_buffer(MIB).unwrap();
        for (round, len) in [MIB, 32 * KIB, 60 * KIB, 300 * KIB, MIB].into_iter().enumerate() {
            from.write(0, &pattern(round as u64, len)).unwrap();
            let (sender, receiver, probes) = measure(&mut pair, |pair| {
                let receive = pair.receiver().start_recv_into(1, to.clone());
                let send = pair.sender().start_send_from(peer, 1, from.part(..len).unwrap());
                pair.finish(Side::Sender, send).unwrap();
                pair.finish(Side::Receiver, receive).unwrap();
            });
            let (first, mut bytes) = (u64::from(round == 0), vec![0u8; len]);
            to.read(0, &mut bytes).unwrap();
            assert_pattern(&bytes, round as u64, len);
            assert_eq!((sender.registrations, receiver.registrations, receiver.read), (first, first, len));
            assert!(
                sender.windows >= 1 && sender.copied + receiver.copied < CHATTER,
                "{sender:?} {receiver:?}"
            );
            // The sender binds, announces and invalidates. The receiver reads and says that it is done.
            assert!(sender.posts <= 1 + 2 * sender.windows + probes, "{sender:?}");
            assert!(receiver.posts <= len.div_ceil(256 * KIB) as u64 + 1 + probes, "{receiver:?}");
        }
    });
}

#[test]
fn a_short_put_is_one_inline_write_and_an_atomic_is_the_adapters() {
    watched(|| {
        let mut pair = warm_pair();
        let (far, peer) = (pair.receiver().context().allocate(4 * KIB).unwrap(), pair.to_receiver);
        let word = Remote::at(peer, far.key(..8, Rights::WRITE).unwrap(), 0);
        let sum = Remote::at(peer, far.key(8..16, Rights::ADAPTER_ATOMIC).unwrap(), 0);
        for round in 0..3u64 {
            pair.sender().put(&word, &[round]).unwrap();
            assert_eq!(pair.sender().fetch(&sum, Operation::Sum, 1u64).unwrap(), round);
        }
        pair.sender().flush(peer).unwrap();
        let (sender, receiver, probes) = measure(&mut pair, |pair| {
            let local = word.clone().level(Level::Local);
            (0..20u64).for_each(|value| pair.sender().put(&local, &[value]).unwrap());
            pair.sender().flush(peer).unwrap();
            assert_eq!(pair.sender().fetch(&sum, Operation::Sum, 4u64).unwrap(), 3);
            assert_eq!(pair.sender().compare_swap(&sum, 7u64, 9).unwrap(), 7);
        });
        let mut words = [0u64; 2];
        far.read(0, &mut words).unwrap();
        assert_eq!((words, sender.inline, sender.written, sender.atomics), ([19, 9], 20, 160, 2));
        // The flush is one read.
        assert!(sender.posts <= 23 + probes && receiver.copied == 0, "{sender:?} {receiver:?}");
    });
}

#[test]
fn an_eager_message_is_copied_once_on_each_side_and_posted_as_a_chain() {
    watched(|| {
        let (sender, receiver, probes) = measure(&mut warm_pair(), |pair| transfer(pair, 60 * KIB));
        assert!(sender.posts >= 8 && sender.doorbells <= 3 + probes, "{sender:?}");
        for side in [sender, receiver] {
            assert!(
                (60 * KIB..60 * KIB + CHATTER).contains(&side.copied) && side.registrations == 0,
                "{side:?}"
            );
        }
    });
}

#[test]
fn a_rendezvous_is_read_without_a_copy_from_buffers_that_are_registered_for_it_alone() {
    watched(|| {
        let mut pair = warm_pair();
        let pinned = pinned_kib();
        let (sender, receiver, probes) = measure(&mut pair, |pair| transfer(pair, 2 * MIB));
        assert_eq!((sender.registrations, receiver.registrations, receiver.read), (1, 1, 2 * MIB));
        assert!(sender.copied + receiver.copied < CHATTER, "{sender:?} {receiver:?}");
        assert!(receiver.posts <= 8 + 4 + probes && sender.posts <= 4 + probes, "{sender:?} {receiver:?}");
        assert_eq!(pinned_kib(), pinned);
    });
}

#[test]
fn regions_are_registered_once_and_then_written_and_read_without_the_target() {
    watched(|| {
        let mut pair = warm_pair();
        let (far, near) = (
            pair.receiver().context().allocate(MIB).unwrap(),
            pair.sender().context().allocate(MIB).unwrap(),
        );
        let remote = Remote::at(pair.to_receiver, far.key(.., Rights::ALL).unwrap(), 0);
        for round in 0..3 {
            near.write(0, &pattern(round, MIB)).unwrap();
            let (sender, receiver, probes) = measure(&mut pair, |pair| {
                let put = pair.sender().start_put_from(&remote, near.part(..).unwrap());
                pair.finish(Side::Sender, put).unwrap();
                near.write(0, &vec![0u8; MIB]).unwrap();
                let get = pair.sender().start_get_into(&remote, near.part(..).unwrap());
                pair.finish(Side::Sender, get).unwrap();
            });
            let mut bytes = vec![0; MIB];
            near.read(0, &mut bytes).unwrap();
            assert_pattern(&bytes, round, MIB);
            let first = u64::from(round == 0);
            assert_eq!(
                (sender.written, sender.read, sender.registrations, receiver.registrations),
                (MIB, MIB, first, first)
            );
            // Four writes, each with the read that shows it has landed, and four reads.
            assert!(
                sender.posts <= 12 + first + probes && sender.doorbells <= 8 + first + probes,
                "{sender:?}"
            );
            assert!(round == 0 || sender.copied + receiver.copied == 0, "{sender:?} {receiver:?}");
        }
    });
}

#[test]
fn a_private_buffer_is_copied_if_short_and_registered_if_long() {
    watched(|| {
        let mut pair = warm_pair();
        let far = pair.receiver().context().allocate(MIB).unwrap();
        let remote = Remote::at(pair.to_receiver, far.key(.., Rights::ALL).unwrap(), 0);
        for (len, copies, registrations) in
            [(MIB, 0, 2), (256 * KIB, 0, 2), (256 * KIB - 1, 2, 0), (9 * KIB, 2, 0)]
        {
            let mut back = vec![0u8; len];
            let (sender, ..) = measure(&mut pair, |pair| {
                pair.sender().put(&remote, &pattern(len as u64, len)).unwrap();
                pair.sender().get(&remote, &mut back).unwrap();
            });
            assert_pattern(&back, len as u64, len);
            assert_eq!(
                (sender.written, sender.read, sender.copied / len, sender.registrations),
                (len, len, copies, registrations)
            );
        }
    });
}

#[test]
fn scattered_pages_are_one_write_each_behind_one_doorbell_and_count_once_landed() {
    watched(|| {
        const PAGE: usize = 4 * KIB;
        let mut pair = warm_pair();
        let (target, near) =
            (pair.receiver().context().clone(), pair.sender().context().allocate(32 * PAGE).unwrap());
        let (regions, counter) =
            ([(); 2].map(|()| target.allocate(32 * PAGE).unwrap()), target.counter().unwrap());
        let keys = regions.each_ref().map(|region| region.key(.., Rights::WRITE).unwrap());
        let pages = (0..32).map(|page| (keys[page % 2], (31 - page) * PAGE, PAGE));
        let remote = Remote::pages(pair.to_receiver, pages).unwrap().counter(counter.key());
        for round in 1..3 {
            let data = pattern(round, 32 * PAGE);
            near.write(0, &data).unwrap();
            let (sender, _, probes) = measure(&mut pair, |pair| {
                let put = pair.sender().start_put_from(&remote, near.part(..).unwrap());
                pair.until(|_| counter.value().unwrap() == round * data.len() as u64);
                for (page, wanted) in data.chunks(PAGE).enumerate() {
                    let mut found = [0u8; PAGE];
                    regions[page % 2].read((31 - page) * PAGE, &mut found).unwrap();
                    assert!(found == wanted, "page {page} had not landed");
                }
                pair.finish(Side::Sender, put).unwrap();
            });
            assert!(sender.written == 32 * PAGE && sender.copied < CHATTER, "{sender:?}");
            assert!(sender.posts >= 33 && sender.doorbells <= 4 + probes, "{sender:?}");
        }
    });
}

#[test]
fn a_key_that_the_adapter_knew_is_refused_once_revoked_and_the_lane_goes_on() {
    watched(|| {
        let mut pair = warm_pair();
        let (peer, far) = (pair.to_receiver, pair.receiver().context().allocate(64 * KIB).unwrap());
        for is_put in [true, false] {
            let old = far.key(.., Rights::ALL).unwrap();
            pair.sender().put(&Remote::at(peer, old, 0), &pattern(1, 64 * KIB)).unwrap();
            far.revoke(old).unwrap();
            let (new, mut bytes) = (far.key(.., Rights::READ).unwrap(), vec![0u8; 64 * KIB]);
            pair.sender().get(&Remote::at(peer, new, 0), &mut bytes).unwrap();
            bytes.fill(0);
            let stale = Remote::at(peer, old, 0);
            let result = if is_put {
                pair.sender().put(&stale, &bytes)
            } else {
                pair.sender().get(&stale, &mut bytes)
            };
            failure(result, ErrorKind::Denied);
            assert!(bytes.iter().all(|&byte| byte == 0));
            failure(pair.sender().put(&Remote::at(peer, new, 0), &bytes), ErrorKind::Denied);
            far.read(0, &mut bytes).unwrap();
            assert_pattern(&bytes, 1, 64 * KIB);
        }
        transfer(&mut pair, MIB);
        let lane = pair.sender().stats().unwrap().lanes.remove(0);
        assert_eq!((lane.reconnects, lane.failures, lane.is_up), (2, 0, true));
    });
}

#[test]
fn a_stopped_target_is_still_written_and_read() {
    watched(|| {
        let target = Role::new("target", |parent| {
            let worker = Transport::verbs().worker();
            let region = worker.context().allocate(MIB).unwrap();
            parent.say(worker.address());
            parent.say(region.key(.., Rights::ALL).unwrap().to_bits());
            parent.wait();
        });
        let (mut target, mut worker, mut back) =
            (target.spawn(), Transport::verbs().worker(), vec![0u8; MIB]);
        let remote = Remote::at(worker.connect(&target.hear()).unwrap(), Key::from_bits(target.hear()), 0);
        worker.get(&remote, &mut back).unwrap();
        target.stop();
        worker.put(&remote, &pattern(1, MIB)).unwrap();
        worker.get(&remote, &mut back[..8]).unwrap();
        assert_pattern(&back[..8], 1, 8);
        worker.get(&remote, &mut back).unwrap();
        assert_pattern(&back, 1, MIB);
        target.kill();
    });
}

fn pinned_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next()?.parse().ok())
        .unwrap()
}

#[test]
fn nothing_is_locked_before_the_first_peer_and_further_peers_bring_no_buffers() {
    watched(|| {
        let server = Role::new("server", |parent| {
            let mut worker = Transport::verbs().worker();
            parent.say(worker.address());
            for _ in 0..9 {
                parent.say(pinned_kib());
                worker.recv(1, &mut [0u8; 4 * KIB]).unwrap();
            }
        });
        let (mut server, context) = (server.spawn(), Transport::verbs().context(&[]));
        let (address, mut clients, mut pinned): (Address, _, Vec<u64>) =
            (server.hear(), Vec::new(), Vec::new());
        for _ in 0..9 {
            pinned.push(server.hear());
            let mut client = context.worker().unwrap();
            let peer = client.connect(&address).unwrap();
            client.send(peer, 1, &[0u8; 4 * KIB]).unwrap();
            clients.push(client);
        }
        server.finish();
        // An adapter may lock each connection's send queue.
        assert!(pinned[0] == 0 && pinned[1] > 4000 && pinned[8] - pinned[1] <= 7 * 128, "{pinned:?}");
    });
}
