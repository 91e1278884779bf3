//! Hosts, links and workers. A host's namespace has no name, so it ends with the process however that ends.
#![allow(unsafe_code)]

use std::{
    fs::File,
    os::fd::{AsFd, AsRawFd},
    process::Command,
};

use lanewire::{ContextBuilder, Endpoint, Explanation, Filter, Worker};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{SIZES, pattern};

pub struct Host(File);

impl Host {
    /// A host with loopback alone. The calling thread moves there.
    pub fn new() -> Self {
        // SAFETY: the thread keeps sharing its descriptors; only its network changes.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("the system tests need root");
        let host = Self::current();
        host.run("ip link set lo up");
        host
    }

    /// The host that the calling thread is on.
    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    /// Two hosts, 10.0.0.1 and 10.0.0.2, on one link.
    pub fn pair() -> (Self, Self) {
        let (near, far) = (Self::new(), Self::new());
        near.link("shared", "10.0.0.1/24", &far, "10.0.0.2/24");
        (near, far)
    }

    /// A host, its router, and 198.51.100.2 outside. Only connections that match `allowed` pass, from a random port.
    pub fn behind_nat(allowed: &str) -> [Self; 3] {
        let (inside, router, outside) = (Self::new(), Self::new(), Self::new());
        inside.link("home", "192.168.1.2/24", &router, "192.168.1.1/24");
        router.link("public", "198.51.100.1/24", &outside, "198.51.100.2/24");
        inside.run("ip route add default via 192.168.1.1");
        router.run("echo 1 > /proc/sys/net/ipv4/ip_forward");
        router.firewall("nat hook postrouting", "oifname public masquerade random");
        router.firewall(
            "filter hook forward",
            &format!("policy drop; ct state established accept; {allowed} accept"),
        );
        [inside, router, outside]
    }

    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    pub fn run(&self, script: &str) -> String {
        self.enter();
        let output = Command::new("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Joins two hosts by a device that has this name on both.
    pub fn link(&self, device: &str, address: &str, other: &Self, other_address: &str) {
        self.plug(device, address, other, device);
        other.raise(device, other_address);
    }

    /// Adds a device whose far end is on another host, down and without an address.
    pub fn plug(&self, device: &str, address: &str, other: &Self, far_end: &str) {
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.run(&format!("ip link add name {device} type veth peer name {far_end} netns {namespace}"));
        self.raise(device, address);
    }

    /// A bridge that leads nowhere, as a container engine leaves one.
    pub fn bridge(&self, device: &str, address: &str) {
        self.run(&format!("ip link add name {device} type bridge"));
        self.raise(device, address);
    }

    fn raise(&self, device: &str, address: &str) {
        let at_once = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!("ip address add {address} dev {device} {at_once}; ip link set {device} up"));
    }

    /// Adds a firewall chain, such as `filter hook input`, with its rules.
    pub fn firewall(&self, chain: &str, rules: &str) {
        let name = chain.replace(' ', "_");
        self.run(&format!("nft 'table ip test {{ chain {name} {{ type {chain} priority 0; {rules}; }}; }}'"));
    }

    pub fn node(&self, settings: ContextBuilder) -> Node {
        self.enter();
        Node { host: Self(self.0.try_clone().unwrap()), worker: settings.build().unwrap().worker().unwrap() }
    }
}

/// A worker on a host. While the test is elsewhere, its service thread works for it.
pub struct Node {
    host: Host,
    worker: Worker,
}

impl Node {
    /// Moves the calling thread to the worker's host, where its new sockets belong.
    pub fn worker(&mut self) -> &mut Worker {
        self.host.enter();
        &mut self.worker
    }

    pub fn connect(&mut self, other: &Self) -> Endpoint {
        self.worker().connect(&other.worker.address()).unwrap()
    }

    /// Sends messages of each size there and back, and gives the lanes that they took.
    pub fn exchange(&mut self, endpoint: Endpoint, other: &mut Self) -> Explanation {
        for len in SIZES {
            let back = self.deliver(endpoint, other, len);
            assert_eq!(other.deliver(back, self, len), endpoint);
        }
        self.worker().explain(endpoint).unwrap()
    }

    fn deliver(&mut self, endpoint: Endpoint, other: &mut Self, len: usize) -> Endpoint {
        let receive = other.worker().start_recv_payload(Filter::any());
        self.worker().send(endpoint, 1, &pattern(len, len)).unwrap();
        let (status, payload) = other.worker().wait(receive).unwrap();
        assert!(*payload == pattern(len, len), "{len} bytes arrived changed");
        status.source()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.host.enter();
    }
}
