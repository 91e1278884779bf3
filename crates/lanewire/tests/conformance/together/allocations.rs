//! Small blocking collectives and halos allocate nothing once they are warm.

use lanewire::{Grid, Operation};

use super::job;
use crate::{buffers::ALLOCATIONS, support::Transport};

between_workers!(small_collectives_make_no_allocation);

/// Tables grow at first, and a stream's log takes a new block now and then.
fn assert_none_once_warm(mut step: impl FnMut()) {
    let mut allocations_in_20_steps = || {
        let before = ALLOCATIONS.get();
        (0..20).for_each(|_| step());
        ALLOCATIONS.get() - before
    };
    let counts: Vec<_> = (0..20).map(|_| allocations_in_20_steps()).collect();
    assert!(counts.contains(&0), "{counts:?}");
}

fn small_collectives_make_no_allocation(transport: Transport) {
    job(transport, 3, |job, world| {
        assert_none_once_warm(|| {
            world.barrier(job).unwrap();
            world.broadcast(job, 1, &mut [1u64]).unwrap();
            world.reduce(job, 2, &mut [1u64], |a: u64, b: u64| a + b).unwrap();
            world.allreduce(job, &mut [1.0f64], Operation::Sum).unwrap();
            world.allgather(job, &[1u64], &mut [0; 3]).unwrap();
            world.all_to_all(job, &[1u64; 3], &mut [0; 3]).unwrap();
        });
    });
}

#[test]
fn a_halo_on_shm_makes_no_allocation() {
    crate::support::watched(|| {
        // Every second exchange includes a barrier, as the halos alternate.
        job(Transport::SHM, 2, |job, world| {
            let torus = world.torus(job, &Grid::balanced(2, &[true; 4]).unwrap()).unwrap();
            let mut halo = torus.halo(job, &[4; 4], 1).unwrap();
            let mut staged = torus.staged_halo::<f32>(job, &[9; 4]).unwrap();
            let mut array = vec![0.0f64; halo.array_len()];
            assert_none_once_warm(|| {
                halo.exchange(job, &mut array).unwrap();
                staged.start(job).and_then(|()| staged.wait(job)).unwrap();
            });
        });
    });
}
