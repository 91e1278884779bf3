//! Finding what is wrong with a fabric.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;

use super::{
    Place,
    grouping::{self, Likeness},
};
use crate::{
    End, Guid, Partitions, PhysicalState, Pkey, PortState, Snapshot, snapshot::abbreviated_list,
    text::joined, values::string_enum,
};

/// What is wrong with a fabric.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The faults, by kind.
    pub faults: Vec<Fault>,
    /// The ports whose error counts are below the thresholds, and so no fault.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub minor: Vec<Fault>,
    /// What is no fault, or could not be checked because the snapshot lacks the data.
    pub notes: Vec<String>,
}

/// One thing that is wrong, or a group of such things that are alike.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// What sort of thing.
    pub kind: FaultKind,
    /// The fault in words.
    pub message: String,
    /// The partition, if it is about one.
    pub pkey: Option<Pkey>,
    /// All the ports concerned. For a cable, both its ends.
    pub places: Vec<Place>,
    /// The single faults of a group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Fault>,
}

string_enum! {
    /// The sorts of faults.
    FaultKind, "a kind of fault" {
        Unanswered = "unanswered", StuckPort = "stuck-port", NarrowLink = "narrow-link", SlowLink = "slow-link",
        PortErrors = "port-errors",
        RepeatedLid = "repeated-lid", RepeatedGuid = "repeated-guid", NoFullMember = "no-full-member",
        SwitchDropsKey = "switch-drops-key", MissingKey = "missing-key", UnexpectedKey = "unexpected-key",
        WrongMembership = "wrong-membership", UnknownMember = "unknown-member", LongLine = "long-line",
    }
}

/// Collects the faults of one snapshot.
pub(super) struct Checker<'a> {
    pub snapshot: &'a Snapshot,
    faults: Vec<(Fault, Likeness)>,
    pub minor: Vec<Fault>,
    pub notes: Vec<String>,
}

impl Snapshot {
    /// Looks for faults, and for differences from the partitions that OpenSM's file intends.
    pub fn check(&self, intended: Option<&Partitions>) -> Check {
        let mut checker = Checker { snapshot: self, faults: vec![], minor: vec![], notes: self.caveats() };
        checker.unanswered_queries();
        checker.stuck_ports();
        checker.links();
        checker.counters();
        checker.repeated_lids();
        checker.repeated_guids();
        checker.partitions(intended);
        checker.finish()
    }

    /// What the snapshot itself says is missing from it.
    pub(super) fn caveats(&self) -> Vec<String> {
        let partial =
            self.partial.then(|| "the file shows only a part of the fabric, or is cut short".into());
        partial.into_iter().chain(self.remarks.iter().map(ToString::to_string)).collect()
    }

    /// The nodes that did not answer, as faults.
    pub(super) fn unanswered_faults(&self) -> Vec<Fault> {
        let mut checker = Checker { snapshot: self, faults: vec![], minor: vec![], notes: vec![] };
        checker.unanswered_queries();
        checker.finish().faults
    }
}

impl Check {
    /// The same with each group replaced by its single faults.
    pub fn ungrouped(self) -> Self {
        let singles = |fault: Fault| if fault.parts.is_empty() { vec![fault] } else { fault.parts };
        Self { faults: self.faults.into_iter().flat_map(singles).collect(), ..self }
    }
}

impl Checker<'_> {
    pub fn fault(&self, kind: FaultKind, pkey: Option<Pkey>, ends: &[End], message: String) -> Fault {
        let places = ends.iter().map(|&end| self.snapshot.place(end)).collect();
        Fault { kind, message, pkey, places, parts: vec![] }
    }

    pub fn add(&mut self, fault: Fault, likeness: Likeness) {
        self.faults.push((fault, likeness));
    }

    fn finish(self) -> Check {
        let findings: Vec<_> = self.faults.iter().map(|(fault, likeness)| (fault.kind, likeness)).collect();
        let join = |grouping::Group { kind, members, message }| {
            let mut parts: Vec<Fault> =
                members.iter().map(|&index: &usize| self.faults[index].0.clone()).collect();
            let Some(message) = message else { return parts.remove(0) };
            let pkey = parts[0].pkey.filter(|&key| parts.iter().all(|part| part.pkey == Some(key)));
            // Faults about several partitions may all have the same ports.
            let lists = parts.chunk_by(|a, b| a.places == b.places);
            let places = lists.flat_map(|same| same[0].places.clone()).collect();
            Fault { kind, message, pkey, places, parts }
        };
        let faults = grouping::group(&findings).into_iter().map(join).collect();
        Check { faults, minor: self.minor, notes: self.notes }
    }

    fn unanswered_queries(&mut self) {
        let snapshot = self.snapshot;
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for query in &snapshot.unanswered {
            let behind = (query.attribute.as_str() == "NodeInfo").then_some(query.at);
            by_node.entry((query.at.node, behind)).or_default().push(query);
        }
        for ((node, behind), queries) in by_node {
            let attributes =
                joined(queries.iter().map(|query| &query.attribute).collect::<BTreeSet<_>>(), ", ");
            let route = &queries[0].route;
            let (item, what) = match behind {
                Some(end) => (format!("the node behind {}", snapshot.label(end)), "did not answer".into()),
                None => (snapshot.node_label(node), format!("did not answer for {attributes}")),
            };
            let ends: Vec<_> = queries.iter().map(|query| query.at).collect();
            let fault =
                self.fault(FaultKind::Unanswered, None, &ends, format!("{item} {what} (route {route})"));
            self.add(fault, Likeness::new(format!("nodes {what}"), snapshot.nodes[node].family(), item));
        }
    }

    fn stuck_ports(&mut self) {
        let snapshot = self.snapshot;
        let problem = |end: End| {
            let port = snapshot.port(end);
            match (port.state, port.physical_state) {
                // A switch's port 0 has no cable, and on most switches no meaningful state.
                _ if end.port == 0 => port.lacks_lid().then(|| "has no LID".into()),
                (Some(state @ (PortState::Init | PortState::Armed)), _) => {
                    Some(format!("is stuck in the state {state}"))
                }
                (
                    Some(PortState::Down),
                    Some(
                        state @ (PhysicalState::Training
                        | PhysicalState::ErrorRecovery
                        | PhysicalState::LinkUp),
                    ),
                ) => Some(format!("is down in the physical state {state}")),
                _ => (port.lacks_lid() && port.link.is_some())
                    .then(|| "has no LID, so it is not active".into()),
            }
        };
        for (end, _) in snapshot.ports() {
            let Some(what) = problem(end) else { continue };
            let label = snapshot.label(end);
            let (ends, message, likeness) = match snapshot.peer(end).map(|peer| (peer, problem(peer))) {
                Some((peer, Some(_))) if peer < end => continue,
                Some((peer, other)) => {
                    let both: BTreeSet<&String> = [&what].into_iter().chain(&other).collect();
                    let summary = format!("links have a port that {}", joined(both, ", and one that "));
                    let other = other.map_or("is its peer".into(), |what| format!("at the other end {what}"));
                    (
                        vec![end, peer],
                        format!("{label} {what}; {} {other}", snapshot.label(peer)),
                        Likeness::new(
                            summary,
                            snapshot.cable_family([end, peer]),
                            snapshot.cable_label([end, peer]),
                        ),
                    )
                }
                None => {
                    let summary = format!("ports, each of which {what}");
                    (
                        vec![end],
                        format!("{label} {what}"),
                        Likeness::new(summary, snapshot.family(end), label),
                    )
                }
            };
            self.add(self.fault(FaultKind::StuckPort, None, &ends, message), likeness);
        }
    }

    /// Adds the fault that several nodes or ports have one address.
    fn add_repeated(
        &mut self,
        kind: FaultKind,
        what: &str,
        address: impl fmt::Display,
        users: String,
        places: Vec<Place>,
    ) {
        let families: BTreeSet<_> =
            places.iter().map(|place| self.snapshot.nodes[place.node].family()).collect();
        let likeness = Likeness::new(
            format!("{what}s are each used {} times", places.len()),
            abbreviated_list(families.into_iter()),
            format!("{address} ({users})"),
        );
        let message = format!("{what} {address} is used by {users}");
        self.add(Fault { kind, message, pkey: None, places, parts: vec![] }, likeness);
    }

    fn add_repeated_at(&mut self, kind: FaultKind, what: &str, address: impl fmt::Display, ends: &[End]) {
        let places = ends.iter().map(|&end| self.snapshot.place(end)).collect();
        self.add_repeated(kind, what, address, self.snapshot.labels(ends), places);
    }

    fn repeated_lids(&mut self) {
        let mut ranges: Vec<_> = self.snapshot.endpoints().map(|(end, port)| (port.lids(), end)).collect();
        ranges.retain(|(lids, _)| !lids.is_empty());
        ranges.sort_by_key(|(lids, end)| (lids.start, *end));
        let mut rest = &ranges[..];
        while let [(first, _), ..] = rest {
            let mut group_end = first.end;
            let overlaps = |(lids, _): &&(std::ops::Range<u16>, End)| {
                lids.start < group_end && {
                    group_end = group_end.max(lids.end);
                    true
                }
            };
            let group;
            (group, rest) = rest.split_at(rest.iter().take_while(overlaps).count());
            if let [_, (second, _), ..] = group {
                let ends: Vec<_> = group.iter().map(|(_, end)| *end).collect();
                self.add_repeated_at(FaultKind::RepeatedLid, "LID", second.start, &ends);
            }
        }
    }

    fn repeated_guids(&mut self) {
        let snapshot = self.snapshot;
        let of_ports = snapshot.endpoints().filter_map(|(end, port)| Some((port.guid?, end)));
        let of_nodes = (0..snapshot.nodes.len()).filter_map(|node| Some((snapshot.nodes[node].guid?, node)));
        let mut groups = BTreeMap::new();
        // Node GUIDs and port GUIDs are checked separately, since a port may share its GUID with a node.
        for (guid, ends) in repeated(of_ports.collect()) {
            groups.insert(ends.iter().map(|end| end.node).collect::<Vec<_>>(), (guid, ends));
        }
        for (guid, nodes) in repeated(of_nodes.collect()) {
            groups.remove(&nodes);
            let place = |&node: &usize| snapshot.place_of_node(node);
            // The descriptions may be equal too, so the cable tells the nodes apart.
            let locate = |&node: &usize| match snapshot.ports_of(node).find_map(|(end, _)| snapshot.peer(end))
            {
                Some(peer) => format!("{} (at {})", snapshot.nodes[node].label(), snapshot.label(peer)),
                None => snapshot.nodes[node].label(),
            };
            let (users, places) =
                (abbreviated_list(nodes.iter().map(locate)), nodes.iter().map(place).collect());
            self.add_repeated(FaultKind::RepeatedGuid, "node GUID", guid, users, places);
        }
        for (guid, ends) in groups.into_values() {
            self.add_repeated_at(FaultKind::RepeatedGuid, "port GUID", guid, &ends);
        }
    }
}

fn repeated<T: Copy + Ord>(mut owners: Vec<(Guid, T)>) -> Vec<(Guid, Vec<T>)> {
    owners.sort_unstable();
    let groups = owners.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1);
    groups.map(|group| (group[0].0, group.iter().map(|(_, owner)| *owner).collect())).collect()
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.faults.iter().try_for_each(|fault| writeln!(out, "{}: {}", fault.kind, fault.message))?;
        self.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
        let count = self.faults.iter().map(|fault| fault.parts.len().max(1)).sum();
        out.write_str(&grouping::total(self.faults.len(), count, "fault"))
    }
}
