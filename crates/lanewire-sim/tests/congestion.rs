//! How udp shares a path. Speeds are in virtual time, so they are the same on every machine.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use lanewire_sim::{Context, Job, Network, Simulation, elapsed, exchange_addresses};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Streams 8 MiB, and gives the time that this took and the packets that counted as lost.
fn stream(transport: &'static str, network: Network, seed: u64) -> (Duration, u64) {
    let simulation = Simulation { seed, hosts: 2, networks: vec![network], limit: Duration::from_secs(300) };
    let outcome = Arc::new(Mutex::new(None));
    let shared = outcome.clone();
    let report = simulation.run(move |host| {
        let settings = Context::builder().ignore_environment().transports(transport).spin(Duration::ZERO);
        let worker = settings.set("encrypt", "0").build().unwrap().worker().unwrap();
        let addresses = exchange_addresses(&worker);
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let (peer, mut buffer) = (job.peer(1 - host).unwrap(), vec![0u8; 8 << 20]);
        if host == 0 {
            job.wait_connected(peer).unwrap();
            let start = elapsed();
            job.send(peer, 1, &buffer).unwrap();
            job.recv(2, &mut [0u8]).unwrap();
            let lost = job.stats().unwrap().lanes.iter().map(|lane| lane.lost_packets).sum();
            *shared.lock().unwrap() = Some((elapsed() - start, lost));
        } else {
            job.recv(1, &mut buffer).unwrap();
            job.send(peer, 2, &[0u8]).unwrap();
        }
        job.close().unwrap();
    });
    report.unwrap();
    outcome.lock().unwrap().unwrap()
}

#[test]
fn udp_keeps_half_its_speed_and_half_of_tcps_on_a_path_that_reorders() {
    let in_order = Network { delay: 2 * MILLISECOND, rate: 1e8, ..Network::default() };
    let reordering = Network { delay: MILLISECOND, jitter: 2 * MILLISECOND, ..in_order };
    let best = stream("tcp", in_order, 1).0.min(stream("udp", in_order, 1).0);
    for seed in 1..=3 {
        let (time, lost) = stream("udp", reordering, seed);
        assert!(time <= 2 * best, "{time:?} against {best:?}, with {lost} packets lost");
    }
}

#[test]
fn marks_fill_a_slow_link_without_a_loss() {
    let (time, lost) = stream("udp", Network { rate: 1e8, ..Network::default() }, 1);
    assert!(lost == 0 && time < 100 * MILLISECOND, "{lost} packets lost in {time:?}");
}

#[test]
fn pacing_lets_the_window_grow_on_a_long_path_with_a_short_queue() {
    // Sent in one burst, a window would fill the queue long before the path, and take 1.8 s.
    let (time, lost) = stream("udp", Network { delay: 20 * MILLISECOND, rate: 1e8, ..Network::default() }, 1);
    assert!(time < 700 * MILLISECOND, "{lost} packets lost in {time:?}");
}
