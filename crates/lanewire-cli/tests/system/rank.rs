//! A rank for the tests of launchers. Its arguments are steps, which it takes in order.
#![allow(unsafe_code)]

use std::{env, ffi::c_int, ptr, thread, time::Duration};

use lanewire::{Job, Operation, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

fn main() -> Result<()> {
    let (mut job, mut mpi) = (None, None);
    for step in env::args().skip(1) {
        match step.split_once('=').unwrap_or((&step, "")) {
            ("join", _) => job = Some(Job::from_env()?),
            ("work", _) => work(job.as_mut().expect("`join` comes first"))?,
            ("close", _) => job.take().expect("`join` comes first").close()?,
            ("panic", rank) => assert_ne!(job.as_ref().expect("`join` comes first").rank().to_string(), rank),
            ("sleep", _) => thread::sleep(Duration::from_secs(1000)),
            // SAFETY: the test names an MPI's library, and the standard gives the signatures.
            ("mpi-init", path) => unsafe {
                let library = mpi.insert(Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL).unwrap());
                let init = library.get::<unsafe extern "C" fn(*mut u8, *mut u8) -> c_int>(b"MPI_Init");
                assert_eq!(init.unwrap()(ptr::null_mut(), ptr::null_mut()), 0);
            },
            // SAFETY: as above.
            ("mpi-finalize", _) => unsafe {
                let library = mpi.as_ref().expect("`mpi-init` comes first");
                assert_eq!(library.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize").unwrap()(), 0);
            },
            _ => panic!("there is no step {step:?}"),
        }
    }
    // An MPI cannot be unloaded.
    std::mem::forget(mpi);
    Ok(())
}

/// Sums the ranks on the job's worker and on a second one, and tells how the next rank is reached.
fn work(job: &mut Job) -> Result<()> {
    let (rank, size, mut second) = (job.rank(), job.size(), job.add_worker()?);
    let next = job.peer((rank + 1) % size)?;
    job.wait_connected(next)?;
    let lane = job.explain(next)?.lanes[0].local.clone();
    for job in [job, &mut second] {
        let mut sum = [rank as u64];
        job.world()?.allreduce(job, &mut sum, Operation::Sum)?;
        assert_eq!(sum, [(0..size as u64).sum::<u64>()]);
    }
    println!("rank {rank} of {size} reaches the next by {lane}");
    second.close()
}
