//! The algorithms that combine arrays which they get in messages. Their `at` is the first free offset of the scratch area.

use std::ops::Range;

use super::{Area, ScriptStep, Slice, Writer};

/// From this length on, an allreduce splits the work among the ranks, at the cost of twice as many rounds.
pub(super) const LONG_ALLREDUCE: usize = 16 << 10;
/// Where each rank reduces all arrays itself, it gathers them at once if they have at most this many bytes together.
pub(super) const MAX_GATHERED: usize = 16 << 10;

/// What a rank keeps of a reduction that it has computed in full.
pub struct Kept {
    /// The result is that of so many of the first ranks.
    pub ranks: usize,
    pub bytes: Range<usize>,
}

/// What becomes of a peer's values and this rank's.
#[derive(Clone, Copy)]
enum Merge {
    Combine,
    Compare,
}

/// A partner in one round of recursive doubling, with the weights of the lower and the higher rank's values.
type Round = (usize, [u32; 2]);

impl Writer<'_> {
    /// Receives a peer's values, and merges them with `own`.
    #[inline]
    fn receive_and_merge(
        &mut self,
        (peer, weights): Round,
        at: usize,
        own: Slice,
        into: Slice,
        merge: Merge,
    ) {
        let theirs = self.scratch(at, own.len);
        self.receive(peer, theirs);
        match merge {
            Merge::Combine => {
                self.combine(if peer < self.rank { [theirs, own] } else { [own, theirs] }, weights, into)
            }
            Merge::Compare => {
                self.push(ScriptStep::Compare { peer: peer as u32, left: own, right: theirs });
                if peer < self.rank {
                    self.copy(theirs, into);
                }
            }
        }
    }

    /// Only the root's output changes.
    pub fn reduce(&mut self, root: usize, own: Slice) {
        let is_root = self.rank == root;
        let sum = if is_root { Area::Output } else { Area::Scratch }.slice(0..own.len);
        let result = self.reduce_in_tree(root, own, sum, if is_root { 0 } else { own.len });
        if is_root {
            self.copy(result, sum);
        }
    }

    /// Returns where this rank's result lies: in `sum`, or still in `own`.
    pub(super) fn reduce_in_tree(&mut self, root: usize, mut own: Slice, sum: Slice, at: usize) -> Slice {
        let (tree, mut weight) = (self.tree(root), self.weight(self.rank..self.rank + 1));
        for child in tree.children().rev() {
            let added = self.weight(child.clone());
            let weights = if child.start < self.rank { [added, weight] } else { [weight, added] };
            self.receive_and_merge((child.start, weights), at, own, sum, Merge::Combine);
            (own, weight) = (sum, weight + added);
        }
        tree.parent.into_iter().for_each(|parent| self.send(parent, own));
        own
    }

    /// The weight of the ranks just behind this one, which may wrap around.
    fn weight_behind(&self, count: usize) -> u32 {
        let wrapped = count.saturating_sub(self.rank);
        self.weight(self.rank + wrapped - count..self.rank) + self.weight(self.size - wrapped..self.size)
    }

    /// As [`reduce_in_tree`](Self::reduce_in_tree), where each rank receives only once. The operation must be commutative.
    pub(super) fn reduce_in_chain(&mut self, root: usize, mut own: Slice, sum: Slice, at: usize) -> Slice {
        let before = (self.rank + self.size - root - 1) % self.size;
        if before != 0 {
            let (theirs, weight) = (self.scratch(at, own.len), self.weight(self.rank..self.rank + 1));
            self.receive(self.behind(1), theirs);
            self.combine([theirs, own], [self.weight_behind(before), weight], sum);
            own = sum;
        }
        if self.rank != root {
            self.send(self.ahead(1), own);
        }
        own
    }

    /// Each block goes round the ring and ends at its rank, in `into`. The operation must be commutative, and no block longer
    /// than `room`.
    pub(super) fn reduce_scatter_in_ring(
        &mut self,
        block: impl Fn(usize) -> Slice,
        into: Slice,
        at: usize,
        room: usize,
    ) {
        let (mut partial, weight) = (block(self.behind(1)), self.weight(self.rank..self.rank + 1));
        for step in 1..self.size {
            let own = block(self.behind(step + 1));
            let theirs = self.scratch(at + step % 2 * room, own.len);
            self.exchange(self.ahead(1), partial, self.behind(1), theirs);
            partial = if step + 1 == self.size { into } else { theirs };
            self.combine([theirs, own], [self.weight_behind(step), weight], partial);
        }
        self.copy(partial, into);
    }

    /// Recursive doubling, or for long arrays recursive halving and then doubling.
    #[inline]
    pub fn allreduce(&mut self, all: Slice, element: usize, at: usize) {
        self.merge_all(all, at, (all.len >= LONG_ALLREDUCE).then_some(element), Merge::Combine);
    }

    /// For short blocks, which cost less to reduce at every rank than to send in more rounds.
    pub fn reduce_scatter(&mut self, len: usize, element: usize, own: Range<usize>) {
        let all = self.scratch(0, len);
        self.copy(Area::Input.slice(0..len), all);
        self.allreduce(all, element, len);
        self.copy(all.part(own.start, own.len()), Area::Output.slice(0..own.len()));
    }

    /// In each round a rank adds the partial result of the one at twice the distance. An exclusive scan leaves the output of
    /// rank 0 as it is.
    pub fn scan(&mut self, own: Slice, is_exclusive: bool) {
        let (output, theirs) = (Area::Output.slice(0..own.len), self.scratch(0, own.len));
        let partial = if is_exclusive { self.scratch(own.len, own.len) } else { output };
        self.copy(own, partial);
        for distance in self.distances() {
            if self.rank + distance < self.size {
                self.send(self.rank + distance, partial);
            }
            if let Some(peer) = self.rank.checked_sub(distance) {
                let added = distance.min(peer + 1) as u32;
                self.receive(peer, theirs);
                self.combine([theirs, partial], [added, distance as u32], partial);
                match distance {
                    _ if !is_exclusive => {}
                    1 => self.copy(theirs, output),
                    _ => self.combine([theirs, output], [added, distance as u32 - 1], output),
                }
            }
        }
    }

    /// For functions that can be compared only by their results. So each rank reduces all arrays itself, and the ranks compare
    /// what they got.
    pub fn reduce_everywhere(&mut self, own: Slice, kept: Kept) {
        let (size, len) = (self.size, own.len);
        let is_gathered = len <= MAX_GATHERED / size;
        let blocks = if is_gathered { size } else { 2 };
        let (result, block) = (self.scratch(blocks * len, kept.bytes.len()), |index| {
            Area::Scratch.slice(index * len..(index + 1) * len)
        });
        if is_gathered {
            self.copy(own, block(self.rank));
            self.allgather_in_place(Area::Scratch, |rank| rank * len);
        }
        for rank in 0..size {
            let operand = if is_gathered {
                block(rank)
            } else if rank == self.rank {
                own
            } else {
                block(rank.min(1))
            };
            if !is_gathered {
                self.broadcast(rank, operand);
                self.join();
            }
            match rank {
                0 => self.copy(operand, block(0)),
                // A call of the function would wait for the worker's owner.
                _ if len == 0 => {}
                _ => self.combine([block(0), operand], [rank as u32, 1], block(0)),
            }
            if rank + 1 == kept.ranks && kept.ranks < size {
                self.copy(block(0).part(kept.bytes.start, result.len), result);
            }
        }
        self.merge_all(block(0), len, None, Merge::Compare);
        self.join();
        if kept.ranks != 0 {
            // Results may differ in their rounding, and the comparison has left rank 0's everywhere.
            let whole = block(0).part(kept.bytes.start, result.len);
            self.copy(if kept.ranks == size { whole } else { result }, Area::Output.slice(0..result.len));
        }
    }

    /// Merges every rank's `all` by recursive doubling. With `halved`, the size of an element, it halves first. If the size is
    /// not a power of two, the first ranks form pairs, and only one of each pair takes part in the rounds.
    #[inline]
    fn merge_all(&mut self, all: Slice, at: usize, halved: Option<usize>, merge: Merge) {
        let (rank, participants) = (self.rank, 1 << self.size.ilog2());
        let pairs = self.size - participants;
        if rank < 2 * pairs && rank.is_multiple_of(2) {
            self.send(rank + 1, all);
            self.join();
            return self.receive(rank + 1, all);
        }
        if rank < 2 * pairs {
            let weights = [self.weight(rank - 1..rank), self.weight(rank..rank + 1)];
            self.receive_and_merge((rank - 1, weights), at, all, all, merge);
        }
        let participant = if rank < 2 * pairs { rank / 2 } else { rank - pairs };
        let first_rank_of = |participant: usize| participant + participant.min(pairs);
        let round = |writer: &Self, number: u32| {
            let (span, low) = (1 << number, participant >> (number + 1) << (number + 1));
            let weight = |first| writer.weight(first_rank_of(first)..first_rank_of(first + span));
            (first_rank_of((participant ^ span) + 1) - 1, [weight(low), weight(low + span)])
        };
        let rounds = 0..participants.ilog2();
        if let Some(element) = halved {
            self.halve_and_double(all, element, at, rounds, &round);
        } else {
            for number in rounds {
                let round = round(self, number);
                self.send(round.0, all);
                self.receive_and_merge(round, at, all, all, merge);
            }
        }
        if rank < 2 * pairs {
            self.send(rank - 1, all);
        }
    }

    fn halve_and_double(
        &mut self,
        all: Slice,
        element: usize,
        at: usize,
        mut rounds: Range<u32>,
        round_of: &impl Fn(&Self, u32) -> Round,
    ) {
        let Some(round @ (peer, _)) = rounds.next().map(|number| round_of(self, number)) else { return };
        let middle = all.len / element / 2 * element;
        let (low, high) = (all.part(0, middle), all.part(middle, all.len));
        let (kept, given) = if self.rank < peer { (low, high) } else { (high, low) };
        self.send(peer, given);
        self.receive_and_merge(round, at, kept, kept, Merge::Combine);
        self.halve_and_double(kept, element, at, rounds, round_of);
        self.exchange(peer, kept, peer, given);
    }
}
