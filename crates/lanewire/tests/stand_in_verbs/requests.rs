//! What the adapter is asked for: queue pairs, memory windows, registrations and atomics.
#![allow(unsafe_code)]

use std::time::Duration;

use lanewire::{Envelope, ErrorKind, Level, Operation, Remote, Rights, Worker, raw::Started};

use crate::{
    adapter::Adapter,
    host::{connect, exchange, verbs, with_adapters, worker},
    library::Device,
    support::{KIB, MIB, Pair, Side, assert_pattern, eventually, failure, pattern},
};

fn one() -> Adapter {
    Adapter::infiniband("mlx5_0", 1)
}

/// Sends from one region into another, and checks the bytes.
fn send_between_regions(pair: &mut Pair, regions: &[lanewire::Region; 2], len: usize) {
    let ([from, to], peer, mut bytes) = (regions, pair.to_receiver, vec![0u8; len]);
    from.write(8, &pattern(len as u64, len)).unwrap();
    let receive = pair.receiver().start_recv_into(1, to.part(..len).unwrap());
    let send = pair.sender().start_send_from(peer, 1, from.part(8..8 + len).unwrap());
    pair.finish(Side::Sender, send).unwrap();
    pair.finish(Side::Receiver, receive).unwrap();
    to.read(0, &mut bytes).unwrap();
    assert_pattern(&bytes, len as u64, len);
}

fn regions(pair: &mut Pair) -> [lanewire::Region; 2] {
    [Side::Sender, Side::Receiver].map(|side| pair.side(side).context().allocate(5 * MIB).unwrap())
}

#[test]
fn small_messages_take_one_queue_pair_and_bulk_takes_what_the_ports_need() {
    let bond = Adapter::roce("bond", "10.0.0.1").rate(200);
    let adapters =
        [one(), Adapter::infiniband("ndr", 2).rate(400), Adapter::infiniband("xdr", 3).rate(800), bond];
    with_adapters(adapters, |devices| {
        crate::adapter::write("/sys/class/net/net_bond/bonding/ad_num_ports", 2);
        for (device, wanted) in devices.iter().zip([1, 2, 4, 2]) {
            let mut pair = Pair::new(verbs(device));
            for len in [8, 8 * KIB] {
                let send = pair.start_send(1, 1, len);
                pair.expect_next(1, 1, len);
                pair.expect_sent([send]);
            }
            // Both ends are on this device.
            assert_eq!(device.count("pairs_made"), 2);
            let regions = regions(&mut pair);
            eventually(|| {
                send_between_regions(&mut pair, &regions, 4 * MIB);
                device.pairs().iter().filter(|pair| pair.bytes >= 256 << 10).count() == wanted
            });
            assert_eq!(device.count("pairs_made"), 2 * wanted as i64);
            assert_eq!(pair.sender().stats().unwrap().lanes.len(), 1);
        }
    });
}

#[test]
fn further_ports_are_connected_for_bulk_alone() {
    with_adapters([one(), Adapter::infiniband("mlx5_1", 2)], |devices| {
        let (mut near, mut far) = (worker(&[]), worker(&[]));
        exchange(&mut near, &mut far, 8);
        assert_eq!(devices.each_ref().map(|it| it.count("pairs_made")), [2, 0]);
        eventually(|| {
            devices[1].counting(["bytes"], || exchange(&mut far, &mut near, 4 * MIB))[0] >= MIB as i64 / 4
        });
    });
}

#[test]
fn a_window_is_bound_only_while_its_send_lasts() {
    with_adapters([one()], |[device]| {
        let mut pair = Pair::new(verbs(device));
        let (regions, peer) = (regions(&mut pair), pair.to_receiver);
        send_between_regions(&mut pair, &regions, MIB);
        for len in [32 * KIB, 60 * KIB, 300 * KIB, 4 * MIB] {
            let counters = ["binds", "invalidations", "registrations", "windows_made"];
            let counted = device.counting(counters, || send_between_regions(&mut pair, &regions, len));
            assert_eq!((counted, device.count("bound_windows")), ([1, 1, 0, 0], 0), "{len}");
        }
        // No peer can reach the regions themselves.
        assert!(device.registrations().iter().all(|it| it.access & 0b1110 == 0 || it.len == 4096));
        let part = regions[0].part(..MIB).unwrap();
        let send = pair.sender().start_send_from(peer, 2, part.clone());
        pair.until(|_| device.count("bound_windows") == 1);
        pair.sender().cancel(&send);
        failure(pair.finish(Side::Sender, send), ErrorKind::Cancelled);
        assert_eq!((device.count("bound_windows"), device.count("pairs_made")), (0, 2));
        let send =
            pair.sender().start_send_from(peer, Envelope::tag(2).timeout(Duration::from_millis(20)), part);
        failure(pair.sender().wait(send), ErrorKind::TimedOut);
        assert_eq!(device.count("bound_windows"), 0);
        send_between_regions(&mut pair, &regions, MIB);
    });
}

#[test]
fn an_eager_send_from_a_region_waits_neither_for_a_receive_nor_for_its_receiver() {
    with_adapters([Adapter::infiniband("near", 1), Adapter::infiniband("far", 2)], |[near, far]| {
        let [mut sender, mut receiver] = ["lo,near", "lo,far"].map(|devices| worker(&[("devices", devices)]));
        (0..3).for_each(|_| exchange(&mut sender, &mut receiver, 60 * KIB));
        let (peer, region) = (connect(&mut sender, &receiver), sender.context().allocate(40 * KIB).unwrap());
        for is_held in [false, true] {
            region.write(0, &pattern(5, 40 * KIB)).unwrap();
            far.set("held", is_held.into());
            let binds =
                near.counting(["binds"], || sender.send_from(peer, 1, &region.part(..).unwrap()).unwrap());
            assert_eq!((binds, near.count("bound_windows")), ([1], 0));
            region.write(0, &pattern(6, 40 * KIB)).unwrap();
            far.set("held", 0);
            let mut bytes = vec![0u8; 40 * KIB];
            receiver.recv(1, &mut bytes).unwrap();
            assert_pattern(&bytes, 5, 40 * KIB);
        }
    });
}

#[test]
fn without_windows_a_long_message_is_registered_for_its_send_alone() {
    with_adapters([one().with("windows", 0)], |[device]| {
        let mut pair = Pair::new(verbs(device));
        let regions = regions(&mut pair);
        send_between_regions(&mut pair, &regions, MIB);
        let live = device.count("live_registrations");
        assert_eq!(
            device.counting(["registrations"], || send_between_regions(&mut pair, &regions, MIB)),
            [1]
        );
        assert_eq!(device.count("live_registrations"), live);
        assert_eq!(device.registrations().last().unwrap().len, MIB as i64);
        send_between_regions(&mut pair, &regions, 40 * KIB);
    });
}

/// Repeats a message until it has made this many binds.
fn send_with_binds(pair: &mut Pair, regions: &[lanewire::Region; 2], device: &Device, count: i64) {
    let wanted = device.count("binds") + count;
    eventually(|| {
        send_between_regions(pair, regions, 100 * KIB);
        device.count("binds") >= wanted
    });
}

#[test]
fn windows_that_cannot_be_bound_are_given_up_and_the_lane_is_not() {
    const LOCAL_OPERATION_ERROR: i64 = 2;
    const BIND_ERROR: i64 = 6;
    with_adapters([one()], |[device]| {
        for status in [BIND_ERROR, LOCAL_OPERATION_ERROR] {
            device.set("failing_binds", status);
            let mut pair = Pair::new(verbs(device));
            let regions = regions(&mut pair);
            send_with_binds(&mut pair, &regions, device, 3);
            let more = || (0..10).for_each(|_| send_between_regions(&mut pair, &regions, 100 * KIB));
            assert_eq!(device.counting(["binds"], more), [0]);
        }
    });
}

#[test]
fn windows_stay_in_use_if_they_fail_only_now_and_then() {
    with_adapters([one()], |[device]| {
        let mut pair = Pair::new(verbs(device));
        let regions = regions(&mut pair);
        for status in [6, 0].repeat(4) {
            device.set("failing_binds", status);
            send_with_binds(&mut pair, &regions, device, if status == 0 { 2 } else { 1 });
        }
    });
}

#[test]
fn atomics_that_come_by_tcp_go_on_after_a_reset_of_the_adapter() {
    with_adapters([one()], |[device]| {
        let (target, mut initiator) =
            (worker(&[("transports", "verbs,tcp")]), worker(&[("transports", "tcp")]));
        let region = target.context().allocate(8).unwrap();
        let key = region.key(.., Rights::ADAPTER_ATOMIC).unwrap();
        let remote = Remote::at(connect(&mut initiator, &target), key, 0);
        for expected in 0..3 {
            assert_eq!(initiator.fetch(&remote, Operation::Sum, 1u64).unwrap(), expected);
            assert_eq!((device.count("atomics"), device.count("live_contexts")), (expected as i64 + 1, 1));
            device.reset();
        }
    });
}

#[test]
fn a_callers_registration_serves_only_the_transfers_that_name_it() {
    with_adapters([one()], |[device]| {
        let mut pair = Pair::new(verbs(device));
        let (mut bytes, peer, into) = (pattern(3, MIB), pair.to_receiver, regions(&mut pair));
        send_between_regions(&mut pair, &into, MIB);
        // SAFETY: the bytes outlive the regions and the sends.
        let [first, second] = [(); 2]
            .map(|()| unsafe { pair.sender().context().register_by_id(bytes.as_mut_ptr(), MIB) }.unwrap());
        let mut registrations_within = |region: u32| {
            device.counting(["registrations"], || {
                let receive = pair.receiver().start_recv_into(1, into[1].part(..MIB).unwrap());
                // SAFETY: as above.
                let started = unsafe {
                    pair.sender().raw().within(region).send_pieces(peer, 1, &[(bytes.as_ptr(), MIB)], 0)
                };
                assert!(matches!(started, Ok(Started::Pending(_))));
                pair.until(|pair| pair.sender().raw().poll().unwrap().is_some_and(|it| it.result.is_ok()));
                pair.finish(Side::Receiver, receive).unwrap();
            })[0]
        };
        // The first region's pages may have been freed by the time of the sends that do not name it.
        let ids = [first.id(), first.id(), 0, 0, second.id(), second.id(), first.id()];
        assert_eq!(ids.map(&mut registrations_within), [1, 0, 1, 1, 1, 0, 0]);
        let live = device.count("live_registrations");
        drop(first);
        assert_eq!((device.count("live_registrations"), registrations_within(ids[0])), (live - 1, 1));
    });
}

#[test]
fn a_short_put_to_a_revoked_key_is_reported_by_the_flush() {
    with_adapters([one()], |[device]| {
        let mut pair = Pair::new(verbs(device));
        let region = pair.receiver().context().allocate(64).unwrap();
        let (key, peer) = (region.key(.., Rights::ALL).unwrap(), pair.to_receiver);
        let remote = Remote::at(peer, key, 0).level(Level::Local);
        pair.until(|pair| {
            device.counting(["writes"], || pair.sender().put(&remote, &[1u64]).unwrap()) == [1]
        });
        pair.sender().flush(peer).unwrap();
        region.revoke(key).unwrap();
        pair.sender().put(&remote, &[2u64]).unwrap();
        failure(pair.sender().flush(peer), ErrorKind::Denied);
        assert_eq!(region.words().unwrap()[0].load(std::sync::atomic::Ordering::SeqCst), 1);
    });
}

#[test]
fn every_atomic_on_a_key_for_the_adapter_goes_through_one_adapter() {
    with_adapters([Adapter::infiniband("near", 1), Adapter::infiniband("far", 2)], |[near, far]| {
        let target = worker(&[("devices", "lo,far"), ("transports", "verbs,tcp")]);
        let region = target.context().allocate(8).unwrap();
        let key = region.key(.., Rights::ADAPTER_ATOMIC).unwrap();
        let mut expected = 0;
        let mut add = |initiator: &mut Worker| {
            let remote = Remote::at(connect(initiator, &target), key, 0);
            assert_eq!(initiator.fetch(&remote, Operation::Sum, 1u64).unwrap(), expected);
            expected += 1;
        };
        let (mut by_verbs, mut by_tcp) =
            (worker(&[("devices", "lo,near")]), worker(&[("transports", "tcp")]));
        (0..10).for_each(|_| [&mut by_verbs, &mut by_tcp].into_iter().for_each(&mut add));
        assert!(near.count("atomics") >= 7 && near.count("atomics") + far.count("atomics") == 20);

        // Nobody can tell whether an atomic was executed whose connection failed, so it is not repeated.
        near.set("held", 1);
        let remote = Remote::at(connect(&mut by_verbs, &target), key, 0);
        let fetch = by_verbs.start_fetch(&remote, Operation::Sum, vec![1u64]);
        near.reset();
        near.set("held", 0);
        failure(by_verbs.wait(fetch), ErrorKind::TimedOut);
        add(&mut by_verbs);
    });
}

#[test]
fn ordering_is_relaxed_where_asked_but_for_the_flush_and_fork_is_prepared_first() {
    const RELAXED: i64 = 1 << 20;
    with_adapters(
        [one(), Adapter::infiniband("a", 2), Adapter::infiniband("b", 3).with("only_relaxed", 1)],
        |devices| {
            for (device, (setting, strict)) in
                devices.iter().zip([("0", None), ("1", Some(2)), ("0", Some(0))])
            {
                let mut pair = Pair::with(verbs(device), &[("relaxed_ordering", setting)]);
                let regions = regions(&mut pair);
                send_between_regions(&mut pair, &regions, MIB);
                let all = device.registrations();
                assert_eq!(
                    all.iter().filter(|it| it.access & RELAXED == 0).count(),
                    strict.unwrap_or(all.len())
                );
                assert_eq!(device.count("opens_before_fork_init"), 0);
            }
        },
    );
}

#[test]
fn a_device_that_ignores_addresses_carries_everything_in_sends() {
    with_adapters(
        [Adapter::roce("vmw_pvrdma0", "10.0.0.1").with("ignores_iova", 1).with("windows", 0)],
        |[device]| {
            let mut pair = Pair::new(verbs(device));
            let regions = regions(&mut pair);
            send_between_regions(&mut pair, &regions, MIB);
            let remote = Remote::at(pair.to_receiver, regions[1].key(.., Rights::ALL).unwrap(), 0);
            pair.sender().put(&remote, &pattern(1, MIB)).unwrap();
            assert_eq!(["access_errors", "writes", "pairs_made"].map(|it| device.count(it)), [0, 0, 2]);
        },
    );
}
