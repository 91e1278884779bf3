//! The snapshot's own format, which `docs/fabric.md` describes.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::{Damage, Parsed, lines};
use crate::{End, Link, Node, Snapshot, Text, Unanswered, text::quoted};

pub const FORMAT: &str = "lanewire-fabric";
/// Snapshots are stored, so every earlier version must stay readable.
pub const VERSION: u64 = 1;

/// The fields that identify the format, which can be read even if the rest cannot.
#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

/// A snapshot as it is stored, before validation.
#[derive(Deserialize)]
struct Stored {
    format: String,
    version: u64,
    taken: Option<u64>,
    manager_lid: Option<u16>,
    nodes: Vec<Node>,
    links: Vec<Link>,
    #[serde(default)]
    unanswered: Vec<Unanswered>,
    #[serde(default)]
    partial: bool,
    #[serde(default)]
    remarks: Vec<Text>,
}

/// Puts each node and link on a line of its own, for `grep` and for version control.
pub fn write(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    fn list(out: &mut impl Write, name: &str, items: &[impl Serialize]) -> io::Result<()> {
        write!(out, ",\n\"{name}\":[")?;
        for (index, item) in items.iter().enumerate() {
            out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut *out, item)?;
        }
        out.write_all(b"\n]")
    }
    let (taken, manager) = (serde_json::json!(snapshot.taken), serde_json::json!(snapshot.manager_lid));
    write!(out, r#"{{"format":"{FORMAT}","version":{VERSION},"taken":{taken},"manager_lid":{manager}"#)?;
    if snapshot.partial {
        out.write_all(br#","partial":true"#)?;
    }
    list(out, "nodes", &snapshot.nodes)?;
    list(out, "links", &snapshot.links)?;
    list(out, "unanswered", &snapshot.unanswered)?;
    if !snapshot.remarks.is_empty() {
        list(out, "remarks", &snapshot.remarks)?;
    }
    out.write_all(b"}\n")
}

pub fn is_start(line: &str) -> bool {
    line.starts_with("{\"") || line == "{" || line.starts_with("{ \"")
}

/// `text` starts on line `first_line` of its file.
pub fn parse(text: &str, first_line: usize) -> Parsed<Snapshot> {
    let mut input = serde_json::Deserializer::from_str(text).into_iter::<Stored>();
    let stored = match input.next().unwrap_or_else(|| serde_json::from_str(text)) {
        Ok(stored) => stored,
        Err(error) => {
            // A wrong format or version explains the failure better than the first unexpected field does.
            if let Ok(Header { format, version }) =
                Header::deserialize(&mut serde_json::Deserializer::from_str(text))
            {
                check_header(format.as_deref(), version.unwrap_or(VERSION), first_line)?;
            }
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            let cause = if error.is_eof() { "the snapshot is cut short" } else { cause };
            return Err(Damage::at(first_line + error.line().saturating_sub(1), Text::from(cause)));
        }
    };
    check_header(Some(&stored.format), stored.version, first_line)?;
    let (used, rest) = text.split_at(input.byte_offset());
    if let Some((number, line)) = lines::numbered(rest).find(|(_, line)| !lines::is_noise(line)) {
        let number = first_line + used.matches('\n').count() + number - 1;
        return Err(Damage::at(number, format!("{} follows the end of the snapshot", quoted(line))));
    }
    assemble(stored).map_err(|InvalidItem { field, index, cause }| {
        let is_name = |(at, _): &(usize, &str)| used[at + field.len()..].trim_start().starts_with(':');
        let found = used.match_indices(field).filter(is_name).nth(index);
        Damage { line: found.map(|(at, _)| first_line + used[..at].matches('\n').count()), cause }
    })
}

/// An invalid item of a list. `field` is a key that each item of that list has exactly once, so its
/// occurrence number `index` in the text gives the item's line.
struct InvalidItem {
    field: &'static str,
    index: usize,
    cause: String,
}

fn check_header(format: Option<&str>, version: u64, line: usize) -> Parsed<()> {
    if format != Some(FORMAT) {
        return Err(Damage::at(line, format!("this JSON is not a snapshot: its format is not \"{FORMAT}\"")));
    } else if !(1..=VERSION).contains(&version) {
        let remedy = if version > VERSION { "; a newer release wrote it" } else { "" };
        return Err(Damage::at(
            line,
            format!("the snapshot has version {version}, and this program reads {VERSION}{remedy}"),
        ));
    }
    Ok(())
}

fn assemble(
    Stored { taken, manager_lid, mut nodes, links, unanswered, partial, remarks, .. }: Stored,
) -> Result<Snapshot, InvalidItem> {
    const NODE: &str = "\"ports\"";
    const LINK: &str = "\"ends\"";
    const UNANSWERED: &str = "\"at\"";
    for (index, node) in nodes.iter_mut().enumerate() {
        node.ports.shrink_to_fit();
        if !node.ports.is_sorted_by(|a, b| a.number < b.number) {
            return Err(InvalidItem {
                field: NODE,
                index,
                cause: "this node repeats a port, or lists its ports out of order".into(),
            });
        } else if node.ports.iter().any(|port| port.lmc > 7) {
            return Err(InvalidItem { field: NODE, index, cause: "this node has an LMC above 7".into() });
        }
    }
    let check = |field, index, End { node, port }| match nodes.get(node).and_then(|node| node.port(port)) {
        Some(_) => Ok(()),
        None => Err(InvalidItem { field, index, cause: format!("there is no port {port} of node {node}") }),
    };
    for (index, link) in links.iter().enumerate() {
        link.ends.iter().try_for_each(|&end| check(LINK, index, end))?;
    }
    unanswered.iter().enumerate().try_for_each(|(index, query)| check(UNANSWERED, index, query.at))?;
    for (index, link) in links.iter().enumerate() {
        for End { node, port } in link.ends {
            if nodes[node].ensure_port(port).link.replace(index as u32).is_some() {
                return Err(InvalidItem {
                    field: LINK,
                    index,
                    cause: format!("port {port} of node {node} already has a cable"),
                });
            }
        }
    }
    Ok(Snapshot { taken, manager_lid, nodes, links, unanswered, partial, remarks, ..Snapshot::default() })
}
