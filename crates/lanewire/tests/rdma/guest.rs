//! The guest's four devices: `rxeN` sits on `ethN`, whose cable is `swN`.

use std::{fs, process::Command};

use lanewire::{Endpoint, Worker};

use crate::support::{Settings, Transport, eventually};

pub fn run(line: &str) {
    assert!(fs::exists("/sys/class/infiniband/rxe3").unwrap(), "this is not the guest with four devices");
    let words: Vec<_> = line.split(' ').collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "`{line}` failed");
}

fn read(device: usize, file: &str) -> String {
    fs::read_to_string(format!("/sys/class/infiniband/rxe{device}/ports/1/{file}")).unwrap().trim().into()
}

pub fn packets_sent(device: usize) -> u64 {
    read(device, "hw_counters/sent_pkts").parse().unwrap()
}

/// It is mended when it is dropped.
pub struct Fault(String, Option<usize>);

impl Fault {
    fn of_port(device: usize, link: &str) -> Self {
        run(&format!("ip link set {link}{device} down"));
        eventually(|| !read(device, "state").contains("ACTIVE"));
        Self(format!("ip link set {link}{device} up"), Some(device))
    }

    pub fn pulled_cable(device: usize) -> Self {
        Self::of_port(device, "sw")
    }

    pub fn disabled_port(device: usize) -> Self {
        Self::of_port(device, "eth")
    }

    /// The port stays active.
    pub fn silent_loss(device: usize) -> Self {
        run(&format!("ip link set sw{device} nomaster"));
        Self(format!("ip link set sw{device} master switch"), None)
    }

    pub fn silent_loopback() -> Self {
        run("tc qdisc add dev lo root netem loss 100%");
        Self("tc qdisc del dev lo root".into(), None)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        run(&self.0);
        self.1.inspect(|&device| eventually(|| read(device, "state").contains("ACTIVE")));
    }
}

/// A worker on these ports, whose TCP stays on loopback.
pub fn worker(ports: &str, transports: &str, more: Settings<'_>) -> Worker {
    let devices = format!("127.0.0.1,{ports}");
    Transport::TCP.worker_with(&[&[("transports", transports), ("devices", &devices)], more].concat())
}

pub fn connect(from: &mut Worker, to: &Worker) -> Endpoint {
    let peer = from.connect(&to.address()).unwrap();
    from.wait_connected(peer).unwrap();
    peer
}

/// The bytes that a lane has carried, both ways.
pub fn carried(worker: &mut Worker, lane: &str) -> u64 {
    let lanes = worker.stats().unwrap().lanes;
    lanes.iter().filter(|found| found.name == lane).map(|lane| lane.wire_sent + lane.wire_received).sum()
}
