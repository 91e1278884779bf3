//! Puts and gets of every size, by every way of calling.

use std::{mem, thread};

use lanewire::{ErrorKind, Flow, Level, Part, Remote, Rights};

use super::fixture::{KINDS, Kind, contents, with_region};
use crate::support::{
    KIB, MIB, SIZES, SPREAD, Side, Transport, assert_pattern, eventually, failure, lane_totals, pattern,
    ranks,
};

on_every_transport!(
    every_size_is_put_and_got,
    blocking_calls_need_no_call_at_the_target,
    a_local_put_lands_though_neither_side_calls_again,
    a_local_put_frees_its_buffer,
    try_put_is_bounded_and_loses_nothing,
    many_accesses_can_be_under_way,
    dropped_and_leaked_requests_go_on,
    a_part_keeps_its_memory,
);
between_workers!(only_direct_accesses_bypass_the_target, both_sides_move_bulk_at_once);

fn every_size_is_put_and_got(transport: Transport) {
    with_region(transport, 4 * MIB + 16, |target| {
        for (seed, len) in (0..).zip(SIZES.into_iter().chain([MIB - 1, MIB, MIB + 1])) {
            target.region.write(0, &vec![0u8; len + 4]).unwrap();
            target.put(&target.at(3), pattern(seed, len)).unwrap();
            assert_pattern(&target.bytes(3, len), seed, len);
            assert_eq!((target.bytes(2, 1), target.bytes(3 + len, 1)), (vec![0], vec![0]));
            assert_pattern(&target.get(&target.at(3), len).unwrap(), seed, len);
        }
    });
}

fn blocking_calls_need_no_call_at_the_target(transport: Transport) {
    with_region(transport, 2 * MIB, |target| {
        for (seed, len) in (0..).zip(SPREAD) {
            let ((worker, remote), mut back) = (target.aim(5), vec![0u8; len]);
            worker.put(&remote, &pattern(seed, len)).unwrap();
            worker.get(&remote, &mut back).unwrap();
            assert_pattern(&back, seed, len);
            assert_pattern(&target.bytes(5, len), seed, len);
        }
    });
}

fn a_local_put_lands_though_neither_side_calls_again(transport: Transport) {
    with_region(transport, 8, |target| {
        for value in 1..=8u64 {
            // The target has just been busy, so it has not asked to be woken.
            target.pair.settle();
            let (worker, remote) = target.aim(0);
            worker.put(&remote.level(Level::Local), &[value]).unwrap();
            eventually(|| contents::<u64>(&target.region) == [value]);
        }
    });
}

fn a_local_put_frees_its_buffer(transport: Transport) {
    with_region(transport, 2 * MIB, |target| {
        for (seed, len) in (0..).zip(SPREAD) {
            let remote = target.at(0).level(Level::Local);
            target.finish(|worker| worker.start_put(&remote, pattern(seed, len))).unwrap().fill(0);
            target.flush().unwrap();
            assert_pattern(&target.bytes(0, len), seed, len);
        }
    });
}

fn try_put_is_bounded_and_loses_nothing(transport: Transport) {
    const PAGE: usize = 100 * KIB;
    with_region(transport, 200 * PAGE, |target| {
        for page in 0..200 {
            let (remote, bytes) = (target.at(page * PAGE), pattern(page as u64, PAGE));
            target.pair.until(|pair| pair.sender().try_put(&remote, &bytes).unwrap() == Flow::Accepted);
        }
        target.flush().unwrap();
        (0..200).for_each(|page| assert_pattern(&target.bytes(page * PAGE, PAGE), page as u64, PAGE));
    });
}

fn many_accesses_can_be_under_way(transport: Transport) {
    const LEN: usize = 70 * KIB;
    with_region(transport, 2 * LEN, |target| {
        target.region.write(0, &pattern(1, LEN)).unwrap();
        let (read, written) = (target.at(0), target.at(LEN));
        let worker = target.worker();
        let gets: Vec<_> = (0..600).map(|_| worker.start_get(&read, vec![0u8; LEN])).collect();
        let puts: Vec<_> = (0..600).map(|_| worker.start_put(&written, pattern(2, LEN))).collect();
        target.flush().unwrap();
        assert_pattern(&target.bytes(LEN, LEN), 2, LEN);
        target.pair.expect_sent(puts);
        gets.into_iter().for_each(|get| assert_pattern(&target.worker().wait(get).unwrap().1, 1, LEN));
    });
}

fn dropped_and_leaked_requests_go_on(transport: Transport) {
    const LEN: usize = 3 * MIB;
    with_region(transport, 2 * LEN, |target| {
        let (first, second) = (target.at(0), target.at(LEN));
        let worker = target.worker();
        let requests = [worker.start_put(&first, pattern(1, LEN)), worker.start_get(&first, vec![0u8; LEN])];
        thread::spawn(|| drop(requests)).join().unwrap();
        mem::forget(worker.start_put(&second, pattern(2, LEN)));
        target.flush().unwrap();
        assert_pattern(&target.bytes(0, LEN), 1, LEN);
        assert_pattern(&target.bytes(LEN, LEN), 2, LEN);
    });
}

fn a_part_keeps_its_memory(transport: Transport) {
    const LEN: usize = 3 * MIB;
    with_region(transport, LEN, |target| {
        let (local, remote) = (target.local_region(LEN), target.at(0));
        local.write(0, &pattern(1, LEN)).unwrap();
        let put = target.worker().start_put_from(&remote, local.part(..).unwrap());
        drop(local);
        target.pair.finish(Side::Sender, put).unwrap();

        let local = target.worker().context().register(vec![0u8; LEN]).unwrap();
        let get = target.worker().start_get_into(&remote, Part::pages([(&local, 0, LEN)]).unwrap());
        let local = local.into_buffer::<Vec<u8>>().unwrap_err().buffer;
        drop(target.pair.finish(Side::Sender, get).unwrap());
        let refused = local.into_buffer::<Vec<u16>>().unwrap_err();
        failure(Err::<(), _>(refused.error), ErrorKind::InvalidInput);
        assert_pattern(&refused.buffer.into_buffer::<Vec<u8>>().unwrap(), 1, LEN);
    });
}

fn only_direct_accesses_bypass_the_target(transport: Transport) {
    with_region(transport, 64, |target| {
        let narrow = Remote::at(target.peer, target.region.key(..32, Rights::ALL).unwrap(), 0);
        for (remote, is_mapped) in [(target.at(0), target.kind.is_mapped_on(transport)), (narrow, false)] {
            let before = lane_totals(target.pair.receiver(), |lane| lane.bytes_received);
            (0..10).for_each(|seed| target.put(&remote, pattern(seed, 8)).unwrap());
            let seen = lane_totals(target.pair.receiver(), |lane| lane.bytes_received) - before;
            match transport.lane.starts_with("verbs") {
                // The adapter takes over once the target has answered for the key.
                true => assert!((8..80).contains(&seen), "{seen}"),
                false => assert_eq!(seen, if is_mapped { 0 } else { 80 }),
            }
        }
    });
}

fn both_sides_move_bulk_at_once(transport: Transport) {
    const LEN: usize = 3 * MIB;
    let run = |kind: Kind| {
        ranks(transport, 2, |rank| {
            let (peer, region) = (rank.next(), kind.region(rank.worker.context(), LEN));
            let (own, worker, mut key) = (rank.index as u64, &mut rank.worker, [lanewire::Key::default()]);
            worker.send(peer, 0, &[region.key(.., Rights::ALL).unwrap()]).unwrap();
            worker.recv(0, &mut key).unwrap();
            let remote = Remote::at(peer, key[0], 0);
            for seed in (own..10).step_by(2) {
                let put = worker.start_put(&remote, pattern(seed, LEN));
                worker.fence(peer).unwrap();
                let get = worker.start_get(&remote, vec![0u8; LEN]);
                worker.flush_all().unwrap();
                worker.wait(put).unwrap();
                assert_pattern(&worker.wait(get).unwrap().1, seed, LEN);
            }
            rank.meet();
            assert_pattern(&contents::<u8>(&region), 9 - own, LEN);
        });
    };
    KINDS.into_iter().for_each(run);
}
