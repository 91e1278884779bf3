//! The library's promises, on hundreds of seeded networks that lose, delay, repeat, cut and crash.
//!
//! `SEEDS=17..18 cargo test -p lanewire-sim --test promises` repeats one seed exactly, and a longer range searches on.

use std::{
    env,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use lanewire_sim::{
    Context, Cut, Endpoint, Envelope, ErrorKind, Fault, Filter, Job, Level, Network, Operation, Remote,
    Report, Result, Rights, Rng, Simulation, compute, elapsed, exchange_addresses, inject,
};

const SIZES: [usize; 10] = [0, 1, 8, 8, 50, 300, 1400, 3000, 20_000, 70_000];
/// Seeds that found bugs: a commit's reply lost to a reset, a round trip measured across a stop, and a
/// goodbye's acknowledgement lost to a reset.
const ONCE_FAILED: [u64; 4] = [1425, 1803, 9785, 10255];
const ROUNDS: usize = 4;
const PUT: usize = 90_000;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Debug)]
struct Scenario {
    seed: u64,
    hosts: usize,
    transports: &'static str,
    networks: Vec<Network>,
    is_encrypted: bool,
}

impl Scenario {
    fn random(seed: u64) -> (Self, Rng) {
        let mut rng = Rng::new(!seed);
        let network = |rng: &mut Rng| {
            let (delay, device_mtu) =
                (Duration::from_micros(rng.pick(&[5, 50, 2000])), rng.pick(&[1500, 9000, 9000]));
            Network {
                delay,
                jitter: delay * rng.pick(&[0, 0, 1, 3]),
                loss: rng.pick(&[0.0, 0.01, 0.05, 0.2]),
                duplication: rng.pick(&[0.0, 0.05]),
                rate: rng.pick(&[2e7, 1e8, 1e9]),
                device_mtu,
                path_mtu: rng.pick(&[device_mtu, device_mtu, 1400]),
            }
        };
        let networks = (0..rng.pick(&[1, 2, 2, 3])).map(|_| network(&mut rng)).collect();
        let (hosts, transports) = (rng.pick(&[2, 2, 3]), rng.pick(&["udp", "udp", "tcp", "tcp,udp"]));
        (Self { seed, hosts, transports, networks, is_encrypted: rng.chance(0.5) }, rng)
    }

    fn run(&self, program: impl Fn(Job) + Send + Sync + 'static) -> Report {
        let Self { seed, hosts, transports, is_encrypted, .. } = *self;
        let simulation =
            Simulation { seed, hosts, networks: self.networks.clone(), limit: Duration::from_secs(300) };
        let outcome = simulation.run(move |host| {
            let settings =
                Context::builder().ignore_environment().transports(transports).spin(Duration::ZERO);
            // One side's default is enough for encryption.
            let settings = if is_encrypted && host != 1 { settings } else { settings.encrypt(false) };
            let worker = settings.build().unwrap().worker().unwrap();
            let addresses = exchange_addresses(&worker);
            program(Job::from_addresses(worker, &addresses).unwrap());
        });
        outcome.unwrap_or_else(|why| panic!("{why}\nSEEDS={seed}..{} repeats {self:#?}", seed + 1))
    }

    /// Random faults that leave every pair a lane, or last less than the peer timeout.
    fn survivable(&self, rng: &mut Rng) -> Vec<(Duration, Fault)> {
        let (mut faults, mut at) = (Vec::new(), Duration::ZERO);
        for _ in 0..rng.below(4) {
            at += rng.within(ms(40));
            let (network, time) = (rng.below(self.networks.len()), rng.within(ms(2000)));
            let cut = rng.pick(&[Cut::All, Cut::All, Cut::Tcp, Cut::Udp]);
            match rng.below(4) {
                0 => faults.push((at, Fault::Reset(network))),
                1 => faults.push((at, Fault::Stop(rng.below(self.hosts), time))),
                _ => {
                    faults.extend([
                        (at, Fault::Cut(network, cut)),
                        (at + time, Fault::Cut(network, Cut::Nothing)),
                    ]);
                    at += if rng.chance(0.5) { time } else { Duration::ZERO };
                }
            }
        }
        faults
    }
}

/// Tests that run side by side must not share seeds, as worker ids are unique within a process.
fn seeds(own: Range<u64>) -> impl Iterator<Item = u64> {
    let asked = env::var("SEEDS").ok().map(|text| {
        let (from, to) = text.split_once("..").expect("SEEDS is a range, such as 17..18");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let class = own.start % 5;
    let found = if asked.is_none() { &ONCE_FAILED[..] } else { &[] };
    asked.unwrap_or(own).chain(found.iter().copied()).filter(move |seed| seed % 5 == class)
}

fn message(from: usize, to: usize, number: usize, len: usize) -> Vec<u8> {
    let mut bytes = [from, to, number, len].map(usize::to_le_bytes).concat()[1..].repeat(len / 31 + 1);
    bytes.truncate(len);
    bytes
}

fn others(job: &mut Job) -> Vec<(usize, Endpoint)> {
    let rank = job.rank();
    job.peers().unwrap().into_iter().enumerate().filter(|&(other, _)| other != rank).collect()
}

/// Sends every other rank messages of mixed sizes, and checks that theirs come whole, once and in order.
fn exchange(job: &mut Job, seed: u64, round: usize) -> Result<()> {
    let (rank, others, mut sends) = (job.rank(), others(job), Vec::new());
    let lens = |from: usize| {
        let mut rng = Rng::new(seed ^ (from << 40 | round << 48) as u64);
        (0..6)
            .map(move |index| (6 * round + index, if rng.chance(0.02) { 400_000 } else { rng.pick(&SIZES) }))
    };
    for &(other, peer) in &others {
        sends.extend(
            lens(rank)
                .map(|(number, len)| job.start_send(peer, number as u64, message(rank, other, number, len))),
        );
    }
    for &(other, peer) in &others {
        for (number, len) in lens(other) {
            let (status, payload) = job.recv_payload(Filter::any().source(peer))?;
            assert!(
                status.tag() == number as u64 && *payload == message(other, rank, number, len),
                "message {number} of {other}"
            );
        }
    }
    sends.into_iter().try_for_each(|send| Ok(job.wait(send).map(drop)?))
}

fn everything(seed: u64) -> Report {
    let (scenario, mut rng) = Scenario::random(seed);
    let (faults, tickets) = (scenario.survivable(&mut rng), Arc::new(Mutex::new(Vec::new())));
    let drawn = tickets.clone();
    let report = scenario.run(move |mut job| {
        let (rank, size, mut rng) = (job.rank(), job.size(), Rng::new(seed + job.rank() as u64));
        faults.iter().filter(|_| rank == 0).for_each(|&(after, fault)| inject(after, fault));
        let (region, counter) = (job.context().allocate(8 + PUT).unwrap(), job.context().counter().unwrap());
        let (world, mut keys) = (job.world().unwrap(), vec![counter.key(); 2 * size]);
        let own = [region.key(.., Rights::ALL).unwrap(), counter.key()];
        world.allgather(&mut job, &own, &mut keys).unwrap();
        let key = |index: usize| keys[index];
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let owner = usize::from(rank == 0);
        let ticket = Remote::at(job.peer(owner).unwrap(), key(2 * owner), 0);
        let target = Remote::at(job.peer(next).unwrap(), key(2 * next), 8).counter(key(2 * next + 1));
        for round in 0..ROUNDS {
            exchange(&mut job, seed, round).unwrap();
            let number = job.fetch(&ticket, Operation::Sum, 1u64).unwrap();
            drawn.lock().unwrap().push((owner, number));
            compute(rng.within(ms(20)) * rng.pick(&[0, 1]));
        }

        // The counter reaches its total only once every byte is in memory, whichever lanes carried them.
        let (put, mut landed) = (job.start_put(&target, message(rank, next, 0, PUT)), vec![0u8; PUT]);
        job.wait_counter(&counter, PUT as u64).unwrap();
        region.read(8, &mut landed).unwrap();
        assert!(landed == message(previous, rank, 0, PUT) && counter.value().unwrap() == PUT as u64);
        job.wait(put).unwrap();
        let mut sum = [rank + 1];
        world.allreduce(&mut job, &mut sum, Operation::Sum).unwrap();
        assert_eq!(sum, [size * (size + 1) / 2]);

        // A completed send arrives, whether its sender then computes or closes.
        if rank == 0 {
            for (other, peer) in others(&mut job) {
                let (_, last) =
                    job.recv_payload(Filter::tag(99).source(peer).timeout(Duration::from_secs(20))).unwrap();
                assert!(*last == message(other, 0, 99, 5000));
            }
            assert_eq!(job.stats().unwrap().unmatched_messages, 0);
        } else {
            let first = job.peer(0).unwrap();
            job.send(first, 99, &message(rank, 0, 99, 5000)).unwrap();
            compute(Duration::from_secs(rng.pick(&[0, 30])));
        }
        job.close().unwrap();
    });
    // No atomic was applied twice, or lost.
    let mut tickets = tickets.lock().unwrap().clone();
    tickets.sort();
    let draw = |owner, count| (0..count as u64).map(move |number| (owner, number));
    let expected: Vec<_> = draw(0, ROUNDS * (scenario.hosts - 1)).chain(draw(1, ROUNDS)).collect();
    assert_eq!(tickets, expected, "seed {seed}");
    report
}

#[test]
fn nothing_is_lost_repeated_or_reordered() {
    seeds(0..600).for_each(|seed| _ = everything(seed));
}

#[test]
fn a_seed_repeats_exactly() {
    let reports: Vec<_> = seeds(1..30).map(|seed| [everything(seed), everything(seed)]).collect();
    assert!(reports.iter().all(|[first, second]| first == second));
    assert!(reports.windows(2).all(|pair| pair[0][0].digest != pair[1][0].digest));
}

/// Waits until every rail has had the time to connect.
fn settle(job: &mut Job, seed: u64) {
    exchange(job, seed, 0).unwrap();
    compute(Duration::from_secs(3).saturating_sub(elapsed()));
}

#[test]
fn a_dead_peer_is_noticed_in_time_and_named() {
    for seed in seeds(2..250) {
        let (mut scenario, mut rng) = Scenario::random(seed);
        let (after, is_idle) = (rng.within(ms(10)), rng.chance(0.3));
        let (death, limit) = rng.pick(&[(Fault::Kill(0), ms(1000)), (Fault::Unplug(0), ms(10_000))]);
        // The time limit holds only on a network that loses few packets.
        scenario.networks.iter_mut().for_each(|network| network.loss = network.loss.min(0.01));
        scenario.run(move |mut job| {
            settle(&mut job, seed);
            let (start, dead) = (elapsed(), job.peer(0).unwrap());
            if job.rank() == 0 {
                inject(after, death);
            }
            let rounds = if is_idle || job.size() > 2 { 1..1 } else { 1..3 };
            let outcome = rounds.into_iter().try_for_each(|round| exchange(&mut job, seed, round));
            if job.rank() == 0 {
                return compute(2 * limit);
            }
            let wait = |()| job.send(dead, Envelope::tag(0).synchronous(), b"are you there");
            let error = outcome.and_then(wait).unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(dead)), "{error}");
            assert!(elapsed() - start < after + limit, "it took {:?}: {error}", elapsed() - start);
            // Its other peers are untouched.
            for (other, peer) in others(&mut job).into_iter().skip(1) {
                job.send(peer, 7, &[other]).unwrap();
                job.recv_payload(Filter::tag(7).source(peer)).unwrap();
            }
        });
    }
}

/// `close` must report the loss itself, as no callback runs while a worker closes. The peer stays alive.
#[test]
fn close_says_when_the_network_swallowed_a_completed_send() {
    for seed in 1 << 40..(1 << 40) + 8 {
        let (mut scenario, _) = Scenario::random(seed);
        scenario.hosts = 2;
        scenario.networks.truncate(1);
        scenario.run(move |mut job| {
            settle(&mut job, seed);
            if job.rank() == 0 {
                return compute(Duration::from_secs(30));
            }
            inject(Duration::ZERO, Fault::Cut(0, Cut::All));
            compute(ms(1));
            let peer = job.peer(0).unwrap();
            job.send(peer, 7, b"lost").unwrap();
            let error = job.close().unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(peer)), "{error}");
        });
    }
}

#[test]
fn a_stopped_or_computing_peer_is_not_dead() {
    for seed in seeds(3..100) {
        let (scenario, mut rng) = Scenario::random(seed);
        let (is_stopped, pause) = (rng.chance(0.7), Duration::from_secs(15));
        scenario.run(move |mut job| {
            settle(&mut job, seed);
            match job.rank() {
                0 if is_stopped => inject(Duration::from_micros(300), Fault::Stop(0, pause)),
                0 => compute(pause),
                _ => {}
            }
            (1..3).for_each(|round| exchange(&mut job, seed, round).unwrap());
            job.world().unwrap().barrier(&mut job).unwrap();
        });
    }
}

/// Two hosts on udp alone, whose packets a firewall drops for `blocked` once both have settled.
fn with_udp_blocked(
    seed: u64,
    delay: Duration,
    blocked: Duration,
    then: impl Fn(Job) + Send + Sync + 'static,
) {
    let (mut scenario, _) = Scenario::random(seed);
    let network = Network { delay, jitter: Duration::ZERO, loss: 0.0, ..scenario.networks[0] };
    (scenario.hosts, scenario.transports, scenario.networks) = (2, "udp", vec![network]);
    scenario.run(move |mut job| {
        job.world().unwrap().barrier(&mut job).unwrap();
        compute(Duration::from_secs(10) - elapsed());
        if job.rank() == 0 {
            inject(Duration::ZERO, Fault::Cut(0, Cut::Udp));
            inject(blocked, Fault::Cut(0, Cut::Nothing));
        }
        compute(ms(1));
        then(job);
    });
}

/// The round trip is longer than a flow's longest timeout, as it can also be on an overloaded host.
#[test]
fn a_flow_that_was_down_comes_back_though_every_answer_is_late() {
    for seed in 2 << 40..(2 << 40) + 8 {
        with_udp_blocked(seed, ms(400), ms(7500), |mut job| job.world().unwrap().barrier(&mut job).unwrap());
    }
}

#[test]
fn a_stop_while_the_flow_is_down_loses_no_peer() {
    for seed in 3 << 40..(3 << 40) + 8 {
        with_udp_blocked(seed, ms(1), ms(2000), move |mut job| {
            if job.rank() == 0 {
                inject(ms(1500), Fault::Stop(seed as usize % 2, Duration::from_secs(15)));
            }
            job.world().unwrap().barrier(&mut job).unwrap();
        });
    }
}

#[test]
fn a_flow_that_stays_blocked_is_given_up_in_time() {
    for seed in 4 << 40..(4 << 40) + 8 {
        with_udp_blocked(seed, ms([1, 50][seed as usize % 2]), Duration::from_secs(100), |mut job| {
            if job.rank() == 0 {
                return compute(Duration::from_secs(30));
            }
            let (start, peer) = (elapsed(), job.peer(0).unwrap());
            let error = job.send(peer, Envelope::tag(0).level(Level::Delivered), b"").unwrap_err();
            assert!(error.to_string().contains("no UDP packet gets through"), "{error}");
            assert!(elapsed() - start < Duration::from_secs(10), "it took {:?}", elapsed() - start);
        });
    }
}

/// All flows share the server's UDP socket, where the last client's packets queue behind the others'.
#[test]
fn a_server_with_slow_handlers_and_a_long_queue_is_not_lost() {
    const CLIENTS: usize = 16;
    const MESSAGES: usize = 180;
    let (mut scenario, _) = Scenario::random(5 << 40);
    (scenario.hosts, scenario.transports, scenario.networks) = (CLIENTS + 2, "udp", vec![Network::default()]);
    scenario.run(|mut job| {
        let (rank, server) = (job.rank(), job.peer(0).unwrap());
        if rank == 0 {
            job.on_message(1, |_| compute(ms(20)));
            (0..2 * (CLIENTS + 1)).for_each(|_| drop(job.recv_payload(1).unwrap()));
            return;
        }
        let last = Envelope::tag(1).level(Level::Delivered);
        job.send(server, last, b"").unwrap();
        compute(Duration::from_secs(1) - elapsed());
        for _ in 0..MESSAGES {
            if rank <= CLIENTS {
                job.send_active(server, 1, b"").unwrap();
            }
            compute(Duration::from_micros(100));
        }
        job.send(server, last, b"").unwrap();
    });
}

#[test]
fn close_says_when_a_completed_send_never_left() {
    for (seed, len) in (6 << 40..).zip([8, 20_000, 60_000, 100_000]) {
        let networks = vec![Network::default()];
        let simulation = Simulation { seed, hosts: 2, networks, limit: Duration::from_secs(300) };
        let outcome = simulation.run(move |host| {
            let settings = Context::builder().ignore_environment().transports("tcp").spin(Duration::ZERO);
            let worker = settings.set("eager_limit", "256K").build().unwrap().worker().unwrap();
            let addresses = exchange_addresses(&worker);
            let mut job = Job::from_addresses(worker, &addresses).unwrap();
            let (peer, answer) = (job.peer(1 - host).unwrap(), vec![0u8; len]);
            if host == 1 {
                job.send(peer, 1, b"").unwrap();
                job.recv_payload(1).unwrap();
                job.send(peer, 1, b"").unwrap();
                inject(ms(10), Fault::Kill(1));
                return compute(Duration::from_secs(30));
            }
            job.recv_payload(1).unwrap();
            job.send(peer, Envelope::tag(1).level(Level::Delivered), &answer).unwrap();
            job.recv_payload(1).unwrap();
            // The side that was dialled now waits to be dialled again, and has no lane.
            compute(ms(100));
            job.send(peer, 1, &answer).unwrap();
            assert_eq!(job.close().unwrap_err().kind(), ErrorKind::PeerLost);
        });
        outcome.unwrap_or_else(|why| panic!("{len} bytes: {why}"));
    }
}

#[test]
fn a_handshake_that_is_reset_after_a_long_stop_is_tried_again() {
    let (mut scenario, _) = Scenario::random(7 << 40);
    (scenario.hosts, scenario.networks) = (2, vec![Network::default()]);
    scenario.run(|mut job| {
        if job.rank() == 1 {
            return drop(job.recv_payload(1).unwrap());
        }
        inject(Duration::ZERO, Fault::Stop(1, Duration::from_secs(15)));
        inject(Duration::from_secs(12), Fault::Reset(0));
        compute(ms(1));
        let peer = job.peer(1).unwrap();
        job.send(peer, Envelope::tag(1).level(Level::Delivered), b"").unwrap();
    });
}

/// Each network in turn is cut for longer than the peer timeout. With tcp and udp on one network, each of them is.
#[test]
fn traffic_moves_to_the_lanes_that_are_left_and_back() {
    for seed in seeds(4..200) {
        let (mut scenario, _) = Scenario::random(seed);
        scenario.hosts = 2;
        scenario.networks.truncate(2);
        scenario.networks.iter_mut().for_each(|network| network.loss = network.loss.min(0.01));
        let mut cuts = [(0, Cut::All), (1, Cut::All)];
        if scenario.networks.len() == 1 {
            (scenario.transports, cuts) = ("tcp,udp", [(0, Cut::Tcp), (0, Cut::Udp)]);
        }
        scenario.run(move |mut job| {
            let (changes, peer) = (Arc::new(Mutex::new(Vec::new())), others(&mut job)[0].1);
            let heard = changes.clone();
            job.on_lane_change(move |change| heard.lock().unwrap().push(change.is_up));
            settle(&mut job, seed);
            for (index, (network, cut)) in cuts.into_iter().enumerate() {
                if job.rank() == 0 {
                    inject(Duration::from_micros(200), Fault::Cut(network, cut));
                    inject(Duration::from_secs(12), Fault::Cut(network, Cut::Nothing));
                }
                let start = elapsed();
                for (round, at) in [0, 11, 16].into_iter().enumerate() {
                    compute((start + Duration::from_secs(at)).saturating_sub(elapsed()));
                    let before = elapsed();
                    exchange(&mut job, seed, 3 * index + round + 1).unwrap();
                    job.send(peer, Envelope::tag(0).channel(1).level(Level::Delivered), b"").unwrap();
                    assert!(elapsed() - before < ms(2000), "a round took {:?}", elapsed() - before);
                }
            }
            let (lanes, changes) = (job.stats().unwrap().lanes, changes.lock().unwrap().clone());
            assert!(changes.contains(&false) && changes.contains(&true), "{changes:?}");
            assert!(
                lanes.len() >= 2
                    && lanes
                        .iter()
                        .all(|lane| lane.is_up
                            || lane.name.starts_with("udp") && lanes[0].name.starts_with("tcp")),
                "{lanes:#?}"
            );
            job.world().unwrap().barrier(&mut job).unwrap();
        });
    }
}
