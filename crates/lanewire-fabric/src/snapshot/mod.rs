//! A fabric at one moment: nodes, their ports, and the cables between them.

mod counters;
mod names;
mod rate;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use self::{
    counters::{Counter, Counters},
    names::{Address, SHOWN, SharedNames, abbreviated_list},
    rate::{Rate, Rates},
};
use crate::{Guid, Pkey, PortState, Text, values::string_enum};
pub use rate::{Speed, Width};

/// A fabric at one moment, from a scan or from a file.
///
/// ```no_run
/// let snapshot = lanewire_fabric::Snapshot::read("fabric.json")?;
/// println!("{}", snapshot.reach("node1", "node2", Some("0x8010".parse()?))?);
/// # Ok::<(), lanewire_fabric::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// When the scan was made, in seconds since the Unix epoch.
    pub(crate) taken: Option<u64>,
    pub(crate) manager_lid: Option<u16>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) links: Vec<Link>,
    pub(crate) unanswered: Vec<Unanswered>,
    /// Whether the source shows only a part of the fabric, so that a node or port that it lacks may still exist.
    pub(crate) partial: bool,
    /// Why a scan left something out.
    pub(crate) remarks: Vec<Text>,
    pub(crate) shared_names: SharedNames,
}

string_enum! {
    /// What a node is.
    NodeKind, "a kind of node" { Adapter = "adapter", Switch = "switch", Router = "router" }
}

string_enum! {
    /// The state of a port's end of its cable.
    PhysicalState, "a physical state" {
        Sleep = "Sleep", Polling = "Polling", Disabled = "Disabled", Training = "PortConfigurationTraining",
        LinkUp = "LinkUp", ErrorRecovery = "LinkErrorRecovery", Test = "PhyTest",
    }
}

/// An adapter, a switch or a router. A field that the source lacks is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    /// What it is.
    pub kind: NodeKind,
    /// Its GUID. A broken fabric may repeat one.
    pub guid: Option<Guid>,
    /// Its NodeDescription, which usually starts with the host's name.
    pub description: Text,
    /// Its vendor id.
    pub vendor_id: Option<u32>,
    /// Its device id.
    pub device_id: Option<u16>,
    /// Its number of ports, not counting a switch's port 0.
    pub port_count: u8,
    /// The ports that are known, in order. A switch's own LID and keys are those of its port 0.
    pub ports: Vec<Port>,
}

/// A port of a node. A field that the source lacks is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its number on the node.
    pub number: u8,
    /// Its GUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<Guid>,
    /// Its first LID, which is 0 until the subnet manager gives it one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lid: Option<u16>,
    /// It answers to 2 to the power of this many LIDs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lmc: u8,
    /// Its logical state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<PortState>,
    /// Its physical state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub physical_state: Option<PhysicalState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) supported: Option<Rates>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) enabled: Option<Rates>,
    /// Its key table, by slot, up to the last slot in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pkeys: Option<Vec<Pkey>>,
    /// Whether this port of a switch drops arriving packets whose key is not in its table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enforces_inbound: bool,
    /// Whether it drops such packets when they leave.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enforces_outbound: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) errors: Option<Counters>,
    /// Its cable, as an index into the links.
    #[serde(skip)]
    pub(crate) link: Option<u32>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A cable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The ports that it joins.
    pub ends: [End; 2],
    /// The width that it came up at.
    pub width: Option<Width>,
    /// The speed that it came up at.
    pub speed: Option<Speed>,
}

/// A reference to one port of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct End {
    /// An index into [`Snapshot::nodes`].
    pub node: usize,
    /// The port's number.
    pub port: u8,
}

/// A query that a scan got no response to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unanswered {
    /// The port that did not respond or, for `NodeInfo`, the port whose cable leads to the node that did not.
    pub at: End,
    /// The attribute that was asked for.
    pub attribute: Text,
    /// The directed route, as `smpquery -D` takes it.
    pub route: Text,
}

impl Snapshot {
    /// The adapters, switches and routers.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The cables, each once.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// The queries that the scan got no response to.
    pub fn unanswered(&self) -> &[Unanswered] {
        &self.unanswered
    }

    /// Every `End` that the snapshot holds names a port that exists.
    pub(crate) fn port(&self, end: End) -> &Port {
        self.nodes[end.node].port(end.port).expect("ends are checked when they are made")
    }

    pub(crate) fn has_port(&self, end: End) -> bool {
        self.nodes[end.node].port(end.port).is_some()
    }

    pub(crate) fn port_mut(&mut self, end: End) -> &mut Port {
        self.nodes[end.node].ensure_port(end.port)
    }

    pub(crate) fn is_switch(&self, end: End) -> bool {
        self.nodes[end.node].kind == NodeKind::Switch
    }

    pub(crate) fn link_at(&self, end: End) -> Option<&Link> {
        Some(&self.links[self.nodes[end.node].port(end.port)?.link? as usize])
    }

    pub(crate) fn peer(&self, end: End) -> Option<End> {
        self.link_at(end).map(|link| link.other(end))
    }

    /// Adds a cable between two ports that have none.
    pub(crate) fn connect(&mut self, ends: [End; 2], rate: Rate) {
        for end in ends {
            self.port_mut(end).link = Some(self.links.len() as u32);
        }
        self.links.push(Link { ends, width: rate.width, speed: rate.speed });
    }

    pub(crate) fn ports_of(&self, node: usize) -> impl Iterator<Item = (End, &Port)> {
        self.nodes[node].ports.iter().map(move |port| (End { node, port: port.number }, port))
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = (End, &Port)> {
        (0..self.nodes.len()).flat_map(|node| self.ports_of(node))
    }

    /// Whether traffic can start and end at the port. On a switch, that is only so for port 0.
    pub(crate) fn is_endpoint(&self, end: End) -> bool {
        end.port == 0 || !self.is_switch(end)
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = (End, &Port)> {
        self.ports().filter(|(end, _)| self.is_endpoint(*end))
    }

    /// Whether it comes from a list of nodes, such as that of `ibhosts`, which says nothing of cables.
    pub(crate) fn is_node_list(&self) -> bool {
        self.ports().all(|(end, _)| end.port == 0)
    }

    /// Whether it has all the nodes of this kind. `ibhosts` and `ibswitches` each list one kind, and unlike
    /// `ibnetdiscover --list` they print no vendor.
    pub(crate) fn has_all(&self, kind: NodeKind) -> bool {
        let shows_kind = |node: &Node| node.kind == kind || node.vendor_id.is_some();
        !self.partial && (!self.is_node_list() || self.nodes.iter().any(shows_kind))
    }

    pub(crate) fn has_counters(&self) -> bool {
        self.ports().any(|(_, port)| port.errors.is_some())
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.ports().any(|(_, port)| port.pkeys.is_some())
    }

    /// Each partition's members, with the key that each holds.
    pub(crate) fn partitions(&self) -> BTreeMap<Pkey, Vec<(End, Pkey)>> {
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for (end, port) in self.endpoints() {
            for key in port.keys() {
                let members = partitions.entry(key.partition()).or_default();
                match members.last_mut() {
                    Some((last, held)) if *last == end => *held = key.max(*held),
                    _ => members.push((end, key)),
                }
            }
        }
        partitions
    }
}

impl Node {
    pub(crate) fn new(kind: NodeKind, guid: Option<Guid>, description: &str, port_count: u8) -> Self {
        let ports = if kind == NodeKind::Switch { vec![Port { guid, ..Port::default() }] } else { vec![] };
        Self {
            kind,
            guid,
            description: description.into(),
            vendor_id: None,
            device_id: None,
            port_count,
            ports,
        }
    }

    /// The port with this number, if it is known.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.binary_search_by_key(&number, |port| port.number).ok().map(|at| &self.ports[at])
    }

    /// Its GUID or, if the source has only those of its ports, what it may be: a port has either the node's GUID,
    /// or that plus its own number.
    pub(crate) fn likely_guids(&self) -> Vec<Guid> {
        let of_port =
            |port: &Port| port.guid.map(|guid| [guid, Guid(guid.0.wrapping_sub(port.number.into()))]);
        self.guid.map_or_else(|| self.ports.iter().filter_map(of_port).flatten().collect(), |guid| vec![guid])
    }

    /// Adds a port from a listing, which repeats a switch's own GUID and LID for each of its ports.
    pub(crate) fn add_listed_port(&mut self, number: u8, guid: Option<Guid>, lid: u16) {
        self.port_count = self.port_count.max(number);
        self.ensure_port(number);
        let addressed = self.ensure_port(if self.kind == NodeKind::Switch { 0 } else { number });
        (addressed.guid, addressed.lid) = (guid, Some(lid));
    }

    pub(crate) fn ensure_port(&mut self, number: u8) -> &mut Port {
        let at = self.ports.binary_search_by_key(&number, |port| port.number).unwrap_or_else(|at| {
            // Most nodes have one port, and a vector's first growth is to four.
            self.ports.reserve_exact(usize::from(self.ports.is_empty()));
            self.ports.insert(at, Port { number, ..Port::default() });
            at
        });
        &mut self.ports[at]
    }
}

impl Port {
    pub(crate) fn keys(&self) -> impl Iterator<Item = Pkey> {
        self.pkeys.iter().flatten().copied().filter(|key| !key.is_empty())
    }

    /// Its key for a partition. If it holds both, the full one counts.
    pub(crate) fn key_for(&self, partition: Pkey) -> Option<Pkey> {
        self.keys().filter(|key| key.partition() == partition.partition()).max()
    }

    pub(crate) fn enforces(&self) -> bool {
        self.enforces_inbound || self.enforces_outbound
    }

    pub(crate) fn drops(&self, partition: Pkey) -> bool {
        self.enforces() && self.pkeys.is_some() && self.key_for(partition).is_none()
    }

    /// Its LIDs. The range is empty for LID 0 and for a multicast LID, which an unconfigured port may have.
    pub(crate) fn lids(&self) -> std::ops::Range<u16> {
        self.lid.filter(|lid| (1..0xc000).contains(lid)).map_or(0..0, |lid| lid..lid + (1 << self.lmc))
    }

    pub(crate) fn lacks_lid(&self) -> bool {
        self.lid.is_some() && self.lids().is_empty()
    }
}

impl Link {
    pub(crate) fn rate(&self) -> Rate {
        Rate { width: self.width, speed: self.speed }
    }

    pub(crate) fn other(&self, end: End) -> End {
        self.ends[usize::from(self.ends[0] == end)]
    }
}
