//! Links that are slower or narrower than they could be.

use std::collections::HashMap;

use super::{
    check::{Checker, FaultKind},
    counted,
    grouping::Likeness,
};
use crate::{
    End, Link, Node, NodeKind, Snapshot,
    snapshot::{Rate, Rates, abbreviated_list},
};

impl Checker<'_> {
    pub fn links(&mut self) {
        let snapshot = self.snapshot;
        let observed = observed_rates(snapshot);
        let (mut lacks_limits, mut below_support) = (false, vec![]);
        for link in &snapshot.links {
            let rate = link.rate();

            let allowed = allowed(snapshot, link);
            lacks_limits |= allowed.is_none();
            let falls_short = |of: &Rate| is_below(rate, *of);
            let usual = observed[link.ends[0].node].lower(observed[link.ends[1].node]);
            // If only one end supports less than similar ports, it is just older hardware. If both do, the
            // link itself is the likely cause.
            let supported =
                link.ends.map(|end| snapshot.port(end).supported.map(Rates::best).unwrap_or_default());
            let is_set_lower = allowed.is_some() && !supported.iter().all(|rate| is_below(*rate, usual));
            let usual = if is_set_lower { usual.lower(supported[0]).lower(supported[1]) } else { usual };
            // `iblinkinfo` tells what both ends support, but not what they have enabled. A rate that no link of
            // either node reaches is taken for one that is not meant to be used.
            let both_support =
                Some(supported[0].lower(supported[1])).filter(|rate| allowed.is_none() && falls_short(rate));
            let reached = observed[link.ends[0].node].higher(observed[link.ends[1].node]);
            let possible = both_support.map(|rate| rate.lower(reached)).filter(falls_short);
            let (best, evidence) = match (allowed.filter(falls_short), possible) {
                (Some(allowed), _) => (allowed, format!("both ends allow {allowed}")),
                (_, Some(possible)) => (possible, format!("both ends support {possible}")),
                _ if !falls_short(&usual) => {
                    below_support.extend(both_support.map(|best| (link, best)));
                    continue;
                }
                _ if is_set_lower => {
                    (usual, format!("both ends support {usual}; a port is set to allow less"))
                }
                _ => (usual, format!("other links show that both ends can do {usual}")),
            };
            let kind = if rate.is_narrower_than(best) { FaultKind::NarrowLink } else { FaultKind::SlowLink };
            let (cable, what) = (snapshot.cable_label(link.ends), format!("at {rate}, but {evidence}"));
            let fault = self.fault(kind, None, &link.ends, format!("{cable} runs {what}"));
            self.add(
                fault,
                Likeness::new(format!("links run {what}"), snapshot.cable_family(link.ends), cable),
            );
        }
        if !below_support.is_empty() {
            let describe =
                |(link, best): &(&Link, Rate)| format!("{} ({best})", snapshot.cable_label(link.ends));
            self.notes.push(format!(
                "both ends of {} support a rate that no link of theirs reaches: {}",
                counted(below_support.len(), "link"),
                abbreviated_list(below_support.iter().map(describe))
            ));
        }
        if snapshot.is_node_list() {
            self.notes.push("the file lists no cables".into());
        } else if lacks_limits {
            self.notes
                .push("links whose ports' limits are not in the file were compared with other links".into());
        }
    }
}

fn is_below(rate: Rate, other: Rate) -> bool {
    rate.is_narrower_than(other) || rate.is_slower_than(other)
}

/// The best rate that both ends support and have enabled.
fn allowed(snapshot: &Snapshot, link: &Link) -> Option<Rate> {
    let [a, b] =
        link.ends.map(|end| snapshot.port(end)).map(|port| Some(port.enabled?.shared_with(port.supported?)));
    Some(a?.shared_with(b?).best())
}

/// The rate that each node is known to reach: that of its best link or, for an adapter, the commonest rate of
/// its model if that is higher. The commonest rate within its family counts too, so that many hosts that are
/// slow by design do not hide a slow one of another role.
fn observed_rates(snapshot: &Snapshot) -> Vec<Rate> {
    let families: Vec<_> = snapshot.nodes.iter().map(Node::family).collect();
    let classes = |index: usize| {
        let node = &snapshot.nodes[index];
        [None, Some(&families[index])].map(|family| (node.kind, node.vendor_id, node.device_id, family))
    };
    let mut observed = vec![Rate::default(); snapshot.nodes.len()];
    let mut counts = HashMap::<_, usize>::new();
    for link in &snapshot.links {
        for End { node, .. } in link.ends {
            observed[node] = observed[node].higher(link.rate());
            if snapshot.nodes[node].kind != NodeKind::Switch {
                classes(node)
                    .into_iter()
                    .for_each(|class| *counts.entry((class, link.rate())).or_default() += 1);
            }
        }
    }
    let mut commonest = HashMap::new();
    for ((class, rate), count) in counts {
        let rank = (count, rate.megabits(), rate);
        commonest.entry(class).and_modify(|best| *best = rank.max(*best)).or_insert(rank);
    }
    for (node, rate) in observed.iter_mut().enumerate() {
        let usual = classes(node).into_iter().filter_map(|class| commonest.get(&class));
        *rate = usual.fold(*rate, |rate, &(.., usual)| rate.higher(usual));
    }
    observed
}
