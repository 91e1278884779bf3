//! Each collective, blocking and not, against a sequential result.

use std::{
    fmt::Debug,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use lanewire::{
    BFloat16, Bool, Complex, ErrorKind, Float16, Group, Job, NamedFunction, Number, Operation, Reducible,
    Request,
};

use super::{job, job_by_value};
use crate::support::{
    KIB, MIB, Random, SIZES, Transport, assert_mentions, eventually, failure, lane_totals, pattern,
};

between_workers!(
    every_collective_works_on_any_number_of_ranks,
    every_collective_works_at_any_length,
    no_rank_leaves_a_barrier_before_all_have_come,
    every_operation_works_on_every_number_type,
    averages_and_the_other_types_work_short_and_long,
    long_collectives_take_turns_and_outlive_a_rank_that_leaves,
    all_ranks_get_the_same_float_bits,
    min_and_max_keep_a_nan_and_order_zeros,
    only_a_run_of_rooted_collectives_costs_extra_messages,
    many_are_under_way_at_once_and_end_in_any_order,
    they_go_on_while_a_rank_computes_or_drops_its_request,
    a_users_function_runs_only_on_its_workers_thread,
);

/// An upper triangular matrix. Their product is associative and not commutative.
type Matrix = [u32; 3];

fn product([a, b, c]: Matrix, [d, e, f]: Matrix) -> Matrix {
    [a.wrapping_mul(d), a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f)), c.wrapping_mul(f)]
}

fn matrices(rank: usize, count: usize) -> Vec<Matrix> {
    let mut random = Random(rank as u64);
    (0..count).map(|_| [(); 3].map(|()| random.next() as u32 | 1)).collect()
}

fn products(size: usize, count: usize) -> Vec<Matrix> {
    let multiply = |left: Vec<_>, right| left.into_iter().zip(right).map(|(a, b)| product(a, b)).collect();
    (0..size).map(|rank| matrices(rank, count)).reduce(multiply).unwrap()
}

/// Runs a collective in both forms on copies of a buffer, and checks what each leaves there.
#[track_caller]
fn both<T: Clone + PartialEq, B: Send + 'static>(
    job: &mut Job,
    (before, after): (Vec<T>, Vec<T>),
    blocking: impl FnOnce(&mut Job, &mut [T]) -> lanewire::Result<()>,
    start: impl FnOnce(&mut Job, Vec<T>) -> Request<B>,
    output: fn(B) -> Vec<T>,
) {
    let (mut values, case) = (before.clone(), format!("{job:?}, {} elements", before.len()));
    blocking(job, &mut values).unwrap();
    assert!(values == after, "blocking: {case}");
    let request = start(job, before);
    let (status, buffers) = job.wait(request).unwrap();
    assert!(output(buffers) == after && status.len() == size_of_val(&after[..]), "non-blocking: {case}");
}

fn rooted(job: &mut Job, group: &Group, root: usize, len: usize) {
    let (rank, count) = (group.rank(), len.div_ceil(size_of::<Matrix>()));
    both(
        job,
        (pattern(rank as u64, len), pattern(root as u64, len)),
        |job, values| group.broadcast(job, root, values),
        |job, values| group.start_broadcast(job, root, values),
        |values| values,
    );
    both(
        job,
        (
            matrices(rank, count),
            if rank == root { products(group.size(), count) } else { matrices(rank, count) },
        ),
        |job, values| group.reduce(job, root, values, product),
        |job, values| group.start_reduce(job, root, values, product),
        |values| values,
    );
}

fn rootless(job: &mut Job, group: &Group, len: usize) {
    let (rank, size, count) = (group.rank(), group.size(), len.div_ceil(size_of::<Matrix>()));
    both(
        job,
        (matrices(rank, count), products(size, count)),
        |job, values| group.allreduce(job, values, product),
        |job, values| group.start_allreduce(job, values, product),
        |values| values,
    );
    let block = |from: usize, to: usize| pattern((from * size + to) as u64, len);
    let blanked = |blocks: Vec<Vec<u8>>| (vec![0; size * len], blocks.concat());
    both(
        job,
        blanked((0..size).map(|from| block(from, 0)).collect()),
        |job, all| group.allgather(job, &block(rank, 0), all),
        |job, all| group.start_allgather(job, block(rank, 0), all),
        |(_, all)| all,
    );
    let input = (0..size).map(|to| block(rank, to)).collect::<Vec<_>>().concat();
    both(
        job,
        blanked((0..size).map(|from| block(from, rank)).collect()),
        |job, output| group.all_to_all(job, &input, output),
        |job, output| group.start_all_to_all(job, input.clone(), output),
        |(_, output)| output,
    );
}

/// A third of the blocks are empty.
fn varying(job: &mut Job, group: &Group, unit: usize) {
    let (rank, size) = (group.rank(), group.size());
    let block = |from: usize, to: usize| {
        matrices(from * size + to, Random((unit + from * 31 + to) as u64).below(3) * unit)
    };
    let joined =
        |blocks: Vec<Vec<Matrix>>| (blocks.concat(), blocks.iter().map(Vec::len).collect::<Vec<_>>());
    let (all, counts) = joined((0..size).map(|from| block(from, 0)).collect());
    both(
        job,
        (vec![[0; 3]; all.len()], all),
        |job, all| group.allgather_varying(job, &block(rank, 0), all, &counts),
        |job, all| group.start_allgather_varying(job, block(rank, 0), all, &counts),
        |(_, all)| all,
    );
    let (input, sent) = joined((0..size).map(|to| block(rank, to)).collect());
    let (output, received) = joined((0..size).map(|from| block(from, rank)).collect());
    both(
        job,
        (vec![[0; 3]; output.len()], output),
        |job, output| group.all_to_all_varying(job, &input, &sent, output, &received),
        |job, output| group.start_all_to_all_varying(job, input.clone(), &sent, output, &received),
        |(_, output)| output,
    );
}

/// The collectives with blocks that have a root or combine. A third of the blocks are empty, unless they are all equal.
fn in_blocks(job: &mut Job, group: &Group, root: usize, unit: usize, are_equal: bool) {
    let (rank, size) = (group.rank(), group.size());
    let counts: Vec<_> =
        (0..size).map(|rank| if are_equal { unit } else { (rank + unit) % 3 * unit }).collect();
    let (start, total) = (counts[..rank].iter().sum::<usize>(), counts.iter().sum());
    let numbers = |scale: usize| (0..total).map(|at| (at * scale) as u32).collect::<Vec<_>>();
    let own = |scale| numbers(scale)[start..][..counts[rank]].to_vec();
    let at_root = if rank == root { numbers(1) } else { Vec::new() };
    let blanked = |due: Vec<u32>| (vec![7; due.len()], due);
    let (input, sum) = (numbers(rank + 1), size * (size + 1) / 2);
    macro_rules! check {
        ($due:expr, $equal:ident($($root:expr)?; $input:expr; $($operation:expr)?), $start_varying:ident($($before:expr)?; $($after:expr)?)) => {
            let start = |job: &mut Job, output| {
                group.$start_varying(job, $($root,)? $input.clone(), $($before,)? output, $($after,)? $($operation)?)
            };
            let blocking = |job: &mut Job, output: &mut [u32]| match are_equal {
                true => group.$equal(job, $($root,)? &$input, output, $($operation)?),
                false => {
                    let request = start(job, output.to_vec());
                    output.copy_from_slice(&job.wait(request)?.1.1);
                    Ok(())
                }
            };
            both(job, blanked($due), blocking, start, |(_, output)| output);
        };
    }
    check!(at_root.clone(), gather(root; own(1);), start_gather_varying(; &counts));
    check!(own(1), scatter(root; at_root;), start_scatter_varying(&counts;));
    check!(own(sum), reduce_scatter(; input; Operation::Sum), start_reduce_scatter_varying(&counts;));
}

/// Scans, and the reductions into another buffer.
fn out_of_place(job: &mut Job, group: &Group, root: usize, count: usize) {
    let (rank, size, named) = (group.rank(), group.size(), NamedFunction::new("product", product));
    let own = matrices(rank, count);
    both(
        job,
        (own.clone(), products(rank + 1, count)),
        |job, values| group.scan(job, values, named),
        |job, values| group.start_scan_into(job, own.clone(), values, product),
        |(_, output)| output,
    );
    both(
        job,
        (own.clone(), products(rank.max(1), count)),
        |job, values| group.exclusive_scan(job, values, product),
        |job, values| group.start_exclusive_scan_into(job, own.clone(), values, named),
        |(_, output)| output,
    );
    let numbers = |scale: usize| (0..count).map(|at| (at * scale) as u64).collect::<Vec<_>>();
    let (input, sum) = (numbers(rank + 1), numbers(size * (size + 1) / 2));
    both(
        job,
        (vec![7; count], sum.clone()),
        |job, output| group.allreduce_into(job, &input, output, Operation::Sum),
        |job, output| group.start_allreduce_into(job, input.clone(), output, Operation::Sum),
        |(_, output)| output,
    );
    both(
        job,
        if rank == root { (vec![7; count], sum) } else { Default::default() },
        |job, output| group.reduce_into(job, root, &input, output, Operation::Sum),
        |job, output| group.start_reduce_into(job, root, input.clone(), output, Operation::Sum),
        |(_, output)| output,
    );
}

/// Each collective once, in both forms.
pub fn all_of_them(job: &mut Job, group: &Group, root: usize, len: usize) {
    rooted(job, group, root, len);
    rootless(job, group, len);
    varying(job, group, len / size_of::<Matrix>());
    in_blocks(job, group, root, len / size_of::<Matrix>(), len.is_multiple_of(2));
    out_of_place(job, group, root, len / size_of::<Matrix>());
}

fn every_collective_works_on_any_number_of_ranks(transport: Transport) {
    for size in (1..=9).chain([17]) {
        job(transport, size, |job, world| {
            (0..size).for_each(|root| rooted(job, world, root, 40));
            [0, 13, 70 * KIB].into_iter().for_each(|len| all_of_them(job, world, size / 2, len));
        });
    }
}

fn every_collective_works_at_any_length(transport: Transport) {
    for size in [2, 3] {
        job(transport, size, |job, world| {
            // An allreduce has thresholds of its own, and halves long arrays.
            let lens =
                SIZES.into_iter().filter(|&len| len < MIB).chain([252, 256, 257, 16 * KIB - 12, 2 * MIB + 1]);
            lens.for_each(|len| all_of_them(job, world, len % size, len));
        });
    }
}

fn no_rank_leaves_a_barrier_before_all_have_come(transport: Transport) {
    for size in 1..=9 {
        let arrivals = AtomicUsize::new(0);
        job(transport, size, |job, world| {
            for round in 0..2 * size {
                if round / 2 == world.rank() {
                    thread::sleep(Duration::from_millis(1));
                }
                arrivals.fetch_add(1, SeqCst);
                if round % 2 == 0 {
                    world.barrier(job).unwrap();
                } else {
                    let request = world.start_barrier(job);
                    job.wait(request).unwrap();
                }
                assert!(arrivals.load(SeqCst) >= (round + 1) * size);
            }
        });
    }
}

/// The ranks' operands, and what each operation makes of them.
const OPERANDS: [[i8; 3]; 3] = [[6, 0, 0], [3, 5, 0], [7, 4, 0]];
const RESULTS: [(Operation, [i8; 3]); 12] = [
    (Operation::Sum, [16, 9, 0]),
    (Operation::Product, [126, 0, 0]),
    (Operation::Min, [3, 0, 0]),
    (Operation::Max, [7, 5, 0]),
    (Operation::And, [2, 0, 0]),
    (Operation::Or, [7, 5, 0]),
    (Operation::Xor, [2, 1, 0]),
    (Operation::LogicalAnd, [1, 0, 0]),
    (Operation::LogicalOr, [1, 1, 0]),
    (Operation::LogicalXor, [1, 0, 0]),
    (Operation::Replace, [7, 4, 0]),
    (Operation::Keep, [6, 0, 0]),
];

fn every_operation_works_on_every_number_type(transport: Transport) {
    fn check<T: Number + Debug>(job: &mut Job, world: &Group, convert: fn(i8) -> T) {
        for (operation, result) in RESULTS.into_iter().filter(|(operation, _)| operation.applies_to(T::TYPE))
        {
            // There are enough for vector instructions, and a remainder.
            let mut values = OPERANDS[world.rank()].map(convert).repeat(23);
            world.allreduce(job, &mut values, operation).unwrap();
            assert_eq!(values, result.map(convert).repeat(23), "{operation:?} of {:?}", T::TYPE);
        }
    }
    job(transport, 3, |job, world| {
        macro_rules! check {
            ($($number:ty)*) => { $(check(job, world, |value| value as $number);)* };
        }
        check!(i8 u8 i16 u16 i32 u32 i64 u64 isize usize f32 f64);
        let mut least = [1 - world.rank() as i32];
        world.allreduce(job, &mut least, Operation::Min).unwrap();
        assert_eq!(least, [-1]);
    });
}

fn averages_and_the_other_types_work_short_and_long(transport: Transport) {
    fn check<T: Reducible + Debug + PartialEq>(
        job: &mut Job,
        world: &Group,
        operation: Operation,
        own: T,
        due: T,
    ) {
        for count in [3, 35_000 / size_of::<T>() + 1] {
            let (mut values, mut block) = (vec![own; count * world.size()], vec![own; count]);
            world.reduce_scatter(job, &values, &mut block, operation).unwrap();
            world.allreduce(job, &mut values, operation).unwrap();
            assert!(
                values.iter().chain(&block).all(|&value| value == due),
                "{operation:?} gave {:?}",
                values[0]
            );
        }
    }
    for size in [2, 3, 6] {
        job(transport, size, |job, world| {
            let (own, mean) = (world.rank() as f32 * 8192.0, (size - 1) as f32 * 4096.0);
            check(job, world, Operation::Average, f64::from(own), f64::from(mean));
            check(job, world, Operation::Average, Float16::from_f32(own), Float16::from_f32(mean));
            check(
                job,
                world,
                Operation::Sum,
                BFloat16::from_f32(own),
                BFloat16::from_f32(mean * size as f32),
            );
            check(
                job,
                world,
                Operation::Average,
                Complex { re: own, im: 1.0 },
                Complex { re: mean, im: 1.0 },
            );
            check(job, world, Operation::Sum, Bool::from(world.rank() != 0), Bool(1));
            let error = failure(world.allreduce(job, &mut [1], Operation::Average), ErrorKind::InvalidInput);
            assert_mentions(error, &["Average", "int32"]);
        });
    }
}

/// The first rank made the host's shared memory, and closes as soon as its own part has ended.
fn long_collectives_take_turns_and_outlive_a_rank_that_leaves(transport: Transport) {
    for size in [2, 3] {
        job_by_value(transport, size, |mut job, world| {
            let count = |number: usize| if number % 8 == 7 { 150_000 } else { 9000 + number };
            let start =
                |number| world.start_allreduce(&mut job, vec![number as u32; count(number)], Operation::Sum);
            let requests: Vec<_> = (0..24).map(start).collect();
            for (number, request) in requests.into_iter().enumerate().rev() {
                assert!(job.wait(request).unwrap().1 == vec![(number * size) as u32; count(number)]);
            }
        });
    }
}

fn all_ranks_get_the_same_float_bits(transport: Transport) {
    for size in [2, 5, 8] {
        let results = job(transport, size, |job, world| {
            let (mut random, mut bits) = (Random(world.rank() as u64), Vec::new());
            // Sums that depend on the order, zeros of both signs, and NaNs that can be told apart.
            let mut value = |at: usize| match at % 3 {
                0 => (random.next() as i64 as f64) / (1u64 << random.below(60)) as f64,
                1 => f64::from_bits(random.next() & 1 << 63),
                _ => f64::from_bits(f64::NAN.to_bits() | random.next() >> 16),
            };
            for operation in [Operation::Sum, Operation::Product, Operation::Min, Operation::Max] {
                for count in [3, 99, 5000] {
                    let mut values: Vec<_> = (0..count).map(&mut value).collect();
                    world.allreduce(job, &mut values, operation).unwrap();
                    bits.extend(values.into_iter().map(f64::to_bits));
                }
            }
            bits
        });
        assert!(results.iter().all(|bits| *bits == results[0]), "{size} ranks");
    }
}

fn min_and_max_keep_a_nan_and_order_zeros(transport: Transport) {
    macro_rules! check {
        ($job:ident, $world:ident, $float:ident) => {
            let (rank, size) = ($world.rank(), $world.size());
            // Each rank has a NaN in one place, and in another the zero that must win.
            for (operation, zero) in [(Operation::Min, -0.0), (Operation::Max, 0.0 as $float)] {
                let values = |is_own: &dyn Fn(usize) -> bool, repeats: usize| {
                    let pair = |at| if is_own(at) { [$float::NAN, zero] } else { [at as $float, -zero] };
                    (0..size).flat_map(pair).collect::<Vec<_>>().repeat(repeats)
                };
                let bits = |values: Vec<$float>| values.into_iter().map($float::to_bits).collect::<Vec<_>>();
                for repeats in [1, 3000] {
                    let [mut all, mut rooted] = [(); 2].map(|()| values(&|at| at == rank, repeats));
                    $world.allreduce($job, &mut all, operation).unwrap();
                    $world.reduce($job, size - 1, &mut rooted, operation).unwrap();
                    let due = bits(values(&|_| true, repeats));
                    assert!(bits(all) == due && (rank != size - 1 || bits(rooted) == due), "{operation:?}");
                }
            }
        };
    }
    for size in [2, 5] {
        job(transport, size, |job, world| {
            check!(job, world, f32);
            check!(job, world, f64);
        });
    }
}

fn only_a_run_of_rooted_collectives_costs_extra_messages(transport: Transport) {
    job(transport, 2, |job, world| {
        // A long wait sends an inquiry, so the least of several counts is taken.
        let mut least_sent = |step: &dyn Fn(&mut Job)| {
            let count = |_| {
                world.barrier(job).unwrap();
                let before = lane_totals(job, |lane| lane.messages_sent);
                step(job);
                lane_totals(job, |lane| lane.messages_sent) - before
            };
            (0..20).map(count).min().unwrap()
        };
        let broadcast = |job: &mut Job| world.broadcast(job, 0, &mut [0u8]).unwrap();
        let allreduce = |job: &mut Job| world.allreduce(job, &mut [0u8], Operation::Sum).unwrap();
        let alternating = least_sent(&|job| (0..2).for_each(|_| (broadcast(job), allreduce(job)).1));
        let in_a_row = least_sent(&|job| (0..4).for_each(|_| broadcast(job)));
        assert_eq!([alternating, in_a_row], [[4, 4], [2, 2]][world.rank()]);
    });
}

fn many_are_under_way_at_once_and_end_in_any_order(transport: Transport) {
    job(transport, 5, |job, world| {
        let (rank, count) = (world.rank(), |number: usize| number.pow(3));
        let start = |number: usize| match matrices(rank, count(number)) {
            values if number.is_multiple_of(2) => {
                (world.start_allreduce(job, values, product), products(5, count(number)))
            }
            values => (world.start_broadcast(job, number % 5, values), matrices(number % 5, count(number))),
        };
        let mut requests: Vec<_> = (0..24).map(start).collect();
        rootless(job, world, 100);
        let mut random = Random(rank as u64);
        while !requests.is_empty() {
            let (request, due) = requests.swap_remove(random.below(requests.len()));
            assert!(job.wait(request).unwrap().1 == due);
        }
    });
}

fn they_go_on_while_a_rank_computes_or_drops_its_request(transport: Transport) {
    let ended = AtomicUsize::new(0);
    job(transport, 5, |job, world| {
        for (round, count) in [1, 100_000].repeat(3).into_iter().enumerate() {
            let request = world.start_allreduce(job, vec![1u64; count], Operation::Sum);
            // Rank 1 stands in for rank 0, so no other can end without it.
            let kept = match (world.rank(), round / 2) {
                (1, 0) => {
                    drop(request);
                    None
                }
                (1, 1) => {
                    std::mem::forget(request);
                    None
                }
                _ => Some(request),
            };
            if world.rank() == 1 {
                eventually(|| ended.load(SeqCst) >= 4 * (round + 1));
            }
            kept.into_iter().for_each(|request| assert!(job.wait(request).unwrap().1 == vec![5; count]));
            ended.fetch_add(usize::from(world.rank() != 1), SeqCst);
        }
    });
}

fn a_users_function_runs_only_on_its_workers_thread(transport: Transport) {
    let started = Barrier::new(4);
    job(transport, 4, |job, world| {
        world.barrier(job).unwrap();
        let owner = thread::current().id();
        let add = move |a: u64, b: u64| a + b + 1000 * u64::from(thread::current().id() != owner);
        let request = world.start_allreduce(job, [1u64], add);
        started.wait();
        // The service threads take over meanwhile.
        thread::sleep(Duration::from_millis(30));
        assert_eq!(job.wait(request).unwrap().1, [4]);
    });
}
