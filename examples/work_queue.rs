//! Counts primes with a work queue. Helpers take tasks from rank 0, which redoes the tasks of any that dies.
//!
//! `lanewire run -n 4 target/release/examples/work_queue [RANK_THAT_DIES]`

use std::{env, process};

use lanewire::{ErrorKind, Filter, Job, Key, Operation, Remote, Result, Rights};

const JOIN: u16 = 1;
const DONE: u64 = 1;
const TASKS: usize = 100;
const NUMBERS_PER_TASK: usize = 1000;

/// The count is never 0, so 0 in the table marks a missing result.
fn count_primes(task: usize) -> u64 {
    let is_prime = |n: &usize| *n > 1 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    (task * NUMBERS_PER_TASK..).take(NUMBERS_PER_TASK).filter(is_prime).count() as u64
}

fn coordinate(job: &mut Job) -> Result<()> {
    // The table holds the next free task, and then each task's result. Helper `r` begins with task `r - 1`.
    let (table, bytes_put) = (job.context().allocate(8 * (1 + TASKS))?, job.context().counter()?);
    table.write(0, &[job.size() - 1])?;
    let keys = [table.key(.., Rights::ALL)?, bytes_put.key()].map(Key::to_bits);
    job.on_message(JOIN, move |call| _ = call.reply(&keys, b""));

    // A receive that names its source fails if that source dies.
    let helpers = job.peers()?.split_off(1);
    let ends: Vec<_> =
        helpers.into_iter().map(|helper| job.start_recv_payload(Filter::tag(DONE).source(helper))).collect();
    for (rank, end) in (1..).zip(ends) {
        match job.wait(end) {
            Ok(_) => {}
            Err(failed) if failed.error.kind() == ErrorKind::PeerLost => println!("rank {rank} is lost"),
            Err(failed) => return Err(failed.into()),
        }
    }

    let mut results = [0u64; TASKS];
    table.read(8, &mut results)?;
    let result = |task: usize| if results[task] == 0 { count_primes(task) } else { results[task] };
    let primes: u64 = (0..TASKS).map(result).sum();
    let (limit, helped) = (TASKS * NUMBERS_PER_TASK, bytes_put.value()? / 8);
    println!("{primes} primes below {limit}; helpers did {helped} of {TASKS} tasks");
    Ok(())
}

fn help(job: &mut Job, dies: bool) -> Result<()> {
    let coordinator = job.peer(0)?;
    let reply = job.call(coordinator, JOIN, b"")?;
    let [table, bytes_put] = [0, 1].map(|at| Key::from_bits(reply.args()[at]));
    if dies {
        // With any other status, the launcher would end the whole job.
        process::exit(0);
    }

    let (mut task, mut puts) = (job.rank() - 1, Vec::new());
    while task < TASKS {
        let slot = Remote::at(coordinator, table, 8 * (1 + task)).counter(bytes_put);
        puts.push(job.start_put(&slot, [count_primes(task)]));
        task = job.fetch(&Remote::at(coordinator, table, 0), Operation::Sum, 1)?;
    }
    for put in puts {
        job.wait(put)?;
    }
    job.send(coordinator, DONE, b"")
}

fn main() -> Result<()> {
    let mut job = Job::from_env()?;
    match job.rank() {
        0 => coordinate(&mut job)?,
        rank => help(&mut job, env::args().nth(1) == Some(rank.to_string()))?,
    }
    job.close()
}
