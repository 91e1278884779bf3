//! Finding what is wrong with a fabric.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::{Place, counted};
use crate::{
    End, Guid, Partitions, PhysicalState, Pkey, PortState, Snapshot, text::joined, values::string_enum,
};

/// What is wrong with a fabric.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The faults, by kind.
    pub faults: Vec<Fault>,
    /// What could not be checked, because the snapshot lacks the data.
    pub notes: Vec<String>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// What sort of thing.
    pub kind: FaultKind,
    /// The fault in words.
    pub message: String,
    /// The partition, if it is about one.
    pub pkey: Option<Pkey>,
    /// All the ports concerned.
    pub places: Vec<Place>,
}

string_enum! {
    /// The sorts of faults.
    FaultKind, "a kind of fault" {
        Unanswered = "unanswered", StuckPort = "stuck-port", NarrowLink = "narrow-link", SlowLink = "slow-link",
        RepeatedLid = "repeated-lid", RepeatedGuid = "repeated-guid", NoFullMember = "no-full-member",
        SwitchDropsKey = "switch-drops-key", MissingKey = "missing-key", UnexpectedKey = "unexpected-key",
        WrongMembership = "wrong-membership", UnknownMember = "unknown-member",
    }
}

/// Collects the faults of one snapshot.
pub(super) struct Checker<'a> {
    pub snapshot: &'a Snapshot,
    pub check: Check,
}

impl Snapshot {
    /// Looks for faults, and for differences from the partitions that OpenSM's file intends.
    pub fn check(&self, intended: Option<&Partitions>) -> Check {
        let mut checker = Checker { snapshot: self, check: Check { faults: vec![], notes: vec![] } };
        checker.unanswered_queries();
        checker.stuck_ports();
        checker.links();
        checker.repeated_lids();
        checker.repeated_guids();
        checker.partitions(intended);
        checker.check.faults.sort_by_key(|fault| fault.kind);
        checker.check
    }

    /// The unanswered queries, grouped by node: the ports concerned, and a description.
    pub(super) fn describe_unanswered(&self) -> Vec<(Vec<End>, String)> {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for query in &self.unanswered {
            let behind = (query.attribute.as_str() == "NodeInfo").then_some(query.at);
            by_node.entry((query.at.node, behind)).or_default().push(query);
        }
        let describe = |((node, behind), queries): ((usize, Option<End>), Vec<&crate::Unanswered>)| {
            let attributes: std::collections::BTreeSet<_> =
                queries.iter().map(|query| &query.attribute).collect();
            let what = match behind {
                Some(end) => format!("the node behind {} did not answer", self.label(end)),
                None => {
                    format!("{} did not answer for {}", self.nodes[node].label(), joined(attributes, ", "))
                }
            };
            (queries.iter().map(|query| query.at).collect(), format!("{what} (route {})", queries[0].route))
        };
        by_node.into_iter().map(describe).collect()
    }
}

impl Checker<'_> {
    pub fn add(&mut self, kind: FaultKind, pkey: Option<Pkey>, ends: &[End], message: String) {
        let places = ends.iter().map(|&end| self.snapshot.place(end)).collect();
        self.check.faults.push(Fault { kind, message, pkey, places });
    }

    fn unanswered_queries(&mut self) {
        for (ends, message) in self.snapshot.describe_unanswered() {
            self.add(FaultKind::Unanswered, None, &ends, message);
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
            match snapshot.peer(end).map(|peer| (peer, problem(peer))) {
                Some((peer, Some(_))) if peer < end => {}
                Some((peer, other)) => {
                    let other = other.map_or("is its peer".into(), |what| format!("at the other end {what}"));
                    self.add(
                        FaultKind::StuckPort,
                        None,
                        &[end, peer],
                        format!("{label} {what}; {} {other}", snapshot.label(peer)),
                    );
                }
                None => self.add(FaultKind::StuckPort, None, &[end], format!("{label} {what}")),
            }
        }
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
                let message = format!("LID {} is used by {}", second.start, self.snapshot.labels(&ends));
                self.add(FaultKind::RepeatedLid, None, &ends, message);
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
            let message = format!(
                "node GUID {guid} is used by {}",
                crate::snapshot::abbreviated_list(nodes.iter().map(locate))
            );
            let places = nodes.iter().map(place).collect();
            self.check.faults.push(Fault { kind: FaultKind::RepeatedGuid, message, pkey: None, places });
        }
        for (guid, ends) in groups.into_values() {
            self.add(
                FaultKind::RepeatedGuid,
                None,
                &ends,
                format!("port GUID {guid} is used by {}", snapshot.labels(&ends)),
            );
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
        match self.faults.len() {
            0 => out.write_str("no faults"),
            count => out.write_str(&counted(count, "fault")),
        }
    }
}
