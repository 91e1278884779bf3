//! Devices that are reset, vanish or fall silent, and paths that are dead or drop long packets.

use std::{
    sync::mpsc::{Receiver, channel},
    time::Duration,
};

use lanewire::{Endpoint, ErrorKind, LaneChange, Level, Remote, Rights, Worker};

use crate::{
    adapter::Adapter,
    host::{connect, exchange, with_adapters, worker},
    library::{Device, Event},
    support::{KIB, MIB, Settings, assert_mentions, assert_pattern, eventually, failure, pattern},
};

fn two() -> [Adapter; 2] {
    [Adapter::infiniband("near", 1), Adapter::infiniband("far", 2)]
}

struct Ends {
    near: Worker,
    far: Worker,
    peer: Endpoint,
    changes: Receiver<LaneChange>,
}

impl Ends {
    fn new(transports: &str, more: Settings<'_>) -> Self {
        let [mut near, far] = ["lo,near", "lo,far"]
            .map(|devices| worker(&[&[("devices", devices), ("transports", transports)], more].concat()));
        let (peer, (record, changes)) = (connect(&mut near, &far), channel());
        near.on_lane_change(move |change| drop(record.send(change.clone())));
        Self { near, far, peer, changes }
    }

    fn exchange(&mut self) {
        [8, 100 * KIB, MIB].into_iter().for_each(|len| exchange(&mut self.near, &mut self.far, len));
    }

    #[track_caller]
    fn expect_change(&mut self, is_up: bool) -> LaneChange {
        let mut change = None;
        eventually(|| {
            self.near.wait_for_activity(Some(Duration::from_millis(10))).unwrap();
            change = self.changes.try_recv().ok();
            change.is_some()
        });
        change.inspect(|change| assert_eq!(change.is_up, is_up, "{change}")).unwrap()
    }

    #[track_caller]
    fn expect_traffic_on(&mut self, device: &Device) {
        eventually(|| device.counting(["bytes"], || self.exchange())[0] >= 100 * KIB as i64);
    }
}

#[test]
fn a_device_that_fails_in_any_way_loses_its_lane_and_is_opened_again() {
    with_adapters(two(), |[near, _]| {
        let failing_polls = |device: &Device| device.set("failing_polls", 1);
        type Fault = fn(&Device);
        let faults: [(&str, Fault); 4] = [
            ("reported", Device::reset),
            ("reported", |device| device.raise(Event::CqError)),
            ("reported", |device| device.raise(Event::SrqError)),
            ("cannot be polled", failing_polls),
        ];
        for (words, break_it) in faults {
            let mut ends = Ends::new("verbs,tcp", &[]);
            let region = ends.far.context().allocate(MIB).unwrap();
            let remote = Remote::at(ends.peer, region.key(.., Rights::ALL).unwrap(), 0);
            ends.near.put(&remote, &pattern(0, MIB)).unwrap();
            let opens = near.count("opens");
            near.set("held", 1);
            let put = ends.near.start_put(&remote, pattern(1, MIB));
            break_it(near);
            ends.exchange();
            assert_mentions(ends.expect_change(false), &["the adapter has failed", words]);
            near.set("held", 0);
            near.set("failing_polls", 0);
            ends.near.wait(put).unwrap();
            ends.expect_change(true);
            ends.expect_traffic_on(near);
            let mut back = vec![0u8; MIB];
            ends.near.get(&remote, &mut back).unwrap();
            assert_pattern(&back, 1, MIB);
            assert!(near.count("opens") > opens);
            drop((ends, region));
            eventually(|| near.count("live_contexts") == 0);
        }
    });
}

#[test]
fn every_worker_of_a_context_learns_of_a_reset_while_it_sleeps() {
    with_adapters(two(), |[near, _]| {
        let mut ends = Ends::new("verbs", &[]);
        let mut others: Vec<_> = (0..3).map(|_| ends.near.context().worker().unwrap()).collect();
        others.iter_mut().for_each(|other| exchange(other, &mut ends.far, 8));
        let made = near.count("pairs_made");
        near.reset();
        eventually(|| near.count("pairs_made") >= made + 4 && near.count("live_contexts") == 1);
        others.iter_mut().for_each(|other| exchange(other, &mut ends.far, MIB));
    });
}

#[test]
fn a_device_that_vanishes_gives_way_to_tcp_until_it_is_back() {
    with_adapters(two(), |[_, far]| {
        let mut ends = Ends::new("verbs,tcp", &[]);
        far.vanish();
        ends.exchange();
        assert_mentions(ends.expect_change(false), &["at the peer", "the adapter has failed"]);
        eventually(|| far.count("live_contexts") == 0);
        far.come_back();
        ends.expect_change(true);
        ends.expect_traffic_on(far);
    });
}

#[test]
fn an_adapter_that_completes_nothing_and_says_nothing_is_given_up() {
    with_adapters(two(), |[near, _]| {
        let mut ends = Ends::new("verbs,tcp", &[("peer_timeout", "2s")]);
        near.set("held", 1);
        ends.exchange();
        assert_mentions(ends.expect_change(false), &["has not completed"]);
        near.set("held", 0);
        ends.expect_change(true);
        assert!(near.count("opens") > 1);
    });
}

#[test]
fn harmless_events_are_read_and_cost_no_connection() {
    with_adapters(two(), |[near, _]| {
        let mut ends = Ends::new("verbs", &[]);
        [Event::SmChange, Event::ClientReregister, Event::PortActive]
            .into_iter()
            .for_each(|it| near.raise(it));
        eventually(|| near.count("unread_events") == 0);
        ends.exchange();
        assert_eq!((near.count("opens"), near.count("pairs_made")), (1, 1));
    });
}

#[test]
fn a_path_that_drops_long_packets_steps_down_and_stays_up() {
    // With -1 a lost packet takes the queue pair's whole timeout to fail, which the steps must not wait for.
    for (retry_ms, is_from_the_start) in [(-1, true), (5, true), (5, false)] {
        with_adapters(two().map(|it| it.with("retry_ms", retry_ms)), move |[near, far]| {
            far.set("largest_packet", if is_from_the_start { 1024 } else { 4096 });
            let mut ends = Ends::new("verbs", &[("peer_timeout", "600s")]);
            far.set("largest_packet", 1024);
            (0..3).for_each(|_| ends.exchange());
            let mut sizes: Vec<_> = near.pairs().iter().map(|pair| pair.path_mtu).collect();
            assert_eq!(sizes.len(), if is_from_the_start { 3 } else { 4 });
            sizes.dedup();
            assert_eq!(sizes, [4096, 2048, 1024]);
            assert_mentions(ends.near.explain(ends.peer).unwrap(), &["drops packets above 1024 bytes"]);
        });
    }
}

#[test]
fn a_dead_first_choice_is_left_without_waiting_for_its_timeout() {
    // The ports of one name are on different rails. Their timeout is longer than the watchdog's.
    let port =
        |name, lid, rail| Adapter::infiniband(name, lid).with("rail", rail).with("retry_ms", 3_600_000);
    with_adapters([port("a0", 1, 0), port("a1", 2, 1), port("b0", 3, 1), port("b1", 4, 2)], |[_, a1, ..]| {
        let [mut near, mut far] = ["lo,a0,a1", "lo,b0,b1"].map(|devices| worker(&[("devices", devices)]));
        exchange(&mut near, &mut far, MIB);
        assert!(a1.pairs().iter().any(|pair| pair.target.get() == "b0" && pair.bytes > 0));
    });
}

#[test]
fn a_flush_reports_the_short_puts_that_a_reset_target_may_have_dropped() {
    with_adapters(two(), |[near, far]| {
        let mut ends = Ends::new("verbs,tcp", &[]);
        let region = ends.far.context().allocate(8).unwrap();
        let remote = Remote::at(ends.peer, region.key(.., Rights::ALL).unwrap(), 0).level(Level::Local);
        for (device, is_target) in [(near, false), (far, true)] {
            eventually(|| near.counting(["writes"], || ends.near.put(&remote, &[1u64]).unwrap()) == [1]);
            device.reset();
            ends.expect_change(false);
            match is_target {
                true => assert_mentions(
                    failure(ends.near.flush(ends.peer), ErrorKind::Rejected),
                    &["adapter has failed"],
                ),
                false => ends.near.flush(ends.peer).unwrap(),
            }
            ends.expect_change(true);
        }
        ends.near.put(&remote, &[2u64]).unwrap();
        ends.near.flush(ends.peer).unwrap();
    });
}
