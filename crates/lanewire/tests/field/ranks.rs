//! A rank that is killed or stopped while the others wait for it in a collective.

use std::{sync::Barrier, thread, time::Duration};

use lanewire::{Address, ErrorKind, Grid, Halo, Job, Operation, Result, Torus, Worker};

use crate::support::{KIB, Role, Transport, assert_mentions, failure};

between_workers!(a_killed_rank_fails_every_other_in_each_collective, a_timeout_names_a_stopped_rank);

const RANKS: usize = 6;
const VICTIM: usize = 2;

struct Ring {
    torus: Torus,
    halo: Halo<u8>,
}

type Collective = fn(&mut Job, &mut Ring, usize) -> Result<()>;

const COLLECTIVES: [Collective; 9] = [
    |job, ring, _| ring.torus.barrier(job),
    |job, ring, len| ring.torus.broadcast(job, VICTIM, &mut vec![0u8; len]),
    |job, ring, len| ring.torus.broadcast(job, 0, &mut vec![0u8; len]),
    |job, ring, len| ring.torus.reduce(job, 0, &mut vec![0u8; len], Operation::Sum),
    |job, ring, len| ring.torus.allreduce(job, &mut vec![0u8; len], Operation::Sum),
    |job, ring, len| ring.torus.allgather(job, &vec![0u8; len], &mut vec![0; RANKS * len]),
    |job, ring, len| ring.torus.all_to_all(job, &vec![0u8; RANKS * len], &mut vec![0; RANKS * len]),
    |job, ring, len| {
        let request = ring.torus.start_allreduce(job, vec![0u8; len], |a: u8, b: u8| a ^ b);
        Ok(job.wait(request).map(drop)?)
    },
    |job, ring, len| ring.halo.exchange(job, &mut vec![0; 3 * (len + 2)]),
];

/// Joins the job, and runs the collective once while all ranks live.
fn warm_up(worker: Worker, addresses: &[Address], collective: usize, len: usize) -> (Job, Ring) {
    let mut job = Job::from_addresses(worker, addresses).unwrap();
    let grid = Grid::new(&[RANKS, 1], &[true, false]).unwrap();
    let torus = job.world().unwrap().torus(&mut job, &grid).unwrap();
    let mut ring = Ring { halo: torus.halo(&mut job, &[1, len], 1).unwrap(), torus };
    COLLECTIVES[collective](&mut job, &mut ring, len).unwrap();
    (job, ring)
}

fn a_killed_rank_fails_every_other_in_each_collective(transport: Transport) {
    let victim = Role::new("victim", |parent| {
        let worker = transport.worker();
        parent.say(worker.address());
        let addresses = [(); RANKS].map(|()| parent.hear());
        let _rank = warm_up(worker, &addresses, parent.hear(), parent.hear());
        parent.wait();
    });
    for (collective, len) in
        (0..COLLECTIVES.len()).flat_map(|collective| [(collective, 8), (collective, 300 * KIB)])
    {
        let (mut victim, workers) = (victim.spawn(), [(); RANKS - 1].map(|()| transport.worker()));
        let mut addresses: Vec<_> = workers.iter().map(Worker::address).collect();
        addresses.insert(VICTIM, victim.hear());
        addresses.iter().for_each(|address| victim.say(address));
        [collective, len].into_iter().for_each(|number| victim.say(number));
        let are_warm = Barrier::new(RANKS);
        let survive = |worker| {
            let (mut job, mut ring) = warm_up(worker, &addresses, collective, len);
            are_warm.wait();
            // A rank that needs nothing from the dead one ends collectives until the news reaches it.
            let result = (0..).try_for_each(|_: u64| COLLECTIVES[collective](&mut job, &mut ring, len));
            let error = failure(result, ErrorKind::PeerLost);
            assert_eq!(
                error.peer(),
                ring.torus.peer(&mut job, VICTIM).ok(),
                "collective {collective}: {error}"
            );

            let peers = ring.torus.peers(&mut job).unwrap();
            let survivors = peers.iter().filter(|&&peer| Some(peer) != error.peer());
            survivors.clone().for_each(|&peer| job.send(peer, 1, &[7u8]).unwrap());
            survivors.for_each(|_| assert_eq!(*job.recv_payload(1).unwrap().1, [7]));
            let left = ring.torus.shrink(&mut job).unwrap();
            let mut count = vec![1u8; len];
            left.allreduce(&mut job, &mut count, Operation::Sum).unwrap();
            assert!(count == vec![RANKS as u8 - 1; len]);
            (job, ring)
        };
        thread::scope(|scope| {
            let threads = workers.map(|worker| scope.spawn(|| survive(worker)));
            are_warm.wait();
            victim.kill();
            drop(threads.map(|thread| thread.join().unwrap()));
        });
    }
}

fn a_timeout_names_a_stopped_rank(transport: Transport) {
    let victim = Role::new("victim", |parent| {
        let worker = transport.worker();
        parent.say(worker.address());
        let _rank = warm_up(worker, &[(); RANKS].map(|()| parent.hear()), 6, 8);
        parent.say(true);
        parent.wait();
    });
    let (mut victim, workers) = (victim.spawn(), [(); RANKS - 1].map(|()| transport.worker()));
    let mut addresses: Vec<_> = workers.iter().map(Worker::address).collect();
    addresses.insert(VICTIM, victim.hear());
    addresses.iter().for_each(|address| victim.say(address));
    let is_stopped = Barrier::new(RANKS);
    let survive = |worker| {
        let (mut job, ring) = warm_up(worker, &addresses, 6, 8);
        is_stopped.wait();
        let result = ring.torus.with_timeout(Duration::from_millis(400)).barrier(&mut job);
        let error = failure(result, ErrorKind::TimedOut);
        assert_eq!(error.peer(), ring.torus.peer(&mut job, VICTIM).ok());
        assert_mentions(error, &[": rank 2 did not answer"]);
        job
    };
    thread::scope(|scope| {
        let threads = workers.map(|worker| scope.spawn(|| survive(worker)));
        assert!(victim.hear::<bool>());
        victim.stop();
        is_stopped.wait();
        let jobs = threads.map(|thread| thread.join().unwrap());
        victim.kill();
        drop(jobs);
    });
}
