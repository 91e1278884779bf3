//! This host's RDMA ports, from the data that `lanewire fabric ports` shows.
#![allow(unsafe_code)]

use std::{fs, io, net::Ipv6Addr, ptr};

use lanewire_fabric::{LocalPort, PortState, Technology, Text, local_ports_in_brief};

/// Linux's distance from a NUMA node to itself.
const NEAR: u32 = 10;

/// A port's kind of RDMA network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Omni-Path too.
    InfiniBand,
    Roce,
    Iwarp,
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

pub fn ports() -> io::Result<Vec<FoundPort>> {
    Ok(local_ports_in_brief("/sys").map_err(io::Error::other)?.into_iter().map(convert).collect())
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
    FoundPort {
        device: port.device.as_str().into(),
        number: port.port,
        fabric: match port.technology {
            Technology::Roce => Fabric::Roce,
            Technology::Iwarp => Fabric::Iwarp,
            _ => Fabric::InfiniBand,
        },
        inactive: (port.state != Some(PortState::Active)).then(states),
        lid: port.lid,
        gigabits: port.gigabits,
        distance: distance_to(port.device.as_str()).unwrap_or(NEAR).max(NEAR),
        gids: port.gids.iter().map(gid).collect(),
        pkeys: port.pkeys.iter().map(|key| key.0).collect(),
    }
}

fn distance_to(device: &str) -> Option<u32> {
    let read = |path: String| fs::read_to_string(path).ok();
    let theirs: usize =
        read(format!("/sys/class/infiniband/{device}/device/numa_node"))?.trim().parse().ok()?;
    let mut own = 0u32;
    // SAFETY: the call writes one number, and skips the null pointers.
    unsafe { libc::syscall(libc::SYS_getcpu, ptr::null::<u32>(), &raw mut own, ptr::null::<u8>()) };
    read(format!("/sys/devices/system/node/node{own}/distance"))?.split_whitespace().nth(theirs)?.parse().ok()
}
