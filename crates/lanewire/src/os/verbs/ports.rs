//! This host's RDMA ports, from the data that `lanewire fabric ports` shows.
#![allow(unsafe_code)]

use std::{collections::BTreeSet, env, fs, io, net::Ipv6Addr, path::Path, process, ptr};

use lanewire_fabric::{LocalPort, PortState, Technology, Text, local_ports_up_to_key};

/// Linux's distance from a NUMA node to itself.
const NEAR: u32 = 10;

/// A port's kind of RDMA network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Omni-Path too.
    InfiniBand,
    Roce,
    Iwarp,
    Efa,
    Usnic,
    /// The subnet management interface (SMI) of a multi-plane InfiniBand adapter.
    Management,
}

/// An RDMA port, as sysfs describes it.
#[derive(Clone, Debug)]
pub struct FoundPort {
    pub device: String,
    pub number: u8,
    pub fabric: Fabric,
    /// Its logical and its physical state, unless it is active.
    pub inactive: Option<(String, String)>,
    pub lid: u32,
    pub gigabits: Option<f64>,
    /// How many links its 802.3ad bond (LAG) has. Without a bond, 1.
    pub links: u32,
    /// The traffic class that the administrator has set for all its RoCE traffic.
    pub traffic_class: Option<u8>,
    pub numa_node: Option<usize>,
    /// The NUMA distance from the calling thread's node. 10 is the same node.
    pub distance: u32,
    pub gids: Vec<FoundGid>,
    pub pkeys: Vec<u16>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug)]
pub struct FoundGid {
    pub slot: u16,
    pub gid: Ipv6Addr,
    pub is_roce_v2: bool,
    pub interface: Option<String>,
}

/// Each key table is read only until `is_enough` accepts the keys so far.
pub fn ports(is_enough: impl Fn(&[u16]) -> bool) -> io::Result<Vec<FoundPort>> {
    let found =
        local_ports_up_to_key("/sys", |keys| is_enough(&keys.iter().map(|key| key.0).collect::<Vec<_>>()));
    Ok(found.map_err(io::Error::other)?.into_iter().map(convert).collect())
}

/// A number that differs between the processes of a host: the rank that a launcher gave, or else the process id.
pub fn place_on_host() -> usize {
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PMI_RANK", "SLURM_LOCALID"]
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
        .unwrap_or(process::id() as usize)
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok()
}

fn convert(port: LocalPort) -> FoundPort {
    let word = |word: Option<String>| word.unwrap_or_else(|| "unknown".into());
    let states = || {
        let (logical, physical) = (port.state, port.physical_state.as_ref());
        (word(logical.map(|state| state.to_string())), word(physical.map(Text::to_string)))
    };
    let gid = |found: &lanewire_fabric::Gid| FoundGid {
        slot: found.index,
        gid: found.gid,
        is_roce_v2: found.kind.as_ref().is_some_and(|kind| kind.as_str() == "RoCE v2"),
        interface: found.interface.as_ref().map(Text::to_string),
    };
    let attribute = |name: &str| read(format!("/sys/class/infiniband/{}/{name}", port.device.as_str()));
    let numa_node = attribute("device/numa_node").and_then(|text| text.trim().parse().ok());
    let global_class =
        |text: String| text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok());
    let interfaces: BTreeSet<_> =
        port.gids.iter().filter_map(|gid| gid.interface.as_ref().map(Text::as_str)).collect();
    let links =
        interfaces.iter().filter_map(|name| bonded_links(&Path::new("/sys/class/net").join(name), 8)).max();
    FoundPort {
        device: port.device.as_str().into(),
        number: port.port,
        fabric: match port.technology {
            Technology::Roce => Fabric::Roce,
            Technology::Iwarp => Fabric::Iwarp,
            Technology::Efa => Fabric::Efa,
            Technology::Usnic => Fabric::Usnic,
            // Only netlink tells a device's type. Linux gives these devices no verbs node, whatever their names, and
            // the vendor's driver names them so.
            _ if port.device.as_str().starts_with("smi") => Fabric::Management,
            _ => Fabric::InfiniBand,
        },
        inactive: (port.state != Some(PortState::Active)).then(states),
        lid: port.lid,
        gigabits: port.gigabits,
        links: links.unwrap_or(1).max(1),
        traffic_class: attribute(&format!("tc/{}/traffic_class", port.port)).and_then(global_class),
        numa_node,
        distance: numa_node.and_then(distance_to).unwrap_or(NEAR).max(NEAR),
        gids: port.gids.iter().map(gid).collect(),
        pkeys: port.pkeys.iter().map(|key| key.0).collect(),
    }
}

/// The number of links in the bond that a network device is, or lies on, as a VLAN does.
fn bonded_links(device: &Path, depth: u32) -> Option<u32> {
    if let Some(count) = read(device.join("bonding/ad_num_ports")) {
        return count.trim().parse().ok();
    }
    let is_lower = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("lower_");
    bonded_links(&fs::read_dir(device).ok()?.flatten().find(is_lower)?.path(), depth.checked_sub(1)?)
}

fn distance_to(theirs: usize) -> Option<u32> {
    let mut own = 0u32;
    // SAFETY: the call writes one number, and skips the null pointers.
    unsafe { libc::syscall(libc::SYS_getcpu, ptr::null::<u32>(), &raw mut own, ptr::null::<u8>()) };
    read(format!("/sys/devices/system/node/node{own}/distance"))?.split_whitespace().nth(theirs)?.parse().ok()
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_bond_is_found_under_a_vlan() {
    let vlan = env::temp_dir().join(format!("lanewire-vlan-{}", process::id()));
    fs::create_dir_all(vlan.join("lower_bond0/bonding")).unwrap();
    let without = bonded_links(&vlan, 8);
    fs::write(vlan.join("lower_bond0/bonding/ad_num_ports"), "2\n").unwrap();
    let found = [without, bonded_links(&vlan, 8), bonded_links(&vlan.join("lower_bond0"), 8)];
    fs::remove_dir_all(vlan).unwrap();
    assert_eq!(found, [None, Some(2), Some(2)]);
}
