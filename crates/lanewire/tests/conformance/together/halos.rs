//! Halo exchanges, against the values that the global lattice has at each ghost.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use lanewire::{ErrorKind, Grid, Side, Torus};

use super::job;
use crate::support::{MIB, Transport, assert_mentions, assert_pattern, eventually, failure, pattern};

between_workers!(
    ghosts_get_the_neighbours_faces,
    a_neighbour_may_be_a_step_ahead,
    staged_faces_reach_the_opposite_side,
    faces_that_do_not_fit_fail_every_rank,
);

const UNTOUCHED: u64 = u64::MAX;

/// One rank's share of a lattice, on which the ranks at odd coordinates have one more layer.
struct Share<'a> {
    torus: &'a Torus,
    least: usize,
    depth: usize,
}

impl Share<'_> {
    fn start(&self, coordinate: usize) -> usize {
        coordinate * self.least + coordinate / 2
    }

    fn sites(&self) -> Vec<usize> {
        self.torus.coordinates().iter().map(|&at| self.start(at + 1) - self.start(at)).collect()
    }

    /// The array in one step, before or after the exchange.
    fn array(&self, step: usize, has_ghosts: bool) -> Vec<u64> {
        let (grid, sites) = (self.torus.grid(), self.sites());
        let value = |mut index: usize| {
            let (mut value, mut outside) = (step as u64, 0);
            for dimension in (0..sites.len()).rev() {
                let padded = sites[dimension] + 2 * self.depth;
                let local = (index % padded) as isize - self.depth as isize;
                let global = local + self.start(self.torus.coordinates()[dimension]) as isize;
                let whole = self.start(grid.extents()[dimension]) as isize;
                outside += usize::from(!(0..sites[dimension] as isize).contains(&local));
                if outside > usize::from(has_ghosts)
                    || !(grid.periodic()[dimension] || (0..whole).contains(&global))
                {
                    return UNTOUCHED;
                }
                (value, index) = (value * whole as u64 + global.rem_euclid(whole) as u64, index / padded);
            }
            value
        };
        (0..sites.iter().map(|extent| extent + 2 * self.depth).product()).map(value).collect()
    }
}

fn ghosts_get_the_neighbours_faces(transport: Transport) {
    // The ranks in each dimension, the least sites of each, and the depth.
    let shapes: [(&[usize], usize, usize); 14] = [
        (&[1], 1, 1),
        (&[1, 1, 1], 3, 2),
        (&[2], 2, 2),
        (&[2], 2, 0),
        (&[1, 2], 300, 1),
        (&[2, 1, 1], 40, 20),
        (&[2, 1, 1, 1], 4, 1),
        (&[1, 1, 1, 1, 1, 1, 1, 2], 1, 1),
        (&[5], 1, 1),
        (&[3, 2], 4, 1),
        (&[1, 3, 2], 2, 2),
        (&[2, 2, 2], 3, 1),
        (&[2, 1, 2, 2], 2, 2),
        (&[1, 2, 1, 2, 2], 2, 1),
    ];
    let size_of = |extents: &[usize]| extents.iter().product::<usize>();
    for shapes in shapes.chunk_by(|a, b| size_of(a.0) == size_of(b.0)) {
        job(transport, size_of(shapes[0].0), |job, world| {
            for (&(extents, least, depth), wraps) in
                shapes.iter().flat_map(|shape| [0xff, 0, 0xaa].map(|wraps| (shape, wraps)))
            {
                let periodic: Vec<_> =
                    (0..extents.len()).map(|dimension| wraps >> dimension & 1 == 1).collect();
                let torus = world.torus(job, &Grid::new(extents, &periodic).unwrap()).unwrap();
                let share = Share { torus: &torus, least, depth };
                let mut halo = torus.halo(job, &share.sites(), depth).unwrap();
                for step in 0..3 {
                    let mut array = share.array(step, false);
                    assert_eq!(halo.array_len(), array.len());
                    halo.exchange(job, &mut array).unwrap();
                    assert!(array == share.array(step, true), "step {step} on {torus:?}");
                }
            }
        });
    }
}

fn a_neighbour_may_be_a_step_ahead(transport: Transport) {
    const STEPS: usize = 40;
    let started = AtomicUsize::new(0);
    job(transport, 2, |job, world| {
        let torus = world.torus(job, &Grid::new(&[2, 1], &[true; 2]).unwrap()).unwrap();
        let share = Share { torus: &torus, least: 50, depth: 1 };
        let mut halo = torus.halo(job, &share.sites(), 1).unwrap();
        for step in 0..STEPS {
            let mut array = share.array(step, false);
            halo.start(job, &array).unwrap();
            // What was started no longer depends on the array.
            array.fill(0);
            if torus.rank() == 0 {
                started.store(step + 1, SeqCst);
            } else {
                eventually(|| started.load(SeqCst) >= STEPS.min(step + 2));
                job.progress().unwrap();
            }
            array = share.array(step, false);
            halo.wait(job, &mut array).unwrap();
            assert!(array == share.array(step, true), "step {step}");
        }
    });
}

fn staged_faces_reach_the_opposite_side(transport: Transport) {
    // The last faces are too long for the queue of copies.
    for (extents, counts) in
        [([3, 2, 1], [5, 70_000, 1]), ([2, 2, 1], [0, 3, 9]), ([2, 1, 1], [9 * MIB, 0, 0])]
    {
        let grid = Grid::new(&extents, &[true, false, true]).unwrap();
        let faces = || (0..3).flat_map(|at| [(at, Side::Low, Side::High), (at, Side::High, Side::Low)]);
        job(transport, grid.size(), |job, world| {
            let torus = world.torus(job, &grid).unwrap();
            let mut halo = torus.staged_halo::<u8>(job, &counts).unwrap();
            for step in 0..3 {
                let seed = |rank: usize, at: usize, side: Side| {
                    (step * 1000 + rank * 10 + at * 2 + side as usize) as u64
                };
                for (at, side, _) in faces() {
                    halo.outgoing(at, side)
                        .copy_from_slice(&pattern(seed(torus.rank(), at, side), counts[at]));
                }
                halo.start(job).unwrap();
                faces().for_each(|(at, side, _)| halo.outgoing(at, side).fill(0));
                halo.wait(job).unwrap();
                for (at, side, opposite) in faces() {
                    match torus.neighbour(at, side) {
                        Some(rank) => {
                            assert_pattern(halo.incoming(at, side), seed(rank, at, opposite), counts[at])
                        }
                        None => assert!(halo.incoming(at, side) == vec![0; counts[at]]),
                    }
                }
            }
        });
    }
}

fn faces_that_do_not_fit_fail_every_rank(transport: Transport) {
    job(transport, 3, |job, world| {
        let torus = world.torus(job, &Grid::new(&[3, 1], &[false, true]).unwrap()).unwrap();
        let error = failure(torus.halo::<u8>(job, &[4, 4 + torus.rank() / 2], 1), ErrorKind::InvalidInput);
        assert_mentions(error, &["ranks 1 and 2 are neighbours"]);

        // One rank's faces are past the limit on allocations.
        let result = torus.staged_halo::<u8>(job, &[1, if torus.rank() == 0 { 1 << 50 } else { 1 }]);
        failure(result, if torus.rank() == 0 { ErrorKind::Limit } else { ErrorKind::Rejected });
    });
}
