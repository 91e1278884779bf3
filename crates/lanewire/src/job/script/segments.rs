//! The algorithms for long arrays. They move an array in segments, of which several can be under way at once.
//!
//! A segment has as many *parts* as the fullest host has members. On each host one member owns a part, and only the owners
//! send it over the network. Within a host the data goes through the members' slots in shared memory, and empty messages say
//! when a slot is ready.
//!
//! Every step below leaves each slot free for the member after its owner, who writes it first in a reduction. With more than
//! two members, it leaves it free for all.

use super::{Area, Hosts, ScriptStep, Slice, Team, Writer};
use crate::{job::arguments::Arguments, wire::collective::CollectiveKind};

/// A reduce-scatter keeps a piece for each host. It makes the pieces shorter, so that they fill at most this many slots.
const MAX_KEPT_SLOTS: usize = 32;
/// Up to this many hosts reduce in a ring, unless their number is a power of two. The other way sends more bytes in fewer rounds.
const MAX_RING: usize = 15;

/// How one collective is cut into segments.
pub struct Segments {
    pub count: usize,
    /// The bytes of one part in one segment.
    piece: usize,
    slot: usize,
    /// The root's host, and its place there.
    root: (usize, usize),
    /// Whether data goes from host to host in a chain. That takes the fewest bytes, but pays only with enough segments to fill it.
    is_chain: bool,
}

impl Segments {
    /// `slot` is the length of each member's slot.
    pub fn new(arguments: &Arguments, hosts: &Hosts, size: usize, slot: usize) -> Self {
        let &Arguments { kind, len, root, element, .. } = arguments;
        // Pieces start on cache lines.
        let granule = (slot >> 11).max(if kind.is_reduction() { element } else { 1 });
        let mut longest = slot;
        if hosts.most == 1 {
            // No slot limits a piece, and the rounds between hosts halve it.
            longest *= hosts.len().clamp(2, MAX_KEPT_SLOTS);
        }
        let longest_block = || (0..size).map(|rank| arguments.blocks.len(rank)).max().unwrap_or(0);
        let (extent, piece) = match kind {
            CollectiveKind::Broadcast => (len, slot),
            CollectiveKind::Allgather => (longest_block(), longest),
            CollectiveKind::ReduceScatter if hosts.most == 1 => (longest_block(), longest),
            CollectiveKind::ReduceScatter => {
                let kept = hosts.len() * hosts.most.div_ceil(hosts.fewest);
                (longest_block(), slot.min(slot * MAX_KEPT_SLOTS / kept))
            }
            _ => (len.div_ceil(hosts.most), longest),
        };
        let piece = piece.min(extent).max(1).next_multiple_of(granule);
        let count = extent.div_ceil(piece).max(1);
        Self { count, piece, slot, root: hosts.place_of(root), is_chain: count >= 2 * hosts.len() }
    }

    pub fn write(&self, mut writer: Writer<'_>, arguments: &Arguments, hosts: &Hosts, index: usize) {
        let (writer, members) = (&mut writer, hosts.members_of(hosts.own).len());
        let segment = Segment { segments: self, arguments, hosts, members, index };
        match arguments.kind {
            CollectiveKind::Broadcast => segment.broadcast(writer),
            CollectiveKind::Allgather => segment.allgather(writer),
            CollectiveKind::ReduceScatter => segment.reduce_scatter(writer),
            _ if hosts.len() == 1 => segment.reduce_on_one_host(writer),
            CollectiveKind::Reduce => segment.reduce(writer),
            _ => segment.allreduce(writer),
        }
        if arguments.must_check && index == 0 {
            writer.barrier();
        }
    }
}

struct Segment<'a> {
    segments: &'a Segments,
    arguments: &'a Arguments,
    hosts: &'a Hosts,
    /// How many members this host has.
    members: usize,
    index: usize,
}

impl Segment<'_> {
    fn slot(&self, member: usize, len: usize) -> Slice {
        Slice { area: Area::Shared, start: member * self.segments.slot, len }
    }

    /// This segment's piece of a part of a whole array. Past the last part, it is empty.
    fn piece(&self, area: Area, part: usize) -> Slice {
        let (piece, parts) = (self.segments.piece, self.hosts.most);
        area.slice(0..self.arguments.len)
            .part((self.index * parts + part) * piece, if part < parts { piece } else { 0 })
    }

    /// This segment's piece of the block of a host's member. Past the last member, it is empty.
    fn piece_of_block(&self, area: Area, host: usize, member: usize) -> Slice {
        let Some(&rank) = self.hosts.members_of(host).get(member) else { return Slice::NOTHING };
        let (blocks, rank, piece) = (&self.arguments.blocks, rank as usize, self.segments.piece);
        area.slice(blocks.start(rank)..blocks.start(rank + 1)).part(self.index * piece, piece)
    }

    /// This host's members take the parts in batches, one each. This gives the first part of each batch.
    fn batches(&self, parts: usize) -> impl Iterator<Item = usize> + use<> {
        (0..parts).step_by(self.members)
    }

    fn own_parts(&self) -> impl Iterator<Item = usize> + use<> {
        (self.hosts.own_index..self.hosts.most).step_by(self.members)
    }

    /// Each member gets the combination of this host's values of one piece. Every slot passes from member to member, and each
    /// combines its values into it where it lies. A barrier must follow.
    fn reduce_in_slots(
        &self,
        writer: &mut Writer<'_>,
        piece: impl Fn(usize) -> Slice,
        into: Slice,
        echoes: bool,
    ) {
        let host = &mut writer.among(Team::Host(self.hosts));
        let first = piece(host.behind(1));
        host.copy(first, self.slot(host.behind(1), first.len));
        for step in 1..self.members {
            host.exchange(host.ahead(1), Slice::NOTHING, host.behind(1), Slice::NOTHING);
            let (owner, is_last) = (host.behind(step + 1), step + 1 == self.members);
            let (left, right) = (self.slot(owner, piece(owner).len), piece(owner));
            let (into, echoes) = if is_last { (into, echoes) } else { (left, false) };
            host.push(ScriptStep::Combine { left, right, into, echoes, weights: [step as u32, 1] });
        }
    }

    /// As [`reduce_in_slots`](Self::reduce_in_slots), with the barrier. A member that is alone leaves its piece where it is.
    fn reduce_in_host(&self, writer: &mut Writer<'_>, piece: impl Fn(usize) -> Slice, into: Slice) {
        if self.members > 1 {
            self.reduce_in_slots(writer, piece, into, false);
            writer.among(Team::Host(self.hosts)).barrier();
        }
    }

    /// Waits until the others have filled their slots, and with `reads` copies them to their pieces.
    fn read_slots(&self, writer: &mut Writer<'_>, piece: impl Fn(usize) -> Slice, reads: bool) {
        let host = &mut writer.among(Team::Host(self.hosts));
        host.barrier();
        for distance in (1..self.members).filter(|_| reads) {
            let owner = host.ahead(distance);
            host.copy(self.slot(owner, piece(owner).len), piece(owner));
        }
        if self.members > 2 {
            host.barrier();
        }
    }

    /// Each member gives `own` to those of this host that read.
    fn gather_in_host(
        &self,
        writer: &mut Writer<'_>,
        own: Slice,
        piece: impl Fn(usize) -> Slice,
        reads: bool,
    ) {
        if reads {
            writer.copy(own, piece(self.hosts.own_index));
        }
        if self.members == 2 {
            writer.among(Team::Host(self.hosts)).barrier();
        }
        if self.members > 1 {
            writer.copy(own, self.slot(self.hosts.own_index, own.len));
            self.read_slots(writer, piece, reads);
        }
    }

    fn is_root(&self) -> bool {
        self.segments.root == (self.hosts.own, self.hosts.own_index)
    }

    /// The owner of each piece leaves its result in the slot too, so the data crosses between cores as seldom as it can.
    fn reduce_on_one_host(&self, writer: &mut Writer<'_>) {
        let (own, is_for_all) = (self.hosts.own_index, self.arguments.kind == CollectiveKind::Allreduce);
        let (output, reads) = (|part| self.piece(Area::Output, part), is_for_all || self.is_root());
        let into = if reads { output(own) } else { self.slot(own, output(own).len) };
        self.reduce_in_slots(writer, |part| self.piece(self.arguments.source, part), into, is_for_all);
        self.read_slots(writer, output, reads);
    }

    fn allreduce(&self, writer: &mut Writer<'_>) {
        let (own, element, hosts) = (self.hosts.own_index, self.arguments.element, self.hosts.len());
        let (source, output) =
            (|part| self.piece(self.arguments.source, part), |part| self.piece(Area::Output, part));
        for first in self.batches(self.hosts.most) {
            self.reduce_in_host(writer, |member| source(first + member), output(first + own));
        }
        for part in self.own_parts() {
            let (owners, all) = (&mut writer.among(Team::Owners(self.hosts, part)), output(part));
            if self.members == 1 {
                owners.copy(source(part), all);
            }
            if hosts > MAX_RING || hosts.is_power_of_two() {
                owners.allreduce(all, element, 0);
                owners.join();
            } else {
                let room = all.len.div_ceil(hosts).next_multiple_of(element);
                let block = |host| all.part(host * room, room);
                owners.reduce_scatter_in_ring(block, block(self.hosts.own), 0, room);
                owners.allgather_in_ring(block);
            }
        }
        for first in self.batches(self.hosts.most) {
            self.gather_in_host(writer, output(first + own), |member| output(first + member), true);
        }
    }

    fn reduce(&self, writer: &mut Writer<'_>) {
        let (&Segments { piece, root: (root_host, _), is_chain, .. }, own) =
            (self.segments, self.hosts.own_index);
        let source = |part| self.piece(self.arguments.source, part);
        let sum = |part: usize| Slice {
            area: Area::Scratch,
            start: part / self.members * piece,
            len: source(part).len,
        };
        let at = writer.scratch(0, self.hosts.most.div_ceil(self.members) * piece).len;
        for first in self.batches(self.hosts.most) {
            self.reduce_in_host(writer, |member| source(first + member), sum(first + own));
        }
        for part in self.own_parts() {
            let owners = &mut writer.among(Team::Owners(self.hosts, part));
            let reduce = if is_chain { Writer::reduce_in_chain } else { Writer::reduce_in_tree };
            reduce(
                owners,
                root_host,
                if self.members == 1 { source(part) } else { sum(part) },
                sum(part),
                at,
            );
            owners.join();
        }
        for first in self.batches(self.hosts.most).filter(|_| self.hosts.own == root_host) {
            let output = |member| self.piece(Area::Output, first + member);
            self.gather_in_host(writer, sum(first + own), output, self.is_root());
        }
    }

    /// The whole segment is one part, which the root owns on its host.
    fn broadcast(&self, writer: &mut Writer<'_>) {
        let &Segments { piece, root: (root_host, part), is_chain, .. } = self.segments;
        let all = Area::Output.slice(0..self.arguments.len).part(self.index * piece, piece);
        let of_member = |member| if member == part % self.members { all } else { Slice::NOTHING };
        if part % self.members == self.hosts.own_index {
            let broadcast = if is_chain { Writer::broadcast_in_chain } else { Writer::broadcast };
            broadcast(&mut writer.among(Team::Owners(self.hosts, part)), root_host, all);
        }
        self.gather_in_host(writer, of_member(self.hosts.own_index), of_member, true);
    }

    /// Part `p` is the blocks of each host's member `p`.
    fn allgather(&self, writer: &mut Writer<'_>) {
        let (output, own) =
            (|host, member| self.piece_of_block(Area::Output, host, member), self.hosts.own_index);
        let own_piece = output(self.hosts.own, own);
        writer.copy(
            Slice { area: Area::Input, start: self.index * self.segments.piece, ..own_piece },
            own_piece,
        );
        for part in self.own_parts() {
            writer.among(Team::Owners(self.hosts, part)).allgather_in_ring(|host| output(host, part));
        }
        for host in 0..self.hosts.len() {
            for first in self.batches(self.hosts.members_of(host).len()) {
                self.gather_in_host(
                    writer,
                    output(host, first + own),
                    |member| output(host, first + member),
                    true,
                );
            }
        }
    }

    /// The parts are those of [`allgather`](Self::allgather).
    fn reduce_scatter(&self, writer: &mut Writer<'_>) {
        let (piece, own, hosts) = (self.segments.piece, self.hosts.own_index, self.hosts.len());
        let input = |host, member| self.piece_of_block(Area::Input, host, member);
        let output = |part| match input(self.hosts.own, part).len {
            0 => Slice::NOTHING,
            len => Slice { area: Area::Output, start: self.index * piece, len },
        };
        let sum = |host, part: usize| match self.members {
            1 => input(host, part),
            _ if hosts == 1 => output(part),
            members => Slice {
                area: Area::Scratch,
                start: (part / members * hosts + host) * piece,
                ..input(host, part)
            },
        };
        let kept =
            if self.members == 1 || hosts == 1 { 0 } else { self.hosts.most.div_ceil(self.members) * hosts };
        let at = writer.scratch(0, kept * piece).len;
        for host in 0..hosts {
            for first in self.batches(self.hosts.members_of(host).len()) {
                self.reduce_in_host(writer, |member| input(host, first + member), sum(host, first + own));
            }
        }
        for part in self.own_parts() {
            let owners = &mut writer.among(Team::Owners(self.hosts, part));
            owners.reduce_scatter_in_ring(|host| sum(host, part), output(part), at, piece);
        }
    }
}
