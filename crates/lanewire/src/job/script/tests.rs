//! Runs every rank's script on a model of the network, and compares the outcome with a sequential result.
//!
//! A byte is modelled by the list of the inputs that went into it, so combining is concatenation: it is
//! associative, and shows any operand that is missing, repeated or out of order.

use std::collections::{BTreeMap, VecDeque};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

/// `(rank, offset)` of each input. Memory that was never written has none.
type Byte = Vec<(u8, u16)>;

struct Rank {
    script: Script,
    next: usize,
    /// By area.
    memory: [Vec<Byte>; 3],
    /// The unfinished transfers, and whether each writes.
    pending: Vec<(Slice, bool)>,
}

fn bytes(rank: usize, offsets: Range<usize>) -> Vec<Byte> {
    offsets.map(|offset| vec![(rank as u8, offset as u16)]).collect()
}

fn overlap(a: Slice, b: Slice) -> bool {
    a.area == b.area && a.start.max(b.start) < (a.start + a.len).min(b.start + b.len)
}

impl Rank {
    fn new(rank: usize, size: usize, [input, output]: [usize; 2], write: impl Fn(&mut Script)) -> Self {
        let mut script = Script::default();
        script.reset(rank, size);
        write(&mut script);
        let memory = [bytes(rank, 0..input), bytes(rank, 0..output), vec![Byte::new(); script.scratch_len]];
        Self { script, next: 0, memory, pending: Vec::new() }
    }

    fn at(&mut self, slice: Slice) -> &mut [Byte] {
        &mut self.memory[slice.area as usize][slice.start..][..slice.len]
    }

    /// Checks what the runner's `unsafe` blocks rely on.
    fn touch(&mut self, slice: Slice, writes: bool) {
        let clashes =
            |&(other, other_writes): &(Slice, bool)| (writes || other_writes) && overlap(slice, other);
        assert!(!self.pending.iter().any(clashes), "{slice:?} is in use");
        assert!(!writes || slice.area != Area::Input, "the input is written");
        assert!(writes || self.at(slice).iter().all(|byte| !byte.is_empty()), "{slice:?} is uninitialised");
    }

    fn read_apart(&mut self, from: Slice, into: Slice) -> Vec<Byte> {
        assert!(from.len == into.len && !overlap(from, into));
        self.touch(from, false);
        self.touch(into, true);
        self.at(from).to_vec()
    }
}

/// The ranks' outputs. No send ends before its receive is posted, which is the worst case for deadlocks.
fn simulate(mut ranks: Vec<Rank>) -> Vec<Vec<Byte>> {
    // By sender and receiver: the sends, and the receives.
    let mut links = BTreeMap::<(usize, usize), [VecDeque<Slice>; 2]>::new();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (number, rank) in ranks.iter_mut().enumerate() {
            while let Some(&step) = rank.script.steps.get(rank.next) {
                match step {
                    ScriptStep::Send(peer, slice) | ScriptStep::Receive(peer, slice) => {
                        let writes = matches!(step, ScriptStep::Receive(..));
                        rank.touch(slice, writes);
                        rank.pending.push((slice, writes));
                        let link = if writes { (peer, number) } else { (number, peer) };
                        links.entry(link).or_default()[usize::from(writes)].push_back(slice);
                    }
                    ScriptStep::Join if rank.pending.is_empty() => {}
                    ScriptStep::Join => break,
                    ScriptStep::Copy { from, into } => {
                        let bytes = rank.read_apart(from, into);
                        rank.at(into).clone_from_slice(&bytes);
                    }
                    ScriptStep::Compare { left, right, .. } => {
                        rank.touch(left, false);
                        assert_eq!(rank.read_apart(right, left), rank.at(left));
                    }
                    ScriptStep::Combine { left, right } => {
                        rank.touch(left, false);
                        let bytes = rank.read_apart(right, left);
                        rank.at(left).iter_mut().zip(bytes).for_each(|(left, right)| left.extend(right));
                    }
                }
                (rank.next, has_moved) = (rank.next + 1, true);
            }
        }
        for (&(sender, receiver), [sends, receives]) in &mut links {
            let count = sends.len().min(receives.len());
            for (from, into) in sends.drain(..count).zip(receives.drain(..count)) {
                let bytes = ranks[sender].at(from).to_vec();
                ranks[receiver].at(into).clone_from_slice(&bytes);
                for (rank, ended) in [(sender, (from, false)), (receiver, (into, true))] {
                    let pending = &mut ranks[rank].pending;
                    pending.remove(pending.iter().position(|&other| other == ended).unwrap());
                }
                has_moved = true;
            }
        }
    }
    let has_ended = |rank: &Rank| rank.next == rank.script.steps.len() && rank.pending.is_empty();
    assert!(ranks.iter().all(has_ended), "the ranks are deadlocked");
    ranks.into_iter().map(|mut rank| std::mem::take(&mut rank.memory[Area::Output as usize])).collect()
}

fn in_place(size: usize, len: usize, write: impl Fn(&mut Script)) -> Vec<Vec<Byte>> {
    simulate((0..size).map(|rank| Rank::new(rank, size, [0, len], &write)).collect())
}

fn combined(size: usize, len: usize) -> Vec<Byte> {
    (0..len).map(|offset| (0..size).map(|rank| (rank as u8, offset as u16)).collect()).collect()
}

fn starts(lens: impl Iterator<Item = usize>) -> Vec<usize> {
    lens.fold(vec![0], |starts, len| [&starts[..], &[starts[starts.len() - 1] + len]].concat())
}

#[test]
fn no_rank_leaves_a_barrier_before_it_has_heard_of_all() {
    for size in 1..=70 {
        let ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size, [0, 0], Script::barrier)).collect();
        assert!(all_hear_of_all(&ranks));
        simulate(ranks);
    }
}

#[test]
fn broadcast_and_reduce_work_from_every_root() {
    for (size, root) in (1..=70).flat_map(|size| (0..size).map(move |root| (size, root))) {
        assert_eq!(in_place(size, 1, |script| script.broadcast(root, 1)), vec![bytes(root, 0..1); size]);
        let due = |rank| if rank == root { combined(size, 1) } else { bytes(rank, 0..1) };
        assert_eq!(
            in_place(size, 1, |script| script.reduce(root, 1)),
            (0..size).map(due).collect::<Vec<_>>()
        );
    }
}

/// Whether every rank has heard of every other at the end of its script, if only by empty messages.
fn all_hear_of_all(ranks: &[Rank]) -> bool {
    let (mut heard, mut next): (Vec<u128>, _) =
        ((0..ranks.len()).map(|rank| 1 << rank).collect(), vec![0; ranks.len()]);
    let (mut links, mut has_moved) = (BTreeMap::<(usize, usize), VecDeque<u128>>::new(), true);
    while std::mem::take(&mut has_moved) {
        for rank in 0..ranks.len() {
            while let Some(&step) = ranks[rank].script.steps.get(next[rank]) {
                match step {
                    ScriptStep::Send(peer, _) => {
                        links.entry((rank, peer)).or_default().push_back(heard[rank])
                    }
                    ScriptStep::Receive(peer, _) => {
                        match links.entry((peer, rank)).or_default().pop_front() {
                            Some(known) => heard[rank] |= known,
                            None => break,
                        }
                    }
                    _ => {}
                }
                (next[rank], has_moved) = (next[rank] + 1, true);
            }
        }
    }
    heard.iter().all(|&heard| heard == (1 << ranks.len()) - 1)
}

#[test]
fn a_checked_broadcast_or_reduce_hears_of_all_and_gives_the_same() {
    for (size, root) in (2..=33).flat_map(|size| (0..size).map(move |root| (size, root))) {
        let check = |plain: &dyn Fn(&mut Script), checked: &dyn Fn(&mut Script)| {
            let ranks =
                |write| (0..size).map(|rank| Rank::new(rank, size, [0, 1], write)).collect::<Vec<_>>();
            assert!(all_hear_of_all(&ranks(checked)) && !all_hear_of_all(&ranks(plain)));
            assert_eq!(in_place(size, 1, checked), in_place(size, 1, plain));
        };
        check(&|script| script.broadcast(root, 1), &|script| {
            script.fan_in(root);
            script.broadcast(root, 1);
        });
        check(&|script| script.reduce(root, 1), &|script| {
            script.reduce(root, 1);
            script.fan_out(root);
        });
    }
}

#[test]
fn a_short_allreduce_works_for_every_size() {
    for size in 1..=70 {
        assert_eq!(in_place(size, 6, |script| script.allreduce(2, 3)), vec![combined(size, 6); size]);
    }
}

#[test]
fn a_reduction_by_a_function_hears_of_all_and_works_for_every_size() {
    for size in 1..=18 {
        for len in [0, 6, MAX_GATHERED / size + 1] {
            for root in [None, Some(size / 2)] {
                let write = |script: &mut Script| script.reduce_everywhere(root, len);
                let due = |rank| {
                    if root.is_none_or(|root| root == rank) {
                        combined(size, len)
                    } else {
                        bytes(rank, 0..len)
                    }
                };
                let ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size, [0, len], write)).collect();
                assert!(all_hear_of_all(&ranks));
                assert_eq!(simulate(ranks), (0..size).map(due).collect::<Vec<_>>());
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// The script is built for elements so large that a few make a long array, and is then scaled down to
    /// bytes.
    #[test]
    fn a_long_allreduce_splits_no_element(size in 1..=70usize, count in 1..80usize) {
        let write = |script: &mut Script| {
            script.allreduce(count, LONG_ALLREDUCE);
            let scale = |slice: &mut Slice| {
                assert!((slice.start | slice.len).is_multiple_of(LONG_ALLREDUCE));
                (slice.start, slice.len) = (slice.start / LONG_ALLREDUCE, slice.len / LONG_ALLREDUCE);
            };
            for step in &mut script.steps {
                match step {
                    ScriptStep::Send(_, slice) | ScriptStep::Receive(_, slice) => scale(slice),
                    ScriptStep::Copy { from: a, into: b } | ScriptStep::Combine { left: a, right: b } => {
                        [a, b].into_iter().for_each(scale);
                    }
                    ScriptStep::Join | ScriptStep::Compare { .. } => {}
                }
            }
            script.scratch_len /= LONG_ALLREDUCE;
        };
        prop_assert_eq!(in_place(size, count, write), vec![combined(size, count); size]);
    }

    #[test]
    fn allgather_joins_blocks_of_any_lengths(lens in vec(0..4usize, 1..=70)) {
        let (size, starts) = (lens.len(), starts(lens.iter().copied()));
        let rank = |rank| Rank::new(rank, size, [lens[rank], starts[size]], |script| script.allgather(|at| starts[at]));
        let due: Vec<_> = (0..size).flat_map(|rank| bytes(rank, 0..lens[rank])).collect();
        prop_assert_eq!(simulate((0..size).map(rank).collect()), vec![due; size]);
    }

    #[test]
    fn all_to_all_transposes_blocks_of_any_lengths(size in 1..=70usize, lens in vec(0..3usize, 101)) {
        let len = |from: usize, to: usize| lens[(from * size + to) % lens.len()];
        let inputs: Vec<_> = (0..size).map(|from| starts((0..size).map(|to| len(from, to)))).collect();
        let rank = |rank: usize| {
            let (input, output) = (&inputs[rank], starts((0..size).map(|from| len(from, rank))));
            Rank::new(rank, size, [input[size], output[size]], |script| script.all_to_all(|at| input[at], |at| output[at]))
        };
        for (to, output) in simulate((0..size).map(rank).collect()).into_iter().enumerate() {
            let due = (0..size).flat_map(|from| bytes(from, inputs[from][to]..inputs[from][to + 1]));
            prop_assert_eq!(output, due.collect::<Vec<_>>());
        }
    }
}
