//! Partitions that cannot work, and those that differ from OpenSM's file.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{
    check::{Checker, FaultKind},
    counted,
    grouping::Likeness,
};
use crate::{End, Guid, Partitions, Pkey, Snapshot, files::Member};

impl Checker<'_> {
    pub fn partitions(&mut self, intended: Option<&Partitions>) {
        let snapshot = self.snapshot;
        let actual = snapshot.partitions();
        let name = |key: Pkey| match intended
            .and_then(|file| file.by_key.get(&key))
            .map(|partition| &partition.name)
        {
            Some(name) if !name.as_str().is_empty() => format!("{name} ({key})"),
            _ => key.to_string(),
        };
        for (&key, members) in &actual {
            if members.iter().all(|(_, held)| !held.is_full()) {
                let ends: Vec<_> = members.iter().map(|(end, _)| *end).collect();
                self.add_ports(
                    FaultKind::NoFullMember,
                    key,
                    &ends,
                    &name(key),
                    "has no full member, so nobody can talk in it",
                );
            }
            let dropping = members
                .iter()
                .filter_map(|(end, _)| snapshot.peer(*end))
                .filter(|&peer| snapshot.port(peer).drops(key));
            let what = "is held by hosts whose switch port enforces a table without it";
            self.add_ports(FaultKind::SwitchDropsKey, key, &dropping.collect::<Vec<_>>(), &name(key), what);
        }
        let has_keys = snapshot.has_keys();
        if !has_keys {
            self.notes
                .push("the file has no key tables, so the keys that ports hold were not checked".into());
        }
        let Some(intended) = intended else { return };
        self.long_lines(intended);
        for (&key, members) in actual.iter().filter(|(key, _)| !intended.by_key.contains_key(key)) {
            let ends: Vec<_> = members.iter().map(|(end, _)| *end).collect();
            self.add_ports(
                FaultKind::UnexpectedKey,
                key,
                &ends,
                &name(key),
                "is not in the partitions file, but is held",
            );
        }
        let ports: HashSet<_> = snapshot.endpoints().filter_map(|(_, port)| port.guid).collect();
        // A list of nodes has no port GUIDs, and a partial listing lacks some.
        let has_all_ports = !snapshot.partial && !snapshot.is_node_list();
        if !has_all_ports {
            self.notes
                .push("the file lacks ports, so the GUIDs in the partitions file were not looked up".into());
        }
        let nodes: HashMap<_, _> =
            snapshot.nodes.iter().filter_map(|node| Some((node.guid?, node))).collect();
        for (&key, partition) in &intended.by_key {
            let rules = Rules::new(snapshot, &partition.members);
            self.compare(key, &name(key), &rules);
            if !has_keys
                && !partition.members.is_empty()
                && partition.members.iter().all(|(_, is_full)| !is_full)
            {
                let message = format!("the partitions file gives {} no full member", name(key));
                let likeness =
                    Likeness::new("partitions get no full member from the file", String::new(), name(key));
                self.add(self.fault(FaultKind::NoFullMember, Some(key), &[], message), likeness);
            }
            for guid in rules.named_ports().filter(|guid| has_all_ports && !ports.contains(guid)) {
                let (what, likeness) = match nodes.get(&guid) {
                    Some(node) => {
                        let summary =
                            format!("members of {} are node GUIDs; OpenSM wants a port's GUID", name(key));
                        (
                            format!("is the node GUID of {}; OpenSM wants a port's GUID", node.label()),
                            Likeness::new(summary, node.family(), format!("{guid} ({})", node.label())),
                        )
                    }
                    None => {
                        let summary =
                            format!("members of {} are GUIDs that no port in the fabric has", name(key));
                        (
                            "no port in the fabric has".into(),
                            Likeness::new(summary, String::new(), guid.to_string()),
                        )
                    }
                };
                let message = format!("{} lists {guid}, which {what}", name(key));
                self.add(self.fault(FaultKind::UnknownMember, Some(key), &[], message), likeness);
            }
        }
    }

    fn long_lines(&mut self, intended: &Partitions) {
        let why = format!(
            "too long for OpenSM, which cuts a line after {} bytes, and after an error ignores the whole file",
            Partitions::LINE_LIMIT
        );
        for (line, length) in &intended.long_lines {
            let message = format!(
                "line {line} of the partitions file has {length} bytes and is {why}; break it after a comma"
            );
            let likeness = Likeness::new(
                format!("lines of the partitions file are {why}"),
                String::new(),
                format!("line {line} ({length} bytes long)"),
            );
            self.add(self.fault(FaultKind::LongLine, None, &[], message), likeness);
        }
    }

    fn compare(&mut self, key: Pkey, name: &str, rules: &Rules<'_>) {
        let mut differences = BTreeMap::<_, Vec<End>>::new();
        for (end, port) in self.snapshot.endpoints().filter(|(_, port)| port.pkeys.is_some()) {
            let (wanted, held) = (rules.membership(end), port.key_for(key).map(Pkey::is_full));
            let difference = match (wanted, held) {
                (Some(_), None) => (FaultKind::MissingKey, "is missing from ports that the file puts in it"),
                (None, Some(_)) => (FaultKind::UnexpectedKey, "is held by ports that the file leaves out"),
                (Some(true), Some(false)) => {
                    (FaultKind::WrongMembership, "has limited members that the file makes full")
                }
                (Some(false), Some(true)) => {
                    (FaultKind::WrongMembership, "has full members that the file makes limited")
                }
                _ => continue,
            };
            differences.entry(difference).or_default().push(end);
        }
        for ((kind, what), ends) in differences {
            self.add_ports(kind, key, &ends, name, what);
        }
    }

    /// Adds one fault for all these ports, unless there are none. Partitions are alike if their ports are the same.
    fn add_ports(&mut self, kind: FaultKind, key: Pkey, ends: &[End], name: &str, what: &str) {
        if !ends.is_empty() {
            let what = format!("{what} ({}): {}", counted(ends.len(), "port"), self.snapshot.labels(ends));
            let likeness = Likeness::new(
                format!("partitions, each of which {what}; they are"),
                String::new(),
                name.into(),
            );
            self.add(self.fault(kind, Some(key), ends, format!("{name} {what}")), likeness);
        }
    }
}

/// A partition's member entries, indexed for finding the last one that covers a port.
struct Rules<'a> {
    snapshot: &'a Snapshot,
    last: HashMap<Member, (usize, bool)>,
}

impl<'a> Rules<'a> {
    fn new(snapshot: &'a Snapshot, members: &[(Member, bool)]) -> Self {
        let numbered =
            members.iter().enumerate().map(|(order, &(member, is_full))| (member, (order, is_full)));
        Self { snapshot, last: numbered.collect() }
    }

    /// Whether the port should be a full member, if it should be one at all.
    fn membership(&self, end: End) -> Option<bool> {
        let port = self.snapshot.port(end);
        let is_manager = self.snapshot.manager_lid.is_some_and(|lid| port.lids().contains(&lid));
        let names = [
            Some(Member::All),
            Some(Member::AllOf(self.snapshot.nodes[end.node].kind)),
            is_manager.then_some(Member::Manager),
            port.guid.map(Member::Port),
        ];
        names.iter().flatten().filter_map(|name| self.last.get(name)).max().map(|&(_, is_full)| is_full)
    }

    fn named_ports(&self) -> impl Iterator<Item = Guid> {
        let guid = |member: &Member| if let Member::Port(guid) = member { Some(*guid) } else { None };
        self.last.keys().filter_map(guid).collect::<BTreeSet<_>>().into_iter()
    }
}
