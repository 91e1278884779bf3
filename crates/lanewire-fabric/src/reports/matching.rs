//! Recognising the nodes of one snapshot in another.

use std::collections::HashMap;

use crate::{Guid, Node, Snapshot};

/// A key by which a node is recognised in the other snapshot.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Named(Guid, &'a str),
    Node(Guid),
    Port(Guid),
    /// A description, perhaps with a LID, and whether the node in the new snapshot has any GUID.
    Description(&'a str, Option<u16>, bool),
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Old,
    New,
}

/// Finds each old node's index in the new snapshot, by the most reliable key first. Several keys are needed
/// because a GUID may be duplicated, and a listing may have only node GUIDs, only port GUIDs or none.
pub(super) fn successors(old: &Snapshot, new: &Snapshot) -> Vec<Option<usize>> {
    let rounds: [fn(&Node, Side) -> Vec<Identity<'_>>; 6] = [
        |node, _| node.guid.map(|guid| Identity::Named(guid, name(node))).into_iter().collect(),
        |node, _| node.guid.map(Identity::Node).into_iter().collect(),
        |node, _| node.ports.iter().filter_map(|port| port.guid).map(Identity::Port).collect(),
        |node, _| node.likely_guids().into_iter().map(|guid| Identity::Named(guid, name(node))).collect(),
        |node, side| {
            let lids = node.ports.iter().filter_map(|port| port.lid);
            lids.flat_map(|lid| descriptions(node, Some(lid), side)).collect()
        },
        |node, side| descriptions(node, None, side),
    ];
    let (mut successors, mut is_taken) = (vec![None; old.nodes.len()], vec![false; new.nodes.len()]);
    for identities in rounds {
        let mut free = HashMap::<_, Vec<usize>>::new();
        for (index, node) in new.nodes.iter().enumerate().rev().filter(|(index, _)| !is_taken[*index]) {
            identities(node, Side::New)
                .into_iter()
                .for_each(|identity| free.entry(identity).or_default().push(index));
        }
        for (node, successor) in
            old.nodes.iter().zip(&mut successors).filter(|(_, successor)| successor.is_none())
        {
            let mut candidates =
                identities(node, Side::Old).into_iter().filter_map(|identity| free.get_mut(&identity)?.pop());
            *successor = candidates.find(|&index| !is_taken[index]).inspect(|&index| is_taken[index] = true);
        }
    }
    successors
}

/// `iblinkinfo` pads descriptions, so spaces around one do not count.
pub(super) fn name(node: &Node) -> &str {
    node.description.as_str().trim()
}

/// Keys that match two nodes with one description, unless both have GUIDs.
fn descriptions(node: &Node, lid: Option<u16>, side: Side) -> Vec<Identity<'_>> {
    let has_guid = !node.likely_guids().is_empty();
    let key = |new_has_guid| Identity::Description(name(node), lid, new_has_guid);
    match side {
        Side::New => vec![key(has_guid)],
        Side::Old if has_guid => vec![key(false)],
        Side::Old => vec![key(false), key(true)],
    }
}
