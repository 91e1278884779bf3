//! Every rank sends a message to every rank, and checks those that it gets.
//!
//! `time lanewire run -n 64 target/release/examples/all_to_all`

use lanewire::{Filter, Job};

fn main() -> lanewire::Result<()> {
    let mut job = Job::from_env()?;
    let (rank, peers) = (job.rank(), job.peers()?);
    for (to, &peer) in peers.iter().enumerate() {
        job.send(peer, 0, &[rank, to])?;
    }
    for (from, &peer) in peers.iter().enumerate() {
        let mut message = [0usize; 2];
        job.recv(Filter::tag(0).source(peer), &mut message)?;
        assert_eq!(message, [from, rank]);
    }
    if rank == 0 {
        println!("{} ranks exchanged {} messages", peers.len(), peers.len().pow(2));
    }
    job.close()
}
