//! Runs a case in a process of its own, on a host that has loopback and the adapters that the case describes.
#![allow(unsafe_code, dead_code, reason = "the cases use what they need")]

use std::process::Command;

use lanewire::{Endpoint, Worker};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::{
    adapter::{Adapter, write},
    library::{self, Device},
    support::{Role, Settings, Transport, assert_pattern, eventually, pattern, watched},
};

const SET_UP: &str = "mount --make-rprivate /; ip link set lo up
    mount -t tmpfs none /sys/class; mkdir /sys/class/infiniband; mount -t tmpfs none /sys/devices/system/node";

/// The case fails if it has misused a device, as by overrunning a queue or destroying what is in use.
pub fn with_adapters<const N: usize>(
    adapters: [Adapter; N],
    case: impl FnOnce(&[Device; N]) + Send + 'static,
) {
    watched(|| {
        library::build();
        let role = Role::new("host", |_| {
            library::load();
            run_on_node(0);
            run_as_rank(0);
            let devices = adapters.map(Device::plug_in);
            case(&devices);
            devices.iter().for_each(|device| assert_eq!(device.count("misuses"), 0, "{}", device.name()));
        });
        // Only this thread and the processes that it starts move to the new namespaces.
        // SAFETY: the thread keeps sharing its descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.expect("these tests need root");
        assert!(Command::new("sh").args(["-ec", SET_UP]).status().unwrap().success());
        eprint!("{}", role.spawn().finish());
    });
}

/// Contexts that are built from now on find themselves on this one of two NUMA nodes.
pub fn run_on_node(node: usize) {
    for real in 0..16 {
        write(format!("/sys/devices/system/node/node{real}/distance"), ["10 32", "32 10"][node]);
    }
}

/// Contexts that are built from now on find that a launcher gave them this rank on their host.
pub fn run_as_rank(rank: usize) {
    // SAFETY: the other threads of a case read the environment only through `std`, which locks it.
    unsafe { std::env::set_var("LOCAL_RANK", rank.to_string()) };
}

/// The transport on a device's port, for `Pair`.
pub fn verbs(device: &Device) -> Transport {
    Transport::with_lane(format!("verbs/{}:1", device.name()).leak())
}

/// A worker with a context of its own. It may use every device, and only verbs, unless the settings say otherwise.
pub fn worker(settings: Settings<'_>) -> Worker {
    Transport::TCP.worker_with(&[&[("transports", "verbs"), ("devices", "all")], settings].concat())
}

/// Sends a message, and checks that it arrives whole.
pub fn exchange(from: &mut Worker, to: &mut Worker, len: usize) {
    let peer = connect(from, to);
    let (send, receive) = (from.start_send(peer, 1, pattern(1, len)), to.start_recv(1, vec![0u8; len]));
    eventually(|| {
        from.progress().unwrap();
        to.progress().unwrap();
        from.test(&send) && to.test(&receive)
    });
    from.wait(send).unwrap();
    assert_pattern(&to.wait(receive).unwrap().1, 1, len);
}

pub fn connect(from: &mut Worker, to: &Worker) -> Endpoint {
    let peer = from.connect(&to.address()).unwrap();
    from.wait_connected(peer).unwrap();
    peer
}
