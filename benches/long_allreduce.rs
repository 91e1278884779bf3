//! One rank of a job that sums 16 MiB. Rank 0 prints the array's bits divided by the time of an allreduce.
//!
//! `long_allreduce FOLDER RANK SIZE`, where the ranks leave their addresses in the folder.

use std::{
    env,
    error::Error,
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use lanewire::{Address, Context, Job, Operation};

const BYTES: usize = 16 << 20;
const STEPS: i32 = 8;

fn address_of(folder: &Path, rank: usize) -> Result<Address, Box<dyn Error>> {
    let path = folder.join(rank.to_string());
    let start = Instant::now();
    while !path.exists() && start.elapsed() < Duration::from_secs(20) {
        thread::sleep(Duration::from_millis(5));
    }
    Ok(fs::read_to_string(path)?.parse()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, folder, rank, size] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("give a folder, this rank and the number of ranks".into());
    };
    let (folder, size) = (Path::new(folder), size.parse()?);
    let worker = Context::builder().build()?.worker()?;
    let unfinished = folder.join(format!("{rank}.new"));
    fs::write(&unfinished, worker.address().to_string())?;
    fs::rename(unfinished, folder.join(rank))?;
    let addresses: Result<Vec<_>, _> = (0..size).map(|rank| address_of(folder, rank)).collect();
    let mut job = Job::from_addresses(worker, &addresses?)?;
    let (world, mut values) = (job.world()?, vec![1.0f32; BYTES / 4]);

    world.allreduce(&mut job, &mut values, Operation::Sum)?;
    world.barrier(&mut job)?;
    let start = Instant::now();
    for _ in 0..STEPS {
        world.allreduce(&mut job, &mut values, Operation::Sum)?;
    }
    world.barrier(&mut job)?;
    let seconds = start.elapsed().as_secs_f64() / f64::from(STEPS);
    let expected = (0..=STEPS).fold(1.0, |product, _| product * size as f32);
    assert!(values.iter().all(|&value| value == expected), "the sum is wrong");
    if job.rank() == 0 {
        println!("allreduce {:.1} Mbit/s", BYTES as f64 * 8e-6 / seconds);
    }
    Ok(())
}
