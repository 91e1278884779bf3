//! A timeout names the ranks that did not come, and a loss the one that left. Stopped and killed ranks are among the
//! field cases.

use std::{sync::Barrier, time::Duration};

use lanewire::{ErrorKind, Grid, Halo, Job, Operation, Result, Torus};

use super::{job, job_by_value};
use crate::support::{KIB, Transport, assert_mentions, failure};

between_workers!(
    a_timeout_names_the_ranks_that_did_not_come,
    a_timeout_spares_the_ranks_that_wait_in_an_earlier_step,
    a_timeout_says_so_if_all_have_come,
    members_that_leave_after_a_loss_are_not_blamed,
    a_split_names_the_rank_that_was_lost,
);

const SHORTLY: Duration = Duration::from_millis(20);

type Collective = fn(&mut Job, &Torus, &mut Halo<u8>) -> Result<()>;

fn ring(job: &mut Job, size: usize) -> (Torus, Halo<u8>) {
    let torus = job.world().unwrap().torus(job, &Grid::new(&[size], &[true]).unwrap()).unwrap();
    let halo = torus.halo(job, &[1], 1).unwrap();
    // All pairs are connected, so that none takes long to answer.
    torus.all_to_all(job, &vec![0u8; size], &mut vec![0; size]).and_then(|()| torus.barrier(job)).unwrap();
    (torus, halo)
}

/// Rank 0 runs out of time once the others wait. In most of these it does not wait for an absent rank itself.
fn a_timeout_names_the_ranks_that_did_not_come(transport: Transport) {
    let collectives: [Collective; 9] = [
        |job, torus, _| torus.barrier(job),
        |job, torus, _| torus.broadcast(job, 3, &mut [0u8]),
        |job, torus, _| torus.reduce(job, 0, &mut [0u8], Operation::Sum),
        |job, torus, _| torus.allreduce(job, &mut [0u8], Operation::Sum),
        |job, torus, _| torus.allreduce(job, &mut vec![0u8; 300 * KIB], Operation::Sum),
        |job, torus, _| torus.allgather(job, &[0u8], &mut [0; 6]),
        |job, torus, _| torus.split(job, 0, 0).map(drop),
        |job, torus, _| torus.halo::<u8>(job, &[1], 1).map(drop),
        |job, _, halo| halo.exchange(job, &mut [0; 3]),
    ];
    let meeting = Barrier::new(6);
    job(transport, 6, |job, _| {
        for collective in collectives {
            let (mut torus, mut halo) = ring(job, 6);
            if torus.rank() == 0 {
                torus = torus.with_timeout(20 * SHORTLY);
                halo.set_timeout(20 * SHORTLY);
            }
            meeting.wait();
            if ![3, 5].contains(&torus.rank()) {
                let result = collective(job, &torus, &mut halo).and_then(|()| torus.barrier(job));
                let error = failure(result, ErrorKind::TimedOut);
                assert!(error.to_string().ends_with("within 400ms: ranks 3 and 5 did not come"), "{error}");
                assert_eq!(error.peer(), torus.peer(job, 3).ok());
            }
            meeting.wait();
        }
    });
}

/// Ranks 2 to 4 complete the first step, and wait in the second for the absent rank 0 and for its neighbours.
fn a_timeout_spares_the_ranks_that_wait_in_an_earlier_step(transport: Transport) {
    let meeting = Barrier::new(6);
    job(transport, 6, |job, _| {
        let (torus, mut halo) = ring(job, 6);
        meeting.wait();
        if torus.rank() != 0 {
            let result = (0..2).try_for_each(|step| {
                halo.set_timeout((step == 1).then_some(20 * SHORTLY));
                let request = halo.start_exchange(job, [0; 3]);
                job.wait(request).map(drop)
            });
            let error = failure(result, ErrorKind::TimedOut);
            assert!(error.to_string().ends_with(": rank 0 did not come"), "{error}");
        }
        meeting.wait();
    });
}

/// Rank 0 compares its result with that of rank 1, whose function runs only in its own calls.
fn a_timeout_says_so_if_all_have_come(transport: Transport) {
    let meeting = Barrier::new(3);
    job(transport, 3, |job, _| {
        let (torus, add) = (ring(job, 3).0, |a: u8, b: u8| a + b);
        let request = (torus.rank() != 0).then(|| torus.start_allreduce(job, [1u8], add));
        meeting.wait();
        if torus.rank() == 0 {
            let error =
                failure(torus.with_timeout(SHORTLY).allreduce(job, &mut [1u8], add), ErrorKind::TimedOut);
            assert_mentions(error, &["every rank had come", "for rank 1"]);
        }
        meeting.wait();
        request.into_iter().for_each(|request| _ = failure(job.wait(request), ErrorKind::TimedOut));
    });
}

/// Each rank closes as soon as it has its error, so the others find it gone while they wait for it.
fn members_that_leave_after_a_loss_are_not_blamed(transport: Transport) {
    let collectives: [Collective; 3] = [
        |job, torus, _| torus.barrier(job),
        |job, torus, _| torus.split(job, 0, 0)?.barrier(job),
        |job, _, halo| halo.exchange(job, &mut [0; 3]),
    ];
    for collective in collectives.repeat(3) {
        job_by_value(transport, 6, |mut job, _| {
            let (torus, mut halo) = ring(&mut job, 6);
            let steps = if torus.rank() == 4 { 3 } else { usize::MAX };
            if let Err(error) = (0..steps).try_for_each(|_| collective(&mut job, &torus, &mut halo)) {
                assert_eq!(error.peer(), torus.peer(&mut job, 4).ok(), "{error}");
                assert_mentions(error, &["rank 4"]);
            }
            job.close().unwrap();
        });
    }
}

/// Rank 4 leaves in the middle of a split, which may then end well at some ranks and fail at others.
fn a_split_names_the_rank_that_was_lost(transport: Transport) {
    for _ in 0..10 {
        job_by_value(transport, 5, |mut job, world| {
            world.all_to_all(&mut job, &[0u8; 5], &mut [0; 5]).unwrap();
            if world.rank() == 4 {
                let request = world.start_split(&mut job, 1, 0);
                job.test(&request);
                return job.close().unwrap();
            }
            let error =
                (0..).try_for_each(|_: u64| world.split(&mut job, 0, 0)?.barrier(&mut job)).unwrap_err();
            assert_eq!(error.peer(), world.peer(&mut job, 4).ok(), "{error}");
        });
    }
}
