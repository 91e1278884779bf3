//! Which members of a group share a host.

use std::ops::Range;

use foldhash::HashMap;

/// The members by host. Hosts are numbered in the order of their first members.
pub struct Hosts {
    ranks: Vec<u32>,
    /// Where each host's members start in `ranks`, and where the last end.
    starts: Vec<u32>,
    /// This member's host, and its place among the members there.
    pub own: usize,
    pub own_index: usize,
    /// The fewest and the most members on one host.
    pub fewest: usize,
    pub most: usize,
}

impl Hosts {
    /// Members with the same name share a host.
    pub fn new(names: impl Iterator<Item = u64>, rank: usize) -> Self {
        let mut firsts = HashMap::default();
        let first_of = |(name, rank)| (*firsts.entry(name).or_insert(rank), rank);
        let mut members: Vec<(u32, u32)> = names.zip(0..).map(first_of).collect();
        members.sort_unstable();
        let counts = || members.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
        let ends = counts().scan(0, |end, count| {
            *end += count as u32;
            Some(*end)
        });
        let mut hosts = Self {
            ranks: members.iter().map(|member| member.1).collect(),
            starts: [0].into_iter().chain(ends).collect(),
            own: 0,
            own_index: 0,
            fewest: counts().min().unwrap_or(0),
            most: counts().max().unwrap_or(0),
        };
        (hosts.own, hosts.own_index) = hosts.place_of(rank);
        hosts
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn members_of(&self, host: usize) -> &[u32] {
        &self.ranks[self.starts[host] as usize..self.starts[host + 1] as usize]
    }

    /// How many members these hosts have together.
    pub fn members_on(&self, hosts: Range<usize>) -> u32 {
        self.starts[hosts.end] - self.starts[hosts.start]
    }

    /// The member on a host that sends and receives a part of an array for all of them.
    pub fn owner(&self, host: usize, part: usize) -> usize {
        let members = self.members_of(host);
        members[part % members.len()] as usize
    }

    /// A member's host, and its place among the members there.
    pub fn place_of(&self, rank: usize) -> (usize, usize) {
        let at = self.ranks.iter().position(|&other| other as usize == rank).expect("it is a member");
        let host = self.starts.partition_point(|&start| start as usize <= at) - 1;
        (host, at - self.starts[host] as usize)
    }
}
