//! The listings of `ibnetdiscover`: a port on each line (`--ports`), or a node on each line (`--list`).
//! `ibhosts`, `ibswitches`, `ibrouters` and `ibnodes` print nodes in nearly the same way.

use std::collections::{HashMap, HashSet};

use super::{
    Damage, Parsed,
    lines::{self, Cursor, expected},
    topology::{address, around_description, kind, leading_kind},
};
use crate::{End, Guid, Node, NodeKind, Snapshot, snapshot::Rate};

/// One end of a line: `CA 8 1 0x0000000000100011`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PortFields {
    kind: NodeKind,
    lid: u16,
    port: u8,
    guid: Guid,
}

/// One line of `ibnetdiscover --ports`.
struct Row<'a> {
    own: PortFields,
    description: &'a str,
    rate: Rate,
    peer: Option<PortFields>,
}

pub fn is_port(line: &str) -> bool {
    port_fields(&mut Cursor(line)).is_ok()
}

pub fn is_node(line: &str) -> bool {
    leading_kind(line).is_some_and(|(_, rest)| {
        let mut cursor = Cursor(rest);
        cursor.skip(":") && cursor.skip("0x") && !line.ends_with(':')
    })
}

fn port_fields(cursor: &mut Cursor<'_>) -> Result<PortFields, String> {
    let word = cursor.word();
    Ok(PortFields {
        kind: kind(word).ok_or_else(|| expected("CA, SW or RT", word))?,
        lid: cursor.number("a LID")?,
        port: cursor.number::<u8>("a port number").and_then(|port| match port {
            0 => Err("no cable ends at port 0".into()),
            port => Ok(port),
        })?,
        guid: Guid(cursor.number("a GUID")?),
    })
}

fn row(line: &str) -> Result<Row<'_>, String> {
    let (fields, names) = line.split_once('\'').ok_or("the description in quotes is missing")?;
    let (names, _) = names.rsplit_once('\'').ok_or("a description's closing `'` is missing")?;
    let mut cursor = Cursor(fields);
    let own = port_fields(&mut cursor)?;
    let rate = lines::rate(cursor.word(), cursor.word())?;
    if !cursor.skip("-") {
        return match cursor.word() {
            "" => Ok(Row { own, description: names, rate, peer: None }),
            word => Err(expected("`-`", word)),
        };
    }
    let peer = port_fields(&mut cursor)?;
    let (description, _) = names.split_once("' - '").ok_or("the peer's description is missing")?;
    Ok(Row { own, description, rate, peer: Some(peer) })
}

/// True for a line that starts as a record does, and false for noise. Any other line is an error.
fn is_record(number: usize, line: &str, format: &str) -> Parsed<bool> {
    match leading_kind(line) {
        _ if !is_node(line) && !is_port(line) && lines::is_noise(line) => Ok(false),
        Some(_) => Ok(true),
        None => Err(Damage::at(number, lines::unexpected_line(line, format))),
    }
}

pub fn parse_ports<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let mut snapshot = Snapshot::default();
    let (mut nodes, mut seen) = (HashMap::new(), HashMap::new());
    let mut waiting = HashMap::<_, (usize, End, Rate)>::new();
    for (number, line) in lines {
        if !is_record(number, line, "a port listing")? {
            continue;
        }
        let Row { own, description, rate, peer } = row(line).map_err(|cause| Damage::at(number, cause))?;
        let is_switch = own.kind == NodeKind::Switch;
        // The listing has no node GUIDs. An adapter's port GUIDs count up from a base, which identifies it.
        let base = if is_switch { own.guid.0 } else { own.guid.0.wrapping_sub(own.port.into()) };
        let index = nodes.entry((own.kind, base, description)).or_insert(usize::MAX);
        if snapshot.nodes.get(*index).is_none_or(|node| node.port(own.port).is_some()) {
            *index = snapshot.nodes.len();
            snapshot.nodes.push(Node::new(own.kind, is_switch.then_some(own.guid), description, 0));
        }
        let end = End { node: *index, port: own.port };
        snapshot.nodes[*index].add_listed_port(own.port, Some(own.guid), own.lid);

        let Some(peer) = peer else { continue };
        if let Some(first) = seen.insert((own, peer), number) {
            return Err(Damage::at(number, lines::listed_again(first)));
        }
        let (here, there) = ((own.guid, own.port), (peer.guid, peer.port));
        if let Some((_, first, first_rate)) = waiting.remove(&(there, here)) {
            snapshot.connect([first, end], rate.lower(first_rate));
        } else if let Some((first, ..)) = waiting.insert((here, there), (number, end, rate)) {
            return Err(Damage::at(number, format!("this cable is already on line {first}")));
        }
    }
    match waiting.into_iter().min_by_key(|(_, (line, ..))| *line) {
        None => Ok(snapshot),
        Some(((_, (guid, port)), (line, ..))) => Err(Damage::at(
            line,
            format!("port {port} of {guid} does not list this cable; is the file cut short?"),
        )),
    }
}

/// Reads lines such as `Ca : 0x0002c90300f9bfa0 ports 1 devid 0x1003 vendid 0x2c9 "node1 HCA-1"`, or
/// `Switch : 0x0002c90300f9bfa0 ports 36 "leaf1" base port 0 lid 1 lmc 0`.
pub fn parse_nodes<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let (mut snapshot, mut seen) = (Snapshot::default(), HashSet::new());
    for (number, line) in lines {
        // A log may show a node twice, as after `ibhosts` and `ibnodes`.
        if is_record(number, line, "a list of nodes")? && seen.insert(line) {
            snapshot.nodes.push(node(line).map_err(|cause| Damage::at(number, cause))?);
        }
    }
    Ok(snapshot)
}

fn node(line: &str) -> Result<Node, String> {
    fn field<T: TryFrom<u64>>(cursor: &mut Cursor<'_>, label: &str) -> Result<T, String> {
        match cursor.word() {
            word if word == label => cursor.number(&format!("a number after `{label}`")),
            word => Err(expected(&format!("`{label}`"), word)),
        }
    }
    let (kind, rest) = leading_kind(line).ok_or("the kind of node is missing")?;
    let (fields, description, details) =
        around_description(rest)?.ok_or("the description in quotes is missing")?;
    let cursor = &mut Cursor(fields);
    if !cursor.skip(":") {
        return Err(expected("`:`", cursor.word()));
    }
    let (guid, port_count) = (Guid(cursor.number("a GUID")?), field(cursor, "ports")?);
    let mut node = Node::new(kind, Some(guid), description, port_count);
    if !cursor.0.trim().is_empty() {
        (node.device_id, node.vendor_id) = (Some(field(cursor, "devid")?), Some(field(cursor, "vendid")?));
    }
    if kind == NodeKind::Switch {
        let (own, (lid, lmc)) = (node.ensure_port(0), address(details)?);
        (own.lid, own.lmc) = (lid, lmc.unwrap_or(0));
    }
    Ok(node)
}
