//! Which RDMA ports this process may use, with which GIDs and partition key, and why not the others.

use std::{
    cmp::Reverse,
    io,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use super::{Choice, resources::names_device};
use crate::{
    config::Config,
    os::{
        host::{self, Interface},
        verbs::{self, Fabric, FoundGid, FoundPort, PortState},
    },
    transport::{
        Resource, Transport,
        verbs::{Hardware, PortIndices},
    },
    wire::{
        Partition,
        handshake::Encryption,
        verbs::{Gid, GidKind, MAX_GIDS, MAX_PORTS, PortOffer},
    },
};

const NO_PROVIDER: &str = "libibverbs cannot drive it; install its provider (ibverbs-providers), and in a container pass /dev/infiniband in";

/// DSCP 26 with ECN, which UCX uses, and for which RoCE fabrics are commonly made lossless.
const ROCE_V2_CLASS: u8 = 106;

const DEFAULT_KEY: u16 = 0x7fff;

#[derive(Clone, Default)]
pub struct Ports {
    /// The cheapest first.
    pub usable: Vec<Port>,
    pub refusals: Vec<Choice>,
}

#[derive(Clone)]
pub struct Port {
    pub resource: Resource,
    pub offer: PortOffer,
    pub hardware: Arc<Hardware>,
    pub number: u8,
    /// The link's rate in Gb/s, whatever its NUMA distance.
    pub gigabits: u32,
    /// How many links its bond (LAG) has. Without a bond, 1. One queue pair uses only one of them.
    pub links: u32,
    numa_node: Option<usize>,
    /// The traffic class of its RoCE v2 packets, unless the settings name one.
    roce_class: u8,
    /// For each of the offer's GIDs, its index and that of its partition key in the port's tables.
    slots: Vec<(u8, u16)>,
}

pub fn port_name(found: &FoundPort) -> String {
    format!("{}:{}", found.device, found.number)
}

/// Sorts `mlx5_9:1` before `mlx5_10:1`.
pub fn name_order(name: &str) -> (usize, &str) {
    (name.len(), name)
}

/// This host's ports, with as much of their key tables as the choice of a key needs.
pub fn find_ports(config: &Config) -> io::Result<Vec<FoundPort>> {
    let wanted = wanted_key(config);
    host::rdma_ports(|keys| {
        let has_default = || keys.iter().any(|&key| Partition(key).key() == DEFAULT_KEY);
        keys.iter().any(|&key| is_best_key(wanted, key)) && (wanted.is_some() || has_default())
    })
}

/// Whether a name in `LANEWIRE_DEVICES` is that of a port or of its device.
pub fn names_port(name: &str, found: &FoundPort) -> bool {
    name.eq_ignore_ascii_case(&found.device) || name.eq_ignore_ascii_case(&port_name(found))
}

fn refusal(local: &str, reason: impl Into<String>) -> Choice {
    Choice::refusal(local, "verbs", reason)
}

impl Ports {
    pub fn refused(reason: impl Into<String>) -> Self {
        Self { usable: Vec::new(), refusals: vec![refusal("verbs", reason)] }
    }

    /// A pure function of the settings and the ports' tables. It may give more ports than a handshake can offer.
    pub fn choose(config: &Config, found: &[FoundPort], interfaces: &[Interface]) -> Self {
        if !config.transports.allows(Transport::Verbs) {
            return Self::default();
        } else if found.is_empty() {
            return Self::refused("this host has no RDMA device");
        } else if config.encrypt == Encryption::Always {
            return Self::refused("LANEWIRE_ENCRYPT=1, and what an adapter moves cannot be encrypted");
        }
        let mut ports = Self::default();
        for found in found {
            match Port::new(config, wanted_key(config), found, interfaces) {
                Ok(mut port) => {
                    let same_device = ports.usable.iter().find(|other| other.hardware.name == found.device);
                    port.hardware =
                        same_device.map_or(port.hardware, |same_device| same_device.hardware.clone());
                    ports.usable.push(port);
                }
                Err(reason) => ports.refusals.push(refusal(&format!("verbs/{}", port_name(found)), reason)),
            }
        }
        ports.usable.sort_by_key(|port| port.resource.cost());
        ports
    }

    /// Refuses the ports that this process could not open, and then those that a handshake has no room for.
    pub fn check_drivers(mut self) -> Self {
        if self.usable.is_empty() {
            return self;
        }
        match verbs::device_names() {
            Ok(driven) => self.keep_best(|port| match driven.contains(&port.hardware.name) {
                true => port.hardware.check_locked_memory().map_err(|cause| cause.to_string()),
                false => Err(NO_PROVIDER.into()),
            }),
            Err(cause) => return Self::refused(cause.to_string()),
        }
        self
    }

    /// Keeps the fastest ports that pass the check, taking them from the NUMA nodes in turn. The process's own node
    /// plays no part, so that processes on different sockets keep the same rails.
    pub(super) fn keep_best(&mut self, check: impl Fn(&Port) -> Result<(), String>) {
        let mut ports = std::mem::take(&mut self.usable);
        let kind = |port: &Port| (Reverse(port.gigabits), port.offer.gids[0].kind != GidKind::InfiniBand);
        ports.sort_by(|a, b| name_order(&a.offer.name).cmp(&name_order(&b.offer.name)));
        let turn = |at: usize| {
            let is_alike =
                |other: &&Port| (kind(other), other.numa_node) == (kind(&ports[at]), ports[at].numa_node);
            ports[..at].iter().filter(is_alike).count()
        };
        let mut order: Vec<_> = (0..ports.len()).collect();
        order.sort_by_cached_key(|&at| (kind(&ports[at]), turn(at)));
        for port in order.into_iter().map(|at| &ports[at]) {
            let has_room = self.usable.len() < MAX_PORTS;
            match if has_room { check(port) } else { Err(format!("{MAX_PORTS} other ports are no slower")) } {
                Ok(()) => self.usable.push(port.clone()),
                Err(reason) => self.refusals.push(refusal(&port.resource.name, reason)),
            }
        }
        self.usable.sort_by_key(|port| port.resource.cost());
    }

    /// Rotates each run of ports with equal cost, so that the processes of a host put different ports first.
    pub fn rotate_ties(mut self, place: usize) -> Self {
        let ties = self.usable.chunk_by_mut(|a, b| a.resource.cost() == b.resource.cost());
        for tie in ties.filter(|tie| tie.len() > 1) {
            // The sum of the digits in this base also spreads places such as 0, 2, 4 and 6, which one socket gets
            // from a launcher that alternates between two.
            let base = tie.len();
            let digits = std::iter::successors(Some(place), |&rest| (rest >= base).then_some(rest / base));
            tie.rotate_left(digits.map(|rest| rest % base).sum::<usize>() % base);
        }
        self
    }

    pub fn offers(&self) -> Vec<PortOffer> {
        self.usable.iter().map(|port| port.offer.clone()).collect()
    }

    /// Why there is no port, in one line.
    pub fn why_unusable(&self) -> String {
        let line = |refusal: &Choice| match refusal.local.strip_prefix("verbs/") {
            Some(port) => format!("{port}: {}", refusal.reason),
            None => refusal.reason.clone(),
        };
        match (&self.usable[..], &self.refusals[..]) {
            ([], []) => "LANEWIRE_TRANSPORTS leaves verbs out".into(),
            ([], refusals) => refusals.iter().map(line).collect::<Vec<_>>().join("; "),
            _ => String::new(),
        }
    }
}

impl Port {
    fn new(
        config: &Config,
        key: Option<Partition>,
        found: &FoundPort,
        interfaces: &[Interface],
    ) -> Result<Self, String> {
        let is_allowed =
            |gid: &&FoundGid| config.devices.allows(|name| names_port(name, found) || names_gid(name, gid));
        let allowed: Vec<_> = found.gids.iter().filter(is_allowed).collect();
        if allowed.is_empty()
            && !(found.gids.is_empty() && config.devices.allows(|name| names_port(name, found)))
        {
            return Err(format!("LANEWIRE_DEVICES={} leaves it out", config.devices));
        }
        check_fabric(found.fabric)?;
        check_state(found)?;
        let best = find_key(key, found)?;
        // A peer outside the port's own partition may still share the default one.
        let has_choice = key.is_none() && Partition(best.1).key() != DEFAULT_KEY;
        let default =
            find_key(Some(Partition(DEFAULT_KEY | Partition::FULL)), found).ok().filter(|_| has_choice);
        let (mut slots, mut gids) = (Vec::new(), Vec::new());
        for (pkey_slot, pkey) in [best].into_iter().chain(default) {
            for (gid_slot, gid) in find_gids(config, found, &allowed, interfaces, pkey)? {
                slots.push((gid_slot, pkey_slot));
                gids.push(gid);
            }
        }
        gids.truncate(MAX_GIDS);
        let resource = Resource::verbs(port_name(found), found);
        let offer = PortOffer {
            name: resource.device.clone(),
            latency_nanos: resource.latency.as_nanos() as u32,
            megabytes_per_second: (resource.bandwidth / 1_000_000) as u32,
            gids,
        };
        let hardware = Arc::new(Hardware::new(found.device.clone(), config.relaxed_ordering));
        Ok(Self {
            resource,
            offer,
            hardware,
            number: found.number,
            gigabits: found.gigabits.unwrap_or(10.0) as u32,
            links: found.links,
            numa_node: found.numa_node,
            roce_class: found.traffic_class.unwrap_or(ROCE_V2_CLASS),
            slots,
        })
    }

    /// The traffic class of packets from one of its GIDs.
    pub fn traffic_class(&self, config: &Config, gid: usize) -> u8 {
        let default = if self.offer.gids[gid].kind == GidKind::RoceV2 { self.roce_class } else { 0 };
        config.traffic_class.map_or(default, |class| class.0)
    }

    pub fn slots(&self, gid: usize) -> PortIndices {
        let (gid, pkey) = self.slots[gid];
        PortIndices { port: self.number, gid, pkey }
    }

    /// Queries the port's state, and the current indices of one of its GIDs and of its partition key. They
    /// may have changed while the link was down.
    pub fn query(&self, config: &Config, gid: usize) -> Result<(PortState, PortIndices), String> {
        let failed = |cause| format!("{} cannot be used: {cause}", self.offer.name);
        let (device, wanted, slots) =
            (self.hardware.device().map_err(failed)?, self.offer.gids[gid], self.slots(gid));
        let link = device.link(self.number).map_err(failed)?;
        if link.is_active
            && device.gid(self.number, slots.gid) == Some(wanted.value)
            && device.pkey(self.number, slots.pkey) == Some(wanted.pkey)
        {
            return Ok((link, slots));
        }
        // The peer knows the offered key, so the port keeps it even if its table has gained a better one.
        let key = Some(Partition(wanted.pkey));
        let (found, interfaces) = (
            host::rdma_ports(|keys| keys.contains(&wanted.pkey)).map_err(failed)?,
            host::interfaces().map_err(failed)?,
        );
        let name = &self.offer.name;
        let found = found.iter().find(|found| port_name(found) == *name).ok_or(format!("{name} has gone"))?;
        let now = Self::new(config, key, found, &interfaces).map_err(|reason| format!("{name}: {reason}"))?;
        let gid = now.offer.gids.iter().position(|gid| (gid.value, gid.kind) == (wanted.value, wanted.kind));
        let gid = gid.ok_or(format!("{name} no longer has the GID {}", wanted.value.to_canonical()))?;
        Ok((device.link(self.number).map_err(failed)?, now.slots(gid)))
    }
}

/// Whether a name in `LANEWIRE_DEVICES` selects a RoCE GID, by its network device or its IP address.
fn names_gid(name: &str, gid: &FoundGid) -> bool {
    gid.interface.as_ref().is_some_and(|interface| names_device(name, interface, gid.gid.to_canonical()))
}

fn check_fabric(fabric: Fabric) -> Result<(), &'static str> {
    Err(match fabric {
        Fabric::InfiniBand | Fabric::Roce => return Ok(()),
        Fabric::Iwarp => "iWARP needs a connection manager, which this transport does not use",
        Fabric::Efa => "it is an EFA adapter, which lacks the reliable connections that this transport needs",
        Fabric::Usnic => {
            "it is a usNIC adapter, which lacks the reliable connections that this transport needs"
        }
        Fabric::Management => "it is a subnet management (SMI) device, which carries no data",
    })
}

fn check_state(found: &FoundPort) -> Result<(), String> {
    if let Some((logical, physical)) = &found.inactive {
        let remedy = match (logical.as_str(), physical.as_str()) {
            ("init" | "armed", _) => "no subnet manager has set it up, so start one",
            (_, "Disabled") => "enable it, or bring its network device up",
            _ => "check its cable and the switch's port",
        };
        return Err(format!("the port is {logical} (physically {physical}); {remedy}"));
    }
    match found.fabric {
        Fabric::InfiniBand if !(1..0xc000).contains(&found.lid) => {
            Err("the port has no 16-bit LID; check the subnet manager".into())
        }
        _ => Ok(()),
    }
}

fn wanted_key(config: &Config) -> Option<Partition> {
    config.is_set("partition").then_some(config.partition)
}

/// Whether no later slot can hold a better key.
fn is_best_key(wanted: Option<Partition>, key: u16) -> bool {
    wanted.map_or(key > Partition::FULL, |wanted| key == wanted.0)
}

/// The index and the value of the partition key. If the table has both memberships, the wanted one is chosen. If
/// no key is wanted, it is the first with full membership, or else the first, as in UCX.
fn find_key(wanted: Option<Partition>, found: &FoundPort) -> Result<(u16, u16), String> {
    let slots = || (0..).zip(found.pkeys.iter().copied()).filter(|&(_, key)| Partition(key).key() != 0);
    let fitting =
        slots().filter(|&(_, key)| wanted.is_none_or(|wanted| Partition(key).key() == wanted.key()));
    fitting.min_by_key(|&(_, key)| !is_best_key(wanted, key)).ok_or_else(|| {
        let keys: Vec<_> = slots().map(|(_, key)| format!("{key:#06x}")).collect();
        match wanted {
            Some(wanted) if !keys.is_empty() => format!(
                "its key table lacks LANEWIRE_PARTITION={wanted}; set that to one of its keys ({}), or have the subnet manager add the port",
                keys.join(", ")
            ),
            _ => "its key table is empty; have the subnet manager add the port to a partition".into(),
        }
    })
}

/// The GIDs to offer, the best first, each with its index in the table.
fn find_gids(
    config: &Config,
    found: &FoundPort,
    allowed: &[&FoundGid],
    interfaces: &[Interface],
    pkey: u16,
) -> Result<Vec<(u8, Gid)>, String> {
    let describe = |entry: &FoundGid| {
        let kind = match found.fabric {
            Fabric::Roce if entry.is_roce_v2 => GidKind::RoceV2,
            Fabric::Roce => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        let gid = Gid { value: entry.gid, kind, prefix: prefix(entry.gid, interfaces), pkey };
        Some((u8::try_from(entry.slot).ok()?, gid))
    };
    let mut gids: Vec<_> = allowed.iter().filter_map(|entry| describe(entry)).collect();
    if let Some(wanted) = config.gid_index {
        let listed: Vec<_> = gids.iter().map(|(slot, gid)| format!("{slot} ({})", name_gid(gid))).collect();
        gids.retain(|&(slot, _)| slot == wanted.0);
        if gids.is_empty() && !listed.is_empty() {
            let listed = listed.join(", ");
            return Err(format!(
                "LANEWIRE_GID_INDEX={} names no GID that it may use; unset it, or take {listed}",
                wanted.0
            ));
        }
    }
    gids.sort_by_key(|(_, gid)| {
        (gid.kind == GidKind::RoceV1, is_link_local(gid), gid.value.to_canonical().is_ipv6())
    });
    gids.truncate(if found.fabric == Fabric::Roce { MAX_GIDS } else { 1 });
    if gids.is_empty() {
        Err("the port has no GID; give its network device an IP address".into())
    } else {
        Ok(gids)
    }
}

pub fn is_link_local(gid: &Gid) -> bool {
    gid.kind != GidKind::InfiniBand && gid.value.is_unicast_link_local()
}

pub fn name_gid(gid: &Gid) -> String {
    let kind = match gid.kind {
        GidKind::InfiniBand => "InfiniBand",
        GidKind::RoceV1 => "RoCE v1",
        GidKind::RoceV2 => "RoCE v2",
        GidKind::Unknown => "an unknown fabric",
    };
    format!("{kind}, {}", gid.value.to_canonical())
}

fn prefix(gid: Ipv6Addr, interfaces: &[Interface]) -> u8 {
    let ip = gid.to_canonical();
    let length = interfaces.iter().find(|own| own.network.addr() == ip).map(|own| own.network.prefix_len());
    match ip {
        IpAddr::V4(_) => 96 + length.unwrap_or(32),
        IpAddr::V6(_) => length.unwrap_or(64),
    }
}
