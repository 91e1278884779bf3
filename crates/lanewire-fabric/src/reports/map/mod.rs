//! The fabric as one self-contained page.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Write},
};

use serde::Serialize;

use super::{Check, View};
use crate::{Destination, Node, NodeKind, Partitions, Result, Snapshot};

const STYLE: &str = concat!(include_str!("page.css"), include_str!("map.css"));

/// The files share one scope. Each uses only those before it.
const SCRIPT: &str = concat!(
    include_str!("elements.js"),
    include_str!("fabric.js"),
    include_str!("names.js"),
    include_str!("cards.js"),
    include_str!("cables.js"),
    include_str!("panel.js"),
    include_str!("keys.js"),
    include_str!("page.js"),
);

/// The data that the page's script reads.
#[derive(Serialize)]
struct Page<'a> {
    fabric: View<'a>,
    check: Check,
    /// One for each node.
    roles: Vec<Role<'a>>,
}

/// What the page needs to know of a node, beyond the snapshot.
#[derive(Serialize)]
struct Role<'a> {
    /// 0 if it is no switch, 1 for a leaf, and so on upwards.
    tier: u32,
    short_name: &'a str,
    is_aggregation: bool,
    /// The error counts in words, by port.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    errors: BTreeMap<u8, String>,
}

fn errors(node: &Node) -> BTreeMap<u8, String> {
    let described =
        node.ports.iter().filter_map(|port| Some((port.number, port.errors.as_ref()?.describe())));
    described.filter(|(_, text)| !text.is_empty()).collect()
}

/// A switch with in-network reduction (SHARP) shows that unit as an adapter, which is not a host.
fn is_aggregation(node: &Node) -> bool {
    node.kind == NodeKind::Adapter && node.description.as_str().trim_end().ends_with("Aggregation Node")
}

impl Snapshot {
    /// Writes a page that shows the fabric in tiers, with the faults that [`check`](Self::check) finds.
    pub fn write_map(&self, destination: &Destination, intended: Option<&Partitions>) -> Result<()> {
        destination.write(|out| self.draw(intended, out))
    }

    pub(crate) fn draw(&self, intended: Option<&Partitions>, out: &mut impl Write) -> io::Result<()> {
        let roles = self.nodes.iter().zip(self.tiers()).map(|(node, tier)| Role {
            tier,
            short_name: node.short_name(),
            is_aggregation: is_aggregation(node),
            errors: errors(node),
        });
        let page = Page { fabric: self.show(), check: self.check(intended), roles: roles.collect() };
        // Without a `<`, nothing in a description can end the element that holds the data.
        let data = serde_json::to_string(&page)?.replace('<', "\\u003c");
        write!(out, include_str!("page.html"), style = STYLE, script = SCRIPT, data = data)
    }

    /// A switch's tier is its distance from the hosts.
    pub(super) fn tiers(&self) -> Vec<u32> {
        let is_switch = |node: &usize| self.nodes[*node].kind == NodeKind::Switch;
        let neighbours =
            |node| self.ports_of(node).filter_map(|(end, _)| self.peer(end)).map(|peer| peer.node);
        let is_host = |node: &usize| !is_switch(node) && !is_aggregation(&self.nodes[*node]);
        let hosts: Vec<_> =
            (0..self.nodes.len()).map(|node| neighbours(node).filter(is_host).count()).collect();
        // A spine may carry a management host or two.
        let is_leaf = |node: &usize| {
            let around: Vec<_> = neighbours(*node).filter(is_switch).collect();
            let is_hub = around.iter().any(|other| *other != around[0])
                && around.iter().all(|&other| hosts[other] > hosts[*node]);
            hosts[*node] > 0 && !is_hub
        };
        let mut tiers = vec![0; self.nodes.len()];
        let mut queue: VecDeque<_> = (0..self.nodes.len()).filter(is_switch).filter(is_leaf).collect();
        queue.iter().for_each(|&leaf| tiers[leaf] = 1);
        while let Some(node) = queue.pop_front() {
            for other in neighbours(node).filter(is_switch) {
                if tiers[other] == 0 {
                    tiers[other] = tiers[node] + 1;
                    queue.push_back(other);
                }
            }
        }
        (0..self.nodes.len()).filter(is_switch).for_each(|node| tiers[node] = tiers[node].max(1));
        tiers
    }
}
