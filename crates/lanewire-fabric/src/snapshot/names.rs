//! Finding nodes and ports by what a user calls them, and naming them in answers.

use std::{collections::HashSet, sync::OnceLock};

use super::{End, Node, NodeKind, Snapshot};
use crate::{
    Error, Guid, Result, Text,
    text::{joined, quoted},
    values::{number, without_0x},
};

/// A LID or a GUID, given in place of a name.
#[derive(Clone, Copy)]
pub(crate) enum Address {
    Lid(u16),
    Guid(Guid),
}

impl Address {
    pub fn parse(name: &str) -> Option<Self> {
        // The topology file's own spelling, such as `H-0002c90300f9bfa0`.
        let digits = ["H-", "S-", "R-"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        let is_long = without_0x(digits).unwrap_or(digits).replace(':', "").len() == 16;
        match number(name) {
            Some(lid) if !is_long => Some(Self::Lid(lid)),
            _ if is_long || without_0x(name).is_some() => digits.parse().ok().map(Self::Guid),
            _ => None,
        }
    }
}

impl Node {
    /// The host in `node1 mlx5_0`, or the switch in `MF0;leaf1:MQM9700/U1`.
    pub(crate) fn short_name(&self) -> &str {
        let description = self.description.as_str();
        match description.strip_prefix("MF0;") {
            Some(rest) => rest.split(':').next(),
            None => description.split_whitespace().next(),
        }
        .unwrap_or("")
    }

    /// The description with `*` for each number, such as `storage-* HCA-*`. Nodes that share it usually have
    /// the same role.
    pub(crate) fn family(&self) -> String {
        let mut family = String::new();
        for next in self.description.as_str().trim().chars() {
            if !next.is_ascii_digit() {
                family.push(next);
            } else if !family.ends_with('*') {
                family.push('*');
            }
        }
        Text::from(family.as_str()).to_string()
    }

    pub(crate) fn label(&self) -> String {
        match self.guid {
            Some(guid) if self.description.as_str().trim().is_empty() => guid.to_string(),
            _ => self.description.to_string(),
        }
    }
}

/// The descriptions that several nodes have. They are collected on first use, so renaming a node must reset this.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedNames(OnceLock<HashSet<Text>>);

/// A cache does not make two snapshots differ.
impl PartialEq for SharedNames {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn with_port(node: String, port: u8) -> String {
    if port == 0 { node } else { format!("{node} port {port}") }
}

impl Snapshot {
    /// A node's description, and a GUID if another node has the same one, as unmanaged switches do.
    pub(crate) fn node_label(&self, index: usize) -> String {
        let shared = self.shared_names.0.get_or_init(|| {
            let mut seen = HashSet::new();
            let descriptions = self.nodes.iter().map(|node| &node.description);
            descriptions
                .filter(|text| !text.as_str().trim().is_empty() && !seen.insert(*text))
                .cloned()
                .collect()
        });
        let node = &self.nodes[index];
        match node.guid.or_else(|| node.ports.iter().find_map(|port| port.guid)) {
            Some(guid) if shared.contains(&node.description) => format!("{} ({guid})", node.label()),
            _ => node.label(),
        }
    }

    pub(crate) fn label(&self, end: End) -> String {
        with_port(self.node_label(end.node), end.port)
    }

    /// The nodes that a name stands for, each with a port if the name picks one.
    pub(crate) fn find(&self, name: &str) -> Result<Vec<(usize, Option<u8>)>> {
        let name = name.trim();
        let mut found = self.find_whole(name);
        if let (true, Some((node, port))) = (found.is_empty(), name.rsplit_once([':', '/'])) {
            let nodes = self.find_whole(node);
            if let (false, Ok(port)) = (nodes.is_empty(), port.parse()) {
                let has_port = |(node, _): &(usize, _)| self.nodes[*node].port(port).is_some();
                found = nodes.into_iter().filter(has_port).map(|(node, _)| (node, Some(port))).collect();
                if found.is_empty() {
                    return Err(Error::Question(format!("{} has no known port {port}", quoted(node))));
                }
            }
        }
        if found.is_empty() {
            let hint = match self.has_all(NodeKind::Adapter) && self.has_all(NodeKind::Switch) {
                true => "a host whose link is down does not appear in it",
                false => "the file shows only a part of it",
            };
            return Err(Error::Question(format!(
                "no host, GUID or LID {} is in the fabric; {hint}",
                quoted(name)
            )));
        }
        Ok(found)
    }

    fn find_whole(&self, name: &str) -> Vec<(usize, Option<u8>)> {
        let nodes = |test: &dyn Fn(&Node) -> bool| -> Vec<_> {
            (0..self.nodes.len()).filter(|&node| test(&self.nodes[node])).map(|node| (node, None)).collect()
        };
        let ports = |test: &dyn Fn(&super::Port) -> bool| -> Vec<_> {
            self.endpoints()
                .filter(|(_, port)| test(port))
                .map(|(end, _)| (end.node, Some(end.port)))
                .collect()
        };
        let by_guid = |guid| match ports(&|port| port.guid == Some(guid)) {
            found if found.is_empty() => nodes(&|node| node.guid == Some(guid)),
            found => found,
        };
        let without_domain = |host: &'_ str| host.split('.').next().unwrap_or("").to_lowercase();
        let searches: [&dyn Fn() -> Vec<_>; 5] = [
            &|| match Address::parse(name) {
                Some(Address::Lid(lid)) => ports(&|port| port.lids().contains(&lid)),
                Some(Address::Guid(guid)) => by_guid(guid),
                None => vec![],
            },
            &|| nodes(&|node| node.description.as_str().trim() == name),
            &|| nodes(&|node| node.short_name().eq_ignore_ascii_case(name)),
            // One side may leave the domain out, but two different domains are two hosts.
            &|| {
                let (host, has_domain) = (without_domain(name), name.contains('.'));
                nodes(&|node| {
                    node.short_name().contains('.') != has_domain && without_domain(node.short_name()) == host
                })
            },
            // A topology file writes port GUIDs without `0x` and without leading zeros.
            &|| name.parse().ok().filter(|_| name.len() > 5).map_or(vec![], by_guid),
        ];
        let hits = searches.iter().filter(|_| !name.is_empty()).map(|search| search());
        hits.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// The ports that a name stands for: one, or all those of one host.
    pub(crate) fn find_ports(&self, name: &str) -> Result<Vec<End>> {
        const MAX_PORTS_PER_HOST: usize = 32;
        let found = self.find(name)?;
        let ends_of = |&(node, port): &(usize, Option<u8>)| -> Vec<End> {
            match port {
                Some(port) => vec![End { node, port }],
                None => {
                    self.ports_of(node).map(|(end, _)| end).filter(|end| self.is_endpoint(*end)).collect()
                }
            }
        };
        let ends: Vec<_> = found.iter().flat_map(ends_of).collect();
        // The adapters of one host have distinct descriptions. Equal descriptions mean several hosts that
        // have set no name.
        let descriptions: HashSet<&Text> =
            found.iter().map(|(node, _)| &self.nodes[*node].description).collect();
        let is_one_host = descriptions.len() == found.len()
            && Address::parse(name).is_none()
            && !name.eq_ignore_ascii_case("localhost")
            && found.iter().all(|(node, _)| self.nodes[*node].kind == NodeKind::Adapter);
        if found.len() > 1 && !is_one_host || ends.len() > MAX_PORTS_PER_HOST {
            return Err(self.ambiguous(name, &ends));
        }
        if let Some(&end) = ends.iter().find(|&&end| !self.is_endpoint(end)) {
            return Err(Error::Question(format!(
                "{} only forwards; name the switch without a port",
                self.label(end)
            )));
        } else if ends.is_empty() {
            return Err(Error::Question(format!("no port of {} is known", quoted(name))));
        }
        Ok(ends)
    }

    pub(crate) fn ambiguous(&self, name: &str, ends: &[End]) -> Error {
        let describe = |&end: &End| match self.port(end).guid {
            Some(guid) => format!("{} ({guid})", with_port(self.nodes[end.node].label(), end.port)),
            None => self.label(end),
        };
        let choices = abbreviated_list(ends.iter().map(describe));
        Error::Question(format!("{} names {} ports, so pick one: {choices}", quoted(name), ends.len()))
    }
}

/// How many items of a list are printed.
pub(crate) const SHOWN: usize = 6;

/// The first few of a list, and how many follow.
pub(crate) fn abbreviated_list(items: impl ExactSizeIterator<Item = String>) -> String {
    match (items.len().saturating_sub(SHOWN), joined(items.take(SHOWN), ", ")) {
        (0, shown) => shown,
        (more, shown) => format!("{shown} and {more} more"),
    }
}
