//! 1,024 workers go through wireup, a halo exchange and an allreduce. `--nocapture` shows what each one costs.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use lanewire_sim::{
    Context, Grid, Job, Network, Operation, Side, Simulation, compute, exchange_addresses, is_simulator,
};

/// The bytes that the simulated programs hold.
static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(if is_simulator() { 0 } else { layout.size() }, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.fetch_sub(if is_simulator() { 0 } else { layout.size() }, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// For one worker, on average.
#[derive(Debug)]
struct Cost {
    kibibytes: usize,
    connections: u64,
    messages: usize,
    packets: u64,
}

fn work(job: &mut Job) {
    let (world, size) = (job.world().unwrap(), job.size());
    let torus = world.torus(job, &Grid::balanced(size, &[true; 3]).unwrap()).unwrap();
    let (mut halo, rank) = (torus.staged_halo::<u64>(job, &[16; 3]).unwrap(), torus.rank());
    let faces = (0..3).flat_map(|dimension| [Side::Low, Side::High].map(|side| (dimension, side)));
    faces.clone().for_each(|(dimension, side)| halo.outgoing(dimension, side).fill(rank as u64));
    halo.start(job).and_then(|()| halo.wait(job)).unwrap();
    for (dimension, side) in faces {
        assert_eq!(halo.incoming(dimension, side), [torus.neighbour(dimension, side).unwrap() as u64; 16]);
    }
    let mut sum = [rank];
    world.allreduce(job, &mut sum, Operation::Sum).unwrap();
    assert_eq!(sum, [size * (size - 1) / 2]);
}

fn cost(hosts: usize) -> Cost {
    const PAUSE: Duration = Duration::from_millis(900);
    let (before, totals) = (HELD.load(Relaxed), Arc::new([0, 0].map(AtomicUsize::new)));
    let (networks, counted) = (vec![Network { loss: 0.001, ..Network::default() }], totals.clone());
    let simulation = Simulation { seed: hosts as u64, hosts, networks, limit: Duration::from_secs(60) };
    let report = simulation.run(move |host| {
        let settings = Context::builder().ignore_environment().transports("udp").spin(Duration::ZERO);
        let worker = settings.build().unwrap().worker().unwrap();
        let addresses = exchange_addresses(&worker);
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        drop(addresses);
        work(&mut job);
        let sent: u64 = job.stats().unwrap().lanes.iter().map(|lane| lane.messages_sent).sum();
        counted[0].fetch_add(sent as usize, Relaxed);
        // The pauses keep every worker open while host 0 measures the memory.
        compute(PAUSE);
        if host == 0 {
            counted[1].store(HELD.load(Relaxed).wrapping_sub(before), Relaxed);
        }
        compute(PAUSE);
        job.close().unwrap();
    });
    let (report, [messages, held]) =
        (report.unwrap(), [0, 1].map(|index| totals[index].load(Relaxed) / hosts));
    let cost = Cost {
        kibibytes: held >> 10,
        connections: 2 * report.connections / hosts as u64,
        messages,
        packets: report.packets / hosts as u64,
    };
    println!("{hosts} workers: {cost:?}");
    cost
}

#[test]
fn a_thousand_workers_cost_each_little_more_than_sixty_four() {
    let (small, large) = (cost(64), cost(1024));
    assert!(
        large.connections <= 2 * small.connections
            && large.messages <= 2 * small.messages
            && large.packets <= 4 * small.packets
    );
    assert!(large.kibibytes < small.kibibytes + 640, "an endpoint for each rank would take 2 MiB");
}
