//! Links that are slower or narrower than they could be.

use std::collections::HashMap;

use super::check::{Checker, FaultKind};
use crate::{
    End, Link, NodeKind, Snapshot,
    snapshot::{Rate, Rates},
};

impl Checker<'_> {
    pub fn links(&mut self) {
        let snapshot = self.snapshot;
        let observed = observed_rates(snapshot);
        let mut lacks_limits = false;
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
            let (best, evidence) = match allowed.filter(falls_short) {
                Some(allowed) => (allowed, format!("both ends allow {allowed}")),
                None if !falls_short(&usual) => continue,
                None if is_set_lower => {
                    (usual, format!("both ends support {usual}; a port is set to allow less"))
                }
                None => (usual, format!("other links show that both ends can do {usual}")),
            };
            let kind = if rate.is_narrower_than(best) { FaultKind::NarrowLink } else { FaultKind::SlowLink };
            self.add(
                kind,
                None,
                &link.ends,
                format!("{} runs at {rate}, but {evidence}", snapshot.cable_label(link.ends)),
            );
        }
        if snapshot.is_node_list() {
            self.check.notes.push("the file lists no cables".into());
        } else if lacks_limits {
            self.check
                .notes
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
/// its model if that is higher.
fn observed_rates(snapshot: &Snapshot) -> Vec<Rate> {
    let model = |node: usize| {
        (snapshot.nodes[node].kind, snapshot.nodes[node].vendor_id, snapshot.nodes[node].device_id)
    };
    let mut observed = vec![Rate::default(); snapshot.nodes.len()];
    let mut counts = HashMap::<_, usize>::new();
    for link in &snapshot.links {
        for End { node, .. } in link.ends {
            observed[node] = observed[node].higher(link.rate());
            if snapshot.nodes[node].kind != NodeKind::Switch {
                *counts.entry((model(node), link.rate())).or_default() += 1;
            }
        }
    }
    let mut commonest = HashMap::new();
    for ((model, rate), count) in counts {
        let rank = (count, rate.megabits(), rate);
        commonest.entry(model).and_modify(|best| *best = rank.max(*best)).or_insert(rank);
    }
    for (node, rate) in observed.iter_mut().enumerate() {
        *rate = commonest.get(&model(node)).map_or(*rate, |&(.., usual)| rate.higher(usual));
    }
    observed
}
