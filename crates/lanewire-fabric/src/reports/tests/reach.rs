use crate::{Obstacle, Pkey, PortState, Snapshot, testing::tree};

/// host1 is a full member of 0x10, and host2 to host4 are limited ones.
fn fabric() -> Snapshot {
    let mut fabric = tree().scanned();
    fabric.set_keys("host1", 1, &[0x7fff, 0, 0x8010]);
    for host in ["host2", "host3", "host4"] {
        fabric.set_keys(host, 1, &[0x10, 0x7fff]);
    }
    fabric
}

#[track_caller]
fn expect(fabric: &Snapshot, [a, b]: [&str; 2], key: Option<u16>, obstacle: Option<Obstacle>, words: &str) {
    for (a, b) in [(a, b), (b, a)] {
        let reach = fabric.reach(a, b, key.map(Pkey)).unwrap();
        assert_eq!((reach.reachable, reach.pairs[0].obstacle), (obstacle.is_none(), obstacle), "{reach}");
        assert!(reach.to_string().contains(words), "{reach}");
    }
}

#[test]
fn membership_decides() {
    let mut fabric = fabric();
    for key in [Some(0x10), Some(0x8010), None] {
        expect(&fabric, ["host1", "host3"], key, None, "member of 0x0010");
        expect(
            &fabric,
            ["host2", "host3"],
            key,
            Some(Obstacle::BothLimited),
            "both are limited members of 0x0010",
        );
    }
    expect(
        &fabric,
        ["host1", "host5"],
        Some(0x10),
        Some(Obstacle::NotMember),
        "host5 port 1 is not a member",
    );
    fabric.set_keys("host5", 1, &[0x8020]);
    expect(&fabric, ["host1", "host5"], None, Some(Obstacle::NotMember), "0x8020");
    fabric.set_keys("host2", 1, &[0x10, 0x8010]);
    expect(&fabric, ["host2", "host3"], Some(0x10), None, "yes");
}

#[test]
fn a_switch_port_stops_a_key_only_if_it_enforces_a_table_without_it() {
    let mut fabric = fabric();
    fabric.edit("leaf2", 1).enforces_outbound = true;
    expect(
        &fabric,
        ["host1", "host3"],
        Some(0x10),
        Some(Obstacle::Enforced),
        "without 0x0010 at leaf2 port 1",
    );
    expect(&fabric, ["host1", "host4"], Some(0x10), None, "yes");
    fabric.set_keys("leaf2", 1, &[0x10]);
    expect(&fabric, ["host1", "host3"], Some(0x10), None, "yes");

    fabric.edit("spine1", 2).enforces_inbound = true;
    expect(&fabric, ["host1", "host3"], Some(0x10), None, "only on some routes");
    fabric.edit("leaf2", 4).enforces_inbound = true;
    expect(&fabric, ["host1", "host3"], Some(0x10), Some(Obstacle::Enforced), "leaf2 port 4");
    expect(&fabric, ["host1", "host2"], Some(0x10), None, "yes");
}

#[test]
fn links_must_be_there_and_active() {
    let mut fabric = fabric();
    fabric.unplug("leaf3", 3);
    expect(&fabric, ["host1", "host5"], None, None, "yes");
    fabric.edit("spine2", 3).state = Some(PortState::Armed);
    expect(&fabric, ["host1", "host5"], None, Some(Obstacle::NoLink), "no chain of active links");
    expect(&fabric, ["host6", "host5"], None, None, "yes");
    fabric.edit("leaf1", 2).state = Some(PortState::Init);
    expect(&fabric, ["host1", "host2"], None, Some(Obstacle::NoLink), "leaf1 port 2 is in the state init");
    fabric.unplug("host3", 1);
    expect(&fabric, ["host1", "host3"], None, Some(Obstacle::NoLink), "host3 port 1 has no cable");
}

#[test]
fn without_key_tables_only_cables_are_judged() {
    expect(&tree(), ["host1", "host5"], None, None, "partitions were not checked");
    assert!(
        tree().reach("host1", "host5", Some(Pkey(0x10))).unwrap_err().to_string().contains("is not known")
    );
    assert!(
        fabric()
            .reach("host1", "host5", Some(Pkey(0x8000)))
            .unwrap_err()
            .to_string()
            .contains("no partition")
    );
}

#[test]
fn ports_have_many_names() {
    let mut fabric = fabric();
    let (host, leaf) = (fabric.end("host3", 1), fabric.end("leaf1", 0));
    fabric.port_mut(host).lmc = 1;
    for (node, description) in [
        (2, "gpu7.example.org mlx5_0"),
        (3, "gpu8 mlx5_0"),
        (4, "gpu8 mlx5_1"),
        (leaf.node, "MF0;top:MQM9700/U1"),
    ] {
        fabric.nodes[node].description = description.into();
    }
    let by_guid =
        ["0x100201", "0x100200", "0x100200:1", "100201", "0000:0000:0010:0201", "H-0000000000100200"];
    for name in ["gpu7", "GPU7.example.org", "gpu7.example.org mlx5_0", "gpu7:1", "9", "10", "0x9"]
        .into_iter()
        .chain(by_guid)
    {
        assert_eq!(fabric.find_ports(name).unwrap(), [host], "{name}");
    }
    assert_eq!(fabric.find_ports("top").unwrap(), [leaf]);
    for (name, cause) in [
        ("gpu7.other.org", "no host"),
        ("gpu", "no host"),
        ("", "no host"),
        ("gpu7:2", "no known port 2"),
        ("top:3", "only forwards"),
    ] {
        assert!(fabric.find_ports(name).unwrap_err().to_string().contains(cause), "{name}");
    }
    let reach = fabric.reach("gpu8", "host1", Some(Pkey(0x10))).unwrap();
    assert!(reach.to_string().starts_with("yes: 1 of 2 pairs"), "{reach}");
    fabric.nodes[4].description = "gpu8 mlx5_0".into();
    assert!(fabric.find_ports("gpu8").unwrap_err().to_string().contains("names 2 ports"));
}
