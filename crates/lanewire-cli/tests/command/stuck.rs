//! A rank for the tests of `lanewire status`. It prints its rank and its process id, and hangs in the way that its argument names.

use std::{env, process, thread};

use lanewire::{Filter, Job, Operation, Result};

fn main() -> Result<()> {
    let way = env::args().nth(1).expect("it needs a way to hang");
    if way == "join" {
        let rank = env::var("PMI_RANK").or(env::var("RANK")).expect("a launcher has started it");
        println!("{rank} {}", process::id());
        if rank == "1" {
            loop {
                thread::park();
            }
        }
    }
    let mut job = Job::from_env()?;
    let (rank, size, world) = (job.rank(), job.size(), job.world()?);
    let (next, previous) = (job.peer((rank + 1) % size)?, job.peer((rank + size - 1) % size)?);
    job.on_message(1, |_| {
        loop {
            thread::park()
        }
    });
    world.allreduce(&mut job, &mut [1.5f32], Operation::Sum)?;
    println!("{rank} {}", process::id());
    match (&*way, rank) {
        ("cycle", _) => drop(job.recv_payload(Filter::tag(7).source(next))?),
        ("sends", _) => job.send(next, 7, &vec![0u8; 8 << 20])?,
        ("absent", 1) => {}
        ("absent", _) => world.barrier(&mut job)?,
        ("tag", 0) => drop(job.recv_payload(Filter::tag(7).source(next))?),
        ("probe", 0) => drop(job.probe(Filter::tag(7).source(next))?),
        ("tag" | "probe", _) => job.send(previous, 8, b"a payload")?,
        ("handler", 0) => drop(job.send(next, 6, b"").and_then(|()| job.recv_payload(7))?),
        ("handler", _) => job.recv_payload(6).and_then(|_| job.send_active(previous, 1, &[0u8]))?,
        // A receive that stays posted is no fault while the job works.
        _ => {
            let _stop = job.start_recv(Filter::tag(9).source(next), vec![0u8; 1]);
            loop {
                job.send(next, 1, &[0u8; 1000])?;
                job.recv(Filter::tag(1).source(previous), &mut [0u8; 1000])?;
                thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
    loop {
        thread::park();
    }
}
