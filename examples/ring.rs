//! Each rank sends its number to the next one.
//!
//! `lanewire run -n 4 target/release/examples/ring`

fn main() -> lanewire::Result<()> {
    let mut job = lanewire::Job::from_env()?;
    let (rank, mut heard) = (job.rank(), [0usize]);
    let next = job.peer((rank + 1) % job.size())?;
    job.send(next, 0, &[rank])?;
    job.recv(0, &mut heard)?;
    println!("rank {rank} heard from rank {}", heard[0]);
    job.close()
}
