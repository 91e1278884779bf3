//! Networks in which the obvious path is the wrong one.

use std::time::{Duration, Instant};

use lanewire::{Address, Endpoint, ErrorKind, Explanation};

use crate::{
    defaults,
    hosts::{Host, Node},
    watched,
};

#[track_caller]
fn assert_lane(explanation: &Explanation, local: &str) {
    assert!(explanation.lanes.iter().map(|lane| &lane.local).eq([local]), "{explanation}");
}

#[track_caller]
fn assert_refused(explanation: &Explanation, remote: &str, reason: &str) {
    let mut refusals = explanation.refusals.iter().filter(|refusal| refusal.remote.starts_with(remote));
    assert!(refusals.any(|refusal| refusal.reason.contains(reason)), "{explanation}");
}

/// Connects with default settings, in much less time than a dead path takes to time out.
fn explore(near: &Host, far: &Host) -> Explanation {
    let (mut client, mut server) = (near.node(defaults()), far.node(defaults()));
    let (endpoint, start) = (client.connect(&server), Instant::now());
    client.worker().wait_connected(endpoint).unwrap();
    assert!(start.elapsed() < Duration::from_millis(2500), "wireup took {:?}", start.elapsed());
    client.exchange(endpoint, &mut server)
}

/// The bridges are made first, so that they come first among equals.
fn hosts_with_bridges(near_bridge: &str, far_bridge: &str) -> (Host, Host) {
    let (near, far) = (Host::new(), Host::new());
    near.bridge("containers", near_bridge);
    far.bridge("containers", far_bridge);
    near.link("shared", "10.0.0.1/24", &far, "10.0.0.2/24");
    (near, far)
}

#[test]
fn a_short_address_keeps_the_default_route_among_many_bridges() {
    watched(|| {
        let (near, far) = (Host::new(), Host::new());
        (17..25).for_each(|number| far.bridge(&format!("b{number}"), &format!("172.{number}.0.1/16")));
        near.link("shared", "10.0.0.1/24", &far, "10.0.0.2/24");
        far.run("ip route add default via 10.0.0.254");
        let (mut client, mut server) = (near.node(defaults()), far.node(defaults()));
        let short = Address::from_bytes(&server.worker().address().to_short()).unwrap();
        let endpoint = client.worker().connect(&short).unwrap();
        assert_lane(&client.exchange(endpoint, &mut server), "tcp/shared");
    });
}

#[test]
fn a_range_of_ports_passes_a_firewall_until_it_is_used_up() {
    watched(|| {
        for transport in ["tcp", "udp"] {
            let (near, far) = Host::pair();
            for host in [&near, &far] {
                host.firewall(
                    "filter hook input",
                    "ct state established accept; th dport 20000-20001 accept; reject",
                );
            }
            let settings = || defaults().transports(transport).ports("20000-20001");
            let (mut client, _first, mut server) =
                (near.node(settings()), far.node(settings()), far.node(settings()));
            let endpoint = client.connect(&server);
            client.exchange(endpoint, &mut server);
            far.enter();
            let error = settings().build().unwrap().worker().unwrap_err();
            assert!(
                error.to_string().contains("every port of LANEWIRE_PORTS=20000-20001 is taken"),
                "{error}"
            );
        }
    });
}

#[test]
fn a_bridge_address_that_both_hosts_have_is_not_dialled() {
    watched(|| {
        let (near, far) = hosts_with_bridges("172.17.0.1/16", "172.17.0.1/16");
        let explanation = explore(&near, &far);
        assert_lane(&explanation, "tcp/shared");
        assert_refused(&explanation, "172.17.0.1:", "this host has the same address");
    });
}

#[test]
fn a_bridge_subnet_that_leads_nowhere_does_not_hold_wireup_up() {
    watched(|| {
        let (near, far) = hosts_with_bridges("172.17.0.1/16", "172.17.0.2/16");
        let explanation = explore(&near, &far);
        assert_lane(&explanation, "tcp/shared");
        assert_refused(&explanation, "172.17.0.2:", "had not answered");
    });
}

#[test]
fn loopback_is_not_chosen_for_another_host_of_the_same_name() {
    watched(|| {
        let (near, far) = Host::pair();
        assert_eq!(near.run("uname -n"), far.run("uname -n"));
        let explanation = explore(&near, &far);
        assert_lane(&explanation, "tcp/shared");
        assert_refused(&explanation, "127.0.0.1:", "loopback does not lead to another host");
        assert_refused(&explanation, "shm", "another host");
    });
}

#[test]
fn a_path_on_which_another_worker_answers_gives_way_to_the_next() {
    watched(|| {
        let (near, far, third) = (Host::new(), Host::new(), Host::new());
        far.bridge("private", "10.9.0.2/24");
        near.link("private", "10.9.0.1/24", &third, "10.9.0.2/24");
        near.link("shared", "10.0.0.1/24", &far, "10.0.0.2/24");
        // The two workers get the same port, as they may by chance.
        for host in [&far, &third] {
            host.run("echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range");
        }
        // The right path opens only once the wrong one has been answered.
        far.firewall("filter hook input", "ip protocol tcp drop");
        let job = || defaults().secret("one job");
        let (mut client, mut server, mut other) = (near.node(job()), far.node(job()), third.node(job()));
        let endpoint = client.connect(&server);
        let _send = client.worker().start_send(endpoint, 9, *b"for the server");
        while other.worker().stats().unwrap().strangers == 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
        far.run("nft flush ruleset");

        assert_eq!(&*server.worker().recv_payload(9).unwrap().1, b"for the server");
        let explanation = client.exchange(endpoint, &mut server);
        assert_lane(&explanation, "tcp/shared");
        assert_refused(&explanation, "10.9.0.2:", "another worker answered");
        assert_eq!(other.worker().stats().unwrap().lanes, []);
    });
}

#[test]
fn a_client_behind_nat_needs_only_the_servers_port() {
    watched(|| {
        let [inside, _router, outside] = Host::behind_nat("tcp dport 7000");
        let settings = || defaults().secret("through the router");
        let (mut client, mut server) = (inside.node(settings()), outside.node(settings()));
        server.worker().listen("0.0.0.0:7000").unwrap();
        let endpoint = client.worker().dial("198.51.100.2:7000").unwrap();
        assert_lane(&client.exchange(endpoint, &mut server), "tcp/home");
        let accepted = server.worker().accept().unwrap();
        assert!(server.worker().explain(accepted).unwrap().lanes[0].remote.starts_with("198.51.100.1:"));

        // The way back after a reset is that one port too.
        inside.run("ss --kill --tcp dst 198.51.100.2");
        client.exchange(endpoint, &mut server);
        assert_eq!(client.worker().stats().unwrap().lanes[0].reconnects, 1);
    });
}

#[test]
fn ipv6_alone_works_by_default() {
    watched(|| {
        let (near, far) = (Host::new(), Host::new());
        near.link("shared", "fd00::1/64", &far, "fd00::2/64");
        for host in [&near, &far] {
            host.run("ip address del 127.0.0.1/8 dev lo");
        }
        let explanation = explore(&near, &far);
        assert!(explanation.lanes[0].remote.starts_with("[fd00::2]:"), "{explanation}");

        let (mut client, mut server) =
            (near.node(defaults().secret("six")), far.node(defaults().secret("six")));
        server.worker().listen("[::]:7000").unwrap();
        let endpoint = client.worker().dial("[fd00::2]:7000").unwrap();
        assert_lane(&client.exchange(endpoint, &mut server), "tcp/shared");
    });
}

#[test]
fn the_device_setting_decides_between_two_links() {
    watched(|| {
        let (near, far) = Host::pair();
        near.link("Second", "10.0.1.1/24", &far, "10.0.1.2/24");
        let mut server = far.node(defaults());
        for (devices, lane) in [
            ("shared", "tcp/shared"),
            (" second ", "tcp/Second"),
            ("^shared", "tcp/Second"),
            ("10.0.1.0/24", "tcp/Second"),
            ("^10.0.1.0/24, lo", "tcp/shared"),
        ] {
            let mut client = near.node(defaults().devices(devices));
            let endpoint = client.connect(&server);
            assert_lane(&client.exchange(endpoint, &mut server), lane);
        }
    });
}

#[test]
fn one_error_names_every_path_that_failed() {
    watched(|| {
        let (near, far) = Host::pair();
        far.bridge("private", "10.9.0.2/24");
        far.firewall("filter hook input", "ip protocol tcp drop");
        let (mut client, server) = (near.node(defaults().set("peer_timeout", "1s")), far.node(defaults()));
        let endpoint = client.connect(&server);
        let error = client.worker().wait_connected(endpoint).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Unreachable, Some(endpoint)));
        for part in ["10.0.0.2:", "a firewall may drop", "10.9.0.2:", "no route", "loopback", "shm"] {
            assert!(error.to_string().contains(part), "{error}");
        }
    });
}

#[test]
fn a_label_belongs_to_its_device_and_an_absent_device_may_be_excluded() {
    watched(|| {
        let (near, far) = Host::pair();
        near.link("second", "10.0.1.1/24", &far, "10.0.1.2/24");
        near.run("ip address add 192.168.9.1/24 dev shared label shared:1");
        far.run("ip address add 192.168.9.2/24 dev shared label shared:1");
        let mut server = far.node(defaults());
        for (devices, lane, remote) in
            [("^shared,docker0", "tcp/second", "10.0.1.2:"), ("shared:1", "tcp/shared", "192.168.9.2:")]
        {
            let mut client = near.node(defaults().devices(devices));
            assert!(client.worker().context().resources().iter().all(|it| !it.name.contains(':')));
            let endpoint = client.connect(&server);
            let explanation = client.exchange(endpoint, &mut server);
            assert_lane(&explanation, lane);
            assert!(explanation.lanes[0].remote.starts_with(remote), "{explanation}");
        }
    });
}

#[test]
fn a_firewall_that_rejects_is_named_and_the_peer_is_not_called_ended() {
    for rule in ["reject", "reject with tcp reset", "reject with icmp type admin-prohibited"] {
        watched(move || {
            let (near, far) = Host::pair();
            far.firewall("filter hook input", &format!("ip protocol tcp {rule}"));
            let (mut client, server) = (near.node(defaults()), far.node(defaults()));
            let endpoint = client.connect(&server);
            let error = client.worker().wait_connected(endpoint).unwrap_err().to_string();
            assert!(error.contains("firewall") && !error.contains("ended"), "{error}");
        });
    }
}

#[test]
fn used_up_local_ports_are_named() {
    watched(|| {
        let (near, far) = Host::pair();
        near.run("echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range");
        let (mut client, server) = (near.node(defaults()), far.node(defaults()));
        let endpoint = client.connect(&server);
        let worker = client.worker();
        for error in [worker.wait_connected(endpoint).unwrap_err(), worker.context().worker().unwrap_err()] {
            assert!(error.to_string().contains("ip_local_port_range"), "{error}");
        }
    });
}

#[test]
fn hosts_that_share_only_link_local_addresses_connect() {
    watched(|| {
        let (near, far, third) = (Host::new(), Host::new(), Host::new());
        for host in [&near, &far] {
            host.run("echo 1 > /proc/sys/net/ipv6/conf/default/addr_gen_mode");
        }
        near.link("wrong", "fe80::11/64", &third, "fe80::3/64");
        near.link("shared", "fe80::1/64", &far, "fe80::2/64");
        for (transport, devices) in [("tcp", "all"), ("udp", "all"), ("udp", "shared")] {
            let settings = || defaults().transports(transport).devices(devices).secret("one link");
            let (mut client, mut server) = (near.node(settings()), far.node(settings()));
            let short = Address::from_bytes(&server.worker().address().to_short()).unwrap();
            server.worker().listen("[::]:7000").unwrap();
            let by_address = client.worker().connect(&short).unwrap();
            let mut other = near.node(settings());
            let by_port = other.worker().dial("[fe80::2]:7000").unwrap();
            for (node, endpoint) in [(&mut client, by_address), (&mut other, by_port)] {
                let explanation = node.exchange(endpoint, &mut server);
                assert_eq!(explanation.lanes[0].local, format!("{transport}/shared"), "{explanation}");
            }
            near.run("ss --kill --tcp state established");
            client.exchange(by_address, &mut server);
        }
    });
}

#[test]
fn a_device_that_comes_up_later_is_used_by_new_workers_and_new_connections() {
    watched(|| {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(defaults()), far.node(defaults()));
        near.link("late", "10.0.1.1/24", &far, "10.0.1.2/24");
        let address = server.worker().context().worker().unwrap().address();
        assert!(format!("{address:?}").contains("10.0.1.2"), "{address:?}");
        // A worker lists its devices at most once a second.
        std::thread::sleep(Duration::from_secs(1));
        let endpoint = client.connect(&server);
        while client.exchange(endpoint, &mut server).lanes.iter().all(|lane| lane.local != "tcp/late") {}
    });
}

/// Exchanges messages until both sides have a lane on this device that has carried some.
fn await_use(client: &mut Node, endpoint: Endpoint, server: &mut Node, device: &str) {
    let uses_it = |node: &mut Node| {
        node.worker()
            .stats()
            .unwrap()
            .lanes
            .iter()
            .any(|lane| lane.name.ends_with(device) && lane.wire_sent != 0)
    };
    while !(uses_it(client) && uses_it(server)) {
        client.exchange(endpoint, server);
    }
}

#[test]
fn a_connected_peer_gains_a_rail_whichever_side_gets_its_address_last() {
    watched(|| {
        for (is_dialler_last, devices) in [(true, "all"), (false, "all"), (false, "10.0.0.0/16")] {
            let (near, far) = Host::pair();
            let [mut client, mut server] = [&near, &far].map(|host| host.node(defaults().devices(devices)));
            let endpoint = client.connect(&server);
            client.exchange(endpoint, &mut server);
            let (first, last) = if is_dialler_last { (&far, &near) } else { (&near, &far) };
            first.plug("late", "10.0.1.1/24", last, "late");
            // A worker lists its devices at most once a second.
            std::thread::sleep(Duration::from_millis(1200));
            last.run("ip address add 10.0.1.2/24 dev late; ip link set late up");
            await_use(&mut client, endpoint, &mut server, "/late");
            near.run("ip link set shared down");
            client.exchange(endpoint, &mut server);
        }
    });
}

#[test]
fn link_local_addresses_give_further_rails() {
    watched(|| {
        let ((near, far), third) = (Host::pair(), Host::new());
        for host in [&near, &far] {
            host.run("echo 1 > /proc/sys/net/ipv6/conf/default/addr_gen_mode");
        }
        near.link("wrong", "fe80::11/64", &third, "fe80::3/64");
        near.link("second", "fe80::1/64", &far, "fe80::2/64");
        let [mut client, mut server] = [&near, &far].map(|host| host.node(defaults()));
        let endpoint = client.connect(&server);
        await_use(&mut client, endpoint, &mut server, "/second");
        near.link("late", "fe80::21/64", &far, "fe80::22/64");
        await_use(&mut client, endpoint, &mut server, "/late");
        let explanation = client.exchange(endpoint, &mut server);
        let lanes: Vec<_> = explanation.lanes.iter().map(|lane| &*lane.local).collect();
        assert_eq!(lanes, ["tcp/shared", "tcp/second", "tcp/late"], "{explanation}");
    });
}
