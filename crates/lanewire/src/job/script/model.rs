//! Runs every rank's scripts on a model of memory and of the network.
//!
//! A byte is the list of the inputs that went into it, so combining is concatenation: it is associative, and shows any operand
//! that is missing, repeated or out of order. No send ends before its receive is posted, which is the worst case for deadlocks.
//! But a sender learns nothing from that end, which is the worst case for races: vector clocks find those in shared memory.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    ops::Range,
};

use super::{Area, Hosts, Script, ScriptStep, Segments, Slice};
use crate::{
    job::arguments::{Arguments, Collective},
    wire::collective::CollectiveKind::{self, *},
};

/// `(rank, offset)` of each input. Memory that was never written has none.
pub type Byte = Vec<(usize, usize)>;
type Clock = Vec<u32>;

pub fn bytes(rank: usize, offsets: Range<usize>) -> Vec<Byte> {
    offsets.map(|offset| vec![(rank, offset)]).collect()
}

#[derive(Debug)]
pub struct Call {
    pub kind: CollectiveKind,
    pub root: usize,
    /// By rank. A collective without blocks takes the first.
    pub counts: Vec<usize>,
    pub is_in_place: bool,
    pub must_check: bool,
    pub is_anonymous: bool,
    /// The script is written for elements of this size, each of which then becomes one byte of the model.
    pub scale: usize,
}

impl Call {
    /// The elements of a rank's input and output.
    fn lens(&self, rank: usize) -> [usize; 2] {
        let (own, len) = (self.counts[rank], self.counts[0]);
        let all = if self.kind.has_root() && rank != self.root { 0 } else { self.counts.iter().sum() };
        match self.kind {
            Allgather | Gather => [own, all],
            ReduceScatter | Scatter => [all, own],
            Barrier => [0, 0],
            _ => [if self.is_in_place { 0 } else { len }, len],
        }
    }

    fn arguments(&self, rank: usize) -> Arguments {
        let Self { kind, root, is_in_place, .. } = *self;
        let collective =
            Collective { kind, root, is_in_place, counts: Some(&self.counts), output_counts: None };
        Arguments::new(collective, (rank, self.counts.len()), self.lens(rank), self.scale, self.must_check)
            .unwrap()
    }
}

pub struct Outcome {
    /// By rank. `None` for an output that must not change, and has not.
    pub outputs: Vec<Option<Vec<Byte>>>,
    pub all_heard_of_all: bool,
    /// The bytes that were sent between hosts.
    pub crossing: usize,
}

#[derive(Clone, Default)]
struct SharedByte {
    value: Byte,
    /// The rank and its time, of the last write and of each read since.
    write: Option<(usize, u32)>,
    reads: Vec<(usize, u32)>,
}

#[derive(Default)]
struct Rank {
    script: Script,
    next: usize,
    segment: usize,
    /// By area.
    memory: [Vec<Byte>; 3],
    /// The unfinished transfers, and whether each writes.
    pending: Vec<(Slice, bool)>,
    clock: Clock,
    /// What the receives since the last join will have told it.
    heard: Vec<Clock>,
}

pub struct Cluster {
    hosts: Vec<u64>,
    ranks: Vec<Rank>,
    shared: BTreeMap<u64, Vec<SharedByte>>,
}

fn overlap(a: Slice, b: Slice) -> bool {
    a.area == b.area && a.start.max(b.start) < (a.start + a.len).min(b.start + b.len)
}

impl Cluster {
    pub fn new(hosts: &[u64], slot: usize) -> Self {
        let slots = |&host| {
            (host, vec![SharedByte::default(); slot * hosts.iter().filter(|&&it| it == host).count()])
        };
        let ranks = hosts.iter().map(|_| Rank { clock: vec![0; hosts.len()], ..Rank::default() });
        Self { hosts: hosts.to_vec(), ranks: ranks.collect(), shared: hosts.iter().map(slots).collect() }
    }

    /// With the length of a slot, it runs in segments.
    pub fn run(&mut self, call: &Call, slot: Option<usize>) -> Outcome {
        let size = self.hosts.len();
        let hosts: Vec<_> = (0..size).map(|rank| Hosts::new(self.hosts.iter().copied(), rank)).collect();
        let segments = slot.map(|slot| Segments::new(&call.arguments(0), &hosts[0], size, slot));
        let count = segments.as_ref().map_or(1, |segments| segments.count);
        let mut outcome = self.run_scripts(
            |rank| call.lens(rank),
            call.is_in_place,
            count,
            |rank, index, script| {
                match &segments {
                    Some(segments) => {
                        segments.write(script.rewrite(rank, size), &call.arguments(rank), &hosts[rank], index)
                    }
                    None => call.arguments(rank).write(script, (rank, size), call.is_anonymous),
                }
                scale_down(script, call.scale);
            },
        );
        for (rank, output) in outcome.outputs.iter_mut().enumerate() {
            let must_stay = matches!(
                (call.kind, rank == call.root, rank),
                (Barrier, ..) | (Reduce | Gather, false, _) | (ExclusiveScan, _, 0)
            );
            let before = || initial_output(rank, call.lens(rank)[1], call.is_in_place);
            output.take_if(|output| must_stay && *output == before());
        }
        outcome
    }

    /// `write` gets a rank, the number of a segment, and the script to write for those.
    pub fn run_scripts(
        &mut self,
        lens: impl Fn(usize) -> [usize; 2],
        is_in_place: bool,
        segments: usize,
        write: impl Fn(usize, usize, &mut Script),
    ) -> Outcome {
        let mut starts = Vec::new();
        for (number, rank) in self.ranks.iter_mut().enumerate() {
            let [input, output] = lens(number);
            rank.memory = [bytes(number, 0..input), initial_output(number, output, is_in_place), Vec::new()];
            (rank.script, rank.next, rank.segment) = (Script::default(), 0, 0);
            rank.clock[number] += 1;
            starts.push(rank.clock[number]);
        }
        // By sender and receiver: the sends with their clocks, and the receives.
        let mut links = BTreeMap::<(usize, usize), (VecDeque<(Slice, Clock)>, VecDeque<Slice>)>::new();
        let (mut has_moved, mut crossing) = (true, 0);
        while mem::take(&mut has_moved) {
            for number in 0..self.ranks.len() {
                loop {
                    let rank = &mut self.ranks[number];
                    match rank.script.steps.get(rank.next).copied() {
                        None | Some(ScriptStep::Join) if !rank.join() => break,
                        None if rank.segment == segments => break,
                        None => {
                            rank.script = Script::default();
                            write(number, rank.segment, &mut rank.script);
                            rank.memory[Area::Scratch as usize] = vec![Byte::new(); rank.script.scratch_len];
                            (rank.next, rank.segment, has_moved) = (0, rank.segment + 1, true);
                            continue;
                        }
                        Some(ScriptStep::Send(peer, slice)) => {
                            rank.begin_transfer(slice, false);
                            links.entry((number, peer)).or_default().0.push_back((slice, rank.clock.clone()));
                            rank.clock[number] += 1;
                        }
                        Some(ScriptStep::Receive(peer, slice)) => {
                            rank.begin_transfer(slice, true);
                            links.entry((peer, number)).or_default().1.push_back(slice);
                        }
                        Some(step) => self.compute(number, step),
                    }
                    (self.ranks[number].next, has_moved) = (self.ranks[number].next + 1, true);
                }
            }
            for (&(sender, receiver), (sends, receives)) in &mut links {
                let count = sends.len().min(receives.len());
                for ((from, clock), into) in sends.drain(..count).zip(receives.drain(..count)) {
                    self.ranks[sender].end_transfer(from, false);
                    self.ranks[receiver].end_transfer(into, true);
                    let bytes = self.read(sender, from);
                    self.write(receiver, into, bytes);
                    self.ranks[receiver].heard.push(clock);
                    crossing += if self.hosts[sender] == self.hosts[receiver] { 0 } else { from.len };
                    has_moved = true;
                }
            }
        }
        let has_ended = |rank: &Rank| {
            rank.segment == segments && rank.next == rank.script.steps.len() && rank.pending.is_empty()
        };
        assert!(self.ranks.iter().all(has_ended), "the ranks are deadlocked");
        let all_heard_of_all =
            self.ranks.iter().all(|rank| rank.clock.iter().zip(&starts).all(|(heard, start)| heard >= start));
        let outputs = self
            .ranks
            .iter_mut()
            .map(|rank| Some(mem::take(&mut rank.memory[Area::Output as usize])))
            .collect();
        Outcome { outputs, all_heard_of_all, crossing }
    }

    /// Also checks what the executor's `unsafe` blocks rely on.
    fn compute(&mut self, rank: usize, step: ScriptStep) {
        match step {
            ScriptStep::Copy { from, into } => {
                assert!(!overlap(from, into));
                let bytes = self.read(rank, from);
                self.write(rank, into, bytes);
            }
            ScriptStep::Compare { left, right, .. } => {
                assert_eq!(self.read(rank, left), self.read(rank, right))
            }
            ScriptStep::Combine { left, right, into, echoes, weights } => {
                assert!(left.len == right.len && !overlap(left, right));
                assert!([left, right].iter().all(|&operand| operand == into || !overlap(operand, into)));
                let combine = |(left, right): (Byte, Byte)| {
                    assert_eq!([left.len() as u32, right.len() as u32], weights);
                    [left, right].concat()
                };
                let bytes: Vec<_> =
                    self.read(rank, left).into_iter().zip(self.read(rank, right)).map(combine).collect();
                self.write(rank, into, bytes.clone());
                if echoes {
                    self.write(rank, left, bytes);
                }
            }
            _ => {}
        }
    }

    fn shared(&mut self, rank: usize, slice: Slice, writes: bool) -> &mut [SharedByte] {
        let (clock, bytes) = (&self.ranks[rank].clock, self.shared.get_mut(&self.hosts[rank]).unwrap());
        for byte in &mut bytes[slice.start..][..slice.len] {
            let mut conflicts = byte.write.iter().chain(byte.reads.iter().filter(|_| writes));
            assert!(conflicts.all(|&(other, time)| clock[other] >= time), "rank {rank} races for {slice:?}");
            match writes {
                true => (byte.write, byte.reads) = (Some((rank, clock[rank])), Vec::new()),
                false => byte.reads.push((rank, clock[rank])),
            }
        }
        &mut bytes[slice.start..][..slice.len]
    }

    fn read(&mut self, rank: usize, slice: Slice) -> Vec<Byte> {
        self.ranks[rank].check_unused(slice, false);
        let bytes: Vec<_> = match slice.area {
            _ if slice.len == 0 => Vec::new(),
            Area::Shared => self.shared(rank, slice, false).iter().map(|byte| byte.value.clone()).collect(),
            area => self.ranks[rank].memory[area as usize][slice.start..][..slice.len].to_vec(),
        };
        assert!(bytes.iter().all(|byte| !byte.is_empty()), "{slice:?} is uninitialised");
        bytes
    }

    fn write(&mut self, rank: usize, slice: Slice, bytes: Vec<Byte>) {
        self.ranks[rank].check_unused(slice, true);
        assert_eq!(slice.len, bytes.len());
        match slice.area {
            _ if slice.len == 0 => {}
            Area::Input => panic!("the input is written"),
            Area::Shared => self
                .shared(rank, slice, true)
                .iter_mut()
                .zip(bytes)
                .for_each(|(byte, value)| byte.value = value),
            area => {
                self.ranks[rank].memory[area as usize][slice.start..][..slice.len].clone_from_slice(&bytes)
            }
        }
    }
}

impl Rank {
    fn check_unused(&self, slice: Slice, writes: bool) {
        let clashes =
            |&(other, other_writes): &(Slice, bool)| (writes || other_writes) && overlap(slice, other);
        assert!(!self.pending.iter().any(clashes), "{slice:?} is in use");
    }

    fn begin_transfer(&mut self, slice: Slice, writes: bool) {
        assert!(slice.area != Area::Shared);
        self.check_unused(slice, writes);
        self.pending.push((slice, writes));
    }

    fn end_transfer(&mut self, slice: Slice, writes: bool) {
        self.pending.remove(self.pending.iter().position(|&other| other == (slice, writes)).unwrap());
    }

    fn join(&mut self) -> bool {
        for clock in self.heard.drain(..if self.pending.is_empty() { self.heard.len() } else { 0 }) {
            self.clock.iter_mut().zip(clock).for_each(|(own, other)| *own = other.max(*own));
        }
        self.pending.is_empty()
    }
}

fn initial_output(rank: usize, len: usize, is_in_place: bool) -> Vec<Byte> {
    if is_in_place { bytes(rank, 0..len) } else { vec![Byte::new(); len] }
}

/// Fails if a step splits an element.
fn scale_down(script: &mut Script, element: usize) {
    let scale = |slice: &mut Slice| {
        assert!(slice.start.is_multiple_of(element) && slice.len.is_multiple_of(element));
        (slice.start, slice.len) = (slice.start / element, slice.len / element);
    };
    for step in &mut script.steps {
        match step {
            ScriptStep::Send(_, slice) | ScriptStep::Receive(_, slice) => scale(slice),
            ScriptStep::Copy { from: a, into: b } | ScriptStep::Compare { left: a, right: b, .. } => {
                [a, b].into_iter().for_each(scale)
            }
            ScriptStep::Combine { left, right, into, .. } => [left, right, into].into_iter().for_each(scale),
            ScriptStep::Join => {}
        }
    }
    script.scratch_len /= element;
}
