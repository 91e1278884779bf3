//! How many system calls messages take over tcp. A simulated count is exact, where a time would be noise.

use std::time::Duration;

use lanewire_sim::{Context, Job, Network, Simulation, exchange_addresses};

fn writes_in_a_ping_pong(len: usize, rounds: usize) -> u64 {
    let networks = vec![Network::default()];
    let simulation = Simulation { seed: 1, hosts: 2, networks, limit: Duration::from_secs(300) };
    let report = simulation.run(move |host| {
        let settings = Context::builder().ignore_environment().transports("tcp").spin(Duration::ZERO);
        let worker = settings.set("eager_limit", "256K").build().unwrap().worker().unwrap();
        let addresses = exchange_addresses(&worker);
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let (peer, mut buffer) = (job.peer(1 - host).unwrap(), vec![0u8; len]);
        for turn in 0..2 * rounds {
            if turn % 2 == host {
                job.send(peer, 1, &buffer).unwrap();
            } else {
                job.recv(1, &mut buffer).unwrap();
            }
        }
        job.close().unwrap();
    });
    report.unwrap().writes
}

#[test]
fn acknowledgements_and_credit_ride_with_long_answers() {
    // The longest goes as a chunk, and still fits the model's socket.
    for len in [8 << 10, 32 << 10, 64 << 10, 80 << 10] {
        let writes = writes_in_a_ping_pong(len, 200) - writes_in_a_ping_pong(len, 100);
        assert!((198..=202).contains(&writes), "{writes} writes for 200 messages of {len} bytes");
    }
}
