//! What the ranks of a job do as one. Each rank is a thread with a context of its own.

mod allocations;
mod blame;
mod collectives;
mod disagreements;
mod failures;
mod groups;
mod halos;
mod membership;
mod refusals;

use std::{panic, thread};

use lanewire::{Error, Group, Job, Worker};

use crate::support::Transport;

/// Runs `body` on each rank of a new job, and gives the results by rank. No rank closes before all have ended.
fn job<T: Send>(transport: Transport, size: usize, body: impl Fn(&mut Job, &Group) -> T + Sync) -> Vec<T> {
    let ended = job_by_value(transport, size, |mut job, world| (body(&mut job, &world), job));
    let (results, mut jobs): (Vec<_>, Vec<_>) = ended.into_iter().unzip();
    jobs.iter_mut().filter(|_| size > 1).for_each(|job| transport.assert_used_by(job));
    results
}

/// The error of a collective or, at a rank that needed nothing more to end it, of the next.
fn error_of(job: &mut Job, group: &Group, result: lanewire::Result<()>) -> Error {
    result.and_then(|()| group.barrier(job)).unwrap_err()
}

fn job_by_value<T: Send>(transport: Transport, size: usize, body: impl Fn(Job, Group) -> T + Sync) -> Vec<T> {
    let workers: Vec<_> = (0..size).map(|_| transport.worker()).collect();
    let addresses: Vec<_> = workers.iter().map(Worker::address).collect();
    let run = |worker| {
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let world = job.world().unwrap();
        body(job, world)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = workers.into_iter().map(|worker| scope.spawn(|| run(worker))).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, T>| {
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        };
        threads.into_iter().map(join).collect()
    })
}
