//! The choice of RDMA ports, GIDs and keys, on made-up hosts.

use super::{pairing::plan_lanes, ports::Ports};
use crate::{
    config::{Config, ContextBuilder},
    os::{
        host::Interface,
        verbs::{Fabric, FoundGid, FoundPort},
    },
    transport::verbs::PortIndices,
};

fn infiniband(device: &str, gid: &str, pkeys: &[u16]) -> FoundPort {
    FoundPort {
        device: device.into(),
        number: 1,
        fabric: Fabric::InfiniBand,
        inactive: None,
        lid: 7,
        gigabits: Some(200.0),
        links: 1,
        traffic_class: None,
        numa_node: None,
        distance: 10,
        gids: vec![FoundGid { slot: 0, gid: gid.parse().unwrap(), is_roce_v2: false, interface: None }],
        pkeys: pkeys.into(),
    }
}

fn plain(device: &str) -> FoundPort {
    infiniband(device, "fe80::2:1", &[0xffff])
}

/// As a ConnectX adapter has them: each address once for either version, the link-local one first.
fn roce(device: &str, addresses: &[&str]) -> FoundPort {
    let all = ["fe80::1"].iter().chain(addresses).flat_map(|address| [(address, false), (address, true)]);
    let gid = |(slot, (address, is_roce_v2)): (u16, (&&str, bool))| {
        let gid = address.parse().or_else(|_| format!("::ffff:{address}").parse()).unwrap();
        FoundGid { slot, gid, is_roce_v2, interface: Some(format!("{device}-net")) }
    };
    FoundPort { fabric: Fabric::Roce, lid: 0, gids: (0..).zip(all).map(gid).collect(), ..plain(device) }
}

fn config(settings: &[(&str, &str)]) -> Config {
    let builder = ContextBuilder::default().ignore_environment();
    settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value)).config().unwrap()
}

fn choose(settings: &[(&str, &str)], found: &[FoundPort]) -> Ports {
    let ips =
        found.iter().flat_map(|port| &port.gids).map(|gid| gid.gid.to_canonical()).filter(|ip| ip.is_ipv4());
    let interface = |ip| Interface {
        name: "any".into(),
        network: ipnet::IpNet::new_assert(ip, 24),
        ..Interface::default()
    };
    Ports::choose(&config(settings), found, &ips.map(interface).collect::<Vec<_>>())
}

/// Each lane's first path, as the local port with the slot of its GID, and the remote end.
fn lanes(own: &Ports, theirs: &Ports) -> Vec<String> {
    let planned = plan_lanes(&own.offers(), &theirs.offers()).0;
    let is_mutual = planned.is_empty() == plan_lanes(&theirs.offers(), &own.offers()).0.is_empty();
    assert!(is_mutual, "only one side expects a lane");
    let describe = |path: &super::Pairing| {
        let port = &own.usable[usize::from(path.own.port)];
        format!("{} {} -> {}", port.offer.name, port.slots(path.own.gid.into()).gid, path.remote)
    };
    planned.iter().map(|paths| describe(&paths[0])).collect()
}

fn why_not(own: &Ports, theirs: &Ports) -> String {
    assert_eq!(lanes(own, theirs), [""; 0]);
    plan_lanes(&own.offers(), &theirs.offers()).1[0].reason.clone()
}

#[test]
fn the_key_is_found_by_value_in_any_slot_with_or_without_its_top_bit() {
    for partition in ["0x8010", "0x10", "16"] {
        let tables: [&[u16]; 2] = [&[0x7fff, 0, 0x8020, 0x8010], &[0x0010, 0xffff]];
        let [here, there] = tables
            .map(|keys| choose(&[("partition", partition)], &[infiniband("mlx5_0", "fe80::1:1", keys)]));
        assert_eq!(here.usable[0].slots(0), PortIndices { port: 1, gid: 0, pkey: 3 });
        assert_eq!((there.usable[0].slots(0).pkey, lanes(&here, &there).len()), (0, 1));
    }
    let both = [infiniband("mlx5_0", "fe80::1:1", &[0x0010, 0x8010])];
    let slots = ["0x10", "0x10:limited"]
        .map(|partition| choose(&[("partition", partition)], &both).usable[0].slots(0).pkey);
    assert_eq!(slots, [1, 0]);
}

#[test]
fn two_limited_members_are_refused_with_both_keys() {
    let [full, limited] = [0xffff, 0x7fff]
        .map(|key| choose(&[("partition", "0x7fff")], &[infiniband("mlx5_0", "fe80::1:1", &[0x8003, key])]));
    assert_eq!([lanes(&full, &full).len(), lanes(&full, &limited).len()], [1, 1]);
    assert!(why_not(&limited, &limited).contains("0x7fff and 0x7fff, and two limited members"));
}

#[test]
fn without_a_setting_the_key_is_the_first_with_full_membership() {
    let host = |keys: &[u16]| choose(&[], &[infiniband("mlx5_0", "fe80::1:1", keys)]);
    let tables: [&[u16]; 4] =
        [&[0xffff, 0x8010], &[0x7fff, 0x8000, 0x8010, 0x8020], &[0x8010, 0xffff], &[0, 0x0010, 0x7fff]];
    assert_eq!(tables.map(|keys| host(keys).usable[0].slots(0).pkey), [0, 2, 0, 1]);
    assert!(why_not(&host(&[0x8010]), &host(&[0x8020])).contains("0x8010 and 0x8020, which are different"));
}

#[test]
fn only_roce_v2_has_a_traffic_class_by_default() {
    let class = |settings: &[(&str, &str)], port: FoundPort| {
        choose(settings, &[port]).usable[0].traffic_class(&config(settings), 0)
    };
    let (unset, set) =
        (|| roce("a", &["10.0.0.1"]), || FoundPort { traffic_class: Some(162), ..roce("a", &[]) });
    assert_eq!([class(&[], unset()), class(&[], set()), class(&[], plain("a"))], [106, 162, 0]);
    assert_eq!([class(&[("traffic_class", "0")], set()), class(&[("gid_index", "2")], unset())], [0, 0]);
}

#[test]
fn a_port_that_cannot_be_used_says_why() {
    let inactive = |logical: &str, physical: &str| FoundPort {
        inactive: Some((logical.into(), physical.into())),
        ..plain("a")
    };
    for (port, settings, wanted) in [
        (inactive("init", "LinkUp"), &[][..], "no subnet manager"),
        (inactive("down", "Polling"), &[], "check its cable"),
        (FoundPort { lid: 0, ..plain("a") }, &[], "no 16-bit LID"),
        (FoundPort { lid: 0x1_0000, ..plain("a") }, &[], "no 16-bit LID"),
        (FoundPort { fabric: Fabric::Iwarp, ..plain("a") }, &[], "iWARP"),
        (FoundPort { gids: Vec::new(), ..roce("a", &[]) }, &[], "no GID"),
        (
            infiniband("a", "fe80::1", &[0x8003, 0, 0x0004]),
            &[("partition", "0x7fff")],
            "its keys (0x8003, 0x0004)",
        ),
        (infiniband("a", "fe80::1", &[0, 0x8000]), &[], "its key table is empty"),
        (roce("a", &["10.0.0.1"]), &[("gid_index", "4")], "3 (RoCE v2, 10.0.0.1)"),
        (plain("a"), &[("devices", "a:2,eth0")], "LANEWIRE_DEVICES=a:2,eth0"),
        (plain("a"), &[("encrypt", "1")], "LANEWIRE_ENCRYPT=1"),
        (plain("a"), &[("transports", "^ib")], "LANEWIRE_TRANSPORTS"),
    ] {
        let ports = choose(settings, &[port]);
        assert!(ports.usable.is_empty() && ports.why_unusable().contains(wanted), "{}", ports.why_unusable());
    }
}

#[test]
fn roce_prefers_version_2_and_an_address_in_the_peers_subnet() {
    let host = |settings, addresses| choose(settings, &[roce("mlx5_0", addresses)]);
    let here = host(&[], &["10.0.1.1", "10.0.2.1", "fd00::1"]);
    for (settings, addresses, wanted) in [
        (&[][..], &["10.0.2.2"][..], "mlx5_0:1 5 -> mlx5_0:1 (RoCE v2, 10.0.2.2)"),
        (&[], &["10.9.9.9", "fd00::2"], "mlx5_0:1 7 -> mlx5_0:1 (RoCE v2, fd00::2)"),
        (&[], &["10.9.9.9"], "mlx5_0:1 3 -> mlx5_0:1 (RoCE v2, 10.9.9.9)"),
        (&[], &[], "mlx5_0:1 1 -> mlx5_0:1 (RoCE v2, fe80::1)"),
        (&[("gid_index", "2")], &["10.0.1.2"], "mlx5_0:1 2 -> mlx5_0:1 (RoCE v1, 10.0.1.2)"),
        (
            &[("devices", "10.9.0.0/16")],
            &["10.0.1.2", "10.9.9.9"],
            "mlx5_0:1 3 -> mlx5_0:1 (RoCE v2, 10.9.9.9)",
        ),
    ] {
        assert_eq!(lanes(&here, &host(settings, addresses)), [wanted]);
    }
    let [first, second] =
        [&[("gid_index", "2")], &[("gid_index", "3")]].map(|settings| host(settings, &["10.0.1.1"]));
    assert!(why_not(&first, &second).contains("LANEWIRE_GID_INDEX"));
}

#[test]
fn ports_pair_only_within_one_fabric() {
    let on = |gid| choose(&[], &[infiniband("mlx5_0", gid, &[0xffff])]);
    assert!(why_not(&on("fe80::1:1"), &on("fec0::1:2")).contains("different InfiniBand subnets"));
    assert!(why_not(&on("fe80::1:1"), &choose(&[], &[roce("mlx5_0", &[])])).contains("kinds of fabric"));
    let here = choose(&[], &[infiniband("a", "fe80::1", &[0xffff]), infiniband("b", "fec0::1", &[0xffff])]);
    let there = choose(&[], &[infiniband("a", "fec0::2", &[0xffff]), infiniband("b", "fe80::2", &[0xffff])]);
    assert_eq!(
        lanes(&here, &there),
        ["a:1 0 -> b:1 (InfiniBand, fe80::2)", "b:1 0 -> a:1 (InfiniBand, fec0::2)"]
    );
}

#[test]
fn rails_are_the_fastest_and_nearest_ports_each_used_once() {
    let ends = |own: &[FoundPort], theirs: &[FoundPort]| {
        let found = lanes(&choose(&[], own), &choose(&[], theirs));
        found
            .iter()
            .map(|lane| lane.split([':', ' ']).step_by(4).take(2).collect::<String>())
            .collect::<Vec<_>>()
    };
    let (far, slow) =
        (FoundPort { distance: 21, ..plain("a") }, FoundPort { gigabits: Some(40.0), ..plain("b") });
    let mixed = [far, slow, plain("c")];
    assert_eq!(ends(&mixed, &mixed), ["cc", "aa", "bb"]);
    let many = ["a", "b", "c", "d", "e", "f", "g", "h", "i"].map(plain);
    assert_eq!(ends(&many, &many), ["aa", "bb", "cc", "dd"]);
    assert_eq!(ends(&many[..1], &many[..2]), ["aa", "ab"]);
    // A name counts for less than a far faster link, and without equal names, the order of the names stands for them.
    let slow = FoundPort { gigabits: Some(25.0), ..plain("a") };
    assert_eq!(ends(&[slow.clone(), plain("b")], &[slow, plain("c")]), ["bc", "aa"]);
    let far = |name| FoundPort { distance: 32, ..plain(name) };
    assert_eq!(ends(&[plain("a"), far("b")], &[far("c"), plain("d")]), ["ac", "bd"]);
    // Two fabrics may share the default prefix, so a lane that does not connect tries the peer's other port.
    let offers = choose(&[], &many[..2]).offers();
    assert_eq!(
        plan_lanes(&offers, &offers).0[1].iter().map(|path| path.theirs.port).collect::<Vec<_>>(),
        [1, 0]
    );
}

#[test]
fn processes_on_either_socket_keep_the_same_eight_of_sixteen_ports() {
    let kept = |own_node| {
        let port = |at: usize| FoundPort {
            numa_node: Some(at / 8),
            distance: if at / 8 == own_node { 10 } else { 32 },
            ..plain(&at.to_string())
        };
        let mut ports = choose(&[], &(0..16).map(port).collect::<Vec<_>>());
        ports.keep_best(|_| Ok(()));
        ports.usable.iter().map(|port| port.hardware.name.clone()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!([0, 1].map(kept), ["0 1 2 3 8 9 10 11", "8 9 10 11 0 1 2 3"]);
}

#[test]
fn ranks_at_any_usual_stride_start_on_different_ports() {
    let ports = choose(&[], &["a", "b", "c", "d"].map(plain));
    for places in [[0, 1, 2, 3], [4, 5, 6, 7], [0, 2, 4, 6], [1, 3, 5, 7], [0, 4, 8, 12], [3, 19, 35, 51]] {
        let mut firsts = places.map(|place| ports.clone().rotate_ties(place).usable[0].hardware.name.clone());
        firsts.sort();
        assert_eq!(firsts, ["a", "b", "c", "d"], "{places:?}");
    }
}
