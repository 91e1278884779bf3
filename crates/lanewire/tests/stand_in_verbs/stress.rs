//! Seeded, mixed traffic between three workers, while devices are reset, cables are pulled and keys are revoked.

use std::{env, time::Duration};

use lanewire::{
    Endpoint, Envelope, ErrorKind, Key, Level, Operation, Region, Remote, Request, Rights, Worker,
};

use crate::{
    adapter::Adapter,
    host::{connect, with_adapters, worker},
    library::Device,
    support::{KIB, Random, assert_pattern, eventually, pattern},
};

/// Each operation of a round has a slot of its own in the regions.
const SLOTS: usize = 20;
const SLOT: usize = 640 * KIB;
/// What is written over memory that has been given back, and must then stay.
const REUSED: u64 = u64::MAX;

struct Host {
    worker: Worker,
    peers: Vec<Endpoint>,
    local: Region,
    exposed: Region,
    key: Key,
    /// A word that only the adapter's atomics change.
    sum: (Region, Key),
}

type Step = Box<dyn FnOnce(&mut [Host])>;

/// One operation of a round. Its seed is also its tag.
#[derive(Clone, Copy)]
struct Transfer {
    from: usize,
    to: usize,
    at: usize,
    len: usize,
    seed: u64,
}

impl Transfer {
    fn assert_in(self, region: &Region, seed: u64) {
        let mut bytes = vec![0u8; self.len];
        region.read(self.at, &mut bytes).unwrap();
        assert_pattern(&bytes, seed, self.len);
    }

    fn write(self, region: &Region, seed: u64) {
        region.write(self.at, &pattern(seed, self.len)).unwrap();
    }

    fn part(self, region: &Region) -> lanewire::Part {
        region.part(self.at..self.at + self.len).unwrap()
    }

    fn remote(self, hosts: &[Host], key: Key) -> Remote {
        Remote::at(hosts[self.from].peers[self.to], key, self.at)
    }
}

/// What remains to be done once the faults of a round are over, in this order.
#[derive(Default)]
struct Round {
    late_receives: Vec<Step>,
    waits: Vec<Step>,
    checks: Vec<Step>,
}

fn succeeds<B: Send + 'static>(worker: &mut Worker, request: Request<B>, may_fail: &[ErrorKind]) -> bool {
    worker
        .wait(request)
        .inspect_err(|it| assert!(may_fail.contains(&it.error.kind()), "{}", it.error))
        .is_ok()
}

impl Round {
    fn message(&mut self, hosts: &mut [Host], it: Transfer, random: &mut Random) {
        let receive = (random.below(2) == 0).then(|| {
            let Host { worker, exposed, .. } = &mut hosts[it.to];
            worker.start_recv_into(it.seed, it.part(exposed))
        });
        let Host { worker, peers, local, .. } = &mut hosts[it.from];
        if random.below(2) == 0 {
            let send = worker.start_send(peers[it.to], it.seed, pattern(it.seed, it.len));
            self.waits.push(Box::new(move |hosts| hosts[it.from].worker.wait(send).unwrap().1.fill(0)));
        } else {
            it.write(local, it.seed);
            let send = worker.start_send_from(peers[it.to], it.seed, it.part(local));
            self.waits.push(Box::new(move |hosts| {
                hosts[it.from].worker.wait(send).unwrap();
                it.write(&hosts[it.from].local, REUSED);
            }));
        }
        let (hand_over, late) = std::sync::mpsc::channel();
        match receive {
            Some(receive) => self.waits.push(Box::new(move |hosts| {
                hosts[it.to].worker.wait(receive).unwrap();
                it.assert_in(&hosts[it.to].exposed, it.seed);
            })),
            None => {
                self.late_receives.push(Box::new(move |hosts| {
                    hand_over.send(hosts[it.to].worker.start_recv(it.seed, vec![0u8; it.len])).unwrap();
                }));
                self.waits.push(Box::new(move |hosts| {
                    let (_, bytes) = hosts[it.to].worker.wait(late.recv().unwrap()).unwrap();
                    assert_pattern(&bytes, it.seed, it.len);
                }));
            }
        }
    }

    /// Its send times out or is cancelled, or its receive is abandoned. It arrives whole, or not at all.
    fn withdrawn_message(&mut self, hosts: &mut [Host], it: Transfer, random: &mut Random) {
        let Host { worker, exposed, .. } = &mut hosts[it.to];
        let receive = worker.start_recv_into(it.seed, it.part(exposed));
        let Host { worker, peers, local, .. } = &mut hosts[it.from];
        it.write(local, it.seed);
        let envelope = Envelope::tag(it.seed).timeout(Duration::from_micros(random.length(13) as u64));
        let send = worker.start_send_from(peers[it.to], envelope, it.part(local));
        progress(hosts, random);
        if random.below(2) == 0 {
            hosts[it.from].worker.cancel(&send);
        }
        let mut receive = Some(receive);
        if let Some(receive) = receive.take_if(|_| random.below(2) == 0) {
            hosts[it.to].worker.abandon(receive);
            it.write(&hosts[it.to].exposed, REUSED);
            self.checks.push(Box::new(move |hosts| it.assert_in(&hosts[it.to].exposed, REUSED)));
        }
        let is_sent =
            succeeds(&mut hosts[it.from].worker, send, &[ErrorKind::TimedOut, ErrorKind::Cancelled]);
        it.write(&hosts[it.from].local, REUSED);
        let Some(receive) = receive else { return };
        self.waits.push(Box::new(move |hosts| {
            let Host { worker, exposed, .. } = &mut hosts[it.to];
            if !is_sent {
                worker.cancel(&receive);
            }
            let may_fail = [ErrorKind::TimedOut, ErrorKind::Cancelled];
            if succeeds(worker, receive, if is_sent { &[] } else { &may_fail }) {
                it.assert_in(exposed, it.seed);
            }
        }));
    }

    /// Two puts to the same bytes with a fence between them, and then a fence and a get, or a flush.
    fn puts(&mut self, hosts: &mut [Host], it: Transfer, random: &mut Random) {
        let level = [Level::Local, Level::Delivered][random.below(2)];
        let remote = it.remote(hosts, hosts[it.to].key).level(level);
        let Host { worker, peers, local, .. } = &mut hosts[it.from];
        it.write(local, it.seed);
        let first = worker.start_put(&remote, pattern(!it.seed, it.len));
        worker.fence(peers[it.to]).unwrap();
        let second = worker.start_put_from(&remote, it.part(local));
        let get = (random.below(2) == 0).then(|| {
            worker.fence(peers[it.to]).unwrap();
            worker.start_get(&remote, vec![0u8; it.len])
        });
        let flush = worker.start_flush(peers[it.to], None);
        self.waits.push(Box::new(move |hosts| {
            // A flush also reports the puts to a revoked key, and those that a reset target may have dropped.
            succeeds(&mut hosts[it.from].worker, flush, &[ErrorKind::Denied, ErrorKind::Rejected]);
            it.assert_in(&hosts[it.to].exposed, it.seed);
            it.write(&hosts[it.to].exposed, REUSED);
            let worker = &mut hosts[it.from].worker;
            assert!(succeeds(worker, first, &[]) && succeeds(worker, second, &[]));
            get.into_iter().for_each(|get| assert_pattern(&worker.wait(get).unwrap().1, it.seed, it.len));
        }));
        self.checks.push(Box::new(move |hosts| it.assert_in(&hosts[it.to].exposed, REUSED)));
    }

    fn get(&mut self, hosts: &mut [Host], it: Transfer, random: &mut Random) {
        it.write(&hosts[it.to].exposed, it.seed);
        let remote = it.remote(hosts, hosts[it.to].key);
        let Host { worker, local, .. } = &mut hosts[it.from];
        let get = worker.start_get_into(&remote, it.part(local));
        let is_abandoned = random.below(3) == 0;
        if is_abandoned {
            progress(hosts, random);
            hosts[it.from].worker.abandon(get);
            it.write(&hosts[it.from].local, REUSED);
        } else {
            self.waits.push(Box::new(move |hosts| drop(hosts[it.from].worker.wait(get).unwrap())));
        }
        let seed = if is_abandoned { REUSED } else { it.seed };
        self.checks.push(Box::new(move |hosts| it.assert_in(&hosts[it.from].local, seed)));
    }

    fn puts_to_a_revoked_key(&mut self, hosts: &mut [Host], it: Transfer, random: &mut Random) {
        let key = hosts[it.to].exposed.key(.., Rights::ALL).unwrap();
        let remote = it.remote(hosts, key).level([Level::Local, Level::Delivered][random.below(2)]);
        for count in 0..4 {
            if count == 3 {
                hosts[it.to].exposed.revoke(key).unwrap();
                it.write(&hosts[it.to].exposed, REUSED);
            }
            let put = hosts[it.from].worker.start_put(&remote, pattern(it.seed, it.len));
            self.waits.push(Box::new(move |hosts| {
                succeeds(&mut hosts[it.from].worker, put, &[ErrorKind::Denied]);
            }));
            progress(hosts, random);
        }
        self.checks.push(Box::new(move |hosts| it.assert_in(&hosts[it.to].exposed, REUSED)));
    }

    /// Each slot counts in bits of its own, which show an atomic that was lost or repeated.
    fn atomic(&mut self, hosts: &mut [Host], it: Transfer) {
        let (remote, shift) =
            (Remote::at(hosts[it.from].peers[it.to], hosts[it.to].sum.1, 0), it.at / SLOT * 3);
        let add = hosts[it.from].worker.start_fetch(&remote, Operation::Sum, vec![1u64 << shift]);
        self.checks.push(Box::new(move |hosts| {
            let Host { worker, .. } = &mut hosts[it.from];
            let is_done = worker.wait(add).is_ok();
            let word = &hosts[it.to].sum.0.words().unwrap()[0];
            let count = word.fetch_and(!(7 << shift), std::sync::atomic::Ordering::SeqCst) >> shift & 7;
            assert!(count == 1 || (count == 0 && !is_done), "an atomic took effect {count} times");
        }));
    }
}

fn progress(hosts: &mut [Host], random: &mut Random) {
    for _ in 0..random.below(12) {
        hosts[random.below(hosts.len())].worker.progress().unwrap();
    }
}

fn hosts() -> Vec<Host> {
    let host = |devices| {
        let mut worker = worker(&[("devices", devices), ("transports", "verbs,tcp")]);
        worker.on_error(|error| assert_eq!(error.kind(), ErrorKind::Denied, "{error}"));
        let [local, exposed, sum] =
            [SLOTS * SLOT, SLOTS * SLOT, 8].map(|len| worker.context().allocate(len).unwrap());
        let (key, sum_key) =
            (exposed.key(.., Rights::ALL).unwrap(), sum.key(.., Rights::ADAPTER_ATOMIC).unwrap());
        Host { worker, peers: Vec::new(), local, exposed, key, sum: (sum, sum_key) }
    };
    let mut hosts = Vec::from(["lo,a0,a1", "lo,b0,b1", "lo,a0,b1"].map(host));
    for (from, to) in (0..9).map(|pair| (pair / 3, pair % 3)) {
        // Nothing is sent to oneself, so that place names another peer.
        let to = if to == from { (to + 1) % 3 } else { to };
        let [from, to] = hosts.get_disjoint_mut([from, to]).unwrap();
        from.peers.push(connect(&mut from.worker, &to.worker));
    }
    hosts
}

fn run_round(hosts: &mut [Host], devices: &[Device], random: &mut Random) {
    // A target spins for a second on an atomic that its adapter holds, so a round has either atomics or holds.
    let (mut round, has_atomics) = (Round::default(), random.below(4) == 0);
    let mut unplugged = Vec::new();
    for slot in 0..SLOTS {
        let from = random.below(3);
        let len = 1 + [random.length(9), random.length(16), random.below(64 * KIB), random.below(SLOT)]
            [random.below(4)];
        let it = Transfer {
            from,
            to: (from + 1 + random.below(2)) % 3,
            at: slot * SLOT,
            len,
            seed: random.next(),
        };
        match random.below(12) {
            0..4 => round.message(hosts, it, random),
            4 => round.withdrawn_message(hosts, it, random),
            5..8 => round.puts(hosts, it, random),
            8 | 9 => round.get(hosts, it, random),
            10 => round.puts_to_a_revoked_key(hosts, it, random),
            _ if has_atomics => round.atomic(hosts, it),
            _ => round.withdrawn_message(hosts, it, random),
        }
        let device = &devices[random.below(devices.len())];
        match random.below(100) {
            0 => device.reset(),
            1 => {
                device.pull_cable();
                unplugged.push(device);
            }
            // Otherwise the stand-in completes each request as it is posted.
            2..20 if !has_atomics => device.set("held", 1),
            20..60 => device.set("held", 0),
            _ => {}
        }
        progress(hosts, random);
    }
    devices.iter().for_each(|device| device.set("held", 0));
    [round.late_receives, round.waits, round.checks].into_iter().flatten().for_each(|step| step(hosts));
    // Nothing of this round may land in the next.
    for Host { worker, peers, .. } in hosts {
        for &peer in &*peers {
            let flush = worker.start_flush(peer, None);
            succeeds(worker, flush, &[ErrorKind::Denied, ErrorKind::Rejected]);
        }
    }
    unplugged.into_iter().for_each(Device::restore_cable);
}

/// `STRESS_SEEDS=10..200` runs other seeds.
#[test]
fn mixed_traffic_stays_right_through_resets_pulled_cables_and_revocations() {
    let port = |name, lid| Adapter::infiniband(name, lid).rate(400).with("retry_ms", 5);
    let plain = port("b1", 4).with("srq", 0).with("max_inline", 0);
    with_adapters([port("a0", 1), port("a1", 2), port("b0", 3), plain], |devices| {
        let seeds = env::var("STRESS_SEEDS").unwrap_or("0..5".into());
        let (first, end) = seeds.split_once("..").expect("the seeds are a range");
        for seed in first.parse().unwrap()..end.parse().unwrap() {
            eprintln!("seed {seed}");
            // Lanes that keep failing are left alone for seconds, so each seed has new ones.
            let (mut hosts, mut random) = (hosts(), Random(seed));
            (0..6).for_each(|_| run_round(&mut hosts, devices, &mut random));
            drop(hosts);
            eventually(|| devices.iter().all(|device| device.count("live_contexts") == 0));
        }
        for counter in ["sends", "writes", "reads", "binds", "atomics"] {
            assert!(devices.iter().any(|device| device.count(counter) != 0), "{counter}");
        }
    });
}
