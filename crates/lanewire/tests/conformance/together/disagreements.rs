//! Ranks that make different calls. No test here sets a timeout.

use std::{sync::Barrier, thread, time::Duration};

use lanewire::{
    Element, ElementType, Error, ErrorKind, Grid, Group, Job, NamedFunction, Operation, Request, Result,
};

use super::{collectives::all_of_them, error_of, job, job_by_value};
use crate::support::{KIB, Transport, assert_mentions, failure};

between_workers!(
    any_two_calls_that_differ_fail_every_rank_by_the_next,
    the_error_gives_both_calls,
    a_root_that_has_left_is_still_named,
    a_rank_that_computes_is_still_compared_with,
    plain_bytes_agree_with_any_type_and_hide_no_other,
    a_type_is_checked_by_a_collective_that_overlaps,
    arrays_count_as_their_elements_and_structs_by_name,
    a_slow_rank_is_no_disagreement,
    halos_must_agree_on_type_and_shape,
    a_halo_exchange_has_its_place_among_the_collectives,
    a_halo_exchange_checks_the_broadcast_before_it,
    a_series_of_exchanges_fails_every_rank_by_the_next,
    exchanges_in_another_order_fail_every_rank,
    functions_that_differ_fail_every_rank,
    equal_functions_agree_and_see_only_real_values,
    functions_that_differ_only_in_rounding_give_the_same_bits,
    named_functions_are_compared_by_name,
);

type Wait = Box<dyn FnOnce(&mut Job) -> Result<()>>;

fn later<B: Send + 'static>(request: Request<B>) -> Wait {
    Box::new(|job| Ok(job.wait(request).map(drop)?))
}

#[derive(Clone, Copy, Debug)]
struct Call {
    kind: &'static str,
    /// Without one, a reduction takes a function.
    operation: Option<Operation>,
    is_last_the_root: bool,
    is_float: bool,
    count: usize,
    is_uneven: bool,
}

impl Call {
    fn all() -> Vec<Self> {
        let sum = Some(Operation::Sum);
        let usual = Self {
            kind: "",
            operation: sum,
            is_last_the_root: false,
            is_float: true,
            count: 2,
            is_uneven: false,
        };
        let mut all = ["barrier", "split", "torus"].map(|kind| Self { kind, ..usual }).to_vec();
        for kind in ["broadcast", "reduce", "allreduce", "allgather", "all_to_all"] {
            let call = Self { kind, ..usual };
            all.extend([call, Self { is_float: false, ..call }, Self { count: 20 * KIB, ..call }]);
            all.extend(
                matches!(kind, "broadcast" | "reduce").then_some(Self { is_last_the_root: true, ..call }),
            );
            all.extend(kind.ends_with("reduce").then_some(Self { operation: Some(Operation::Max), ..call }));
            all.extend((kind == "allreduce").then_some(Self { operation: None, ..call }));
            all.extend((kind == "allgather").then_some(Self { is_uneven: true, ..call }));
        }
        all
    }

    /// What an error names. Of several differences, that is the first.
    fn difference(self, other: Self) -> Option<&'static str> {
        let all = [
            ("kind", self.kind != other.kind),
            ("operation", self.operation != other.operation),
            ("root", self.is_last_the_root != other.is_last_the_root),
            ("element type", self.is_float != other.is_float),
            ("length", self.count != other.count),
            ("counts", self.is_uneven != other.is_uneven),
        ];
        all.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }

    fn start(self, job: &mut Job, group: &Group) -> Wait {
        if self.is_float { self.start_with(job, group, 1f32) } else { self.start_with(job, group, 1i32) }
    }

    fn start_with<T: lanewire::Number>(self, job: &mut Job, group: &Group, one: T) -> Wait {
        let (size, values) = (group.size(), vec![one; self.count]);
        let (root, blocks) = (if self.is_last_the_root { size - 1 } else { 0 }, values.repeat(size));
        match (self.kind, self.operation) {
            ("barrier", _) => later(group.start_barrier(job)),
            ("split", _) => later(group.start_split(job, 0, 0)),
            ("torus", _) => later(group.start_torus(job, &Grid::new(&[size], &[true]).unwrap())),
            ("broadcast", _) => later(group.start_broadcast(job, root, values)),
            ("reduce", Some(operation)) => later(group.start_reduce(job, root, values, operation)),
            ("allreduce", Some(operation)) => later(group.start_allreduce(job, values, operation)),
            ("allreduce", None) => later(group.start_allreduce(job, values, |a: T, _: T| a)),
            ("allgather", _) => {
                let mut counts = vec![self.count; size];
                if self.is_uneven {
                    (counts[0], counts[1]) = (self.count - 1, self.count + 1);
                }
                later(group.start_allgather_varying(job, vec![one; counts[group.rank()]], blocks, &counts))
            }
            _ => later(group.start_all_to_all(job, blocks.clone(), blocks)),
        }
    }
}

/// The ranks that a text names.
fn ranks_in(text: &str) -> Vec<usize> {
    let number = |rest: &str| rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok();
    text.split("rank ").skip(1).filter_map(number).collect()
}

#[track_caller]
fn assert_disagreement(error: &Error, parts: &[&str]) {
    assert!(matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Rejected), "{error:?}");
    assert_mentions(error, &[&["the ranks disagree on the "], parts].concat());
}

fn any_two_calls_that_differ_fail_every_rank_by_the_next(transport: Transport) {
    let calls = Call::all();
    let pairs = calls.iter().flat_map(|&usual| calls.iter().map(move |&odd| (usual, odd)));
    let pairs: Vec<_> = pairs.filter(|(usual, odd)| usual.difference(*odd).is_some()).collect();
    // The bits say which ranks make the odd call. Each case takes a share of the pairs, as there are hundreds.
    for (size, odd_ranks, share) in
        [(2, 0b10, 1), (3, 0b010, 3), (4, 0b1100, 5), (5, 0b1_0000, 7), (7, 0b010_1001, 11)]
    {
        let is_odd = |rank: usize| odd_ranks >> rank & 1 == 1;
        job(transport, size, |job, world| {
            let pairs: Vec<_> = pairs.iter().step_by(share).collect();
            let groups: Vec<_> = pairs.iter().map(|_| world.split(job, 0, 0).unwrap()).collect();
            let start = |(&&(usual, odd), group): (&&(Call, Call), &Group)| {
                if is_odd(world.rank()) { odd } else { usual }.start(job, group)
            };
            let firsts: Vec<_> = pairs.iter().zip(&groups).map(start).collect();
            let firsts: Vec<_> = firsts.into_iter().map(|wait| wait(job)).collect();
            // Of all collectives, this needs the least from the others.
            let seconds: Vec<_> =
                groups.iter().map(|group| later(group.start_broadcast(job, 0, [0u8]))).collect();
            for ((first, second), (usual, odd)) in firsts.into_iter().zip(seconds).zip(pairs) {
                let Err(error) = first.and(second(job)) else {
                    panic!("{world:?} agreed on {usual:?} and {odd:?}")
                };
                assert_disagreement(
                    &error,
                    &[&format!("{} of collective 1:", usual.difference(*odd).unwrap())],
                );
                let ranks = ranks_in(&error.to_string());
                assert!(ranks.len() == 2 && is_odd(ranks[0]) != is_odd(ranks[1]), "{error}");
            }
            all_of_them(job, world, 0, 24);
        });
    }
}

fn the_error_gives_both_calls(transport: Transport) {
    job(transport, 2, |job, world| {
        let (rank, group) = (world.rank(), world.split(job, 0, 0).unwrap());
        let result = group.allreduce(job, &mut [1.0f64], [Operation::Sum, Operation::Max][rank]);
        let calls = ["rank 0 called allreduce(sum, float64)", "rank 1 called allreduce(max, float64)"];
        assert_disagreement(&result.unwrap_err(), &calls);

        // Each waits for the other, and neither sends.
        let group = world.split(job, 0, 1 - rank as u64).unwrap();
        group.barrier(job).unwrap();
        let error = group.broadcast(job, rank, &mut [0i8]).unwrap_err();
        let call = "rank 0 (the job's rank 1) called broadcast(root 1, int8)";
        assert_disagreement(&error, &["root of collective 2", call]);
    });
}

fn a_root_that_has_left_is_still_named(transport: Transport) {
    type Call = fn(&mut Job, &Group) -> Result<()>;
    let calls: [(Call, &str); 3] = [
        (|job, world| world.allreduce(job, &mut [1u32], Operation::Sum), "kind"),
        (|job, world| world.broadcast(job, 0, &mut [1f32]), "element type"),
        (|job, world| world.broadcast(job, 0, &mut [1u32; 2]), "length"),
    ];
    for (call, what) in calls {
        let has_left = Barrier::new(2);
        job_by_value(transport, 2, |mut job, world| {
            world.barrier(&mut job).unwrap();
            if world.rank() == 0 {
                world.broadcast(&mut job, 0, &mut [1u32]).unwrap();
                job.close().unwrap();
                has_left.wait();
            } else {
                has_left.wait();
                assert_disagreement(
                    &call(&mut job, &world).unwrap_err(),
                    &[what, "broadcast(root 0, uint32"],
                );
            }
        });
    }
}

/// Rank 2 sends only to rank 1, drops its group and makes no further call. Rank 0 gets no data that
/// shows the difference.
fn a_rank_that_computes_is_still_compared_with(transport: Transport) {
    job(transport, 3, |job, world| {
        let group = world.split(job, 0, 0).unwrap();
        match group.rank() {
            0 => assert_disagreement(&group.broadcast(job, 2, &mut [0u8]).unwrap_err(), &["kind", "rank 2"]),
            1 => {}
            _ => drop(group.reduce(job, 1, &mut [0u8], Operation::Sum)),
        }
    });
}

fn plain_bytes_agree_with_any_type_and_hide_no_other(transport: Transport) {
    let types = [ElementType::BYTES, ElementType::of::<f32>(), ElementType::named("int32")];
    job(transport, 4, |job, world| {
        let mut values = [world.rank() as u8; 4];
        for root in 0..4 {
            world
                .with_element_type(types[world.rank() % 2].clone())
                .broadcast(job, root, &mut values)
                .unwrap();
        }
        assert_eq!(values, [0; 4]);

        // In the first, rank 2 passes rank 0's values to rank 3. In the second, no typed rank hears from the other.
        for picks in [[1, 0, 0, 2], [0, 1, 0, 2]] {
            let group = world.split(job, 0, 0).unwrap().with_element_type(types[picks[world.rank()]].clone());
            let result = group.broadcast(job, 0, &mut values);
            if picks[0] == 1 && group.rank() == 3 {
                // An inquiry from the root may come before the data.
                let text = result.as_ref().unwrap_err().to_string();
                let passed_on =
                    "rank 2 called broadcast(root 0, plain bytes that another rank gives as float32)";
                assert!(text.contains(passed_on) || text.contains("rank 0 called"), "{text}");
            }
            assert_disagreement(
                &error_of(job, &group, result),
                &["element type of collective 1", "float32", " int32"],
            );
        }
    });
}

fn a_type_is_checked_by_a_collective_that_overlaps(transport: Transport) {
    let has_started = Barrier::new(2);
    job(transport, 2, |job, world| {
        world.barrier(job).unwrap();
        if world.rank() == 0 {
            has_started.wait();
            let result = world.broadcast(job, 0, &mut [1f32]);
            assert_disagreement(&error_of(job, world, result), &["float32", "uint32"]);
        } else {
            // Its part of the barrier leaves before it can know of the difference.
            let (broadcast, barrier) = (world.start_broadcast(job, 0, [1u32]), world.start_barrier(job));
            has_started.wait();
            assert!(job.wait(broadcast).is_err() && job.wait(barrier).is_err());
        }
    });
}

#[allow(unsafe_code)]
fn arrays_count_as_their_elements_and_structs_by_name(transport: Transport) {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Wrapper<T>(T);
    // SAFETY: it has the bytes of an element, and no others.
    unsafe impl<T: Element> Element for Wrapper<T> {}

    job(transport, 2, |job, world| {
        let mut values = [[world.rank() as u64; 2]; 2];
        match world.rank() {
            0 => world.broadcast(job, 1, &mut values).unwrap(),
            _ => world.broadcast(job, 1, &mut [1usize; 4]).unwrap(),
        }
        assert_eq!(values, [[1; 2]; 2]);
        world.allgather(job, &[Wrapper(1f32)], &mut [Wrapper(0.0); 2]).unwrap();
        let result = match world.rank() {
            0 => world.allgather(job, &[Wrapper(1f32)], &mut [Wrapper(0.0); 2]),
            _ => world.allgather(job, &[Wrapper(1i32)], &mut [Wrapper(0); 2]),
        };
        assert_disagreement(&result.unwrap_err(), &["element type", "Wrapper<"]);
    });
}

/// The others wait long enough to inquire, before and after the slow rank has made its call.
fn a_slow_rank_is_no_disagreement(transport: Transport) {
    job(transport, 3, |job, world| {
        for slow in 0..3 {
            if world.rank() == slow {
                thread::sleep(Duration::from_millis(120));
            }
            all_of_them(job, world, slow, 24);
        }
    });
}

fn halos_must_agree_on_type_and_shape(transport: Transport) {
    job(transport, 3, |job, world| {
        let torus = world.torus(job, &Grid::new(&[3, 1, 1], &[true, false, false]).unwrap()).unwrap();
        let is_odd = torus.rank() == 2;
        // The faces have as many bytes.
        for odd in [([4, 6, 4], 1), ([4, 6, 2], 2)] {
            let (sites, depth) = if is_odd { odd } else { ([4, 4, 6], 1) };
            let error = failure(torus.halo::<u8>(job, &sites, depth), ErrorKind::InvalidInput);
            assert_mentions(error, &["ranks 1 and 2", "[1, 4, 6] sites"]);
        }
        let result = if is_odd {
            torus.halo::<i32>(job, &[2; 3], 1).map(drop)
        } else {
            torus.halo::<f32>(job, &[2; 3], 1).map(drop)
        };
        assert_disagreement(&result.unwrap_err(), &["element type", "halo(int32)", "halo(float32)"]);
    });
}

fn a_halo_exchange_has_its_place_among_the_collectives(transport: Transport) {
    job(transport, 4, |job, world| {
        for (what, blocks) in [("kind", true), ("kind", false), ("halo", true), ("halo", false)] {
            let torus = world.torus(job, &Grid::new(&[4], &[true]).unwrap()).unwrap();
            let mut halos = [(); 2].map(|()| torus.halo::<u8>(job, &[1], 1).unwrap());
            // A long run of exchanges must not hide which call differed.
            (0..300).for_each(|_| halos[0].exchange(job, &mut [0; 3]).unwrap());
            let halo = &mut halos[usize::from(torus.rank() == 0)];
            let result = match (torus.rank(), what, blocks) {
                (0, "kind", _) => torus.broadcast(job, 0, &mut [0u8]),
                (.., true) => halo.exchange(job, &mut [0; 3]),
                _ => later(halo.start_exchange(job, [0; 3]))(job),
            };
            let difference = format!("{what} of collective 303");
            assert_disagreement(&error_of(job, &torus, result), &[&difference, "halo exchange"]);
        }
    });
}

fn a_halo_exchange_checks_the_broadcast_before_it(transport: Transport) {
    job(transport, 2, |job, world| {
        for blocks in [true, false] {
            let torus = world.torus(job, &Grid::new(&[2], &[true]).unwrap()).unwrap();
            let mut halo = torus.halo::<u8>(job, &[1], 1).unwrap();
            let mut step = |root: usize| {
                torus.broadcast(job, root, &mut [0u8])?;
                if blocks {
                    halo.exchange(job, &mut [0; 3])
                } else {
                    later(halo.start_exchange(job, [0; 3]))(job)
                }
            };
            step(0).unwrap();
            assert_disagreement(&step(torus.rank()).unwrap_err(), &["root of collective 4"]);
        }
    });
}

/// Rank 0 makes one extra call that need not wait, and then exchanges like the others.
fn a_series_of_exchanges_fails_every_rank_by_the_next(transport: Transport) {
    for (size, wraps) in [(2, true), (3, true), (3, false), (4, true), (9, true)] {
        job(transport, size, |job, world| {
            let cases = ["broadcast", "barrier", "exchange"]
                .into_iter()
                .flat_map(|extra| (0..4).map(move |case| (extra, case)));
            for (extra, case) in cases {
                let (earlier, blocks) = (case / 2, case % 2 == 0);
                let torus = world.torus(job, &Grid::new(&[size], &[wraps]).unwrap()).unwrap();
                let [mut halo, mut other] = [(); 2].map(|()| torus.halo::<u8>(job, &[1], 1).unwrap());
                let mut exchange = |job: &mut Job| {
                    if blocks {
                        halo.exchange(job, &mut [0; 3])
                    } else {
                        later(halo.start_exchange(job, [0; 3]))(job)
                    }
                };
                (0..earlier).for_each(|_| exchange(job).unwrap());
                let odd = (torus.rank() == 0).then(|| match extra {
                    "broadcast" => later(torus.start_broadcast(job, 0, [0u8])),
                    "barrier" => later(torus.start_barrier(job)),
                    _ => later(other.start_exchange(job, [0; 3])),
                });
                let result = exchange(job).and_then(|()| exchange(job));
                let Err(error) = result.and(odd.map_or(Ok(()), |wait| wait(job))) else {
                    panic!("{torus:?} missed an extra {extra} in case {case}")
                };
                assert_disagreement(&error, &[&format!("of collective {}:", 3 + earlier), "halo exchange"]);
            }
        });
    }
}

fn exchanges_in_another_order_fail_every_rank(transport: Transport) {
    for size in [2, 8] {
        job(transport, size, |job, world| {
            let torus = world.torus(job, &Grid::new(&[size], &[true]).unwrap()).unwrap();
            let mut halos = [(); 2].map(|()| torus.halo::<u8>(job, &[1], 1).unwrap());
            halos.rotate_left(usize::from(torus.rank() == 0));
            let [first, second] = halos.each_mut().map(|halo| later(halo.start_exchange(job, [0; 3])));
            assert_disagreement(&first(job).and(second(job)).unwrap_err(), &["halo of collective 3"]);
        });
    }
}

fn functions_that_differ_fail_every_rank(transport: Transport) {
    for size in [2, 3, 5] {
        job(transport, size, |job, world| {
            for (odd, count) in (0..size).flat_map(|odd| [(odd, 1), (odd, 20 * KIB)]) {
                for root in [None, Some(0), Some(size - 1)] {
                    let group = world.split(job, 0, 0).unwrap();
                    let is_odd = group.rank() == odd;
                    let function = move |a: f64, b: f64| if is_odd { a.max(b) } else { a + b };
                    // Only one element tells a sum from a maximum, and only in the values of ranks 0 and 1.
                    let mut values = vec![0.0; count];
                    values[count / 3] = f64::from(group.rank() < 2);
                    let result = match root {
                        Some(root) => group.reduce(job, root, &mut values, function),
                        None => group.allreduce(job, &mut values, function),
                    };
                    assert_disagreement(
                        &result.unwrap_err(),
                        &["operation of collective 1", "functions of ranks"],
                    );
                }
            }
        });
    }
}

fn equal_functions_agree_and_see_only_real_values(transport: Transport) {
    for size in [2, 3, 5] {
        job(transport, size, |job, world| {
            let rank = world.rank() as u64;
            for count in [0, 1, 5, 20 * KIB] {
                // Each element has its position, and a bit for each rank that it stands for.
                let own: Vec<_> = (0..count as u64).map(|at| [at, 1 << rank]).collect();
                let all: Vec<_> = own.iter().map(|&[at, _]| [at, (1 << size) - 1]).collect();
                let function = |a: [u64; 2], b: [u64; 2]| {
                    assert!(a[0] == b[0] && 0 < a[1] && a[1] < b[1] && a[1] & b[1] == 0);
                    [a[0], a[1] | b[1]]
                };
                let (mut reduced, mut everywhere) = (own.clone(), own.clone());
                world.reduce(job, 1, &mut reduced, function).unwrap();
                world.allreduce(job, &mut everywhere, function).unwrap();
                let (mut named, mut named_everywhere) = (own.clone(), own.clone());
                world.reduce(job, 1, &mut named, NamedFunction::new("union", function)).unwrap();
                world.allreduce(job, &mut named_everywhere, NamedFunction::new("union", function)).unwrap();
                assert!(named == reduced && named_everywhere == everywhere);
                assert!(everywhere == all && reduced == if rank == 1 { all } else { own });
            }
        });
    }
}

/// A NaN's bits and the rounding are up to the compiler, so they are no disagreement either.
fn functions_that_differ_only_in_rounding_give_the_same_bits(transport: Transport) {
    for (size, count) in [(2, 2), (3, 20 * KIB), (5, 2)] {
        let results = job(transport, size, |job, world| {
            let (rank, mut values) = (world.rank() as u64, vec![1.0; count]);
            values[0] = f64::from_bits(f64::NAN.to_bits() + rank);
            let rounded = |a: f64, b: f64| if rank == 0 { (b + a).next_up() } else { a + b };
            world.allreduce(job, &mut values, rounded).unwrap();
            values.into_iter().map(f64::to_bits).collect::<Vec<_>>()
        });
        assert!(results.iter().all(|result| *result == results[0]), "{size} ranks got different results");
    }
}

fn named_functions_are_compared_by_name(transport: Transport) {
    job(transport, 3, |job, world| {
        let name = if world.rank() == 2 { "total" } else { "sum" };
        let result = world.allreduce(job, &mut [1u64], NamedFunction::new(name, |a: u64, b: u64| a + b));
        assert_disagreement(&result.unwrap_err(), &["name of the function of collective 1"]);
    });
}
