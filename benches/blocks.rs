//! One all-to-all of 1 MiB blocks, after which the job stays alive so that its memory can be counted.
//!
//! Rank 0 prints every rank's process id on one line. The job ends when its standard input closes.

use std::{error::Error, io, process};

use lanewire::Job;

const BLOCK: usize = (1 << 20) / size_of::<usize>();

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let world = job.world()?;
    let (rank, size) = (world.rank(), world.size());
    let (mut input, mut output) = (vec![0; size * BLOCK], vec![0; size * BLOCK]);
    for (to, block) in input.chunks_mut(BLOCK).enumerate() {
        block[BLOCK - 2..].copy_from_slice(&[rank, to]);
    }
    world.all_to_all(&mut job, &input, &mut output)?;
    for (from, block) in output.chunks(BLOCK).enumerate() {
        assert_eq!(block[BLOCK - 2..], [from, rank]);
    }

    let mut processes = vec![0; size];
    world.allgather(&mut job, &[process::id()], &mut processes)?;
    if rank == 0 {
        println!("{processes:?}");
        io::copy(&mut io::stdin(), &mut io::sink())?;
    }
    world.barrier(&mut job)?;
    Ok(job.close()?)
}
