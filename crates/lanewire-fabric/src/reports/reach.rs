//! Whether two ports can talk, and if not, why.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
};

use serde::Serialize;

use super::Place;
use crate::{
    End, Error, Pkey, PortState, Result, Snapshot,
    text::{joined, or_dash},
    values::string_enum,
};

/// Whether two ports, or two hosts, can talk.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reach {
    /// Whether any of the pairs can.
    pub reachable: bool,
    /// One pair, or several if a host has several ports.
    pub pairs: Vec<Pair>,
}

/// The answer for two ports.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pair {
    /// The ports.
    pub ends: [Place; 2],
    /// Why they cannot talk, if they cannot.
    pub obstacle: Option<Obstacle>,
    /// The partitions in which they can talk. Empty if the snapshot has no key tables.
    pub pkeys: Vec<Pkey>,
    /// The answer in words.
    pub message: String,
}

string_enum! {
    /// Why two ports cannot talk.
    Obstacle, "an obstacle" {
        NoLink = "no-link", NotMember = "not-a-member", BothLimited = "both-limited", Enforced = "switch-enforces",
    }
}

/// Why two ports cannot talk, and a description of that.
type Refusal = (Obstacle, String);

/// The number of hops to each node, if it can be reached.
type Distances = Vec<Option<u32>>;

impl Snapshot {
    /// Tells whether two ports can talk, in the partition of `pkey` or in any.
    ///
    /// A port is named by LID, GUID, description or host, with `:PORT` after it if need be.
    pub fn reach(&self, a: &str, b: &str, pkey: Option<Pkey>) -> Result<Reach> {
        let partition = pkey.map(Pkey::checked).transpose()?;
        if self.is_node_list() {
            return Err(Error::Question("the file lists nodes but no cables".into()));
        }
        let (these, those) = (self.find_ports(a)?, self.find_ports(b)?);
        let pairs = these.iter().flat_map(|&a| those.iter().map(move |&b| self.pair([a, b], partition)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        Ok(Reach { reachable: pairs.iter().any(|pair| pair.obstacle.is_none()), pairs })
    }

    fn pair(&self, ends: [End; 2], partition: Option<Pkey>) -> Result<Pair> {
        let verdict = match self.shortest_paths(ends) {
            Err(reason) if self.partial => {
                return Err(Error::Question(format!(
                    "the file shows only a part of the fabric, in which {reason}"
                )));
            }
            Err(reason) => Err((Obstacle::NoLink, format!("no link: {reason}"))),
            Ok(_) if partition.is_none() && !self.has_keys() => Ok((
                vec![],
                "cables join them; the file has no key tables, so partitions were not checked".into(),
            )),
            Ok(shortest) => {
                if let Some(&end) = ends.iter().find(|&&end| self.port(end).pkeys.is_none()) {
                    let hint =
                        if self.has_keys() { "" } else { "; only `lanewire fabric scan` records key tables" };
                    return Err(Error::Question(format!(
                        "the key table of {} is not known{hint}",
                        self.label(end)
                    )));
                }
                self.in_partitions(ends, partition, &shortest)
            }
        };
        let (obstacle, pkeys, word, reason) = match verdict {
            Ok((pkeys, reason)) => (None, pkeys, "can", reason),
            Err((obstacle, reason)) => (Some(obstacle), vec![], "cannot", reason),
        };
        let message = format!("{} {word} talk to {}: {reason}", self.label(ends[0]), self.label(ends[1]));
        Ok(Pair { ends: ends.map(|end| self.place(end)), obstacle, pkeys, message })
    }

    fn is_active(&self, end: End) -> bool {
        self.port(end).state.is_none_or(|state| state == PortState::Active)
    }

    /// The ports on the shortest paths between two ports, or why there is no path.
    fn shortest_paths(&self, ends: [End; 2]) -> std::result::Result<Vec<End>, String> {
        for end in ends {
            let (label, peer) = (self.label(end), self.peer(end));
            if !self.is_switch(end) {
                let cable = [end, peer.ok_or_else(|| format!("{label} has no cable"))?];
                if let Some(stuck) = cable.into_iter().find(|&end| !self.is_active(end)) {
                    return Err(format!(
                        "{} is in the state {}, not active",
                        self.label(stuck),
                        or_dash(self.port(stuck).state)
                    ));
                }
            }
            if self.port(end).lacks_lid() {
                return Err(format!("{label} has no LID"));
            }
        }
        if ends[0] == ends[1] || self.peer(ends[0]) == Some(ends[1]) {
            return Ok(vec![]);
        }
        let is_open = |end| self.is_active(end);
        let [from_a, from_b] = ends.map(|end| self.distances(end, &is_open));
        let length = self.first_switch(ends[1], &is_open).and_then(|node| from_a[node]);
        let length = length.ok_or("no chain of active links joins them")?;
        let is_on_shortest_path = |near: End, far: End| {
            from_a[near.node].zip(from_b[far.node]).is_some_and(|(a, b)| a + b + 1 == length)
        };
        let between = self
            .links
            .iter()
            .map(|link| link.ends)
            .filter(|&[a, b]| is_on_shortest_path(a, b) || is_on_shortest_path(b, a));
        Ok(ends.iter().filter_map(|&end| self.peer(end)).chain(between.flatten()).collect())
    }

    /// The switch at which a port's traffic enters the fabric.
    fn first_switch(&self, end: End, is_open: &dyn Fn(End) -> bool) -> Option<usize> {
        let at = if self.is_switch(end) { Some(end) } else { self.peer(end).filter(|&peer| is_open(peer)) };
        at.filter(|&at| self.is_switch(at)).map(|at| at.node)
    }

    /// A breadth-first search over the switches, since nothing else forwards within a subnet.
    fn distances(&self, from: End, is_open: &dyn Fn(End) -> bool) -> Distances {
        let mut distances = vec![None; self.nodes.len()];
        let mut queue: VecDeque<_> =
            self.first_switch(from, is_open).map(|node| (node, 0)).into_iter().collect();
        queue.iter().for_each(|&(node, _)| distances[node] = Some(0));
        while let Some((node, distance)) = queue.pop_front() {
            for (end, _) in self.ports_of(node) {
                let Some(peer) = self.peer(end).filter(|peer| distances[peer.node].is_none()) else {
                    continue;
                };
                if self.is_switch(peer) && is_open(end) && is_open(peer) {
                    distances[peer.node] = Some(distance + 1);
                    queue.push_back((peer.node, distance + 1));
                }
            }
        }
        distances
    }

    fn in_partitions(
        &self,
        ends: [End; 2],
        wanted: Option<Pkey>,
        shortest: &[End],
    ) -> std::result::Result<(Vec<Pkey>, String), Refusal> {
        let held = ends.map(|end| self.port(end).keys().map(Pkey::partition).collect::<BTreeSet<_>>());
        let partitions = wanted.map_or_else(|| &held[0] & &held[1], |key| [key].into());
        let (mut open, mut reasons, mut refusals) = (vec![], vec![], vec![]);
        for partition in partitions {
            match self.in_partition(ends, partition, shortest) {
                Ok(reason) => {
                    open.push(partition);
                    reasons.push(reason);
                }
                Err(refusal) => refusals.push(refusal),
            }
        }
        if !open.is_empty() {
            return Ok((open, joined(reasons, "; ")));
        }
        match refusals.iter().map(|(obstacle, _)| *obstacle).max() {
            Some(obstacle) => Err((obstacle, joined(refusals.iter().map(|(_, reason)| reason), "; "))),
            None => {
                let reason = format!(
                    "neither is a member of a partition of the other: the first holds {}, and the second {}",
                    self.describe_keys(ends[0]),
                    self.describe_keys(ends[1])
                );
                Err((Obstacle::NotMember, reason))
            }
        }
    }

    fn describe_keys(&self, end: End) -> String {
        let keys = joined(self.port(end).keys(), ", ");
        if keys.is_empty() { "no key".into() } else { keys }
    }

    fn in_partition(
        &self,
        ends: [End; 2],
        partition: Pkey,
        shortest: &[End],
    ) -> std::result::Result<String, Refusal> {
        let [Some(a), Some(b)] = ends.map(|end| self.port(end).key_for(partition)) else {
            let outsiders = ends.into_iter().filter(|&end| self.port(end).key_for(partition).is_none());
            let describe = |end| {
                format!(
                    "{} is not a member of {partition} (it holds {})",
                    self.label(end),
                    self.describe_keys(end)
                )
            };
            return Err((Obstacle::NotMember, joined(outsiders.map(describe), ", and ")));
        };
        if !a.is_full() && !b.is_full() {
            return Err((
                Obstacle::BothLimited,
                format!("both are limited members of {partition}, and one must be a full member"),
            ));
        }
        let members = match a == b {
            true => format!("both are full members of {partition}"),
            false => format!(
                "the first is a {} and the second a {} member of {partition}",
                a.membership(),
                b.membership()
            ),
        };
        let dropping: Vec<_> =
            shortest.iter().copied().filter(|&end| self.port(end).drops(partition)).collect();
        if dropping.is_empty() {
            return Ok(members);
        }
        let reason = format!("a switch enforces a table without {partition} at {}", self.labels(&dropping));
        let is_open = |end| self.is_active(end) && !self.port(end).drops(partition);
        match self.first_switch(ends[1], &is_open).and_then(|node| self.distances(ends[0], &is_open)[node]) {
            // A snapshot has no forwarding tables, so it cannot tell which path is taken.
            Some(_) => Ok(format!("{members}, but only on some routes: {reason}")),
            None => Err((Obstacle::Enforced, reason)),
        }
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = if self.reachable { "yes" } else { "no" };
        if let [pair] = &self.pairs[..] {
            return write!(out, "{word}: {}", pair.message);
        }
        let open = self.pairs.iter().filter(|pair| pair.obstacle.is_none()).count();
        write!(out, "{word}: {open} of {} pairs of ports can talk", self.pairs.len())?;
        self.pairs.iter().try_for_each(|pair| write!(out, "\n  {}", pair.message))
    }
}
