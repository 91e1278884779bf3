//! Verbs cannot be used: TCP is, where it is allowed, and the explanation says what to change.

use lanewire::{ErrorKind, Worker};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::{
    guest::{Fault, carried, connect, worker},
    support::{
        KIB, MIB, Settings, Transport, assert_mentions, assert_pattern, failure, isolated, pattern, watched,
    },
};

/// Sends a long message, and gives the sender's explanation.
fn exchange(mut near: Worker, mut far: Worker, lane: &str) -> String {
    let (peer, receive) = (connect(&mut near, &far), far.start_recv(1, vec![0u8; 4 * MIB]));
    near.send(peer, 1, &pattern(1, 4 * MIB)).unwrap();
    assert_pattern(&far.wait(receive).unwrap().1, 1, 4 * MIB);
    let explanation = near.explain(peer).unwrap();
    assert_eq!(explanation.lanes[0].local, lane, "{explanation}");
    assert!(carried(&mut near, lane).max(carried(&mut far, &lane.replace("rxe0", "rxe1"))) >= 4 * MIB as u64);
    explanation.to_string()
}

/// With these settings on one side, both sides explain the use of TCP, and verbs alone is an error.
#[track_caller]
fn assert_refused(settings: Settings<'_>, parts: &[&str]) {
    let (refusing, willing) = (|| worker("rxe0", "verbs,tcp", settings), || worker("rxe1", "verbs,tcp", &[]));
    assert_mentions(exchange(refusing(), willing(), "tcp/lo"), parts);
    assert_mentions(exchange(willing(), refusing(), "tcp/lo"), parts);
    let builder = Transport::TCP.builder().transports("verbs").devices("127.0.0.1,rxe0");
    let built = settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value)).build();
    assert_mentions(failure(built, ErrorKind::Config), parts);
}

fn limit_locked_memory(bytes: usize, may_exceed: bool) {
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes as u64), maximum: Some(bytes as u64) })
        .unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.set(CapabilitySet::IPC_LOCK, may_exceed);
    set_capabilities(None, sets).unwrap();
}

#[test]
fn a_low_locked_memory_limit_is_named_unless_it_does_not_bind() {
    watched(|| {
        isolated(|| {
            let both = || [worker("rxe0", "verbs,tcp", &[]), worker("rxe1", "verbs,tcp", &[])];
            limit_locked_memory(64 * KIB, true);
            let [near, far] = both();
            exchange(near, far, "verbs/rxe0:1");
            limit_locked_memory(64 * KIB, false);
            let [near, far] = both();
            assert_mentions(exchange(near, far, "tcp/lo"), &["RLIMIT_MEMLOCK", "64 KiB", "ulimit -l"]);
        })
    });
}

#[test]
fn a_buffer_that_the_limit_has_no_room_for_is_copied() {
    watched(|| {
        isolated(|| {
            // Enough for the queues of both workers, and then for no buffer or for one.
            for limit in [11 * MIB, 14 * MIB].into_iter().rev() {
                limit_locked_memory(limit, false);
                let [mut near, mut far] = ["rxe0", "rxe1"].map(|port| worker(port, "verbs", &[]));
                let (peer, receive) = (connect(&mut near, &far), far.start_recv(1, vec![0u8; 4 * MIB]));
                near.send(peer, 1, &pattern(1, 4 * MIB)).unwrap();
                assert_pattern(&far.wait(receive).unwrap().1, 1, 4 * MIB);
                let refused = [&mut near, &mut far]
                    .map(|side| side.stats().unwrap().lanes[0].rdma.unwrap().refused_registrations);
                assert_eq!(refused, if limit == 11 * MIB { [1, 0] } else { [0, 1] });
            }
        })
    });
}

#[test]
fn a_missing_key_lists_those_of_the_port() {
    watched(|| {
        let [near, far] = ["rxe0", "rxe1"].map(|port| worker(port, "verbs,tcp", &[("partition", "0x8010")]));
        assert_mentions(
            exchange(near, far, "tcp/lo"),
            &["verbs/rxe0:1", "LANEWIRE_PARTITION=0x0010:full", "(0xffff)"],
        );
    });
}

#[test]
fn a_port_that_is_down_says_what_to_look_at() {
    watched(|| {
        let cable = Fault::pulled_cable(0);
        assert_refused(&[], &["rxe0:1", "the port is down", "cable"]);
        drop(cable);
        let _disabled = Fault::disabled_port(0);
        assert_refused(&[], &["rxe0:1", "physically Disabled", "enable it"]);
    });
}

#[test]
fn encryption_refuses_verbs() {
    watched(|| assert_refused(&[("encrypt", "1")], &["LANEWIRE_ENCRYPT=1"]));
}

#[test]
fn a_wrong_gid_lists_the_right_ones() {
    watched(|| {
        assert_refused(&[("gid_index", "5")], &["LANEWIRE_GID_INDEX=5", "1 (RoCE v2, 192.0.2.1)"]);
        let sides = [("rxe2", "0"), ("rxe3", "1")];
        let [mut near, far] = sides.map(|(port, index)| worker(port, "verbs", &[("gid_index", index)]));
        let peer = near.connect(&far.address()).unwrap();
        assert_mentions(
            failure(near.wait_connected(peer), ErrorKind::Unreachable),
            &["address family", "LANEWIRE_GID_INDEX"],
        );
    });
}

#[test]
fn ports_that_do_not_reach_each_other_are_found_out() {
    watched(|| {
        let (_loss, quick) = (Fault::silent_loss(1), [("peer_timeout", "3s")]);
        let [near, far] = ["rxe0", "rxe1"].map(|port| worker(port, "verbs,tcp", &quick));
        assert_mentions(
            exchange(near, far, "tcp/lo"),
            &["refused  verbs/rxe0:1 -> rxe1:1", "LANEWIRE_GID_INDEX"],
        );
        let [mut near, far] = ["rxe0", "rxe1"].map(|port| worker(port, "verbs", &quick));
        let peer = near.connect(&far.address()).unwrap();
        assert_mentions(
            failure(near.wait_connected(peer), ErrorKind::Unreachable),
            &["by verbs", "LANEWIRE_GID_INDEX"],
        );
    });
}

#[test]
fn ports_go_by_every_name_that_users_know() {
    watched(|| {
        let settings = [("service_level", "3"), ("traffic_class", "0x6a"), ("gid_index", "1")];
        let near = Transport::TCP
            .worker_with(&[&[("transports", "^shm"), ("devices", "RXE0:1")], &settings[..]].concat());
        assert!(
            near.context().resources().iter().all(|resource| ["self", "verbs"].contains(&resource.transport))
        );
        exchange(near, worker("rxe1", "rc", &settings), "verbs/rxe0:1");
        for (transports, devices, wanted) in [
            ("ib", "^rxe0,rxe1:1,eth3", "verbs/rxe2:1"),
            ("rdma", "eth1", "verbs/rxe1:1"),
            ("verbs", "192.0.2.4/32", "verbs/rxe3:1"),
        ] {
            let context = Transport::TCP.context(&[("transports", transports), ("devices", devices)]);
            let names: Vec<_> = context.resources().iter().map(|resource| &resource.name).collect();
            assert_eq!(names, ["self/memory", wanted]);
        }
        let built = Transport::TCP.builder().devices("mlx5_0:1").build();
        assert_mentions(failure(built, ErrorKind::Config), &["mlx5_0:1", "rxe0:1, rxe1:1"]);
    });
}
