//! OpenSM's `partitions.conf`, read by OpenSM's rules.

use std::{collections::BTreeMap, path::Path};

use super::{
    Damage, Parsed,
    lines::{self, c_number},
    read_with, terminal,
};
use crate::{Guid, NodeKind, Pkey, Result, Text, text::quoted};

/// The partitions that an OpenSM configuration intends.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitions {
    pub(crate) by_key: BTreeMap<Pkey, Partition>,
    /// The number and the length of each line that is too long for OpenSM.
    pub(crate) long_lines: Vec<(usize, usize)>,
    warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Partition {
    pub name: Text,
    /// Members, and whether they are full ones. A later entry overrides an earlier one.
    pub members: Vec<(Member, bool)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Member {
    All,
    AllOf(NodeKind),
    Manager,
    Port(Guid),
}

/// A partition's definition that has not reached its closing `;` yet.
struct OpenDefinition {
    key: Pkey,
    is_full_by_default: bool,
}

type Outcome<T> = std::result::Result<T, String>;

impl Partitions {
    /// OpenSM reads this many bytes of a line, and takes the rest for a new line, even within a GUID or a comment.
    pub(crate) const LINE_LIMIT: usize = 4094;

    /// Reads a `partitions.conf`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        read_with(path.as_ref(), |text, bytes| {
            Ok(Self { warnings: warnings(text, bytes), ..Self::parse(text)? })
        })
    }

    /// What OpenSM may fail on in the way that this copy of the file was saved. It does not affect `check`.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn parse(text: &str) -> Parsed<Self> {
        // OpenSM makes this partition before it reads the file.
        let default = Partition {
            name: "Default".into(),
            members: vec![(Member::All, false), (Member::Manager, true)],
        };
        let text = terminal::without_codes(text);
        let lengths = (1..).zip(lines::split(&text).map(|line| line.trim_end().len()));
        let long_lines = lengths.filter(|(_, length)| *length > Self::LINE_LIMIT).collect();
        let mut partitions = Self { by_key: [(Pkey(0x7fff), default)].into(), long_lines, warnings: vec![] };
        let (mut open, mut is_empty) = (None, true);
        for (number, line) in lines::numbered(&text) {
            if open.is_none() && (terminal::is_prompt(line) || terminal::is_remark(line)) {
                continue;
            }
            for (index, part) in line.split('#').next().unwrap_or("").split(';').map(str::trim).enumerate() {
                if index > 0 {
                    open = None;
                }
                if !part.is_empty() {
                    is_empty = false;
                    partitions.read_part(part, &mut open).map_err(|cause| Damage::at(number, cause))?;
                }
            }
        }
        if is_empty { Err(Damage::overall("it defines no partition")) } else { Ok(partitions) }
    }

    fn read_part(&mut self, part: &str, open: &mut Option<OpenDefinition>) -> Outcome<()> {
        let (open, members) = match open {
            Some(open) => (open, part),
            None => {
                let missing = || format!("{} has no `:` between a partition and its members", quoted(part));
                let (heading, members) = part.split_once(':').ok_or_else(missing)?;
                (open.insert(self.define(heading)?), members)
            }
        };
        // A multicast group takes the rest of its line.
        for entry in members.split(',').take_while(|entry| assignment(entry).0 != "mgid") {
            if entry.contains(':') {
                return Err("a partition starts here, but the one before it has no closing `;`".into());
            }
            let (name, membership) = assignment(entry);
            if let Some(member) = member(name)? {
                let is_full = membership.map_or(Ok(open.is_full_by_default), is_full)?;
                self.by_key.entry(open.key).and_modify(|partition| partition.members.push((member, is_full)));
            }
        }
        Ok(())
    }

    fn define(&mut self, heading: &str) -> Outcome<OpenDefinition> {
        let mut fields = heading.split(',').map(assignment);
        let (name, key) = match fields.next().unwrap_or_default() {
            (key, None) if key.starts_with(|first: char| first.is_ascii_digit()) => ("", Some(key)),
            other => other,
        };
        let parse = |key| {
            c_number(key)
                .and_then(|key| u16::try_from(key).ok())
                .ok_or_else(|| lines::expected("a 16-bit key", key))
        };
        let key = match Pkey(key.map_or(Ok(0), parse)?).partition() {
            key if key.is_empty() => self.key_without_number(name)?,
            key => key,
        };
        self.by_key.entry(key).or_insert_with(|| Partition { name: name.into(), members: vec![] });
        let mut is_full_by_default = false;
        for (flag, value) in fields {
            if let (true, Some(value)) = (!flag.is_empty() && "defmember".starts_with(flag), value) {
                is_full_by_default = is_full(value)?;
            }
        }
        Ok(OpenDefinition { key, is_full_by_default })
    }

    /// The key of an earlier partition of this name, or else the lowest free one.
    fn key_without_number(&self, name: &str) -> Outcome<Pkey> {
        let named =
            self.by_key.iter().find(|(_, partition)| !name.is_empty() && partition.name.as_str() == name);
        let free = || {
            (1..).map(Pkey).zip(self.by_key.keys()).find(|(free, used)| free != *used).map(|(free, _)| free)
        };
        named.map(|(key, _)| *key).or_else(free).ok_or_else(|| "no partition key is left".into())
    }
}

fn warnings(text: &str, bytes: &[u8]) -> Vec<String> {
    // After a `;` with nothing before it, OpenSM reads on into what earlier lines have left in its buffer.
    let has_bare_end = |line: &str| {
        let mut parts = line.split('#').next().unwrap_or("").rsplit(';');
        parts.next();
        parts.any(|part| part.trim().is_empty())
    };
    let bare_end = lines::numbered(text).find(|(_, line)| has_bare_end(line));
    let causes = [
        encoding_rs::Encoding::for_bom(bytes).map(|_| "its byte order mark".into()),
        text.contains('\r').then(|| "its Windows line ends".into()),
        bare_end
            .map(|(number, _)| format!("the `;` on line {number}, which should follow a member on its line")),
    ];
    let warn = |cause: String| format!("OpenSM may reject the whole partitions file for {cause}");
    causes.into_iter().flatten().map(warn).collect()
}

fn assignment(text: &str) -> (&str, Option<&str>) {
    text.split_once('=').map_or((text.trim(), None), |(name, value)| (name.trim(), Some(value.trim())))
}

/// OpenSM accepts any prefix of a keyword.
fn member(name: &str) -> Outcome<Option<Member>> {
    let keywords = [
        ("NONE", None),
        ("ALL", Some(Member::All)),
        ("ALL_CAS", Some(Member::AllOf(NodeKind::Adapter))),
        ("ALL_SWITCHES", Some(Member::AllOf(NodeKind::Switch))),
        ("ALL_ROUTERS", Some(Member::AllOf(NodeKind::Router))),
        ("SELF", Some(Member::Manager)),
    ];
    match (keywords.into_iter().find(|(keyword, _)| keyword.starts_with(name)), c_number(name)) {
        (Some((_, member)), _) => Ok(member),
        (None, Some(guid @ 1..)) => Ok(Some(Member::Port(Guid(guid)))),
        _ => Err(lines::expected("a port's GUID or a keyword such as ALL", name)),
    }
}

fn is_full(word: &str) -> Outcome<bool> {
    match ["full", "both", "limited"].into_iter().find(|known| known.starts_with(word)) {
        Some(known) => Ok(known != "limited"),
        // OpenSM carries on with `limited`, which is seldom what a misspelling meant.
        None => Err(lines::expected("full, limited or both", word)),
    }
}
