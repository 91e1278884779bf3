//! The algorithms that only move data. Where they take `start`, rank `r`'s block starts at `start(r)` and ends at `start(r + 1)`.

use std::ops::Range;

use super::{Area, Hosts, Slice, Team, Writer};

/// A rank that exchanges with all others does so with at most this many at a time.
const WINDOW: usize = 64;
/// From this average length on, blocks go straight between the root and each rank. A tree would copy them several times.
pub(super) const LONG_BLOCK: usize = 8 << 10;

impl Writer<'_> {
    /// A dissemination barrier: the distance to the peers doubles in each round.
    #[inline]
    pub fn barrier(&mut self) {
        for distance in self.distances() {
            self.exchange(self.ahead(distance), Slice::NOTHING, self.behind(distance), Slice::NOTHING);
        }
    }

    pub fn broadcast(&mut self, root: usize, all: Slice) {
        let tree = self.tree(root);
        tree.parent.into_iter().for_each(|parent| self.receive(parent, all));
        tree.children().for_each(|child| self.send(child.start, all));
    }

    /// Each rank passes the data to the next, and so sends it only once.
    pub(super) fn broadcast_in_chain(&mut self, root: usize, all: Slice) {
        if self.rank != root {
            self.receive(self.behind(1), all);
        }
        if self.ahead(1) != root {
            self.send(self.ahead(1), all);
        }
    }

    /// Sends empty messages up the tree. Before a broadcast, they make every rank depend on every other.
    pub fn fan_in(&mut self, root: usize) {
        let tree = self.tree(root);
        tree.children().rev().for_each(|child| self.receive(child.start, Slice::NOTHING));
        tree.parent.into_iter().for_each(|parent| self.send(parent, Slice::NOTHING));
    }

    /// Sends empty messages down the tree. After a reduction, they make every rank depend on every other.
    pub fn fan_out(&mut self, root: usize) {
        self.broadcast(root, Slice::NOTHING);
    }

    /// Sends an empty message from each member on this host to the first, or from the first to each.
    pub fn signal_in_host(&mut self, hosts: &Hosts, is_inward: bool) {
        let host = &mut self.among(Team::Host(hosts));
        let (peers, sends) = if host.rank == 0 { (1..host.size, !is_inward) } else { (0..1, is_inward) };
        for peer in peers {
            if sends { host.send(peer, Slice::NOTHING) } else { host.start_receive(peer, Slice::NOTHING) }
        }
    }

    pub fn allgather(&mut self, start: impl Fn(usize) -> usize) {
        let own = Area::Output.slice(start(self.rank)..start(self.rank + 1));
        self.copy(Area::Input.slice(0..own.len), own);
        self.allgather_in_place(Area::Output, start);
    }

    /// Bruck's algorithm. This rank's own block must be in the area already.
    pub(super) fn allgather_in_place(&mut self, area: Area, start: impl Fn(usize) -> usize) {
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
                (distance.min(size - distance), self.behind(distance), self.ahead(distance));
            blocks(self.rank, count).for_each(|slice| self.send(to, slice));
            blocks(from, count).for_each(|slice| self.start_receive(from, slice));
            self.join();
        }
    }

    /// Each rank passes on the block that it has just received.
    pub(super) fn allgather_in_ring(&mut self, block: impl Fn(usize) -> Slice) {
        for step in 1..self.size {
            self.exchange(
                self.ahead(1),
                block(self.behind(step - 1)),
                self.behind(1),
                block(self.behind(step)),
            );
        }
    }

    /// Only the root has an output.
    pub fn gather(&mut self, root: usize, start: impl Fn(usize) -> usize) {
        self.between_root_and_each(root, start, true);
    }

    /// Only the root has an input.
    pub fn scatter(&mut self, root: usize, start: impl Fn(usize) -> usize) {
        self.between_root_and_each(root, start, false);
    }

    fn between_root_and_each(&mut self, root: usize, start: impl Fn(usize) -> usize, is_inward: bool) {
        let (own_area, root_area) =
            if is_inward { (Area::Input, Area::Output) } else { (Area::Output, Area::Input) };
        let (rank, size) = (self.rank, self.size);
        let (own, is_direct) =
            (own_area.slice(0..start(rank + 1) - start(rank)), start(size) / size >= LONG_BLOCK);
        let tree = self.tree(root);
        let (ranks, parent) = if is_direct && rank != root {
            (rank..rank + 1, Some(root))
        } else {
            (tree.ranks.clone(), tree.parent)
        };
        let all = match parent {
            None => root_area.slice(0..start(size)),
            Some(_) if ranks.len() == 1 => own,
            Some(_) => self.scratch(0, start(ranks.end) - start(ranks.start)),
        };
        let blocks = |of: Range<usize>| {
            all.part(start(of.start) - start(ranks.start), start(of.end) - start(of.start))
        };
        let each = ranks.clone().filter(|&other| is_direct && other != rank).map(|other| other..other + 1);
        let children =
            each.chain(tree.children().filter(|_| !is_direct)).map(|child| (child.start, blocks(child)));
        // In a tree, even empty messages are sent, as they carry the element types that are compared.
        let is_sent = |slice: Slice| !is_direct || slice.len != 0;
        let parent = parent.filter(|_| is_sent(all));

        if is_inward {
            self.copy(own, blocks(rank..rank + 1));
        } else {
            parent.into_iter().for_each(|parent| self.receive(parent, all));
        }
        for ((child, slice), count) in children.filter(|&(_, slice)| is_sent(slice)).zip(1usize..) {
            if is_inward {
                self.start_receive(child, slice)
            } else {
                self.send(child, slice)
            }
            if count.is_multiple_of(WINDOW) {
                self.join();
            }
        }
        if is_inward {
            self.join();
            parent.into_iter().for_each(|parent| self.send(parent, all));
        } else {
            self.copy(blocks(rank..rank + 1), own);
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
            let (to, from) = (self.ahead(distance), self.behind(distance));
            self.start_receive(from, output(from));
            self.send(to, input(to));
            if distance.is_multiple_of(WINDOW) {
                self.join();
            }
        }
        self.copy(input(self.rank), output(self.rank));
    }
}
