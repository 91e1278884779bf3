//! Long collectives of ranks on two hosts.

use std::thread;

use lanewire::{Job, Operation};

use crate::{defaults, hosts::Host, watched};

const COUNT: usize = 5 * 60_001;

/// Ranks 0, 2 and 4 are on one host, and 1 and 3 on the other. It gives the bytes that all of them have sent between the hosts.
fn on_two_hosts(program: fn(&mut Job)) -> usize {
    let (near, far) = Host::pair();
    let workers = [&near, &far, &near, &far, &near].map(|host| {
        host.enter();
        (host, defaults().build().unwrap().worker().unwrap())
    });
    let addresses = &workers.each_ref().map(|(_, worker)| worker.address());
    thread::scope(|scope| {
        let ranks = workers.map(|(host, worker)| {
            scope.spawn(move || {
                host.enter();
                let mut job = Job::from_addresses(worker, addresses).unwrap();
                program(&mut job);
                let lanes = job.stats().unwrap().lanes;
                job.world().unwrap().barrier(&mut job).unwrap();
                let network = lanes.iter().filter(|lane| lane.name.starts_with("tcp"));
                network.map(|lane| lane.bytes_sent as usize).sum::<usize>()
            })
        });
        ranks.into_iter().map(|rank| rank.join().unwrap()).sum()
    })
}

fn values_of(rank: usize) -> Vec<u32> {
    (0..COUNT).map(|at| (at * (rank + 1)) as u32).collect()
}

/// The sum of all five ranks' values.
fn sums() -> Vec<u32> {
    values_of(14)
}

/// The array's bytes cross the link this many times, and little else does.
fn assert_crosses(times: usize, program: fn(&mut Job)) {
    watched(move || {
        let (sent, least) = (on_two_hosts(program), times * COUNT * size_of::<u32>());
        assert!((least..least + least / 20).contains(&sent), "{sent} bytes crossed, and {least} had to");
    });
}

#[test]
fn an_allreduce_crosses_once_in_each_direction() {
    assert_crosses(2, |job| {
        let mut values = values_of(job.rank());
        job.world().unwrap().allreduce(job, &mut values, Operation::Sum).unwrap();
        assert!(values == sums());
    });
}

#[test]
fn a_broadcast_crosses_once() {
    assert_crosses(1, |job| {
        let mut values = values_of(job.rank());
        job.world().unwrap().broadcast(job, 3, &mut values).unwrap();
        assert!(values == values_of(3));
    });
}

#[test]
fn a_reduction_crosses_once() {
    assert_crosses(1, |job| {
        let mut values = values_of(job.rank());
        job.world().unwrap().reduce(job, 2, &mut values, Operation::Sum).unwrap();
        assert!(values == if job.rank() == 2 { sums() } else { values_of(job.rank()) });
    });
}

#[test]
fn a_reduce_scatter_and_an_allgather_cross_once_each() {
    assert_crosses(2, |job| {
        let (world, mut all, mut own) = (job.world().unwrap(), values_of(job.rank()), vec![0; COUNT / 5]);
        world.reduce_scatter(job, &all, &mut own, Operation::Sum).unwrap();
        world.allgather(job, &own, &mut all).unwrap();
        assert!(all == sums());
    });
}
