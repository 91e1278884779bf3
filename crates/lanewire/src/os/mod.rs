//! System calls and shared mappings.
//!
//! The layers above get time, randomness, devices and sockets from here alone, so the simulator can replace
//! this module with a virtual network.

#[macro_use]
mod constants;

pub mod barrier;
pub mod cross_memory;
pub mod cuda;
pub mod datagram;
pub mod exit;
pub mod fork;
pub mod host;
pub mod library;
mod log;
pub mod mapping;
pub mod poller;
pub mod socket;
pub mod thread;
pub mod verbs;

use std::{io, time::Instant};

pub(crate) use log::{log, run_subscriber};
use rustix::{
    process::{Resource, getrlimit},
    rand::{GetRandomFlags, getrandom},
};

/// Implements `AsFd` for each type, by the field that holds its descriptor.
macro_rules! as_fd {
    ($($name:ty: $field:tt),*) => {$(
        impl std::os::fd::AsFd for $name {
            #[inline]
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.$field.as_fd()
            }
        }
    )*};
}
use as_fd;

/// The atomics of code that loom checks.
pub mod sync {
    #[cfg(loom)]
    pub use loom::sync::{Mutex, MutexGuard, atomic::*};
    #[cfg(not(loom))]
    pub use std::sync::{Mutex, MutexGuard, atomic::*};

    /// Locks a mutex and ignores poisoning, as none of the library's guards state that a panic can leave
    /// inconsistent.
    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

#[inline]
pub fn now() -> Instant {
    Instant::now()
}

pub fn fill_random(mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let filled = rustix::io::retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
        bytes = &mut bytes[filled..];
    }
    Ok(())
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_random(&mut bytes)?;
    Ok(bytes)
}

/// A random id that is never 0, which the wire format uses for "none".
pub fn random_id() -> io::Result<u64> {
    Ok(u64::from_le_bytes(random()?).max(1))
}

pub fn is_socket(file: impl std::os::fd::AsFd) -> bool {
    rustix::net::sockopt::socket_type(file).is_ok()
}

pub fn is_descriptor_limit(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Whether `len` more bytes can be allocated, with enough to spare for the small allocations whose failure aborts.
#[cold]
pub fn has_memory_for(len: usize) -> bool {
    const SPARE: usize = 1 << 20;
    if cfg!(miri) || getrlimit(Resource::As).current.is_none() {
        return true;
    }
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(len.saturating_add(SPARE)).is_ok();
    // The compiler may otherwise remove the allocation, and assume that it succeeds.
    std::hint::black_box(&mut trial);
    fits
}

/// An error's text, with the limit and its remedy where a limit caused it.
pub fn describe(error: &io::Error) -> String {
    match (error.raw_os_error(), getrlimit(Resource::Nofile).current) {
        (Some(libc::EMFILE), Some(limit)) => {
            format!(
                "the limit of {limit} open descriptors (RLIMIT_NOFILE) is reached; raise it with `ulimit -n`"
            )
        }
        (Some(libc::EFBIG), _) => {
            format!("{error}; shared memory counts as a file (RLIMIT_FSIZE, `ulimit -f`)")
        }
        (Some(libc::ENOMEM), _) => match getrlimit(Resource::As).current {
            Some(limit) => {
                format!("{error}; the address space is limited to {limit} bytes (RLIMIT_AS, `ulimit -v`)")
            }
            None => {
                format!("{error}; memory, the address space or its mappings (vm.max_map_count) are used up")
            }
        },
        _ => error.to_string(),
    }
}

/// The configuration of property tests: the same cases in each run, unless `PROPTEST_RNG_SEED` asks for
/// others.
#[cfg(all(test, not(loom)))]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
