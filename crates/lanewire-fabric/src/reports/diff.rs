//! What changed between two snapshots.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
};

use serde::Serialize;

use super::{
    Place, counted,
    counters::{self, Errors},
    grouping::{self, Likeness},
    matching::{name, successors},
};
use crate::{
    End, Link, Node, NodeKind, Port, Snapshot,
    text::{joined, or_dash},
    values::string_enum,
};

/// What changed between two snapshots.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The changes, by kind. Those that are alike are displayed as one line.
    pub changes: Vec<Change>,
    /// The ports whose error counts have risen by less than the thresholds, which is no change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub minor: Vec<Change>,
    /// What is no change, or could not be compared.
    pub notes: Vec<String>,
    #[serde(skip)]
    is_grouped: bool,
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
    #[serde(skip)]
    likeness: Likeness,
}

string_enum! {
    /// The sorts of changes.
    ChangeKind, "a kind of change" {
        NodeVanished = "node-vanished", NodeAppeared = "node-appeared", LinkVanished = "link-vanished",
        LinkAppeared = "link-appeared", Moved = "moved", Slowed = "slowed", SpedUp = "sped-up", Renamed = "renamed",
        State = "state-changed", Lid = "lid-changed", Keys = "keys-changed", Errors = "errors-rose",
    }
}

struct Differ<'a> {
    old: &'a Snapshot,
    new: &'a Snapshot,
    /// The new index of each old node.
    successors: Vec<Option<usize>>,
    diff: Diff,
}

impl Snapshot {
    /// Lists what changed from this snapshot to a newer one. What only one of them records is not compared.
    pub fn diff(&self, new: &Self) -> Diff {
        let diff = Diff { changes: vec![], minor: vec![], notes: vec![], is_grouped: true };
        let mut differ = Differ { old: self, new, successors: successors(self, new), diff };
        differ.nodes();
        if !self.is_node_list() && !new.is_node_list() {
            differ.links();
        }
        if self.has_counters() && new.has_counters() {
            differ.counters();
        }
        differ
            .diff
            .notes
            .extend([self.lacks_beside(new, "old"), new.lacks_beside(self, "new")].into_iter().flatten());
        differ.diff.changes.sort_by_key(|change| change.kind);
        differ.diff
    }

    /// A note on what the other file records and this one does not, lest "no changes" promise too much.
    fn lacks_beside(&self, other: &Self, which: &str) -> Option<String> {
        let lists =
            |kind| (other.nodes.iter().any(|node| node.kind == kind), self.partial || self.has_all(kind));
        let records = [
            ("adapters", lists(NodeKind::Adapter)),
            ("switches", lists(NodeKind::Switch)),
            ("routers", lists(NodeKind::Router)),
            ("cables", (!other.is_node_list(), !self.is_node_list())),
            ("key tables", (other.has_keys(), self.has_keys())),
            ("error counters", (other.has_counters(), self.has_counters())),
        ];
        let lacking = records.into_iter().filter(|(_, (there, here))| *there && !here);
        let lacking = joined(lacking.map(|(what, _)| format!("no {what}")), ", ");
        let part = "shows only a part of the fabric";
        let state = match (self.partial, lacking.is_empty()) {
            (false, true) => return None,
            (false, false) => format!("has {lacking}"),
            (true, true) => part.into(),
            (true, false) => format!("has {lacking} and {part}"),
        };
        Some(format!("the {which} file {state}, so what it lacks was not compared"))
    }
}

impl Diff {
    /// The same, displayed with a line for each change.
    pub fn ungrouped(self) -> Self {
        Self { is_grouped: false, ..self }
    }
}

fn in_full(node: &Node) -> String {
    format!("{} {}{}", node.kind, node.label(), node.guid.map_or(String::new(), |guid| format!(" ({guid})")))
}

impl Differ<'_> {
    fn change(
        &self,
        kind: ChangeKind,
        old: &[End],
        new: &[End],
        message: String,
        likeness: Likeness,
    ) -> Change {
        let places =
            |snapshot: &Snapshot, ends: &[End]| ends.iter().map(|&end| snapshot.place(end)).collect();
        Change { kind, message, old: places(self.old, old), new: places(self.new, new), likeness }
    }

    fn add(&mut self, kind: ChangeKind, old: &[End], new: &[End], message: String, likeness: Likeness) {
        self.diff.changes.push(self.change(kind, old, new, message, likeness));
    }

    /// Adds a node that vanished, appeared or has another description.
    fn add_node(&mut self, kind: ChangeKind, old: Option<usize>, new: Option<usize>) {
        let label = new.map(|at| self.new.node_label(at)).or_else(|| old.map(|at| self.old.node_label(at)));
        let Some(label) = label else { return };
        let (message, likeness) = match (old.map(|at| &self.old.nodes[at]), new.map(|at| &self.new.nodes[at]))
        {
            (Some(node), Some(later)) => (
                format!("{} is now called {}", in_full(node), later.label()),
                Likeness::new(
                    "nodes have a new name",
                    later.family(),
                    format!("{label} (was {})", node.label()),
                ),
            ),
            (Some(node), None) | (None, Some(node)) => (
                in_full(node),
                Likeness::new(format!("nodes of the kind {}", node.kind), node.family(), label),
            ),
            (None, None) => return,
        };
        let old = old.map(|node| self.old.place_of_node(node)).into_iter().collect();
        let new = new.map(|node| self.new.place_of_node(node)).into_iter().collect();
        self.diff.changes.push(Change { kind, message, old, new, likeness });
    }

    /// Adds a cable that vanished or appeared.
    fn add_link(&mut self, kind: ChangeKind, link: &Link) {
        let (snapshot, old, new) = match kind {
            ChangeKind::LinkVanished => (self.old, &link.ends[..], &[][..]),
            _ => (self.new, &[][..], &link.ends[..]),
        };
        let (cable, rate) = (snapshot.cable_label(link.ends), link.rate());
        let message = format!("{cable}, {rate}");
        self.add(
            kind,
            old,
            new,
            message,
            Likeness::new(format!("links at {rate}"), snapshot.cable_family(link.ends), cable),
        );
    }

    fn successor(&self, end: End) -> Option<End> {
        Some(End { node: self.successors[end.node]?, port: end.port })
    }

    fn nodes(&mut self) {
        let (old, new) = (self.old, self.new);
        let [old_kinds, new_kinds] = [old, new].map(|snapshot| {
            NodeKind::ALL.iter().copied().filter(|&kind| snapshot.has_all(kind)).collect::<Vec<_>>()
        });
        for (index, node) in old.nodes.iter().enumerate() {
            let Some(successor) = self.successors[index] else {
                if new_kinds.contains(&node.kind) {
                    self.add_node(ChangeKind::NodeVanished, Some(index), None);
                }
                continue;
            };
            let later = &new.nodes[successor];
            if name(node) != name(later) {
                self.add_node(ChangeKind::Renamed, Some(index), Some(successor));
            }
            for (end, port) in old.ports_of(index) {
                if let Some(later) = later.port(end.port) {
                    self.port([end, End { node: successor, port: end.port }], port, later);
                }
            }
        }
        let kept: HashSet<_> = self.successors.iter().flatten().copied().collect();
        for index in (0..new.nodes.len())
            .filter(|index| !kept.contains(index) && old_kinds.contains(&new.nodes[*index].kind))
        {
            self.add_node(ChangeKind::NodeAppeared, None, Some(index));
        }
    }

    fn port(&mut self, [before, after]: [End; 2], old: &Port, new: &Port) {
        let mut add = |kind, what: String| {
            let label = self.new.label(after);
            let message = format!("{label} {what}");
            let (summary, item) = match kind {
                ChangeKind::Lid => ("ports have a new LID".into(), format!("{label} ({})", or_dash(new.lid))),
                _ => (format!("ports, each of which {what}"), label),
            };
            self.add(kind, &[before], &[after], message, Likeness::new(summary, self.new.family(after), item))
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
                if !new.partial
                    || link.ends.iter().any(|&end| self.successor(end).is_some_and(|end| new.has_port(end)))
                {
                    self.add_link(ChangeKind::LinkVanished, link);
                }
                continue;
            };
            let (from, to) = (link.other(end), later.other(anchor));
            let (source, target) = (old.label(from), new.label(to));
            let which = if source == target { "another node's " } else { "" };
            let message = format!("{} went from {source} to {which}{target}", new.label(anchor));
            let summary =
                format!("cables went from {} to {}", old.node_label(from.node), new.node_label(to.node));
            let likeness = Likeness::new(summary, new.family(anchor), new.label(anchor));
            self.add(ChangeKind::Moved, &[end, from], &[anchor, to], message, likeness);
            self.rate(link, later);
        }
        // A partial listing shows that a cable was absent only if it has one of the cable's ports.
        let listed: HashSet<_> =
            old.ports().filter(|_| old.partial).filter_map(|(end, _)| self.successor(end)).collect();
        for link in new.links.iter().filter(|link| !explained.contains(&link.ends[0])) {
            if !old.partial || link.ends.iter().any(|end| listed.contains(end)) {
                self.add_link(ChangeKind::LinkAppeared, link);
            }
        }
    }

    fn rate(&mut self, old: &Link, new: &Link) {
        let (was, is) = (old.rate(), new.rate());
        let fell = is.is_narrower_than(was) || is.is_slower_than(was);
        if fell || was.is_narrower_than(is) || was.is_slower_than(is) {
            let carries_more = was.megabits().is_some() && is.megabits() > was.megabits();
            let kind = if fell && !carries_more { ChangeKind::Slowed } else { ChangeKind::SpedUp };
            let (cable, what) = (self.new.cable_label(new.ends), format!("went from {was} to {is}"));
            let message = format!("{cable} {what}");
            let likeness = Likeness::new(format!("links {what}"), self.new.cable_family(new.ends), cable);
            self.add(kind, &old.ends, &new.ends, message, likeness);
        }
    }

    fn counters(&mut self) {
        let (old, new) = (self.old, self.new);
        if old.taken.zip(new.taken).is_some_and(|(old, new)| old > new) {
            return self
                .diff
                .notes
                .push("the new snapshot is the older one, so error counters were not compared".into());
        }
        let (mut risen, mut origins) = (vec![], HashMap::new());
        let (mut fallen, mut saturated, mut unread) = (vec![], vec![], vec![]);
        for (before, port) in old.ports() {
            let Some(end) = self.successor(before).filter(|&end| new.has_port(end)) else { continue };
            let later = new.port(end);
            let (Some(had), Some(has)) = (&port.errors, &later.errors) else {
                unread.extend((port.link.is_some() && later.link.is_some()).then_some(end));
                continue;
            };
            let judged = || had.nonzero().filter(|(counter, _)| counter.threshold().is_some());
            let is_hidden = |counter| counters::hides_rise(had, has, counter);
            saturated.extend(judged().any(|(counter, _)| is_hidden(counter)).then_some(end));
            fallen.extend(
                judged()
                    .any(|(counter, count)| has.get(counter) < count && !is_hidden(counter))
                    .then_some(end),
            );
            if let Some(errors) = Errors::since(end, had, has) {
                risen.push(errors);
                origins.insert(end, before);
            }
        }
        self.diff.notes.extend(counters::rank(new, &mut risen, "new errors"));
        for errors in risen {
            let (message, likeness) = (errors.message(new, "counted"), errors.likeness(new, "counted"));
            let change = self.change(
                ChangeKind::Errors,
                &[origins[&errors.end]],
                &errors.ends(new),
                message,
                likeness,
            );
            if errors.is_excessive() { &mut self.diff.changes } else { &mut self.diff.minor }.push(change);
        }
        for (ends, what) in [
            (fallen, "were reset or have wrapped, so errors may be missing"),
            (saturated, "are saturated, so new errors do not show until they are reset"),
            (unread, "were not read in both scans"),
        ] {
            if !ends.is_empty() {
                let (count, list) = (counted(ends.len(), "port"), new.labels(&ends));
                self.diff.notes.push(format!("error counters of {count} {what}: {list}"));
            }
        }
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let findings: Vec<_> = self.changes.iter().map(|change| (change.kind, &change.likeness)).collect();
        let single = |index: usize| (self.changes[index].kind, self.changes[index].message.clone());
        let line = |group: grouping::Group<_>| {
            group.message.map_or_else(|| single(group.members[0]), |message| (group.kind, message))
        };
        let lines: Vec<_> = match self.is_grouped {
            true => grouping::group(&findings).into_iter().map(line).collect(),
            false => (0..findings.len()).map(single).collect(),
        };
        lines.iter().try_for_each(|(kind, message)| writeln!(out, "{kind}: {message}"))?;
        self.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
        out.write_str(&grouping::total(lines.len(), self.changes.len(), "change"))
    }
}
