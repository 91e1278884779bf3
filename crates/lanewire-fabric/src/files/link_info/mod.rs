//! The output of `iblinkinfo`: a port on each line, under a heading for its node or, with `--line`, without.
//!
//! Options such as `--switches-only`, `--down` and `--port-guid` leave nodes out. A node that is only named as
//! a peer is added from those mentions, and the snapshot is then partial.

mod row;

use std::collections::{HashMap, HashSet};

use self::row::{Heading, Row, Side};
use super::{Damage, Parsed, lines};
use crate::{End, Guid, Node, NodeKind, PortState, Snapshot, text::quoted};

pub fn is_record(line: &str) -> bool {
    row::is_row(line) || row::heading(line).is_some()
}

/// A row, with the number of its line, and its heading with the number of that.
struct Listed<'a> {
    line: usize,
    heading: Option<(usize, Heading<'a>)>,
    row: Row<'a>,
}

/// What all mentions of one switch, or of one port of an adapter, have in common.
type Agent<'a> = (Option<Guid>, &'a str, u16);

fn agent<'a>(side: &Side<'a>) -> Agent<'a> {
    (side.guid, side.name, side.lid)
}

impl<'a> Listed<'a> {
    /// This port as its peer's row names it. Under headings, rows have no GUID of the peer.
    fn as_peer(&self) -> Side<'a> {
        Side { guid: self.row.own.guid.filter(|_| self.heading.is_none()), ..self.row.own }
    }
}

pub fn parse<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Snapshot> {
    let rows = read_rows(lines)?;
    let mut builder = Builder { switches: evident_switches(&rows), ..Builder::default() };
    let mut waiting = HashMap::<_, (&Listed<'_>, End)>::new();
    let mut seen = HashMap::new();
    for listed in &rows {
        let end = builder.add_row(listed)?;
        let Some(peer) = listed.row.peer else { continue };
        if let Some(first) = seen.insert((listed.as_peer(), peer), listed) {
            let cause = match first.row.own == listed.row.own {
                true => lines::listed_again(first.line),
                false => format!(
                    "this cable has the same names and LIDs as that on line {}; `iblinkinfo --line` tells them apart",
                    first.line
                ),
            };
            return Err(Damage::at(listed.line, cause));
        }
        match waiting.remove(&(peer, listed.as_peer())) {
            Some((first, first_end)) => builder.connect([first_end, end], &first.row, &listed.row),
            None => drop(waiting.insert((listed.as_peer(), peer), (listed, end))),
        }
    }
    let mut unpaired: Vec<_> =
        waiting.into_iter().map(|((_, peer), (listed, end))| (listed, end, peer)).collect();
    unpaired.sort_by_key(|(listed, ..)| listed.line);
    let described: HashSet<_> = rows.iter().map(|listed| agent(&listed.as_peer())).collect();
    if let Some((listed, _, peer)) = unpaired.iter().find(|(.., peer)| described.contains(&agent(peer))) {
        let cause = format!(
            "port {} of {} does not list this cable; is the file cut short?",
            peer.port,
            quoted(peer.name)
        );
        return Err(Damage::at(listed.line, cause));
    }
    builder.snapshot.partial =
        !unpaired.is_empty() || rows.iter().all(|listed| listed.row.state == Some(PortState::Down));
    builder.add_peers(&unpaired)?;
    Ok(builder.snapshot)
}

fn read_rows<'a>(lines: impl Iterator<Item = (usize, &'a str)>) -> Parsed<Vec<Listed<'a>>> {
    let (mut rows, mut heading) = (Vec::<Listed<'_>>::new(), None);
    let check_has_ports = |heading: Option<(usize, _)>, rows: &[Listed<'_>]| match heading {
        Some((line, _)) if rows.last().is_none_or(|last| last.line < line) => {
            Err(Damage::at(line, "this node has no ports; is the file cut short?"))
        }
        _ => Ok(()),
    };
    for (line, text) in lines {
        if row::is_row(text) {
            let mut row = row::row(text).map_err(|cause| Damage::at(line, cause))?;
            let heading = heading.filter(|_| row.needs_heading);
            match heading {
                // Only the rows of an adapter or a router start with a GUID.
                Some((_, Heading { guid, name, .. })) if guid.is_some() != row.own.guid.is_some() => {
                    row.own = Side { guid: guid.or(row.own.guid), name, ..row.own };
                }
                _ if row.needs_heading => {
                    return Err(Damage::at(line, "this port has no Switch, CA or Router line above it"));
                }
                _ => {}
            }
            rows.push(Listed { line, heading, row });
        } else if let Some(next) = row::heading(text) {
            check_has_ports(heading.replace((line, next)), &rows)?;
        } else if !lines::is_noise(text) {
            return Err(Damage::at(line, lines::unexpected_line(text, "iblinkinfo's output")));
        }
    }
    check_has_ports(heading, &rows).map(|()| rows)
}

/// The switches among nodes that have no heading. A switch has one address for several ports, and only a switch
/// lists ports that are down.
fn evident_switches<'a>(rows: &[Listed<'a>]) -> HashSet<Agent<'a>> {
    const MOST_ADAPTER_PORTS: u8 = 4;
    let (mut switches, mut first_ports) = (HashSet::new(), HashMap::new());
    for listed in rows {
        let is_down = listed.row.state == Some(PortState::Down);
        for side in [listed.as_peer()].iter().chain(&listed.row.peer) {
            let has_address = side.guid.is_some() || side.lid != 0;
            let has_several =
                has_address && *first_ports.entry(agent(side)).or_insert(side.port) != side.port;
            if has_several || is_down || side.port > MOST_ADAPTER_PORTS || side.name.starts_with("MF0;") {
                switches.insert(agent(side));
            }
        }
    }
    switches
}

/// What tells that two ports belong to one node.
#[derive(PartialEq, Eq, Hash)]
enum Owner<'a> {
    /// The line of a heading.
    Heading(usize),
    Switch(Agent<'a>),
    /// The base from which an adapter's port GUIDs count up, and its description.
    Adapter(Option<u64>, &'a str),
}

#[derive(Default)]
struct Builder<'a> {
    snapshot: Snapshot,
    switches: HashSet<Agent<'a>>,
    nodes: HashMap<Owner<'a>, usize>,
}

impl<'a> Builder<'a> {
    fn add_row(&mut self, Listed { line, heading, row }: &Listed<'a>) -> Parsed<End> {
        let (kind, owner) = match heading {
            Some((line, heading)) => (heading.kind, Owner::Heading(*line)),
            None => owner(&row.own, self.switches.contains(&agent(&row.own))),
        };
        let end = self.add_port(kind, owner, &row.own).map_err(|cause| Damage::at(*line, cause))?;
        let port = self.snapshot.port_mut(end);
        (port.state, port.physical_state) = (row.state, row.physical_state);
        Ok(end)
    }

    fn add_port(&mut self, kind: NodeKind, owner: Owner<'a>, side: &Side<'a>) -> Result<End, String> {
        let (is_switch, has_heading) = (kind == NodeKind::Switch, matches!(owner, Owner::Heading(_)));
        let (nodes, index) = (&mut self.snapshot.nodes, self.nodes.entry(owner).or_insert(usize::MAX));
        let known = nodes.get(*index);
        let is_repeated = known.is_some_and(|node| node.port(side.port).is_some());
        let has_other_lid = known.and_then(|node| node.port(0)).is_some_and(|own| own.lid != Some(side.lid));
        if has_heading && (is_repeated || has_other_lid) {
            return Err(format!("port {} is listed twice, or the line of its node is missing", side.port));
        } else if known.is_none() || is_repeated {
            *index = nodes.len();
            nodes.push(Node::new(kind, side.guid.filter(|_| is_switch), side.name, 0));
        }
        nodes[*index].add_listed_port(side.port, side.guid, side.lid);
        Ok(End { node: *index, port: side.port })
    }

    fn connect(&mut self, ends: [End; 2], first: &Row<'_>, second: &Row<'_>) {
        let rate = first.rate.agreed_with(second.rate);
        self.snapshot.connect(ends, rate);
        let best = rate.higher(first.could_be).higher(second.could_be);
        for end in ends.into_iter().filter(|_| best != rate) {
            self.snapshot.port_mut(end).supported = Some(best.into());
        }
    }

    /// Adds the nodes that have no rows of their own.
    fn add_peers(&mut self, unpaired: &[(&Listed<'a>, End, Side<'a>)]) -> Parsed<()> {
        // Adapters that share a description and have no GUID cannot be joined into nodes with several ports.
        let mut mentions = HashMap::<_, usize>::new();
        unpaired.iter().for_each(|(.., peer)| *mentions.entry((peer.name, peer.port)).or_default() += 1);
        for (listed, end, peer) in unpaired {
            let is_switch = self.switches.contains(&agent(peer)) || !self.snapshot.is_switch(*end);
            let (kind, owner) = owner(peer, is_switch);
            let is_shared = !is_switch && peer.guid.is_none() && mentions[&(peer.name, peer.port)] > 1;
            let owner = if is_shared { Owner::Heading(listed.line) } else { owner };
            let other = self.add_port(kind, owner, peer).map_err(|cause| Damage::at(listed.line, cause))?;
            self.connect([*end, other], &listed.row, &listed.row);
        }
        Ok(())
    }
}

fn owner<'a>(side: &Side<'a>, is_switch: bool) -> (NodeKind, Owner<'a>) {
    let base = side.guid.map(|guid| guid.0.wrapping_sub(side.port.into()));
    match is_switch {
        true => (NodeKind::Switch, Owner::Switch(agent(side))),
        false => (NodeKind::Adapter, Owner::Adapter(base, side.name)),
    }
}
