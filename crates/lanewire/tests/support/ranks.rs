//! Any number of workers that know each other, each on its own thread.

use std::{panic, sync::Barrier, thread};

use lanewire::{Endpoint, Worker};

use super::{Settings, Transport, watchdog::PanicGuard};

/// One thread's worker, and its endpoints to all ranks.
pub struct Rank<'a> {
    pub index: usize,
    pub worker: Worker,
    /// An endpoint for every rank, this one included. They connect on first use.
    pub peers: Vec<Endpoint>,
    barrier: &'a Barrier,
}

impl Rank<'_> {
    /// The endpoint of the next rank in a ring. With two ranks, that is the other one.
    pub fn next(&self) -> Endpoint {
        self.peers[(self.index + 1) % self.peers.len()]
    }

    /// A barrier that does not call the library, so the rank behaves as if it were computing.
    pub fn meet(&self) {
        self.barrier.wait();
    }
}

/// Runs `body` once for each rank, and checks that each used the intended lane. No worker closes before all
/// have ended.
pub fn ranks<T: Send>(
    transport: Transport,
    count: usize,
    body: impl Fn(&mut Rank<'_>) -> T + Sync,
) -> Vec<T> {
    ranks_with(transport, count, &[], body)
}

pub fn ranks_with<T: Send>(
    transport: Transport,
    count: usize,
    settings: Settings<'_>,
    body: impl Fn(&mut Rank<'_>) -> T + Sync,
) -> Vec<T> {
    let workers: Vec<_> = (0..count).map(|_| transport.worker_with(settings)).collect();
    let (addresses, barrier) = (workers.iter().map(Worker::address).collect::<Vec<_>>(), Barrier::new(count));
    let panic_guard = PanicGuard::of_this_test();
    let run = |index: usize, mut worker: Worker| {
        let _panic_guard = panic_guard.clone();
        let peers = addresses.iter().map(|address| worker.connect(address).unwrap()).collect();
        let mut rank = Rank { index, worker, peers, barrier: &barrier };
        rank.meet();
        (body(&mut rank), rank.worker)
    };
    let ended: Vec<_> = thread::scope(|scope| {
        let start = |(index, worker)| scope.spawn(move || run(index, worker));
        let threads: Vec<_> = workers.into_iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
            .collect()
    });
    let (results, mut workers): (Vec<_>, Vec<_>) = ended.into_iter().unzip();
    workers.iter_mut().for_each(|worker| transport.assert_used_by(worker));
    results
}
