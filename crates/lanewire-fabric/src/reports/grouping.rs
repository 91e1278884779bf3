//! Joining findings that are alike into one, so that the odd one stands out.

use std::collections::HashMap;

use super::counted;
use crate::{
    End, Snapshot,
    snapshot::{SHOWN, abbreviated_list},
};

/// The fewest findings about one family of nodes that are joined.
const SMALLEST_GROUP: usize = 3;

/// Findings that are alike except for their families are joined from this many on. Names without a pattern
/// would otherwise get a line each.
const SMALLEST_MIXED_GROUP: usize = 12;

/// What a finding may share with others of its kind.
#[derive(Clone, Debug, Default)]
pub(super) struct Likeness {
    /// What a group says after its count, such as "links run at 4x EDR".
    pub summary: String,
    /// The family of the nodes concerned, if that matters.
    pub family: String,
    /// What stands for this finding in a group's list.
    pub item: String,
}

impl Likeness {
    pub fn new(summary: impl Into<String>, family: String, item: String) -> Self {
        Self { summary: summary.into(), family, item }
    }
}

/// One or more findings of one kind.
pub(super) struct Group<K> {
    pub kind: K,
    /// The indexes of the findings.
    pub members: Vec<usize>,
    /// What is said of them together. `None` for a single finding.
    pub message: Option<String>,
}

/// Sorts findings into groups. Within a kind, single findings come first, and then ever larger groups.
pub(super) fn group<K: Copy + Ord + std::hash::Hash>(findings: &[(K, &Likeness)]) -> Vec<Group<K>> {
    let (mut groups, mut left) = (vec![], (0..findings.len()).collect::<Vec<_>>());
    for (by_family, smallest) in [(true, SMALLEST_GROUP), (false, SMALLEST_MIXED_GROUP)] {
        let mut alike = HashMap::<_, Vec<usize>>::new();
        for index in left.drain(..) {
            let (kind, likeness) = findings[index];
            let family = if by_family { &*likeness.family } else { "" };
            alike.entry((kind, &likeness.summary, family)).or_default().push(index);
        }
        for ((kind, summary, family), members) in alike {
            if members.len() < smallest {
                left.extend(members);
                continue;
            }
            let like = if family.is_empty() { String::new() } else { format!(" (all like {family})") };
            let items = abbreviated_list(members.iter().map(|&index| findings[index].1.item.clone()));
            groups.push(Group {
                kind,
                message: Some(format!("{} {summary}{like}: {items}", members.len())),
                members,
            });
        }
        left.sort_unstable();
    }
    groups.extend(left.into_iter().map(|index| Group {
        kind: findings[index].0,
        members: vec![index],
        message: None,
    }));
    groups.sort_by_key(|group| (group.kind, group.members.len(), group.members[0]));
    groups
}

/// The last line of a report that has `lines` lines for `findings` findings.
pub(super) fn total(lines: usize, findings: usize, noun: &str) -> String {
    match findings {
        0 => format!("no {noun}s"),
        _ if lines == findings => counted(findings, noun),
        _ => format!("{} in {}; --all lists each", counted(findings, noun), counted(lines, "line")),
    }
}

impl Snapshot {
    pub(super) fn family(&self, end: End) -> String {
        self.nodes[end.node].family()
    }

    /// The family of a cable's host, or those of both its ends if they are two switches or two hosts.
    pub(super) fn cable_family(&self, ends: [End; 2]) -> String {
        let is_named = |end: &&End| !self.is_switch(**end) || ends.iter().all(|&end| self.is_switch(end));
        let mut families: Vec<_> = ends.iter().filter(is_named).map(|&end| self.family(end)).collect();
        families.sort();
        families.join(" - ")
    }

    /// A short list of ports. In a long one, each large family is only counted, and comes last.
    pub(super) fn labels(&self, ends: &[End]) -> String {
        let mut families = HashMap::<_, Vec<End>>::new();
        ends.iter().for_each(|&end| families.entry(self.family(end)).or_default().push(end));
        if ends.len() <= SHOWN || families.len() == 1 {
            return abbreviated_list(ends.iter().map(|&end| self.label(end)));
        }
        let mut families: Vec<_> = families.into_iter().collect();
        families.sort_by_key(|(_, ends)| (ends.len(), ends[0]));
        let describe = |(family, ends): (String, Vec<End>)| match ends.len() {
            ..SMALLEST_GROUP => ends.iter().map(|&end| (self.label(end), 1)).collect(),
            count => vec![(format!("{count} ports like {family}"), count)],
        };
        let (items, counts): (Vec<_>, Vec<_>) = families.into_iter().flat_map(describe).take(SHOWN).unzip();
        match ends.len() - counts.iter().sum::<usize>() {
            0 => items.join(", "),
            more => format!("{} and {more} more", items.join(", ")),
        }
    }
}
