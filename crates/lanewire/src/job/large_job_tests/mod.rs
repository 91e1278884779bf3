//! Counts the requests that ranks of a job of 10,000 make to torchrun's store and to a PMI agent.
//!
//! Only a few ranks are real. Each has a worker and a `Job`, and joins through the launcher's real client. A mock is the launcher, and
//! stands for all other ranks. No allreduce is executed, as its peers do not exist: each real rank writes the allreduce's real script
//! for this size, and gets the endpoint of every rank in it from the world's group, which makes the same look-ups.

mod brought;
mod pmi;
mod store;

use std::{
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use super::{
    Job,
    launcher::{Backend, Launcher, RankInfo},
    script::{Area, Script, ScriptStep},
};
use crate::{api::Context, error::Result, wire::address::Address};

const SIZE: usize = 10_000;
const MOST_REQUESTS: usize = 50;
/// Rank 1 has the most peers in the allreduce, as it also stands in for rank 0 there.
const PUNCTUAL: [usize; 3] = [0, 1, 5000];
const LATE: usize = SIZE - 1;
const WATCHDOG: Duration = Duration::from_secs(120);
/// How long the waiting ranks are watched for further requests.
const QUIET: Duration = Duration::from_millis(500);

/// The address of a rank that a mock stands for. It leads nowhere.
fn stand_in(rank: usize) -> Address {
    Address { worker: rank as u64 + 1, secret: [7; 16], host: 1, offers_shm: false, port: 0, ips: Vec::new() }
}

/// Starts a real rank. Its result is the number of its peers in the allreduce.
fn start<B: Backend + 'static>(
    rank_info: RankInfo,
    connect: impl FnOnce() -> Result<B> + Send + 'static,
) -> Receiver<Result<usize>> {
    let run = move || {
        let context = Context::builder().ignore_environment().transports("shm").build()?;
        let mut job = Job::with_launcher(&context, Launcher::new(Box::new(connect()?), rank_info))?;
        let (world, mut script, mut peers) = (job.world()?, Script::default(), Vec::new());
        script.rewrite(rank_info.rank, rank_info.size).allreduce(Area::Output.slice(0..8), 8, 0);
        for step in script.steps {
            if let ScriptStep::Send(peer, _) | ScriptStep::Receive(peer, _) = step {
                let endpoint = world.peer(&mut job, peer)?;
                assert_eq!(job.rank_of(endpoint), Some(peer));
                let worker = job.enter()?.engine.core.worker_id_of(endpoint);
                let is_real = rank_info.size != SIZE || PUNCTUAL.contains(&peer) || peer == LATE;
                assert!(
                    is_real || worker == Some(stand_in(peer).worker),
                    "rank {peer} has another's address"
                );
                peers.push(peer);
            }
        }
        peers.sort_unstable();
        peers.dedup();
        Ok(peers.len())
    };
    let (sender, result) = channel();
    thread::spawn(move || sender.send(run()));
    result
}

fn finish(rank: Receiver<Result<usize>>) -> Result<usize> {
    rank.recv_timeout(WATCHDOG).expect("the rank ends")
}

fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < WATCHDOG, "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}
