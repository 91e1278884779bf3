//! Hosts whose two rails each plug into a switch, by the cable `sw<2 × host + rail>`.

use std::{fs, ops::Range};

use crate::hosts::Host;

pub const RAILS: usize = 2;
const HOSTS: usize = 3;

pub struct Network {
    switch: Host,
    /// Empty in the RDMA guest, where all processes share the switch's namespace.
    hosts: Vec<Host>,
}

#[derive(Clone, Debug)]
pub struct Cut {
    pub host: usize,
    pub rails: Range<usize>,
    /// Whether packets just vanish. Otherwise the host sees its link go down.
    pub is_silent: bool,
}

impl Network {
    pub fn of_namespaces() -> Self {
        let switch = Host::new();
        switch.run("ip link add switch up type bridge");
        let hosts: Vec<_> = (0..HOSTS).map(|_| Host::new()).collect();
        for (index, host) in hosts.iter().enumerate() {
            // A rail must not answer for the other's address.
            host.run("echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore");
            for rail in 0..RAILS {
                let (device, cable) = (format!("rail{rail}"), format!("sw{}", RAILS * index + rail));
                host.plug(&device, &format!("10.0.{rail}.{}/24", index + 1), &switch, &cable);
                switch.run(&format!("ip link set {cable} master switch up"));
                // A slow link keeps data in flight for the faults to hit.
                host.run(&format!("tc qdisc add dev {device} root tbf rate 100mbit burst 128k latency 50ms"));
            }
        }
        Self { switch, hosts }
    }

    pub fn of_guest() -> Self {
        let is_guest = fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim() == "rdma-guest";
        assert!(is_guest, "the soak on verbs pulls cables, so it runs only in scripts/rdma-guest");
        Self { switch: Host::current(), hosts: Vec::new() }
    }

    /// The guest's kernel lacks the module.
    pub fn can_reset(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Whether a cut leaves the members of its host connected to each other, by shm.
    pub fn has_local_paths(&self) -> bool {
        !self.hosts.is_empty()
    }

    pub fn enter(&self, host: usize) {
        self.hosts.get(host).unwrap_or(&self.switch).enter();
    }

    pub fn cut(&self, cut: &Cut) {
        self.set_cables(cut, if cut.is_silent { "nomaster" } else { "down" });
    }

    pub fn mend(&self, cut: &Cut) {
        self.set_cables(cut, "master switch up");
    }

    fn set_cables(&self, cut: &Cut, state: &str) {
        let set = |rail| format!("link set sw{} {state}\n", RAILS * cut.host + rail);
        self.switch.run(&format!("echo '{}' | ip -batch -", cut.rails.clone().map(set).collect::<String>()));
    }

    pub fn reset(&self, host: usize, rails: Range<usize>) {
        let subnets: Vec<_> = rails.map(|rail| format!("dst 10.0.{rail}.0/24")).collect();
        self.hosts[host].run(&format!("ss --kill --tcp {}", subnets.join(" or ")));
    }
}
