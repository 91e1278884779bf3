//! Holds every algorithm against a sequential result, on the [model](super::model).

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{
    model::{Byte, Call, Cluster, bytes},
    moving::LONG_BLOCK,
    reducing::{LONG_ALLREDUCE, MAX_GATHERED},
};
use crate::wire::collective::CollectiveKind::{self, *};

const KINDS: [CollectiveKind; 10] =
    [Barrier, Broadcast, Reduce, Allreduce, ReduceScatter, Scan, ExclusiveScan, Allgather, Gather, Scatter];
const SEGMENTED: [CollectiveKind; 5] = [Broadcast, Reduce, Allreduce, ReduceScatter, Allgather];

fn call(kind: CollectiveKind, root: usize, counts: &[usize]) -> Call {
    let (counts, is_in_place) = (counts.to_vec(), kind == Broadcast);
    Call { kind, root, counts, is_in_place, must_check: false, is_anonymous: false, scale: 1 }
}

/// What a rank's output must hold. `None` if it must not change.
fn due(call: &Call, rank: usize) -> Option<Vec<Byte>> {
    let (size, root, len) = (call.counts.len(), call.root, call.counts[0]);
    let start = call.counts[..rank].iter().sum::<usize>();
    let block = start..start + call.counts[rank];
    let combined = |ranks: usize, offsets: std::ops::Range<usize>| {
        offsets.map(|offset| (0..ranks).map(|rank| (rank, offset)).collect()).collect()
    };
    Some(match call.kind {
        Reduce | Gather if rank != root => return None,
        ExclusiveScan if rank == 0 => return None,
        Broadcast => bytes(root, 0..len),
        Reduce | Allreduce => combined(size, 0..len),
        ReduceScatter => combined(size, block),
        Scan => combined(rank + 1, 0..len),
        ExclusiveScan => combined(rank, 0..len),
        Allgather | Gather => (0..size).flat_map(|rank| bytes(rank, 0..call.counts[rank])).collect(),
        Scatter => bytes(root, block),
        _ => return None,
    })
}

/// Runs a call whole, and checks each rank's result with its operands in order.
fn check(call: &Call) {
    let size = call.counts.len();
    let outcome = Cluster::new(&vec![0; size], 0).run(call, None);
    for (rank, output) in outcome.outputs.iter().enumerate() {
        assert_eq!(*output, due(call, rank), "rank {rank} of {call:?}");
    }
    assert!(
        outcome.all_heard_of_all || !(call.kind.involves_all() || call.must_check || call.is_anonymous),
        "{call:?}"
    );
}

#[test]
fn every_collective_works_for_every_size_and_root() {
    for (size, kind) in (1..=34).flat_map(|size| KINDS.map(|kind| (size, kind))) {
        for root in 0..if kind.has_root() { size } else { 1 } {
            check(&Call { must_check: (size + root) % 2 == 0, ..call(kind, root, &vec![1; size]) });
        }
    }
}

#[test]
fn a_collective_with_a_root_hears_of_all_only_if_it_is_checked() {
    for kind in KINDS.into_iter().filter(|kind| !kind.involves_all()) {
        assert!(!Cluster::new(&[0; 3], 0).run(&call(kind, 1, &[1; 3]), None).all_heard_of_all);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// The larger scales make a few elements so long that the algorithms for long arrays are chosen.
    #[test]
    fn whole_collectives_give_the_sequential_result(
        kind in prop::sample::select(&KINDS[1..]),
        counts in vec(0..9usize, 1..=70),
        root: usize,
        scale in prop::sample::select(&[1, MAX_GATHERED / 32, LONG_BLOCK, LONG_ALLREDUCE][..]),
        (is_in_place, must_check, is_anonymous) in (any::<bool>(), any::<bool>(), prop::bool::weighted(0.3)),
    ) {
        let is_anonymous = is_anonymous && kind.is_reduction();
        let counts = &counts[..counts.len().min(if is_anonymous { 12 } else { 70 })];
        let is_in_place = kind == Broadcast || is_in_place && kind.is_reduction() && kind != ReduceScatter;
        check(&Call { is_in_place, must_check, is_anonymous, scale, ..call(kind, root % counts.len(), counts) });
    }

    /// Several collectives follow each other on the same slots, and the model finds any race for one.
    #[test]
    fn segments_give_the_sequential_result_on_any_hosts(
        hosts in prop_oneof![vec(0..1u64, 2..=6), vec(0..3u64, 2..=9), vec(0..6u64, 2..=12), vec(0..40u64, 16..=24)],
        calls in vec((prop::sample::select(&SEGMENTED[..]), vec(0..14usize, 24), any::<(usize, bool, bool)>()), 1..4),
        slot in 1..5usize,
    ) {
        let mut cluster = Cluster::new(&hosts, slot);
        for (kind, mut counts, (root, is_in_place, must_check)) in calls {
            counts.truncate(hosts.len());
            counts[0] *= 4;
            let is_in_place = kind == Broadcast || is_in_place && matches!(kind, Reduce | Allreduce);
            let call = Call { is_in_place, must_check, ..call(kind, root % hosts.len(), &counts) };
            let outcome = cluster.run(&call, Some(slot));
            prop_assert!(outcome.all_heard_of_all || !(kind.involves_all() || must_check));
            prop_assert!(kind != Allreduce || outcome.outputs.iter().all(|output| *output == outcome.outputs[0]));
            for (rank, mut output) in outcome.outputs.into_iter().enumerate() {
                output.iter_mut().flatten().for_each(|byte| byte.sort_unstable());
                prop_assert_eq!(output, due(&call, rank), "rank {} of {:?}", rank, call);
            }
        }
    }

    #[test]
    fn all_to_all_transposes_blocks_of_any_lengths(size in 1..=70usize, lens in vec(0..3usize, 101)) {
        let len = |from: usize, to: usize| lens[(from * size + to) % lens.len()];
        let starts = |len: &dyn Fn(usize) -> usize| (0..=size).map(|end| (0..end).map(len).sum()).collect::<Vec<usize>>();
        let inputs: Vec<_> = (0..size).map(|from| starts(&|to| len(from, to))).collect();
        let outputs: Vec<_> = (0..size).map(|to| starts(&|from| len(from, to))).collect();
        let lens = |rank: usize| [inputs[rank][size], outputs[rank][size]];
        let outcome = Cluster::new(&vec![0; size], 0).run_scripts(lens, false, 1, |rank, _, script| {
            script.rewrite(rank, size).all_to_all(|at| inputs[rank][at], |at| outputs[rank][at]);
        });
        for (to, output) in outcome.outputs.into_iter().enumerate() {
            let due = (0..size).flat_map(|from| bytes(from, inputs[from][to]..inputs[from][to + 1]));
            prop_assert_eq!(output.unwrap_or_default(), due.collect::<Vec<_>>());
        }
    }
}

/// With two hosts, the least that each can send is one array, or half of one where each needs only its own blocks.
#[test]
fn a_host_s_data_crosses_the_network_once() {
    for hosts in [&[0, 0, 0, 0, 1, 1, 1, 1][..], &[0, 1, 0, 1, 0, 1, 0, 1], &[0, 1, 1, 0, 1, 1, 1, 0]] {
        for (kind, count, crossing) in [
            (Broadcast, 80, 80),
            (Reduce, 80, 80),
            (Allreduce, 80, 160),
            (Allgather, 10, 80),
            (ReduceScatter, 10, 80),
        ] {
            assert_eq!(
                Cluster::new(hosts, 4).run(&call(kind, 2, &[count; 8]), Some(4)).crossing,
                crossing,
                "{kind:?}"
            );
        }
    }
}
