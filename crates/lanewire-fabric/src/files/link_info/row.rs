//! Single lines of `iblinkinfo`.

use crate::{
    Guid, NodeKind, PhysicalState, PortState, Speed,
    files::{
        lines::{self, Cursor, expected, to_number},
        topology,
    },
    snapshot::Rate,
    text::quoted,
};

/// The line above a node's ports: `Switch: 0x0002c90300f9bfa0 leaf1:` or `CA: node1 mlx5_0:`.
#[derive(Clone, Copy)]
pub struct Heading<'a> {
    pub kind: NodeKind,
    pub guid: Option<Guid>,
    pub name: &'a str,
}

/// One end of a cable.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Side<'a> {
    pub guid: Option<Guid>,
    pub name: &'a str,
    pub lid: u16,
    pub port: u8,
}

/// A port, and what is at the other end of its cable.
pub struct Row<'a> {
    /// Whether a heading must name the node. With `--line`, the row does.
    pub needs_heading: bool,
    pub own: Side<'a>,
    pub state: Option<PortState>,
    pub physical_state: Option<PhysicalState>,
    pub rate: Rate,
    pub peer: Option<Side<'a>>,
    /// The width or speed that both ends support, if the link runs below it.
    pub could_be: Rate,
}

pub fn heading(line: &str) -> Option<Heading<'_>> {
    let (kind, rest) = topology::leading_kind(line)?;
    let mut cursor = Cursor(rest.strip_suffix(':')?);
    // Early versions wrote no colon after `Switch`.
    let has_colon = cursor.skip(":");
    let guid = match kind {
        NodeKind::Switch => Some(cursor.word().strip_prefix("0x")?.parse().ok()?),
        _ if has_colon => None,
        _ => return None,
    };
    Some(Heading { kind, guid, name: cursor.0.trim() })
}

pub fn is_row(line: &str) -> bool {
    line.starts_with(|first: char| first.is_ascii_digit()) && line.contains("==(")
}

pub fn row(line: &str) -> Result<Row<'_>, String> {
    let (own, rest) = line.split_once("==(").ok_or("`==(` is missing")?;
    let (link, peer) = rest.split_once("==>").ok_or("`==>` is missing; is the line cut short?")?;
    let (rate_and_state, physical) =
        link.split_once('/').ok_or_else(|| expected("the port's states", link))?;
    let rate_and_state = rate_and_state.trim();
    let (rate, state) = rate_and_state.rsplit_once(char::is_whitespace).unwrap_or(("", rate_and_state));
    let state = lines::known(if state == "Initialize" { "init" } else { state_name(state) })?;
    let physical_state = lines::known(state_name(physical.split(')').next().unwrap_or("").trim()))?;
    // Early versions print a rate for a port that is down, where it means nothing.
    let rate = if state == Some(PortState::Down) { Rate::default() } else { active_rate(rate)? };

    let (needs_heading, own) = match around_name(own) {
        Some((guid, name, address)) => (false, Side { name, ..side(&[guid, address].concat())? }),
        None => (true, side(own)?),
    };
    let (address, name, remarks) = around_name(peer).ok_or("the peer's description in quotes is missing")?;
    let has_peer = address.contains(|next: char| next.is_ascii_digit());
    if has_peer && !remarks.contains(')') {
        return Err("the closing `( )` is missing; is the line cut short?".into());
    }
    let peer = has_peer.then(|| side(address)).transpose()?.map(|side| Side { name, ..side });
    let mut could_be = Rate::default();
    for remark in remarks.split("Could be").skip(1) {
        let word = Cursor(remark).word().trim_end_matches(')');
        could_be = could_be.higher(Rate { width: word.parse().ok(), speed: speed(word) });
    }
    Ok(Row { needs_heading, own, state, physical_state, rate, peer, could_be })
}

/// Empty for a code that `iblinkinfo` has no state for.
fn state_name(word: &str) -> &str {
    if word.starts_with('?') || word == "NoChange" { "" } else { word }
}

/// Splits text around its description, which may itself hold quotes.
fn around_name(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once('"')?;
    let (name, after) = rest.rsplit_once('"')?;
    Some((before, name.trim(), after))
}

/// Reads `0x0002c90300f9bfa1 12 1[  ]`, whose GUID is optional.
fn side(text: &str) -> Result<Side<'static>, String> {
    let fields =
        text.split_once('[').ok_or_else(|| expected("a LID and a port such as `12 1[  ]`", text.trim()))?;
    let mut cursor = Cursor(fields.0);
    let has_guid = cursor.0.trim_start().starts_with("0x");
    let guid = has_guid.then(|| cursor.number("a GUID")).transpose()?.map(Guid);
    let lid = cursor.number("a LID")?;
    match to_number(cursor.0.trim(), "a port number")? {
        0 => Err("no cable ends at port 0".into()),
        port => Ok(Side { guid, name: "", lid, port }),
    }
}

/// Reads `4X 25.78125 Gbps` or `4X 10.0 Gbps (FDR10)`. A width or speed may also be `undefined (7)`.
fn active_rate(text: &str) -> Result<Rate, String> {
    let mut cursor = Cursor(text);
    let width = match cursor.word() {
        "undefined" => cursor.enclosed("(", ')').map(|_| None)?,
        word => lines::known(word)?,
    };
    let speed = match cursor.word() {
        _ if text.contains("FDR10") => Some(Speed::Fdr10),
        "undefined" | "Extended" | "No" => None,
        word => Some(speed(word).ok_or_else(|| format!("{} Gbps is not a lane's speed", quoted(word)))?),
    };
    Ok(Rate { width, speed })
}

fn speed(gigabits: &str) -> Option<Speed> {
    use Speed::*;
    Some(match gigabits {
        "2.5" => Sdr,
        "5.0" => Ddr,
        "10.0" => Qdr,
        "FDR10" => Fdr10,
        "14.0625" => Fdr,
        "25.78125" => Edr,
        "53.125" => Hdr,
        "106.25" => Ndr,
        "212.5" => Xdr,
        _ => return None,
    })
}
