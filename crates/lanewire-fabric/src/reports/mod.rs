//! Reports on a snapshot. Each displays as text for a terminal, and serializes as JSON.

mod check;
mod check_links;
mod check_partitions;
mod counters;
mod diff;
mod grouping;
mod map;
mod matching;
mod reach;
mod show;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use self::{
    check::{Check, Fault, FaultKind},
    diff::{Change, ChangeKind, Diff},
    reach::{Obstacle, Pair, Reach},
    show::View,
};
use crate::{End, Guid, Snapshot, Text};

/// A node, or one of its ports, that a report refers to.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Place {
    /// An index into [`Snapshot::nodes`].
    pub node: usize,
    /// The node's GUID.
    pub guid: Option<Guid>,
    /// The node's description.
    pub description: Text,
    /// The port's number, unless the whole node is meant.
    pub port: Option<u8>,
}

impl Snapshot {
    fn place(&self, end: End) -> Place {
        Place { port: Some(end.port), ..self.place_of_node(end.node) }
    }

    fn place_of_node(&self, node: usize) -> Place {
        Place {
            node,
            guid: self.nodes[node].guid,
            description: self.nodes[node].description.clone(),
            port: None,
        }
    }

    fn cable_label(&self, [a, b]: [End; 2]) -> String {
        format!("{} - {}", self.label(a), self.label(b))
    }
}

/// "1 link", "2 links".
fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 {
        ""
    } else if noun.ends_with("ch") {
        "es"
    } else {
        "s"
    };
    format!("{count} {noun}{ending}")
}

/// Formats an indented table with a header row.
fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    // One overlong description must not widen every row.
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(80)).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        cells.trim_end().to_owned()
    };
    crate::text::joined(rows.iter().map(line), "\n")
}
