//! Pairs this side's RDMA ports with a peer's. A pure function of the two sides' [`PeerInfo`].

use super::{
    Choice, Explanation, LocalResources, Role,
    ports::{is_link_local, name_gid, name_order},
};
use crate::{
    transport::Transport,
    wire::{
        Partition,
        handshake::PeerInfo,
        verbs::{End, Gid, GidKind, MAX_LANES, PortOffer},
    },
};

/// A lane that fails to connect tries up to this many paths from its port, in turn.
const MAX_CHOICES: usize = 8;

/// How likely two GIDs are to reach each other, the best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Proximity {
    #[default]
    SameSubnet,
    Routed,
    /// Every link has the link-local subnet, so sharing it says nothing about reachability.
    LinkLocal,
    /// RoCE v1 cannot be routed.
    Unroutable,
}

/// How likely two ports are to be on one rail, the best first. Paths between rails may be slow or missing, and
/// separate InfiniBand fabrics usually share one subnet prefix, so only the names tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Rail {
    #[default]
    SameName,
    /// The sides have equally many ports, and these have the same place in the order of names.
    SamePlace,
    Other,
}

/// A path from a local port and GID to one of the peer's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pairing {
    pub own: End,
    pub theirs: End,
    /// The peer's port and GID, in words.
    pub remote: String,
    pub reason: &'static str,
    proximity: Proximity,
    rail: Rail,
    cost: u64,
    /// That of the slower end.
    megabytes_per_second: u64,
}

fn rail(own: &[PortOffer], from: &PortOffer, theirs: &[PortOffer], to: &PortOffer) -> Rail {
    let place = |ports: &[PortOffer], port: &PortOffer| {
        (ports.iter().filter(|other| name_order(&other.name) < name_order(&port.name)).count(), ports.len())
    };
    if from.name == to.name {
        Rail::SameName
    } else if place(own, from) == place(theirs, to) {
        Rail::SamePlace
    } else {
        Rail::Other
    }
}

fn cost(port: &PortOffer) -> u64 {
    u64::from(port.latency_nanos) + (64 << 10) * 1000 / u64::from(port.megabytes_per_second.max(1))
}

fn proximity(own: &Gid, theirs: &Gid) -> Result<(Proximity, &'static str), &'static str> {
    let common = (own.value.to_bits() ^ theirs.value.to_bits()).leading_zeros();
    let family = |gid: &Gid| (gid.value.to_canonical().is_ipv4(), is_link_local(gid));
    match (own.kind, theirs.kind) {
        (GidKind::InfiniBand, GidKind::InfiniBand) if common >= 64 => {
            Ok((Proximity::SameSubnet, "both ports are in one InfiniBand subnet"))
        }
        (GidKind::InfiniBand, GidKind::InfiniBand) => Err("the ports are in different InfiniBand subnets"),
        (GidKind::InfiniBand, _) | (_, GidKind::InfiniBand | GidKind::Unknown) => {
            Err("the ports are on different kinds of fabric")
        }
        (kind, other) if kind != other || family(own) != family(theirs) => {
            Err("their GIDs differ in RoCE version or address family; check LANEWIRE_GID_INDEX on both sides")
        }
        (GidKind::RoceV1, _) => Ok((Proximity::Unroutable, "both ports speak RoCE v1")),
        _ if is_link_local(own) => Ok((Proximity::LinkLocal, "both ports have link-local RoCE v2 addresses")),
        _ if common >= own.prefix.max(theirs.prefix).min(128).into() => {
            Ok((Proximity::SameSubnet, "both ports speak RoCE v2 in one subnet"))
        }
        _ => Ok((Proximity::Routed, "both ports speak RoCE v2, which routers pass")),
    }
}

/// The path between two ends, or why there is none.
pub fn pair(own: &[PortOffer], from: End, theirs: &[PortOffer], to: End) -> Result<Pairing, String> {
    fn find(ports: &[PortOffer], end: End) -> Option<(&PortOffer, &Gid)> {
        let port = ports.get(usize::from(end.port))?;
        Some((port, port.gids.get(usize::from(end.gid))?))
    }
    let ((port, gid), (their_port, their_gid)) =
        find(own, from).zip(find(theirs, to)).ok_or("there is no such port or GID")?;
    let (proximity, reason) = proximity(gid, their_gid)?;
    check_keys(gid.pkey, their_gid.pkey)?;
    Ok(Pairing {
        own: from,
        theirs: to,
        remote: format!("{} ({})", their_port.name, name_gid(their_gid)),
        reason,
        proximity,
        rail: rail(own, port, theirs, their_port),
        cost: cost(port) + cost(their_port),
        megabytes_per_second: port.megabytes_per_second.min(their_port.megabytes_per_second).into(),
    })
}

fn check_keys(own: u16, theirs: u16) -> Result<(), String> {
    let why = if Partition(own).why_not(Partition(theirs)).is_none() {
        return Ok(());
    } else if Partition(own).key() == Partition(theirs).key() {
        "and two limited members cannot talk; have the subnet manager make one a full member, or set LANEWIRE_PARTITION to another key"
    } else {
        "which are different partitions; set LANEWIRE_PARTITION on both sides to a key that both ports have"
    };
    Err(format!("the ports have the keys {own:#06x} and {theirs:#06x}, {why}"))
}

/// The lanes to try, each with its paths, the best first; and refusals for the ports that reach none of the
/// peer's.
pub fn plan_lanes(own: &[PortOffer], theirs: &[PortOffer]) -> (Vec<Vec<Pairing>>, Vec<Choice>) {
    let ends = |port: usize, offer: &PortOffer| {
        (0..offer.gids.len() as u8).map(move |gid| End { port: port as u8, gid })
    };
    let (mut paths, mut refusals) = (Vec::new(), Vec::new());
    for (port, offer) in own.iter().enumerate() {
        let all_theirs = || theirs.iter().enumerate().flat_map(|(port, offer)| ends(port, offer));
        let tries =
            ends(port, offer).flat_map(|from| all_theirs().map(move |to| (to, pair(own, from, theirs, to))));
        let (good, bad): (Vec<_>, Vec<_>) = tries.partition(|(_, path)| path.is_ok());
        if let (true, Some((to, Err(reason)))) = (good.is_empty(), bad.first()) {
            refusals.push(Choice::refusal(
                &format!("verbs/{}", offer.name),
                &theirs[usize::from(to.port)].name,
                reason,
            ));
        }
        paths.extend(good.into_iter().filter_map(|(_, path)| path.ok()));
    }
    // The rail outranks the NUMA distance, which costs a port up to about half its bandwidth, but not a far slower link.
    // The sort is stable, so equal paths keep the order of this side's ports, which differs between processes.
    let fastest = paths.iter().map(|path| path.megabytes_per_second).max().unwrap_or(0);
    paths.sort_by_key(|path| (path.proximity, 3 * path.megabytes_per_second < fastest, path.rail, path.cost));
    // Resolving a neighbour that is not on the link blocks the worker for a second, so link-local and RoCE v1
    // paths are used only if there are no others.
    let best = paths.first().map_or(Proximity::Routed, |path| path.proximity);
    paths.retain(|path| path.proximity <= best.max(Proximity::Routed));
    // First choose the paths whose ports are unused at both ends, and then those with an unused port at one
    // end.
    let mut chosen = Vec::<&Pairing>::new();
    for least in [2, 1] {
        for path in &paths {
            let is_own_new = chosen.iter().all(|lane| lane.own.port != path.own.port);
            let is_theirs_new = chosen.iter().all(|lane| lane.theirs.port != path.theirs.port);
            if usize::from(is_own_new) + usize::from(is_theirs_new) >= least && chosen.len() < MAX_LANES {
                chosen.push(path);
            }
        }
    }
    let choices = |first: &Pairing| {
        let others = paths.iter().filter(|path| *path != first && path.own.port == first.own.port);
        [first].into_iter().chain(others).take(MAX_CHOICES).cloned().collect()
    };
    (chosen.into_iter().map(choices).collect(), refusals)
}

/// Why two workers share no verbs lane, if they share none.
pub fn why_not(own: &PeerInfo, theirs: &PeerInfo) -> Option<String> {
    if own.ports.is_empty() {
        return Some(own.verbs_refusal.clone());
    } else if theirs.ports.is_empty() {
        return Some(format!("the peer offers no RDMA port: {}", theirs.verbs_refusal));
    }
    let (lanes, refusals) = plan_lanes(&own.ports, &theirs.ports);
    lanes.is_empty().then(|| refusals.iter().map(Choice::to_string).collect::<Vec<_>>().join("; "))
}

/// Adds the verbs lanes that a peer with the same ports would get.
pub fn forecast_verbs(local: &LocalResources, explanation: &mut Explanation) {
    let offers = local.ports.offers();
    let (planned, refusals) = plan_lanes(&offers, &offers);
    explanation.refusals.extend(local.ports.refusals.iter().cloned().chain(refusals));
    let resource = |paths: &[Pairing]| &local.ports.usable[usize::from(paths[0].own.port)].resource;
    let lane = |(index, paths): (usize, &Vec<Pairing>)| Choice {
        roles: Role::of_verbs(index == 0),
        ..Choice::refusal(&resource(paths).name, &resource(paths).device, paths[0].reason)
    };
    if let Some(best) = planned.first() {
        explanation
            .put_verbs_first(planned.iter().enumerate().map(lane).collect(), local.allows(Transport::Tcp));
        explanation.eager_limit = local.eager_limit(resource(best));
        explanation.inline_limit = resource(best).inline_limit.min(explanation.eager_limit);
    }
}
