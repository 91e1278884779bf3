//! The topology file: what `ibnetdiscover` prints by default, and what ibsim reads.

use std::collections::HashMap;

use super::{
    Damage, Parsed,
    lines::{self, Cursor, expected, to_number},
};
use crate::{
    End, Guid, Node, NodeKind, Snapshot,
    snapshot::{Address, Rate},
    text::quoted,
};

/// A cable as one of its ends lists it. The file lists each cable twice.
struct Cable<'a> {
    line: usize,
    from: End,
    peer: &'a str,
    peer_port: u8,
    peer_guid: Option<Guid>,
    rate: Rate,
}

/// The `name=value` lines above a node.
#[derive(Default)]
struct NodePreamble {
    line: Option<usize>,
    guid: Option<Guid>,
    port_guid: Option<Guid>,
    vendor_id: Option<u32>,
    device_id: Option<u16>,
}

#[derive(Default)]
struct Reader<'a> {
    snapshot: Snapshot,
    /// What the file calls each node.
    names: Vec<&'a str>,
    cables: Vec<Cable<'a>>,
    preamble: NodePreamble,
}

pub fn is_record(line: &str) -> bool {
    is_port(line) && line.contains('"') || heading(line).is_some() || setting(line).is_some()
}

fn is_port(line: &str) -> bool {
    let number = line.strip_prefix('[').and_then(|rest| rest.split(']').next());
    number.is_some_and(|number| number.bytes().all(|byte| byte.is_ascii_digit()))
}

fn heading(line: &str) -> Option<(NodeKind, Cursor<'_>)> {
    let (kind, rest) = leading_kind(line)?;
    let (count, _) = rest.split_once('"')?;
    let count = count.trim();
    (!count.is_empty() && count.bytes().all(|byte| byte.is_ascii_digit())).then_some((kind, Cursor(rest)))
}

/// The kind of node that a line starts with, and the rest. A terminal's log may have lost the tab between them.
pub fn leading_kind(line: &str) -> Option<(NodeKind, &str)> {
    let (word, rest) = line.split_at(line.find(|next: char| !next.is_ascii_alphabetic())?);
    Some((kind(word)?, rest))
}

pub fn kind(word: &str) -> Option<NodeKind> {
    let is_any = |words: [&str; 2]| words.iter().any(|other| word.eq_ignore_ascii_case(other));
    let kinds = [
        (["Switch", "SW"], NodeKind::Switch),
        (["Ca", "Hca"], NodeKind::Adapter),
        (["Rt", "Router"], NodeKind::Router),
    ];
    kinds.into_iter().find(|(words, _)| is_any(*words)).map(|(_, kind)| kind)
}

fn setting(line: &str) -> Option<(&str, &str)> {
    const NAMES: [&str; 8] =
        ["vendid", "devid", "sysimgguid", "switchguid", "caguid", "hcaguid", "rtguid", "routerguid"];
    let (name, value) = line.split_once('=')?;
    // Early versions wrote `switchguids` and `hcaguids`.
    let name = name.trim_end().trim_end_matches('s');
    Some((NAMES.into_iter().find(|known| known.eq_ignore_ascii_case(name))?, value.split('#').next()?.trim()))
}

/// The titles that `--grouping` adds.
fn is_title(line: &str) -> bool {
    ["Chassis ", "Non-Chassis Nodes", "Hostname:"].iter().any(|title| line.starts_with(title))
}

pub fn parse<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let mut reader = Reader::default();
    for (number, line) in lines {
        let outcome = if is_port(line) {
            reader.port(number, Cursor(line))
        } else if let Some((kind, cursor)) = heading(line) {
            reader.node(kind, cursor)
        } else if let Some((name, value)) = setting(line) {
            reader.preamble.line.get_or_insert(number);
            reader.setting(name, value)
        } else if line.starts_with("# Topology file: generated") {
            Err("a second topology starts here; keep one in a file".into())
        } else if is_title(line) || lines::is_noise(line) {
            Ok(())
        } else {
            Err(lines::unexpected_line(line, "a topology file"))
        };
        outcome.map_err(|cause| Damage::at(number, cause))?;
    }
    if let Some(line) = reader.preamble.line {
        return Err(Damage::at(
            line,
            "the node that starts here has no Switch, Ca or Rt line; is the file cut short?",
        ));
    }
    reader.join_cables()
}

fn guid(text: &str) -> Result<Guid, String> {
    text.trim().parse().map_err(|_| expected("a GUID", text))
}

/// A port as `[3]`, `[3][ext 7]` or `[1](2c90300f9bfa1)`.
fn port(cursor: &mut Cursor<'_>) -> Result<(u8, Option<Guid>), String> {
    let what = "a port number from 1 to 255";
    let number: std::num::NonZeroU8 = {
        let text = cursor.required("[", ']', "a port such as [1]")?;
        text.trim().parse().map_err(|_| expected(what, text))?
    };
    cursor.enclosed("[ext", ']')?;
    Ok((number.get(), cursor.enclosed("(", ')')?.map(guid).transpose()?))
}

/// The text after `#`. ibsim's files may have options such as `w=4` before it.
fn comment(cursor: Cursor<'_>) -> Result<&str, String> {
    let (before, comment) = cursor.0.split_once('#').unwrap_or((cursor.0, ""));
    match before.split_whitespace().find(|word| !word.contains('=')) {
        Some(word) => Err(expected("`#`", word)),
        None => Ok(comment.trim()),
    }
}

/// Splits a comment around its description, which may itself hold quotes.
pub fn around_description(comment: &str) -> Result<Option<(&str, &str, &str)>, String> {
    let Some((before, rest)) = comment.split_once('"') else { return Ok(None) };
    let (description, after) = rest.rsplit_once('"').ok_or("a description's closing `\"` is missing")?;
    Ok(Some((before, description, after)))
}

/// The LID and the LMC among some words.
pub fn address(words: &str) -> Result<(Option<u16>, Option<u8>), String> {
    let (mut cursor, mut lid, mut lmc) = (Cursor(words), None, None);
    loop {
        match cursor.word() {
            "lid" | "smalid" => lid = lid.or(Some(cursor.number("a LID")?)),
            "lmc" => match cursor.number("an LMC")? {
                value @ 0..=7 => lmc = Some(value),
                value => return Err(format!("an LMC is at most 7, not {value}")),
            },
            "" | "#" => return Ok((lid, lmc)),
            _ => {}
        }
    }
}

/// The first word such as `4xEDR`, `4x` or `?????`.
fn rate(words: &str) -> Result<Rate, String> {
    for word in words.split_whitespace().take_while(|word| *word != "#") {
        let digits = word.bytes().take_while(u8::is_ascii_digit).count();
        if let Some(speed) = word.strip_prefix("??") {
            return lines::rate("", speed);
        } else if digits > 0 && !word.starts_with('0') && word[digits..].starts_with(['x', 'X']) {
            return lines::rate(&word[..=digits], &word[digits + 1..]);
        }
    }
    Ok(Rate::default())
}

impl<'a> Reader<'a> {
    fn setting(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "vendid" => self.preamble.vendor_id = Some(to_number(value, "a vendor's number")?),
            "devid" => self.preamble.device_id = Some(to_number(value, "a device's number")?),
            "sysimgguid" => drop(guid(value)?),
            _ => {
                let at = value.find('(').unwrap_or(value.len());
                self.preamble.guid = Some(guid(&value[..at])?);
                self.preamble.port_guid = Cursor(&value[at..]).enclosed("(", ')')?.map(guid).transpose()?;
            }
        }
        Ok(())
    }

    fn node(&mut self, kind: NodeKind, mut cursor: Cursor<'a>) -> Result<(), String> {
        let count;
        (count, cursor.0) = cursor.0.split_at(cursor.0.find('"').unwrap_or(0));
        let port_count = to_number(count.trim(), "a count of ports up to 255")?;
        let name = cursor.required("\"", '"', "the node's name in quotes")?;
        let comment = comment(cursor)?;
        let (description, details) = match around_description(comment)? {
            Some((_, description, details)) => (description, details),
            // Early versions did not quote the description.
            None => {
                let marks = [" enhanced port ", " base port ", " port 0 ", " lid ", " smalid "];
                let end = marks.iter().filter_map(|mark| comment.find(mark)).min().unwrap_or(comment.len());
                (if end == 0 { name } else { &comment[..end] }, &comment[end..])
            }
        };
        let preamble = std::mem::take(&mut self.preamble);
        let in_name = match Address::parse(name) {
            Some(Address::Guid(guid)) => Some(guid),
            _ => None,
        };
        let mut node = Node::new(kind, preamble.guid.or(in_name), description, port_count);
        (node.vendor_id, node.device_id) = (preamble.vendor_id, preamble.device_id);
        if kind == NodeKind::Switch {
            let (own, (lid, lmc)) = (node.ensure_port(0), address(details)?);
            (own.guid, own.lid, own.lmc) = (preamble.port_guid.or(own.guid), lid, lmc.unwrap_or(0));
        }
        self.snapshot.nodes.push(node);
        self.names.push(name);
        Ok(())
    }

    fn port(&mut self, line: usize, mut cursor: Cursor<'a>) -> Result<(), String> {
        let node = self.snapshot.nodes.last_mut().filter(|_| self.preamble.line.is_none());
        let node = node.ok_or("this port has no Switch, Ca or Rt line above it")?;
        let (number, guid) = port(&mut cursor)?;
        if number > node.port_count {
            return Err(format!("port {number} is beyond the node's {} ports", node.port_count));
        } else if node.port(number).is_some() {
            return Err(format!("port {number} is listed twice"));
        }
        let peer = cursor.required("\"", '"', "the peer's name in quotes")?;
        let (peer_port, peer_guid) = port(&mut cursor)?;
        let comment = comment(cursor)?;
        let (before, _, after) = around_description(comment)?.unwrap_or((comment, "", comment));
        let is_switch = node.kind == NodeKind::Switch;
        let own = node.ensure_port(number);
        // A LID without an LMC is the peer's.
        if let (false, (lid, Some(lmc))) = (is_switch, address(before)?) {
            (own.lid, own.lmc) = (lid, lmc);
        }
        own.guid = guid.filter(|_| !is_switch);
        address(after)?;
        let from = End { node: self.names.len() - 1, port: number };
        self.cables.push(Cable { line, from, peer, peer_port, peer_guid, rate: rate(after)? });
        Ok(())
    }

    /// Pairs the two listings of each cable. Matching on both ends keeps apart nodes that share a GUID.
    fn join_cables(self) -> Parsed<Snapshot> {
        let Self { mut snapshot, names, cables, .. } = self;
        let mut waiting = HashMap::<_, &Cable<'_>>::new();
        for cable in &cables {
            let (here, there) = ((names[cable.from.node], cable.from.port), (cable.peer, cable.peer_port));
            if let Some(first) = waiting.remove(&(there, here)) {
                snapshot.connect([first.from, cable.from], first.rate.lower(cable.rate));
                for (end, guid) in [(first.from, cable.peer_guid), (cable.from, first.peer_guid)] {
                    if !snapshot.is_switch(end) {
                        let port = snapshot.port_mut(end);
                        port.guid = port.guid.or(guid);
                    }
                }
            } else if let Some(first) = waiting.insert((here, there), cable) {
                return Err(Damage::at(cable.line, format!("this cable is already on line {}", first.line)));
            }
        }
        let Some(unpaired) = waiting.into_values().min_by_key(|cable| cable.line) else {
            return Ok(snapshot);
        };
        let cause = match names.contains(&unpaired.peer) {
            true => {
                format!("port {} of {} does not list this cable", unpaired.peer_port, quoted(unpaired.peer))
            }
            false => format!("the node {} is never described; is the file cut short?", quoted(unpaired.peer)),
        };
        Err(Damage::at(unpaired.line, cause))
    }
}
