//! The node-name map of infiniband-diags and OpenSM, which names nodes by their GUIDs.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use super::{Damage, Parsed, lines, read_with, terminal};
use crate::{Guid, Result, Snapshot, Text};

/// Names for nodes, from a file with lines such as `0x0002c90300f9bfa0 "leaf1"`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeNames(HashMap<Guid, Text>);

impl NodeNames {
    /// Reads a node-name map.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_with(path.as_ref(), |text, _| Self::parse(text))
    }

    pub(crate) fn parse(text: &str) -> Parsed<Self> {
        const QUOTES: [char; 3] = ['"', '“', '”'];
        let (text, mut names) = (terminal::without_codes(text), HashMap::new());
        // A map with only comments is valid: distributions install one.
        if text.trim().is_empty() {
            return Err(Damage::overall("it is empty"));
        }
        for (number, line) in lines::numbered(&text) {
            if !line.starts_with(|first: char| first.is_ascii_digit()) && lines::is_noise(line) {
                continue;
            }
            let end = line.find(|next: char| next.is_whitespace() || next == '#' || QUOTES.contains(&next));
            let (word, rest) = line.split_at(end.unwrap_or(line.len()));
            // Sixteen digits are a GUID that lacks its `0x`, and would be misread as octal or decimal.
            let guid = lines::c_number(word).filter(|_| word.len() != 16 || word.contains(['x', 'X']));
            let guid = guid.ok_or_else(|| {
                Damage::at(number, lines::expected("a node's GUID such as 0x0002c90300f9bfa0", word))
            })?;
            let rest = rest.split('#').next().unwrap_or("").trim_start();
            let name = rest.strip_prefix(QUOTES).unwrap_or(rest).split(QUOTES).next().unwrap_or("").trim();
            // As in infiniband-diags, a line without a name is ignored, and a GUID keeps its first name.
            if !name.is_empty() {
                names.entry(Guid(guid)).or_insert_with(|| name.into());
            }
        }
        Ok(Self(names))
    }
}

impl Snapshot {
    /// Replaces the descriptions of the nodes that the map names.
    pub fn rename(&mut self, names: &NodeNames) {
        if names.0.is_empty() {
            return;
        }
        self.shared_names = Default::default();
        let of_ports: HashSet<_> = self.ports().filter_map(|(_, port)| port.guid).collect();
        for node in &mut self.nodes {
            let is_own = |guid: &Guid| {
                node.guid.is_some()
                    || !of_ports.contains(guid)
                    || node.ports.iter().any(|port| port.guid == Some(*guid))
            };
            let name =
                node.likely_guids().iter().filter(|guid| is_own(guid)).find_map(|guid| names.0.get(guid));
            if let Some(name) = name {
                node.description = name.clone();
            }
        }
    }
}
