//! Many workers join through a launcher, build a torus, exchange a halo and run an allreduce. `--nocapture` shows what each costs.
//!
//! The memory is a worker's whole heap while it rests after that work. It leaves out stacks, and what the simulator holds in place of
//! the kernel and the launcher. The peak is shown but not limited: it comes while the torus and the halo are made, and grows with the job.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use lanewire_sim::{Context, Grid, Job, Network, Operation, Side, Simulation, compute, is_simulator, join};

/// The bytes that the simulated programs hold. It starts above 0, as they free a few that the simulator has allocated.
static HELD: AtomicUsize = AtomicUsize::new(1 << 30);

static PEAK: AtomicUsize = AtomicUsize::new(0);
/// The counts are the process's, so only one simulation may run at a time.
static ALONE: Mutex<()> = Mutex::new(());

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !is_simulator() {
            PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        }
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
    peak_kibibytes: usize,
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

fn cost(hosts: usize, transport: &'static str) -> Cost {
    const PAUSE: Duration = Duration::from_millis(900);
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let (before, totals) = (HELD.load(Relaxed), Arc::new([0, 0].map(AtomicUsize::new)));
    PEAK.store(before, Relaxed);
    let (networks, counted) = (vec![Network { loss: 0.001, ..Network::default() }], totals.clone());
    let simulation = Simulation { seed: hosts as u64, hosts, networks, limit: Duration::from_secs(60) };
    let report = simulation.run(move |host| {
        let settings = Context::builder().ignore_environment().transports(transport).spin(Duration::ZERO);
        let mut job = join(&settings.build().unwrap()).unwrap();
        work(&mut job);
        let sent: u64 = job.stats().unwrap().lanes.iter().map(|lane| lane.messages_sent).sum();
        counted[0].fetch_add(sent as usize, Relaxed);
        // The pauses keep every worker open while host 0 measures the memory.
        compute(PAUSE);
        if host == 0 {
            counted[1].store(HELD.load(Relaxed) - before, Relaxed);
        }
        compute(PAUSE);
        job.close().unwrap();
    });
    let after = HELD.load(Relaxed);
    assert!(after.abs_diff(before) < hosts << 10, "the count has drifted from {before} to {after}");
    let (report, [messages, held]) =
        (report.unwrap(), [0, 1].map(|index| totals[index].load(Relaxed) / hosts));
    let cost = Cost {
        kibibytes: held >> 10,
        peak_kibibytes: ((PEAK.load(Relaxed) - before) / hosts) >> 10,
        connections: 2 * report.connections / hosts as u64,
        messages,
        packets: report.packets / hosts as u64,
    };
    println!("{hosts} workers on {transport}: {cost:?}");
    cost
}

/// Compares a job with one of 64, whose workers may hold less by this factor.
fn compare(hosts: usize, transport: &'static str, factor: f64) {
    let (small, large) = (cost(64, transport), cost(hosts, transport));
    assert!(large.kibibytes as f64 <= factor * small.kibibytes as f64, "{large:?} beside {small:?}");
    assert!(small.kibibytes <= small.peak_kibibytes && small.kibibytes < 200, "{small:?}");
    let doublings = u64::from((hosts / 64).ilog2());
    assert!(large.connections <= small.connections + 4 * doublings, "{large:?} beside {small:?}");
    assert!(large.messages <= small.messages + 6 * doublings as usize, "{large:?} beside {small:?}");
    assert!(large.packets <= small.packets * (hosts as u64 / 64).isqrt() * 2, "{large:?} beside {small:?}");
}

/// Two of the six doublings from 64 to 4,096 may take a third of the growth that is allowed for all.
#[test]
fn a_worker_among_256_holds_at_most_a_third_more_than_one_among_64() {
    compare(256, "udp", 1.33);
    compare(256, "tcp", 1.33);
}

#[test]
fn a_thousand_workers_cost_each_little_more_than_sixty_four() {
    let (small, large) = (cost(64, "udp"), cost(1024, "udp"));
    assert!(
        large.connections <= 2 * small.connections
            && large.messages <= 2 * small.messages
            && large.packets <= 4 * small.packets
    );
    assert!(2 * large.kibibytes < 3 * small.kibibytes, "{large:?} beside {small:?}");
}

#[test]
#[ignore = "takes minutes; docs/testing.md has its command"]
fn a_worker_among_4096_holds_at_most_twice_as_much_as_one_among_64() {
    compare(4096, "udp", 2.0);
    compare(4096, "tcp", 2.0);
}
