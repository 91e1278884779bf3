//! Jobs, splits, and what keeps the traffic of groups and users apart.

use lanewire::{ErrorKind, Filter, Grid, Job, Operation, Side};

use super::{collectives::all_of_them, job};
use crate::support::{KIB, Transport, assert_mentions, failure};

between_workers!(
    a_split_ranks_by_order_and_then_by_old_rank,
    overlapping_groups_and_wildcards_do_not_meet,
    a_torus_agrees_with_its_grid,
    a_job_needs_each_address_once,
);

fn a_split_ranks_by_order_and_then_by_old_rank(transport: Transport) {
    job(transport, 7, |job, world| {
        let rank = world.rank();
        let group =
            world.split(job, [9, 2, 9, 9, u64::MAX, 2, 9][rank], [5, 1, 0, 5, 3, 0, 4][rank]).unwrap();
        let due = [&[2, 6, 0, 3][..], &[5, 1], &[4]].into_iter().find(|due| due.contains(&rank)).unwrap();
        let members: Vec<_> =
            group.peers(job).unwrap().into_iter().map(|peer| job.rank_of(peer).unwrap()).collect();
        assert_eq!((&members[..], members[group.rank()]), (due, rank));
        all_of_them(job, &group, 0, 20 * KIB);

        // The ranks have now made different numbers of groups.
        for _ in 0..group.size() {
            let inner = group.split(job, group.rank() as u64 / 2, 0).unwrap();
            all_of_them(job, &inner, 0, 24);
        }
        let reversed = world.split(job, 0, (7 - rank) as u64).unwrap();
        assert_eq!(reversed.rank(), 6 - rank);
        all_of_them(job, &reversed, 2, 24);
    });
}

fn overlapping_groups_and_wildcards_do_not_meet(transport: Transport) {
    job(transport, 6, |job, world| {
        let wildcards = [0, u16::MAX].map(|channel| job.start_recv(Filter::any().channel(channel), [0usize]));
        let rank = world.rank();
        let [row, column, twin] =
            [rank / 3, rank % 3, 0].map(|colour| world.split(job, colour as u64, 0).unwrap());
        let mut sums =
            [(&row, 1, 3 + rank / 3 * 9), (&column, 1, 3 + rank % 3 * 2), (&twin, 1, 15), (world, 2, 30)];
        // Order matters only within a group.
        sums.rotate_left(rank % 4);
        let requests =
            sums.map(|(group, scale, due)| (group.start_allreduce(job, [rank * scale], Operation::Sum), due));
        for (request, due) in requests {
            assert_eq!(job.wait(request).unwrap().1, [due]);
        }
        assert!(wildcards.iter().all(|wildcard| !job.test(wildcard)));
        world.barrier(job).unwrap();
        let next = world.peer(job, (rank + 1) % 6).unwrap();
        job.send(next, 0, &[rank]).unwrap();
        let [first, _] = wildcards;
        assert_eq!(job.wait(first).unwrap().1, [(rank + 5) % 6]);
    });
}

fn a_torus_agrees_with_its_grid(transport: Transport) {
    let grid = Grid::balanced(6, &[true, false]).unwrap();
    let mut ranks = job(transport, 6, |job, world| {
        let too_small = Grid::new(&[5], &[true]).unwrap();
        assert_mentions(failure(world.torus(job, &too_small), ErrorKind::InvalidInput), &["needs 5 ranks"]);
        let own = Grid::new(&[6], &[world.rank() == 4]).unwrap();
        assert_mentions(failure(world.torus(job, &own), ErrorKind::InvalidInput), &["different grids"]);

        let torus = world.torus(job, &grid).unwrap();
        let &[x, y] = torus.coordinates() else { panic!("{torus:?}") };
        assert_eq!(torus.rank(), 2 * x + y);
        assert_eq!(torus.neighbour(0, Side::High), Some((x + 1) % 3 * 2 + y));
        assert_eq!(torus.neighbour(1, Side::High), (y == 0).then_some(2 * x + 1));
        all_of_them(job, &torus, 1, 24);
        torus.rank()
    });
    ranks.sort_unstable();
    assert_eq!(ranks, [0, 1, 2, 3, 4, 5]);
}

fn a_job_needs_each_address_once(transport: Transport) {
    let [first, second, other] = [(); 3].map(|()| transport.worker());
    let lacking = Job::from_addresses(first, &[other.address()]);
    assert_mentions(failure(lacking, ErrorKind::InvalidInput), &["own address"]);
    let addresses = [second.address(), other.address(), other.address()];
    assert_mentions(failure(Job::from_addresses(second, &addresses), ErrorKind::InvalidInput), &["twice"]);
}
