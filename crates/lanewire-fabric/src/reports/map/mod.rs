//! The fabric as one self-contained page.

use std::{
    collections::VecDeque,
    io::{self, Write},
};

use serde::Serialize;

use super::{Check, View};
use crate::{Destination, NodeKind, Partitions, Result, Snapshot};

/// The data that the page's script reads.
#[derive(Serialize)]
struct Page<'a> {
    fabric: View<'a>,
    check: Check,
    /// For each node: 0 if it is no switch, 1 for a leaf, and so on upwards.
    tiers: Vec<u32>,
}

impl Snapshot {
    /// Writes a page that shows the fabric in tiers, with the faults that [`check`](Self::check) finds.
    pub fn write_map(&self, destination: &Destination, intended: Option<&Partitions>) -> Result<()> {
        destination.write(|out| self.draw(intended, out))
    }

    pub(crate) fn draw(&self, intended: Option<&Partitions>, out: &mut impl Write) -> io::Result<()> {
        let page = Page { fabric: self.show(), check: self.check(intended), tiers: self.tiers() };
        // Without a `<`, nothing in a description can end the element that holds the data.
        let data = serde_json::to_string(&page)?.replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        write!(out, include_str!("page.html"), style = style, script = script, data = data)
    }

    /// A switch's tier is its distance from the hosts.
    pub(super) fn tiers(&self) -> Vec<u32> {
        let is_switch = |node: &usize| self.nodes[*node].kind == NodeKind::Switch;
        let neighbours =
            |node| self.ports_of(node).filter_map(|(end, _)| self.peer(end)).map(|peer| peer.node);
        // A switch with in-network reduction (SHARP) shows that unit as an adapter, which is not a host.
        let is_host = |node: &usize| {
            !is_switch(node) && !self.nodes[*node].description.as_str().ends_with("Aggregation Node")
        };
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
