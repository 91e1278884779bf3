//! Groups that their members make alone, that shrink, and that admit new workers.

use std::{sync::Mutex, thread, time::Duration};

use lanewire::{ErrorKind, Group, Job, Operation};

use super::{collectives::all_of_them, error_of, job, job_by_value};
use crate::support::{KIB, Transport, assert_mentions, eventually, failure};

between_workers!(
    members_alone_make_groups_in_any_order,
    a_subgroup_names_a_bad_list_and_a_member_that_does_not_come,
    those_who_are_left_shrink_the_group_again_and_again,
    a_shrink_ends_the_collectives_that_others_wait_in,
    a_shrink_leaves_out_a_member_that_comes_too_late_or_gives_up,
    a_new_worker_joins_and_outlives_the_first_members,
    an_admission_that_fails_leaves_the_group_usable,
);

const SHORT: Duration = Duration::from_millis(300);

fn members_alone_make_groups_in_any_order(transport: Transport) {
    job(transport, 5, |job, world| {
        let rank = world.rank();
        let mut lists: Vec<&[usize]> = vec![&[4, 0, 2], &[1, 3], &[4, 0, 2], &[0, 1, 2, 3], &[3]];
        lists.retain(|list| list.contains(&rank));
        let turn = rank % lists.len();
        lists.rotate_left(turn);
        let requests: Vec<_> = lists.iter().map(|list| world.start_subgroup(job, list)).collect();
        let mut groups: Vec<_> =
            requests.into_iter().map(|it| job.wait(it).unwrap().1.into_inner()).collect();
        assert!(
            groups
                .iter()
                .zip(lists)
                .all(|(group, list)| group.ranks_in_job().unwrap() == list && list[group.rank()] == rank)
        );
        groups.sort_by_key(Group::ranks_in_job);
        groups.iter().for_each(|group| all_of_them(job, group, 0, 40 * KIB));
        assert_eq!(job.stats().unwrap().unmatched_messages, 0);
    });
}

fn a_subgroup_names_a_bad_list_and_a_member_that_does_not_come(transport: Transport) {
    job(transport, 3, |job, world| {
        let rank = world.rank();
        for (list, text) in
            [(&[rank, 3][..], "no rank 3"), (&[rank, rank], "twice"), (&[], "only its members")]
        {
            assert_mentions(failure(world.subgroup(job, list), ErrorKind::InvalidInput), &[text]);
        }
        if rank != 1 {
            let error = failure(world.with_timeout(SHORT).subgroup(job, &[0, 1, 2]), ErrorKind::TimedOut);
            assert_eq!(error.rank(), Some(1), "{error}");
        }
        world.barrier(job).unwrap();
    });
}

fn those_who_are_left_shrink_the_group_again_and_again(transport: Transport) {
    let left = job_by_value(transport, 6, |mut job, mut group| {
        for leaving in [&[0, 4][..], &[2], &[], &[5]] {
            all_of_them(&mut job, &group, 0, 40 * KIB);
            let before = group.ranks_in_job().unwrap();
            if leaving.contains(&job.rank()) {
                return None;
            } else if !leaving.is_empty() {
                assert!(leaving.contains(&group.barrier(&mut job).unwrap_err().rank().unwrap()));
            }
            let old = group;
            group = old.shrink(&mut job).unwrap();
            assert_eq!(
                group.ranks_in_job().unwrap(),
                before.into_iter().filter(|rank| !leaving.contains(rank)).collect::<Vec<_>>()
            );
            assert!(old.barrier(&mut job).is_err());
            assert_mentions(failure(old.shrink(&mut job), ErrorKind::InvalidInput), &["already"]);
        }
        group.barrier(&mut job).unwrap();
        Some((job.stats().unwrap().unmatched_messages, job))
    });
    let unmatched: Vec<_> = left.iter().map(|left| left.as_ref().map(|(unmatched, _)| *unmatched)).collect();
    assert_eq!(unmatched, [None, Some(0), None, Some(0), None, None]);
}

fn a_shrink_ends_the_collectives_that_others_wait_in(transport: Transport) {
    job(transport, 4, |job, world| {
        if world.rank() != 3 {
            assert_mentions(failure(world.barrier(job), ErrorKind::Rejected), &["rank 3", "shrinks"]);
        }
        let group = world.shrink(job).unwrap();
        assert_eq!(group.size(), 4);
        all_of_them(job, &group, 1, 24);
    });
}

fn a_shrink_leaves_out_a_member_that_comes_too_late_or_gives_up(transport: Transport) {
    let (shrunk, ready) = (Mutex::new(0), std::sync::Barrier::new(4));
    job(transport, 4, |job, world| {
        world.all_to_all(job, &[0u8; 4], &mut [0; 4]).unwrap();
        ready.wait();
        match world.rank() {
            1 => {
                eventually(|| *shrunk.lock().unwrap() == 2);
                assert_mentions(failure(world.shrink(job), ErrorKind::Rejected), &["without this one"]);
            }
            2 => {
                let request = world.start_shrink(job);
                job.cancel(&request);
                assert_eq!(job.wait(request).unwrap_err().error.kind(), ErrorKind::Cancelled);
            }
            _ => {
                let group = world.with_timeout(Duration::from_secs(2)).shrink(job).unwrap();
                assert_eq!(group.ranks_in_job().unwrap(), [0, 3]);
                group.barrier(job).unwrap();
                *shrunk.lock().unwrap() += 1;
            }
        }
    });
}

fn a_new_worker_joins_and_outlives_the_first_members(transport: Transport) {
    let newcomers = [(); 2].map(|()| transport.worker());
    let addresses = newcomers.each_ref().map(|worker| worker.address());
    thread::scope(|scope| {
        for (worker, rank) in newcomers.into_iter().zip(3..) {
            scope.spawn(move || {
                // It is rank 0 of a job of its own, as under no launcher.
                let own = worker.address();
                let mut job = Job::from_addresses(worker, &[own]).unwrap();
                let group = Group::join(&mut job, None).unwrap();
                assert_eq!((group.rank(), group.size()), (rank, 5));
                all_of_them(&mut job, &group, 4, 40 * KIB);
                assert!(group.barrier(&mut job).is_err());
                let left = group.shrink(&mut job).unwrap();
                assert_eq!((left.size(), left.ranks_in_job()), (2, None));
                let other = left.peer(&mut job, 4 - rank).unwrap();
                job.send(other, 1, &[rank]).unwrap();
                assert_eq!(job.recv(1, &mut [0usize]).unwrap().source(), other);
                all_of_them(&mut job, &left, 0, 24);
            });
        }
        job_by_value(transport, 3, |mut job, world| {
            let group = world.admit(&mut job, &addresses).unwrap();
            assert_eq!((group.rank(), group.size()), (job.rank(), 5));
            all_of_them(&mut job, &group, 4, 40 * KIB);
        });
    });
}

fn an_admission_that_fails_leaves_the_group_usable(transport: Transport) {
    let (gone, mut idle) = (transport.worker().address(), transport.worker());
    assert_mentions(
        failure(Group::join(&mut idle, Some(SHORT)), ErrorKind::TimedOut),
        &["no group admitted"],
    );
    let idle_address = idle.address();
    job(transport, 3, |job, world| {
        let differing = if world.rank() == 2 { &gone } else { &idle_address };
        let error = failure(world.admit(job, std::slice::from_ref(differing)), ErrorKind::InvalidInput);
        assert_mentions(error, &["ranks 0 and 2", "different addresses"]);
        let result = world.admit(job, std::slice::from_ref(&gone));
        let error = result.map_or_else(|error| error, |group| error_of(job, &group, Ok(())));
        assert!(matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::PeerLost), "{error}");
        let mut sum = [1];
        world.allreduce(job, &mut sum, Operation::Sum).unwrap();
        assert_eq!(sum, [3]);
    });
}
