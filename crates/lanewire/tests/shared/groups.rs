//! Splits, tori and halos.

use std::{sync::Arc, thread, time::Duration};

use lanewire::{ErrorKind, Grid, Group, Job, Operation, SharedWorker, Side, Worker};

use crate::{
    rig::{Rig, Test},
    support::{Transport, assert_mentions, failure, watched},
};

on_every_rig!(
    groups_and_halos_are_made_and_used,
    a_step_that_is_under_way_refuses_another,
    a_refused_step_fails_the_other_rank,
    ranks_that_disagree_or_stay_away_are_named,
    a_missing_neighbour_fails_the_group,
    splits_side_by_side_give_groups_apart,
);

fn job_of<const SIZE: usize>(rig: Rig) -> [(SharedWorker, Group); SIZE] {
    let workers = [(); SIZE].map(|()| rig.transport.worker());
    let addresses = workers.each_ref().map(Worker::address);
    workers.map(|worker| {
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let (world, (shared, driver)) = (job.world().unwrap(), job.share().unwrap());
        rig.drive(driver);
        (shared, world)
    })
}

async fn use_groups_and_halos(shared: SharedWorker, world: Group) {
    let half = shared.split(&world, world.rank() as u64 % 2, 9 - world.rank() as u64).await.unwrap();
    let (_, [sum]) = shared.allreduce(&half, [world.rank()], Operation::Sum).await.unwrap();
    assert_eq!((half.rank(), sum), [(1, 2), (0, 1), (0, 2)][world.rank()]);

    // The second dimension wraps onto the rank itself.
    let torus = shared.torus(&world, &Grid::new(&[3, 1], &[true, true]).unwrap()).await.unwrap();
    let [own, low, high] = [0, 2, 1].map(|ahead| (torus.rank() + ahead) % 3 + 1);
    let mut halo = shared.halo::<usize>(&torus, &[1, 2], 1).await.unwrap();
    let mut staged = shared.staged_halo::<usize>(&torus, &[100_000, 0]).await.unwrap();
    for step in 0..5 {
        let at = |rank: usize, column: usize| 100 * step + 10 * rank + column;
        let field = [[0; 4], [0, at(own, 1), at(own, 2), 0], [0; 4]].concat();
        staged.outgoing(0, Side::High).fill(at(own, 0));
        let (array, slices) = (shared.exchange(&mut halo, field), shared.exchange_staged(staged));
        let expected = [
            [0, at(low, 1), at(low, 2), 0],
            [at(own, 2), at(own, 1), at(own, 2), at(own, 1)],
            [0, at(high, 1), at(high, 2), 0],
        ];
        assert_eq!(array.await.unwrap().1, expected.concat());
        staged = slices.await.unwrap().1;
        assert!(staged.incoming(0, Side::Low).iter().all(|&value| value == at(low, 0)));
    }
    shared.barrier(&world).await.unwrap();
    shared.close().await.unwrap();
}

async fn groups_and_halos_are_made_and_used(rig: Rig) {
    let ranks: [Test; 3] = job_of(rig).map(|(shared, world)| rig.spawn(use_groups_and_halos(shared, world)));
    for rank in ranks {
        rank.await;
    }
}

async fn a_step_that_is_under_way_refuses_another(rig: Rig) {
    let ([(near, near_world), (far, far_world)], grid) = (job_of(rig), Grid::new(&[2], &[true]).unwrap());
    let first = near.torus(&near_world, &grid);
    let (far_torus, near_torus) = (far.torus(&far_world, &grid).await.unwrap(), first.await.unwrap());
    let first = near.halo::<u8>(&near_torus, &[1], 1);
    let (mut far_halo, mut halo) = (far.halo::<u8>(&far_torus, &[1], 1).await.unwrap(), first.await.unwrap());

    // One that is dropped goes on, even without its halo.
    drop(near.exchange(&mut halo, [0, 2, 0]));
    assert!(near.exchange(&mut halo, [0, 3, 0]).await.unwrap_err().to_string().contains("has been started"));
    drop(halo);
    assert_eq!(far.exchange(&mut far_halo, [0, 4, 0]).await.unwrap().1, [2, 4, 2]);
    let error = far.exchange(&mut far_halo, [0, 5, 0]).await.unwrap_err().error;
    assert_mentions(error, &["rank 0 refused", "has been started"]);
}

async fn a_refused_step_fails_the_other_rank(rig: Rig) {
    let ([(near, near_world), (far, far_world)], grid) = (job_of(rig), Grid::new(&[2], &[true]).unwrap());
    for (shared, array, cause) in [(&near, vec![1], "an array of"), (&far, vec![1; 3], "another worker")] {
        let first = near.torus(&near_world, &grid);
        let (far_torus, near_torus) = (far.torus(&far_world, &grid).await.unwrap(), first.await.unwrap());
        let first = near.halo::<u8>(&near_torus, &[1], 1);
        let (mut far_halo, mut halo) =
            (far.halo::<u8>(&far_torus, &[1], 1).await.unwrap(), first.await.unwrap());

        let waiting = far.exchange(&mut far_halo, [0; 3]);
        let refused = shared.exchange(&mut halo, array.clone()).await.unwrap_err();
        assert_eq!((refused.error.kind(), refused.buffer), (ErrorKind::InvalidInput, array));
        assert_mentions(failure(waiting.await, ErrorKind::Rejected), &["rank 0 refused", cause]);
    }
}

async fn ranks_that_disagree_or_stay_away_are_named(rig: Rig) {
    let [(near, near_world), (far, far_world)] = job_of(rig);
    let first = near.split(&near_world, 0, 0);
    let (far_copy, near_copy) = (far.split(&far_world, 0, 0).await.unwrap(), first.await.unwrap());
    for broadcast in [near.broadcast(&near_copy, 1, [0u8]), far.broadcast(&far_copy, 0, [0u8])] {
        assert_mentions(broadcast.await.unwrap_err(), &["disagree on the root", "rank 0", "rank 1"]);
    }

    let barrier = near.barrier(&near_world.with_timeout(Duration::from_millis(10)));
    assert_mentions(failure(barrier.await, ErrorKind::TimedOut), &["rank 1 did not come"]);
}

async fn a_missing_neighbour_fails_the_group(rig: Rig) {
    let ([(near, near_world), (far, far_world)], grid) = (job_of(rig), Grid::new(&[2], &[true]).unwrap());
    let first = near.torus(&near_world, &grid);
    let (far_torus, near_torus) = (far.torus(&far_world, &grid).await.unwrap(), first.await.unwrap());
    let first = near.halo::<u8>(&near_torus, &[1], 1);
    let (_far_halo, mut halo) = (far.halo::<u8>(&far_torus, &[1], 1).await.unwrap(), first.await.unwrap());

    halo.set_timeout(Duration::from_millis(10));
    assert_eq!(near.exchange(&mut halo, [0; 3]).await.unwrap_err().error.kind(), ErrorKind::TimedOut);
    assert_eq!(far.barrier(&far_torus).await.unwrap_err().kind(), ErrorKind::TimedOut);

    // A split that is cancelled fails its group.
    let split = near.split(&near_world, 0, 0);
    split.cancel();
    assert_eq!(split.await.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(near.split(&near_world, 0, 0).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

async fn splits_side_by_side_give_groups_apart(rig: Rig) {
    let [(near, near_world), (far, far_world)] = job_of(rig);
    let first = near.split(&near_world, 0, 0);
    let (far_copy, near_copy) = (far.split(&far_world, 0, 0).await.unwrap(), first.await.unwrap());
    let first = near.split(&near_world, 0, 0);
    let (_shunned, lonely) = (far.split(&far_world, 0, 0).await.unwrap(), first.await.unwrap());
    // The other rank never joins this one.
    drop(near.split(&lonely, 0, 0));

    let nears = [&near_world, &near_world, &near_copy, &near_copy].map(|group| near.split(group, 0, 0));
    let mut fars = [&far_copy, &far_copy, &far_world, &far_world].map(|group| far.split(group, 0, 0));
    fars.rotate_left(2);
    let mut pairs = Vec::new();
    for (near_split, far_split) in nears.into_iter().zip(fars) {
        pairs.push((near_split.await.unwrap(), far_split.await.unwrap()));
    }
    // Groups that had one channel would take each other's values.
    let sum = |(at, (group, _)): (usize, &(Group, Group))| near.allreduce(group, [at], Operation::Sum);
    let sums: Vec<_> = pairs.iter().enumerate().map(sum).collect();
    for (at, sum) in sums.into_iter().enumerate().rev() {
        assert_eq!(far.allreduce(&pairs[at].1, [10 * at], Operation::Sum).await.unwrap().1, [11 * at]);
        assert_eq!(sum.await.unwrap().1, [11 * at]);
    }
}

#[test]
fn collectives_that_end_before_their_wait_do_not_pile_up() {
    watched(|| {
        let workers = [(); 2].map(|()| Transport::SHM.worker());
        let addresses = workers.each_ref().map(Worker::address);
        let [mut root, mut leaf] = workers.map(|worker| Job::from_addresses(worker, &addresses).unwrap());
        let (root_world, leaf_world, witness) = (root.world().unwrap(), leaf.world().unwrap(), Arc::new(0));
        for _ in 0..5 {
            // Without elements the function is never called, so the service thread can end the leaf's part.
            let zero = witness.clone();
            let request =
                leaf_world.start_reduce(&mut leaf, 0, Vec::new(), move |a: u64, b: u64| a + b + *zero);
            root_world.reduce(&mut root, 0, &mut [], |a: u64, b: u64| a + b).unwrap();
            thread::sleep(Duration::from_millis(50));
            leaf.wait(request).unwrap();
            assert!(Arc::strong_count(&witness) <= 2, "more than the last collective is kept");
        }
    });
}
