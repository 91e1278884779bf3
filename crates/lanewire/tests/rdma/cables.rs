//! Links that fail under verified traffic. The two workers are on different devices, so every packet takes a cable.

use std::{
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use lanewire::{Counter, Endpoint, ErrorKind, LaneChange, Operation, Region, Remote, Rights, Worker};

use crate::{
    guest::{Fault, carried, connect, packets_sent, worker},
    support::{KIB, MIB, Settings, assert_mentions, assert_pattern, eventually, failure, pattern, watched},
};

const LEN: usize = 2 * MIB;
const MESSAGES: [usize; 4] = [8, 5000, 100 * KIB, LEN];

/// Only the near worker is called while it waits. The far one's service thread does the rest.
struct Traffic {
    near: Worker,
    far: Worker,
    peer: Endpoint,
    target: Region,
    counter: Counter,
    data: Remote,
    word: Remote,
    changes: Receiver<LaneChange>,
    rounds: u64,
}

impl Traffic {
    fn new(ports: [&str; 2], transports: &str, settings: Settings<'_>) -> Self {
        let [mut near, far] = ports.map(|ports| worker(ports, transports, settings));
        let (peer, (record, changes)) = (connect(&mut near, &far), channel());
        near.on_lane_change(move |change| drop(record.send(change.clone())));
        let (target, counter) = (far.context().allocate(LEN + 8).unwrap(), far.context().counter().unwrap());
        let key = target.key(.., Rights::ALL).unwrap();
        let (data, word) = (Remote::at(peer, key, 0), Remote::at(peer, key, LEN));
        let mut traffic = Self { near, far, peer, target, counter, data, word, changes, rounds: 0 };
        traffic.round(|| ());
        traffic
    }

    /// Sends, puts, gets and adds, and checks every byte. `midway` runs while the first bytes are in flight.
    fn round<T>(&mut self, midway: impl FnOnce() -> T) -> T {
        let (seed, peer) = (self.rounds, self.peer);
        let receives = MESSAGES.map(|len| self.far.start_recv(1, vec![0u8; len]));
        let put = self.near.start_put(&self.data.clone().counter(self.counter.key()), pattern(seed, LEN));
        let sends = MESSAGES.map(|len| self.near.start_send(peer, 1, pattern(seed, len)));
        let outcome = midway();
        assert_eq!(
            self.near.fetch(&self.word, Operation::Sum, 1u64).unwrap(),
            seed,
            "an atomic was lost or repeated"
        );
        self.rounds += 1;
        self.far.wait_counter(&self.counter, self.rounds * LEN as u64).unwrap();
        let mut bytes = vec![0u8; LEN];
        self.target.read(0, &mut bytes).unwrap();
        assert_pattern(&bytes, seed, LEN);
        self.near.wait(put).unwrap();
        sends.into_iter().for_each(|send| drop(self.near.wait(send).unwrap()));
        for (receive, len) in receives.into_iter().zip(MESSAGES) {
            let (status, bytes) = self.far.wait(receive).unwrap();
            assert_pattern(&bytes[..status.len()], seed, len);
        }
        bytes.fill(0);
        self.near.get(&self.data, &mut bytes).unwrap();
        assert_pattern(&bytes, seed, LEN);
        assert_eq!(self.counter.value().unwrap(), self.rounds * LEN as u64);
        outcome
    }

    fn next_change(&mut self) -> LaneChange {
        let mut change = None;
        eventually(|| {
            self.near.wait_for_activity(Some(Duration::from_millis(20))).unwrap();
            change = self.changes.try_recv().ok();
            change.is_some()
        });
        change.unwrap()
    }

    #[track_caller]
    fn expect_change(&mut self, lane: &str, is_up: bool) {
        let change = self.next_change();
        assert_eq!((change.lane.as_str(), change.is_up), (lane, is_up), "{change}");
    }

    /// The bytes that each of these lanes carries in one round.
    fn shares<const N: usize>(&mut self, lanes: [&str; N]) -> [usize; N] {
        let before = lanes.map(|lane| carried(&mut self.near, lane));
        self.round(|| ());
        std::array::from_fn(|at| (carried(&mut self.near, lanes[at]) - before[at]) as usize)
    }
}

#[test]
fn a_pulled_cable_gives_way_to_tcp_and_is_used_again() {
    watched(|| {
        let sent = [0, 1, 2].map(packets_sent);
        let mut traffic = Traffic::new(["rxe0", "rxe1:1"], "verbs,tcp", &[]);
        let packets = [0, 1, 2].map(|device| (packets_sent(device) - sent[device]) as usize);
        assert!(packets[0] >= 2 * LEN / 4096 && packets[1] >= LEN / 4096 && packets[2] == 0, "{packets:?}");
        let cable = traffic.round(|| Fault::pulled_cable(1));
        let [verbs, tcp] = traffic.shares(["verbs/rxe0:1", "tcp/lo"]);
        assert!(tcp > 2 * LEN, "{verbs} bytes on verbs, and {tcp} on tcp");
        traffic.expect_change("verbs/rxe0:1", false);
        eventually(|| {
            traffic.near.progress().unwrap();
            traffic
                .near
                .explain(traffic.peer)
                .unwrap()
                .to_string()
                .contains("at the peer, rxe1:1: the port is down")
        });
        drop(cable);
        traffic.expect_change("verbs/rxe0:1", true);
        let [verbs, tcp] = traffic.shares(["verbs/rxe0:1", "tcp/lo"]);
        assert!(verbs > 2 * LEN && tcp == 0, "{verbs} bytes on verbs, and {tcp} on tcp");
    });
}

#[test]
fn two_ports_share_the_bulk_and_each_takes_over_from_the_other() {
    watched(|| {
        const LANES: [&str; 2] = ["verbs/rxe0:1", "verbs/rxe1:1"];
        let mut traffic = Traffic::new(["rxe0,rxe1", "rxe2,rxe3"], "verbs", &[]);
        let faults: [fn(usize) -> Fault; 2] = [Fault::disabled_port, Fault::silent_loss];
        for (device, break_it) in faults.into_iter().enumerate() {
            let shares = traffic.shares(LANES);
            assert!(shares.iter().all(|&share| share >= 512 * KIB), "{shares:?}");
            let fault = traffic.round(|| break_it(device));
            assert!(traffic.shares(LANES)[1 - device] > LEN);
            traffic.expect_change(LANES[device], false);
            drop(fault);
            traffic.expect_change(LANES[device], true);
        }
        assert_eq!(carried(&mut traffic.near, "tcp/lo"), 0);
    });
}

#[test]
fn the_only_lane_may_be_gone_for_a_while_but_not_for_ever() {
    watched(|| {
        let mut traffic = Traffic::new(["rxe0", "rxe1"], "verbs", &[("peer_timeout", "8s")]);
        let mender = traffic.round(|| {
            let cable = Fault::pulled_cable(0);
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(3));
                drop(cable);
            })
        });
        mender.join().unwrap();
        traffic.round(|| ());
        let _cable = Fault::pulled_cable(0);
        let error = failure(traffic.near.fetch(&traffic.word, Operation::Sum, 1u64), ErrorKind::PeerLost);
        assert_mentions(error, &["LANEWIRE_PEER_TIMEOUT", "rxe0:1: the port is down", "cable"]);
    });
}

#[test]
fn a_buffer_that_a_deadline_has_returned_is_out_of_the_adapters_reach() {
    watched(|| {
        let mut traffic = Traffic::new(["rxe0", "rxe1"], "verbs", &[("peer_timeout", "60s")]);
        let local = traffic.near.context().allocate(LEN).unwrap();
        let hurried = traffic.data.clone().timeout(Duration::from_millis(100));
        let mut bytes = vec![0u8; LEN];
        for is_put in [false, true] {
            local.write(0, &pattern(0, LEN)).unwrap();
            let (loss, part) = (Fault::silent_loss(1), local.part(..).unwrap());
            let near = &mut traffic.near;
            let request = if is_put {
                near.start_put_from(&hurried, part)
            } else {
                near.start_get_into(&hurried, part)
            };
            failure(near.wait(request), ErrorKind::TimedOut);
            local.write(0, &pattern(9, LEN)).unwrap();
            // An adapter that still had the request would now repeat it, before anything that follows.
            drop(loss);
            near.flush(traffic.peer).unwrap();
            near.get(&traffic.data, &mut bytes).unwrap();
            assert_pattern(&bytes, 0, LEN);
            local.read(0, &mut bytes).unwrap();
            assert_pattern(&bytes, 9, LEN);
        }
    });
}

#[test]
fn a_peer_that_answers_on_verbs_outlives_the_silence_of_tcp() {
    watched(|| {
        let mut traffic = Traffic::new(["rxe0", "rxe1"], "verbs", &[("peer_timeout", "3s")]);
        let (silence, start) = (Fault::silent_loopback(), Instant::now());
        while start.elapsed() < Duration::from_secs(7) {
            traffic.near.wait_for_activity(Some(Duration::from_millis(500))).unwrap();
        }
        traffic.round(|| ());
        drop(silence);
        traffic.round(|| ());
    });
}
