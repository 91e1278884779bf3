//! The collectives' algorithms: what one rank sends, receives and combines, as a list of steps.
//!
//! Operands are always combined in the order of their ranks, so an operation need not be commutative, and
//! every rank gets the same bits.

#[cfg(test)]
mod tests;

use std::ops::Range;

/// From this length on, an allreduce splits the work among the ranks, at the cost of twice as many rounds.
const LONG_ALLREDUCE: usize = 16 << 10;
/// Where each rank reduces all arrays itself, it gathers them at once if they have at most this many bytes together.
const MAX_GATHERED: usize = 16 << 10;
/// An all-to-all exchanges with at most this many peers at a time.
const ALL_TO_ALL_WINDOW: usize = 64;

/// One of the three buffers that a script works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    Scratch,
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
    fn slice(self, range: Range<usize>) -> Slice {
        Slice { area: self, start: range.start, len: range.len() }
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
    /// The result replaces `left`.
    Combine {
        left: Slice,
        right: Slice,
    },
    /// Fails unless this rank's function and that of `peer` have given the same results.
    Compare {
        peer: u32,
        left: Slice,
        right: Slice,
    },
}

/// Makes the step that merges a peer's values with this rank's, from the peer and the left and right operands.
trait Merge: Fn(usize, Slice, Slice) -> ScriptStep + Copy {}

impl<F: Fn(usize, Slice, Slice) -> ScriptStep + Copy> Merge for F {}

#[inline]
fn combine(_: usize, left: Slice, right: Slice) -> ScriptStep {
    ScriptStep::Combine { left, right }
}

/// The steps that one rank takes in one collective.
#[derive(Default)]
pub struct Script {
    pub steps: Vec<ScriptStep>,
    pub scratch_len: usize,
    rank: usize,
    size: usize,
    /// The arguments that the steps were written for, if they can be used again.
    written_for: Option<[usize; 3]>,
}

impl Script {
    #[inline]
    pub fn reset(&mut self, rank: usize, size: usize) {
        self.steps.clear();
        (self.scratch_len, self.rank, self.size, self.written_for) = (0, rank, size, None);
    }

    /// Calls `write` on an empty script, unless the script has the steps for these arguments already. Programs tend to
    /// repeat one collective.
    #[inline(always)]
    pub fn write_once(
        &mut self,
        rank: usize,
        size: usize,
        arguments: [usize; 3],
        write: impl FnOnce(&mut Self),
    ) {
        if (self.rank, self.size, self.written_for) != (rank, size, Some(arguments)) {
            self.reset(rank, size);
            write(self);
            self.written_for = Some(arguments);
        }
    }

    #[inline]
    fn send(&mut self, to: usize, out: Slice) {
        self.steps.push(ScriptStep::Send(to, out));
    }

    /// Also waits for this receive, and for all steps before it.
    #[inline]
    fn receive(&mut self, from: usize, into: Slice) {
        self.steps.extend([ScriptStep::Receive(from, into), ScriptStep::Join]);
    }

    #[inline]
    fn exchange(&mut self, to: usize, out: Slice, from: usize, into: Slice) {
        self.steps.extend([ScriptStep::Send(to, out), ScriptStep::Receive(from, into), ScriptStep::Join]);
    }

    /// Receives a peer's values at offset `at` of the scratch area, and merges them into this rank's.
    #[inline]
    fn receive_and_merge(&mut self, peer: usize, at: usize, into: Slice, merge: impl Merge) {
        let from = Area::Scratch.slice(at..at + into.len);
        self.scratch_len = self.scratch_len.max(at + into.len);
        self.receive(peer, from);
        if peer < self.rank {
            self.steps.extend([merge(peer, from, into), ScriptStep::Copy { from, into }]);
        } else {
            self.steps.push(merge(peer, into, from));
        }
    }

    #[inline]
    fn ahead(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank >= self.size { rank - self.size } else { rank }
    }

    #[inline]
    fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size;
        (0..).map(|round| 1 << round).take_while(move |&distance| distance < size)
    }

    /// A dissemination barrier: the distance to the peers doubles in each round.
    #[inline]
    pub fn barrier(&mut self) {
        let nothing = Area::Output.slice(0..0);
        for distance in self.distances() {
            self.exchange(self.ahead(distance), nothing, self.ahead(self.size - distance), nothing);
        }
    }

    /// This rank's parent and children in a tree rooted at `leader`. The tree halves the range of ranks until this
    /// rank is alone, so each subtree is a contiguous range.
    fn tree(
        &self,
        mut leader: usize,
    ) -> (Option<usize>, impl DoubleEndedIterator<Item = usize> + Clone + use<>) {
        let (mut parent, mut children, mut ranks) = (None, [None; 32], 0..self.size);
        for child in &mut children {
            if ranks.len() == 1 {
                break;
            }
            let middle = ranks.start.midpoint(ranks.end);
            let other = if leader < middle { middle } else { ranks.start };
            if self.rank == leader {
                *child = Some(other);
            } else if self.rank == other {
                parent = Some(leader);
            }
            ranks = if self.rank < middle { ranks.start..middle } else { middle..ranks.end };
            leader = if ranks.contains(&leader) { leader } else { other };
        }
        (parent, children.into_iter().flatten())
    }

    pub fn broadcast(&mut self, root: usize, len: usize) {
        self.broadcast_slice(root, Area::Output.slice(0..len));
    }

    fn broadcast_slice(&mut self, root: usize, all: Slice) {
        let (parent, children) = self.tree(root);
        parent.into_iter().for_each(|parent| self.receive(parent, all));
        children.for_each(|child| self.send(child, all));
    }

    /// Sends empty messages up the tree. Before a broadcast, they make every rank depend on every other.
    pub fn fan_in(&mut self, root: usize) {
        let ((parent, children), nothing) = (self.tree(root), Area::Output.slice(0..0));
        children.rev().for_each(|child| self.receive(child, nothing));
        parent.into_iter().for_each(|parent| self.send(parent, nothing));
    }

    /// Sends empty messages down the tree. After a reduction, they make every rank depend on every other.
    pub fn fan_out(&mut self, root: usize) {
        self.broadcast(root, 0);
    }

    /// Only the root's output changes.
    pub fn reduce(&mut self, root: usize, len: usize) {
        let ((parent, children), mut sum) = (self.tree(root), Area::Output.slice(0..len));
        let is_between = parent.is_some() && children.clone().next().is_some();
        if is_between {
            self.steps.push(ScriptStep::Copy { from: sum, into: Area::Scratch.slice(0..len) });
            sum = Area::Scratch.slice(0..len);
        }
        for child in children.rev() {
            self.receive_and_merge(child, if is_between { len } else { 0 }, sum, combine);
        }
        parent.into_iter().for_each(|parent| self.send(parent, sum));
    }

    /// Recursive doubling, or for long arrays recursive halving and then doubling.
    #[inline]
    pub fn allreduce(&mut self, count: usize, element: usize) {
        let all = Area::Output.slice(0..count * element);
        self.merge_all(all, 0, (all.len >= LONG_ALLREDUCE).then_some((count, element)), combine);
    }

    /// A reduction for `root` or for all ranks, by functions that can be compared only by their results. So each rank
    /// reduces all arrays itself, and the ranks compare what they got.
    pub fn reduce_everywhere(&mut self, root: Option<usize>, len: usize) {
        let (size, all) = (self.size, Area::Output.slice(0..len));
        let block = |index: usize| Area::Scratch.slice(index * len..(index + 1) * len);
        if len <= MAX_GATHERED / size {
            self.scratch_len = size * len;
            self.steps.push(ScriptStep::Copy { from: all, into: block(self.rank) });
            self.gather(Area::Scratch, |rank| rank * len);
            self.steps
                .extend((1..size).filter(|_| len != 0).map(|rank| combine(rank, block(0), block(rank))));
        } else {
            self.scratch_len = 2 * len;
            self.steps.extend((self.rank == 0).then_some(ScriptStep::Copy { from: all, into: block(0) }));
            for rank in 0..size {
                let operand = if rank == self.rank { all } else { block(rank.min(1)) };
                self.broadcast_slice(rank, operand);
                self.steps.push(ScriptStep::Join);
                self.steps.extend((rank != 0).then(|| combine(rank, block(0), operand)));
            }
        }
        let compare = |peer, left, right| ScriptStep::Compare { peer: peer as u32, left, right };
        self.merge_all(block(0), len, None, compare);
        self.steps.push(ScriptStep::Join);
        let has_result = root.is_none_or(|root| root == self.rank);
        self.steps.extend(has_result.then_some(ScriptStep::Copy { from: block(0), into: all }));
    }

    /// Merges every rank's `all` by recursive doubling, which receives at offset `at` of the scratch area. With `halved`,
    /// the number and the size of the output's elements, it halves first. If the size is not a power of two, the first
    /// ranks form pairs, and only one of each pair takes part in the rounds.
    #[inline]
    fn merge_all(&mut self, all: Slice, at: usize, halved: Option<(usize, usize)>, merge: impl Merge) {
        let (rank, participants) = (self.rank, 1 << self.size.ilog2());
        let pairs = self.size - participants;
        if rank < 2 * pairs && rank.is_multiple_of(2) {
            return self.steps.extend([
                ScriptStep::Send(rank + 1, all),
                ScriptStep::Join,
                ScriptStep::Receive(rank + 1, all),
            ]);
        }
        if rank < 2 * pairs {
            self.receive_and_merge(rank - 1, at, all, merge);
        }
        let participant = if rank < 2 * pairs { rank / 2 } else { rank - pairs };
        let others = (0..participants.ilog2()).map(|round| participant ^ 1 << round);
        let partners = others.map(|other| if other < pairs { 2 * other + 1 } else { other + pairs });
        if let Some((count, element)) = halved {
            self.halve_and_double(0..count, element, partners);
        } else {
            for peer in partners {
                self.send(peer, all);
                self.receive_and_merge(peer, at, all, merge);
            }
        }
        if rank < 2 * pairs {
            self.send(rank - 1, all);
        }
    }

    fn halve_and_double(
        &mut self,
        elements: Range<usize>,
        element: usize,
        mut partners: impl Iterator<Item = usize>,
    ) {
        let Some(peer) = partners.next() else { return };
        let middle = elements.start.midpoint(elements.end);
        let (low, high) = (elements.start..middle, middle..elements.end);
        let (own, other) = if self.rank < peer { (low, high) } else { (high, low) };
        let [kept, given] =
            [&own, &other].map(|half| Area::Output.slice(half.start * element..half.end * element));
        self.send(peer, given);
        self.receive_and_merge(peer, 0, kept, combine);
        self.halve_and_double(own, element, partners);
        self.exchange(peer, kept, peer, given);
    }

    /// Rank `r`'s block starts at `start(r)`, and the last ends at `start(size)`.
    pub fn allgather(&mut self, start: impl Fn(usize) -> usize) {
        let own = Area::Output.slice(start(self.rank)..start(self.rank + 1));
        self.steps.push(ScriptStep::Copy { from: Area::Input.slice(0..own.len), into: own });
        self.gather(Area::Output, start);
    }

    /// Bruck's algorithm, in place. This rank's own block must be in the area already.
    fn gather(&mut self, area: Area, start: impl Fn(usize) -> usize) {
        let size = self.size;
        // Blocks that wrap around go as two messages.
        let blocks = |first: usize, count: usize| {
            let ranks = [first..size.min(first + count), 0..(first + count).saturating_sub(size)];
            ranks
                .into_iter()
                .filter(|ranks| !ranks.is_empty())
                .map(|ranks| area.slice(start(ranks.start)..start(ranks.end)))
        };
        for distance in self.distances() {
            let (count, to, from) =
                (distance.min(size - distance), self.ahead(size - distance), self.ahead(distance));
            self.steps.extend(blocks(self.rank, count).map(|slice| ScriptStep::Send(to, slice)));
            self.steps.extend(blocks(from, count).map(|slice| ScriptStep::Receive(from, slice)));
            self.steps.push(ScriptStep::Join);
        }
    }

    /// Each rank starts with a different peer, so that they do not all send to the same rank at once.
    pub fn all_to_all(
        &mut self,
        input_start: impl Fn(usize) -> usize,
        output_start: impl Fn(usize) -> usize,
    ) {
        let input = |rank: usize| Area::Input.slice(input_start(rank)..input_start(rank + 1));
        let output = |rank: usize| Area::Output.slice(output_start(rank)..output_start(rank + 1));
        for distance in 1..self.size {
            let (to, from) = (self.ahead(distance), self.ahead(self.size - distance));
            self.steps.extend([ScriptStep::Receive(from, output(from)), ScriptStep::Send(to, input(to))]);
            self.steps.extend(distance.is_multiple_of(ALL_TO_ALL_WINDOW).then_some(ScriptStep::Join));
        }
        self.steps.push(ScriptStep::Copy { from: input(self.rank), into: output(self.rank) });
    }
}
