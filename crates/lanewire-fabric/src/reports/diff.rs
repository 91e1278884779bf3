//! What changed between two snapshots.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
};

use serde::Serialize;

use super::{Place, counted};
use crate::{
    End, Guid, Link, Node, NodeKind, Port, Snapshot,
    text::{joined, or_dash},
    values::string_enum,
};

/// What changed between two snapshots.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The changes, by kind.
    pub changes: Vec<Change>,
}

/// One change.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What sort of change.
    pub kind: ChangeKind,
    /// The change in words.
    pub message: String,
    /// The node, port or cable in the old snapshot.
    pub old: Vec<Place>,
    /// The same in the new one.
    pub new: Vec<Place>,
}

string_enum! {
    /// The sorts of changes.
    ChangeKind, "a kind of change" {
        NodeVanished = "node-vanished", NodeAppeared = "node-appeared", LinkVanished = "link-vanished",
        LinkAppeared = "link-appeared", Moved = "moved", Slowed = "slowed", SpedUp = "sped-up", Renamed = "renamed",
        State = "state-changed", Lid = "lid-changed", Keys = "keys-changed",
    }
}

struct Differ<'a> {
    old: &'a Snapshot,
    new: &'a Snapshot,
    /// The new index of each old node.
    successors: Vec<Option<usize>>,
    changes: Vec<Change>,
}

impl Snapshot {
    /// Lists what changed from this snapshot to a newer one. What only one of them records is not compared.
    pub fn diff(&self, new: &Self) -> Diff {
        let mut differ = Differ { old: self, new, successors: successors(self, new), changes: vec![] };
        differ.nodes();
        if !self.is_node_list() && !new.is_node_list() {
            differ.links();
        }
        differ.changes.sort_by_key(|change| change.kind);
        Diff { changes: differ.changes }
    }
}

/// A key by which a node is recognised in the other snapshot.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Named(Guid, &'a str),
    Node(Guid),
    Port(Guid),
    Description(&'a str),
}

/// Finds each old node's index in the new snapshot, by the most reliable key first. Several keys are needed
/// because a GUID may be duplicated, and a port listing has only port GUIDs.
fn successors(old: &Snapshot, new: &Snapshot) -> Vec<Option<usize>> {
    let rounds: [fn(&Node) -> Vec<Identity<'_>>; 4] = [
        |node| node.guid.map(|guid| Identity::Named(guid, node.description.as_str())).into_iter().collect(),
        |node| node.guid.map(Identity::Node).into_iter().collect(),
        |node| node.ports.iter().filter_map(|port| port.guid).map(Identity::Port).collect(),
        |node| {
            let has_guid = node.guid.is_some() || node.ports.iter().any(|port| port.guid.is_some());
            if has_guid { vec![] } else { vec![Identity::Description(node.description.as_str())] }
        },
    ];
    let (mut successors, mut is_taken) = (vec![None; old.nodes.len()], vec![false; new.nodes.len()]);
    for identities in rounds {
        let mut free = HashMap::<_, Vec<usize>>::new();
        for (index, node) in new.nodes.iter().enumerate().rev().filter(|(index, _)| !is_taken[*index]) {
            identities(node).into_iter().for_each(|identity| free.entry(identity).or_default().push(index));
        }
        for (node, successor) in
            old.nodes.iter().zip(&mut successors).filter(|(_, successor)| successor.is_none())
        {
            let mut candidates =
                identities(node).into_iter().filter_map(|identity| free.get_mut(&identity)?.pop());
            *successor = candidates.find(|&index| !is_taken[index]).inspect(|&index| is_taken[index] = true);
        }
    }
    successors
}

fn in_full(node: &Node) -> String {
    format!("{} {}{}", node.kind, node.label(), node.guid.map_or(String::new(), |guid| format!(" ({guid})")))
}

impl Differ<'_> {
    fn add(&mut self, kind: ChangeKind, old: &[End], new: &[End], message: String) {
        let places =
            |snapshot: &Snapshot, ends: &[End]| ends.iter().map(|&end| snapshot.place(end)).collect();
        self.changes.push(Change { kind, message, old: places(self.old, old), new: places(self.new, new) });
    }

    fn add_nodes(&mut self, kind: ChangeKind, old: Option<usize>, new: Option<usize>, message: String) {
        let old = old.map(|node| self.old.place_of_node(node)).into_iter().collect();
        let new = new.map(|node| self.new.place_of_node(node)).into_iter().collect();
        self.changes.push(Change { kind, message, old, new });
    }

    fn successor(&self, end: End) -> Option<End> {
        Some(End { node: self.successors[end.node]?, port: end.port })
    }

    fn nodes(&mut self) {
        let (old, new) = (self.old, self.new);
        for (index, node) in old.nodes.iter().enumerate() {
            let Some(successor) = self.successors[index] else {
                self.add_nodes(ChangeKind::NodeVanished, Some(index), None, in_full(node));
                continue;
            };
            let later = &new.nodes[successor];
            if node.description != later.description {
                let message = format!("{} is now called {}", in_full(node), later.label());
                self.add_nodes(ChangeKind::Renamed, Some(index), Some(successor), message);
            }
            for (end, port) in old.ports_of(index) {
                if let Some(later) = later.port(end.port) {
                    self.port([end, End { node: successor, port: end.port }], port, later);
                }
            }
        }
        let kept: HashSet<_> = self.successors.iter().flatten().copied().collect();
        for (index, node) in new.nodes.iter().enumerate().filter(|(index, _)| !kept.contains(index)) {
            self.add_nodes(ChangeKind::NodeAppeared, None, Some(index), in_full(node));
        }
    }

    fn port(&mut self, [before, after]: [End; 2], old: &Port, new: &Port) {
        let mut add = |kind, what: String| {
            self.add(kind, &[before], &[after], format!("{} {what}", self.new.label(after)))
        };
        if let Some((old, new)) = old.lid.zip(new.lid).filter(|(old, new)| old != new) {
            add(ChangeKind::Lid, format!("had LID {old} and has LID {new}"));
        }
        // A cable that came or went is reported as such, not once more for each of its ports.
        if old.link.is_some() != new.link.is_some() {
            return;
        }
        if old.link.is_some() && old.state.zip(new.state).is_some_and(|(old, new)| old != new) {
            add(ChangeKind::State, format!("was {} and is {}", or_dash(old.state), or_dash(new.state)));
        }
        if old.pkeys.is_some() && new.pkeys.is_some() {
            let [had, has] = [old, new].map(|port| port.keys().collect::<BTreeSet<_>>());
            let lists = [("lost", &had - &has), ("gained", &has - &had)]
                .into_iter()
                .filter(|(_, keys)| !keys.is_empty());
            let mut parts: Vec<_> =
                lists.map(|(verb, keys)| format!("{verb} {}", joined(keys, ", "))).collect();
            if old.enforces() != new.enforces() {
                parts.push(format!(
                    "{} enforcing its table",
                    if new.enforces() { "began" } else { "stopped" }
                ));
            }
            if !parts.is_empty() {
                add(ChangeKind::Keys, parts.join(" and "));
            }
        }
    }

    fn links(&mut self) {
        let (old, new) = (self.old, self.new);
        // The new cables that an old one accounts for, by their first ends.
        let mut explained = HashSet::new();
        let mut gone = vec![];
        for link in &old.links {
            let [a, b] = link.ends.map(|end| self.successor(end));
            match a.filter(|&a| b.is_some() && new.peer(a) == b).and_then(|a| new.link_at(a)) {
                Some(later) => {
                    explained.insert(later.ends[0]);
                    self.rate(link, later);
                }
                None => gone.push(link),
            }
        }
        for link in gone {
            // A cable moved if one end stayed. For a host's cable that must be the host's end: a switch port
            // that got another host does not count.
            let mut anchors =
                link.ends.into_iter().filter(|&end| !old.is_switch(end) || old.is_switch(link.other(end)));
            let moved = anchors.find_map(|end| {
                let anchor = self.successor(end)?;
                let later = new.link_at(anchor)?;
                let is_alike =
                    !old.is_switch(end) || new.nodes[later.other(anchor).node].kind == NodeKind::Switch;
                (is_alike && explained.insert(later.ends[0])).then_some((end, anchor, later))
            });
            let Some((end, anchor, later)) = moved else {
                self.add(
                    ChangeKind::LinkVanished,
                    &link.ends,
                    &[],
                    format!("{}, {}", old.cable_label(link.ends), link.rate()),
                );
                continue;
            };
            let (from, to) = (link.other(end), later.other(anchor));
            let (source, target) = (old.label(from), new.label(to));
            let which = if source == target { "another node's " } else { "" };
            let message = format!("{} went from {source} to {which}{target}", new.label(anchor));
            self.add(ChangeKind::Moved, &[end, from], &[anchor, to], message);
            self.rate(link, later);
        }
        for link in new.links.iter().filter(|link| !explained.contains(&link.ends[0])) {
            self.add(
                ChangeKind::LinkAppeared,
                &[],
                &link.ends,
                format!("{}, {}", new.cable_label(link.ends), link.rate()),
            );
        }
    }

    fn rate(&mut self, old: &Link, new: &Link) {
        let (was, is) = (old.rate(), new.rate());
        let fell = is.is_narrower_than(was) || is.is_slower_than(was);
        if fell || was.is_narrower_than(is) || was.is_slower_than(is) {
            let carries_more = was.megabits().is_some() && is.megabits() > was.megabits();
            let kind = if fell && !carries_more { ChangeKind::Slowed } else { ChangeKind::SpedUp };
            self.add(
                kind,
                &old.ends,
                &new.ends,
                format!("{} went from {was} to {is}", self.new.cable_label(new.ends)),
            );
        }
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes.iter().try_for_each(|change| writeln!(out, "{}: {}", change.kind, change.message))?;
        match self.changes.len() {
            0 => out.write_str("no changes"),
            count => out.write_str(&counted(count, "change")),
        }
    }
}
