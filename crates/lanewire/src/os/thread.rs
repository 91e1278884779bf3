//! Spawning the library's threads, and measuring a thread's share of its core.
#![allow(unsafe_code)]

pub use std::thread::{JoinHandle, yield_now};
use std::{io, mem::MaybeUninit, ptr, thread::Builder, time::Duration};

/// Spawns a thread that blocks every signal, so that the program's own threads still get them all.
pub fn spawn_quiet(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises the first set, and `pthread_sigmask` the second.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.into()).spawn(run);
    // SAFETY: the set was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// This thread's count of involuntary context switches. Time that a hypervisor steals does not show in it.
pub fn preemptions() -> i64 {
    usage().ru_nivcsw
}

/// This thread's CPU time, and its count of voluntary context switches.
pub fn cpu_usage() -> (Duration, i64) {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // This uses libc, because rustix looks for the vDSO itself and crashes under valgrind, which unmaps it.
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    (Duration::new(time.tv_sec as u64, time.tv_nsec as u32), usage().ru_nvcsw)
}

fn usage() -> libc::rusage {
    // SAFETY: `rusage` is plain data, for which zeros are valid, and the call writes only that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    }
}
