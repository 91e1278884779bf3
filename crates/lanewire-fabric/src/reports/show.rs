//! A snapshot in summary, or one node or partition in full.

use std::{collections::BTreeMap, fmt};

use serde::{Serialize, Serializer, ser::SerializeMap};

use super::{Place, counted, table};
use crate::{
    End, Error, Link, NodeKind, Pkey, Port, Result, Snapshot, Speed, Width, files,
    text::{joined, or_dash},
};

/// All or part of a snapshot, to be displayed or serialized.
#[derive(Debug)]
pub struct View<'a> {
    snapshot: &'a Snapshot,
    subject: Subject,
}

#[derive(Debug)]
enum Subject {
    Everything,
    Nodes(Vec<usize>),
    Partition(Pkey, Vec<(End, Pkey)>),
}

impl Snapshot {
    /// The whole fabric. It displays as a summary, and serializes with every node and link.
    pub fn show(&self) -> View<'_> {
        View { snapshot: self, subject: Subject::Everything }
    }

    /// The node with this LID, GUID or description, or all the adapters of this host.
    pub fn show_node(&self, name: &str) -> Result<View<'_>> {
        let mut nodes: Vec<_> = self.find(name)?.into_iter().map(|(node, _)| node).collect();
        nodes.dedup();
        Ok(View { snapshot: self, subject: Subject::Nodes(nodes) })
    }

    /// The members of a partition. The key's top bit does not matter.
    pub fn show_partition(&self, pkey: Pkey) -> Result<View<'_>> {
        let (key, mut partitions) = (pkey.checked()?, self.partitions());
        match partitions.remove(&key) {
            Some(members) => Ok(View { snapshot: self, subject: Subject::Partition(key, members) }),
            None if !self.has_keys() => Err(Error::Question(
                "the file has no key tables; only `lanewire fabric scan` records them".into(),
            )),
            None => Err(Error::Question(format!(
                "no port holds {key}; the partitions are {}",
                joined(partitions.keys(), ", ")
            ))),
        }
    }
}

/// How many full and limited members a partition has.
#[derive(Serialize)]
struct MemberCounts {
    pkey: Pkey,
    full: usize,
    limited: usize,
}

fn count_members(pkey: Pkey, members: &[(End, Pkey)]) -> MemberCounts {
    let full = members.iter().filter(|(_, key)| key.is_full()).count();
    MemberCounts { pkey, full, limited: members.len() - full }
}

fn count_all_members(snapshot: &Snapshot) -> Vec<MemberCounts> {
    snapshot.partitions().iter().map(|(&pkey, members)| count_members(pkey, members)).collect()
}

impl fmt::Display for MemberCounts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "partition {}: {} full and {} limited members", self.pkey, self.full, self.limited)
    }
}

impl fmt::Display for View<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let snapshot = self.snapshot;
        match &self.subject {
            Subject::Everything => summary(snapshot, out),
            Subject::Nodes(nodes) => {
                out.write_str(&joined(nodes.iter().map(|&index| node(snapshot, index)), "\n\n"))
            }
            Subject::Partition(key, members) => {
                let row = |&(end, key): &(End, Pkey)| {
                    let port = snapshot.port(end);
                    [key.membership().into(), or_dash(port.lid), or_dash(port.guid), snapshot.label(end)]
                };
                write!(
                    out,
                    "{}\n{}",
                    count_members(*key, members),
                    table(["member", "LID", "port GUID", "port"], members.iter().map(row))
                )
            }
        }
    }
}

fn summary(snapshot: &Snapshot, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let count = |kind: &NodeKind| {
        counted(snapshot.nodes.iter().filter(|node| node.kind == *kind).count(), &kind.to_string())
    };
    write!(
        out,
        "{}, {}",
        joined(NodeKind::ALL.iter().map(count), ", "),
        counted(snapshot.links.len(), "link")
    )?;
    let mut rates = BTreeMap::<_, usize>::new();
    snapshot
        .links
        .iter()
        .for_each(|link| *rates.entry((link.rate().megabits(), link.rate())).or_default() += 1);
    for ((_, rate), count) in rates.into_iter().rev() {
        write!(out, "\n{} at {rate}", counted(count, "link"))?;
    }
    if let Some(lid) = snapshot.manager_lid {
        let manager = snapshot.endpoints().find(|(_, port)| port.lids().contains(&lid));
        write!(out, "\nsubnet manager: LID {lid}, {}", or_dash(manager.map(|(end, _)| snapshot.label(end))))?;
    }
    count_all_members(snapshot).iter().try_for_each(|counts| write!(out, "\n{counts}"))?;
    if !snapshot.has_keys() {
        out.write_str("\nno key tables")?;
    }
    if snapshot.has_counters() {
        let with_errors =
            snapshot.ports().filter_map(|(_, port)| port.errors.as_ref()?.nonzero().next()).count();
        write!(out, "\n{} with errors", counted(with_errors, "port"))?;
        if let unread @ 1.. = snapshot.ports_without_counters().len() {
            write!(out, ", and {unread} whose counters could not be read")?;
        }
    }
    snapshot.caveats().iter().try_for_each(|note| write!(out, "\nnote: {note}"))?;
    snapshot.unanswered_faults().iter().try_for_each(|fault| write!(out, "\nunanswered: {}", fault.message))
}

fn node(snapshot: &Snapshot, index: usize) -> String {
    let node = &snapshot.nodes[index];
    let row = |(end, port): (End, &Port)| {
        let link = snapshot.link_at(end);
        let keys = port.pkeys.as_ref().map(|_| joined(port.keys(), " "));
        let enforced = match (port.enforces_inbound, port.enforces_outbound) {
            (true, true) => ", enforced",
            (true, false) => ", enforced inbound",
            (false, true) => ", enforced outbound",
            (false, false) => "",
        };
        let lmc = if port.lmc == 0 { String::new() } else { format!(" (LMC {})", port.lmc) };
        [
            end.port.to_string(),
            or_dash(port.guid),
            or_dash(port.lid) + &lmc,
            or_dash(port.state),
            or_dash(port.physical_state),
            or_dash(link.map(Link::rate)),
            or_dash(port.enabled.map(|rates| rates.best())),
            or_dash(link.map(|link| snapshot.label(link.other(end)))),
            or_dash(keys) + enforced,
        ]
    };
    let heads = ["port", "GUID", "LID", "state", "physical", "rate", "allows", "peer", "keys"];
    let hexadecimal = |id: Option<u32>| or_dash(id.map(|id| format!("{id:#x}")));
    let errors = |port: &Port| {
        let counts = port.errors.as_ref()?.describe();
        (!counts.is_empty()).then(|| format!("\n  errors at port {}: {counts}", port.number))
    };
    format!(
        "{}: {}, GUID {}, vendor {}, device {}, {}\n{}{}",
        node.label(),
        node.kind,
        or_dash(node.guid),
        hexadecimal(node.vendor_id),
        hexadecimal(node.device_id.map(u32::from)),
        counted(node.port_count.into(), "port"),
        match node.ports.is_empty() {
            true => "  the file lists no ports".into(),
            false => table(heads, snapshot.ports_of(index).map(row)),
        },
        node.ports.iter().filter_map(errors).collect::<String>(),
    )
}

/// Serializes an iterator without collecting it, so that a large fabric is not held in memory twice.
struct Streamed<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Streamed<I> {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.collect_seq(self.0.clone())
    }
}

#[derive(Serialize)]
struct NamedLink {
    ends: [Place; 2],
    width: Option<Width>,
    speed: Option<Speed>,
}

#[derive(Serialize)]
struct Member {
    #[serde(flatten)]
    place: Place,
    lid: Option<u16>,
    full: bool,
}

impl Serialize for View<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        let (snapshot, mut map) = (self.snapshot, out.serialize_map(None)?);
        let named = |link: &Link| NamedLink {
            ends: link.ends.map(|end| snapshot.place(end)),
            width: link.width,
            speed: link.speed,
        };
        match &self.subject {
            // A snapshot with more fields, so that it can be read back as one.
            Subject::Everything => {
                map.serialize_entry("format", files::FORMAT)?;
                map.serialize_entry("version", &files::VERSION)?;
                map.serialize_entry("taken", &snapshot.taken)?;
                map.serialize_entry("manager_lid", &snapshot.manager_lid)?;
                map.serialize_entry("nodes", &snapshot.nodes)?;
                map.serialize_entry("links", &Streamed(snapshot.links.iter().map(named)))?;
                map.serialize_entry("unanswered", &snapshot.unanswered)?;
                if snapshot.partial {
                    map.serialize_entry("partial", &true)?;
                }
                if !snapshot.remarks.is_empty() {
                    map.serialize_entry("remarks", &snapshot.remarks)?;
                }
                map.serialize_entry("partitions", &count_all_members(snapshot))?;
            }
            Subject::Nodes(nodes) => {
                let touches =
                    |link: &&Link| link.ends.iter().any(|end| nodes.binary_search(&end.node).is_ok());
                map.serialize_entry("nodes", &Streamed(nodes.iter().map(|&node| &snapshot.nodes[node])))?;
                map.serialize_entry("links", &Streamed(snapshot.links.iter().filter(touches).map(named)))?;
            }
            Subject::Partition(key, members) => {
                let member = |&(end, key): &(End, Pkey)| Member {
                    place: snapshot.place(end),
                    lid: snapshot.port(end).lid,
                    full: key.is_full(),
                };
                map.serialize_entry("pkey", key)?;
                map.serialize_entry("members", &Streamed(members.iter().map(member)))?;
            }
        }
        map.end()
    }
}
