//! The listings of `ibnetdiscover`: a port on each line (`--ports`), or a node on each line (`--list`).

use std::collections::HashMap;

use super::{
    Damage, Parsed,
    lines::{self, Cursor, expected},
    topology::kind,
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
    let mut cursor = Cursor(line);
    kind(cursor.word()).is_some() && cursor.skip(":") && cursor.skip("0x")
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
    match kind(Cursor(line).word()) {
        Some(_) => Ok(true),
        None if lines::is_noise(line) => Ok(false),
        None => Err(Damage::at(number, lines::unexpected_line(line, format))),
    }
}

pub fn parse_ports<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let mut snapshot = Snapshot::default();
    let mut nodes = HashMap::new();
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
        let (end, node) = (End { node: *index, port: own.port }, &mut snapshot.nodes[*index]);
        node.port_count = node.port_count.max(own.port);
        node.ensure_port(own.port);
        let addressed = node.ensure_port(if is_switch { 0 } else { own.port });
        (addressed.guid, addressed.lid) = (Some(own.guid), Some(own.lid));

        let Some(peer) = peer else { continue };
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

/// Reads lines such as `Ca : 0x0002c90300f9bfa0 ports 1 devid 0x1003 vendid 0x2c9 "node1 HCA-1"`.
pub fn parse_nodes<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let mut snapshot = Snapshot::default();
    for (number, line) in lines {
        if is_record(number, line, "a list of nodes")? {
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
    let cursor = &mut Cursor(line);
    let kind = kind(cursor.word()).ok_or("the kind of node is missing")?;
    let (guid, port_count) = (Guid(field(cursor, ":")?), field(cursor, "ports")?);
    let (device_id, vendor_id) = (Some(field(cursor, "devid")?), Some(field(cursor, "vendid")?));
    let description = cursor.0.trim_start().strip_prefix('"').and_then(|rest| rest.rsplit_once('"'));
    let (description, _) = description.ok_or("the description in quotes is missing")?;
    Ok(Node { device_id, vendor_id, ..Node::new(kind, Some(guid), description, port_count) })
}
