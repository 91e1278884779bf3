//! Made-up fabrics for the tests.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{
    End, Guid, Node, NodeKind, PhysicalState, Pkey, PortState, Snapshot, Speed, Width, snapshot::Rate,
};

pub const EDR: Rate = Rate { width: Some(Width::X4), speed: Some(Speed::Edr) };

/// The same cases each time, unless the environment asks for others.
pub fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        _ => config,
    }
}

impl Snapshot {
    /// Node n has the GUID 0x100000 + 0x100 n. It has no cables yet.
    pub(crate) fn add(&mut self, kind: NodeKind, description: &str, port_count: u8) -> usize {
        let node = self.nodes.len();
        let guid = Guid(0x10_0000 + 0x100 * node as u64);
        self.nodes.push(Node {
            vendor_id: Some(0x2c9),
            device_id: Some(7),
            ..Node::new(kind, Some(guid), description, port_count)
        });
        if kind == NodeKind::Switch {
            self.port_mut(End { node, port: 0 }).lid = Some(4 * node as u16 + 4);
        }
        node
    }

    /// Joins two ports, and gives them what a topology file tells of them.
    pub(crate) fn plug(&mut self, ends: [End; 2], rate: Rate) {
        self.connect(ends, rate);
        for end in ends {
            if !self.is_switch(end) {
                let port = self.port_mut(end);
                port.guid = Some(Guid(0x10_0000 + 0x100 * end.node as u64 + u64::from(end.port)));
                port.lid = Some(4 * end.node as u16 + u16::from(end.port));
            }
        }
    }

    pub(crate) fn end(&self, description: &str, port: u8) -> End {
        End {
            node: self.nodes.iter().position(|node| node.description.as_str() == description).unwrap(),
            port,
        }
    }

    pub(crate) fn edit(&mut self, description: &str, port: u8) -> &mut crate::Port {
        self.port_mut(self.end(description, port))
    }

    pub(crate) fn set_keys(&mut self, description: &str, port: u8, keys: &[u16]) {
        self.edit(description, port).pkeys = Some(keys.iter().copied().map(Pkey).collect());
    }

    pub(crate) fn set_rate(&mut self, description: &str, port: u8, width: Width, speed: Speed) {
        let link = self.edit(description, port).link.unwrap() as usize;
        (self.links[link].width, self.links[link].speed) = (Some(width), Some(speed));
    }

    pub(crate) fn unplug(&mut self, description: &str, port: u8) {
        let end = self.end(description, port);
        self.nodes.iter_mut().flat_map(|node| &mut node.ports).for_each(|port| port.link = None);
        for link in std::mem::take(&mut self.links) {
            if !link.ends.contains(&end) {
                self.connect(link.ends, link.rate());
            }
        }
    }

    /// Adds what only a scan tells: every port is active, allows 4x EDR and holds the default key.
    pub(crate) fn scanned(mut self) -> Self {
        for port in self.nodes.iter_mut().flat_map(|node| &mut node.ports) {
            (port.state, port.physical_state) = (Some(PortState::Active), Some(PhysicalState::LinkUp));
            port.pkeys = Some(vec![Pkey(0xffff)]);
            port.enabled = (port.number != 0).then(|| "1x 4x SDR DDR QDR FDR EDR".parse().unwrap());
            port.supported = port.enabled;
        }
        self
    }

    /// Gives every port counters, all at 0.
    pub(crate) fn without_errors(mut self) -> Self {
        self.nodes
            .iter_mut()
            .flat_map(|node| &mut node.ports)
            .for_each(|port| port.errors = Some(Default::default()));
        self
    }
}

/// host1 to host6, two on each of leaf1 to leaf3. Ports 3 and 4 of a leaf lead to spine1 and spine2.
pub fn tree() -> Snapshot {
    let mut tree = Snapshot::default();
    let hosts: Vec<_> =
        (1..=6).map(|number| tree.add(NodeKind::Adapter, &format!("host{number}"), 1)).collect();
    let spines = ["spine1", "spine2"].map(|name| tree.add(NodeKind::Switch, name, 3));
    for (number, hosts) in (1..).zip(hosts.chunks(2)) {
        let leaf = tree.add(NodeKind::Switch, &format!("leaf{number}"), 4);
        let peers = [(hosts[0], 1), (hosts[1], 1), (spines[0], number), (spines[1], number)];
        for (own, (node, port)) in (1..).zip(peers) {
            tree.plug([End { node: leaf, port: own }, End { node, port }], EDR);
        }
    }
    tree
}

/// Any connected fabric, with loops, parallel cables, routers, adapters with two ports and awkward
/// descriptions.
pub fn any_fabric() -> impl Strategy<Value = Snapshot> {
    const PIECES: &[&str] =
        &["a", "node7", " ", "\"", "'", "#", " lid 9 ", "4xDDR", "é", "<b>", "\u{1b}[2J", "=", "$ ", "[1]"];
    let description = vec(prop::sample::select(PIECES), 0..4).prop_map(|pieces| pieces.concat());
    let rate = (prop::sample::select(Width::ALL), prop::sample::select(Speed::ALL));
    let cables = vec((any::<prop::sample::Index>(), rate), 1..3);
    vec((prop::sample::select(NodeKind::ALL), description, cables), 1..12).prop_map(|nodes| {
        let mut fabric = Snapshot::default();
        let mut switches = vec![fabric.add(NodeKind::Switch, "first", 30)];
        for (kind, description, cables) in nodes {
            let node = fabric.add(kind, &description, if kind == NodeKind::Switch { 30 } else { 2 });
            for (port, (switch, (width, speed))) in (1..).zip(cables) {
                let switch = *switch.get(&switches);
                let free = End { node: switch, port: fabric.nodes[switch].ports.len() as u8 };
                fabric.plug([End { node, port }, free], Rate { width: Some(width), speed: Some(speed) });
            }
            switches.extend((kind == NodeKind::Switch).then_some(node));
        }
        fabric
    })
}

/// The data that every file format holds, sorted so that two snapshots can be compared.
pub fn facts(snapshot: &Snapshot) -> Vec<String> {
    let side = |end: End| {
        let node = &snapshot.nodes[end.node];
        let own = snapshot.port(End { port: if snapshot.is_switch(end) { 0 } else { end.port }, ..end });
        format!("{} {:?} port {} {:?} {:?}", node.kind, node.description, end.port, own.guid, own.lid)
    };
    let cable = |(end, _)| {
        snapshot
            .link_at(end)
            .map(|link| format!("{} to {} {}", side(end), side(link.other(end)), link.rate()))
    };
    let mut facts: Vec<_> = snapshot.ports().filter_map(cable).collect();
    facts.sort();
    facts.push(format!("{} nodes, {} links", snapshot.nodes.len(), snapshot.links.len()));
    facts
}
