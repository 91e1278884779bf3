//! What keys allow, how they end, and that a refusal leaves no trace.

use std::{thread, time::Duration};

use lanewire::{ErrorKind, Key, Layout, Operation, Remote, Rights};

use super::fixture::{Fixture, Kind, assert_untouched, contents, with_region};
use crate::support::{KIB, MIB, Side, Transport, assert_mentions, assert_pattern, failure, pattern};

on_every_transport!(
    a_key_reaches_only_its_range,
    a_key_grants_only_its_rights,
    stale_keys_are_refused,
    one_bad_page_refuses_the_whole_table,
    a_key_revoked_midway_ends_its_accesses,
    a_buffer_that_was_taken_back_is_left_alone,
    regions_refuse_what_lies_outside_them,
    many_keys_of_one_region_work,
);
between_workers!(a_get_that_races_a_revocation_gives_no_later_bytes);

const LENS: [usize; 3] = [8, 20 * KIB, MIB + 8];

/// Every kind of access must be refused for this reason.
#[track_caller]
fn assert_refused(target: &mut Fixture, remote: &Remote, len: usize, why: &str) {
    let results = [
        target.put(remote, pattern(1, len)),
        target.get(remote, len).map(drop),
        target
            .finish(|worker| worker.start_accumulate(remote, Operation::Sum, vec![1u64; len / 8]))
            .map(drop),
        target.worker().put(remote, &pattern(1, len)),
        target.worker().get(remote, &mut vec![0u8; len]),
    ];
    results.into_iter().for_each(|result| assert_mentions(failure(result, ErrorKind::Denied), &[why]));
    if len == 8 {
        assert_mentions(
            failure(target.worker().fetch(remote, Operation::Sum, 1u64), ErrorKind::Denied),
            &[why],
        );
        assert_mentions(failure(target.worker().compare_swap(remote, 0u64, 1), ErrorKind::Denied), &[why]);
    }
    target.flush().unwrap();
    assert_untouched(&target.region);
}

fn a_key_reaches_only_its_range(transport: Transport) {
    const LEN: usize = 2 * MIB;
    with_region(transport, LEN, |target| {
        let (peer, middle) = (target.peer, target.region.key(64..LEN - 64, Rights::ALL).unwrap());
        for len in LENS {
            for (key, end) in [(target.key, LEN), (middle, LEN - 128)] {
                for offset in [end - len + 8, usize::MAX - 7] {
                    assert_refused(target, &Remote::at(peer, key, offset), len, "past the end");
                }
            }
        }
        target.put(&Remote::at(peer, middle, 0), pattern(1, LEN - 128)).unwrap();
        assert_pattern(&target.bytes(64, LEN - 128), 1, LEN - 128);
        assert_eq!([target.bytes(0, 64), target.bytes(LEN - 64, 64)], [[0; 64]; 2]);
    });
}

fn a_key_grants_only_its_rights(transport: Transport) {
    with_region(transport, 8, |target| {
        let (read, write, atomic) = (Rights::READ, Rights::WRITE, Rights::ATOMIC);
        for rights in [Rights::NONE, read, write, atomic, read | write, read | atomic, write | atomic] {
            let remote = Remote::at(target.peer, target.region.key(.., rights).unwrap(), 0);
            target.region.write(0, &[0u64]).unwrap();
            let results = [
                (read, target.get(&remote, 8).map(drop)),
                (write, target.worker().put(&remote, &[1u64])),
                (atomic, target.worker().accumulate(&remote, Operation::Sum, &[2u64])),
                (atomic, target.worker().fetch(&remote, Operation::Sum, 4u64).map(drop)),
            ];
            for (needed, result) in results {
                if rights.contains(needed) {
                    result.unwrap();
                } else {
                    assert_mentions(failure(result, ErrorKind::Denied), &["lacks the right"]);
                }
            }
            let expected = u64::from(rights.contains(write)) + 6 * u64::from(rights.contains(atomic));
            assert_eq!(contents::<u64>(&target.region), [expected]);
        }
    });
}

fn stale_keys_are_refused(transport: Transport) {
    with_region(transport, 2 * MIB, |target| {
        let (revoked, (dropped, of_dropped)) = (target.key, target.another_region(target.kind, 2 * MIB));
        let foreign = transport.context(&[]).allocate(2 * MIB).unwrap();
        target.region.revoke(revoked).unwrap();
        failure(target.region.revoke(revoked), ErrorKind::InvalidInput);
        drop(dropped);
        target.renew_key();
        for key in [revoked, of_dropped, Key::default(), foreign.key(.., Rights::ALL).unwrap()] {
            let remote = Remote::at(target.peer, key, 0);
            LENS.into_iter().for_each(|len| assert_refused(target, &remote, len, "revoked"));
            failure(target.put(&target.at(0).counter(key), pattern(1, 8)), ErrorKind::Denied);
        }
        assert_untouched(&target.region);
        assert_untouched(&foreign);
        target.put(&target.at(0), pattern(1, 8)).unwrap();
    });
}

fn one_bad_page_refuses_the_whole_table(transport: Transport) {
    with_region(transport, 2 * MIB, |target| {
        let (other, other_key) = target.another_region(target.kind, 8);
        for len in LENS {
            for (last, why) in [((Key::default(), 0, 8), "revoked"), ((other_key, 8, 8), "past the end")] {
                let remote = Remote::pages(target.peer, [(target.key, 0, len), last]).unwrap();
                assert_refused(target, &remote, len + 8, why);
            }
        }
        assert_untouched(&other);
        let endless = Remote::laid_out(target.peer, target.key, Layout::contiguous(usize::MAX - 3, 8));
        failure(endless, ErrorKind::InvalidInput);
    });
}

fn a_key_revoked_midway_ends_its_accesses(transport: Transport) {
    // The service threads must not get through it before the revocation, so it laps the region many times.
    let laps = Layout::strided(0, MIB, &[(1 << 16, 0)]).unwrap();
    with_region(transport, MIB, |target| {
        let local = target.local_region(MIB);
        for is_put in [true, false] {
            let remote = Remote::laid_out(target.peer, target.key, laps.clone()).unwrap();
            let (from, to) = if is_put { (&local, &target.region) } else { (&target.region, &local) };
            from.write(0, &vec![1u8; MIB]).unwrap();
            to.write(0, &vec![0u8; MIB]).unwrap();
            let (worker, part) = (target.pair.sender(), local.part_laid_out(&laps).unwrap());
            let request = if is_put {
                worker.start_put_from(&remote, part)
            } else {
                worker.start_get_into(&remote, part)
            };
            target.pair.until(|_| contents::<u64>(to)[0] != 0);
            target.region.revoke(target.key).unwrap();
            assert_mentions(
                failure(target.pair.finish(Side::Sender, request), ErrorKind::Denied),
                &["revoked"],
            );
            target.flush().unwrap();
            target.renew_key();
        }
        target.put(&target.at(0), pattern(1, MIB)).unwrap();
        assert_pattern(&target.bytes(0, MIB), 1, MIB);
    });
}

fn a_buffer_that_was_taken_back_is_left_alone(transport: Transport) {
    let (mut target, laps) =
        (Fixture::new(transport, Kind::Registered, 8), Layout::strided(0, MIB, &[(1 << 16, 0)]).unwrap());
    let (region, key) = target.another_region(Kind::Registered, MIB);
    let remote = Remote::laid_out(target.peer, key, laps.clone()).unwrap().local(laps);
    let put = target.worker().start_put(&remote, vec![1u8; MIB]);
    target.pair.until(|_| contents::<u64>(&region)[0] != 0);
    let mut buffer = region.into_buffer::<Vec<u64>>().unwrap();
    buffer.fill(0);
    failure(target.pair.finish(Side::Sender, put), ErrorKind::Denied);
    target.pair.settle();
    assert!(std::hint::black_box(buffer).iter().all(|&word| word == 0));
}

fn a_get_that_races_a_revocation_gives_no_later_bytes(transport: Transport) {
    const LEN: usize = 8 * MIB;
    with_region(transport, LEN, |target| {
        let (ones, mut buffer) = (vec![1u8; LEN], vec![0u8; LEN]);
        for round in 0..6 {
            target.region.write(0, &ones).unwrap();
            let (remote, key, region, worker) =
                (target.at(0), target.key, &target.region, target.pair.sender());
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_micros(300 * round));
                    region.revoke(key).unwrap();
                    region.write(LEN - 1, &[2u8]).unwrap();
                });
                while worker.get(&remote, &mut buffer).is_ok() {
                    assert_eq!(buffer[LEN - 1], 1);
                }
            });
            failure(worker.get(&remote, &mut buffer), ErrorKind::Denied);
            target.renew_key();
        }
    });
}

fn regions_refuse_what_lies_outside_them(transport: Transport) {
    with_region(transport, 16, |target| {
        let region = &target.region;
        let results = [
            region.key(..17, Rights::ALL).map(drop),
            region.key(17.., Rights::ALL).map(drop),
            region.key(..=usize::MAX, Rights::ALL).map(drop),
            region.part(9..17).map(drop),
            region.part_laid_out(&Layout::contiguous(usize::MAX, 2)).map(drop),
            region.write(9, &[1u64]),
            region.read(usize::MAX, &mut [0u64]),
        ];
        results.into_iter().for_each(|result| drop(failure(result, ErrorKind::InvalidInput)));
        assert_untouched(region);
        assert_eq!(format!("{:?}", target.key), "Key(..)");
        failure(target.worker().context().allocate(usize::MAX), ErrorKind::Limit);
    });
}

fn many_keys_of_one_region_work(transport: Transport) {
    with_region(transport, 8, |target| {
        // More than a mapped region can list.
        let keys: Vec<_> = (0..600).map(|_| target.region.key(.., Rights::ALL).unwrap()).collect();
        for (number, &key) in (0u64..).zip(&keys) {
            let remote = Remote::at(target.peer, key, 0);
            assert_eq!(
                target.finish(|worker| worker.start_fetch(&remote, Operation::Sum, [1u64])).unwrap(),
                [number]
            );
            target.region.revoke(key).unwrap();
            failure(target.get(&remote, 8), ErrorKind::Denied);
        }
    });
}
