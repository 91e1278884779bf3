//! Lengths that differ, timeouts, cancellations and ranks that leave. Killed ranks are among the field cases.

use std::{sync::Barrier, time::Duration};

use lanewire::{Error, ErrorKind, Grid, Group, Job, Operation};

use super::{collectives::all_of_them, error_of, job, job_by_value};
use crate::support::{KIB, MIB, Transport, assert_mentions, failure};

between_workers!(
    lengths_that_differ_fail_every_rank,
    a_timeout_at_one_rank_fails_all_and_spares_other_groups,
    a_cancelled_collective_fails_the_others,
    a_function_that_panics_fails_every_rank,
    a_rank_that_leaves_fails_every_other,
    a_rank_may_leave_right_after_its_last_collective,
    a_split_that_fails_at_one_rank_fails_the_new_group,
    a_halo_times_out,
);

const SHORTLY: Duration = Duration::from_millis(20);

fn lengths_that_differ_fail_every_rank(transport: Transport) {
    type Collective = fn(&mut Job, &Group, usize) -> lanewire::Result<()>;
    let collectives: [Collective; 5] = [
        |job, group, len| group.broadcast(job, 0, &mut vec![0u8; len]),
        |job, group, len| group.reduce(job, 0, &mut vec![0u8; len], Operation::Or),
        |job, group, len| group.allreduce(job, &mut vec![0u8; len], Operation::Or),
        |job, group, len| group.allgather(job, &vec![0u8; len], &mut vec![0; len * group.size()]),
        |job, group, len| {
            group.all_to_all(job, &vec![0u8; len * group.size()], &mut vec![0; len * group.size()])
        },
    ];
    for size in [2, 5] {
        let errors = job(transport, size, |job, world| {
            let mut errors = Vec::new();
            for collective in collectives {
                // In one pair, the shorter array is just what the longer one's rank sends first.
                for (usual, odd) in [(8, 9), (8, 0), (8 * KIB, 16 * KIB), (MIB, 8), (MIB, MIB + 1)] {
                    let group = world.split(job, 0, 0).unwrap();
                    let result = collective(job, &group, if group.rank() == 1 { odd } else { usual });
                    errors.push(error_of(job, &group, result));
                }
            }
            errors
        });
        for case in 0..errors[0].len() {
            let errors: Vec<_> = errors.iter().map(|errors| &errors[case]).collect();
            let has_seen = |error: &&Error| error.to_string().contains("the ranks disagree on the length");
            assert!(errors.iter().all(has_seen), "{errors:?}");
            assert!(errors.iter().any(|error| error.kind() == ErrorKind::InvalidInput), "{errors:?}");
        }
    }
}

fn a_timeout_at_one_rank_fails_all_and_spares_other_groups(transport: Transport) {
    job(transport, 5, |job, world| {
        for count in [1, MIB] {
            let group = world.split(job, 0, 0).unwrap();
            let impatient = if group.rank() == 0 { group.with_timeout(SHORTLY) } else { group.clone() };
            if group.rank() != 3 {
                failure(impatient.allreduce(job, &mut vec![1u8; count], Operation::Sum), ErrorKind::TimedOut);
            }
            all_of_them(job, world, 0, 24);
            failure(group.barrier(job), ErrorKind::TimedOut);
        }
        all_of_them(job, &world.with_timeout(Duration::MAX), 0, 24);
    });
}

fn a_cancelled_collective_fails_the_others(transport: Transport) {
    let cancelled = Barrier::new(2);
    job(transport, 4, |job, world| {
        if world.rank() == 3 {
            cancelled.wait();
        }
        let request = world.start_allreduce(job, vec![1u8; MIB], Operation::Sum);
        if world.rank() == 0 {
            job.cancel(&request);
            cancelled.wait();
        }
        let failed = job.wait(request).unwrap_err();
        assert_eq!(failed.buffer.len(), MIB);
        assert_mentions(failed, &["cancelled"]);
    });
}

fn a_function_that_panics_fails_every_rank(transport: Transport) {
    job(transport, 4, |job, world| {
        let is_faulty = world.rank() == 2;
        let result =
            world.allreduce(
                job,
                &mut [1u8; 4],
                |a: u8, b: u8| if is_faulty { panic!("as planned") } else { a + b },
            );
        assert_mentions(error_of(job, world, result), &[if is_faulty { "panicked" } else { "rank 2" }]);
    });
}

fn a_rank_that_leaves_fails_every_other(transport: Transport) {
    for has_connected in [false, true] {
        job_by_value(transport, 6, |mut job, world| {
            let group = if has_connected { world.split(&mut job, 0, 0).unwrap() } else { world };
            (group.rank() != 4).then(|| {
                let error = group.barrier(&mut job).unwrap_err();
                assert_eq!(error.peer(), group.peer(&mut job, 4).ok(), "{error}");
                job
            })
        });
    }
}

fn a_rank_may_leave_right_after_its_last_collective(transport: Transport) {
    for len in [8, 20 * KIB, MIB] {
        job_by_value(transport, 5, |mut job, world| {
            let mut values = vec![world.rank() as u8; len];
            world.broadcast(&mut job, 3, &mut values).unwrap();
            assert!(values == vec![3; len]);
        });
        job_by_value(transport, 5, |mut job, world| {
            let mut values = vec![1u8; len];
            world.allreduce(&mut job, &mut values, Operation::Sum).unwrap();
            assert!(values == vec![5; len]);
        });
    }
}

fn a_split_that_fails_at_one_rank_fails_the_new_group(transport: Transport) {
    let has_failed = Barrier::new(2);
    job(transport, 2, |job, world| {
        world.barrier(job).unwrap();
        if world.rank() == 0 {
            // Its own part has left by then, so the other can still end the split.
            failure(world.with_timeout(SHORTLY).split(job, 0, 0), ErrorKind::TimedOut);
            has_failed.wait();
        } else {
            has_failed.wait();
            failure(world.split(job, 0, 0).and_then(|group| group.barrier(job)), ErrorKind::TimedOut);
        }
    });
}

fn a_halo_times_out(transport: Transport) {
    let (is_ready, grid) = (Barrier::new(4), Grid::new(&[4], &[true]).unwrap());
    job(transport, 4, |job, world| {
        // The limit must leave time for setting up.
        let torus = world.with_timeout(Duration::from_secs(2)).torus(job, &grid).unwrap();
        let mut halo = torus.halo(job, &[1], 1).unwrap();
        is_ready.wait();
        if torus.rank() != 0 {
            failure((0..3).try_for_each(|_| halo.exchange(job, &mut [0u8; 3])), ErrorKind::TimedOut);
        }
        is_ready.wait();
    });
}
