//! A collective that one rank refuses fails at all, so that its next step cannot meet their current one.

use std::sync::Barrier;

use lanewire::{ErrorKind, Grid, Halo, Job, Operation, Result, StagedHalo, Torus, Worker};

use super::{collectives::all_of_them, job};
use crate::support::{MIB, Transport, assert_mentions, eventually, failure};

between_workers!(
    each_refusal_fails_the_group_at_every_member,
    a_refusal_spares_the_collectives_before_it,
    a_refused_wait_can_be_repeated,
    dropped_groups_leave_no_message_behind,
);

struct Scene {
    torus: Torus,
    halo: Halo<u8>,
    staged: Option<StagedHalo<u8>>,
    stranger: Worker,
}

type Refusal = fn(&mut Job, &mut Scene) -> Result<()>;

fn wait<B: Send + 'static>(worker: &mut Worker, request: lanewire::Request<B>) -> Result<()> {
    Ok(worker.wait(request).map(drop)?)
}

const REFUSALS: &[(Refusal, &str)] = &[
    (|job, at| at.torus.broadcast(job, 3, &mut [0u8]), "no rank 3 in a group of 3"),
    (|job, at| at.torus.reduce(job, usize::MAX, &mut [0u8], Operation::Sum), "no rank"),
    (|job, at| at.torus.allreduce(job, &mut [1.0f32], Operation::Xor), "bitwise"),
    (|job, at| at.torus.allgather(job, &[1u8; 2], &mut [0; 5]), "no multiple of 3"),
    (|job, at| at.torus.allgather(job, &[1u8], &mut [0; 6]), "own block"),
    (|job, at| at.torus.allgather_varying(job, &[1u8; 3], &mut [0; 6], &[3, 3]), "needs 3 counts"),
    (|job, at| at.torus.allgather_varying(job, &[1u8; 3], &mut [0; 6], &[usize::MAX, 3, 4]), "add up to 6"),
    (|job, at| at.torus.all_to_all(job, &[1u8; 3], &mut [0; 6]), "own block"),
    (
        |job, at| at.torus.all_to_all_varying(job, &[1u8; 6], &[2, 2, 1], &mut [0; 6], &[2; 3]),
        "the input needs",
    ),
    (
        |job, at| {
            let request = at.torus.start_broadcast(job, 9, [5u8]);
            wait(job, request)
        },
        "no rank 9",
    ),
    (|_, at| at.torus.barrier(&mut at.stranger), "another worker"),
    (|_, at| at.torus.split(&mut at.stranger, 0, 0).map(drop), "another worker"),
    (|job, at| at.torus.halo::<u8>(job, &[4, 4], 1).map(drop), "has 1 dimensions"),
    (|job, at| at.torus.halo::<u8>(job, &[1], 2).map(drop), "2 deep"),
    (|job, at| at.torus.halo::<u8>(job, &[usize::MAX], 1).map(drop), "larger than any memory"),
    (|job, at| at.torus.staged_halo::<u64>(job, &[usize::MAX]).map(drop), "larger than any memory"),
    (|job, at| at.halo.start(job, &[0; 2]), "an array of"),
    (|job, at| at.halo.exchange(job, &mut [0; 2]), "an array of"),
    (|_, at| at.halo.start(&mut at.stranger, &[0; 3]), "another worker"),
    (
        |job, at| {
            let request = at.halo.start_exchange(job, [0; 2]);
            wait(job, request)
        },
        "an array of",
    ),
    (
        |_, at| {
            let request = at.staged.take().unwrap().start_exchange(&mut at.stranger);
            wait(&mut at.stranger, request)
        },
        "another worker",
    ),
];

fn each_refusal_fails_the_group_at_every_member(transport: Transport) {
    let have_failed = Barrier::new(3);
    job(transport, 3, |job, world| {
        for (refusal, cause) in REFUSALS {
            let torus = world.torus(job, &Grid::new(&[3], &[true]).unwrap()).unwrap();
            let (halo, staged) = (torus.halo(job, &[1], 1).unwrap(), torus.staged_halo(job, &[1]).ok());
            let mut scene = Scene { torus, halo, staged, stranger: transport.worker() };
            let mut error = None;
            if scene.torus.rank() == 1 {
                assert_mentions(failure(refusal(job, &mut scene), ErrorKind::InvalidInput), &[cause]);
            } else {
                error = scene.torus.allreduce(job, &mut [1], Operation::Sum).err();
            }
            // Rank 1 makes no further call until the others have failed.
            have_failed.wait();
            let next = scene.halo.exchange(job, &mut [0; 3]).unwrap_err();
            for error in error.into_iter().chain([next]) {
                assert_eq!(
                    (error.kind(), error.peer()),
                    (ErrorKind::Rejected, scene.torus.peer(job, 1).ok())
                );
                assert_mentions(error, &["rank 1 refused", cause]);
            }
        }
        all_of_them(job, world, 0, 24);
    });
}

fn a_refusal_spares_the_collectives_before_it(transport: Transport) {
    job(transport, 3, |job, world| {
        let group = world.split(job, 0, 0).unwrap();
        let mut request =
            (group.rank() == 0).then(|| group.start_allreduce(job, vec![1u8; MIB], Operation::Sum));
        if group.rank() == 0 {
            group.refuse("it has run out of patience");
        }
        // The news comes before this, on the same connections.
        world.all_to_all(job, &[0u8; 3], &mut [0; 3]).unwrap();
        let request =
            request.take().unwrap_or_else(|| group.start_allreduce(job, vec![1u8; MIB], Operation::Sum));
        assert!(job.wait(request).unwrap().1 == vec![3; MIB]);
        assert_mentions(failure(group.barrier(job), ErrorKind::Rejected), &["rank 0", "run out of patience"]);
    });
}

/// A wait starts nothing, so refusing it skips no step. A second start is a step.
fn a_refused_wait_can_be_repeated(transport: Transport) {
    job(transport, 2, |job, world| {
        let refused =
            |result: Result<()>, cause| assert_mentions(failure(result, ErrorKind::InvalidInput), &[cause]);
        let torus = world.torus(job, &Grid::new(&[2], &[true]).unwrap()).unwrap();
        let (mut halo, mut array) = (torus.halo(job, &[1], 1).unwrap(), [9, torus.rank(), 9]);
        refused(halo.wait(job, &mut array), "not been started");
        halo.start(job, &array).unwrap();
        refused(halo.wait(job, &mut array[1..]), "an array of");
        if torus.rank() == 0 {
            refused(halo.start(job, &array), "has been started");
        }
        halo.wait(job, &mut array).unwrap();
        assert_eq!([array[0], array[2]], [1 - torus.rank(); 2]);
        assert_mentions(failure(halo.exchange(job, &mut array), ErrorKind::Rejected), &["has been started"]);
    });
}

/// Rank 1 has long forgotten the first groups when their data and their news come.
fn dropped_groups_leave_no_message_behind(transport: Transport) {
    job(transport, 2, |job, world| {
        let groups = (0..300).map(|_| world.split(job, 0, 0).unwrap());
        let groups: Vec<_> = groups.filter(|_| world.rank() == 0).collect();
        world.barrier(job).unwrap();
        for group in groups {
            group.broadcast(job, 0, &mut [0u8]).unwrap();
            group.refuse("it is late");
        }
        world.barrier(job).unwrap();
        eventually(|| job.progress().is_ok() && job.stats().unwrap().unmatched_messages == 0);
    });
}
