//! Describes an adapter with one port, and writes its folder of sysfs as Linux would.
#![allow(dead_code, reason = "the cases use what they need")]

use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
    path::{Path, PathBuf},
};

pub fn write(path: impl AsRef<Path>, text: impl ToString) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text.to_string() + "\n").unwrap();
}

pub fn folder(device: &str) -> PathBuf {
    Path::new("/sys/class/infiniband").join(device)
}

#[derive(Clone)]
pub struct Adapter {
    pub name: String,
    /// By their paths in the device's folder. A later one replaces an earlier one.
    files: Vec<(String, String)>,
    /// Without settings, libibverbs does not list the device.
    settings: Option<String>,
}

impl Adapter {
    fn new(name: &str, link_layer: &str) -> Self {
        let adapter = Self { name: name.into(), files: Vec::new(), settings: Some(String::new()) };
        let adapter = adapter.file("node_type", "1: CA").port_file("link_layer", link_layer);
        adapter.port_file("state", "4: ACTIVE").port_file("phys_state", "5: LinkUp").rate(100).key(0, 0xffff)
    }

    /// An active port at 100 Gb/s, which is a full member of the default partition.
    pub fn infiniband(name: &str, lid: u16) -> Self {
        let gid = Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0xc903, 0, lid);
        Self::new(name, "InfiniBand").port_file("lid", format!("{lid:#x}")).gid(0, gid, "IB/RoCE v1")
    }

    /// The same on RoCE, with this address in slots 2 and 3.
    pub fn roce(name: &str, ip: &str) -> Self {
        Self::roce_from_slot(name, ip, 0)
    }

    /// Its four GIDs start at this slot: link-local and then `ip`, each for RoCE v1 and then v2.
    pub fn roce_from_slot(name: &str, ip: &str, first: u16) -> Self {
        let global = match ip.parse().unwrap() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(global.to_bits() as u64));
        let gids = [local, global].into_iter().flat_map(|gid| [(gid, "IB/RoCE v1"), (gid, "RoCE v2")]);
        let adapter = Self::new(name, "Ethernet").port_file("lid", "0x0").with("mtu", 1024);
        (first..).zip(gids).fold(adapter, |adapter, (slot, (gid, kind))| {
            adapter.gid(slot, gid, kind).port_file(&format!("gid_attrs/ndevs/{slot}"), format!("net_{name}"))
        })
    }

    /// Amazon's adapter, which has neither a LID nor reliable connections.
    pub fn efa(name: &str) -> Self {
        let adapter = Self::infiniband(name, 1).port_file("lid", "0x0").port_file("link_layer", "Unknown");
        let adapter = adapter.file("node_type", "7: unspecified").file("device/vendor", "0x1d0f");
        adapter.driver("efa").with("rc", 0).with("srq", 0).with("windows", 0)
    }

    /// One of the `SETTINGS` in `libibverbs/fabric.h`.
    pub fn with(mut self, setting: &str, value: i64) -> Self {
        self.settings.as_mut().unwrap().push_str(&format!("{setting} {value}\n"));
        self
    }

    /// It shows in sysfs, but has no node in `/dev/infiniband`, as a device that a container was not given.
    pub fn unlisted(self) -> Self {
        Self { settings: None, ..self }
    }

    pub fn rate(self, gigabits: u32) -> Self {
        self.port_file("rate", format!("{gigabits} Gb/sec (4X)"))
    }

    pub fn numa_node(self, node: u32) -> Self {
        self.file("device/numa_node", node)
    }

    pub fn driver(self, name: &str) -> Self {
        self.file("device/uevent", format!("DRIVER={name}"))
    }

    pub fn key(self, slot: u16, key: u16) -> Self {
        self.port_file(&format!("pkeys/{slot}"), format!("{key:#06x}"))
    }

    pub fn gid(self, slot: u16, gid: Ipv6Addr, kind: &str) -> Self {
        let text = gid.segments().map(|group| format!("{group:04x}")).join(":");
        self.port_file(&format!("gids/{slot}"), text).port_file(&format!("gid_attrs/types/{slot}"), kind)
    }

    pub fn port_file(self, path: &str, text: impl ToString) -> Self {
        self.file(&format!("ports/1/{path}"), text)
    }

    pub fn file(mut self, path: &str, text: impl ToString) -> Self {
        self.files.push((path.into(), text.to_string()));
        self
    }

    /// The folder appears at once and whole.
    pub fn write(&self) {
        let draft = Path::new("/sys/class/draft");
        (0..256).for_each(|slot| write(draft.join(format!("ports/1/gids/{slot}")), ["0000"; 8].join(":")));
        (0..128).for_each(|slot| write(draft.join(format!("ports/1/pkeys/{slot}")), "0x0000"));
        self.files.iter().for_each(|(path, text)| write(draft.join(path), text));
        self.settings.iter().for_each(|settings| write(draft.join("stand_in"), settings));
        fs::rename(draft, folder(&self.name)).unwrap();
    }
}
