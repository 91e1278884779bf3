//! Starts a thread that stays out of the program's way.
#![allow(unsafe_code)]

pub use std::thread::{JoinHandle, yield_now};
use std::{io, mem::MaybeUninit, ptr, thread::Builder};

/// The thread blocks every signal, so that the program's handlers and `sigwait` still get them.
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

/// How often another thread has been given this thread's core. Time that a hypervisor takes does not count.
pub fn preemptions() -> i64 {
    // SAFETY: `rusage` is plain data, for which zeros are valid, and the call writes only that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}
