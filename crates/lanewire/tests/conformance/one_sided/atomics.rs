//! Atomics and accumulates, on every type and from several workers at once.

use std::{fmt::Debug, sync::atomic::Ordering, thread};

use lanewire::{ErrorKind, Flow, Layout, Number, Operation, Operation::*, Remote, Rights};

use super::fixture::{Fixture, assert_untouched, await_mapping, contents, with_region};
use crate::support::{KIB, MIB, Transport, assert_mentions, failure};

on_every_transport!(
    every_operation_works_on_every_type,
    arrays_are_fetched_up_to_the_limit,
    long_accumulates_split_no_element,
    bad_atomics_are_refused,
    a_key_for_the_adapter_takes_its_atomics_and_no_others,
);
between_workers!(contending_workers_lose_no_update);

/// Each case is an operation, its operand, and what it makes of `start`.
fn check<T: Number + Debug>(target: &mut Fixture, start: T, cases: &[(Operation, T, T)]) {
    let remote = target.at(size_of::<T>());
    let zero = T::default();
    let expect = |target: &mut Fixture, value: T, what: &dyn Debug| {
        assert_eq!(contents::<T>(&target.region)[..3], [zero, value, zero], "{what:?} on {:?}", T::TYPE);
        target.region.write(size_of::<T>(), &[start]).unwrap();
    };
    target.region.write(0, &[zero, start, zero]).unwrap();
    for &(operation, operand, result) in cases {
        assert_eq!(
            target.finish(|worker| worker.start_fetch(&remote, operation, [operand])).unwrap(),
            [start]
        );
        expect(target, result, &operation);
        target.finish(|worker| worker.start_accumulate(&remote, operation, [operand])).unwrap();
        expect(target, result, &operation);
    }
    let (operation, operand, result) = cases[0];
    assert_eq!(target.worker().fetch(&remote, operation, operand).unwrap(), start);
    expect(target, result, &"a blocking fetch");
    target.worker().accumulate(&remote, operation, &[operand]).unwrap();
    expect(target, result, &"a blocking accumulate");
    for (expected, outcome) in [(start, result), (result, start)] {
        assert_eq!(target.worker().compare_swap(&remote, expected, result).unwrap(), start);
        expect(target, outcome, &"a blocking compare-and-swap");
        let pair = target.finish(|worker| worker.start_compare_swap(&remote, expected, result)).unwrap();
        assert_eq!(pair, [start, result]);
        expect(target, outcome, &"a compare-and-swap");
    }
}

fn every_operation_works_on_every_type(transport: Transport) {
    macro_rules! integers {
        ($target:ident: $($T:ident)*) => {$(
            check::<$T>($target, 12, &[
                (Sum, $T::MAX, $T::MIN + 11), (Product, 3, 36), (Min, $T::MIN, $T::MIN), (Min, $T::MAX, 12),
                (Max, $T::MAX, $T::MAX), (Max, $T::MIN, 12), (And, 10, 8), (Or, 10, 14), (Xor, 10, 6),
                (LogicalAnd, 2, 1), (LogicalAnd, 0, 0), (LogicalOr, 0, 1), (LogicalXor, 2, 0),
                (Replace, 5, 5), (Keep, 5, 12),
            ]);
        )*};
    }
    macro_rules! floats {
        ($target:ident: $($T:ident)*) => {$(
            check::<$T>($target, 1.5, &[
                (Sum, 0.25, 1.75), (Product, -2.0, -3.0), (Min, -2.0, -2.0), (Max, 2.0, 2.0),
                (LogicalAnd, 0.0, 0.0), (LogicalOr, 0.0, 1.0), (LogicalXor, 0.0, 1.0),
                (Replace, 5.0, 5.0), (Keep, 5.0, 1.5),
            ]);
            // A NaN stays, whether it is the value or the operand.
            for operation in [Min, Max] {
                let (remote, mut values) = ($target.at(0), [1.5, $T::NAN]);
                $target.region.write(0, &values).unwrap();
                $target.finish(|worker| worker.start_fetch(&remote, operation, [$T::NAN, 1.5])).unwrap();
                $target.region.read(0, &mut values).unwrap();
                assert!(values.iter().all(|value| value.is_nan()), "{operation:?} gave {values:?}");
            }
        )*};
    }
    with_region(transport, 24, |target| {
        integers!(target: i8 u8 i16 u16 i32 u32 i64 u64 isize usize);
        floats!(target: f32 f64);
    });
}

fn arrays_are_fetched_up_to_the_limit(transport: Transport) {
    with_region(transport, 16 * KIB, |target| {
        let (values, remote): (Vec<u64>, _) = ((0..1024).collect(), target.at(0));
        target.region.write(0, &values).unwrap();
        assert_eq!(target.finish(|worker| worker.start_fetch(&remote, Sum, values.clone())).unwrap(), values);
        assert!(
            contents::<u64>(&target.region)[..1024].iter().zip(&values).all(|(sum, value)| *sum == 2 * value)
        );
        let too_many = target.finish(|worker| worker.start_fetch(&remote, Sum, vec![1u64; 1025]));
        assert_mentions(failure(too_many, ErrorKind::InvalidInput), &["8192"]);

        let (other, key) = target.another_region(target.kind, 8);
        let pages =
            Remote::pages(target.peer, [(target.key, 24, 8), (key, 0, 8), (target.key, 8, 8)]).unwrap();
        assert_eq!(target.finish(|worker| worker.start_fetch(&pages, Sum, [1u64, 2, 3])).unwrap(), [6, 0, 2]);
        assert_eq!(
            (&contents::<u64>(&target.region)[..4], &contents::<u64>(&other)[..]),
            (&[0, 5, 4, 7][..], &[2][..])
        );
    });
}

fn long_accumulates_split_no_element(transport: Transport) {
    const COUNT: usize = 3 * MIB / 8 / 3 * 3;
    with_region(transport, COUNT / 3 * 32, |target| {
        // Every byte of each operand matters, and no chunk ends where a block of 24 bytes does.
        let operands: Vec<f64> = (0..COUNT).map(|index| 1.0 / (index + 3) as f64).collect();
        let spaced = Layout::strided(8, 24, &[(COUNT / 3, 32)]).unwrap();
        let remote = Remote::laid_out(target.peer, target.key, spaced).unwrap();
        target.finish(|worker| worker.start_accumulate(&remote, Sum, operands.clone())).unwrap();
        target.worker().accumulate(&remote, Sum, &operands).unwrap();
        assert_eq!(target.worker().try_accumulate(&remote, Sum, &operands).unwrap(), Flow::Accepted);
        target.flush().unwrap();
        let sums =
            operands.chunks(3).flat_map(|block| [0.0].into_iter().chain(block.iter().map(|x| x + x + x)));
        assert!(contents::<f64>(&target.region).into_iter().eq(sums));
    });
}

fn bad_atomics_are_refused(transport: Transport) {
    with_region(transport, MIB, |target| {
        let shifted = Remote::at(target.peer, target.region.key(4.., Rights::ATOMIC).unwrap(), 0);
        let torn = Remote::pages(target.peer, [(target.key, 0, 4), (target.key, 16, 4)]).unwrap();
        let (odd, even) = (target.at(4), target.at(0));
        for remote in [&odd, &shifted, &torn] {
            let worker = target.worker();
            let results = [
                worker.fetch(remote, Sum, 1u64).map(drop),
                worker.compare_swap(remote, 0u64, 1).map(drop),
                worker.accumulate(remote, Sum, &[1.0f64]),
            ];
            results
                .into_iter()
                .for_each(|result| assert_mentions(failure(result, ErrorKind::Denied), &["aligned"]));
        }
        let worker = target.worker();
        failure(worker.accumulate(&odd, Sum, &vec![1u64; 100 * KIB]), ErrorKind::Denied);
        assert_mentions(failure(worker.fetch(&even, Xor, 1.0f32), ErrorKind::InvalidInput), &["Xor", "F32"]);
        failure(worker.accumulate(&even, And, &[1.0f64]), ErrorKind::InvalidInput);
        failure(worker.fetch(&even.clone().notice(1), Sum, 1u64), ErrorKind::InvalidInput);
        failure(
            worker.accumulate(&even.local(Layout::contiguous(0, 12)), Sum, &[1u64; 2]),
            ErrorKind::InvalidInput,
        );
        assert_untouched(&target.region);
    });
}

fn contending_workers_lose_no_update(transport: Transport) {
    const ROUNDS: u64 = 200;
    with_region(transport, 24, |target| {
        let (region, address) = (&target.region, target.pair.receiver().address());
        // The first may be mapped, and the second never is.
        let keys = [target.key, region.key(.., Rights::ATOMIC).unwrap()];
        let is_mapped = target.kind.is_mapped_on(transport);
        let contend = |index: usize| {
            let mut worker = transport.worker();
            let peer = worker.connect(&address).unwrap();
            if is_mapped {
                await_mapping(&mut worker, peer, keys[0]);
            }
            let mut draw = |round: usize| {
                let at = |offset| Remote::at(peer, keys[(index + round) % 2], offset);
                let mut seen = 0u32;
                while let old = worker.compare_swap(&at(8), seen, seen + 1).unwrap()
                    && old != seen
                {
                    seen = old;
                }
                worker.accumulate(&at(16), Sum, &[0.5f64]).unwrap();
                worker.fetch(&at(0), Sum, 1u64).unwrap()
            };
            (0..ROUNDS as usize).map(&mut draw).collect::<Vec<_>>()
        };
        let mut tickets = thread::scope(|scope| {
            let threads = [0, 1, 2].map(|index| scope.spawn(move || contend(index)));
            let mut own = Vec::new();
            while !threads.iter().all(|thread| thread.is_finished()) {
                target.pair.receiver().wait_for_activity(Some(std::time::Duration::from_millis(1))).unwrap();
                own.push(region.words().unwrap()[0].fetch_add(1, Ordering::SeqCst));
            }
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).chain(own).collect::<Vec<_>>()
        });
        tickets.sort_unstable();
        assert!(tickets.iter().copied().eq(0..tickets.len() as u64));
        assert_eq!(contents::<u64>(region)[1..], [3 * ROUNDS, (1.5 * ROUNDS as f64).to_bits()]);
    });
}

fn a_key_for_the_adapter_takes_its_atomics_and_no_others(transport: Transport) {
    with_region(transport, 32, |target| {
        failure(target.region.key(.., Rights::ALL | Rights::ADAPTER_ATOMIC), ErrorKind::InvalidInput);
        let (key, peer) = (target.region.key(8.., Rights::ADAPTER_ATOMIC).unwrap(), target.peer);
        let (at, worker) = (|offset| Remote::at(peer, key, offset), target.pair.sender());
        for round in 0..5 {
            assert_eq!(worker.fetch(&at(0), Sum, -2i64).unwrap(), -round);
            worker.accumulate(&at(0), Sum, &[1i64]).unwrap();
            assert_eq!(worker.compare_swap(&at(8), 99, 7i64).unwrap(), round);
            assert_eq!(worker.compare_swap(&at(8), round, round + 1).unwrap(), round);
            failure(worker.fetch(&at(4), Sum, 1u64), ErrorKind::Denied);
            failure(worker.fetch(&at(24), Sum, 1u64), ErrorKind::Denied);
            failure(worker.fetch(&at(0), Max, 1u64), ErrorKind::Denied);
            failure(worker.fetch(&at(0), Sum, 1u32), ErrorKind::Denied);
            failure(worker.put(&at(0), &[1u64]), ErrorKind::Denied);
        }
        target.region.revoke(key).unwrap();
        failure(worker.fetch(&at(0), Sum, 1u64), ErrorKind::Denied);
        assert_eq!(contents::<i64>(&target.region), [0, -5, 5, 0]);
    });
}
