//! One rank of a job of any size that times collectives. Rank 0 prints `NAME MICROSECONDS us` for each argument.
//!
//! A name is `KIND:BYTES`, where the bytes are those of the longer buffer. `collectives.c` does the same work through MPI.

use std::{env, error::Error, time::Instant};

use lanewire::{Group, Job, Operation};

const SECONDS: f64 = 0.15;

/// Makes one call on values whose ends are new, and checks the result's last value.
fn call(
    job: &mut Job,
    world: &Group,
    kind: &str,
    buffers: &mut [Vec<f64>; 2],
    round: f64,
) -> lanewire::Result<()> {
    let ([input, output], size) = (buffers, world.size() as f64);
    let (last, block) = (input.len() - 1, input.len() / world.size());
    let own = round + world.rank() as f64;
    let (sum, of_last_rank) = (round * size + size * (size - 1.0) / 2.0, round + size - 1.0);
    let (got, expected) = match kind {
        "barrier" => return world.barrier(job),
        "allreduce" => {
            output[last] = own;
            world.allreduce(job, output, Operation::Sum)?;
            (output[last], sum)
        }
        "broadcast" => {
            output[last] = own;
            world.broadcast(job, 0, output)?;
            (output[last], round)
        }
        "allgather" => {
            input[block - 1] = own;
            world.allgather(job, &input[..block], output)?;
            (output[last], of_last_rank)
        }
        "reduce_scatter" => {
            input.chunks_mut(block).for_each(|part| part[block - 1] = own);
            world.reduce_scatter(job, input, &mut output[..block], Operation::Sum)?;
            (output[block - 1], sum)
        }
        "all_to_all" => {
            input.chunks_mut(block).for_each(|part| part[block - 1] = own);
            world.all_to_all(job, input, output)?;
            (output[last], of_last_rank)
        }
        _ => panic!("{kind} is no collective"),
    };
    assert_eq!(got, expected, "{kind}");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = Job::from_env()?;
    let world = job.world()?;
    for name in env::args().skip(1) {
        let (kind, bytes) = name.split_once(':').ok_or("a name is KIND:BYTES")?;
        let count = bytes.parse::<usize>()? / 8;
        let (mut buffers, mut round) = ([vec![1.0; count], vec![1.0; count]], 0.0);
        // Written, so that the pages exist. Zeros, so that the sums stay finite.
        buffers.iter_mut().for_each(|buffer| std::hint::black_box(buffer).fill(0.0));
        let mut batch = |calls: usize| -> lanewire::Result<f64> {
            world.barrier(&mut job)?;
            let start = Instant::now();
            for _ in 0..calls {
                round += 1.0;
                call(&mut job, &world, kind, &mut buffers, round)?;
            }
            world.barrier(&mut job)?;
            let mut took = [start.elapsed().as_secs_f64()];
            world.broadcast(&mut job, 0, &mut took).map(|()| took[0])
        };
        batch(1)?;
        let (mut calls, mut took) = (1, batch(1)?);
        while took < SECONDS / 3.0 {
            calls *= 2;
            took = batch(calls)?;
        }
        let calls = (calls as f64 * SECONDS / took) as usize + 1;
        let each = batch(calls)? / calls as f64;
        if world.rank() == 0 {
            println!("{name} {:.3} us", each * 1e6);
        }
    }
    Ok(job.close()?)
}
