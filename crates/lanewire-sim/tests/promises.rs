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
    Context, Cut, Dice, Endpoint, Envelope, ErrorKind, Filter, Job, Level, Mishap, Network, Operation,
    Remote, Report, Result, Rights, Simulation, compute, elapsed, exchange_addresses, strike,
};

const SIZES: [usize; 10] = [0, 1, 8, 8, 50, 300, 1400, 3000, 20_000, 70_000];
/// A verdict lost to a reset, a round trip measured across a stop, and the answer to a goodbye lost to a reset.
const ONCE_FAILED: [u64; 4] = [1425, 1803, 9785, 10255];
const ROUNDS: usize = 4;
const PUT: usize = 90_000;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Debug)]
struct Scene {
    seed: u64,
    hosts: usize,
    transports: &'static str,
    networks: Vec<Network>,
    is_encrypted: bool,
}

impl Scene {
    fn roll(seed: u64) -> (Self, Dice) {
        let mut dice = Dice::new(!seed);
        let network = |dice: &mut Dice| {
            let (delay, device_mtu) =
                (Duration::from_micros(dice.pick(&[5, 50, 2000])), dice.pick(&[1500, 9000, 9000]));
            Network {
                delay,
                jitter: delay * dice.pick(&[0, 0, 1, 3]),
                loss: dice.pick(&[0.0, 0.01, 0.05, 0.2]),
                duplication: dice.pick(&[0.0, 0.05]),
                rate: dice.pick(&[2e7, 1e8, 1e9]),
                device_mtu,
                path_mtu: dice.pick(&[device_mtu, device_mtu, 1400]),
            }
        };
        let networks = (0..dice.pick(&[1, 2, 2, 3])).map(|_| network(&mut dice)).collect();
        let (hosts, transports) = (dice.pick(&[2, 2, 3]), dice.pick(&["udp", "udp", "tcp", "tcp,udp"]));
        (Self { seed, hosts, transports, networks, is_encrypted: dice.chance(0.5) }, dice)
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

    /// Mishaps that leave every pair a lane, or last less than the peer timeout.
    fn survivable(&self, dice: &mut Dice) -> Vec<(Duration, Mishap)> {
        let (mut mishaps, mut at) = (Vec::new(), Duration::ZERO);
        for _ in 0..dice.below(4) {
            at += dice.within(ms(40));
            let (network, time) = (dice.below(self.networks.len()), dice.within(ms(2000)));
            let cut = dice.pick(&[Cut::All, Cut::All, Cut::Tcp, Cut::Udp]);
            match dice.below(4) {
                0 => mishaps.push((at, Mishap::Reset(network))),
                1 => mishaps.push((at, Mishap::Stop(dice.below(self.hosts), time))),
                _ => {
                    mishaps.extend([
                        (at, Mishap::Cut(network, cut)),
                        (at + time, Mishap::Cut(network, Cut::Nothing)),
                    ]);
                    at += if dice.chance(0.5) { time } else { Duration::ZERO };
                }
            }
        }
        mishaps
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
        let mut dice = Dice::new(seed ^ (from << 40 | round << 48) as u64);
        (0..6).map(move |index| {
            (6 * round + index, if dice.chance(0.02) { 400_000 } else { dice.pick(&SIZES) })
        })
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
    let (scene, mut dice) = Scene::roll(seed);
    let (mishaps, tickets) = (scene.survivable(&mut dice), Arc::new(Mutex::new(Vec::new())));
    let drawn = tickets.clone();
    let report = scene.run(move |mut job| {
        let (rank, size, mut dice) = (job.rank(), job.size(), Dice::new(seed + job.rank() as u64));
        mishaps.iter().filter(|_| rank == 0).for_each(|&(after, mishap)| strike(after, mishap));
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
            compute(dice.within(ms(20)) * dice.pick(&[0, 1]));
        }

        // The counter is full only once every byte has landed, on whatever lanes they came.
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
            compute(Duration::from_secs(dice.pick(&[0, 30])));
        }
        job.close().unwrap();
    });
    // No atomic was applied twice, or lost.
    let mut tickets = tickets.lock().unwrap().clone();
    tickets.sort();
    let draw = |owner, count| (0..count as u64).map(move |number| (owner, number));
    let expected: Vec<_> = draw(0, ROUNDS * (scene.hosts - 1)).chain(draw(1, ROUNDS)).collect();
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
        let (mut scene, mut dice) = Scene::roll(seed);
        let (after, is_idle) = (dice.within(ms(10)), dice.chance(0.3));
        let (death, limit) = dice.pick(&[(Mishap::Kill(0), ms(1000)), (Mishap::Unplug(0), ms(10_000))]);
        // The time is promised for a network that delivers the news.
        scene.networks.iter_mut().for_each(|network| network.loss = network.loss.min(0.01));
        scene.run(move |mut job| {
            settle(&mut job, seed);
            let (start, dead) = (elapsed(), job.peer(0).unwrap());
            if job.rank() == 0 {
                strike(after, death);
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

/// The peer lives on without the message, and no callback runs while a worker closes.
#[test]
fn close_says_when_the_network_swallowed_a_completed_send() {
    for seed in 1 << 40..(1 << 40) + 8 {
        let (mut scene, _) = Scene::roll(seed);
        scene.hosts = 2;
        scene.networks.truncate(1);
        scene.run(move |mut job| {
            settle(&mut job, seed);
            if job.rank() == 0 {
                return compute(Duration::from_secs(30));
            }
            strike(Duration::ZERO, Mishap::Cut(0, Cut::All));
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
        let (scene, mut dice) = Scene::roll(seed);
        let (is_stopped, pause) = (dice.chance(0.7), Duration::from_secs(15));
        scene.run(move |mut job| {
            settle(&mut job, seed);
            match job.rank() {
                0 if is_stopped => strike(Duration::from_micros(300), Mishap::Stop(0, pause)),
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
    let (mut scene, _) = Scene::roll(seed);
    let network = Network { delay, jitter: Duration::ZERO, loss: 0.0, ..scene.networks[0] };
    (scene.hosts, scene.transports, scene.networks) = (2, "udp", vec![network]);
    scene.run(move |mut job| {
        job.world().unwrap().barrier(&mut job).unwrap();
        compute(Duration::from_secs(10) - elapsed());
        if job.rank() == 0 {
            strike(Duration::ZERO, Mishap::Cut(0, Cut::Udp));
            strike(blocked, Mishap::Cut(0, Cut::Nothing));
        }
        compute(ms(1));
        then(job);
    });
}

/// An overloaded host looks the same: its answers come later than the longest that a flow waits for one.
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
                strike(ms(1500), Mishap::Stop(seed as usize % 2, Duration::from_secs(15)));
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

/// All flows share the server's port, where the last client's packets wait behind the others'.
#[test]
fn a_server_with_slow_handlers_and_a_long_queue_is_not_lost() {
    const CLIENTS: usize = 16;
    const MESSAGES: usize = 180;
    let (mut scene, _) = Scene::roll(5 << 40);
    (scene.hosts, scene.transports, scene.networks) = (CLIENTS + 2, "udp", vec![Network::default()]);
    scene.run(|mut job| {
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
                strike(ms(10), Mishap::Kill(1));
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
    let (mut scene, _) = Scene::roll(7 << 40);
    (scene.hosts, scene.networks) = (2, vec![Network::default()]);
    scene.run(|mut job| {
        if job.rank() == 1 {
            return drop(job.recv_payload(1).unwrap());
        }
        strike(Duration::ZERO, Mishap::Stop(1, Duration::from_secs(15)));
        strike(Duration::from_secs(12), Mishap::Reset(0));
        compute(ms(1));
        let peer = job.peer(1).unwrap();
        job.send(peer, Envelope::tag(1).level(Level::Delivered), b"").unwrap();
    });
}

/// Each network in turn is cut for longer than the peer timeout. With tcp and udp on one network, each of them is.
#[test]
fn traffic_moves_to_the_lanes_that_are_left_and_back() {
    for seed in seeds(4..200) {
        let (mut scene, _) = Scene::roll(seed);
        scene.hosts = 2;
        scene.networks.truncate(2);
        scene.networks.iter_mut().for_each(|network| network.loss = network.loss.min(0.01));
        let mut cuts = [(0, Cut::All), (1, Cut::All)];
        if scene.networks.len() == 1 {
            (scene.transports, cuts) = ("tcp,udp", [(0, Cut::Tcp), (0, Cut::Udp)]);
        }
        scene.run(move |mut job| {
            let (changes, peer) = (Arc::new(Mutex::new(Vec::new())), others(&mut job)[0].1);
            let heard = changes.clone();
            job.on_lane_change(move |change| heard.lock().unwrap().push(change.is_up));
            settle(&mut job, seed);
            for (index, (network, cut)) in cuts.into_iter().enumerate() {
                if job.rank() == 0 {
                    strike(Duration::from_micros(200), Mishap::Cut(network, cut));
                    strike(Duration::from_secs(12), Mishap::Cut(network, Cut::Nothing));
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
