//! Collectives on device memory.

use lanewire::{DeviceArray, ErrorKind, Group, Job, Operation};

use crate::{
    support::{Transport, assert_mentions, failure},
    zeroed,
};

between_workers!(each_collective_gives_what_it_does_on_the_host, a_bad_buffer_fails_every_rank);

pub fn job(transport: Transport, size: usize, body: impl Fn(&mut Job, &Group) + Sync) {
    let workers: Vec<_> = (0..size).map(|_| transport.worker()).collect();
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address()).collect();
    let all_done = std::sync::Barrier::new(size);
    std::thread::scope(|scope| {
        for worker in workers {
            scope.spawn(|| {
                let mut job = Job::from_addresses(worker, &addresses).unwrap();
                let world = job.world().unwrap();
                let result =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&mut job, &world)));
                result.as_ref().err().inspect(|_| world.refuse("the test has failed"));
                drop(job.progress());
                all_done.wait();
                result.unwrap();
            });
        }
    });
}

pub fn array(values: &[i64]) -> DeviceArray<i64> {
    let buffer = zeroed(size_of_val(values));
    buffer.write(0, values).unwrap();
    DeviceArray::new(buffer)
}

pub fn values_of(array: &DeviceArray<i64>) -> Vec<i64> {
    let mut values = vec![0; array.buffer().len() / 8];
    array.buffer().read(0, &mut values).unwrap();
    values
}

fn each_collective_gives_what_it_does_on_the_host(transport: Transport) {
    job(transport, 3, |job, world| {
        for block in [0, 2, 30_000] {
            let own =
                |count: usize| (0..count as i64).map(|at| at * 7 + world.rank() as i64).collect::<Vec<_>>();
            let (short, long) = (own(block), own(3 * block));
            macro_rules! in_place {
                ($($start:ident($($root:literal)?; $($operation:expr)?)),*) => {$(
                    let on_host = world.$start(job, $($root,)? long.clone(), $($operation)?);
                    let on_device = world.$start(job, $($root,)? array(&long), $($operation)?);
                    assert!(values_of(&job.wait(on_device).unwrap().1) == job.wait(on_host).unwrap().1, stringify!($start));
                )*};
            }
            macro_rules! apart {
                ($($start:ident($($root:literal)?; $input:ident, $output:ident; $($operation:expr)?)),*) => {$(
                    let on_host = world.$start(job, $($root,)? $input.clone(), $output.clone(), $($operation)?);
                    let on_device = world.$start(job, $($root,)? array(&$input), array(&$output), $($operation)?);
                    let mixed = world.$start(job, $($root,)? array(&$input), $output.clone(), $($operation)?);
                    let (expected, (input, output)) = (job.wait(on_host).unwrap().1.1, job.wait(on_device).unwrap().1);
                    assert!(values_of(&output) == expected && values_of(&input) == $input, stringify!($start));
                    assert!(job.wait(mixed).unwrap().1.1 == expected, stringify!($start));
                )*};
            }
            use Operation::{Max, Sum};
            in_place!(start_broadcast(1;), start_reduce(2; Sum), start_allreduce(; Sum), start_scan(; Max), start_exclusive_scan(; Sum));
            apart!(
                start_reduce_into(1; long, long; Sum), start_allreduce_into(; long, long; Max), start_scan_into(; long, long; Sum),
                start_exclusive_scan_into(; long, long; Sum), start_reduce_scatter(; long, short; Sum), start_allgather(; short, long;),
                start_gather(0; short, long;), start_scatter(2; long, short;), start_all_to_all(; long, long;)
            );
        }
    });
}

fn a_bad_buffer_fails_every_rank(transport: Transport) {
    job(transport, 2, |job, world| {
        let sum =
            world.start_allreduce(job, DeviceArray::<i64>::new(zeroed(8 + world.rank())), Operation::Sum);
        let kind = [ErrorKind::Rejected, ErrorKind::InvalidInput][world.rank()];
        assert_mentions(failure(job.wait(sum), kind), &["9 bytes", "whole number"]);
    });
}
