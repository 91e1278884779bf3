//! The library's `os` layer on the virtual kernel. The parts that involve neither time nor the network are
//! the real ones.

pub mod datagram;
mod descriptor;
pub mod poller;
#[path = "../../../lanewire/src/os/mod.rs"]
mod real;
pub mod socket;

use std::{io, time::Instant};

pub use real::{
    cross_memory, cuda, describe, fork, has_memory_for, is_descriptor_limit, is_socket, library, mapping,
    sync, verbs,
};
pub(crate) use real::{log, run_subscriber};

use crate::world;

pub fn now() -> Instant {
    let now = world::with(|world, _| world.read_clock());
    // Past the time limit, a program that is already unwinding gets the real time, as a second panic would
    // abort.
    now.or_else(|| std::thread::panicking().then(Instant::now)).expect("it spins past the time limit")
}

pub fn fill_random(bytes: &mut [u8]) -> io::Result<()> {
    world::with(|world, _| bytes.fill_with(|| world.rng.next_u64() as u8));
    Ok(())
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_random(&mut bytes).map(|()| bytes)
}

pub fn random_id() -> io::Result<u64> {
    Ok(world::with(|world, _| world.rng.next_u64()).max(1))
}

pub mod barrier {
    pub use super::real::barrier::{full, heavy_in_process, heavy_on_host, light};

    pub fn register() -> bool {
        false
    }
}

/// A simulated process never exits. Lost sends are not printed, as the tests check for them.
pub mod exit {
    use std::{fmt::Display, os::fd::BorrowedFd};

    pub use super::real::exit::*;

    pub fn on_exit(_: fn()) {}

    pub fn unacknowledged_bytes(_: BorrowedFd<'_>) -> Option<usize> {
        None
    }

    pub fn print_loss(_: &str, _: impl Display) {}
}

pub mod host {
    use std::{io, net::IpAddr};

    use ipnet::IpNet;

    pub use super::real::host::{Interface, UNKNOWN, is_link_local};
    use crate::world::{self, ip_of, place_of};

    pub fn process_name() -> String {
        format!("host{}:1", identity() - 1)
    }

    pub fn identity() -> u32 {
        world::with(|_, host| host as u32 + 1)
    }

    pub fn device_names() -> Vec<String> {
        (0..world::with(|world, _| world.networks.len())).map(|network| format!("net{network}")).collect()
    }

    pub fn interfaces() -> io::Result<Vec<Interface>> {
        let host = world::with(|_, host| host);
        let interface = |(index, name)| Interface {
            name,
            network: IpNet::new_assert(ip_of(index, host), 16),
            ..Interface::default()
        };
        Ok(device_names().into_iter().enumerate().map(interface).collect())
    }

    pub fn rdma_ports(_: impl Fn(&[u16]) -> bool) -> io::Result<Vec<super::verbs::FoundPort>> {
        Ok(Vec::new())
    }

    pub fn route_to(remote: IpAddr) -> io::Result<IpAddr> {
        Ok(world::with(|_, host| ip_of(place_of(remote).0, host)))
    }
}

pub mod thread {
    use std::{io, marker::PhantomData, os::fd::RawFd};

    use crate::world;

    pub struct JoinHandle<T>(RawFd, PhantomData<T>);

    impl<T> JoinHandle<T> {
        pub fn join(self) {
            world::join(self.0);
        }
    }

    pub fn spawn_quiet(_: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
        Ok(JoinHandle(world::spawn_here(Box::new(run)), PhantomData))
    }

    pub fn yield_now() {}

    pub fn preemptions() -> i64 {
        0
    }

    /// A simulated thread is never preempted, so it has run for all of the time.
    pub fn cpu_usage() -> (std::time::Duration, i64) {
        (crate::elapsed(), 0)
    }
}
