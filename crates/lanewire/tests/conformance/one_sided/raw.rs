//! Accesses by pointers and tokens.
#![allow(unsafe_code)]

use lanewire::{
    ErrorKind, NumberType, Operation, Remote, Result, Rights,
    raw::{Raw, Started},
};

use super::fixture::{Fixture, contents, with_region};
use crate::support::{MIB, SPREAD, Transport, assert_pattern, failure, pattern};

on_every_transport!(pieces_are_put_and_got, raw_atomics_work_on_arrays, borrowed_memory_can_be_a_region);

const TOKEN: u64 = 77;

/// Gives the bytes that the operation moved, and checks that it ended exactly once.
fn run(target: &mut Fixture, start: impl FnOnce(&mut Raw<'_>) -> Result<Started>) -> Result<usize> {
    let result = match start(&mut target.worker().raw())? {
        Started::Done(status) => Ok(status),
        Started::Pending(_) => {
            let mut end = None;
            target.pair.until(|pair| {
                end = pair.sender().raw().poll().unwrap();
                end.is_some()
            });
            end.filter(|end| end.token == TOKEN).unwrap().result
        }
    };
    target.pair.settle();
    assert!(target.worker().raw().poll().unwrap().is_none());
    result.map(|status| status.len())
}

fn pieces_are_put_and_got(transport: Transport) {
    with_region(transport, 2 * MIB, |target| {
        let (remote, beyond, peer) = (target.at(0), target.at(2 * MIB), target.peer);
        for (seed, len) in (0..).zip(SPREAD) {
            let (bytes, cut) = (pattern(seed, len), len / 3);
            let (head, tail, mut back) = (bytes[..cut].to_vec(), bytes[cut..].to_vec(), vec![0u8; len]);
            let (from, start) = ([(head.as_ptr(), cut), (tail.as_ptr(), len - cut)], back.as_mut_ptr());
            let to = [(start, cut), (start.wrapping_add(cut), len - cut)];
            // SAFETY: each operation ends within `run`, and the vectors live longer.
            unsafe {
                assert_eq!(run(target, |raw| raw.put(&remote, &from, TOKEN)).unwrap(), len);
                assert_eq!(run(target, |raw| raw.get(&remote, &to, TOKEN)).unwrap(), len);
                failure(run(target, |raw| raw.put(&beyond, &[(b"x".as_ptr(), 1)], TOKEN)), ErrorKind::Denied);
            }
            run(target, |raw| raw.flush(peer, TOKEN)).unwrap();
            assert_pattern(&back, seed, len);
        }
    });
}

fn raw_atomics_work_on_arrays(transport: Transport) {
    const COUNT: usize = 2048;
    with_region(transport, 4 * COUNT, |target| {
        let (remote, sum) = (target.at(0), (Operation::Sum, NumberType::U32));
        let (ones, mut old) = (vec![1u32; COUNT], vec![0u32; COUNT]);
        let swaps: Vec<u32> = (0..COUNT as u32).map(|index| 2 + index % 2).chain([9; COUNT]).collect();
        let [ones, swaps] = [&ones, &swaps].map(|values| [(values.as_ptr().cast::<u8>(), 4 * values.len())]);
        let results = [(old.as_mut_ptr().cast::<u8>(), 4 * COUNT)];
        // SAFETY: each operation ends within `run`, and the vectors live longer.
        unsafe {
            run(target, |raw| raw.accumulate(&remote, sum, &ones, TOKEN)).unwrap();
            run(target, |raw| raw.fetch(&remote, sum, &ones, &results, TOKEN)).unwrap();
            assert_eq!(results[0].0.cast::<[u32; COUNT]>().read(), [1; COUNT]);
            failure(
                run(target, |raw| raw.compare_swap(&remote, sum.1, &ones, &results, TOKEN)),
                ErrorKind::InvalidInput,
            );
            run(target, |raw| raw.compare_swap(&remote, sum.1, &swaps, &results, TOKEN)).unwrap();
        }
        assert_eq!(old, [2; COUNT]);
        assert_eq!(contents::<u32>(&target.region), [9, 2].repeat(COUNT / 2));
    });
}

fn borrowed_memory_can_be_a_region(transport: Transport) {
    with_region(transport, 8, |target| {
        let mut bytes = [0u8; 100];
        // SAFETY: the array is left alone until the region has been dropped.
        let region =
            unsafe { target.pair.receiver().context().register_raw(bytes.as_mut_ptr(), 100) }.unwrap();
        let remote = Remote::at(target.peer, region.key(.., Rights::WRITE).unwrap(), 0);
        target.put(&remote, pattern(1, 100)).unwrap();
        drop(region);
        failure(target.put(&remote, pattern(2, 100)), ErrorKind::Denied);
        assert_pattern(&bytes, 1, 100);
    });
}
