//! The collectives' algorithms: what one rank sends, receives and combines, as a list of steps.
//!
//! Those in `moving` and `reducing` use only messages. They combine operands in the order of their ranks, so an operation need
//! not be commutative. Those in `segments` are for long arrays, and work in two levels.

mod hosts;
#[cfg(test)]
mod model;
mod moving;
mod reducing;
mod segments;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use hosts::Hosts;
pub use reducing::Kept;
pub use segments::Segments;

/// One of the buffers that a script works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    Scratch,
    /// Memory that all members on this host have mapped, with one slot for each.
    Shared,
}

/// A range of bytes in an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Area {
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Slice {
        Slice { area: self, start: range.start, len: range.len() }
    }
}

impl Slice {
    const NOTHING: Self = Self { area: Area::Output, start: 0, len: 0 };

    /// Up to `len` of its bytes, from `offset` on.
    #[inline]
    fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { area: self.area, start: self.start + offset, len: len.min(self.len - offset) }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ScriptStep {
    Send(usize, Slice),
    Receive(usize, Slice),
    /// Waits for the sends and receives before it. The end of a script does too.
    Join,
    Copy {
        from: Slice,
        into: Slice,
    },
    /// `into` may be one of the operands. With `echoes`, the result also replaces `left`.
    Combine {
        left: Slice,
        right: Slice,
        into: Slice,
        echoes: bool,
        /// How many members' values are in each operand.
        weights: [u32; 2],
    },
    /// Fails unless this rank's function and that of `peer` have given the same results.
    Compare {
        peer: u32,
        left: Slice,
        right: Slice,
    },
}

/// The steps that one rank takes in one collective, or in one segment of it.
#[derive(Default)]
pub struct Script {
    pub steps: Vec<ScriptStep>,
    pub scratch_len: usize,
    /// The rank, the size and the arguments that the steps were written for, if they can be used again.
    written_for: Option<[usize; 5]>,
}

impl Script {
    /// Empties the script, to write it for this member of a group.
    #[inline]
    pub fn rewrite(&mut self, rank: usize, size: usize) -> Writer<'_> {
        self.steps.clear();
        (self.scratch_len, self.written_for) = (0, None);
        Writer { script: self, team: Team::Group, rank, size }
    }

    /// Calls `write`, unless the script has the steps for these arguments already. Programs tend to repeat one collective.
    #[inline(always)]
    pub fn write_once(
        &mut self,
        rank: usize,
        size: usize,
        key: Option<[usize; 3]>,
        write: impl FnOnce(Writer<'_>),
    ) {
        let key = key.map(|[a, b, c]| [rank, size, a, b, c]);
        if key.is_none() || self.written_for != key {
            write(self.rewrite(rank, size));
            self.written_for = key;
        }
    }
}

/// The members among which an algorithm runs.
#[derive(Clone, Copy)]
enum Team<'a> {
    Group,
    /// Those on this host.
    Host(&'a Hosts),
    /// The one on each host that owns the part with this number. Each stands for all members on its host.
    Owners(&'a Hosts, usize),
}

/// Appends steps to a script. Its `rank`, its `size` and the ranks that its methods take count the members of a [`Team`].
pub struct Writer<'a> {
    script: &'a mut Script,
    team: Team<'a>,
    rank: usize,
    size: usize,
}

impl Writer<'_> {
    fn among<'b>(&'b mut self, team: Team<'b>) -> Writer<'b> {
        let (rank, size) = match team {
            Team::Group => (self.rank, self.size),
            Team::Host(hosts) => (hosts.own_index, hosts.members_of(hosts.own).len()),
            Team::Owners(hosts, _) => (hosts.own, hosts.len()),
        };
        Writer { script: self.script, team, rank, size }
    }

    #[inline]
    fn in_group(&self, rank: usize) -> usize {
        match self.team {
            Team::Group => rank,
            Team::Host(hosts) => hosts.members_of(hosts.own)[rank] as usize,
            Team::Owners(hosts, part) => hosts.owner(rank, part),
        }
    }

    /// How many of the group's members these ranks stand for.
    #[inline]
    fn weight(&self, ranks: Range<usize>) -> u32 {
        if let Team::Owners(hosts, _) = self.team { hosts.members_on(ranks) } else { ranks.len() as u32 }
    }

    #[inline]
    fn push(&mut self, step: ScriptStep) {
        self.script.steps.push(step);
    }

    #[inline]
    fn scratch(&mut self, at: usize, len: usize) -> Slice {
        self.script.scratch_len = self.script.scratch_len.max(at + len);
        Area::Scratch.slice(at..at + len)
    }

    #[inline]
    pub fn copy(&mut self, from: Slice, into: Slice) {
        if from != into && from.len != 0 {
            self.push(ScriptStep::Copy { from, into });
        }
    }

    #[inline]
    fn combine(&mut self, [left, right]: [Slice; 2], weights: [u32; 2], into: Slice) {
        self.push(ScriptStep::Combine { left, right, into, echoes: false, weights });
    }

    #[inline]
    fn send(&mut self, to: usize, out: Slice) {
        self.push(ScriptStep::Send(self.in_group(to), out));
    }

    #[inline]
    fn start_receive(&mut self, from: usize, into: Slice) {
        self.push(ScriptStep::Receive(self.in_group(from), into));
    }

    #[inline]
    fn join(&mut self) {
        self.push(ScriptStep::Join);
    }

    /// Also waits for this receive, and for all steps before it.
    #[inline]
    fn receive(&mut self, from: usize, into: Slice) {
        self.start_receive(from, into);
        self.join();
    }

    #[inline]
    fn exchange(&mut self, to: usize, out: Slice, from: usize, into: Slice) {
        self.send(to, out);
        self.receive(from, into);
    }

    #[inline]
    fn ahead(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank >= self.size { rank - self.size } else { rank }
    }

    #[inline]
    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    #[inline]
    fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size;
        (0..).map(|round| 1 << round).take_while(move |&distance| distance < size)
    }

    /// This rank's place in a tree rooted at `leader`. The tree halves the range of ranks until this rank is alone, so each
    /// subtree is a contiguous range.
    fn tree(&self, mut leader: usize) -> Tree {
        let mut tree = Tree { parent: None, ranks: 0..self.size, children: [const { None }; 32] };
        let mut ranks = 0..self.size;
        for child in &mut tree.children {
            if ranks.len() == 1 {
                break;
            }
            let middle = ranks.start.midpoint(ranks.end);
            let other = if leader < middle { middle..ranks.end } else { ranks.start..middle };
            if self.rank == leader {
                *child = Some(other.clone());
            } else if self.rank == other.start {
                (tree.parent, tree.ranks) = (Some(leader), other.clone());
            }
            ranks = if self.rank < middle { ranks.start..middle } else { middle..ranks.end };
            leader = if ranks.contains(&leader) { leader } else { other.start };
        }
        tree
    }
}

struct Tree {
    parent: Option<usize>,
    /// This rank's subtree.
    ranks: Range<usize>,
    children: [Option<Range<usize>>; 32],
}

impl Tree {
    /// The children's subtrees, the largest first. Each child is the first rank of its own.
    fn children(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.children.iter().flatten().cloned()
    }
}
